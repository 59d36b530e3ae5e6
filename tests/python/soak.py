"""Threads and processes use tables in every way, while workers are killed at random.

Usage: soak.py SECONDS. It fails on a wrong row, a hang, or memory or descriptors that stay taken.
"""

import ctypes
import gc
import itertools
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import numpy.testing  # now: a child forked during a lazy import would wait for its lock
import rowfeed
from partitions import TABLES, assert_rows, serve
from ranks import on_ranks

THREADS, WORKERS = 16, 8
HANG_SECONDS = 60
# What the allocator's caches and the pools of outputs may hold more than after the warm-up.
SLACK_MIB = 16
# However slow the machine, a run lasts until each action has been done this often.
LEAST = 20
M_TRIM_THRESHOLD = -1


EDGES = np.random.default_rng(0).integers(4000, size=(2, 40_000))


def salted(salt):
    return (np.arange(4000 * 64, dtype=np.int64) + salt).reshape(4000, 64)


def assert_salted(rows, ids, salt=0):
    assert (rows == ids[:, None] * 64 + np.arange(64) + salt).all(), "a wrong row"


class Soak:
    def __init__(self, parts, folder):
        self.parts, self.folder = parts, Path(folder)
        self.store = rowfeed.FeatureStore(salted(0))
        self.handles = self.store.export(), parts.export()
        np.save(self.folder / f"rows-{os.getpid()}.npy", salted(0))
        self.on_disk = rowfeed.FeatureStore.open(self.folder / f"rows-{os.getpid()}.npy")
        self.graph = rowfeed.Graph(EDGES)
        self.graph_handle = self.graph.export()
        shares = {
            self.gather: 0.15,
            self.export: 0.15,
            self.adopt: 0.15,
            self.fetch: 0.2,
            self.prefetch: 0.1,
            self.load: 0.1,
            self.sample: 0.1,
            self.abandon: 0.03,
            self.fork: 0.02,
        }
        self.actions = list(shares)
        self.shares = list(shares.values())
        # For each thread and worker, how often it has done each action.
        shape = THREADS + WORKERS, len(self.actions)
        self.done = np.ndarray(shape, np.int64, mmap.mmap(-1, 8 * shape[0] * shape[1]))
        self.kills = 0

    def gather(self, random, store=None, salt=0):
        ids = random.integers(4000, size=random.choice([1, 64, 5000]))
        assert_salted((store or self.store)[ids], ids, salt)

    def export(self, random):
        """Offers a new table to all, and holds it until the next."""
        salt = int(random.integers(1 << 40))
        store = rowfeed.FeatureStore(salted(salt))
        draft = self.folder / f"draft-{threading.get_native_id()}"
        draft.write_bytes(pickle.dumps((salt, store.export())))
        draft.replace(self.folder / f"offer-{random.integers(4)}")
        return store

    def adopt(self, random):
        try:
            salt, handle = pickle.loads((self.folder / f"offer-{random.integers(4)}").read_bytes())
            store = rowfeed.FeatureStore.from_handle(handle)
        except OSError as error:
            assert isinstance(error, FileNotFoundError) or "the handle" in str(error), error
            salt, store = 0, rowfeed.FeatureStore.from_handle(self.handles[0])
        self.gather(random, store, salt)

    def fetch(self, random, parts=None):
        ids = random.integers(len(TABLES["x"]), size=random.choice([1, 2000]))
        assert_rows((parts or self.parts).fetch("x", ids, timeout=HANG_SECONDS).result(), ids)

    def prefetch(self, random):
        ids = random.integers(4000, size=random.choice([1, 500]))
        self.on_disk.prefetch(ids[::-1])
        assert_salted(self.on_disk.gather_async(ids).result(HANG_SECONDS), ids)

    def load(self, random):
        """Leaves a loader in the middle of an epoch, while it reads ahead."""
        sampler = rowfeed.GroupSampler(4000, 64, seed=int(random.integers(1 << 30)))
        loader = rowfeed.Loader({"memory": self.store, "disk": self.on_disk}, sampler)
        for ids, rows in itertools.islice(loader, random.integers(1, 5)):
            assert_salted(rows["memory"], np.asarray(ids))
            assert_salted(rows["disk"], np.asarray(ids))

    def sample(self, random):
        graph = self.graph if random.integers(2) else rowfeed.Graph.from_handle(self.graph_handle)
        seeds = random.choice(4000, random.choice([1, 200]), replace=False)
        sample = graph.sample(seeds, [5, 5], seed=int(random.integers(1 << 30)))
        assert (sample.nodes[: len(seeds)] == seeds).all(), "a wrong seed"
        assert (sample.nodes[sample.edge_index] == EDGES[:, sample.edge_ids]).all(), "a wrong edge"

    def abandon(self, random):
        """Drops one fetch while it is in progress, and then its store."""
        parts = rowfeed.PartitionedStore.from_handle(self.handles[1])
        self.fetch(random, parts)
        parts.fetch("x", np.arange(len(TABLES["x"])))

    def fork(self, random):
        def child():
            self.gather(random)
            self.fetch(random)
            self.prefetch(random)
            self.load(random)
            self.sample(random)

        assert os.waitpid(start(child, HANG_SECONDS), 0)[1] == 0, "a forked child failed or hung"

    def act(self, actor, stop):
        random, held = np.random.default_rng(), None
        while not stop():
            action = random.choice(len(self.actions), p=self.shares)
            held = self.actions[action](random) or held
            self.done[actor, action] += 1

    def await_progress(self, actor):
        before, began = self.done[actor].sum(), time.monotonic()
        while self.done[actor].sum() == before:
            assert time.monotonic() - began < HANG_SECONDS, f"actor {actor} has failed or hangs"
            time.sleep(0.01)

    def run(self, seconds):
        random, over, parent = np.random.default_rng(), threading.Event(), os.getpid()

        def hire(actor):
            return start(lambda: self.act(actor, lambda: os.getppid() != parent), 600)

        def kill(actor):
            # A worker that hung must not be excused by its death.
            self.await_progress(actor)
            time.sleep(random.uniform(0, 0.02))
            os.kill(workers[actor], signal.SIGKILL)
            assert os.waitpid(workers.pop(actor), 0)[1] == signal.SIGKILL, "a worker failed"
            self.kills += 1

        threads = [
            threading.Thread(target=self.act, args=(actor, over.is_set), daemon=True)
            for actor in range(THREADS)
        ]
        for thread in threads:
            thread.start()
        workers = {actor: hire(actor) for actor in range(THREADS, THREADS + WORKERS)}
        end, enough = time.monotonic() + seconds, self.done[:THREADS].sum(axis=0) + LEAST
        while time.monotonic() < end or (self.done[:THREADS].sum(axis=0) < enough).any():
            assert all(thread.is_alive() for thread in threads), "a thread failed"
            kill(actor := THREADS + random.integers(WORKERS))
            workers[actor] = hire(actor)
        for actor in list(workers):
            kill(actor)
        assert all(thread.is_alive() for thread in threads), "a thread failed"
        over.set()
        for thread in threads:
            thread.join(HANG_SECONDS)
            assert not thread.is_alive(), "a thread hangs"


