"""Finds the ranks that a failed collective of torch.distributed was waiting for.

Gloo's errors name none. So a rank that has waited a while notes in the group's store which
collective it is in. After a failure, the ranks without that note are the missing ones.
"""

import contextlib
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import _threads
from ._comm_engine import name_ranks

# The seconds that a rank waits in a collective before it leaves a note.
NOTE_SECONDS = 0.25
# The store may be served by the very rank that is stopped.
_STORE_SECONDS = 2.0
# No message is ever sent with this tag.
_UNUSED_TAG = 0x726F7766

# For each group, how many collectives all communicators over it have begun.
_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def count_collective(group: Any) -> None:
    _counts[group] = _counts.get(group, 0) + 1


def _with_store(group: Any, work: Callable[[Any], object], seconds: float) -> None:
    def run() -> None:
        # Older releases of PyTorch hide the store, and its server may have gone.
        with contextlib.suppress(AttributeError, RuntimeError):
            work(group.get_group_store())

    with contextlib.suppress(RuntimeError):  # the system has no thread to spare
        _threads.start("rowfeed-ranks", run).join(seconds)


def note_arrival(group: Any) -> None:
    key = f"rowfeed/arrived/{group.rank()}"
    count = str(_counts[group])
    _with_store(group, lambda store: store.set(key, count), NOTE_SECONDS)


def _arrived(group: Any) -> set[int] | None:
    """The ranks that have noted this collective, or None if the store does not answer."""
    ranks = range(group.size())
    counts: list[int] = []

    def read(store: Any) -> None:
        # Unlike `get`, `add` does not wait for a key that is absent.
        counts.extend([store.add(f"rowfeed/arrived/{rank}", 0) for rank in ranks])

    _with_store(group, read, _STORE_SECONDS)
    return {rank for rank in ranks if counts[rank] >= _counts[group]} if counts else None


def _is_disconnected(group: Any, rank: int) -> bool:
    """Gloo refuses at once to receive from a rank whose connection has closed."""
    try:
        group.recv([torch.zeros(1, device="cpu")], rank, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


def describe_missing(group: Any, timed_out: bool) -> str | None:
    """Says which ranks the latest collective failed for want of, as far as that can be known."""
    note_arrival(group)
    others = [rank for rank in range(group.size()) if rank != group.rank()]
    # After a timeout, Gloo has closed all of this rank's connections itself.
    gone = [] if timed_out else [rank for rank in others if _is_disconnected(group, rank)]
    arrived = _arrived(group) or set()
    if dead := [rank for rank in gone if rank not in arrived]:
        return f"{name_ranks(dead)} died or left the group"
    time.sleep(2 * NOTE_SECONDS)  # for those that have only just come
    if (noted := _arrived(group)) is None:
        return None
    if absent := [rank for rank in others if rank not in noted]:
        return f"{name_ranks(absent)} did not arrive"
    return f"{name_ranks(gone)} died or gave up waiting" if gone else None
