"""PyG's `Data` and `HeteroData`, as a loader's input and as its batches.

A `BatchMaker` names the tables that the loader's threads look up, and joins their rows and the
sample into a batch. `StoreBatches` has a graph and tables that are given. `DataBatches` makes them
from a PyG object, and selects the attributes that no table can hold as PyG would.
"""

import abc
import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader.utils import index_select

from . import _dtypes
from ._errors import ArgumentError
from ._graph import Graph
from ._graph_sample import GraphSample
from ._library import ffi
from ._loader_neighbors import Attribute
from ._store import FeatureStore, has_ids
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

    def _check_table(self, key: Attribute, table: Any) -> None:
        if isinstance(table, Table) and table._has_string_ids:
            raise ArgumentError(
                f"table '{key}' has string ids, but a graph's nodes and edges are numbers; "
                "pass UnifiedTensor(store) to go by row number"
            )
        graph = self.graph
        by_node = key.type is None and not key.of_edges
        if by_node and table.shape[0] == graph.num_edges != graph.num_nodes:
            raise ArgumentError(
                f"table '{key}' has a row for each of the {graph.num_edges} edges, but its name is "
                f"one for nodes; name it 'edge_{key.name}'"
            )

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
            self._check_table(key, table)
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


# By the `id` of the tensor, so that the loaders for training and for testing share one copy.
_COPIES: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()


def _is_in_a_file(tensor: Any) -> bool:
    """Whether it is mapped from a file, and so may be larger than memory."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, *_, name = line.split(maxsplit=5)
            start, end = (int(address, 16) for address in span.split(b"-"))
            if start <= tensor.data_ptr() < end:
                return name.startswith(b"/") and not name.startswith((b"/dev/", b"/memfd:"))
    return False


def _is_copy_of(table: Table, tensor: Any) -> bool:
    """Compares every byte, since PyTorch does not count a write through `.data` or NumPy."""
    rows = np.asarray(table)
    if rows.shape != tensor.shape or f"torch.{rows.dtype.name}" != str(tensor.dtype):
        return False
    values = tensor.resolve_conj().resolve_neg().contiguous()
    ours = ffi.buffer(ffi.cast("char *", rows.ctypes.data), rows.nbytes)
    theirs = ffi.buffer(ffi.cast("char *", values.data_ptr()), rows.nbytes)
    return bool(ours == theirs)


class DataBatches(BatchMaker):
    def __init__(self, data: Any) -> None:
        self._data = data
        self.graph = _graph_of(data)
        self._copies: dict[Attribute, Table] = {}
        self._others: list[Attribute] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copies": {}}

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
                self._check_table(key, value)
                tables[key] = value
            elif not _fits_a_table(value) or self._axis(key, value) != 0:
                others.append(key)
            elif isinstance(value, np.ndarray):
                tables[key] = UnifiedTensor([value])
            elif value.nbytes > 1 << 20 and _is_in_a_file(value):
                others.append(key)
            else:
                tables[key] = self._copy_of(key, value)
        self._others = others
        return tables

    def _copy_of(self, key: Attribute, tensor: Any) -> Table:
        """PyTorch can move a tensor under the loader's threads, so they read a copy. That is made
        again when the tensor has been replaced or written to."""
        table = _COPIES.get(id(tensor))
        if table is None or not _is_copy_of(table, tensor):
            table = UnifiedTensor([tensor], copy=True)
            _COPIES[id(tensor)] = table
        self._copies[key] = table
        return table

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


def _num_nodes(nodes: Any) -> Any:
    """PyG counts the rows of `x`, but not those of a table, so it would miss the last nodes if they
    have no edges. A table with ids of its own does not say how many nodes there are."""
    x = nodes.x if "x" in nodes else None
    is_keyed = isinstance(x, FeatureStore) and has_ids(x._handle)
    if isinstance(x, Table) and not is_keyed and "num_nodes" not in nodes:
        return len(x)
    return nodes.num_nodes


def _graph_of(data: Any) -> Graph:
    for store in data.edge_stores:
        if "edge_index" not in store:
            where = "data" if isinstance(data, Data) else f"data[{store._key}]"
            raise ArgumentError(
                f"{where} has no edge_index, which the loader needs; adj_t is not read"
            )
    if isinstance(data, Data):
        return Graph(data.edge_index, _num_nodes(data))
    edges = {edge_type: data[edge_type].edge_index for edge_type in data.edge_types}
    sizes = {node_type: _num_nodes(data[node_type]) for node_type in data.node_types}
    return Graph(edges, {node_type: size for node_type, size in sizes.items() if size is not None})
