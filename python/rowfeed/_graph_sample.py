"""A sampled neighbourhood, as arrays over the memory of a `rowfeed_graph_sample`."""

import dataclasses
import math
from typing import Any

from . import _arrays, _dtypes
from ._arrays import Array
from ._graph_types import GraphTypes
from ._library import CData, ffi, lib, result


@dataclasses.dataclass(frozen=True, eq=False)
class GraphSample:
    """What `Graph.sample` gives, in the layout of PyTorch Geometric.

    The arrays are int64, on the host. If the graph has types, each field is a dict with all of its
    node types, or all of its edge types.
    """

    nodes: Any
    """The nodes' numbers in the graph: the seeds, and then the others as they were reached."""

    edge_index: Any
    """`[2, edges]`: the sources and then the targets, as positions in `nodes`, hop after hop."""

    edge_ids: Any
    """Each edge's column in the `edge_index` that the graph was made from."""

    nodes_per_hop: Any
    """A list: how many of the nodes are seeds, and then how many each hop has added."""

    edges_per_hop: Any
    """A list: how many edges each hop has drawn."""


def read_sample(sample: CData, types: GraphTypes, torch: bool) -> GraphSample:
    def array(data: CData, *shape: int) -> Array:
        size = math.prod(shape) * _dtypes.size("int64")
        if size == 0:
            return _arrays.empty(shape, "int64", torch)
        return _arrays.over(data, size, sample, shape, "int64", torch)

    nodes = {}
    nodes_per_hop = {}
    for number, node_type in enumerate(types.num_nodes):
        found = result("sampled_nodes", lib.rowfeed_graph_sample_get_nodes, sample, number)
        # A copy, so that a program which keeps the nodes does not keep the edges too.
        nodes[node_type] = _arrays.empty((found.count,), "int64", torch)
        if found.count:
            copy = nodes[node_type].numpy() if torch else nodes[node_type]
            ffi.memmove(copy, found.nodes, copy.nbytes)
        nodes_per_hop[node_type] = ffi.unpack(found.nodes_per_hop, found.hops + 1)
    edge_index = {}
    edge_ids = {}
    edges_per_hop = {}
    for number, edge_type in enumerate(types.num_edges):
        found = result("sampled_edges", lib.rowfeed_graph_sample_get_edges, sample, number)
        edge_index[edge_type] = array(found.edge_index, 2, found.count)
        edge_ids[edge_type] = array(found.edge_ids, found.count)
        edges_per_hop[edge_type] = ffi.unpack(found.edges_per_hop, found.hops)
    return GraphSample(
        nodes=types.for_caller(nodes),
        edge_index=types.for_caller(edge_index),
        edge_ids=types.for_caller(edge_ids),
        nodes_per_hop=types.for_caller(nodes_per_hop),
        edges_per_hop=types.for_caller(edges_per_hop),
    )
