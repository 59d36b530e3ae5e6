"""A C handle together with the Python memory that it reads."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ._arrays import Array, is_torch
from ._errors import ArgumentError
from ._library import CData

T = TypeVar("T")


class Handle:
    """Owns what `make` returns, and keeps alive the `lenders`, the arrays that it borrows.

    PyTorch frees a tensor's memory under its borrowers when it moves the tensor: on
    `share_memory_()`, or on sending it to a worker. The contents are the same afterwards, so `get`
    then calls `make` again. A handle made over another passes on that one's lenders, and calls its
    `get` inside `make`.
    """

    __slots__ = ("_addresses", "_earlier", "_make", "_movable", "_pointer", "_sizes", "lenders")

    def __init__(self, make: Callable[[], CData], lenders: Sequence[Array] = ()) -> None:
        self.lenders = tuple(lenders)
        self._movable = [lender for lender in lenders if is_torch(lender)]
        self._addresses = [tensor.data_ptr() for tensor in self._movable]
        self._sizes = [tensor.untyped_storage().nbytes() for tensor in self._movable]
        self._pointer = make()
        self._make = make if self._movable else None
        self._earlier: list[CData] = []  # kept, since a graph may have captured their addresses

    def get(self) -> CData:
        if (make := self._make) is not None:
            addresses = [tensor.data_ptr() for tensor in self._movable]
            if addresses != self._addresses:
                self._ensure_whole()
                self._earlier.append(self._pointer)
                self._pointer = make()
                self._addresses = addresses
        return self._pointer

    def _ensure_whole(self) -> None:
        for tensor, size in zip(self._movable, self._sizes, strict=True):
            if (left := tensor.untyped_storage().nbytes()) < size:
                raise ArgumentError(
                    f"the storage of a borrowed tensor has been resized from {size} bytes to "
                    f"{left}; make the table with UnifiedTensor(rows, copy=True)"
                )

    def use(self, read: Callable[[CData], T]) -> T:
        """`read(handle)`, again if another thread has moved the rows meanwhile."""
        while True:
            pointer = self.get()
            found = read(pointer)
            if self.get() is pointer:
                return found

    def guard(self) -> Callable[[], None]:
        """A check for after each callback of a call that starts now, and cannot follow a move."""
        tensors = self._movable if self.follows_moves else []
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

    def stop_following(self) -> None:
        """For after an export, from when on the C object reads its own copy of the rows."""
        self._make = None
