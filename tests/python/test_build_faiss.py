"""Built indexes, as Faiss sees them."""

import itertools

import faiss
import numpy as np
import pytest
import rowfeed
from builds import built, clustered, load, written

ROWS, MORE, QUERIES = clustered(3000, 16), clustered(500, 16, 1), clustered(200, 16, 2)
METRICS = {"l2": faiss.METRIC_L2, "ip": faiss.METRIC_INNER_PRODUCT}
SPECS = [
    "IVF20,Flat",
    "IVF20,SQ8",
    "IVF20,PQ8np",
    "IVF20_HNSW8,PQ4x5np",
    "IVF20,PQ2x10np",
    "OPQ4_8,IVF20_HNSW8,PQ4np",
    "OPQ2_36,IVF20,PQ2x6np",
]


def contents(index):
    """The ids, ascending, and the list and the code of each."""
    lists = faiss.extract_index_ivf(index).invlists
    found = []
    for number in range(lists.nlist):
        if size := lists.list_size(number):
            ids = faiss.rev_swig_ptr(lists.get_ids(number), size).tolist()
            codes = faiss.rev_swig_ptr(lists.get_codes(number), size * lists.code_size)
            found += zip(ids, [number] * size, codes.reshape(size, -1).copy(), strict=True)
    found.sort(key=lambda entry: entry[0])
    return [np.array(column) for column in zip(*found, strict=True)]


def recall(index, metric, nprobe=5):
    faiss.extract_index_ivf(index).nprobe = nprobe
    truth = faiss.knn(QUERIES, ROWS, 10, METRICS[metric])[1]
    return (index.search(QUERIES, 10)[1][:, :, None] == truth[:, None]).sum() / truth.size


def assert_alike(ours, theirs, spec):
    """Faiss rounds otherwise, and its graph may miss the nearest list."""
    (ids, lists, codes), (their_ids, their_lists, their_codes) = contents(ours), contents(theirs)
    assert np.array_equal(ids, their_ids)
    same = lists == their_lists
    assert same.mean() > (0.97 if "HNSW" in spec else 0.999)
    assert (codes == their_codes)[same].mean() > 0.999


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("spec", SPECS)
def test_faiss_encodes_as_we_do_and_goes_on_adding(tmp_path, spec, metric):
    builder = rowfeed.IndexBuilder(spec, 16, tmp_path, metric=metric)
    builder.train(ROWS)
    theirs = load(written(builder, tmp_path / "empty"))
    assert (theirs.is_trained, theirs.ntotal, theirs.metric_type) == (True, 0, METRICS[metric])
    builder.add(ROWS)
    data = written(builder, tmp_path / "full")
    ours = load(data)
    assert faiss.serialize_index(ours).tobytes() == data
    theirs.add(ROWS)
    assert_alike(ours, theirs, spec)

    ours.add(MORE)
    builder.add(MORE)
    assert builder.count() == ours.ntotal == 3500
    assert_alike(load(written(builder, tmp_path / "more")), ours, spec)


@pytest.mark.parametrize(
    ("spec", "metric"), [*itertools.product(SPECS[:4], METRICS), ("OPQ2_8,IVF20,PQ2np", "l2")]
)
def test_training_is_as_good_as_that_of_faiss_and_we_can_add_to_its_files(tmp_path, spec, metric):
    theirs = faiss.index_factory(16, spec, METRICS[metric])
    theirs.train(ROWS)
    for filled in (0, 1000):
        theirs.add(ROWS[:filled])
        faiss.write_index(theirs, str(tmp_path / "theirs"))
        builder = rowfeed.IndexBuilder.open(tmp_path / "theirs", tmp_path / f"work{filled}")
        assert written(builder, tmp_path / "ours") == (tmp_path / "theirs").read_bytes()
        builder.add(ROWS[filled:])
        expected = faiss.read_index(str(tmp_path / "theirs"))
        expected.add(ROWS[filled:])
        assert_alike(load(written(builder, tmp_path / "theirs")), expected, spec)
    ours = load(built(tmp_path, ROWS, spec, metric=metric))
    assert recall(ours, metric) > recall(expected, metric) - 0.05  # seeds differ by 0.02


def test_the_rotation_is_orthonormal_and_pays(tmp_path):
    def loss(index):
        return ((index.sa_decode(index.sa_encode(ROWS)) - ROWS) ** 2).sum()

    plain, rotated = (load(built(tmp_path, ROWS, opq + "IVF1,PQ4")) for opq in ("", "OPQ4,"))
    assert faiss.downcast_VectorTransform(rotated.chain.at(0)).is_orthonormal
    assert loss(rotated) < 0.8 * loss(plain)


