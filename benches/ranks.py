"""k-means on ranks of torch.distributed (Gloo, loopback): its time, and its traffic."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import rowfeed
import torch
import torch.distributed as dist

from benches import datasets, harness
from benches.datasets import Rows

K = 1024
ITERATIONS = 10
TARGET = 1.15
DATA = {"sift": "SIFT", "tokens": "Token embeddings", "fashion": "Fashion-MNIST"}
WORKLOADS = [*DATA, "traffic"]

Work = Callable[[rowfeed.Communicator], Any]


def _serve(orders: Connection, store: str, rank: int, size: int, work: Work) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    rowfeed.set_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    comm = rowfeed.Communicator.from_torch()
    while orders.recv():
        orders.send(work(comm))


@contextlib.contextmanager
def ranks(size: int, work: Work) -> Iterator[Callable[[], list[Any]]]:
    """Starts ranks of one thread. The function that it gives runs `work` once on each."""
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []

    def run() -> list[Any]:
        for pipe in pipes:
            pipe.send(True)
        return [pipe.recv() for pipe in pipes]

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        for rank in range(size):
            ours, theirs = context.Pipe()
            child = context.Process(target=_serve, args=(theirs, f"{folder}/s", rank, size, work))
            child.start()
            theirs.close()
            cleanup.callback(child.join)
            cleanup.callback(child.kill)
            pipes.append(ours)
        yield run


def _shard(rows: Rows, comm: rowfeed.Communicator | None) -> Rows:
    return rows if comm is None else np.array_split(rows, comm.world_size)[comm.rank]


def seconds(rows: Rows, settings: harness.Settings) -> dict[str, float]:
    def fit(comm: rowfeed.Communicator | None) -> Any:
        return rowfeed.kmeans(_shard(rows, comm), K, iterations=ITERATIONS, comm=comm).centroids

    with ranks(settings.threads, fit) as run:
        contenders = {"threads": lambda: fit(None), "ranks": lambda: run()[0]}
        return harness.median_times(contenders, check=harness.all_equal, repeats=settings.repeats)


def traffic(rows: Rows, size: int) -> list[float]:
    """Per iteration, on the busiest rank: collectives, their bytes, writes and their bytes."""

    def fit(comm: rowfeed.Communicator) -> Any:
        totals = []

        def note(_stats: object) -> None:
            io = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
            stats = comm.stats()
            totals.append([stats["calls"], stats["bytes_sent"], int(io["syscw"]), int(io["wchar"])])

        rowfeed.kmeans(_shard(rows, comm), K, iterations=6, comm=comm, progress=note)
        return np.median(np.diff(totals, axis=0), axis=0)

    with ranks(size, fit) as run:
        return list(np.max(run(), axis=0))


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    count = settings.threads
    table = harness.Table(
        "k-means on ranks",
        ["Data", "Shape", f"1 rank of {count} threads", f"{count} ranks of 1", "Ratio", "Target"],
        note=f"k = {K}, {ITERATIONS} iterations, equal shards. The centroids are the same.",
    )
    for name in filter(DATA.__contains__, settings.workloads):
        print(f"ranks: {name}", file=sys.stderr)
        rows = datasets.load(name)
        times = seconds(rows, settings)
        ratio = times["ranks"] / times["threads"]
        table.add(
            DATA[name],
            f"{rows.shape[0]:,} x {rows.shape[1]}",
            *map(harness.duration, times.values()),
            f"{ratio:.2f}",
            harness.verdict(f"at most {TARGET}", ratio <= TARGET),
        )
    if table.rows:
        yield table
    if "traffic" in settings.workloads:
        table = harness.Table(
            "k-means traffic, per rank and iteration",
            ["Ranks", "Rows", "Collectives", "Bytes put in", "Writes", "Bytes written"],
            note=f"k = {K}, 128 columns of normal floats. The last two columns are the kernel's "
            "count of what Gloo wrote to its sockets. An exact sum takes a second limb once the "
            "values' range times the number of rows outgrows 63 bits.",
        )
        rows = np.random.default_rng(0).standard_normal((640_000, 128), dtype=np.float32)
        for size, length in [(2, 40_000), (2, 160_000), (2, 640_000), (4, 160_000), (8, 160_000)]:
            counts = [size, length, *traffic(rows[:length], size)]
            table.add(*(f"{number:,.0f}" for number in counts))
        yield table


if __name__ == "__main__":
    harness.main(__doc__, WORKLOADS, run, packages=["torch"])
