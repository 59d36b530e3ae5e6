"""Weights of any size, rows of any dtype, and a result that outlives its rows."""

import copy
import os
import pickle
import stat

import numpy as np
import pytest
import rowfeed
import torch
from builds import clustered
from ranks import on_ranks

ROWS, OTHERS = clustered(900, 5), clustered(50, 5, seed=1)
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, 900)


@pytest.mark.parametrize("lend", [np.copy, torch.tensor])
@pytest.mark.parametrize("change", ["reversed", "one value"])
def test_labels_are_never_those_of_other_rows(lend, change):
    buffer = lend(ROWS)
    early, late = rowfeed.kmeans(buffer, 8), rowfeed.kmeans(buffer, 8)
    expected = early.labels.tolist()
    if change == "reversed":
        buffer[:] = lend(ROWS[::-1].copy())
    else:
        buffer[899, 4] += 1e-3
    assert early.labels.tolist() == expected == late.predict(ROWS).tolist()
    for result in [late, pickle.loads(pickle.dumps(late))]:
        with pytest.raises(ValueError, match="the rows have changed since the fit"):
            result.labels.tolist()
    buffer[:] = lend(ROWS)
    assert late.labels.tolist() == expected


@pytest.mark.parametrize("spherical", [False, True])
@pytest.mark.parametrize("lend", [np.copy, torch.tensor])
def test_a_result_survives_pickling_without_its_rows(lend, spherical):
    result = rowfeed.kmeans(lend(ROWS), 8, spherical=spherical)
    data = pickle.dumps(result)
    assert len(data) < ROWS.nbytes
    for restored in [pickle.loads(data), copy.deepcopy(result)]:
        assert (restored.stats, restored.ending) == (result.stats, result.ending)
        assert type(restored.centroids) is type(restored.labels) is type(result.labels)
        assert restored.centroids.tolist() == result.centroids.tolist()
        assert restored.labels.tolist() == result.labels.tolist()
        assert restored.predict(OTHERS).tolist() == result.predict(OTHERS).tolist()


def test_the_random_start_draws_by_weight_without_replacement():
    rows, weights = np.float32([[0], [1], [2], [3]]), np.float32([1, 6, 3, 0])
    seen = np.zeros((4, 4))
    for seed in range(2000):
        start = rowfeed.kmeans(rows, 2, iterations=0, weights=weights, seed=seed)
        seen[tuple(np.sort(start.centroids[:, 0]).astype(int))] += 1 / 2000
    first = weights / weights.sum()
    ordered = first[:, None] * first / (1 - first[:, None])
    np.testing.assert_allclose(seen, np.triu(ordered + ordered.T, 1), atol=0.03)
    assert seen.trace() == seen[:, 3].sum() == 0


def test_a_start_reaches_the_lightest_rows_if_it_needs_them():
    rows = np.arange(40, dtype=np.float32)[:, None]
    start = rowfeed.kmeans(rows, 30, iterations=0, weights=(10.0 ** -rows[:, 0].astype("f8")))
    assert len(set(start.centroids.flat)) == 30 and set(range(25)) < set(start.centroids.flat)


def test_far_rows_of_negligible_weight_hold_no_centroid():
    rows, weights = np.float32([[2], [2], [7], [7], [300], [300]]), [1, 1, 1, 1, 1e-12, 1e-12]
    for seed in range(20):
        found = rowfeed.kmeans(rows, 2, weights=weights, seed=seed).centroids
        np.testing.assert_allclose(np.sort(found[:, 0]), [2, 7])


@pytest.mark.parametrize("weight", [1, np.float32(2**-149), 2.0**-1000])
def test_equal_weights_give_the_unweighted_centroids(weight):
    weighted = rowfeed.kmeans(ROWS, 8, weights=np.full(900, weight))
    assert weighted.centroids.tobytes() == rowfeed.kmeans(ROWS, 8).centroids.tobytes()


@pytest.mark.parametrize("options", [{}, {"spherical": True}, {"hierarchical": True}])
@pytest.mark.parametrize("scale", [2.0**-140, 2.0**-900])
def test_the_scale_of_the_weights_changes_only_the_objective(scale, options):
    usual, tiny = (rowfeed.kmeans(ROWS, 9, weights=WEIGHTS * s, **options) for s in (1, scale))
    assert tiny.centroids.tobytes() == usual.centroids.tobytes()
    assert [(s.objective / scale, s.imbalance) for s in tiny.stats] == [
        (s.objective, s.imbalance) for s in usual.stats
    ]


