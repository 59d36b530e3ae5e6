"""Search against Faiss: both open the same file and visit the same number of lists."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rowfeed
from numpy.typing import NDArray

from benches import _faiss, datasets, harness
from benches.datasets import Rows

Ids = NDArray[np.int64]

K = 10
NPROBE = 16
QUERIES = 4000
# Few, since training is not what is timed.
TRAINING_ROWS = 16_000
# Enough for Faiss to use its matrix products.
FLAT_QUERIES = 1024
SINGLE_QUERIES = 200
# More than rounding explains.
RECALL_SLACK = 0.001
WORKLOADS = {"sift": "SIFT", "tokens": "Token embeddings"}
TARGETS = {
    "IVF1024,Flat": 1.0,
    "IVF1024,PQ32np": 1.0,
    "IVF1024_HNSW32,PQ32np": 1.0,
    "OPQ32,IVF1024_HNSW32,PQ32np": 1.0,
    "IVF1024,SQ8": None,
    "Flat": None,
}


def build(rows: Rows, spec: str, path: Path) -> None:
    builder = rowfeed.IndexBuilder(spec, rows.shape[1], path.with_suffix(".work"))
    builder.train(rows[:: len(rows) // TRAINING_ROWS])
    builder.add(rows)
    builder.write(path)


def in_calls(search: Callable[[Rows, int], Any], queries: Rows, size: int) -> Ids:
    starts = range(0, len(queries), size)
    return np.concatenate([search(queries[start : start + size], K)[1] for start in starts])


def compare(
    contenders: Mapping[str, Callable[[], Ids]], exact: Ids, repeats: int, target: float | None
) -> list[str]:
    """The cells from "Recall@10" on."""
    recalls: dict[str, float] = {}

    def as_good(outputs: Mapping[str, Ids]) -> None:
        for name, ids in outputs.items():
            recalls[name] = float((ids[:, :, None] == exact[:, None]).any(axis=1).mean())
        if recalls["rowfeed"] < recalls["Faiss"] - RECALL_SLACK:
            raise harness.BenchmarkError(f"the recalls differ: {recalls}")

    seconds = harness.median_times(contenders, check=as_good, repeats=repeats)
    seconds["Faiss"] = min(time for name, time in seconds.items() if name != "rowfeed")
    return [
        f"{recalls['Faiss']:.3f}, {recalls['rowfeed']:.3f}",
        *(f"{len(exact) / seconds[name]:,.0f}" for name in ["Faiss", "rowfeed"]),
        *harness.speedup(seconds["Faiss"] / seconds["rowfeed"], target),
    ]


def measure(faiss: Any, name: str, folder: Path, repeats: int) -> Iterator[list[str]]:
    data = datasets.load(name)
    held_out = np.random.RandomState(0).permutation(len(data))[:QUERIES]
    rows = np.delete(data, held_out, axis=0)
    queries = data[held_out]
    exact = faiss.knn(queries, rows, K)[1]
    for number, (spec, target) in enumerate(TARGETS.items()):
        print(f"search: {name}, {spec}", file=sys.stderr)
        path = folder / f"{number}.index"
        build(rows, spec, path)
        theirs = faiss.read_index(str(path))
        ours = rowfeed.Index.open(path)
        calls = [(FLAT_QUERIES, FLAT_QUERIES)]
        searches = {"Faiss": theirs.search, "rowfeed": partial(ours.search, nprobe=NPROBE)}
        if spec != "Flat":
            calls = [(QUERIES, QUERIES), (SINGLE_QUERIES, 1)]
            by_lists = faiss.read_index(str(path))
            for mode, index in enumerate([theirs, by_lists]):
                ivf = faiss.extract_index_ivf(index)
                ivf.nprobe = NPROBE
                ivf.parallel_mode = mode
            searches["Faiss by lists"] = by_lists.search
        for count, size in calls:
            contenders = {
                who: partial(in_calls, search, queries[:count], size)
                for who, search in searches.items()
                if size == 1 or who != "Faiss by lists"
            }
            yield [f"`{spec}`", f"{size:,}", *compare(contenders, exact[:count], repeats, target)]


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    faiss = _faiss.load(settings.threads)
    table = harness.Table(
        "Index search, in queries per second",
        ["Data", "Index", "Per call", "Recall@10", "Faiss", "rowfeed", "Speed-up", "Target"],
        note=f"Both search one file, with nprobe {NPROBE}, for rows that were held out of it. "
        "Recall is Faiss's and then rowfeed's, against Faiss's exact search. For one query per "
        "call, Faiss's time is the better of one thread and threads that share the lists.",
    )
    for name in settings.workloads:
        with tempfile.TemporaryDirectory() as folder:
            for cells in measure(faiss, name, Path(folder), settings.repeats):
                table.add(WORKLOADS[name], *cells)
    yield table


if __name__ == "__main__":
    harness.main(__doc__, WORKLOADS, run, packages=["faiss-cpu"])
