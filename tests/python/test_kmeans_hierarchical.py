"""Hierarchical k-means."""

import numpy as np
import pytest
import rowfeed
from processes import run_python

RANDOM = np.random.RandomState(0)
# Blobs of very different sizes and widths.
BLOB = RANDOM.zipf(1.5, 8000) % 30
ROWS = RANDOM.standard_normal((30, 24))[BLOB] * 5
ROWS = (ROWS + RANDOM.standard_normal((8000, 24)) * (1 + BLOB % 3)[:, None]).astype(np.float32)


def fit(rows, k, **options):
    return rowfeed.kmeans(rows, k, **{"iterations": 8} | options, hierarchical=True)


def distances(rows, centroids):
    rows, centroids = rows.astype("f8"), centroids.astype("f8")
    return (rows**2).sum(1)[:, None] - 2 * rows @ centroids.T + (centroids**2).sum(1)


def imbalance(labels, k):
    return k * np.square(np.bincount(labels) / len(labels)).sum()


def test_it_is_nearly_as_good_as_flat_and_more_even():
    ours, flat = fit(ROWS, 400), rowfeed.kmeans(ROWS, 400, iterations=8)
    table = distances(ROWS, ours.centroids)
    np.testing.assert_array_equal(ours.labels, table.argmin(1))
    assert table.min(1).sum() < 1.03 * distances(ROWS, flat.centroids).min(1).sum()
    assert imbalance(ours.labels, 400) < min(1.2, imbalance(flat.labels, 400))
    assert len(np.unique(ours.centroids, axis=0)) == 400


@pytest.mark.parametrize(("threads", "simd"), [("1", "portable"), ("2", "avx2"), ("5", "")])
def test_results_are_frozen(threads, simd):
    code = """
    import hashlib
    rows = (np.arange(70_000 * 6) ** 2 * 7919 % 1_000_003).reshape(-1, 6).astype("f4") ** 2
    for k in (150, 5000):
        centroids = rowfeed.kmeans(rows, k, iterations=5, hierarchical=True).centroids
        print(hashlib.sha256(centroids).hexdigest()[:16])
    """
    printed = run_python(code, env={"ROWFEED_THREADS": threads, "ROWFEED_SIMD": simd})
    assert printed.split() == ["e529e698ac1cadf9", "ab6e77d384b36a2f"]
