"""The table writer, which streams rows of unknown count to a file."""

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _arrays, _dtypes
from ._arguments import shape_of
from ._arrays import Array
from ._errors import ArgumentError, DTypeError
from ._library import CData, Path, call, create, ffi, lengths_of, lib, text
from ._store import FeatureStore, storage_code
from ._strings import Strings, as_strings, join_strings
from ._tensor import tensor_handle


class TableWriter:
    """Writes rows to a .npy file, or with any other name to a saved store, as they come.

    The file appears whole and durable on `close`, or at the end of a `with` block. After an
    exception there, or if the writer is dropped, whatever was at `path` stays. `storage` compresses
    the rows, as for a `FeatureStore`.
    """

    def __init__(
        self, path: Path, dtype: Any, row_shape: int | Sequence[int], *, storage: str | None = None
    ) -> None:
        lengths = lengths_of(row_shape, "row_shape")
        c_dtype = _dtypes.to_c(dtype, "the table")
        arguments = text(path, "path"), c_dtype, lengths, len(lengths), storage_code(storage)
        self._writer: CData = create("table_writer", lib.rowfeed_table_writer_new, *arguments)
        self._path = os.fsdecode(path)
        self._rows = 0
        self._ids: list[Any] = []
        self._exclusive = threading.Lock()

    def __len__(self) -> int:
        """The rows that have been appended."""
        return self._rows

    def append(self, rows: Any, ids: Array = None) -> None:
        """Appends an array of rows, a table or a path.

        `ids` has an integer or a string for each row. Give them with every block or with none. They
        are held in memory until the end.
        """
        table = tensor_handle(rows)
        count = shape_of(table)[0]
        with self._exclusive:
            writer = self._open_writer()
            if count == 0:
                return
            block_ids = self._checked_ids(ids, count)
            call(lib.rowfeed_table_writer_append_tensor, writer, table.get())
            self._rows += count
            self._ids += [] if block_ids is None else [block_ids]

    def _checked_ids(self, ids: Array, count: int) -> Any:
        """A copy of a block's ids, if they go with those of the blocks before it."""
        if self._rows and (ids is not None) != bool(self._ids):
            raise ArgumentError("some blocks have ids and some have none; give them with all")
        if ids is None:
            return None
        if self._path.lower().endswith(".npy"):
            raise ArgumentError(
                f"cannot save to {self._path}: a .npy file cannot hold the ids; end the name with "
                ".safetensors"
            )
        copy = as_strings(ids) or _arrays.int64_column(ids, "ids")
        if copy.shape != (count,):
            raise ArgumentError(f"ids has shape {list(copy.shape)}, but there are {count} rows")
        if self._ids and type(copy) is not type(self._ids[0]):
            raise DTypeError("some blocks have strings as ids and some have integers")
        return copy

    def close(self) -> None:
        """Makes the file appear. Closing again does nothing."""
        ids = None
        if self._ids:
            join = join_strings if isinstance(self._ids[0], Strings) else np.concatenate
            ids = join(self._ids)
        self._finish(ids)

    def _finish(self, ids: Any) -> None:
        """`ids` is a store that has them, or what a store takes as its ids, or None."""
        ids_from = ids
        if ids is not None and not isinstance(ids, FeatureStore):
            ids_from = FeatureStore(np.empty((self._rows, 0), np.uint8), ids=ids)
        with self._exclusive:
            if self._writer is not None:
                store = ffi.NULL if ids_from is None else ids_from._handle.get()
                call(lib.rowfeed_table_writer_finish, self._writer, store)
                self._release()

    def _release(self) -> None:
        self._writer = None
        self._ids = []

    def _open_writer(self) -> CData:
        if self._writer is None:
            raise ArgumentError(f"the writer of {self._path} is closed")
        return self._writer

    def __enter__(self) -> "TableWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_exception: object) -> None:
        try:
            if kind is None:
                self.close()
        finally:
            self._release()
