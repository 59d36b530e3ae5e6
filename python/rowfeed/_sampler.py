"""What all samplers share: their arguments, their world, their state and their batches.

A C sampler is made for one world, which is a number of ranks and this process's rank. The world may
become known only after the sampler is made, from a process group or a trainer. So a `Sampler` keeps
its arguments, and makes the C sampler again when the world changes, or when it is unpickled.
"""

import itertools
import json
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from . import _arrays, _library
from ._arrays import Array
from ._errors import ArgumentError, DTypeError, FormatError
from ._library import CData, ffi, handle_address, integer, lib
from ._sampler_callers import Callers, World, rebuilt_by_lightning
from ._sampler_lightning import apparent_class

_ORDERS = {
    None: lib.ROWFEED_ORDER_DEFAULT,
    "reference": lib.ROWFEED_ORDER_REFERENCE,
    "elastic": lib.ROWFEED_ORDER_ELASTIC,
}
_SWITCHES = {"drop_last", "replacement", "shuffle", "split_groups"}
_FLAGS_BLOCK = 1 << 20
_TRAINERS = {"accelerate", "lightning", "pytorch_lightning"}


def wrapping(value: Any, name: str) -> int:
    """A seed or an epoch as 64 unsigned bits, from the range that PyTorch's generators take."""
    try:
        number = operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} is {value!r}, but must be an integer") from None
    if not -(2**63) <= number < 2**64:
        raise ArgumentError(f"{name} is {number}, but must be from -2**63 to 2**64 - 1")
    return number % 2**64


def process_group_world() -> World | None:
    """That of `torch.distributed`. A program that has not imported PyTorch has no process group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return World(distributed.get_world_size(), distributed.get_rank())
    return None


def compact_copy(flags: Array) -> Array:
    """Valid flags or lengths in the smallest dtype that holds them. Negative ones become -1."""
    if _arrays.is_torch(flags):
        flags = flags.numpy(force=True)
    elif hasattr(flags, "__dlpack__") and not isinstance(flags, np.ndarray):
        flags = np.from_dlpack(flags)
    flags = np.asarray(flags)
    if not flags.ndim:
        return flags.copy()
    # In blocks, since NumPy runs no signal handler within a call.
    blocks = [slice(first, first + _FLAGS_BLOCK) for first in range(0, len(flags), _FLAGS_BLOCK)]
    largest = max(flags[block].max() for block in blocks)
    signed = flags.dtype.kind == "i" and any(flags[block].min() < 0 for block in blocks)
    compact = np.empty(len(flags), np.min_scalar_type(-1 - int(largest) if signed else largest))
    for block in blocks:
        compact[block] = np.maximum(flags[block], -1) if signed else flags[block]
    return compact


def state_text(state: Mapping[str, Any]) -> bytes:
    """A state as C takes it. A checkpoint may have turned its integers into arrays' scalars."""
    if not isinstance(state, Mapping):
        raise DTypeError(f"state is a {type(state).__name__}, but must be from state_dict()")
    try:
        return json.dumps(dict(state), default=operator.index).encode()
    except (TypeError, ValueError) as cause:
        raise FormatError(f"the state is not a sampler's: {cause}") from None


def described(found: CData, names: str) -> dict[str, Any]:
    """The options that all samplers have, and these others, from a struct that C has filled."""
    options = {name: getattr(found, name) for name in f"{names} world_size rank seed".split()}
    for name in _SWITCHES.intersection(options):
        options[name] = bool(options[name])
    if "order" in options:
        options["order"] = next(name for name, code in _ORDERS.items() if code == found.order)
    return options


def repeated(items: Iterator[Any], batch_size: int, copies: int, drop_last: bool) -> Iterator[Any]:
    """Each batch of the items that many times. Accelerate keeps one, and drops the other ranks'.

    It cuts the copies apart by their size, so a short last batch is filled, as Accelerate would.
    """
    while batch := list(itertools.islice(items, batch_size)):
        if len(batch) < batch_size:
            if drop_last:
                return
            batch = list(itertools.islice(itertools.cycle(batch), batch_size))
        for _ in range(copies):
            yield from batch


def count_problem(callers: Callers) -> str | None:
    """Why the batches that a loop has received from its loader give no place in the sampler."""
    if not callers.in_order:
        return "the loader has in_order=False, so its batches come out of turn; leave that out"
    if callers.regrouped and callers.read_ahead:
        return (
            "the loader reads ahead through another sampler, so the batches that were used cannot "
            "be counted; pass their number, as in state_dict(step)"
        )
    return None


def _world_of(state: dict[str, Any], batch_size: int, found: World) -> World:
    """The world that a state fits. If it is damaged, `found`: restoring it will say how."""
    match state:
        case {"world_size": int(size), "rank": int(rank)} if 0 <= rank < size < 2**31:
            return World(size, rank)
        case {"global_batch": int(samples)} if batch_size <= samples < 2**63:
            size = samples // batch_size
            return World(size, found.rank % size)
    return found


