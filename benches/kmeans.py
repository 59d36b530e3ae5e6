"""k-means against Faiss, scikit-learn, oneDAL and flat SuperKMeans: the same rows and iterations.

With all four data sets, the workload "chart" redraws docs/kmeans-objective.svg.
"""

import sys
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import rowfeed

from benches import _faiss, _kmeans_plot, datasets, harness
from benches._kmeans_peers import PACKAGES, Fit, Peers
from benches.datasets import Rows

TARGET_EACH = 2.0
TARGET_TOKENS = 3.5
TARGET_MEAN = 5.0
TARGET_FASTEST = 1.5
TARGET_GROWTH = 13.0
# Faiss starts from the same centroids. Other peers may not, or may approximate.
FAISS_TOLERANCE = 1e-3
PEER_TOLERANCE = 2e-3
PLOTTED_ITERATIONS = [2, 3, 5]
FASTEST_NOTE = (
    f"Each peer runs in its fastest form whose objective is at most {PEER_TOLERANCE:.1%} above "
    "rowfeed's, or else in its best. SuperKMeans draws its own first centroids. Objective is "
    "rowfeed's relative to the fastest peer's."
)


class Workload(NamedTuple):
    title: str
    k: int
    iterations: int


DATA_SETS = {
    "synthetic": Workload("Faiss synthetic", 1000, 25),
    "sift": Workload("SIFT", 1024, 10),
    "tokens": Workload("Token embeddings", 1024, 10),
    "fashion": Workload("Fashion-MNIST", 1024, 10),
}
SMALL_K = {f"k{k}": k for k in [8, 32, 256]}
# Without structure no bound rules anything out, so these are the hardest rows for a small k.
GAUSSIAN_SHAPE = (50_000, 768)
WORKLOADS = [*DATA_SETS, "chart", *SMALL_K, "gaussian", "growth"]


class Entry(NamedTuple):
    """A library in one form, with the seconds and the objective of one fit."""

    form: str
    fit: Fit
    seconds: float
    objective: float


def ours(rows: Rows, start: Rows, iterations: int) -> Rows:
    return np.asarray(rowfeed.kmeans(rows, len(start), iterations=iterations, init=start).centroids)


def first_centroids(rows: Rows, k: int) -> Rows:
    return rows[np.random.RandomState(1234).permutation(len(rows))[:k]]


def objective(rows: Rows, centroids: Rows) -> float:
    """The sum of squared distances to the nearest centroid, in float64, by no contender."""
    centres = centroids.astype(np.float64)
    norms = np.square(centres).sum(axis=1)
    total = 0.0
    for start in range(0, len(rows), 4096):
        block = rows[start : start + 4096].astype(np.float64)
        total += (norms - 2 * (block @ centres.T)).min(axis=1).sum() + np.square(block).sum()
    return total


def trial(form: str, fit: Fit, rows: Rows, start: Rows, iterations: int) -> Entry:
    time.sleep(4 * harness.SETTLE_SECONDS)  # NumPy's threads spin too, after `objective`
    began = time.perf_counter()
    centroids = fit(rows, start, iterations)
    return Entry(form, fit, time.perf_counter() - began, objective(rows, centroids))


def time_libraries(
    libraries: Mapping[str, Mapping[str, Fit]],
    rows: Rows,
    workload: Workload,
    repeats: int,
) -> dict[str, Entry]:
    """Races rowfeed and each library's fastest form that is as good, or else its best."""
    task = (rows, first_centroids(rows, workload.k), workload.iterations)
    entries = {"rowfeed": trial("", ours, *task)}
    worst = entries["rowfeed"].objective * (1 + PEER_TOLERANCE)
    for name, forms in libraries.items():
        trials = [trial(form, fit, *task) for form, fit in forms.items()]
        entries[name] = min(trials, key=lambda entry: (max(entry.objective, worst), entry.seconds))
    difference = entries["rowfeed"].objective / entries["Faiss"].objective - 1
    if not abs(difference) <= FAISS_TOLERANCE:
        raise harness.BenchmarkError(
            f"{workload.title}: rowfeed's objective differs from Faiss's by {difference:+.3%}, "
            f"more than {FAISS_TOLERANCE:.1%}"
        )
    contenders = {name: partial(entry.fit, *task) for name, entry in entries.items()}
    seconds = harness.median_times(contenders, check=all_finite, repeats=repeats)
    return {name: entry._replace(seconds=seconds[name]) for name, entry in entries.items()}


