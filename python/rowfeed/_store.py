"""The feature store: a table whose rows are looked up by id.

The constructor turns its arguments into `rowfeed_store_options`. The rows come from one of three C
functions, which `_source` picks: for a file, for a tensor, or for shards that may bring their own
ids. `rows_and_ids` reads the same forms for those who need the rows and the ids apart.
"""

import dataclasses
import os
from collections.abc import Callable, Collection, Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from . import _arrays, _cuda, _formats, _plain_arrays
from ._arrays import Array, View
from ._errors import ArgumentError, DTypeError, IdError
from ._formats import Progress
from ._formats.source import ensure_column
from ._handle import NO_LENDERS, Handle, Lenders, join_lenders
from ._library import (
    CData,
    Path,
    call,
    check,
    create,
    ffi,
    integer,
    is_path,
    lib,
    options,
    result,
    text,
)
from ._strings import Strings, as_strings
from ._table import Table, find_each
from ._tensor import (
    UnifiedTensor,
    are_decoded_together,
    as_tensor,
    check_shards,
    handle_of,
    named_tensor,
    tensor_handle,
)

T = TypeVar("T", bound="FeatureStore")

_STORAGES = {
    None: lib.ROWFEED_STORAGE_PLAIN,
    "f16": lib.ROWFEED_STORAGE_F16,
    "bf16": lib.ROWFEED_STORAGE_BF16,
    "int8": lib.ROWFEED_STORAGE_INT8,
}


def storage_code(storage: object) -> int:
    if not (storage is None or isinstance(storage, str)) or storage not in _STORAGES:
        raise ArgumentError(f"storage is {storage!r}, but must be 'f16', 'bf16', 'int8' or None")
    return int(_STORAGES[storage])


def keep_storage(rows: object, storage: object) -> None:
    """Fails if a compressed store would be replaced, in silence, by a larger copy."""
    if storage is None and isinstance(rows, FeatureStore) and rows.storage:
        raise ArgumentError(
            f"rows is a store with storage {rows.storage!r}, which would be lost; pass the storage "
            "again, or UnifiedTensor(rows) for a decoded copy"
        )


