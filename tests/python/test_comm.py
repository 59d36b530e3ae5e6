"""Communicators over torch.distributed, on real ranks."""

import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest
import rowfeed
import torch
import torch.distributed as dist
from processes import in_child, run_python, start_python
from ranks import on_ranks, raised


def sync(comm, seed=5):
    return rowfeed.sync_random_seed(seed, comm=comm)


def test_every_rank_gets_the_first_ranks_seed():
    def work(comm):
        np.random.seed(comm.rank)
        drawn = rowfeed.sync_random_seed(device="cuda")
        return comm.rank, comm.world_size, drawn, sync(comm, 2**64 - 1 - comm.rank), comm.stats()

    drawn = np.random.RandomState(0).randint(2**31)
    stats = {"calls": 2, "bytes_sent": 32, "bytes_received": 32}
    assert on_ranks(3, work) == [(rank, 3, drawn, 2**64 - 1, stats) for rank in range(3)]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_collective_carries_its_bytes(size):
    def work(comm):
        for length in (0, 1, 13, 3_000_001):
            comm.check(length)
        return comm.stats()

    assert (on_ranks(size, work)[0]["bytes_received"] > 3_000_001) == (size > 1)


def test_a_group_that_takes_no_host_memory_gets_copies_on_its_device(monkeypatch):
    """Gloo and the CPU stand in for a backend and a device that this machine lacks."""

    def work(_):
        monkeypatch.setattr(dist, "get_backend_config", lambda group: "xpu:xccl")
        monkeypatch.setattr(rowfeed._comm_torch, "_device", lambda *_: torch.device("cpu"))
        comm = rowfeed.Communicator.from_torch()
        comm.check()
        return sync(comm, comm.rank + 3)

    assert on_ranks(2, work) == [3, 3]


def test_a_group_works_on_the_gpu_that_it_is_bound_to():
    def work(_):
        dist.get_backend_config = lambda group: "cuda:nccl"
        dist.group.WORLD.bound_device_id = torch.device("cuda", 3)
        engine = rowfeed._comm_torch.TorchEngine
        return engine(None).gpu, engine(None, device=1).gpu

    assert on_ranks(1, work) == [(3, 1)]


def test_every_rank_that_is_missing_is_named_and_one_that_was_only_slow_is_not():
    def work(comm):
        time.sleep(comm.rank == 3)
        sync(comm)
        if comm.rank not in (1, 2):
            time.sleep(comm.rank == 3)
            return str(raised(sync, comm))

    first, *_, last = on_ranks(4, work, timeout=4)
    assert "ranks 1, 2 did not arrive" in first and "ranks 1, 2 did not arrive" in last


def test_ctrl_c_ends_the_wait_for_a_rank_that_never_comes_and_the_program_exits(tmp_path):
    code = """
        import os, signal, threading, torch.distributed as dist
        store, rank = sys.argv[1:]
        dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
        comm = rowfeed.Communicator.from_torch()
        if comm.rank == 1:
            sys.stdin.read()
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            comm.check()
        except KeyboardInterrupt:
            print(comm.broken)
        dist.destroy_process_group()
    """
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    with start_python(code, tmp_path / "store", 1, env=loopback) as absent:
        try:
            assert run_python(code, tmp_path / "store", 0, env=loopback) == "True"
        finally:
            absent.kill()


def test_a_lone_process_keeps_its_seed():
    assert rowfeed.sync_random_seed(7) == 7
    with pytest.raises(ValueError, match="seed is -1"):
        rowfeed.sync_random_seed(-1)
    with pytest.raises(TypeError, match=r"must be a rowfeed\.Communicator"):
        rowfeed.sync_random_seed(comm="world")
    with pytest.raises(ValueError, match="call init_process_group"):
        rowfeed.Communicator.from_torch()


def test_a_group_has_its_own_ranks():
    def work(comm):
        group = dist.new_group([1, 2])
        if comm.rank == 0:
            return str(raised(rowfeed.Communicator.from_torch, group))
        assert "cannot be copied" in str(raised(pickle.dumps, comm))
        pair = rowfeed.Communicator.from_torch(group)
        seed = sync(pair, comm.rank)
        dist.destroy_process_group(group)
        del group
        assert "has been destroyed" in str(raised(sync, pair))
        return pair.rank, pair.world_size, seed

    assert on_ranks(3, work) == ["rank 0 is not a member of the group", (0, 2, 1), (1, 2, 1)]


def test_an_exception_on_one_rank_reaches_all_and_the_next_call_works():
    def load(comm):
        with comm.agree():
            if comm.rank == 1:
                raise FileNotFoundError("no shard")

    def work(comm):
        with comm.agree():
            pass
        return raised(load, comm), raised(sync, comm, [3, "x"][comm.rank]), sync(comm, comm.rank)

    (loading, seeding, seed), (own, _, other_seed) = on_ranks(2, work)
    assert isinstance(loading, rowfeed.Error) and type(own) is FileNotFoundError
    assert str(loading) == "rank 1: FileNotFoundError: no shard"
    assert isinstance(seeding, TypeError) and "rank 1: seed is 'x'" in str(seeding)
    assert seed == other_seed == 0


def test_a_second_thread_and_a_forked_child_are_refused():
    def work(comm):
        side = dist.new_group()
        if comm.rank == 1:
            dist.barrier(side)
            return sync(comm), sync(comm)
        assert "forked child" in str(raised(in_child, sync, comm))
        seeds = []
        first = threading.Thread(target=lambda: seeds.append(sync(comm)))
        first.start()
        while not comm.stats()["calls"]:
            time.sleep(0.001)
        assert "in use by another call" in str(raised(sync, comm))
        dist.barrier(side)
        first.join()
        return seeds[0], sync(comm)

    assert on_ranks(2, work) == [(5, 5)] * 2


@pytest.mark.parametrize(
    ("fate", "kind", "timeout"),
    [(signal.SIGKILL, ConnectionError, None), (signal.SIGSTOP, TimeoutError, 2)],
)
def test_a_lost_rank_fails_the_others_and_breaks_the_communicator(fate, kind, timeout):
    def work(comm):
        sync(comm)
        if comm.rank == 1:
            os.kill(os.getpid(), fate)
        return raised(sync, comm), raised(sync, comm)

    (first, second), _ = on_ranks(2, work, timeout=timeout, lost=[1])
    assert ("rank 1 did not arrive" if timeout else "rank 1 died") in str(first)
    assert isinstance(first, kind) and isinstance(first, rowfeed.Error)
    assert isinstance(second, ConnectionError)
    assert "is broken" in str(second) and str(first) in str(second)
