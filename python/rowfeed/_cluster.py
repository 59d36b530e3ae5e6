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
    is_false,
    matrix_view,
    optional_limit,
    optional_view,
    pointer_of,
    rows_handle,
    shape_of,
)
from ._arrays import Array, View, immovable, int64_column, integers, scores, snapshot
from ._comm import Communicator, collective, collective_with_comm, pointer
from ._errors import ArgumentError, DTypeError
from ._handle import Handle
from ._library import CData, Path, call, check, create, ffi, handle_address, integer, lib
from ._store import with_id_column
from ._strings import as_strings

__all__ = ["Assigner", "Assignment", "KMeansResult", "KMeansStats", "instruction_set", "kmeans"]

_STARTS = {"random": lib.ROWFEED_KMEANS_INIT_RANDOM, "kmeans++": lib.ROWFEED_KMEANS_INIT_PLUS_PLUS}
_ENDINGS = {
    lib.ROWFEED_KMEANS_ITERATION_LIMIT: "iteration_limit",
    lib.ROWFEED_KMEANS_CONVERGED: "converged",
    lib.ROWFEED_KMEANS_FEW_DISTINCT_ROWS: "few_distinct_rows",
}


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

    labels: Array  # int64 [n]
    distances: Array  # float32 [n]: squared distances, or dot products
    sums: Array  # float64 [k, d]: of weight times row
    counts: Array  # float64 [k]: total weights; without weights, numbers of rows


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


@dataclasses.dataclass(frozen=True)
class KMeansStats:
    """What happened in one iteration."""

    restart: int
    iteration: int
    objective: float  # under the centroids that the iteration began with
    seconds: float
    imbalance: float  # 1 if all clusters weigh the same
    splits: int  # empty clusters that were refilled


def _stats(struct: CData) -> KMeansStats:
    return KMeansStats(*(getattr(struct, field.name) for field in dataclasses.fields(KMeansStats)))


class KMeansResult:
    """What `kmeans` returns. It holds on to the rows until `labels` has been computed.

    A pickle holds all of it but the rows, so pickling computes `labels`.
    """

    centroids: Array  # float32 [k, d]
    stats: list[KMeansStats]  # of the run that was kept
    ending: str  # "iteration_limit", "converged" or "few_distinct_rows"
    distinct_rows: int | None  # their number, if it is under k
    ids: Array = None  # the id of each row, if `kmeans` was given those

    def __init__(self, handle: CData, rows: Handle, like: ResultKind, spherical: bool) -> None:
        self._handle = handle
        self._like = like
        self._spherical = spherical
        self._rows: Handle | None = rows
        self._labels: Array = None
        self._checksum = self._checksum_of(rows)
        self.centroids = self._fitted_centroids(like)
        info = _library.result("kmeans_info", lib.rowfeed_kmeans_get_info, handle)
        self.stats = [
            _stats(_library.result("kmeans_stats", lib.rowfeed_kmeans_get_stats, handle, i))
            for i in range(info.iterations)
        ]
        self.ending = _ENDINGS[info.ending]
        self.distinct_rows = info.distinct_rows or None

    @property
    def c_pointer(self) -> int:
        """The address of this object's `const rowfeed_kmeans *`, for an extension."""
        return handle_address(self._handle)

    @property
    def labels(self) -> Array:
        """The label of every row that was fitted, under `centroids`, as int64.

        It is computed on first use, which is an error if the rows have changed since the fit.
        """
        if not self._compute_labels():
            raise ArgumentError(
                "the rows have changed since the fit, so their labels are not known; read `labels` "
                "before you change them, or call `predict` for the new rows"
            )
        return self._labels

    def predict(self, rows: Any) -> Array:
        """The labels of any other rows, as int64."""
        return self._predict(rows_handle(rows), ResultKind.of(rows))

    def __getstate__(self) -> dict[str, Any]:
        self._compute_labels()
        fitted = self._fitted_centroids(ResultKind(torch=False, gpu=None))
        return {**vars(self), "_handle": fitted, "_rows": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        options = _library.options("kmeans")
        options.spherical = self._spherical
        fitted = View(state["_handle"], "centroids")
        function = lib.rowfeed_kmeans_from_centroids
        self._handle = create(
            "kmeans", lambda out: function(fitted.pointer, options, out, ffi.NULL)
        )

    def _fitted_centroids(self, like: ResultKind) -> Array:
        info = _library.result("kmeans_info", lib.rowfeed_kmeans_get_info, self._handle)
        centroids = like.empty((info.k, info.dim), "float32")
        view = View(centroids, "out")
        check(lib.rowfeed_kmeans_get_centroids(self._handle, view.pointer, current_stream(view)))
        return centroids

    def _checksum_of(self, rows: Handle) -> int | None:
        """None for rows that are not borrowed: those cannot change, or the library sees it."""
        if not rows.lenders.arrays:
            return None
        checksum = ffi.new("uint64_t *")
        call(lib.rowfeed_kmeans_checksum_rows, self._handle, rows.get(), checksum)
        return int(checksum[0])

    def _compute_labels(self) -> bool:
        """Whether the labels are there now."""
        rows = self._rows
        if rows is not None and self._checksum_of(rows) == self._checksum:
            self._labels = self._predict(rows, self._like)
            self._rows = None
        return self._labels is not None

    def _predict(self, rows: Handle, like: ResultKind) -> Array:
        labels = like.empty(shape_of(rows)[:1], "int64")
        view = View(labels, "labels")
        stream = current_stream(view)
        call(lib.rowfeed_kmeans_predict, self._handle, rows.get(), view.pointer, ffi.NULL, stream)
        return labels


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
        if not callable(progress):
            raise DTypeError(f"progress is {progress!r}, but must be callable")
        ensure_unmoved = tensor.guard()

        def tell(_context: CData, stats: CData) -> bool:
            answer = progress(_stats(stats))
            ensure_unmoved()
            return is_false(answer)

        report = _library.callback("int32_t(void *, const rowfeed_kmeans_stats *)", tell)
        options.progress = report  # the variable keeps it alive

    k = integer(k, "k")
    stream = current_stream(init_view, weights_view)
    handle = create(
        "kmeans", lambda out: lib.rowfeed_kmeans_new(tensor.get(), k, options, out, stream)
    )
    result = KMeansResult(handle, tensor, ResultKind.of(rows), bool(spherical))
    result.ids = ids
    if result.distinct_rows is not None:
        message = _few_distinct_rows(k, result.distinct_rows, tensor)
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return result
