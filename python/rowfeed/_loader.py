"""The loader: batches of ids with their rows, looked up ahead of the training step.

Each pass over a `Loader` is one C loader, whose threads need no GIL. The place between passes is
kept by the source of ids: see `_loader_sources`. This module names the tables to C, and turns each
C batch into arrays that keep it alive.
"""

import functools
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from . import _arrays, _cuda, _dtypes, _library
from ._arrays import Array, View
from ._errors import ArgumentError, DTypeError, Error
from ._gather_options import GatherOptions, options_by_name
from ._library import CData, call, check, ffi, integer, lib, owned, result
from ._loader_iterables import IterableSource
from ._loader_samplers import sampler_source
from ._loader_sources import Source, SourcePass
from ._partitioned import TIMEOUT, PartitionedStore, seconds
from ._table import Table

_BATCHES = ffi.typeof("rowfeed_batch *[]")


class Columns:
    """Tables that fill one array of a `Loader`'s batch side by side, each with its rows as vectors.

    They are looked up by the same ids, and must give one dtype.
    """

    def __init__(self, *tables: Any) -> None:
        if not tables:
            raise ArgumentError("there are no tables; pass at least one")
        for table in tables:
            _check_table(table)
        self.tables = tables


class Settings(NamedTuple):
    """What every pass of a loader is made from."""

    tables: list[Columns]  # one for each array of a batch
    options: list[GatherOptions]  # for each of those
    keys: list[Any] | None  # those of a dict of tables
    ahead: int
    gpu: int | None
    torch: bool  # results are PyTorch tensors whatever the ids are
    timeout: float

    @classmethod
    def of(
        cls,
        tables: Any,
        *,
        ahead: int,
        dtype: Any,
        missing: Any,
        device: Any,
        max_sms: int | None,
        timeout: float | None,
    ) -> "Settings":
        """From the arguments of a `Loader`."""
        if isinstance(tables, PartitionedStore):
            tables = {name: (tables, name) for name in tables.names}
        keys = list(tables) if isinstance(tables, Mapping) else None
        listed = [tables] if keys is None else list(tables.values())
        if not listed:
            raise ArgumentError("there are no tables; pass at least one")
        listed = [table if isinstance(table, Columns) else Columns(table) for table in listed]
        by_key = options_by_name(keys or [None], dtype, missing, keys or [], max_sms)
        options = list(by_key.values())
        ahead = integer(ahead, "ahead", 32)
        gpu = _cuda.ordinal(device)
        return cls(listed, options, keys, ahead, gpu, device is not None, seconds(timeout))


