"""Near-duplicates, against a plain NumPy loop of the rule."""

import os
import signal
import time

import numpy as np
import pytest
import rowfeed
import torch
from processes import start_python
from ranks import on_ranks, raised
from tables import assert_same

RANDOM = np.random.RandomState(0)


def planted(count, dim):
    """Rows around 30 topics. A third are an earlier row with noise, so there are chains too."""
    rows = RANDOM.standard_normal((30, dim))[RANDOM.randint(30, size=count)]
    rows += 1.2 * RANDOM.standard_normal((count, dim))
    for i in range(3, count, 3):
        rows[i] = rows[RANDOM.randint(i)] + RANDOM.uniform(0, 0.7) * RANDOM.standard_normal(dim)
    return rows.astype(np.float32)


ROWS = planted(1500, 50)


def plain_loop(rows, threshold, metric="cosine"):
    rows = np.asarray(rows, np.float64)
    if metric == "cosine":
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        close = rows @ rows.T >= threshold
    else:
        squares = np.square(rows).sum(axis=1)
        close = squares[:, None] + squares - 2 * rows @ rows.T <= threshold**2
    keep = np.arange(len(rows))
    for i in range(len(rows)):
        earlier = np.flatnonzero(close[i, :i] & (keep[:i] == np.arange(i)))
        keep[i] = earlier[0] if len(earlier) else i
    return keep


def dropped(keep):
    return keep != np.arange(len(keep))


@pytest.mark.parametrize(
    ("metric", "threshold"),
    [("cosine", 0.95), ("cosine", 0.4), ("cosine", -1), ("l2", 3.0), ("l2", 11), ("l2", 1e30)],
)
def test_one_cluster_is_the_plain_loop_and_is_the_default_for_few_rows(metric, threshold):
    expected = plain_loop(ROWS, threshold, metric)
    assert dropped(expected).sum() > 100
    assert_same(rowfeed.duplicates(ROWS, threshold, metric=metric, clusters=1), expected)
    assert_same(rowfeed.duplicates(ROWS, threshold, metric=metric), expected)


@pytest.mark.parametrize("clusters", [2, 100, 10**6])
def test_clusters_find_nearly_all_and_drop_nothing_wrongly(clusters):
    keep = rowfeed.duplicates(ROWS, 0.95, clusters=clusters)
    assert dropped(keep)[dropped(plain_loop(ROWS, 0.95))].mean() > 0.98
    units = ROWS / np.linalg.norm(ROWS, axis=1, keepdims=True)
    assert (units * units[keep]).sum(axis=1).min() >= 0.95
    assert (keep <= np.arange(len(ROWS))).all() and (keep[keep] == keep).all()


def test_a_chain_of_small_steps_across_many_clusters_merges_no_rows_that_are_far_apart():
    rows = np.arange(30_000.0)[:, None]
    for threshold in (1, 100):
        expected = np.arange(30_000) // (threshold + 1) * (threshold + 1)
        assert_same(rowfeed.duplicates(rows, threshold, metric="l2"), expected)


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("clusters", [None, 1])
def test_half_a_million_copies_of_each_of_two_rows(noise, clusters):
    first = np.arange(10**6) // 500_000 * 500_000
    rows = np.where(first[:, None] == 0, ROWS[0, :8], ROWS[1, :8])
    rows += noise * np.random.default_rng(0).random(rows.shape, np.float32)
    assert_same(rowfeed.duplicates(rows, 0.95, clusters=clusters), first)


def test_the_strictest_thresholds_find_copies_and_nothing_else():
    rows = np.concatenate([ROWS[:300], ROWS[:300], 3 * ROWS[:300], ROWS[:300] + 1e-4])
    own = np.arange(1200)
    for clusters in (1, 40):
        same_way = rowfeed.duplicates(rows, 1.0, clusters=clusters)
        assert_same(same_way, np.where(own < 900, own % 300, own))
        equal = rowfeed.duplicates(rows, 0, metric="l2", clusters=clusters)
        assert_same(equal, np.where(own < 600, own % 300, own))


def test_rows_of_zeros_have_no_cosine_and_are_kept():
    rows = np.zeros((30_000, 4))
    rows[[5, 9], 0] = 1
    assert np.flatnonzero(dropped(rowfeed.duplicates(rows, -1))).tolist() == [9]
    assert np.unique(rowfeed.duplicates(rows, 0.5, metric="l2")).tolist() == [0, 5]


@pytest.mark.parametrize("clusters", [None, 1, 7])
def test_tiny_tables(clusters):
    for count in range(4):
        keep = rowfeed.duplicates(np.ones((count, 1)), 0.9, clusters=clusters)
        assert_same(keep, np.zeros(count, np.int64))


