"""Real PyTorch CUDA tensors. PyTorch cannot run on the simulated driver, so only the bundle runs
this file; its name keeps it out of the other runs."""

import driver as cuda
import numpy as np
import pytest
import rowfeed
import torch
from processes import in_child, run_python
from rowfeed import FeatureStore, UnifiedTensor
from tables import DTYPES, assert_same, random_table, to_torch

TABLE = torch.arange(400_000.0).view(-1, 100)
IDS = torch.randint(4000, (20_000,), generator=torch.Generator().manual_seed(0))


def tiered(**options):
    return FeatureStore(TABLE, split_ratio=0.3, device_groups=[[0]], **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_comes_back_on_the_gpu_of_the_ids(dtype):
    table = random_table((50, 7), dtype)
    rows = to_torch(table)
    found = UnifiedTensor([rows[:20].cuda(), rows[20:]])[torch.arange(49, -1, -1).cuda()]
    assert found.is_cuda
    assert_same(found, table[::-1])


def test_results_follow_the_device_rules_and_come_from_torchs_allocator():
    store, before = tiered(device=0), torch.cuda.memory_allocated()
    found = store[IDS]
    assert found.is_cuda and torch.cuda.memory_allocated() - before >= found.nbytes
    assert_same(found, TABLE[IDS])
    assert isinstance(store[IDS.numpy()], np.ndarray)
    assert store.gather(IDS.cuda(), device="cpu").is_cpu and tiered()[IDS].is_cpu
    assert_same(store[IDS.cuda().view(100, -1).t()], TABLE[IDS.view(100, -1).t()])


@pytest.mark.parametrize("explicit", [False, True])
def test_a_gather_on_a_side_stream_sees_ids_that_are_written_late(explicit):
    store, side = tiered(device=0), torch.cuda.Stream()
    ids, final = torch.zeros_like(IDS).cuda(), IDS.cuda()
    store[ids]
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(400_000_000)
        ids.copy_(final)
        found = None if explicit else store[ids]
    found = store.gather(ids, stream=side) if explicit else found
    assert not side.query(), "the gather waited for the stream"
    side.synchronize()
    assert_same(found, TABLE[IDS])


def test_torch_captures_a_gather_in_a_graph():
    store, ids, graph = tiered(), torch.zeros_like(IDS).cuda(), torch.cuda.CUDAGraph()
    store[ids]
    with torch.cuda.graph(graph):
        found = store[ids] + 1
    ids.copy_(IDS)
    graph.replay()
    assert_same(found, TABLE[IDS] + 1)


def test_capture_under_the_cuda_malloc_async_back_end():
    program = """
        import torch
        tensor = rowfeed.UnifiedTensor([np.arange(100)], [0])
        ids = torch.zeros(5, dtype=torch.int64, device="cuda")
        graph = torch.cuda.CUDAGraph()
        tensor[ids]
        with torch.cuda.graph(graph):
            rows = tensor[ids + 1]
        ids += 6
        graph.replay()
        print(torch.cuda.get_allocator_backend(), rows.tolist())
    """
    printed = run_python(program, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert printed == "cudaMallocAsync [7, 7, 7, 7, 7]"


def test_a_bad_id_leaves_cuda_usable():
    store = tiered()
    assert not store[torch.tensor([4000], device="cuda")].any()
    with pytest.raises(IndexError, match=r"ids\[0\] is 4000"):
        store.check()
    assert torch.ones(3, device="cuda").sum() == 3


def test_torchs_pinned_memory_is_read_in_place():
    table = TABLE.pin_memory()
    store = FeatureStore(table, device=0)
    table[5] = -1
    assert (store[torch.tensor([5])] == -1).all()


def test_torchs_current_device_is_left_alone():
    last = cuda.gpu_count() - 1
    with torch.cuda.device(last):
        assert tiered(device=0)[IDS].device.index == 0
        assert torch.cuda.current_device() == last


def look_up(table):
    rows = table[IDS.cuda()].cpu().numpy()
    return rows, table.stats()["gpu_hits"] if isinstance(table, FeatureStore) else None


def test_spawned_workers_read_the_parents_gpu_memory():
    for table, hits in [(tiered(), int((IDS < 1200).sum())), (UnifiedTensor(TABLE.cuda()), None)]:
        rows, counted = in_child(look_up, table, method="spawn")
        assert_same(rows, TABLE[IDS])
        assert counted == hits


def test_pytorchs_nccl_process_group_of_one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    meeting = (tmp_path / "meeting").as_uri()
    gpu = torch.device("cuda", cuda.gpu_count() - 1)
    torch.distributed.init_process_group("nccl", meeting, rank=0, world_size=1, device_id=gpu)
    try:
        comm = rowfeed.Communicator.from_torch()
        comm.check()
        found = rowfeed.kmeans(TABLE.to(gpu), 10, iterations=2, comm=comm)
    finally:
        torch.distributed.destroy_process_group()
    assert_same(found.centroids, rowfeed.kmeans(TABLE, 10, iterations=2).centroids)


def test_kmeans_of_a_cuda_tensor_has_the_bytes_of_the_cpus():
    rows = torch.randn(20_000, 33, generator=torch.Generator().manual_seed(1))
    expected, found = rowfeed.kmeans(rows, 100), rowfeed.kmeans(rows.cuda(), 100)
    assert found.centroids.is_cuda
    assert_same(found.centroids, expected.centroids)
    assert_same(found.labels, expected.labels)


def test_an_explicit_stream_also_orders_the_copy_of_strided_ids_and_the_allocation():
    store, side, ids = tiered(device=0), torch.cuda.Stream(), IDS.cuda().view(100, -1).t()
    store[ids]
    for stream, busy in [(side, torch.cuda.default_stream()), (torch.cuda.default_stream(), side)]:
        torch.cuda.synchronize()
        with torch.cuda.stream(busy):
            torch.cuda._sleep(200_000_000)
            found = store.gather(ids, stream=stream.cuda_stream)
        torch.cuda.synchronize()
        assert_same(found, TABLE[IDS.view(100, -1).t()])


@pytest.mark.parametrize(("d", "k"), [(32, 1000), (131, 4099)])
def test_clustering_cuda_tensors_gives_cuda_tensors_with_the_bytes_of_the_cpu(d, k):
    rows = torch.randn(100_000, d, generator=torch.Generator().manual_seed(0))
    expected, placed = rowfeed.kmeans(rows, k, iterations=3), rows.cuda()
    found = rowfeed.kmeans(placed, k, iterations=3)
    step = rowfeed.Assigner(placed).assign(found.centroids)
    assert found.centroids.is_cuda and found.labels.is_cuda and step.sums.is_cuda
    assert_same(found.centroids, expected.centroids)
    assert_same(found.labels, expected.labels)
    assert_same(step.sums, rowfeed.Assigner(rows).assign(expected.centroids).sums)


def test_a_loaders_batches_are_safe_on_a_stream_that_runs_late():
    batches = IDS.view(20, -1)
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _, rows in rowfeed.Loader(tiered(), batches, device="cuda"):
            torch.cuda._sleep(20_000_000)
            sums.append(rows.double().sum())
        assert rows.is_cuda and rows.dtype == TABLE.dtype
        assert_same(torch.stack(sums), TABLE[batches].double().sum((1, 2)))


@pytest.mark.parametrize("max_sms", [None, 2])
def test_later_gathers_take_the_short_path_to_the_same_rows(max_sms):
    store = tiered(device=0, host_copy=False)
    out = torch.zeros(100, 100, device="cuda")
    for ids in (IDS.cuda(), IDS.cuda().int(), IDS[:999], IDS.cuda()):
        assert_same(store.gather(ids, max_sms=max_sms), TABLE[ids.cpu()])
        assert_same(store.gather(ids[-100:], out, max_sms=max_sms), TABLE[ids[-100:].cpu()])
