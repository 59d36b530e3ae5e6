"""Arrow IPC files and streams, and PyArrow's objects in memory.

PyArrow reads a mapped file without a copy, so the address of each batch's values gives their place
in the file. Those become extents. Batches that are compressed have no such place, and are decoded.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from .._errors import FormatError
from .arrow_columns import BadRowError, ColumnReader, columns_of, reading
from .mappings import FileRegion, MappedFile, whole_file_at
from .source import Column, FileSource, Piece, Shape, Source
from .tensors import Rows, borrow, concat, open_extents

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# A table in memory that has more batches is copied, so that they do not use up the shard limit.
_MOST_BORROWED_BATCHES = 1024


class ArrowFile(FileSource):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        with reading(path):
            self._schema = self._open(MappedFile(path), [])[0].schema
            self._columns = columns_of(self._schema)

    def _open(self, file: MappedFile, fields: list[int]) -> tuple[Any, Any]:
        """A reader of those fields, or of all, and what it reads from."""
        import pyarrow as pa

        bytes_reader = pa.BufferReader(pa.py_buffer(file.bytes))
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        open_reader = pa.ipc.open_file if file.bytes[:6] == b"ARROW1" else pa.ipc.open_stream
        return open_reader(bytes_reader, options=options), bytes_reader

    def _arrays(self, file: MappedFile, name: str | None, alone: bool) -> Iterator[Any]:
        """The column in each batch. Read `alone`, it is copied, but no other is decompressed."""
        position = self._schema.get_field_index(name)
        reader, bytes_reader = self._open(file, [position] if alone else [])
        position = 0 if alone else position
        if hasattr(reader, "get_batch"):
            yield from (
                reader.get_batch(i).column(position) for i in range(reader.num_record_batches)
            )
            return
        yield from (batch.column(position) for batch in reader)
        # A stream does not count its batches, so one that is cut between two would seem whole.
        if bytes_reader.tell() != len(file.bytes) or file.bytes[-8:] != _END_OF_STREAM:
            raise FormatError(
                f"{self.path}: it is truncated or too long: it does not end as a stream does"
            )

    def _reader(self, name: str | None) -> ColumnReader:
        return ColumnReader(self.path, name, self._schema.field(name).type)

    def columns(self) -> list[Column]:
        return self._columns

    def in_place(self, name: str | None) -> Rows | None:
        file = MappedFile(self.path)
        file.skim()
        reader = self._reader(name)
        extents = []
        with reading(self.path):
            rows = reader.no_rows()
            for rows in reader.blocks(self._arrays(file, name, alone=False), 0, None):
                if (extent := file.region.extent_of(rows)) is None:
                    return None
                extents.append(extent)
                file.forget_before(extent[0])
        return open_extents(self.path, rows.dtype, rows.shape[1:], extents)

    def pieces(self, name: str | None) -> list[Piece]:
        def read(row_shape: Shape | None) -> Iterator[Any]:
            with reading(self.path):
                arrays = self._arrays(MappedFile(self.path), name, alone=True)
                yield from self._reader(name).blocks(arrays, 0, row_shape)

        with reading(self.path):
            return [
                Piece(sum(map(len, self._arrays(MappedFile(self.path), name, alone=True))), read)
            ]

    def ids(self, name: str) -> Any:
        with reading(self.path) as pyarrow:
            arrays = list(self._arrays(MappedFile(self.path), name, alone=True))
            return self._reader(name).ids(
                pyarrow.chunked_array(arrays, self._schema.field(name).type)
            )


class ArrowObject(Source):
    """A PyArrow table or chunked array. With an `order`, its rows are just those, by number."""

    def __init__(self, value: Any, label: str, order: Any = None) -> None:
        self.label = label
        self._value = value
        self._order = order

    def columns(self) -> list[Column]:
        return columns_of(self._value.schema) if hasattr(self._value, "schema") else []

    def _column(self, name: str | None) -> tuple[Any, ColumnReader]:
        column = self._value if name is None else self._value.column(name)
        return column, ColumnReader(self.label, name, column.type)

    def in_place(self, name: str | None) -> Rows | None:
        column, reader = self._column(name)
        chunks = list(filter(len, column.chunks))
        try:
            with reading(self.label):
                blocks = list(reader.blocks(chunks, 0, None)) or [reader.no_rows()]
        except BadRowError:
            if self._order is None:
                raise
            return None  # a filter may have left that row out
        regions = _regions_of(chunks, blocks) or [None]
        if regions.count(None) > _MOST_BORROWED_BATCHES:
            return None
        parts: list[Rows] = []
        for region, pairs in itertools.groupby(
            zip(regions, blocks, strict=True), lambda pair: pair[0]
        ):
            run = [rows for _, rows in pairs]
            if region is None:
                parts += map(borrow, run)
            else:
                extents = list(filter(None, map(region.extent_of, run)))
                parts.append(open_extents(region.path, run[0].dtype, run[0].shape[1:], extents))
        return concat(parts) if self._order is None else concat(parts).select(self._order)

    def _ordered(self, column: Any) -> Any:
        return column if self._order is None else column.take(self._order)

    def pieces(self, name: str | None) -> list[Piece]:
        column, reader = self._column(name)
        column = self._ordered(column)
        return [Piece(len(column), lambda row_shape: reader.blocks(column.chunks, 0, row_shape))]

    def ids(self, name: str) -> Any:
        column, reader = self._column(name)
        with reading(self.label):
            return reader.ids(self._ordered(column))


def _regions_of(chunks: list[Any], blocks: list[Any]) -> list[FileRegion | None]:
    """For each chunk, the file that PyArrow has mapped its rows from, if it has."""
    known: dict[int, FileRegion | None] = {}
    regions = []
    for chunk, rows in zip(chunks, blocks, strict=False):
        whole = chunk.buffers()[-1]
        while whole is not None and whole.parent is not None:
            whole = whole.parent
        if whole is not None and whole.address not in known:
            known[whole.address] = (
                None if whole.is_mutable else whole_file_at(whole.address, whole.size)
            )
        region = None if whole is None else known[whole.address]
        regions.append(region if region is not None and region.extent_of(rows) else None)
    return regions
