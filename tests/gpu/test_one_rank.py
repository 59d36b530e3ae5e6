"""NCCL with a single rank, which is all that a machine with one GPU can run."""

import ctypes

import driver as cuda
import numpy as np
import pytest
import rowfeed
from nccl import on_nccl_ranks

ROWS = np.random.default_rng(0).standard_normal((400, 9), "float32")
IDS = np.random.default_rng(1).integers(400, size=50)
FIT = {"iterations": 2, "init": "kmeans++"}


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 128),)


def on_one_rank(function):
    """A PyTorch for CUDA brings NCCL, so not finding it is a failure."""
    try:
        (result,) = on_nccl_ranks(1, function)
    except pytest.skip.Exception as reason:
        pytest.fail(str(reason))
    return result


def cluster_and_exchange(join):
    comm = join()
    for length in (0, 1, 100_003):
        comm.check(length)
    centroids = rowfeed.kmeans(cuda.Array(ROWS), 5, comm=comm, **FIT).centroids
    store = rowfeed.FeatureStore(ROWS, split_ratio=0.5, device_groups=[[0]])
    tables = {"x": (store, rowfeed.RangeBook([0, len(ROWS)]))}
    out = cuda.filled((len(IDS), 9), "float32")
    with rowfeed.PartitionedStore(tables, comm) as parts:
        parts.exchange({"x": cuda.Array(IDS)}, out={"x": out})
    return centroids, out.read()


def test_collectives_clustering_and_an_exchange():
    centroids, rows = on_one_rank(cluster_and_exchange)
    assert np.array_equal(centroids, rowfeed.kmeans(ROWS, 5, **FIT).centroids)
    assert np.array_equal(rows, ROWS[IDS])


def lend(join):
    nccl = ctypes.CDLL("libnccl.so.2")
    own = ctypes.c_void_p()
    unique_id = UniqueId.from_buffer_copy(join.unique_id)
    with cuda.on(0):
        assert nccl.ncclCommInitRankConfig(ctypes.byref(own), 1, unique_id, 0, None) == 0
    for _ in range(2):  # freeing the first leaves the caller's open
        rowfeed.Communicator.from_nccl(own.value).check()
    return nccl.ncclCommDestroy(own)


def test_the_callers_own_communicator():
    assert on_one_rank(lend) == 0


def count_calls(join):
    join().check()
    return [cuda.calls(name) for name in ("ncclAllReduce", "ncclAllGather", "ncclSend", "ncclRecv")]


@pytest.mark.simulated
def test_one_rank_does_call_each_collective():
    counts = on_one_rank(count_calls)
    assert all(counts), counts


def count_sums(join):
    comm = join()

    def sums(k, iterations):
        before = cuda.calls("ncclAllReduce")
        rowfeed.kmeans(ROWS, k, init="kmeans++", iterations=iterations, device=0, comm=comm)
        return cuda.calls("ncclAllReduce") - before

    return sums(5, 2) - sums(5, 1), sums(5, 0) - sums(4, 0)


@pytest.mark.simulated
def test_one_rank_sums_over_nccl_once_in_an_iteration_and_three_times_in_a_draw():
    assert on_one_rank(count_sums) == (1, 3)