def test_a_cluster_of_tiny_weights_beside_heavy_ones_has_its_mean():
    rows, weights = np.float32([[0.3], [0.4], [50], [52]]), np.float32([1e-45, 1e-45, 1, 1])
    found = rowfeed.Assigner(rows, weights=weights).assign(rows[[0, 2]])
    assert found.counts.tolist() == [2.0**-148, 2]
    np.testing.assert_allclose(found.sums[:, 0] / found.counts, [0.35, 51])


def test_a_rank_without_weights_has_ones():
    def fit(comm):
        rows, weights = [(ROWS[:300], None), (ROWS[300:], WEIGHTS[300:] / 64)][comm.rank]
        return rowfeed.kmeans(rows, 8, weights=weights, comm=comm).centroids.tobytes()

    alone = rowfeed.kmeans(ROWS, 8, weights=np.r_[np.ones(300), WEIGHTS[300:] / 64])
    assert on_ranks(2, fit) == [alone.centroids.tobytes()] * 2


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_rows_are_read_as_the_nearest_float32(tmp_path, dtype):
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    limits = max(least, -(2**40)), min(most, 2**40)
    rows = np.random.default_rng(0).integers(*limits, (300, 9), dtype, endpoint=True)
    found = []
    for given in [rows, rows.astype(np.float32)]:
        centroids = rowfeed.kmeans(given, 4, init=given[:4], weights=given[:, 0] != 0).centroids
        rowfeed.build_index(given, "IVF4,SQ8", tmp_path / "index")
        index = rowfeed.Index.open(tmp_path / "index")
        results = centroids, *index.search(given[:9], 3), index.recall(given, given[:9])
        found.append(
            [(tmp_path / "index").read_bytes(), *(np.asarray(x).tolist() for x in results)]
        )
    assert found[0] == found[1]


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_rows_that_only_rounding_makes_equal_are_called_so(dtype):
    seconds = (1.7e9 + np.arange(60.0)[:, None]).astype(dtype)
    with pytest.warns(RuntimeWarning, match=f"rounded from {dtype} to float32 .subtract"):
        rowfeed.kmeans(seconds, 4)


def test_a_start_and_weights_may_be_paths_or_tables_and_rows_may_need_gradients(tmp_path):
    np.save(tmp_path / "init.npy", ROWS[:8])
    np.save(tmp_path / "weights.npy", WEIGHTS)
    expected = rowfeed.kmeans(ROWS, 8, init=ROWS[:8], weights=WEIGHTS).centroids.tolist()
    rows = torch.tensor(ROWS, requires_grad=True)
    for init in [tmp_path / "init.npy", rowfeed.UnifiedTensor(ROWS[:8]), [ROWS[:3], ROWS[3:8]]]:
        result = rowfeed.kmeans(rows, 8, init=init, weights=tmp_path / "weights.npy")
        assert result.centroids.tolist() == expected


def test_a_new_checkpoint_is_private_and_an_old_one_keeps_its_mode(tmp_path):
    path, modes = tmp_path / "fit", []

    def look(_stats):
        modes.append(stat.S_IMODE(os.stat(path).st_mode))
        path.chmod(0o640)

    rowfeed.kmeans(ROWS, 8, iterations=2, checkpoint=path, progress=look)
    assert modes == [0o600, 0o640]


def test_a_callback_that_moves_the_rows_gets_an_error():
    rows = torch.tensor(ROWS)
    with pytest.raises(ValueError, match="moved the rows in memory during a callback"):
        rowfeed.kmeans(rows, 8, progress=lambda _: rows.share_memory_())


def test_a_callback_may_move_the_weights_and_the_start():
    weights, init = torch.tensor(WEIGHTS), torch.tensor(ROWS[:8])

    def move(_stats):
        weights.zero_().share_memory_()
        init.zero_().share_memory_()

    found = rowfeed.kmeans(ROWS, 8, weights=weights, init=init, progress=move)
    expected = rowfeed.kmeans(ROWS, 8, weights=WEIGHTS, init=ROWS[:8])
    np.testing.assert_array_equal(found.centroids, expected.centroids)


@pytest.mark.parametrize("lend", [np.copy, torch.tensor])
def test_weights_may_be_in_shards_but_not_masked(lend):
    shards = [WEIGHTS[:450], torch.tensor(WEIGHTS[450:])]
    found = rowfeed.kmeans(lend(ROWS), 8, weights=shards)
    assert found.centroids.tolist() == rowfeed.kmeans(ROWS, 8, weights=WEIGHTS).centroids.tolist()
    counts = rowfeed.Assigner(lend(ROWS), weights=shards).assign(ROWS[:1]).counts
    assert counts[0] == pytest.approx(WEIGHTS.sum())
    masked = np.ma.masked_less(WEIGHTS, 1)
    for weights in masked, [masked[:450], masked[450:]]:
        with pytest.raises(ValueError, match="masked values"):
            rowfeed.Assigner(lend(ROWS), weights=weights)
