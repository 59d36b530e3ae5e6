"""From sources to one tensor, and to its ids."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from .._errors import ArgumentError, DTypeError, FormatError, IdError
from .._library import Path, is_path
from .._strings import Strings, join_strings
from . import hugging_face
from .decode import LabelledPiece, decode
from .find import find_sources
from .native import NativeFile, open_native
from .source import Progress, Source, ensure_column, pick_column
from .tensors import Rows, borrow, concat

T = TypeVar("T")


def open_path(
    path: Path, name: str | None, progress: Progress = None, native: Callable[[], T] | None = None
) -> Rows | T:
    """The rows at a path of any format. The library is asked first, by `native` if given."""
    refusal = None
    if hugging_face.data_files(os.fsdecode(path)) is None:
        try:
            return open_native(path, name) if native is None else native()
        except FormatError as error:
            refusal = str(error)
    sources = find_sources([path])
    if refusal is not None and all(isinstance(source, NativeFile) for source in sources):
        raise FormatError(refusal)
    return load_rows([path], sources, name, progress)


def column_names(sources: Sequence[Source], name: str | None, ids: str | None) -> list[str | None]:
    """The column that is meant in each source. Where several could be, it is the same in all."""
    names = [pick_column(source, name, ids) for source in sources]
    if chosen := next(filter(None, names), None):
        for source, own in zip(sources, names, strict=True):
            if own not in (None, chosen) and len(source.columns()) > 1:
                raise ArgumentError(
                    f"the rows of {source.label} would be its column {own!r}, but those of the "
                    f"files before it are {chosen!r}; pass the name of one"
                )
    return names


def load_rows(
    items: Sequence[Any],
    sources: Sequence[Source],
    name: str | None,
    progress: Progress = None,
    ids: str | None = None,
    copy: bool = False,
) -> Rows:
    """One tensor of the `sources` found for `items`. `ids` is a column that is not meant."""
    parts: list[Rows | range] = []
    pieces: list[LabelledPiece] = []
    decoded_rows = 0
    for source, column in zip(sources, column_names(sources, name, ids), strict=True):
        rows = source.in_place(column)
        if rows is not None and not (copy and rows.lenders and rows.layout()[0][0]):
            parts.append(rows)
            continue
        own = [LabelledPiece(source.label, piece) for piece in source.pieces(column) if piece.rows]
        pieces += own
        count = sum(piece.rows for _, piece in own)
        parts.append(range(decoded_rows, decoded_rows + count))
        decoded_rows += count
    if pieces:
        decoded = decode(pieces, progress, _convert_arguments(items, name, ids))
    else:
        decoded = borrow(np.empty(0))
    tensors = [
        decoded.slice(one.start, one.stop) if isinstance(one, range) else one for one in parts
    ]
    for source in sources:
        source.ensure_unchanged()
    # A list says what is meant, and is spared the checks of a folder.
    is_folder = len(items) == 1 and is_path(items[0])
    return concat(tensors, [source.label for source in sources] if is_folder else None)


def _convert_arguments(items: Sequence[Any], name: str | None, ids: str | None) -> list[str]:
    if not all(map(is_path, items)):
        return []
    flags = [f"--{flag}={value}" for flag, value in (("name", name), ("ids", ids)) if value]
    paths = list(map(os.fsdecode, items))
    return [*flags, *["--"] * any(path.startswith("-") for path in paths), *paths]


def load_ids(sources: Sequence[Source], column: str) -> Any:
    """That column of all the sources, as int64 or as `Strings`."""
    parts = []
    for source in sources:
        ensure_column(source, column)
        ids = source.ids(column)
        source.ensure_unchanged()
        where = f"{source.label}: column {column!r}"
        parts.append((where, ids if isinstance(ids, Strings) else _as_int64(ids, where)))
    parts = [part for part in parts if len(part[1])] or parts[:1]
    first_where, first = parts[0]
    for where, ids in parts:
        if type(ids) is not type(first):
            raise DTypeError(
                f"of {first_where} and {where}, one has strings and the other integers"
            )
    join = join_strings if isinstance(first, Strings) else np.concatenate
    return join([ids for _, ids in parts])


def _as_int64(ids: Any, where: str) -> Any:
    if ids.shape[1:] not in ((), (1,)) or (ids.size and ids.dtype.kind not in "iu"):
        raise DTypeError(
            f"{where} is {ids.dtype} of shape {list(ids.shape)}, but needs one integer or string "
            "for each row"
        )
    if ids.size and int(ids.max()) >= 2**63:
        raise IdError(f"{where} has the id {ids.max()}, which does not fit int64")
    return ids.reshape(-1).astype(np.int64, copy=False)
