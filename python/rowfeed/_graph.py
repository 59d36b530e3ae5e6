"""Graphs, for sampling neighbourhoods.

The constructors describe each edge type's arrays to C, which builds the graph in shared memory. A
graph is sent to other processes as a table is.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from . import _arrays, _multiprocessing, _pickles
from ._arrays import Array, View
from ._errors import ArgumentError, DTypeError
from ._graph_sample import GraphSample, read_sample
from ._graph_types import GraphTypes
from ._library import CData, Path, call, create, ffi, handle_address, integer, lib, listed, text
from ._table import descriptors_of, import_arguments

__all__ = ["Graph", "GraphSample"]

T = TypeVar("T", bound="Graph")


class Graph:
    """An immutable directed graph, from which to sample neighbourhoods.

    `edge_index` has shape `[2, edges]`: the sources and then the targets, as integers from 0, in
    any order. For a graph with types it is a dict of those, with keys `(source type, relation,
    target type)`, and `num_nodes` is a dict by node type. By default a type has as many nodes as
    its edges need. The arrays are only read during the call.

    `multiprocessing` sends a graph to a worker without a copy.
    """

    # Our own state is in slots, so that `vars` holds just what a pickle must carry.
    __slots__ = ("__dict__", "__weakref__", "_handle", "_types")

    def __init__(self, edge_index: Any, num_nodes: int | Mapping[str, int] | None = None) -> None:
        self._adopt(_build({"edge_index": edge_index}, num_nodes))

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__reduce__ is Graph.__reduce__:
            _multiprocessing.register(cls)

    def _adopt(self: T, handle: CData) -> T:
        self._handle = handle
        self._types = GraphTypes(handle)
        return self

    @classmethod
    def from_csc(
        cls: type[T],
        offsets: Any,
        sources: Any,
        edge_ids: Any = None,
        *,
        num_nodes: int | Mapping[str, int] | None = None,
    ) -> T:
        """A graph from compressed sparse columns: SciPy's `indptr` and `indices`, or PyG's
        `colptr`, `row` and `perm`.

        The edges into node `n` come from `sources[offsets[n]:offsets[n + 1]]`. `edge_ids` has the
        id of each, which by default is its position. With types, each is a dict by edge type.
        """
        arrays = {"offsets": offsets, "sources": sources, "edge_ids": edge_ids}
        return cls.__new__(cls)._adopt(_build(arrays, num_nodes))

    @classmethod
    def open(cls: type[T], path: Path) -> T:
        """Maps a file that `save` wrote. Its edges are read from the disk as samples need them."""
        return cls.__new__(cls)._adopt(create("graph", lib.rowfeed_graph_open, text(path, "path")))

    def save(self, path: Path) -> None:
        """Writes the graph as a .safetensors file, which appears whole or not at all."""
        call(lib.rowfeed_graph_save, self._handle, text(path, "path"))

    @property
    def num_nodes(self) -> Any:
        """How many nodes it has. With types, it is a dict by node type."""
        return self._types.for_caller(self._types.num_nodes)

    @property
    def num_edges(self) -> Any:
        """How many edges it has. With types, it is a dict by edge type."""
        return self._types.for_caller(self._types.num_edges)

    @property
    def nbytes(self) -> int:
        """Its size in memory, which is also that of its file."""
        return self._types.nbytes

    @property
    def c_pointer(self) -> int:
        """The address of this object's `const rowfeed_graph *`, for code that calls
        `get_library()`. It is valid in this process while this object lives."""
        return handle_address(self._handle)

    def sample(
        self, seeds: Any, fanouts: Any, *, seed: int = 0, replace: bool = False
    ) -> GraphSample:
        """Draws incoming edges of `seeds` uniformly, then those of the nodes so reached, and so on.

        `fanouts` has the most edges into each node for each hop, or -1 for all of them. With types,
        `seeds` is `(node type, nodes)`, and `fanouts` may be a dict by edge type.

        The sample depends only on the arguments, so give each batch its own `seed`. With `replace`,
        an edge may be drawn again. A seed that is given twice is in the sample once. The arrays
        are PyTorch tensors if `seeds` is one.
        """
        node_type, nodes = self._types.split_seeds(seeds, "seeds")
        view = _arrays.integers(nodes, "seeds")
        hops = self._types.fanouts(fanouts, "fanouts")
        options = self._types.sample_options(node_type, seed, replace)
        arguments = self._handle, view.pointer, hops.pointer, options
        sample = create("graph_sample", lib.rowfeed_graph_sample_new, *arguments)
        return read_sample(sample, self._types, view.torch)

    def degrees(self, *, incoming: bool = False) -> Any:
        """How many edges leave each node, or with `incoming` how many enter it, as a NumPy array.

        A sample reaches a node through the edges that leave it, so the default serves as a store's
        `hotness`. With types, it is a dict by node type, which counts all edge types together.
        """
        return self._counts(lib.rowfeed_graph_degrees, bool(incoming), torch=False)

    def presample(
        self,
        seeds: Any,
        fanouts: Any,
        batch_size: int = 1024,
        *,
        seed: int = 0,
        replace: bool = False,
    ) -> Any:
        """Samples one shuffled epoch over `seeds`, and counts the batches that have each node.

        The counts serve as a store's `hotness`. With types, they are a dict by node type. The other
        arguments are those of `sample`.
        """
        node_type, nodes = self._types.split_seeds(seeds, "seeds")
        view = _arrays.integers(nodes, "seeds")
        hops = self._types.fanouts(fanouts, "fanouts")
        options = self._types.sample_options(node_type, seed, replace)
        arguments = view.pointer, hops.pointer, integer(batch_size, "batch_size"), options
        return self._counts(lib.rowfeed_graph_presample, *arguments, torch=view.torch)

    def _counts(self, function: Any, *arguments: object, torch: bool) -> Any:
        """Calls a C function that fills one vector for the nodes of all types."""
        sizes = self._types.num_nodes
        counts = np.empty(sum(sizes.values()), np.int64)
        out = View(counts, "counts")
        call(function, self._handle, *arguments, out.pointer)
        parts = np.split(counts, np.cumsum(list(sizes.values()))[:-1])
        arrays = map(_arrays.as_torch, parts) if torch else parts
        return self._types.for_caller(dict(zip(sizes, arrays, strict=True)))

    def export(self) -> bytes:
        """A handle that any process of this user on this machine can import while this lives."""
        return bytes(ffi.buffer(listed("uint8_t", lib.rowfeed_graph_export, self._handle)))

    @classmethod
    def from_handle(cls: type[T], handle: bytes, *, descriptors: Sequence[int] = ()) -> T:
        """Maps what `export` described, without a copy. `descriptors` are as for a table."""
        with import_arguments(handle, descriptors) as arguments:
            return cls.__new__(cls)._adopt(create("graph", lib.rowfeed_graph_import, *arguments))

    def descriptors(self) -> list[int]:
        """The file descriptors behind `export()`. They belong to this object: do not close them."""
        return descriptors_of(self.export())

    def __reduce__(self) -> tuple[Any, ...]:
        """A plain pickle holds the edges or their file's path. `multiprocessing` sends a handle."""
        pieces = _pickles.write(lib.rowfeed_graph_serialize, self._handle)
        return _unpickle, (type(self), pieces), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    # The object is immutable.
    def __copy__(self: T) -> T:
        return self

    def __deepcopy__(self: T, _memo: object) -> T:
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_nodes={self.num_nodes}, num_edges={self.num_edges})"


