"""Other libraries' k-means, in each form that might be their fastest. None subsamples."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benches import _faiss
from benches.datasets import Rows
from benches.harness import BenchmarkError

# From rows, first centroids and a number of iterations to centroids.
Fit = Callable[[Rows, Rows, int], Rows]

PACKAGES = ["faiss-cpu", "scikit-learn", "scikit-learn-intelex", "superkmeans"]


class Peers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        # First, so that the others' copies of OpenBLAS also load with the widest kernels.
        self.faiss = _faiss.load(threads)
        self.sklearn = importlib.import_module("sklearn.cluster")
        self.onedal = importlib.import_module("sklearnex.cluster")
        self.superkmeans = importlib.import_module("superkmeans")
        self.blas = importlib.import_module("scipy.linalg.blas")
        importlib.import_module("threadpoolctl").threadpool_limits(threads)

    def forms(self) -> dict[str, dict[str, Fit]]:
        """For each library, its forms by name."""
        return {
            "Faiss": {"": self._faiss},
            "scikit-learn": {name: partial(self._sklearn, name) for name in ["lloyd", "elkan"]},
            "oneDAL": {"": self._onedal},
            # Its fourth form, "lvq4", takes minutes on wide rows and is less accurate than "sq8".
            "SuperKMeans": {
                name: partial(self._superkmeans, name) for name in ["f32", "sq8", "rabitq"]
            },
        }

    def _faiss(self, rows: Rows, start: Rows, iterations: int) -> Rows:
        kmeans = self.faiss.Kmeans(
            rows.shape[1],
            len(start),
            niter=iterations,
            min_points_per_centroid=1,
            max_points_per_centroid=len(rows),
        )
        kmeans.train(rows, init_centroids=start)
        return np.asarray(kmeans.centroids)

    def _sklearn(self, algorithm: str, rows: Rows, start: Rows, iterations: int) -> Rows:
        kmeans = self.sklearn.KMeans(
            len(start), init=start, n_init=1, max_iter=iterations, tol=0, algorithm=algorithm
        )
        return np.asarray(kmeans.fit(rows).cluster_centers_)

    def _onedal(self, rows: Rows, start: Rows, iterations: int) -> Rows:
        kmeans = self.onedal.KMeans(
            len(start), init=start, n_init=1, max_iter=iterations, tol=0, n_jobs=self.threads
        )
        kmeans.fit(rows)
        # It falls back to scikit-learn without a word.
        if not hasattr(kmeans, "_onedal_estimator"):
            raise BenchmarkError("scikit-learn-intelex has not used oneDAL for these rows")
        return np.asarray(kmeans.cluster_centers_)

    def _superkmeans(self, quantizer: str, rows: Rows, start: Rows, iterations: int) -> Rows:
        """It takes no first centroids, and draws its own from the rows."""
        kmeans = self.superkmeans.SuperKMeans(
            len(start),
            rows.shape[1],
            hierarchical=False,
            quantizer=quantizer,
            iters=iterations,
            sampling_fraction=1.0,
            max_points_per_cluster=len(rows),
            n_threads=self.threads,
            early_termination=False,
            full_precision_final_centroids=True,
        )
        return np.asarray(kmeans.train(rows))

    def products(self, rows: Rows, start: Rows, iterations: int) -> Rows:
        """No k-means: only the float32 matrix products that one without shortlists must take."""
        out: Any = np.empty((len(start), 2048), np.float32, order="F")
        for _ in range(iterations):
            for first in range(0, len(rows), out.shape[1]):
                block = rows[first : first + out.shape[1]]
                room = out[:, : len(block)]
                self.blas.sgemm(1.0, start.T, block.T, c=room, trans_a=True, overwrite_c=True)
        return start
