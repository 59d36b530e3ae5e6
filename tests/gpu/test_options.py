"""Gathers on a GPU that convert, fill and write some columns give the bytes of the host's."""

import itertools

import driver as cuda
import numpy as np
import pytest
import rowfeed
from compressed import float_table
from rowfeed import FeatureStore, UnifiedTensor
from tables import assert_same, random_table

FLOATS = ["float16", "bfloat16", "float32", "float64"]
IDS = np.random.default_rng(0).integers(-20, 120, size=70)


def assert_as_on_the_host(table, ids=IDS, before=1, gpu=0, **options):
    """Into columns of a batch, by ids on the host and on the GPU."""
    expected = table.gather(ids, **options).reshape(len(ids), -1)
    columns = slice(before, before + expected.shape[1])
    for given in ids, cuda.Array(ids, gpu):
        batch = cuda.filled((len(ids), columns.stop + 4), expected.dtype, gpu)
        whole = batch.read().copy()
        whole[:, columns] = expected
        table.gather(given, batch.view(lambda all: all[:, columns]), **options)
        assert_same(batch.view(lambda all: all).read(), whole)
        table.check()


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)))
def test_any_bits_of_any_float(source, target):
    for width, before in (3, 1), (36, 4), (36, 1):
        bits = random_table((100, width), source)
        bits[::2] = float_table((50, width), source)
        bits[0, :3] = np.inf, -np.nan, 1e-7
        table = UnifiedTensor([bits[:50], bits[50:]], [0, None])
        assert_as_on_the_host(table, before=before, dtype=target, missing=-1.5)


@pytest.mark.parametrize(
    ("storage", "source"),
    [("int8", "float16"), ("int8", "bfloat16"), ("int8", "float64"), ("bf16", "float32")],
)
def test_compressed_rows(storage, source):
    store = FeatureStore(float_table((100, 8), source), storage=storage)
    for target in FLOATS:
        assert_as_on_the_host(store, before=4, dtype=target, missing=0)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "complex128"])
def test_absent_ids_are_no_error_in_a_graph(dtype):
    store = FeatureStore(random_table((9, 37), dtype), ids=np.arange(9) * 5, device=0)
    stream = cuda.Stream()
    ids = cuda.Array([5, 6, -1])
    out = cuda.filled((3, 37), dtype)
    stream.capture(lambda: store.gather(ids, out, missing=3, stream=stream)).launch(stream)
    assert_same(out.read(stream), store.gather([5, 6, -1], missing=3))
    store.check(stream=stream)


def test_a_selection_in_every_tier(tmp_path):
    rows = float_table((200, 8))
    np.save(tmp_path / "t.npy", rows)
    picked = np.random.default_rng(1).integers(200, size=100)
    tiers = {"split_ratio": 0.3, "device_groups": [[0]]}
    on_gpu = UnifiedTensor(rows, [0]).select(picked)
    tables = [
        on_gpu,
        UnifiedTensor(UnifiedTensor(rows).select(picked), [0]),
        FeatureStore(rows, **tiers).select(picked),
        FeatureStore(UnifiedTensor(rows).select(picked), **tiers),
        FeatureStore(UnifiedTensor(tmp_path / "t.npy").select(picked), host_bytes=640, **tiers),
    ]
    for table in tables:
        assert_same(cuda.gather(table, cuda.Array(np.arange(100))), rows[picked])
        assert_as_on_the_host(table, missing=2)
    assert tables[3].stats()["gpu_hits"] >= 30
    assert_as_on_the_host(FeatureStore(rows).select([]), missing=2)
    assert_same(rowfeed.kmeans(on_gpu, 3, device=0).labels, rowfeed.kmeans(rows[picked], 3).labels)


def test_a_partitioned_store():
    rows = float_table((50, 8))
    store = FeatureStore(rows, ids=np.arange(50) * 2)
    parts = rowfeed.PartitionedStore({"x": (store, rowfeed.RangeBook([0, 100]))})
    out = cuda.filled((70, 12), "float16").view(lambda all: all[:, 2:10])
    parts.exchange({"x": IDS}, out={"x": out}, dtype="float16", missing=1)
    assert_same(out.read(), store.gather(IDS, dtype="float16", missing=1))


def test_a_file_of_many_extents(tmp_path):
    pa = pytest.importorskip("pyarrow")
    rows = float_table((3000, 8))
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.ravel(), 8)})
    with pa.ipc.new_file(tmp_path / "rows.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    store = FeatureStore.open(tmp_path / "rows.arrow")
    ids = np.arange(3000)[::-1].copy()
    assert_same(cuda.gather(store, cuda.Array(ids)), rows[ids])
