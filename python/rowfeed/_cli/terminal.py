"""All that the command prints: reports on standard output, and the rest on standard error."""

import contextlib
import json
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from .._ctrl_c import shielded
from .._errors import SystemCallError
from .flags import Report

# tqdm's own lock is a semaphore for many processes, which an exit by a signal would leak.
tqdm.set_lock(threading.RLock())


def _one_line(text: str) -> str:
    """A file's name may hold line breaks, or codes that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def log(line: str) -> None:
    """Prints a warning or an error on standard error, above any progress bar."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            tqdm.write(f"rowfeed: {_one_line(line)}\n", file=sys.stderr, end="")


def write(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SystemCallError(f"cannot write to standard output: {error.strerror}") from None


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(item)}" for key, item in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or value == []:
        return "none"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def show(report: Report, as_json: bool) -> None:
    if as_json:
        return write(json.dumps(report) + "\n")
    width = max(map(len, report)) + 2
    lines = []
    for key, value in report.items():
        if value is None and key.endswith("_error"):
            continue
        listed = isinstance(value, list) and value and isinstance(value[0], (dict, str))
        for i, item in enumerate(value if listed else [value]):
            lines.append(f"{'' if i else key:{width}}{_one_line(_text(item))}\n")
    write("".join(lines))


@contextlib.contextmanager
def stdout_discarded() -> Iterator[None]:
    """For what a library in C prints."""
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


class Progress:
    """A line on a terminal that shows a stage and how far it is. It is erased at the end."""

    def __init__(self, shown: bool, stage: str) -> None:
        self._shown = shown and _is_terminal()
        # On a terminal that reports a size of 0, tqdm would show nothing.
        self._has_size = self._shown and min(os.get_terminal_size(2)) > 0
        self._start(stage, done=0, total=0, note="")

    def update(self, stage: str, done: int = 0, total: int = 0, note: str = "") -> None:
        """Without a `total` there is no bar."""
        # A bar that Ctrl-C stops halfway through drawing could not be erased.
        with shielded():
            if (stage, total) == self._stage:
                self._bar.set_postfix_str(note, refresh=False)
                self._bar.update(done - self._bar.n)
            else:
                self._bar.close()
                self._start(stage, done, total, note)

    def decoding(self, done: int, total: int) -> None:
        """The `progress` of a table that is being opened."""
        self.update("decoding", done, total)

    def _start(self, stage: str, done: int, total: int, note: str) -> None:
        """Each stage has its own bar, and so its own rate and time left."""
        self._stage = stage, total
        self._bar = tqdm(
            desc=stage,
            initial=done,
            total=total or None,
            postfix=note,
            bar_format=None if total else "{desc}{postfix}",
            disable=not self._shown,
            dynamic_ncols=self._has_size,
            ncols=79,
            nrows=24,
            leave=False,
            miniters=0,  # so that a new note shows without a new count
        )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_exception: object) -> None:
        self._bar.close()
