"""For PyTorch Geometric: a `NeighborLoader` that needs no pyg-lib, and a `FeatureStore`.

The feature store keeps a table, local or partitioned, for each pair of a type and an attribute. A
batch starts the fetches from all its partitioned tables, gathers from the local ones meanwhile, and
then waits.

The loader joins three parts. `_pyg_options` reads PyG's arguments, `_loader_neighbors` runs the
passes, and `_pyg_batches` knows which attributes there are, and makes PyG's objects of them.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch_geometric.data

from . import _arrays, _cuda, _pyg_options, _store
from ._arrays import Array
from ._errors import ArgumentError, DTypeError, IdError
from ._graph import Graph
from ._loader import Settings
from ._loader_neighbors import Attribute, NeighborBatch, NeighborPasses, Sampling
from ._partitioned import TIMEOUT, PartitionedStore
from ._partitioned_books import Name
from ._pyg_batches import BatchMaker, DataBatches, StoreBatches, is_of_edges
from ._table import Table
from ._tensor import UnifiedTensor

__all__ = ["FeatureStore", "NeighborLoader"]

# A node type, an edge type or None, and then the attribute's name.
_Key: TypeAlias = tuple[Name | None, str]
_UNSET = torch_geometric.data.TensorAttr().index


class _Attr(torch_geometric.data.TensorAttr):  # type: ignore[misc]
    def is_set(self, key: str) -> bool:
        # PyG compares with `!=`, which a NumPy index answers with an array.
        return getattr(self, key) is not _UNSET


class _ListedAttr(_Attr):
    """One from `get_all_tensor_attrs`, which is where a loader gets its own."""


class _Partitioned(NamedTuple):
    parts: PartitionedStore
    name: Name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts.shape(self.name)


class FeatureStore(torch_geometric.data.FeatureStore):  # type: ignore[misc]
    """The features of a graph, for PyG's loaders.

    `tables` is a `PartitionedStore`, or `{name: table}`. A table is a `rowfeed.FeatureStore`, what
    one is made from, or a pair of a `PartitionedStore` and the name of one of its tables. A name is
    an attribute such as `"x"`, or in a heterogeneous graph a tuple such as `("paper", "x")` or
    `("paper", "cites", "paper", "weight")`. An edge type alone stands for its `edge_attr`.

    Rows go to `device`, a GPU or "cpu", and by default where the table sends them. In a loader's
    worker they always go to the host.
    """

    def __init__(
        self, tables: Mapping[Any, Any] | PartitionedStore | None = None, *, device: Any = None
    ) -> None:
        super().__init__(_Attr)
        _cuda.ordinal(device)
        self._device = device
        self._tables: dict[_Key, Table | _Partitioned] = {}
        if isinstance(tables, PartitionedStore):
            tables = {name: (tables, name) for name in tables.names}
        if not isinstance(tables, Mapping | None):
            kind = type(tables).__name__
            raise DTypeError(f"tables is a {kind}, but must be a PartitionedStore or a dict")
        for name, table in (tables or {}).items():
            if (key := _key(name)) in self._tables:
                raise ArgumentError(f"two tables are named {key}; rename one")
            self._tables[key] = _source(table)

    def get_all_tensor_attrs(self) -> list[Any]:
        """New objects each time, since PyG's loaders write each batch's index into them."""
        return [_ListedAttr(*key) for key in self._tables]

    def _put_tensor(self, tensor: Any, attr: Any) -> bool:
        if _is_whole(index := attr.index):
            table = _source(tensor)
        elif isinstance(index, (int, slice)):
            raise ArgumentError(f"index is {index}, but must be None or the id of each row")
        else:
            table = _store.FeatureStore(tensor, ids=index)
            self._ensure_none_is_lost(attr, table)
        self._tables[attr.group_name, attr.attr_name] = table
        return True

    def _ensure_none_is_lost(self, attr: Any, new: _store.FeatureStore) -> None:
        """Fails if a table that is about to be replaced has an id that `new` lacks."""
        key = attr.group_name, attr.attr_name
        if (old := self._tables.get(key)) is None:
            return
        ids = old.ids if isinstance(old, _store.FeatureStore) else np.arange(old.shape[0])
        if len(lost := np.setdiff1d(ids, new.ids, assume_unique=True)):
            raise ArgumentError(
                f"rows cannot be updated, and table {key} would lose {len(lost)} ids that index "
                f"lacks, such as {lost[0]}; put all its rows, or remove it first"
            )

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """Replaces a whole table. Tables are immutable, so the index must be None or `:`."""
        attr = _Attr.cast(*args, **kwargs)
        if not _is_whole(attr.index):
            # PyG's own would drop every other row.
            raise ArgumentError("rows cannot be updated; replace the whole table, with index=None")
        return bool(self.put_tensor(tensor, attr))

    def _remove_tensor(self, attr: Any) -> bool:
        return self._tables.pop((attr.group_name, attr.attr_name), None) is not None

    def _get_tensor_size(self, attr: Any) -> tuple[int, ...] | None:
        if (table := self._tables.get((attr.group_name, attr.attr_name))) is None:
            return None
        if attr.index is None:
            return table.shape
        return _arrays.integers(_ids(attr.index, table), "index").shape + table.shape[1:]

    def _get_tensor(self, attr: Any) -> Array:
        return self._multi_get_tensor([attr])[0]

    def multi_get_tensor(self, attrs: list[Any], convert_type: bool = False) -> list[Array]:
        """For a homogeneous graph, PyG's loaders ask for every table by node. Tables of edges then
        give None, which leaves them out of the batch, as they are in a heterogeneous one."""
        from_loader = len(attrs) == len(self._tables) and all(
            isinstance(attr, _ListedAttr) and attr.index is attrs[0].index for attr in attrs
        )
        by_node = from_loader and attrs and not _is_whole(attrs[0].index)
        of_edges = [is_of_edges(attr.group_name, attr.attr_name) for attr in attrs]
        wanted = [i for i in range(len(attrs)) if not (by_node and of_edges[i])]
        rows = super().multi_get_tensor([attrs[i] for i in wanted], convert_type)
        found = dict(zip(wanted, rows, strict=True))
        return [found.get(i) for i in range(len(attrs))]

    def _multi_get_tensor(self, attrs: list[Any]) -> list[Array]:
        """Sends every fetch before it reads a local table or waits, so a batch takes one round."""
        device = self._device if torch.utils.data.get_worker_info() is None else "cpu"
        tables = [self._table(attr) for attr in attrs]
        ids = [_ids(attr.index, table) for attr, table in zip(attrs, tables, strict=True)]
        fetches: dict[int, Future[Array]] = {
            i: table.parts.fetch(table.name, ids[i], device=device)
            for i, table in enumerate(tables)
            if isinstance(table, _Partitioned)
        }
        rows = {
            i: table.gather(ids[i], device=device)
            for i, table in enumerate(tables)
            if isinstance(table, Table)
        }
        return [rows[i] if i in rows else fetches[i].result() for i in range(len(attrs))]

    def _table(self, attr: Any) -> Table | _Partitioned:
        if (key := (attr.group_name, attr.attr_name)) not in self._tables:
            raise IdError(f"there is no table {key}; the tables are {list(self._tables)}")
        return self._tables[key]

    def _for_loader(self) -> dict[Attribute, Any]:
        """The tables, as a `rowfeed.Loader` takes them."""
        return {Attribute(is_of_edges(*key), *key): table for key, table in self._tables.items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self._tables)})"


class NeighborLoader:
    """Yields the batches of PyG's `NeighborLoader`. Its own threads sample each neighbourhood and
    gather its features while the loop trains on earlier batches.

    `data` is a `Data`, a `HeteroData`, a `rowfeed.Graph`, or `(features, graph)`. There `features`
    is a `FeatureStore` of this module, what one is made from, or one table, which is then `x`.

    `num_neighbors` has the fanout of each hop, or is a dict of those by edge type. `input_nodes`
    has the seed nodes or a mask of them, and by default all. With types it is a node type, or
    `(type, nodes)`.

    - `sampler`, `batch_sampler`: one of rowfeed's samplers, or one of PyTorch's. It gives positions
      in `input_nodes`. Without one, each process gets all the input nodes.
    - `seed`: decides the shuffle and the neighbours. By default it is that of rowfeed's sampler, or
      else is drawn from `generator` or from PyTorch's own.
    - `replace`, `drop_last`, `transform`: as in PyG. `num_workers` is the same as `ahead`.
    - `ahead`, `device`, `max_sms`, `timeout`: as for `rowfeed.Loader`.
    - `dtype`, `missing`: as for `gather`. Each is a dict by attribute, such as `{"x": "float32"}`.

    Each batch of each pass gets other neighbours. An option of PyG's that would change the batches
    in any other way raises ValueError.
    """

    graph: Graph
    """The graph that it samples."""

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        sampler: Any = None,
        batch_sampler: Any = None,
        drop_last: bool = False,
        replace: bool = False,
        transform: Callable[[Any], Any] | None = None,
        seed: int | None = None,
        generator: Any = None,
        ahead: int | None = None,
        num_workers: int = 0,
        dtype: Mapping[str, Any] | None = None,
        missing: Mapping[str, float] | None = None,
        device: Any = None,
        max_sms: int | None = None,
        timeout: float | None = TIMEOUT,
        **pyg_options: Any,
    ) -> None:
        _pyg_options.refuse_unsupported(pyg_options)
        self.data = data
        self._maker, own_device = _batch_maker(data)
        self.graph = self._maker.graph
        types = self.graph._types
        self._inputs = _pyg_options.InputNodes.of(input_nodes, types)
        fanouts = types.fanout_array(_pyg_options.fanouts(num_neighbors, types), "num_neighbors")
        sampling = Sampling(self.graph, self._inputs.type, self._inputs.nodes, fanouts, replace)
        batches = _pyg_options.batches(
            len(self._inputs.nodes),
            batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            sampler=sampler,
            batch_sampler=batch_sampler,
        )
        seed = _pyg_options.seed(seed, generator, batch_sampler if sampler is None else sampler)
        self._passes = NeighborPasses(sampling, batches, seed)
        self._transform = transform
        self._device = own_device if device is None else device
        self._by_attribute = {"dtype": dtype, "missing": missing}
        self._loader_options: dict[str, Any] = {
            "ahead": (num_workers or 2) if ahead is None else ahead,
            "device": "cpu" if self._device is None else self._device,
            "max_sms": max_sms,
            "timeout": timeout,
        }
        self._settings()  # raises now what the first pass would

    def _settings(self) -> Settings:
        attributes = self._maker.tables()
        options: dict[str, Any] = {
            name: _pyg_options.for_each_table(name, values, attributes)
            for name, values in self._by_attribute.items()
        }
        tables: dict[Any, Any] = {"input_id": UnifiedTensor(self._inputs.ids)}
        tables.update(attributes)
        return Settings.of(tables, **options, **self._loader_options)

    def __iter__(self) -> Iterator[Any]:
        """A pass over the input nodes."""
        return map(self._finish, self._passes.run(self._settings()))

    def _finish(self, found: NeighborBatch) -> Any:
        batch = self._maker.batch(found.sample, found.rows)
        seeds = batch if self._inputs.type is None else batch[self._inputs.type]
        seeds.input_id = found.rows["input_id"]
        seeds.batch_size = len(seeds.input_id)
        if isinstance(found.ids, tuple):
            _, seeds.marks = found.ids
        if self._device is not None:
            batch = batch.to(self._device)
        return batch if self._transform is None else self._transform(batch)

    @property
    def dataset(self) -> range:
        """The positions in `input_nodes`, so that `len(loader.dataset)` counts them as in PyG."""
        return range(len(self._inputs.nodes))

    def __len__(self) -> int:
        """The batches in an epoch. It raises TypeError if the sampler has no length."""
        return self._passes.source.length()

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order and the neighbours of the next pass. A place restored in that epoch is
        kept. Without this call, each pass is a new epoch."""
        self._passes.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The state after the batches that the loop has received, with the seed."""
        return self._passes.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved place, with the neighbours that were due."""
        self._passes.load_state_dict(state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.graph})"


