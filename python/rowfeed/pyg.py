"""PyTorch Geometric's `FeatureStore`, over rowfeed's local and partitioned stores.

It keeps a table for each pair of a type and an attribute. A batch starts the fetches from all its
partitioned tables, gathers from the local ones meanwhile, and then waits.
"""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch_geometric.data

from . import _arrays, _cuda, _store
from ._arrays import Array
from ._errors import ArgumentError, DTypeError, IdError
from ._partitioned import PartitionedStore
from ._partitioned_books import Name
from ._table import Table

__all__ = ["FeatureStore"]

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
        wanted = [i for i, attr in enumerate(attrs) if not (by_node and _is_of_edges(attr))]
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

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self._tables)})"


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


def _is_of_edges(attr: Any) -> bool:
    """Without a type, the name tells, as it does to PyG: `edge_attr`, `edge_weight`."""
    if attr.group_name is None:
        return "edge" in attr.attr_name.split("_")
    return isinstance(attr.group_name, tuple)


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
