"""Near-duplicates: one call of the library, which fills an array like the input."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from . import _library
from ._arguments import (
    ResultKind,
    checked_seed,
    choice,
    current_stream,
    optional_limit,
    progress_callback,
    rows_handle,
    shape_of,
)
from ._arrays import Array, View
from ._comm import Communicator, collective_with_comm, pointer
from ._errors import DTypeError
from ._library import call, ffi, lib

__all__ = ["DuplicatesSurvey", "duplicates", "survey_duplicates"]

METRICS = {"cosine": lib.ROWFEED_METRIC_COSINE, "l2": lib.ROWFEED_METRIC_L2}
_STAGES = {
    lib.ROWFEED_DUPLICATES_CLUSTERING: "clustering",
    lib.ROWFEED_DUPLICATES_ASSIGNING: "assigning",
    lib.ROWFEED_DUPLICATES_COMPARING: "comparing",
    lib.ROWFEED_DUPLICATES_RESOLVING: "resolving",
}

_Progress: TypeAlias = Callable[[str, int, int], object]


@dataclasses.dataclass(frozen=True, eq=False)
class DuplicatesSurvey:
    """What `survey_duplicates` returns."""

    keep: Array  #: what `duplicates` returns
    other_dropped: list[int]  #: how many rows of all ranks each of the other thresholds would drop


def _number(value: object, name: str) -> float:
    if not isinstance(value, numbers.Real):
        raise DTypeError(f"{name} is {value!r}, but must be a number")
    return float(value)


def _progress_arguments(stage: int, done: int, total: int) -> tuple[str, int, int]:
    return _STAGES[stage], done, total


def duplicates(
    rows: Any,
    threshold: float,
    *,
    name: str | None = None,
    metric: str = "cosine",
    clusters: int | None = None,
    seed: int = 1234,
    comm: Communicator | None = None,
    progress: _Progress | None = None,
) -> Array:
    """For each of `rows`, the number of the row that stands for it: its own if it is kept.

    `rows` is an array, a table or a path, and `name` picks a column. They are taken in order. A row
    is dropped if an earlier kept row that it is compared with has a cosine of at least `threshold`,
    or for the `metric` "l2" a Euclidean distance of at most that. The first such row stands for it.

    Rows are compared within clusters, and across a boundary that they are near. `clusters` is the
    most that are made, and with 1 all pairs are compared. `seed` decides how they are fitted.
    With `comm` the call is collective: it gives numbers among every rank's rows in rank order.
    `progress(stage, done, total)` hears how far it is, and cancels by raising or returning False.
    """
    return survey_duplicates(
        rows,
        threshold,
        (),
        name=name,
        metric=metric,
        clusters=clusters,
        seed=seed,
        comm=comm,
        progress=progress,
    ).keep


@collective_with_comm
def survey_duplicates(
    rows: Any,
    threshold: float,
    other_thresholds: Iterable[float],
    *,
    name: str | None = None,
    metric: str = "cosine",
    clusters: int | None = None,
    seed: int = 1234,
    comm: Communicator | None = None,
    progress: _Progress | None = None,
) -> DuplicatesSurvey:
    """`duplicates`, which in the same pass counts what up to 7 other thresholds would drop.

    The counts come from the pairs that `threshold` compares, so choose thresholds near it.
    """
    options = _library.options("duplicates")
    options.comm = pointer(comm)
    options.metric = choice(metric, "metric", METRICS)
    options.clusters = optional_limit(clusters, "clusters")
    options.seed = checked_seed(seed)
    threshold = _number(threshold, "threshold")
    if not isinstance(other_thresholds, Iterable):
        raise DTypeError(f"other_thresholds is {other_thresholds!r}, but must be a list of numbers")
    values = [_number(one, f"other_thresholds[{i}]") for i, one in enumerate(other_thresholds)]
    others = ffi.new("double[]", values)
    options.other_thresholds = others
    options.other_threshold_count = len(others)
    tensor = rows_handle(rows, name)
    if progress is not None:
        signature = "int32_t(void *, int64_t, int64_t, int64_t)"
        report = progress_callback(progress, signature, _progress_arguments, [tensor.guard()])
        options.progress = report  # the variable keeps it alive
    keep = ResultKind.of(rows).empty(shape_of(tensor)[:1], "int64")
    view = View(keep, "keep")
    dropped = ffi.new("int64_t[]", len(others))
    stream = current_stream(view)
    call(
        lib.rowfeed_duplicates_find, tensor.get(), threshold, options, view.pointer, dropped, stream
    )
    return DuplicatesSurvey(keep, list(dropped))
