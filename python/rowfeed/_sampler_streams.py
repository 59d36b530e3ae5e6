"""The weighted, mixture and token samplers.

An epoch of each is one global stream that does not depend on the ranks, so a state fits any number
of them. All take `world_size`, `rank` and `seed` as `GroupSampler` does, and have its methods.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arrays
from ._arguments import optional_limit
from ._arrays import Array, View
from ._library import CData, call, create, ffi, integer, lib
from ._sampler_callers import World
from ._sampler_epochs import BLOCK, EpochSampler, Place, read_slice


def _numbers(value: Array, name: str) -> Array:
    """A copy of weights or shares. Bools count as 0 and 1."""
    numbers = _arrays.scores(value, name)
    if _arrays.is_torch(numbers):
        numbers = numbers.detach().cpu()
        numbers = numbers.float() if str(numbers.dtype) == "torch.bfloat16" else numbers
        numbers = numbers.numpy()
    numbers = _arrays.snapshot(numbers, name)
    return numbers.view(np.uint8) if numbers.dtype == np.bool_ else numbers


class _StreamSampler(EpochSampler):
    def _handle_to_restore(self, world: World) -> CData:
        # It has one order, so a restore changes nothing that a running pass reads.
        return self._handle if world == self._world else super()._handle_to_restore(world)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value}" for name, value in self.options.items())
        return f"<{type(self).__name__} {options}>"


class WeightedSampler(_StreamSampler):
    """Draws each sample `i` in proportion to `weights[i]`: a `DataLoader`'s `sampler`.

    The weights are finite numbers from 0, and a weight of 0 is never drawn. `samples` are the draws
    in an epoch over all ranks. By default there is one for each weight, or without `replacement`
    for each that is not 0.
    """

    _kind = "weighted_sampler"
    _reported = "batch_size samples replacement"

    def __init__(
        self,
        weights: Array,
        batch_size: int = 1,
        *,
        samples: int | None = None,
        replacement: bool = True,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int = 0,
    ) -> None:
        options = {"batch_size": batch_size, "samples": optional_limit(samples, "samples")}
        options["replacement"] = bool(replacement)
        super().__init__(weights, world_size, rank, seed, None, **options)

    def _read(self, source: Array) -> Array:
        return _numbers(source, "weights")

    def _keep(self, source: Array) -> Array:
        return source

    def _create(self, source: Array, world: World, order: str | None) -> CData:
        view = View(source, "weights")
        options = self._c_options(world, order)
        return create("sampler", lib.rowfeed_sampler_new_weighted, view.pointer, options)


class MixtureSampler(_StreamSampler):
    """A stream in which each group is always within two samples of its share: a `DataLoader`'s
    `sampler`.

    `flags[i]` is the group of sample `i`, and a negative flag leaves it out. `shares[g]` is the
    part of group `g`, in any unit. With `shares=None`, all groups that have samples get the same.

    A group's samples come in a shuffled order, and are reshuffled once all have come. That goes on
    across epochs. `samples` are the draws in an epoch over all ranks, by default as many as the
    groups have samples.
    """

    _kind = "mixture_sampler"
    _reported = "batch_size samples"
    _input_name = "flags"

    def __init__(
        self,
        flags: Array,
        shares: Array | None,
        batch_size: int = 1,
        *,
        samples: int | None = None,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int = 0,
    ) -> None:
        self._shares = None if shares is None else _numbers(shares, "shares")
        options = {"batch_size": batch_size, "samples": optional_limit(samples, "samples")}
        super().__init__(flags, world_size, rank, seed, None, **options)

    @classmethod
    def from_sizes(
        cls, sizes: Array, shares: Array | None, batch_size: int = 1, **options: Any
    ) -> "MixtureSampler":
        """The sampler in which group 0 is the first `sizes[0]` samples, group 1 the next
        `sizes[1]`, and so on. It takes no memory for a sample."""
        sampler = object.__new__(cls)
        sampler._input_name = "sizes"
        MixtureSampler.__init__(sampler, sizes, shares, batch_size, **options)
        return sampler

    def _read(self, source: Array) -> Array:
        return _arrays.read_column(source, self._input_name)

    def _create(self, source: Array, world: World, order: str | None) -> CData:
        groups = _arrays.integers(source, self._input_name)
        shares = None if self._shares is None else View(self._shares, "shares")
        of_sizes = self._input_name == "sizes"
        new = lib.rowfeed_sampler_new_mixture_sizes if of_sizes else lib.rowfeed_sampler_new_mixture
        pointer = ffi.NULL if shares is None else shares.pointer
        return create("sampler", new, groups.pointer, pointer, self._c_options(world, order))


class TokenSampler(_StreamSampler):
    """Batches of similar length within a budget of tokens: a `DataLoader`'s `batch_sampler`.

    `lengths[i]` is that of sample `i`. A batch's count of samples times its longest length is at
    most `max_tokens`. Every sample comes once in an epoch. The ranks take the batches in turn, and
    whole batches are repeated as padding until all ranks have the same number.
    """

    _kind = "token_sampler"
    _reported = "max_tokens max_batch_size"
    batch_size = None  # type: ignore[assignment]
    """None, which tells Lightning and Accelerate that the batches vary in size."""
    drop_last = False
    """Always false. Lightning and Accelerate read it from a `batch_sampler`."""

    def __init__(
        self,
        lengths: Array,
        max_tokens: int,
        *,
        max_batch_size: int | None = None,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int = 0,
    ) -> None:
        self._max_tokens = integer(max_tokens, "max_tokens")
        most = optional_limit(max_batch_size, "max_batch_size")
        super().__init__(lengths, world_size, rank, seed, None, max_batch_size=most)

    def _read(self, source: Array) -> Array:
        return _arrays.read_column(source, "lengths")

    def _create(self, source: Array, world: World, order: str | None) -> CData:
        view = _arrays.integers(source, "lengths")
        options = self._c_options(world, order)
        new = lib.rowfeed_sampler_new_token
        return create("sampler", new, view.pointer, self._max_tokens, options)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments in force, with the defaults filled in."""
        options = super().options
        return {**options, "max_batch_size": options["max_batch_size"] or None}

    @property
    def sampler(self) -> "TokenSampler":
        """Itself. Trainers call `set_epoch` on a `batch_sampler`'s `sampler`."""
        return self

    def __len__(self) -> int:
        """This rank's batches per epoch, padding included."""
        return super().__len__()

    def __iter__(self) -> Iterator[list[int]]:  # type: ignore[override]
        """The epoch's batches, from its start unless the sampler was just restored or moved."""
        return self._batches(marked=False)

    def batch_sizes(self) -> NDArray[np.int64]:
        """The sizes of the batches that `indices()` has, one after another."""
        self._describe_epoch()
        steps = self._length
        return _batch_sizes(self._handle, self._c_place(self._place, 0), steps)

    def _items(self, place: Place, position: int, batched: bool, marked: bool) -> Iterator[Any]:
        place.resume = False
        info = self._info
        handle = self._handle
        steps_per_block = max(BLOCK // info.batch_size, 1)
        for first in range(position, info.steps, steps_per_block):
            start = self._c_place(place, first)
            sizes = _batch_sizes(handle, start, min(steps_per_block, info.steps - first)).tolist()
            indices, padding = read_slice(handle, start, sum(sizes), True, marked)
            samples = indices.tolist()
            if marked:
                samples = list(zip(samples, padding.tolist(), strict=True))
            end = 0
            for place.position, size in enumerate(sizes, first + 1):
                end += size
                yield samples[end - size : end]
        place.ended = True


def _batch_sizes(handle: CData, place: CData, steps: int) -> NDArray[np.int64]:
    sizes = np.empty(steps, np.int64)
    view = View(sizes, "sizes")
    call(lib.rowfeed_sampler_batch_sizes, handle, place, view.pointer)
    return sizes
