from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rowfeed
import torch
from rowfeed import FeatureStore
from rowfeed._store import rows_and_ids
from tables import assert_same, random_table


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_dense_map_agrees_with_double_indexing(dtype):
    table, rng = random_table((300, 5)), np.random.default_rng(0)
    id2index = rng.integers(-100, 300, 1000).astype(dtype)
    ids = rng.choice(np.flatnonzero(id2index >= 0), 30_000)
    expected = table[id2index[ids]]
    store = FeatureStore(table, id2index=torch.from_numpy(id2index))
    id2index[:] = 0  # the store has its own copy
    assert_same(store[ids], expected)


@pytest.mark.parametrize(
    "ids",
    [
        np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 20_000),
        np.arange(20_000) << 44,
        np.arange(20_000, dtype=np.int32)[::-1],
        np.array([0, -1, -(2**63), 2**63 - 1]),
        np.array([7]),
    ],
)
def test_sparse_ids_find_their_rows_in_memory_proportional_to_them(ids):
    table = random_table((len(ids), 3))
    store = FeatureStore(table, ids=ids)
    rows = np.random.default_rng(1).integers(0, len(ids), 30_000)
    assert_same(store[ids[rows]], table[rows])
    assert store.stats()["id_map_bytes"] <= 24 * len(ids) + 16


@pytest.mark.parametrize(
    ("options", "bad", "message"),
    [
        ({}, 3, "but the store has 3 rows"),
        ({"id2index": [2, -1, 0]}, 1, r"which is absent: id2index\[1\] is -1"),
        ({"id2index": [2, -1, 0]}, 3, "but id2index covers only the 3 ids from 0"),
        ({"id2index": [2, -1, 0]}, -1, "but id2index covers only"),
        ({"ids": [0, 2, 2**40]}, 1, "which is absent"),
        ({"ids": [0, 2, 2**40]}, -1, "which is absent"),
    ],
)
def test_the_first_bad_id_is_named_and_nothing_is_written(options, bad, message):
    rowfeed.set_threads(4)
    store = FeatureStore(np.ones((3, 2)), **options)
    ids, out = np.zeros(100_000, np.int64), np.zeros((100_000, 2))
    ids[40_000::5000] = bad
    with pytest.raises(IndexError, match=rf"^ids\[40000\] is {bad}, {message}"):
        store.gather(ids, out)
    assert not out.any()
    assert store[[0, 2]].all()
    assert store.stats()["host_hits"] == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ids": [5, 9, 5]}, ValueError, r"ids\[2\] is 5, a duplicate of ids\[0\]"),
        ({"ids": [5, 9]}, ValueError, "ids has 2 entries, but the table has 3 rows"),
        ({"ids": [[1], [2], [3]]}, ValueError, r"ids has shape \[3, 1\]"),
        ({"ids": [1.0, 2.0, 3.0]}, TypeError, "ids has dtype float64"),
        ({"id2index": [0, 3]}, IndexError, r"id2index\[1\] is 3, but the store has 3 rows"),
        ({"id2index": np.zeros(2, "bool")}, TypeError, "id2index has dtype bool"),
        ({"id2index": [0], "ids": [1, 2, 3]}, ValueError, "both id2index and ids"),
        ({"name": "x"}, ValueError, "only files and Arrow tables have named"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        FeatureStore(np.ones((3, 2)), **options)


@pytest.mark.parametrize("options", [{}, {"ids": []}, {"id2index": []}, {"id2index": [-1]}])
def test_an_empty_store_exports_saves_and_finds_nothing(options, tmp_path):
    store = FeatureStore(np.ones((0, 2)), **options)
    store.save(tmp_path / "empty.safetensors")
    opened = FeatureStore.open(tmp_path / "empty.safetensors")
    for copy in (store, opened, FeatureStore.from_handle(opened.export())):
        assert copy[[]].shape == (0, 2)
        with pytest.raises(IndexError, match=r"ids\[0\] is 0"):
            copy[[0]]


def test_threads_share_a_store_and_each_gets_its_own_error():
    table = random_table((5000, 64))
    store = FeatureStore(table, ids=np.arange(5000) * 3)

    def work(seed):
        rows = np.random.default_rng(seed).integers(0, 5000, 20_000)
        rowfeed.set_threads(seed % 4)
        assert_same(store[rows * 3], table[rows])
        with pytest.raises(IndexError, match=f"is {3 * seed + 1},"):
            store[[3 * seed + 1]]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(60)))
    assert store.stats()["host_hits"] == 60 * 20_000


