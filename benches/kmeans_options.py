"""k-means under a cap against k-means-constrained, and k-means++ against scikit-learn's.

The "growth" workload times both, and a result's save and load, at ten times the rows.
"""

import importlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rowfeed
from numpy.typing import NDArray

from benches import datasets, harness
from benches.datasets import Rows

SLACK = 1.2  # the cap, as a multiple of the mean size
TARGET_OBJECTIVE = 0.03
TARGET_CAPPED = 20.0
TARGET_GROWTH = 13.0
ITERATIONS = 10
TITLES = {"sift": "SIFT", "tokens": "Token embeddings", "fashion": "Fashion-MNIST"}
# The peer solves a flow problem with an edge for each row and centroid, so it needs a small case.
CAPPED_ROWS = 20_000
CAPPED_K = 64
START_ROWS = 100_000
START_K = 1024
WORKLOADS = [*(f"capped-{name}" for name in TITLES), "plus-plus", "growth"]


class Clustering(NamedTuple):
    centroids: Rows
    labels: NDArray[np.int64]


def sample(name: str, count: int) -> Rows:
    rows = datasets.load(name)
    return rows[np.random.RandomState(0).permutation(len(rows))[:count]]


def objective(rows: Rows, found: Clustering) -> float:
    """The sum of squared distances under these labels, in float64, by no contender."""
    return float(np.square(rows.astype(np.float64) - found.centroids[found.labels]).sum())


def cap_for(rows: Rows, k: int) -> int:
    return int(SLACK * len(rows) / k)


def ours_capped(rows: Rows, start: Rows) -> Clustering:
    cap = cap_for(rows, len(start))
    found = rowfeed.kmeans(
        rows, len(start), init=start, iterations=ITERATIONS, max_cluster_rows=cap
    )
    return Clustering(found.centroids, found.labels)


def theirs_capped(rows: Rows, start: Rows) -> Clustering:
    model = importlib.import_module("k_means_constrained").KMeansConstrained(
        len(start), size_max=cap_for(rows, len(start)), init=start, n_init=1, max_iter=ITERATIONS
    )
    model.fit(rows)
    return Clustering(model.cluster_centers_, model.labels_)


def compare_capped(name: str, repeats: int) -> list[str]:
    rows = sample(name, CAPPED_ROWS)
    start = rows[:CAPPED_K]
    objectives: dict[str, float] = {}

    def keeps_the_cap(outputs: Mapping[str, Clustering]) -> None:
        for library, found in outputs.items():
            if np.bincount(found.labels).max() > cap_for(rows, CAPPED_K):
                raise harness.BenchmarkError(f"{library} has a cluster over the cap")
            objectives[library] = objective(rows, found)

    contenders = {
        "rowfeed": partial(ours_capped, rows, start),
        "peer": partial(theirs_capped, rows, start),
    }
    seconds = harness.median_times(contenders, check=keeps_the_cap, repeats=repeats)
    excess = objectives["rowfeed"] / objectives["peer"] - 1
    return [
        TITLES[name],
        f"{excess:+.2%}",
        harness.verdict(f"{TARGET_OBJECTIVE:.0%}", excess <= TARGET_OBJECTIVE),
        harness.duration(seconds["peer"]),
        harness.duration(seconds["rowfeed"]),
        *harness.speedup(seconds["peer"] / seconds["rowfeed"], TARGET_CAPPED),
    ]


def capped(names: list[str], repeats: int) -> harness.Table:
    table = harness.Table(
        f"k-means with a cap of {SLACK} times the mean size: {CAPPED_ROWS:,} rows, k = {CAPPED_K}",
        ["Data", "Objective", "Target", "k-means-constrained", "rowfeed", "Speed-up", "Target"],
        note=f"Both make one run of {ITERATIONS} iterations from the same centroids, and label the "
        "rows. Objective is rowfeed's relative to the peer's; lower is better. The peer's solver "
        "has one thread.",
    )
    for name in names:
        print(f"kmeans_options: capped-{name}", file=sys.stderr)
        table.add(*compare_capped(name, repeats))
    return table


