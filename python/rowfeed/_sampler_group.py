"""The group sampler."""

import numpy as np

from . import _arrays
from ._arrays import Array
from ._errors import ArgumentError
from ._library import CData, create, integer, lib
from ._sampler_callers import World
from ._sampler_epochs import EpochSampler


class GroupSampler(EpochSampler):
    """Shuffled epochs in which each batch comes from one group: a `DataLoader`'s `sampler`.

    `flags[i]` is the group of sample `i`, a non-negative integer. `batch_size` is the loader's.
    `world_size` and `rank` default to those of the trainer or of `torch.distributed` when the
    sampler is used.

    In the "elastic" order each global batch is from one group, and is the same however it is split
    over ranks. There `flags` may be a count of samples, which are then one group and take no
    memory. The "reference" order is that of MMDetection's `DistributedGroupSampler`. The default is
    the elastic order, or that of a restored state.

    Without `shuffle`, the groups and their samples come in ascending order. With `drop_last`, each
    group is cut down to whole global batches instead of being padded. Both need the elastic order.
    """

    _kind = "group_sampler"
    _reported = "batch_size order shuffle drop_last"

    def __init__(
        self,
        flags: Array,
        batch_size: int = 1,
        *,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        order: str | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
    ) -> None:
        options = {"batch_size": batch_size, "shuffle": bool(shuffle), "drop_last": bool(drop_last)}
        super().__init__(flags, world_size, rank, seed, order, **options)
        if not self._input.ndim:
            self._input = self._input[()]

    def _create(self, source: Array, world: World, order: str | None) -> CData:
        options = self._c_options(world, order)
        if isinstance(source, (int, np.integer)):
            count = integer(source, "the sample count")
            return create("sampler", lib.rowfeed_group_sampler_new_count, count, options)
        view = _arrays.integers(source, "flags")
        return create("sampler", lib.rowfeed_group_sampler_new, view.pointer, options)

    def _ensure_batches_fit(self, loader_batch_size: int, split: bool) -> None:
        if self.batch_size % loader_batch_size and (split or self._input.min() < self._input.max()):
            raise ArgumentError(
                f"the loader's batch_size is {loader_batch_size} and the sampler's is "
                f"{self.batch_size}, so the loader would cut across its batches; give both the same"
            )
