"""GraphLearn's `Feature`, over a `FeatureStore`."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _cuda
from ._arrays import Array
from ._errors import DTypeError
from ._store import FeatureStore


@dataclasses.dataclass
class DeviceGroup:
    """GPUs that can read each other, and hold one copy of a `Feature`'s GPU part between them.

    `device_list` has the GPUs, and `group_id` is the caller's number for the group.
    """

    group_id: int
    device_list: Sequence[Any]

    @property
    def size(self) -> int:
        """The number of GPUs."""
        return len(self.device_list)


def id_tensor(ids: Array, name: str = "ids") -> Array:
    import torch

    if isinstance(ids, torch.Tensor):
        return ids
    if isinstance(ids, np.ndarray):
        ids = ids.copy()  # PyTorch takes no reversed array, and warns of a read-only one
    try:
        return torch.as_tensor(ids)
    except (RuntimeError, TypeError):
        message = f"{name} is a {type(ids).__name__}, but must be integers, such as torch.arange's"
        raise DTypeError(message) from None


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
        ids = id_tensor(ids)
        return self.store.gather(ids.to(gpu) if ids.is_cuda else ids, device=gpu)

    def cpu_get(self, ids: Array) -> Array:
        """The rows of `ids` as a tensor on the host."""
        ids = id_tensor(ids).cpu()
        return self.store.gather(ids, device="cpu") if self.with_gpu else self.store[ids]

    __iter__ = None

    @property
    def shape(self) -> Any:
        """The number of rows, then the shape of one, as a `torch.Size`."""
        import torch

        return torch.Size(self.store.shape)

    def size(self, dim: int | None = None) -> Any:
        """The length of that axis, or without `dim` the whole shape."""
        return self.shape if dim is None else self.shape[dim]

    @property
    def dtype(self) -> Any:
        """The type of the elements, as a PyTorch dtype."""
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
