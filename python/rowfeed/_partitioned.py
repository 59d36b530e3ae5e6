"""The partitioned store: named tables whose rows are spread over the ranks of a job.

The library plans and makes every lookup. This module turns arguments into C arrays, makes room for
the results, and keeps alive whatever the library's server reads. Books and names are in
`_partitioned_books`, a fetch's future in `_fetch`, and its result in `_fetch_output`.
"""

import functools
import logging
import numbers
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np

from . import _arrays, _comm, _ctrl_c, _cuda, _dtypes, _multiprocessing
from ._arrays import Array, View
from ._comm import Communicator
from ._errors import ArgumentError, DTypeError, IdError
from ._fetch import FetchFuture
from ._fetch_output import FetchOutput
from ._gather_options import GatherOptions, gather_options, options_by_name
from ._handle import NO_LENDERS, Handle
from ._library import (
    CData,
    Path,
    call,
    check,
    create,
    ffi,
    handle_address,
    integer,
    lib,
    listed,
    options,
    owned,
    result,
    text,
)
from ._partitioned_books import Name, decode, encode, find_owners, unpack
from ._store import FeatureStore
from ._table import descriptors_of, import_arguments

__all__ = ["PartitionedStore"]

N = TypeVar("N", bound=Name)

TIMEOUT = 60.0
# What `_adopt` sets. Any other attribute is a subclass's or the user's, and goes to workers.
_OURS = {"_handle", "_comm", "_tables", "names", "partition", "address"}


class _PartitionedTable(NamedTuple):
    name: CData
    shape: tuple[int, ...]
    dtype: str
    local: FeatureStore
    book: CData

    def room_for(self, ids: View, dtype: str | None, gpu: int | None, stream: Any) -> Array:
        shape = ids.shape + self.shape[1:]
        if gpu is None:
            return _arrays.empty(shape, dtype or self.dtype, ids.torch)
        return _cuda.empty(shape, dtype or self.dtype, gpu, stream)