def _batch_maker(data: Any) -> tuple[BatchMaker, Any]:
    """What makes the batches of a loader's `data`, and the device that its feature store names."""
    match data:
        case torch_geometric.data.Data() | torch_geometric.data.HeteroData():
            return DataBatches(data), None
        case Graph():
            return StoreBatches(data, dict), None
        case (features, Graph() as graph) | (Graph() as graph, features):
            if not isinstance(features, FeatureStore):
                is_many = isinstance(features, Mapping | PartitionedStore)
                features = FeatureStore(features if is_many else {"x": features})
            return StoreBatches(graph, features._for_loader), features._device
    kind = (
        tuple(type(part).__name__ for part in data) if type(data) is tuple else type(data).__name__
    )
    raise DTypeError(
        f"data is a {kind}, but must be a Data, a HeteroData, or a pair of features and a "
        "rowfeed.Graph"
    )


def _key(name: object) -> _Key:
    match name:
        case str():
            return None, name
        case (str() | None as group, str(attribute)):
            return group, attribute
        case (str(source), str(relation), str(target)):
            return (source, relation, target), "edge_attr"
        case (str(source), str(relation), str(target), str(attribute)) | (
            (str(source), str(relation), str(target)),
            str(attribute),
        ):
            return (source, relation, target), attribute
    raise ArgumentError(
        f"a table is named {name!r}; use an attribute such as 'x', or a node or edge type and then "
        "an attribute, such as ('paper', 'x')"
    )


def _source(table: Any) -> Table | _Partitioned:
    match table:
        case Table():
            return table
        case PartitionedStore():
            raise DTypeError("a table is a whole PartitionedStore; pass (parts, the table's name)")
        case (PartitionedStore() as parts, name):
            parts.shape(name)  # raises for a name that it lacks
            return _Partitioned(parts, name)
    return _store.FeatureStore(table)


def _is_whole(index: Any) -> bool:
    return index is None or (isinstance(index, slice) and index == slice(None))


def _ids(index: Any, table: Table | _Partitioned) -> Array:
    """Any of PyG's forms of index as an array. None and slices count ids from 0."""
    if index is None or isinstance(index, slice):
        ids = range(table.shape[0])[index or slice(None)]
        return ids.start + ids.step * torch.arange(len(ids))
    if isinstance(index, (int, list, tuple, range)):
        return torch.as_tensor(index, dtype=torch.int64 if index in ([], (), range(0)) else None)
    return index
