"""GraphLearn's `DistFeature`, over a `PartitionedStore`. Each node or edge type is one table."""

import functools
import socket
import threading
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from . import _cuda
from ._arrays import Array
from ._comm import Communicator, collective, failure, torch_world
from ._compat_feature import Feature, id_tensor
from ._errors import ArgumentError, DTypeError, IdError
from ._library import integer, lib
from ._partitioned import PartitionedStore
from ._tensor import UnifiedTensor

# The name of the table of a graph that has no types.
_ONLY_TABLE = "feature"


class DistFeature:
    """Features that are spread over the ranks of a job. Making one is collective.

    `local_feature` and `feature_pb` are one `Feature` and one tensor of each id's partition, or
    dicts of those by node or edge type. Lookups go to `device`, by default the current GPU if there
    is one. `parts` is the `PartitionedStore` behind it.

    A communicator takes the place of `rpc_router`, which is not used. The ranks are those of
    `comm`, or else of torch.distributed. `listen` is the address on which to answer them: by
    default the loopback interface if all are on one host, and otherwise every interface.
    With `local_only` there are no other ranks.
    """

    def __init__(
        self,
        num_partitions: int,
        partition_idx: int,
        local_feature: Feature | Mapping[Any, Feature],
        feature_pb: Any,
        local_only: bool = False,
        rpc_router: Any = None,
        device: Any = None,
        *,
        comm: Communicator | None = None,
        listen: str | None = None,
    ) -> None:
        import torch

        comm = None if local_only else comm or torch_world()
        with collective(comm):
            self.num_partitions = integer(num_partitions, "num_partitions")
            self.partition_idx = integer(partition_idx, "partition_idx")
            self._check_ranks(comm, local_only)
            default = "cuda" if torch.cuda.is_available() else "cpu"
            gpu = _cuda.ordinal(default if device is None else device)
            self.device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
            self.data_cls = "hetero" if isinstance(local_feature, Mapping) else "homo"
            tables = {
                name: self._table(name, feature, book)
                for name, feature, book in _by_type(local_feature, feature_pb)
            }
        self.feature_pb = feature_pb
        self._features = {name: feature for name, (feature, _) in tables.items()}
        if comm is not None and listen is None:
            listen = _default_address(comm)
        stores = {name: (feature.store, book) for name, (feature, book) in tables.items()}
        self.parts = PartitionedStore(stores, comm, partition=self.partition_idx, listen=listen)

    def _check_ranks(self, comm: Communicator | None, local_only: bool) -> None:
        if not 0 <= self.partition_idx < self.num_partitions:
            raise ArgumentError(
                f"partition_idx is {self.partition_idx}, but there are {self.num_partitions} "
                "partitions"
            )
        if not local_only and self.num_partitions > (ranks := comm.world_size if comm else 1):
            raise ArgumentError(
                f"num_partitions is {self.num_partitions}, but the number of ranks is {ranks}; set "
                "torch.distributed up first, or pass comm, or local_only=True"
            )

    def _table(self, name: Any, feature: object, book: Any) -> tuple[Feature, Array]:
        import torch

        if not isinstance(feature, Feature):
            kind = type(feature).__name__
            raise DTypeError(f"local_feature of {name!r} is a {kind}, but must be a compat.Feature")
        owners = id_tensor(book, "feature_pb").as_subclass(torch.Tensor).cpu().numpy()
        if owners.size and owners.max() >= self.num_partitions:
            raise ArgumentError(
                f"feature_pb of {name!r} names partition {owners.max()}, but there are "
                f"{self.num_partitions}"
            )
        return _without_stand_ins(feature, owners == self.partition_idx), owners

    @property
    def local_feature(self) -> Feature | dict[Any, Feature]:
        """This rank's `Feature`, or a dict of those by node or edge type."""
        return self._features if self.data_cls == "hetero" else self._features[_ONLY_TABLE]

    def _name(self, input_type: Any) -> Any:
        if self.data_cls == "homo":
            return _ONLY_TABLE
        if input_type not in self._features:
            raise IdError(f"the type is {input_type!r}, but must be one of {list(self._features)}")
        return input_type

    def local_get(self, ids: Array, input_type: Any = None) -> Array:
        """The rows of ids that this rank holds, on the host."""
        return self._features[self._name(input_type)].cpu_get(ids)

    def _fetch(self, ids: Array, input_type: Any) -> Future[Array]:
        return self.parts.fetch(self._name(input_type), id_tensor(ids), device=self.device)

    def async_get(self, ids: Array, input_type: Any = None) -> Any:
        """The rows of any ids, as a `torch.futures.Future`."""
        future = _future_type()()
        future.follow(self._fetch(ids, input_type))
        return future

    def __getitem__(self, key: Any) -> Array:
        """`feature[ids]` or `feature[type, ids]` waits for the rows."""
        input_type, ids = key if isinstance(key, tuple) and len(key) == 2 else (None, key)
        return self._fetch(ids, input_type).result()

    __iter__ = None

    def get_all2all(self, sampler_result: Any, ntype_list: Iterable[Any] = ()) -> Any:
        """Collective. `{type: rows}` for `sampler_result.node`, which is `{type: ids}`.

        A type that was not sampled gets no rows. Without types, `node` is ids and this gives rows.
        """
        try:
            nodes = sampler_result.node
            if self.data_cls == "homo":
                ids = {_ONLY_TABLE: id_tensor(nodes)}
            else:
                no_ids = np.empty(0, np.int64)
                ids = {self._name(name): id_tensor(nodes.get(name, no_ids)) for name in ntype_list}
        except BaseException as error:
            lib.rowfeed_partitioned_decline_exchange(self.parts._handle, *failure(error))
            raise
        rows = self.parts.exchange(ids, device=self.device)
        return rows[_ONLY_TABLE] if self.data_cls == "homo" else rows


