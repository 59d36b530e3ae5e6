"""Each main operation at a usual size and at ten times that: its time and its working memory.

k-means, near-duplicates, indexes, graphs and reads from a disk have their own, in their benchmarks.
"""

import pickle
import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import rowfeed
from numpy.typing import NDArray

from benches import harness

# Ten times, and what is lost when the data outgrows a cache.
TARGET_GROWTH = 20.0
# Below this, resident memory shows the allocator more than the work.
FLOOR_BYTES = 4 << 20

Call = Callable[[], object]


def table(rows: int, width: int = 32) -> NDArray[np.float32]:
    return np.random.default_rng(0).random((rows, width), np.float32)


def sparse_ids(rows: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).permutation(rows) * 1_000_003


def gather(size: int, _folder: Path) -> Call:
    store = rowfeed.FeatureStore(table(size), ids=sparse_ids(size))
    ids = sparse_ids(size)[::-1]
    out = np.empty(store.shape, store.dtype)
    return lambda: store.gather(ids, out)


def id_map(size: int, _folder: Path) -> Call:
    rows = table(size, 1)
    ids = sparse_ids(size)
    return lambda: rowfeed.FeatureStore(rows, ids=ids)


def compress(size: int, _folder: Path) -> Call:
    rows = table(size)
    return lambda: rowfeed.FeatureStore(rows, storage="int8")


def save(size: int, folder: Path) -> Call:
    store = rowfeed.FeatureStore(table(size))
    return lambda: store.save(folder / f"{size}.safetensors")


def shards(size: int, folder: Path) -> Call:
    (folder := folder / f"{size} shards").mkdir()
    for shard in range(size):
        np.save(folder / f"part{shard}.npy", table(4))

    def share() -> object:
        tensor = rowfeed.UnifiedTensor(folder)
        return rowfeed.UnifiedTensor.from_handle(tensor.export())

    return share


def split(size: int, folder: Path) -> Call:
    tables = {"x": (table(size), np.arange(size) % 4)}
    runs = count()
    return lambda: rowfeed.split_tables(tables, folder / f"{size} rows, {next(runs)}")


def assign(size: int, _folder: Path) -> Call:
    rows = table(size)
    return lambda: rowfeed.Assigner(rows).assign(rows[:1024])


def wide(size: int, _folder: Path) -> Call:
    rows = table(20_000, size)
    return lambda: rowfeed.Assigner(rows).assign(rows[:256])


def centroids(size: int, _folder: Path) -> Call:
    rows = table(100_000)
    return lambda: rowfeed.Assigner(rows).assign(rows[:size])


def search(size: int, folder: Path) -> Call:
    rowfeed.build_index(table(50_000), "IVF256,PQ8", folder / f"{size}.index")
    index = rowfeed.Index.open(folder / f"{size}.index")
    queries = table(size)
    return lambda: index.search(queries, 10, nprobe=4)


def epoch(size: int, _folder: Path) -> Call:
    flags = np.arange(size) % 100
    return lambda: rowfeed.GroupSampler(flags, 4, world_size=8, rank=0).indices()


def scenes(size: int, _folder: Path) -> Call:
    flags = np.arange(size) // 40
    return lambda: next(iter(rowfeed.SequenceSampler(flags, 4, world_size=8, rank=0)))


def string_ids(size: int, _folder: Path) -> Call:
    rows = table(size, 1)
    ids = pyarrow.array(sparse_ids(size)).cast(pyarrow.string())
    return lambda: rowfeed.FeatureStore(rows, ids=ids).find(ids)


def select(size: int, _folder: Path) -> Call:
    store = rowfeed.FeatureStore(table(size, 1), ids=sparse_ids(size))
    kept = np.arange(size) % 3 > 0
    return lambda: store.select(kept)


