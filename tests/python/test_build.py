"""Building indexes: what goes in, what may not change the file, and what is refused."""

import functools
import os
import pickle

import numpy as np
import pytest
import rowfeed
import torch
from builds import Reader, built, clustered, written
from processes import run_python

ROWS, SPEC = clustered(1000, 12).round(), "OPQ4_8,IVF10_HNSW4,PQ4x4"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return built(tmp_path_factory.mktemp("expected"), ROWS, SPEC)


def trained(folder, spec="IVF10,PQ4x4", **options):
    builder = rowfeed.IndexBuilder(spec, 12, folder, **options)
    builder.train(ROWS)
    return builder


def test_every_kind_of_table_gives_the_same_file(tmp_path, expected):
    np.save(tmp_path / "rows.npy", ROWS)
    shards = rowfeed.UnifiedTensor([ROWS[:333], ROWS[333:334], ROWS[334:]])
    backwards = ROWS[::-1].copy()[::-1]
    kinds = [ROWS.astype(np.int8), torch.tensor(ROWS).bfloat16(), np.asfortranarray(ROWS, "f8")]
    for rows in [tmp_path / "rows.npy", shards, backwards, *kinds]:
        assert built(tmp_path, rows, SPEC, block_rows=300) == expected
    assert sorted(os.listdir(tmp_path)) == ["built.faiss", "rows.npy"]
    assert built(tmp_path, ROWS, SPEC, seed=1) != expected


@pytest.mark.parametrize("spec", ["OPQ2_40,IVF10,PQ2x4", "OPQ4,IVF10_HNSW4,PQ4"])
def test_neither_threads_nor_instructions_change_the_file(tmp_path, spec):
    np.save(tmp_path / "rows.npy", ROWS[:300])
    code = "rowfeed.build_index(*sys.argv[1:])"
    for env in [{"ROWFEED_SIMD": "portable"}, {"ROWFEED_SIMD": "avx2", "ROWFEED_THREADS": "5"}]:
        run_python(code, tmp_path / "rows.npy", spec, tmp_path / "other", env=env)
        rowfeed.set_threads(1)
        assert (tmp_path / "other").read_bytes() == built(tmp_path, ROWS[:300], spec)


def test_adds_and_blocks_may_be_cut_anywhere(tmp_path, expected):
    builder, reader = trained(tmp_path, SPEC, block_rows=70), Reader(torch.tensor(ROWS[400:]))
    builder.add(ROWS[:400])
    builder.add(ROWS[:0])
    builder.add(count=600, read_block=reader)
    assert reader.starts == list(range(0, 600, 70))
    assert written(builder, tmp_path / "index") == expected


