"""Clustering on GPUs gives the bytes of the CPU, whose own tests check it against NumPy."""

import dataclasses
import gc
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import driver as cuda
import ml_dtypes
import numpy as np
import pytest
import rowfeed
from rowfeed import Assigner, UnifiedTensor, kmeans
from rowfeed._arrays import View
from rowfeed._comm_engine import Engine
from rowfeed._library import check, ffi, lib

ROOM = "ROWFEED_CLUSTER_GPU_BYTES"


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def outcome(result):
    if isinstance(result, rowfeed.Assignment):
        return [(array.shape, array.tobytes()) for array in dataclasses.astuple(result)]
    stats = [dataclasses.replace(one, seconds=0) for one in result.stats]
    return [result.centroids.tobytes(), stats, result.ending, result.labels.tobytes()]


def assert_assigns_alike(rows, centroids, placed=None, device=None, **options):
    placed = cuda.Array(rows) if placed is None else placed
    expected = Assigner(rows, **options).assign(centroids)
    found = Assigner(placed, device=device, **options).assign(centroids)
    np.testing.assert_array_equal(found.labels, expected.labels)
    assert outcome(found) == outcome(expected)


def all_gpus():
    return list(range(min(cuda.gpu_count(), 4)))


def close_calls(shape):
    """Points that are a few units of rounding apart, in two groups far from their median."""
    steps = np.random.default_rng(1).integers(-3, 4, shape)
    return (
        noise(1, shape[1]) * (1 + steps * 2.0**-23) * (-1) ** np.arange(shape[0])[:, None]
    ).astype("float32")


HOSTILE = {
    "ties": lambda shape: np.round(noise(*shape)),
    "duplicates": lambda shape: noise(7, shape[1])[np.arange(shape[0]) * 5 % 7],
    "offset": lambda shape: noise(*shape) + 1e6,
    "close calls": close_calls,
    "subnormal values": lambda shape: noise(*shape) * np.float32(1e-42),
    "subnormal distances": lambda shape: noise(*shape) * np.float32(1e-22),
    "at the limit": lambda shape: np.sign(noise(*shape)) * np.float32(2.0**58),
    "all magnitudes": lambda shape: (
        noise(*shape) * np.float32(10) ** (noise(shape[0], 1) * 9).clip(-40, 16)
    ),
    "zeros": lambda shape: noise(*shape) * 0,
}


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize("kind", HOSTILE)
def test_hostile_rows(kind, metric):
    points = HOSTILE[kind]((330, 5))
    assert_assigns_alike(points[:70], points[60:], metric=metric)


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize(
    ("n", "d", "k"), [(0, 3, 2), (1, 1, 1), (700, 8, 3), (129, 17, 129), (40, 33, 263), (9, 300, 9)]
)
def test_odd_shapes_with_weights(n, d, k, metric):
    weights = np.exp(noise(n, seed=2) * 8) * (np.arange(n) % 5 != 3)
    assert_assigns_alike(noise(n, d), noise(k, d, seed=1), None, 0, metric=metric, weights=weights)


def test_sums_are_exact_and_labels_are_nearest():
    rows, centroids = noise(200, 6), noise(4, 6, seed=1)
    rows[::50] *= 1e12
    found = Assigner(cuda.Array(rows)).assign(centroids)
    ordinary = np.arange(200) % 50 != 0
    nearest = ((rows[:, None].astype("float64") - centroids) ** 2).sum(2).argmin(1)
    assert np.array_equal(found.labels[ordinary], nearest[ordinary])
    sums = [[math.fsum(column) for column in rows[found.labels == c].T] for c in range(4)]
    assert found.sums.tolist() == sums


@pytest.mark.parametrize(
    "dtype", ["float16", ml_dtypes.bfloat16, "float64", "uint8", "int8", "int16", "int64"]
)
def test_every_row_dtype(dtype):
    scale = 1 if np.dtype(dtype).kind in "ui" else 10.0 ** -(np.arange(19) % 9)
    rows = (np.random.default_rng(0).uniform(-128, 128, (90, 19)) * scale).astype(dtype)
    assert_assigns_alike(rows, rows[:11])


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_strided_reversed_and_misaligned_rows(offset):
    whole = noise(120, 12)
    placed = cuda.Array(whole, offset=offset).view(lambda rows: rows[::-2, 1:10])
    assert_assigns_alike(whole[::-2, 1:10], noise(5, 9, seed=1), placed)


OPTIONS = {
    "plain": {},
    "weights": {"weights": np.arange(150) % 4 * 0.3, "init": "kmeans++"},
    "spherical": {"spherical": True, "init": "kmeans++", "restarts": 2},
    "sample": {"max_rows_per_centroid": 9, "weights": np.arange(150), "init": "kmeans++"},
    "hierarchical": {"hierarchical": True},
    "refills": {"init": np.full((6, 18), 9.0)},
    "spherical refills": {"init": np.ones((6, 18)), "spherical": True},
}


