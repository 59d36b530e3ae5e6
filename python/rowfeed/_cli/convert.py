"""`rowfeed convert`: writes any table that rowfeed reads as a saved store or a .npy file.

It goes through the files one by one, and through each a block at a time. Only the ids are held.
"""

import argparse
import dataclasses
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _formats
from .._errors import ArgumentError, Error
from .._formats.decode import LabelledPiece, RowLayout
from .._formats.load import column_names
from .._formats.text import TextFile, TextOptions, is_text_name
from .._store import FeatureStore, id_column
from .._strings import Strings, join_strings
from .._tensor import UnifiedTensor, as_tensor, handle_of
from .._writer import TableWriter
from . import files
from .flags import Commands, Flags, Report, command
from .job import Job
from .terminal import Progress

# A table that is mapped is written in slices of about this size, so that the bar moves.
_SLICE_BYTES = 64 << 20
_TEXT_FLAGS = [field.name for field in dataclasses.fields(TextOptions)]


def declare(commands: Commands) -> None:
    parser = command(commands, "convert", run)
    parser.epilog = (
        "It reads Parquet, Arrow IPC, Hugging Face folders, PyTorch files, .npy, .npz, "
        ".safetensors, the vecs and bin formats, and CSV or TSV, which may be gzipped."
    )
    parser.add_table()
    parser.add_output("FILE", "a .safetensors file, which is a saved store, or a .npy file")
    parser.add_ids("the column with each row's id, or a file of them")
    parser.add_argument("--storage", choices=["f16", "bf16", "int8"], help="compress the rows")
    text = parser.add_argument_group("flags for text", "With any of these, TABLE is read as text.")
    help = "the character between cells, or tab (default: tab for .tsv, and otherwise a comma)"
    text.add_argument("--delimiter", type=_character, metavar="CHARACTER", help=help)
    help = "whether the first line names the columns; without one they are f0, f1 and so on"
    text.add_argument("--header", action=argparse.BooleanOptionalAction, help=help)
    help = "lines to pass over before the header or the rows"
    text.add_argument("--skip-lines", type=int, metavar="N", help=help)
    text.add_argument("--encoding", help="such as latin-1 or utf-16 (default: utf8)")
    text.add_argument("--decimal-point", type=_character, metavar="CHARACTER", help="(default: .)")
    help = "the columns that make up a row, with commas between them (default: all but --ids)"
    text.add_argument("--columns", type=lambda names: names.split(","), metavar="NAMES", help=help)
    dtypes = ["float64", "float32", "int64", "int32", "int16", "int8", "uint8"]
    text.add_argument("--dtype", choices=dtypes, help="of the rows (default: float64)")


def _character(text: str) -> str:
    text = "\t" if text in ("tab", "\\t") else text
    if len(text) != 1 or not text.isascii():
        raise argparse.ArgumentTypeError(f"{text!r} is not one ASCII character")
    return text


class _Block(NamedTuple):
    label: str  # of its file
    rows: Any  # an array or a table


class _Input:
    """What is converted. Its `ids` and `facts` are known once its blocks have been read."""

    total = 0  # rows, if that is known beforehand
    storage: str | None = None
    ids: Any = None  # a store that has them, or an array

    def __init__(self) -> None:
        self.facts: Report = {}

    def blocks(self) -> Iterator[_Block]:
        raise NotImplementedError


