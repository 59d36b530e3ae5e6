"""Gathers that convert, fill the rows of absent ids, or write some columns of a batch."""

import itertools

import numpy as np
import pytest
import rowfeed
import torch
from partitions import LOOPBACK
from ranks import on_ranks, raised
from rowfeed import Columns, FeatureStore, Loader, UnifiedTensor
from tables import NUMPY_DTYPES, assert_same, random_table, to_torch

FLOATS = ["float16", "bfloat16", "float32", "float64"]
ROWS = np.random.default_rng(0).normal(size=(50, 5)).astype("float32")


def assert_same_numbers(found, expected):
    """PyTorch gives every NaN the same bits."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)))
def test_any_float_converts_as_in_pytorch(source, target):
    ids = torch.randint(300, (2, 350), generator=torch.Generator().manual_seed(0))
    for row_shape in (), (3,), (16,), (5, 21):
        bits = to_torch(random_table((150, *row_shape), source))
        table = torch.cat([bits, torch.randn(bits.shape, dtype=torch.float64).to(bits.dtype)])
        expected = table[ids].to(getattr(torch, target))
        assert_same_numbers(
            UnifiedTensor([table[:9], table[9:]]).gather(ids, dtype=target), expected
        )


@pytest.mark.parametrize("storage", ["f16", "bf16", "int8"])
@pytest.mark.parametrize("source", ["float16", "float32"])
def test_a_compressed_store_is_decoded_and_then_converted(storage, source):
    store = FeatureStore(ROWS.astype(source), storage="int8" if source == "float16" else storage)
    ids = torch.arange(50)
    for target in FLOATS:
        assert_same(store.gather(ids, dtype=target), store[ids].to(getattr(torch, target)))


def test_only_floats_convert_and_only_when_asked():
    with pytest.raises(TypeError, match="converts only between"):
        UnifiedTensor(ROWS).gather([1], dtype="int32")
    with pytest.raises(TypeError, match="out has dtype float16, but the result is float32"):
        UnifiedTensor(ROWS).gather([1], np.empty((1, 5), "float16"))
    assert UnifiedTensor(np.arange(3)).gather([1], dtype=torch.int64) == [1]


def in_every_place(folder):
    np.save(folder / "plain.npy", ROWS)
    np.save(folder / "fortran.npy", np.asfortranarray(ROWS))
    yield FeatureStore(ROWS)
    yield FeatureStore(ROWS, id2index=[*range(50), -5])
    yield FeatureStore(ROWS[::-1], ids=np.arange(50)[::-1])
    yield FeatureStore([ROWS[:9], ROWS[9:]])
    yield FeatureStore(folder / "fortran.npy")
    yield FeatureStore(folder / "plain.npy", host_bytes=400)
    yield FeatureStore(ROWS[::-1]).select(np.arange(50)[::-1])


def test_all_three_at_once_from_every_place(tmp_path):
    ids = np.array([[3, -1, 49], [50, 2**40, 0]])
    expected = np.full((2, 3, 9), 7.0)
    expected[..., 2:7] = np.where(((ids >= 0) & (ids < 50))[..., None], ROWS[ids % 50], -2.5)
    for store in in_every_place(tmp_path):
        for gather in store.gather, lambda *a, **k: store.gather_async(*a, **k).result():  # noqa: B023
            for batch in np.full((2, 3, 9), 7.0), torch.full((2, 3, 9), 7.0, dtype=torch.float64):
                gather(ids, batch[..., 2:7], dtype="float64", missing=-2.5)
                assert_same(batch, expected)
        assert store.stats()["host_hits"] == 12
        assert store.contains(ids).tolist() == [[True, False, True], [False, False, True]]


@pytest.mark.parametrize("dtype", [*NUMPY_DTYPES, "complex128", "bfloat16"])
def test_the_rows_of_absent_ids_are_filled_in_any_dtype(dtype):
    table = random_table((4, 19), dtype)
    expected = np.stack([np.ones(19, dtype), table[2]])
    assert_same(UnifiedTensor(table).gather([-1, 2], missing=1), expected)
    assert_same(UnifiedTensor(table[:0]).gather([0], missing=True), expected[:1])


def test_a_large_gather_with_absent_ids():
    table = random_table((1000, 64), "float16").astype("float32").astype("float16")
    ids = np.random.default_rng(0).integers(-1000, 1000, 60_000)
    expected = np.where(ids[:, None] >= 0, table[ids].astype("float32"), np.float32("nan"))
    found = FeatureStore(table).gather(ids, dtype="float32", missing=float("nan"))
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "missing"),
    [("uint8", -1), ("int32", 0.5), ("float16", 1e9), ("int64", 2**60 + 1), ("float32", "0")],
)
def test_a_value_that_the_rows_cannot_have_is_refused(dtype, missing):
    with pytest.raises(ValueError, match="missing is"):
        UnifiedTensor(np.ones(3, dtype)).gather([0], missing=missing)


def test_an_output_needs_whole_rows_that_are_evenly_spaced():
    batch = np.zeros((4, 3, 10), "float32")
    for out in batch[:, :2, :5], batch[:, :, ::2], batch[::-1, :, :5]:
        with pytest.raises(ValueError, match="evenly spaced"):
            UnifiedTensor(ROWS).gather(np.zeros(out.shape[:2], int), out)
    assert not batch.any()


def test_a_loader_converts_fills_and_joins_columns():
    labels = UnifiedTensor(np.arange(50))
    cubes = FeatureStore(np.arange(200, dtype="float16").reshape(50, 2, 2))
    parts = rowfeed.PartitionedStore({"p": (FeatureStore(ROWS), rowfeed.RangeBook([0, 50]))})
    tables = {"x": Columns((parts, "p"), cubes), "y": labels}
    options = {"dtype": {"x": "float64"}, "missing": {"x": 0, "y": -100}}
    ((_, rows),) = Loader(tables, [[1, -1]], **options)
    assert_same(rows["x"], np.array([[*ROWS[1], 4, 5, 6, 7], [0] * 9], "float64"))
    assert rows["y"].tolist() == [1, -100]
    with pytest.raises(TypeError, match="give them one dtype"):
        next(iter(Loader(tables, [[1]])))
    with pytest.raises(ValueError, match="missing names 'z'"):
        Loader(tables, [[1]], missing={"z": 0})


@pytest.mark.parametrize("mapped", [False, True])
def test_a_partitioned_store_fills_whatever_nobody_holds(mapped):
    held = np.arange(0, 100, 2)
    ids = np.random.default_rng(0).integers(-5, 110, 3000)
    expected = np.full((len(ids), 10), 3, "float16")
    is_held = np.isin(ids, held)
    expected[is_held] = np.hstack([ROWS, -ROWS])[ids[is_held] // 2]

    def run(comm):
        own = slice(0, 25) if comm.rank == 0 else slice(25, 50)
        book = rowfeed.RangeBook([0, 50, 100])
        tables = {
            name: (FeatureStore(rows[own], ids=held[own]), book)
            for name, rows in (("a", ROWS), ("b", -ROWS))
        }
        parts = rowfeed.PartitionedStore(tables, comm, listen=LOOPBACK, map_same_host=mapped)
        batch = np.zeros_like(expected)
        out = {"a": batch[:, :5], "b": batch[:, 5:]}
        parts.exchange({"a": ids, "b": ids}, out=out, dtype="float16", missing=3)
        assert_same(batch, expected)
        fetched = parts.fetch("a", ids, dtype="float16", missing=3).result()
        assert_same(fetched, expected[:, :5])
        assert isinstance(raised(parts.exchange, {"a": [1, 99]}), IndexError)
        out["b"] = batch[:, 4:9]
        assert "overlap" in str(raised(parts.exchange, {"a": ids, "b": ids}, out=out, dtype="f2"))

    on_ranks(2, run)