def test_a_store_over_a_store_keeps_its_ids():
    store = FeatureStore(np.arange(3), ids=[2, 1, 0])
    assert FeatureStore(store)[[0]].tolist() == [2]
    assert FeatureStore(store, ids=[7, 8, 9])[[7]].tolist() == [0]
    assert FeatureStore(rowfeed.UnifiedTensor(store))[[0]].tolist() == [0]


@pytest.mark.parametrize(
    ("options", "ids", "rows"),
    [
        ({}, [0, 1, 2], [0, 1, 2]),
        ({"ids": [9, -4, 2**50]}, [9, -4, 2**50], [0, 1, 2]),
        ({"id2index": [2, -1, 0, 1]}, [2, 3, 0], [0, 1, 2]),
        ({"id2index": [2, -1, 0, 2]}, [2, 0, 3], [0, 2, 2]),
        ({"id2index": [-1]}, [], []),
    ],
)
def test_a_store_lists_its_ids_with_their_rows(options, ids, rows, tmp_path):
    table = random_table((3, 4))
    store = FeatureStore(table, **options)
    store.save(tmp_path / "store.safetensors")
    assert store.ids.tolist() == ids
    for source in (store, tmp_path / "store.safetensors", [store]):
        handle, found = rows_and_ids(source)
        assert found.tolist() == ids if options else found is None
        listed = rowfeed.UnifiedTensor.__new__(rowfeed.UnifiedTensor)._adopt(handle)
        assert_same(listed[range(len(listed))], table[rows])


@pytest.mark.parametrize("storage", [None, "int8"])
def test_a_list_of_stores_keeps_their_ids_and_storage(storage, tmp_path):
    table = np.random.default_rng(0).normal(size=(9, 4)).astype("float32")
    parts = [
        FeatureStore(table[:3], ids=[70, -8, 90], storage=storage),
        FeatureStore(table[3:6], id2index=[2, -1, 0, 2], storage=storage),
        FeatureStore(table[6:], ids=[11, 12, 10], storage=storage),
    ]
    parts[2].save(tmp_path / "last.safetensors")
    joined = FeatureStore([*parts[:2], table[:0], tmp_path / "last.safetensors"])
    assert joined.storage == storage
    assert joined.ids.tolist() == [70, -8, 90, 2, 0, 3, 11, 12, 10]
    for part in parts:
        assert_same(joined[part.ids], part[part.ids])
    assert_same(FeatureStore(parts, ids=range(1, 10))[[1]], parts[0][[70]])


def test_stores_whose_ids_cannot_be_joined_are_refused():
    store = FeatureStore(np.ones(2), ids=[5, 6])
    with pytest.raises(ValueError, match=r"shards\[0\] is a store with ids, but shards\[1\] has"):
        FeatureStore([store, np.ones(2)])
    with pytest.raises(ValueError, match=r"shards' ids.*ids\[2\] is 5, a duplicate"):
        FeatureStore([store, store])


@pytest.mark.parametrize("option", ["ids", "id2index"])
def test_a_store_keeps_its_map_when_pytorch_moves_its_rows(option):
    rows, ids = torch.arange(8.0).reshape(8, 1), np.arange(8)
    store = FeatureStore(rows, **{option: ids})
    ids[:] = ids[::-1].copy()
    rows.share_memory_()
    assert store[[0, 1]].tolist() == [[0], [1]]


def test_empty_ids_may_have_any_dtype():
    for ids in (np.array([]), torch.tensor([])):
        assert FeatureStore(np.ones((3, 2)), ids=[4, 5, 6])[ids].shape == (0, 2)


def test_hotness_may_move_or_change_before_the_rows_move():
    rows, hotness = torch.rand(300_000, 1), torch.rand(300_000)
    store = FeatureStore(rows, hotness=hotness, split_ratio=0.0)
    hotness.fill_(torch.nan)
    rows.share_memory_()
    hotness.share_memory_()
    assert store[[5]] == rows[5].item()


def test_hotness_may_be_in_shards():
    rows = random_table((5, 2))
    assert_same(FeatureStore(rows, hotness=[np.ones(2), torch.ones(3)])[[4]], rows[[4]])
    with pytest.raises(ValueError, match="hotness has 4 entries"):
        FeatureStore(rows, hotness=[np.ones(2), np.ones(2)])


def test_a_lookup_of_many_narrow_rows_can_be_interrupted(monkeypatch):
    store, interruptible = FeatureStore(np.ones(4, np.uint8)), []

    def call(function, *arguments):
        interruptible.append(function)
        rowfeed._library.call(function, *arguments)

    monkeypatch.setattr(rowfeed._table, "call", call)
    assert store[np.zeros(300_000, np.int32)].all()
    assert interruptible == [store._lookup]
