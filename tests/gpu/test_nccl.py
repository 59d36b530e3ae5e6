"""NCCL as an engine, between real processes."""

import ctypes
import os
import signal
import threading
import time

import driver as cuda
import numpy as np
import pytest
import rowfeed
from nccl import on_nccl_ranks
from processes import run_python
from rowfeed._comm_engine import Engine

ROWS = np.random.RandomState(0).standard_normal((400, 9)).astype(np.float32)


def cluster(join):
    comm = join()
    for length in (0, 1, 100_003):
        comm.check(length)
    mine = np.split(ROWS, [4, 4])[comm.rank]
    with pytest.raises(ValueError, match="rank 1: k is 0"):
        rowfeed.kmeans(mine, 0 if comm.rank == 1 else 20, comm=comm)
    seed = rowfeed.sync_random_seed(7 + comm.rank, comm=comm)
    return rowfeed.kmeans(mine, 20, iterations=3, seed=seed, comm=comm).centroids.tobytes()


def test_ranks_give_the_bytes_of_one_process():
    alone = rowfeed.kmeans(ROWS, 20, iterations=3, seed=7).centroids.tobytes()
    assert on_nccl_ranks(3, cluster) == [alone] * 3


def send_much(join):
    comm = join()
    comm.check(35_000_001)
    stats = comm.stats()
    assert cuda.get("cuCtxGetCurrent") == 0
    del comm
    left = [cuda.count(what) for what in ("communicators", "allocations", "events", "pending")]
    return stats["bytes_received"], (cuda.calls("ncclCommDestroy"), left)


@pytest.mark.simulated
def test_long_messages_go_in_rounds_and_freeing_leaves_nothing():
    (received, ending), (_, other_ending) = on_nccl_ranks(2, send_much)
    assert received > 3 * 35_000_001 and ending == other_ending == (1, [0, 0, 0, 0])


def lose_a_rank(join, fate):
    comm = join(timeout=3)
    comm.check()
    if comm.rank == 1:
        os.kill(os.getpid(), fate)
    # A real NCCL notices some deaths by itself.
    with pytest.raises(TimeoutError if cuda.SIMULATED else OSError, match="on rank 0: NCCL"):
        comm.check()
    with pytest.raises(ConnectionError, match="is broken"):
        comm.check()
    cuda.synchronize()  # which would hang behind a kernel that had not been aborted
    if cuda.SIMULATED:
        assert (cuda.count("communicators"), cuda.count("allocations")) == (0, 0)
    return comm.broken


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_ends_in_a_clean_abort_at_the_deadline(fate):
    assert on_nccl_ranks(2, lose_a_rank, fate, lost=[1]) == [True, None]


@pytest.mark.simulated
def test_a_release_that_cannot_abort_from_another_thread_is_refused():
    code = """
        try:
            rowfeed.Communicator.nccl_unique_id()
        except rowfeed.Error as error:
            print(error)
    """
    env = {"LD_LIBRARY_PATH": f"{cuda.SIMULATOR}/nccl", "CUDASIM_NCCL_VERSION": "21805"}
    assert "needs NCCL 2.19 or later, but this is 2.18" in run_python(code, env=env)


def be_late(join):
    comm = join()
    time.sleep(comm.rank)
    return rowfeed.sync_random_seed(5 + comm.rank, comm=comm)


def test_a_slow_rank_is_waited_for():
    assert on_nccl_ranks(2, be_late) == [5, 5]


def wait_in_vain(join):
    comm = join(timeout=600)
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        comm.check()
    return comm.broken


def test_ctrl_c_ends_the_wait_for_a_rank_that_never_comes():
    assert on_nccl_ranks(2, wait_in_vain, lost=[1]) == [True, None]


def fail_on_one_rank(join, call):
    comm = join(timeout=600)
    if comm.rank == 1:
        cuda.fail(call, status=2)
    with pytest.raises(rowfeed.Error) as raised:
        comm.check()
    return str(raised.value), comm.broken, cuda.count("communicators")


@pytest.mark.simulated
@pytest.mark.parametrize("call", ["ncclAllReduce", "ncclRecv", "cuMemcpyDtoHAsync"])
def test_a_failure_on_one_rank_aborts_the_others_before_their_deadline(call):
    (message, *state), (_, *own_state) = on_nccl_ranks(2, fail_on_one_rank, call)
    assert "another rank has aborted" in message and state == own_state == [True, 0]


def start_badly(join, how):
    if how == "absent" and join.rank == 1:
        return None
    with pytest.raises(rowfeed.Error) as raised:
        join(timeout=0.2) if how == "absent" else join(device=0)
    assert not cuda.SIMULATED or cuda.count("communicators") + cuda.count("allocations") == 0
    return raised.value


def test_a_rank_that_never_comes_or_shares_a_gpu_fails_the_start():
    error, _ = on_nccl_ranks(2, start_badly, "absent")
    assert isinstance(error, TimeoutError) and "still connecting after 0.2 s" in str(error)
    assert all("invalid usage" in str(error) for error in on_nccl_ranks(2, start_badly, "shared"))


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 128),)


def make_own(join):
    library, own = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p()
    with cuda.on(join.rank):
        unique_id = UniqueId.from_buffer_copy(join.unique_id)
        assert library.ncclCommInitRankConfig(ctypes.byref(own), 2, unique_id, join.rank, None) == 0
    return library, own


def lend(join):
    library, own = make_own(join)
    for _ in range(2):  # freeing the first leaves the caller's open
        comm = rowfeed.Communicator.from_nccl(own.value)
        comm.check()
        place = comm.rank, comm.world_size
        del comm
    assert library.ncclCommDestroy(own) == 0
    return place


def test_the_callers_own_communicator_is_used_and_left_open():
    assert on_nccl_ranks(2, lend) == [(0, 2), (1, 2)]


def lend_and_lose_a_rank(join):
    library, own = make_own(join)
    if join.rank == 1:
        return None
    comm = rowfeed.Communicator.from_nccl(own.value, timeout=0.5)
    with pytest.raises(TimeoutError, match="call ncclCommAbort"):
        comm.check()
    assert comm.broken
    del comm
    left = cuda.calls("ncclCommAbort"), cuda.count("communicators")
    assert library.ncclCommAbort(own) == 0
    cuda.synchronize()
    return left


@pytest.mark.simulated
def test_the_callers_own_communicator_is_the_callers_to_abort():
    assert on_nccl_ranks(2, lend_and_lose_a_rank) == [(0, 1), None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("id", 0, 1), "unique_id is a str"),
        ((b"id", 0, 1), "unique_id has 2 bytes"),
        ((bytes(128), 2, 2), "rank is 2, but must be from 0 to 1"),
        ((bytes(128), 0, 0), "world_size is 0"),
        ((bytes(128), 0, 1, float("nan")), "timeout is nan"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        rowfeed.Communicator.nccl(*arguments, device=0)


def test_a_table_of_collectives_is_given_gpu_memory_if_it_takes_it():
    class Lone(Engine):
        rank, world_size, gpu, copies = 0, 1, cuda.gpu_count() - 1, 0

        def sum(self, values):
            pass

        def all_gather(self, mine, everyones):
            everyones[:] = mine

        def all_to_all(self, send, send_bytes, receive, receive_bytes):
            receive[:] = send

        def all_to_all_on_gpu(self, send, send_bytes, receive, receive_bytes, stream):
            self.copies += 1
            with cuda.on(self.gpu):
                cuda.call("cuMemcpyDtoDAsync_v2", receive, send, send_bytes[0], stream)

    engine = Lone()
    rowfeed.Communicator._from_engine(engine).check()
    assert engine.copies == 2
