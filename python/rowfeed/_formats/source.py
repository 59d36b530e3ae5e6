"""What a source of rows is, and which of its columns is meant."""

import abc
import enum
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._errors import ArgumentError, SystemCallError
from .tensors import Rows

Shape: TypeAlias = tuple[int, ...]
# It hears how many rows have been decoded, and of how many.
Progress: TypeAlias = Callable[[int, int], object] | None

# The values in a block that is decoded at a time. With their bookkeeping they stay in cache.
BLOCK_VALUES = 1 << 18
_LISTED_COLUMNS = 20


class Holds(enum.IntEnum):
    """Of the columns that hold the highest of these, one is meant."""

    OTHER = 0  # such as strings
    NUMBERS = 1
    VECTORS = 2


class Column(NamedTuple):
    name: str
    holds: Holds
    type: str  # for people to read


class Piece(NamedTuple):
    """Consecutive rows that one thread decodes."""

    rows: int
    # Gives them as NumPy arrays. With the shape of a row, it names the first row that has another.
    read: Callable[[Shape | None], Iterator[Any]]

    @classmethod
    def of(cls, rows: Any) -> "Piece":
        """The rows of a NumPy array."""
        step = max(BLOCK_VALUES // max(rows[:1].size, 1), 64)
        return cls(len(rows), lambda _: (rows[at : at + step] for at in range(0, len(rows), step)))


class Source(abc.ABC):
    """A file, or an object of PyArrow's."""

    label: str  # what messages call it

    @abc.abstractmethod
    def columns(self) -> list[Column]:
        """Empty if it is one array that has no name."""

    @abc.abstractmethod
    def in_place(self, name: str | None) -> Rows | None:
        """The column's rows without a copy, or None if they have to be decoded."""

    @abc.abstractmethod
    def pieces(self, name: str | None) -> list[Piece]: ...

    @abc.abstractmethod
    def ids(self, name: str) -> Any:
        """The column as a NumPy array, or as `Strings`."""

    def ensure_unchanged(self) -> None:  # noqa: B027
        """Fails if what has been read so far may be of two versions of it."""


class FileSource(Source):
    def __init__(self, path: str) -> None:
        self.label = self.path = path
        self._identity = self._stat()

    def _stat(self) -> tuple[int, ...]:
        try:
            found = os.stat(self.path)
        except OSError as cause:
            raise SystemCallError(f"cannot open {self.path}: {cause.strerror}") from None
        return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns

    def ensure_unchanged(self) -> None:
        if self._stat() != self._identity:
            raise SystemCallError(f"{self.path} has changed while it was read; open it again")


def _listed(columns: Sequence[Column]) -> str:
    shown = [f"{column.name!r} ({column.type})" for column in columns[:_LISTED_COLUMNS]]
    return ", ".join(shown + ["..."] * (len(columns) > _LISTED_COLUMNS))


def ensure_column(source: Source, name: str) -> None:
    columns = source.columns()
    count = [column.name for column in columns].count(name)
    if count > 1:
        raise ArgumentError(f"{source.label} has {count} columns named {name!r}; rename them")
    if count == 0:
        has = f"its columns are {_listed(columns)}" if columns else "it is one array with no name"
        raise ArgumentError(f"{source.label} has no column {name!r}; {has}")


def pick_column(source: Source, name: str | None, ids: str | None = None) -> str | None:
    """`name`, or else the only column that can be meant, apart from that of the `ids`."""
    if name is not None:
        ensure_column(source, name)
        return name
    columns = source.columns()
    if not columns:
        return None
    others = [column for column in columns if column.name != ids]
    best = max([column.holds for column in others], default=Holds.OTHER)
    meant = [column.name for column in others if column.holds == best]
    if best == Holds.OTHER:
        raise ArgumentError(f"{source.label} has no column of rows, but only {_listed(columns)}")
    if len(meant) > 1:
        raise ArgumentError(
            f"{source.label} has the columns {_listed(columns)}; pass the name of one, as name=... "
            "or with --name"
        )
    return meant[0]
