"""The communicator, and what makes a collective call safe from one rank's exceptions.

A `Communicator` owns a `rowfeed_comm`, over the library's NCCL engine or over one in Python. Every
rank must reach each collective call. So when one raises while it converts its arguments,
`collective` sends that error to the others in place of the call.
"""

import contextlib
import functools
import math
import numbers
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np

from . import _comm_engine, _comm_nccl, _library
from ._ctrl_c import shielded
from ._errors import BY_STATUS, ArgumentError, DTypeError, Error
from ._library import CData, check, create, ffi, integer, lib

__all__ = ["Communicator", "sync_random_seed"]

_NCCL_TIMEOUT = 600.0
_P = ParamSpec("_P")
_T = TypeVar("_T")


class Communicator:
    """One rank's end of the collectives between the ranks of a job.

    It serves one thread at a time, in the process that made it.
    """

    rank: int
    """This rank's number, from 0."""
    world_size: int
    """The number of ranks."""
    _handle: CData
    _callbacks: object
    _agreeing = False

    def __init__(self) -> None:
        raise DTypeError("make a Communicator with from_torch, from_mpi, nccl or from_nccl")

    @classmethod
    def _wrap(cls, handle: CData, callbacks: object = None) -> "Communicator":
        comm = object.__new__(cls)
        comm._handle = handle
        comm._callbacks = callbacks
        stats = comm._stats()
        comm.rank = stats.rank
        comm.world_size = stats.world_size
        return comm

    @classmethod
    def _from_engine(cls, engine: _comm_engine.Engine) -> "Communicator":
        collectives, callbacks = _comm_engine.collectives(engine)
        return cls._wrap(create("comm", lib.rowfeed_comm_new, collectives), callbacks)

    @classmethod
    def from_torch(cls, group: Any = None) -> "Communicator":
        """Over a process group, by default the world, with the group's own timeout.

        A group without a host backend works on its `bound_device_id`, or else on the current GPU.
        """
        from ._comm_torch import TorchEngine

        return cls._from_engine(TorchEngine(group))

    @classmethod
    def from_mpi(cls, mpi4py_comm: Any, timeout: float | None = None) -> "Communicator":
        """Collective. Over a duplicate of an mpi4py communicator.

        `timeout` is the most seconds to wait in one collective, by default no limit. One costs a
        copy of every message.
        """
        from ._comm_mpi import MpiEngine

        return cls._from_engine(MpiEngine(mpi4py_comm, _seconds(timeout, math.inf)))

    @staticmethod
    def nccl_unique_id() -> bytes:
        """For `nccl`. One rank makes it, and gives it to the others."""
        _comm_nccl.load()
        unique_id = ffi.new("uint8_t[]", lib.ROWFEED_NCCL_ID_BYTES)
        check(lib.rowfeed_comm_nccl_unique_id(unique_id))
        return bytes(unique_id)

    @classmethod
    def nccl(
        cls,
        unique_id: bytes,
        rank: int,
        world_size: int,
        timeout: float | None = None,
        *,
        device: int | None = None,
    ) -> "Communicator":
        """Collective. Over a new NCCL communicator of the ranks that pass the same id.

        `timeout` is the most seconds to wait here or in one collective, by default 600. `device` is
        this rank's GPU, by default PyTorch's current one, or else 0.
        """
        unique_id = _comm_nccl.checked_id(unique_id)
        rank = integer(rank, "rank", 32)
        world_size = integer(world_size, "world_size", 32)
        gpu = _comm_nccl.current_gpu() if device is None else integer(device, "device", 32)
        seconds = _seconds(timeout, _NCCL_TIMEOUT)
        _comm_nccl.load()
        new = lib.rowfeed_comm_new_nccl
        return cls._wrap(create("comm", new, unique_id, rank, world_size, gpu, seconds))

    @classmethod
    def from_nccl(cls, address: int, timeout: float | None = None) -> "Communicator":
        """Around your own `ncclComm_t`. If this becomes `broken`, call `ncclCommAbort` on yours.

        `timeout` is the most seconds to wait in one collective, by default 600.
        """
        comm = ffi.cast("void *", integer(address, "address"))
        seconds = _seconds(timeout, _NCCL_TIMEOUT)
        return cls._wrap(create("comm", lib.rowfeed_comm_from_nccl, comm, seconds))

    @property
    def c_pointer(self) -> int:
        """The address of this object's `const rowfeed_comm *`, for an extension."""
        return _library.handle_address(self._handle)

    @property
    def broken(self) -> bool:
        """Whether the engine has failed. Every collective call then raises."""
        return bool(self._stats().broken)

    def stats(self) -> dict[str, int]:
        """This rank's traffic so far: `calls`, `bytes_sent` and `bytes_received`."""
        stats = self._stats()
        return {name: getattr(stats, name) for name in ("calls", "bytes_sent", "bytes_received")}

    @contextlib.contextmanager
    def agree(self) -> Iterator[None]:
        """A collective `with` block for local work. If it raises on any rank, it raises on all."""
        ensure_in_step(self)
        self._agreeing = True
        try:
            yield
        except BaseException as error:
            with shielded():
                self._tell_others(error)
            raise
        finally:
            self._agreeing = False
        with shielded():
            check(lib.rowfeed_comm_agree(self._handle, 0, ffi.NULL))

    def check(self, bytes: int = 65536) -> None:
        """Collective. Tests the engine and its links on known data, in messages up to this long."""
        with collective(self) as handle:
            if (length := integer(bytes, "bytes")) < 0:
                raise ArgumentError(f"bytes is {length}, but must be at least 0")
            check(lib.rowfeed_comm_check(handle, length))

    def broadcast(self, array: Any) -> None:
        """Collective. Replaces the values of a contiguous NumPy array with rank 0's."""
        with collective(self) as handle:
            if not _numbers(array).flags.carray:
                raise ArgumentError("array must be contiguous and writable")
            check(lib.rowfeed_comm_broadcast(handle, _data(array), array.nbytes))

    def gather(self, array: Any) -> Any:
        """Collective. On rank 0, the rows of every rank's NumPy array in order. Elsewhere None."""
        with collective(self):
            mine = np.ascontiguousarray(_numbers(array))
        layout = zlib.crc32(f"{mine.dtype.str} {mine.shape[1:]}".encode())
        headers = self._gather_rows(np.array([[len(mine), layout]]), self.world_size)
        with collective(self):
            if (differs := headers[:, 1] != layout).any():
                raise ArgumentError(
                    f"the array of rank {differs.argmax()} has another dtype or shape of row than "
                    f"rank 0's, which is {mine.dtype} {list(mine.shape[1:])}"
                )
        joined = self._gather_rows(mine, headers[:, 0].sum())
        return joined if self.rank == 0 else None

    def _gather_rows(self, mine: Any, total: int) -> Any:
        """The other ranks get no rows."""
        with collective(self) as handle:
            joined = np.empty((total if self.rank == 0 else 0, *mine.shape[1:]), mine.dtype)
            buffers = _data(mine), mine.nbytes, _data(joined), joined.nbytes
            check(lib.rowfeed_comm_gather(handle, *buffers))
        return joined

    def _stats(self) -> CData:
        return _library.result("comm_stats", lib.rowfeed_comm_get_stats, self._handle)

    def _tell_others(self, error: BaseException) -> None:
        with contextlib.suppress(Error):  # which says no more than `error` does
            check(lib.rowfeed_comm_agree(self._handle, *failure(error)))

    def __reduce__(self) -> NoReturn:
        raise DTypeError("a Communicator cannot be copied or sent to another process")

    def __repr__(self) -> str:
        return f"<rowfeed.Communicator: rank {self.rank} of {self.world_size}>"


