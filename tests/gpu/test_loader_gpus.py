"""A loader's batches on a GPU, and `gather_async` into one."""

import itertools

import driver as cuda
import numpy as np
import pytest
import rowfeed
from rowfeed import FeatureStore, Loader

TABLE = np.arange(300 * 10, dtype=np.float32).reshape(300, 10)
BATCHES = [np.arange(step, step + 20 + step % 3) for step in range(12)]


class Rows:
    """Stands in for a PyTorch tensor over a batch's memory."""

    def __init__(self, memory, shape, dtype, _gpu):
        self.memory = memory
        self.address = memory.__cuda_array_interface__["data"][0]
        self.shape = shape
        self.dtype = dtype

    def queue_copy(self, stream):
        """A training step: work on the stream that reads the rows."""
        copy = cuda.filled(self.shape, self.dtype)
        with cuda.on(0):
            cuda.call("cuMemcpyDtoDAsync_v2", copy.ptr, self.address, self.memory.size, stream.ptr)
        return copy


@pytest.fixture
def stream(monkeypatch):
    """It stands in for PyTorch's current stream."""
    current = cuda.Stream()
    monkeypatch.setattr(rowfeed._cuda, "tensor_over", Rows)
    monkeypatch.setattr(rowfeed._cuda, "stream_number", lambda _stream, _gpu: current.ptr)
    return current


@pytest.mark.parametrize("ahead", [0, 2])
def test_the_stream_waits_for_each_batch_and_its_memory_for_the_stream(stream, ahead):
    store = FeatureStore(TABLE, split_ratio=0.3, device_groups=[[0]])
    parts = rowfeed.PartitionedStore({"y": (FeatureStore(TABLE + 1), np.zeros(300, int))})
    copies = []
    addresses = set()
    batches = iter(Loader({"x": store, "y": (parts, "y")}, BATCHES, ahead=ahead, device=0))
    for _, rows in itertools.islice(batches, len(BATCHES)):
        copies.append([each.queue_copy(stream) for each in rows.values()])
        addresses.update(each.address for each in rows.values())
    assert len(addresses) <= 2 * (ahead + 2)
    # On the simulator no step has run yet. This runs the loader's streams first.
    del batches
    for ids, (x, y) in zip(BATCHES, copies, strict=True):
        np.testing.assert_array_equal(x.read(stream), TABLE[ids])
        np.testing.assert_array_equal(y.read(stream), TABLE[ids] + 1)


def test_tables_are_converted_and_filled_into_the_columns_of_one_batch(stream):
    halves = FeatureStore(TABLE[:, :3].astype(np.float16), split_ratio=0.3, device_groups=[[0]])
    parts = rowfeed.PartitionedStore({"y": (FeatureStore(TABLE + 1), np.zeros(300, int))})
    columns = rowfeed.Columns(halves, (parts, "y"))
    ids = np.array([4, -1, 299])
    expected = np.hstack([TABLE[ids, :3].astype(np.float16), TABLE[ids] + 1])
    expected[1] = 7
    ((_, rows),) = Loader(columns, [ids], dtype="float32", missing=7, device=0)
    np.testing.assert_array_equal(rows.queue_copy(stream).read(stream), expected)


def test_kept_batches_outlive_their_loader_and_their_table(stream):
    kept = [rows for _, rows in Loader(FeatureStore(TABLE, storage="f16"), BATCHES, device=0)]
    for ids, rows in zip(BATCHES, kept, strict=True):
        expected = TABLE[ids].astype(np.float16)
        np.testing.assert_array_equal(rows.queue_copy(stream).read(stream), expected)


@pytest.mark.simulated
def test_a_loader_that_is_left_frees_its_memory_and_its_streams(stream):
    store = FeatureStore(TABLE, device=0)
    before = [cuda.count(kind) for kind in ("allocations", "streams")]
    batches = iter(Loader(store, [*BATCHES[:2], [300], *BATCHES], device=0))
    next(batches)
    kept = next(batches)
    with pytest.raises(IndexError, match="batch 2"):
        next(batches)
    del batches
    assert cuda.count("allocations") == before[0] + 1
    del kept
    assert [cuda.count(kind) for kind in ("allocations", "streams")] == before


def test_a_capture_refuses_a_batch_and_survives_one_that_is_freed(stream):
    batches = iter(Loader(FeatureStore(TABLE), BATCHES, device=0, ahead=0))
    held = [next(batches)]

    def work():
        held.clear()
        with pytest.raises(ValueError, match="cannot be captured"):
            next(batches)

    stream.capture(work)
    ids, rows = next(batches)
    assert ids.tolist() == BATCHES[1].tolist()
    np.testing.assert_array_equal(rows.queue_copy(stream).read(stream), TABLE[BATCHES[1]])


def test_a_background_gather_takes_ids_and_an_output_on_the_gpu(tmp_path):
    np.save(tmp_path / "rows.npy", TABLE)
    store = FeatureStore.open(tmp_path / "rows.npy")
    stream = cuda.Stream()
    ids = cuda.Array(BATCHES[4])
    store.prefetch(ids, stream=stream)
    out = cuda.filled((len(BATCHES[4]), 10), np.float32)
    assert store.gather_async(ids, out, stream=stream).result() is out
    np.testing.assert_array_equal(out.read(stream), TABLE[BATCHES[4]])