class PartitionedStore:
    """Named tables whose rows are spread over the ranks of a job. Making one is collective.

    `tables` is `{name: (local_store, book)}`, where a name is a string or a tuple of strings. The
    local store is looked up by global id, and may also hold other partitions' rows as a cache. The
    book is an array with the partition of each id, a `Book`, a `RangeBook` or a `HashBook`.

    - `comm`: without one, only local rows are served.
    - `partition`: the one that this rank holds, by default its rank. Ranks may share one.
    - `listen`: the address on which to answer fetches, such as "10.0.0.5:0". Without it, other
      hosts reach this rank's rows only by `exchange`.
    - `map_same_host`: whether ranks on one host read each other's stores without the network.
    - `encrypt`: whether fetches use TLS. Turn it off, on all ranks, only on a trusted network.

    `multiprocessing` sends it to a worker by its handle. It cannot be pickled otherwise.
    """

    names: tuple[Name, ...]
    """The names of the tables."""
    partition: int
    """The partition that this rank holds."""
    address: str | None
    """Where the rank answers fetches."""

    def __init__(
        self,
        tables: Mapping[Any, tuple[FeatureStore, Any]],
        comm: Communicator | None = None,
        *,
        partition: int | None = None,
        listen: str | None = None,
        map_same_host: bool = True,
        encrypt: bool = True,
    ) -> None:
        with _comm.collective(comm) as ranks:
            names, given, books = unpack(tables, "local_store")
            stores = [_immovable(name, store) for name, store in zip(tables, given, strict=True)]
            settings, _listen = _options(partition, listen, map_same_host, encrypt)
            arguments = names, [store._handle.get() for store in stores], books, len(names)
            by_name = dict(zip(map(ffi.string, names), stores, strict=True))
            self._adopt(lib.rowfeed_partitioned_new, (*arguments, ranks, settings), comm, by_name)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        _multiprocessing.register(cast(Any, cls))

    @classmethod
    def open(
        cls,
        path: Path,
        comm: Communicator | None = None,
        *,
        partition: int | None = None,
        listen: str | None = None,
        map_same_host: bool = True,
        encrypt: bool = True,
    ) -> "PartitionedStore":
        """Collective. Maps this rank's share of what `split_tables` wrote to `path`.

        Any number of ranks can open it: several hold one partition, or each holds several.
        """
        with _comm.collective(comm) as ranks:
            settings, _listen = _options(partition, listen, map_same_host, encrypt)
            arguments = text(path, "path"), ranks, settings
            return cls.__new__(cls)._adopt(lib.rowfeed_partitioned_open, arguments, comm)

    def _adopt(
        self,
        make: Callable[..., int],
        arguments: Sequence[object],
        comm: Communicator | None = None,
        stores: Mapping[bytes, FeatureStore] = {},
    ) -> "PartitionedStore":
        # The server reads the stores' borrowed rows for as long as the C object lives.
        self._handle = owned(make, arguments, "partitioned", (comm, stores))
        self._comm = comm
        info = self._info()
        self.partition = info.partition
        self.address = ffi.string(info.address).decode() if info.address else None
        self._tables: dict[Name, _PartitionedTable] = {}
        for name in ffi.unpack(info.tables, info.table_count):
            layout = result("layout", lib.rowfeed_partitioned_get_layout, self._handle, name)
            store = create("store", lib.rowfeed_partitioned_get_store, self._handle, name)
            given = stores.get(ffi.string(name))
            lenders = NO_LENDERS if given is None else given._handle.lenders
            local = FeatureStore.__new__(FeatureStore)._adopt(Handle(_constant(store), lenders))
            shape = tuple(ffi.unpack(layout.shape, layout.ndim))
            book = create("book", lib.rowfeed_partitioned_get_book, self._handle, name)
            table = _PartitionedTable(name, shape, _dtypes.name_of(layout.dtype), local, book)
            self._tables[decode(ffi.string(name))] = table
        self.names = tuple(self._tables)
        return self

    def _info(self) -> CData:
        return result("partitioned_info", lib.rowfeed_partitioned_get_info, self._handle)

    def _table(self, name: Name) -> _PartitionedTable:
        try:
            return self._tables[name]
        except (KeyError, TypeError):
            encode(name)  # raises for what is no name at all
            known = ", ".join(map(repr, self.names))
            raise IdError(f"there is no table {name!r}; the tables are {known}") from None

    def shape(self, name: Name) -> tuple[int, ...]:
        """The number of ids that the table's book covers, -1 for a hash, then a row's shape."""
        return self._table(name).shape

    def dtype(self, name: Name) -> np.dtype[Any]:
        """The table's element type, as a NumPy dtype."""
        return _dtypes.to_numpy(self._table(name).dtype)

    def owner(self, name: Name, ids: Array) -> Array:
        """The partition that the table's book gives each id, as int64, or -1 for none.

        It asks no other rank. This rank's own ids are those whose owner is `self.partition`.
        """
        return find_owners(self._table(name).book, ids)

    @property
    def c_pointer(self) -> int:
        """The address of this object's `const rowfeed_partitioned *`, for code that calls
        `get_library()`. It is valid in this process while this object lives."""
        return handle_address(self._handle)

    def local(self, name: Name, ids: Array) -> Array:
        """The rows of `ids` in this rank's own store. Any other id raises IndexError."""
        return self._table(name).local[ids]

    def exchange(
        self,
        ids: Mapping[N, Array],
        *,
        out: Mapping[N, Array] | None = None,
        dtype: Any = None,
        missing: Any = None,
        device: Any = None,
        stream: Any = None,
    ) -> dict[N, Array]:
        """Collective. Turns `{name: ids}` into `{name: rows}`, in at most three all-to-alls.

        Ranks may name different tables, or none. If one rank fails, all raise. A result is
        `out[name]` if there is one. Otherwise it is on `device`, or where PyTorch ids are. Work on
        a GPU is queued on `stream`, by default PyTorch's current one.

        `dtype` and `missing` are as for `gather`. Each is one for all tables, or `{name: value}`.
        """
        _comm.ensure_in_step(self._comm)
        with _ctrl_c.shielded():
            try:
                if not isinstance(ids, Mapping):
                    raise DTypeError(f"ids is a {type(ids).__name__}, but must map names to ids")
                settings = options_by_name(ids, dtype, missing, self.names)
                rows, names, inputs, outputs = self._lookups(ids, settings, out, device, stream)
                gpus = {view.gpu for view in inputs + outputs} - {None}
                if len(gpus) > 1:
                    raise ArgumentError(f"the arrays are on GPUs {gpus}, but must share one")
                gpu = next(iter(gpus), None)
                queue = _cuda.stream_handle(stream, gpu)
                pointers = (
                    [view.pointer for view in inputs],
                    [one.pointer for one in settings.values()],
                    [view.pointer for view in outputs],
                )
            except BaseException as error:
                lib.rowfeed_partitioned_decline_exchange(self._handle, *_comm.failure(error))
                raise
            check(lib.rowfeed_partitioned_lookup(self._handle, names, *pointers, len(names), queue))
        if gpu is not None:
            _arrays.keep_until_done(outputs, gpu, stream)
        return rows

    def _lookups(
        self,
        ids: Mapping[N, Array],
        settings: Mapping[N, GatherOptions],
        out: Mapping[N, Array] | None,
        device: Any,
        stream: Any,
    ) -> tuple[dict[N, Array], list[CData], list[View], list[View]]:
        if out is not None and not (isinstance(out, Mapping) and out.keys() <= ids.keys()):
            raise ArgumentError("out must map names that are in ids to arrays")
        rows = {}
        names = []
        inputs = []
        outputs = []
        for name, wanted in ids.items():
            table = self._table(name)
            view = _arrays.integers(wanted, "ids", stream)
            names.append(table.name)
            inputs.append(view)
            if out is not None and name in out:
                rows[name] = out[name]
                outputs.append(_arrays.output(rows[name], "out", stream))
            else:
                gpu = _result_gpu(view, device)
                rows[name] = table.room_for(view, settings[name].dtype, gpu, stream)
                outputs.append(View(rows[name], "out", stream))
        return rows, names, inputs, outputs

    def fetch(
        self,
        name: Name,
        ids: Array,
        *,
        out: Array = None,
        dtype: Any = None,
        missing: float | None = None,
        device: Any = None,
        stream: Any = None,
        timeout: float | None = TIMEOUT,
    ) -> Future[Array]:
        """Starts a lookup in which other ranks take part only through their servers.

        The future fails with IndexError for a bad id, ConnectionError if a rank is dead, and
        TimeoutError if one has not answered within `timeout` seconds. Dropping it cancels it.
        The other options are as for `exchange`. `out` is filled at some time before the future is
        done, so give each fetch in flight its own.
        """
        table = self._table(name)
        view = _arrays.integers(ids, "ids", stream)
        settings = gather_options(dtype, missing)
        given = out is not None
        array = (
            out
            if given
            else table.room_for(view, settings.dtype, _result_gpu(view, device), stream)
        )
        output = FetchOutput(array, given, stream)
        try:
            return FetchFuture(self._start(table, view, settings.pointer, stream, timeout), output)
        except IdError as error:  # as it would be if another rank had found it
            failed: Future[Array] = Future()
            failed.set_exception(error)
            return failed

    def _start(
        self,
        table: _PartitionedTable,
        ids: View,
        settings: CData,
        stream: Any,
        timeout: float | None,
    ) -> CData:
        queue = _cuda.stream_handle(stream, ids.gpu)
        arguments = self._handle, table.name, ids.pointer, settings, seconds(timeout), queue
        return owned(lib.rowfeed_partitioned_gather_async, arguments, "fetch", self._handle)

    def __getitem__(self, key: tuple[Name, Array]) -> Array:
        """`parts[name, ids]` fetches and waits."""
        if not (isinstance(key, tuple) and len(key) == 2):
            raise DTypeError("index a partitioned store with a name and ids: parts[name, ids]")
        table = self._table(key[0])
        view = _arrays.integers(key[1], "ids")
        output = FetchOutput(table.room_for(view, None, _result_gpu(view, None), None), False, None)
        output.fill(self._start(table, view, ffi.NULL, None, TIMEOUT), in_background=False)
        return output.array

    __iter__ = None

    def stats(self) -> dict[str, int]:
        """The rows that this object has read locally, from mapped ranks and over the network, and
        those that it has served over the network."""
        info = self._info()
        kinds = "local_rows", "mapped_rows", "remote_rows", "served_rows"
        return {kind: getattr(info, kind) for kind in kinds}

    def close(self, timeout: float | None = 30.0) -> None:
        """Lets fetches in progress end, for at most `timeout` seconds, and stops the server.

        It is not collective: close only when no other rank will fetch from this one.
        """
        call(lib.rowfeed_partitioned_close, self._handle, seconds(timeout))

    def __enter__(self) -> "PartitionedStore":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"PartitionedStore(names={self.names}, partition={self.partition})"

    def export(self) -> bytes:
        """A handle from which this user's processes on this machine can fetch while this lives."""
        return bytes(ffi.buffer(listed("uint8_t", lib.rowfeed_partitioned_export, self._handle)))

    @classmethod
    def from_handle(cls, handle: bytes, *, descriptors: Sequence[int] = ()) -> "PartitionedStore":
        """What `export` described, as for a `FeatureStore`. It can fetch, but not exchange."""
        with import_arguments(handle, descriptors) as arguments:
            return cls.__new__(cls)._adopt(lib.rowfeed_partitioned_import, arguments)

    def descriptors(self) -> list[int]:
        """The file descriptors behind `export()`. They belong to this object: do not close them."""
        return descriptors_of(self.export())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _OURS}

    def __reduce__(self) -> NoReturn:
        raise DTypeError(
            "a PartitionedStore cannot be pickled, since its rows are on the ranks of a running "
            "job; make it again after loading. To reach it from another process while it lives, "
            "pass it through multiprocessing, or pass export() to from_handle"
        )

    # A copy by its handle could not exchange.
    def __copy__(self) -> "PartitionedStore":
        return self

    def __deepcopy__(self, _memo: object) -> "PartitionedStore":
        return self


