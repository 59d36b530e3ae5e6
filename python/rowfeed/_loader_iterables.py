"""Any iterable of id arrays as a loader's source of ids.

The C loader calls back for each batch, on the loop's own thread, a few batches before the loop
receives it. What belongs to a batch waits here until then: an exception, or the source's state.

In the middle of a pass, a source with a `state_dict` resumes from the state that it had after the
last batch received. A list or an array resumes by position. Any other source is refused there,
since a second pass over it need not give the same batches.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _arrays, _cuda, _library
from ._errors import ArgumentError, DTypeError, FormatError
from ._library import CData, integer, is_path, lib
from ._loader_sources import IdsForm, Source, SourcePass
from ._sampler import Batches, Sampler

_VERSION = 1
_END = object()
# For each table that has string ids, what finds their rows.
_RowFinders: TypeAlias = Sequence[Callable[[Any], _arrays.View] | None]


@dataclasses.dataclass
class _Place:
    """Where the latest pass stands, or where the next one starts."""

    step: int = 0  # batches that the loop has received
    ended: bool = False
    resume: bool = False  # the next pass starts here, not at 0
    # During a pass, the source's state after those batches, or what asking for it raised.
    source_state: Any = None


class _ReadBatch(NamedTuple):
    form: IdsForm
    source_state: Any


class _IterablePass(SourcePass):
    def __init__(
        self,
        items: Iterator[Any],
        place: _Place,
        stateful: Any,
        keys: list[Any] | None,
        finders: _RowFinders,
    ) -> None:
        self._items = items
        self._place = place
        self._stateful = stateful
        self._keys = keys
        self._finders = finders
        self._read: dict[int, _ReadBatch] = {}
        self._failures: dict[int, Exception] = {}
        self._asked = -1
        place.source_state = self._source_state()

    def _source_state(self) -> Any:
        if self._stateful is None:
            return None
        try:
            return copy.deepcopy(self._stateful.state_dict())
        except Exception as error:  # it matters only if the loader is asked for its state
            return error.with_traceback(None)

    def constructor(self) -> tuple[Callable[..., int], tuple[object, ...]]:
        cancelled = lib.ROWFEED_ERROR_CANCELLED
        give = _library.callback("rowfeed_batch_callback", self._give, cancelled)
        return lib.rowfeed_loader_new, (give, _library.ffi.NULL)

    def position(self, loader: CData) -> None:
        _library.check(lib.rowfeed_loader_seek(loader, self._place.step))

    def _give(self, _context: CData, _epoch: int, step: int, batch: CData) -> int:
        try:
            if step == self._asked:
                raise ArgumentError("the source was interrupted, and may have lost this batch")
            self._asked = step
            item = next(self._items, _END)
            if item is not _END:
                self._read[step] = _ReadBatch(self._set_ids(batch, item), self._source_state())
        except Exception as error:
            self._failures[step] = error
            return int(lib.ROWFEED_ERROR_INVALID_ARGUMENT)
        return 0

    def _set_ids(self, batch: CData, item: Any) -> IdsForm:
        given = copy.copy(item) if any(self._finders) else None
        if self._keys is None or not isinstance(item, Mapping):
            if given is None:
                return IdsForm(torch=_set_ids(batch, -1, item, None))
            for table, finder in enumerate(self._finders):
                _set_ids(batch, table, item, finder)
            return IdsForm(given=given)
        if item.keys() != set(self._keys):
            raise ArgumentError(
                f"a batch has ids for {list(item)}, but the tables are {self._keys}"
            )
        tables = enumerate(zip(self._keys, self._finders, strict=True))
        from_torch = [_set_ids(batch, table, item[key], finder) for table, (key, finder) in tables]
        return IdsForm(torch=any(from_torch), keyed=True, given=given)

    def form_of(self, step: int) -> IdsForm:
        return self._read[step].form

    def note_handed(self, step: int) -> None:
        self._place.source_state = self._read.pop(step).source_state
        self._place.step = step + 1

    def note_end(self) -> None:
        self._place.source_state = None
        self._place.ended = True

    def take_failure(self, step: int) -> Exception | None:
        self._read.pop(step, None)
        return self._failures.pop(step, None)


def _set_ids(
    batch: CData, table: int, ids: Any, finder: Callable[[Any], _arrays.View] | None
) -> bool:
    """Says whether they were a PyTorch tensor. The library keeps its own error for the batch."""
    if finder is None and _arrays.is_shards(ids):  # which NumPy would stack, labels and all
        raise DTypeError(
            f"a batch is a {type(ids).__name__} of {len(ids)} arrays, but must be one array of "
            "ids; give a DataLoader a data set of ids alone"
        )
    view = _arrays.integers(ids, "ids") if finder is None else finder(ids)
    lib.rowfeed_batch_ids_set(batch, table, view.pointer, _cuda.stream_handle(None, view.gpu))
    return view.torch


def _parts(batches: object) -> list[Any]:
    """The source, then what decides its order if it is a `DataLoader`."""
    batch_sampler = getattr(batches, "batch_sampler", None)
    samplers = getattr(batches, "sampler", None), getattr(batch_sampler, "sampler", None)
    return [batches, batch_sampler, *samplers, getattr(batches, "dataset", None)]


def _stateful_part(batches: object) -> Any:
    """What has the source's state: itself, or one of our samplers directly under a `DataLoader`."""
    if hasattr(batches, "state_dict") and hasattr(batches, "load_state_dict"):
        return batches
    samplers = [getattr(batches, name, None) for name in ("batch_sampler", "sampler")]
    return next((each for each in samplers if isinstance(each, Sampler | Batches)), None)


