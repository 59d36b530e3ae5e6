"""The unified tensor.

`tensor_handle` makes a `rowfeed_tensor` of one shard, whatever its form: it borrows an array, maps
a file, or takes another table's rows. The constructor joins those, without a copy.
"""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from . import _cuda, _dtypes, _formats
from ._arrays import View, is_shards, is_torch
from ._errors import ArgumentError, DTypeError
from ._formats import Progress
from ._formats.tensors import open_extents
from ._handle import Handle, Lenders, join_lenders
from ._library import CData, Path, call, create, ffi, integer, is_path, lengths_of, lib, text
from ._table import Table


class UnifiedTensor(Table):
    """Shards that read as one immutable table, by row number.

    A shard is an array, another table, anything that PyArrow takes, a Hugging Face `Dataset`, or
    the path of a table file, of a folder of them, or a pattern such as "part*.npy". `name` picks a
    column or a tensor where there are several. A file is mapped, unless it has to be decoded, as
    Parquet does. `progress(done, total)` then hears of the rows so far.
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
        progress: Progress = None,
    ) -> None:
        shards = shards if isinstance(shards, (list, tuple)) else [shards]
        if devices is not None and not hasattr(devices, "__len__"):
            raise DTypeError(f"devices is {devices!r}, but must be a list with one for each shard")
        if devices is not None and len(devices) != len(shards):
            raise ArgumentError(f"there are {len(shards)} shards, but {len(devices)} devices")
        check_shards(shards, name)
        if devices is None and are_decoded_together(shards):
            shards = [as_tensor(_opened(shards, name, progress))]
        elif name is not None or progress is not None:
            shards = [
                as_tensor(_opened([one], name, progress, copy)) if _has_columns(one, name) else one
                for one in shards
            ]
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

    @classmethod
    def open_raw(
        cls, path: Path, dtype: Any, row_shape: int | Sequence[int], offset: int = 0
    ) -> "UnifiedTensor":
        """Maps a file with no header: rows of that dtype and shape, from `offset` to its end."""
        if not _dtypes.is_native(dtype):
            raise DTypeError(
                f"dtype is {dtype!r}, but a raw file must be in this machine's byte order"
            )
        extent = integer(offset, "offset"), -1, 0
        rows = open_extents(text(path, "path"), dtype, lengths_of(row_shape, "row_shape"), [extent])
        return cls.__new__(cls)._adopt(handle_of(rows))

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

        return as_tensor(Handle(make, lenders))


def check_shards(shards: Sequence[Any], name: str | None) -> None:
    """The checks of a list of shards that come before any is opened."""
    if len(shards) > (limit := lib.ROWFEED_MAX_SHARDS):
        raise ArgumentError(
            f"there are {len(shards)} shards, but the limit is {limit}; join some of them"
        )
    if name is not None and not any(map(_formats.has_columns, shards)):
        raise ArgumentError(f"name is {name!r}, but only files and Arrow tables have named columns")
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


def as_tensor(handle: Handle) -> UnifiedTensor:
    return UnifiedTensor.__new__(UnifiedTensor)._adopt(handle)


def handle_of(rows: _formats.Rows) -> Handle:
    return Handle(lambda: rows.tensor, Lenders(arrays=rows.lenders))


def are_decoded_together(shards: Sequence[Any]) -> bool:
    """Whether they are files that may need decoding. Those then share one piece of memory."""
    return len(shards) > 1 and all(is_path(one) and _formats.is_foreign_name(one) for one in shards)


def _has_columns(shard: Any, name: str | None) -> bool:
    """A data frame of numbers is a matrix, unless a name picks one of its columns."""
    if name is None:
        return is_path(shard) or _formats.is_columnar(shard)
    return _formats.has_columns(shard)


def _opened(
    items: Sequence[Any], name: str | None = None, progress: Progress = None, copy: bool = False
) -> Handle:
    """A tensor of paths, or of objects that have columns."""
    if len(items) == 1 and is_path(items[0]):
        return handle_of(_formats.open_path(items[0], name, progress))
    sources = _formats.find_sources(items)
    return handle_of(_formats.load_rows(items, sources, name, progress, copy=copy))


def _placed(shard: Any, name: str, gpu: int | None, copy: bool) -> Handle:
    """A tensor of the shard on that GPU, or with None on the host."""
    is_array = not (isinstance(shard, Table) or _has_columns(shard, None) or is_shards(shard))
    home = View(shard, name).gpu if is_array else None
    if gpu is None:
        return tensor_handle(shard, name, copy or home is not None)
    source = tensor_handle(shard, name)
    if home == gpu and not copy:
        return source
    return Handle(lambda: create("tensor", lib.rowfeed_tensor_to_device, source.get(), gpu))


def named_tensor(
    rows: Any, name: str | None, progress: Progress = None, copy: bool = False
) -> Handle:
    """`tensor_handle` for a call that takes a `name`."""
    if name is None and progress is None:
        return tensor_handle(rows, copy=copy)
    return UnifiedTensor(rows, copy=copy, name=name, progress=progress)._handle


def tensor_handle(rows: Any, name: str = "rows", copy: bool = False) -> Handle:
    """A `rowfeed_tensor` over an array, a path, a tensor, a store, or a list of those."""
    if isinstance(rows, UnifiedTensor):
        return rows._handle
    if isinstance(rows, Table):
        store = rows._handle
        function = lib.rowfeed_store_get_tensor
        return Handle(lambda: create("tensor", function, store.get()), store.lenders)
    if _has_columns(rows, None):
        return _opened([rows], copy=copy)
    if is_shards(rows):
        return UnifiedTensor(rows, copy=copy)._handle
    view = View(rows, name)
    if copy:
        return Handle(lambda: create("tensor", lib.rowfeed_tensor_new, view.pointer))
    if (mapped := _formats.memmap_tensor(rows)) is not None:
        return handle_of(mapped)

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