def _result_gpu(ids: View, device: Any) -> int | None:
    if device is not None:
        return _cuda.ordinal(device)
    return ids.gpu if ids.torch else None


def _constant(handle: CData) -> Callable[[], CData]:
    return lambda: handle


@functools.cache
def _log_copy() -> None:
    logging.getLogger("rowfeed").warning(
        "a partitioned store holds a copy of rows that PyTorch could move; use a NumPy array, a "
        "file or a TensorBuilder to hold them once"
    )


def _immovable(name: Name, store: object) -> FeatureStore:
    """The store, or a copy if PyTorch could move its rows from under the server."""
    if not isinstance(store, FeatureStore):
        raise DTypeError(f"table {name!r} has a {type(store).__name__}, but needs a FeatureStore")
    if any(map(_arrays.can_move, store._handle.lenders.tensors)):
        _log_copy()
        return FeatureStore.from_handle(store.export(), store.device)
    return store


def _options(
    partition: int | None, listen: str | None, map_same_host: bool, encrypt: bool
) -> tuple[CData, CData]:
    """The options, and the text that they point to."""
    settings = options("partitioned")
    if partition is not None:
        settings.partition = integer(partition, "partition", 32)
        if settings.partition < 0:
            raise ArgumentError(f"partition is {partition}, but partitions start at 0")
    settings.listen = address = (
        ffi.NULL if listen is None else ffi.new("char[]", text(listen, "listen"))
    )
    settings.map_same_host = bool(map_same_host)
    if not isinstance(encrypt, (bool, np.bool_)):  # None must not turn it off
        raise DTypeError(f"encrypt is a {type(encrypt).__name__}, but must be True or False")
    settings.encrypt = bool(encrypt)
    return settings, address


def seconds(timeout: object) -> float:
    if type(timeout) is not float and not isinstance(timeout, numbers.Real | None):
        raise DTypeError(f"timeout is {timeout!r}, but must be a number of seconds, or None")
    return float("inf" if timeout is None else timeout)


_multiprocessing.register(cast(Any, PartitionedStore))
