"""A serialized table as a list of bytes objects, since old pickle protocols cap each at 4 GiB.

The library writes and reads the table through callbacks, which append to that list or take from it.
"""

import collections
from collections.abc import Callable, Sequence

from ._errors import FormatError
from ._library import CData, call, callback, create, ffi


def _append(pieces: CData, data: CData, size: int) -> int:
    ffi.from_handle(pieces).append(ffi.buffer(data, size)[:])
    return 0


def _take(pieces: CData, data: CData, size: int) -> int:
    left = ffi.from_handle(pieces)
    target = memoryview(ffi.buffer(data, size))
    while target:
        if not left:
            raise FormatError("the pickled table is cut short")
        piece = left.popleft()
        count = min(len(piece), len(target))
        target[:count] = piece[:count]
        target = target[count:]
        if count < len(piece):
            left.appendleft(piece[count:])
    return 0


_APPEND = callback("rowfeed_write_callback", _append)
_TAKE = callback("rowfeed_read_callback", _take)


def write(serialize: Callable[..., int], table: CData) -> list[bytes]:
    pieces: list[bytes] = []
    call(serialize, table, _APPEND, ffi.new_handle(pieces))
    return pieces


def read(kind: str, deserialize: Callable[..., int], pieces: Sequence[bytes]) -> CData:
    left = collections.deque(memoryview(piece) for piece in pieces)
    return create(kind, deserialize, _TAKE, ffi.new_handle(left))