class FeatureStore(Table):
    """An immutable table whose rows are looked up by id.

    `rows` is what a `UnifiedTensor` takes, with its `name` and `progress`. Stores among the
    shards, saved ones too, bring their ids. Otherwise an id is a row number, unless one of these
    maps is given:

    - `id2index[id]` is the row of `id`, or negative if it has none.
    - `ids[row]` is the id of `row`: any 64-bit values or any strings, but none twice. `ids` may
      also be the name of a column of `rows`.

    A share of the rows, set by `split_ratio` or `gpu_bytes`, is also kept on GPUs: the first rows,
    or those with the highest `hotness`. It is split over the GPUs of each of the `device_groups`,
    which by default follow peer access, or under torchrun are this rank's own GPU. `device` is the
    GPU that lookups by PyTorch ids go to. With `host_copy=False`, rows that are on GPUs are not
    kept on the host as well, so reading them needs CUDA.

    Of the rows that are in files, `host_bytes` are also held in shared memory, again the first or
    the hottest. Workers that import the store share them. The rest are read as they are looked up.

    With a `storage` of "f16", "bf16" or "int8" (scaled per row), the store holds a compressed copy
    of a float table in place of `rows`, on the host and on GPUs. Lookups decode it.
    """

    _kind = "store"

    def __init__(
        self,
        rows: Any,
        *,
        id2index: Array = None,
        ids: Array = None,
        hotness: Array = None,
        split_ratio: float = 0.0,
        gpu_bytes: int | None = None,
        host_bytes: int | None = None,
        host_copy: bool = True,
        device_groups: Sequence[Sequence[int]] | None = None,
        device: int | None = None,
        storage: str | None = None,
        name: str | None = None,
        progress: Progress = None,
    ) -> None:
        if not isinstance(split_ratio, Real):
            raise DTypeError(f"split_ratio is {split_ratio!r}, but must be a number")
        if not isinstance(host_copy, (bool, np.bool_)):
            raise DTypeError(f"host_copy is {host_copy!r}, but must be True or False")
        gpu_budget = _byte_count(gpu_bytes, "gpu_bytes")
        host_budget = _byte_count(host_bytes, "host_bytes")
        gpu = _cuda.ordinal(device)
        group_devices, group_sizes = _groups(device_groups)
        code = storage_code(storage)
        # GPUs read a copy anyway. Made now, it spares them a second tier if PyTorch moves `rows`.
        for_gpus = (split_ratio or gpu_budget or gpu is not None) and storage is None
        for_gpus = for_gpus and (host_copy or not (split_ratio or gpu_budget))
        copy = bool(for_gpus and _arrays.is_torch(rows) and rows.is_cpu and not rows.is_pinned())
        if id2index is not None or ids is not None:
            rows = _without_labels(rows, name, ids)
        rows, name, ids = with_id_column(rows, name, ids, progress)
        source, lenders = _source(rows, name, progress, copy)
        strings = as_strings(ids)
        if strings is not None and len(strings.shape) != 1:
            raise ArgumentError(f"ids has shape {list(strings.shape)}, but needs one axis")
        maps = {"id2index": id2index, "ids": ids if strings is None else None}
        views: dict[str, Any] = {k: _arrays.vector(v, k) for k, v in maps.items() if v is not None}
        views |= {} if strings is None else {"string_ids": strings}
        scores = None
        if hotness is not None:
            hotness = _arrays.scores(hotness, "hotness")
            if lenders.tensors:  # `make` may run again, and needs them then
                hotness = _arrays.snapshot(hotness, "hotness")
            scores = _arrays.View(hotness, "hotness")
        has_own_map = bool(views)
        made: list[CData] = []

        def make() -> CData:
            settings = options("store")
            settings.split_ratio = float(split_ratio)
            settings.gpu_bytes = gpu_budget
            settings.host_bytes = host_budget
            settings.no_host_copy = not host_copy
            settings.group_devices = group_devices
            settings.group_sizes = group_sizes
            settings.group_count = len(group_sizes)
            settings.device = -1 if gpu is None else gpu
            settings.storage = code
            if scores is not None:
                settings.hotness = scores.pointer
            for field, view in views.items():
                setattr(settings, field, view.pointer)
            # Once PyTorch has moved the rows, the caller's arrays may no longer hold the map.
            if made and has_own_map:
                settings.ids_from = made[0]
            made.append(source(settings))
            views.clear()
            return made[-1]

        self._adopt(Handle(make, lenders), gpu)
        has_moved_rows = not host_copy and not self.stats()["borrowed_bytes"]
        if has_moved_rows and split_ratio < 1:  # the other rows of a GPU array stay where they are
            has_moved_rows = not _has_gpu_array(lenders.arrays)
        if has_moved_rows or self.storage:
            own = self._handle.get()  # it no longer reads `rows`, so let them go
            self._handle = Handle(lambda: own)

    def _adopt(self: T, handle: Handle, device: int | None = None) -> T:
        super()._adopt(handle, device)
        self._has_string_ids = _string_ids(handle.get()) is not None
        return self

    def _integer_ids(self, ids: Array, stream: Any, missing: Any = None) -> View:
        """The library takes the row numbers of string ids."""
        if not self._has_string_ids:
            return super()._integer_ids(ids, stream)
        strings = _wanted_strings(ids)
        rows = self._find_strings(strings)
        if missing is None and rows.size and rows.min() < 0:
            position = int(rows.argmin())
            place = ", ".join(map(str, np.unravel_index(position, rows.shape or (1,))))
            raise IdError(
                f"ids[{place}] is {strings[position]!r}, which is absent from the store's ids"
            )
        return View(rows, "ids")

    def _find_strings(self, ids: Strings) -> Array:
        rows = np.empty(len(ids), np.int64)
        target = ffi.from_buffer("int64_t[]", rows)
        call(lib.rowfeed_store_find_strings, self._handle.get(), ids.pointer, target)
        return rows.reshape(ids.shape)

    def find(self, ids: Array) -> Array:
        """The row number of each id as int64, or -1 for one that the store does not hold."""
        if self._has_string_ids:
            return self._find_strings(_wanted_strings(ids))
        return find_each(lib.rowfeed_store_find, self._handle.get(), ids)

    def contains(self, ids: Array) -> Array:
        """A bool for each id, which says whether the store holds it."""
        return self.find(ids) >= 0

    def __contains__(self, one_id: object) -> bool:
        """Whether the store has a row for that id."""
        return bool(self.contains([one_id]).item())

    def _as_tensor(self) -> CData:
        return create("tensor", lib.rowfeed_store_get_tensor, self._handle.get())

    def _tensor_finder(self) -> Callable[[Array], Collection[int]]:
        """With an id map, it looks the ids up in a store whose rows are the tensors' positions.

        That store shares the map, and its shards have a stride of 0, so it takes no memory by row.
        """
        if not has_ids(self._handle):
            return super()._tensor_finder()
        lengths = np.diff([0, *self._handle.lenders.stops[:-1], len(self)])
        shards = [np.broadcast_to(i, lengths[i]) for i in np.flatnonzero(lengths)]
        tensor = tensor_handle(shards)
        settings = options("store")
        settings.ids_from = self._handle.get()
        store = create("store", lib.rowfeed_store_new, tensor.get(), settings)
        positions = _wrap(Handle(lambda: store, tensor.lenders))
        return lambda ids: positions[ids].ravel().tolist()

    @property
    def storage(self) -> str | None:
        """The form in which the rows are compressed, or None if they are as lookups give them."""
        code = ffi.new("int64_t *")
        check(lib.rowfeed_store_get_storage(self._handle.get(), code))
        return next(name for name, known in _STORAGES.items() if known == code[0])

    @property
    def ids(self) -> Array:
        """Every id that the store holds, in the order of their rows, as a new NumPy array.

        That is the id of each row, unless `id2index` gives a row no id or several. Strings come as
        an array of objects.
        """
        strings = _string_ids(self._handle.get())
        return _ids(self._handle) if strings is None else strings.to_numpy()

    @classmethod
    def open(cls, path: Path, **options: Any) -> "FeatureStore":
        """Opens table files, or what `save` wrote. Options are the constructor's."""
        return cls(text(path, "path"), **options)

    def save(self, path: Path) -> None:
        """Writes the rows and the id map as a .safetensors file, whole or not at all."""
        call(lib.rowfeed_store_save, self._handle.get(), text(path, "path"))

    def stats(self) -> dict[str, int]:
        """The bytes in each tier, and how many rows this object has served from each."""
        stats = result("store_stats", lib.rowfeed_store_get_stats, self._handle.get())
        fields = [field for field, _ in ffi.typeof(stats).item.fields if field != "struct_size"]
        return {field: getattr(stats, field) for field in fields}


