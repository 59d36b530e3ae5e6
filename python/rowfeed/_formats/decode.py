"""Decodes pieces into one table in shared memory, on several threads.

Each block goes straight to its rows of the table, so nothing but that table and a block for each
thread is ever held. The table is reserved first, so one that will not fit is refused up front.
"""

import concurrent.futures
import contextlib
import shlex
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .. import _dtypes
from .._errors import ArgumentError, CancelledError, DTypeError, FormatError, OutOfMemoryError
from .._library import CData, call, create, get_threads, lib, thread_limit
from .source import Piece, Progress, Shape
from .tensors import Rows, describe

_REPORT_SECONDS = 0.1


class LabelledPiece(NamedTuple):
    label: str  # of its source
    piece: Piece


class RowLayout(NamedTuple):
    """The dtype and the shape that all rows must have, and the source that has set them."""

    dtype: str
    row_shape: Shape
    label: str

    @classmethod
    def of(cls, first: LabelledPiece) -> "RowLayout":
        rows = next(first.piece.read(None), None)
        if rows is None:
            raise FormatError(f"{first.label}: it is damaged: it has fewer rows than it says")
        return cls(rows.dtype.name, rows.shape[1:], first.label)

    def blocks(self, labelled: LabelledPiece) -> Iterator[Any]:
        """The piece's rows, which must have this layout, and be as many as it says."""
        label, piece = labelled
        count = 0
        for rows in piece.read(self.row_shape):
            if rows.dtype.name != self.dtype:
                raise DTypeError(
                    f"{label} has dtype {rows.dtype.name}, but {self.label} has {self.dtype}"
                )
            if rows.shape[1:] != self.row_shape:
                raise ArgumentError(
                    f"{label} has rows of shape {list(rows.shape[1:])}, but {self.label} has "
                    f"{list(self.row_shape)}"
                )
            if (count := count + len(rows)) > piece.rows:
                break
            yield rows
        if count != piece.rows:
            raise FormatError(f"{label}: it is damaged: it does not have the rows that it says")


class _Decoder:
    def __init__(self, builder: CData, layout: RowLayout, pieces: Sequence[LabelledPiece]) -> None:
        self._builder = builder
        self._layout = layout
        self._pieces = pieces
        self._done = [0] * len(pieces)  # each has one writer
        self._stopped = threading.Event()

    def _decode(self, position: int, first: int) -> None:
        with thread_limit(1):
            for rows in self._layout.blocks(self._pieces[position]):
                if self._stopped.is_set():
                    return
                pointer, _kept = describe(rows)
                call(
                    lib.rowfeed_tensor_builder_write,
                    self._builder,
                    first + self._done[position],
                    pointer,
                )
                self._done[position] += len(rows)

    def run(self, total: int, progress: Progress) -> None:
        """`progress` is called on this thread. Of several errors, the earliest row's is raised."""

        def report() -> None:
            if progress is not None and progress(sum(self._done), total) is False:
                raise CancelledError("the progress callback cancelled the decoding")

        report()
        with contextlib.ExitStack() as cleanup:
            pool = concurrent.futures.ThreadPoolExecutor(get_threads())
            cleanup.callback(pool.shutdown, cancel_futures=True)
            cleanup.callback(self._stopped.set)
            futures = []
            first = 0
            for position, (_, piece) in enumerate(self._pieces):
                futures.append(pool.submit(self._decode, position, first))
                first += piece.rows
            for future in futures:
                while concurrent.futures.wait([future], _REPORT_SECONDS).not_done:
                    report()
                future.result()
                report()


def decode(pieces: Sequence[LabelledPiece], progress: Progress, convert: Sequence[str]) -> Rows:
    """All the pieces, which have rows, as one table. `convert` has the arguments with which
    `rowfeed convert` would read them, if it can."""
    layout = RowLayout.of(pieces[0])
    shape = [sum(piece.rows for _, piece in pieces), *layout.row_shape]
    new = lib.rowfeed_tensor_builder_new
    try:
        builder = create(
            "tensor_builder", new, shape, len(shape), _dtypes.to_c(layout.dtype, "rows")
        )
    except OutOfMemoryError as error:
        if not convert:
            raise
        line = shlex.join(["rowfeed", "convert", "-o", "rows.safetensors", *convert])
        raise OutOfMemoryError(
            f"the rows of {layout.label} have to be decoded, and do not fit in memory ({error}); "
            f"make a file that is read in place, with: {line}"
        ) from None
    _Decoder(builder, layout, pieces).run(shape[0], progress)
    return Rows(create("tensor", lib.rowfeed_tensor_builder_finish, builder))