def test_so_many_blocks_that_they_merge_in_three_rounds_on_few_descriptors(tmp_path):
    np.save(tmp_path / "rows.npy", rows := clustered(16_500, 2))
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (150, 150))
        heard = []
        rowfeed.build_index(*sys.argv[1:], block_rows=1, progress=heard.append)
        print(heard[-1].done, heard[-1].total)
    """
    printed = run_python(code, tmp_path / "rows.npy", "IVF50,SQ8", tmp_path / "index")
    assert printed == "49500 49500"
    assert (tmp_path / "index").read_bytes() == built(tmp_path, rows, "IVF50,SQ8")


def test_ids_come_whole_or_with_each_block(tmp_path):
    ids = np.arange(1000) * 2**33
    expected = built(tmp_path, ROWS, "IVF10,PQ4x4", ids=ids.tolist())
    whole, each = (trained(tmp_path / name, block_rows=300) for name in "ab")
    whole.add(1000, Reader(ROWS), ids=torch.tensor(ids))
    each.add(1000, lambda start, stop: (ROWS[start:stop], ids[start:stop]))
    assert written(whole, tmp_path / "whole") == written(each, tmp_path / "each") == expected


def test_progress_hears_every_stage_to_its_end(tmp_path):
    heard = []
    built(tmp_path, ROWS, SPEC, progress=heard.append, block_rows=400)
    last = {progress.stage: (progress.done, progress.total) for progress in heard}
    assert list(last) == ["rotation", "centroids", "codebooks", "add", "write"]
    assert last.pop("centroids")[1] == 10
    assert list(last.values()) == [(50, 50), (4, 4), (1000, 1000), (1000, 1000)]
    assert [progress.done for progress in heard if progress.stage == "add"] == [400, 800, 1000]


def spoilt(value):
    rows = ROWS.copy()
    rows[876, 5] = value
    return rows


@pytest.mark.parametrize(
    ("rows", "spec", "options", "message"),
    [
        (ROWS, "IVF10,PQ4,Refine", {}, '"Refine" is unknown'),
        (ROWS, "IVF10,PQ5", {}, "5 does not divide its 12 columns"),
        (ROWS, "OPQ4,IVF1001,PQ4", {}, "1001 lists, but there are only 1000 training rows"),
        (ROWS, "OPQ4,IVF10,PQ4x10", {}, "1024 entries in each PQ codebook"),
        (ROWS[:255], "OPQ4,IVF10,Flat", {}, "256 entries in each OPQ codebook"),
        (ROWS, None, {}, "spec is None"),
        (ROWS[0], SPEC, {}, "needs two axes"),
        (ROWS.astype(complex), SPEC, {}, "dtype complex"),
        (spoilt(np.nan), SPEC, {}, r"rows\[876, 5\] is NaN"),
        (spoilt(1e20), "Flat", {}, r"rows\[876, 5\] is 1e20"),
        (ROWS, SPEC, {"ids": [1, 2]}, "ids has 2 values, but there are 1000 rows"),
        (ROWS, SPEC, {"ids": np.arange(1000) - 8}, r"ids\[7\] is -1"),
        (ROWS, SPEC, {"ids": np.ones(1000)}, "ids has dtype float64"),
        (ROWS, SPEC, {"metric": "l1"}, "metric is 'l1'"),
        (ROWS, SPEC, {"block_rows": 2**30}, "block_rows is 1073741824"),
        (ROWS, SPEC, {"work_dir": ""}, "work_dir is empty"),
        (ROWS, SPEC, {"work_dir": __file__}, "cannot use the folder"),
        (ROWS, SPEC, {"device": 99}, "GPU|CUDA"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(tmp_path, rows, spec, options, message):
    heard = []
    with pytest.raises(rowfeed.Error, match=message):
        built(tmp_path, rows, spec, progress=heard.append, **options)
    assert heard == os.listdir(tmp_path) == []


def test_so_is_a_path_that_cannot_be_written(tmp_path):
    np.save(rows := tmp_path / "rows.npy", ROWS)
    paths = {tmp_path / "no" / "index": "No such", tmp_path: "regular", rows: "holds rows"}
    for path, message in paths.items():
        with pytest.raises(rowfeed.Error, match=message):
            rowfeed.build_index(rows, SPEC, path, progress=pytest.fail)
    for step in [rowfeed.IndexBuilder.train, rowfeed.IndexBuilder.add]:
        step(builder := rowfeed.IndexBuilder("Flat", ROWS.shape[1], tmp_path), rows)
        with pytest.raises(ValueError, match="holds rows"):
            builder.write(rows)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (ROWS[:99], r"read_block\(0, 100\): it gave 99 rows, but must give 100"),
        (ROWS[:100, :5], "rows has 5 columns, but the index has 12"),
        (spoilt(np.inf)[800:900], r"rows\[76, 5\] is inf"),
        ((ROWS[:100], [1]), "ids has 1 values"),
        (None, r"the result of read_block\(0, 100\)"),
    ],
)
def test_a_bad_block_is_refused_and_the_add_can_be_made_again(tmp_path, answer, message):
    builder = trained(tmp_path, block_rows=100)
    with pytest.raises(rowfeed.Error, match=message):
        builder.add(500, lambda start, stop: answer)
    builder.add(ROWS)
    assert written(builder, tmp_path / "index") == built(tmp_path, ROWS, "IVF10,PQ4x4")


def test_calls_that_make_no_sense(tmp_path):
    fresh = rowfeed.IndexBuilder("IVF10,Flat", 12, tmp_path / "a")
    ready = trained(tmp_path / "b")
    ready.write(tmp_path / "index")
    opened = rowfeed.IndexBuilder.open(tmp_path / "index", tmp_path / "c")
    (tmp_path / "cut").write_bytes((tmp_path / "index").read_bytes()[:-9])
    both = functools.partial(ready.add, 1, lambda *_: (ROWS[:1], [7]), ids=[7])
    for call, message in [
        (lambda: fresh.add(ROWS), "not trained"),
        (lambda: fresh.write(tmp_path / "index"), "neither trained nor added"),
        (lambda: fresh.train(ROWS[:, :4]), "rows has 4 columns, but the index has 12"),
        (lambda: opened.train(ROWS), "trained already"),
        (lambda: ready.add(1000), "goes with a read_block"),
        (lambda: ready.add(ROWS, np.arange(1000)), "pass ids by name"),
        (lambda: ready.add(-1, Reader(ROWS)), "count is -1"),
        (lambda: ready.add(2**62, Reader(ROWS)), "the limit is 68719476735"),
        (lambda: ready.add(1, lambda *_: ready.add(ROWS)), "in use by another call"),
        (both, "leave out either"),
        (lambda: pickle.dumps(ready), "cannot be pickled"),
        (lambda: rowfeed.IndexBuilder("Flat", 0, tmp_path), "dimension is 0"),
        (lambda: rowfeed.IndexBuilder.open(tmp_path / "cut", tmp_path), "cut as an index: "),
    ]:
        with pytest.raises(rowfeed.Error, match=message):
            call()


@pytest.mark.parametrize("step", ["build_index", "train", "add"])
def test_a_callback_that_moves_the_rows_gets_an_error(tmp_path, step):
    rows = torch.tensor(ROWS)
    options = {"progress": lambda _: rows.share_memory_()}
    with pytest.raises(ValueError, match="moved the rows in memory during a callback"):
        if step == "build_index":
            rowfeed.build_index(rows, SPEC, tmp_path / "index", **options)
        else:
            spec = SPEC if step == "train" else "Flat"
            getattr(rowfeed.IndexBuilder(spec, 12, tmp_path, **options), step)(rows)
