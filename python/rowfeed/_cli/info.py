"""`rowfeed info`: describes what a path holds.

A folder of partitions is known by its names. Any other path is tried as a store, then as an index.
"""

import math
import os
import re

from .._errors import FormatError
from .._index import Index
from .._partitioned import PartitionedStore
from .._store import FeatureStore
from . import files
from .flags import Commands, Flags, Report, command
from .job import Job

_PARTITION = "part-[0-9]+"


def declare(commands: Commands) -> None:
    command(commands, "info", run).add_table("path")


def run(flags: Flags, _job: Job) -> Report:
    """Describe a table, a saved store, a folder of partitions or an index."""
    path, *others = flags.path
    if others:
        return _table(FeatureStore(files.open_table(flags.path, flags.name)))
    if present := _partitions_in(path):
        return _partitions(path, present)
    home, name = os.path.split(os.path.realpath(path))
    if re.fullmatch(_PARTITION, name) and os.path.isfile(f"{path}/manifest.json"):
        return _partitions(home, [int(name[5:])])
    try:
        return _table(FeatureStore.open(path, name=flags.name))
    except FormatError:
        if not _starts_like_an_index(path):
            raise
    return index(path)


def _starts_like_an_index(path: str) -> bool:
    """Each of Faiss's kinds has a tag of four characters, and then the dimension."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return re.fullmatch(rb"(?s)I\w{3}...\0", file.read(8)) is not None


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
