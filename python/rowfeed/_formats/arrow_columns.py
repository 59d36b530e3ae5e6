"""Turns the columns of Arrow tables into NumPy rows, without a copy where their values allow it.

Lists, fixed-size lists and tensors are unwrapped level by level, down to their numbers. At each
level a null, or a list of another length, is an error that names its row.
"""

import contextlib
import importlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._errors import DTypeError, Error, FormatError, OutOfMemoryError
from .._strings import Strings, is_arrow_text
from .source import Column, Holds, Shape


class BadRowError(FormatError):
    """A row is null, or has another shape than the others."""


def require_pyarrow(label: str) -> Any:
    try:
        return importlib.import_module("pyarrow")
    except ImportError:
        message = f"{label} is read through PyArrow; install it with: pip install 'rowfeed[arrow]'"
        raise FormatError(message) from None


@contextlib.contextmanager
def reading(label: str) -> Iterator[Any]:
    """Gives PyArrow, and makes its errors name the file."""
    pyarrow = require_pyarrow(label)
    try:
        yield pyarrow
    except Error:
        raise
    except MemoryError as cause:
        raise OutOfMemoryError(f"{label}: it is damaged, or memory has run out: {cause}") from None
    except (pyarrow.ArrowException, OSError, ValueError) as cause:
        raise FormatError(f"{label}: it is truncated or damaged: {cause}") from None


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    checks = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    views = pa.types.is_list_view, pa.types.is_large_list_view
    return any(check(kind) for check in checks + views)


def _unwrapped(kind: Any) -> tuple[Any, list[int]]:
    """The type of the values inside any lists, and each list's length, or 0 if it is not fixed."""
    import pyarrow as pa

    lengths = []
    while True:
        if isinstance(kind, pa.BaseExtensionType):
            kind = kind.storage_type
        elif pa.types.is_dictionary(kind):
            kind = kind.value_type
        elif _is_list(kind):
            lengths.append(getattr(kind, "list_size", 0))
            kind = kind.value_type
        else:
            return kind, lengths


def _is_number(kind: Any) -> bool:
    import pyarrow as pa

    return any(
        check(kind) for check in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    )


def _values(array: Any) -> Any:
    """A read-only view of numbers that have no nulls, or a copy of bools.

    PyArrow's `to_numpy` would import pandas, which takes more memory than all the rest of an open.
    """
    import pyarrow as pa

    kind = array.type
    if pa.types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False)
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    dtype = np.dtype(f"{letter}{kind.byte_width}")
    if len(array) == 0:
        return np.empty(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    values.flags.writeable = False
    return values


def columns_of(schema: Any) -> list[Column]:
    # pandas saves a frame's labels as a column.
    labels = (schema.pandas_metadata or {}).get("index_columns", [])
    columns = []
    for field in schema:
        values, lengths = _unwrapped(field.type)
        holds = Holds.VECTORS if lengths else Holds.NUMBERS
        can_be_rows = _is_number(values) and field.name not in labels
        columns.append(Column(field.name, holds if can_be_rows else Holds.OTHER, str(field.type)))
    return columns


class ColumnReader:
    """Reads the arrays of one column. `where` names its file and itself."""

    def __init__(self, label: str, name: str | None, kind: Any) -> None:
        self._where = label if name is None else f"{label}: column {name!r}"
        self._kind = kind

    def no_rows(self) -> Any:
        """An empty array, with as much of the shape of a row as the type gives."""
        import pyarrow as pa

        return self.rows(pa.nulls(0, self._kind), 0, None)

    def blocks(self, arrays: Iterable[Any], first: int, row_shape: Shape | None) -> Iterator[Any]:
        """The rows of each array that has any. `first` is the number of the first in its file."""
        for array in filter(len, arrays):
            rows = self.rows(array, first, row_shape)
            row_shape = rows.shape[1:]
            first += len(rows)
            yield rows

    def rows(self, array: Any, first: int, row_shape: Shape | None) -> Any:
        import pyarrow as pa

        if not _is_number(_unwrapped(self._kind)[0]):
            raise DTypeError(f"{self._where} has type {self._kind}, but rows must be numbers")
        array.validate()
        is_tensor = isinstance(self._kind, pa.FixedShapeTensorType)
        shape = [len(array)]
        while _is_list((array := self._plain(array, first, math.prod(shape[1:]))).type):
            known = row_shape[len(shape) - 1 :] if row_shape and not is_tensor else ()
            shape.append(self._length(array, first, math.prod(shape[1:]), *known[:1]))
            array = array.flatten()
        rows = _values(array)
        if not is_tensor:
            return rows.reshape(shape)
        axes = self._kind.permutation or range(len(self._kind.shape))
        return rows.reshape(shape[0], *self._kind.shape).transpose(0, *(1 + axis for axis in axes))

    def _plain(self, array: Any, first: int, per_row: int) -> Any:
        """The array without any extension or dictionary, after a check that it has no null."""
        import pyarrow as pa

        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if isinstance(array, pa.DictionaryArray):
            array = array.dictionary_decode()
        if array.null_count:
            row = first + int(np.argmax(np.asarray(array.is_null()))) // per_row
            raise BadRowError(f"{self._where}: row {row} has a null; fill it, or leave the row out")
        return array

    def _length(self, lists: Any, first: int, per_row: int, expected: int | None = None) -> int:
        """The length that all the lists have."""
        if hasattr(lists.type, "list_size"):
            lengths = np.array([lists.type.list_size])
        elif hasattr(lists, "sizes"):
            lengths = _values(lists.sizes)
        else:
            lengths = np.diff(_values(lists.offsets)) if len(lists) else np.zeros(1, int)
        expected = int(lengths[0]) if expected is None else expected
        if (lengths != expected).any():
            position = int(np.argmax(lengths != expected))
            raise BadRowError(
                f"{self._where}: row {first + position // max(per_row, 1)} has {lengths[position]} "
                f"values, but the rows before it have {expected}; all must be equally long"
            )
        return expected

    def ids(self, column: Any) -> Any:
        """A whole chunked array, as integers or as `Strings`."""
        import pyarrow as pa

        values, lengths = _unwrapped(self._kind)
        if lengths or not (pa.types.is_integer(values) or is_arrow_text(values)):
            raise DTypeError(
                f"{self._where} has type {self._kind}, but ids are integers or strings"
            )
        column.validate(full=True)
        chunks = []
        first = 0
        for chunk in column.chunks:
            chunks.append(self._plain(chunk, first, 1))
            first += len(chunk)
        plain = pa.chunked_array(chunks, values)
        return Strings.of_arrow(plain) if is_arrow_text(values) else plain.to_numpy().copy()
