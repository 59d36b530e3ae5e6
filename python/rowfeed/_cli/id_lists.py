"""Lists of ids as files: .npy, text with one id a line, or Parquet with a column named id.

Ids are a vector of int64, or of `str` objects.
"""

import os
from typing import BinaryIO

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError
from .files import Output

# Lines of text that are put together at a time.
_BLOCK = 1 << 16


def _ending(path: str) -> str:
    return os.path.splitext(path)[1].lower() or ".npy"


def check(flag: str, path: str, ids: Array | None) -> None:
    """Fails now if the file could not hold any of these ids. None stands for row numbers."""
    ending = _ending(path)
    if ending not in _WRITERS:
        raise ArgumentError(f"{flag} is {path}, but must end with {' or '.join(_WRITERS)}")
    if ending == ".parquet":
        try:
            import pyarrow.parquet  # noqa: F401
        except ImportError:
            raise ArgumentError(f"{flag} {path} needs PyArrow; install rowfeed[arrow]") from None
    elif ids is not None and ids.dtype.hasobject:
        for one in ids:
            # NumPy drops a NUL at the end of a string.
            if one.endswith("\0") if ending == ".npy" else "\n" in one or "\r" in one:
                raise ArgumentError(
                    f"{flag} is {path}, but a {ending} file cannot hold the id {one!r}; end the "
                    "name with .parquet"
                )


def output(path: str, ids: Array) -> Output:
    """What `files.save` takes, for a path that has passed `check`."""
    return Output(path, ids, write=_WRITERS[_ending(path)])


def _write_npy(file: BinaryIO, ids: Array) -> None:
    np.save(file, ids.astype(str) if ids.dtype.hasobject else ids)


def _write_text(file: BinaryIO, ids: Array) -> None:
    for start in range(0, len(ids), _BLOCK):
        file.write("".join(f"{one}\n" for one in ids[start : start + _BLOCK].tolist()).encode())


def _write_parquet(file: BinaryIO, ids: Array) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    column = pa.array(ids, pa.string() if ids.dtype.hasobject else pa.int64())
    pq.write_table(pa.table({"id": column}), file)


_WRITERS = {".npy": _write_npy, ".txt": _write_text, ".parquet": _write_parquet}
