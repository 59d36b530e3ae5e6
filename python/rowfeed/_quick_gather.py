"""`table[ids]` for a short vector of host ids.

The general path's checks and conversions take as long as such a lookup itself. These functions
spare it most of them, and give None for ids that need them.
"""

import math
import sys
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from . import _dtypes, _producers
from ._arrays import POOLED_BYTES, Array
from ._library import CData, check, ffi, lib
from ._producers import legacy_pointer

QuickGather: TypeAlias = Callable[[CData, Array], Array | None]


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


class _Arguments:
    """The two `rowfeed_array`s of a gather. Only their addresses and their length ever change."""

    __slots__ = ("_axes", "ids", "ids_address", "out", "out_address", "shape")

    def __init__(self, ids_dtype: object, row_shape: tuple[int, ...], dtype: str) -> None:
        host = (lib.ROWFEED_DEVICE_CPU, 0)
        out_code = _dtypes.to_c(dtype, "out")
        self.out, self._axes = _producers.describe(0, host, out_code, (0, *row_shape), None)
        self.ids, _ = _producers.describe(0, host, _dtypes.to_c(ids_dtype, "ids"), (0,), None)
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
