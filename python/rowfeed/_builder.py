"""The tensor builder, which fills shared memory block by block."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from . import _arrays, _dtypes
from ._arrays import Array, View, is_shards
from ._handle import Handle
from ._library import call, create, ffi, handle_address, integer, lengths_of, lib
from ._tensor import UnifiedTensor, as_tensor


class TensorBuilder:
    """Fills a table in shared memory block by block, so that it is never held twice.

    Blocks may come in any order, and from any number of threads at once.
    """

    def __init__(self, shape: int | Sequence[int], dtype: Any) -> None:
        lengths = lengths_of(shape, "shape")
        c_dtype = _dtypes.to_c(dtype, "the table")
        new = lib.rowfeed_tensor_builder_new
        self._builder = create("tensor_builder", new, lengths, len(lengths), c_dtype)
        self._row_shape = tuple(lengths[1:])
        self._dtype = _dtypes.name_of(ffi.new("rowfeed_dtype *", c_dtype))

    @property
    def c_pointer(self) -> int:
        """The address of this object's `rowfeed_tensor_builder *`, for an extension."""
        return handle_address(self._builder)

    def write(self, first_row: int, rows: Array) -> None:
        """Copies `rows` in from `first_row` on."""
        self._write(integer(first_row, "first_row"), rows)

    def _write(self, first: int, rows: Array) -> int:
        """Returns the row after the last."""
        if is_shards(rows):
            return functools.reduce(self._write, rows, first)
        view = View(rows, "rows")
        call(lib.rowfeed_tensor_builder_write, self._builder, first, view.pointer)
        return first + view.shape[0]

    @contextlib.contextmanager
    def fill(self, start: int, stop: int) -> Iterator[Array]:
        """Gives the rows from `start` up to `stop` as a NumPy array, to fill in place.

        They count as written if the `with` block ends without an exception.
        """
        start = integer(start, "start")
        stop = integer(stop, "stop")
        data = ffi.new("void **")
        call(lib.rowfeed_tensor_builder_lend, self._builder, start, stop, data)
        shape = (stop - start, *self._row_shape)
        size = math.prod(shape) * _dtypes.size(self._dtype)
        if size == 0:
            block = np.empty(shape, _dtypes.to_numpy(self._dtype))
        else:
            block = _arrays.over(data[0], size, self._builder, shape, self._dtype, torch=False)
        try:
            yield block
        finally:
            block.flags.writeable = False
        call(lib.rowfeed_tensor_builder_commit, self._builder, start, stop)

    def finish(self) -> UnifiedTensor:
        """The table, without a copy. It is an error while a row has not been written."""
        finish = lib.rowfeed_tensor_builder_finish
        return as_tensor(Handle(lambda: create("tensor", finish, self._builder)))
