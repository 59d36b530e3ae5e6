"""Searching an index file.

An `Index` owns a `rowfeed_index`, which maps the file. It is pickled as its path, with a value by
which `_reopen` knows that the file is still the same.
"""

import functools
import os
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import numpy as np

from . import _library
from ._arguments import (
    METRICS,
    ResultKind,
    current_stream,
    detached,
    matrix_view,
    optional_limit,
    pointer_of,
    rows_handle,
)
from ._arrays import Array, View, is_shards, vector
from ._errors import DTypeError, StaleHandleError
from ._handle import Handle
from ._library import CData, Path, call, create, ffi, handle_address, integer, is_path, lib
from ._store import FeatureStore, rows_and_ids, with_id_column
from ._strings import as_strings

INDEX_METRICS = {**METRICS, "cosine": lib.ROWFEED_METRIC_COSINE}
# A search for so few results is short enough that making its arrays shows in its time.
_FEW_RESULTS = 1 << 12


def _options(
    nprobe: int | None, ef_search: int | None, rerank: Any, candidates: int | None
) -> tuple[CData, Handle | None]:
    """The C options of a search, and the table that they point to, which must outlive their use."""
    numbers = (
        optional_limit(nprobe, "nprobe"),
        optional_limit(ef_search, "ef_search"),
        optional_limit(candidates, "candidates"),
    )
    if rerank is None:
        return _shared_options(*numbers), None
    options = _new_options(*numbers)
    if isinstance(rerank, (bool, int)):
        raise DTypeError(
            f"rerank is {rerank!r}, but must be the table of the index's rows; a number of "
            "candidates goes in candidates="
        )
    # A file may be a saved store, and shards may be stores, whose ids must not be lost.
    if is_path(rerank) or is_shards(rerank):
        rerank = FeatureStore(detached(rerank))
    if isinstance(rerank, FeatureStore):
        table = rerank._handle
        options.rerank_store = table.get()
    else:
        table = rows_handle(rerank)
        options.rerank_tensor = table.get()
    return options, table


def _new_options(nprobe: int, ef_search: int, candidates: int) -> CData:
    options = _library.options("index_search")
    options.nprobe = nprobe
    options.ef_search = ef_search
    options.candidates = candidates
    return options


_shared_options = functools.lru_cache(_new_options)


def table_and_ids(rows: Any, ids: Any, name: str | None = None) -> tuple[Handle, View | None]:
    """The rows of an index, with the `ids` if there are any, or else with a store's own.

    An index cannot hold strings, so the rows of a store that has those go by their numbers.
    """
    if ids is None:
        table, ids = rows_and_ids(detached(rows), name)
        return table, None if ids is None or ids.dtype == object else vector(ids, "ids")
    rows, name, ids = with_id_column(rows, name, ids)
    if as_strings(ids) is not None:
        raise DTypeError(
            "the ids are strings, but an index holds integers; leave them out, so that it gives "
            "row numbers, and look those up in the `ids` of a store"
        )
    return rows_handle(rows, name), vector(ids, "ids")


