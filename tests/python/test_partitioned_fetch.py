"""One-sided fetches between real processes, and what happens when one of them fails."""

import asyncio
import concurrent.futures as futures
import ctypes
import gc
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import rowfeed
import torch
import torch.distributed as dist
from fetches import from_all, on_rank_0, stopped
from partitions import (
    LOOPBACK,
    TABLES,
    assert_error,
    assert_rows,
    connect,
    owned_by,
    serve,
    share,
    some_ids,
)
from processes import in_child
from ranks import on_ranks, raised

CLONE_NEWNET = 0x40000000


@pytest.mark.parametrize("mapped", [False, True], ids=["network", "mapped"])
def test_many_fetches_from_many_threads(mapped):
    def work(comm):
        parts = connect(comm, listen=None if mapped else LOOPBACK, map_same_host=mapped)

        def burst(seed):
            asked = [(name, some_ids([seed, n], n, name)) for name in TABLES for n in range(40)]
            started = [parts.fetch(name, ids) for name, ids in asked]
            for (name, ids), future in zip(asked, started, strict=True):
                assert_rows(future.result(), ids, name)

        with futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(burst, range(4)))
        assert isinstance(parts["x", torch.tensor([[1, 2]])], torch.Tensor)
        dist.barrier()
        return parts.stats()

    stats = on_ranks(3, work)
    assert sum(s["remote_rows"] for s in stats) == sum(s["served_rows"] for s in stats)
    assert (stats[0]["remote_rows"] == 0) == mapped


@pytest.mark.parametrize("shape", [(600_000, 4), (6, 1_500_000), (10, 0)], ids=str)
def test_long_requests_and_wide_rows_are_streamed(shape):
    def work(comm):
        table, ids = np.arange(np.prod(shape), dtype=np.int32).reshape(shape), np.arange(shape[0])
        store = rowfeed.FeatureStore(table[comm.rank :: 2], ids=ids[comm.rank :: 2])
        tables = {"x": (store, ids % 2)}
        parts = rowfeed.PartitionedStore(tables, comm, listen=LOOPBACK, map_same_host=False)
        assert np.array_equal(parts["x", ids[::-1]], table[::-1])
        assert np.array_equal(parts.exchange({"x": ids[::-1]})["x"], table[::-1])

    on_ranks(2, work)


def test_a_fetch_is_a_future_in_every_way():
    def work(parts, pids):
        ids, told = owned_by(1, 2), threading.Event()
        with stopped(pids[1]):
            first, second, third, fourth = (parts.fetch("x", ids) for _ in range(4))
            assert isinstance(first, futures.Future) and not first.done()
            assert_error(raised(first.result, 0.05), futures.TimeoutError)
            assert futures.wait([first, second], 0.05).done == set()
            third.add_done_callback(lambda _: told.set())
            assert second.cancel() and second.cancelled() and second.done()
            assert futures.wait([first, second], 30, futures.FIRST_COMPLETED).done == {second}
            assert_error(raised(second.result), futures.CancelledError)
        assert told.wait(30)
        assert set(futures.as_completed([first, third, fourth], 30)) == {first, third, fourth}
        assert not first.cancel() and first.exception() is None
        assert first.result() is first.result()
        assert_rows(fourth.result(), ids)

        async def awaited():
            return await asyncio.wrap_future(parts.fetch("x", ids))

        assert_rows(asyncio.run(awaited()), ids)

    on_rank_0(work)


def test_bad_fetches_fail_by_name_and_the_next_works():
    def work(comm):
        store, book = share("x", comm.rank, 3)
        lost, listen = owned_by(2, 3)[0], LOOPBACK if comm.rank == 1 else None
        book[lost] = 1
        parts = rowfeed.PartitionedStore(
            {"x": (store, book)}, comm, listen=listen, map_same_host=False
        )
        if comm.rank == 0:
            error = parts.fetch("x", [lost]).exception()
            assert_error(error, IndexError, "rank 1 at 127.0.0.1:", f"id {lost}", "does not hold")
            assert_error(parts.fetch("x", [0, -4]).exception(), IndexError, "ids[1] is -4")
            assert_error(raised(parts.fetch, "z", [0]), KeyError, "no table 'z'")
            assert_error(
                raised(parts.fetch, "x", owned_by(2, 3)[1:]), ValueError, "rank 2", "listen"
            )
            for timeout in [-1, float("nan"), "soon"]:
                assert_error(
                    raised(parts.fetch, "x", [0], timeout=timeout), ValueError, "timeout is"
                )
            assert_rows(parts.fetch("x", owned_by(1, 3), timeout=None).result(), owned_by(1, 3))
        dist.barrier()

    on_ranks(3, work)