def _numbers(array: object) -> Any:
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        raise DTypeError(f"array is a {type(array).__name__}, but must be a NumPy array of numbers")
    return array


def _data(array: Any) -> CData:
    return ffi.cast("void *", array.ctypes.data)


def torch_world(device: Any = None) -> Communicator | None:
    """A communicator over torch.distributed, if that is set up."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    from ._comm_torch import TorchEngine

    return Communicator._from_engine(TorchEngine(None, device))


def _seconds(timeout: object, default: float) -> float:
    if timeout is None:
        return default
    if not isinstance(timeout, numbers.Real):
        raise DTypeError(f"timeout is {timeout!r}, but must be a number of seconds, or None")
    if not float(timeout) > 0:
        raise ArgumentError(f"timeout is {timeout}, but must be a positive number of seconds")
    return float(timeout)


def failure(error: BaseException) -> tuple[int, bytes]:
    """The status and the message by which other ranks hear of an exception."""
    for status, kind in BY_STATUS.items():
        if isinstance(error, kind):
            return status, _comm_engine.describe(error)
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    memory = isinstance(error, MemoryError)
    status = lib.ROWFEED_ERROR_OUT_OF_MEMORY if memory else lib.ROWFEED_ERROR_CANCELLED
    return status, text.encode(errors="backslashreplace")


def pointer(comm: object) -> CData:
    """A `comm` argument as a `rowfeed_comm *`, which is NULL for None.

    Whatever keeps the pointer must keep `comm` too, since that owns the callbacks.
    """
    if comm is None:
        return ffi.NULL
    if not isinstance(comm, Communicator):
        raise DTypeError(f"comm is {comm!r}, but must be a rowfeed.Communicator, or None")
    return comm._handle


def ensure_in_step(comm: Communicator | None) -> None:
    """Refuses a collective call that a rank which has failed would never reach."""
    if comm is not None and comm._agreeing:
        raise ArgumentError("this call is collective, so it must come after `with comm.agree():`")


@contextlib.contextmanager
def collective(comm: Communicator | None) -> Iterator[CData]:
    """Surrounds one collective call and the conversion of its arguments, and gives `pointer(comm)`.

    If the block raises before it reaches the library, the other ranks' call fails with the cause.
    That call must be one for which `rowfeed_comm_agree` can stand in.
    """
    handle = pointer(comm)
    if comm is None:
        yield handle
        return
    ensure_in_step(comm)
    with shielded():
        calls = comm._stats().calls
        try:
            yield handle
        except BaseException as error:
            if comm._stats().calls == calls:
                comm._tell_others(error)
            raise


def collective_with_comm(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Runs a whole function in `collective`, with its keyword argument `comm`."""

    @functools.wraps(function)
    def run(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        comm: Any = keywords.get("comm")
        with collective(comm):
            return function(*arguments, **keywords)

    return run


def sync_random_seed(
    seed: int | None = None, device: Any = None, *, comm: Communicator | None = None
) -> int:
    """Gives every rank rank 0's seed. For None, it draws one from NumPy's global generator.

    The ranks are those of `comm`, or else of torch.distributed if that is set up. `device` is the
    GPU through which an NCCL group sends it, by default the group's or else the current one.
    """
    comm = torch_world(device) if comm is None else comm
    with collective(comm) as handle:
        mine = integer(np.random.randint(2**31) if seed is None else seed, "seed", 65)
        if not 0 <= mine < 2**64:
            raise ArgumentError(f"seed is {mine}, but must be from 0 to 2**64 - 1")
        shared = ffi.new("uint64_t *", mine)
        if comm is not None:
            check(lib.rowfeed_comm_sync_random_seed(handle, shared))
        return int(shared[0])