def all_finite(centroids: Mapping[str, Rows]) -> None:
    for name, values in centroids.items():
        if not np.isfinite(values).all():
            raise harness.BenchmarkError(f"{name} gives centroids that are not finite")


def curves(entries: Mapping[str, Entry], rows: Rows, k: int) -> _kmeans_plot.Curves:
    start = first_centroids(rows, k)
    shorter = {
        name: [trial(entry.form, entry.fit, rows, start, count) for count in PLOTTED_ITERATIONS]
        for name, entry in entries.items()
    }
    return {
        name: [(fit.seconds, fit.objective) for fit in [*shorter[name], entry]]
        for name, entry in entries.items()
    }


def data_sets(peers: Peers, names: list[str], repeats: int, chart: bool) -> Iterator[harness.Table]:
    libraries = peers.forms()
    against_faiss = harness.Table(
        "k-means against Faiss",
        ["Data", "Shape", "k", "Iterations", "Objective", "Faiss", "rowfeed", "Speed-up", "Target"],
        note="Objective is rowfeed's relative to Faiss's; lower is better. "
        f"The peers' OpenBLAS kernels: {_faiss.blas_kernels() or 'their own choice'}.",
    )
    against_all = harness.Table(
        "k-means against the fastest peer",
        ["Data", *libraries, "rowfeed", "Objective", "Speed-up", "Target"],
        note=FASTEST_NOTE,
    )
    ratios = []
    panels = {}
    complete = len(names) == len(DATA_SETS)
    for name in names:
        print(f"kmeans: {name}", file=sys.stderr)
        workload = DATA_SETS[name]
        rows = datasets.load(name)
        entries = time_libraries(libraries, rows, workload, repeats)
        own = entries["rowfeed"]
        faiss = entries["Faiss"]
        ratios.append(faiss.seconds / own.seconds)
        against_faiss.add(
            workload.title,
            f"{rows.shape[0]:,} x {rows.shape[1]}",
            str(workload.k),
            str(workload.iterations),
            f"{own.objective / faiss.objective - 1:+.3%}",
            harness.duration(faiss.seconds),
            harness.duration(own.seconds),
            *harness.speedup(ratios[-1], TARGET_TOKENS if name == "tokens" else TARGET_EACH),
        )
        against_all.add(workload.title, *against_fastest(entries))
        if complete and chart:
            panels[workload.title] = curves(entries, rows, workload.k)
    if complete:
        against_faiss.add_mean(ratios, TARGET_MEAN)
    if panels:
        _kmeans_plot.draw(panels)
    yield from [against_faiss, against_all]


def against_fastest(entries: Mapping[str, Entry]) -> list[str]:
    """The cells from the first peer's on."""
    own = entries["rowfeed"]
    peers = [entry for name, entry in entries.items() if name != "rowfeed"]
    fastest = min(peers, key=lambda peer: peer.seconds)
    ratio = fastest.seconds / own.seconds
    excess = own.objective / fastest.objective - 1
    met = ratio >= TARGET_FASTEST and excess <= PEER_TOLERANCE
    return [
        *map(describe, [*peers, own]),
        f"{excess:+.3%}",
        harness.speedup(ratio)[0],
        harness.verdict(f"{TARGET_FASTEST:g}x within {PEER_TOLERANCE:.1%}", met),
    ]


