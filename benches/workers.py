"""What it costs 8 spawned workers to import a 2 GiB store and read all of it."""

import multiprocessing
import re
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import rowfeed

from benches import harness

WORKERS = 8
ROWS = 1 << 22
WIDTH = 128
BATCH = 1024
ID_STEP = 1_000_003


def private_mib() -> float:
    """Pages that only this process has, and its page tables."""
    text = Path("/proc/self/smaps_rollup").read_text() + Path("/proc/self/status").read_text()
    return sum(map(int, re.findall(r"(?:Private_Clean|Private_Dirty|VmPTE):\s+(\d+)", text))) / 1024


def work(handle: bytes, id_step: int) -> tuple[float, float]:
    before = private_mib()
    start = time.perf_counter()
    store = rowfeed.FeatureStore.from_handle(handle)
    seconds = time.perf_counter() - start
    for first in range(0, ROWS, BATCH):
        rows = np.arange(first, first + BATCH)
        if not np.array_equal(store[rows * id_step][:, -1], rows):
            raise harness.BenchmarkError("a worker read a wrong row")
    return private_mib() - before, seconds


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    table = harness.Table(
        f"{WORKERS} workers that import a 2 GiB store",
        ["Ids", "Import", "More private memory", "Target"],
        note="The worst worker, after it has read every row. Page tables count as private.",
    )
    builder = rowfeed.TensorBuilder((ROWS, WIDTH), "float32")
    builder.write(0, np.broadcast_to(np.arange(ROWS, dtype="float32")[:, None], (ROWS, WIDTH)))
    tensor = builder.finish()
    spawn = multiprocessing.get_context("spawn")
    for name in settings.workloads:
        step = ID_STEP if name == "sparse" else 1
        store = rowfeed.FeatureStore(tensor, ids=np.arange(ROWS) * step if step > 1 else None)
        with ProcessPoolExecutor(WORKERS, spawn) as pool:
            results = list(pool.map(work, [store.export()] * WORKERS, [step] * WORKERS))
        mib, seconds = map(max, zip(*results, strict=True))
        met = harness.verdict("under 16 MiB", mib < 16)
        table.add(name, harness.duration(seconds), f"{mib:.1f} MiB", met)
    yield table


if __name__ == "__main__":
    harness.main(__doc__, ["row-numbers", "sparse"], run)
