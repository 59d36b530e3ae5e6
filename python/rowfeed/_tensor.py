"""The unified tensor and its builder.

`tensor_handle` makes a `rowfeed_tensor` of one shard, whatever its form: it borrows an array, maps
a file, or takes another table's rows. The constructor joins those, without a copy.
"""

import functools
import os
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _cuda, _dtypes
from ._arrays import Array, View, is_shards, is_torch
from ._errors import ArgumentError, DTypeError
from ._handle import Handle, Lenders, join_lenders
from ._library import CData, Path, call, create, ffi, integer, is_path, lib, text
from ._table import Table


class UnifiedTensor(Table):
    """Shards that read as one immutable table, by row number.

    A shard is an array, another table, or the path of a table file, of a folder of them, or a
    pattern such as "part*.npy". A file is mapped; `name` picks one tensor of each that has several.
    An array is borrowed, and changes to it show until the table is first exported or read by a GPU.
    `copy=True` copies it to shared memory at once.
    `devices[i]` is the GPU to which shard `i` goes, or None for the host. Without `devices`, each
    shard stays where it is.
    """

    _kind = "tensor"

    def __init__(
        self,
        shards: Any,
        devices: Sequence[int | None] | None = None,
        *,
        copy: bool = False,
        name: str | None = None,
    ) -> None:
        shards = shards if isinstance(shards, (list, tuple)) else [shards]
        if devices is not None and not hasattr(devices, "__len__"):
            raise DTypeError(f"devices is {devices!r}, but must be a list with one for each shard")
        if devices is not None and len(devices) != len(shards):
            raise ArgumentError(f"there are {len(shards)} shards, but {len(devices)} devices")
        check_shards(shards, name)
        if name is not None:
            shards = [_wrap(_opened(one, "path", name)) if is_path(one) else one for one in shards]
        parts = [
            tensor_handle(shard, f"shards[{i}]", copy)
            if devices is None
            else _placed(shard, f"shards[{i}]", _cuda.ordinal(devices[i], f"devices[{i}]"), copy)
            for i, shard in enumerate(shards)
        ]

        def make() -> CData:
            pointers = [part.get() for part in parts]
            return create("tensor", lib.rowfeed_tensor_concat, pointers, len(pointers))

        self._adopt(Handle(make, join_lenders(parts, lib.rowfeed_tensor_get_layout)))

    def _as_tensor(self) -> CData:
        return self._handle.get()

    def slice(self, start: int, stop: int) -> "UnifiedTensor":
        """The rows from `start` up to `stop` as a table, without a copy."""
        start = integer(start, "start")
        stop = integer(stop, "stop")
        whole = self._handle
        lenders, touched = whole.lenders.slice(start, stop)

        def make() -> CData:
            return create("tensor", lib.rowfeed_tensor_slice, whole.get(touched), start, stop)

        return _wrap(Handle(make, lenders))


def check_shards(shards: Sequence[Any], name: str | None) -> None:
    """The checks of a list of shards that come before any is opened."""
    if len(shards) > (limit := lib.ROWFEED_MAX_SHARDS):
        raise ArgumentError(
            f"there are {len(shards)} shards, but the limit is {limit}; join some of them"
        )
    if name is not None and not any(map(is_path, shards)):
        raise ArgumentError(f"name is {name!r}, but only files have named tensors")
    if len(shards) > 1 and all(map(is_path, shards)):
        _warn_of_text_order(shards)


def in_shard_order(paths: Sequence[str]) -> list[str]:
    """Paths that differ only in their numbers, in a folder's order. Others keep their own."""
    texts = [ffi.new("char[]", text(path, f"shards[{i}]")) for i, path in enumerate(paths)]
    order = ffi.new("size_t[]", len(paths))
    call(lib.rowfeed_shards_get_order, texts, len(paths), order)
    return [paths[position] for position in order]


