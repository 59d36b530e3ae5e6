"""Classes of GraphLearn, Faiss, MMDetection and StreamPETR, under their own names and arguments, so
that a program changes only its import. docs/migrating.md lists the differences.

The samplers are here, and the rest in the `_compat_*` modules.
"""

import contextlib
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ._arrays import Array
from ._compat_dist_feature import DistFeature
from ._compat_faiss import DatasetAssign
from ._compat_feature import DeviceGroup, Feature
from ._errors import ArgumentError
from ._library import integer
from ._sampler import Batches, process_group_world, wrapping
from ._sampler_group import GroupSampler
from ._sampler_sequence import SequenceSampler

__all__ = [
    "DatasetAssign",
    "DeviceGroup",
    "DistFeature",
    "DistributedGroupSampler",
    "Feature",
    "InfiniteGroupEachSampleInBatchSampler",
    "sync_random_seed",
]

# A pickle names a class by its module, which must be one that stays.
DeviceGroup.__module__ = Feature.__module__ = __name__


class _TorchSampler:
    """Without PyTorch the samplers still work. With it, trainers may check for its base class."""


if not TYPE_CHECKING:
    with contextlib.suppress(ImportError):
        from torch.utils.data import Sampler as _TorchSampler


def sync_random_seed(seed: int | None = None, device: Any = None) -> int:
    """Rank 0's seed, which is drawn from NumPy's global generator if it is None. Collective.

    `device` is where the seed travels, by default where `torch.distributed`'s backend needs it.
    """
    seeds = [int(np.random.randint(2**31)) if seed is None else seed]
    world = process_group_world()
    if world is not None and world.size > 1:
        import torch

        place = None if device is None else torch.device(device)
        torch.distributed.broadcast_object_list(seeds, src=0, device=place)
    # Only now, so that a bad seed on one rank leaves no other waiting.
    wrapping(seed or 0, "seed")
    wrapping(seeds[0], "rank 0's seed")
    return int(seeds[0])


def _flags(dataset: Any) -> Array:
    if not hasattr(dataset, "flag"):
        kind = type(dataset).__name__
        raise ArgumentError(f"dataset ({kind}) has no `flag`, the array of each sample's group")
    return dataset.flag


class _OverDataset(_TorchSampler):
    """The attributes that both of the originals have."""

    def _describe(self, dataset: Any, seed: int) -> None:
        self.dataset = dataset
        self.flag = dataset.flag
        self.seed = seed

    @property
    def num_replicas(self: Any) -> int:
        """The number of ranks."""
        return int(self.world_size)

    @property
    def group_sizes(self) -> Array:
        """The number of samples in each group."""
        return np.bincount(self.flag)


class DistributedGroupSampler(GroupSampler, _OverDataset):
    """MMDetection's sampler, index for index: a `GroupSampler` over `dataset.flag`."""

    def __init__(
        self,
        dataset: Any,
        samples_per_gpu: int = 1,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int | None = 0,
    ) -> None:
        seed = 0 if seed is None else seed
        flags = _flags(dataset)
        super().__init__(
            flags, samples_per_gpu, world_size=num_replicas, rank=rank, seed=seed, order="reference"
        )
        self._describe(dataset, seed)
        self.samples_per_gpu = self.batch_size
        self._reshuffles = False  # the original repeats its epoch until it is given another

    @property
    def num_samples(self) -> int:
        """This rank's samples in an epoch, padding included."""
        return self._length

    @property
    def total_size(self) -> int:
        """The samples of all ranks in an epoch, padding included."""
        return self._length * self.world_size

    @property
    def epoch(self) -> int:
        """The present epoch. Assigning to it is as `set_epoch`."""
        return super().epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        GroupSampler.set_epoch(self, epoch)


class _SizedBatches(Batches):
    sampler: "InfiniteGroupEachSampleInBatchSampler"

    def __len__(self) -> int:
        return len(self.sampler)


class InfiniteGroupEachSampleInBatchSampler(SequenceSampler, _OverDataset):
    """StreamPETR's sampler, index for index: a `SequenceSampler` over `dataset.flag`.

    Making one is collective: all ranks take the order of the scenes from rank 0's seed.
    """

    def __init__(
        self,
        dataset: Any,
        samples_per_gpu: int = 1,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int | None = 0,
        seq_split_num: int = 2,
        warmup_split_num: int = 10,
        num_iters_to_seq: float = 4000,
    ) -> None:
        shared = sync_random_seed(seed)
        super().__init__(
            _flags(dataset),
            samples_per_gpu,
            world_size=num_replicas,
            rank=rank,
            seed=shared,
            order="reference",
            pieces=seq_split_num,
            warmup_pieces=integer(warmup_split_num, "warmup_split_num") + 1,
            warmup_steps=math.ceil(min(max(num_iters_to_seq, 0), 2**62)),
        )
        if seed is not None and seed != shared:
            self._options["cut_seed_offset"] = (int(seed) - shared) % 2**64
            self._handle = self._create(self._input, self._world, self._order)
        self._describe(dataset, shared)
        self.size = len(dataset)
        self.seq_split_num = seq_split_num
        self.warmup_split_num = warmup_split_num
        self.num_iters_to_seq = num_iters_to_seq

    @property
    def global_batch_size(self) -> int:
        """The samples of all ranks in one step."""
        return self.batch_size * self.world_size

    def _as_batch_sampler(self) -> Batches:
        return _SizedBatches(self)

    def __len__(self) -> int:
        """The data set's size, although the batches never end."""
        return self.size

    def set_epoch(self, epoch: int) -> None:
        """Changes no batch."""
        self.epoch = epoch
