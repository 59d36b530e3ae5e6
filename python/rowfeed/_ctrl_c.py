"""Ctrl-C during a collective call, which must reach all ranks at the same point.

Inside `shielded`, the handler of SIGINT only notes the signal. The program's own handler runs when
the library asks whether to stop, when an engine has waited too long, or when the block ends.
"""

import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from . import _library

# The seconds for which a waiting rank holds Ctrl-C back, in the hope that the others arrive and
# the call ends in order. src/comm/nccl/deadline.rs has the same for NCCL.
_DELAY_SECONDS = 3.0
# A collective that may be left has to work on copies, since the engine goes on using its buffers.
# That is done up to this size. Ranks meet in a short message before each long one.
COPIED_BYTES = 256 << 10


class _CtrlC:
    """Stands in for the program's handler of SIGINT, and runs that only where it is safe."""

    def __init__(self) -> None:
        self.handler: Any = None
        self.pending = False

    def __call__(self, _number: int, _frame: object) -> None:
        self.pending = True

    def deliver(self, _context: object = None) -> int:
        if self.pending:
            self.pending = False
            self.handler(signal.SIGINT, sys._getframe())
        return 0


_ctrl_c = _CtrlC()
_deliver_ctrl_c = _library.callback("int32_t(void *)", _ctrl_c.deliver)


_sigaction = ctypes.PyDLL(None).sigaction
_SIGACTION_BYTES = 256  # more than a `struct sigaction` has


def _set_python_handler(handler: Any) -> None:
    """Sets what Python calls on SIGINT. `signal.signal` alone would also reset what the kernel
    calls, which native code may have set, and its flags."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(signal.SIGINT, None, action)
    try:
        signal.signal(signal.SIGINT, handler)
    finally:
        _sigaction(signal.SIGINT, action, None)


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Holds Ctrl-C back until the library asks for it, or the block ends.

    Raised inside an engine's Python code, it would leave the other ranks halfway through a
    collective. Where the library asks, it cancels the call on all ranks.
    """
    handler = signal.getsignal(signal.SIGINT)
    main = threading.current_thread() is threading.main_thread()
    if not main or handler is _ctrl_c or not callable(handler):
        yield
        return
    _ctrl_c.handler = handler
    try:
        _set_python_handler(_ctrl_c)
        with _library.interruptible(_deliver_ctrl_c):
            yield
    finally:
        if signal.getsignal(signal.SIGINT) is _ctrl_c:  # a callback may have set another
            _set_python_handler(handler)
        _ctrl_c.deliver()


def deliver_if_overdue(waited: float) -> None:
    """For an engine that can leave its collective: runs a Ctrl-C that is overdue."""
    if waited >= _DELAY_SECONDS and threading.current_thread() is threading.main_thread():
        _ctrl_c.deliver()
