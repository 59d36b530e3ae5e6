"""Weights in any form, rows of any dtype, and a result that outlives its rows."""

import copy
import os
import pickle
import stat

import numpy as np
import pytest
import rowfeed
import torch
from builds import clustered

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


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_column_major_and_big_endian_files_give_the_bytes_of_plain_rows(tmp_path, dtype):
    rows = (ROWS * 100).astype(dtype)
    np.save(tmp_path / "0.npy", np.asfortranarray(rows[:300]))
    np.save(tmp_path / "1.npy", rows[300:500])
    np.save(tmp_path / "2.npy", rows[500:].astype(">" + dtype))
    for options in [{"init": "kmeans++"}, {"max_rows_per_centroid": 20}, {"hierarchical": True}]:
        found, expected = (rowfeed.kmeans(given, 9, **options) for given in (tmp_path, rows))
        assert found.centroids.tobytes() == expected.centroids.tobytes()
        assert found.labels.tobytes() == expected.labels.tobytes()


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
