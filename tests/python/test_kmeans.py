import hashlib
import inspect
import pickle
import signal
import time

import faiss
import numpy as np
import pytest
import rowfeed
import torch
from processes import in_child, run_python, start_python


def blobs(n, d, centres, spread=1.0, seed=0):
    random = np.random.default_rng(seed)
    middles = random.uniform(-10, 10, (centres, d))
    return (middles[np.arange(n) % centres] + random.normal(0, spread, (n, d))).astype(np.float32)


def nearest(rows, centroids):
    table = ((rows.astype(np.float64)[:, None] - centroids) ** 2).sum(2)
    return table.argmin(1), table.min(1)


def objectives(result):
    return [stats.objective for stats in result.stats]


@pytest.mark.parametrize("spherical", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_it_follows_lloyds_algorithm_in_float64(spherical, weighted):
    rows = blobs(1500, 11, 8, spread=6)
    weights = np.random.default_rng(1).uniform(0, 3, 1500).astype(np.float32) if weighted else None
    result = rowfeed.kmeans(
        rows, 12, iterations=5, init=rows[:12], weights=weights, spherical=spherical
    )
    w, x = weights if weighted else np.ones(1500), rows.astype(np.float64)

    def step(centroids):
        if not spherical:
            return centroids, *nearest(x, centroids)
        centroids = centroids / np.linalg.norm(centroids, axis=1, keepdims=True)
        return centroids, (x @ centroids.T).argmax(1), (x @ centroids.T).max(1)

    centroids, labels, distances = step(x[:12])
    for number, stats in enumerate(result.stats):
        shares = np.bincount(labels, w) / w.sum()
        assert (stats.iteration, stats.splits) == (number, 0) and stats.seconds > 0
        assert stats.objective == pytest.approx(w @ distances, rel=1e-6)
        assert stats.imbalance == pytest.approx(12 * shares @ shares, rel=1e-6)
        means = [np.average(x[labels == c], 0, w[labels == c]) for c in range(12)]
        centroids, labels, distances = step(np.array(means))
    assert (len(result.stats), result.ending, result.distinct_rows) == (5, "iteration_limit", None)
    np.testing.assert_allclose(result.centroids, centroids, atol=1e-5)
    np.testing.assert_array_equal(result.labels, labels, strict=True)
    np.testing.assert_array_equal(result.predict(rows[::-3]), labels[::-3])


def test_it_matches_faiss_from_the_same_start():
    rows = blobs(8000, 24, 30, spread=4)
    theirs = faiss.Kmeans(24, 100, niter=10, max_points_per_centroid=8000)
    theirs.train(rows, init_centroids=rows[:100])
    ours = rowfeed.kmeans(rows, 100, iterations=10, init=rows[:100])
    np.testing.assert_allclose(objectives(ours), theirs.obj, rtol=1e-4)


def digests():
    """Of runs on rows that come from integer arithmetic, and so from no library's generator."""
    state = np.arange(1, 3000 * 37 + 1, dtype=np.uint64)
    for _ in range(3):
        state = (state ^ state >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    rows = ((state >> np.uint64(40)).astype(np.float32) / np.float32(999) - 5000).reshape(3000, 37)
    found = []
    for options in (
        {},
        {"init": "kmeans++", "weights": np.abs(rows[:, 0]), "seed": 2**64 - 1},
        {"spherical": True, "restarts": 2},
        {"max_rows_per_centroid": 10},
        {"init": np.zeros((90, 37))},
    ):
        result = rowfeed.kmeans(rows, 90, iterations=4, **options)
        parts = (result.centroids, result.labels, np.array(objectives(result)))
        found.append(hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:12])
    return " ".join(found)


# Users keep centroids and expect to get them again. A change that alters these is a fault.
PINNED = "ca073d327560 1a18b9dab6fe dcc4a40ebfcd 9ec674ca9694 de669671f686"


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_the_bytes_are_pinned_for_any_thread_count(threads):
    rowfeed.set_threads(threads)
    assert digests() == PINNED


@pytest.mark.parametrize("cap", ["avx512", "avx2", "portable"])
def test_the_bytes_are_pinned_for_any_instruction_set(cap):
    code = "import hashlib\n" + inspect.getsource(objectives) + inspect.getsource(digests)
    code += "print(rowfeed.instruction_set(), digests())"
    used, found = run_python(code, env={"ROWFEED_SIMD": cap}).split(" ", 1)
    order = ["portable", "avx2", "avx512"]
    best = run_python("print(rowfeed.instruction_set())", env={"ROWFEED_SIMD": ""})
    assert (used, found) == (min(cap, best, key=order.index), PINNED)


def test_the_bytes_are_pinned_in_a_child_forked_after_the_pool_has_run():
    rowfeed.set_threads(3)
    assert digests() == in_child(digests) == PINNED


def test_an_unknown_instruction_set_is_an_error():
    code = """
        try:
            rowfeed.kmeans(np.eye(2), 1)
        except ValueError as error:
            print(error)
    """
    assert 'ROWFEED_SIMD is "neon"' in run_python(code, env={"ROWFEED_SIMD": "neon"})


def test_the_callers_flush_to_zero_changes_nothing():
    rows = blobs(500, 6, 5) * np.float32(1e-21)
    expected = rowfeed.kmeans(rows, 5)

    def flushed():
        assert torch.set_flush_denormal(True)
        return rowfeed.kmeans(rows, 5, progress=lambda stats: None).centroids.tobytes()

    assert expected.stats[-1].objective > 0 and in_child(flushed) == expected.centroids.tobytes()


def test_fewer_distinct_rows_than_k_ends_normally_and_says_so():
    distinct = np.float32([[0.1, 0.0], [0.3, 7], [-5, 1e-3]])
    rows = np.vstack([np.tile(distinct, (50, 1)), np.float32([[0.1, -0.0], [99, 99]])])
    weights = np.append(np.linspace(0.1, 3, 151), 0)
    with pytest.warns(RuntimeWarning, match="k is 8, but .* only 3 distinct"):
        result = rowfeed.kmeans(rows, 8, weights=weights)
    assert (result.ending, result.distinct_rows, objectives(result)) == (
        "few_distinct_rows",
        3,
        [0],
    )
    np.testing.assert_array_equal(result.centroids[result.labels[:151]], rows[:151])


def test_progress_hears_of_every_run_and_the_result_keeps_one():
    heard = []
    result = rowfeed.kmeans(blobs(600, 5, 15), 15, restarts=3, progress=heard.append)
    assert {stats.restart for stats in heard} == {0, 1, 2} and result.ending == "converged"
    assert result.stats == [stats for stats in heard if stats.restart == result.stats[0].restart]


def test_files_and_torch_tensors_give_the_same_result(tmp_path):
    rows = blobs(500, 6, 5).astype(np.float16)
    np.save(tmp_path / "rows.npy", rows)
    expected = rowfeed.kmeans(rows.astype(np.float32), 5)
    mapped = rowfeed.kmeans(tmp_path / "rows.npy", 5)
    np.testing.assert_array_equal(mapped.centroids, expected.centroids, strict=True)
    np.testing.assert_array_equal(mapped.predict(tmp_path / "rows.npy"), expected.labels)
    result = rowfeed.kmeans(torch.from_numpy(rows), 5)
    assert torch.equal(result.centroids, torch.from_numpy(expected.centroids))
    assert torch.equal(result.labels, torch.from_numpy(expected.labels))
    assert isinstance(result.predict(rows), np.ndarray) and len(result.predict(rows[:0])) == 0
    with pytest.raises(ValueError, match="rows has 2 columns, but the centroids have 6"):
        result.predict(rows[:, :2])


def test_progress_cancels_by_returning_false_or_raising():
    rows, heard = blobs(500, 6, 1), []
    with pytest.raises(rowfeed.Error, match="cancelled"):
        rowfeed.kmeans(rows, 20, progress=lambda stats: heard.append(stats) or len(heard) < 2)
    assert len(heard) == 2
    with pytest.raises(ZeroDivisionError):
        rowfeed.kmeans(rows, 20, progress=lambda stats: 1 / 0)


@pytest.mark.parametrize("init", ["random", "kmeans++"])
def test_ctrl_c_stops_it(init):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rows = np.random.default_rng(0).random((200_000, 8), np.float32)
        try:
            print("started")
            rowfeed.kmeans(rows, 50_000, init=sys.argv[1], restarts=10**9)
        except KeyboardInterrupt:
            print("stopped", rowfeed.kmeans(rows[:9], 3).centroids.shape)
    """
    with start_python(code, init) as program:
        try:
            assert program.stdout.readline() == "started\n"
            time.sleep(0.3)
            program.send_signal(signal.SIGINT)
            assert program.communicate(timeout=60) == ("stopped (3, 8)\n", "")
        finally:
            program.kill()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 11}, "k is 11, but there are only 10 rows"),
        ({"k": 0}, "k is 0"),
        ({"k": 2.5}, "k is 2.5"),
        ({"iterations": -1}, "iterations is -1"),
        ({"restarts": 0}, "restarts is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"tolerance": float("nan")}, "tolerance is NaN"),
        ({"tolerance": "small"}, "tolerance is 'small'"),
        ({"max_rows_per_centroid": 0}, "max_rows_per_centroid is 0"),
        ({"init": "best"}, "init is 'best', but must be 'random' or 'kmeans"),
        ({"progress": True}, "progress is True"),
        ({"memory_budget": 0}, "memory_budget is 0"),
        ({"device": []}, r"device is \[\]"),
        ({"comm": "world"}, "comm is 'world'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message) as raised:
        rowfeed.kmeans(**{"rows": blobs(10, 3, 2), "k": 2, **options})
    assert isinstance(raised.value, rowfeed.Error)


def test_a_false_from_numpy_or_torch_cancels_too():
    rows = np.random.default_rng(0).random((200, 3))
    for answer in (np.False_, torch.tensor(False)):
        with pytest.raises(rowfeed.Error, match="cancel"):
            rowfeed.kmeans(rows, 9, progress=lambda _, answer=answer: answer)
    for answer in (np.True_, 0, None):
        assert len(rowfeed.kmeans(rows, 9, progress=lambda _, answer=answer: answer).stats) > 1


def test_an_assigner_cannot_be_pickled_and_says_what_to_send():
    with pytest.raises(rowfeed.Error, match="send its table"):
        pickle.dumps(rowfeed.Assigner(np.eye(3)))
