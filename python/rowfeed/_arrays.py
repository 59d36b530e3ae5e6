"""Arrays on their way to C, and results on their way back.

A `View` describes any argument as a `rowfeed_array`, which has the layout of DLPack's `DLTensor`,
and keeps its memory alive. NumPy and PyTorch export one directly, so nothing is copied. `integers`,
`vector`, `scores` and `output` make the view for one kind of argument, and `empty` makes a result.
"""

import ctypes
import itertools
import math
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _cuda, _dtypes, _formats, _in_flight, _plain_arrays, _producers
from ._errors import ArgumentError, DTypeError, Error, IdError
from ._library import CData, Path, check, create, ffi, is_path, lib, text
from ._producers import ON_A_GPU, legacy_pointer

# A NumPy array, a PyTorch tensor, or anything with `__dlpack__` or `__cuda_array_interface__`.
Array: TypeAlias = Any

# From this size on, malloc maps fresh pages for each result, and the pool is faster.
POOLED_BYTES = 128 << 10
_BUFFER_OUT = ffi.typeof("rowfeed_buffer **")
# It keeps the GIL.
_copy_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)


class TableBase:
    """A table. Where an array is wanted, all its rows are read."""

    __slots__ = ()

    def _as_tensor(self) -> CData:
        """A `rowfeed_tensor` of the rows, which is valid while this object lives."""
        raise NotImplementedError


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def can_move(value: Any) -> bool:
    """Whether PyTorch can move this. A shared tensor moves again under another sharing strategy."""
    return is_torch(value) and bool(value.is_cpu)


def is_shards(value: object) -> bool:
    """Whether this is a list of arrays, tables or paths. One of numbers is itself an array."""
    if not isinstance(value, (list, tuple)) or not value:
        return False
    first = value[0]
    if is_path(first) or is_shards(first):
        return True
    if hasattr(first, "shape"):
        return len(first.shape) > 0
    return _producers.is_producer(first) or _formats.is_columnar(first)


class View:
    """A `rowfeed_array` over an argument. `pointer` is valid only while the view lives."""

    __slots__ = ("_owner", "pointer", "torch")
    _owner: object
    pointer: CData
    torch: bool  # whether results that follow this argument are PyTorch tensors

    def __init__(self, value: Array, name: str, stream: Any = None, writing: bool = False) -> None:
        self.torch = type(value) is not np.ndarray and is_torch(value)
        if type(value) is np.ndarray:
            self._of_numpy(value, name)
        elif self.torch:
            self._of_torch(_plain_arrays.plain_tensor(value, name), name)
        elif _producers.is_producer(value) and not isinstance(value, np.ndarray):
            self.pointer, self._owner = _producers.borrow(value, name, stream, writing)
        else:
            self._of_numpy(_as_numpy(value, name), name)

    def _of_torch(self, tensor: Array, name: str) -> None:
        try:
            # Three times as fast as `__dlpack__`.
            self._owner = sys.modules["torch"].utils.dlpack.to_dlpack(tensor)
        except (BufferError, RuntimeError, TypeError, ValueError) as cause:
            raise DTypeError(f"{name} is not a dense tensor with data: {cause}") from None
        self.pointer = legacy_pointer(self._owner)

    def _of_numpy(self, array: Array, name: str) -> None:
        try:
            self._owner = array.__dlpack__()
        except (BufferError, TypeError):  # it is read-only, or has a type of ml_dtypes
            self.pointer, self._owner = _producers.describe_numpy(array, name)
        else:
            self.pointer = legacy_pointer(self._owner)

    @property
    def has_contiguous_rows(self) -> bool:
        shape = self.shape
        strides = self.pointer.strides
        packed = (
            n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape) if i
        )
        return not strides or 0 in shape or all(packed)

    @property
    def gpu(self) -> int | None:
        device = self.pointer.device
        return device.device_id if device.device_type in ON_A_GPU else None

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
    if isinstance(value, TableBase):
        return _formats.Rows(value._as_tensor()).to_numpy()
    if is_path(value):
        return _read_file(value, name)
    for part in value if is_shards(value) else [value]:
        _plain_arrays.ensure_plain(part, name)
    try:
        return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise DTypeError(f"{name} cannot be read as an array: {cause}") from None


def _read_file(path: Path, name: str) -> Array:
    try:
        text(path, name)
        opened: _formats.Rows = _formats.open_path(path, None)
        return opened.to_numpy()
    except Error as error:
        raise type(error)(f"{name}, taken as a path: {error}") from None


def integers(value: Any, name: str, stream: Any = None) -> View:
    """A view of ids or flags, which may also be a list or one integer."""
    if type(value) is np.ndarray:
        return View(value, name)
    if isinstance(value, (list, tuple, range, int, np.generic)):
        value = _listed_integers(value, name)
    elif not is_torch(value):
        # Ids are names themselves, whereas a position in anything else stands for an id.
        value = _plain_arrays.without_labels(value) if name == "ids" else value
    elif value.is_cuda and value.ndim > 1:
        with _cuda.on_stream(stream, value.device.index):
            value = value.contiguous()
    elif threading.active_count() > 1 and _is_movable(value):
        value = _copy_at_once(value)
    return View(value, name, stream)


