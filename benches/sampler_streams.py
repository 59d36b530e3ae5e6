"""Epochs of the weighted, mixture and token samplers against the usual tools, and seeks in them.

Each turn asks for another epoch, so nothing that a sampler keeps of the last one helps it. The
contenders draw different random numbers, so their outputs are checked by what they must have in
common.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import rowfeed
import torch
from numpy.typing import NDArray

from benches import harness

SAMPLES = 10_000_000
BATCH_SIZE = 32
MAX_TOKENS = 16_384

Indices = NDArray[np.int64]
Contenders = Mapping[str, Callable[[], Any]]

_epochs = itertools.count(1)


def next_epoch(sampler: Any) -> Any:
    sampler.set_epoch(next(_epochs))
    return sampler


def weights() -> NDArray[np.float64]:
    return np.random.default_rng(0).lognormal(size=SAMPLES)


def lengths() -> Indices:
    """Log-normal, with a median of 245 and at most 8,192."""
    drawn = np.random.default_rng(0).lognormal(5.5, 0.8, SAMPLES)
    return np.clip(drawn, 1, 8192).astype(np.int64)


def groups_and_shares(count: int) -> tuple[Indices, NDArray[np.float64]]:
    """Groups of uneven sizes, with shares that go by the roots of those."""
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(SAMPLES, rng.dirichlet(np.full(count, 2.0)))
    return rng.permutation(np.repeat(np.arange(count), sizes)), np.sqrt(sizes)


def ensure(holds: Any, name: str, what: str) -> None:
    if not holds:
        raise harness.BenchmarkError(f"{name} {what}")


def race(
    table: harness.Table,
    work: str,
    make: Callable[[], Any],
    read: Callable[[Any], Any],
    peers: Contenders,
    check: Callable[[Mapping[str, Any]], None],
    target: float,
    settings: harness.Settings,
    others: Contenders | None = None,
) -> None:
    """Adds a row for each peer and each way to use rowfeed. The target is for an epoch."""
    sampler = make()
    ours = {
        "Epoch": lambda: read(next_epoch(sampler)),
        "Set-up and epoch": lambda: read(make()),
        **(others or {}),
    }
    seconds = harness.median_times({**ours, **peers}, check=check, repeats=settings.repeats)
    for peer, way in itertools.product(peers, ours):
        table.add(
            work,
            peer,
            harness.duration(seconds[peer]),
            way,
            harness.duration(seconds[way]),
            *harness.speedup(seconds[peer] / seconds[way], target if way == "Epoch" else None),
        )


def weighted(table: harness.Table, settings: harness.Settings, draws: int, again: bool) -> None:
    values = weights()
    tensor = torch.from_numpy(values)
    chances = values / values.sum()
    rng = np.random.default_rng(1)
    peers: dict[str, Callable[[], Any]] = {
        "torch.multinomial": lambda: torch.multinomial(tensor, draws, again).numpy()
    }
    # Without replacement NumPy draws again until it has enough, which for all takes very long.
    if again or draws < SAMPLES:
        peers["Generator.choice"] = lambda: rng.choice(SAMPLES, draws, again, chances)

    def check(outputs: Mapping[str, Indices]) -> None:
        first_half = values[outputs["torch.multinomial"][: draws // 2]].mean()
        for name, drawn in outputs.items():
            ensure(len(drawn) == draws, name, "gives another count")
            ensure(again or np.bincount(drawn).max() == 1, name, "repeats a sample")
            mean = values[drawn[: draws // 2]].mean()
            ensure(abs(mean / first_half - 1) < 0.01, name, "draws other weights than PyTorch")

    def make() -> rowfeed.WeightedSampler:
        return rowfeed.WeightedSampler(values, BATCH_SIZE, samples=draws, replacement=again)

    work = f"{draws:,} weighted draws {'with' if again else 'without'} replacement"
    race(table, work, make, lambda sampler: sampler.indices(), peers, check, 5, settings)


class NumpyBlend:
    """Each group's draws are spaced evenly in time, and merged by one sort of runs that are already
    sorted. The groups are listed once, and indices have 32 bits."""

    def __init__(self, flags: Indices, shares: NDArray[np.float64]) -> None:
        members = np.argsort(flags.astype(np.uint16), kind="stable").astype(np.int32)
        self.groups = np.split(members, np.cumsum(np.bincount(flags))[:-1])
        self.shares = shares / shares.sum()
        self.rng = np.random.default_rng(1)

    def indices(self) -> Indices:
        counts = np.ceil(self.shares * SAMPLES).astype(np.int64)
        times = []
        walks = []
        for members, share, count in zip(self.groups, self.shares, counts, strict=True):
            times.append(np.arange(0.5, count) / share)
            for first in range(0, count, len(members)):
                walks.append(self.rng.permutation(members)[: count - first])
        order = np.argsort(np.concatenate(times), kind="stable")[:SAMPLES]
        return np.asarray(np.concatenate(walks).take(order), np.int64)


def mixture(table: harness.Table, settings: harness.Settings, count: int) -> None:
    flags, shares = groups_and_shares(count)

    def check(outputs: Mapping[str, Indices]) -> None:
        for (name, drawn), prefix in itertools.product(outputs.items(), [1000, SAMPLES]):
            counts = np.bincount(flags[drawn[:prefix]], minlength=count)
            ensure(abs(counts - prefix * shares / shares.sum()).max() < 2, name, "misses a share")

    def make() -> rowfeed.MixtureSampler:
        return rowfeed.MixtureSampler(flags, shares, BATCH_SIZE)

    peers = {"NumPy": NumpyBlend(flags, shares).indices}
    work = f"A mixture of {count:,} groups"
    race(table, work, make, lambda sampler: sampler.indices(), peers, check, 5, settings)


def padded_part(sizes: Indices, in_order: Indices) -> float:
    """The part of the padded batches that is padding."""
    longest = np.maximum.reduceat(in_order, np.cumsum(sizes) - sizes)
    return float(1 - in_order.sum() / (longest * sizes).sum())


def token(table: harness.Table, settings: harness.Settings) -> None:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    values = lengths()
    sampler = rowfeed.TokenSampler(values, MAX_TOKENS)
    size = SAMPLES // len(sampler)
    peer = LengthGroupedSampler(size, lengths=values.tolist())

    def check(outputs: Mapping[str, Any]) -> None:
        padding = {}
        for name, output in outputs.items():
            if name == "LengthGroupedSampler":
                drawn = np.fromiter(output, np.int64)
                sizes = np.diff([*range(0, SAMPLES, size), SAMPLES])
            elif name == "Epoch as lists":
                drawn = np.fromiter(itertools.chain.from_iterable(output), np.int64)
                sizes = np.fromiter(map(len, output), np.int64)
            else:
                drawn, sizes = output
            ensure((np.bincount(drawn, minlength=SAMPLES) == 1).all(), name, "misses a sample")
            padding[name] = padded_part(sizes, values[drawn])
        table.note += (
            f" Token batches of {MAX_TOKENS:,} have {padding['Epoch']:.1%} padding "
            f"({harness.verdict('under 3%', padding['Epoch'] < 0.03)}), and those of "
            f"LengthGroupedSampler, of the same mean size, {padding['LengthGroupedSampler']:.1%}."
        )

    race(
        table,
        "Batches by log-normal length",
        lambda: rowfeed.TokenSampler(values, MAX_TOKENS),
        lambda sampler: (sampler.indices(), sampler.batch_sizes()),
        {"LengthGroupedSampler": lambda: iter(peer)},
        check,
        10,
        settings,
        others={"Epoch as lists": lambda: list(next_epoch(sampler))},
    )


def seek(name: str, sampler: Any, table: harness.Table, settings: harness.Settings) -> None:
    last_step = len(sampler.batches()) - 1
    seek_epochs = itertools.count(10**6, 2)

    def last_batch() -> tuple[int, list[int]]:
        sampler.set_epoch(next(seek_epochs))
        sampler.seek(last_step)
        return sampler.epoch, next(iter(sampler.batches()))

    def check(outputs: Mapping[str, Any]) -> None:
        epoch, batch = outputs["seek"]
        sampler.set_epoch(epoch)
        harness.all_equal({"seek": batch, "epoch": sampler.indices()[-len(batch) :]})

    contenders: Contenders = {"seek": last_batch, "epoch": lambda: next_epoch(sampler).indices()}
    seconds = harness.median_times(contenders, check=check, repeats=settings.repeats)
    table.add(
        name,
        harness.duration(seconds["epoch"]),
        harness.duration(seconds["seek"]),
        harness.verdict("an epoch", seconds["seek"] <= seconds["epoch"]),
    )


def seeks(settings: harness.Settings) -> harness.Table:
    table = harness.Table(
        "Seek to the last step of an epoch past the millionth",
        ["Sampler", "An epoch", "Seek", "Target"],
        note=f"Seeking and taking a batch, with {SAMPLES:,} samples on one rank.",
    )
    samplers = {
        "Weighted, with replacement": rowfeed.WeightedSampler(weights(), BATCH_SIZE),
        "Weighted, without": rowfeed.WeightedSampler(weights(), BATCH_SIZE, replacement=False),
        "Mixture": rowfeed.MixtureSampler(*groups_and_shares(1024), BATCH_SIZE),
        "Token": rowfeed.TokenSampler(lengths(), MAX_TOKENS),
    }
    for name, sampler in samplers.items():
        seek(name, sampler, table, settings)
    return table


RACES: dict[str, Callable[[harness.Table, harness.Settings], None]] = {
    "weighted": lambda table, settings: weighted(table, settings, SAMPLES, again=True),
    "weighted-all": lambda table, settings: weighted(table, settings, SAMPLES, again=False),
    "weighted-tenth": lambda table, settings: weighted(table, settings, SAMPLES // 10, again=False),
    "mixture": lambda table, settings: mixture(table, settings, 8),
    "mixture-clusters": lambda table, settings: mixture(table, settings, 1024),
    "token": token,
}


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    torch.set_num_threads(settings.threads)
    table = harness.Table(
        "Weighted, mixture and token samplers",
        ["Work", "Peer", "Its time", "rowfeed", "Its time", "Speed-up", "Target"],
        note=f"{SAMPLES:,} samples, all on one rank. The weights are log-normal.",
    )
    for name in settings.workloads:
        if name in RACES:
            RACES[name](table, settings)
    if table.rows:
        yield table
    if "seek" in settings.workloads:
        yield seeks(settings)


if __name__ == "__main__":
    harness.main(__doc__, [*RACES, "seek"], run, packages=["torch", "transformers"])
