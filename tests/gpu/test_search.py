"""A search runs on the CPU, but its arrays may be on a GPU."""

import driver as cuda
import numpy as np
import rowfeed
from rowfeed._arrays import View
from rowfeed._library import check, ffi, lib


def test_queries_and_results_on_a_gpu_follow_the_stream(tmp_path):
    rows, stream = np.random.default_rng(0).standard_normal((60, 5), "float32"), cuda.Stream()
    rowfeed.build_index(rows, "Flat", tmp_path / "index")
    index = rowfeed.Index.open(tmp_path / "index")
    expected = index.search(rows[:4], 3)
    queries, *outputs = (cuda.filled(a.shape, a.dtype) for a in (rows[:4], *expected))
    views = [View(array, "array") for array in (queries, *outputs)]
    # The queries are right only once the stream has got that far.
    table = rowfeed.UnifiedTensor(rows)
    table.gather(range(4), queries, stream=stream)
    given, distances, ids = (view.pointer for view in views)
    queue = ffi.cast("void *", stream.ptr)
    check(lib.rowfeed_index_search(index._handle, given, 3, ffi.NULL, distances, ids, queue))
    assert [out.read(stream).tobytes() for out in outputs] == [a.tobytes() for a in expected]
    assert index.recall(cuda.Array(rows), queries, 3, ids=cuda.Array(np.arange(60))) == 1


def test_a_cosine_index_takes_rows_from_a_gpu_and_is_reranked_by_them(tmp_path):
    rows = np.random.default_rng(0).standard_normal((60, 5), "float32")
    results = []
    for name, place in [("host", np.asarray), ("gpu", cuda.Array)]:
        path = tmp_path / name
        rowfeed.build_index(place(rows[:40]), "IVF2,SQfp16", path, metric="cosine")
        rowfeed.add_to_index(path, place(rows[40:]))
        found = rowfeed.Index.open(path).search(rows[38:42], 3, rerank=place(rows))
        assert found[1][:, 0].tolist() == [38, 39, 40, 41]
        results.append([path.read_bytes(), *(array.tobytes() for array in found)])
    assert results[0] == results[1]
