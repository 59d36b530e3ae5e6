import math
import re
from pathlib import Path

import faiss.contrib.clustering
import ml_dtypes
import numpy as np
import pytest
import rowfeed
import torch
from processes import in_child
from ranks import on_ranks


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def everything(found):
    parts = (found.labels, found.distances, found.sums, found.counts)
    return [np.asarray(part).tobytes() for part in parts]


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize(("n", "d", "k"), [(1, 1, 1), (999, 7, 3), (2000, 33, 130), (300, 300, 70)])
def test_labels_and_distances_are_those_of_float64(metric, n, d, k):
    rows, centroids = normal(n, d), normal(k, d, seed=1)
    found = rowfeed.Assigner(rows, metric=metric).assign(centroids)
    x, c = rows.astype(np.float64), centroids.astype(np.float64)
    table = ((x[:, None] - c) ** 2).sum(2) if metric == "l2" else x @ c.T
    labels = table.argmin(1) if metric == "l2" else table.argmax(1)
    np.testing.assert_array_equal(found.labels, labels, strict=True)
    np.testing.assert_allclose(found.distances, table[np.arange(n), labels], rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(found.counts, np.bincount(labels, minlength=k))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("k", [5, 2000])
@pytest.mark.parametrize("exponents", [(0, 1), (-140, 50)])
def test_sums_are_exact_but_for_one_rounding(weighted, k, exponents):
    random = np.random.default_rng(2)
    rows = np.ldexp(normal(3000, 20), random.integers(*exponents, (3000, 20), dtype=np.int32))
    weights = random.exponential(size=3000).astype(np.float32) ** 4 if weighted else None
    found = rowfeed.Assigner(rows, weights=weights).assign(rows[:k])
    weights = weights if weighted else np.ones(3000, np.float32)
    scale = 2.0 ** (63 - math.frexp(weights.max())[1]) if weighted else 1
    terms = (rows * (weights * np.float32(scale))[:, None]).astype(np.float64) / scale
    for label in range(k):
        own = found.labels == label
        assert found.sums[label].tolist() == [math.fsum(column) for column in terms[own].T]
        assert found.counts[label] == math.fsum(weights[own])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.uint8, np.int8])
def test_each_dtype_reads_as_its_float32_values(dtype):
    values = np.random.default_rng(0).uniform(-128, 127, (700, 19))
    rows = (values + 128 if dtype is np.uint8 else values).astype(dtype)
    floats, assigner = rows.astype(np.float32), rowfeed.Assigner(rows)
    expected = rowfeed.Assigner(floats).assign(floats[:30])
    assert everything(assigner.assign(rows[:30])) == everything(expected)
    np.testing.assert_array_equal(
        assigner.subset([699, 0, 699]), floats[[699, 0, 699]], strict=True
    )


def test_every_source_of_rows_gives_the_same_bytes(tmp_path):
    rows, centroids = normal(1000, 10), normal(20, 10, seed=1)
    np.save(tmp_path / "rows.npy", rows)
    np.save(tmp_path / "middle.npy", rows[7:600])
    misaligned = np.frombuffer(b"\0" + rows.tobytes(), np.float32, offset=1).reshape(rows.shape)
    expected = everything(rowfeed.Assigner(rows).assign(centroids))
    for source in (
        tmp_path / "rows.npy",
        rowfeed.UnifiedTensor([rows[:7], tmp_path / "middle.npy", rows[:0], rows[600:]]),
        rowfeed.FeatureStore(rows),
        np.asfortranarray(rows),
        np.hstack([rows, rows])[:, :10],
        misaligned,
        torch.from_numpy(rows),
    ):
        assigner = rowfeed.Assigner(source)
        assert assigner.count() == 1000
        assert everything(assigner.assign(np.asfortranarray(centroids))) == expected


def test_results_follow_a_torch_argument_and_rows_may_move():
    rows, weights = torch.from_numpy(normal(50, 4)).clone(), torch.arange(50)
    assigner = rowfeed.Assigner(rows, weights=weights)
    before = assigner.assign(rows[:3])
    assert [type(part) for part in vars(before).values()] == [torch.Tensor] * 4
    assert before.counts.sum() == weights.sum()
    rows.share_memory_()
    weights.zero_()
    assert everything(assigner.assign(rows[:3])) == everything(before)
    assert torch.equal(assigner.subset(torch.tensor([4, 2], dtype=torch.int32)), rows[[4, 2]])