class Loader:
    """Gives `(ids, rows)` for each batch, and looks up the next batches during the training step.

    `tables` is a tensor, a store, or a table of a partitioned store as `(parts, name)`, or
    `Columns` of those. A dict of any of these, or a whole `PartitionedStore`, gives a dict of rows.

    `batches` is one of rowfeed's samplers, or any iterable of id arrays. With
    `sampler.batches(marked=True)`, `(ids, marks)` takes the place of `ids`. For a dict of tables,
    an iterable may also give dicts, with each table's own ids.

    - `ahead`: how many batches are looked up, each on a thread, while the loop works on one.
    - `device`: a GPU or "cpu", for PyTorch tensors there. PyTorch's current stream waits for each
      batch. Without one, rows are on the host: PyTorch tensors for PyTorch ids, and otherwise NumPy
      arrays. Ids are always int64, on the host.
    - `dtype`, `missing`: as for `gather`. Each is one for all tables, or a dict with their keys.
    - `max_sms`: the most multiprocessors of the GPU that a batch's gather takes from training.
    - `timeout`: the seconds within which other ranks must answer.

    An error is raised at the batch that caused it. A batch stays valid for as long as it is held.
    """

    def __init__(
        self,
        tables: Any,
        batches: Iterable[Any],
        *,
        ahead: int = 2,
        dtype: Any = None,
        missing: Any = None,
        device: Any = None,
        max_sms: int | None = None,
        timeout: float | None = TIMEOUT,
    ) -> None:
        settings = Settings.of(
            tables,
            ahead=ahead,
            dtype=dtype,
            missing=missing,
            device=device,
            max_sms=max_sms,
            timeout=timeout,
        )
        self._settings = settings
        self._source: Source = sampler_source(batches) or IterableSource(
            batches, settings.keys, list(map(_row_finder, settings.tables, settings.options))
        )
        self._only_pass: Pass | None = None

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        """A pass over the source. If that is an iterator, a later pass goes on where this one is
        left, with the batches that were read ahead."""
        batches = self._only_pass or Pass(self._settings, self._source)
        if self._source.is_iterator:
            self._only_pass = batches
        return batches

    def __len__(self) -> int:
        """The batches in an epoch. It raises TypeError if the source has no length."""
        return self._source.length()

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of later passes. A place restored in that epoch is kept."""
        self._source.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The state after the batches that the loop has received, whatever was read ahead.

        With one of rowfeed's samplers it is that sampler's state. In the middle of a pass over a
        source that cannot resume there, it raises ValueError.
        """
        return self._source.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved place."""
        self._source.load_state_dict(state)
        self._only_pass = None


class Pass:
    """An iterator over a loader. Its C loader is made for the first batch, and freed at the end."""

    def __init__(self, settings: Settings, source: Source) -> None:
        self._settings = settings
        self._source = source
        self._running: tuple[CData, SourcePass] | None = None
        self._ended = False
        self._busy = threading.Lock()

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        if not self._busy.acquire(blocking=False):
            raise ArgumentError(
                "this iterator is already waiting for a batch; use it on one thread"
            )
        try:
            return self._next()
        finally:
            self._busy.release()

    def _next(self) -> Any:
        if self._ended:
            raise StopIteration
        if self._running is None or self._running[1].has_moved():
            self._running = self._start()
        loader, source = self._running
        batches = self._take(loader, source)
        if not batches:
            self._ended = True
            self._running = None
            source.note_end()
            raise StopIteration

        keys = self._settings.keys
        infos = [result("batch_info", lib.rowfeed_batch_get_info, batch) for batch in batches]
        step = infos[0].step
        form = source.form_of(step)
        torch = form.torch or self._settings.torch
        ids: Any = _copy(infos[0].ids, torch)
        if form.keyed and keys is not None:
            ids = {key: _copy(info.ids, torch) for key, info in zip(keys, infos, strict=True)}
        if form.given is not None:
            ids = form.given
        if form.marked:
            ids = ids, _copy(infos[0].marks, torch)
        rows = [_rows(info.rows, batch, torch) for info, batch in zip(infos, batches, strict=True)]
        item = self._item(
            loader, ids, rows[0] if keys is None else dict(zip(keys, rows, strict=True))
        )
        source.note_handed(step)
        return item

    # A subclass changes these three to give the C loader a graph.

    def _prepare(self, loader: CData) -> None:
        """Sets up a new C loader, before its tables are added."""

    def _note_added(self, loader: CData, key: object) -> None:
        """The table with that key has just been added."""

    def _item(self, loader: CData, ids: Any, rows: Any) -> Any:
        """What the loop receives for the batch that has just been taken."""
        return ids, rows

    def _start(self) -> tuple[CData, SourcePass]:
        settings = self._settings
        if settings.torch:
            import torch  # noqa: F401 (`_arrays` looks it up in `sys.modules`)
        options = _library.options("loader")
        options.ahead = settings.ahead
        options.device = -1 if settings.gpu is None else settings.gpu
        options.timeout = settings.timeout
        source = self._source.start_pass()
        new, arguments = source.constructor()
        # Its threads read the tables' borrowed rows, and it calls the source, until it is freed.
        loader = owned(new, (*arguments, options), "loader", (settings.tables, arguments))
        self._prepare(loader)
        outputs = zip(settings.keys or [None], settings.tables, settings.options, strict=True)
        for key, columns, gather_options in outputs:
            for table in columns.tables:
                _add(loader, table, key, gather_options.pointer)
            check(lib.rowfeed_loader_join_columns(loader, len(columns.tables)))
            self._note_added(loader, key)
        source.position(loader)
        return loader, source

    def _take(self, loader: CData, source: SourcePass) -> list[CData]:
        """The next `rowfeed_batch` of each table, or none at the end of the epoch."""
        count = len(self._settings.tables)
        stream = _cuda.stream_handle(None, self._settings.gpu)
        out = ffi.new(_BATCHES, count)
        try:
            call(lib.rowfeed_loader_next, loader, out, count, stream)
        except Error:
            step = result("loader_info", lib.rowfeed_loader_get_info, loader).failed_step
            if step < 0 or (cause := source.take_failure(step)) is None:
                raise
        else:
            cause = None
        finally:  # Ctrl-C may come just after a success
            batches = [ffi.gc(batch, lib.rowfeed_batch_free) for batch in out if batch]
        if cause is not None:
            try:
                raise cause
            finally:
                del cause  # its traceback has this frame
        return batches


def _check_table(table: Any) -> None:
    match table:
        case Table():
            pass
        case (PartitionedStore() as parts, name):
            parts.shape(name)  # raises if there is no such table
        case _:
            raise DTypeError(
                f"a table is a {type(table).__name__}, but must be a FeatureStore, a UnifiedTensor "
                "or (partitioned_store, name); wrap an array or a path in FeatureStore"
            )


def _row_finder(columns: Columns, options: GatherOptions) -> Callable[[Any], View] | None:
    """For a store of string ids, what turns a batch's ids into the row numbers that C takes."""
    if not any(isinstance(table, Table) and table._has_string_ids for table in columns.tables):
        return None
    if len(columns.tables) > 1:
        raise ArgumentError(
            "a store of string ids cannot share Columns, since the other tables' rows may be in "
            "another order; give it a key of its own, or pass UnifiedTensor(store) and row numbers"
        )
    missing = options.pointer.missing if options.pointer and options.pointer.fill_missing else None
    return functools.partial(columns.tables[0]._integer_ids, stream=None, missing=missing)


