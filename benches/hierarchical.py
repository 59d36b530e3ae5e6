"""Hierarchical k-means against hierarchical SuperKMeans, at an equal or better objective."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import rowfeed

from benches import _faiss, datasets, harness
from benches.datasets import Rows

TARGET = 1.5
# Its "sq8" is slower than "f32" at about the same objective, and takes minutes on Fashion-MNIST.
QUANTIZERS = ["f32", "rabitq"]
MOST_ITERATIONS = 10
TITLES = {"sift": "SIFT", "tokens": "Token embeddings", "fashion": "Fashion-MNIST"}
WORKLOADS = {f"{name}-{k}": (name, k) for name in TITLES for k in (1024, 16_384)}


class Quality(NamedTuple):
    objective: float
    imbalance: float


def judge(faiss: Any, rows: Rows, centroids: Rows) -> Quality:
    """By Faiss's exact search, which is neither contender's."""
    distances, labels = faiss.knn(rows, centroids, 1)
    shares = np.bincount(labels[:, 0]) / len(rows)
    return Quality(distances.sum(dtype="f8"), len(centroids) * float(shares @ shares))


def ours(rows: Rows, k: int, iterations: int) -> Rows:
    return np.asarray(rowfeed.kmeans(rows, k, iterations=iterations, hierarchical=True).centroids)


def theirs(rows: Rows, k: int, quantizer: str, threads: int) -> Rows:
    kmeans = importlib.import_module("superkmeans").SuperKMeans(
        k,
        rows.shape[1],
        hierarchical=True,
        quantizer=quantizer,
        n_threads=threads,
        full_precision_final_centroids=True,
    )
    return np.asarray(kmeans.train(rows))


def compare(faiss: Any, rows: Rows, k: int, settings: harness.Settings) -> Iterator[list[str]]:
    """For each of the peer's forms, the cells from "Form" on."""

    @cache
    def reached(iterations: int) -> Quality:
        return judge(faiss, rows, ours(rows, k, iterations))

    def all_there(outputs: Mapping[str, Rows]) -> None:
        for name, centroids in outputs.items():
            if len(centroids) != k or not np.isfinite(centroids).all():
                raise harness.BenchmarkError(f"{name} does not give {k} finite centroids")

    for form in QUANTIZERS:
        peer = partial(theirs, rows, k, form, settings.threads)
        goal = judge(faiss, rows, peer())
        enough = (n for n in range(1, MOST_ITERATIONS) if reached(n).objective <= goal.objective)
        iterations = next(enough, MOST_ITERATIONS)
        contenders = {"rowfeed": partial(ours, rows, k, iterations), "SuperKMeans": peer}
        seconds = harness.median_times(contenders, check=all_there, repeats=settings.repeats)
        own = reached(iterations)
        ratio = seconds["SuperKMeans"] / seconds["rowfeed"]
        yield [
            form,
            str(iterations),
            f"{own.objective / goal.objective - 1:+.2%}",
            f"{goal.imbalance:.2f}, {own.imbalance:.2f}",
            harness.duration(seconds["SuperKMeans"]),
            harness.duration(seconds["rowfeed"]),
            f"{ratio:.2f}x",
            harness.verdict(f"{TARGET:g}x", ratio >= TARGET and own.objective <= goal.objective),
        ]


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    faiss = _faiss.load(settings.threads)  # first, so that the peer's OpenBLAS gets its kernels too
    quality = ["Form", "Iterations", "Objective", "Imbalance"]
    table = harness.Table(
        "Hierarchical k-means",
        ["Data", "k", *quality, "SuperKMeans", "rowfeed", "Speed-up", "Target"],
        note="SuperKMeans runs with its default iterations, in each form. rowfeed makes the fewest "
        "iterations that reach that form's objective. Objective is rowfeed's relative to it; lower "
        "is better. Imbalance is SuperKMeans's and then rowfeed's; 1 is even.",
    )
    for workload in settings.workloads:
        print(f"hierarchical: {workload}", file=sys.stderr)
        name, k = WORKLOADS[workload]
        for cells in compare(faiss, datasets.load(name), k, settings):
            table.add(TITLES[name], f"{k:,}", *cells)
    yield table


if __name__ == "__main__":
    harness.main(__doc__, WORKLOADS, run, packages=["superkmeans", "faiss-cpu"])
