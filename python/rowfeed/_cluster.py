"""The assigner and k-means.

Both take their rows as a `rowfeed_tensor`, and fill a C struct of options. Results are NumPy arrays
or PyTorch tensors, as the input was. With a communicator, a call runs inside `collective`, so that
a bad argument on one rank is an error on all.
"""

import dataclasses
import numbers
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from . import _dtypes, _library
from ._arguments import (
    METRICS,
    Device,
    ResultKind,
    checked_seed,
    choice,
    current_stream,
    detached,
    device_array,
    matrix_view,
    optional_limit,
    optional_view,
    pointer_of,
    progress_callback,
    rows_handle,
    shape_of,
)
from ._arrays import Array, View, immovable, int64_column, integers, scores, snapshot
from ._comm import Communicator, collective, collective_with_comm, pointer
from ._errors import ArgumentError, DTypeError
from ._handle import Handle
from ._kmeans_result import KMeansResult, KMeansStats, stats_of
from ._library import CData, Path, call, check, create, ffi, handle_address, integer, lib
from ._store import with_id_column
from ._strings import as_strings

__all__ = ["Assigner", "Assignment", "KMeansResult", "KMeansStats", "instruction_set", "kmeans"]

_STARTS = {"random": lib.ROWFEED_KMEANS_INIT_RANDOM, "kmeans++": lib.ROWFEED_KMEANS_INIT_PLUS_PLUS}


def instruction_set() -> str:
    """The vector instructions in use: "avx512", "avx2" or "portable". No result depends on them."""
    name = ffi.new("const char **")
    check(lib.rowfeed_get_instruction_set(name))
    return str(ffi.string(name[0]).decode())


def _weights(value: Any) -> Array | None:
    return None if value is None else scores(detached(value), "weights")


@dataclasses.dataclass(frozen=True, eq=False)
class Assignment:
    """Where n rows of d columns fall among k centroids."""

    labels: Array
    """The nearest centroid of each row, as int64 [n]."""
    distances: Array
    """The squared distance from each row to that centroid, or their dot product, as float32 [n]."""
    sums: Array
    """For each centroid, the sum of its rows times their weights, as float64 [k, d]."""
    counts: Array
    """Each centroid's total weight, or without weights its number of rows, as float64 [k]."""


class Assigner:
    """One step of clustering over a fixed table, for those who write their own loop.

    `metric` is "l2" or "ip". An array of rows is borrowed, and each call reads it as it is then.
    `device` is "cpu", a GPU or a list of GPUs; by default the work is done where the rows are.
    With `comm` the table is every rank's rows, in rank order, and all but `count` is collective.
    """

    @collective_with_comm
    def __init__(
        self,
        rows: Any,
        *,
        metric: str = "l2",
        weights: Array | None = None,
        device: Device = None,
        comm: Communicator | None = None,
    ) -> None:
        devices = device_array(device)
        code = choice(metric, "metric", METRICS)
        tensor = rows_handle(rows)
        weights = _weights(weights)
        if weights is not None and tensor.lenders.tensors:
            # The handle may be made again, and must then see the same weights.
            weights = snapshot(weights, "weights")

        made = False

        def make() -> CData:
            if made and comm is not None:  # the other ranks would not join in
                raise ArgumentError("PyTorch has moved the rows in memory; make a new assigner")
            options = _library.options("assigner")
            view = optional_view(weights, "weights")
            options.metric = code
            options.weights = pointer_of(view)
            options.comm = pointer(comm)
            options.devices = devices
            options.device_count = len(devices)
            return create("assigner", lib.rowfeed_assigner_new, tensor.get(), options)

        self._handle = Handle(make, tensor.lenders)
        self._comm = comm
        made = True
        self._rows, self._dim = shape_of(tensor)

    def __reduce__(self) -> NoReturn:
        raise DTypeError("an assigner cannot be pickled; send its table, and make another")

    @property
    def c_pointer(self) -> int:
        """The address of this object's `const rowfeed_assigner *`, for an extension."""
        if self._handle.can_move:
            raise ArgumentError(
                "PyTorch could move the assigner's rows from under an extension; make it over "
                "UnifiedTensor(rows, copy=True)"
            )
        return handle_address(self._handle.get())

    def count(self) -> int:
        """The number of rows."""
        count = ffi.new("int64_t *")
        check(lib.rowfeed_assigner_get_count(self._handle.get(), count))
        return int(count[0])

    def subset(self, global_rows: Array) -> Array:
        """The rows with these numbers, as float32."""
        with collective(self._comm):
            ids = integers(global_rows, "ids")
            out = ResultKind.of(global_rows).empty((*ids.shape[:1], self._dim), "float32")
            view = View(out, "out")
            stream = current_stream(ids)
            call(lib.rowfeed_assigner_subset, self._handle.get(), ids.pointer, view.pointer, stream)
            return out

    def assign(self, centroids: Array) -> Assignment:
        """Gives each row its nearest centroid, with ties going to the lowest index."""
        with collective(self._comm):
            given = matrix_view(centroids, "centroids")
            like = ResultKind.of(centroids)
            # Centroids of any other shape are the library's to refuse.
            k = given.shape[0] if given.shape[1:] == (self._dim,) else 0
            outputs = (
                like.empty((self._rows,), "int64"),
                like.empty((self._rows,), "float32"),
                like.empty((k, self._dim), "float64"),
                like.empty((k,), "float64"),
            )
            views = [given, *(View(out, "out") for out in outputs)]
            arrays = map(pointer_of, views)
            call(lib.rowfeed_assigner_assign, self._handle.get(), *arrays, current_stream(given))
            return Assignment(*outputs)


