"""An index of raw embeddings: cosine against the inner product, appending, and reranking."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rowfeed
from numpy.typing import NDArray

from benches import _faiss, cold, datasets, harness
from benches.datasets import Rows

Ids = NDArray[np.int64]

K = 10
QUERIES = 500
COLD_QUERIES = 20
NPROBE = 16
# Few, since training is not what is timed.
TRAINING_ROWS = 9000
HALVES = "IVF256,SQfp16"
CODES = "IVF256,PQ48np"
# More than rounding explains.
RECALL_SLACK = 0.002


class Corpus:
    """Token embeddings, the queries that are held out of them, and their indexes."""

    def __init__(self, folder: Path) -> None:
        data = datasets.load("tokens")
        data = data[np.random.RandomState(0).permutation(len(data))]
        self.queries = data[:QUERIES]
        self.rows = data[QUERIES:]
        self.folder = folder

    def index(self, spec: str, count: int, metric: str = "cosine") -> Path:
        """The file of the first `count` rows. Each spec and metric is trained once."""
        empty = self.folder / f"{spec} {metric}"
        if not empty.exists():
            work = self.folder / f"{empty.name} work"
            builder = rowfeed.IndexBuilder(spec, self.rows.shape[1], work, metric=metric)
            builder.train(self.rows[:TRAINING_ROWS])
            builder.write(empty)
        path = self.folder / f"{empty.name} {count}"
        if not path.exists():
            shutil.copy(empty, path)
            rowfeed.add_to_index(path, self.rows[:count])
        return path

    def neighbours(self, count: int) -> Ids:
        """Each query's best among the first `count` rows, by NumPy's cosine."""
        rows = self.rows[:count]
        scores = self.queries @ rows.T / np.linalg.norm(rows, axis=1)
        return np.argpartition(scores, -K, axis=1)[:, -K:].copy()


def recall(ids: Ids, exact: Ids) -> float:
    return float((ids[:, :, None] == exact[: len(ids), None]).any(axis=1).mean())


def ensure_as_good(exact: Ids, results: Mapping[str, Any]) -> None:
    recalls = {name: recall(ids, exact) for name, (_, ids) in results.items()}
    if recalls["rowfeed"] < max(recalls.values()) - RECALL_SLACK:
        raise harness.BenchmarkError(f"the recalls differ: {recalls}")


def rates(seconds: Mapping[str, float], queries: int) -> list[str]:
    """The cells of the peer's and rowfeed's queries per second, and of the speed-up."""
    peer, ours = seconds.values()
    return [f"{queries / peer:,.0f}", f"{queries / ours:,.0f}", harness.speedup(peer / ours)[0]]


def read_by_faiss(faiss: Any, path: Path) -> Any:
    index = faiss.read_index(str(path))
    if (lists := faiss.try_extract_index_ivf(index)) is not None:
        lists.nprobe = NPROBE
    return index


def cosine(faiss: Any, corpus: Corpus, repeats: int) -> harness.Table:
    table = harness.Table(
        "Cosine neighbours of raw token embeddings, in queries per second",
        ["Index", "Metric", "Recall@10", "Faiss", "rowfeed", "Speed-up"],
        note=f"Both search one file of {len(corpus.rows):,} rows, with nprobe {NPROBE}. Recall is "
        "rowfeed's, against NumPy's cosine.",
    )
    exact = corpus.neighbours(len(corpus.rows))
    for spec, metric in [("Flat", "ip"), ("Flat", "cosine"), (HALVES, "ip"), (HALVES, "cosine")]:
        path = corpus.index(spec, len(corpus.rows), metric)
        ours = partial(rowfeed.Index.open(path).search, corpus.queries, K, nprobe=NPROBE)
        theirs = partial(read_by_faiss(faiss, path).search, corpus.queries, K)
        seconds = harness.median_times(
            {"Faiss": theirs, "rowfeed": ours},
            check=partial(ensure_as_good, exact),
            repeats=repeats,
        )
        table.add(f"`{spec}`", metric, f"{recall(ours()[1], exact):.3f}", *rates(seconds, QUERIES))
    return table


def add_with_faiss(faiss: Any, path: Path, rows: Rows) -> int:
    index = faiss.read_index(str(path))
    index.add(rows)
    draft = path.with_name("draft")
    faiss.write_index(index, str(draft))
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    draft.replace(path)
    return int(index.ntotal)


def restore(original: Path, path: Path) -> None:
    """Both writers replace the file and leave its bytes alone, so a link is as good as a copy."""
    path.unlink(missing_ok=True)
    path.hardlink_to(original)


def add(faiss: Any, corpus: Corpus, repeats: int) -> harness.Table:
    table = harness.Table(
        f"Appending to a cosine `{HALVES}` file",
        ["Rows before", "Added", "Faiss", "rowfeed", "Speed-up"],
        note="Faiss reads the file, adds, writes another, syncs it and renames it, so that a kill "
        "loses nothing with either.",
    )
    for before, added in [(9000, 900), (90_000, 900), (90_000, 9000)]:
        original = corpus.index(HALVES, before)
        rows = corpus.rows[before : before + added]
        paths = [corpus.folder / "theirs", corpus.folder / "ours"]

        def restore_both(original: Path = original, paths: list[Path] = paths) -> None:
            for path in paths:
                restore(original, path)

        restore_both()
        seconds = harness.median_times(
            {
                "Faiss": partial(add_with_faiss, faiss, paths[0], rows),
                "rowfeed": partial(rowfeed.add_to_index, paths[1], rows),
            },
            check=harness.all_equal,
            repeats=repeats,
            before=restore_both,
        )
        speedup = harness.speedup(seconds["Faiss"] / seconds["rowfeed"])[0]
        table.add(f"{before:,}", f"{added:,}", *map(harness.duration, seconds.values()), speedup)
    return table


def rerank(faiss: Any, corpus: Corpus, repeats: int) -> harness.Table:
    table = harness.Table(
        f"Reranking a cosine `{CODES}` index, in queries per second",
        ["Rows", "Candidates", "Recall@10 before, after", "Faiss", "rowfeed", "Speed-up"],
        note=f"Both search one file, with nprobe {NPROBE}. Faiss's `IndexRefine` has its own copy "
        "of the rows at length one, and rowfeed reads the raw ones.",
    )
    for count, candidates in [(9000, 100), (90_000, 100), (90_000, 1000)]:
        rows = corpus.rows[:count]
        exact = corpus.neighbours(count)
        path = corpus.index(CODES, count)
        # IndexRefine passes the queries to both indexes as they are.
        unit_rows = faiss.IndexFlatIP(rows.shape[1])
        unit_rows.add(rows / np.linalg.norm(rows, axis=1, keepdims=True))
        theirs = faiss.IndexRefine(read_by_faiss(faiss, path), unit_rows)
        theirs.k_factor = candidates // K
        plain = partial(rowfeed.Index.open(path).search, corpus.queries, K, nprobe=NPROBE)
        ours = partial(plain, rerank=rows, candidates=candidates)
        seconds = harness.median_times(
            {"Faiss": partial(theirs.search, corpus.queries, K), "rowfeed": ours},
            check=partial(ensure_as_good, exact),
            repeats=repeats,
        )
        recalls = f"{recall(plain()[1], exact):.3f}, {recall(ours()[1], exact):.3f}"
        table.add(f"{count:,}", f"{candidates:,}", recalls, *rates(seconds, QUERIES))
    return table


def rerank_by_memmap(index: Any, path: Path, queries: Rows) -> tuple[None, Ids]:
    candidates = index.search(queries, 100)[1]
    rows = np.load(path, mmap_mode="r")[candidates]
    scores = np.einsum("qd,qcd->qc", queries, rows) / np.linalg.norm(rows, axis=2)
    return None, np.take_along_axis(candidates, np.argsort(-scores)[:, :K], axis=1)


def rerank_by_file(index: rowfeed.Index, path: Path, queries: Rows) -> Any:
    return index.search(queries, K, nprobe=NPROBE, rerank=path)


def disk(faiss: Any, corpus: Corpus, repeats: int) -> harness.Table:
    table = harness.Table(
        "Reranking by a file that is not in memory, in queries per second",
        ["Rows", "Faiss and `np.memmap`", "rowfeed", "Speed-up"],
        note=f"{COLD_QUERIES} queries with 100 candidates each. Opening the file is timed too.",
    )
    queries = corpus.queries[:COLD_QUERIES]
    for count in [9000, 90_000]:
        rows = corpus.folder / f"{count}.npy"
        np.save(rows, corpus.rows[:count])
        path = corpus.index(CODES, count)
        seconds = harness.median_times(
            {
                "Faiss": partial(rerank_by_memmap, read_by_faiss(faiss, path), rows, queries),
                "rowfeed": partial(rerank_by_file, rowfeed.Index.open(path), rows, queries),
            },
            check=partial(ensure_as_good, corpus.neighbours(count)),
            repeats=repeats,
            before=partial(cold.make_cold, rows),
        )
        table.add(f"{count:,}", *rates(seconds, COLD_QUERIES))
    return table


WORKLOADS = {"cosine": cosine, "add": add, "rerank": rerank, "disk": disk}


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    faiss = _faiss.load(settings.threads)
    cold.FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cold.FOLDER) as folder:
        corpus = Corpus(Path(folder))
        for name in settings.workloads:
            yield WORKLOADS[name](faiss, corpus, settings.repeats)


if __name__ == "__main__":
    harness.main(__doc__, WORKLOADS, run, packages=["faiss-cpu"])
