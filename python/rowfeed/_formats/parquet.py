"""Parquet files. Each row group is a piece, and is decoded a small batch at a time."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

from .arrow_columns import ColumnReader, columns_of, reading
from .source import BLOCK_VALUES, Column, FileSource, Piece, Shape
from .tensors import Rows, borrow

# Without such a buffer, PyArrow would first read all of a row group's column.
_BUFFER_BYTES = 256 << 10


class ParquetFile(FileSource):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._metadata = None
        with self._open() as file:
            self._metadata = file.metadata
            self._schema = file.schema_arrow
            self._columns = columns_of(self._schema)
            groups = range(file.num_row_groups)
            self._group_rows = [file.metadata.row_group(group).num_rows for group in groups]

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        # As a file and by its real path, so that no name is taken for a URI or a home folder.
        with (
            reading(self.path) as pyarrow,
            pyarrow.OSFile(os.fsencode(os.path.realpath(self.path))) as file,
        ):
            from pyarrow import parquet

            yield parquet.ParquetFile(
                file,
                metadata=self._metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )

    def _reader(self, name: str | None) -> ColumnReader:
        return ColumnReader(self.path, name, self._schema.field(name).type)

    def columns(self) -> list[Column]:
        return self._columns

    def in_place(self, name: str | None) -> Rows | None:
        return None if any(self._group_rows) else borrow(self._reader(name).no_rows())

    def pieces(self, name: str | None) -> list[Piece]:
        pieces = []
        first = 0
        for group, rows in enumerate(self._group_rows):
            pieces.append(Piece(rows, functools.partial(self._read, name, group, first)))
            first += rows
        return pieces

    def _read(
        self, name: str | None, group: int, first: int, row_shape: Shape | None
    ) -> Iterator[Any]:
        """Without the shape of a row, it reads one row at a time."""
        batch_rows = 1 if row_shape is None else BLOCK_VALUES // max(math.prod(row_shape), 1)
        with self._open() as file:
            batches = file.iter_batches(max(batch_rows, 1), [group], [name], use_threads=False)
            arrays = (batch.column(name) for batch in batches)
            yield from self._reader(name).blocks(arrays, first, row_shape)

    def ids(self, name: str) -> Any:
        with self._open() as file:
            return self._reader(name).ids(file.read([name], use_threads=False).column(name))
