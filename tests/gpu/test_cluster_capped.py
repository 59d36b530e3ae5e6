"""A capped fit on GPUs gives the bytes of the CPU."""

import driver as cuda
import numpy as np
import pytest
import rowfeed

ROWS = np.random.default_rng(0).standard_normal((240, 5), "float32") ** 3


def outcome(result):
    arrays = result.centroids, result.labels, result.distances
    return [array.tobytes() for array in arrays], result.stats


@pytest.mark.parametrize(
    "options",
    [
        {"weights": np.arange(240.0) % 5, "init": "kmeans++"},
        {"spherical": True, "max_rows_per_centroid": 10},
        {"hierarchical": True},
    ],
)
def test_a_capped_fit_is_the_same_wherever_the_rows_and_the_work_are(options, tmp_path):
    options = options | {"iterations": 3, "max_cluster_rows": 28}
    expected = rowfeed.kmeans(ROWS, 9, **options)
    assert outcome(rowfeed.kmeans(cuda.Array(ROWS), 9, **options)) == outcome(expected)
    assert outcome(rowfeed.kmeans(ROWS, 9, device=0, **options)) == outcome(expected)
    expected.save(tmp_path / "result")
    loaded = rowfeed.KMeansResult.load(tmp_path / "result", device=0)
    assert loaded.predict(ROWS).tolist() == expected.predict(ROWS).tolist()
