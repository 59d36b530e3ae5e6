"""Which of a store's rows are on which GPU, and what happens when the driver refuses."""

import gc

import driver as cuda
import numpy as np
import pytest
import rowfeed
from rowfeed import FeatureStore, TensorBuilder, UnifiedTensor
from tables import assert_same, random_table, to_torch

TABLE = random_table((1000, 25))
ALL = np.arange(1000)


def hits(store):
    stats = store.stats()
    return [stats[f"{tier}_hits"] for tier in ("gpu", "peer", "pinned", "staged")]


@pytest.mark.parametrize(
    ("share", "hot"),
    [
        *[
            ({"split_ratio": r}, n)
            for r, n in [(0, 0), (0.001, 1), (0.29, 290), (1, 1000), (7, 1000)]
        ],
        *[({"gpu_bytes": b}, n) for b, n in [(99, 0), (100, 1), (10**5, 1000), (10**15, 1000)]],
    ],
)
def test_shares_of_none_one_row_all_and_more_than_all(share, hot):
    store = FeatureStore(TABLE, device_groups=[[0]], **share)
    assert_same(cuda.gather(store, cuda.Array(ALL[:hot])), TABLE[:hot])
    assert hits(store) == [hot, 0, 0, 0]
    assert_same(cuda.gather(store, ALL[::-1]), TABLE[::-1])
    assert_same(store[ALL], TABLE)
    stats = store.stats()
    assert hits(store) == [2 * hot, 0, 1000 - hot, 0] and stats["host_hits"] == 1000
    assert (stats["gpu_bytes"], stats["pinned_bytes"]) == (100 * hot, TABLE.nbytes * (hot < 1000))


@pytest.mark.parametrize("kind", ["ids", "id2index", "id2index32"])
def test_the_hottest_rows_go_to_the_gpu_and_the_id_map_is_applied_there(kind):
    rng = np.random.default_rng(0)
    ids, hotness = rng.permutation(5000)[:1000], rng.integers(0, 50, 1000)
    id2index = np.full(5000, -1, "int32" if kind == "id2index32" else "int64")
    id2index[ids] = ALL
    ids = (ids - 2500) << 50 if kind == "ids" else ids
    mapping = {"ids": cuda.Array(ids)} if kind == "ids" else {"id2index": id2index}
    store = FeatureStore(TABLE, hotness=hotness, split_ratio=0.2, device_groups=[[0]], **mapping)
    order = np.argsort(-hotness, kind="stable")
    assert_same(cuda.gather(store, cuda.Array(ids[order[:200]])), TABLE[order[:200]])
    assert hits(store) == [200, 0, 0, 0]
    assert_same(cuda.gather(store, ids[order[200:]]), TABLE[order[200:]])
    assert hits(store) == [200, 0, 800, 0]


def test_a_group_splits_its_share_with_the_hottest_rows_spread_evenly(peers):
    store = FeatureStore(TABLE, hotness=ALL, split_ratio=0.5, device_groups=[peers])
    assert_same(cuda.gather(store, ALL[-10:], peers[1]), TABLE[-10:])
    assert hits(store) == [5, 5, 0, 0] and store.stats()["gpu_bytes"] == TABLE.nbytes // 2


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("options", "copies", "local_and_peer_by_gpu"),
    [
        ({}, 2, [(200, 400)] * 3 + [(300, 300)] * 2),
        ({"device": 4}, 1, [(0, 0)] * 3 + [(300, 300)] * 2),
        ({"device_groups": [[0], [1, 2]]}, 2, [(600, 0), *[(300, 300)] * 2, (0, 0), (0, 0)]),
        ({"device_groups": [[0, 3]]}, 1, [(300, 0), (0, 300), (0, 300), (300, 0), (0, 300)]),
    ],
)
def test_groups_are_given_or_found_and_may_differ_in_size(options, copies, local_and_peer_by_gpu):
    store = FeatureStore(TABLE, split_ratio=0.6, **options)
    assert store.stats()["gpu_bytes"] == copies * 60_000
    for gpu, (local, peer) in enumerate(local_and_peer_by_gpu):
        before = np.array(hits(store))
        assert_same(cuda.gather(store, cuda.Array(ALL, gpu), gpu), TABLE)
        assert (hits(store) - before).tolist() == [local, peer, 1000 - local - peer, 0]


