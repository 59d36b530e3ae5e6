"""The loaders and trainers through which a call has reached a sampler.

PyTorch's loader reads ahead, Accelerate deals batches out to ranks, and Lightning resumes in the
middle of an epoch. None has a hook that tells the sampler, so they are found on the call stack.
Nothing here imports them or changes them. tests/python/test_sampler_trainers.py runs each one.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from ._errors import ArgumentError
from ._sampler_lightning import Training

_LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
_FRAMEWORKS = ("torch.utils.data.", "torchdata.", "accelerate.", *_LIGHTNING)
# These modules call a data set or a hook. A sampler that such code uses is not their loader's.
_BOUNDARIES = (".data._utils.fetch", ".data._utils.worker", ".trainer.call", "._loader_iterables")
# A class takes the role of the first of its bases that is named here.
_ROLES = {
    "BatchSampler": "batcher",
    "_BatchSamplerIterator": "batcher",
    "BatchSamplerShard": "shard",
    "SkipBatchSampler": "skipper",
    "_BaseDataLoaderIter": "iterator",
    "DataLoaderShard": "prepared",
    "DataLoaderDispatcher": "dispatcher",
    "_FabricDataLoader": "fabric",
    "_FitLoop": "fit_loop",
    "_TrainingEpochLoop": "epoch_loop",
    "_Loop": "other_loop",
}


class World(NamedTuple):
    size: int
    rank: int


def _stack() -> Iterator[tuple[str, FrameType]]:
    """The callers outside rowfeed, innermost first, each with the name of its module."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.endswith(_BOUNDARIES):
            return
        if not module.startswith("rowfeed."):
            yield module, frame
        frame = frame.f_back


def called_by_torchdata() -> bool:
    return any(module.startswith("torchdata.") for module, _ in _stack())


def rebuilt_by_lightning(kind: type) -> Any:
    """The batch sampler that Lightning wants a copy of, if it is calling `kind`. Or else None."""
    for module, frame in _stack():
        if module.startswith(_LIGHTNING):
            return next((value for value in frame.f_locals.values() if type(value) is kind), None)
    return None


