"""Unified tensors with shards on GPUs, and gathers into device memory."""

import ctypes
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import driver as cuda
import numpy as np
import pytest
import rowfeed
from rowfeed import FeatureStore, UnifiedTensor
from tables import assert_same, random_table

WAITS = ["cuStreamSynchronize", "cuCtxSynchronize", "cuEventSynchronize"]
ALLOCATIONS = ["cuMemAlloc", "cuMemHostAlloc", "cuMemHostRegister", "cuEventCreate"]


def random_ids(rows, count, seed=1):
    return np.random.default_rng(seed).integers(0, rows, count)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 12, 16, 48, 100, 400, 528, 1001, 4112])
@pytest.mark.parametrize("offset", [0, 1, 4])
def test_any_row_size_and_alignment_from_device_and_host_shards(width, offset):
    table, ids = random_table((300, width), "uint8"), random_ids(300, 333)
    shards = [cuda.Array(table[:100], offset=offset), table[100:200], table[200:]]
    tensor = UnifiedTensor(shards, [0, None, 0])
    for asked in (ids, cuda.Array(ids), cuda.Array(ids.astype("int32"))):
        for out_offset in (0, 2):
            out = cuda.filled((333, width), "uint8", offset=out_offset)
            assert_same(tensor.gather(asked, out).read(), table[ids])
        assert_same(tensor[asked], table[ids])


@pytest.mark.parametrize("shape", [(50,), (50, 3, 5), (50, 0), (0, 4)])
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "int64"])
def test_any_dtype_and_shape(shape, dtype):
    table = random_table(shape, dtype)
    for tensor in (UnifiedTensor([table], [0]), UnifiedTensor(cuda.Array(table))):
        for ids in (np.arange(len(table))[::-1].reshape(2, -1 if len(table) else 0), np.arange(0)):
            assert_same(cuda.gather(tensor, cuda.Array(ids)), table[ids])


