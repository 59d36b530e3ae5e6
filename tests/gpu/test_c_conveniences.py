"""Flat outputs on a GPU, and the GPU share that a store reports to C."""

import driver as cuda
import numpy as np
import pytest
import rowfeed
from rowfeed._library import ffi, lib, result

ROWS = np.arange(24, dtype="float32").reshape(4, 2, 3)


@pytest.mark.parametrize("place", [np.array, cuda.Array], ids=["host ids", "GPU ids"])
def test_a_flat_output_takes_a_result_of_its_size(place):
    store = rowfeed.FeatureStore(ROWS, split_ratio=0.5, device_groups=[[0]])
    out = cuda.Array(np.zeros(12, "float32"))
    store.gather(place([3, 0]), out=out)
    assert np.array_equal(out.read(), ROWS[[3, 0]].ravel())
    with pytest.raises(ValueError, match=r"out has shape \[12\]"):
        store.gather(place([3]), out=out)


def test_a_store_reports_the_share_that_its_bytes_came_to():
    store = rowfeed.FeatureStore(ROWS, gpu_bytes=ROWS[:3].nbytes + 1, device_groups=[[0]])
    pointer = ffi.cast("rowfeed_store *", store.c_pointer)
    assert result("store_options", lib.rowfeed_store_get_options, pointer).split_ratio == 0.75
