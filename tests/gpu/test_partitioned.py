"""Exchanges and fetches into device memory, between real processes on NCCL."""

import concurrent.futures as futures

import driver as cuda
import numpy as np
import pytest
import rowfeed
from compressed import decoded
from nccl import on_nccl_ranks
from partitions import LOOPBACK, TABLES, assert_rows, owned_by, share, some_ids

ALL = np.arange(len(TABLES["x"]))


def connect(join, ranks, **options):
    tiers = {"split_ratio": 0.5, "device_groups": [[join.rank]]}
    tables = {name: share(name, join.rank, ranks, **tiers) for name in TABLES}
    return rowfeed.PartitionedStore(tables, join(), listen=LOOPBACK, **options), tables


def room(name, ids, gpu):
    """On the host for None, and otherwise as badly aligned as its type allows."""
    shape, dtype = (*np.shape(ids), *TABLES[name].shape[1:]), TABLES[name].dtype
    return np.zeros(shape, dtype) if gpu is None else cuda.filled(shape, dtype, gpu, dtype.itemsize)


def exchange(parts, request, gpu, stream=None):
    out = {name: room(name, ids, gpu) for name, ids in request.items()}
    given = {n: ids if gpu is None else cuda.Array(ids, gpu) for n, ids in request.items()}
    parts.exchange(given, out=out, stream=stream)
    for name, ids in request.items():
        assert_rows(out[name] if gpu is None else out[name].read(stream), ids, name)


def look_up(join, mapped):
    (parts, _), rank = connect(join, 3, map_same_host=mapped and join.rank != 2), join.rank
    request = {name: some_ids(rank, (20, 6), name) for name in TABLES}
    exchange(parts, request, rank, cuda.Stream(rank))
    exchange(parts, request, [None, 1, 0][rank])  # the host, the engine's GPU, and another
    exchange(parts, [{"x": owned_by(0, 3)[:9]}, {"y": ALL[:0]}, {"x": ALL}][rank], rank)
    stream = cuda.Stream(rank)
    for name, ids in request.items():
        out = room(name, ids, rank)
        future = parts.fetch(name, cuda.Array(ids, rank), out=out, stream=stream)
        assert_rows(future.result().read(stream), ids, name)
    parts.exchange({})


@pytest.mark.parametrize("mapped", [False, True])
def test_rows_reach_the_gpu_from_every_source(mapped):
    on_nccl_ranks(3, look_up, mapped)


def use_the_threads_own_stream(join):
    (parts, _), ids = connect(join, 2, map_same_host=False), some_ids(join.rank, 50)
    out = room("x", ids, join.rank)
    parts.exchange({"x": ids}, out={"x": out}, stream=2)
    cuda.synchronize(join.rank)
    assert_rows(out.read(), ids)
    out = room("x", ids, join.rank)
    assert futures.wait([parts.fetch("x", ids, out=out, stream=2)], 60).done
    assert_rows(out.read(), ids)
    parts.exchange({})


def test_the_per_thread_stream_orders_an_exchange_but_never_reaches_nccl():
    on_nccl_ranks(2, use_the_threads_own_stream)


def decode(join, storage):
    rank, table = join.rank, TABLES["x"]
    tables = {"x": share("x", rank, 3, storage=storage, split_ratio=0.5, device_groups=[[rank]])}
    parts = rowfeed.PartitionedStore(tables, join(), listen=LOOPBACK, map_same_host=rank != 2)
    ids = some_ids(rank, 90)
    exchanged = parts.exchange({"x": ids}, out={"x": room("x", ids, rank)})["x"]
    for out in exchanged, parts.fetch("x", ids, out=room("x", ids, rank)).result():
        assert out.read().tobytes() == decoded(table, storage)[ids].tobytes()
    parts.exchange({})


def test_compressed_rows_are_decoded_on_the_gpu_that_asked():
    on_nccl_ranks(3, decode, "int8")