def _has_gpu_array(lender: Any) -> bool:
    """Whether any of a table's `Lenders.arrays` is on a GPU."""
    if isinstance(lender, (list, tuple)):
        return any(map(_has_gpu_array, lender))
    if isinstance(lender, View):
        return lender.gpu is not None
    return _arrays.is_torch(lender) and bool(lender.is_cuda)


def _wanted_strings(ids: Any) -> Strings:
    """The ids of a lookup in a store of string ids."""
    if isinstance(ids, str):
        return Strings.of_list([ids], ())
    if (strings := as_strings(ids)) is not None:
        return strings
    if 0 in (shape := tuple(ids.shape) if hasattr(ids, "shape") else np.shape(ids)):
        return Strings.of_list([], shape)
    raise DTypeError(
        "the store's ids are strings, but those given are not; to go by row number, look them up "
        "in UnifiedTensor(store)"
    )


def _string_ids(store: CData) -> Strings | None:
    """A view of a `rowfeed_store`'s ids, if they are strings."""
    strings = ffi.new("rowfeed_strings *")
    check(lib.rowfeed_store_get_string_ids(store, strings))
    return Strings.of_c(strings) if strings.starts else None


def _without_labels(rows: Any, name: str | None, ids: Any) -> Any:
    """Beside ids, the labels of a pandas object cannot be mistaken for anything."""
    if not _plain_arrays.is_pandas(rows):
        return rows
    keeps_columns = name is not None or isinstance(ids, str) or _formats.is_columnar(rows)
    return rows.reset_index(drop=True) if keeps_columns else rows.to_numpy()


def id_column(sources: Sequence[_formats.Source], ids: Any) -> str | None:
    """`ids` if it names a column of the sources, and None for anything else, such as a path."""
    if not isinstance(ids, str):
        return None
    names = [column.name for column in sources[0].columns()]
    if ids not in names and (os.path.exists(ids) or "*" in ids):
        return None
    if not names and isinstance(sources[0], _formats.NativeFile):
        sources[0].in_place(None)  # a damaged file shows no columns, and this says why
        return None
    ensure_column(sources[0], ids)
    return ids


def with_id_column(
    rows: Any, name: str | None, ids: Any, progress: Progress = None
) -> tuple[Any, str | None, Any]:
    """The same three arguments, with the ids read if they name a column of the rows."""
    items = list(rows) if _arrays.is_shards(rows) else [rows]
    if not isinstance(ids, str) or not all(map(_formats.has_columns, items)):
        return rows, name, ids
    sources = _formats.find_sources(items)
    column = id_column(sources, ids)
    if column is not None:
        ids = _formats.load_ids(sources, column)
    if all(isinstance(source, _formats.NativeFile) for source in sources):
        return rows, name if column is None else _formats.pick_column(sources[0], name, column), ids
    if column is None and not any(map(_formats.is_columnar, items)):
        return rows, name, ids
    # An Arrow stream can be read only once, so these sources are the ones to take the rows from.
    loaded = _formats.load_rows(items, sources, name, progress, ids=column)
    return as_tensor(handle_of(loaded)), None, ids


