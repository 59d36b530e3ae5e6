"""Building indexes against Faiss, with its sample sizes and iteration counts."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rowfeed

from benches import _faiss, datasets, harness
from benches.datasets import Rows

TARGET = 3.0
RECALL_SLACK = 0.005
TARGET_GROWTH = 1.2
K = 10
NPROBE = 16
QUERIES = 5000
# No further turn starts once Faiss has had this long for a line of the table.
MOST_SECONDS = 12
TITLES = {"sift": "SIFT", "tokens": "Token embeddings"}
SPECS = {
    "flat": "IVF1024,Flat",
    "pq": "IVF1024,PQ32np",
    "hnsw": "IVF1024_HNSW32,PQ32np",
    "opq": "OPQ32,IVF1024_HNSW32,PQ32np",
}
RACES = {f"{name}-{kind}": (name, spec) for name in TITLES for kind, spec in SPECS.items()}
RETRO = "OPQ32_64,IVF65536_HNSW8,PQ32"
RETRO_COPIES = 14


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    time.sleep(harness.SETTLE_SECONDS)
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def recall(faiss: Any, path: Path, queries: Rows, exact: Any, nprobe: int = NPROBE) -> float:
    """By Faiss's search, whoever wrote the file."""
    index = faiss.read_index(str(path))
    faiss.extract_index_ivf(index).nprobe = nprobe
    return float((index.search(queries, K)[1][:, :, None] == exact[:, None]).any(axis=1).mean())


def split(name: str) -> tuple[Rows, Rows]:
    """The rows, and queries that are not among them."""
    data = datasets.load(name)
    held_out = np.random.RandomState(0).permutation(len(data))[:QUERIES]
    return np.delete(data, held_out, axis=0), data[held_out]


def theirs(faiss: Any, rows: Rows, spec: str) -> Any:
    index = faiss.index_factory(rows.shape[1], spec)
    index.train(rows)
    index.add(rows)
    return index


def compare(faiss: Any, name: str, spec: str, folder: Path, repeats: int) -> list[str]:
    """The cells from "Recall@10" on."""
    rows, queries = split(name)
    paths = [folder / "faiss.index", folder / "rowfeed.index"]
    turns: list[tuple[float, float]] = []
    while len(turns) < repeats and sum(turn[0] for turn in turns) < MOST_SECONDS:
        seconds, index = timed(partial(theirs, faiss, rows, spec))
        turns.append((seconds, timed(partial(rowfeed.build_index, rows, spec, paths[1]))[0]))
    faiss.write_index(index, str(paths[0]))
    exact = faiss.knn(queries, rows, K)[1]
    goal, own = (recall(faiss, path, queries, exact) for path in paths)
    slow, fast = map(statistics.median, zip(*turns, strict=True))
    return [
        f"{goal:.3f}, {own:.3f}",
        str(len(turns)),
        harness.duration(slow),
        harness.duration(fast),
        f"{slow / fast:.2f}x",
        harness.verdict(f"{TARGET:g}x", slow / fast >= TARGET and own >= goal - RECALL_SLACK),
    ]


def growth(folder: Path) -> harness.Table:
    sift = datasets.load("sift")
    counts = [len(sift), 10 * len(sift)]
    table = harness.Table(
        "Adding ten times the rows",
        ["Index", *(f"{count:,} rows" for count in counts), "Growth", "Target"],
        note="The peak memory of adding SIFT, once or ten times over, from a callback, and writing "
        "the index.",
    )

    def fill(builder: rowfeed.IndexBuilder, count: int) -> None:
        builder.add(count, lambda start, stop: sift.take(np.arange(start, stop), 0, mode="wrap"))
        builder.write(folder / "filled.index")

    for spec in [SPECS["flat"], SPECS["pq"]]:
        trainer = rowfeed.IndexBuilder(spec, sift.shape[1], folder / spec)
        trainer.train(sift)
        trainer.write(folder / "empty.index")
        peaks = []
        for count in counts:
            with tempfile.TemporaryDirectory(dir=folder) as work_dir:
                builder = rowfeed.IndexBuilder.open(folder / "empty.index", work_dir)
                peaks.append(harness.working_memory(partial(fill, builder, count)))
        ratio = peaks[1] / peaks[0]
        verdict = harness.verdict(f"under {TARGET_GROWTH:g}x", ratio < TARGET_GROWTH)
        table.add(spec, *(f"{peak / 2**20:.0f} MiB" for peak in peaks), f"{ratio:.2f}x", verdict)
    return table


def retro(faiss: Any, folder: Path) -> harness.Table:
    sift, queries = split("sift")
    random = np.random.default_rng(0)
    rows = random.standard_normal((RETRO_COPIES, *sift.shape), np.float32)
    rows *= 10
    rows += sift
    rows = rows.reshape(-1, sift.shape[1])
    queries = queries[:200]
    ends = {"": (time.perf_counter(), time.process_time())}

    def note(progress: rowfeed.IndexProgress) -> None:
        ends[progress.stage] = time.perf_counter(), time.process_time()

    rowfeed.build_index(rows, RETRO, folder / "retro.index", work_dir=folder, progress=note)
    ends["write"] = time.perf_counter(), time.process_time()
    found = recall(faiss, folder / "retro.index", queries, faiss.knn(queries, rows, K)[1], 64)
    table = harness.Table(
        RETRO,
        ["Stage", "Time", "CPU time"],
        note=f"One build, with checkpoints, of {len(rows):,} rows: noisy copies of SIFT. The graph "
        f"counts with the codebooks. Recall@10 in Faiss, at nprobe 64: {found:.3f}.",
    )
    stages = list(ends)
    spans = [*zip(stages[1:], stages, stages[1:], strict=False), ("all", "", "write")]
    for title, first, last in spans:
        spent = np.subtract(ends[last], ends[first])
        table.add(title, *map(harness.duration, spent))
    return table


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    faiss = _faiss.load(settings.threads)
    table = harness.Table(
        "Training an index and adding the rows",
        ["Data", "Index", "Recall@10", "Turns", "Faiss", "rowfeed", "Speed-up", "Target"],
        note="rowfeed's time includes writing the file and syncing it; Faiss's does not. Recall is "
        f"that of Faiss's file and then of rowfeed's, both searched by Faiss at nprobe {NPROBE}. "
        f"The target also needs rowfeed's to be no more than {RECALL_SLACK} lower.",
    )
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for workload in filter(RACES.__contains__, settings.workloads):
            print(f"index: {workload}", file=sys.stderr)
            name, spec = RACES[workload]
            table.add(TITLES[name], spec, *compare(faiss, name, spec, folder, settings.repeats))
        if table.rows:
            yield table
        if "growth" in settings.workloads:
            yield growth(folder)
        if "retro" in settings.workloads:
            yield retro(faiss, folder)


if __name__ == "__main__":
    harness.main(__doc__, [*RACES, "growth"], run, packages=["faiss-cpu"], on_request=["retro"])
