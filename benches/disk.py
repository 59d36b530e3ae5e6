"""Lookups and scans of a 4 GiB file of 512-byte rows, when it is not in memory and when it is.

Each cold turn opens the file anew, drops it from the page cache, and then times one call.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import rowfeed

from benches import cold, harness

ROW_BYTES = cold.COLUMNS * 4
PAGE = 4096
PREAD_THREADS = 32
COUNTS = {"cold-5000": 5_000, "cold-100000": 100_000}
WARM = "warm"
SCAN = "scan"

Lookup = Callable[[np.ndarray], Any]


def header_bytes(path: Path) -> int:
    return path.stat().st_size - cold.ROWS * ROW_BYTES


def lance_folder() -> Path:
    """The same rows as a Lance data set. It is made once, and kept."""
    import lance
    import pyarrow as pa

    path = cold.FOLDER / "cold.lance"
    if not path.exists():
        schema = pa.schema({"row": pa.list_(pa.float32(), cold.COLUMNS)})

        def batch(ids: np.ndarray) -> Any:
            rows = pa.FixedSizeListArray.from_arrays(cold.rows_of(ids).ravel(), cold.COLUMNS)
            return pa.record_batch([rows], schema=schema)

        batches = map(batch, np.split(np.arange(cold.ROWS), 256))
        draft = path.with_suffix(".draft")
        lance.write_dataset(batches, draft, schema, mode="overwrite", max_rows_per_file=cold.ROWS)
        draft.rename(path)
    return path


def open_lance(path: Path) -> Lookup:
    import lance

    data = lance.dataset(path)
    data.take([0])  # reads the metadata, which it then keeps

    def take(ids: np.ndarray) -> Any:
        values = data.take(ids)["row"].combine_chunks().values
        return values.to_numpy().reshape(-1, cold.COLUMNS)

    return take


def open_pread(path: Path) -> Lookup:
    """Threads that each read their share of the rows in order, straight into the result."""
    start = header_bytes(path)

    def gather(ids: np.ndarray) -> Any:
        out = np.empty((len(ids), cold.COLUMNS), np.float32)
        with path.open("rb") as file, ThreadPoolExecutor(PREAD_THREADS) as pool:
            descriptor = file.fileno()
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)

            def read(positions: np.ndarray) -> None:
                offsets = start + ids[positions] * ROW_BYTES
                for position, offset in zip(positions.tolist(), offsets.tolist(), strict=True):
                    os.preadv(descriptor, [out[position].data], offset)

            list(pool.map(read, np.array_split(np.argsort(ids), PREAD_THREADS)))
        return out

    return gather


def open_memmap(path: Path) -> Lookup:
    rows = np.load(path, mmap_mode="r")
    return lambda ids: rows[ids]


def open_store(path: Path) -> Lookup:
    store = rowfeed.FeatureStore.open(path)
    return lambda ids: store[ids]


def cold_turn(opener: Callable[[Path], Lookup], path: Path, ids: np.ndarray) -> tuple[float, int]:
    """The seconds that one lookup takes, and the bytes that it reads."""
    lookup = opener(path)
    cold.make_cold(path)
    before = cold.bytes_read()
    start = time.perf_counter()
    rows = lookup(ids)
    seconds = time.perf_counter() - start
    read = cold.bytes_read() - before
    harness.all_equal({"the file": cold.rows_of(ids), opener.__name__: rows})
    return seconds, read


def page_bytes(path: Path, ids: np.ndarray) -> int:
    """The size of the pages that hold those rows."""
    starts = header_bytes(path) + ids * ROW_BYTES
    return len(np.union1d(starts // PAGE, (starts + ROW_BYTES - 1) // PAGE)) * PAGE


def cold_lookups(count: int, repeats: int) -> harness.Table:
    path = cold.table_file()
    contenders = {
        "`store[ids]`": (open_store, path),
        "NumPy's memmap": (open_memmap, path),
        "Lance's `take`": (open_lance, lance_folder()),
        f"{PREAD_THREADS} threads of `pread`": (open_pread, path),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    shares: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(repeats):
        ids = np.random.default_rng(turn).integers(cold.ROWS, size=count)
        for name, (opener, source) in contenders.items():
            taken, read = cold_turn(opener, source, ids)
            seconds[name].append(taken)
            shares[name].append(read / page_bytes(path, ids))

    result = harness.Table(
        f"{count:,} uniform ids from a cold file",
        ["Way", "Time", "Bytes read", "rowfeed's speed-up", "Target"],
        note="Bytes read are a multiple of the pages that hold the rows.",
    )
    ours = statistics.median(seconds["`store[ids]`"])
    for name, (opener, _) in contenders.items():
        taken = statistics.median(seconds[name])
        share = statistics.median(shares[name])
        if opener is open_store:
            cells = "", harness.verdict("at most 1.3x the pages", share <= 1.3)
        elif opener is open_memmap:
            cells = harness.speedup(taken / ours, 15 if count == 5_000 else None)
        else:
            cells = harness.speedup(taken / ours, 1)
        result.add(name, harness.duration(taken), f"{share:.2f}x", *cells)
    return result


def warm_lookups(repeats: int) -> harness.Table:
    result = harness.Table(
        "Uniform ids from a file that is in memory",
        ["Ids", "NumPy's memmap", "`store[ids]`", "Speed-up"],
    )
    path = cold.table_file()
    read_all(path)
    lookups = {"NumPy": open_memmap(path), "rowfeed": open_store(path)}
    for lookup in lookups.values():
        lookup(np.arange(0, cold.ROWS, PAGE // ROW_BYTES))  # maps every page
    for count, calls in [(64, 2000), (5_000, 50), (100_000, 3)]:
        ids = np.random.default_rng(0).integers(cold.ROWS, size=(repeats * calls + 1, count))

        def in_turn(lookup: Lookup, batches: np.ndarray = ids) -> Callable[[], Any]:
            remaining = iter(list(batches))
            return lambda: lookup(next(remaining))

        contenders = {name: in_turn(lookup) for name, lookup in lookups.items()}
        times = harness.median_times(
            contenders, check=harness.all_equal, repeats=repeats, calls=calls
        )
        ratio, _ = harness.speedup(times["NumPy"] / times["rowfeed"])
        result.add(f"{count:,}", *map(harness.duration, times.values()), ratio)
    return result


def read_all(path: Path) -> None:
    buffer = bytearray(8 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def scan(repeats: int) -> harness.Table:
    path = cold.table_file()
    contenders: dict[str, Callable[[], object]] = {
        "read": lambda: read_all(path),
        "rowfeed": lambda: rowfeed.Assigner(path),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            cold.make_cold(path)
            before = cold.bytes_read()
            start = time.perf_counter()
            contender()
            seconds[name].append(time.perf_counter() - start)
            if cold.bytes_read() - before < 0.99 * cold.ROWS * ROW_BYTES:
                raise harness.BenchmarkError(f"{name} did not read the whole file from the disk")
    plain, ours = map(statistics.median, seconds.values())
    result = harness.Table(
        "A scan of a cold file",
        ["Plain `read`", "`Assigner(path)`", "Speed-up", "Target"],
        note="An assigner reads and checks every value once, as k-means does first.",
    )
    result.add(harness.duration(plain), harness.duration(ours), *harness.speedup(plain / ours, 0.9))
    return result


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    for name, count in COUNTS.items():
        if name in settings.workloads:
            yield cold_lookups(count, settings.repeats)
    if SCAN in settings.workloads:
        yield scan(settings.repeats)
    if WARM in settings.workloads:
        yield warm_lookups(settings.repeats)


if __name__ == "__main__":
    harness.main(__doc__, [*COUNTS, SCAN, WARM], run, packages=["pylance"])