def _row_ids(ids: Any, rows: int) -> Array:
    """None, or a NumPy array with an id for each row."""
    if ids is None:
        return None
    strings = as_strings(ids)
    found = int64_column(ids, "ids") if strings is None else strings.to_numpy()
    if found.shape != (rows,):
        raise ArgumentError(f"ids has shape {list(found.shape)}, but there are {rows} rows")
    return found


def _few_distinct_rows(k: int, distinct: int, rows: Handle) -> str:
    message = f"k is {k}, but the training rows have only {distinct} distinct values"
    layout = _library.result("layout", lib.rowfeed_tensor_get_layout, rows.get())
    dtype = _dtypes.name_of(layout.dtype)
    if dtype in ("float64", "int64", "uint64", "int32", "uint32"):
        message += (
            f" once they are rounded from {dtype} to float32 (subtract their mean first if they "
            "differ only in their last digits)"
        )
    return f"{message}; the other centroids are repeats"


@collective_with_comm
def kmeans(
    rows: Any,
    k: int,
    *,
    name: str | None = None,
    ids: Any = None,
    iterations: int = 25,
    seed: int = 1234,
    init: str | Array = "random",
    weights: Array | None = None,
    spherical: bool = False,
    restarts: int = 1,
    tolerance: float = 0.0,
    max_rows_per_centroid: int | None = None,
    max_cluster_rows: int | None = None,
    hierarchical: bool = False,
    device: Device = None,
    comm: Communicator | None = None,
    progress: Callable[[KMeansStats], object] | None = None,
    memory_budget: int | None = None,
    checkpoint: "Path | None" = None,
) -> KMeansResult:
    """Clusters `rows`, an array, a table or a path, around `k` centroids.

    `name` picks a column. `ids`, the name of another or an array, become the result's `ids`.

    `init` is "random", "kmeans++" or the centroids to start from. A positive `tolerance` ends a run
    once its objective improves by no more than that fraction. `max_rows_per_centroid` trains on a
    random sample. `progress` hears of each iteration, and cancels by raising or returning False.
    `device` is "cpu", a GPU or a list of GPUs; by default the work is done where the rows are.
    With `comm` the call is collective, over every rank's rows in rank order.

    `max_cluster_rows` is a hard cap on each cluster's rows, in the fit and in `labels`. It must be
    at least the rows divided by `k`.

    `hierarchical` clusters in two levels, for a very large `k`. `memory_budget` caps the working
    state, in bytes. `checkpoint` is a file that is saved after each iteration, and resumed from.
    """
    options = _library.options("kmeans")
    options.comm = pointer(comm)
    devices = device_array(device)
    options.devices = devices
    options.device_count = len(devices)
    options.iterations = integer(iterations, "iterations")
    options.restarts = integer(restarts, "restarts")
    options.spherical = bool(spherical)
    options.hierarchical = bool(hierarchical)
    options.seed = checked_seed(seed)
    if not isinstance(tolerance, numbers.Real):
        raise DTypeError(f"tolerance is {tolerance!r}, but must be a number")
    options.tolerance = float(tolerance)
    options.max_rows_per_centroid = optional_limit(max_rows_per_centroid, "max_rows_per_centroid")
    options.max_cluster_rows = optional_limit(max_cluster_rows, "max_cluster_rows")
    options.memory_budget = optional_limit(memory_budget, "memory_budget")
    if checkpoint is not None:
        path = ffi.new("char[]", _library.text(checkpoint, "checkpoint"))
        options.checkpoint = path  # the variable keeps it alive
    if init is None or isinstance(init, str):
        options.init = choice(init, "init", _STARTS)
        init = None
    weights = _weights(weights)
    if progress is not None:
        init = immovable(detached(init), "init")
        weights = immovable(weights, "weights")
    table, name, ids = with_id_column(rows, name, ids)
    tensor = rows_handle(table, name)
    ids = _row_ids(ids, shape_of(tensor)[0])
    init_view = None if init is None else matrix_view(init, "init")
    weights_view = optional_view(weights, "weights")
    options.init_centroids = pointer_of(init_view)
    options.weights = pointer_of(weights_view)
    if progress is not None:
        signature = "int32_t(void *, const rowfeed_kmeans_stats *)"
        guards = [tensor.guard()]
        report = progress_callback(progress, signature, lambda stats: [stats_of(stats)], guards)
        options.progress = report  # the variable keeps it alive

    k = integer(k, "k")
    stream = current_stream(init_view, weights_view)
    handle = create(
        "kmeans", lambda out: lib.rowfeed_kmeans_new(tensor.get(), k, options, out, stream)
    )
    result = KMeansResult(handle, tensor, ResultKind.of(rows))
    result.ids = ids
    if result.distinct_rows is not None:
        message = _few_distinct_rows(k, result.distinct_rows, tensor)
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return result
