"""A gather of four ids and a slice of four rows, from 10 shards and from 10,000."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import rowfeed
import torch

from benches import harness

COUNTS = (10, 10_000)
SHARD_ROWS = 4
CALLS = 2_000
TARGET_GROWTH = 3.0
ID_STEP = 1_000_003
# These lie in four shards.
ROWS = np.array([1, 10, 19, 38])
LIBRARIES: dict[str, Callable[[Any], Any]] = {"NumPy": np.asarray, "PyTorch": torch.from_numpy}

Call = Callable[[], Any]


def gather_from_tensor(shards: list[Any]) -> Call:
    tensor = rowfeed.UnifiedTensor(shards)
    return lambda: tensor[ROWS]


def gather_from_store(shards: list[Any]) -> Call:
    store = rowfeed.FeatureStore(shards)
    return lambda: store[ROWS]


def gather_by_sparse_id(shards: list[Any]) -> Call:
    store = rowfeed.FeatureStore(shards, ids=np.arange(len(shards) * SHARD_ROWS) * ID_STEP)
    ids = ROWS * ID_STEP
    return lambda: store[ids]


def slice_and_read(shards: list[Any]) -> Call:
    tensor = rowfeed.UnifiedTensor(shards)
    rows = np.arange(4)
    return lambda: tensor.slice(18, 22)[rows]


OPERATIONS: dict[str, tuple[str, Callable[[list[Any]], Call]]] = {
    "tensor": ("Gather from a tensor", gather_from_tensor),
    "store": ("Gather from a store", gather_from_store),
    "sparse": ("Gather by sparse id", gather_by_sparse_id),
    "slice": ("Slice, and read the slice", slice_and_read),
}


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    table = harness.Table(
        "Four rows from many shards",
        ["Work", "Shards", *(f"{count:,} shards" for count in COUNTS), "Growth", "Target"],
        note=f"Each shard is a borrowed array of {SHARD_ROWS} rows of 8 float32 values.",
    )
    arrays = [np.full((SHARD_ROWS, 8), i, np.float32) for i in range(max(COUNTS))]
    for name in settings.workloads:
        title, prepare = OPERATIONS[name]
        for library, convert in LIBRARIES.items():
            calls = {str(count): prepare(list(map(convert, arrays[:count]))) for count in COUNTS}
            times = harness.median_times(
                calls, check=harness.all_equal, repeats=settings.repeats, calls=CALLS
            )
            few, many = times.values()
            growth = many / few
            verdict = harness.verdict(f"under {TARGET_GROWTH:g}x", growth < TARGET_GROWTH)
            durations = map(harness.duration, times.values())
            table.add(title, library, *durations, f"{growth:.1f}x", verdict)
    yield table


if __name__ == "__main__":
    harness.main(__doc__, OPERATIONS, run, packages=["torch"])
