"""Arrays on their way to C, and results on their way back."""

import ctypes
import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _cuda, _dtypes
from ._errors import ArgumentError, DTypeError, IdError
from ._library import CData, check, ffi, is_path, lib

# A NumPy array, a PyTorch tensor, or anything with `__dlpack__`.
Array: TypeAlias = Any

# From this size on, malloc maps fresh pages for each result, and the pool is faster.
_POOLED_BYTES = 128 << 10
_ARRAY = ffi.typeof("rowfeed_array *")
_CUDA: int = lib.ROWFEED_DEVICE_CUDA
_BUFFER_OUT = ffi.typeof("rowfeed_buffer **")
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _pointer(capsule: object) -> CData:
    return ffi.cast(_ARRAY, _capsule_pointer(capsule, b"dltensor"))


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_shards(value: object) -> bool:
    """Whether this is a list of arrays, tables or paths. One of numbers is itself an array."""
    if not isinstance(value, (list, tuple)) or not value:
        return False
    first = value[0]
    return is_path(first) or len(getattr(first, "shape", ())) > 0 or is_shards(first)


class View:
    """A `rowfeed_array` over an argument. `pointer` is valid only while the view lives."""

    __slots__ = ("_owner", "pointer", "torch")
    _owner: object
    pointer: CData
    torch: bool  # whether results that follow this argument are PyTorch tensors

    def __init__(self, value: Array, name: str, stream: Any = None) -> None:
        self.torch = type(value) is not np.ndarray and is_torch(value)
        try:
            if self.torch:
                if value.is_neg() or value.is_conj():  # flags that DLPack cannot carry
                    value = value.resolve_neg().resolve_conj()
                # Three times as fast as `__dlpack__`, and it takes tensors that require grad.
                self._owner = sys.modules["torch"].utils.dlpack.to_dlpack(value)
            elif isinstance(value, np.ndarray) or (device := value.__dlpack_device__())[0] != _CUDA:
                self._owner = value.__dlpack__()
            else:
                # The producer makes that stream wait for it. DLPack calls the default one 1.
                self._owner = value.__dlpack__(stream=_cuda.stream_number(stream, device[1]) or 1)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as cause:
            if self.torch:
                raise DTypeError(f"{name} is not a dense tensor with data: {cause}") from None
            self._describe(_as_numpy(value, name), name)
        else:
            self.pointer = _pointer(self._owner)

    def _describe(self, array: Array, name: str) -> None:
        """For what NumPy will not export: read-only arrays, and the types of ml_dtypes."""
        dtype = _dtypes.to_c(array.dtype, name)
        if not array.dtype.isnative or any(step % array.itemsize for step in array.strides):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        shape = ffi.new("int64_t[]", array.shape)
        strides = ffi.new("int64_t[]", [step // array.itemsize for step in array.strides])
        data = ffi.cast("void *", array.ctypes.data)
        device = (lib.ROWFEED_DEVICE_CPU, 0)
        self.pointer = ffi.new(_ARRAY, (data, device, array.ndim, dtype, shape, strides, 0))
        self._owner = (array, shape, strides)

    @property
    def has_contiguous_rows(self) -> bool:
        shape, strides = self.shape, self.pointer.strides
        packed = (
            n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape) if i
        )
        return not strides or 0 in shape or all(packed)

    @property
    def gpu(self) -> int | None:
        device = self.pointer.device
        return device.device_id if device.device_type == _CUDA else None

    @property
    def shape(self) -> tuple[int, ...]:
        ndim = self.pointer.ndim
        return tuple(ffi.unpack(self.pointer.shape, ndim)) if ndim else ()


def _as_numpy(value: Any, name: str) -> Array:
    if isinstance(value, Mapping):  # of which NumPy would make an array of the keys
        keys = [*map(repr, itertools.islice(value, 5)), *["..."] * (len(value) > 5)]
        raise DTypeError(
            f"{name} is a mapping ({type(value).__name__}) with the keys [{', '.join(keys)}], but "
            "must be an array; pick one array by its key"
        )
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise DTypeError(f"{name} cannot be read as an array: {cause}") from None


def integers(value: Any, name: str, stream: Any = None) -> View:
    """A view of ids or flags, which may also be a list or one integer."""
    if isinstance(value, (list, tuple, range, int, np.generic)):
        array = _as_numpy(value, name)
        if array.dtype.kind in "uOf":  # what NumPy makes of no items, and of very large ones
            for i, item in enumerate(np.asarray(value, dtype=object).flat):
                if isinstance(item, int) and not -(2**63) <= item < 2**63:
                    raise IdError(f"{name}[{i}] is {item}, which does not fit int64")
        value = array if array.size else array.astype(np.int64)
    elif is_torch(value) and value.is_cuda and value.ndim > 1:
        with _cuda.on_stream(stream, value.device.index):
            value = value.contiguous()
    return View(value, name, stream)


def output(value: Array, name: str, stream: Any = None) -> View:
    """A view of an array that the caller gave to be filled."""
    if isinstance(value, np.ndarray):
        if not value.flags.writeable:
            raise ArgumentError(f"{name} is read-only")
        if not (value.flags.c_contiguous and value.dtype.isnative):
            raise ArgumentError(f"{name} must be contiguous, in this machine's byte order")
    elif is_torch(value):
        if value.requires_grad or value.is_neg() or value.is_conj():
            raise ArgumentError(f"{name} must be a plain tensor that does not require grad")
        # So that autograd notices if it had saved the old contents.
        sys.modules["torch"].autograd.graph.increment_version(value)
    elif hasattr(value, "__dlpack__"):
        try:
            value.__dlpack__()
        except BufferError as cause:
            raise ArgumentError(f"{name} cannot be written: {cause}") from None
    else:
        raise DTypeError(f"{name} is a {type(value).__name__}, but must be an array")
    return View(value, name, stream)


def empty(shape: tuple[int, ...], dtype: str, torch: bool) -> Array:
    """An uninitialised result. A large one goes back to a pool when its last view dies."""
    size = math.prod(shape) * _dtypes.size(dtype)
    if torch:
        module = sys.modules["torch"]
        if size < _POOLED_BYTES:
            return module.empty(shape, dtype=getattr(module, dtype), device="cpu")
        return module.frombuffer(_pooled(size), dtype=getattr(module, dtype)).view(shape).detach()
    if size < _POOLED_BYTES:
        return np.empty(shape, _dtypes.to_numpy(dtype))
    return np.ndarray(shape, _dtypes.to_numpy(dtype), _pooled(size))


def _pooled(size: int) -> Any:
    out = ffi.new(_BUFFER_OUT)
    check(lib.rowfeed_buffer_new(min(size, sys.maxsize), out))
    buffer, free = out[0], lib.rowfeed_buffer_free
    return ffi.buffer(ffi.gc(lib.rowfeed_buffer_get_data(buffer), lambda _data: free(buffer)), size)


def quick_gather(
    kind: type, gather: Callable[..., int], row_shape: tuple[int, ...], dtype: str
) -> Callable[[CData, Array], Array] | None:
    """A gather for a short vector of host ids of exactly that class, or None if there is none.

    It spares such a lookup the general path's checks, which take as long as the lookup itself. It
    returns None for ids that need those checks, a bad one included.
    """
    torch = sys.modules.get("torch")
    export: Callable[[Array], object]
    allocate: Callable[[tuple[int, ...]], Array]
    if kind is np.ndarray:
        export = np.ndarray.__dlpack__
        allocate = functools.partial(np.empty, dtype=_dtypes.to_numpy(dtype))
    elif torch is not None and kind is torch.Tensor:
        export = torch.utils.dlpack.to_dlpack
        allocate = torch.empty(0, dtype=getattr(torch, dtype), device="cpu").new_empty
    else:
        return None
    most = _POOLED_BYTES // max(math.prod(row_shape) * _dtypes.size(dtype), 8)

    def run(handle: CData, ids: Array) -> Array:
        shape = ids.shape
        if len(shape) != 1 or shape[0] >= most or (kind is not np.ndarray and not ids.is_cpu):
            return None
        out = allocate((shape[0], *row_shape))
        try:
            asked, target = export(ids), export(out)
        except (BufferError, RuntimeError, TypeError):
            return None
        return None if gather(handle, _pointer(asked), _pointer(target), ffi.NULL) else out

    return run
