"""Stores made with `host_copy=False`, whose rows on GPUs are nowhere else."""

import gc
import pickle
import weakref

import driver as cuda
import numpy as np
import pytest
import rowfeed
from compressed import float_table
from processes import in_child, run_python
from rowfeed import FeatureStore, UnifiedTensor
from tables import assert_same, to_torch
from test_handles import PRELUDE, READ_STORE, running
from test_handles import TABLE as SHARED_TABLE

TABLE = float_table((200, 8))
ALL = np.arange(200)
SHUFFLED = np.random.default_rng(0).permutation(200)
HOTNESS = np.random.default_rng(1).permutation(200)


def gpu_only(rows=TABLE, split_ratio=0.4, device_groups=((0,),), **options):
    share = {"split_ratio": split_ratio, "device_groups": device_groups}
    return FeatureStore(rows, host_copy=False, **share, **options)


def sizes(store):
    stats = store.stats()
    return [stats[f"{place}_bytes"] for place in ("gpu_only", "gpu", "shared", "borrowed")]


def assert_has_rows(store, expected, ids=None, gpu=0):
    order = np.random.default_rng(2).permutation(len(expected))
    ids = order if ids is None else ids[order]
    assert_same(store[ids], expected[order])
    assert_same(cuda.gather(store, ids, gpu), expected[order])
    assert_same(cuda.gather(store, cuda.Array(ids, gpu), gpu), expected[order])


@pytest.mark.parametrize("hotness", [None, HOTNESS], ids=["first", "hottest"])
@pytest.mark.parametrize("hot", [1, 80, 200])
def test_each_row_is_held_once(hotness, hot):
    store = gpu_only(split_ratio=hot / 200, hotness=hotness, ids=ALL * 3)
    hottest = ALL[:hot] if hotness is None else np.argsort(-hotness)[:hot]
    assert_same(cuda.gather(store, hottest * 3), TABLE[hottest])
    assert (store.stats()["gpu_hits"], store.stats()["pinned_hits"]) == (hot, 0)
    assert_has_rows(store, TABLE, ALL * 3)
    assert sizes(store) == [32 * hot, 32 * hot, 32 * (200 - hot), 0]
    assert store.stats()["pinned_bytes"] == 32 * (200 - hot)


@pytest.mark.parametrize("convert", [np.copy, to_torch])
def test_the_callers_host_array_is_let_go(convert):
    rows = convert(TABLE.copy())
    store = gpu_only(rows)
    rows[:] = 0
    gone = weakref.ref(rows if convert is np.copy else rows.untyped_storage())
    del rows
    gc.collect()
    assert gone() is None
    assert_has_rows(store, TABLE)


@pytest.mark.parametrize("split_ratio", [0, 0.4, 1])
def test_the_callers_gpu_array_is_kept_while_rows_are_read_from_it(split_ratio):
    rows = cuda.Array(TABLE)
    store = gpu_only(rows, split_ratio)
    kept = weakref.ref(rows)
    del rows
    gc.collect()
    assert (kept() is None) == (split_ratio == 1)
    assert_has_rows(store, TABLE)
    assert_has_rows(FeatureStore.from_handle(store.export()), TABLE)
    assert sizes(store) == [TABLE.nbytes, TABLE.nbytes, 0, 0]


def test_without_rows_on_a_gpu_nothing_changes():
    store = FeatureStore(TABLE, host_copy=False)
    assert sizes(store) == [0, 0, 0, TABLE.nbytes]
    assert sizes(FeatureStore(cuda.Array(TABLE)))[0] == 0
    with pytest.raises(TypeError, match="host_copy is 'no', but must be True or False"):
        FeatureStore(TABLE, host_copy="no")


@pytest.mark.parametrize("seed", range(8))
def test_shards_of_every_kind_with_and_without_a_selection(tmp_path, seed):
    rng = np.random.default_rng(seed)
    np.save(tmp_path / "plain.npy", TABLE[:50])
    np.save(tmp_path / "swapped.npy", TABLE[170:].astype(">f4"))
    shards = [tmp_path / "plain.npy", TABLE[50:90], cuda.Array(TABLE[90:130])]
    shards += [UnifiedTensor(TABLE[130:170], copy=True), tmp_path / "swapped.npy"]
    picked = rng.integers(200, size=150) if seed % 2 else ALL
    rows = UnifiedTensor(shards).select(picked) if seed % 2 else UnifiedTensor(shards)
    hotness = rng.random(len(picked)) if seed % 4 > 1 else None
    store = gpu_only(rows, rng.random(), hotness=hotness)
    assert_has_rows(store, TABLE[picked])
    assert_same(np.asarray(pickle.loads(pickle.dumps(store))), TABLE[picked])


