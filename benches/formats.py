"""Data as people hold it: Parquet, Arrow, Hugging Face and PyTorch files, floats and string ids."""

import collections
import functools
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import rowfeed
import torch
from pyarrow import parquet

from benches import cold, harness

WIDTH = 384
MIB = 1 << 20
PARQUET_ROWS = 700_000
PARQUET_SHARDS = 4
LARGE_ROWS = 1_400_000
DATASET_ROWS = 200_000
STRING_IDS = 1_000_000
Contenders = dict[str, Callable[[], Any]]


def embeddings(count: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)


def as_arrow(rows: Any) -> Any:
    vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), WIDTH)
    return pa.table({"id": np.arange(len(rows)), "embedding": vectors})


def memory_in_a_new_process(call: Callable[[], object]) -> int:
    """There the allocators hold no freed memory for `call` to reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(harness.working_memory, call).result()


def read_with_pyarrow(folder: Path, threads: int) -> Any:
    pa.set_cpu_count(threads)
    return parquet.read_table(folder, columns=["embedding"])


def read_with_rowfeed(folder: Path, threads: int) -> Any:
    rowfeed.set_threads(threads)
    return rowfeed.FeatureStore.open(folder)


def same_rows(tables: Any) -> None:
    values = tables["PyArrow"].column(0).combine_chunks().flatten().to_numpy()
    harness.all_equal({"PyArrow": values.reshape(-1, WIDTH), "rowfeed": tables["rowfeed"]})


def open_parquet(folder: Path, settings: harness.Settings) -> harness.Table:
    size = PARQUET_ROWS * WIDTH * 4
    result = harness.Table(
        "Opening Parquet",
        ["", "PyArrow's `read_table`", "rowfeed", "Ratio", "Target"],
        note=f"{PARQUET_ROWS:,} x {WIDTH} float32, which is {size / MIB:,.0f} MiB, in "
        f"{PARQUET_SHARDS} warm files with PyArrow's default settings. The ratio of memory is to "
        "the table's size.",
    )
    for shard in range(PARQUET_SHARDS):
        rows = embeddings(PARQUET_ROWS // PARQUET_SHARDS, shard)
        parquet.write_table(as_arrow(rows), folder / f"part-{shard}.parquet")
    readers = {
        "PyArrow": functools.partial(read_with_pyarrow, folder, settings.threads),
        "rowfeed": functools.partial(read_with_rowfeed, folder, settings.threads),
    }
    seconds = harness.median_times(readers, check=same_rows, repeats=settings.repeats)
    ratio = seconds["rowfeed"] / seconds["PyArrow"]
    verdict = harness.verdict("at most 1.1x", ratio <= 1.1)
    result.add("Time", *map(harness.duration, seconds.values()), f"{ratio:.2f}x", verdict)
    peaks = [memory_in_a_new_process(reader) for reader in readers.values()]
    ratio = peaks[-1] / size
    verdict = harness.verdict("at most 1.15x", ratio <= 1.15)
    result.add("Memory", *(f"{peak / MIB:,.0f} MiB" for peak in peaks), f"{ratio:.2f}x", verdict)
    return result


def open_and_export(path: Path) -> Any:
    store = rowfeed.FeatureStore.open(path)
    store.export()
    return store


def open_in_place(folder: Path, settings: harness.Settings) -> harness.Table:
    result = harness.Table(
        "Opening and exporting a 2 GiB file",
        ["File", "Time", "Memory", "Target"],
        note="Memory is what the two calls add to the resident set of a new process.",
    )
    rows = embeddings(LARGE_ROWS)
    table = as_arrow(rows)
    with pa.ipc.new_file(folder / "rows.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)
    torch.save(torch.from_numpy(rows), folder / "rows.pt")
    files = {"Arrow, in batches of 1,000 rows": "rows.arrow", "`torch.save`": "rows.pt"}
    for label, name in files.items():
        call = functools.partial(open_and_export, folder / name)
        seconds = harness.median_times(
            {label: call},
            check=lambda stores: harness.all_equal({"NumPy": rows, **stores}),
            repeats=settings.repeats,
        )
        mib = memory_in_a_new_process(call) / MIB
        verdict = harness.verdict("under 50 MiB", mib < 50)
        result.add(label, harness.duration(seconds[label]), f"{mib:.1f} MiB", verdict)
    return result


def race(
    result: harness.Table,
    cells: list[str],
    contenders: Contenders,
    target: float,
    settings: harness.Settings,
) -> None:
    """Adds a row for a peer and rowfeed, in that order."""
    seconds = harness.median_times(contenders, check=harness.all_equal, repeats=settings.repeats)
    peer, ours = seconds.values()
    times = map(harness.duration, (peer, ours))
    result.add(*cells, *times, *harness.speedup(peer / ours, target))


def in_batches(look_up: Callable[[Any], Any], batches: Any) -> Callable[[], Any]:
    """A loop that looks each batch up and drops it. It gives the last."""
    return lambda: collections.deque(map(look_up, batches), maxlen=1)[0]


def embeddings_of(dataset: Any, ids: Any) -> Any:
    return dataset[ids]["embedding"]


def hugging_face(folder: Path, settings: harness.Settings) -> harness.Table:
    import datasets

    result = harness.Table(
        "Lookups in a Hugging Face folder",
        ["Batch", '`with_format("numpy")[ids]`', "`store[ids]`", "Speed-up", "Target"],
        note=f"{DATASET_ROWS:,} x {WIDTH} float32 from `save_to_disk`, warm. The data set has only "
        "that column. A time is for 50,000 uniform ids.",
    )
    datasets.disable_progress_bars()
    table = as_arrow(embeddings(DATASET_ROWS)).select(["embedding"])
    datasets.Dataset(table).save_to_disk(folder)
    dataset = datasets.load_from_disk(folder).with_format("numpy")
    store = rowfeed.FeatureStore.open(folder)
    for size in (1000, 25_000):
        batches = np.random.default_rng(size).integers(DATASET_ROWS, size=(50_000 // size, size))
        contenders: Contenders = {
            "datasets": in_batches(functools.partial(embeddings_of, dataset), batches),
            "rowfeed": in_batches(store.__getitem__, batches),
        }
        race(result, [f"{size:,}"], contenders, 20, settings)
    return result


def widened(table: Any, ids: Any) -> Any:
    return table.index_select(0, ids).float()


def convert(_folder: Path, settings: harness.Settings) -> harness.Table:
    result = harness.Table(
        "Gathering float16 rows as float32",
        ["Row", "Batch", "`index_select` and `.float()`", "`gather(dtype=)`", "Speed-up", "Target"],
        note="A time is for 250,000 uniform ids in a 1 GiB table, which the store borrows. Both "
        "make a new output for each batch.",
    )
    for width in (128, 768):
        table = torch.randn((1 << 29) // width, width, dtype=torch.float16)
        store = rowfeed.FeatureStore(table)
        gather = functools.partial(store.gather, dtype=torch.float32)
        for size in (5000, 250_000):
            batches = torch.randint(len(table), (250_000 // size, size))
            contenders: Contenders = {
                "PyTorch": in_batches(functools.partial(widened, table), batches),
                "rowfeed": in_batches(gather, batches),
            }
            race(result, [f"{width} f16", f"{size:,}"], contenders, 2, settings)
    return result


def string_ids(_folder: Path, settings: harness.Settings) -> harness.Table:
    result = harness.Table(
        "Looking up a million string ids",
        ["Ids come as", "A dict", "`store.find`", "Speed-up", "Target"],
        note="From shuffled ids of 19 characters to an array of row numbers. The dict is always "
        "given a list, whose strings have their hashes already.",
    )
    numbers = np.random.default_rng(0).permutation(STRING_IDS)
    names = [f"corpus/doc-{row:08}" for row in range(STRING_IDS)]
    wanted = [f"corpus/doc-{row:08}" for row in numbers]
    rows_by_id = {name: row for row, name in enumerate(names)}
    store = rowfeed.FeatureStore(np.zeros(STRING_IDS, np.float32), ids=names)
    for label, ids in {"A list": wanted, "An Arrow array": pa.array(wanted)}.items():
        contenders: Contenders = {
            "dict": lambda: np.fromiter(map(rows_by_id.__getitem__, wanted), np.int64, STRING_IDS),
            "rowfeed": functools.partial(store.find, ids),
        }
        race(result, [label], contenders, 3, settings)
    return result


WORKLOADS = {
    "parquet": open_parquet,
    "in-place": open_in_place,
    "hugging-face": hugging_face,
    "convert": convert,
    "strings": string_ids,
}


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    torch.set_num_threads(settings.threads)
    cold.FOLDER.mkdir(parents=True, exist_ok=True)
    for name in settings.workloads:
        with tempfile.TemporaryDirectory(dir=cold.FOLDER) as folder:
            yield WORKLOADS[name](Path(folder), settings)


if __name__ == "__main__":
    harness.main(__doc__, WORKLOADS, run, packages=["datasets", "pyarrow", "torch"])
