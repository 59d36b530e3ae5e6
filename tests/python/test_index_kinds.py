"""Every kind of index, with every metric, goes both ways between rowfeed and Faiss."""

import faiss
import numpy as np
import pytest
import rowfeed
from indexes import assert_same_neighbours, blobs, filled, saved

DIM = 6
# Their lengths differ, so that each metric has its own neighbours. Two rows are zeros.
LENGTHS = np.random.default_rng(0).uniform(0.2, 3, size=(360, 1)).astype(np.float32)
LENGTHS[[7, 333]] = 0
ROWS = blobs(360, DIM) * LENGTHS
FIRST = 300
QUERIES = 5 * blobs(20, DIM, seed=1)
IDS = np.arange(360)[::-1] * -3 + 2**40

ENCODINGS = ["Flat", "SQfp16", "SQ8", "PQ3x4np"]
LISTS = [f"IVF5{graph},{encoding}" for graph in ["", "_HNSW4"] for encoding in ENCODINGS]
UNROTATED = ["Flat", "SQfp16", *LISTS]
ROTATED = ["OPQ3,IVF5,PQ3x4np", "OPQ1_4,IVF5_HNSW4,SQfp16"]
# The metric that rowfeed is given, and the same for Faiss: what precedes the kind, and its metric.
METRICS = {
    "l2": ("", "l2"),
    "ip": ("", "ip"),
    "cosine": ("L2norm,", "ip"),
    "l2 of unit rows": ("L2norm,", "l2"),
}


def structure(index):
    """The classes of a Faiss index from the outside in, with those of its transforms."""
    index = faiss.downcast_index(index)
    found = [type(index).__name__.removesuffix("L2").removesuffix("IP"), index.d, index.metric_type]
    if isinstance(index, faiss.IndexPreTransform):
        chain = map(index.chain.at, range(index.chain.size()))
        transforms = map(faiss.downcast_VectorTransform, chain)
        found.append([isinstance(one, faiss.NormalizationTransform) for one in transforms])
    if hasattr(index, "sq"):
        found.append(index.sq.qtype)
    inner = [getattr(index, name) for name in ["index", "quantizer"] if hasattr(index, name)]
    return [*found, *map(structure, inner)]


def assert_both_find_the_same(path, theirs):
    if (lists := faiss.try_extract_index_ivf(theirs)) is not None:
        lists.nprobe = 5
    ours = rowfeed.Index.open(path)
    assert len(ours) == theirs.ntotal
    assert_same_neighbours(ours.search(QUERIES, 8, nprobe=5), theirs.search(QUERIES, 8))


def assert_passes_both_ways(folder, spec, metric, faiss_spec, faiss_metric):
    ids = IDS if "IDMap" in spec else None
    first_ids, more_ids = (None, None) if ids is None else np.split(ids, [FIRST])
    made_by_faiss = filled(faiss_spec, ROWS[:FIRST], faiss_metric, first_ids)
    ours = folder / "ours"
    rowfeed.build_index(ROWS[:FIRST], spec, ours, metric=metric, ids=first_ids)
    for path in [ours, saved(made_by_faiss, folder)]:
        theirs = faiss.read_index(str(path))
        assert structure(theirs) == structure(made_by_faiss)
        assert_both_find_the_same(path, theirs)

        # Each adds the same rows to its own copy, so each must encode them as the other does.
        assert rowfeed.add_to_index(path, ROWS[FIRST:], more_ids) == len(ROWS)
        theirs.add(ROWS[FIRST:]) if ids is None else theirs.add_with_ids(ROWS[FIRST:], more_ids)
        extended = faiss.read_index(str(path))
        assert structure(extended) == structure(made_by_faiss)
        assert_both_find_the_same(path, extended)
        assert_both_find_the_same(path, theirs)

        index = rowfeed.Index.open(path)
        is_cosine = "L2norm" in faiss_spec and faiss_metric == "ip"
        assert index.metric == ("cosine" if is_cosine else faiss_metric)
        assert index.spec.split(",") == [
            part.removesuffix("np") for part in faiss_spec.split(",") if "IDMap" not in part
        ]


@pytest.mark.parametrize("id_map", ["", "IDMap,", "IDMap2,"])
@pytest.mark.parametrize("metric", METRICS)
def test_every_kind(tmp_path, metric, id_map):
    transform, faiss_metric = METRICS[metric]
    for kind in [*UNROTATED, *ROTATED]:
        faiss_spec = id_map + transform + kind
        spec, given = (id_map + kind, metric) if metric == "cosine" else (faiss_spec, faiss_metric)
        assert_passes_both_ways(tmp_path, spec, given, faiss_spec, faiss_metric)


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize(
    "spec",
    [
        "L2norm,IDMap,Flat",
        "L2norm,IDMap2,SQfp16",
        "L2norm,IVF5,SQ8,IDMap2",
        "L2norm,OPQ1_4,IDMap2,IVF5,Flat",
        "OPQ1_4,L2norm,IVF5,SQfp16",
    ],
)
def test_the_parts_may_come_in_faisss_other_orders(tmp_path, spec, metric):
    assert_passes_both_ways(tmp_path, spec, metric, spec, metric)


def test_faiss_may_nest_its_transforms_and_leave_out_residuals(tmp_path):
    inner = faiss.index_factory(DIM, "RR6,IVF5,SQfp16", faiss.METRIC_INNER_PRODUCT)
    faiss.downcast_index(inner.index).by_residual = False
    theirs = faiss.IndexPreTransform(faiss.NormalizationTransform(DIM), inner)
    theirs.train(ROWS)
    theirs.add(ROWS[:FIRST])
    path = saved(theirs, tmp_path)
    rowfeed.add_to_index(path, ROWS[FIRST:])
    theirs.add(ROWS[FIRST:])
    assert_both_find_the_same(path, theirs)
    assert_both_find_the_same(path, faiss.read_index(str(path)))


@pytest.mark.parametrize("spec", ["SQfp16", "IDMap2,SQfp16"])
def test_sqfp16_has_the_bytes_of_faiss(tmp_path, spec):
    ids = IDS if "IDMap" in spec else None
    rows = ROWS.astype(np.float16).astype(np.float32)  # Faiss's builds round ties differently
    rowfeed.build_index(rows, spec, tmp_path / "ours", ids=ids)
    expected = faiss.serialize_index(filled(spec, rows, ids=ids)).tobytes()
    assert (tmp_path / "ours").read_bytes() == expected


def test_faiss_gets_numpys_cosines_from_raw_queries(tmp_path):
    rowfeed.build_index(ROWS, "IVF5,Flat", tmp_path / "ours", metric="cosine")
    theirs = faiss.read_index(str(tmp_path / "ours"))
    faiss.extract_index_ivf(theirs).nprobe = 5
    lengths = np.outer(np.linalg.norm(QUERIES, axis=1), np.linalg.norm(ROWS, axis=1))
    cosines = QUERIES @ ROWS.T / np.where(lengths == 0, 1, lengths)
    found, ids = theirs.search(QUERIES, len(ROWS))
    np.testing.assert_allclose(found, np.take_along_axis(cosines, ids, axis=1), atol=1e-6)
    assert np.array_equal(np.sort(ids[0]), np.arange(len(ROWS)))
