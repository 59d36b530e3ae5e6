"""`max_cluster_rows`, against NumPy and an exact solver."""

import pickle

import numpy as np
import pytest
import rowfeed
import torch
from ranks import on_ranks


def lopsided(rows, columns, seed=0):
    """Blobs whose sizes fall off as 1, 1/2, 1/3 and so on."""
    random = np.random.default_rng(seed)
    odds = 1 / np.arange(1, 13)
    middles = random.normal(0, 3, (12, columns))[random.choice(12, rows, p=odds / odds.sum())]
    return (middles + random.normal(0, 1, (rows, columns))).astype(np.float32)


def squared_distances(rows, centroids):
    return np.square(rows.astype(np.float64)[:, None] - centroids).sum(axis=2)


def least_cost(costs, cap):
    """The exact optimum. Each row joins by the cheapest chain of moves to a cluster with room."""
    rows, k = costs.shape
    labels = np.full(rows, -1)
    for row in range(rows):
        moves = np.full((k, k), np.inf)
        movers = np.zeros((k, k), int)
        sizes = np.bincount(labels[:row], minlength=k)
        for full in np.flatnonzero(sizes == cap):
            members = np.flatnonzero(labels == full)
            losses = costs[members] - costs[members, full, None]
            moves[full] = losses.min(axis=0)
            movers[full] = members[losses.argmin(axis=0)]
        reach = costs[row].copy()
        source = np.full(k, -1)
        while (better := (chains := reach[:, None] + moves).min(axis=0) < reach - 1e-9).any():
            reach[better] = chains.min(axis=0)[better]
            source[better] = chains.argmin(axis=0)[better]
        label = np.where(sizes < cap, reach, np.inf).argmin()
        while source[label] >= 0:
            labels[movers[source[label], label]] = label
            label = source[label]
        labels[row] = label
    return costs[np.arange(rows), labels].sum()


@pytest.mark.parametrize(("cap", "excess"), [(36, 0.01), (30, 0.05)])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_labels_cost_little_more_than_the_best_that_keep_the_cap(cap, excess, weighted):
    rows = lopsided(600, 8)
    weights = np.random.default_rng(1).uniform(0.1, 3, 600) if weighted else np.ones(600)
    result = rowfeed.kmeans(rows, 20, iterations=3, weights=weights, max_cluster_rows=cap)
    assert np.bincount(result.labels).max() == cap
    table = squared_distances(rows, result.centroids)
    np.testing.assert_allclose(result.distances, table[np.arange(600), result.labels], rtol=1e-5)
    best = least_cost(table * weights[:, None], cap)
    assert best * 0.99999 <= weights @ result.distances <= best * (1 + excess)
    assert result.predict(rows).tolist() == table.argmin(axis=1).tolist() != result.labels.tolist()


def test_threads_and_ranks_change_no_byte():
    rows = lopsided(2000, 24)

    def fit(own, comm=None):
        result = rowfeed.kmeans(own, 20, iterations=1, max_cluster_rows=125, comm=comm)
        return result.centroids.tobytes(), result.labels.tobytes(), result.distances.tobytes()

    with rowfeed.thread_limit(1):
        expected = fit(rows)
    assert fit(rows) == expected
    first, second = on_ranks(2, lambda comm: fit(np.split(rows, [1001])[comm.rank], comm))
    assert first[0] == second[0]
    assert (first[0], first[1] + second[1], first[2] + second[2]) == expected


def test_equal_rows_are_spread_over_clusters_and_leave_the_others_alone():
    rows = lopsided(4000, 6)
    rows[1000:] = 50
    result = rowfeed.kmeans(rows, 40, iterations=8, max_cluster_rows=120)
    assert np.bincount(result.labels).max() <= 120
    assert not set(result.labels[:1000]) & set(result.labels[1000:])


def test_the_labels_are_those_of_the_fit_whatever_happens_to_the_rows():
    rows = torch.tensor(lopsided(200, 3))
    expected = rowfeed.kmeans(rows, 8, max_cluster_rows=25).labels
    result = rowfeed.kmeans(rows, 8, max_cluster_rows=25)
    rows.zero_()
    assert torch.equal(result.labels, expected) and expected.bincount().tolist() == [25] * 8
    assert torch.equal(pickle.loads(pickle.dumps(result)).labels, expected)


@pytest.mark.parametrize(
    ("cap", "message"),
    [(24, "raise it to at least 25"), (0, "must be positive"), (25.0, "must be an integer")],
)
def test_a_bad_cap_is_refused(cap, message):
    with pytest.raises(rowfeed.Error, match=f"max_cluster_rows is {cap}.*{message}"):
        rowfeed.kmeans(lopsided(200, 3), 8, max_cluster_rows=cap)
