"""GraphLearn's `Feature` and the MMDetection and StreamPETR samplers, under their own names and
arguments, so that a program changes only its import. docs/migrating.md lists the differences."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _cuda
from ._arrays import Array
from ._errors import ArgumentError, DTypeError
from ._library import integer
from ._sampler import Batches, process_group_world, wrapping
from ._sampler_group import GroupSampler
from ._sampler_sequence import SequenceSampler
from ._store import FeatureStore

__all__ = [
    "DeviceGroup",
    "DistributedGroupSampler",
    "Feature",
    "InfiniteGroupEachSampleInBatchSampler",
    "sync_random_seed",
]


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
        return int(self.world_size)

    @property
    def group_sizes(self) -> Array:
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
        return self._length

    @property
    def total_size(self) -> int:
        return self._length * self.world_size

    @property
    def epoch(self) -> int:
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
            self._handle = self._create(self._flags, self._world, self._order)
        self._describe(dataset, shared)
        self.size = len(dataset)
        self.seq_split_num = seq_split_num
        self.warmup_split_num = warmup_split_num
        self.num_iters_to_seq = num_iters_to_seq

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size

    def _as_batch_sampler(self) -> Batches:
        return _SizedBatches(self)

    def __len__(self) -> int:
        """The data set's size, although the batches never end."""
        return self.size

    def set_epoch(self, epoch: int) -> None:
        """Changes no batch."""
        self.epoch = epoch


@dataclasses.dataclass
class DeviceGroup:
    """GPUs that can read each other, and hold one copy of a `Feature`'s GPU part between them."""

    group_id: int
    device_list: Sequence[Any]

    @property
    def size(self) -> int:
        return len(self.device_list)


def _id_tensor(ids: Array) -> Array:
    import torch

    if isinstance(ids, torch.Tensor):
        return ids
    if isinstance(ids, np.ndarray):
        ids = ids.copy()  # PyTorch takes no reversed array, and warns of a read-only one
    try:
        return torch.as_tensor(ids)
    except (RuntimeError, TypeError):
        kind = type(ids).__name__
        raise DTypeError(f"ids is a {kind}, but must be integers, such as torch.arange's") from None


class Feature:
    """GraphLearn's feature table, over a `FeatureStore`, which is its `store`. It needs PyTorch.

    The first `split_ratio` of the rows are kept on each of the device groups, by default on each
    GPU, or under torchrun on `device` alone. Lookups go to `device`, by default the current GPU at
    the first of them. They stay on the host if `with_gpu` is false, or if there is no GPU and no
    argument asks for one.
    """

    def __init__(
        self,
        feature_tensor: Array,
        id2index: Array = None,
        split_ratio: float = 0.0,
        device_group_list: Sequence[DeviceGroup] | None = None,
        device: Any = None,
        with_gpu: bool = True,
        dtype: Any = None,
    ) -> None:
        import torch

        rows = feature_tensor
        if dtype is not None or isinstance(rows, (list, tuple)):
            rows = torch.as_tensor(rows, dtype=dtype)
        if id2index is not None:
            id2index = torch.as_tensor(id2index, dtype=torch.int64)
        asked = split_ratio or _cuda.ordinal(device) is not None
        on_gpu = with_gpu and str(device) != "cpu" and (asked or torch.cuda.is_available())
        tiers: dict[str, Any] = {}
        if on_gpu:
            each_gpu = [DeviceGroup(gpu, [gpu]) for gpu in range(torch.cuda.device_count())]
            device = _cuda.ordinal("cuda" if device is None else device)
            tiers = {"split_ratio": split_ratio, "device": device}
            # Under torchrun each rank makes a store, which by default fills only that rank's GPU.
            one_of_several = os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"
            if split_ratio and (device_group_list or not one_of_several):
                tiers["device_groups"] = [g.device_list for g in device_group_list or each_gpu]
        store = FeatureStore(rows, id2index=id2index, **tiers)
        self._adopt(store, float(split_ratio), device_group_list, bool(on_gpu))
        self.device = device

    def _adopt(self, store: FeatureStore, ratio: float, groups: Any, with_gpu: bool) -> None:
        self.store = store
        self.split_ratio = ratio
        self.device_group_list = groups
        self.with_gpu = with_gpu
        self.device = None

    def __getitem__(self, ids: Array) -> Array:
        """The rows of `ids` as a tensor, on the GPU if this uses one."""
        if not self.with_gpu:
            return self.cpu_get(ids)
        gpu = self.device = _cuda.ordinal("cuda" if self.device is None else self.device)
        ids = _id_tensor(ids)
        return self.store.gather(ids.to(gpu) if ids.is_cuda else ids, device=gpu)

    def cpu_get(self, ids: Array) -> Array:
        """The rows of `ids` as a tensor on the host."""
        ids = _id_tensor(ids).cpu()
        return self.store.gather(ids, device="cpu") if self.with_gpu else self.store[ids]

    __iter__ = None

    @property
    def shape(self) -> Any:
        import torch

        return torch.Size(self.store.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def dtype(self) -> Any:
        import torch

        return getattr(torch, self.store.dtype.name)

    def share_ipc(self) -> tuple[Any, ...]:
        """What `from_ipc_handle` takes, in this process or in one that it is pickled to."""
        return self.store, self.split_ratio, self.device_group_list, self.with_gpu

    @classmethod
    def from_ipc_handle(cls, ipc_handle: tuple[Any, ...]) -> "Feature":
        """The same table, without a copy. Its `device` is the current GPU at its first lookup."""
        feature = cls.__new__(cls)
        feature._adopt(*ipc_handle)
        return feature

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_ipc_handle, (self.share_ipc(),)
