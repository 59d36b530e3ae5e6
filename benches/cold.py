"""A 4 GiB table file, and ways to drop it from memory, for the benchmarks of the disk."""

import os
import re
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("ROWFEED_BENCH_DATA", Path(__file__).parents[1] / "target/bench-data"))
ROWS = 1 << 23
COLUMNS = 128


def rows_of(ids: np.ndarray) -> np.ndarray:
    """What the file holds in those rows: float32 in [1, 2), which say where they are."""
    positions = ids.astype(np.uint32)[:, None] * np.uint32(131) + np.arange(COLUMNS, dtype="uint32")
    bits = positions & np.uint32(0x7FFFFF) | np.uint32(0x3F800000)
    return np.asarray(bits.view(np.float32))


def table_file() -> Path:
    """A .npy file of `ROWS` rows of 512 bytes. It is made once, and kept."""
    path = FOLDER / "cold.npy"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp")
        with draft.open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (ROWS, COLUMNS)}
            np.lib.format.write_array_header_1_0(file, header)
            for ids in np.split(np.arange(ROWS), 256):
                file.write(rows_of(ids).data)
        draft.rename(path)
    return path


def make_cold(path: Path) -> None:
    """Drops a file, or a folder's files, from the page cache. Pages that are mapped stay."""
    for one in path.rglob("*") if path.is_dir() else [path]:
        if one.is_file():
            with one.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read() -> int:
    """What this process has had read from disks so far."""
    return int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])
