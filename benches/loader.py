"""Loaders: a DataLoader that samples neighbours or takes single rows, and ours over a cold file."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import rowfeed
import torch

from benches import cold, harness

NODES = 1 << 21
WIDTH = 128
DEGREE = 16
# The seeds in a batch, and the batches in a turn. A seed brings up to 1 + 10 + 100 rows.
SIZES = {"small": (32, 400), "large": (1024, 24)}
FANOUT = 10
PLAIN = "Plain `DataLoader`"
FAST = "Workers send ids, `store[ids]` in the trainer"
# The batches of a pass over the cold file, and the ids in each.
COLD_BATCHES = (40, 2500)
OVERLAP_TARGET = 1.2
Step = Callable[[Any], Any]


def sample(graph: Any, seeds: int, batch: int) -> Any:
    """The ids of a two-hop neighbourhood, as a NumPy array."""
    random = np.random.default_rng(batch)
    hops = [random.integers(NODES, size=seeds)]
    for _ in range(2):
        picks = random.integers(DEGREE, size=(len(hops[-1]), FANOUT))
        hops.append(graph[hops[-1][:, None], picks].ravel())
    ids = np.sort(np.concatenate(hops))
    return ids[np.diff(ids, prepend=-1) > 0]


def output(rows: int) -> Any:
    """In a worker it is in shared memory, as `default_collate`'s is, which saves a copy."""
    if torch.utils.data.get_worker_info() is None:
        return torch.empty(rows, WIDTH)
    storage = torch.UntypedStorage._new_shared(rows * WIDTH * 4)
    return torch.empty(0).set_(storage).view(rows, WIDTH)


def epoch(batches: int, workers: int, in_worker: Step, in_trainer: Step) -> Callable[[], float]:
    """One pass over a loader whose workers stay. The trainer reads one value of every row."""
    loader = torch.utils.data.DataLoader(
        range(batches),
        batch_size=None,
        collate_fn=in_worker,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
    )
    return lambda: math.fsum(in_trainer(item).numpy()[:, 0].sum() for item in loader)


def measure(
    table: Any, store: Any, ids_of: Step, batches: int, settings: harness.Settings
) -> dict[str, tuple[float, int]]:
    """For each pattern, its best batches per second, and the number of workers that gave it."""

    def select(ids: Any) -> Any:
        return torch.index_select(table, 0, torch.from_numpy(ids), out=output(len(ids)))

    def gather(ids: Any) -> Any:
        return store.gather(ids, out=output(len(ids)))

    def same(rows: Any) -> Any:
        return rows

    patterns: dict[str, tuple[Step, Step, int]] = {
        PLAIN: (lambda batch: select(ids_of(batch)), same, 0),
        "Workers send rows of the store": (lambda batch: gather(ids_of(batch)), same, 1),
        "Workers send ids, `index_select` in the trainer": (ids_of, select, 0),
        FAST: (ids_of, lambda ids: store[torch.from_numpy(ids)], 0),
    }
    counts = sorted({0, 1, min(settings.threads, 8)})
    runs = {
        f"{name}/{workers}": epoch(batches, workers, in_worker, in_trainer)
        for name, (in_worker, in_trainer, least) in patterns.items()
        for workers in counts[least:]
    }
    seconds = harness.median_times(runs, check=harness.all_equal, repeats=settings.repeats)
    return {
        name: max((batches / seconds[f"{name}/{workers}"], workers) for workers in counts[least:])
        for name, (_, _, least) in patterns.items()
    }


def neighbours(sizes: Iterable[str], settings: harness.Settings) -> harness.Table:
    result = harness.Table(
        "Batches per second, end to end",
        ["Rows in a batch", "Pattern", "Workers", "Batches/s", "Speed-up"],
        note=f"A 1 GiB table of {WIDTH} f32. Workers sample two hops of neighbours. Each pattern "
        "has its best number of workers. The plain loader indexes a whole batch at once, straight "
        "into shared memory.",
    )
    table = torch.arange(NODES, dtype=torch.float32)[:, None].repeat(1, WIDTH)
    store = rowfeed.FeatureStore(rowfeed.UnifiedTensor(table, copy=True))
    graph = np.random.default_rng(0).integers(NODES, size=(NODES, DEGREE), dtype=np.int32)
    for seeds, batches in map(SIZES.__getitem__, sizes):
        ids_of = functools.partial(sample, graph, seeds)
        rates = measure(table, store, ids_of, batches, settings)
        for name, (rate, workers) in rates.items():
            ratio, _ = harness.speedup(rate / rates[PLAIN][0])
            result.add(f"{len(ids_of(0)):,}", name, str(workers), f"{rate:,.0f}", ratio)
    return result


