"""Calling the C library: statuses, callbacks, Ctrl-C, handles and scalar arguments.

Each C function returns a status, which `check` turns into an exception. `call` also lets Ctrl-C
stop the function. `create`, `result` and `listed` wrap the three ways in which one gives an output.
An exception in a callback is kept until the C function has returned, and is then raised.
"""

import contextlib
import functools
import logging
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from ._errors import BY_STATUS, ArgumentError, DTypeError, Error
from ._native import ffi as ffi
from ._native import lib as lib

CData: TypeAlias = Any
Path: TypeAlias = "str | bytes | os.PathLike[str] | os.PathLike[bytes]"

__version__: str = ffi.string(lib.rowfeed_version()).decode()

# Without a handler of its own, a library's warnings would be printed.
_logger = logging.getLogger("rowfeed")
_logger.addHandler(logging.NullHandler())


class _ThreadState(threading.local):
    raised: BaseException | None = None  # by a callback, during the call that is running
    interruptible = False


_thread = _ThreadState()


def _hold(_type: object, exception: BaseException, _traceback: object) -> None:
    _thread.raised = exception


def callback(signature: str, function: Callable[..., int], error: int = 1) -> CData:
    """A C callback. If it raises, C sees `error`, and the call that ran it raises the exception."""
    return ffi.callback(signature, function, error=error, onerror=_hold)


def handle_address(handle: CData) -> int:
    """A C handle as a `c_pointer`. It is valid in this process while its Python object lives."""
    return int(ffi.cast("uintptr_t", handle))


def check(status: int) -> None:
    """Raises the exception for a status. After a success, it logs the call's fallbacks."""
    if status:
        if _thread.raised is not None:
            try:
                raise _thread.raised
            finally:
                _thread.raised = None
        raise BY_STATUS.get(status, Error)(ffi.string(lib.rowfeed_last_error()).decode())
    # A log callback would need the GIL on an extension's threads, whose maker may be holding it.
    while message := lib.rowfeed_next_log_message():
        _logger.warning("%s", ffi.string(message).decode())


# Running any Python code runs the pending signal handlers, and Ctrl-C's raises.
_run_signal_handlers = callback("int32_t(void *)", lambda _context: 0)


def call(function: Callable[..., int], *arguments: object) -> None:
    """Makes a call that may be long, so that Ctrl-C stops it."""
    if _thread.interruptible or threading.current_thread() is not threading.main_thread():
        return check(function(*arguments))
    try:
        _thread.interruptible = True
        lib.rowfeed_set_interrupt(_run_signal_handlers, ffi.NULL)
        return check(function(*arguments))
    finally:
        _thread.interruptible = False
        lib.rowfeed_set_interrupt(ffi.NULL, ffi.NULL)


@contextlib.contextmanager
def interruptible(should_stop: CData) -> Iterator[None]:
    """Makes the calls in the block ask this callback, in place of the one that `call` sets."""
    outer = _thread.interruptible
    try:
        _thread.interruptible = True
        lib.rowfeed_set_interrupt(should_stop, ffi.NULL)
        yield
    finally:
        _thread.interruptible = outer
        lib.rowfeed_set_interrupt(_run_signal_handlers if outer else ffi.NULL, ffi.NULL)


def create(kind: str, function: Callable[..., int], *arguments: object) -> CData:
    """Calls a function whose last argument gets a new `rowfeed_<kind>`, which is freed with it."""
    out = ffi.new(f"rowfeed_{kind} **")
    try:
        call(function, *arguments, out)
    finally:  # Ctrl-C may come just after a success
        handle = ffi.gc(out[0], getattr(lib, f"rowfeed_{kind}_free"))
    return handle


def owned(make: Callable[..., int], arguments: Sequence[object], kind: str, uses: object) -> CData:
    """A new `rowfeed_<kind>`. What it `uses` outlives it."""
    out = ffi.new(f"rowfeed_{kind} **")
    # Not a lambda: Ctrl-C in a destructor's Python code is lost, and so is the rest of that code.
    free = functools.partial(getattr(lib, f"rowfeed_{kind}_free"))
    vars(free)["uses"] = uses
    try:
        call(make, *arguments, out)
    finally:  # Ctrl-C may come just after a success
        handle = ffi.gc(out[0], free)
    return handle


def options(kind: str) -> CData:
    """A `rowfeed_<kind>_options` with the defaults. It does not keep alive what it points to."""
    struct = ffi.new(f"rowfeed_{kind}_options *")
    check(getattr(lib, f"rowfeed_{kind}_options_init")(struct, ffi.sizeof(struct[0])))
    return struct


def result(kind: str, function: Callable[..., int], *arguments: object) -> CData:
    """Calls a function whose last argument is a `rowfeed_<kind>` struct for it to fill."""
    struct = ffi.new(f"rowfeed_{kind} *")
    struct.struct_size = ffi.sizeof(struct[0])
    check(function(*arguments, struct))
    return struct


def listed(ctype: str, function: Callable[..., int], *arguments: object) -> CData:
    """Calls a function whose last arguments are a buffer, its capacity and the length needed."""
    length = ffi.new("size_t *")
    call(function, *arguments, ffi.NULL, 0, length)
    values = ffi.new(f"{ctype}[]", length[0])
    call(function, *arguments, values, length[0], length)
    return values


def listed_texts(function: Callable[..., int], *arguments: object) -> list[str]:
    """`listed` for names or paths, each of which ends with a NUL."""
    texts = bytes(ffi.buffer(listed("char", function, *arguments)))
    return list(map(os.fsdecode, texts.split(b"\0")[:-1]))


def shown(value: object) -> str:
    """An argument as a message quotes it. A handle may hold its job's token, so none is shown."""
    text = repr(value)
    return "an IPC handle" if "RFH\\x" in text else text


def integer(value: Any, name: str, bits: int = 64) -> int:
    """An argument as a signed integer that fits its C type."""
    try:
        number = operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} is {shown(value)}, but must be an integer") from None
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise ArgumentError(f"{name} is {number}, which does not fit {bits} bits")
    return number


def lengths_of(value: Any, name: str) -> list[int]:
    """An argument that is a shape, or one length."""
    try:
        lengths = list(value)
    except TypeError:
        lengths = [value]
    return [integer(length, name) for length in lengths]


def is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def text(value: Path, name: str) -> bytes:
    """A path or a name as a C string."""
    if not is_path(value):
        raise DTypeError(f"{name} is a {type(value).__name__}, but must be a string or a path")
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise ArgumentError(f"{name} is {shown(value)}, which has a NUL character in it")
    return encoded


def set_threads(n: int) -> None:
    """Sets how many threads a call may use; 0 restores the default. No result depends on it."""
    check(lib.rowfeed_set_threads(integer(n, "threads", 32)))


@contextlib.contextmanager
def thread_limit(n: int) -> Iterator[None]:
    """Caps the threads of this thread's calls inside a `with` block. Other threads keep theirs."""
    previous = ffi.new("int32_t *")
    check(lib.rowfeed_limit_threads(integer(n, "threads", 32), previous))
    try:
        yield
    finally:
        check(lib.rowfeed_limit_threads(previous[0], ffi.NULL))


def get_threads() -> int:
    """How many threads a call on this thread may use."""
    threads = ffi.new("int32_t *")
    check(lib.rowfeed_get_threads(threads))
    return int(threads[0])
