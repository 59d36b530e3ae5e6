"""Files of `torch.save`, read without PyTorch and without running anything.

Such a file is a zip archive. Its `data.pkl` describes each tensor, and each storage is a member of
its own, not compressed. The pickle is read with stand-ins for the few names that tensors and dicts
need. Any other name is refused, and nothing is ever imported.
"""

import collections
import functools
import io
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import _dtypes
from .._errors import DTypeError, FormatError
from .mappings import MappedFile
from .source import Column, FileSource, Holds, Piece
from .tensors import Rows, borrow, open_extents

_MAX_PICKLE_BYTES = 64 << 20
_STORAGE_DTYPES = {
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
# Of the header before a zip member's data: its size, and its two fields that count what follows it.
_LOCAL_HEADER = struct.Struct("<26xHH")


class _Storage(NamedTuple):
    key: str
    dtype: str


class _Tensor(NamedTuple):
    storage: str
    dtype: str
    offset: int  # like the strides, in elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flags: Mapping[str, bool]  # "neg" and "conj"


def _tensor_v2(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    _requires_grad, _hooks, *flags = rest
    axes = tuple(shape), tuple(strides)
    return _Tensor(storage.key, storage.dtype, offset, *axes, dict(*filter(None, flags)))


def _tensor_v3(storage: _Storage, *rest: Any) -> _Tensor:
    *as_in_v2, dtype = rest[:6]
    return _tensor_v2(_Storage(storage.key, dtype), *as_in_v2, *rest[6:])


def _first(value: Any, *_rest: Any) -> Any:
    return value


def _with_attributes(rebuild: Any, _kind: Any, arguments: Any, _attributes: Any) -> Any:
    return rebuild(*arguments)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
    "torch.Tensor": _first,
    "torch.Size": _first,
    "torch.device": _first,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.storage") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if module == "torch" and _dtypes.is_known(name):
            return name
        if (stand_in := _STAND_INS.get(f"{module}.{name}")) is None:
            raise FormatError(
                f"it is a PyTorch file that needs {module}.{name}, which is never loaded, since "
                "that can run code; save just a dense tensor, or a dict of them"
            )
        # A new object, since a pickle can set the attributes of what it is given.
        return functools.partial(stand_in)

    def persistent_load(self, identifier: Any) -> _Storage:
        _kind, dtype, key, _device, _count = identifier
        return _Storage(key, dtype)


def _unpickle(pickled: bytes) -> Any:
    # The unpickler allocates for a length or a memo index before it finds that the data lacks it,
    # so one damaged byte could cost gigabytes. `genops` fails for such a length.
    for opcode, argument, _position in pickletools.genops(pickled):
        if opcode.name in ("PUT", "LONG_BINPUT") and int(argument or 0) > len(pickled):
            raise ValueError(f"its pickle names object {argument}")
    return _Unpickler(io.BytesIO(pickled)).load()


def _named_tensors(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, _Tensor]]:
    """The keys that lead to a tensor are joined by dots, as in a module's state."""
    if isinstance(value, _Tensor):
        yield name, value
    elif isinstance(value, (dict, list, tuple)) and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_tensors(item, f"{name}.{key}" if name else str(key), seen)


def _pickle_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo | None:
    return next((one for one in archive.infolist() if one.filename.endswith("/data.pkl")), None)


def is_pytorch_file(path: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return _pickle_member(archive) is not None
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        return False  # the library says what is wrong with it


class PyTorchFile(FileSource):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        try:
            with zipfile.ZipFile(path) as archive:
                self._read_directory(archive)
        except FormatError as error:
            raise FormatError(f"{path}: {error}") from None
        except Exception as cause:  # a damaged pickle may raise anything
            raise FormatError(f"{path}: it is a damaged PyTorch file: {cause!r}") from None

    def _read_directory(self, archive: zipfile.ZipFile) -> None:
        pickled = _pickle_member(archive)
        assert pickled is not None
        if (size := pickled.file_size) > _MAX_PICKLE_BYTES:
            raise FormatError(
                f"its list of tensors has {size} bytes; the limit is {_MAX_PICKLE_BYTES}"
            )
        folder = pickled.filename.removesuffix("data.pkl")
        self._members = {one.filename.removeprefix(folder): one for one in archive.infolist()}
        order = self._members.get("byteorder")
        self._is_big_endian = order is not None and archive.read(order) == b"big"
        contents = _unpickle(archive.read(pickled))
        self._tensors = list(_named_tensors(contents, "", set()))
        if not self._tensors:
            raise FormatError(f"it holds a {type(contents).__name__} with no tensor in it")
        self._is_one_tensor = isinstance(contents, _Tensor)

    def columns(self) -> list[Column]:
        return [
            Column(
                name, Holds.VECTORS if one.shape else Holds.OTHER, f"{one.dtype} {list(one.shape)}"
            )
            for name, one in ([] if self._is_one_tensor else self._tensors)
        ]

    def _array(self, name: str | None) -> tuple[Any, MappedFile]:
        """The tensor as a view of the file, unless a flag says that its values are others."""
        tensor = dict(self._tensors)[name or ""]
        if not tensor.shape:
            raise DTypeError(f"{self.path}: the tensor is one number, but a table needs an axis")
        file = MappedFile(self.path)
        try:
            member = self._members[f"data/{tensor.storage}"]
            lengths = _LOCAL_HEADER.unpack_from(file.bytes, member.header_offset)
            start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
            is_whole = file.bytes[member.header_offset : member.header_offset + 4] == b"PK\x03\x04"
            if member.compress_type != zipfile.ZIP_STORED or not is_whole:
                raise ValueError("its data is compressed, or is not where the archive says")
            storage = np.frombuffer(file.bytes, np.uint8, member.file_size, start)
            dtype = _dtypes.to_numpy(tensor.dtype).newbyteorder(">" if self._is_big_endian else "<")
            strides = [step * dtype.itemsize for step in tensor.strides]
            array = np.ndarray(
                tensor.shape, dtype, storage, tensor.offset * dtype.itemsize, strides
            )
        except (KeyError, TypeError, ValueError, struct.error) as cause:
            raise FormatError(f"{self.path}: it is a damaged PyTorch file: {cause!r}") from None
        array = np.conjugate(array) if tensor.flags.get("conj") else array
        return np.negative(array) if tensor.flags.get("neg") else array, file

    def in_place(self, name: str | None) -> Rows | None:
        array, file = self._array(name)
        if array.size == 0:
            return borrow(array.copy())
        if (extent := file.region.extent_of(array)) is None:
            return None
        return open_extents(self.path, array.dtype, array.shape[1:], [extent])

    def pieces(self, name: str | None) -> list[Piece]:
        return [Piece.of(self._array(name)[0])]

    def ids(self, name: str) -> Any:
        return self._array(name)[0].copy()
