"""Engines that are written in Python, as the library's table of collectives.

An engine implements three collectives on buffers of bytes. `collectives` wraps its methods as C
callbacks, which turn an exception into a status and a message.
"""

import abc
from collections.abc import Callable
from typing import Any, TypeAlias

from ._library import CData, callback, ffi, lib

# The library's own memory, valid until the collective returns.
Buffer: TypeAlias = Any


class Engine(abc.ABC):
    """The methods mean what `rowfeed_collectives` says. They raise `TimeoutError` at a deadline."""

    rank: int
    world_size: int
    gpu: int | None = None  # where `all_to_all_on_gpu` works, if it does

    @abc.abstractmethod
    def sum(self, values: Buffer) -> None: ...

    @abc.abstractmethod
    def all_gather(self, mine: Buffer, everyones: Buffer) -> None: ...

    @abc.abstractmethod
    def all_to_all(
        self, send: Buffer, send_bytes: list[int], receive: Buffer, receive_bytes: list[int]
    ) -> None: ...

    def all_to_all_on_gpu(
        self, send: int, send_bytes: list[int], receive: int, receive_bytes: list[int], stream: int
    ) -> None:
        raise NotImplementedError


def collectives(engine: Engine) -> tuple[CData, object]:
    """A `rowfeed_collectives`, and what must stay alive for as long as it may be called."""
    size = engine.world_size
    message = [ffi.NULL]

    def add_up(values: CData, count: int) -> None:
        engine.sum(ffi.buffer(values, 8 * count))

    def all_gather(mine: CData, count: int, everyones: CData) -> None:
        engine.all_gather(ffi.buffer(mine, count), ffi.buffer(everyones, count * size))

    def all_to_all(send: CData, send_bytes: CData, receive: CData, receive_bytes: CData) -> None:
        out = ffi.unpack(send_bytes, size)
        back = ffi.unpack(receive_bytes, size)
        engine.all_to_all(ffi.buffer(send, sum(out)), out, ffi.buffer(receive, sum(back)), back)

    def on_gpu(send: CData, out: CData, receive: CData, back: CData, stream: CData) -> None:
        source, target, queue = (int(ffi.cast("uintptr_t", p)) for p in (send, receive, stream))
        out = ffi.unpack(out, size)
        back = ffi.unpack(back, size)
        engine.all_to_all_on_gpu(source, out, target, back, queue)

    def with_status(collective: Callable[..., None]) -> Callable[..., int]:
        def run(_context: CData, *arguments: object) -> int:
            try:
                collective(*arguments)
            except BaseException as error:
                message[0] = ffi.new("char[]", describe(error))
                if not isinstance(error, Exception):
                    raise  # as SystemExit must: `callback` holds it until the library has returned
                late = isinstance(error, TimeoutError)
                return int(lib.ROWFEED_ERROR_TIMEOUT if late else lib.ROWFEED_ERROR_PEER)
            return 0

        return run

    struct = ffi.new("rowfeed_collectives *")
    struct.struct_size = ffi.sizeof(struct[0])
    struct.rank = engine.rank
    struct.world_size = size
    functions: dict[str, Callable[..., Any]] = {
        "sum": with_status(add_up),
        "all_gather": with_status(all_gather),
        "all_to_all": with_status(all_to_all),
    }
    if engine.gpu is not None:
        functions["all_to_all_on_gpu"] = with_status(on_gpu)
        struct.device = engine.gpu
    alive = []
    for name, function in functions.items():
        alive.append(callback(ffi.getctype(ffi.typeof(getattr(struct, name))), function))
        setattr(struct, name, alive[-1])
    struct.last_error = describer = ffi.callback("const char *(void *)", lambda _: message[0])
    return struct, (alive, describer)


def name_ranks(ranks: list[int]) -> str:
    """As in "rank 2", or "ranks 2, 5"."""
    more = f" and {len(ranks) - 20} more" if len(ranks) > 20 else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:20]))}{more}"


def describe(error: BaseException) -> bytes:
    """An exception as a message for the library, and so for other ranks."""
    return (str(error) or type(error).__name__).encode(errors="backslashreplace")
