"""A process group of torch.distributed as an engine.

Each collective wraps the library's buffers as tensors, and runs the group's own. A group without a
host backend gets copies on its device. After a failure, `_comm_torch_ranks` names missing ranks.
"""

import contextlib
import ctypes
import datetime
import re
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import _comm_torch_ranks, _ctrl_c
from ._comm_engine import Buffer, Engine
from ._errors import ArgumentError, DTypeError

_LEGACY_STREAM = 1
_POLL_INTERVAL = datetime.timedelta(seconds=_comm_torch_ranks.NOTE_SECONDS)


def _tensor(buffer: Buffer, dtype: Any = torch.uint8) -> Any:
    """Shares the buffer's memory."""
    if len(buffer) == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(buffer, dtype=dtype)


class TorchEngine(Engine):
    """Sends long messages in place if the group takes host memory, and else through `device`."""

    def __init__(self, group: Any, device: Any = None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ArgumentError("torch.distributed is not set up; call init_process_group first")
        group = dist.group.WORLD if group is None else group
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ArgumentError(f"rank {dist.get_rank()} is not a member of the group")
        if not isinstance(group, dist.ProcessGroup):
            raise DTypeError(f"group is {group!r}, but must be a process group, or None")
        self.rank = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        # A strong reference would keep its threads and sockets past destroy_process_group.
        self._group = weakref.ref(group)
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if device is None:
            # NCCL refuses any other GPU than the one of `init_process_group(device_id=...)`.
            device = getattr(group, "bound_device_id", None)
        self._staging = None if "cpu" in backends else _device(next(iter(backends)), device)
        # A group of two backends would send host and GPU memory by ways that do not meet.
        if self._staging is not None and self._staging.type == "cuda":
            self.gpu = self._staging.index

    def sum(self, values: Buffer) -> None:
        copies = self._needs_copy(values)
        host = _tensor(values, torch.int64)
        staged = self._outgoing(host, copies)
        self._run(copies, dist.all_reduce, staged)
        self._copy_back(staged, host)

    def all_gather(self, mine: Buffer, everyones: Buffer) -> None:
        copies = self._needs_copy(everyones)
        host = _tensor(everyones)
        staged = self._incoming(host, copies)
        parts = list(staged.view(self.world_size, len(mine)))
        self._run(copies, dist.all_gather, parts, self._outgoing(_tensor(mine), copies))
        self._copy_back(staged, host)

    def all_to_all(
        self, send: Buffer, send_bytes: list[int], receive: Buffer, receive_bytes: list[int]
    ) -> None:
        copies = self._needs_copy(send) and self._needs_copy(receive)
        host = _tensor(receive)
        staged = self._incoming(host, copies)
        outgoing = self._outgoing(_tensor(send), copies)
        self._run(copies, dist.all_to_all_single, staged, outgoing, receive_bytes, send_bytes)
        self._copy_back(staged, host)

    def all_to_all_on_gpu(
        self, send: int, send_bytes: list[int], receive: int, receive_bytes: list[int], stream: int
    ) -> None:
        if stream in (0, _LEGACY_STREAM):
            queue = torch.cuda.default_stream(self._staging)
        else:
            queue = torch.cuda.ExternalStream(stream, self._staging)
        with torch.cuda.device(self._staging), torch.cuda.stream(queue):
            outgoing = self._view(send, send_bytes)
            incoming = self._view(receive, receive_bytes)
            self._run(False, dist.all_to_all_single, incoming, outgoing, receive_bytes, send_bytes)

    def _view(self, address: int, lengths: list[int]) -> Any:
        if not any(lengths):
            return torch.empty(0, dtype=torch.uint8, device=self._staging)
        layout = {
            "shape": (sum(lengths),),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }
        memory = types.SimpleNamespace(__cuda_array_interface__=layout)
        return torch.as_tensor(memory, device=self._staging)

    def _needs_copy(self, buffer: Buffer) -> bool:
        return self._staging is not None or len(buffer) <= _ctrl_c.COPIED_BYTES

    def _outgoing(self, host: Any, copies: bool) -> Any:
        return host.to(self._staging or "cpu", copy=True) if copies else host

    def _incoming(self, host: Any, copies: bool) -> Any:
        return torch.empty_like(host, device=self._staging or "cpu") if copies else host

    def _copy_back(self, staged: Any, host: Any) -> None:
        if staged is not host:
            host.copy_(staged)

    def _run(self, copies: bool, collective: Callable[..., Any], *arguments: object) -> None:
        group = self._group()
        if group is None:
            raise ConnectionError("the process group has been destroyed")
        try:
            if self._staging is None:
                _comm_torch_ranks.count_collective(group)
                # If Gloo's thread were the last to hold the work, it would need the GIL to free
                # the tensors, and that aborts a process which has begun to exit.
                self._latest = collective(*arguments, group=group, async_op=True)
                _wait(self._latest, group, copies)
            else:
                collective(*arguments, group=group)
        except RuntimeError as error:
            # No backend has an exception class for a timeout.
            timed_out = bool(re.search("timed out|timeout", str(error), re.IGNORECASE))
            on_host = self._staging is None
            missing = _comm_torch_ranks.describe_missing(group, timed_out) if on_host else None
            message = f"{missing} ({error})" if missing else str(error)
            raise (TimeoutError if timed_out else ConnectionError)(message) from error


def _wait(work: Any, group: Any, on_copies: bool) -> None:
    start = time.monotonic()
    try:
        if not _ends_soon(work):
            _comm_torch_ranks.note_arrival(group)
            while on_copies and not _ends_soon(work):
                _ctrl_c.deliver_if_overdue(time.monotonic() - start)
    except BaseException:  # from a signal handler
        if on_copies:
            # Freeing the group would wait for this collective, and so hold up the program's exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((work, group)))
        else:
            work.wait()  # Gloo is using the library's buffers
        raise
    work.wait()


def _ends_soon(work: Any) -> bool:
    with contextlib.suppress(RuntimeError):  # it is slow, or the last wait raises this again
        work.wait(_POLL_INTERVAL)
    return bool(work.is_completed())


def _device(kind: str, given: Any) -> Any:
    """The device of that kind that was given, or else the current one."""
    device = torch.device(kind, given) if isinstance(given, int) else torch.device(given or kind)
    if device.type == kind and device.index is not None:
        return device
    return torch.device(kind, getattr(torch, kind).current_device())
