"""Refuses arrays that mean more than their bytes, which are all that the library sees.

Those have a gradient, a mask, sparse storage or row labels. Their libraries are looked up in
`sys.modules`, and never imported.
"""

import sys
from typing import Any

import numpy as np

from ._errors import ArgumentError, DTypeError


def plain_tensor(tensor: Any, name: str) -> Any:
    """A PyTorch tensor whose bytes are its values."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"{name} requires grad, but no gradient flows through rowfeed; pass its .detach()"
        )
    kind = type(tensor)
    if kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise DTypeError(
            f"{name} is a {kind.__name__}, which does not hold its values as a plain tensor does; "
            "convert it to one"
        )
    if tensor.is_neg() or tensor.is_conj():  # flags that DLPack cannot carry
        return tensor.resolve_neg().resolve_conj()
    return tensor


def ensure_plain(value: Any, name: str) -> None:
    """Fails for masked values, a sparse matrix, and labels that could pass for row numbers."""
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(value, masked.MaskedArray) and masked.is_masked(value):
        raise ArgumentError(
            f"{name} has {masked.count_masked(value)} masked values, which would be read as data; "
            "pass its .filled(value), or leave those rows out"
        )
    sparse = sys.modules.get("scipy.sparse")
    if sparse and sparse.issparse(value):
        raise DTypeError(f"{name} is a sparse {type(value).__name__}; pass its .toarray()")
    if is_pandas(value) and value.index.dtype.kind in "iu":
        differs = np.flatnonzero(value.index != np.arange(len(value)))
        if len(differs):
            raise ArgumentError(
                f"row {differs[0]} of {name} has the label {value.index[differs[0]]}, but rowfeed "
                "goes by position; pass its .to_numpy(), and for a store its .index as ids"
            )


def without_labels(value: Any) -> Any:
    """The values of a pandas object, for where its labels cannot be mistaken for anything."""
    return value.to_numpy() if is_pandas(value) else value


def is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.Series, pandas.DataFrame))
