"""Partition books and table names on their way to C, and the splitting of tables by books."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _arrays
from ._arrays import Array, View
from ._errors import ArgumentError, DTypeError
from ._handle import Handle
from ._library import (
    CData,
    Path,
    call,
    create,
    ffi,
    handle_address,
    integer,
    lib,
    listed,
    options,
    result,
    text,
)
from ._store import keep_storage, rows_and_ids, storage_code
from ._table import find_each

__all__ = ["Book", "HashBook", "RangeBook", "split_tables"]

# A tuple names an edge type.
Name: TypeAlias = str | tuple[str, ...]


class BookBase:
    """Says which partition owns each id. Several tables may share one book."""

    _handle: CData

    def owner(self, ids: Array) -> Array:
        """The partition of each id as int64, or -1 for one that has none."""
        return find_owners(self._handle, ids)

    @property
    def partitions(self) -> int:
        """One more than the highest partition that the book names."""
        return int(_info(self._handle).partitions)

    @property
    def c_pointer(self) -> int:
        """The address of this object's `const rowfeed_book *`, for code that calls
        `get_library()`. It is valid in this process while this object lives."""
        return handle_address(self._handle)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_handle"}


class Book(BookBase):
    """A copy of `owners`, which has the partition of each id, or a negative number for none.

    The ids count from 0, unless `ids` lists them. Those may be any distinct int64.
    """

    def __init__(self, owners: Any, *, ids: Any = None) -> None:
        self._handle = _copy_of(owners, ids)

    def __repr__(self) -> str:
        info = _info(self._handle)
        return f"Book({info.id_count} ids, {info.partitions} partitions)"

    def __getstate__(self) -> dict[str, Any]:
        listing = listed("int64_t", lib.rowfeed_book_get_ids, self._handle)
        ids = np.frombuffer(ffi.buffer(listing), np.int64) if len(listing) else None
        owners = self.owner(np.arange(_info(self._handle).id_count) if ids is None else ids)
        return {**super().__getstate__(), "_owners": owners.astype(np.int32), "_ids": ids}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._handle = _copy_of(vars(self).pop("_owners"), vars(self).pop("_ids"))


class RangeBook(BookBase):
    """A book in which partition `p` owns the ids from `bounds[p]` up to `bounds[p + 1]`."""

    bounds: tuple[int, ...]
    """The first id of each partition, and then the end of the last."""

    def __init__(self, bounds: Any) -> None:
        if not np.iterable(bounds):
            raise DTypeError(f"bounds is {bounds!r}, but must be a sequence of integers")
        numbers = tuple(integer(bound, f"bounds[{i}]") for i, bound in enumerate(bounds))
        self.__setstate__({"bounds": numbers})

    def __repr__(self) -> str:
        return f"RangeBook({list(self.bounds)})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._handle = create("book", lib.rowfeed_book_new_ranges, self.bounds, len(self.bounds))


class HashBook(BookBase):
    """A book that spreads all int64 ids evenly over the partitions, and takes no memory for an id.

    `ids[book.owner(ids) == rank]` are the ids that a rank should hold.
    """

    _partitions: int

    def __init__(self, partitions: int) -> None:
        self.__setstate__({"_partitions": integer(partitions, "partitions")})

    def __repr__(self) -> str:
        return f"HashBook({self.partitions})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._handle = create("book", lib.rowfeed_book_new_hashed, self._partitions)


def _copy_of(owners: Any, ids: Any) -> CData:
    owners_view = _arrays.vector(owners, "book")
    if ids is None:
        return create("book", lib.rowfeed_book_new, owners_view.pointer)
    ids_view = _arrays.vector(ids, "ids")
    return create("book", lib.rowfeed_book_new_sparse, ids_view.pointer, owners_view.pointer)


def _info(book: CData) -> CData:
    return result("book_info", lib.rowfeed_book_get_info, book)


def find_owners(book: CData, ids: Array) -> Array:
    """The owners are a PyTorch tensor, on the same device, if the ids are one."""
    return find_each(lib.rowfeed_book_find_owners, book, ids)


def encode(name: object) -> bytes:
    """A name as C sees it. A tuple is JSON, and so is a string that could be mistaken for JSON."""
    if isinstance(name, str) and name.isprintable() and not name.startswith(("[", '"')):
        return name.encode()
    parts = name if isinstance(name, tuple) else (name,)
    if not all(isinstance(part, str) for part in parts):
        raise DTypeError(f"a table is named {name!r}; use a string, or a tuple of strings")
    return json.dumps(name).encode()


def decode(encoded: bytes) -> Name:
    """The name that `encode` was given. One from a C program that is no such JSON stays text."""
    try:
        value = json.loads(encoded)
        name: Name = tuple(value) if isinstance(value, list) else value
        if encode(name) == encoded:
            return name
    except (ValueError, RecursionError):
        pass
    return encoded.decode()


def unpack(tables: object, first: str) -> tuple[list[CData], list[Any], list[CData]]:
    """The names, the first items and the books of `{name: (first, book)}`."""
    if not isinstance(tables, Mapping):
        kind = type(tables).__name__
        raise DTypeError(f"tables is a {kind}, but must map each name to ({first}, book)")
    books: dict[int, CData] = {}  # tables often share a book, which is then copied once
    pairs = list(tables.items())
    for name, pair in pairs:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise DTypeError(f"table {name!r} must be a pair: ({first}, book)")
        if id(pair[1]) not in books:
            books[id(pair[1])] = _book_handle(pair[1])
    names = [ffi.new("char[]", encode(name)) for name, _ in pairs]
    return names, [pair[0] for _, pair in pairs], [books[id(pair[1])] for _, pair in pairs]


def _book_handle(book: Any) -> CData:
    return book._handle if isinstance(book, BookBase) else _copy_of(book, None)


def _by_table(values: object, what: str, tables: Mapping[Any, Any]) -> Mapping[Any, Any]:
    values = {} if values is None else values
    if not isinstance(values, Mapping):
        raise DTypeError(f"{what} is a {type(values).__name__}, but must be like {{name: {what}}}")
    for name in values:
        if name not in tables:
            raise ArgumentError(f"{what} names {name!r}, but there is no such table")
    return values


def _hotness(value: Any, book: CData, rows: Handle) -> View:
    """A list of arrays is shards if together they have a score for each id. Otherwise it is a row
    for each partition, which takes as many times more scores as there are partitions."""
    if not _arrays.is_shards(value):
        return View(value, "hotness")
    parts = [_arrays.scores([part], "hotness") for part in value]
    count = _info(book).id_count
    if count < 0 or len(listed("int64_t", lib.rowfeed_book_get_ids, book)):
        count = result("layout", lib.rowfeed_tensor_get_layout, rows.get()).shape[0]
    lengths = list(map(len, parts))
    is_rows = sum(lengths) != count and len(set(lengths)) == 1
    return View(np.stack(parts) if is_rows else np.concatenate(parts), "hotness")


def _pointers(views: list[View | None]) -> CData:
    return ffi.new("rowfeed_array *[]", [view.pointer if view else ffi.NULL for view in views])


def split_tables(
    tables: Mapping[Any, tuple[Any, Any]],
    path: Path,
    *,
    hotness: Mapping[Any, Array] | None = None,
    cache_rows: int = 0,
    storage: Mapping[Any, str | None] | None = None,
) -> None:
    """Splits `{name: (rows, book)}` into a folder for each partition, for `PartitionedStore.open`.

    `rows` is a whole table, as `FeatureStore` takes it. A store keeps its ids, and its book and
    hotness go by those; otherwise an id is a row number. `path` must be new or an empty folder, and
    a failure leaves nothing there. In each table that `hotness` names, a partition also gets the
    `cache_rows` hottest rows of the others. A hotness has a score for each id, or a row of such
    scores for each partition. With a `HashBook`, or a `Book` that has `ids`, the scores are for
    each row of the table. The tables that `storage` names are compressed, as by `FeatureStore`.
    """
    names, rows, books = unpack(tables, "rows")
    hotness = _by_table(hotness, "hotness", tables)
    storage = _by_table(storage, "storage", tables)
    for name, table in zip(tables, rows, strict=True):
        keep_storage(table, storage.get(name))
    codes = ffi.new("int64_t[]", [storage_code(storage.get(name)) for name in tables])
    wholes = [rows_and_ids(table) for table in rows]
    for name, (_, ids) in zip(tables, wholes, strict=True):
        if ids is not None and ids.dtype == object:
            raise DTypeError(f"table {name!r} has strings as ids, but a book goes by integers")
    id_views = [None if ids is None else View(ids, "ids") for _, ids in wholes]
    score_views = [
        _hotness(hotness[name], book, tensor) if name in hotness else None
        for name, book, (tensor, _) in zip(tables, books, wholes, strict=True)
    ]
    settings = options("split")
    settings.ids = _ids = _pointers(id_views)
    settings.hotness = _scores = _pointers(score_views)
    settings.cache_rows = integer(cache_rows, "cache_rows")
    settings.storage = codes
    arguments = names, [tensor.get() for tensor, _ in wholes], books, len(names), settings
    call(lib.rowfeed_partitioned_split, *arguments, text(path, "path"))
