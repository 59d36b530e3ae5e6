"""The result of k-means: its centroids, the labels of the rows that were fitted, and its file.

The library's handle has labels only after a fit with a cap, or from a file. Otherwise the result
keeps the rows, and labels them when it is first asked.
"""

import dataclasses
from typing import Any

import numpy as np

from . import _library
from ._arguments import (
    Device,
    ResultKind,
    current_stream,
    device_array,
    optional_view,
    pointer_of,
    rows_handle,
    shape_of,
)
from ._arrays import Array, View, int64_column
from ._errors import ArgumentError
from ._handle import Handle
from ._library import CData, Path, call, check, create, ffi, handle_address, lib
from ._strings import Strings, as_strings

_ENDINGS = {
    lib.ROWFEED_KMEANS_ITERATION_LIMIT: "iteration_limit",
    lib.ROWFEED_KMEANS_CONVERGED: "converged",
    lib.ROWFEED_KMEANS_FEW_DISTINCT_ROWS: "few_distinct_rows",
}
_NUMPY = ResultKind(torch=False, gpu=None)


@dataclasses.dataclass(frozen=True)
class KMeansStats:
    """What happened in one iteration. Two are equal if all but their `seconds` are."""

    restart: int
    """Which of the runs it is, from 0."""
    iteration: int
    """The iteration's number in that run, from 0."""
    objective: float
    """The objective under the centroids that the iteration began with."""
    seconds: float = dataclasses.field(compare=False)
    """The time that the iteration took."""
    imbalance: float
    """How unequal the clusters are. It is 1 if all weigh the same."""
    splits: int
    """The number of empty clusters that were refilled."""


def stats_of(struct: CData) -> KMeansStats:
    return KMeansStats(*(getattr(struct, field.name) for field in dataclasses.fields(KMeansStats)))


