"""Near-duplicates against Faiss's k-means with a matrix product in each cluster, as in SemDeDup."""

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import rowfeed
from numpy.typing import NDArray

from benches import _faiss, datasets, harness
from benches.datasets import Rows
from benches.harness import BenchmarkError, Settings, Table, duration

Numbers = NDArray[np.int64]

THRESHOLD = 0.95
RECALL_TARGET = 0.99
SPEED_TARGET = 4.0
# Rows that are multiplied with all earlier ones at a time.
BLOCK = 1024
# The peer as it comes, and with as little training as rowfeed gives its clusters.
FAISS_SETTINGS: dict[str, dict[str, int]] = {
    "Faiss, default training": {},
    "Faiss, short training": {"niter": 4, "max_points_per_centroid": 32},
}


def apply_rule(units: Rows) -> Numbers:
    """The rule, over all pairs of rows of length one."""
    keep = list(range(len(units)))
    for start in range(0, len(units), BLOCK):
        cosines = units[start : start + BLOCK] @ units[: start + BLOCK].T
        later, earlier = np.divmod(np.flatnonzero(cosines >= THRESHOLD), cosines.shape[1])
        later += start
        is_pair = earlier < later
        for i, j in zip(later[is_pair].tolist(), earlier[is_pair].tolist(), strict=True):
            if keep[i] == i and keep[j] == j:
                keep[i] = j
    return np.array(keep, np.int64)


def unit_rows(faiss: Any, rows: Rows) -> Rows:
    units = rows.copy()
    faiss.normalize_L2(units)
    return units


def with_faiss(faiss: Any, rows: Rows, training: Mapping[str, int]) -> Numbers:
    """With as many clusters as rowfeed makes by default."""
    units = unit_rows(faiss, rows)
    count = math.isqrt(len(rows)) // 2
    kmeans = faiss.Kmeans(
        rows.shape[1], count, spherical=True, min_points_per_centroid=1, **training
    )
    kmeans.train(units)
    labels = kmeans.assign(units)[1]
    keep = np.empty(len(rows), np.int64)
    ends = np.cumsum(np.bincount(labels))
    for members in np.split(np.argsort(labels, kind="stable"), ends[:-1]):
        keep[members] = members[apply_rule(units[members])]
    return keep


def dropped(keep: Numbers) -> NDArray[np.bool_]:
    return np.asarray(keep != np.arange(len(keep)))


def check_result(name: str, units: Rows, keep: Numbers) -> None:
    cosines = np.einsum("ij,ij->i", units, units[keep])
    if cosines.min() < THRESHOLD - 1e-5 or dropped(keep)[keep].any():
        raise BenchmarkError(f"{name} drops a row for one that is too far, or is not kept")


def sentences(faiss: Any, settings: Settings) -> Table:
    rows = datasets.load("sentences")
    units = unit_rows(faiss, rows)
    truth = dropped(apply_rule(units))
    contenders: dict[str, Callable[[], Numbers]] = {
        "rowfeed": lambda: rowfeed.duplicates(rows, THRESHOLD)
    }
    for name, training in FAISS_SETTINGS.items():
        contenders[name] = functools.partial(with_faiss, faiss, rows, training)
    recalls = {}

    def check(outputs: Mapping[str, Numbers]) -> None:
        for name, keep in outputs.items():
            check_result(name, units, keep)
            recalls[name] = float(dropped(keep)[truth].mean())

    seconds = harness.median_times(contenders, check=check, repeats=settings.repeats)
    table = Table(
        f"Near-duplicates among {len(rows):,} sentence embeddings, at cosine {THRESHOLD}",
        ["Way", "Time", "Found", "rowfeed's speed-up", "Target"],
        f"Found is the share of the {truth.sum():,} rows that comparing all pairs drops. "
        "No two sentences are the same.",
    )
    for name, time in seconds.items():
        cells = harness.speedup(time / seconds["rowfeed"], SPEED_TARGET)
        if name == "rowfeed":
            cells = (
                "",
                harness.verdict(f"finds {RECALL_TARGET:.0%}", recalls[name] >= RECALL_TARGET),
            )
        table.add(name, duration(time), f"{recalls[name]:.2%}", *cells)
    return table


def growth(_faiss_module: Any, settings: Settings) -> Table:
    """Each kind of table at two sizes."""
    rng = np.random.default_rng(0)
    embeddings = datasets.load("sentences")
    # Cosines stay as they are when columns change places, so each copy is like the original.
    shuffled = [
        np.take(embeddings, rng.permutation(embeddings.shape[1]), axis=1) for _ in range(10)
    ]
    copies = np.tile(embeddings[0, :64], (1_000_000, 1))
    kinds = {
        "Embeddings, 384 columns": np.concatenate(shuffled),
        "Copies of one row, 64 columns": copies,
        "Near-copies of one row, 64 columns": copies + 0.02 * rng.random(copies.shape, np.float32),
    }
    del shuffled
    table = Table(
        "Near-duplicates in ten times the rows",
        ["Table", "Rows", "Time", "A tenth of the rows", "Ratio", "Working memory"],
        "The embeddings are ten copies of the sentences, each with its columns in another order.",
    )
    for kind, rows in kinds.items():
        sizes = {"all": rows, "tenth": rows[: len(rows) // 10]}
        calls = {
            name: functools.partial(rowfeed.duplicates, part, THRESHOLD)
            for name, part in sizes.items()
        }
        seconds = harness.median_times(calls, check=check_prefix, repeats=settings.repeats)
        table.add(
            kind,
            f"{len(rows):,}",
            duration(seconds["all"]),
            duration(seconds["tenth"]),
            f"{seconds['all'] / seconds['tenth']:.1f}x",
            f"{harness.working_memory(calls['all']) / 1e6:.0f} MB",
        )
    return table


def check_prefix(outputs: Mapping[str, Numbers]) -> None:
    """Later rows change the clusters, but the rule for the first rows is the same."""
    alone = dropped(outputs["tenth"])
    if dropped(outputs["all"])[: len(alone)][alone].mean() < 0.98:
        raise BenchmarkError("the first rows have other duplicates in the larger table")


WORKLOADS = {"sentences": sentences, "growth": growth}


def run(settings: Settings) -> Iterator[Table]:
    faiss = _faiss.load(settings.threads)
    with importlib.import_module("threadpoolctl").threadpool_limits(settings.threads):
        for name in settings.workloads:
            yield WORKLOADS[name](faiss, settings)


if __name__ == "__main__":
    harness.main(__doc__, WORKLOADS, run, packages=["faiss-cpu"])
