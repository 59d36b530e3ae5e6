"""A partitioned store leaves the program around it alone: its signals, descriptors and memory."""

import concurrent.futures as futures
import os
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
import rowfeed
import torch
import torch.distributed as dist
from fetches import on_rank_0, stopped
from partitions import LOOPBACK, TABLES, assert_error, assert_rows, owned_by
from processes import in_child, run_python
from ranks import on_ranks, raised

THEIRS = owned_by(1, 2)
ALONE = """
        import contextlib, os, signal, threading, time
        rows = np.ones((256, 256), "float32")
        parts = rowfeed.PartitionedStore({"x": (rowfeed.FeatureStore(rows), np.zeros(256, int))})
"""


def alone(rows):
    book = rowfeed.RangeBook([0, len(rows)])
    return rowfeed.PartitionedStore({"x": (rowfeed.FeatureStore(rows), book)})


def python_calls(work):
    """How many functions `work` calls on this thread, and on those that it starts."""
    events = []
    threading.setprofile(lambda *_: events.append(None))
    sys.setprofile(lambda *_: events.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return events


# Signals


def test_a_native_sigint_handler_and_the_wake_up_descriptor_survive_an_exchange():
    code = """
        import faulthandler
        log, (wakes, waker) = os.memfd_create("log"), os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(waker)
        faulthandler.register(signal.SIGINT, log, chain=True)
        parts.exchange({"x": [0]})
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print(os.fstat(log).st_size > 0, list(os.read(wakes, 8)))
    """
    assert run_python(ALONE + code) == "True [2]"


def test_the_threads_of_fetches_block_every_asynchronous_signal():
    def work(parts, _pids):
        before = set(os.listdir("/proc/self/task"))
        worker = rowfeed.PartitionedStore.from_handle(parts.export())
        assert futures.wait([worker.fetch("x", THEIRS)], 30).done
        started = set(os.listdir("/proc/self/task")) - before
        assert len(started) >= 2
        for thread in started:
            status = Path(f"/proc/self/task/{thread}/status").read_text()
            blocked = int(status.split("SigBlk:")[1].split()[0], 16)
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGUSR1:
                assert blocked >> (number - 1) & 1, status

    on_rank_0(work)


def test_callers_that_die_in_the_midst_of_a_reply_raise_no_sigpipe():
    def work(comm):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as in a C++ program
        store = rowfeed.FeatureStore(np.ones((4000, 4096), np.uint8)[: 4000 * comm.rank])
        tables = {"x": (store, np.ones(4000, int))}
        parts = rowfeed.PartitionedStore(tables, comm, listen=LOOPBACK, map_same_host=False)

        def ask_and_leave(seconds):
            kept = [parts.fetch("x", np.arange(4000)) for _ in range(4)]
            time.sleep(seconds)
            return len(kept)

        if comm.rank == 0:
            for turn in range(10):
                in_child(ask_and_leave, 0.005 * turn)
            assert parts["x", [7]].all()
        dist.barrier()

    on_ranks(2, work)


def test_wherever_ctrl_c_lands_the_future_completes_and_so_do_later_ones():
    code = """
        import concurrent.futures as futures, random
        interrupted, armed = [], False

        def interrupt(_number, _frame):
            if armed:  # a signal may come late, by way of another thread
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(3000):
            future = parts.fetch("x", np.arange(4))
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 5e-5))
                future.result()
                armed = False
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                armed = False
                interrupted.append(future)
        assert interrupted and all(future.result().all() for future in interrupted)
        print(len(futures.wait([*interrupted, parts.fetch("x", [0])], 30).not_done))
    """
    assert run_python(ALONE + code) == "0"


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_a_signal_handlers_exception_stops_a_gather_and_is_not_the_result(kind, monkeypatch):
    fill = rowfeed._fetch_output.FetchOutput.fill

    def interrupted_fill(self, fetch, in_background):
        monkeypatch.undo()
        assert not in_background
        raise kind

    def work(parts, _pids):
        with rowfeed._fetch._background._working:
            future = parts.fetch("x", THEIRS)
            monkeypatch.setattr(rowfeed._fetch_output.FetchOutput, "fill", interrupted_fill)
            assert_error(raised(future.result), kind)
        assert rowfeed._fetch_output.FetchOutput.fill is fill
        assert_rows(future.result(), THEIRS)

    on_rank_0(work)


@pytest.mark.parametrize(
    "work",
    [
        "parts['x', ids % 256]",
        "parts.fetch('x', ids % 256).result()",
        "rowfeed.split_tables(tables, sys.argv[1], hotness={'x': ids}, cache_rows=len(ids))",
    ],
    ids=["lookup", "future", "split"],
)
def test_a_long_call_runs_signal_handlers_before_it_ends(work, tmp_path):
    """The handler looks at the stack: in the library it interrupts the hook that `call` sets."""
    code = f"""
        parts = rowfeed.PartitionedStore({{"x": (rowfeed.FeatureStore(rows[:, :8]), [0] * 256)}})
        ids = np.random.default_rng(0).integers(0, 1 << 60, 6_000_000)
        tables = {{"x": (np.ones(len(ids), "uint8"), rowfeed.RangeBook([0, 1, len(ids)]))}}

        def handler(_number, frame):
            if frame.f_code.co_name == "<lambda>" and frame.f_back.f_code.co_name == "call":
                raise KeyboardInterrupt

        rowfeed.set_threads(1)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        try:
            for _ in range(20):
                {work}
        except KeyboardInterrupt:
            print(os.path.exists(sys.argv[1]))
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert run_python(ALONE + code, tmp_path / "split") == "False"


def test_a_program_that_ends_during_a_callback_waits_for_it():
    code = """
        import torch
        torch.set_num_threads(1)
        running = threading.Event()

        def use(future):
            running.set()
            while threading.main_thread().is_alive():
                future.result() @ future.result()
            for _ in range(100):
                future.result() @ future.result()
            print("finished")

        # So that the callback is added before the future is done.
        with rowfeed._fetch._background._working:
            parts.fetch("x", torch.arange(256)).add_done_callback(use)
        running.wait()
    """
    assert run_python(ALONE + code) == "finished"


# Cancels and callbacks


def test_any_number_of_cancels_to_a_stalled_rank_spares_the_fetch_that_was_kept():
    def work(parts, pids):
        parts["x", THEIRS]
        with stopped(pids[1]):
            kept = parts.fetch("x", THEIRS)
            for _ in range(400):
                burst = [parts.fetch("x", THEIRS[:1]) for _ in range(20)]
                time.sleep(0.002)
                assert all(future.cancel() for future in burst)
        assert_rows(kept.result(), THEIRS)
        assert_rows(parts["x", THEIRS], THEIRS)

    on_rank_0(work)


def test_a_callback_can_wait_for_another_fetch_and_outlives_a_dropped_future():
    def work(parts, pids):
        found = futures.Future()
        with stopped(pids[1]):
            parts.fetch("x", THEIRS).add_done_callback(lambda _: sys.exit())
            parts.fetch("x", THEIRS).add_done_callback(
                lambda _: found.set_result(parts.fetch("x", THEIRS).result())
            )
        assert_rows(found.result(30), THEIRS)

    on_rank_0(work)


@pytest.mark.parametrize("with_callback", [False, True])
def test_the_background_thread_wakes_for_an_awaited_fetch_only_to_run_a_callback(with_callback):
    def work(parts, pids):
        module = rowfeed._fetch
        module._WAIT_ALONE = 60
        woken = []
        complete = module._background._complete
        module._background._complete = lambda tag: (woken.append(tag), complete(tag))
        told = threading.Event()
        with futures.ThreadPoolExecutor(1) as pool, stopped(pids[1]):
            future = parts.fetch("x", THEIRS)
            waiter = pool.submit(future.result)
            while future._tag in module._background._pending:
                time.sleep(0.01)
            if with_callback:
                future.add_done_callback(lambda _: told.set())
        assert_rows(waiter.result(), THEIRS)
        assert futures.wait([parts.fetch("x", THEIRS)], 30).done  # it has seen all earlier tags
        assert (future._tag in woken) == with_callback
        assert not with_callback or told.wait(30)

    on_rank_0(work)


def test_a_callback_has_the_programs_signal_mask_and_holds_up_no_future():
    parts, found = alone(np.ones((4, 2))), futures.Future()

    def look(_future):
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        found.set_result((mask, futures.wait([parts.fetch("x", [0])], 10).not_done))

    with rowfeed._fetch._background._working:
        future = parts.fetch("x", [0])
        future.add_done_callback(look)
    assert found.result(30) == (signal.pthread_sigmask(signal.SIG_BLOCK, ()), set())


def test_a_fetch_completes_in_an_exit_handler_that_runs_after_ours():
    code = """
        import atexit, concurrent.futures as futures
        atexit.register(lambda: print(len(futures.wait([parts.fetch("x", [0])], 10).done)))
        atexit.register(rowfeed._fetch._background._stop)
    """
    assert run_python(ALONE + code) == "1"


def test_being_told_of_a_fetch_costs_nothing_for_each_that_is_outstanding():
    def work(parts, pids):
        events = python_calls(lambda: parts.fetch("x", [0]).result())  # starts the thread

        def cost(outstanding):
            waiting = [parts.fetch("x", THEIRS[:1]) for _ in range(outstanding)]
            for future in waiting:
                future.add_done_callback(id)
            before = len(events)
            for _ in range(20):
                assert futures.wait([parts.fetch("x", owned_by(0, 2)[:1])], 30).done
            return len(events) - before

        with stopped(pids[1]):
            assert 0 < cost(1000) < 2 * cost(0) + 100

    on_rank_0(work)


def test_ten_times_the_tables_take_ten_times_the_calls():
    def cost(count):
        book = rowfeed.RangeBook([0, 4])
        tables = {f"t{i}": (rowfeed.FeatureStore(np.ones((4, 2))), book) for i in range(count)}
        ids = dict.fromkeys(tables, np.arange(2))
        return len(python_calls(lambda: rowfeed.PartitionedStore(tables).exchange(ids)))

    assert cost(300) < 11 * cost(30)


# Memory


@pytest.mark.parametrize("waiting", ["result", "wait"])
def test_a_fetch_fills_out_where_pytorch_has_moved_it(waiting):
    def work(parts, pids):
        ids = np.tile(THEIRS, 40)
        out = torch.zeros(len(ids), 25)
        with stopped(pids[1]):
            future = parts.fetch("x", ids, out=out)
            out.untyped_storage().resize_(2 * out.nbytes)  # a move after which it can move again
        if waiting == "wait":
            assert futures.wait([future], 30).done
            assert_rows(out, ids)
        assert future.result() is out
        assert_rows(out, ids)

    on_rank_0(work)


def test_a_move_that_races_with_the_background_thread_loses_no_row():
    parts = alone(np.ones((10, 64), np.float32))
    ids = np.zeros(40_000, np.int64)
    for turn in range(30):
        out = torch.zeros(len(ids), 64)
        future = parts.fetch("x", ids, out=out)
        time.sleep(turn / 4000)
        out.share_memory_()
        assert future.result().all()


def test_shared_rows_and_a_shared_out_may_move_again():
    code = """
        import concurrent.futures as futures, torch
        rows, ids = torch.ones(4000, 64).share_memory_(), np.arange(4000)
        parts = rowfeed.PartitionedStore({"x": (rowfeed.FeatureStore(rows), ids * 0)})
        rows.untyped_storage()._share_filename_cpu_()  # as sending it under "file_system" does
        out = torch.zeros(4000, 64).share_memory_()
        future = parts.fetch("x", ids, out=out)
        futures.wait([future])
        rows.zero_()
        out.untyped_storage()._share_filename_cpu_()
        print(parts["x", ids].all(), future.result().all().item())
    """
    quiet = "\n        import logging; logging.disable()"
    assert run_python(quiet + code) == "True True"


def limit_address_space(spare):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, resource.RLIM_INFINITY))


@pytest.mark.parametrize(
    "shape", [(100, 1 << 20), (100_000, 1024), (9_000_000, 0)], ids=["wide", "long", "many ids"]
)
def test_a_rank_without_address_space_fails_the_exchange_on_all_and_the_next_works(shape):
    def work(comm):
        store = rowfeed.FeatureStore(np.zeros(shape, np.uint8)[: shape[0] * comm.rank])
        tables = {"x": (store, rowfeed.RangeBook([0, 0, shape[0]]))}
        parts = rowfeed.PartitionedStore(tables, comm, map_same_host=False)
        parts.exchange({"x": [0]})
        if comm.rank == 1:
            limit_address_space(40 << 20)
        error = raised(parts.exchange, {} if comm.rank else {"x": np.arange(shape[0])})
        assert_error(error, MemoryError, "rank 1")
        assert parts.exchange({"x": [1]})["x"].shape == (1, shape[1])

    on_ranks(2, work, timeout=20)


# Descriptors


def test_no_socket_becomes_a_closed_standard_stream():
    def work(comm):
        os.closerange(0, 3)
        store = rowfeed.FeatureStore(TABLES["x"][comm.rank :: 2], ids=np.arange(comm.rank, 3000, 2))
        tables = {"x": (store, np.arange(3000) % 2)}
        parts = rowfeed.PartitionedStore(tables, comm, listen=LOOPBACK, map_same_host=False)
        assert futures.wait([parts.fetch("x", [0, 1])], 30).done
        dist.barrier()
        return [fd for fd in range(3) if os.path.exists(f"/proc/self/fd/{fd}")]

    assert on_ranks(2, work) == [[], []]


def wait_until_other_threads_sleep():
    """The runtime's threads go on using their descriptors for a moment after a fetch."""
    quiet_turns = 0
    while quiet_turns < 10:
        time.sleep(0.02)
        states = [path.read_text() for path in Path("/proc/self/task").glob("*/stat")]
        is_quiet = all(") S " in state for state in states if "(rowfeed-net)" in state)
        quiet_turns = quiet_turns + 1 if is_quiet else 0


@pytest.mark.parametrize("fetched_before", [False, True])
def test_a_child_that_closes_our_descriptors_keeps_the_numbers_that_it_reuses(fetched_before):
    def close_and_fetch(parts):
        if fetched_before:
            parts["x", THEIRS]
            wait_until_other_threads_sleep()
        first = max(map(int, os.listdir("/proc/self/fd"))) if fetched_before else 3
        os.closerange(3, first + 1000)
        pairs = [socket.socketpair() for _ in range(first // 2 + 30)]
        try:
            assert_rows(parts["x", THEIRS], THEIRS)
            assert not fetched_before
        except OSError as error:
            assert fetched_before and "closefrom" in str(error)
        parts.close()
        for one, other in pairs:
            one.send(b"1")
            other.send(b"2")
            assert (one.recv(99), other.recv(99)) == (b"2", b"1")

    def work(parts, _pids):
        if (child := os.fork()) == 0:
            try:
                close_and_fetch(parts)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    on_rank_0(work)