def test_a_stopped_rank_fails_at_the_deadline_and_a_slow_one_does_not():
    def work(parts, pids):
        ids, others = owned_by(1, 3), owned_by(2, 3)
        parts["x", ids]
        with stopped(pids[1]):
            start = time.monotonic()
            patient, hasty = parts.fetch("x", ids), parts.fetch("x", ids, timeout=0.5)
            assert_rows(parts["x", others], others)
            assert_error(hasty.exception(), TimeoutError, "rank 1", "0.5 s")
            assert time.monotonic() - start >= 0.5
            time.sleep(2)
            assert not patient.done()
        assert_rows(patient.result(), ids)
        assert_rows(parts["x", ids], ids)

    on_rank_0(work, ranks=3)


def test_ctrl_c_stops_the_wait_and_not_the_fetch():
    def work(parts, pids):
        with stopped(pids[1]):
            future = parts.fetch("x", owned_by(1, 2))
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            assert_error(raised(future.result), KeyboardInterrupt)
        assert_rows(future.result(), owned_by(1, 2))

    on_rank_0(work)


def test_a_killed_rank_fails_fetches_at_once_although_its_worker_lives_on():
    def work(comm):
        parts, mapped = serve(comm), connect(comm)
        parts["x", some_ids(0)]  # so that there are connections to inherit
        dist.barrier()
        worker = os.fork() if comm.rank == 1 else None
        if worker == 0:
            time.sleep(60)
            os._exit(0)
        victim, worker = from_all((os.getpid(), worker))[1]
        if comm.rank != 0:
            time.sleep(90)
        try:
            ids, others = owned_by(1, 3), owned_by(2, 3)
            with stopped(victim):
                in_flight = parts.fetch("x", ids, timeout=30)
                assert_rows(parts["x", others], others)
                os.kill(victim, signal.SIGKILL)
            assert_error(in_flight.exception(), ConnectionError, "rank 1", "died")
            assert_error(parts.fetch("x", ids, timeout=30).exception(), ConnectionError, "rank 1")
            assert_rows(parts["x", others], others)
            assert_rows(mapped["x", ids], ids)
        finally:
            os.kill(worker, signal.SIGKILL)  # raises if it has not lived on

    on_ranks(3, work, lost=[1, 2])


def test_a_cut_link_fails_at_the_deadline_and_works_again_once_mended():
    def ip(*arguments):
        subprocess.run(["ip", *map(str, arguments)], check=True)

    def work(comm):
        # Gloo keeps the sockets that it opened outside, so the ranks can still talk.
        isolated = shutil.which("ip") and ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        pids, here = from_all(os.getpid()), f"end{comm.rank}"
        if not all(from_all(isolated)):
            return False
        if comm.rank == 0:
            ip("link", "add", "end0", "type", "veth", "peer", "name", "end1", "netns", pids[1])
        dist.barrier()
        ip("address", "add", f"192.0.2.{comm.rank + 1}/24", "dev", here)
        ip("link", "set", here, "up")
        parts = connect(comm, listen=f"192.0.2.{comm.rank + 1}:0", map_same_host=False)
        ids = owned_by(1, 2)
        for state in ["up", "down", "up"]:
            if comm.rank == 1:
                ip("link", "set", here, state)
            dist.barrier()
            if comm.rank == 0 and state == "up":
                assert_rows(parts["x", ids], ids)
            elif comm.rank == 0:
                error = parts.fetch("x", ids, timeout=1).exception()
                assert_error(error, TimeoutError, "rank 1 at 192.0.2.2", "cut off")
            dist.barrier()
        return True

    if not all(on_ranks(2, work)):
        warnings.warn(
            "the cut link is untested: this user may not make network namespaces", stacklevel=1
        )


@pytest.mark.parametrize(("fetches", "each"), [(1, 400_000), (100, 20_000)])
def test_closing_waits_for_the_requests_that_a_fetch_has_yet_to_send(fetches, each):
    def work(comm):
        table, ids = np.arange(each * 16, dtype=np.int32).reshape(-1, 16), np.arange(each)
        tables = {"x": (rowfeed.FeatureStore(table[: each * comm.rank]), np.ones(each, np.int8))}
        parts = rowfeed.PartitionedStore(tables, comm, listen=LOOPBACK, map_same_host=False)
        parts["x", [0]]  # so that there is a connection
        futures = [parts.fetch("x", ids) for _ in range(fetches) if comm.rank == 0]
        dist.barrier()
        parts.close()
        return sum(np.array_equal(future.result(), table) for future in futures)

    assert on_ranks(2, work) == [fetches, 0]