@pytest.mark.parametrize("where", ["gpu", "host", "everywhere"])
@pytest.mark.parametrize("name", OPTIONS)
def test_kmeans(name, where, monkeypatch):
    rows, options = noise(150, 18), {"iterations": 3, **OPTIONS[name]}
    rows[::7] = 0
    if where == "everywhere":
        monkeypatch.setenv(ROOM, "8000")
        placed = UnifiedTensor([rows[:20], rows[20:120], rows[120:]], [all_gpus()[-1], None, 0])
    else:
        placed = cuda.Array(rows) if where == "gpu" else rows
    device = {"gpu": None, "host": 0, "everywhere": sorted({0, all_gpus()[-1]})}[where]
    found, expected = kmeans(placed, 6, device=device, **options), kmeans(rows, 6, **options)
    assert outcome(found) == outcome(expected)
    assert "refills" not in name or found.stats[0].splits == 5


def test_few_distinct_rows_on_a_gpu():
    rows = HOSTILE["duplicates"]((50, 3))
    with pytest.warns(RuntimeWarning, match="only 7 distinct"):
        assert outcome(kmeans(cuda.Array(rows), 9)) == outcome(kmeans(rows, 9))


@pytest.mark.parametrize("room", [0, 3000, 10**9])
@pytest.mark.parametrize("home", [None, 0])
def test_several_gpus_with_any_room(home, room, monkeypatch):
    monkeypatch.setenv(ROOM, str(room))
    rows = noise(13 if room == 0 else 500, 7)
    options = {"weights": np.arange(len(rows))}
    assert_assigns_alike(rows, rows[:9], UnifiedTensor([rows], [home]), all_gpus(), **options)


def test_the_cpu_reads_rows_from_a_gpu():
    rows, options = noise(300, 5), {"init": "kmeans++", "spherical": True, "iterations": 2}
    found = kmeans(cuda.Array(rows), 4, device="cpu", **options)
    assert outcome(found) == outcome(kmeans(rows, 4, **options))
    assert np.array_equal(found.predict(rows[:9]), found.labels[:9])


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (-np.inf, "-inf"), (1e30, "1e30, but with 21 columns")]
)
def test_the_first_bad_value_is_named(value, message):
    rows = noise(200, 21)
    rows[[77, 77, 78, 190], [18, 20, 0, 3]] = value
    for device in (None, all_gpus()):
        with pytest.raises(ValueError, match=rf"rows\[77, 18\] is {message}"):
            kmeans(cuda.Array(rows), 3, device=device)


@pytest.mark.parametrize(("value", "message"), [(np.nan, r"\[8, 1\] is NaN"), (1e9, "changed")])
def test_rows_that_change_under_an_assigner_are_an_error(value, message):
    rows = noise(20, 3)
    placed = cuda.Array(rows)
    assigner, rows[8, 1] = Assigner(placed), value
    placed.write(rows)
    with pytest.raises(ValueError, match=message):
        assigner.assign(rows[:4])


@pytest.mark.parametrize(
    ("device", "message"),
    [
        (99, "there is no GPU 99"),
        ([0, 0], "GPU 0 twice"),
        ([0, "cpu"], "the CPU works alone"),
        ([0, None], "cannot hold None"),
        ([], "must name a GPU"),
        (-1, "numbered from 0"),
    ],
)
def test_bad_devices_are_named(device, message):
    with pytest.raises(rowfeed.Error, match=message):
        kmeans(noise(9, 2), 2, device=device)


def test_arrays_on_a_gpu_follow_the_stream():
    rows, weights, stream = noise(60, 5), np.arange(60, dtype="float32"), cuda.Stream()
    assigner, queue = (
        Assigner(rows, weights=cuda.Array(weights), device=0),
        ffi.cast("void *", stream.ptr),
    )
    expected = dataclasses.astuple(Assigner(rows, weights=weights).assign(rows[:4]))
    centroids, *outputs = (cuda.filled(a.shape, a.dtype) for a in (rows[:4], *expected))
    views = [View(array, "array") for array in (centroids, *outputs)]
    # The centroids are right only once the stream has got that far.
    table = UnifiedTensor(rows)
    table.gather(range(4), centroids, stream=stream)
    check(lib.rowfeed_assigner_assign(assigner._handle.get(), *(v.pointer for v in views), queue))
    assert [out.read(stream).tobytes() for out in outputs] == [a.tobytes() for a in expected]

    ids = cuda.Array([59, 0, 7, 7])
    subset = View(ids, "ids").pointer, views[0].pointer
    check(lib.rowfeed_assigner_subset(assigner._handle.get(), *subset, queue))
    assert np.array_equal(centroids.read(stream), rows[[59, 0, 7, 7]])

    found = kmeans(rows, 4, init=cuda.Array(rows[:4]), weights=cuda.Array(weights))
    assert outcome(found) == outcome(kmeans(rows, 4, init=rows[:4], weights=weights))
    check(lib.rowfeed_kmeans_get_centroids(found._handle, views[0].pointer, queue))
    assert np.array_equal(centroids.read(stream), found.centroids)
    predict = found._handle, table._handle.get(), views[1].pointer, ffi.NULL
    check(lib.rowfeed_kmeans_predict(*predict, queue))
    assert np.array_equal(outputs[0].read(stream), found.labels)