def test_any_kind_of_table_gives_what_its_float32_values_do(tmp_path):
    np.savez(tmp_path / "two.npz", rows=ROWS, other=ROWS[:3])
    halves = ROWS.astype(np.float16)
    small = rowfeed.FeatureStore(ROWS, storage="int8")
    for rows, options, values in [
        (halves, {}, halves.astype(np.float32)),
        (small, {}, small[np.arange(len(ROWS))]),
        (np.asfortranarray(ROWS), {}, ROWS),
        (np.split(ROWS, 3), {}, ROWS),
        (tmp_path / "two.npz", {"name": "rows"}, ROWS),
    ]:
        expected = rowfeed.duplicates(values, 0.95, clusters=20)
        assert_same(rowfeed.duplicates(rows, 0.95, clusters=20, **options), expected)
    keep = rowfeed.duplicates(torch.tensor(ROWS, requires_grad=True), 0.95)
    assert torch.equal(keep, torch.from_numpy(plain_loop(ROWS, 0.95)))


def test_a_survey_counts_each_threshold_and_changes_no_result():
    others = [0.5, 0.93, 0.99]
    survey = rowfeed.survey_duplicates(ROWS, 0.95, others)
    assert survey.other_dropped == [dropped(plain_loop(ROWS, one)).sum() for one in others]
    clustered = rowfeed.survey_duplicates(ROWS, 0.95, others, clusters=50)
    assert_same(clustered.keep, rowfeed.duplicates(ROWS, 0.95, clusters=50))


def test_threads_ranks_and_instruction_sets_give_the_same_bytes(tmp_path):
    # At this threshold the clusters miss some pairs, so the result shows which are compared.
    expected = rowfeed.duplicates(ROWS, 0.5, clusters=300)
    assert not np.array_equal(expected, plain_loop(ROWS, 0.5))

    def run(comm):
        rowfeed.set_threads(1 + 2 * comm.rank)
        mine = np.split(ROWS, [400, 400])[comm.rank]
        error = raised(rowfeed.duplicates, mine, "high" if comm.rank else 0.5, comm=comm)
        return rowfeed.duplicates(mine, 0.5, clusters=300, comm=comm), str(error)

    parts, errors = zip(*on_ranks(3, run), strict=True)
    assert_same(np.concatenate(parts), expected)
    assert all("threshold is 'high'" in error for error in errors)

    np.save(tmp_path / "rows.npy", ROWS)
    code = "print(rowfeed.duplicates(sys.argv[1], 0.5, clusters=300).tolist())"
    env = {**os.environ, "ROWFEED_SIMD": "portable"}
    with start_python(code, str(tmp_path / "rows.npy"), env=env) as program:
        assert program.communicate(timeout=60) == (f"{expected.tolist()}\n", "")


def test_progress_names_the_stages_in_order_and_can_cancel_each():
    heard = []
    rowfeed.duplicates(ROWS, 0.95, clusters=9, progress=lambda *now: heard.append(now))
    last = {stage: (done, total) for stage, done, total in heard}
    assert list(last) == ["clustering", "assigning", "comparing", "resolving"]
    assert all(done == total for done, total in last.values()) and last["resolving"][1] == 1500
    for stage in last:
        with pytest.raises(RuntimeError, match="cancelled"):
            rowfeed.duplicates(ROWS, 0.95, clusters=9, progress=lambda now, *_, at=stage: now != at)
    with pytest.raises(ZeroDivisionError):
        rowfeed.duplicates(ROWS, 0.95, progress=lambda *_: 1 / 0)


def test_ctrl_c_stops_a_huge_cluster():
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rows = np.random.default_rng(0).random((2_000_000, 8), np.float32)
        def tell(stage, done, total):
            if (stage, done) == ("comparing", 0):
                print("started")
        try:
            rowfeed.duplicates(rows, 1.0, clusters=1, progress=tell)
        except KeyboardInterrupt:
            print("stopped")
    """
    with start_python(code) as program:
        try:
            assert program.stdout.readline() == "started\n"
            time.sleep(0.2)
            program.send_signal(signal.SIGINT)
            assert program.communicate(timeout=60) == ("stopped\n", "")
        finally:
            program.kill()


@pytest.mark.parametrize(
    ("rows", "threshold", "options", "message"),
    [
        (ROWS, 95, {}, "threshold is 95, but a cosine must be from -1 to 1"),
        (ROWS, float("nan"), {}, "threshold is NaN"),
        (ROWS, -0.1, {"metric": "l2"}, "a distance must be finite and at least 0"),
        (ROWS, 0.9, {"metric": "ip"}, "must be 'cosine' or 'l2'"),
        (ROWS, 0.9, {"clusters": 0}, "clusters is 0"),
        (ROWS[0], 0.9, {}, "needs two axes"),
        (np.array([[1, 2], [3, np.nan]]), 0.9, {}, r"rows\[1, 1\] is NaN"),
        (np.array([[1, 2], [np.inf, 4]]), 0.9, {"clusters": 2}, r"rows\[1, 0\] is inf"),
    ],
)
def test_bad_arguments_are_named(rows, threshold, options, message):
    with pytest.raises(ValueError, match=message):
        rowfeed.duplicates(rows, threshold, **options)
