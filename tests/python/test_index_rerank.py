"""`search(rerank=)`, against NumPy and Faiss, for each form that a table may have."""

import faiss
import numpy as np
import pytest
import rowfeed
import torch
from cold import PAGE, folder_on_disk, make_cold, read_by
from indexes import assert_same_neighbours, blobs, filled, saved

ROWS = blobs(600, 8)
QUERIES = blobs(20, 8, seed=1)
IDS = np.arange(600)[::-1] * 7 - 1000


def built(folder, **options):
    rowfeed.build_index(ROWS, "IVF4,PQ2x2", folder / "index", **options)
    return rowfeed.Index.open(folder / "index")


@pytest.mark.parametrize("metric", ["l2", "ip"])
def test_it_finds_what_faisss_refine_finds(tmp_path, metric):
    theirs = filled("IVF4,SQ8,RFlat", ROWS, metric, k_factor=3)
    index = rowfeed.Index.open(saved(faiss.downcast_index(theirs.base_index), tmp_path))
    found = index.search(QUERIES, 5, rerank=ROWS, candidates=15)
    assert_same_neighbours(found, theirs.search(QUERIES, 5))


def test_cosines_are_exact_and_recall_rises(tmp_path):
    index = built(tmp_path, metric="cosine")
    cosines, ids = index.search(QUERIES, 5, rerank=ROWS)
    lengths = np.linalg.norm(QUERIES, axis=1)[:, None] * np.linalg.norm(ROWS[ids], axis=2)
    expected = np.einsum("qd,qkd->qk", QUERIES, ROWS[ids]) / lengths
    np.testing.assert_allclose(cosines, expected, atol=1e-6)
    assert index.recall(ROWS, QUERIES) < 0.6
    assert index.recall(ROWS, QUERIES, nprobe=4, rerank=ROWS, candidates=600) == 1


def test_rows_by_number_may_be_any_table(tmp_path):
    index = built(tmp_path)
    np.save(tmp_path / "rows.npy", ROWS)
    expected = index.search(QUERIES, 5, rerank=ROWS)
    for table in [
        tmp_path / "rows.npy",
        np.load(tmp_path / "rows.npy", mmap_mode="r"),
        rowfeed.FeatureStore.open(tmp_path / "rows.npy", host_bytes=4096),
        rowfeed.FeatureStore(ROWS, ids=[f"doc-{row}" for row in range(600)]),
        rowfeed.UnifiedTensor(ROWS[::-1]).select(np.arange(600)[::-1]),
        torch.tensor(ROWS, requires_grad=True),
        np.split(ROWS.astype(np.float64), 3),
    ]:
        np.testing.assert_array_equal(index.search(QUERIES, 5, rerank=table), expected)


@pytest.mark.parametrize("storage", [None, "f16", "int8"])
def test_a_store_gives_its_rows_by_id(tmp_path, storage):
    index = built(tmp_path, ids=IDS)
    order = np.random.default_rng(0).permutation(600)
    store = rowfeed.FeatureStore(ROWS[order], ids=IDS[order], storage=storage)
    store.save(tmp_path / "store.safetensors")
    exact = filled("IDMap,Flat", store[IDS], ids=IDS).search(QUERIES, 700)
    for table in [store, tmp_path / "store.safetensors"]:
        distances, ids = index.search(QUERIES, 700, nprobe=4, rerank=table)
        assert np.all(ids[:, 600:] == -1) and np.all(distances[:, 600:] == np.finfo("f4").max)
        assert_same_neighbours((distances[:, :50], ids[:, :50]), [part[:, :50] for part in exact])


def test_a_table_that_does_not_fit_is_named(tmp_path):
    index = built(tmp_path, ids=IDS)
    for table, kind, message in [
        (ROWS[1:], KeyError, "none of the 599 rows of rerank; pass .* a store with their ids"),
        (ROWS[:, :4], ValueError, r"rerank has shape \[600, 4\]"),
        (ROWS.astype("complex64"), TypeError, "rerank: rows has dtype complex64"),
        (True, TypeError, "rerank is True, but must be the table"),
    ]:
        with pytest.raises(kind, match=message):
            index.search(QUERIES, 5, rerank=table)


@pytest.mark.parametrize("spec", ["Flat", "IVF4,PQ2x2"])
@pytest.mark.parametrize("ids", [np.arange(600) + 1, np.arange(600)[::-1].copy()])
def test_ids_that_could_be_row_numbers_are_not_taken_for_them(tmp_path, spec, ids):
    rowfeed.build_index(ROWS, spec, tmp_path / "index", ids=ids)
    index = rowfeed.Index.open(tmp_path / "index")
    with pytest.raises(KeyError, match="the index has ids of its own"):
        index.search(ROWS[7], 1, rerank=ROWS)
    store = rowfeed.FeatureStore(ROWS, ids=ids)
    assert index.search(ROWS[7], 1, rerank=store, candidates=600)[1] == ids[7]


def test_an_index_of_some_rows_is_reranked_by_all_only_if_it_has_their_numbers(tmp_path):
    kept = np.arange(0, 600, 2)
    rowfeed.build_index(ROWS[kept], "IVF4,PQ2x2", tmp_path / "numbered")
    with pytest.raises(KeyError, match="numbered its 300 rows, but rerank has 600"):
        rowfeed.Index.open(tmp_path / "numbered").search(ROWS[8], 1, rerank=ROWS)
    rowfeed.build_index(ROWS[kept], "IVF4,PQ2x2", tmp_path / "given", ids=kept)
    index = rowfeed.Index.open(tmp_path / "given")
    assert index.search(ROWS[8], 1, rerank=ROWS, candidates=300)[1] == 8


def test_only_the_candidates_rows_are_read_from_a_disk():
    rows = blobs(40_000, 64)
    with folder_on_disk() as folder:
        index = rowfeed.Index.open(saved(filled("IVF8,PQ8x4np", rows), folder))
        expected = index.search(rows[:3], 5, rerank=rows)
        np.save(folder / "rows.npy", rows)
        table = rowfeed.UnifiedTensor(folder / "rows.npy")
        make_cold(folder / "rows.npy")
        found, read = read_by(lambda: index.search(rows[:3], 5, rerank=table))
    np.testing.assert_array_equal(found, expected)
    assert 0 < read <= 3 * 100 * 2 * PAGE
