"""Element types, which go by name: NumPy, ml_dtypes and PyTorch agree on them."""

import functools
from typing import Any

import numpy as np

from ._errors import DTypeError
from ._library import CData, lib

_CODES: dict[str, tuple[int, int]] = {
    "bool": (lib.ROWFEED_DTYPE_BOOL, 8),
    **{f"int{bits}": (lib.ROWFEED_DTYPE_INT, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (lib.ROWFEED_DTYPE_UINT, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (lib.ROWFEED_DTYPE_FLOAT, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (lib.ROWFEED_DTYPE_COMPLEX, bits) for bits in (64, 128)},
    "bfloat16": (lib.ROWFEED_DTYPE_BFLOAT, 16),
    **{
        f"float8_{kind}": (getattr(lib, f"ROWFEED_DTYPE_FLOAT8_{kind.upper()}"), 8)
        for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    },
}
_NAMES = {code: name for name, code in _CODES.items()}


def is_known(name: str) -> bool:
    return name in _CODES


def is_native(dtype: Any) -> bool:
    """Whether a dtype in any form has this machine's byte order."""
    try:
        return bool(np.dtype(dtype).isnative)
    except TypeError:
        return True


def name_of(dtype: CData) -> str:
    """The name of a `rowfeed_dtype`."""
    return _NAMES[dtype.code, dtype.bits]


def to_c(dtype: Any, what: str) -> tuple[int, int, int]:
    """The fields of the `rowfeed_dtype` for a NumPy or PyTorch dtype, or for a name."""
    name = str(dtype).removeprefix("torch.")
    if name not in _CODES and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except TypeError:
            name = repr(dtype)
    if name not in _CODES:
        raise DTypeError(f"{what} has dtype {name}, which is not a fixed-size type of number")
    return (*_CODES[name], 1)


@functools.cache
def to_numpy(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]
    return np.dtype(name)


def size(name: str) -> int:
    return _CODES[name][1] // 8