def _is_method_of(sampler: object, frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_varnames[:1] == ("self",) and frame.f_locals.get("self") is sampler


class _Attribute:
    """An attribute of another object, which keeps its last value once that object is gone.

    A reference to a loader's iterator would keep its workers alive. The value is also kept once
    `until` is gone.
    """

    def __init__(self, owner: object, name: str, until: object = None) -> None:
        self._name = name
        self._attributes = vars(owner)
        self._owner = weakref.ref(owner, self._keep_value)
        with contextlib.suppress(TypeError):  # None, or a built-in iterator
            self._until = weakref.ref(until, self._keep_value)

    def _keep_value(self, _owner: object) -> None:
        self._attributes = {self._name: self.get()}

    def get(self) -> Any:
        return self._attributes.get(self._name, 0)


class Callers:
    """What is on the call stack now. It holds those objects, so keep it for one call only."""

    def __init__(self, sampler: object) -> None:
        self._found: dict[str, Any] = {}
        # The roles that read the sampler through a class of the user's, which may regroup it.
        self._indirect: set[str] = set()
        self.counts_passes = False  # a loader is about to start a pass, and passes its own count
        self._batching: dict[str, Any] = {}  # the options of the innermost batcher
        self._resetting = False  # a loader reads the sampler before it sets its count to 0
        self.under_transformers = False
        self.wrapped = False  # a loader reads through the user's code, which may read ahead
        outside: list[FrameType] = []
        for module, frame in _stack():
            self.under_transformers |= module == "transformers.trainer"
            if not module.startswith(_FRAMEWORKS):
                outside.append(frame)
                continue
            owner = frame.f_locals.get("self")
            names = (kind.__name__ for kind in type(owner).__mro__)
            role = next((_ROLES[name] for name in names if name in _ROLES), None)
            if role == "batcher" and not type(owner).__module__.startswith(_FRAMEWORKS):
                outside.append(frame)
            elif role is not None:
                if role not in self._found:
                    self._found[role] = owner
                    if role == "batcher":  # torchdata's may still be in its `__init__`
                        self._batching = {**frame.f_locals, **vars(owner)}
                    elif role == "iterator":
                        self.wrapped = bool(outside)
                        self._resetting = frame.f_code.co_name == "_reset"
                    if not all(_is_method_of(sampler, each) for each in outside):
                        self._indirect.add(role)
                if role in ("prepared", "dispatcher", "fabric"):
                    self.counts_passes |= frame.f_code.co_name == "__iter__"

    def _first(self, *roles: str) -> Any:
        return next((owner for role, owner in self._found.items() if role in roles), None)

    def _direct(self, role: str) -> Any:
        return None if role in self._indirect else self._found.get(role)

    # PyTorch's loader

    @property
    def loader_batch_size(self) -> int | None:
        """That of a loader that cuts the sampler's items into batches."""
        return None if self._direct("batcher") is None else self.outer_batch_size

    @property
    def outer_batch_size(self) -> int:
        """As `loader_batch_size`, whatever stands between. It is 1 if no loader cuts batches."""
        return int(self._batching.get("batch_size", 1))

    @property
    def drops_last(self) -> bool:
        return self._direct("batcher") is not None and bool(self._batching.get("drop_last"))

    @property
    def regrouped(self) -> bool:
        """Whether a loader's batches are made from the sampler's items in a way that is unknown."""
        return bool(self._indirect & {"iterator", "shard"})

    @property
    def in_order(self) -> bool:
        return bool(getattr(self._found.get("iterator"), "_in_order", True))

    @property
    def read_ahead(self) -> int:
        """The batches that a loader takes before its loop has asked for them."""
        iterator: Any = self._found.get("iterator")
        workers = getattr(iterator, "_num_workers", 0)
        # A wrapper may read the sampler before the iterator has its factor.
        by_workers = workers * getattr(iterator, "_prefetch_factor", 1) if workers else 0
        return int(by_workers) + (self._first("prepared", "dispatcher") is not None)

    def batch_counter(self) -> Callable[[], int]:
        """Counts the batches that the loop has from the pass that a loader is starting."""
        iterator = self._found["iterator"]
        # With persistent workers the next pass replaces `_sampler_iter`, and then counts from 0.
        this_pass = None if self._resetting else vars(iterator).get("_sampler_iter")
        yielded = _Attribute(iterator, "_num_yielded", until=this_pass)
        # torchdata's count includes the batches before a restore. Behind a shard it reads and
        # drops those, so they are part of this pass.
        from_zero = self._resetting or "shard" in self._found
        first = (0 if from_zero else int(yielded.get())) - self.skipped
        prepared = self._first("prepared", "dispatcher")
        if prepared is None:
            return lambda: max(int(yielded.get()) - first, 0)
        # Accelerate holds one batch back, until it has seen the end.
        ended = _Attribute(prepared, "end_of_dataloader")
        return lambda: max(int(yielded.get()) - (not ended.get()), 0) - first

    def torchdata_counter(self) -> Callable[[], int] | None:
        """Counts the samples that torchdata's loader, if it is one, takes from now."""
        batcher = self._direct("batcher")
        if type(batcher).__name__ != "_BatchSamplerIterator":
            return None
        yielded = _Attribute(batcher, "samples_yielded")
        first = int(yielded.get())
        return lambda: int(yielded.get()) - first

    # Accelerate

    @property
    def skipped(self) -> int:
        """The batches that `skip_first_batches` drops from the start of this pass."""
        return int(getattr(self._found.get("skipper"), "skip_batches", 0))

    @property
    def passes(self) -> int | None:
        """The epoch by Accelerate's count, which does not always reach `set_epoch`."""
        prepared = self._first("prepared", "dispatcher")
        return None if prepared is None else int(vars(prepared).get("iteration", 0))

    def leave_splitting_to_accelerate(self) -> None:
        """Makes a shard count as one that deals out the batches of a sampler for one rank."""
        if "shard" in self._found:
            self._indirect.add("shard")

    def accelerate_world(self) -> World | None:
        """The world in which Accelerate needs the sampler to be, if it shares batches out."""
        shard = self._found.get("shard")
        dispatcher = self._found.get("dispatcher")
        if shard is not None and shard.num_processes > 1:
            if shard.split_batches or "shard" in self._indirect:
                return World(1, 0)
            return World(shard.num_processes, shard.process_index)
        if dispatcher is not None:
            if not dispatcher.split_batches and dispatcher.state.num_processes > 1:
                raise ArgumentError(
                    "with dispatch_batches=True, Accelerate reads the sampler on rank 0 alone; "
                    "leave dispatch_batches out, or add split_batches=True"
                )
            return World(1, 0)
        # With a device mesh and no shard, all ranks hold parts of one model.
        mesh = getattr(self._found.get("prepared"), "torch_device_mesh", None)
        return None if mesh is None else World(1, 0)

    # Lightning

    @property
    def lightning_trainer(self) -> Any:
        return getattr(self._first("fit_loop", "epoch_loop", "other_loop"), "trainer", None)

    @property
    def training(self) -> Training | None:
        """Lightning's progress, if the sampler is that of its training loader."""
        loop = self._first("fit_loop", "epoch_loop", "other_loop")
        if loop is None or loop is self._found.get("other_loop"):
            return None
        return Training(loop.trainer, in_epoch=loop is self._found.get("epoch_loop"))
