"""The array that a fetch fills.

PyTorch moves a tensor's memory on `share_memory_()`, or on sending it to a worker, and frees the
old. That may happen at any time between the start of a fetch and its end.
"""

import collections
import ctypes
import itertools
import operator
from typing import Any

from . import _arrays, _cuda
from ._arrays import Array, View
from ._library import CData, call, check, lib

_LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2
# A copy of this many bytes holds the GIL for about a millisecond.
_PIECE_BYTES = 4 << 20
# A shorter run takes as long to copy as one of this size.
_LEAST_RUN_BYTES = 2048
_copy_with_gil = ctypes.PYFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
)(("memmove", ctypes.CDLL(None)))


class FetchOutput:
    """`array` is the caller's if it is `given`, and otherwise nobody else has it yet."""

    def __init__(self, array: Array, given: bool, stream: Any) -> None:
        self.array = array
        self._view = (_arrays.output if given else View)(array, "out", stream)
        self._stream = stream  # kept alive
        number = _cuda.stream_number(stream, self._view.gpu)
        # Another thread may do the gather. The legacy stream is in order with every thread's own.
        self._stream_number = _LEGACY_STREAM if number == _PER_THREAD_STREAM else number
        self._queue = _cuda.stream_handle(self._stream_number, None)
        self._given_tensor = given and _arrays.is_torch(array)
        # What the background thread has copied, and to which address.
        self._copied: tuple[Array, int] | None = None

    def check(self, fetch: CData) -> None:
        """Fails if the array cannot take the fetch's rows."""
        check(lib.rowfeed_fetch_check_output(fetch, self._view.pointer, self._queue))

    def fill(self, fetch: CData, in_background: bool) -> None:
        if not self._given_tensor:
            self._read(fetch, self._view)
            return
        tensor = self.array.detach()
        view = View(tensor, "out", self._stream)
        if not in_background or not _arrays.can_move(tensor) or tensor.numel() == 0:
            self._read(fetch, view)
            return
        check(lib.rowfeed_fetch_check_output(fetch, view.pointer, self._queue))
        rows = _arrays.empty(view.shape, str(tensor.dtype).removeprefix("torch."), True)
        self._read(fetch, View(rows, "out"))
        self._copied = rows, tensor.data_ptr()
        _copy_while_movable(rows, tensor)

    def _read(self, fetch: CData, target: View) -> None:
        call(lib.rowfeed_fetch_read, fetch, target.pointer, self._queue)
        if (gpu := target.gpu) is not None:
            _arrays.keep_until_done([target], gpu, self._stream_number)

    def rows(self) -> Array:
        """The filled array."""
        if (copied := self._copied) is not None:
            rows, address = copied
            # A move that was under way may have taken the contents from before the copy.
            if self.array.data_ptr() != address:
                self.array.detach().copy_(rows)
            self._copied = None
        return self.array


def _copy_while_movable(source: Array, target: Array) -> None:
    """PyTorch frees the old memory only while it holds the GIL. So each address is taken and used
    within one call of `deque`, in which no bytecode runs that could give the GIL away."""
    offsets, size = _runs(target)
    step = max(_PIECE_BYTES // max(size, _LEAST_RUN_BYTES), 1)
    for first in range(0, len(offsets), step):
        for skipped in range(0, size, _PIECE_BYTES):
            places = [offset + skipped for offset in offsets[first : first + step]]
            starts = map(type(target).data_ptr, itertools.repeat(target))
            sources = itertools.count(source.data_ptr() + first * size + skipped, size)
            sizes = itertools.repeat(min(size - skipped, _PIECE_BYTES))
            collections.deque(
                map(_copy_with_gil, map(operator.add, places, starts), sources, sizes), 0
            )


def _runs(tensor: Array) -> tuple[range, int]:
    """Where each contiguous run of an output starts, and its bytes. They are evenly spaced."""
    size = tensor.element_size()
    for length, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        stride *= tensor.element_size()
        if length > 1 and stride != size:
            count = tensor.numel() * tensor.element_size() // size
            return range(0, count * stride, stride), size
        size *= length
    return range(1), size