_multiprocessing.register(Graph)


def _unpickle(cls: type[T], pieces: Sequence[bytes]) -> T:
    """Stored pickles name this function and its module."""
    return cls.__new__(cls)._adopt(_pickles.read("graph", lib.rowfeed_graph_deserialize, pieces))


def _build(arrays: Mapping[str, Any], num_nodes: Any) -> CData:
    """`arrays` has fields of `rowfeed_graph_edges`, each an array or a dict by edge type."""
    by_type = _by_edge_type(arrays)
    has_types = None not in by_type
    kept: list[object] = []  # what the structs point to

    def c_name(name: object) -> CData:
        if not isinstance(name, str):
            raise DTypeError(f"a type is named {name!r}, but its name must be a string")
        kept.append(ffi.new("char[]", text(name, "a type's name")))
        return kept[-1]

    edges = ffi.new("rowfeed_graph_edges[]", len(by_type))
    for struct, (edge_type, fields) in zip(edges, by_type.items(), strict=True):
        if has_types:
            struct.source_type, struct.relation, struct.target_type = map(c_name, edge_type)
        for field, array in fields.items():
            view = _view(array, field)
            kept.append(view)
            setattr(struct, field, view.pointer)

    if num_nodes is not None and isinstance(num_nodes, Mapping) != has_types:
        wanted = "a dict by node type" if has_types else "one number"
        raise DTypeError(f"num_nodes is {num_nodes!r}, but for these edges it must be {wanted}")
    sizes = {} if num_nodes is None else num_nodes if has_types else {None: num_nodes}
    nodes = ffi.new("rowfeed_graph_nodes[]", len(sizes))
    for struct, (node_type, size) in zip(nodes, sizes.items(), strict=True):
        struct.name = c_name(node_type) if has_types else ffi.NULL
        struct.num_nodes = integer(size, "num_nodes")
    return create("graph", lib.rowfeed_graph_new, edges, len(edges), nodes, len(nodes))


def _by_edge_type(arrays: Mapping[str, Any]) -> dict[Any, dict[str, Array]]:
    """The arrays that are not None, by edge type and then by field. The first has all types."""
    (first_field, first), *_ = arrays.items()
    given = {field: value for field, value in arrays.items() if value is not None}
    if not isinstance(first, Mapping):
        return {None: given}
    for edge_type in first:
        if not (isinstance(edge_type, tuple) and len(edge_type) == 3):
            raise ArgumentError(
                f"{first_field} has the key {edge_type!r}, but each must be a tuple of a source "
                "type, a relation and a target type"
            )
    for field, value in given.items():
        if not isinstance(value, Mapping) or not value.keys() <= first.keys():
            raise ArgumentError(f"{field} must be a dict with the edge types of {first_field}")
    return {
        edge_type: {
            field: value[edge_type]
            for field, value in given.items()
            if value.get(edge_type) is not None
        }
        for edge_type in first
    }


def _view(array: Any, name: str) -> View:
    """A tensor is read in place, where `integers` might copy it."""
    if _arrays.is_torch(array):
        # PyG's `EdgeIndex` and `Index` wrap a plain tensor.
        return View(array.as_tensor() if hasattr(array, "as_tensor") else array, name)
    return View(array, name) if _arrays.is_shards(array) else _arrays.integers(array, name)
