"""A result's distances and its file, and the commands that write and read that."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import rowfeed
import torch
from builds import clustered
from commands import mpirun, refusal, report
from rowfeed import KMeansResult
from tables import assert_same

ROWS = clustered(300, 5)
OTHERS = clustered(50, 5, seed=1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("spherical", [False, True])
def test_distances_go_with_the_labels(spherical):
    result = rowfeed.kmeans(ROWS, 6, spherical=spherical)
    predicted = result.predict(OTHERS, return_distances=True)
    for rows, (labels, distances) in [
        (ROWS, (result.labels, result.distances)),
        (OTHERS, predicted),
    ]:
        centroids = result.centroids[labels].astype(np.float64)
        expected = (rows * centroids if spherical else np.square(rows - centroids)).sum(axis=1)
        assert distances.dtype == np.float32
        np.testing.assert_allclose(distances, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"spherical": True, "ids": np.arange(300) * -7},
        {"max_cluster_rows": 50, "ids": [f"é{i}" for i in range(300)]},
    ],
)
def test_a_loaded_result_is_the_one_that_was_saved(options):
    result = rowfeed.kmeans(torch.tensor(ROWS), 6, **options)
    result.save("first")
    loaded = KMeansResult.load(Path("first"))
    for name in ("centroids", "labels", "distances"):
        assert_same(getattr(loaded, name), getattr(result, name).numpy())
    assert np.array_equal(loaded.ids, options.get("ids"))
    assert (loaded.stats, loaded.ending) == (result.stats, result.ending)
    assert_same(loaded.predict(OTHERS), result.predict(OTHERS))
    for same in (loaded, pickle.loads(pickle.dumps(result)), rowfeed.kmeans(ROWS, 6, **options)):
        same.save("second")
        assert Path("second").read_bytes() == Path("first").read_bytes()


def test_a_result_can_be_saved_without_labels_even_if_its_rows_have_changed():
    rows = ROWS.copy()
    result = rowfeed.kmeans(rows, 6, ids=np.arange(300))
    rows[0] += 1
    with pytest.raises(ValueError, match=r"the rows have changed.*labels=False"):
        result.save("result")
    result.save("result", labels=False)
    KMeansResult.load("result").save("again")
    loaded = KMeansResult.load("again")
    assert Path("again").stat().st_size < 300 * 4 and loaded.ids is None
    assert_same(loaded.predict(OTHERS), result.predict(OTHERS))
    with pytest.raises(ValueError, match="saved without distances; call `predict`"):
        loaded.distances.sum()


def test_a_result_does_not_replace_a_table():
    np.save("rows.npy", ROWS)
    with pytest.raises(ValueError, match="holds rows, which the result would replace"):
        rowfeed.kmeans("rows.npy", 6).save("rows.npy")
    assert_same(np.load("rows.npy"), ROWS)


def test_other_files_are_refused():
    np.save("centroids.npy", ROWS[:6])
    rowfeed.kmeans(ROWS, 6, checkpoint="checkpoint")
    Path("empty").touch()
    for name in ("centroids.npy", "checkpoint", "empty"):
        with pytest.raises(ValueError, match=f"{name} is not a saved k-means result"):
            KMeansResult.load(name)
    with pytest.raises(FileNotFoundError):
        KMeansResult.load("missing")


@pytest.mark.parametrize("on", [{}, {"on": mpirun(2)}], ids=["alone", "mpi"])
def test_the_commands_fit_under_a_cap_and_label_new_rows(on):
    np.save("rows.npy", ROWS)
    np.save("new.npy", OTHERS)
    flags = "--max-cluster-rows 55 --save fit --labels l.npy --distances d.npy"
    report(f"kmeans rows.npy -k 6 {flags}", **on)
    expected = rowfeed.kmeans(ROWS, 6, max_cluster_rows=55)
    assert_same(np.load("l.npy"), expected.labels)
    assert_same(np.load("d.npy"), expected.distances)
    expected.save("expected", labels=False)
    assert Path("fit").read_bytes() == Path("expected").read_bytes()

    assert report("assign fit new.npy -o l.npy --distances d.npy", **on)["rows"] == 50
    labels, distances = expected.predict(OTHERS, return_distances=True)
    assert_same(np.load("l.npy"), labels)
    assert_same(np.load("d.npy"), distances)


def test_info_describes_a_saved_result():
    result = rowfeed.kmeans(ROWS, 6, spherical=True, ids=np.arange(300) * 7)
    result.save("fit")
    assert report("info fit") == {
        "kind": "kmeans",
        "k": 6,
        "dim": 5,
        "spherical": True,
        "iterations": len(result.stats),
        "ending": result.ending,
        "objective": result.stats[-1].objective,
        "imbalance": result.stats[-1].imbalance,
        "labels": 300,
        "has_ids": True,
        "bytes": Path("fit").stat().st_size,
    }
    rowfeed.kmeans(ROWS, 6, iterations=0).save("start", labels=False)
    bare = {"spherical": False, "objective": None, "labels": 0, "has_ids": False}
    assert report("info start").items() >= bare.items()
    Path("cut").write_bytes(Path("fit").read_bytes()[:-1])
    assert "cut is damaged" in refusal("info cut")


def test_assign_saves_labels_by_id_and_refuses_what_it_cannot_do():
    result = rowfeed.kmeans(ROWS, 6)
    result.save("fit.npy")
    np.save("new.npy", OTHERS)
    np.save("ids.npy", np.arange(50) + 1000)
    report("assign fit.npy new.npy --ids ids.npy -o l.safetensors")
    by_id = rowfeed.FeatureStore.open("l.safetensors")
    assert_same(by_id[np.arange(50) + 1000], result.predict(OTHERS))
    for line, message in [
        ("assign new.npy fit.npy -o l.npy", "new.npy is not a saved k-means result"),
        ("assign fit.npy ids.npy -o l.npy", "the centroids in fit.npy have 5 columns"),
        ("assign fit.npy new.npy -o fit.npy", "would overwrite the input"),
        ("kmeans new.npy -k 2 --save new.npy", "would overwrite the input"),
        ("kmeans new.npy -k 2", "nothing would be written"),
    ]:
        assert message in refusal(line)
