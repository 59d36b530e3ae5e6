"""`torch.ops.rowfeed.gather`, a lookup that `torch.compile` traces, and the module that calls it.

An operator takes only numbers and tensors, so it knows a table by a key. The operator is defined in
Python, and so the package is tied to no version of PyTorch.
"""

import secrets
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ._errors import ArgumentError, DTypeError, StaleHandleError
from ._table import Table

__all__ = ["Gather", "table_key"]

_tables: "weakref.WeakValueDictionary[int, Table]" = weakref.WeakValueDictionary()
_keys: "weakref.WeakKeyDictionary[Table, int]" = weakref.WeakKeyDictionary()


def table_key(table: Table) -> int:
    """The number by which the operator knows a table, in this process and while the table lives."""
    if not isinstance(table, Table):
        kind = type(table).__name__
        raise DTypeError(f"table is a {kind}, but must be a FeatureStore or a UnifiedTensor")
    # It is random so that a graph that is saved and loaded cannot come to read another table.
    key = _keys.setdefault(table, secrets.randbits(63))
    _tables[key] = table
    return key


def _gather(
    table: int, ids: Any, row_shape: Sequence[int], dtype: Any, missing: float | None = None
) -> Any:
    found = _tables.get(table)
    if found is None:
        raise StaleHandleError(
            f"no table has the key {table}: it has been freed, or is another process's; keep it "
            "alive, as rowfeed.torch.Gather does"
        )
    if tuple(row_shape) != found.shape[1:]:
        raise ArgumentError(
            f"row_shape is {list(row_shape)}, but the table's is {list(found.shape[1:])}"
        )
    return found.gather(ids, dtype=dtype, missing=missing, device=ids.device)


def _fake_gather(
    table: int, ids: Any, row_shape: Sequence[int], dtype: Any, missing: float | None = None
) -> Any:
    return ids.new_empty((*ids.shape, *row_shape), dtype=dtype)


# The result's shape and dtype are arguments, since the compiler caches a graph by those alone.
_library = torch.library.Library("rowfeed", "DEF")
_library.define(
    "gather(int table, Tensor ids, int[] row_shape, ScalarType dtype, float? missing=None)"
    " -> Tensor"
)
_library.impl("gather", _gather, "CPU")
_library.impl("gather", _gather, "CUDA")
_library.impl("gather", _fake_gather, "Meta")


class Gather(torch.nn.Module):  # type: ignore[misc]
    """Looks ids up in a table, as a frozen `torch.nn.Embedding` would. It keeps the table alive.

    The rows are on the device of the ids. `dtype` and `missing` are as for `gather`.
    """

    def __init__(self, table: Table, *, dtype: Any = None, missing: float | None = None) -> None:
        super().__init__()
        self.key = table_key(table)
        if table._has_string_ids:
            raise DTypeError(
                "the store's ids are strings, which a tensor cannot hold; pass "
                "UnifiedTensor(store), and look up the row numbers that store.find gives"
            )
        self.table = table
        # A lookup of no ids checks the options now.
        no_rows = table.gather(
            torch.empty(0, dtype=torch.int64, device="cpu"),
            dtype=dtype,
            missing=missing,
            device="cpu",
        )
        self.row_shape = table.shape[1:]
        self.dtype = no_rows.dtype
        self.missing = None if missing is None else float(missing)

    def forward(self, ids: Any) -> Any:
        """The rows of `ids`, with the shape of `ids` followed by that of a row."""
        return torch.ops.rowfeed.gather(self.key, ids, self.row_shape, self.dtype, self.missing)

    def extra_repr(self) -> str:
        """Describes the table when the model is printed."""
        return repr(self.table)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.key = table_key(self.table)
