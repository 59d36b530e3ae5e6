"""Partition books and table names on their way to C, and the splitting of tables by books."""

import functools
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _arrays
from ._arrays import Array, View
from ._errors import ArgumentError, DTypeError
from ._library import CData, Path, call, create, ffi, integer, lib, options, text
from ._store import keep_storage, rows_and_ids, storage_code

__all__ = ["RangeBook", "split_tables"]

# A tuple names an edge type.
Name: TypeAlias = str | tuple[str, ...]


class RangeBook:
    """A book in which partition `p` owns the ids from `bounds[p]` up to `bounds[p + 1]`."""

    bounds: tuple[int, ...]

    def __init__(self, bounds: Any) -> None:
        if not np.iterable(bounds):
            raise DTypeError(f"bounds is {bounds!r}, but must be a sequence of integers")
        self.bounds = tuple(integer(bound, f"bounds[{i}]") for i, bound in enumerate(bounds))
        _ = self._handle  # checks the bounds

    @functools.cached_property
    def _handle(self) -> CData:
        return create("book", lib.rowfeed_book_new_ranges, self.bounds, len(self.bounds))

    def __repr__(self) -> str:
        return f"RangeBook({list(self.bounds)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_handle"}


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
    if isinstance(book, RangeBook):
        return book._handle
    view = _arrays.vector(book, "book")
    return create("book", lib.rowfeed_book_new, view.pointer)


def _by_table(values: object, what: str, tables: Mapping[Any, Any]) -> Mapping[Any, Any]:
    values = {} if values is None else values
    if not isinstance(values, Mapping):
        raise DTypeError(f"{what} is a {type(values).__name__}, but must be like {{name: {what}}}")
    for name in values:
        if name not in tables:
            raise ArgumentError(f"{what} names {name!r}, but there is no such table")
    return values


def _hotness(value: Any, book: Any) -> View:
    """A list of arrays is shards if together they have a score for each id. Otherwise it is a row
    for each partition, which takes as many times more scores as there are partitions."""
    if not _arrays.is_shards(value):
        return View(value, "hotness")
    parts = [_arrays.scores([part], "hotness") for part in value]
    count = (
        book.bounds[-1] if isinstance(book, RangeBook) else _arrays.vector(book, "book").shape[0]
    )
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
    scores for each partition. The tables that `storage` names are compressed, as by `FeatureStore`.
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
        _hotness(hotness[name], book) if name in hotness else None
        for name, (_, book) in tables.items()
    ]
    settings = options("split")
    settings.ids = _ids = _pointers(id_views)
    settings.hotness = _scores = _pointers(score_views)
    settings.cache_rows = integer(cache_rows, "cache_rows")
    settings.storage = codes
    arguments = names, [tensor.get() for tensor, _ in wholes], books, len(names), settings
    call(lib.rowfeed_partitioned_split, *arguments, text(path, "path"))