class IterableSource(Source):
    def __init__(
        self, batches: Iterable[Any], keys: list[Any] | None, finders: _RowFinders
    ) -> None:
        if not isinstance(batches, Iterable) or isinstance(batches, Mapping) or is_path(batches):
            raise DTypeError(
                f"batches is a {type(batches).__name__}, but must be a sampler or an iterable of "
                "id arrays"
            )
        self.is_iterator = isinstance(batches, Iterator)
        self._batches = batches
        self._keys = keys
        self._finders = finders
        self._stateful = _stateful_part(batches)
        self._indexed = isinstance(batches, Sequence | np.ndarray) or _arrays.is_torch(batches)
        self._epoch: int | None = None
        self._place = _Place()

    def start_pass(self) -> SourcePass:
        place = self._place if self._place.resume else _Place()
        items = iter(()) if place.ended else iter(self._batches)
        if self._stateful is None:
            items = itertools.islice(items, place.step, None)
        place.resume = False
        self._place = place
        return _IterablePass(items, place, self._stateful, self._keys, self._finders)

    def length(self) -> int:
        if not isinstance(self._batches, Sized):
            kind = type(self._batches).__name__
            raise DTypeError(f"the loader has no length, since its source, a {kind}, has none")
        return len(self._batches)

    def has_ended(self) -> bool:
        """A loop that knows the length may stop without asking for one more batch."""
        try:
            return self._place.ended or 0 < self._place.step == self.length()
        except TypeError:
            return False

    def set_epoch(self, epoch: int) -> None:
        epoch = integer(epoch, "epoch")
        for part in _parts(self._batches):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
                break
        stays = epoch == (self._epoch or 0) and (self._place.resume or not self.has_ended())
        if not stays and not self.is_iterator:
            self._place = _Place()
        self._epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        place = self._place
        state = {"version": _VERSION, "epoch": self._epoch, "step": place.step, "ended": False}
        if self._stateful is not None:
            saved = place.source_state
            if isinstance(saved, Exception):
                raise saved
            if saved is None:  # no pass is under way
                return {**state, "step": 0, "source": self._stateful.state_dict()}
            return {**state, "source": saved}
        if self.has_ended():
            # Until `set_epoch` is called, the end of a pass is the start of the next.
            state.update(step=0, ended=self._epoch is not None)
        elif place.step and not self._indexed:
            raise ArgumentError(
                f"the loader is {place.step} batches into a {type(self._batches).__name__}, which "
                "cannot resume there; save between passes, or use one of rowfeed's samplers, a "
                "list, or a source with state_dict and load_state_dict"
            )
        return {**state, "batches": self.length()} if self._indexed else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        match state:
            case {"version": 1, "epoch": epoch, "step": step, "ended": ended} if step >= 0:
                place = _Place(integer(step, "the state's step"), bool(ended), resume=True)
            case _:
                raise FormatError("the state is not that of a loader over an iterable")
        own = {"source"} if self._stateful is not None else {"batches"} if self._indexed else set()
        if state.keys() & {"source", "batches"} != own:
            kind = type(self._batches).__name__
            raise ArgumentError(f"the state is of another kind of source than this {kind}")
        if "batches" in own and state["batches"] != self.length():
            raise ArgumentError(
                f"the state is of {state['batches']} batches, but the source has {self.length()}"
            )
        if epoch is not None:
            self.set_epoch(epoch)
        if self._stateful is not None:
            self._stateful.load_state_dict(state["source"])
        self._epoch = None if epoch is None else self._epoch
        self._place = place
