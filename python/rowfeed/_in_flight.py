"""Keeps other libraries' GPU arrays until the work that is queued on them has run.

CuPy and JAX may give an array's memory to another as soon as the last reference to it is gone.
"""

import collections
import threading

from ._library import CData, check, ffi, lib

# For each GPU and stream, its events with the arrays that wait for them, oldest first.
_waiting: dict[tuple[int, int], collections.deque[tuple[CData, object]]] = {}
# Reentrant, since a finaliser that the garbage collector runs here may gather.
_lock = threading.RLock()


def keep(arrays: object, gpu: int, stream: CData) -> None:
    """Holds `arrays` until the work that is on the stream now has run."""
    # Dropped only after the event, since freeing an array may ruin a capture.
    finished = _take_finished()
    out = ffi.new("rowfeed_event **")
    check(lib.rowfeed_event_record(gpu, stream, out))
    if out[0]:
        entry = ffi.gc(out[0], lib.rowfeed_event_free), arrays
    elif finished:  # a capture, whose own arrays are its maker's to keep
        entry = ffi.NULL, finished
    else:
        return
    with _lock:
        key = gpu, int(ffi.cast("uintptr_t", stream))
        _waiting.setdefault(key, collections.deque()).append(entry)


def release() -> None:
    """Lets go of the arrays whose work has run."""
    if _waiting:
        _take_finished()


def _take_finished() -> list[object]:
    finished: list[object] = []
    with _lock:
        for key, entries in list(_waiting.items()):
            while entries and _is_reached(entries[0][0]):
                finished.append(entries.popleft()[1])
            if not entries:
                _waiting.pop(key, None)
    return finished


def _is_reached(event: CData) -> bool:
    if not event:
        return True
    reached = ffi.new("int32_t *")
    check(lib.rowfeed_event_query(event, reached))
    return bool(reached[0])
