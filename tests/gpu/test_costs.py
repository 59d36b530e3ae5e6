"""What a gather costs, by the simulated driver's counts, and gathers capped to some SMs."""

import driver as cuda
import numpy as np
import pytest
import rowfeed
from compressed import float_table
from rowfeed import FeatureStore
from tables import assert_same, random_table

ROWS = 1000
# No row comes twice, so no sector of one is shared with another.
IDS = np.random.default_rng(0).permutation(ROWS)[:256]
HOTNESS = np.random.default_rng(1).permutation(ROWS)
ON_GPU = {"split_ratio": 1, "device_groups": [[0]]}
TIERED = {"split_ratio": 0.5, "device_groups": [[0]], "hotness": HOTNESS}


def steady_costs(table, ids, out, **options):
    """Those of a gather that comes after a few like it."""
    for _ in range(3):
        with cuda.costs() as spent:
            table.gather(ids, out, **options)
    return spent


def sectors_of_rows(rows, row_bytes):
    """The 32-byte sectors that hold those rows of an aligned array."""
    return len(np.unique((rows[:, None] * row_bytes + np.arange(row_bytes)) // 32))


@pytest.mark.simulated
@pytest.mark.parametrize("place", [cuda.Array, np.asarray], ids=["gpu ids", "host ids"])
@pytest.mark.parametrize(
    ("row_bytes", "options"),
    [
        *[(row_bytes, ON_GPU) for row_bytes in (64, 100, 400, 1001)],
        (400, {"device": 0}),
        (512, TIERED),
        (512, {**TIERED, "host_copy": False}),
    ],
)
def test_a_steady_gather_is_one_launch_that_touches_little_but_its_rows(row_bytes, options, place):
    table = random_table((ROWS, row_bytes), "uint8")
    out = cuda.filled((len(IDS), row_bytes), "uint8")
    spent = steady_costs(FeatureStore(table, **options), place(IDS), out)
    assert_same(out.read(), table[IDS])
    assert (spent.launches, spent.synchronizations, spent.allocation_calls) == (1, 0, 0)
    needed = sectors_of_rows(IDS, row_bytes) + sectors_of_rows(np.arange(len(IDS)), row_bytes)
    assert 0.99 * needed <= spent.sectors <= 1.1 * needed
    assert spent.device_to_host_bytes == 0


@pytest.mark.simulated
def test_only_the_cold_rows_cross_pcie_and_each_once():
    store = FeatureStore(random_table((ROWS, 128)), **TIERED)
    spent = steady_costs(store, cuda.Array(IDS), cuda.filled((len(IDS), 128), "float32"))
    assert spent.host_to_device_bytes == 512 * (HOTNESS[IDS] < ROWS // 2).sum()
    # Lanes read and write whole sectors together. With no cache, finding a row adds a few.
    assert spent.sector_requests <= 1.2 * len(IDS) * 2 * 512 / 32


@pytest.mark.simulated
@pytest.mark.parametrize(("row_bytes", "launches"), [(512, 4), (528, 1)])
def test_only_narrow_host_rows_are_sorted(row_bytes, launches):
    table = random_table((50, row_bytes), "uint8")
    ids = np.random.default_rng(0).integers(50, size=16384)
    out = cuda.filled((len(ids), row_bytes), "uint8")
    with cuda.costs() as spent:
        FeatureStore(table).gather(cuda.Array(ids), out)
    assert spent.launches == launches
    assert_same(out.read(), table[ids])


@pytest.mark.parametrize("max_sms", [1, 3, 10**6])
@pytest.mark.parametrize(("columns", "count"), [(1, 16384), (37, 300), (64, 1)])
def test_a_capped_gather_gives_the_same_rows(max_sms, columns, count):
    store = FeatureStore(float_table((ROWS, columns)), **TIERED)
    ids = np.random.default_rng(0).integers(-1, ROWS, size=count)
    for dtype in ("float32", "float16"):
        expected = store.gather(ids, dtype=dtype, missing=2, max_sms=max_sms)
        out = cuda.filled(expected.shape, dtype)
        store.gather(cuda.Array(ids), out, dtype=dtype, missing=2, max_sms=max_sms)
        assert_same(out.read(), expected)


@pytest.mark.simulated
def test_a_capped_gather_has_one_block_for_each_multiprocessor():
    store = FeatureStore(random_table((ROWS, 1)), device=0)
    ids = np.zeros(16384, "int64")
    out = cuda.filled((len(ids), 1), "float32")
    assert steady_costs(store, ids[:2048], cuda.filled((2048, 1), "float32")).blocks == 8
    for gather in (store.gather, lambda *both, **cap: store.gather_async(*both, **cap).result()):
        with cuda.costs() as spent:
            gather(ids, out, max_sms=1)
        assert (spent.launches, spent.blocks) == (4, 4)


@pytest.mark.parametrize(("max_sms", "message"), [(0, "at least 1"), (0.5, "must be an integer")])
def test_a_bad_cap_is_named(max_sms, message):
    with pytest.raises(rowfeed.Error, match=f"max_sms is {max_sms}, but .*{message}"):
        FeatureStore(np.ones(3)).gather([0], max_sms=max_sms)
