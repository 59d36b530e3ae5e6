"""CSV and TSV, through PyArrow's reader. Nothing is guessed: flags say what the defaults do not.

Blank lines are read too, so that each error can give its line.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._errors import ArgumentError, FormatError
from .._strings import Strings
from .arrow_columns import require_pyarrow

# What PyArrow parses at a time. No line may be longer.
MAX_LINE_BYTES = 4 << 20


def is_text_name(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".txt"))


@dataclasses.dataclass(frozen=True)
class TextOptions:
    """Each field is a flag of `rowfeed convert`."""

    delimiter: str | None = None  # by default a tab for .tsv, and otherwise a comma
    header: bool | None = None  # by default there is one, unless it could be a row
    skip_lines: int = 0
    encoding: str = "utf8"
    decimal_point: str = "."
    columns: Sequence[str] | None = None
    dtype: str = "float64"


class TextFile:
    def __init__(self, path: str, options: TextOptions, ids: str | None) -> None:
        self._path = path
        self._options = options
        self._ids = ids
        self._pyarrow = require_pyarrow(path)
        self.blank_lines = 0
        self._first_blank: int | None = None
        with self._open(None) as reader:
            self._names: list[str] = reader.schema.names
        self.columns = list(options.columns or (name for name in self._names if name != ids))
        self._check_header()

    @contextlib.contextmanager
    def _open(self, types: dict[str, Any] | None) -> Iterator[Any]:
        """A reader of the columns that have `types`. Without those it is only for their names."""
        from pyarrow import csv

        options = self._options
        name = self._path.lower()
        delimiter = options.delimiter or (
            "\t" if name.removesuffix(".gz").endswith(".tsv") else ","
        )
        try:
            with open(self._path, "rb") as file:
                yield csv.open_csv(
                    self._pyarrow.input_stream(file, "gzip" if name.endswith(".gz") else None),
                    csv.ReadOptions(
                        use_threads=False,  # so that its errors count the lines
                        block_size=MAX_LINE_BYTES,
                        skip_rows=options.skip_lines,
                        autogenerate_column_names=options.header is False,
                        encoding=options.encoding,
                    ),
                    csv.ParseOptions(
                        delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
                    ),
                    csv.ConvertOptions(
                        column_types=types,
                        include_columns=list(types or ()),
                        null_values=[""],
                        strings_can_be_null=True,
                        decimal_point=options.decimal_point,
                    ),
                )
        except (ArgumentError, FormatError):
            raise
        except (self._pyarrow.ArrowException, LookupError, OSError, ValueError) as cause:
            message = re.sub(r"Row #(\d+)", r"line \1", str(cause))
            raise FormatError(
                f"{self._path}: {message[:300]}; see the flags for text in rowfeed convert --help"
            ) from None

    def _check_header(self) -> None:
        line = self._options.skip_lines + 1
        if self._options.columns is None and "" in self.columns:
            raise ArgumentError(
                f"{self._path}: column {self._names.index('') + 1} has no name in line {line}; "
                "pass --ids '' if it is an index, or list the others with --columns, or pass over "
                "a title with --skip-lines"
            )
        for name in self.columns + ([] if self._ids is None else [self._ids]):
            if self._names.count(name) != 1:
                raise ArgumentError(
                    f"{self._path}: line {line} needs one column named {name!r}, but has "
                    f"{self._names[:20]}; check --delimiter and --skip-lines"
                )
        if self._options.header is None and any(map(self._is_number, self.columns)):
            raise ArgumentError(
                f"{self._path}: line {line} has numbers, so it may be a row or name the columns; "
                "pass --no-header or --header"
            )
        if not self.columns:
            raise ArgumentError(f"{self._path}: it has no column but that of the ids")

    def _is_number(self, cell: str) -> bool:
        try:
            float(cell.replace(self._options.decimal_point, "."))
        except ValueError:
            return False
        return True

    def blocks(self) -> Iterator[tuple[Any, Strings | None]]:
        """The rows, a block at a time, with their ids if those are asked for."""
        pa = self._pyarrow
        types = dict.fromkeys(self.columns, pa.from_numpy_dtype(np.dtype(self._options.dtype)))
        types |= {} if self._ids is None else {self._ids: pa.string()}
        line = self._options.skip_lines + 1 + (self._options.header is not False)
        with self._open(types) as reader:
            for batch in reader:
                rows = self._without_blank_lines(batch, line)
                line += len(batch)
                values = np.stack([rows.column(name).to_numpy() for name in self.columns], axis=1)
                yield (
                    values,
                    None if self._ids is None else Strings.of_arrow(rows.column(self._ids)),
                )

    def _without_blank_lines(self, batch: Any, first_line: int) -> Any:
        """Fails for any other empty cell."""
        if any(column.null_count for column in batch.columns):
            empty = np.stack([np.asarray(column.is_null()) for column in batch.columns], axis=1)
            # A line that has only other columns filled is no blank one.
            is_blank = empty.all(axis=1) & (batch.num_columns == len(self._names))
            empty[is_blank] = False
            if len(self._names) == 1 and self._first_blank is None:
                self._first_blank = first_line + int(np.argmax(is_blank))
            if empty.any():
                row, column = np.argwhere(empty)[0]
                raise self._no_value(first_line + row, batch.schema.names[column])
            self.blank_lines += int(is_blank.sum())
            batch = batch.filter(~is_blank)
        # In a file of one column, a blank line is an empty cell, unless it is past the last row.
        if (
            self._first_blank is not None
            and self._first_blank < first_line + len(batch)
            and len(batch)
        ):
            raise self._no_value(self._first_blank, self._names[0])
        return batch

    def _no_value(self, line: int, column: str) -> FormatError:
        return FormatError(
            f"{self._path}: line {line} has no value in column {column!r}; fill it in, as with "
            "nan, or delete the line"
        )
