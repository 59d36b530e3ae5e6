"""A rank that fetches while the others only serve."""

import contextlib
import os
import signal
import time
from pathlib import Path

import torch.distributed as dist
from partitions import serve
from ranks import on_ranks


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        threads = list(Path(f"/proc/{pid}/task").iterdir())
        while any(") T " not in (thread / "stat").read_text() for thread in threads):
            time.sleep(0.01)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def on_rank_0(work, ranks=2, **options):
    """Runs `work(parts, pids)` on rank 0, while the others only serve."""

    def run(comm):
        parts, pids = serve(comm), from_all(os.getpid())
        if comm.rank == 0:
            work(parts, pids)
        dist.barrier()

    on_ranks(ranks, run, **options)