@pytest.mark.parametrize(
    "view", [lambda t: t[::-3], lambda t: t[5:, 2:9], lambda t: t.T, lambda t: t[:, 4]]
)
def test_strided_device_arrays_give_the_right_rows(view):
    table = random_table((40, 12))
    tensor, expected = UnifiedTensor(cuda.Array(table).view(view)), view(table)
    ids = cuda.Array(np.arange(2 * len(expected)) // 2).view(lambda ids: ids[::-2])
    assert_same(cuda.gather(tensor, ids), expected[::-1])
    assert_same(tensor[ids], expected[::-1])


def test_a_device_array_is_borrowed_and_not_copied():
    rows = cuda.Array(np.zeros((4, 2)))
    tensors = [UnifiedTensor(rows), UnifiedTensor([rows], [0]), UnifiedTensor([rows], [None])]
    rows.write(np.ones((4, 2)))
    assert [cuda.gather(tensor, [3]).sum() for tensor in tensors] == [2, 2, 0]


def test_one_launch_reads_local_peer_and_host_shards(peers):
    table, ids = random_table((300, 24)), random_ids(300, 1000)
    tensor = UnifiedTensor(np.split(table, 3), [peers[0], None, peers[1]])
    launches = cuda.SIMULATED and cuda.calls("cuLaunchKernel")
    for gpu in peers:
        assert_same(cuda.gather(tensor, cuda.Array(ids, gpu), gpu), table[ids])
    assert not cuda.SIMULATED or cuda.calls("cuLaunchKernel") - launches == 2


def test_a_shard_out_of_reach_comes_through_the_host(strangers):
    table, ids = random_table((200, 24)), random_ids(200, 500)
    tensor = UnifiedTensor(np.split(table, 2), strangers)
    for gpu in strangers:
        assert_same(cuda.gather(tensor, cuda.Array(ids, gpu), gpu), table[ids])


@pytest.mark.simulated
def test_so_does_borrowed_memory_that_peer_access_does_not_cover(peers):
    """As with PyTorch's expandable segments."""
    cuda.configure(virtual_memory=1)
    table, ids, (here, there) = random_table((200, 24)), random_ids(200, 500), peers
    tensor = UnifiedTensor(cuda.Array(table, there))
    assert_same(cuda.gather(tensor, cuda.Array(ids, here), here), table[ids])


@pytest.mark.parametrize("width", [1000, 4096, 70_001])
def test_rows_across_the_edges_of_pinned_chunks(width):
    table = random_table(((1 << 20) // width, width), "uint8")
    store = FeatureStore(table)
    assert_same(cuda.gather(store, cuda.Array(np.arange(len(table)))), table)
    assert (store.stats()["pinned_bytes"], store.stats()["staged_bytes"]) == (table.nbytes, 0)


@pytest.mark.parametrize("copy", [False, True])
def test_two_tensors_over_one_buffer_outlive_each_other(copy):
    table, ids = random_table((2000, 50)), random_ids(1500, 200)
    buffer = UnifiedTensor(table, copy=True) if copy else table
    first, second = FeatureStore(buffer), FeatureStore(buffer if copy else buffer[:1500])
    for store in (first, second):
        assert_same(cuda.gather(store, ids), table[ids])
    del first
    assert_same(cuda.gather(second, ids), table[ids])
    assert second.stats()["pinned_hits"] == 400


def test_memory_that_the_caller_pinned_is_read_in_place():
    memory = cuda.Owned(0, "cuMemHostAlloc", "cuMemFreeHost", 4000, 3)
    table = np.frombuffer((ctypes.c_char * 4000).from_address(memory.ptr), "int32").reshape(-1, 10)
    tensor = UnifiedTensor(table[::-1])
    for value in (1, 2):
        table[0] = value
        assert cuda.gather(tensor, [99]).tolist() == [[value] * 10]
    del tensor


def test_offsets_past_4_gib(tmp_path):
    rows, width = (1 << 20) + 2, 4096
    memory = cuda.Owned(0, "cuMemAlloc_v2", "cuMemFree_v2", rows * width)
    last = random_table((1, width), "uint8")
    huge = cuda.Array(last)
    huge._tensor.data, huge._axes[0][0] = memory.ptr, rows
    with cuda.on(0):
        cuda.call("cuMemcpyHtoD_v2", memory.ptr + (rows - 1) * width, last.ctypes.data, width)
    tensor = UnifiedTensor(huge)
    assert_same(cuda.gather(tensor, cuda.Array(np.array([rows - 1], "int32"))), last)
    del tensor


def test_a_large_batch_of_host_rows_is_sorted_and_comes_back_in_request_order():
    table, ids = random_table((50_000, 4)), random_ids(50_000, 20_000)
    store = FeatureStore(table, split_ratio=0.3, device_groups=[[0]], device=0)
    launches = cuda.SIMULATED and cuda.calls("cuLaunchKernel")
    for asked in (ids, cuda.Array(ids)):
        assert_same(cuda.gather(store, asked), table[ids])
    assert not cuda.SIMULATED or cuda.calls("cuLaunchKernel") - launches == 2 * 4


def test_gathers_are_ordered_on_their_own_streams_with_many_in_flight():
    table, streams = random_table((500, 8)), [cuda.Stream(), cuda.Stream()]
    tensor = UnifiedTensor([table[:250], table[250:]], [0, None])
    successor = UnifiedTensor([(np.arange(500) + 1) % 500], [0])
    outs = [cuda.filled((9, 8), "float32") for _ in range(40)]
    middles = [cuda.filled((9,), "int64") for _ in outs]
    for i, (out, middle) in enumerate(zip(outs, middles, strict=True)):
        ids = random_ids(499, 9, seed=i)
        successor.gather(ids, middle, stream=streams[i % 2])
        ids[:] = -1  # host ids are the caller's again once the call returns
        tensor.gather(middle, out, stream=streams[i % 2])
    del tensor, successor  # this must wait for the gathers
    for i, out in enumerate(outs):
        assert_same(out.read(streams[i % 2]), table[random_ids(499, 9, seed=i) + 1])


@pytest.mark.simulated
@pytest.mark.parametrize("count", [100, 20_000])
def test_a_warm_gather_neither_waits_nor_allocates(count):
    store = FeatureStore(random_table((1000, 4)), split_ratio=0.5, device_groups=[[0]])
    ids, out, stream = random_ids(1000, count), cuda.filled((count, 4), "float32"), cuda.Stream()
    for asked in (ids, cuda.Array(ids)):
        store.gather(asked, out, stream=stream).read(stream)
        before = cuda.calls(*WAITS, *ALLOCATIONS)
        store.gather(asked, out, stream=stream)
        assert cuda.calls(*WAITS, *ALLOCATIONS) == before and cuda.count("pending") > 0


@pytest.mark.parametrize("count", [50, 20_000])
def test_a_captured_gather_replays_with_new_ids_on_any_stream(count):
    table, stream, other = random_table((1000, 4)), cuda.Stream(), cuda.Stream()
    store = FeatureStore(table, ids=np.arange(1000) * 3, split_ratio=0.5, device_groups=[[0]])
    ids, out = cuda.Array(np.zeros(count, int)), cuda.filled((count, 4), "float32")
    store.gather(ids, out).read()
    graph = stream.capture(lambda: store.gather(ids, out, stream=stream))
    for seed in range(2):
        ids.write(random_ids(1000, count, seed) * 3)
        graph.launch(other)
        assert_same(out.read(other), table[random_ids(1000, count, seed)])
    store.check(stream=other)
    ids.write(np.arange(count) == 7)
    graph.launch(other)
    with pytest.raises(IndexError, match=r"ids\[7\] is 1, which is absent"):
        store.check(stream=other)


def test_what_cannot_be_captured_is_refused_and_the_capture_goes_on():
    tensor, stream = UnifiedTensor([np.ones(4)], [0]), cuda.Stream()
    ids, out = cuda.Array([1]), cuda.filled((1,), "float64")
    tensor.gather(ids, out).read()

    def work():
        for arguments in (([1], out), (ids, np.empty(1))):
            with pytest.raises(ValueError, match="cannot be captured"):
                tensor.gather(*arguments, stream=stream)
        tensor.gather(ids, out, stream=stream)

    out.write([0])
    stream.capture(work).launch(stream)
    assert out.read(stream).tolist() == [1]


@pytest.mark.parametrize(
    ("options", "bad", "message"),
    [
        ({}, 3, "but the store has 3 rows"),
        ({}, -(2**63), "but a row number cannot be negative"),
        ({"id2index": np.array([2, -1, 0], "int32")}, 1, "which is absent"),
        ({"id2index": [2, -1, 0]}, 2**40, "but id2index covers only"),
        ({"ids": [0, 2, 2**40]}, 2**41, "which is absent"),
    ],
)
def test_a_bad_id_on_the_device_gives_zeros_and_an_error_from_the_check(options, bad, message):
    store, stream = FeatureStore(np.ones((3, 2)), **options), cuda.Stream()
    ids = np.array([0] * 70 + [bad, 2])
    assert cuda.gather(store, cuda.Array(ids), stream=stream).sum(1).tolist() == [2] * 70 + [0, 2]
    store.check()
    with pytest.raises(IndexError, match=rf"^ids\[70\] is {bad}, {message}"):
        store.check(stream=stream)
    store.check(stream=stream)
    with pytest.raises(IndexError, match=rf"^ids\[70\] is {bad}, {message}"):
        cuda.gather(store, ids)


@pytest.mark.parametrize("next_call", ["gpu ids", "host ids", "host", "index"])
def test_without_a_check_the_next_gather_reports_a_bad_id_once(next_call):
    store, stream = FeatureStore(np.ones((3, 2))), cuda.Stream()
    ids, out = cuda.Array([1]), cuda.filled((1, 2), "float64")
    call = {
        "gpu ids": lambda: store.gather(ids, out).read(),
        "host ids": lambda: store.gather([1], out).read(),
        "host": lambda: store.gather([1]),
        "index": lambda: store[np.array([1])],
    }[next_call]
    cuda.gather(store, cuda.Array([[0, 1, 2], [0, 1, 9]]), stream=stream)
    waits = cuda.SIMULATED and cuda.calls(*WAITS)
    with pytest.raises(IndexError, match=r"earlier gather on GPU 0 .*: ids\[1, 2\] is 9, but"):
        call()
    assert waits == (cuda.SIMULATED and cuda.calls(*WAITS))
    assert call().tolist() == [[1, 1]]
    store.check(stream=stream)


@pytest.mark.simulated
def test_a_gather_does_not_wait_to_learn_of_a_bad_id():
    tensor, ids, out = UnifiedTensor(np.ones(3)), cuda.Array([9]), cuda.Array([5.0])
    tensor.gather(ids, out)
    assert tensor[[0]].tolist() == [1] and cuda.count("pending") > 0
    assert out.read().tolist() == [0]
    with pytest.raises(IndexError, match="is 9"):
        tensor[[0]]


def test_the_bad_id_of_a_thread_that_has_ended_goes_to_any_other():
    tensor = UnifiedTensor(np.ones(3))
    task = in_thread(lambda: (cuda.gather(tensor, cuda.Array([5])), threading.get_native_id())[1])
    while os.path.exists(f"/proc/self/task/{task}"):  # Python's join returns a little early
        os.sched_yield()
    with pytest.raises(IndexError, match="is 5"):
        tensor[[0]]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64"])
def test_ids_of_any_integer_dtype(dtype):
    limits = np.iinfo(dtype)
    ids = np.array([limits.min, 1, min(limits.max, 2**63 - 1)], dtype)
    store = FeatureStore(np.arange(4), ids=[*ids.tolist(), -1])
    assert cuda.gather(store, cuda.Array(ids[::-1])).tolist() == [2, 1, 0]
    store.check()


def test_an_id_past_int64_is_not_taken_for_a_negative_one():
    store = FeatureStore(np.ones(1), ids=[-1])
    assert cuda.gather(store, cuda.Array(np.array([2**64 - 1], "uint64"))).tolist() == [0]
    with pytest.raises(IndexError, match=rf"ids\[0\] is {2**64 - 1}, which does not fit int64"):
        store.check()


def test_a_bad_id_is_never_reported_to_another_thread():
    tensor, outcomes = UnifiedTensor([np.ones(3)], [0]), []
    cuda.gather(tensor, cuda.Array([5]))

    def other():
        outcomes.append(cuda.gather(tensor, cuda.Array([1])).tolist())
        outcomes.append(tensor.check())

    thread = threading.Thread(target=other)
    thread.start()
    thread.join()
    assert outcomes == [[1], None]
    with pytest.raises(IndexError, match="is 5"):
        tensor.check()


def test_bad_device_arguments_are_named():
    rows = cuda.Array(np.arange(4))
    tensor, ids, on_host = UnifiedTensor(rows), cuda.Array([1, 2]), np.zeros(2, int)
    lying = cuda.Array([1, 2])
    lying._tensor.data = on_host.ctypes.data
    for arguments, message in [
        ((ids, cuda.Array([0.0, 0.0])), "out has dtype float64"),
        ((ids, cuda.Array([0, 0, 0])), r"out has shape \[3\]"),
        ((cuda.Array([1.0]), cuda.Array([0])), "ids has dtype float64"),
        ((cuda.Array([1], offset=4), cuda.Array([0])), "ids is not aligned"),
        ((ids, ids), "out overlaps ids"),
        ((range(4), rows), "overlaps the table"),
        ((lying, ids), "is not CUDA memory"),
    ]:
        with pytest.raises(rowfeed.Error, match=message):
            tensor.gather(*arguments)
    with pytest.raises(RuntimeError, match=f"no GPU 99: this process sees {cuda.gpu_count()}"):
        UnifiedTensor([on_host], [99])
    assert cuda.gather(tensor, ids).tolist() == [1, 2]


def test_ids_and_out_on_different_gpus_are_refused(peers):
    with pytest.raises(ValueError, match=f"ids is on GPU {peers[0]}, but out is on GPU {peers[1]}"):
        UnifiedTensor(np.ones(2)).gather(cuda.Array([1], peers[0]), cuda.Array([1.0], peers[1]))


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.simulated
def test_a_check_covers_this_threads_gpus_whatever_others_use(peers, monkeypatch):
    """The bad gather must run only in the check, and the simulator runs work when it is asked
    about an event or frees memory. So nothing here does either on that GPU."""
    monkeypatch.setattr("rowfeed._in_flight.keep", lambda *_: None)
    gc.collect()
    tensor = UnifiedTensor(np.ones(3))
    ids, out = cuda.Array([5], peers[0]), cuda.Array([0.0], peers[0])
    tensor.gather(ids, out)
    for gather in (lambda function: function(), in_thread):
        gather(lambda: cuda.gather(tensor, cuda.Array([1], peers[1]), peers[1]))
    with pytest.raises(IndexError, match="is 5"):
        tensor.check()


def test_a_graphs_bad_id_reaches_the_thread_that_launched_it():
    tensor, stream = UnifiedTensor([np.ones(3)], [0]), cuda.Stream()
    ids, out = cuda.Array([1]), cuda.Array([0.0])
    tensor.gather(ids, out).read()
    graph = stream.capture(lambda: tensor.gather(ids, out, stream=stream))
    ids.write([5])
    with pytest.raises(IndexError, match="is 5"):
        in_thread(lambda: (graph.launch(stream), tensor.check(stream=stream)))


def test_freeing_another_table_does_not_ruin_a_capture():
    tensor, stream = UnifiedTensor([np.ones(3)], [0]), cuda.Stream()
    garbage = [FeatureStore(np.ones(3000), split_ratio=0.5, device_groups=[[0]]) for _ in range(2)]
    ids, out = cuda.Array([1]), cuda.Array([0.0])
    [table.gather(ids, out).read() for table in (tensor, *garbage)]
    out.write([0])

    def work():
        garbage.pop()
        in_thread(garbage.clear)
        tensor.gather(ids, out, stream=stream)

    stream.capture(work).launch(stream)
    assert out.read(stream).tolist() == [1]


def test_a_dlpack_producer_is_told_the_stream():
    tensor, stream, ids, out = (
        UnifiedTensor(np.ones(3)),
        cuda.Stream(),
        *map(cuda.Array, [[1], [0.0]]),
    )
    for given, told in [(stream, stream.ptr), (None, 1)]:
        tensor.gather(ids, out, stream=given).read(given)
        assert ids.consumers_stream == out.consumers_stream == told
