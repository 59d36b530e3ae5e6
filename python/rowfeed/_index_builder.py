"""Building and extending indexes, in one call or step by step.

The library trains, adds, saves its progress and resumes. This module fills its options, and wraps
the caller's `progress` and `read_block` as C callbacks.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, overload

from . import _library
from ._arguments import (
    Device,
    checked_seed,
    choice,
    detached,
    device_array,
    optional_limit,
    pointer_of,
    progress_callback,
    rows_handle,
)
from ._arrays import Array, View, immovable, vector
from ._comm import Communicator, collective, collective_with_comm, pointer
from ._errors import ArgumentError, DTypeError
from ._handle import Handle
from ._index import INDEX_METRICS, table_and_ids
from ._library import CData, Path, call, check, create, ffi, handle_address, integer, lib, text

__all__ = ["IndexBuilder", "IndexProgress", "add_to_index", "build_index"]


@dataclasses.dataclass(frozen=True)
class IndexProgress:
    """How far a build has come, over all ranks and earlier runs."""

    stage: str
    """What is being done: "rotation", "centroids", "codebooks", "add" or "write"."""
    done: int
    """How many of the stage's iterations, codebooks or rows are done."""
    total: int
    """How many of those the stage has."""


_Progress = Callable[[IndexProgress], object] | None
_ReadBlock = Callable[[int, int], Array | tuple[Array, Array]]


class _Options:
    """The C struct, and what it points to."""

    def __init__(
        self,
        metric: str,
        seed: int,
        device: Device,
        comm: Communicator | None,
        progress: _Progress,
        block_rows: int | None,
    ) -> None:
        self.struct = struct = _library.options("index_builder")
        self.comm = comm
        self._devices = device_array(device)
        struct.metric = choice(metric, "metric", INDEX_METRICS)
        struct.seed = checked_seed(seed)
        struct.comm = pointer(comm)
        struct.block_rows = optional_limit(block_rows, "block_rows")
        struct.devices = self._devices
        struct.device_count = len(self._devices)
        self._has_progress = progress is not None
        self._guards: list[Callable[[], None]] = []
        guards = self._guards  # a callback that held `self` would make a cycle
        if progress is not None:

            def arguments_of(now: CData) -> list[IndexProgress]:
                return [IndexProgress(ffi.string(now.stage).decode(), now.done, now.total)]

            signature = "int32_t(void *, const rowfeed_index_progress *)"
            self._report = progress_callback(progress, signature, arguments_of, guards)
            struct.progress = self._report

    def immovable_ids(self, ids: Array | None) -> Array | None:
        """Ids that `progress` cannot move."""
        return immovable(ids, "ids") if self._has_progress else ids

    @contextlib.contextmanager
    def reading(self, tensor: Handle) -> Iterator[CData]:
        """The table for a call, which is cancelled if `progress` moves the rows."""
        guard = tensor.guard()
        self._guards.append(guard)
        try:
            yield tensor.get()
        finally:
            self._guards.remove(guard)


def _string(value: object, name: str) -> bytes:
    if not isinstance(value, str):
        raise DTypeError(f"{name} is {value!r}, but must be a string")
    return text(value, name)


def _ids(ids: Array | None) -> View | None:
    return None if ids is None else vector(ids, "ids")


@collective_with_comm
def build_index(
    rows: Any,
    spec: str,
    path: Path,
    *,
    metric: str = "l2",
    name: str | None = None,
    ids: Array | None = None,
    seed: int = 1234,
    work_dir: "Path | None" = None,
    device: Device = None,
    comm: Communicator | None = None,
    progress: _Progress = None,
    block_rows: int | None = None,
) -> None:
    """Trains an index on `rows`, an array, a table or a path, adds them, and writes it to `path`.

    Rows keep the ids of their store, or of a saved store's file, unless there are `ids`, which
    may be the name of a column. `name` picks the column of the rows. `metric` is "l2", "ip" or
    "cosine".
    With a `work_dir`, the same call goes on where a killed one was. See `IndexBuilder`.
    """
    options = _Options(metric, seed, device, comm, progress, block_rows)
    folder = ffi.NULL if work_dir is None else text(work_dir, "work_dir")
    c_spec = _string(spec, "spec")
    c_path = text(path, "path")
    tensor, view = table_and_ids(rows, options.immovable_ids(ids), name)
    with options.reading(tensor) as table:
        call(
            lib.rowfeed_index_build, table, pointer_of(view), c_spec, c_path, folder, options.struct
        )


@collective_with_comm
def add_to_index(
    path: Path,
    rows: Any,
    ids: Array | None = None,
    *,
    name: str | None = None,
    work_dir: "Path | None" = None,
    device: Device = None,
    comm: Communicator | None = None,
    progress: _Progress = None,
    block_rows: int | None = None,
) -> int:
    """Adds `rows` to the trained index at `path`, and returns how many rows it then has.

    The file is replaced by one with all the rows, or else stays as it is, even after a kill. The
    call fails if another job is writing that index. An `Index` that is open keeps the old rows.

    Without `ids`, and unless the rows are a store's, they are numbered on from the index's length.
    With a `work_dir`, the same call goes on where a killed one was, and adds nothing if that one
    had finished. The other arguments are those of `build_index`.
    """
    options = _Options("l2", 0, device, comm, progress, block_rows)
    folder = ffi.NULL if work_dir is None else text(work_dir, "work_dir")
    c_path = text(path, "path")
    count = ffi.new("int64_t *")
    tensor, view = table_and_ids(rows, options.immovable_ids(ids), name)
    with options.reading(tensor) as table:
        call(lib.rowfeed_index_add, c_path, table, pointer_of(view), folder, options.struct, count)
    return int(count[0])