def test_cold_rows_stay_in_their_file_and_the_cache_takes_no_hot_ones(tmp_path):
    np.save(tmp_path / "t.npy", TABLE)
    store = gpu_only(tmp_path / "t.npy", hotness=HOTNESS, host_bytes=50 * 32)
    assert_same(store[ALL], TABLE)
    stats = store.stats()
    assert (stats["cache_hits"], stats["disk_hits"], stats["shared_bytes"]) == (50, 70, 0)
    assert_has_rows(store, TABLE)
    assert_has_rows(gpu_only(tmp_path / "t.npy", 0.9, hotness=HOTNESS, host_bytes=1 << 20), TABLE)


@pytest.mark.simulated
@pytest.mark.parametrize("groups", [[[0], [3, 4]], [[0, 1, 2], [3, 4]]])
def test_each_device_group_reads_its_own_copy_without_the_host(groups):
    made = gpu_only(split_ratio=0.5, device_groups=groups, hotness=HOTNESS)
    store = FeatureStore.from_handle(made.export())
    for gpu in (0, 4):
        assert_has_rows(store, TABLE, gpu=gpu)
    stats = store.stats()
    assert (stats["gpu_hits"] + stats["peer_hits"], stats["pinned_hits"]) == (400, 400)
    assert (stats["staged_bytes"], sizes(store)) == (0, [3200, 6400, 3200, 0])


def test_a_gpu_that_is_no_peer_gets_the_rows_by_way_of_the_host(strangers):
    store = gpu_only(device_groups=[[strangers[0]]], hotness=HOTNESS)
    assert_has_rows(store, TABLE, gpu=strangers[1])
    assert store.stats()["staged_hits"] == 2 * 80


@pytest.mark.parametrize("hotness", [None, HOTNESS], ids=["first", "hottest"])
@pytest.mark.parametrize("storage", [None, "int8"])
def test_every_reader_gets_the_rows(tmp_path, hotness, storage):
    ids = ALL * 3
    reference = FeatureStore(TABLE, ids=ids, storage=storage)
    store = gpu_only(ids=ids, storage=storage, hotness=hotness)
    rows = reference[ids]
    assert_same(np.asarray(store), rows)
    options = {"dtype": "float16", "missing": 7}
    assert_same(store.gather(ALL, **options), reference.gather(ALL, **options))
    assert_same(store.gather_async(ids).result(), rows)
    assert_same(next(iter(rowfeed.Loader(store, [ids])))[1], rows)
    assert_same(UnifiedTensor(store)[SHUFFLED], rows[SHUFFLED])
    assert_same(UnifiedTensor(store, [0])[SHUFFLED], rows[SHUFFLED])

    store.save(tmp_path / "ours")
    reference.save(tmp_path / "reference")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "reference").read_bytes()
    assert pickle.dumps(store) == pickle.dumps(reference)
    assert_has_rows(FeatureStore.from_handle(store.export()), rows, ids)
    assert_has_rows(store.select(SHUFFLED[:50]), rows[SHUFFLED[:50]], ids[SHUFFLED[:50]])

    with_copy = FeatureStore(store)
    assert sizes(with_copy)[0] == 0
    assert_has_rows(FeatureStore([with_copy]), rows, ids)

    parts = rowfeed.PartitionedStore({"x": (store, rowfeed.RangeBook([0, 600]))})
    assert_same(parts.exchange({"x": ids})["x"], rows)
    assert_same(parts.fetch("x", ids).result(), rows)
    out = cuda.filled(rows.shape, rows.dtype)
    parts.exchange({"x": ids}, out={"x": out})
    assert_same(out.read(), rows)

    expected = rowfeed.kmeans(rows, 3, iterations=2).centroids
    for device in (None, "cpu", 0):
        assert_same(rowfeed.kmeans(store, 3, iterations=2, device=device).centroids, expected)


def test_a_forked_child_is_told_that_it_cannot_read_the_rows_on_gpus():
    store = gpu_only()

    def child():
        with pytest.raises(RuntimeError, match=r"only on a GPU.*forked after it started.*spawn"):
            store[[0]]
        return store[ALL[80:]], sizes(store)

    rows, found = in_child(child)
    assert_same(rows, TABLE[80:])
    assert found == sizes(store)


def test_another_process_reads_the_same_gpu_memory():
    everything = np.arange(1000)
    store = gpu_only(SHARED_TABLE, ids=everything * 3, hotness=everything)
    assert run_python(PRELUDE + READ_STORE, store.export().hex(), 0) == "True 400 0 600"


def test_an_importer_is_told_that_the_rows_went_with_their_exporter(tmp_path):
    exporter = """
    store = rowfeed.FeatureStore(table, split_ratio=0.4, device_groups=[[0]], host_copy=False)
    print(store.export().hex())
    input()
    """
    with running(exporter) as program:
        store = FeatureStore.from_handle(bytes.fromhex(program.said))
        assert_has_rows(store, SHARED_TABLE)
    uses = [lambda: store[[0]], lambda: cuda.gather(store, [0]), store.export]
    uses += [lambda: store.save(tmp_path / "t"), lambda: pickle.dumps(store)]
    for use in uses:
        with pytest.raises(OSError, match="their exporter has ended"):
            use()
    assert not (tmp_path / "t").exists()