def test_closing_drains_the_fetches_in_progress_and_leaves_no_thread():
    def threads():
        try:
            names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        except OSError:  # one has just ended
            return threads()
        return names.count("rowfeed-net\n")

    def work(comm):
        table, ids = np.arange(1 << 25, dtype=np.int32).reshape(-1, 1024), np.arange(1 << 15)
        store = rowfeed.FeatureStore(table[: len(ids) * comm.rank])
        tables = {"x": (store, np.ones(len(ids), np.int8))}
        parts = rowfeed.PartitionedStore(tables, comm, listen=LOOPBACK, map_same_host=False)
        future = parts.fetch("x", ids) if comm.rank == 0 else None
        while comm.rank == 1 and parts.stats()["served_rows"] == 0:
            time.sleep(0.001)
        while not threads():  # each names itself once it runs
            time.sleep(0.01)
        parts.close()
        parts.close()
        assert future is None or np.array_equal(future.result(), table)
        assert_error(raised(parts.fetch, "x", [0]), ValueError, "closed")
        host, port = parts.address.split(":")
        assert_error(raised(socket.create_connection, (host, port)), ConnectionRefusedError)
        while threads():
            time.sleep(0.01)

    on_ranks(2, work)


def test_a_close_that_times_out_ends_the_fetches():
    def work(parts, pids):
        with stopped(pids[1]):
            future = parts.fetch("x", owned_by(1, 2))
            parts.close(timeout=0.1)
            assert_error(future.exception(), rowfeed.Error, "closed")

    on_rank_0(work)


def test_the_server_listens_only_where_told_and_outlives_junk():
    def work(comm):
        parts = serve(comm)
        host, port = parts.address.split(":")
        assert host == "127.0.0.1"
        listening = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        assert [
            row[1] for row in listening if row[3] == "0A" and row[1].endswith(f"{int(port):04X}")
        ] == [f"0100007F:{int(port):04X}"]
        with socket.create_connection((host, port)), socket.create_connection((host, port)) as junk:
            junk.sendall(b"GET / HTTP/1.1\r\n\r\n" * 10)
            dist.barrier()
            assert_rows(parts["x", some_ids(0)], some_ids(0))
            dist.barrier()
        assert_error(
            raised(rowfeed.PartitionedStore, {"x": share("x", 0, 1)}, listen=parts.address),
            OSError,
            "cannot listen",
        )

    on_ranks(2, work)


def fetch_in_worker(parts):
    assert_rows(parts["x", some_ids(3)], some_ids(3))
    assert futures.wait([parts.fetch("y", some_ids(4))], 30).done
    parts.close()
    return parts.stats()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_fetch_from_mapped_and_remote_ranks(method):
    def work(comm):
        parts = connect(comm, listen=LOOPBACK, map_same_host=comm.rank != 2)
        if comm.rank == 0:
            future = parts.fetch("x", some_ids(0))
            futures.wait([future])
            before = parts.stats() if method == "fork" else dict.fromkeys(parts.stats(), 0)
            after = in_child(fetch_in_worker, parts, method=method)
            assert all(
                after[f"{k}_rows"] > before[f"{k}_rows"] for k in ["local", "mapped", "remote"]
            )
            assert_rows(parts["x", some_ids(1)], some_ids(1))
        dist.barrier()

    on_ranks(3, work)


def test_a_forked_child_cannot_finish_its_parents_fetch():
    def work(parts, pids):
        with stopped(pids[1]):
            future = parts.fetch("x", some_ids(0))
            assert_error(in_child(raised, future.result), ValueError, "forked child")
        assert_rows(future.result(), some_ids(0))

    on_rank_0(work)


def test_a_data_loader_fetches_in_its_workers():
    def work(parts, _pids):
        ids = some_ids(0, (8, 50))
        loader = torch.utils.data.DataLoader(
            ids,
            None,
            num_workers=2,
            collate_fn=lambda batch: parts["x", batch],
            multiprocessing_context=multiprocessing.get_context("fork"),
        )
        assert_rows(np.stack(list(loader)), ids)

    on_rank_0(work)


def test_the_server_keeps_borrowed_rows_even_if_pytorch_moves_them():
    def work(comm):
        ids = owned_by(comm.rank, 2)
        rows = torch.from_numpy(TABLES["x"][ids]).clone()
        tables = {"x": (rowfeed.FeatureStore(rows, ids=ids), share("x", 0, 2)[1])}
        parts = rowfeed.PartitionedStore(tables, comm, listen=LOOPBACK, map_same_host=False)
        rows.share_memory_()
        litter = [torch.zeros_like(rows) for _ in range(8)]
        del rows, tables, litter
        gc.collect()
        dist.barrier()
        assert_rows(parts["x", some_ids(0)], some_ids(0))
        dist.barrier()

    on_ranks(2, work)


def test_a_damaged_stale_or_foreign_handle_is_refused():
    store, book = share("x", 0, 1)
    parts = rowfeed.PartitionedStore({"x": (store, book)})
    handle = parts.export()
    assert_rows(rowfeed.PartitionedStore.from_handle(handle)["x", [5]], [5])
    for bad, cause in [(handle[:-1], "damaged"), (store.export(), "of a store"), ("x", "bytes")]:
        with pytest.raises(ValueError, match=cause):
            rowfeed.PartitionedStore.from_handle(bad)
    del store, parts
    with pytest.raises(OSError, match="stale"):
        rowfeed.PartitionedStore.from_handle(handle)