class IndexBuilder:
    """Trains and fills an index in Faiss's format, and keeps its progress in `work_dir`.

    After a failure or a kill, make the same calls again: each skips the work that it had finished.
    `spec` is "Flat", "SQfp16" or "[OPQm[_d],]IVFn[_HNSWm],{Flat|SQfp16|SQ8|PQm[xb][np]}", and may
    start with "IDMap," and "L2norm,". `metric` is "l2", "ip" or "cosine".
    `device` is "cpu", a GPU or a list of GPUs; by default a table is worked on where it is. With
    `comm` every call but `count` is collective: ranks pass the same arguments and share the folder.
    `progress` hears of each saved step, and cancels by raising or returning False. `block_rows` is
    how many rows are read, encoded and saved at a time.
    """

    @collective_with_comm
    def __init__(
        self,
        spec: str,
        dim: int,
        work_dir: Path,
        *,
        metric: str = "l2",
        seed: int = 1234,
        device: Device = None,
        comm: Communicator | None = None,
        progress: _Progress = None,
        block_rows: int | None = None,
    ) -> None:
        self._options = _Options(metric, seed, device, comm, progress, block_rows)
        self._handle = create(
            "index_builder",
            lib.rowfeed_index_builder_new,
            _string(spec, "spec"),
            integer(dim, "dim"),
            text(work_dir, "work_dir"),
            self._options.struct,
        )

    @property
    def c_pointer(self) -> int:
        """The address of this object's `rowfeed_index_builder *`, for an extension."""
        return handle_address(self._handle)

    @classmethod
    @collective_with_comm
    def open(
        cls,
        path: Path,
        work_dir: Path,
        *,
        device: Device = None,
        comm: Communicator | None = None,
        progress: _Progress = None,
        block_rows: int | None = None,
    ) -> "IndexBuilder":
        """A builder that adds to the trained index in a file, which Faiss may have written."""
        builder = cls.__new__(cls)
        builder._options = _Options("l2", 0, device, comm, progress, block_rows)
        builder._handle = create(
            "index_builder",
            lib.rowfeed_index_builder_open,
            text(path, "path"),
            text(work_dir, "work_dir"),
            builder._options.struct,
        )
        return builder

    def train(self, rows: Any) -> None:
        """Trains on samples of `rows`, an array, a table or a path. It adds none of them."""
        with collective(self._options.comm), self._options.reading(rows_handle(rows)) as table:
            call(lib.rowfeed_index_builder_train, self._handle, table)

    @overload
    def add(self, rows: Any, /, *, ids: Array | None = None) -> None: ...

    @overload
    def add(
        self,
        count: int,
        read_block: _ReadBlock,
        *,
        ids: Array | None = None,
        fingerprint: str | None = None,
    ) -> None: ...

    def add(
        self,
        count: Any,
        read_block: _ReadBlock | None = None,
        *,
        ids: Array | None = None,
        fingerprint: str | None = None,
    ) -> None:
        """Adds an array, a table or a path; or `count` rows that `read_block(start, stop)` makes.

        `read_block` returns rows, or a tuple of rows and ids. It is called on one rank for each
        block that is not yet in the work folder. A rerun also asks it for a few rows of finished
        blocks, and is refused if they have changed, or if `fingerprint`, any text that names what
        it reads, has. Without ids, and unless the rows are a store's, they are numbered in the
        order of adding, and a number that is in use is an error.
        """
        with collective(self._options.comm):
            if read_block is None:
                if isinstance(count, int) or fingerprint is not None:
                    raise ArgumentError("a count or a fingerprint goes with a read_block")
                tensor, view = table_and_ids(count, self._options.immovable_ids(ids))
                with self._options.reading(tensor) as table:
                    return call(
                        lib.rowfeed_index_builder_add, self._handle, table, pointer_of(view)
                    )
            if not callable(read_block):
                raise DTypeError("read_block must be callable; pass ids by name, as ids=")
            view = _ids(immovable(ids, "ids"))

            def read(_context: CData, start: int, stop: int, block: CData) -> int:
                made = read_block(start, stop)
                has_ids = isinstance(made, tuple) and len(made) == 2
                rows, block_ids = made if has_ids else (made, None)
                rows_view = View(detached(rows), f"the result of read_block({start}, {stop})")
                ids_view = _ids(block_ids)
                status = lib.rowfeed_index_block_set(block, rows_view.pointer, pointer_of(ids_view))
                return int(status)

            call(
                lib.rowfeed_index_builder_add_blocks,
                self._handle,
                integer(count, "count"),
                _library.callback("int32_t(void *, int64_t, int64_t, rowfeed_index_block *)", read),
                ffi.NULL,
                pointer_of(view),
                ffi.NULL if fingerprint is None else _string(fingerprint, "fingerprint"),
            )

    def write(self, path: Path) -> None:
        """Writes the index, with the rows that this builder has added so far, if any."""
        with collective(self._options.comm):
            call(lib.rowfeed_index_builder_write, self._handle, text(path, "path"))

    def count(self) -> int:
        """The number of rows that `write` would write. Not for use inside a callback."""
        count = ffi.new("int64_t *")
        check(lib.rowfeed_index_builder_get_count(self._handle, count))
        return int(count[0])

    def __reduce__(self) -> NoReturn:
        raise DTypeError("an index builder cannot be pickled; make another on its work folder")
