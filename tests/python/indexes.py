"""Index files that Faiss writes, for the tests to read."""

import faiss
import numpy as np

METRICS = {"l2": faiss.METRIC_L2, "ip": faiss.METRIC_INNER_PRODUCT}
# These indexes are so small that a second thread only waits.
faiss.omp_set_num_threads(1)


def blobs(count, dim, seed=0):
    """Rows around 40 centres, which are the same for every seed."""
    centres = np.random.default_rng(dim).normal(size=(40, dim))
    rng = np.random.default_rng(seed)
    return (centres[rng.integers(40, size=count)] + 0.6 * rng.normal(size=(count, dim))).astype(
        "f4"
    )


def untrained(spec, dim, metric="l2"):
    """An index that trains briefly and quietly."""
    index = faiss.index_factory(dim, spec, METRICS[metric])
    outer = faiss.downcast_index(index.index) if hasattr(index, "id_map") else index
    if isinstance(outer, faiss.IndexPreTransform):
        for position in range(outer.chain.size()):
            transform = faiss.downcast_VectorTransform(outer.chain.at(position))
            if isinstance(transform, faiss.OPQMatrix):
                transform.niter = transform.niter_pq_0 = 1
    if (ivf := faiss.try_extract_index_ivf(index)) is not None:
        ivf = faiss.downcast_index(ivf)
        for part in [ivf, *([ivf.pq] if hasattr(ivf, "pq") else [])]:
            part.cp.niter, part.cp.min_points_per_centroid = 3, 1
    return index


def filled(spec, rows, metric="l2", ids=None, **settings):
    index = untrained(spec, rows.shape[1], metric)
    for name, value in settings.items():
        setattr(index, name, value)
    index.train(rows)
    index.add(rows) if ids is None else index.add_with_ids(rows, ids)
    return index


def saved(index, folder, name="test.index"):
    faiss.write_index(index, str(folder / name))
    return folder / name


def assert_same_neighbours(ours, theirs):
    """Equal but for rounding, which may swap rows whose distances are close."""
    (distances, ids), (expected, expected_ids) = ours, theirs
    found = expected_ids >= 0
    np.testing.assert_array_equal(ids >= 0, found)
    np.testing.assert_array_equal(distances[~found], expected[~found])
    tolerance = 2e-5 * np.abs(expected[found]).max(initial=1)
    np.testing.assert_allclose(distances[found], expected[found], rtol=0, atol=tolerance)
    for query, rank in np.argwhere(ids != expected_ids):
        close = np.abs(expected[query] - distances[query, rank]) <= 2 * tolerance
        assert close[-1] or ids[query, rank] in expected_ids[query, close]
