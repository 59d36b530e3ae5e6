"""Batches per second from a DataLoader that samples neighbours and looks up their rows."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import rowfeed
import torch

from benches import harness

NODES = 1 << 21
WIDTH = 128
DEGREE = 16
# The seeds in a batch, and the batches in a turn. A seed brings up to 1 + 10 + 100 rows.
SIZES = {"small": (32, 400), "large": (1024, 24)}
FANOUT = 10
PLAIN = "Plain `DataLoader`"
FAST = "Workers send ids, `store[ids]` in the trainer"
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


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    torch.set_num_threads(settings.threads)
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
    for seeds, batches in map(SIZES.__getitem__, settings.workloads):
        ids_of = functools.partial(sample, graph, seeds)
        rates = measure(table, store, ids_of, batches, settings)
        for name, (rate, workers) in rates.items():
            ratio, _ = harness.speedup(rate / rates[PLAIN][0])
            result.add(f"{len(ids_of(0)):,}", name, str(workers), f"{rate:,.0f}", ratio)
    yield result


if __name__ == "__main__":
    harness.main(__doc__, SIZES, run, packages=["torch"])
