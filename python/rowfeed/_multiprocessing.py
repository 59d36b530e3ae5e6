"""Sends tables to multiprocessing workers as handles, with their descriptors.

The descriptors keep the memory alive on the way, so the sender may drop the table at once.
"""

import os
import weakref
from multiprocessing import context, reduction
from typing import Any

from . import _standard_streams
from ._errors import StaleHandleError


class _Descriptor:
    """A descriptor on its way. It arrives as a `_Received`."""

    def __init__(self, fd: int) -> None:
        with _standard_streams.reserved():
            self.token = reduction.DupFd(fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Received, (self.token,)


class _Received:
    """Closes its descriptor once unpickling, which may give it to several tables, is over."""

    def __init__(self, token: Any) -> None:
        try:
            with _standard_streams.reserved():
                self.fd: int = token.detach()
        except (EOFError, OSError) as cause:
            message = f"the table's sender ended before the table was received ({cause})"
            raise StaleHandleError(message) from None
        weakref.finalize(self, os.close, self.fd)


# A process that is being started inherits descriptors by number, and each only once.
_inherited: weakref.WeakKeyDictionary[Any, dict[int, _Descriptor]] = weakref.WeakKeyDictionary()


def _reduce(table: Any) -> tuple[Any, ...]:
    starting = context.get_spawning_popen()
    sent = {} if starting is None else _inherited.setdefault(starting, {})
    descriptors = table.descriptors()
    sent.update({fd: _Descriptor(fd) for fd in descriptors if fd not in sent})
    arguments = (type(table), table.export(), [sent[fd] for fd in descriptors])
    return _rebuild, arguments, table.__getstate__()


def _rebuild(cls: Any, handle: bytes, received: list[_Received]) -> Any:
    return cls.from_handle(handle, descriptors=[descriptor.fd for descriptor in received])


def register(cls: type) -> None:
    """Has `multiprocessing` send objects of exactly that class by `export` and `from_handle`.

    The class needs a `__getstate__` that leaves its C handle out.
    """
    reduction.ForkingPickler.register(cls, _reduce)
