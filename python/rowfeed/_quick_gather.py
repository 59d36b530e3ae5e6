"""Short paths for a vector of ids: a few on the host, or PyTorch's for a result on a GPU.

The general path's checks and conversions take as long as such a lookup, or its launch. These paths
spare it most of them, and give None for arrays that need them.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from . import _cuda, _dtypes, _producers
from ._arrays import POOLED_BYTES, Array
from ._errors import IdError
from ._library import CData, call, check, ffi, lib
from ._producers import legacy_pointer

QuickGather: TypeAlias = Callable[[CData, Array], Array | None]

# A gather smaller than this ends too soon for Ctrl-C to be worth a microsecond.
_INTERRUPTIBLE_BYTES = 16 << 20
# A narrower row takes as long as one of this size, a cache line.
_LEAST_ROW_BYTES = 64


def interruptible_from(row_bytes: int) -> int:
    """The number of ids from which Ctrl-C should be able to stop a gather."""
    return math.ceil(_INTERRUPTIBLE_BYTES / max(row_bytes, _LEAST_ROW_BYTES))


def quick_gather(
    kind: type, gather: Callable[..., int], row_shape: tuple[int, ...], dtype: str
) -> QuickGather | None:
    """The short path for ids of exactly that class, if there is one."""
    most = POOLED_BYTES // max(math.prod(row_shape) * _dtypes.size(dtype), 8)
    if kind is np.ndarray:
        return _for_numpy(gather, row_shape, dtype, most)
    torch = sys.modules.get("torch")
    if torch is not None and kind is torch.Tensor:
        return _for_torch(gather, row_shape, dtype, most)
    return None


def _for_numpy(
    gather: Callable[..., int], row_shape: tuple[int, ...], dtype: str, most: int
) -> QuickGather:
    numpy_dtype = _dtypes.to_numpy(dtype)

    def run(handle: CData, ids: Array) -> Array | None:
        if ids.ndim != 1 or len(ids) >= most:
            return None
        out = np.empty((len(ids), *row_shape), numpy_dtype)
        try:
            asked = ids.__dlpack__()
            target = out.__dlpack__()
        except (BufferError, TypeError):
            return None
        if status := gather(handle, legacy_pointer(asked), legacy_pointer(target), ffi.NULL):
            check(status)
        return out

    return run


def _device(gpu: int | None) -> tuple[int, int]:
    return (lib.ROWFEED_DEVICE_CPU, 0) if gpu is None else (lib.ROWFEED_DEVICE_CUDA, gpu)


class _Arguments:
    """The two `rowfeed_array`s of a gather. Only their addresses and their length ever change."""

    __slots__ = ("_axes", "ids", "ids_address", "out", "out_address", "shape")

    def __init__(
        self,
        ids_dtype: object,
        row_shape: tuple[int, ...],
        dtype: str,
        ids_gpu: int | None = None,
        out_gpu: int | None = None,
    ) -> None:
        ids_code = _dtypes.to_c(ids_dtype, "ids")
        out_code = _dtypes.to_c(dtype, "out")
        self.out, self._axes = _producers.describe(
            0, _device(out_gpu), out_code, (0, *row_shape), None
        )
        self.ids, _ = _producers.describe(0, _device(ids_gpu), ids_code, (0,), None)
        self.shape = self.ids.shape = self.out.shape
        # The first field is `data`. As an integer it is set without a cast.
        self.ids_address = ffi.cast("uintptr_t *", self.ids)
        self.out_address = ffi.cast("uintptr_t *", self.out)


def _for_torch(
    gather: Callable[..., int], row_shape: tuple[int, ...], dtype: str, most: int
) -> QuickGather:
    torch = sys.modules["torch"]
    new_empty = torch.empty(0, dtype=getattr(torch, dtype), device="cpu").new_empty
    # Those that no thread is using, by the dtype of the ids.
    idle: dict[object, list[_Arguments]] = {torch.int64: [], torch.int32: []}
    no_stream = ffi.NULL

    def run(handle: CData, ids: Array) -> Array | None:
        try:
            spares = idle[ids.dtype]
            count = ids.numel()
            if count >= most or ids.stride() != (1,) or not ids.is_cpu or ids.is_neg():
                return None
            address = ids.data_ptr()
            out = new_empty(count, *row_shape)
            out_address = out.data_ptr()
        except (KeyError, RuntimeError):
            return None
        try:
            arguments = spares.pop()
        except IndexError:
            arguments = _Arguments(ids.dtype, row_shape, dtype)
        arguments.shape[0] = count
        arguments.ids_address[0] = address
        arguments.out_address[0] = out_address
        status = gather(handle, arguments.ids, arguments.out, no_stream)
        spares.append(arguments)
        if ids.data_ptr() != address:  # another thread has moved them
            return None
        if status:
            check(status)
        return out

    return run


@functools.lru_cache(maxsize=64)
def _stream_handle(number: int) -> CData:
    return ffi.cast("void *", number)


class QuickGpuGather:
    """Gathers of one kind into PyTorch tensors on one GPU, on PyTorch's current stream.

    All that is the same for each is worked out once: the devices, the dtypes and the row's shape.
    """

    def __init__(
        self,
        lookup: Callable[..., int],
        row_shape: tuple[int, ...],
        dtype: str,
        ids: Array,
        gpu: int,
    ) -> None:
        torch = sys.modules["torch"]
        model = _cuda.empty((0,), dtype, gpu)
        self._lookup = lookup
        self._row_shape = row_shape
        self._gpu = gpu
        self._dtype = model.dtype
        self._new_empty = model.new_empty
        self._current_stream = _cuda.current_stream_getter(torch.cuda)
        self._increment_version = torch.autograd.graph.increment_version
        self._interruptible_from = interruptible_from(math.prod(row_shape) * _dtypes.size(dtype))
        ids_gpu = ids.get_device() if ids.is_cuda else None
        # Many ids on the host take long to check anyway, and are unmapped if PyTorch moves them.
        self._most = POOLED_BYTES // 8 if ids_gpu is None else sys.maxsize
        self._description = ids.dtype, row_shape, dtype, ids_gpu, gpu
        self._idle: list[_Arguments] = []  # those that no thread is using

    def run(self, handle: CData, ids: Array, options: CData, out: Array) -> Array | None:
        try:
            count = ids.numel()
            if count >= self._most or ids.stride() != (1,) or ids.is_neg():
                return None
            address = ids.data_ptr()
            if out is None:
                out = self._new_empty(count, *self._row_shape)
            elif (
                out.dtype is self._dtype
                and out.shape == (count, *self._row_shape)
                and out.is_contiguous()
                and not (out.requires_grad or out.is_neg() or out.is_conj())
            ):
                self._increment_version(out)  # so that autograd notices if it had saved `out`
            else:
                return None
            out_address = out.data_ptr()
        except RuntimeError:
            return None
        try:
            arguments = self._idle.pop()
        except IndexError:
            arguments = _Arguments(*self._description)
        arguments.shape[0] = count
        arguments.ids_address[0] = address
        arguments.out_address[0] = out_address
        stream = _stream_handle(self._current_stream(self._gpu))
        lookup = self._lookup
        try:
            if count < self._interruptible_from:
                check(lookup(handle, arguments.ids, options, arguments.out, stream))
            else:
                call(lookup, handle, arguments.ids, options, arguments.out, stream)
        except IdError:
            if ids.data_ptr() == address:
                raise
        finally:
            self._idle.append(arguments)
        return out if ids.data_ptr() == address else None  # unless another thread has moved them
