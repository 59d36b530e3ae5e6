"""An epoch of the group sampler against vectorised NumPy with the same output, and long seeks."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import rowfeed
import torch
from numpy.typing import NDArray

from benches import harness

BATCH_SIZE = 4
WORLD_SIZE = 8
# rowfeed stops shuffling batches once it has its own, so the last rank is its slowest.
RANK = WORLD_SIZE - 1
SEED = 42

Indices = NDArray[np.int64]


class Workload(NamedTuple):
    samples: int
    groups: int
    target: float | None = None


# Two groups are the usual case: wide and tall images.
WORKLOADS = {
    "1m": Workload(1_000_000, 2),
    "10m": Workload(10_000_000, 2, target=3),
    "10m-clusters": Workload(10_000_000, 1024),
}

SEEK_STEP = 1_000_000
SCENE_FRAMES = 40
# Scenes and the batch size. With as many scenes as slots, all but the wanted one are playing.
SEEKS = [(700, 2), (25_000, 4), (32, 4), (25_000, 32), (25_000, 128)]


class NumpySampler:
    """The reference order at its best: groups are listed once, indices have 32 bits, and only this
    rank's samples are looked up. The order is defined by torch.randperm, which NumPy lacks."""

    def __init__(self, flags: Indices) -> None:
        narrow = flags.astype(np.min_scalar_type(flags.max()))  # so that NumPy sorts by radix
        self.members = np.argsort(narrow, kind="stable").astype(np.int32)
        sizes = np.bincount(flags)
        self.sizes = sizes[sizes > 0]
        self.padded = self.sizes + -self.sizes % (BATCH_SIZE * WORLD_SIZE)

    def indices(self) -> Indices:
        generator = torch.Generator().manual_seed(SEED)
        order = np.empty(self.padded.sum(), np.int32)
        start = first_member = 0
        for size, padded in zip(self.sizes.tolist(), self.padded.tolist(), strict=True):
            group = order[start : start + size]
            torch.randperm(size, generator=generator, out=torch.from_numpy(group))
            group += first_member
            order[start + size : start + padded] = group[np.arange(padded - size) % size]
            start = start + padded
            first_member = first_member + size
        batches = order.reshape(-1, BATCH_SIZE)
        shuffled = torch.randperm(len(batches), generator=generator, dtype=torch.int32).numpy()
        own = batches.take(shuffled.reshape(WORLD_SIZE, -1)[RANK], axis=0)
        return np.asarray(self.members.take(own.ravel()), np.int64)


def measure(workload: Workload, repeats: int) -> dict[str, dict[str, float]]:
    """Seconds for an epoch of a sampler that exists, and for making one and its first epoch."""
    flags = np.random.default_rng(0).integers(workload.groups, size=workload.samples)

    def make() -> rowfeed.GroupSampler:
        return rowfeed.GroupSampler(
            flags, BATCH_SIZE, world_size=WORLD_SIZE, rank=RANK, seed=SEED, order="reference"
        )

    races = {
        "Epoch": {"rowfeed": make().indices, "numpy": NumpySampler(flags).indices},
        "Set-up and epoch": {
            "rowfeed": lambda: make().indices(),
            "numpy": lambda: NumpySampler(flags).indices(),
        },
    }
    return {
        work: harness.median_times(contenders, check=harness.all_equal, repeats=repeats)
        for work, contenders in races.items()
    }


def batch_after_seek(make: Callable[[], Any]) -> list[int]:
    """The replay happens when the batch is taken."""
    sampler = make()
    sampler.seek(SEEK_STEP)
    return list(next(iter(sampler.batches())))


def batch_after_walk(make: Callable[[], Any]) -> list[int]:
    sampler = make()
    sampler.seek(SEEK_STEP - 2000)
    return list(next(itertools.islice(sampler.batches(), 2000, None)))


def seeks(settings: harness.Settings) -> harness.Table:
    table = harness.Table(
        f"Seek to step {SEEK_STEP:,}",
        ["Sampler", "Order", "Samples", "Groups", "Global batch", "Time", "Target"],
        note=f"Making the sampler, seeking and taking a batch, on the last of {WORLD_SIZE} ranks.",
    )
    rng = np.random.default_rng(0)
    cases: list[tuple[Any, Indices, int]] = [
        (rowfeed.GroupSampler, rng.integers(2, size=WORLD_SIZE * (SEEK_STEP + 1)), 1)
    ]
    for scenes, batch_size in SEEKS:
        sizes = rng.integers(SCENE_FRAMES - 5, SCENE_FRAMES + 6, scenes)
        cases.append((rowfeed.SequenceSampler, np.repeat(np.arange(scenes), sizes), batch_size))
    for (kind, flags, size), order in itertools.product(cases, ["reference", "elastic"]):
        make = functools.partial(kind, flags, size, world_size=WORLD_SIZE, rank=RANK, order=order)
        walked = batch_after_walk(make)
        seconds = harness.median_times(
            {"seek": functools.partial(batch_after_seek, make)},
            check=lambda found: harness.all_equal({**found, "walk": walked}),  # noqa: B023
            repeats=settings.repeats,
        )["seek"]
        table.add(
            kind.__name__,
            order,
            *(f"{count:,}" for count in (len(flags), flags.max() + 1, size * WORLD_SIZE)),
            harness.duration(seconds),
            harness.verdict("1 s", seconds < 1),
        )
    return table


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    if names := [name for name in settings.workloads if name in WORKLOADS]:
        yield epochs(names, settings)
    if "seek" in settings.workloads:
        yield seeks(settings)


def epochs(names: list[str], settings: harness.Settings) -> harness.Table:
    torch.set_num_threads(settings.threads)
    table = harness.Table(
        "Group sampler",
        ["Work", "Samples", "Groups", "NumPy", "rowfeed", "Speed-up", "Target"],
        note=f"The last of {WORLD_SIZE} ranks, batch size {BATCH_SIZE}, int64 flags.",
    )
    for name in names:
        workload = WORKLOADS[name]
        for work, seconds in measure(workload, settings.repeats).items():
            target = workload.target if work == "Epoch" else None
            table.add(
                work,
                f"{workload.samples:,}",
                f"{workload.groups:,}",
                harness.duration(seconds["numpy"]),
                harness.duration(seconds["rowfeed"]),
                *harness.speedup(seconds["numpy"] / seconds["rowfeed"], target),
            )
    return table


if __name__ == "__main__":
    harness.main(__doc__, [*WORKLOADS, "seek"], run, packages=["torch"])