@pytest.mark.parametrize(
    "rows",
    [
        np.ones((300, 8)),
        np.pad(clustered(300, 2), ((0, 0), (0, 6))),
        clustered(300, 8) * 1e11,
        clustered(300, 8) * 1e-30,
        clustered(300, 8) + 1e6,
    ],
    ids=["constant", "of low rank", "huge", "tiny", "far off"],
)
@pytest.mark.parametrize("spec", ["OPQ2,IVF4,PQ2", "OPQ2_4,IVF4_HNSW4,SQ8", "OPQ2_12,IVF4,Flat"])
def test_degenerate_rows_give_a_sound_index(tmp_path, rows, spec):
    index = load(built(tmp_path, rows, spec))
    transform = faiss.downcast_VectorTransform(index.chain.at(0))
    matrix = faiss.vector_to_array(transform.A).reshape(transform.d_out, 8)
    assert np.allclose(np.linalg.svd(matrix)[1], 1, atol=1e-5)
    assert rowfeed.Index.open(tmp_path / "built.faiss").search(rows[:5], 1)[1].min() >= 0


def test_inner_product_lists_are_spherical(tmp_path):
    index = load(built(tmp_path, ROWS, "IVF20,Flat", metric="ip"))
    assert np.allclose(np.linalg.norm(index.quantizer.reconstruct_n(), axis=1), 1)


@pytest.mark.parametrize("metric", METRICS)
def test_flat_has_the_bytes_of_faiss_with_and_without_ids(tmp_path, metric):
    ids = np.arange(3000) * -(2**40) + 5
    plain, mapped = (faiss.index_factory(16, s, METRICS[metric]) for s in ("Flat", "IDMap,Flat"))
    plain.add(ROWS)
    mapped.add_with_ids(np.vstack([ROWS, ROWS]), np.concatenate([np.arange(3000), ids]))
    data = built(tmp_path, ROWS, "Flat", metric=metric, block_rows=20)
    assert data == faiss.serialize_index(plain).tobytes()
    builder = rowfeed.IndexBuilder.open(tmp_path / "built.faiss", tmp_path)
    builder.add(ROWS, ids=ids)
    assert written(builder, tmp_path / "mapped") == faiss.serialize_index(mapped).tobytes()


def test_ids_are_kept_in_full(tmp_path):
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, 3000)
    index = load(built(tmp_path, ROWS, "IVF20,Flat", ids=ids))
    assert np.array_equal(index.search(ROWS, 1)[1][:, 0], ids)


def test_many_lists_are_trained_in_two_levels_and_found_by_the_graph(tmp_path):
    rows, heard = clustered(40_000, 4), []
    index = load(built(tmp_path, rows, "IVF17000_HNSW8,Flat", progress=heard.append))
    assert [(p.done, p.total) for p in heard if p.stage == "centroids"][-1] == (4, 4)
    nearest = faiss.knn(rows[:2000], index.quantizer.reconstruct_n(), 1)[1][:, 0]
    assert (contents(index)[1][:2000] == nearest).mean() > 0.99


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("spec", ["IVF256_HNSW32,Flat", "IVF1000_HNSW4,Flat"])
def test_faiss_walks_a_graph_over_repeated_centroids(tmp_path, spec, metric):
    distinct = QUERIES[:40] / np.linalg.norm(QUERIES[:40], axis=1, keepdims=True)
    index = load(built(tmp_path, np.tile(distinct, (100, 1)), spec, metric=metric))
    for searcher in [index, rowfeed.Index.open(tmp_path / "built.faiss")]:
        found = searcher.search(distinct, 1)[1][:, 0]
        assert found.min() >= 0 and (found % 40).tolist() == list(range(40))


@pytest.mark.parametrize(
    "spec",
    [
        "IDMap,Flat",
        "IDMap2,Flat",
        "Flat,IDMap",
        "IVF1k,Flat",
        "IVF1k_HNSW,SQ8",
        "IVF20(Flat),Flat",
        "IVF20(HNSW8),Flat",
        "IVF20(HNSW8,Flat),SQ8",
        "IDMap,IVF20,Flat",
        "IVF20,SQ8,IDMap2",
        "IDMap2,OPQ4,IVF20,SQ8",
    ],
)
def test_a_spec_means_what_it_means_to_faiss(tmp_path, spec):
    def structure(index):
        index = faiss.downcast_index(index)
        inner = [getattr(index, name) for name in ("index", "quantizer") if hasattr(index, name)]
        links = index.hnsw.nb_neighbors(1) if hasattr(index, "hnsw") else None
        kind = type(index).__name__.removesuffix("L2")
        return kind, getattr(index, "nlist", None), links, *map(structure, inner)

    ids = np.arange(1100) * 5 + 7
    ours, theirs = load(built(tmp_path, ROWS[:1100], spec, ids=ids)), faiss.index_factory(16, spec)
    assert structure(ours) == structure(theirs)
    assert (ours.search(ROWS[:1100], 1)[1][:, 0] == ids).mean() > 0.99