def _blank(kind: type) -> Any:
    return object.__new__(kind)


class Sampler:
    """A C sampler for the world that the program is in, and the arguments to make one again."""

    _kind: str  # as in the name of its C options

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if "drop_last" in options and (original := rebuilt_by_lightning(cls)) is not None:
            original._join_injected(arguments[0])
            return original._as_batch_sampler()
        return super().__new__(cls)

    def __init__(
        self,
        source: Array,
        world_size: int | None,
        rank: int | None,
        seed: int,
        order: str | None,
        **options: int,
    ) -> None:
        if not isinstance(order, str | None) or order not in _ORDERS:
            raise ArgumentError(f"order is {order!r}, but must be 'reference' or 'elastic'")
        self._options = {name: integer(value, name) for name, value in options.items()}
        self._options["seed"] = wrapping(seed, "seed")
        self._given_world_size = None if world_size is None else integer(world_size, "world_size")
        self._given_rank = None if rank is None else integer(rank, "rank")
        self._given_order = order
        self._order = order  # a restored state's, from then on
        self._trainer_world: World | None = None
        self._process_world = World(1, 0)
        self._restored: dict[str, Any] | None = None  # a state that no pass has started from yet
        self._count_problem: str | None = None
        self._overread: Callable[[], bool] | None = None  # a wrapper has more than the loop has
        self._lent: list[CData] = []  # the handles that `c_pointer` has given out
        source = self._read(source)
        self._world = self._current_world(None)
        self._handle = self._create(source, self._world, order)
        self._input = self._keep(source)

    def _read(self, source: Array) -> Array:
        """The flags, or what this kind has in their place, as `_create` takes them."""
        return _arrays.read_column(source, "flags")

    def _keep(self, source: Array) -> Array:
        """The same, once they are known to be valid, in memory of the sampler's own."""
        return compact_copy(source)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return apparent_class(type(self))

    def _c_options(self, world: World, order: str | None) -> CData:
        options = _library.options(self._kind)
        options.world_size = world.size
        options.rank = world.rank
        if hasattr(options, "order"):
            options.order = _ORDERS[order]
        for name, value in self._options.items():
            setattr(options, name, value)
        return options

    def _create(self, source: Array, world: World, order: str | None) -> CData:
        raise NotImplementedError

    @property
    def c_pointer(self) -> int:
        """The address of this object's `const rowfeed_sampler *`, or of a sequence sampler's
        `const rowfeed_sequence_sampler *`, for code that calls `get_library()`.

        It is valid in this process while this object lives, and stands where the sampler does. Ask
        again after moving the sampler or restoring a state, and once the world is known.
        """
        self._find_world()
        self._prepare_to_lend()
        if not self._lent or self._lent[-1] is not self._handle:
            self._lent.append(self._handle)
        return handle_address(self._handle)

    def _prepare_to_lend(self) -> None:
        """Moves the C sampler to this one's place, unless it is always there."""

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments in force, with the defaults filled in."""
        raise NotImplementedError

    # The world

    def _current_world(self, restored: dict[str, Any] | None) -> World:
        """The program's world. While that may yet change, a restored state's is taken on trust."""
        # Once the process group is gone, its world stays.
        self._process_world = process_group_world() or self._process_world
        found = self._trainer_world or self._process_world
        if restored is not None and self._world_may_change():
            return _world_of(restored, self._step_items, found)
        size = found.size if self._given_world_size is None else self._given_world_size
        rank = found.rank if self._given_rank is None else self._given_rank
        return World(size, rank)

    def _world_may_change(self) -> bool:
        if (self._given_world_size, self._given_rank, self._trainer_world) != (None, None, None):
            return False
        group_to_come = "WORLD_SIZE" in os.environ and process_group_world() is None
        return group_to_come or not _TRAINERS.isdisjoint(sys.modules)

    def _find_world(self, final: bool = False) -> World:
        world = self._current_world(None if final else self._restored)
        if world != self._world:
            handle = self._create(self._input, world, self._order)
            if self._restored is not None:
                self._restore(handle, state_text(self._restored))
            self._carry_place_to(handle)
            self._handle = handle
            self._world = world
        return world

    def _carry_place_to(self, handle: CData) -> None:
        """Puts a new C sampler where the present one is, if it has a place."""

    def _join(self, callers: Callers) -> int:
        """Takes the world of a calling trainer. Returns how many times to give each batch."""
        if (world := callers.accelerate_world()) is not None:
            size = self._given_world_size
            rank = self._given_rank
            if size not in (None, world.size) or rank not in (None, world.rank):
                raise ArgumentError(
                    f"the sampler was made with world_size={size} and rank={rank}, but Accelerate "
                    f"needs {world.size} and {world.rank} here; leave both out"
                )
            self._trainer_world = world
            return world.size
        if (trainer := callers.lightning_trainer) is not None:
            share = trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
            splits = trainer._accelerator_connector.use_distributed_sampler
            self._join_lightning(World(share["num_replicas"], share["rank"]), splits)
        return 1

    def _join_lightning(self, world: World, splits: bool) -> None:
        if splits and world.size > 1 and self._given_world_size == 1:
            raise ArgumentError(
                f"the sampler was made with world_size=1, so each of Lightning's {world.size} "
                "ranks would get every sample; leave world_size and rank out, or pass "
                "use_distributed_sampler=False if each rank has a data set of its own"
            )
        self._trainer_world = world

    def _join_injected(self, injected: Any) -> None:
        """Takes the world of the sampler around which Lightning rebuilds a `batch_sampler`."""
        if hasattr(injected, "num_replicas"):  # to predict on one rank, it is a plain sampler
            self._join_lightning(World(injected.num_replicas, injected.rank), splits=True)

    def _as_batch_sampler(self) -> "Batches":
        return Batches(self, marked=False)

    def _begin_pass(self, callers: Callers) -> int:
        """As `_join`. By now a restored state must fit the world."""
        copies = self._join(callers)
        self._find_world(final=True)
        self._restored = None
        self._count_problem = count_problem(callers)
        self._overread = None
        return copies

    @property
    def _step_items(self) -> int:
        """What a rank takes at each step: the samples of a batch, or one batch of any size."""
        return self._options.get("batch_size", 1)

    @property
    def batch_size(self) -> int:
        """Samples in one rank's batch."""
        return self._options["batch_size"]

    @property
    def world_size(self) -> int:
        """The number of ranks over which the samples are spread."""
        return self._find_world().size

    @property
    def rank(self) -> int:
        """The rank whose samples this sampler gives."""
        return self._find_world().rank

    # The state

    def _save_with(self, save: Callable[..., int], place: object) -> dict[str, Any]:
        return dict(json.loads(ffi.buffer(_library.listed("char", save, self._handle, place))[:]))

    def _uncounted(self) -> str | None:
        """Why the place that the loop has reached is unknown, if it is."""
        if self._count_problem is None and self._overread is not None and self._overread():
            return (
                "a wrapper or a subclass has read more than its loader has given to the loop; pass "
                "the number of the sampler's batches that were used, as in state_dict(step)"
            )
        return self._count_problem

    def _ensure_counted(self) -> None:
        if (problem := self._uncounted()) is not None:
            raise ArgumentError(f"the sampler's place is unknown: {problem}")

    def _forget_count_problem(self) -> None:
        self._count_problem = None
        self._overread = None

    def _restore(self, handle: CData, text: bytes) -> Any:
        raise NotImplementedError

    def _handle_to_restore(self, world: World) -> CData:
        """A new C sampler, since a restore may change the order under a pass that is running."""
        return self._create(self._input, world, self._given_order)

    def _load(self, state: Mapping[str, Any]) -> Any:
        """Takes a state's order, and returns what `_restore` does. A failure changes nothing."""
        text = state_text(state)
        saved = json.loads(text)
        world = self._current_world(saved)
        handle = self._handle_to_restore(world)
        place = self._restore(handle, text)
        self._handle = handle
        self._world = world
        self._order = saved["order"]
        self._restored = saved
        self._forget_count_problem()
        return place

    def _batches(self, marked: bool) -> Iterator[list[Any]]:
        raise NotImplementedError

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle's own way refuses an object whose `__class__` is not its type.
        return _blank, (type(self),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        self._find_world()
        state = {name: value for name, value in vars(self).items() if name != "_handle"}
        return {**state, "_count_problem": self._uncounted(), "_overread": None, "_lent": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._handle = self._create(self._input, self._world, self._order)

    def __repr__(self) -> str:
        samples = len(self._input) if self._input.ndim else self._input
        world = self._current_world(self._restored)
        shown = {**self._options, "world_size": world.size, "rank": world.rank}
        options = ", ".join(f"{name}={value}" for name, value in shown.items())
        order = self._order or "elastic"
        return f"<{type(self).__name__} of {samples} samples, order={order!r}, {options}>"


class Batches:
    """A sampler as a loader's `batch_sampler`. Its place is the sampler's."""

    drop_last = False

    def __init__(self, sampler: Any, marked: bool = False, **from_lightning: Any) -> None:
        if from_lightning:
            original = rebuilt_by_lightning(type(self))
            original.sampler._join_injected(sampler)
            sampler = original.sampler
            marked = original._marked
        self.sampler: Sampler = sampler
        self._marked: bool = marked

    @property
    def batch_size(self) -> int:
        return self.sampler.batch_size

    def __iter__(self) -> Iterator[list[Any]]:
        return self.sampler._batches(self._marked)

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sampler.load_state_dict(state)
