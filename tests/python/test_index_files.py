"""Opening index files: the variants that Faiss writes, other kinds, and damaged files."""

import faiss
import numpy as np
import pytest
import rowfeed
from indexes import METRICS, assert_same_neighbours, blobs, filled, saved, untrained
from processes import run_python

ROWS, QUERIES = blobs(600, 8), blobs(20, 8, seed=1)


def assert_reads(theirs, folder):
    index = rowfeed.Index.open(saved(theirs, folder))
    assert len(index) == theirs.ntotal
    assert_same_neighbours(index.search(QUERIES, 5), theirs.search(QUERIES, 5))


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("IDMap,Flat", "Flat"),
        ("IVF7,SQ8", "IVF7,SQ8"),
        ("IVF7_HNSW5,PQ2x3np", "IVF7_HNSW5,PQ2x3"),
        ("OPQ2,IVF7,PQ2np", "OPQ2,IVF7,PQ2"),
        ("OPQ2_4,IVF7,Flat", "OPQ1_4,IVF7,Flat"),
    ],
)
def test_a_trained_empty_index_has_a_spec_and_finds_nothing(written, read, tmp_path):
    theirs = untrained(written, 8)
    theirs.train(ROWS)
    assert_reads(theirs, tmp_path)
    assert rowfeed.Index.open(tmp_path / "test.index").spec == read


@pytest.mark.parametrize("kind", [faiss.DirectMap.Array, faiss.DirectMap.Hashtable])
def test_a_direct_map_is_skipped(kind, tmp_path):
    theirs = filled("IVF7,PQ2np", ROWS)
    theirs.set_direct_map_type(kind)
    assert_reads(theirs, tmp_path)


@pytest.mark.parametrize("spec", ["IDMap,IVF7,SQ8", "IDMap2,OPQ2,IVF7,PQ2np", "RR8,IVF7,Flat"])
def test_an_id_map_or_a_random_rotation_may_wrap_the_lists(spec, tmp_path):
    assert_reads(filled(spec, ROWS, ids=np.arange(600) * 3 + 2), tmp_path)


def test_an_id_map_may_be_inside_the_rotation(tmp_path):
    rotation = faiss.RandomRotationMatrix(8, 8)
    inner = untrained("IDMap,IVF7,Flat", 8)
    theirs = faiss.IndexPreTransform(rotation, inner)
    theirs.train(ROWS)
    theirs.add_with_ids(ROWS, np.arange(600) + 5000)
    assert_reads(theirs, tmp_path)


def test_rows_may_have_been_added_to_the_index_inside_a_rotation(tmp_path):
    theirs = untrained("OPQ2,IVF7,Flat", 8)
    theirs.train(ROWS)
    theirs.index.add(theirs.chain.at(0).apply(ROWS))
    index = rowfeed.Index.open(saved(theirs, tmp_path))
    assert (theirs.ntotal, len(index)) == (0, 600)
    assert_same_neighbours(index.search(QUERIES, 5), theirs.search(QUERIES, 5))


@pytest.mark.parametrize("codes", [(), (2, 4)], ids=["Flat", "PQ"])
@pytest.mark.parametrize("coarse", ["Flat", "HNSW8"])
@pytest.mark.parametrize(("metric", "other"), [("l2", "ip"), ("ip", "l2")])
def test_the_quantizer_may_have_another_metric(metric, other, coarse, codes, tmp_path):
    kind = faiss.IndexIVFPQ if codes else faiss.IndexIVFFlat
    theirs = kind(untrained(coarse, 8, other), 8, 7, *codes, METRICS[metric])
    theirs.nprobe, theirs.quantizer_trains_alone = 2, 0 if coarse == "Flat" else 2
    theirs.train(blobs(700, 8))
    theirs.add(ROWS[:300])
    builder = rowfeed.IndexBuilder.open(saved(theirs, tmp_path, "half"), tmp_path)
    builder.add(ROWS[300:])
    builder.write(tmp_path / "whole")
    theirs.add(ROWS[300:])
    assert_reads(theirs, tmp_path)
    ours = faiss.read_index(str(tmp_path / "whole"))
    assert_same_neighbours(ours.search(QUERIES, 5), theirs.search(QUERIES, 5))


def test_a_git_lfs_pointer_is_called_one(tmp_path):
    path = tmp_path / "a.index"
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    for call in [rowfeed.Index.open, lambda path: rowfeed.IndexBuilder.open(path, tmp_path)]:
        with pytest.raises(ValueError, match=r"a\.index as an index: it is a Git LFS pointer"):
            call(path)


def test_most_lists_may_be_empty(tmp_path):
    theirs = filled("IVF50,Flat", ROWS, nprobe=30)
    theirs.remove_ids(np.arange(590))
    assert b"sprs" in faiss.serialize_index(theirs).tobytes()
    assert_reads(theirs, tmp_path)


