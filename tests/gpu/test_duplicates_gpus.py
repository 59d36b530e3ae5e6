"""Near-duplicates among rows on a GPU are those of the same rows on the host."""

import driver as cuda
import numpy as np
import rowfeed


def test_rows_on_a_gpu_give_the_bytes_of_the_host():
    rows = np.random.default_rng(0).standard_normal((400, 4), "float32")
    expected = rowfeed.duplicates(rows, 0.95, clusters=20)
    assert 20 < len(np.unique(expected)) < 200
    np.testing.assert_array_equal(rowfeed.duplicates(cuda.Array(rows), 0.95, clusters=20), expected)