def start_of(rows: Rows, k: int, memory_budget: int | None = None) -> Rows:
    found = rowfeed.kmeans(rows, k, init="kmeans++", iterations=0, memory_budget=memory_budget)
    return np.asarray(found.centroids)


def plus_plus(settings: harness.Settings) -> harness.Table:
    rows = sample("sift", START_ROWS)
    peer = importlib.import_module("sklearn.cluster").kmeans_plusplus
    doubles = rows.astype(np.float64)  # or the peer would convert them for every centroid
    # Enough for the fit, and too little for the codes, which take a byte for each value.
    tight = (3 * settings.threads + 12) << 20
    contenders: dict[str, Callable[[], Rows]] = {
        "rowfeed": partial(start_of, rows, START_K),
        "rowfeed, with no room for 8-bit codes": partial(start_of, rows, START_K, tight),
        "scikit-learn": lambda: peer(doubles, START_K, n_local_trials=1, random_state=0)[0],
    }

    def agree(outputs: Mapping[str, Rows]) -> None:
        harness.all_equal({name: start for name, start in outputs.items() if "rowfeed" in name})
        if any(len(np.unique(start, axis=0)) != START_K for start in outputs.values()):
            raise harness.BenchmarkError(f"a start does not have {START_K} different centroids")

    seconds = harness.median_times(contenders, check=agree, repeats=settings.repeats)
    table = harness.Table(
        f"k-means++ on SIFT: {len(rows):,} x {rows.shape[1]}, k = {START_K:,}",
        ["Library", "Time", "rowfeed's speed-up"],
        note="scikit-learn draws one candidate for each centroid, as rowfeed does.",
    )
    for name, taken in seconds.items():
        table.add(name, harness.duration(taken), f"{taken / seconds['rowfeed']:.2f}x")
    return table


def growth(repeats: int) -> harness.Table:
    k = 256
    large = sample("sift", 180_000)

    def fit(rows: Rows, cap: int) -> rowfeed.KMeansResult:
        return rowfeed.kmeans(rows, k, iterations=2, max_cluster_rows=cap)

    def half_equal(rows: Rows) -> Rows:
        return np.where(np.arange(len(rows))[:, None] % 2, rows, rows[0])

    def save_and_load(result: rowfeed.KMeansResult) -> object:
        with tempfile.TemporaryDirectory() as folder:
            result.save(Path(folder, "result"))
            return rowfeed.KMeansResult.load(Path(folder, "result"))

    # Each makes the call to time, for some rows.
    cases: dict[str, Callable[[Rows], Callable[[], object]]] = {
        f"A cap of {SLACK} times the mean": lambda rows: partial(fit, rows, cap_for(rows, k)),
        "The least cap": lambda rows: partial(fit, rows, -(-len(rows) // k)),
        "Half of the rows equal": lambda rows: partial(fit, half_equal(rows), cap_for(rows, k)),
        "k-means++": lambda rows: partial(start_of, rows, k),
        "Save and load": lambda rows: partial(save_and_load, fit(rows, len(rows))),
    }
    table = harness.Table(
        f"Ten times the rows: SIFT, k = {k}",
        ["Work", f"{len(large) // 10:,} rows", f"{len(large):,} rows", "Growth", "Target"],
        note="A capped fit makes two iterations, and labels the rows.",
    )
    for name, make in cases.items():
        contenders = {"small": make(large[: len(large) // 10]), "large": make(large)}
        seconds = harness.median_times(contenders, check=lambda _: None, repeats=repeats)
        ratio = seconds["large"] / seconds["small"]
        verdict = harness.verdict(f"at most {TARGET_GROWTH:g}x", ratio <= TARGET_GROWTH)
        table.add(name, *map(harness.duration, seconds.values()), f"{ratio:.1f}x", verdict)
    return table


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    names = [name for name in TITLES if f"capped-{name}" in settings.workloads]
    with importlib.import_module("threadpoolctl").threadpool_limits(settings.threads):
        if names:
            yield capped(names, settings.repeats)
        if "plus-plus" in settings.workloads:
            yield plus_plus(settings)
    if "growth" in settings.workloads:
        yield growth(settings.repeats)


if __name__ == "__main__":
    harness.main(__doc__, WORKLOADS, run, packages=["k-means-constrained", "scikit-learn"])
