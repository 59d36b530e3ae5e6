"""Tables of some rows of another, and views of a table's rows."""

import pickle
import signal

import numpy as np
import pandas as pd
import pytest
import rowfeed
import torch
from processes import in_child, start_python
from rowfeed import FeatureStore, UnifiedTensor
from tables import assert_same

ROWS = np.random.default_rng(0).normal(size=(400, 8)).astype("float32")
PICKED = np.random.default_rng(1).integers(400, size=250)


@pytest.fixture(params=["array", "shards", "file", "fortran", "compressed"])
def whole(request, tmp_path):
    np.save(tmp_path / "file.npy", ROWS)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(ROWS))
    sources = {"array": ROWS, "shards": [ROWS[:9], ROWS[9:]]}
    sources["compressed"] = FeatureStore(ROWS, storage="int8")
    return UnifiedTensor(sources.get(request.param, tmp_path / f"{request.param}.npy"))


def test_a_selection_is_a_table_like_any_other(whole, tmp_path):
    some = whole.select(PICKED)
    fitted = rowfeed.kmeans(some, 5, max_rows_per_centroid=20)
    expected = whole[PICKED]
    assert_same(fitted.labels, rowfeed.kmeans(expected, 5, max_rows_per_centroid=20).labels)
    assert_same(some[range(250)], expected)
    assert_same(np.asarray(some.slice(7, 99).select([5, 1])), expected[[12, 8]])
    assert_same(
        np.asarray(UnifiedTensor([some, whole, some])), whole[[*PICKED, *range(400), *PICKED]]
    )
    assert_same(
        in_child(lambda h: np.asarray(UnifiedTensor.from_handle(h)), some.export()), expected
    )
    assert_same(np.asarray(pickle.loads(pickle.dumps(some))), expected)
    assert_same(some.gather_async([249, 0]).result(), expected[[249, 0]])
    FeatureStore(some).save(tmp_path / "saved.npy")
    assert_same(np.load(tmp_path / "saved.npy"), expected)
    for name, rows in ("some", some), ("copy", expected):
        rowfeed.build_index(rows, "IVF4,Flat", tmp_path / name)
    assert (tmp_path / "some").read_bytes() == (tmp_path / "copy").read_bytes()
    with pytest.raises(IndexError, match="has 250 rows"):
        some[250]


def test_nothing_is_copied_and_the_tiers_go_by_the_selections_rows(tmp_path):
    np.save(tmp_path / "t.npy", ROWS)
    hotness = np.arange(250)
    some = FeatureStore(
        UnifiedTensor(tmp_path / "t.npy").select(PICKED), host_bytes=320, hotness=hotness
    )
    inherited = FeatureStore(tmp_path / "t.npy", host_bytes=320).select([3, 399])
    for store in some, inherited:
        store.export()
        assert store.stats()["shared_bytes"] == 0
    assert_same(some[hotness[-10:]], ROWS[PICKED[-10:]])
    assert_same(inherited[[0, 1]], ROWS[[3, 399]])
    assert [some.stats()["cache_hits"], inherited.stats()["cache_hits"]] == [10, 1]


def test_a_pickle_of_rows_in_memory_has_only_the_selected_ones():
    stored = pickle.dumps(UnifiedTensor(ROWS).select([5]))
    assert ROWS[5].tobytes() in stored and ROWS[6].tobytes() not in stored


@pytest.mark.parametrize("form", [np.asarray, list, torch.from_numpy, pd.Series])
def test_a_mask_selects(form):
    keep = ROWS[:, 0] > 0
    assert_same(np.asarray(UnifiedTensor(ROWS).select(form(keep))), ROWS[keep])
    with pytest.raises(ValueError, match="mask of 9 bools, but the table has 400"):
        UnifiedTensor(ROWS).select(form(keep[:9]))


def test_a_store_keeps_the_ids_of_the_rows(tmp_path):
    sparse = FeatureStore(ROWS, ids=np.arange(400) * 10).select([7, 2])
    assert sparse.ids.tolist() == [70, 20] and 70 in sparse and 30 not in sparse
    rowfeed.build_index(sparse, "Flat", tmp_path / "index")
    assert rowfeed.Index.open(tmp_path / "index").search(ROWS[2:3], 1)[1] == [[20]]
    shared = FeatureStore(ROWS[:3], id2index=[2, 0, 2, -1]).select([2, 1])
    assert shared.find([0, 1, 2, 3]).tolist() == [0, -1, 0, -1]
    assert len(FeatureStore(ROWS).select([])) == 0
    with pytest.raises(ValueError, match=r"rows\[0\] and rows\[1\] are both 1"):
        sparse.select([1, 1])
    with pytest.raises(IndexError, match=r"rows\[1\] is -1"):
        sparse.select([0, -1])


def test_a_selection_follows_tensors_that_pytorch_moves():
    shards = [torch.full((2,), i) for i in range(100)]
    some = UnifiedTensor(shards).select([198, 0, 101])
    for shard in shards:
        shard.share_memory_()
    assert some[np.arange(3)].tolist() == [99, 0, 50] and some.slice(0, 1)[0] == 99


def test_one_plain_shard_is_viewed_and_anything_else_is_copied(tmp_path):
    np.save(tmp_path / "t.npy", ROWS)
    borrowed = ROWS[::-2, :3]
    assert np.shares_memory(np.asarray(UnifiedTensor(borrowed)), ROWS)
    assert_same(np.asarray(UnifiedTensor(borrowed)), borrowed)
    for table in UnifiedTensor(ROWS, copy=True).slice(1, 400), FeatureStore(tmp_path / "t.npy"):
        view = np.asarray(table, copy=False)
        assert np.shares_memory(view, np.asarray(table))
        assert np.array(table).flags.writeable and np.asarray(table, "float64").dtype == "float64"
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.flags.writeable = True
        del table
        assert_same(view[-399:], ROWS[1:])
    joined = UnifiedTensor([ROWS, ROWS])
    assert not np.asarray(joined).flags.writeable
    with pytest.raises(ValueError, match="need a copy"):
        np.asarray(joined, copy=False)


def test_pytorch_cannot_write_to_shared_rows(tmp_path):
    table = UnifiedTensor(ROWS, copy=True)
    assert not hasattr(table, "__dlpack__")
    (tmp_path / "handle").write_bytes(table.export())
    code = """
        import ctypes, pathlib
        view = np.asarray(rowfeed.UnifiedTensor.from_handle(pathlib.Path(sys.argv[1]).read_bytes()))
        ctypes.memset(view.ctypes.data, 0, 4)  # as a library that ignores the flag would
    """
    with start_python(code, tmp_path / "handle") as program:
        assert program.wait() == -signal.SIGSEGV
    assert_same(table[0], ROWS[0])