def test_a_share_of_fewer_rows_than_gpus(peers):
    store = FeatureStore(TABLE, gpu_bytes=100, device_groups=[peers])
    assert_same(cuda.gather(FeatureStore.from_handle(store.export()), ALL, peers[1]), TABLE)


def test_a_store_over_device_rows_reads_them_there_and_keeps_a_host_copy(tmp_path):
    store = FeatureStore(UnifiedTensor([TABLE[:300], cuda.Array(TABLE[300:])]))
    assert_same(cuda.gather(store, ALL), TABLE)
    assert hits(store) == [700, 0, 300, 0] and store.stats()["gpu_bytes"] == 70_000
    before = cuda.SIMULATED and cuda.calls()
    store.save(tmp_path / "t.safetensors")
    assert_same(store[ALL], TABLE)
    assert before == (cuda.SIMULATED and cuda.calls())
    assert_same(FeatureStore.open(tmp_path / "t.safetensors")[ALL], TABLE)


def test_a_builder_takes_blocks_from_a_gpu():
    builder = TensorBuilder(TABLE.shape, "float32")
    builder.write(0, cuda.Array(TABLE.T).view(np.transpose))
    assert_same(builder.finish()[ALL], TABLE)


def test_a_mapped_file_is_read_whether_or_not_it_can_be_pinned(tmp_path):
    np.save(tmp_path / "t.npy", TABLE)
    for allowed in (0, 1):
        if cuda.SIMULATED:
            cuda.configure(pin_files=allowed)
        store = FeatureStore.open(tmp_path / "t.npy", split_ratio=0.1, device_groups=[[0]])
        assert_same(cuda.gather(store, cuda.Array(ALL)), TABLE)
        assert not cuda.SIMULATED or hits(store) == [100, 0, 900 * allowed, 900 * (1 - allowed)]


@pytest.mark.simulated
def test_refused_pinning_is_undone_and_staged_copies_give_the_same_rows():
    table, rng = random_table((3000, 1024)), np.random.default_rng(0)
    store = FeatureStore(table, ids=np.arange(3000) * 2, gpu_bytes=409_600, device_groups=[[0]])
    registrations, rows = cuda.count("registrations"), rng.integers(0, 3000, 4500)
    cuda.fail("cuMemHostRegister", skip=5, status=2)
    assert_same(cuda.gather(store, rows * 2), table[rows])
    assert cuda.count("registrations") == registrations
    stats, hot = store.stats(), (rows < 100).sum()
    assert (stats["pinned_bytes"], stats["staged_bytes"]) == (0, table.nbytes)
    assert hits(store) == [hot, 0, 0, 4500 - hot]

    ids, expected = rows * 2, table[rows]
    ids[4321], expected[4321] = 1, 0
    assert_same(cuda.gather(store, cuda.Array(ids)), expected)
    with pytest.raises(IndexError, match=r"ids\[4321\] is 1"):
        store.check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_ratio": -0.1}, "split_ratio is -0.1"),
        ({"split_ratio": float("nan")}, "split_ratio is NaN"),
        ({"split_ratio": "half"}, "must be a number"),
        ({"gpu_bytes": -1}, "gpu_bytes is -1"),
        ({"split_ratio": 0.5, "gpu_bytes": 1}, "both split_ratio and gpu_bytes"),
        ({"hotness": [1, 2]}, "hotness has 2 entries, but the table has 1000 rows"),
        ({"hotness": np.where(ALL == 7, np.nan, 1)}, r"hotness\[7\] is NaN"),
        ({"device_groups": [[0], []]}, "device group 1 is empty"),
        ({"device_groups": [[0], [0]]}, "GPU 0 is in the device groups twice"),
        ({"device_groups": [0, 1]}, "must be like"),
        ({"device_groups": [[99]]}, "no GPU 99"),
        ({"device": "cuda:99"}, "no GPU 99"),
        ({"device": -2}, "numbered from 0"),
    ],
)
def test_bad_tier_options_are_named(options, message):
    with pytest.raises(rowfeed.Error, match=message):
        FeatureStore(TABLE, **options)


@pytest.mark.simulated
def test_a_share_that_does_not_fit_says_how_much_is_free():
    cuda.configure(device_memory=cuda.count("device_bytes") + (1 << 20))
    with pytest.raises(MemoryError, match=r"bytes for rows on GPU 0, with \d+ free"):
        FeatureStore(np.ones(1 << 22), split_ratio=1, device_groups=[[0]])