def write(size: int, folder: Path) -> Call:
    block = table(1000)

    def stream() -> None:
        with rowfeed.TableWriter(folder / f"{size}.npy", "float32", [32]) as writer:
            for _ in range(size // len(block)):
                writer.append(block)

    return stream


def parquet(size: int, folder: Path) -> Call:
    column = pyarrow.FixedSizeListArray.from_arrays(table(size).ravel(), 32)
    pyarrow.parquet.write_table(pyarrow.table({"x": column}), folder / f"{size}.parquet")
    return lambda: rowfeed.UnifiedTensor(folder / f"{size}.parquet")


def pickled(size: int, _folder: Path) -> Call:
    store = rowfeed.FeatureStore(table(size), ids=sparse_ids(size))
    return lambda: pickle.loads(pickle.dumps(store))


def load(size: int, _folder: Path) -> Call:
    loader = rowfeed.Loader(rowfeed.FeatureStore(table(size)), rowfeed.GroupSampler(size, 1000))
    return lambda: sum(1 for _ in loader)


def book(size: int, _folder: Path) -> Call:
    ids = sparse_ids(size)
    return lambda: rowfeed.Book(ids % 8, ids=ids).owner(ids)


def weighted(size: int, _folder: Path) -> Call:
    weights = table(size, 1).ravel()
    return lambda: rowfeed.WeightedSampler(weights, 4).indices()


def mixture(size: int, _folder: Path) -> Call:
    flags = np.arange(size) % 100
    return lambda: rowfeed.MixtureSampler(flags, None, 4).indices()


def tokens(size: int, _folder: Path) -> Call:
    lengths = np.random.default_rng(0).integers(1, 512, size)
    return lambda: rowfeed.TokenSampler(lengths, 16_384).indices()


OPERATIONS: dict[str, tuple[str, int, Callable[[int, Path], Call]]] = {
    "gather": ("Gather {} rows by sparse id", 500_000, gather),
    "id-map": ("Map {} sparse ids", 1_000_000, id_map),
    "compress": ("Compress {} rows to int8", 300_000, compress),
    "save": ("Save {} rows", 200_000, save),
    "shards": ("Open, export and import {} shards", 1_000, shards),
    "split": ("Split {} rows in four", 100_000, split),
    "assign": ("Assign {} rows", 200_000, assign),
    "columns": ("Assign rows of {} columns", 384, wide),
    "centroids": ("Assign to {} centroids", 2_000, centroids),
    "search": ("Search for {} queries", 5_000, search),
    "epoch": ("Group epoch of {} samples", 2_000_000, epoch),
    "scenes": ("Sequence sampler of {} frames", 2_000_000, scenes),
    "string-ids": ("Map and find {} string ids", 500_000, string_ids),
    "select": ("Select from {} rows with ids", 1_000_000, select),
    "write": ("Stream {} rows to a file", 200_000, write),
    "parquet": ("Open {} rows of Parquet", 100_000, parquet),
    "pickle": ("Pickle and unpickle {} rows", 200_000, pickled),
    "load": ("A loader's epoch of {} rows", 500_000, load),
    "book": ("Make and ask a sparse book of {} ids", 500_000, book),
    "weighted": ("Weighted epoch of {} samples", 1_000_000, weighted),
    "mixture": ("Mixture epoch of {} samples", 1_000_000, mixture),
    "tokens": ("Token epoch of {} samples", 1_000_000, tokens),
}


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    results = harness.Table(
        "Ten times the size",
        ["Work", "Time", "Ten times", "Growth", "Memory", "Ten times", "Target"],
        note="Rows have 32 float32 values. Memory is what the call adds to the resident set.",
    )
    for name in settings.workloads:
        title, size, prepare = OPERATIONS[name]
        with tempfile.TemporaryDirectory() as folder:
            calls = {str(n): prepare(n, Path(folder)) for n in (size, 10 * size)}
            times = harness.median_times(
                calls, check=lambda _: None, repeats=settings.repeats
            ).values()
            few, many = map(harness.working_memory, calls.values())
        growth = max(times) / min(times)
        met = max(growth, many / max(few, FLOOR_BYTES)) < TARGET_GROWTH
        results.add(
            title.format(f"{size:,}"),
            *map(harness.duration, times),
            f"{growth:.1f}x",
            *(f"{taken / 2**20:.0f} MiB" for taken in (few, many)),
            harness.verdict(f"under {TARGET_GROWTH:g}x", met),
        )
    yield results


if __name__ == "__main__":
    harness.main(__doc__, OPERATIONS, run)
