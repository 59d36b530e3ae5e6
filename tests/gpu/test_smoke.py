"""What the bundle runs first: GPU memory read by another process, and each kernel once.

It has 30 seconds, so it does not import PyTorch.
"""

import re
from pathlib import Path

import driver as cuda
import numpy as np
import pytest
import rowfeed
from processes import run_python
from thread_ranks import on_threads

ROWS = np.random.default_rng(0).standard_normal((300, 8), "float32")
IDS = np.random.default_rng(1).integers(300, size=100)
IMPORTER = """
    sys.path.insert(0, sys.argv[1])
    import driver as cuda
    tensor = rowfeed.UnifiedTensor.from_handle(bytes.fromhex(sys.argv[2]), device=0)
    store = rowfeed.FeatureStore.from_handle(bytes.fromhex(sys.argv[3]), device=0)
    for table in tensor, store:
        print(cuda.gather(table, cuda.Array(np.arange(300))).tobytes().hex())
    print(store.stats()["gpu_hits"])
"""


def test_gpu_memory_that_one_process_exports_is_read_by_another():
    tensor = rowfeed.UnifiedTensor([ROWS], [0])  # it has no copy on the host
    store = rowfeed.FeatureStore(ROWS, split_ratio=1, device_groups=[[0]])
    handles = tensor.export().hex(), store.export().hex()
    printed = run_python(IMPORTER, Path(__file__).parent, *handles)
    assert printed.split() == [ROWS.tobytes().hex(), ROWS.tobytes().hex(), "300"]


def gather_at_each_width():
    for width in [1, 2, 4, 8, 16]:
        table = np.ascontiguousarray(ROWS.view("uint8")[:, :width])
        found = cuda.gather(rowfeed.UnifiedTensor([table], [0]), cuda.Array(IDS))
        assert np.array_equal(found, table[IDS]), f"rows of {width} bytes"


def decode_one_and_four_values():
    for columns in [3, 8]:
        table = ROWS[:, :columns]
        store = rowfeed.FeatureStore(table, storage="f16", split_ratio=1, device_groups=[[0]])
        expected = table.astype("float16").astype("float32")[IDS]
        assert np.array_equal(cuda.gather(store, cuda.Array(IDS)), expected), f"{columns} columns"
        out = cuda.filled(expected.shape, "float16")
        rowfeed.UnifiedTensor([table], [0]).gather(cuda.Array(IDS), out, dtype="float16")
        assert np.array_equal(out.read(), expected), f"{columns} columns of float32"


def sort_the_reads_of_host_rows():
    ids = np.random.default_rng(2).integers(300, size=16384)
    store = rowfeed.FeatureStore(ROWS[:, :1], device=0)
    assert np.array_equal(cuda.gather(store, cuda.Array(ids)), ROWS[ids, :1])


def cluster():
    options = {"init": "kmeans++", "iterations": 2}
    found = rowfeed.kmeans(cuda.Array(ROWS), 5, **options)
    assert np.array_equal(found.centroids, rowfeed.kmeans(ROWS, 5, **options).centroids)
    distances = np.square(ROWS[:, None] - found.centroids.astype("float64")).sum(2)
    assert np.array_equal(found.labels, distances.argmin(1))


def cluster_in_two_levels_on_two_gpus():
    # Far rows start clusters light enough to be evened out.
    rows = ROWS[:100, :2] ** 5
    options = {"hierarchical": True, "iterations": 3}
    found = rowfeed.kmeans(rows, 8, device=list(range(min(cuda.gpu_count(), 2))), **options)
    assert np.array_equal(found.centroids, rowfeed.kmeans(rows, 8, **options).centroids)


def exchange_between_three_ranks():
    def exchange(comm, _engine):
        mine = np.arange(100) + 100 * comm.rank
        table = rowfeed.FeatureStore(ROWS[mine], ids=mine), rowfeed.RangeBook([0, 100, 200, 300])
        parts = rowfeed.PartitionedStore({"x": table}, comm, map_same_host=False)
        out = cuda.filled((len(IDS), 8), "float32")
        parts.exchange({"x": cuda.Array(IDS)}, out={"x": out})
        assert np.array_equal(out.read(), ROWS[IDS])

    on_threads(exchange)


LAUNCHERS = [
    gather_at_each_width,
    decode_one_and_four_values,
    sort_the_reads_of_host_rows,
    cluster,
    cluster_in_two_levels_on_two_gpus,
    exchange_between_three_ranks,
]


@pytest.mark.parametrize("launch", LAUNCHERS)
def test_kernels(launch):
    launch()


@pytest.mark.simulated
def test_those_are_all_the_kernels_in_the_library():
    library = Path(rowfeed.get_library()).read_bytes()
    kernels = {name.decode() for name in re.findall(rb"\.visible \.entry (\w+)\(", library)}
    for launch in LAUNCHERS:
        launch()
    assert {kernel for kernel in kernels if cuda.calls(kernel)} == kernels != set()