def selection(rows: Any) -> Any:
    """Row numbers or a mask, as an array. A pandas or Arrow mask goes by position."""
    if isinstance(rows, (list, tuple, range)) and not is_shards(rows):
        return _listed_integers(rows, "rows")
    rows = _plain_arrays.without_labels(rows)
    return np.asarray(rows) if _formats.is_columnar(rows) else read_column(rows, "rows")


def few_host_ids(ids: Any, most: int) -> Array | None:
    """The ids as a NumPy array or a PyTorch tensor, if they are up to `most` host integers."""
    if isinstance(ids, (list, tuple, range)) and len(ids) > most:
        return None
    if isinstance(ids, (list, tuple, range, int, np.generic)):
        ids = _listed_integers(ids, "ids")
    if type(ids) is np.ndarray:
        return ids if ids.size <= most and ids.dtype.kind in "iu" else None
    if is_torch(ids) and _is_movable(ids) and not ids.is_complex():
        return ids if ids.numel() <= most else None
    return None


def _listed_integers(value: Any, name: str) -> Array:
    array = _as_numpy(value, name)
    if array.dtype.kind in "uOf":  # what NumPy makes of no items, and of very large ones
        items = np.asarray(value, dtype=object)
        for place, item in np.ndenumerate(items):
            if isinstance(item, (int, np.integer)) and not -(2**63) <= int(item) < 2**63:
                position = ", ".join(map(str, place or [0]))
                raise IdError(f"{name}[{position}] is {item}, which does not fit int64")
        # A mix of uint64 and signed integers becomes float64, and loses digits.
        if array.dtype.kind == "f" and all(isinstance(x, (int, np.integer)) for x in items.flat):
            array = items.astype(np.int64)
    return array if array.size else array.astype(np.int64)


def _is_movable(tensor: Array) -> bool:
    """Whether this is a plain tensor of integers that sending it to a worker could move."""
    torch = sys.modules["torch"]
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.is_cpu
    if not is_plain or tensor.is_floating_point() or tensor.is_neg() or tensor.is_nested:
        return False
    return bool(tensor.numel() > 0)


