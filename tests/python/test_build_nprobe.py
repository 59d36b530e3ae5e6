"""The nprobe that a build writes, as Faiss's search finds it."""

import faiss
import numpy as np
import pytest
import rowfeed
from builds import built, clustered, written

DATA = {
    "clustered": clustered(6500, 16),
    "noise": np.random.default_rng(0).standard_normal((6500, 24), np.float32),
}


@pytest.mark.parametrize(
    ("data", "spec", "metric"),
    [
        ("clustered", "IVF200,Flat", "l2"),
        ("clustered", "OPQ4_8,IVF200,SQ8", "l2"),
        ("clustered", "IVF200,Flat", "ip"),
        ("noise", "IVF20,Flat", "l2"),
        ("noise", "IVF64,PQ8x5", "ip"),
        ("noise", "IVF64,PQ4x3", "l2"),
        ("noise", "IVF300_HNSW4,SQ8", "l2"),
        ("noise", "IVF300_HNSW16,Flat", "ip"),
    ],
)
def test_it_finds_nine_tenths_of_what_all_lists_would_and_fewer_do_not(
    tmp_path, data, spec, metric
):
    rows, queries = DATA[data][:6000], DATA[data][6000:]
    built(tmp_path, rows, spec, metric=metric)
    ours = rowfeed.Index.open(tmp_path / "built.faiss")
    everything = ours.search(queries, 10, nprobe=ours.lists)[1]

    def share(found):
        return (found[1][:, :, None] == everything[:, None]).sum() / everything.size

    assert share(faiss.read_index(str(tmp_path / "built.faiss")).search(queries, 10)) > 0.87
    assert share(ours.search(queries, 10)) > 0.87
    assert share(ours.search(queries, 10, nprobe=2 * ours.nprobe // 3, ef_search=1)) < 0.9


@pytest.mark.parametrize("distinct", [100, 300])
def test_a_rows_copies_do_not_pass_for_the_neighbours_of_a_new_query(tmp_path, distinct):
    built(tmp_path, np.repeat(DATA["noise"][:distinct], 14, axis=0), "IVF32,Flat")
    index, queries = rowfeed.Index.open(tmp_path / "built.faiss"), DATA["noise"][6000:]
    everything = index.search(queries, 10, nprobe=32)[0]
    assert (index.search(queries, 10)[0] == everything).mean() > 0.87


def test_rows_whose_neighbours_share_their_list_need_one(tmp_path):
    far_apart = np.repeat(100 * DATA["noise"][:2], 500, axis=0) + DATA["noise"][:1000]
    built(tmp_path, far_apart, "IVF2,Flat")
    assert rowfeed.Index.open(tmp_path / "built.faiss").nprobe == 1
    built(tmp_path, DATA["noise"][:1], "IVF1,Flat")
    assert rowfeed.Index.open(tmp_path / "built.faiss").nprobe == 1


def test_a_job_that_only_adds_writes_it_too(tmp_path):
    rows = DATA["noise"][:1000]
    rowfeed.IndexBuilder("IVF20,Flat", 24, tmp_path).train(rows)
    builder = rowfeed.IndexBuilder("IVF20,Flat", 24, tmp_path)
    builder.add(rows)
    assert written(builder, tmp_path / "index") == built(tmp_path, rows, "IVF20,Flat")
    assert rowfeed.Index.open(tmp_path / "index").nprobe > 5
    (tmp_path / "index-build" / "nprobe").write_bytes(b"")
    with pytest.raises(ValueError, match="unfinished or damaged"):
        rowfeed.IndexBuilder("IVF20,Flat", 24, tmp_path).add(rows)
