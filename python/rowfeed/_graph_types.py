"""A graph's node and edge types, which Python knows by name and C by number.

A graph without types has one of each, whose name is None. Its callers give and get plain values
where those of a graph with types use dicts.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _arrays, _library
from ._arguments import checked_seed
from ._arrays import View
from ._errors import ArgumentError, DTypeError
from ._library import CData, ffi, lib, result

NodeType: TypeAlias = str | None
EdgeType: TypeAlias = tuple[str, str, str] | None

_LISTED = 8


def _name(text: CData) -> Any:
    return ffi.string(text).decode() if text else None


def _some(names: Iterable[object]) -> str:
    shown = list(map(repr, itertools.islice(names, _LISTED + 1)))
    return ", ".join(shown[:_LISTED] + ["..."] * (len(shown) > _LISTED))


class GraphTypes:
    """The types of a `rowfeed_graph`, each with its number of nodes or edges, in C's order."""

    def __init__(self, graph: CData) -> None:
        info = result("graph_info", lib.rowfeed_graph_get_info, graph)
        self.nbytes: int = info.bytes
        self.num_nodes: dict[NodeType, int] = {}
        for number in range(info.node_type_count):
            nodes = result("node_type_info", lib.rowfeed_graph_get_node_type, graph, number)
            self.num_nodes[_name(nodes.name)] = nodes.num_nodes
        self.are_named = None not in self.num_nodes
        names: list[Any] = list(self.num_nodes)
        self.num_edges: dict[EdgeType, int] = {}
        for number in range(info.edge_type_count):
            edges = result("edge_type_info", lib.rowfeed_graph_get_edge_type, graph, number)
            name = names[edges.source_type], _name(edges.relation), names[edges.target_type]
            self.num_edges[name if self.are_named else None] = edges.num_edges
        self._node_numbers = {name: number for number, name in enumerate(self.num_nodes)}
        self._edge_numbers = {name: number for number, name in enumerate(self.num_edges)}

    def for_caller(self, by_type: Mapping[Any, Any]) -> Any:
        """A dict if the graph has types, and otherwise its one value."""
        return dict(by_type) if self.are_named else by_type[None]

    def node_number(self, name: NodeType) -> int:
        return self._number(self._node_numbers, name, "node")

    def edge_number(self, name: EdgeType) -> int:
        return self._number(self._edge_numbers, name, "edge")

    def _number(self, numbers: Mapping[Any, int], name: object, kind: str) -> int:
        if name not in numbers:
            known = (
                f"its {kind} types are {_some(numbers)}" if self.are_named else "it has no types"
            )
            raise ArgumentError(f"the graph has no {kind} type {name!r}; {known}")
        return numbers[name]

    def split_seeds(self, seeds: Any, name: str) -> tuple[NodeType, Any]:
        """The node type and the nodes of an argument, which with types is `(type, nodes)`."""
        match seeds:
            case (str(node_type), nodes):
                self.node_number(node_type)
                return node_type, nodes
        if self.are_named:
            raise DTypeError(
                f"{name} is a {type(seeds).__name__}, but the graph has types, so it must be "
                f"(type, nodes); the node types are {_some(self.num_nodes)}"
            )
        return None, seeds

    def fanouts(self, fanouts: Any, name: str) -> View:
        return View(self.fanout_array(fanouts, name), name)

    def fanout_array(self, fanouts: Any, name: str) -> Any:
        """A vector for all edge types, or from a dict a row for each."""
        if not isinstance(fanouts, Mapping):
            return _hops(fanouts, name)
        for edge_type in fanouts:
            self.edge_number(edge_type)
        if absent := [edge_type for edge_type in self.num_edges if edge_type not in fanouts]:
            raise ArgumentError(f"{name} lacks {_some(absent)}; give zeros to leave a type out")
        rows = {key: _hops(fanouts[key], f"{name}[{key!r}]") for key in self.num_edges}
        first = next(iter(rows))
        for edge_type, row in rows.items():
            if len(row) != len(rows[first]):
                raise ArgumentError(
                    f"{name} has {len(rows[first])} hops for {first!r}, but {len(row)} for "
                    f"{edge_type!r}; fill the shorter with zeros"
                )
        return np.stack(list(rows.values()))

    def sample_options(
        self, node_type: NodeType, seed: int, replace: bool, keep_repeated_seeds: bool = False
    ) -> CData:
        options = _library.options("graph_sample")
        options.seed = checked_seed(seed)
        options.node_type = self.node_number(node_type)
        options.replace = bool(replace)
        options.keep_repeated_seeds = bool(keep_repeated_seeds)
        return options


def _hops(fanouts: Any, name: str) -> Any:
    if isinstance(fanouts, int | np.integer | str | None):
        raise DTypeError(f"{name} is {fanouts!r}, but must be a list with a number for each hop")
    return _arrays.int64_column(fanouts, name)
