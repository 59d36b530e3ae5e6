"""Lookups of uniform random rows from a 2 GiB table, against PyTorch."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import rowfeed
import torch

from benches import harness

TABLE_BYTES = 2 << 30
IDS = 250_000
SHAPES = {
    "16xf32": (16, torch.float32),
    "128xf16": (128, torch.float16),
    "100xf32": (100, torch.float32),
    "768xf16": (768, torch.float16),
    "1024xf32": (1024, torch.float32),
}
NO_PAUSE = "no-pause"
SMALL = "64-ids"
COMPRESSED = "compressed"


def make_table(width: int, dtype: torch.dtype, shrink: int = 1) -> torch.Tensor:
    """An ordinary PyTorch tensor in which every four bytes differ."""
    words = torch.arange(TABLE_BYTES // 4 // shrink, dtype=torch.int32).view(dtype)
    return words[: len(words) // width * width].view(-1, width)


def same_bytes(outputs: Mapping[str, Any]) -> None:
    first, *others = (torch.as_tensor(output).view(torch.int32) for output in outputs.values())
    if not all(torch.equal(first, other) for other in others):
        raise harness.BenchmarkError("the contenders give different rows")


def stores_and_ids(
    table: torch.Tensor,
) -> tuple[rowfeed.FeatureStore, rowfeed.FeatureStore, torch.Tensor]:
    """The table in shared memory, the table borrowed, and the ids to look up in both."""
    shared = rowfeed.FeatureStore(rowfeed.UnifiedTensor(table, copy=True))
    borrowed = rowfeed.FeatureStore(table)
    ids = torch.randint(len(table), (IDS,), generator=torch.Generator().manual_seed(0))
    return shared, borrowed, ids


def measure(table: torch.Tensor, repeats: int) -> dict[str, float]:
    shared, borrowed, ids = stores_and_ids(table)
    outs = [table.new_zeros(IDS, table.shape[1]) for _ in range(3)]
    reused = {
        "index_select(out=)": lambda: torch.index_select(table, 0, ids, out=outs[0]),
        "gather(out=)": lambda: shared.gather(ids, out=outs[1]),
        "borrowed": lambda: borrowed.gather(ids, out=outs[2]),
    }
    fresh = {
        "t[ids]": lambda: table[ids],
        "index_select": lambda: torch.index_select(table, 0, ids),
        "store[ids]": lambda: shared[ids],
    }
    return {
        **harness.median_times(reused, check=same_bytes, repeats=repeats, calls=3),
        **harness.median_times(fresh, check=same_bytes, repeats=repeats),
    }


def large_lookups(names: list[str], repeats: int) -> Iterator[harness.Table]:
    reused = harness.Table(
        "Gather into a given output",
        ["Row", "`index_select(out=)`", "Borrowed table", "`gather(out=)`", "Speed-up", "Target"],
        note=f"{IDS:,} ids. The table is in shared memory, or borrowed from PyTorch's tensor.",
    )
    fresh = harness.Table(
        "Gather into a new output",
        ["Row", "Peer", "PyTorch", "`store[ids]`", "Speed-up", "Target"],
    )
    ratios = []
    for name in names:
        seconds = measure(make_table(*SHAPES[name]), repeats)
        shown = {contender: harness.duration(value) for contender, value in seconds.items()}
        row = name.replace("x", " ")
        ratios.append(seconds["index_select(out=)"] / seconds["gather(out=)"])
        times = shown["index_select(out=)"], shown["borrowed"], shown["gather(out=)"]
        reused.add(row, *times, *harness.speedup(ratios[-1], 1.3))
        for peer, target in [("t[ids]", 8), ("index_select", 3)]:
            ratio = harness.speedup(seconds[peer] / seconds["store[ids]"], target)
            fresh.add(row, f"`{peer}`", shown[peer], shown["store[ids]"], *ratio)
    reused.add_mean(ratios, 1.8 if len(names) == len(SHAPES) else None)
    yield from (reused, fresh)


def measure_after_operator(table: torch.Tensor, repeats: int) -> dict[str, float]:
    shared, borrowed, ids = stores_and_ids(table)
    outs = [table.new_zeros(IDS, table.shape[1]) for _ in range(4)]
    contenders = {
        "PyTorch": lambda: torch.index_select(table, 0, ids, out=outs[0]),
        "borrowed": lambda: borrowed.gather(ids, out=outs[1]),
        "shared": lambda: shared.gather(ids, out=outs[2]),
        "copy": lambda: outs[3].copy_(table[:IDS]),
    }

    def same_rows(outputs: Mapping[str, Any]) -> None:
        same_bytes({name: rows for name, rows in outputs.items() if name != "copy"})

    # It is large enough for all of PyTorch's threads, which then go on spinning.
    activations = torch.ones(1 << 20)
    return harness.median_times(
        contenders, check=same_rows, repeats=3 * repeats, before=activations.relu_
    )


def lookups_without_a_pause(repeats: int) -> harness.Table:
    kinds = {"borrowed": 1.5, "shared": 2.0}
    result = harness.Table(
        "Gather straight after a PyTorch operator",
        ["Row", "Table", "`index_select(out=)`", "rowfeed", "Of a copy", "Speed-up", "Target"],
        note=f"{IDS:,} ids, into a given output. The fifth column is rowfeed's bandwidth as a "
        "share of that of PyTorch's `copy_` of as many consecutive rows.",
    )
    times = {name: measure_after_operator(make_table(*SHAPES[name]), repeats) for name in SHAPES}
    for kind, target in kinds.items():
        ratios = []
        for name, seconds in times.items():
            ratios.append(seconds["PyTorch"] / seconds[kind])
            shown = harness.duration(seconds["PyTorch"]), harness.duration(seconds[kind])
            share = f"{seconds['copy'] / seconds[kind]:.0%}"
            speedup = harness.speedup(ratios[-1], 1.1)
            result.add(name.replace("x", " "), kind, *shown, share, *speedup)
        mean = harness.speedup(statistics.geometric_mean(ratios), target)
        result.add("Geometric mean", kind, "", "", "", *mean)
    return result


def small_lookups(repeats: int) -> harness.Table:
    result = harness.Table(
        "One Python lookup of 64 ids",
        ["Ids", "Plain indexing", "`store[ids]`", "Speed-up", "Target"],
        note="Rows of 100 f32. Every call has other ids, so no row is in cache.",
    )
    table = make_table(*SHAPES["100xf32"])
    store = rowfeed.FeatureStore(rowfeed.UnifiedTensor(table, copy=True))
    calls = 5000
    ids = np.random.default_rng(0).integers(len(table), size=(repeats * calls + 1, 64))

    def lookups(source: Any, batches: Any) -> Callable[[], Any]:
        remaining = iter(list(batches))
        return lambda: source[next(remaining)]

    kinds: list[tuple[str, Any, Any]] = [
        ("NumPy", table.numpy(), ids),
        ("PyTorch", table, torch.from_numpy(ids)),
    ]
    for kind, plain, batches in kinds:
        contenders = {"plain": lookups(plain, batches), "rowfeed": lookups(store, batches)}
        seconds = harness.median_times(contenders, check=same_bytes, repeats=repeats, calls=calls)
        target = 2.5 if kind == "PyTorch" else None
        speedup = harness.speedup(seconds["plain"] / seconds["rowfeed"], target)
        result.add(kind, *map(harness.duration, seconds.values()), *speedup)
    return result


def compressed_lookups(repeats: int) -> harness.Table:
    result = harness.Table(
        "Gather compressed rows into a given f32 output",
        ["Row", "Storage", "Table", "Compressing", "PyTorch", "`gather(out=)`", "Speed-up"],
        note=f"{IDS:,} ids. PyTorch holds the same codes, and runs `index_select(out=)` and then "
        "decodes, in tensors that it reuses.",
    )
    for width in (100, 768):
        random = torch.Generator().manual_seed(0)
        table = torch.rand(TABLE_BYTES // 4 // width, width, generator=random)
        ids = torch.randint(len(table), (IDS,), generator=random)
        for storage in (None, "f16", "bf16", "int8"):
            result.add(f"{width} f32", storage or "none", *compare(table, ids, storage, repeats))
    return result


def compare(table: torch.Tensor, ids: torch.Tensor, storage: str | None, repeats: int) -> list[str]:
    start = time.perf_counter()
    store = rowfeed.FeatureStore(
        table if storage else rowfeed.UnifiedTensor(table, copy=True), storage=storage
    )
    making = harness.duration(time.perf_counter() - start) if storage else ""
    ours, theirs = (table.new_zeros(IDS, table.shape[1]) for _ in range(2))
    if storage == "int8":
        scales = table.amax(1, keepdim=True) / 127
        codes = torch.cat(
            [
                (t / s).round_().char()
                for t, s in zip(table.split(1 << 14), scales.split(1 << 14), strict=True)
            ]
        )
    else:
        codes = table.to({"f16": torch.float16, "bf16": torch.bfloat16, None: table.dtype}[storage])
    picked = codes.new_zeros(theirs.shape) if storage else theirs

    def peer() -> torch.Tensor:
        torch.index_select(codes, 0, ids, out=picked)
        if storage == "int8":
            return theirs.copy_(picked).mul_(scales.index_select(0, ids))
        return theirs.copy_(picked) if storage else picked

    contenders = {"PyTorch": peer, "rowfeed": lambda: store.gather(ids, out=ours)}
    seconds = harness.median_times(contenders, check=same_bytes, repeats=repeats)
    ratio, _ = harness.speedup(seconds["PyTorch"] / seconds["rowfeed"])
    size = f"{store.stats()['shared_bytes'] >> 20} MiB"
    return [size, making, *map(harness.duration, seconds.values()), ratio]


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    torch.set_num_threads(settings.threads)
    if shapes := [name for name in settings.workloads if name in SHAPES]:
        yield from large_lookups(shapes, settings.repeats)
    if NO_PAUSE in settings.workloads:
        yield lookups_without_a_pause(settings.repeats)
    if SMALL in settings.workloads:
        yield small_lookups(settings.repeats)
    if COMPRESSED in settings.workloads:
        yield compressed_lookups(settings.repeats)


if __name__ == "__main__":
    harness.main(__doc__, [*SHAPES, NO_PAUSE, SMALL, COMPRESSED], run, packages=["torch"])
