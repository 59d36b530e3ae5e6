"""PyG's `Data` and `HeteroData`, as a loader's input and as its batches.

A `BatchMaker` names the tables that the loader's threads look up, and joins their rows and the
sample into a batch. `StoreBatches` has a graph and tables that are given. `DataBatches` makes them
from a PyG object, and selects the attributes that no table can hold as PyG would.
"""

import abc
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader.utils import index_select

from . import _dtypes
from ._errors import ArgumentError
from ._graph import Graph
from ._graph_sample import GraphSample
from ._loader_neighbors import Attribute
from ._table import Table
from ._tensor import UnifiedTensor


def _store(data: Any, type_name: Any) -> Any:
    """Where a PyG object keeps the attributes of one node or edge type."""
    return data._store if type_name is None else data[type_name]


def _part(field: Any, type_name: Any) -> Any:
    """What a field of a sample has for one type."""
    return field if type_name is None else field[type_name]


class BatchMaker(abc.ABC):
    graph: Graph

    @abc.abstractmethod
    def tables(self) -> dict[Attribute, Any]:
        """The tables for a pass that starts now."""

    @abc.abstractmethod
    def _start_batch(self, sample: GraphSample) -> Any:
        """A PyG object with all that is neither a table's rows nor a field of the sample."""

    def batch(self, sample: GraphSample, rows: Mapping[Any, Any]) -> Any:
        batch = self._start_batch(sample)
        for key, values in rows.items():
            if isinstance(key, Attribute):
                _store(batch, key.type)[key.name] = values
        # As in PyG, ids that the data brings are kept.
        for node_type in self.graph._types.num_nodes:
            nodes = _store(batch, node_type)
            nodes.setdefault("n_id", _part(sample.nodes, node_type))
            nodes.num_sampled_nodes = _part(sample.nodes_per_hop, node_type)
        for edge_type in self.graph._types.num_edges:
            edges = _store(batch, edge_type)
            edge_index = _part(sample.edge_index, edge_type)
            device = edges.get("edge_index", edge_index).device
            edges.edge_index = edge_index.to(device)
            edges.setdefault("e_id", _part(sample.edge_ids, edge_type))
            edges.num_sampled_edges = _part(sample.edges_per_hop, edge_type)
        return batch


class StoreBatches(BatchMaker):
    def __init__(self, graph: Graph, tables: Callable[[], dict[Attribute, Any]]) -> None:
        self.graph = graph
        self._tables = tables

    def tables(self) -> dict[Attribute, Any]:
        tables = self._tables()
        types = self.graph._types
        for key, table in tables.items():
            if isinstance(table, Table) and table._has_string_ids:
                raise ArgumentError(
                    f"table '{key}' has string ids, but a graph's nodes and edges are numbers; "
                    "pass UnifiedTensor(store) to go by row number"
                )
            try:
                (types.edge_number if key.of_edges else types.node_number)(key.type)
            except ArgumentError as error:
                raise ArgumentError(f"table '{key}': {error}") from None
        return tables

    def _start_batch(self, sample: GraphSample) -> Any:
        batch = HeteroData() if self.graph._types.are_named else Data()
        for node_type in self.graph._types.num_nodes:
            _store(batch, node_type).num_nodes = len(_part(sample.nodes, node_type))
        return batch


class _Copy(NamedTuple):
    """A table, and the state of the tensor that it was copied from."""

    tensor: Any
    version: int | None
    table: Table


class DataBatches(BatchMaker):
    def __init__(self, data: Any) -> None:
        self._data = data
        self.graph = _graph_of(data)
        self._copies: dict[Attribute, _Copy] = {}
        self._others: list[Attribute] = []

    def _attributes(self) -> Iterator[tuple[Attribute, Any]]:
        """Those that have a value for each node or each edge. PyG tells them by their sizes."""
        types = self.graph._types
        for store in self._data.stores:
            type_name = store._key
            if type_name not in types.num_nodes and type_name not in types.num_edges:
                continue
            for name, value in store.items():
                if name in ("edge_index", "num_nodes"):
                    continue
                if isinstance(value, Table):
                    of_edges = is_of_edges(type_name, name)
                    yield Attribute(of_edges, type_name, name), value
                elif store.is_node_attr(name):
                    yield Attribute(False, type_name, name), value
                elif store.is_edge_attr(name):
                    yield Attribute(True, type_name, name), value

    def _axis(self, key: Attribute, value: Any) -> Any:
        return self._data.__cat_dim__(key.name, value, _store(self._data, key.type))

    def tables(self) -> dict[Attribute, Any]:
        tables = {}
        others = []
        for key, value in self._attributes():
            if isinstance(value, Table):
                tables[key] = value
            elif not _fits_a_table(value) or self._axis(key, value) != 0:
                others.append(key)
            elif isinstance(value, np.ndarray):
                tables[key] = UnifiedTensor([value])
            else:
                tables[key] = self._copy_of(key, value)
        self._others = others
        return tables

    def _copy_of(self, key: Attribute, tensor: Any) -> Table:
        """PyTorch can move a tensor under the loader's threads, so they read a copy. That is made
        again when the tensor has been replaced or written to."""
        version = None if tensor.is_inference() else tensor._version
        known = self._copies.get(key)
        if known is None or known.tensor is not tensor or known.version != version:
            known = _Copy(tensor, version, UnifiedTensor([tensor], copy=True))
            self._copies[key] = known
        return known.table

    def _start_batch(self, sample: GraphSample) -> Any:
        batch = copy.copy(self._data)
        for node_type in self.graph._types.num_nodes:
            if "num_nodes" in (nodes := _store(batch, node_type)):
                nodes.num_nodes = len(_part(sample.nodes, node_type))
        for key in self._others:
            store = _store(batch, key.type)
            value = store[key.name]
            index = _part(sample.edge_ids if key.of_edges else sample.nodes, key.type)
            if isinstance(value, list | tuple):
                store[key.name] = [value[position] for position in index.tolist()]
            elif isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
                store[key.name] = value.take(index.numpy(), self._axis(key, value))
            else:
                index = index.to(getattr(value, "device", "cpu"))
                store[key.name] = index_select(value, index, self._axis(key, value))
        return batch


def is_of_edges(type_name: Any, name: str) -> bool:
    """Without a type, the name tells, as it does to PyG: `edge_attr`, `edge_weight`."""
    return "edge" in name.split("_") if type_name is None else isinstance(type_name, tuple)


def _fits_a_table(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return _dtypes.is_known(value.dtype.name)
    if type(value) is not torch.Tensor or value.requires_grad or value.is_nested:
        return False
    is_dense = value.is_cpu and value.layout is torch.strided
    return bool(is_dense and _dtypes.is_known(str(value.dtype).removeprefix("torch.")))


def _graph_of(data: Any) -> Graph:
    for store in data.edge_stores:
        if "edge_index" not in store:
            where = "data" if isinstance(data, Data) else f"data[{store._key}]"
            raise ArgumentError(
                f"{where} has no edge_index, which the loader needs; adj_t is not read"
            )
    if isinstance(data, Data):
        return Graph(data.edge_index, data.num_nodes)
    edges = {edge_type: data[edge_type].edge_index for edge_type in data.edge_types}
    sizes = {node_type: data[node_type].num_nodes for node_type in data.node_types}
    return Graph(edges, {node_type: size for node_type, size in sizes.items() if size is not None})
