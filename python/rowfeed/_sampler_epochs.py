"""What the samplers with epochs share. C gives any part of an epoch; this adds a pass's place.

A pass reads its epoch from C in blocks, and notes in a `Place` how many samples it has given. If a
loader reads ahead, that place also counts the batches that the training loop has received, and a
saved state goes by those.

A position counts this rank's samples, or for a token sampler its batches.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arrays
from ._arrays import Array, View
from ._errors import ArgumentError
from ._library import CData, call, check, ffi, integer, lib, result
from ._sampler import Batches, Sampler, described, repeated, state_text, wrapping
from ._sampler_callers import Callers, called_by_torchdata
from ._sampler_lightning import Training

# Indices handled at a time, so that an epoch never exists as Python integers all at once.
BLOCK = 1 << 14


@dataclasses.dataclass
class Place:
    """Where the latest pass stands, or where the next one starts."""

    epoch: int
    position: int = 0  # samples given
    shift: int = 0  # as in `rowfeed_sampler_place`
    restored: bool = False  # it is that of a state, whose step depends on the world
    lent_at: int | None = None  # the position to which `c_pointer` has moved the C cursor
    resume: bool = False  # the next pass starts at `position`, not at 0
    chosen: bool = False  # the user has set the epoch of the next pass, which a trainer may not
    ended: bool = False  # a pass has run out
    then: int | None = None  # the epoch of later passes, if it is another
    received: Callable[[], int] | None = None  # the loop's position, if its loader reads ahead
    lightning_start: int | None = None  # the batches that Lightning had done when the pass began
    taken: Callable[[], int] | None = None  # torchdata's position, if a subclass may read ahead
    held_back: int = 0  # samples that Accelerate may have passed on without `received` showing it
    described_within: bool = False  # `indices` or `padding` was called during the pass
    repeats: bool = False  # one was called after it, so the next pass is of this epoch too

    @property
    def used(self) -> int:
        return self.position if self.received is None else min(self.received(), self.position)


class _Pass(itertools.chain[Any]):
    """One pass over an epoch. A chain, so that taking an item runs no more Python than it must."""

    sampler: "EpochSampler"

    # Once a pass has run out, torchdata's loader restores it, drops it unread and starts another.
    # That one is a whole epoch, as it would have been without the restore.
    def state_dict(self) -> dict[str, bool]:
        return {"ended": self.sampler._place.ended}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        if state["ended"]:
            self.sampler._place.resume = False


class EpochSampler(Sampler):
    """A sampler whose C handle is a `rowfeed_sampler`."""

    _reported: str  # the names of its own options, which are fields of `rowfeed_sampler_info`

    def __init__(
        self,
        source: Array,
        world_size: int | None,
        rank: int | None,
        seed: int,
        order: str | None,
        **options: int,
    ) -> None:
        super().__init__(source, world_size, rank, seed, order, **options)
        self._place = Place(0)
        self._set_aside: Place | None = None  # a restored place, while another epoch is set
        self._reshuffles = True  # until `set_epoch` is called
        self._mask_epoch: int | None = None  # that of a `padding()` which the user may have kept

    @property
    def _info(self) -> CData:
        self._find_world()
        return result("sampler_info", lib.rowfeed_sampler_get_info, self._handle)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments in force, with the defaults filled in."""
        return described(self._info, self._reported)

    def _c_place(self, place: Place, position: int) -> CData:
        """The `rowfeed_sampler_place` of a position in a pass."""
        step, offset = divmod(position, self._step_items)
        return ffi.new("rowfeed_sampler_place *", [place.epoch, step, offset, place.shift])

    def _prepare_to_lend(self) -> None:
        # Until this sampler moves, the cursor is the extension's to move.
        place = self._place
        if place.lent_at != place.used or self._handle not in self._lent:
            check(lib.rowfeed_sampler_seek(self._handle, self._c_place(place, place.used)))
            place.lent_at = place.used

    def _carry_place_to(self, handle: CData) -> None:
        """On another world, the same state may be another step."""
        for place in (self._place, self._set_aside):
            if place is not None and place.restored and self._restored is not None:
                moved = self._restore(handle, state_text(self._restored))
                place.position = moved.position
                place.shift = moved.shift

    def _join(self, callers: Callers) -> int:
        if self._given_world_size == 1:
            callers.leave_splitting_to_accelerate()
        return super()._join(callers)

    @property
    def _length(self) -> int:
        return int(self._info.steps) * self._step_items

    def __len__(self) -> int:
        """This rank's samples per epoch, padding included."""
        return self._join(Callers(self)) * self._length

    @property
    def epoch(self) -> int:
        """The epoch that was last set, restored or started. It is 0 at first."""
        return self._place.epoch

    @property
    def step(self) -> int:
        """The batches of this epoch that the loop has received, or that a restore or seek skips."""
        self._find_world()
        return self._place.used // self._step_items

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of later passes. A place restored in that epoch is kept.

        Until this is called, a pass that runs to its end is followed by the next epoch, unless
        `indices` or `padding` is called between the two.
        """
        epoch = wrapping(epoch, "epoch")
        callers = Callers(self)
        if callers.counts_passes:
            self._follow_count(epoch, callers)
        elif (training := callers.training) is not None:
            self._join(callers)
            if not self._place.resume and self._place.lightning_start != training.batches:
                self._move_to(training.place(self._length // self._step_items)[0])
                self._place.chosen = False
        else:
            self._reshuffles = False
            self._mask_epoch = None
            self._move_to(epoch)
            self._place.chosen = True

    def _move_to(self, epoch: int) -> None:
        place = self._place
        if self._set_aside is not None and self._set_aside.epoch == epoch:
            self._place = self._set_aside
            self._set_aside = None
        elif epoch == place.epoch and (place.resume or place.used < self._length):
            place.then = None
        else:
            if place.resume:
                self._set_aside = place
            self._place = Place(epoch)

    def _follow_count(self, passes: int, callers: Callers) -> None:
        """Takes a loader's count of its passes. That starts from 0 in a resumed program too."""
        place = self._place
        if callers.under_transformers:
            place.repeats = False
        if not place.resume and not place.chosen and not place.repeats:
            self._place = Place(max(passes, self._next_epoch(reshuffle=True)))

    def _next_epoch(self, reshuffle: bool) -> int:
        place = self._place
        if place.then is not None:
            return place.then
        whole = min(place.used + place.held_back, place.position) >= self._length
        if reshuffle and whole and not place.repeats:
            return (place.epoch + 1) % 2**64
        return place.epoch

    def seek(self, step: int) -> None:
        """Makes the next pass start at that batch of the epoch, instead of at 0."""
        position = self._position(step)
        self._place = Place(self.epoch, position, resume=True, then=self._place.then)
        self._set_aside = None
        self._forget_count_problem()

    def _position(self, step: int) -> int:
        step = integer(step, "step")
        steps = self._length // self._step_items
        if not 0 <= step <= steps:
            raise ArgumentError(f"step is {step}, but must be from 0 to {steps}, the epoch's end")
        return step * self._step_items

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The state after what the loop has received, as a dict of integers and strings.

        With `step`, it is the state after that many batches of this epoch. The sampler stays put.
        Until `set_epoch` is called, the end of an epoch is saved as the start of the next pass.
        """
        self._find_world()
        place = self._place
        if step is not None:
            return self._state_at(self._position(step))
        if called_by_torchdata():  # it keeps a state for each batch that it reads ahead
            taken = place.position if place.taken is None else min(place.taken(), place.position)
            return self._save(place, taken)
        if place.position:
            self._ensure_counted()
        return self._state_at(place.used)

    def _state_at(self, position: int) -> dict[str, Any]:
        place = self._place
        if self._reshuffles and position == self._length and not place.resume:
            return self._save(Place(place.epoch if place.repeats else (place.epoch + 1) % 2**64), 0)
        return self._save(place, position)

    def _save(self, place: Place, position: int) -> dict[str, Any]:
        return self._save_with(lib.rowfeed_sampler_save, self._c_place(place, position))

    def _restore(self, handle: CData, text: bytes) -> Place:
        saved = ffi.new("rowfeed_sampler_place *")
        check(lib.rowfeed_sampler_restore(handle, text, len(text), saved))
        position = saved.step * self._step_items + saved.offset
        return Place(saved.epoch, position, saved.shift, restored=True, resume=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass give the rest of the saved epoch, which may be nothing.

        A state of a sampler that was made otherwise is an error that says what differs.
        """
        saved = self._load(state)
        own = self._place
        self._set_aside = None
        self._mask_epoch = None
        # torchdata's loader restores only when it is iterated, which is after its user's set_epoch.
        if (own.epoch, own.position) == (saved.epoch + 1, 0):
            if saved.position == self._length:
                return  # one epoch's end is the next one's start
            saved.then = own.epoch
        self._place = saved

    def __iter__(self) -> Iterator[int]:
        """The epoch's samples, from its start unless the sampler was just restored or moved."""
        return self._pass(batched=False, marked=False)

    def batches(self, *, marked: bool = False) -> "EpochBatches":
        """A `batch_sampler`. If `marked`, each sample is `(index, whether it is padding)`."""
        return EpochBatches(self, marked)

    def _batches(self, marked: bool) -> Iterator[list[Any]]:
        return self._pass(batched=True, marked=marked)

    def _choose_place(self) -> None:
        # A loader makes iterators that it never reads, so only reading one uses up a resume.
        if not self._place.resume:
            chosen = self._place.chosen or self._place.repeats
            self._place = Place(self._next_epoch(self._reshuffles), chosen=chosen)

    def _start_loader_pass(self) -> Place:
        """Where a pass of a `rowfeed.Loader` starts. That takes the batches from C by itself."""
        self._choose_place()
        place = self._place
        callers = Callers(self)
        self._begin_pass(callers)
        place.position = self._follow_callers(callers, place, place.position, True, copies=1)
        return place

    def _pass(self, batched: bool, marked: bool) -> _Pass:
        self._choose_place()
        items = _Pass.from_iterable(self._start(self._place, self._place.position, batched, marked))
        assert isinstance(items, _Pass)
        items.sampler = self
        return items

    def _start(
        self, place: Place, position: int, batched: bool, marked: bool
    ) -> Iterator[Iterator[Any]]:
        """Gives the pass as its one item, so that it is set up with its first reader in view."""
        if self._place.resume and self._place is not place:
            place = self._place
            position = place.position
        yield self._set_up(place, position, batched, marked)

    def _set_up(self, place: Place, position: int, batched: bool, marked: bool) -> Iterator[Any]:
        callers = Callers(self)
        copies = self._begin_pass(callers)
        if place.resume:
            position = place.position  # which may have changed with the world
        position = self._follow_callers(callers, place, position, batched, copies)
        items = self._items(place, position, batched, marked)
        if copies == 1:
            return items
        return repeated(items, callers.loader_batch_size or 1, copies, callers.drops_last)

    def _follow_callers(
        self, callers: Callers, place: Place, position: int, batched: bool, copies: int
    ) -> int:
        """Ties a new pass to its loader and its trainer. Returns the position where it starts."""
        if position > self._length:  # the world has grown since a seek
            self._position(position // self._step_items)
        items_per_batch = callers.loader_batch_size or 1
        samples_per_batch = self._step_items if batched else items_per_batch
        if callers.loader_batch_size and not batched:
            self._ensure_batches_fit(samples_per_batch, split=copies > 1)

        counter = None
        if (training := callers.training) is not None:
            position = self._follow_lightning(training, place, position, samples_per_batch, callers)
            counter = training.batch_counter()
        elif callers.read_ahead or callers.wrapped:
            counter = callers.batch_counter()
        if callers.passes is not None and not place.resume and not place.chosen:
            # The Trainer's count is its epoch, in a resumed program too.
            place.epoch = max(callers.passes, 0 if callers.under_transformers else place.epoch)
        if callers.skipped:
            position = 0  # `skip_first_batches` counts from the start of the epoch
        if training is None and not callers.under_transformers:
            self._ensure_mask_fits(place.epoch)
        place.received = None
        if counter is not None:
            self._follow_counter(counter, place, position, samples_per_batch, callers)
        if callers.wrapped and copies == 1 and (taken := callers.torchdata_counter()) is not None:
            place.taken = lambda: position + taken()

        place.chosen = False
        if place is self._place or place is self._set_aside:
            self._set_aside = None
        return position

    def _follow_counter(
        self, counter: Callable[[], int], place: Place, first: int, size: int, callers: Callers
    ) -> None:
        """Ties a pass to the count of the loop's batches, each of `size` samples."""
        if callers.regrouped:
            most = callers.outer_batch_size if callers.outer_batch_size > 1 else self._step_items
            self._overread = lambda: place.position > first + counter() * most
            return
        length = self._length
        dropped = size - 1 if callers.drops_last else 0

        def received() -> int:
            position = first + counter() * size
            return length if position + dropped >= length else position

        place.received = received
        place.held_back = 0 if callers.passes is None else size

    def _ensure_mask_fits(self, epoch: int) -> None:
        if self._mask_epoch not in (None, epoch) and self._info.shuffle:
            raise ArgumentError(
                f"padding() was last called for epoch {self._mask_epoch}, but this pass would be "
                f"epoch {epoch}, another shuffle; call padding() for each pass, or choose each "
                "pass's epoch with set_epoch"
            )

    def _ensure_batches_fit(self, loader_batch_size: int, split: bool) -> None:
        """Fails if a loader that cuts the samples into batches of that size would spoil them."""

    def _follow_lightning(
        self, training: Training, place: Place, position: int, batch_size: int, callers: Callers
    ) -> int:
        """Sets the epoch of a pass under Lightning, and returns the position at which it starts."""
        epoch, step = training.place(-(-self._length // batch_size))
        place.lightning_start = training.batches
        if place.resume and (step or not training.batches):
            return position
        if step and callers.regrouped:
            raise ArgumentError(
                f"Lightning resumes {step} batches into an epoch, but its loader reads the sampler "
                "through another; use torchdata's StatefulDataLoader, or a checkpoint from the end "
                "of an epoch"
            )
        if not (place.chosen and training.in_epoch):
            place.epoch = epoch
        place.shift = 0
        return step * batch_size

    def _items(self, place: Place, position: int, batched: bool, marked: bool) -> Iterator[Any]:
        place.resume = False
        length = self._length
        # The reference order costs a whole epoch's shuffle for any part of it.
        positions = range(position, length, length if self._order == "reference" else BLOCK)
        blocks = _blocks(self._handle, functools.partial(self._c_place, place), positions, marked)
        samples = itertools.chain.from_iterable(blocks)
        if batched:
            size = self._step_items
            while batch := list(itertools.islice(samples, size - position % size)):
                position += len(batch)
                place.position = position
                yield batch
        else:
            for place.position, sample in enumerate(samples, position + 1):
                yield sample
        place.ended = True

    def _describe_epoch(self) -> None:
        """Between two passes the caller may mean either of them, so they are made the same."""
        place = self._place
        if place.resume or place.described_within or not place.used:
            return
        if place.used < self._length:
            place.described_within = True
        else:
            place.repeats = True

    def indices(self) -> NDArray[np.int64]:
        """This rank's samples in the whole epoch, batch after batch.

        A call between two passes is right for both: the second repeats the order of the first,
        unless `set_epoch` chooses another.
        """
        self._describe_epoch()
        indices: NDArray[np.int64] = self._whole_epoch(indices=True, padding=False)[0]
        return indices

    def padding(self) -> NDArray[np.bool_]:
        """Which of `indices()` are repeats. They only give all ranks the same number of steps."""
        self._describe_epoch()
        if self._reshuffles:
            self._mask_epoch = None if self._place.described_within else self.epoch
        padding: NDArray[np.bool_] = self._whole_epoch(indices=False, padding=True)[1]
        return padding

    def _whole_epoch(self, indices: bool, padding: bool) -> list[Array]:
        self._find_world()
        start = self._c_place(self._place, 0)
        length = ffi.new("int64_t *")
        call(lib.rowfeed_sampler_get_length, self._handle, start, length)
        return read_slice(self._handle, start, length[0], indices, padding)

    def __getstate__(self) -> dict[str, Any]:
        place = dataclasses.replace(self._place, position=self._place.used, received=None)
        place.taken = None
        place.held_back = 0
        set_aside = self._set_aside and dataclasses.replace(self._set_aside)
        return {**super().__getstate__(), "_place": place, "_set_aside": set_aside}


def _blocks(
    handle: CData, start: Callable[[int], CData], positions: range, marked: bool
) -> Iterator[Iterator[Any]]:
    """`start` gives the place of a position, and the range's step is how many C gives at a time."""
    for first in positions:
        count = min(positions.step, positions.stop - first)
        indices, padding = read_slice(handle, start(first), count, True, marked)
        for i in range(0, count, BLOCK):
            block = indices[i : i + BLOCK].tolist()
            yield zip(block, padding[i : i + BLOCK].tolist(), strict=True) if marked else block


def read_slice(
    handle: CData, place: CData, count: int, indices: bool, padding: bool
) -> list[Array]:
    wanted = {"int64": indices, "bool": padding}
    arrays = [_arrays.empty((count,), t, torch=False) if w else None for t, w in wanted.items()]
    views = [None if array is None else View(array, "out") for array in arrays]
    pointers = [ffi.NULL if view is None else view.pointer for view in views]
    call(lib.rowfeed_sampler_slice, handle, place, *pointers)
    return arrays


class EpochBatches(Batches):
    sampler: EpochSampler

    def __len__(self) -> int:
        return EpochSampler.__len__(self.sampler) // self.sampler._step_items

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)
