"""The options that any lookup takes: `dtype`, `missing` and `max_sms`."""

import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from . import _dtypes
from ._errors import ArgumentError, DTypeError
from ._library import CData, ffi, integer, options


class GatherOptions(NamedTuple):
    pointer: CData  # a `rowfeed_gather_options`, or NULL
    dtype: str | None  # that of the result, unless it is the table's


_DEFAULTS = GatherOptions(ffi.NULL, None)


def gather_options(dtype: Any, missing: Any, max_sms: int | None = None) -> GatherOptions:
    if dtype is None and missing is None and max_sms is None:
        return _DEFAULTS
    struct = options("gather")
    if max_sms is not None:
        if integer(max_sms, "max_sms") < 1:
            raise ArgumentError(f"max_sms is {max_sms}, but must be at least 1, or None for all")
        struct.max_sms = int(max_sms)
    if missing is not None:
        struct.fill_missing = True
        struct.missing = _exact_float(missing)
    if dtype is None:
        return GatherOptions(struct, None)
    struct.dtype = _dtypes.to_c(dtype, "the result")
    return GatherOptions(struct, _dtypes.name_of(struct.dtype))


def options_by_name(
    names: Iterable[Any],
    dtype: Any,
    missing: Any,
    known: Collection[Any],
    max_sms: int | None = None,
) -> dict[Any, GatherOptions]:
    """The options of several tables. `dtype` and `missing` may be dicts with `known` names."""
    for option, values in (("dtype", dtype), ("missing", missing)):
        for name in values if isinstance(values, Mapping) else ():
            if name not in known:
                raise ArgumentError(f"{option} names {name!r}, but there is no such table")

    def value_of(values: Any, name: Any) -> Any:
        return values.get(name) if isinstance(values, Mapping) else values

    return {
        name: gather_options(value_of(dtype, name), value_of(missing, name), max_sms)
        for name in names
    }


def _exact_float(missing: Any) -> float:
    if not isinstance(missing, (numbers.Real, np.bool_)):
        raise DTypeError(f"missing is {missing!r}, but must be a number")
    if isinstance(missing, numbers.Integral) and abs(int(missing)) > 2**53:
        raise ArgumentError(f"missing is {missing}, but an integer may be at most 2**53 in size")
    return float(missing)