def start(function, lifetime):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(lifetime)
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def usage():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "shared mappings": Path("/proc/self/maps").read_text().count("memfd:rowfeed"),
        "threads": int(status["Threads"]),
        "MiB": sum(int(status[kind].split()[0]) for kind in ("RssAnon", "RssShmem")) >> 10,
    }


def grown(before, now):
    return [name for name in now if now[name] > before[name] + SLACK_MIB * (name == "MiB")]


def settled_usage(before=None):
    """Waits for the last connections to close."""
    for _ in range(HANG_SECONDS // 2):
        time.sleep(1)
        if not grown(before or usage(), now := usage()):
            break
    return now


def rank(comm, seconds, folder, barrier):
    """Rank 0 works, and rank 1 serves its fetches."""
    parts, used = serve(comm), []
    soak = Soak(parts, folder)
    for length in (seconds / 20, seconds):  # the first starts the threads and fills the pools
        if comm.rank == 0:
            soak.run(length)
        barrier.wait()
        used.append(settled_usage(*used))
        barrier.wait()
    counts = zip(soak.actions, soak.done.sum(axis=0).tolist(), strict=True)
    return used, {action.__name__: count for action, count in counts} | {"kill": soak.kills}


def main(seconds):
    os.environ["ROWFEED_POOL_BYTES"] = str(8 << 20)
    # Left to itself, glibc raises this, and each thread's arena then keeps megabytes that are free.
    assert ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 128 << 10)
    barrier = multiprocessing.get_context("fork").Barrier(2)
    with tempfile.TemporaryDirectory() as folder:
        results = on_ranks(2, rank, seconds, folder, barrier, patience=2 * seconds + 180)
    print(results[0][1])
    for number, ((before, after), _) in enumerate(results):
        print(f"rank {number}: {before} before, {after} after")
        assert not grown(before, after), f"these have grown: {grown(before, after)}"


if __name__ == "__main__":
    main(float(sys.argv[1]))
