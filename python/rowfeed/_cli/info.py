"""`rowfeed info`: describes what a path holds.

A folder of partitions is known by its names. Files that have columns are described without being
decoded. A graph and a k-means result are known by their headers. Any other path is tried as a
store, then as an index.
"""

import math
import os
import re
from typing import NamedTuple

from .. import _dtypes, _formats, _library
from .._errors import ArgumentError, Error, FormatError
from .._formats.decode import LabelledPiece, RowLayout
from .._formats.load import column_names
from .._formats.source import Column
from .._graph import Graph
from .._index import Index
from .._kmeans_result import KMeansResult
from .._library import lib
from .._partitioned import PartitionedStore
from .._store import FeatureStore
from . import files
from .flags import Commands, Flags, Report, command
from .job import Job

_PARTITION = "part-[0-9]+"


def declare(commands: Commands) -> None:
    command(commands, "info", run).add_table("path")


def run(flags: Flags, _job: Job) -> Report:
    """Describe a table, a store, partitions, an index, a graph or a k-means result."""
    path, *others = flags.path
    if not others and (present := _partitions_in(path)):
        return _partitions(path, present)
    home, name = os.path.split(os.path.realpath(path))
    if not others and re.fullmatch(_PARTITION, name) and os.path.isfile(f"{path}/manifest.json"):
        return _partitions(home, [int(name[5:])])
    if not others and flags.name is None and _starts_like_a_graph(path):
        return _graph(path)
    if not others and flags.name is None and _starts_like_a_kmeans_result(path):
        return _kmeans_result(path)
    paths = files.table_paths(flags.path)
    sources = _formats.find_sources(paths)
    if not all(isinstance(source, _formats.NativeFile) for source in sources):
        return _columns(sources, flags.name)
    if flags.name is None and len(sources[0].columns()) > 1:
        return _columns(sources, None)
    if others:
        return _table(FeatureStore(files.open_table(flags.path, flags.name)))
    try:
        return _table(FeatureStore.open(path, name=flags.name))
    except FormatError:
        if not _starts_like_an_index(path):
            raise
    return index(path)


def _columns(sources: list[_formats.Source], name: str | None) -> Report:
    """Lists the first file's columns, and describes the one that is meant, if one is."""
    first = sources[0]
    columns = [{"name": one.name, "type": _type_of(first, one)} for one in first.columns()]
    report: Report = {"kind": "columns", "files": len(sources), "columns": columns}
    try:
        names = column_names(sources, name, None)
    except ArgumentError:
        if name is not None:
            raise
        return report
    layouts = [_layout(source, column) for source, column in zip(sources, names, strict=True)]
    shape, dtype, _ = next((layout for layout in layouts if layout.shape[0]), layouts[0])
    row_bytes = math.prod(shape[1:]) * _dtypes.size(dtype)
    rows = sum(layout.shape[0] for layout in layouts)
    mapped = sum(layout.shape[0] for layout in layouts if layout.is_mapped)
    return report | {
        "kind": "table",
        "name": names[0],
        "shape": [rows, *shape[1:]],
        "dtype": dtype,
        "bytes": rows * row_bytes,
        "mapped_bytes": mapped * row_bytes,
        "converted_bytes": (rows - mapped) * row_bytes,
    }


def _type_of(source: _formats.Source, column: Column) -> str:
    if not isinstance(source, _formats.NativeFile):
        return column.type
    try:
        shape, dtype = source.in_place(column.name).layout()
    except Error:
        return "no table"
    return f"{dtype} {list(shape)}"


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    is_mapped: bool


def _layout(source: _formats.Source, column: str | None) -> _Layout:
    if (rows := source.in_place(column)) is not None:
        return _Layout(*rows.layout(), is_mapped=True)
    pieces = [piece for piece in source.pieces(column) if piece.rows]
    layout = RowLayout.of(LabelledPiece(source.label, pieces[0]))
    shape = sum(piece.rows for piece in pieces), *layout.row_shape
    return _Layout(shape, layout.dtype, is_mapped=False)


def _first_bytes(path: str) -> bytes:
    """Enough to tell the formats apart. What is not a regular file has none."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(64)


def _starts_like_an_index(path: str) -> bool:
    """Each of Faiss's kinds has a tag of four characters, and then the dimension."""
    return re.match(rb"(?s)I\w{3}...\0", _first_bytes(path)) is not None


def _starts_like_a_graph(path: str) -> bool:
    """Its header has sorted keys, and so starts with the format's version."""
    return _first_bytes(path).startswith(b'{"__metadata__":{"rowfeed.graph"', 8)


def _starts_like_a_kmeans_result(path: str) -> bool:
    return _first_bytes(path).startswith(b"rowfeed clusters")


def _kmeans_result(path: str) -> Report:
    result = KMeansResult.load(path)
    facts = _library.result("kmeans_info", lib.rowfeed_kmeans_get_info, result._handle)
    options = _library.result("kmeans_options", lib.rowfeed_kmeans_get_options, result._handle)
    last = result.stats[-1] if result.stats else None
    return {
        "kind": "kmeans",
        "k": facts.k,
        "dim": facts.dim,
        "spherical": bool(options.spherical),
        "iterations": len(result.stats),
        "ending": result.ending,
        "objective": last and last.objective,
        "imbalance": last and last.imbalance,
        "labels": max(facts.labelled_rows, 0),
        "has_ids": result.ids is not None,
        "bytes": os.path.getsize(path),
    }


def _graph(path: str) -> Report:
    graph = Graph.open(path)
    types = graph._types
    report: Report = {
        "kind": "graph",
        "num_nodes": sum(types.num_nodes.values()),
        "num_edges": sum(types.num_edges.values()),
        "bytes": graph.nbytes,
    }
    if types.are_named:
        nodes = graph.num_nodes.items()
        edges = graph.num_edges.items()
        report["node_types"] = [{"name": name, "num_nodes": count} for name, count in nodes]
        report["edge_types"] = [{"name": list(name), "num_edges": count} for name, count in edges]
    return report


def index(path: str) -> Report:
    opened = Index.open(path)
    facts = "spec", "metric", "dim", "lists", "code_bytes", "nprobe", "ef_search"
    return {
        "kind": "index",
        "rows": len(opened),
        **{fact: getattr(opened, fact) for fact in facts},
        "bytes": os.path.getsize(path),
    }


def _table(store: FeatureStore) -> Report:
    stats = store.stats()
    return {
        "kind": "store" if stats["id_map_bytes"] or store.storage else "table",
        "shape": list(store.shape),
        "dtype": store.dtype.name,
        "bytes": math.prod(store.shape) * store.dtype.itemsize,
        "storage": store.storage,
        "mapped_bytes": stats["file_bytes"],
        "converted_bytes": stats["shared_bytes"],
        "id_map_bytes": stats["id_map_bytes"],
    }


def _partitions_in(path: str) -> list[int]:
    names = os.listdir(path) if os.path.isdir(path) else []
    numbered = (name for name in names if re.fullmatch(_PARTITION, name))
    return sorted(int(name[5:]) for name in numbered if os.path.isdir(f"{path}/{name}"))


def _partitions(path: str, present: list[int]) -> Report:
    with PartitionedStore.open(path, partition=present[0]) as parts:
        tables = [
            {"name": name, "shape": list(parts.shape(name)), "dtype": parts.dtype(name).name}
            for name in parts.names
        ]
    return {"kind": "partitions", "partitions_present": present, "tables": tables}