def convert_and_fill(join, missing):
    parts, _ = connect(join, 3, map_same_host=join.rank != 2)
    ids = some_ids(join.rank, 90)
    expected = TABLES["x"][ids].astype("float64")
    if missing is not None:
        ids[::7] = -1
        expected[::7] = missing
    options = {"dtype": "float64", "missing": missing}
    for way in "exchange", "fetch":
        batch = cuda.filled((90, expected.shape[1] + 3), "float64", join.rank)
        whole = batch.read().copy()
        whole[:, 1:-2] = expected
        out = batch.view(lambda all: all[:, 1:-2])
        if way == "exchange":
            parts.exchange({"x": ids}, out={"x": out}, **options)
        else:
            parts.fetch("x", ids, out=out, **options).result()
        np.testing.assert_array_equal(batch.view(lambda all: all).read(), whole)
    parts.exchange({})


@pytest.mark.parametrize("missing", [None, 2.5])
def test_rows_from_every_source_are_converted_into_some_columns(missing):
    on_nccl_ranks(3, convert_and_fill, missing)


def serve_from_tiers(join):
    (parts, tables), ids = connect(join, 2, map_same_host=False), owned_by(1 - join.rank, 2)
    exchange(parts, {"x": np.tile(ids, 2)}, join.rank)
    stats, mine = tables["x"][0].stats(), len(owned_by(join.rank, 2))
    assert (stats["gpu_hits"], stats["pinned_hits"]) == (mine // 2, mine - mine // 2)


def test_over_nccl_the_owners_gpu_gathers_the_rows():
    on_nccl_ranks(2, serve_from_tiers)


def fail_and_go_on(join):
    rank, lost = join.rank, owned_by(1, 2)[0]
    ids = np.setdiff1d(owned_by(rank, 2), lost)
    tables = {"x": (rowfeed.FeatureStore(TABLES["x"][ids], ids=ids), share("x", 0, 2)[1])}
    parts = rowfeed.PartitionedStore(tables, join(), map_same_host=False)
    good = owned_by(1 - rank, 2)[1:30]
    exchange(parts, {"x": good}, rank)

    out = room("x", [0], rank)
    before = out.read()
    with pytest.raises(IndexError, match=f"rank 1: asked by rank 0.* id {lost} "):
        parts.exchange({"x": [good[0] if rank else lost]}, out={"x": out})
    assert out.read().tobytes() == before.tobytes()
    if cuda.SIMULATED:
        if rank == 1:
            cuda.fail("cuLaunchKernel")
        with pytest.raises(RuntimeError, match="rank 1: cuLaunchKernel failed"):
            exchange(parts, {"x": good}, rank)
    exchange(parts, {"x": good}, rank)


def test_a_failure_on_one_rank_reaches_ranks_that_receive_on_the_gpu():
    on_nccl_ranks(2, fail_and_go_on)


class Produced:
    """An array that notes which stream its producer is asked to order."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None, **options):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, **options)


@pytest.mark.parametrize("call", ["exchange", "fetch"])
def test_producers_are_told_the_callers_stream(call):
    parts, stream = rowfeed.PartitionedStore({"x": share("x", 0, 1)}), cuda.Stream()
    ids, out = Produced(cuda.Array(ALL[:5])), Produced(room("x", ALL[:5], 0))
    if call == "exchange":
        parts.exchange({"x": ids}, out={"x": out}, stream=stream)
    else:
        parts.fetch("x", ids, out=out, stream=stream).result()
    assert_rows(out.array.read(stream), ALL[:5])
    assert set(ids.streams) == set(out.streams) == {stream.ptr}


def test_outputs_that_overlap_on_a_gpu_are_refused():
    parts = rowfeed.PartitionedStore({name: share("x", 0, 1) for name in "ab"})
    out = room("x", [1], 0)
    with pytest.raises(ValueError, match="overlap"):
        parts.exchange({"a": [1], "b": [2]}, out={"a": out, "b": out})


def test_a_lookup_refuses_to_be_captured():
    parts = rowfeed.PartitionedStore({"x": share("x", 0, 1)})
    stream, out = cuda.Stream(), {"x": room("x", [1], 0)}
    with pytest.raises(ValueError, match="cannot be captured"):
        stream.capture(lambda: parts.exchange({"x": [1]}, out=out, stream=stream))