class Index:
    """A Faiss index file, mapped for searching. Make one with `Index.open`.

    A pickle holds the file's path and checksum, and loads only while the file has those bytes.
    """

    _handle: CData
    _info: CData
    _path: bytes

    def __init__(self, *_arguments: object) -> None:
        raise DTypeError("an Index comes from Index.open(path); build_index writes such a file")

    @classmethod
    def open(cls, path: Path) -> "Index":
        """Opens a file that rowfeed or Faiss wrote."""
        index = object.__new__(cls)
        name = _library.text(path, "path")
        index._handle = create("index", lib.rowfeed_index_open, name)
        index._info = _library.result("index_info", lib.rowfeed_index_get_info, index._handle)
        index._path = os.path.realpath(name)
        return index

    def __init_subclass__(cls) -> None:
        reduction.ForkingPickler.register(cls, _reduce_for_worker)

    @property
    def c_pointer(self) -> int:
        """The address of this object's `const rowfeed_index *`, for an extension."""
        return handle_address(self._handle)

    @functools.cached_property
    def _checksum(self) -> int:
        checksum = ffi.new("uint64_t *")
        call(lib.rowfeed_index_checksum, self._handle, checksum)
        return int(checksum[0])

    @property
    def _file_id(self) -> int:
        return int(self._info.file_id)

    def __reduce__(self) -> tuple[Callable[..., "Index"], tuple[Any, ...]]:
        return _reopen, (type(self), self._path, "_checksum", self._checksum)

    # The object is immutable, and copying it by pickle would read the whole file.
    def __copy__(self) -> "Index":
        return self

    def __deepcopy__(self, _memo: object) -> "Index":
        return self

    def __len__(self) -> int:
        return int(self._info.count)

    def __repr__(self) -> str:
        return f"Index({self.spec!r}, metric={self.metric!r}, dim={self.dim}, rows={len(self)})"

    @property
    def spec(self) -> str:
        """The factory string of its kind. That of a cosine index has `L2norm`."""
        return str(ffi.string(self._info.spec).decode())

    @property
    def metric(self) -> str:
        """One of "l2", "ip" and "cosine", which is the inner product after an `L2norm`."""
        return next(name for name, code in INDEX_METRICS.items() if code == self._info.metric)

    @property
    def dim(self) -> int:
        """The columns of a query."""
        return int(self._info.dim)

    @property
    def lists(self) -> int:
        """The number of inverted lists, or 0 for Flat."""
        return int(self._info.lists)

    @property
    def code_bytes(self) -> int:
        """Bytes in one row's code, without its id."""
        return int(self._info.code_bytes)

    @property
    def nprobe(self) -> int | None:
        """The default that the file sets, or None for Flat."""
        return int(self._info.nprobe) or None

    @property
    def ef_search(self) -> int | None:
        """The default that the file sets, or None if it has no graph."""
        return int(self._info.ef_search) or None

    def search(
        self,
        queries: Array,
        k: int,
        *,
        nprobe: int | None = None,
        ef_search: int | None = None,
        rerank: Any = None,
        candidates: int | None = None,
    ) -> tuple[Array, Array]:
        """The distances and ids of each query's best `k` rows, best first, both [n, k].

        `queries` is an array, a table or a path. Distances are squared, or are dot products or
        cosines. An id of -1 means that no more rows were found. A query visits `nprobe` lists,
        which a graph finds with `ef_search` centroids in play.

        `rerank` holds the rows of the index: a store that has their ids, or an array, a table or a
        path in which row `i` has the id `i`. The index then finds `candidates` for each query, by
        default `4 * k` and at least 100, and exact distances to those rows choose the results.
        """
        k = integer(k, "k")
        options, _kept_alive = _options(nprobe, ef_search, rerank, candidates)
        dim = self._info.dim
        plain = type(queries) is np.ndarray
        given = View(queries, "queries") if plain else matrix_view(queries, "queries")
        asked = queries.shape if plain else given.shape
        # Any other k or shape is the library's to refuse.
        fits = 0 < k <= lib.ROWFEED_INDEX_MAX_K and asked[-1:] == (dim,)
        shape = (*asked[:-1][:1], k if fits else 0)
        if plain and shape[0] * k <= _FEW_RESULTS:
            distances = np.empty(shape, np.float32)
            ids = np.empty(shape, np.int64)
            stream = ffi.NULL
        else:
            like = ResultKind.of(queries)
            stream = current_stream(given)
            distances = like.empty(shape, "float32")
            ids = like.empty(shape, "int64")
        distances_view = View(distances, "distances")
        ids_view = View(ids, "ids")
        call(
            lib.rowfeed_index_search,
            self._handle,
            given.pointer,
            k,
            options,
            distances_view.pointer,
            ids_view.pointer,
            stream,
        )
        return distances, ids

    def recall(
        self,
        rows: Any,
        queries: Array,
        k: int = 10,
        *,
        name: str | None = None,
        ids: Array | None = None,
        nprobe: int | None = None,
        ef_search: int | None = None,
        rerank: Any = None,
        candidates: int | None = None,
    ) -> float:
        """The share of the queries' `k` exact neighbours that `search` finds.

        `rows`, `name` and `ids` are what the index was built from. Every query is compared with
        every row. The other options are those of `search`.
        """
        k = integer(k, "k")
        options, _kept_alive = _options(nprobe, ef_search, rerank, candidates)
        share = ffi.new("double *")
        tensor, row_ids = table_and_ids(rows, ids, name)
        given = matrix_view(queries, "queries")
        call(
            lib.rowfeed_index_recall,
            self._handle,
            tensor.get(),
            pointer_of(row_ids),
            given.pointer,
            k,
            options,
            share,
        )
        return float(share[0])


def _reopen(cls: type[Index], path: bytes, attribute: str, expected: int) -> Index:
    """Pickles name this function, and the attribute by which the index is known."""
    index = cls.open(path)
    if getattr(index, attribute) != expected:
        raise StaleHandleError(
            f"{os.fsdecode(path)} is no longer the index that was pickled; put that file back, or "
            "open the new one with Index.open"
        )
    return index


def _reduce_for_worker(index: Index) -> tuple[Callable[..., Index], tuple[Any, ...]]:
    """A worker is on this machine, so it knows the file without reading all of it."""
    return _reopen, (type(index), index._path, "_file_id", index._file_id)


reduction.ForkingPickler.register(Index, _reduce_for_worker)
