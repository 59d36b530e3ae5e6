"""Search, against Faiss on Faiss's own files and against NumPy."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import faiss
import numpy as np
import pytest
import rowfeed
import torch
from indexes import assert_same_neighbours, blobs, filled, saved
from processes import in_child, run_python

ROWS, QUERIES = blobs(3000, 24), blobs(70, 24, seed=1)
SPECS = [
    "Flat",
    "IVF20,Flat",
    "IVF20,SQ8",
    "IVF20,PQ8np",
    "IVF20,PQ3np",
    "IVF20,PQ6x4np",
    "IVF20,PQ3x5np",
    "IVF20,PQ2x11np",
    "IVF50_HNSW8,Flat",
    "IVF50_HNSW8,PQ12np",
    "OPQ4,IVF20,SQ8",
    "OPQ4_16,IVF50_HNSW8,PQ4np",
    "OPQ16_32,IVF20,PQ16np",
]


def search_in_faiss(index, queries, k, nprobe, ef_search=None):
    if (ivf := faiss.try_extract_index_ivf(index)) is not None:
        ivf.nprobe = nprobe
        if hasattr(quantizer := faiss.downcast_index(ivf.quantizer), "hnsw"):
            quantizer.hnsw.efSearch = ef_search
    return index.search(queries, k)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(filled("IVF50_HNSW8,PQ8np", ROWS), tmp_path_factory.mktemp("index"))


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize("spec", SPECS)
def test_results_are_those_of_faiss(spec, metric, tmp_path):
    theirs = filled(spec, ROWS, metric)
    index = rowfeed.Index.open(saved(theirs, tmp_path))
    assert (index.dim, len(index), index.metric) == (24, 3000, metric)
    for k, nprobe in [(1, 1), (10, 4), (400, 1), (7, 1000)]:
        assert_same_neighbours(
            index.search(QUERIES, k, nprobe=nprobe, ef_search=45),
            search_in_faiss(theirs, QUERIES, k, nprobe, ef_search=max(nprobe, 45)),
        )


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize("spec", ["IVF20,PQ8np", "IVF20,SQ8"])
def test_codes_need_not_be_of_residuals(spec, metric, tmp_path):
    theirs = filled(spec, ROWS, metric, by_residual=False)
    found = rowfeed.Index.open(saved(theirs, tmp_path)).search(QUERIES, 10, nprobe=3)
    assert_same_neighbours(found, search_in_faiss(theirs, QUERIES, 10, 3))


@pytest.mark.parametrize("spec", ["Flat", "IVF3,Flat", "IVF3,SQ8", "IVF3,PQ4np", "IVF3,PQ2x6np"])
def test_lists_may_be_longer_than_a_task_and_queries_more_than_a_batch(spec, tmp_path):
    rows, queries = blobs(150_000, 4), blobs(9000, 4, seed=1)
    theirs = filled(spec, rows)
    index = rowfeed.Index.open(saved(theirs, tmp_path))
    assert_same_neighbours(
        index.search(queries[:9], 50, nprobe=3), search_in_faiss(theirs, queries[:9], 50, 3)
    )
    theirs.reset()
    theirs.add(rows[:100])
    found = rowfeed.Index.open(saved(theirs, tmp_path, "short")).search(queries, 3, nprobe=3)
    assert_same_neighbours(found, search_in_faiss(theirs, queries, 3, 3))


def test_ties_go_to_the_lowest_id_and_ids_have_64_bits(tmp_path):
    rng = np.random.default_rng(0)
    rows, ids = rng.integers(3, size=(2000, 5)).astype("f4"), rng.permutation(2000) * 2**50 + 1
    exact = ((rows[:30, None] - rows) ** 2).sum(axis=2)
    order = np.lexsort((np.broadcast_to(ids, exact.shape), exact))[:, :25]
    for spec in ["IDMap,Flat", "IDMap2,Flat", "IVF8,Flat"]:
        index = rowfeed.Index.open(saved(filled(spec, rows, ids=ids), tmp_path, spec))
        distances, found = index.search(rows[:30], 25, nprobe=8)
        np.testing.assert_array_equal(found, ids[order])
        np.testing.assert_array_equal(distances, np.take_along_axis(exact, order, axis=1))


def test_no_byte_depends_on_threads_instructions_or_the_other_queries(tmp_path):
    rows = blobs(6000, 40)
    np.save(tmp_path / "queries.npy", blobs(150, 40, seed=1))
    for metric in ["l2", "ip"]:
        for spec in ["Flat", "IVF9,SQ8", "IVF9,PQ8np", "OPQ5_20,IVF90_HNSW4,PQ5x6np"]:
            saved(filled(spec, rows, metric), tmp_path, f"{metric}{spec}.index")
    program = """
        import hashlib, pathlib
        folder, step = pathlib.Path(sys.argv[1]), int(sys.argv[2])
        queries = np.load(folder / "queries.npy")
        for path in sorted(folder.glob("*.index")):
            index = rowfeed.Index.open(path)
            parts = [index.search(queries[i : i + step], 9, nprobe=5) for i in range(0, 150, step)]
            print([hashlib.sha1(np.concatenate(each)).hexdigest() for each in zip(*parts)])
    """
    printed = {
        run_python(program, tmp_path, step, env={"ROWFEED_SIMD": simd, "ROWFEED_THREADS": threads})
        for simd, threads, step in [("", "1", 150), ("avx2", "5", 1), ("portable", "3", 64)]
    }
    assert [len(text.splitlines()) for text in printed] == [8]


def test_the_defaults_are_the_files_and_a_wider_walk_finds_better_lists(tmp_path):
    theirs = filled("IVF600_HNSW2,Flat", ROWS, nprobe=2)
    faiss.downcast_index(theirs.quantizer).hnsw.efSearch = 3
    index = rowfeed.Index.open(saved(theirs, tmp_path))
    assert (index.nprobe, index.ef_search, index.lists, index.code_bytes) == (2, 3, 600, 96)
    assert repr(index) == "Index('IVF600_HNSW2,Flat', metric='l2', dim=24, rows=3000)"
    np.testing.assert_array_equal(
        index.search(QUERIES, 5), index.search(QUERIES, 5, nprobe=2, ef_search=3)
    )
    assert index.recall(ROWS, QUERIES) < index.recall(ROWS, QUERIES, ef_search=100)


def test_queries_come_in_any_form_and_results_follow_them(path):
    index, queries = rowfeed.Index.open(path), np.round(QUERIES)
    expected = index.search(queries, 4)
    assert [part.dtype for part in expected] == [np.float32, np.int64]
    forms = [queries.astype(kind) for kind in ["f8", "f2", "i1", "i8", ">f4"]]
    for form in [*forms, np.asfortranarray(queries), queries.tolist()]:
        np.testing.assert_array_equal(index.search(form, 4), expected)
    found = index.search(torch.tensor(queries, dtype=torch.bfloat16, requires_grad=True), 4)
    assert all(torch.equal(a, torch.from_numpy(b)) for a, b in zip(found, expected, strict=True))
    assert index.search(queries[3], 4)[1].tolist() == expected[1][3].tolist()
    assert index.search(queries[:0], 4)[1].shape == (0, 4)


@pytest.mark.parametrize(
    ("queries", "k", "options", "message"),
    [
        (QUERIES[:, :5], 1, {}, r"queries has shape \[70, 5\], but this index needs shape \[n, 24"),
        (QUERIES[None], 1, {}, r"queries has shape \[1, 70, 24\]"),
        (np.float32(1), 1, {}, r"queries has shape \[\]"),
        (np.where(QUERIES[2, 3] == QUERIES, np.nan, QUERIES), 1, {}, r"queries\[2, 3\] is NaN"),
        (QUERIES * 1e30, 1, {}, "could overflow a distance"),
        (QUERIES.astype("c8"), 1, {}, "queries has dtype complex64"),
        (QUERIES, 0, {}, "k is 0, but must be from 1 to 1048576"),
        (QUERIES, 2**40, {}, "k is 1099511627776, but must be from 1 to 1048576"),
        (QUERIES, 1, {"nprobe": 0}, "nprobe is 0"),
        (QUERIES, 1, {"nprobe": 2**21}, "nprobe is 2097152"),
        (QUERIES, 1, {"ef_search": -1}, "ef_search is -1"),
        (QUERIES, 1, {"ef_search": 2**21}, "ef_search is 2097152"),
    ],
)
def test_bad_arguments_are_named(path, queries, k, options, message):
    with pytest.raises(rowfeed.Error, match=message):
        rowfeed.Index.open(path).search(queries, k, **options)


def test_threads_workers_and_copies_share_an_index(path, tmp_path):
    expected = rowfeed.Index.open(path).search(QUERIES, 5, nprobe=9)
    (tmp_path / "copy").write_bytes(path.read_bytes())
    index = rowfeed.Index.open(tmp_path / "copy")
    restored = pickle.loads(pickle.dumps(index))
    (tmp_path / "copy").unlink()

    def search(index):
        return index.search(QUERIES, 5, nprobe=9)

    with ThreadPoolExecutor(4) as pool:
        for found in [
            *pool.map(search, [index, restored, copy.deepcopy(index)] * 3),
            in_child(search, index),
        ]:
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps])
def test_a_pickle_never_opens_another_index(tmp_path, dumps):
    path, other = tmp_path / "index", ROWS.copy()
    other[1500, 3] += 1
    rowfeed.build_index(ROWS, "Flat", path)
    data = bytes(dumps(rowfeed.Index.open(path)))
    assert len(data) < 500 and data == bytes(dumps(rowfeed.Index.open(path)))
    assert pickle.loads(data).search(ROWS[7], 1)[1] == 7
    rowfeed.build_index(other, "Flat", path)
    assert data != bytes(dumps(rowfeed.Index.open(path)))
    with pytest.raises(rowfeed.Error, match="index is no longer the index that was"):
        pickle.loads(data)


def test_a_plain_pickle_goes_by_the_files_bytes(tmp_path):
    pickles = []
    for _ in range(2):
        rowfeed.build_index(ROWS, "Flat", tmp_path / "index")
        pickles.append(pickle.dumps(rowfeed.Index.open(tmp_path / "index")))
    assert pickles[0] == pickles[1] and len(pickle.loads(pickles[0])) == 3000


def test_queries_may_be_a_path_a_table_or_shards(path, tmp_path):
    np.save(file := tmp_path / "queries.npy", QUERIES)
    index, table = rowfeed.Index.open(path), rowfeed.UnifiedTensor(QUERIES)
    shards = [QUERIES[:9], table.slice(9, 70)]
    for form in [file, str(file), [file], table, rowfeed.FeatureStore(file), shards, [*QUERIES]]:
        np.testing.assert_array_equal(index.search(form, 4), index.search(QUERIES, 4))
        assert index.recall(ROWS, form) == index.recall(ROWS, QUERIES)


def test_ctrl_c_stops_a_search(tmp_path):
    program = """
        import signal, time
        index = rowfeed.Index.open(sys.argv[1])
        queries = np.ones((2_000_000, 4), "f4")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            index.search(queries, 1)  # 2e12 distances
        except KeyboardInterrupt:
            print(index.search(queries[0], 1)[1].shape)
    """
    assert run_python(program, saved(filled("Flat", blobs(10**6, 4)), tmp_path)) == "(1,)"


@pytest.mark.parametrize("metric", ["l2", "ip"])
def test_recall_is_what_numpy_makes_it(metric, tmp_path):
    ids = np.arange(3000) * 7 + 10**12
    index = rowfeed.Index.open(saved(filled("IVF20,PQ4np", ROWS, metric, ids), tmp_path))
    rows, queries = ROWS.astype("f8"), QUERIES.astype("f8")
    costs = -2 * queries @ rows.T + (metric == "l2") * (rows**2).sum(axis=1)
    exact, found = ids[np.argsort(costs)[:, :8]], index.search(QUERIES, 8, nprobe=2)[1]
    expected = np.mean([np.isin(*pair) for pair in zip(exact, found, strict=True)])
    assert 0.1 < expected < 0.9
    np.save(tmp_path / "rows.npy", ROWS)
    for form in [ROWS, tmp_path / "rows.npy", rowfeed.UnifiedTensor([rows[:77], rows[77:]])]:
        assert index.recall(form, QUERIES, 8, ids=ids, nprobe=2) == expected
    for given, options, message in [
        (ROWS, {}, "which is no row's number; pass the rows' ids"),
        (ROWS, {"ids": ids[1:]}, "ids has 2999 values, but there are 3000 rows"),
        (ROWS[1:], {}, r"rows has shape \[2999, 24\], but the index .* \[3000, 24\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            index.recall(given, QUERIES, **options)
    with pytest.raises(ValueError, match="at least one query"):
        index.recall(ROWS, QUERIES[:0], ids=ids)


def test_an_exact_index_has_full_recall_even_with_fewer_rows_than_k(tmp_path):
    rows = np.repeat(ROWS[:3], 2, axis=0)
    index = rowfeed.Index.open(saved(filled("Flat", rows), tmp_path))
    assert [index.recall(rows, QUERIES, k) for k in (1, 10)] == [1, 1]
    assert (index.spec, index.lists, index.nprobe, index.ef_search) == ("Flat", 0, None, None)