def small_k(peers: Peers, ks: list[int], repeats: int) -> harness.Table:
    libraries = peers.forms()
    table = harness.Table(
        "k-means with few centroids",
        ["Data", "k", *libraries, "rowfeed", "Objective", "Speed-up", "Target"],
        note=f"10 iterations. {FASTEST_NOTE}",
    )
    tables = {DATA_SETS[name].title: datasets.load(name) for name in ["sift", "tokens", "fashion"]}
    title = "Gaussian, {:,} x {}".format(*GAUSSIAN_SHAPE)
    tables[title] = np.random.default_rng(0).standard_normal(GAUSSIAN_SHAPE, np.float32)
    for k in ks:
        for title, rows in tables.items():
            print(f"kmeans: {title}, k = {k}", file=sys.stderr)
            entries = time_libraries(libraries, rows, Workload(title, k, 10), repeats)
            table.add(title, str(k), *against_fastest(entries))
    return table


def describe(entry: Entry) -> str:
    return harness.duration(entry.seconds) + (f" ({entry.form})" if entry.form else "")


def gaussian(peers: Peers, repeats: int) -> harness.Table:
    table = harness.Table(
        "k-means on structureless data",
        ["Gaussian rows", "Faiss", "float32 products", "rowfeed", "Speed-up", "Target"],
        note="k = 1024, 10 iterations. The speed-up is over the float32 matrix products alone, by "
        "OpenBLAS, with no labels and no sums.",
    )
    for shape in [(200_000, 32), (100_000, 128), (30_000, 768)]:
        print(f"kmeans: gaussian {shape}", file=sys.stderr)
        rows = np.random.default_rng(0).standard_normal(shape, np.float32)
        libraries: dict[str, dict[str, Fit]]
        libraries = {"Faiss": peers.forms()["Faiss"], "products": {"": peers.products}}
        entries = time_libraries(libraries, rows, Workload("Gaussian", 1024, 10), repeats)
        table.add(
            f"{shape[0]:,} x {shape[1]}",
            *(describe(entries[name]) for name in [*libraries, "rowfeed"]),
            *harness.speedup(entries["products"].seconds / entries["rowfeed"].seconds, 1.0),
        )
    return table


def growth(repeats: int) -> harness.Table:
    print("kmeans: growth", file=sys.stderr)
    sift = datasets.load("sift")
    copies = np.random.default_rng(0).standard_normal((10, *sift.shape), np.float32)
    copies *= 10
    copies += sift
    tables = {"few": copies[0], "many": copies.reshape(-1, sift.shape[1])}
    start = first_centroids(copies[0], 1024)
    fits = {name: partial(ours, rows, start, 10) for name, rows in tables.items()}
    seconds = harness.median_times(fits, check=all_finite, repeats=repeats)
    memory = {name: harness.working_memory(fit) for name, fit in fits.items()}
    table = harness.Table(
        "k-means on ten times the rows",
        ["", *(f"{len(rows):,} rows" for rows in tables.values()), "Growth", "Target"],
        note="One noisy copy of SIFT against ten; k = 1024, 10 iterations.",
    )
    lines: list[tuple[str, Mapping[str, float], Iterator[str]]] = [
        ("Time", seconds, map(harness.duration, seconds.values())),
        ("Memory beside the rows", memory, (f"{size / 2**20:.0f} MiB" for size in memory.values())),
    ]
    for title, found, cells in lines:
        ratio = found["many"] / found["few"]
        verdict = harness.verdict(f"under {TARGET_GROWTH:g}x", ratio < TARGET_GROWTH)
        table.add(title, *cells, f"{ratio:.1f}x", verdict)
    return table


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    peers = Peers(settings.threads)
    if names := [name for name in settings.workloads if name in DATA_SETS]:
        yield from data_sets(peers, names, settings.repeats, "chart" in settings.workloads)
    if ks := [k for name, k in SMALL_K.items() if name in settings.workloads]:
        yield small_k(peers, ks, settings.repeats)
    if "gaussian" in settings.workloads:
        yield gaussian(peers, settings.repeats)
    if "growth" in settings.workloads:
        yield growth(settings.repeats)


if __name__ == "__main__":
    harness.main(__doc__, WORKLOADS, run, packages=PACKAGES)