class KMeansResult:
    """What `kmeans` returns. It holds on to the rows until their labels have been computed.

    A pickle holds all of it but the rows, so pickling computes `labels` and `distances`.
    """

    centroids: Array
    """The centroids, as float32 [k, d]."""
    stats: list[KMeansStats]
    """What happened in each iteration of the run that was kept."""
    ending: str
    """Why the run ended: "iteration_limit", "converged" or "few_distinct_rows"."""
    distinct_rows: int | None
    """The number of distinct rows if that is under k, and otherwise None."""
    ids: Array = None
    """The id of each row, if `kmeans` was given those."""

    _labels: Array = None
    _distances: Array = None
    _rows: Handle | None = None
    _checksum: int | None = None
    # Whether it has been given rows, as against loaded from a file without labels.
    _had_rows = True

    def __init__(self, handle: CData, rows: Handle | None, like: ResultKind) -> None:
        self._handle = handle
        self._like = like
        info = _library.result("kmeans_info", lib.rowfeed_kmeans_get_info, handle)
        if info.labelled_rows >= 0:
            self._labels, self._distances = self._held_labels(info.labelled_rows)
        elif rows is not None:
            self._rows = rows
            self._checksum = self._checksum_of(rows)
        else:
            self._had_rows = False
        self.centroids = like.empty((info.k, info.dim), "float32")
        view = View(self.centroids, "out")
        check(lib.rowfeed_kmeans_get_centroids(handle, view.pointer, current_stream(view)))
        self.stats = [
            stats_of(_library.result("kmeans_stats", lib.rowfeed_kmeans_get_stats, handle, i))
            for i in range(info.iterations)
        ]
        self.ending = _ENDINGS[info.ending]
        self.distinct_rows = info.distinct_rows or None

    @classmethod
    def load(cls, path: Path, *, device: Device = None) -> "KMeansResult":
        """Reads what `save` wrote, as NumPy arrays. `device` is where `predict` will work."""
        options = _library.options("kmeans")
        devices = device_array(device)
        options.devices = devices
        options.device_count = len(devices)
        handle = create("kmeans", lib.rowfeed_kmeans_load, _library.text(path, "path"), options)
        result = cls(handle, None, _NUMPY)
        result.ids = result._held_ids()
        return result

    @property
    def c_pointer(self) -> int:
        """The address of this object's `const rowfeed_kmeans *`, for an extension."""
        return handle_address(self._handle)

    @property
    def labels(self) -> Array:
        """The label of every row that was fitted, under `centroids`, as int64.

        Without `max_cluster_rows` it is computed on first use, which is an error if the rows have
        changed since the fit.
        """
        self._label_rows()
        if self._labels is None:
            raise self._unknown("labels")
        return self._labels

    @property
    def distances(self) -> Array:
        """Each fitted row's squared distance from the centroid that its label names, as float32.

        If the fit was spherical, it is their dot product. It is computed together with `labels`.
        """
        self._label_rows()
        if self._distances is None:
            raise self._unknown("distances")
        return self._distances

    def predict(
        self, rows: Any, *, name: str | None = None, return_distances: bool = False
    ) -> Array:
        """The nearest centroid of each of any other rows, as int64. No cap applies to them.

        `name` picks a column. With `return_distances` it gives the pair `(labels, distances)`.
        """
        table = rows_handle(rows, name)
        labels, distances = self._predict(table, ResultKind.of(rows), return_distances)
        return (labels, distances) if return_distances else labels

    def save(self, path: Path, *, labels: bool = True) -> None:
        """Writes the result to a file, atomically, for `load` or `rowfeed assign`.

        It computes the labels if need be. With `labels=False` it leaves out `labels`, `distances`
        and `ids`, and the file is about as large as the centroids.
        """
        options = _library.options("kmeans_save")
        options.omit_labels = not (labels and self._had_rows)
        if not options.omit_labels:
            # The variables keep alive what the options point to.
            label_view = View(self.labels, "labels")
            distance_view = View(self.distances, "distances")
            strings = as_strings(self.ids)
            integers = None
            if self.ids is not None and strings is None:
                integers = int64_column(self.ids, "ids")
            id_view = optional_view(integers, "ids")
            options.labels = label_view.pointer
            options.distances = distance_view.pointer
            options.ids = pointer_of(id_view)
            options.string_ids = ffi.NULL if strings is None else strings.pointer
        call(lib.rowfeed_kmeans_save, self._handle, _library.text(path, "path"), options)

    def __getstate__(self) -> dict[str, Any]:
        self._label_rows()
        serialized = _library.listed("uint8_t", lib.rowfeed_kmeans_serialize, self._handle)
        return {**vars(self), "_handle": bytes(ffi.buffer(serialized)), "_rows": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        stored = state["_handle"]
        if isinstance(stored, bytes):
            function = lib.rowfeed_kmeans_deserialize
            self._handle = create("kmeans", function, stored, len(stored), ffi.NULL)
            return
        # A stored pickle may have the centroids alone.
        options = _library.options("kmeans")
        options.spherical = state["_spherical"]
        centroids = View(stored, "centroids")
        function = lib.rowfeed_kmeans_from_centroids
        self._handle = create(
            "kmeans", lambda out: function(centroids.pointer, options, out, ffi.NULL)
        )

    def _unknown(self, name: str) -> ArgumentError:
        if not self._had_rows or self._labels is not None:
            return ArgumentError(f"the result was saved without {name}; call `predict` on the rows")
        return ArgumentError(
            f"the rows have changed since the fit, so their {name} are not known; read `{name}` "
            "before you change them, call `predict` for the new rows, or save with labels=False"
        )

    def _checksum_of(self, rows: Handle) -> int | None:
        """None for rows that are not borrowed: those cannot change, or the library sees it."""
        if not rows.lenders.arrays:
            return None
        checksum = ffi.new("uint64_t *")
        call(lib.rowfeed_kmeans_checksum_rows, self._handle, rows.get(), checksum)
        return int(checksum[0])

    def _label_rows(self) -> None:
        """Labels the rows that were fitted, if it still has them and they have not changed."""
        rows = self._rows
        if rows is not None and self._checksum_of(rows) == self._checksum:
            self._labels, self._distances = self._predict(rows, self._like, with_distances=True)
            self._rows = None

    def _predict(self, rows: Handle, like: ResultKind, with_distances: bool) -> tuple[Array, Array]:
        shape = shape_of(rows)[:1]
        labels = like.empty(shape, "int64")
        distances = like.empty(shape, "float32") if with_distances else None
        views = View(labels, "labels"), optional_view(distances, "distances")
        stream = current_stream(*views)
        call(lib.rowfeed_kmeans_predict, self._handle, rows.get(), *map(pointer_of, views), stream)
        return labels, distances

    def _held_labels(self, rows: int) -> tuple[Array, Array]:
        labels = self._like.empty((rows,), "int64")
        distances = self._like.empty((rows,), "float32")
        views = View(labels, "labels"), View(distances, "distances")
        stream = current_stream(*views)
        call(lib.rowfeed_kmeans_get_labels, self._handle, *map(pointer_of, views), stream)
        return labels, distances

    def _held_ids(self) -> Array:
        if self._labels is None:
            return None
        strings = ffi.new("rowfeed_strings *")
        check(lib.rowfeed_kmeans_get_string_ids(self._handle, strings))
        if strings.starts:
            return Strings.of_c(strings).to_numpy()
        integers = ffi.new("const int64_t **")
        check(lib.rowfeed_kmeans_get_ids(self._handle, integers))
        if not integers[0]:
            return None
        return np.frombuffer(ffi.buffer(integers[0], 8 * len(self._labels)), np.int64).copy()
