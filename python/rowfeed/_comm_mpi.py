"""An mpi4py communicator as an engine. rowfeed_mpi.h does the same for C.

Each collective is started without blocking on a duplicate of the communicator, and then polled, so
that a timeout or Ctrl-C can end the wait.
"""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

from mpi4py import MPI

from . import _ctrl_c
from ._comm_engine import Buffer, Engine, name_ranks
from ._errors import ArgumentError, DeadlineError, DTypeError, PeerError

# MPI counts in int, so longer messages go in pieces.
PIECE_BYTES = 1 << 30

# A rank that gives up a collective tells all others, with an empty message that has this tag. They
# give up too and do the same, so the ranks that stay silent are the missing ones.
_GAVE_UP = 1
_ANSWER_SECONDS = 1.0

# Requests that were given up. MPI may still write to the buffers that they hold.
_abandoned: list[object] = []


def _pieces(view: memoryview) -> Iterator[memoryview]:
    return (view[at : at + PIECE_BYTES] for at in range(0, len(view), PIECE_BYTES))


def _parts(view: memoryview, lengths: list[int]) -> list[memoryview]:
    return [view[a:b] for a, b in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


class MpiEngine(Engine):
    """A collective cannot be called off, so a short one, or any with a timeout, works on copies."""

    _is_usable = False  # whether the duplicate exists, with nothing left pending on it

    def __init__(self, comm: Any, timeout: float) -> None:
        if not isinstance(comm, MPI.Intracomm):
            raise DTypeError(f"mpi4py_comm is {comm!r}, but must be an intracommunicator of mpi4py")
        if not MPI.Is_initialized() or MPI.Is_finalized():
            raise ArgumentError("MPI is not running; call this after MPI.Init")
        if comm == MPI.COMM_NULL:
            raise ArgumentError("mpi4py_comm is MPI.COMM_NULL")
        self._timeout = timeout
        self._pid = os.getpid()
        self.rank = comm.Get_rank()
        self.world_size = comm.Get_size()
        try:
            self._comm, request = comm.Idup()
            self._wait([request], copies=True)
            self._comm.Set_errhandler(MPI.ERRORS_RETURN)
        except MPI.Exception as error:
            raise PeerError(f"MPI cannot duplicate the communicator: {error}") from error

    def __del__(self) -> None:
        if self._is_usable and self._pid == os.getpid() and not MPI.Is_finalized():
            self._comm.Free()

    def sum(self, values: Buffer) -> None:
        copies = self._needs_copy(values)
        work = self._outgoing(values, copies)
        start = self._comm.Iallreduce
        sums = (start(MPI.IN_PLACE, [part, MPI.INT64_T], MPI.SUM) for part in _pieces(work))
        self._wait(sums, copies)
        self._copy_back(work, values)

    def all_gather(self, mine: Buffer, everyones: Buffer) -> None:
        copies = self._needs_copy(everyones)
        send = self._outgoing(mine, copies)
        receive = self._incoming(everyones, copies)
        if len(receive) <= PIECE_BYTES:
            self._wait([self._comm.Iallgather([send, MPI.BYTE], [receive, MPI.BYTE])], copies)
        else:
            parts = _parts(receive, [len(send)] * self.world_size)
            self._exchange([send] * self.world_size, parts, copies)
        self._copy_back(receive, everyones)

    def all_to_all(
        self, send: Buffer, send_bytes: list[int], receive: Buffer, receive_bytes: list[int]
    ) -> None:
        copies = self._needs_copy(send) and self._needs_copy(receive)
        outgoing = self._outgoing(send, copies)
        incoming = self._incoming(receive, copies)
        self._exchange(_parts(outgoing, send_bytes), _parts(incoming, receive_bytes), copies)
        self._copy_back(incoming, receive)

    def _exchange(self, sends: list[memoryview], receives: list[memoryview], copies: bool) -> None:
        transfers = (
            start([piece, MPI.BYTE], peer, 0)
            for start, parts in [(self._comm.Irecv, receives), (self._comm.Isend, sends)]
            for peer, part in enumerate(parts)
            for piece in _pieces(part)
        )
        self._wait(transfers, copies)

    def _needs_copy(self, buffer: Buffer) -> bool:
        return self._timeout < math.inf or len(buffer) <= _ctrl_c.COPIED_BYTES

    def _outgoing(self, buffer: Buffer, copies: bool) -> memoryview:
        if MPI.Is_finalized():  # any other call would now end the process
            raise ConnectionError("MPI is finalized")
        return memoryview(bytearray(buffer) if copies else buffer)

    def _incoming(self, buffer: Buffer, copies: bool) -> memoryview:
        return memoryview(bytearray(len(buffer)) if copies else buffer)

    def _copy_back(self, result: memoryview, buffer: Buffer) -> None:
        if result.obj is not buffer:
            memoryview(buffer)[:] = result

    def _give_up(self, reason: str) -> DeadlineError:
        if not self._is_usable:  # there is no duplicate yet on which to ask
            return DeadlineError(reason)
        silent = [rank for rank in range(self.world_size) if rank != self.rank]
        _abandoned.append([self._comm.Isend([b"", MPI.BYTE], rank, _GAVE_UP) for rank in silent])
        deadline = time.monotonic() + _ANSWER_SECONDS
        while silent and time.monotonic() < deadline:
            silent = [rank for rank in silent if not self._comm.Iprobe(rank, _GAVE_UP)]
        return DeadlineError(
            f"{name_ranks(silent)} did not arrive ({reason})" if silent else reason
        )

    def _wait(self, starting: Iterable[Any], copies: bool) -> None:
        start = time.monotonic()
        requests: list[Any] = []
        try:
            requests.extend(starting)  # if one cannot start, those before it are kept
            if not copies:
                MPI.Request.Waitall(requests)
            while not MPI.Request.Testall(requests):
                waited = time.monotonic() - start
                _ctrl_c.deliver_if_overdue(waited)
                if waited > self._timeout:
                    raise self._give_up(f"MPI has not finished after {self._timeout:g} s")
                if self._is_usable and self._comm.Iprobe(MPI.ANY_SOURCE, _GAVE_UP):
                    raise self._give_up("another rank has given up waiting")
        except BaseException:
            self._is_usable = False
            _abandoned.append((self._comm, requests))
            if not copies:  # these use the library's own buffers, so they must end
                for request in requests:
                    with contextlib.suppress(MPI.Exception):
                        request.Wait()
            raise
        self._is_usable = True
