"""What tensors and stores have in common: lookups, IPC handles and pickles.

The C functions of the two differ only in their names, so a subclass just sets `_kind`. `gather` is
the general lookup. `table[ids]` first tries a shorter path for a few ids on the host, and `gather`
one for PyTorch's tensors on a GPU.
"""

import contextlib
import math
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar, TypeVar

import numpy as np

from . import _arrays, _cuda, _dtypes, _formats, _in_flight, _multiprocessing, _pickles
from ._arrays import Array, View
from ._errors import ArgumentError, DTypeError, Error
from ._fetch import FetchFuture
from ._fetch_output import FetchOutput
from ._gather_options import GatherOptions, gather_options
from ._handle import Handle, Lenders
from ._library import (
    CData,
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
)
from ._quick_gather import QuickGather, QuickGpuGather, interruptible_from, quick_gather

T = TypeVar("T", bound="Table")

# Finding the PyTorch tensor that holds one id takes as long as a look at this many tensors.
_TENSORS_PER_ID = 4


class Table(_arrays.TableBase):
    # Our own state is in slots, so that `vars` holds just what a pickle must carry.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_dtype",
        "_find_tensors",
        "_gpus",
        "_handle",
        "_has_string_ids",
        "_interruptible_from",
        "_lookup",
        "_quick",
        "_quick_on_gpus",
        "_row_bytes",
        "_thread",
        "shape",
    )
    _kind: ClassVar[str]  # as in the names of the C functions
    _handle: Handle

    shape: tuple[int, ...]
    """The number of rows, then the shape of one."""

    device: int | None
    """The GPU to which rows go by default when `ids` is a PyTorch tensor."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__reduce__ is Table.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__:
            _multiprocessing.register(cls)

    def _adopt(self: T, handle: Handle, device: int | None = None) -> T:
        self.device = device
        self._gpus: dict[int, None] = {}  # those gathered to, the latest last
        self._thread = threading.local()  # has the same for each thread
        layout = result("layout", self._function("get_layout"), handle.get())
        self._handle = handle
        self.shape = tuple(ffi.unpack(layout.shape, layout.ndim))
        self._dtype = _dtypes.name_of(layout.dtype)
        self._row_bytes: int = layout.row_bytes
        self._interruptible_from = interruptible_from(layout.row_bytes)
        self._lookup = self._function("lookup")
        self._has_string_ids = False
        self._quick: dict[type, QuickGather | None] = {}
        self._quick_on_gpus: dict[tuple[object, ...], QuickGpuGather] = {}
        self._find_tensors: Callable[[Array], Collection[int]] | None = None
        return self

    @classmethod
    def _function(cls, verb: str) -> Any:
        return getattr(lib, f"rowfeed_{cls._kind}_{verb}")

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type, as a NumPy dtype."""
        return _dtypes.to_numpy(self._dtype)

    @property
    def c_pointer(self) -> int:
        """The address of this object's `const rowfeed_store *` or `const rowfeed_tensor *`, for
        code that calls `get_library()`. It is valid in this process while this object lives.

        PyTorch can move a tensor under its borrowers, so one that is borrowed is copied first.
        """
        if self._handle.follows_moves:
            self.export()
        return handle_address(self._handle.get())

    def __len__(self) -> int:
        """The number of rows."""
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self._dtype})"

    # Python would otherwise iterate by trying ids from 0, and stop silently at an absent one.
    __iter__ = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """All the rows, read-only unless `copy` is true. One plain shard is not copied."""
        # A view of a PyTorch tensor would dangle once that has been moved.
        handle = self._handle
        rows = None if handle.can_move else _arrays.read_only_view(self._as_tensor(), handle)
        if rows is not None and not copy and (dtype is None or rows.dtype == dtype):
            return rows
        if copy is False:
            raise ArgumentError(
                "the rows are not one plain shard of that dtype, so they need a copy"
            )
        rows = _formats.Rows(self._as_tensor()).to_numpy()
        rows = rows if dtype is None else rows.astype(dtype, copy=False)
        rows.flags.writeable = bool(copy)
        return rows

    def select(self: T, rows: Array) -> T:
        """A table of some of the rows, without a copy of them.

        `rows` has their numbers, in any order, or a bool for each row. A store that has ids keeps
        them. Otherwise the new table's rows are numbered from 0.
        """
        chosen = _arrays.snapshot(_arrays.selection(rows), "rows")
        view = View(chosen, "rows")
        whole = self._handle
        select = self._function("select")
        # The rows of a selection may lie in any of the tensors, so each lookup looks at them all.
        lenders = Lenders(whole.lenders.arrays, whole.lenders.tensors, ordered=False)
        made = Handle(lambda: create(self._kind, select, whole.get(), view.pointer), lenders)
        return type(self).__new__(type(self))._adopt(made, self.device)

    def _integer_ids(self, ids: Array, stream: Any, missing: Any = None) -> View:
        """A view of the integers that the library takes for `ids`."""
        return _arrays.integers(ids, "ids", stream)

    def gather(
        self,
        ids: Array,
        out: Array = None,
        *,
        dtype: Any = None,
        missing: float | None = None,
        device: Any = None,
        stream: Any = None,
        max_sms: int | None = None,
    ) -> Array:
        """The rows of `ids`, with the shape of `ids` followed by that of a row.

        The result is `out` if that is given. Otherwise it is on `device`, a GPU or "cpu". Without
        one, PyTorch ids give a PyTorch tensor, on their GPU or else on the table's, and other ids
        give a NumPy array. Work on a GPU is queued on `stream`, by default PyTorch's current one.
        As under `torch.cuda.stream`, that stream waits for no other. `max_sms` is the most
        multiprocessors that the work occupies.

        `out` may be some columns of a wider array. `dtype` converts between float types as the rows
        are copied. With `missing`, an id that has no row gets one that is filled with that value.

        Otherwise a bad id raises IndexError and leaves `out` as it was, unless both are on a GPU:
        then its row is zeros, and `check` raises, or else the first gather after that one has run.
        """
        settings = gather_options(dtype, missing, max_sms)
        is_steady = self._gpus and device is None and stream is None
        if is_steady and (rows := self._gather_quickly(ids, settings, out)) is not None:
            return rows
        view = self._integer_ids(ids, stream, missing)
        shape = view.shape
        ids_gpu = view.gpu
        # To refuse an `out` that is one of the shards, the library must know where they all are.
        may_skip_shards = self._handle.follows_many and not _may_be_moved_rows(out)
        if out is None:
            out, gpu = self._room_for(view, settings.dtype, device, stream)
            target = View(out, "out")
        else:
            target = _arrays.output(out, "out", stream)
            gpu = target.gpu
        if gpu is not None:
            self._note_gpu(gpu)
        queue = _cuda.stream_handle(stream, ids_gpu if gpu is None else gpu)
        # The first gather by a GPU copies every borrowed shard, so it touches them all.
        on_host = gpu is None and ids_gpu is None
        touched = self._touched(ids) if may_skip_shards and on_host and missing is None else None
        arrays = view.pointer, settings.pointer, target.pointer
        try:
            if math.prod(shape) < self._interruptible_from:
                self._handle.use(lambda table: check(self._lookup(table, *arrays, queue)), touched)
            else:
                self._handle.use(lambda table: call(self._lookup, table, *arrays, queue), touched)
        except BaseException:
            if gpu is not None:  # some of the work may be queued
                with contextlib.suppress(Error):
                    _arrays.keep_until_done((view, target), gpu, stream)
            raise
        if gpu is not None:
            _arrays.keep_until_done((view, target), gpu, stream)
        return out

    def _gather_quickly(self, ids: Array, settings: GatherOptions, out: Array) -> Array | None:
        """The result, if it is a PyTorch tensor on a GPU that has been gathered to before."""
        torch = sys.modules.get("torch")
        if torch is None or type(ids) is not torch.Tensor or self._has_string_ids:
            return None
        ids_gpu = ids.get_device() if ids.is_cuda else None
        if out is None:
            gpu = self.device if ids_gpu is None else ids_gpu
        else:
            gpu = out.get_device() if type(out) is torch.Tensor and out.is_cuda else None
        if gpu is None or gpu not in self._gpus:
            return None
        if ids_gpu is None and not ids.is_cpu:
            return None
        kind = ids_gpu, ids.dtype, gpu, settings.dtype
        quick = self._quick_on_gpus.get(kind)
        if quick is None:
            if ids.dtype not in (torch.int64, torch.int32):
                return None
            dtype = settings.dtype or self._dtype
            quick = QuickGpuGather(self._lookup, self.shape[1:], dtype, ids, gpu)
            self._quick_on_gpus[kind] = quick
        if len(self._gpus) > 1 or not hasattr(self._thread, "gpus"):
            self._note_gpu(gpu)
        table = self._handle.get()
        rows = quick.run(table, ids, settings.pointer, out)
        return rows if self._handle.get() is table else None

    def _note_gpu(self, gpu: int) -> None:
        """Makes it the latest that has been gathered to, by this thread and by any."""
        for gpus in (self._gpus, vars(self._thread).setdefault("gpus", {})):
            gpus.pop(gpu, None)
            gpus[gpu] = None

    def _room_for(
        self, ids: View, dtype: str | None, device: Any, stream: Any
    ) -> tuple[Array, int | None]:
        """An uninitialised result for those ids, and the GPU that it is on."""
        default = (self.device if ids.gpu is None else ids.gpu) if ids.torch else None
        gpu = default if device is None else _cuda.ordinal(device)
        shape = ids.shape + self.shape[1:]
        if gpu is None:
            return _arrays.empty(shape, dtype or self._dtype, ids.torch), None
        return _cuda.empty(shape, dtype or self._dtype, gpu, stream), gpu

    def prefetch(self, ids: Array, *, stream: Any = None) -> None:
        """Starts to read the rows of `ids` from their files, for a later gather, and returns.

        A bad id raises IndexError now. A read that fails is reported by that gather.
        """
        view = self._integer_ids(ids, stream)
        queue = _cuda.stream_handle(stream, view.gpu)
        prefetch = self._function("prefetch")
        self._handle.use(lambda table: call(prefetch, table, view.pointer, queue))

    def gather_async(
        self,
        ids: Array,
        out: Array = None,
        *,
        dtype: Any = None,
        missing: float | None = None,
        device: Any = None,
        stream: Any = None,
        max_sms: int | None = None,
    ) -> Future[Array]:
        """`gather` in the background, as a future like that of `PartitionedStore.fetch`.

        A bad id raises IndexError now. Cancelling the future, or dropping it, leaves `out` as it
        was. `out` is filled at some time before the future is done, so give each its own.
        """
        settings = gather_options(dtype, missing, max_sms)
        view = self._integer_ids(ids, stream, missing)
        given = out is not None
        if not given:
            out, _ = self._room_for(view, settings.dtype, device, stream)
        output = FetchOutput(out, given, stream)
        arguments = view.pointer, settings.pointer, _cuda.stream_handle(stream, view.gpu)

        def start(table: CData) -> CData:
            fetch = owned(
                self._function("gather_async"), (table, *arguments), "fetch", self._handle
            )
            output.check(fetch)
            return fetch

        handle = self._handle
        if not handle.can_move:
            return FetchFuture(start(handle.get()), output)
        # PyTorch could move these rows from under another thread, so they are copied now.
        handle.use(lambda table: output.fill(start(table), in_background=False))
        done: Future[Array] = Future()
        done.set_result(out)
        return done

    def _touched(self, ids: Array) -> Collection[int] | None:
        """Which borrowed PyTorch tensors hold the rows of `ids`, or None for a look at them all."""
        if self._has_string_ids:
            return None
        few = _arrays.few_host_ids(ids, len(self._handle.lenders.tensors) // _TENSORS_PER_ID)
        if few is None:
            return None
        if self._find_tensors is None:
            self._find_tensors = self._tensor_finder()
        return self._find_tensors(few)

    def _tensor_finder(self) -> Callable[[Array], Collection[int]]:
        """A function from ids to the positions of the borrowed tensors that hold their rows."""
        return self._handle.lenders.tensors_of_rows

    def check(self, *, device: Any = None, stream: Any = None) -> None:
        """Waits for a stream, and raises IndexError if this thread has gathered a bad id on it.

        By default it checks PyTorch's current stream on each GPU that this thread has gathered to.
        A `stream` without a `device` is taken to be of the latest of those.
        """
        gpus: list[int | None] = list(getattr(self._thread, "gpus", self._gpus))
        if device is not None:
            gpus = [_cuda.ordinal(device)]
        for gpu in gpus if stream is None else gpus[-1:]:
            if gpu is not None:
                queue = _cuda.stream_handle(stream, gpu)
                check(self._function("check")(self._handle.get(), gpu, queue))
                _in_flight.release()

    def __getitem__(self, ids: Array) -> Array:
        """The rows of `ids`, as `gather` gives them with no options."""
        kind = type(ids)
        if kind not in self._quick:
            made = quick_gather(kind, self._function("gather"), self.shape[1:], self._dtype)
            self._quick[kind] = None if self._has_string_ids else made
        quick = self._quick[kind] if self.device is None or kind is np.ndarray else None
        handle = self._handle
        if quick and handle.follows_many and (touched := self._touched(ids)) is not None:
            rows = handle.use(lambda table: quick(table, ids), touched)
            if rows is not None:
                return rows
        elif quick:  # `use`, without its calls
            table = handle.get()
            rows = quick(table, ids)
            if rows is not None and handle.get() is table:
                return rows
        if isinstance(ids, (tuple, slice)):
            # NumPy reads a tuple as one index per axis, and ids need not be consecutive.
            raise DTypeError(f"ids is a {type(ids).__name__}; pass a list, a range or an array")
        return self.gather(ids)

    def __getitems__(self, ids: Sequence[Any]) -> list[Array]:
        """`[table[id] for id in ids]` in one gather, for a batch of PyTorch's `DataLoader`."""
        kind = type(self)
        customised = kind.__getitem__ is not Table.__getitem__ or kind.gather is not Table.gather
        if customised or not all(
            issubclass(each, int | np.integer) for each in set(map(type, ids))
        ):
            return [self[each] for each in ids]
        vector = np.array(ids)  # for the short path, unless NumPy makes floats or objects of them
        rows = self[vector if vector.dtype.kind == "i" else list(ids)]
        # Iterating over one axis would give scalars, and not arrays of no axes.
        return list(rows) if rows.ndim > 1 else [rows[i, ...] for i in range(len(rows))]

    def export(self) -> bytes:
        """A handle that any process of this user on this machine can import while this lives.

        The first export copies borrowed rows. From then on this object reads that copy too.
        """
        handle = self._handle.use(lambda table: listed("uint8_t", self._function("export"), table))
        self._handle.stop_following()
        return bytes(ffi.buffer(handle))

    @classmethod
    def from_handle(
        cls: type[T], handle: bytes, device: int | None = None, *, descriptors: Sequence[int] = ()
    ) -> T:
        """Maps what `export` described, without a copy. Host rows then outlive the exporter.

        `device` is the GPU, as this process numbers them, on which to get ready for lookups.

        `descriptors` are this process's copies of the exporter's `descriptors()`. They are needed
        only where the exporter is hidden, as in another container, and stay yours to close.
        """
        with import_arguments(handle, descriptors) as arguments:
            made = Handle(lambda: create(cls._kind, cls._function("import"), *arguments))
        if (gpu := _cuda.ordinal(device)) is not None:
            call(cls._function("prepare"), made.get(), gpu)
        return cls.__new__(cls)._adopt(made, gpu)

    def descriptors(self) -> list[int]:
        """The file descriptors behind `export()`. They belong to this object: do not close them."""
        return descriptors_of(self.export())

    def __reduce__(self) -> tuple[Any, ...]:
        """A plain pickle holds the rows or their files' paths. `multiprocessing` sends a handle."""
        serialize = self._function("serialize")
        pieces = self._handle.use(lambda table: _pickles.write(serialize, table))
        return _unpickle, (type(self), pieces), self.__getstate__()

    def __getstate__(self) -> Any:
        """The attributes. As one of them, `device` costs a worker no CUDA context."""
        slots = {
            name: getattr(self, name)
            for cls in type(self).__mro__
            for name, member in vars(cls).items()
            if cls is not Table and type(member) is types.MemberDescriptorType
            if hasattr(self, name)
        }
        return (dict(vars(self)), slots) if slots else dict(vars(self))

    # The object is immutable, and copying it by pickle would copy borrowed rows.
    def __copy__(self: T) -> T:
        return self

    def __deepcopy__(self: T, _memo: object) -> T:
        return self


@contextlib.contextmanager
def import_arguments(handle: bytes, descriptors: Sequence[int]) -> Iterator[tuple[object, ...]]:
    """The handle, its size and the options, for a C function that imports within the block."""
    if not isinstance(handle, (bytes, bytearray, memoryview)):
        raise DTypeError(f"handle is a {type(handle).__name__}, but must be bytes")
    data = bytes(handle)
    passed = ffi.new("int[]", [integer(fd, "a descriptor", 32) for fd in descriptors])
    settings = options("import")
    settings.descriptors = passed
    settings.descriptor_count = len(passed)
    yield data, len(data), settings


def descriptors_of(handle: bytes) -> list[int]:
    """The file descriptors behind an IPC handle that this process has exported."""
    return list(listed("int", lib.rowfeed_ipc_get_descriptors, handle, len(handle)))


def _may_be_moved_rows(out: Array) -> bool:
    """Whether `out` could lie in a tensor that PyTorch has moved to shared memory."""
    while isinstance(out, np.ndarray):
        out = out.base
    return out is not None and (not _arrays.is_torch(out) or out.is_shared())


def _unpickle(cls: type[T], pieces: Sequence[bytes]) -> T:
    """Stored pickles name this function and its module."""
    table = _pickles.read(cls._kind, cls._function("deserialize"), pieces)
    return cls.__new__(cls)._adopt(Handle(lambda: table))


def find_each(function: Callable[..., int], handle: CData, ids: Array) -> Array:
    """The int64 that a C function gives for each id. PyTorch ids get a tensor on their device."""
    view = _arrays.integers(ids, "ids")
    if view.torch and view.gpu is not None:
        found = _cuda.empty(view.shape, "int64", view.gpu)
    else:
        found = _arrays.empty(view.shape, "int64", view.torch)
    target = View(found, "out")
    call(function, handle, view.pointer, target.pointer, _cuda.stream_handle(None, view.gpu))
    return found
