"""GPUs and streams as callers name them.

It turns a device into an ordinal and a stream into its handle. The defaults are PyTorch's current
ones if the program has started PyTorch's CUDA. Only a result on a GPU needs PyTorch.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from . import _in_flight
from ._errors import ArgumentError, DeviceError
from ._library import CData, call, ffi, integer, lib


def ordinal(device: Any, name: str = "device") -> int | None:
    """The GPU that a number, a string or a `torch.device` names. None is the host."""
    kind, _, index = str(device).partition(":")
    if device is None or kind == "cpu":
        return None
    if kind == "cuda" and not index:
        cuda = _torch_cuda()
        return 0 if cuda is None else int(cuda.current_device())
    number = int(index) if kind == "cuda" and index.isdecimal() else device
    if integer(number, name, 32) < 0:
        raise ArgumentError(f"{name} is {device}, but GPUs are numbered from 0")
    return int(number)


def _torch_cuda() -> Any:
    """`torch.cuda`, if the program is using it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None


def current_stream_getter(cuda: Any) -> Callable[[int], int]:
    """A function from a GPU to the handle of the current stream of `torch.cuda` there."""
    # Triton and Inductor use this one too. The public way makes a Stream, which takes microseconds.
    raw = getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", None)
    return raw or (lambda gpu: int(cuda.current_stream(gpu).cuda_stream))


def stream_number(stream: Any, gpu: int | None) -> int:
    """A stream's handle: by default PyTorch's current one on that GPU, else CUDA's default."""
    if stream is None:
        if gpu is None or (cuda := _torch_cuda()) is None:
            return 0
        return current_stream_getter(cuda)(gpu)
    return integer(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)), "stream")


def stream_handle(stream: Any, gpu: int | None) -> CData:
    return ffi.cast("void *", stream_number(stream, gpu))


def on_stream(stream: Any, gpu: int) -> contextlib.AbstractContextManager[Any]:
    """Makes PyTorch allocate and queue work on that stream, whose order protects the memory."""
    if stream is None:
        return contextlib.nullcontext()
    cuda = sys.modules["torch"].cuda
    if not isinstance(stream, cuda.Stream):
        number = stream_number(stream, gpu)
        # ExternalStream takes 0 to mean a stream from its pool, and not the default one.
        stream = cuda.default_stream(gpu) if number in (0, 1) else cuda.ExternalStream(number, gpu)
    return cuda.stream(stream)  # type: ignore[no-any-return]


def empty(shape: tuple[int, ...], dtype: str, gpu: int, stream: Any = None) -> Any:
    """An uninitialised tensor from PyTorch's allocator, to be filled on that stream."""
    import torch

    try:
        with on_stream(stream, gpu):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=torch.device("cuda", gpu))
    except (AssertionError, RuntimeError) as cause:
        if isinstance(cause, torch.cuda.OutOfMemoryError):
            raise
        raise DeviceError(f"PyTorch cannot allocate a result on GPU {gpu}: {cause}") from None


class Memory:
    """Bytes on a GPU, for other libraries to borrow. They last as long as `owner`."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.size = size
        self._owner = owner
        self.__cuda_array_interface__ = {
            "version": 2,
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
        }


def tensor_over(memory: Memory, shape: tuple[int, ...], dtype: str, gpu: int) -> Any:
    """A tensor that is that memory, and keeps it alive."""
    import torch

    if memory.size == 0:
        return empty(shape, dtype, gpu)
    try:
        raw = torch.as_tensor(memory, device=torch.device("cuda", gpu))
    except (AssertionError, RuntimeError) as cause:
        raise DeviceError(f"PyTorch cannot take a result on GPU {gpu}: {cause}") from None
    return raw.view(getattr(torch, dtype)).view(shape).detach()


def release_scratch() -> None:
    """Frees the GPU memory and the pinned memory that rowfeed keeps for later calls."""
    call(lib.rowfeed_gpu_release_scratch)
    _in_flight.release()