def test_polysemous_training_only_renumbers_codes(tmp_path):
    theirs = untrained("IVF7,PQ2x4", 8)
    assert theirs.do_polysemous_training
    theirs.polysemous_training = training = faiss.PolysemousTraining()
    training.n_iter = 1000
    theirs.train(ROWS)
    theirs.add(ROWS)
    assert_reads(theirs, tmp_path)


def test_the_path_may_be_odd_and_bytes_may_follow_the_index(tmp_path):
    theirs, path = filled("IVF7,Flat", ROWS), tmp_path / "mein Índice, 1"
    path.write_bytes(faiss.serialize_index(theirs).tobytes() + b"a checksum")
    path.chmod(0o400)
    assert_same_neighbours(rowfeed.Index.open(path).search(QUERIES, 5), theirs.search(QUERIES, 5))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("HNSW8", r"it is a Faiss IndexHNSW \(tag IHNf\), which is not supported"),
        ("PQ2x4np", "it is a Faiss IndexPQ"),
        ("SQ8", "it is a Faiss IndexScalarQuantizer"),
        ("IVF7,PQ2x4fs", "it is a Faiss fast-scan index"),
        ("IVF7,Flat,RFlat", "it is a Faiss IndexRefine"),
        ("IVF7,SQ4", "scalar quantizer is of Faiss's kind 1, but only SQ8"),
        ("IMI2x2,Flat", "its coarse quantizer is a Faiss MultiIndexQuantizer"),
        ("PCA4,IVF7,Flat", "only one OPQ rotation"),
        ("OPQ2,Flat", "the index after its rotation is a Faiss IndexFlat"),
    ],
)
def test_other_kinds_are_named(spec, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        rowfeed.Index.open(saved(filled(spec, ROWS), tmp_path))


def test_other_things_are_named(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    (tmp_path / "empty").touch()
    on_disk = filled("IVF7,Flat", ROWS)
    lists = faiss.OnDiskInvertedLists(7, on_disk.code_size, str(tmp_path / "lists"))
    on_disk.replace_invlists(lists, False)
    for path, kind, message in [
        (tmp_path / "absent", FileNotFoundError, "cannot open .*absent"),
        (tmp_path, OSError, "not a regular file"),
        (tmp_path / "empty", ValueError, "empty as an index: it is cut short"),
        (tmp_path / "rows.npy", ValueError, r'starts with "\\x93NUM", so is no known Faiss index'),
        (saved(untrained("IVF7,Flat", 8), tmp_path, "a"), ValueError, "it is not trained"),
        (saved(faiss.IndexFlat(8, faiss.METRIC_L1), tmp_path, "b"), ValueError, "neither L2"),
        (saved(on_disk, tmp_path, "c"), ValueError, "its lists are in another file"),
    ]:
        with pytest.raises(kind, match=message):
            rowfeed.Index.open(path)
    with pytest.raises(TypeError, match=r"Index\.open\(path\)"):
        rowfeed.Index(tmp_path / "a")


def test_every_cut_and_every_changed_byte_is_an_error_or_searchable_in_little_memory(tmp_path):
    for spec in ["IDMap,Flat", "IDMap,IVF3,SQ8", "OPQ2_2,IVF5_HNSW2,PQ2x2np"]:
        theirs = untrained(spec, 3)
        theirs.train(blobs(600, 3))
        theirs.add_with_ids(blobs(4, 3), np.arange(4))
        saved(theirs, tmp_path, f"{spec}.index")
    program = """
        import os, pathlib, resource
        descriptor = os.memfd_create("index")

        def opens(data):
            os.ftruncate(descriptor, len(data))
            os.pwrite(descriptor, data, 0)
            try:
                index = rowfeed.Index.open(f"/proc/self/fd/{descriptor}")
            except ValueError:
                return False
            index.search(np.ones((2, index.dim)), 3, nprobe=2, ef_search=2)
            return True

        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20),) * 2)
        for path in pathlib.Path(sys.argv[1]).glob("*.index"):
            data = path.read_bytes()
            for at in range(len(data)):
                assert not opens(data[:at])
                for byte in [0, 1, 0x7F, 0xFF]:
                    opens(data[:at] + bytes([byte]) + data[at + 1 :])
            print(opens(data))
    """
    assert run_python(program, tmp_path, env={"ROWFEED_THREADS": "1"}).split() == ["True"] * 3


@pytest.mark.parametrize("metric", ["l2", "ip"])
def test_faiss_walks_our_graph_as_well_as_its_own(metric, tmp_path):
    rows, queries = blobs(4000, 16), blobs(500, 16, seed=1)
    rowfeed.build_index(rows, "IVF2000_HNSW6,Flat", tmp_path / "index", metric=metric)
    index = faiss.read_index(str(tmp_path / "index"))
    centroids = index.quantizer.reconstruct_n()
    exact = filled("Flat", centroids, metric).search(queries, 8)[1]
    ours, theirs = (
        (graph.search(queries, 8)[1][:, :, None] == exact[:, None]).sum() / exact.size
        for graph in [index.quantizer, filled("HNSW6", centroids, metric)]
    )
    assert ours > max(0.8, theirs - 0.02)