def test_no_rows_and_no_ids_are_valid():
    assigner = rowfeed.Assigner(normal(0, 3))
    found = assigner.assign(normal(2, 3))
    assert (assigner.count(), found.labels.shape, assigner.subset([]).shape) == (0, (0,), (0, 3))
    assert (found.sums.tolist(), found.counts.tolist()) == ([[0] * 3] * 2, [0, 0])


def test_it_works_in_a_child_forked_after_the_pool_has_run():
    rowfeed.set_threads(3)
    assigner, centroids = rowfeed.Assigner(normal(20_000, 16)), normal(200, 16, seed=1)
    expected = everything(assigner.assign(centroids))
    assert in_child(lambda: everything(assigner.assign(centroids))) == expected


def test_the_manuals_adapter_drives_the_kmeans_of_faiss_on_any_ranks():
    manual = (Path(__file__).parents[2] / "docs/topics/assigner.md").read_text()
    names = {"np": np, "rowfeed": rowfeed}
    exec(re.search(r"class Dataset:.*?\n\n\n", manual, re.DOTALL)[0], names)
    rows, clustering = normal(3000, 16), faiss.contrib.clustering

    def fit(comm):
        own = rows if comm is None else np.split(rows, [1000])[comm.rank]
        return clustering.kmeans(20, names["Dataset"](own, comm=comm), niter=8, verbose=False)

    expected = clustering.kmeans(20, clustering.DatasetAssign(rows), niter=8, verbose=False)
    for found in [fit(None), *on_ranks(2, fit)]:
        np.testing.assert_allclose(found, expected, atol=1e-4)


def spoilt(array, index, value):
    array = array.copy()
    array[index] = value
    return array


ROWS, ONES = normal(40_000, 4), np.ones(40_000)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (spoilt(ROWS.astype(np.float16), (5, 0), -np.inf), {}, r"rows\[5, 0\] is -inf"),
        (spoilt(ROWS.astype(np.float64), (5, 1), 1e300), {}, r"rows\[5, 1\] is inf as a float32"),
        (ROWS.astype(np.complex64), {}, "rows has dtype complex64"),
        (ROWS[0], {}, r"rows has shape \[4\]"),
        (ROWS[:, :0], {}, "from 1 to 1048576 columns"),
        (ROWS, {"weights": spoilt(ONES, 3, -1)}, r"weights\[3\] is -1.0"),
        (ROWS, {"weights": ONES.astype(complex)}, "weights has dtype complex128"),
        (ROWS, {"metric": "cosine"}, "metric is 'cosine', but must be 'l2' or 'ip'"),
        (ROWS, {"device": -2}, "device is -2"),
        (ROWS, {"comm": "world"}, "comm is 'world'"),
    ],
)
def test_bad_arguments_are_named(rows, options, message):
    with pytest.raises(ValueError, match=message) as raised:
        rowfeed.Assigner(rows, **options)
    assert isinstance(raised.value, rowfeed.Error)


def test_it_stays_usable_after_bad_calls():
    assigner = rowfeed.Assigner(ROWS)
    expected = everything(assigner.assign(ROWS[:3]))
    for centroids, message in [
        (spoilt(ROWS[:3], (2, 1), np.nan), r"centroids\[2, 1\] is NaN"),
        (ROWS[0], r"centroids has shape \[4\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            assigner.assign(centroids)
    for bad in (-1, 40_000):
        with pytest.raises(IndexError, match=rf"ids\[1\] is {bad}, but the assigner has 40000"):
            assigner.subset([0, bad])
    assert everything(assigner.assign(ROWS[:3])) == expected


@pytest.mark.parametrize(("value", "message"), [(1e9, "have changed"), (np.nan, "is NaN")])
def test_overwritten_rows_never_give_wrong_sums(value, message):
    rows = np.ones((10, 2), np.float32)
    assigner = rowfeed.Assigner(rows)
    rows[3, 1] = value
    with pytest.raises(rowfeed.Error, match=message):
        assigner.assign(rows[:1])