def _warn_of_text_order(shards: Sequence[Path]) -> None:
    """`sorted(glob(...))` puts part10 before part2, which is seldom meant."""
    paths = list(map(os.fsdecode, shards))
    if paths == sorted(paths):
        for given, natural in zip(paths, in_shard_order(paths), strict=True):
            if given != natural:
                message = (
                    f"a list of shards keeps its order, in which {given} is before {natural}; for "
                    'the order of their numbers, pass their folder or a pattern such as "part*.npy"'
                )
                return warnings.warn(message, RuntimeWarning, stacklevel=4)


def _wrap(handle: Handle) -> UnifiedTensor:
    return UnifiedTensor.__new__(UnifiedTensor)._adopt(handle)


def _opened(path: Path, argument: str, name: str | None = None) -> Handle:
    file = text(path, argument)
    tensor_name = ffi.NULL if name is None else text(name, "name")
    return Handle(lambda: create("tensor", lib.rowfeed_tensor_open, file, tensor_name))


def _placed(shard: Any, name: str, gpu: int | None, copy: bool) -> Handle:
    """A tensor of the shard on that GPU, or with None on the host."""
    is_array = not (isinstance(shard, Table) or is_path(shard) or is_shards(shard))
    home = View(shard, name).gpu if is_array else None
    if gpu is None:
        return tensor_handle(shard, name, copy or home is not None)
    source = tensor_handle(shard, name)
    if home == gpu and not copy:
        return source
    return Handle(lambda: create("tensor", lib.rowfeed_tensor_to_device, source.get(), gpu))


def tensor_handle(rows: Any, name: str = "rows", copy: bool = False) -> Handle:
    """A `rowfeed_tensor` over an array, a path, a tensor, a store, or a list of those."""
    if isinstance(rows, UnifiedTensor):
        return rows._handle
    if isinstance(rows, Table):
        store = rows._handle
        function = lib.rowfeed_store_get_tensor
        return Handle(lambda: create("tensor", function, store.get()), store.lenders)
    if is_path(rows):
        return _opened(rows, name)
    if is_shards(rows):
        return UnifiedTensor(rows, copy=copy)._handle
    view = View(rows, name)
    if copy:
        return Handle(lambda: create("tensor", lib.rowfeed_tensor_new, view.pointer))

    def borrow(view: View) -> CData:
        return create("tensor", lib.rowfeed_tensor_borrow, view.pointer, ffi.NULL, ffi.NULL)

    if not view.has_contiguous_rows:  # the library copies these, and needs them no longer
        return Handle(lambda: borrow(view))
    if is_torch(rows):
        # An alias keeps its shape and its storage, whatever is done to `rows` itself.
        alias = rows.detach().resolve_neg().resolve_conj()
        lenders = Lenders(arrays=[alias], tensors=[alias], stops=view.shape[:1])
        return Handle(lambda: borrow(View(alias, name)), lenders)
    return Handle(lambda: borrow(view), Lenders(arrays=[view, rows]))


class TensorBuilder:
    """Fills a table in shared memory block by block, so that it is never held twice."""

    def __init__(self, shape: int | Sequence[int], dtype: Any) -> None:
        lengths = [integer(n, "shape") for n in np.atleast_1d(np.asarray(shape, dtype=object))]
        c_dtype = _dtypes.to_c(dtype, "the table")
        new = lib.rowfeed_tensor_builder_new
        self._builder = create("tensor_builder", new, lengths, len(lengths), c_dtype)
        self._exclusive = threading.Lock()

    def write(self, first_row: int, rows: Array) -> None:
        """Copies `rows` in from `first_row` on. Blocks may come in any order, from any thread."""
        self._write(integer(first_row, "first_row"), rows)

    def _write(self, first: int, rows: Array) -> int:
        """Returns the row after the last."""
        if is_shards(rows):
            return functools.reduce(self._write, rows, first)
        view = View(rows, "rows")
        with self._exclusive:
            call(lib.rowfeed_tensor_builder_write, self._builder, first, view.pointer)
        return first + view.shape[0]

    def finish(self) -> UnifiedTensor:
        """The table, without a copy. It is an error while a row has not been written."""
        with self._exclusive:
            made = Handle(
                lambda: create("tensor", lib.rowfeed_tensor_builder_finish, self._builder)
            )
        return _wrap(made)