@functools.cache
def _log_copy() -> None:
    logging.getLogger("rowfeed").warning(
        "a loader's table holds a copy of rows that PyTorch could move; use a NumPy array, a file "
        "or a TensorBuilder to hold them once"
    )


def _add(loader: CData, table: Any, key: object, options: CData) -> None:
    if not isinstance(table, Table):
        parts, name = table
        check(
            lib.rowfeed_loader_add_partitioned(
                loader, parts._handle, parts._table(name).name, options
            )
        )
        return
    handle = table._handle
    if handle.can_move:
        _log_copy()
        table.export()  # from now on it reads a copy
    label = ffi.NULL if key is None else str(key).encode(errors="replace")
    check(getattr(lib, f"rowfeed_loader_add_{table._kind}")(loader, handle.get(), label, options))


def _layout(array: CData) -> tuple[tuple[int, ...], str, int]:
    """The shape, the dtype and the bytes of a `rowfeed_array`."""
    shape = tuple(ffi.unpack(array.shape, array.ndim))
    dtype = _dtypes.name_of(array.dtype)
    return shape, dtype, math.prod(shape) * _dtypes.size(dtype)


def _copy(array: CData, torch: bool) -> Array:
    """Ids or marks that do not keep their batch's rows alive."""
    shape, dtype, size = _layout(array)
    values = np.empty(shape, dtype)
    ffi.memmove(values, array.data, size)
    return _arrays.as_torch(values) if torch else values


def _rows(array: CData, batch: CData, torch: bool) -> Array:
    """The rows in place. They keep `batch` alive."""
    shape, dtype, size = _layout(array)
    if array.device.device_type == lib.ROWFEED_DEVICE_CUDA:
        memory = _cuda.Memory(int(ffi.cast("uintptr_t", array.data)), size, batch)
        return _cuda.tensor_over(memory, shape, dtype, array.device.device_id)
    if size == 0:
        return _arrays.empty(shape, dtype, torch)
    return _arrays.over(array.data, size, batch, shape, dtype, torch)
