"""A C handle together with the Python memory that it reads.

The library borrows arrays by address. A `Handle` keeps those arrays alive, and notices when PyTorch
has moved one: it then makes the C object again. To notice, it compares each tensor's `data_ptr()`
with the one that it saw last. A call that reads only a few of many tensors names those, so that its
cost does not grow with the number of shards.
"""

import bisect
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from ._arrays import Array, can_move
from ._errors import ArgumentError
from ._library import CData, result

T = TypeVar("T")

# Up to this many tensors, a look at each costs less than finding those that a gather reads.
_FEW_TENSORS = 32


@dataclasses.dataclass(slots=True)
class Lenders:
    """The arrays that a table borrows, and which rows are in those that PyTorch can move.

    A row that is in none of the `tensors` counts as being in the next one, or else in the last.
    That only costs a needless look at that tensor.
    """

    arrays: Sequence[object] = ()  # all that must stay alive, perhaps in nested lists
    tensors: Sequence[Array] = ()  # the PyTorch tensors that hold rows, in the order of those rows
    stops: Sequence[int] = ()  # for each tensor, the table's row after its last
    ordered: bool = True  # false for a selection, whose rows may be in any of the tensors

    def tensors_of_rows(self, rows: Array) -> set[int]:
        """The positions in `tensors` of those that hold these rows."""
        stops = self.stops
        last = len(stops) - 1
        return {bisect.bisect_right(stops, row, 0, last) for row in rows.ravel().tolist()}

    def slice(self, start: int, stop: int) -> tuple["Lenders", range | None]:
        """The lenders of a slice of the table, and the `touched` with which to make it."""
        if not self.tensors or not self.ordered:
            return self, None
        if len(self.tensors) == 1:  # the usual table, which needs no search
            return Lenders(self.arrays, self.tensors, [stop - start]), None
        first = bisect.bisect_right(self.stops, start)
        end = min(bisect.bisect_left(self.stops, stop) + 1, len(self.stops))
        stops = [min(row, stop) - start for row in self.stops[first:end]]
        return Lenders(self.arrays, self.tensors[first:end], stops), range(first, end)


NO_LENDERS = Lenders()


class Handle:
    """Owns what `make` returns, and keeps alive the `lenders`, the arrays that it borrows.

    PyTorch frees a tensor's memory under its borrowers when it moves the tensor: on
    `share_memory_()`, or on sending it to a worker. The contents are the same afterwards, so `get`
    then calls `make` again. A handle made over another passes on that one's lenders, and calls its
    `get` inside `make`.
    """

    __slots__ = ("_addresses", "_earlier", "_make", "_pointer", "_sizes", "follows_many", "lenders")

    def __init__(self, make: Callable[[], CData], lenders: Lenders = NO_LENDERS) -> None:
        tensors = lenders.tensors
        self.lenders = lenders
        # Whether it pays to pass `touched`.
        self.follows_many = len(tensors) > _FEW_TENSORS and lenders.ordered
        self._addresses = [tensor.data_ptr() for tensor in tensors]
        self._sizes = [tensor.untyped_storage().nbytes() for tensor in tensors]
        self._pointer = make()
        self._make = make if tensors else None
        self._earlier: list[CData] = []  # kept, since a graph may have captured their addresses

    def get(self, touched: Collection[int] | None = None) -> CData:
        """The C object, over the present addresses of its tensors.

        With `touched`, positions in `lenders.tensors`, only the rows in those may be read.
        """
        if (make := self._make) is not None and (touched is None or self._any_moved(touched)):
            addresses = [tensor.data_ptr() for tensor in self.lenders.tensors]
            if addresses != self._addresses:
                self._ensure_whole()
                self._earlier.append(self._pointer)
                self._pointer = make()
                self._addresses = addresses
        return self._pointer

    def _any_moved(self, positions: Collection[int]) -> bool:
        tensors = self.lenders.tensors
        addresses = self._addresses
        for position in positions:  # noqa: SIM110 (`any` takes twice as long for so few)
            if tensors[position].data_ptr() != addresses[position]:
                return True
        return False

    def _ensure_whole(self) -> None:
        for tensor, size in zip(self.lenders.tensors, self._sizes, strict=True):
            if (left := tensor.untyped_storage().nbytes()) < size:
                raise ArgumentError(
                    f"the storage of a borrowed tensor has been resized from {size} bytes to "
                    f"{left}; make the table with UnifiedTensor(rows, copy=True)"
                )

    def use(self, read: Callable[[CData], T], touched: Collection[int] | None = None) -> T:
        """`read(handle)`, again if another thread has moved the rows meanwhile."""
        while True:
            pointer = self.get(touched)
            try:
                found = read(pointer)
            except ArgumentError:
                # The output may lie where an untouched tensor was, and so seem to overlap the rows.
                if touched is None or self.get() is pointer:
                    raise
            else:
                if self.get(touched) is pointer:
                    return found

    def guard(self) -> Callable[[], None]:
        """A check for after each callback of a call that starts now, and cannot follow a move."""
        tensors = self.lenders.tensors if self.follows_moves else []
        addresses = [tensor.data_ptr() for tensor in tensors]

        def ensure_unmoved() -> None:
            if [tensor.data_ptr() for tensor in tensors] != addresses:
                raise ArgumentError(
                    "PyTorch has moved the rows in memory during a callback, as it does on "
                    "share_memory_() and on sending them to a worker; share them before the call, "
                    "or pass UnifiedTensor(rows, copy=True)"
                )

        return ensure_unmoved

    @property
    def follows_moves(self) -> bool:
        return self._make is not None

    @property
    def can_move(self) -> bool:
        """Whether PyTorch could free rows that the C object reads. No other thread may read it."""
        return self.follows_moves and any(map(can_move, self.lenders.tensors))

    def stop_following(self) -> None:
        """For after an export, from when on the C object reads its own copy of the rows."""
        self._make = None
        self.follows_many = False


def join_lenders(parts: Sequence[Handle], get_layout: Callable[..., int]) -> Lenders:
    """The lenders of a table that has the rows of the parts, one after another.

    `get_layout` is the C function for the parts' kind, tensors or stores.
    """
    arrays = [part.lenders.arrays for part in parts if part.lenders.arrays]
    tensors = [tensor for part in parts for tensor in part.lenders.tensors]
    if not all(part.lenders.ordered for part in parts):
        return Lenders(arrays, tensors, ordered=False)
    stops: list[int] = []
    first_row = 0
    for part in parts:
        stops.extend([first_row + stop for stop in part.lenders.stops])
        if len(stops) == len(tensors):
            break
        first_row += result("layout", get_layout, part.get()).shape[0]
    return Lenders(arrays, tensors, stops)
