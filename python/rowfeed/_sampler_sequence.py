"""The sequence sampler.

The C sampler gives one batch after another, and can seek to any step. If a loader reads ahead, this
class works out the step that the training loop has reached, saves that, and starts a pass there.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ._arrays import Array, View, integers
from ._library import CData, call, check, create, ffi, integer, lib, result
from ._sampler import Batches, Sampler, described
from ._sampler_callers import Callers, World, called_by_torchdata
from ._sampler_lightning import Training


class SequenceSampler(Sampler):
    """Endless batches in which each position plays pieces of scenes, frame by frame: a
    `DataLoader`'s `batch_sampler`.

    `flags[i]` is the scene of sample `i`. There are at least `batch_size * world_size` scenes, or
    `split_groups` splits the longest until there are. A scene is cut at random into `warmup_pieces`
    during the first `warmup_steps` steps, and into `pieces` afterwards. `world_size` and `rank`
    default to those of the trainer or of `torch.distributed` when the sampler is used.

    In the "elastic" order no two positions of the global batch are ever in one scene, and that
    batch is the same however it is split over ranks. The "reference" order is that of StreamPETR's
    `InfiniteGroupEachSampleInBatchSampler`, and needs scenes numbered from 0 without gaps. The
    default is the elastic order, or that of a restored state.
    """

    _kind = "sequence_sampler"
    drop_last = False
    """Always false, since every batch is full. Trainers read it from a `batch_sampler`."""

    def __init__(
        self,
        flags: Array,
        batch_size: int = 1,
        *,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        order: str | None = None,
        pieces: int = 2,
        warmup_pieces: int = 11,
        warmup_steps: int = 4000,
        split_groups: bool = False,
    ) -> None:
        cuts = {"pieces": pieces, "warmup_pieces": warmup_pieces, "warmup_steps": warmup_steps}
        cuts["split_groups"] = bool(split_groups)
        super().__init__(flags, world_size, rank, seed, order, **cuts, batch_size=batch_size)
        self._moved = False  # by a restore or a seek, since the latest pass began
        # The loop's step, if its loader reads ahead.
        self._received: Callable[[], int] | None = None
        self._lightning_start = 0  # the step of Lightning's first batch

    def _create(self, source: Array, world: World, order: str | None) -> CData:
        view = integers(source, "flags")
        options = self._c_options(world, order)
        return create(self._kind, lib.rowfeed_sequence_sampler_new, view.pointer, options)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments in force, with the defaults filled in."""
        self._find_world()
        get_options = lib.rowfeed_sequence_sampler_get_options
        found = result("sequence_sampler_options", get_options, self._handle)
        return described(found, "batch_size order pieces warmup_pieces warmup_steps split_groups")

    def __iter__(self) -> Iterator[list[int]]:
        """Lists of `batch_size` samples. All iterators draw on one sequence; none restarts it."""
        return self._batches(marked=False)

    def batches(self, *, marked: bool = False) -> Batches:
        """The same batches. If `marked`, each sample is `(index, whether it starts a piece)`."""
        return Batches(self, marked)

    def _batches(self, marked: bool) -> Iterator[list[Any]]:
        copies = self._set_up()
        indices = np.empty(self.batch_size, np.int64)
        starts = np.empty(self.batch_size, np.bool_)
        indices_view = View(indices, "indices")
        starts_view = View(starts, "starts")
        take = lib.rowfeed_sequence_sampler_next
        while True:
            call(take, self._handle, indices_view.pointer, starts_view.pointer)
            batch = indices.tolist()
            for _ in range(copies):
                yield list(zip(batch, starts.tolist(), strict=True)) if marked else batch

    def _set_up(self) -> int:
        """Starts a pass where the loop stands. Returns how many times to give each batch."""
        callers = Callers(self)
        copies = self._begin_pass(callers)
        steps_per_batch = callers.loader_batch_size or 1
        if self._received is not None:
            self._seek(self._handle, self._received())
        self._received = None
        if callers.skipped and self._moved:
            self._seek(self._handle, 0)  # `skip_first_batches` counts from the start
        if not callers.regrouped:
            if (training := callers.training) is not None:
                self._follow_lightning(training, steps_per_batch)
            elif ahead := callers.read_ahead * steps_per_batch:
                first = self._given + callers.skipped * steps_per_batch
                self._received = lambda: max(self._given - ahead, first)
        if callers.wrapped and (callers.regrouped or callers.training is None):
            self._watch_wrapper(callers)
        self._moved = False
        return copies

    def _watch_wrapper(self, callers: Callers) -> None:
        first = self._given + callers.skipped
        counter = callers.batch_counter()
        steps_per_batch = callers.loader_batch_size or 1
        sampler = weakref.proxy(self)
        self._overread = lambda: sampler.step > first + counter() * steps_per_batch

    def _follow_lightning(self, training: Training, steps_per_batch: int) -> None:
        done = training.batches * steps_per_batch
        # Lightning reads one batch ahead of an endless loader, and torchdata's state includes it.
        if self._moved and not (done and self._given == done + steps_per_batch):
            self._lightning_start = self._given - done
        first = max(self._lightning_start + done, 0)
        self._seek(self._handle, first)
        counter = training.batch_counter()
        self._received = lambda: first + counter() * steps_per_batch

    @property
    def _given(self) -> int:
        step = ffi.new("int64_t *")
        check(lib.rowfeed_sequence_sampler_get_step(self._handle, step))
        return int(step[0])

    @property
    def step(self) -> int:
        """The number of the next batch that the loop receives, counted from 0."""
        return self._given if self._received is None else self._received()

    @staticmethod
    def _seek(handle: CData, step: int) -> None:
        check(lib.rowfeed_sequence_sampler_seek(handle, step))

    def _carry_place_to(self, handle: CData) -> None:
        self._seek(handle, self._given)

    def seek(self, step: int) -> None:
        """Makes the next batch that of `step`, whether it is ahead or behind."""
        self._seek(self._handle, integer(step, "step"))
        self._moved = True
        self._received = None
        self._forget_count_problem()

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The state after what the loop has received, as a dict of integers and strings.

        With `step`, it is the state after that many batches. The sampler stays put.
        """
        self._find_world()
        if step is not None:
            return self._save(integer(step, "step"))
        if called_by_torchdata():  # it keeps a state for each batch that it reads ahead
            return self._save(self._given)
        self._ensure_counted()
        return self._save(self.step)

    def _save(self, step: int) -> dict[str, Any]:
        return self._save_with(lib.rowfeed_sequence_sampler_save, step)

    def _restore(self, handle: CData, text: bytes) -> None:
        check(lib.rowfeed_sequence_sampler_restore(handle, text, len(text)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Seeks to a saved step.

        A state of a sampler that was made otherwise is an error that says what differs.
        """
        self._load(state)
        self._moved = True
        self._received = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_step": self.step, "_received": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._seek(self._handle, vars(self).pop("_step"))