def current_context():
    return cuda.get("cuCtxGetCurrent")


def test_the_callers_context_is_left_as_it_was():
    def use():
        before = current_context()
        store = FeatureStore(TABLE, split_ratio=0.5, device=0)
        assert current_context() == before
        cuda.gather(FeatureStore.from_handle(store.export()), cuda.Array([-1]))
        store.check()
        store.stats()
        del store
        assert current_context() == before

    use()
    with cuda.on(cuda.gpu_count() - 1):
        use()


@pytest.mark.simulated
def test_a_failure_of_each_driver_call_in_turn_is_an_error_or_harmless():
    table = TABLE[:700]
    ids, many = cuda.Array(ALL[:700]), cuda.Array(np.zeros(16384, "int32"))
    outs = [cuda.filled(table.shape, "float32") for _ in range(2)]
    lent, big = cuda.Array(table[:50], 1), cuda.filled((16384, 25), "float32")
    kept = ["allocations", "host_allocations", "registrations", "ipc_opens", "streams", "events"]

    def job():
        tensor = UnifiedTensor([lent, table[50:99], table[99:]], [1, 0, None])
        store = FeatureStore(tensor, id2index=ALL[:700], split_ratio=0.1, device_groups=[[0, 1]])
        FeatureStore.from_handle(store.export()).gather(ids, outs[0])
        store.gather(range(700), outs[1])
        store.gather(many, big)
        store.check()
        store.stats()
        return tensor[range(700)]

    job()
    names = cuda.fallible_calls()
    # Destructors make these too, and leak rather than go on without them.
    needed_to_let_go = [
        "cuCtxPushCurrent_v2",
        "cuThreadExchangeStreamCaptureMode",
        "cuCtxSynchronize",
    ]
    before = {name: cuda.calls(name) for name in names}
    job()
    made, errors = {name: cuda.calls(name) - before[name] for name in names}, 0
    live = [cuda.count(what) for what in kept]
    for name in names:
        for skip in range(made[name]):
            for out in outs:
                out.write(np.zeros_like(table))
            cuda.fail(name, skip)
            try:
                found = job()
            except rowfeed.Error as error:
                assert name in str(error)
                errors += 1
            else:
                for rows in (found, outs[0].read(), outs[1].read()):
                    assert_same(rows, table)
            gc.collect(0)
            cuda.driver.cudasim_drain()
            assert (cuda.violation(), current_context()) == ("", 0), (name, skip)
            cuda.driver.cudasim_reset()
            earlier, live = live, [cuda.count(what) for what in kept]
            assert live == earlier or name in needed_to_let_go, (name, skip)
    assert errors > 100


def test_moving_a_torch_tensor_leaves_its_stores_gpu_rows_alone():
    rows = to_torch(TABLE)
    store = FeatureStore(rows, split_ratio=0.5, device_groups=[[0]])
    cuda.gather(store, ALL)
    rows.share_memory_()
    assert_same(cuda.gather(store, ALL), TABLE)
    assert hits(store) == [1000, 0, 1000, 0]


def test_the_pinned_copy_of_borrowed_rows_is_counted():
    stats = FeatureStore(TABLE, device=0).stats()
    assert stats["shared_bytes"] == stats["borrowed_bytes"] == TABLE.nbytes


@pytest.mark.parametrize("storage", [None, "f16"])
def test_gpu_cache_and_file_each_serve_their_share(tmp_path, storage):
    path = tmp_path / "table.safetensors"
    source = FeatureStore(np.random.default_rng(0).random((1000, 25), "float32"), storage=storage)
    source.save(path)
    row_bytes = 50 if storage else 100
    hotness = np.random.default_rng(1).permutation(1000)
    store = FeatureStore.open(
        path,
        hotness=hotness,
        gpu_bytes=100 * row_bytes,
        host_bytes=300 * row_bytes,
        device_groups=[[0]],
    )
    assert_same(cuda.gather(store, ALL), source[ALL])
    assert_same(cuda.gather(store, cuda.Array(ALL[::-1].copy())), source[ALL[::-1]])
    stats = store.stats()
    assert hits(store) == [200, 0, 0, 1800]
    assert (stats["cache_hits"], stats["disk_hits"], stats["pinned_bytes"]) == (400, 1400, 0)
