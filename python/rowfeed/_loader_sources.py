"""What a loader asks of its source of ids.

A `Source` keeps the place between passes, and saves and restores it. A `SourcePass` makes the C
loader for one pass, and hears of each batch that the loop receives, so that the place never counts
what was only read ahead. `_loader_samplers` and `_loader_iterables` have the two kinds.
"""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ._library import CData


class IdsForm(NamedTuple):
    """How the ids of a batch are handed out."""

    torch: bool = False  # they were a PyTorch tensor, and so the rows are
    keyed: bool = False  # as a dict, with each table's own
    marked: bool = False  # with a sampler's marks
    given: Any = None  # a copy of the source's own, if some are strings


class SourcePass(abc.ABC):
    """Its steps are those of its C loader."""

    @abc.abstractmethod
    def constructor(self) -> tuple[Callable[..., int], tuple[object, ...]]:
        """The C function that makes the loader, and its arguments before the options."""

    @abc.abstractmethod
    def form_of(self, step: int) -> IdsForm: ...

    @abc.abstractmethod
    def note_handed(self, step: int) -> None: ...

    def position(self, loader: CData) -> None:  # noqa: B027
        """Moves the new C loader to where the pass starts."""

    def note_end(self) -> None:  # noqa: B027
        """The loop has been told that the pass is over."""

    def has_moved(self) -> bool:
        """Whether the source has been moved, so that what was read ahead is void."""
        return False

    def take_failure(self, step: int) -> Exception | None:
        """For a batch that has failed: the exception, if the source raised it."""
        return None


class Source(abc.ABC):
    is_iterator = False  # it has only one pass

    @abc.abstractmethod
    def start_pass(self) -> SourcePass: ...

    @abc.abstractmethod
    def length(self) -> int: ...

    @abc.abstractmethod
    def set_epoch(self, epoch: int) -> None: ...

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
