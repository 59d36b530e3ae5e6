"""Arrays of other libraries, by way of DLPack or `__cuda_array_interface__`.

A producer is DLPack's word for an object that exports an array. `borrow` asks it for a capsule and
points into that, or else builds a `rowfeed_array` from the interface's fields.
"""

import contextlib
import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _cuda, _dtypes
from ._errors import ArgumentError, DTypeError
from ._library import CData, check, ffi, lib

ON_A_GPU: tuple[int, int] = lib.ROWFEED_DEVICE_CUDA, lib.ROWFEED_DEVICE_CUDA_MANAGED
_ARRAY = ffi.typeof("rowfeed_array *")
_VERSION = (1, 1)
_READ_ONLY = 1
_COPIED = 2

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)


class _VersionedHead(ctypes.Structure):
    """What comes before the DLTensor in a DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


def legacy_pointer(capsule: object) -> CData:
    """The `rowfeed_array` in a DLPack capsule that has no version."""
    return ffi.cast(_ARRAY, _capsule_pointer(capsule, b"dltensor"))


def describe(
    address: int,
    device: Any,
    dtype: tuple[int, int, int],
    shape: Sequence[int],
    strides: Sequence[int] | None,
) -> tuple[CData, object]:
    """A new `rowfeed_array`, and what it points to. `strides` count elements."""
    lengths = ffi.new("int64_t[]", list(shape))
    steps = ffi.NULL if strides is None else ffi.new("int64_t[]", list(strides))
    fields = (ffi.cast("void *", address), device, len(shape), dtype, lengths, steps, 0)
    return ffi.new(_ARRAY, fields), (lengths, steps)


def describe_numpy(array: Any, name: str) -> tuple[CData, object]:
    """`describe` for any NumPy array. One whose layout C cannot describe is copied."""
    dtype = _dtypes.to_c(array.dtype, name)
    if not array.dtype.isnative or any(step % array.itemsize for step in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    strides = [step // array.itemsize for step in array.strides]
    host = (lib.ROWFEED_DEVICE_CPU, 0)
    pointer, axes = describe(array.ctypes.data, host, dtype, array.shape, strides)
    return pointer, (array, axes)


def is_producer(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def borrow(value: Any, name: str, stream: Any, writing: bool) -> tuple[CData, object]:
    """A `rowfeed_array` over a producer's memory, and what keeps it valid.

    Later work on `stream` comes after the work that the producer has queued on the array.
    """
    if not hasattr(value, "__dlpack__"):
        return _borrow_by_interface(value, name, stream, writing)
    try:
        capsule = _export(value, stream, writing)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as cause:
        if writing:
            raise ArgumentError(f"{name} cannot be written: {cause}") from None
        raise DTypeError(f"{name} cannot be read as an array: {cause}") from None
    if not _capsule_is(capsule, b"dltensor_versioned"):
        if writing and _says_read_only(value):
            raise ArgumentError(f"{name} is read-only, so it cannot be written")
        return legacy_pointer(capsule), (capsule, value)
    address = _capsule_pointer(capsule, b"dltensor_versioned")
    head = _VersionedHead.from_address(address)
    if head.major != _VERSION[0]:
        raise DTypeError(f"{name} has DLPack {head.major}.{head.minor}, but rowfeed reads 1.x")
    if writing and head.flags & _READ_ONLY:
        raise ArgumentError(f"{name} is read-only, so it cannot be written")
    if writing and head.flags & _COPIED:
        raise ArgumentError(f"{name} cannot be written: its library hands over a copy of it")
    return ffi.cast(_ARRAY, address + ctypes.sizeof(head)), (capsule, value)


def _export(value: Any, stream: Any, writing: bool) -> object:
    kind, gpu = value.__dlpack_device__()
    # DLPack calls the default stream 1.
    order = {"stream": _cuda.stream_number(stream, gpu) or 1} if kind in ON_A_GPU else {}
    try:
        return value.__dlpack__(**order, max_version=_VERSION, copy=False if writing else None)
    except TypeError:  # how a producer from before DLPack 1.0 answers
        return value.__dlpack__(**order)


def _says_read_only(value: Any) -> bool:
    """A capsule without a version cannot say so, but the array's other interfaces may."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return bool(value.__cuda_array_interface__["data"][1])
    with contextlib.suppress(BufferError, TypeError, ValueError):
        return memoryview(value).readonly
    return False


def _borrow_by_interface(value: Any, name: str, stream: Any, writing: bool) -> tuple[CData, object]:
    try:
        interface = value.__cuda_array_interface__
        address, read_only = interface["data"]
        shape = tuple(interface["shape"])
        dtype = np.dtype(interface["typestr"])
    except (KeyError, TypeError, ValueError) as cause:
        raise DTypeError(f"{name} has a malformed __cuda_array_interface__: {cause!r}") from None
    code = _dtypes.to_c(dtype, name)
    strides = interface.get("strides")
    if interface.get("mask") is not None:
        raise ArgumentError(f"{name} has a mask, whose values would be read as data; fill them")
    if not dtype.isnative or any(step % dtype.itemsize for step in strides or ()):
        raise DTypeError(f"{name} must be in this machine's byte order, and aligned; copy it")
    if strides is not None and len(strides) != len(shape):
        raise DTypeError(f"{name} has shape {shape}, but strides {strides}")
    if writing and read_only:
        raise ArgumentError(f"{name} is read-only, so it cannot be written")
    gpu = ffi.new("int32_t *", _cuda.ordinal("cuda"))
    if math.prod(shape):  # an empty array has no address
        check(lib.rowfeed_gpu_find(ffi.cast("void *", address), gpu))
        if (earlier := interface.get("stream")) is not None:
            ours = _cuda.stream_handle(stream, gpu[0])
            check(lib.rowfeed_gpu_order(gpu[0], ours, ffi.cast("void *", earlier)))
    steps = None if strides is None else [step // dtype.itemsize for step in strides]
    pointer, axes = describe(address, (lib.ROWFEED_DEVICE_CUDA, gpu[0]), code, shape, steps)
    return pointer, (axes, value)