def spin(seconds: float) -> None:
    """A step that keeps a core and the GIL."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def cold_pass(batches: Any, ahead: bool, step: Callable[[], object]) -> float:
    """The seconds of a loop over the cold file, with a `Loader` or with `store[ids]`."""
    path = cold.table_file()
    cold.make_cold(path)
    store = rowfeed.FeatureStore.open(path)
    source = rowfeed.Loader(store, batches) if ahead else ((ids, store[ids]) for ids in batches)
    received = []
    start = time.perf_counter()
    for _, rows in source:
        received.append(rows[:, -1].copy())
        step()
    seconds = time.perf_counter() - start
    expected = cold.rows_of(batches.ravel())[:, -1]
    harness.all_equal({"the file": expected, "the loop": np.concatenate(received)})
    return seconds


def overlap(settings: harness.Settings) -> harness.Table:
    count, size = COLD_BATCHES
    result = harness.Table(
        "A loop whose step takes as long as its cold reads",
        ["Step", "Reads", "Steps", "`store[ids]`", "`Loader`", "Of the longer", "Target"],
        note=f"{count} batches of {size:,} uniform ids from a cold 4 GiB file, in rows of 512 "
        "bytes. Each repeat times the reads alone, and gives its steps that long in all.",
    )
    batches = np.random.default_rng(0).integers(cold.ROWS, size=COLD_BATCHES)
    cold_pass(batches, False, lambda: None)
    for name, wait in {"Waits, as for a GPU": time.sleep, "Holds the GIL": spin}.items():
        turns = []
        for _ in range(settings.repeats):
            reads = cold_pass(batches, False, lambda: None)
            step = functools.partial(wait, reads / count)
            start = time.perf_counter()
            for _ in range(count):
                step()
            steps = time.perf_counter() - start
            plain = cold_pass(batches, False, step)
            ours = cold_pass(batches, True, step)
            turns.append((reads, steps, plain, ours, ours / max(reads, steps)))
        *seconds, ratio = map(statistics.median, zip(*turns, strict=True))
        verdict = harness.verdict(f"at most {OVERLAP_TARGET}x", ratio <= OVERLAP_TARGET)
        result.add(name, *map(harness.duration, seconds), f"{ratio:.2f}x", verdict)
    return result


def shuffled_pass(dataset: Any, batch_size: int) -> float:
    generator = torch.Generator().manual_seed(0)
    loader = torch.utils.data.DataLoader(dataset, batch_size, shuffle=True, generator=generator)
    return math.fsum(float(rows[0, 0]) for rows in loader)


def as_dataset(settings: harness.Settings) -> harness.Table:
    table = torch.arange(100_000, dtype=torch.float32)[:, None].repeat(1, WIDTH)
    result = harness.Table(
        "A store as a `DataLoader`'s data set",
        ["Batch size", "`DataLoader(tensor)`", "`DataLoader(store)`", "Speed-up"],
        note=f"A shuffled epoch of {len(table):,} rows of {WIDTH} f32, without workers, and with "
        "the default collate function.",
    )
    datasets = {"tensor": table, "store": rowfeed.FeatureStore(table)}
    for size in (32, 1024):
        runs = {
            name: functools.partial(shuffled_pass, rows, size) for name, rows in datasets.items()
        }
        seconds = harness.median_times(runs, check=harness.all_equal, repeats=settings.repeats)
        ratio, _ = harness.speedup(seconds["tensor"] / seconds["store"])
        result.add(f"{size:,}", *map(harness.duration, seconds.values()), ratio)
    return result


OTHERS = {"overlap": overlap, "dataset": as_dataset}


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    torch.set_num_threads(settings.threads)
    if sizes := [name for name in settings.workloads if name in SIZES]:
        yield neighbours(sizes, settings)
    for name in settings.workloads:
        if name in OTHERS:
            yield OTHERS[name](settings)


if __name__ == "__main__":
    harness.main(__doc__, [*SIZES, *OTHERS], run, packages=["torch"])