def _by_type(features: Any, books: Any) -> list[tuple[Any, Any, Any]]:
    """The name, the feature and the book of each table."""
    if isinstance(features, Mapping) != isinstance(books, Mapping):
        raise DTypeError("of local_feature and feature_pb, both must be dicts by type, or neither")
    if not isinstance(features, Mapping):
        return [(_ONLY_TABLE, features, books)]
    for name in features:
        if name not in books:
            raise ArgumentError(f"feature_pb has no book for the type {name!r}")
    return [(name, feature, books[name]) for name, feature in features.items()]


def _without_stand_ins(feature: Feature, is_owned: Array) -> Feature:
    """GraphLearn's `id2index` has row 0 for every id that a partition lacks. Our stores serve all
    that they map, so such a feature is made again, with only the ids that the book gives it."""
    ids = feature.store.ids
    rows = feature.store.find(ids)
    if not (np.diff(rows) == 0).any():
        return feature
    is_kept = np.isin(ids, np.flatnonzero(is_owned))
    id2index = np.full(len(is_owned), -1, np.int64)
    id2index[ids[is_kept]] = rows[is_kept]
    tiers = feature.split_ratio, feature.device_group_list, feature.device, feature.with_gpu
    return Feature(UnifiedTensor(feature.store), id2index, *tiers)


def _default_address(comm: Communicator) -> str:
    """Collective."""
    hosts = comm.gather(np.array([zlib.crc32(socket.gethostname().encode())]))
    is_one_host = np.array([hosts is None or len(set(hosts)) == 1])
    comm.broadcast(is_one_host)
    return "127.0.0.1:0" if is_one_host[0] else "0.0.0.0:0"


@functools.cache
def _future_type() -> type:
    """It is made on first use, since `rowfeed.compat` can be imported without PyTorch."""
    import torch

    class FetchFuture(torch.futures.Future):  # type: ignore[misc]
        def follow(self, fetch: Future[Array]) -> None:
            self._fetch = fetch
            self._completing = threading.Lock()
            fetch.add_done_callback(lambda _: self._complete())

        def _complete(self) -> None:
            error = self._fetch.exception()
            if not self._completing.acquire(blocking=False):
                return
            if error is None:
                self.set_result(self._fetch.result())
            else:
                self.set_exception(error)

        def wait(self) -> Array:
            # One thread runs all callbacks. So one that waits must complete the future itself.
            self._complete()
            return super().wait()

    return FetchFuture