def _copy_at_once(tensor: Array) -> Array:
    """A copy that no other thread, such as a queue's feeder, can free under a call.

    PyTorch frees the old memory with the GIL held. No bytecode runs between taking the address and
    copying from it, so no other thread gets the GIL meanwhile.
    """
    torch = sys.modules["torch"]
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    size = (1 + sum((length - 1) * step for length, step in axes)) * tensor.element_size()
    (copy,) = map(_copy_memory, map(torch.Tensor.data_ptr, [tensor]), [size])
    return torch.frombuffer(copy, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


def vector(value: Any, name: str) -> View:
    """`integers` with one for each row or id. They may be in shards, and in a file's one column."""
    return integers(read_column(value, name), name)


def read_column(value: Any, name: str) -> Any:
    """Integers that are in a table, a file or shards, as one array. Anything else stays as is."""
    if is_shards(value):
        parts = [_column(part, name) for part in value]
        # NumPy would join uint64 and signed integers as float64.
        if len({part.dtype for part in parts}) > 1:
            parts = [_as_int64(part, name) for part in parts]
        return np.concatenate(parts)
    if isinstance(value, TableBase) or is_path(value):
        return _column(value, name)
    return value


def int64_column(value: Any, name: str) -> Array:
    """A `vector` as a new NumPy array."""
    if isinstance(value, (list, tuple, range)) and not is_shards(value):
        value = _listed_integers(value, name)
    return _as_int64(_column(read_column(value, name), name), name)


def scores(value: Any, name: str) -> Array:
    """Numbers for each row or id as one array. They may come in the same forms as a `vector`."""
    if is_shards(value):
        return np.concatenate([_column(part, name) for part in value])
    return _column(value, name) if isinstance(value, TableBase) or is_path(value) else value


def snapshot(value: Any, name: str) -> Array:
    """A copy that nobody else can change or move. It refuses what a `View` does."""
    if is_torch(value):
        return _plain_arrays.plain_tensor(value, name).clone()
    if isinstance(value, np.ndarray) or not _producers.is_producer(value):
        return _as_numpy(value, name).copy()
    view = View(value, name)
    tensor = create("tensor", lib.rowfeed_tensor_borrow, view.pointer, ffi.NULL, ffi.NULL)
    return _formats.Rows(tensor).to_numpy()


def immovable(value: Any, name: str) -> Any:
    """The argument, or a copy if a callback could have PyTorch move it in the middle of a call."""
    return snapshot(value, name) if can_move(value) else value


def _column(value: Any, name: str) -> Array:
    if is_torch(value):
        value = _plain_arrays.plain_tensor(value, name).cpu()
        if value.dtype is sys.modules["torch"].bfloat16:  # which NumPy lacks
            value = value.float()
    array = _as_numpy(_plain_arrays.without_labels(value) if name == "ids" else value, name)
    column = array[:, 0] if array.shape[1:] == (1,) else array
    if column.ndim != 1:
        raise ArgumentError(f"{name} has shape {list(array.shape)}, but needs one axis")
    return column


def _as_int64(array: Array, name: str) -> Array:
    if array.size and array.dtype.kind not in "iu":
        raise DTypeError(f"{name} has dtype {array.dtype}, but must be integers")
    if array.size and int(array.max()) >= 2**63:
        raise IdError(f"{name} has the value {array.max()}, which does not fit int64")
    return array.astype(np.int64)


def output(value: Array, name: str, stream: Any = None) -> View:
    """A view of an array that the caller gave to be filled."""
    if isinstance(value, np.ndarray):
        if not value.flags.writeable:
            raise ArgumentError(f"{name} is read-only")
        if not value.dtype.isnative or any(step % value.itemsize for step in value.strides):
            raise ArgumentError(f"{name} must have contiguous rows, in this machine's byte order")
    elif is_torch(value):
        if value.requires_grad or value.is_neg() or value.is_conj():
            raise ArgumentError(f"{name} must be a plain tensor that does not require grad")
        # So that autograd notices if it had saved the old contents.
        sys.modules["torch"].autograd.graph.increment_version(value)
    elif not _producers.is_producer(value):
        raise DTypeError(f"{name} is a {type(value).__name__}, but must be an array")
    return View(value, name, stream, writing=True)


def keep_until_done(views: Iterable[View], gpu: int, stream: Any) -> None:
    """Call this after queueing work on the views, so that their memory outlives it.

    PyTorch itself sees to that for work on its current stream.
    """
    kept = [
        view for view in views if view.gpu is not None and (stream is not None or not view.torch)
    ]
    if kept:
        _in_flight.keep(kept, gpu, _cuda.stream_handle(stream, gpu))


def empty(shape: tuple[int, ...], dtype: str, torch: bool) -> Array:
    """An uninitialised result. A large one goes back to a pool when its last view dies."""
    size = math.prod(shape) * _dtypes.size(dtype)
    if size >= POOLED_BYTES:
        out = ffi.new(_BUFFER_OUT)
        check(lib.rowfeed_buffer_new(min(size, sys.maxsize), out))
        buffer = ffi.gc(out[0], lib.rowfeed_buffer_free)
        return over(lib.rowfeed_buffer_get_data(buffer), size, buffer, shape, dtype, torch)
    if torch:
        module = sys.modules["torch"]
        return module.empty(shape, dtype=getattr(module, dtype), device="cpu")
    return np.empty(shape, _dtypes.to_numpy(dtype))


def over(
    data: CData, size: int, owner: object, shape: tuple[int, ...], dtype: str, torch: bool
) -> Array:
    """A result in host memory of the library's, which is not empty. It keeps `owner` alive."""
    memory = _buffer(data, size, owner)
    if torch:
        module = sys.modules["torch"]
        return module.frombuffer(memory, dtype=getattr(module, dtype)).view(shape).detach()
    return np.ndarray(shape, _dtypes.to_numpy(dtype), memory)


def read_only_view(tensor: CData, owner: object) -> Array | None:
    """A `rowfeed_tensor`'s rows in place, if they are one plain shard. It keeps `owner` alive."""
    data = ffi.new("void **")
    stride = ffi.new("int64_t *")
    check(lib.rowfeed_tensor_get_data(tensor, data, stride))
    shape, dtype = _formats.Rows(tensor).layout()
    row_bytes = math.prod(shape[1:]) * _dtypes.size(dtype)
    if not data[0] or row_bytes == 0:
        return None
    reach = (shape[0] - 1) * stride[0]
    lowest = ffi.cast("char *", data[0]) + min(reach, 0)
    memory = memoryview(_buffer(lowest, abs(reach) + row_bytes, (tensor, owner))).toreadonly()
    steps = [math.prod(shape[axis + 1 :]) * _dtypes.size(dtype) for axis in range(1, len(shape))]
    # Over an array, since NumPy would reach through a memoryview to what is writable behind it.
    whole = np.frombuffer(memory, np.uint8)
    return np.ndarray(shape, _dtypes.to_numpy(dtype), whole, -min(reach, 0), (stride[0], *steps))


def _buffer(data: CData, size: int, owner: object) -> Any:
    # This destructor only holds the owner. One in Python would swallow a Ctrl-C, and leak.
    return ffi.buffer(ffi.gc(data, {None: owner}.get), size)


def as_torch(array: Array) -> Array:
    return sys.modules["torch"].from_numpy(array)
