"""The distributed assigner of Faiss's Python k-means, over an `Assigner`.

Rank 0 drives. Each call first sends its arguments to the other ranks, which have passed None. All
then make the same call to the assigner, and rank 0 collects the labels and the distances.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import _arrays
from ._arguments import Device, ResultKind, detached, rows_handle
from ._arrays import Array
from ._cluster import Assigner
from ._comm import Communicator, collective, torch_world
from ._errors import ArgumentError, DTypeError
from ._tensor import as_tensor


class DatasetAssign:
    """What `faiss.contrib.clustering.kmeans` takes as its data, over the rows of all ranks.

    `x` is this rank's rows, of any number. The ranks are those of `comm`, or else of
    torch.distributed if that is set up. Making one is collective, and so are `get_subset` and
    `assign_to`: ranks other than 0 pass None to those, and get None.
    """

    def __init__(self, x: Any, comm: Communicator | None = None, device: Device = None) -> None:
        self._comm = comm = torch_world() if comm is None else comm
        with collective(comm):
            self._rows = as_tensor(rows_handle(x))
        self._like = ResultKind.of(x)
        self._device = device
        self._assigner = Assigner(self._rows, device=device, comm=comm)
        self._weights: Array = None  # on rank 0, those that the assigner has
        self._is_driver = comm is None or comm.rank == 0
        self._first = 0  # the number of this rank's first row
        if comm is not None:
            counts = comm.gather(np.array([len(self._rows)]))
            self._first = int(self._from_driver(lambda: counts, np.int64)[: comm.rank].sum())

    def count(self) -> int:
        """The number of rows on all ranks."""
        return self._assigner.count()

    def dim(self) -> int:
        """The number of columns."""
        return self._rows.shape[1]

    def get_subset(self, indices: Array | None) -> Array | None:
        """The rows with these numbers, as float32. They are a PyTorch tensor if `x` is one."""
        numbers = self._from_driver(
            lambda: _arrays.int64_column(_given(indices, "indices"), "indices"), np.int64
        )
        rows = self._assigner.subset(numbers)
        return _as_kind(rows, self._like) if self._is_driver else None

    def assign_to(
        self, centroids: Array | None, weights: Array | None = None
    ) -> tuple[Array, Array, Array] | None:
        """The label and the squared distance of every rank's rows, and each centroid's sum.

        `weights` has one for each of those rows. The labels are a NumPy array, and the other two
        are float32 arrays of the kind of `centroids`.
        """
        shared = self._from_driver(lambda: _on_host(centroids, "centroids"), np.float32)
        self._set_weights(weights)
        found = self._assigner.assign(shared)
        labels = found.labels
        distances = found.distances
        if self._comm is not None:
            labels = self._comm.gather(labels)
            distances = self._comm.gather(distances)
        if not self._is_driver:
            return None
        like = ResultKind.of(centroids)
        return labels, _as_kind(distances, like), _as_kind(found.sums.astype(np.float32), like)

    def _set_weights(self, weights: Array | None) -> None:
        """An assigner has its weights from the start, so other weights need a new one."""

        def new_weights() -> Array:
            """None are sent while they stay the same, and no weights are all ones."""
            if weights is None and self._weights is None:
                return np.empty(0)
            given = np.ones(self.count()) if weights is None else _on_host(weights, "weights")
            if given.shape != (self.count(),):
                raise ArgumentError(
                    f"weights has shape {list(given.shape)}, but all ranks have {self.count()} rows"
                )
            return np.empty(0) if np.array_equal(given, self._weights) else given

        shared = self._from_driver(new_weights, np.float64)
        if shared.size:
            mine = shared[self._first : self._first + len(self._rows)]
            self._assigner = Assigner(
                self._rows, weights=mine, device=self._device, comm=self._comm
            )
            self._weights = shared if self._is_driver and weights is not None else None

    def _from_driver(self, make: Callable[[], Array], dtype: Any) -> Array:
        """A copy, on every rank, of the vector or the matrix that `make` gives on rank 0."""
        comm = self._comm
        header = np.zeros(3, np.int64)  # the number of axes, and their lengths
        with collective(comm):
            if self._is_driver:
                array = np.array(make(), dtype, order="C")
                if array.ndim not in (1, 2):
                    raise ArgumentError(
                        f"an array has shape {list(array.shape)}, but needs one axis or two"
                    )
                header[: 1 + array.ndim] = array.ndim, *array.shape
        if comm is not None:
            comm.broadcast(header)
            with collective(comm):
                if not self._is_driver:
                    array = np.empty(header[1 : 1 + header[0]], dtype)
            comm.broadcast(array)
        return array


def _given(value: Array | None, name: str) -> Array:
    if value is None:
        raise DTypeError(f"{name} is None on rank 0, but only the other ranks may pass None")
    return value


def _on_host(value: Array | None, name: str) -> Array:
    value = detached(_given(value, name))
    return np.asarray(value.cpu().double() if _arrays.is_torch(value) else value)


def _as_kind(array: Array, like: ResultKind) -> Array:
    if not like.torch:
        return array
    tensor = _arrays.as_torch(array)
    return tensor if like.gpu is None else tensor.cuda(like.gpu)