class ThreadEngine(Engine):
    """Ranks that are threads of this process."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.world_size, self.slots, self.barrier = rank, len(slots), slots, barrier

    def everyones(self, mine):
        self.slots[self.rank] = bytes(mine)
        self.barrier.wait(20)
        joined = b"".join(self.slots)
        self.barrier.wait(20)
        return joined

    def sum(self, values):
        parts = np.frombuffer(self.everyones(values), "int64").reshape(self.world_size, -1)
        values[:] = parts.sum(0).tobytes()

    def all_gather(self, mine, everyones):
        everyones[:] = self.everyones(mine)

    def all_to_all(self, *_):
        raise NotImplementedError


def test_ranks_may_differ_in_device():
    rows, slots, barrier = noise(100, 5), [b""] * 3, threading.Barrier(3)
    options = {"iterations": 3, "init": "kmeans++", "max_rows_per_centroid": 15}

    def fit(rank, mine, device):
        comm = rowfeed.Communicator._from_engine(ThreadEngine(rank, slots, barrier))
        return outcome(kmeans(mine, 5, device=device, comm=comm, **options))

    with ThreadPoolExecutor(3) as pool:
        shards = [rows[:37], rows[:0], cuda.Array(rows[37:])]
        found = list(pool.map(fit, range(3), shards, [None, 0, None]))
    *expected, labels = outcome(kmeans(rows, 5, **options))
    assert [rank[:-1] for rank in found] == [expected] * 3
    assert b"".join(rank[-1] for rank in found) == labels


def test_the_callers_context_is_left_as_it_was():
    with cuda.on(all_gpus()[-1]):
        before = cuda.get("cuCtxGetCurrent")
        kmeans(noise(20, 2), 2, iterations=1, device=all_gpus())
        assert cuda.get("cuCtxGetCurrent") == before


@pytest.mark.simulated
def test_rows_on_a_gpu_are_not_copied_and_rows_beyond_its_memory_stream():
    def held(rows, **options):
        sizes, before = [], cuda.count("device_bytes")
        watch = {"progress": lambda _: sizes.append(cuda.count("device_bytes") - before)}
        return kmeans(rows, 2, iterations=1, **watch, **options).centroids.tobytes(), sizes[0]

    rows = noise(9000, 16).astype("float64")
    expected = kmeans(rows, 2, iterations=1).centroids.tobytes()
    centroids, extra = held(cuda.Array(rows))
    assert (centroids, extra < rows.nbytes / 4) == (expected, True)
    in_use = (8 << 30) - cuda.free_memory()
    cuda.configure(device_memory=in_use + rows.nbytes - 1)
    assert held(rows, device=0)[0] == expected


@pytest.mark.simulated
def test_a_failure_of_each_driver_call_in_turn_is_an_error_or_harmless(monkeypatch):
    monkeypatch.setenv(ROOM, "64")
    rows = noise(9, 2)
    placed = UnifiedTensor([rows[:2], rows[2:]], [0, None])
    options = {"iterations": 1, "weights": np.arange(9), "init": np.zeros((2, 2))}
    kept = ["allocations", "host_allocations", "streams", "events"]
    expected = kmeans(rows, 2, **options).centroids

    def job():
        assert np.array_equal(kmeans(placed, 2, **options).centroids, expected)

    job()
    # Nothing can be done about a failure to let go, or about one of the calls that this needs.
    releases = ("Free", "FreeHost", "Destroy", "PopCurrent")
    needed_to_let_go = ["cuCtxPushCurrent_v2", "cuThreadExchangeStreamCaptureMode"]
    names = [n for n in cuda.entry_points() if not n.removesuffix("_v2").endswith(releases)]
    before = {name: cuda.calls(name) for name in names}
    job()
    made, errors = {name: cuda.calls(name) - before[name] for name in names}, 0
    live = [cuda.count(what) for what in kept]
    for name in names:
        for skip in range(made[name]):
            cuda.fail(name, skip)
            try:
                job()
            except rowfeed.Error as error:
                assert name in str(error)
                errors += 1
            gc.collect(0)
            cuda.driver.cudasim_drain()
            assert (cuda.violation(), cuda.get("cuCtxGetCurrent")) == ("", 0), (name, skip)
            cuda.driver.cudasim_reset()
            earlier, live = live, [cuda.count(what) for what in kept]
            assert live == earlier or name in needed_to_let_go, (name, skip)
    assert errors > 100


def test_labels_notice_that_borrowed_rows_on_a_gpu_have_changed():
    rows = noise(90, 5)
    placed = cuda.Array(rows)
    kept, lost = (kmeans(placed, 3, iterations=2) for _ in range(2))
    assert outcome(kept) == outcome(kmeans(rows, 3, iterations=2))
    placed.write(rows[::-1].copy())
    with pytest.raises(ValueError, match="the rows have changed"):
        outcome(lost)
