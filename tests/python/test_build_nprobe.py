"""The nprobe that a build writes, as Faiss's search finds it."""

import faiss
import numpy as np
import pytest
import rowfeed
from builds import built, clustered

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