def _slices(label: str, table: UnifiedTensor) -> Iterator[_Block]:
    """There is one even for a table of no rows."""
    step = max(_SLICE_BYTES // max(table._row_bytes, 1), 1)
    for start in range(0, max(len(table), 1), step):
        yield _Block(label, table.slice(start, min(start + step, len(table))))


class _StoreInput(_Input):
    """Files that the library maps. Saved stores bring their ids and their storage."""

    def __init__(self, paths: list[str], name: str | None, ids: str | None) -> None:
        super().__init__()
        self._label = paths[0]
        self.ids = FeatureStore(paths, name=name, ids=ids)
        self.total = len(self.ids)
        self.storage = self.ids.storage

    def blocks(self) -> Iterator[_Block]:
        return _slices(self._label, UnifiedTensor(self.ids))


class _SourceInput(_Input):
    """Files of which some have to be decoded. One is open at a time."""

    def __init__(self, sources: list[_formats.Source], name: str | None, ids: str | None) -> None:
        super().__init__()
        column = id_column(sources, ids)
        self.ids = ids if column is None else _formats.load_ids(sources, column)
        self._columns = list(zip(sources, column_names(sources, name, column), strict=True))

    def blocks(self) -> Iterator[_Block]:
        layout = None
        for source, column in self._columns:
            if (rows := source.in_place(column)) is not None:
                yield from _slices(source.label, as_tensor(handle_of(rows)))
            for piece in source.pieces(column) if rows is None else []:
                if piece.rows:
                    labelled = LabelledPiece(source.label, piece)
                    layout = layout or RowLayout.of(labelled)
                    yield from (_Block(source.label, block) for block in layout.blocks(labelled))
            source.ensure_unchanged()


class _TextInput(_Input):
    def __init__(self, paths: Sequence[str], options: TextOptions, ids: str | None) -> None:
        super().__init__()
        self._paths = paths
        self._options = options
        self._id_column = ids

    def blocks(self) -> Iterator[_Block]:
        ids: list[Strings] = []
        self.facts = {"blank_lines": 0}
        columns = None
        for path in self._paths:
            file = TextFile(path, self._options, self._id_column)
            if file.columns != (columns := columns or file.columns):
                raise ArgumentError(
                    f"{path} has other columns than {self._paths[0]}; pass --columns"
                )
            yield _Block(path, np.empty((0, len(columns)), self._options.dtype))
            for rows, block_ids in file.blocks():
                ids += [] if block_ids is None else [block_ids]
                yield _Block(path, rows)
            self.facts["blank_lines"] += file.blank_lines
        if self._id_column is not None:
            self.ids = _integers_if_exact(join_strings(ids))


def _integers_if_exact(ids: Strings) -> Any:
    """The ids as integers if each is written as one would be, and so not as 007."""
    import pyarrow as pa

    offsets = np.append(ids.starts, ids.ends[-1:] if len(ids) else 0)
    texts = pa.LargeStringArray.from_buffers(
        len(ids), pa.py_buffer(offsets), pa.py_buffer(ids.text)
    )
    try:
        integers = texts.cast(pa.int64())
    except pa.ArrowInvalid:
        return ids
    return integers.to_numpy() if integers.cast(texts.type).equals(texts) else ids


def _input(flags: Flags) -> _Input:
    paths = files.table_paths(flags.table)
    shards = [shard for path in paths for shard in _formats.list_shards(path)]
    given = {name: value for name in _TEXT_FLAGS if (value := getattr(flags, name)) is not None}
    if given or all(map(is_text_name, shards)):
        if flags.name is not None:
            raise ArgumentError("--name picks a column of vectors; for text, pass --columns")
        return _TextInput(shards, TextOptions(**given), flags.ids)
    sources = _formats.find_sources(shards)
    # A .npz file may be compressed, and is then inflated when it is opened.
    are_mapped = not any(shard.lower().endswith(".npz") for shard in shards)
    if are_mapped and all(isinstance(source, _formats.NativeFile) for source in sources):
        return _StoreInput(paths, flags.name, flags.ids)
    return _SourceInput(sources, flags.name, flags.ids)


def _write(table: _Input, flags: Flags, progress: Progress) -> None:
    writer = None
    for label, rows in table.blocks():
        # A file of no rows may have any dtype and shape.
        if writer is None or len(writer) == 0:
            storage = flags.storage or (None if _is_npy(flags.output) else table.storage)
            writer = TableWriter(flags.output, rows.dtype, rows.shape[1:], storage=storage)
        try:
            writer.append(rows)
        except Error as error:
            raise type(error)(f"{label}: {error}") from None
        progress.update("converting", len(writer), table.total, f"{len(writer):,} rows")
    assert writer is not None
    writer._finish(table.ids)


def _is_npy(path: str) -> bool:
    return path.lower().endswith(".npy")


def run(flags: Flags, _job: Job) -> Report:
    """Write a table as a saved store or a .npy file, which is then read in place."""
    start = time.monotonic()
    with Progress(True, "reading") as progress:
        files.check_outputs(
            [*flags.table, files.ids_file(flags.ids)], files={"--output": flags.output}
        )
        table = _input(flags)
        has_ids = isinstance(table.ids, FeatureStore) and table.ids.stats()["id_map_bytes"] > 0
        if _is_npy(flags.output) and (has_ids or flags.ids is not None):
            raise ArgumentError(
                f"--output is {flags.output}, but a .npy file cannot hold the ids; end the name "
                "with .safetensors"
            )
        _write(table, flags, progress)
    written = UnifiedTensor(flags.output)
    return {
        "shape": list(written.shape),
        "dtype": written.dtype.name,
        "bytes": os.path.getsize(flags.output),
        **table.facts,
        "seconds": round(time.monotonic() - start, 3),
    }