def rows_and_ids(rows: Any, name: str | None = None) -> tuple[Handle, Array | None]:
    """A `rowfeed_tensor` over what `FeatureStore` takes, and the id of each of its rows.

    The ids are None where they are row numbers. A row that `id2index` gives no id is left out, and
    one that it gives several comes once for each.
    """
    shards = _shards(rows, name)
    if are_decoded_together(shards) or not any(map(_may_have_ids, shards)):
        return named_tensor(rows, name), None
    stores = {i: _store_handle(one, i, name) for i, one in enumerate(shards) if _may_have_ids(one)}
    shards = [_wrap(stores[i]) if i in stores else one for i, one in enumerate(shards)]
    if not any(map(has_ids, stores.values())):
        return tensor_handle(shards), None
    joined = FeatureStore(shards)._handle
    function = lib.rowfeed_store_get_rows_of_ids
    lenders = dataclasses.replace(joined.lenders, ordered=False)
    tensor = Handle(lambda: create("tensor", function, joined.get()), lenders)
    strings = _string_ids(joined.get())
    return tensor, _ids(joined) if strings is None else strings.to_numpy()


def _shards(rows: Any, name: str | None) -> list[Any]:
    """`rows` as a flat list of shards."""
    if not _arrays.is_shards(rows):
        shards = [rows]
    else:
        shards = [one for item in rows for one in _shards(item, None)]
    check_shards(shards, name)
    return shards


def _may_have_ids(shard: object) -> bool:
    return isinstance(shard, FeatureStore) or is_path(shard)


def _wrap(handle: Handle) -> FeatureStore:
    return FeatureStore.__new__(FeatureStore)._adopt(handle)


def _store_handle(shard: Any, position: int, name: str | None, progress: Progress = None) -> Handle:
    """A `rowfeed_store` over one shard, with the ids that it has."""
    if isinstance(shard, FeatureStore):
        return shard._handle
    if is_path(shard):
        return Handle(lambda: _open(shard, name, progress, ffi.NULL))
    if _formats.has_columns(shard):
        shard = UnifiedTensor(shard, name=name)
    tensor = tensor_handle(shard, f"shards[{position}]")
    function = lib.rowfeed_store_new
    return Handle(lambda: create("store", function, tensor.get(), ffi.NULL), tensor.lenders)


def _open(path: Path, name: str | None, progress: Progress, settings: CData) -> CData:
    """A `rowfeed_store` over a path. If that is a saved store, it has its ids."""
    arguments = text(path, "path"), ffi.NULL if name is None else text(name, "name"), settings
    opened = _formats.open_path(
        path, name, progress, lambda: create("store", lib.rowfeed_store_open, *arguments)
    )
    if isinstance(opened, _formats.Rows):
        return create("store", lib.rowfeed_store_new, opened.tensor, settings)
    return opened


def _source(
    rows: Any, name: str | None, progress: Progress, copy: bool
) -> tuple[Callable[[CData], CData], Lenders]:
    """What makes a `rowfeed_store` over `rows` from its options, and the arrays that it borrows."""
    if is_path(rows):
        return lambda settings: _open(rows, name, progress, settings), NO_LENDERS
    shards = _shards(rows, name)
    if are_decoded_together(shards) or not any(map(_may_have_ids, shards)):
        tensor = named_tensor(rows, name, progress, copy)
        new = lib.rowfeed_store_new
        return lambda settings: create("store", new, tensor.get(), settings), tensor.lenders
    parts = [_store_handle(shard, i, name, progress) for i, shard in enumerate(shards)]

    def concat(settings: CData) -> CData:
        pointers = [part.get() for part in parts]
        return create("store", lib.rowfeed_store_concat, pointers, len(pointers), settings)

    return concat, join_lenders(parts, lib.rowfeed_store_get_layout)


def has_ids(store: Handle) -> bool:
    found = ffi.new("int32_t *")
    check(lib.rowfeed_store_has_ids(store.get(), found))
    return bool(found[0])


def _ids(store: Handle) -> Array:
    count = ffi.new("size_t *")
    call(lib.rowfeed_store_get_ids, store.get(), ffi.NULL, 0, count)
    ids = np.empty(count[0], np.int64)
    call(lib.rowfeed_store_get_ids, store.get(), ffi.from_buffer("int64_t[]", ids), len(ids), count)
    return ids


def _byte_count(value: int | None, name: str) -> int:
    count = 0 if value is None else integer(value, name)
    if count < 0:
        raise ArgumentError(f"{name} is {count}, but cannot be negative")
    return count


def _groups(groups: Any) -> tuple[CData, CData]:
    """The GPUs of all groups, and the size of each."""
    try:
        lists = [list(group) for group in (() if groups is None else groups)]
    except TypeError:
        raise DTypeError(f"device_groups is {groups!r}, but must be like [[0, 1], [2]]") from None
    ordinals = [_cuda.ordinal(device, "a group's GPU") for group in lists for device in group]
    if None in ordinals:
        raise ArgumentError(f"device_groups is {groups!r}, but a group holds only GPUs")
    return ffi.new("int32_t[]", ordinals), ffi.new("int32_t[]", list(map(len, lists)))
