"""Finds the file that a NumPy view lies in, so that the library can read it as an extent."""

import mmap
import os
from typing import Any, NamedTuple

import numpy as np

from .._errors import Error, SystemCallError
from .tensors import Rows, open_extents

# Around a page that is touched, the kernel may map up to this much.
_MAPPED_AROUND = 2 << 20


class FileRegion(NamedTuple):
    """Bytes of a file that are mapped into this process."""

    path: str
    address: int
    size: int
    offset: int = 0  # in the file

    def extent_of(self, rows: Any) -> tuple[int, int, int] | None:
        """The offset, the count and the stride of an array's rows, if each lies whole in here."""
        if not (rows.size and rows.dtype.isnative and rows[:1].flags.c_contiguous):
            return None
        row_bytes = rows[:1].nbytes
        stride = rows.strides[0] if len(rows) > 1 else row_bytes
        start = rows.ctypes.data - self.address
        end = start + (len(rows) - 1) * stride + row_bytes
        if stride < row_bytes or start < 0 or end > self.size:
            return None
        return self.offset + start, len(rows), stride


class MappedFile:
    """A file that is mapped to find where its rows lie. It is unmapped with its last view."""

    def __init__(self, path: str) -> None:
        try:
            with open(path, "rb") as file:
                self.bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as cause:
            raise SystemCallError(f"cannot open {path}: {cause.strerror}") from None
        self.region = FileRegion(path, _address_of(self.bytes), len(self.bytes))
        self._forgotten = 0

    def skim(self) -> None:
        """From now on the disk reads only the pages that are touched."""
        self.bytes.madvise(mmap.MADV_RANDOM)

    def forget_before(self, offset: int) -> None:
        """Takes the pages that a pass has touched so far out of this process's memory."""
        start = max(self._forgotten - _MAPPED_AROUND, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        if offset > self._forgotten + _MAPPED_AROUND:
            self.bytes.madvise(mmap.MADV_DONTNEED, start, offset - start)
            self._forgotten = offset


def _address_of(mapping: mmap.mmap) -> int:
    return int(np.frombuffer(mapping, np.uint8).ctypes.data)


def region_at(address: int, size: int, offset: int = 0) -> FileRegion | None:
    """The file of exactly that mapping, unless it has been deleted or replaced, or it is none."""
    end = -(-(address + size) // mmap.PAGESIZE) * mmap.PAGESIZE
    try:
        path = os.readlink(f"/proc/self/map_files/{address:x}-{end:x}")
    except OSError:
        return None
    is_there = os.path.isfile(path) and not path.endswith(" (deleted)")
    return FileRegion(path, address, size, offset) if is_there else None


def whole_file_at(address: int, size: int) -> FileRegion | None:
    """`region_at` for a mapping whose offset is not known. One of all the file has none."""
    region = region_at(address, size)
    return region if region is not None and os.path.getsize(region.path) == size else None


def memmap_tensor(rows: object) -> Rows | None:
    """The rows of a read-only `np.memmap`, or of a view of one, as an extent of its file."""
    if not isinstance(rows, np.ndarray) or rows.flags.writeable or rows.ndim == 0:
        return None
    whole: Any = rows
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (
        isinstance(whole, np.memmap) and whole.mode == "r" and isinstance(whole.base, mmap.mmap)
    ):
        return None
    address = _address_of(whole.base)
    mapping = address, len(whole.base), whole.offset - (whole.ctypes.data - address)
    region = region_at(*mapping)
    if region is None or (extent := region.extent_of(rows)) is None:
        return None
    try:
        opened = open_extents(region.path, rows.dtype, rows.shape[1:], [extent])
    except Error:  # this process may have lost the right to open it, but can still borrow it
        return None
    # Another file may have taken its place meanwhile.
    return opened if region_at(*mapping) == region else None
