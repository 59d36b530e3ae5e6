"""Makes C tensors of NumPy arrays, of extents and of other tensors."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _dtypes, _producers
from .._library import CData, call, create, ffi, lib, result


class Rows(NamedTuple):
    tensor: CData  # a `rowfeed_tensor`
    lenders: Sequence[object] = ()  # what it borrows from

    def layout(self) -> tuple[tuple[int, ...], str]:
        """The shape and the dtype."""
        layout = result("layout", lib.rowfeed_tensor_get_layout, self.tensor)
        return tuple(ffi.unpack(layout.shape, layout.ndim)), _dtypes.name_of(layout.dtype)

    def slice(self, start: int, stop: int) -> "Rows":
        return Rows(
            create("tensor", lib.rowfeed_tensor_slice, self.tensor, start, stop), self.lenders
        )

    def select(self, rows: Any) -> "Rows":
        pointer, _kept = describe(rows)
        return Rows(create("tensor", lib.rowfeed_tensor_select, self.tensor, pointer), self.lenders)

    def to_numpy(self) -> Any:
        """A copy of all the rows."""
        shape, dtype = self.layout()
        out = np.empty(shape, _dtypes.to_numpy(dtype))
        ids, _kept_ids = describe(np.arange(shape[0]))
        target, _kept_out = describe(out)
        call(lib.rowfeed_tensor_gather, self.tensor, ids, target, ffi.NULL)
        return out


def describe(array: Any) -> tuple[CData, object]:
    """A `rowfeed_array` over a NumPy array, and what keeps it valid."""
    return _producers.describe_numpy(array, "rows")


def borrow(array: Any) -> Rows:
    pointer, kept = describe(array)
    return Rows(create("tensor", lib.rowfeed_tensor_borrow, pointer, ffi.NULL, ffi.NULL), [kept])


def open_extents(
    path: str | bytes, dtype: Any, row_shape: Sequence[int], extents: list[tuple[int, int, int]]
) -> Rows:
    """Each extent is an offset, a count of rows and a stride, as in a `rowfeed_extent`."""
    layout = _dtypes.to_c(dtype, "the table"), list(row_shape), len(row_shape)
    open_them = lib.rowfeed_tensor_open_extents
    return Rows(create("tensor", open_them, os.fsencode(path), *layout, extents, len(extents)))


def concat(parts: Sequence[Rows], paths: Sequence[str] | None = None) -> Rows:
    """With the `paths` of a folder's shards, it makes that folder's checks."""
    tensors = [part.tensor for part in parts]
    lenders = [lender for part in parts for lender in part.lenders]
    if paths is None:
        return Rows(create("tensor", lib.rowfeed_tensor_concat, tensors, len(tensors)), lenders)
    texts = [ffi.new("char[]", os.fsencode(path)) for path in paths]
    return Rows(create("tensor", lib.rowfeed_shards_join, texts, tensors, len(tensors)), lenders)
