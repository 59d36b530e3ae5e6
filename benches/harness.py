"""What the benchmarks share: fair timing, Markdown tables and a command line.

A benchmark module ends with:

    if __name__ == "__main__":
        harness.main(__doc__, WORKLOADS, run, packages=["torch"])

where `run(settings)` yields the tables of `settings.workloads`.
"""

import argparse
import ctypes
import gc
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import rowfeed

T = TypeVar("T")

# Idle OpenMP threads spin for a while, on the cores that the next contender needs.
SETTLE_SECONDS = 0.05


class BenchmarkError(Exception):
    """A benchmark cannot run, or its contenders disagree."""


@dataclass(frozen=True)
class Settings:
    """`main` gives `threads` to rowfeed; a benchmark must give it to its peers."""

    workloads: list[str]
    threads: int
    repeats: int


def median_times(
    contenders: Mapping[str, Callable[[], T]],
    *,
    check: Callable[[Mapping[str, T]], None],
    repeats: int,
    calls: int = 1,
    before: Callable[[], object] | None = None,
) -> dict[str, float]:
    """Returns each contender's median seconds per call.

    An untimed round warms everyone up and hands the outputs to `check`. Then the contenders take
    turns, so that a drift in the machine's speed falls on all alike. A turn makes `calls` calls.
    It starts after a pause, or straight after `before`, which is not timed.
    """
    check({name: contender() for name, contender in contenders.items()})
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            time.sleep(SETTLE_SECONDS)
            if before is not None:
                before()
            turns[name].append(_time(contender, calls))
    return {name: statistics.median(seconds) for name, seconds in turns.items()}


def _time(contender: Callable[[], object], calls: int) -> float:
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in range(calls):
            contender()
        return (time.perf_counter() - start) / calls
    finally:
        gc.enable()


def working_memory(call: Callable[[], object]) -> int:
    """The most bytes by which `call` raises this process's resident memory."""

    def status(key: str) -> int:
        return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    # Otherwise the call could reuse freed memory that is still resident.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def all_equal(outputs: Mapping[str, Any]) -> None:
    """A `check` for outputs that must be equal as arrays."""
    (first, expected), *others = outputs.items()
    for name, output in others:
        if not np.array_equal(np.asarray(output), np.asarray(expected)):
            raise BenchmarkError(f"{name} and {first} give different results")


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def speedup(ratio: float, target: float | None = None) -> tuple[str, str]:
    """The cells of a "Speed-up" and a "Target" column."""
    return f"{ratio:.2f}x", "" if target is None else verdict(f"{target:g}x", ratio >= target)


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    note: str = ""
    rows: list[Sequence[str]] = field(default_factory=list)

    def add(self, *cells: str) -> None:
        self.rows.append(cells)

    def add_mean(self, ratios: Sequence[float], target: float | None) -> None:
        """Adds a geometric mean under the last two columns, which `speedup` fills."""
        blanks = [""] * (len(self.columns) - 3)
        self.add("Geometric mean", *blanks, *speedup(statistics.geometric_mean(ratios), target))

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.columns, *self.rows, strict=True)]
        rows = [self.columns, ["-" * width for width in widths], *self.rows]
        grid = "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
        return "\n\n".join(filter(None, [f"### {self.title}", grid, self.note])) + "\n"


def _machine(settings: Settings, packages: Sequence[str]) -> str:
    model = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = ", ".join(f"{name} {version(name)}" for name in ["rowfeed", "numpy", *packages])
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} CPUs, "
        f"{memory:.0f} GiB, Linux {platform.release()}. "
        f"Threads: {settings.threads}. Repeats per median: {settings.repeats}.\n"
        f"Python {platform.python_version()}, {versions}.\n"
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=_positive,
        default=rowfeed.get_threads(),
        help="for rowfeed and its peers alike (default: %(default)s)",
    )
    parser.add_argument(
        "--repeats", type=_positive, default=5, help="timed turns (default: %(default)s)"
    )


def main(
    description: str | None,
    workloads: Iterable[str],
    run: Callable[[Settings], Iterable[Table]],
    *,
    packages: Sequence[str] = (),
    on_request: Sequence[str] = (),
) -> None:
    """The command line of one benchmark. `packages` are the peers whose versions to print.

    The workloads `on_request` run only if they are named.
    A missed target is only reported, since it depends on the machine. Wrong results fail the run.
    """
    usual = list(workloads)
    known = [*usual, *on_request]
    default = f"all but {', '.join(on_request)}" if on_request else "all"
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(known)} (default: {default})"
    )
    add_options(parser)
    arguments = parser.parse_args()
    for name in arguments.workloads:
        if name not in known:
            parser.error(f"there is no workload {name!r}; choose from {', '.join(known)}")
    chosen = [name for name in known if name in arguments.workloads] or usual
    settings = Settings(chosen, arguments.threads, arguments.repeats)
    rowfeed.set_threads(settings.threads)
    try:
        for table in run(settings):
            print(table, flush=True)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    print(_machine(settings, packages), flush=True)
