"""The `rowfeed` command. Each command's module declares its flags, and runs it for a report.

`flags` has the parser, `terminal` prints, `files` opens inputs and writes outputs, and `job` joins
the other ranks under a launcher. `main` turns any failure into one line and an exit status.

The commands are `kmeans` and `assign`, which share `labels`; `dedup`, which writes `id_lists`;
`index`, `partition`, `convert` and `info`; and `doctor`, which runs `gpu_checks`.
"""

import contextlib
import io
import os
import signal
import sys
import warnings
from typing import NoReturn

from .._errors import Error
from .._library import __version__
from . import assign, convert, dedup, doctor, index, info, kmeans, partition, terminal
from .flags import DEFAULT_TIMEOUT, Parser, UsageError
from .job import Job


def parser() -> Parser:
    root = Parser(
        prog="rowfeed",
        description="Deduplicate, cluster, index, partition and convert tables of rows.",
    )
    root.add_argument("--version", action="version", version=f"rowfeed {__version__}")
    commands = root.commands()
    for module in (kmeans, assign, dedup, index, partition, convert, info, doctor):
        module.declare(commands)
    return root


def _run(job: Job) -> None:
    try:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            flags = parser().parse_args()
    except SystemExit:  # after the help or the version
        return terminal.write(printed.getvalue() if job.rank == 0 else "")
    if "timeout" in flags:
        job.join(flags.timeout or DEFAULT_TIMEOUT)
    elif job.rank > 0:
        return None  # the command is work for one process
    report = flags.run(flags, job)
    job.leave()
    if job.rank == 0:
        terminal.show(report, as_json=flags.json)
        if problems := report.get("problems"):
            raise Error(f"{problems[0]} (problem 1 of {len(problems)})")


def main() -> NoReturn:
    job = Job()

    def warn(message: object, *_where: object, **_more: object) -> None:
        if job.rank == 0:
            terminal.log(f"warning: {message}")

    warnings.showwarning = warn
    try:
        _run(job)
    except BrokenPipeError:
        _die_of(signal.SIGPIPE)
    except KeyboardInterrupt as error:
        job.fail(error, "interrupted")
        _die_of(signal.SIGINT)
    except Exception as error:
        # Under a launcher even a bug must reach the other ranks, which would wait for this one.
        known = isinstance(error, (Error, OSError))
        job.fail(error, f"error: {error}" if known else f"error: {error!r}")
        # Not sys.exit: MPI's finalizer may wait for ever for a rank that has failed.
        os._exit(2 if isinstance(error, UsageError) else 1)
    sys.exit(0)


def _die_of(number: signal.Signals) -> NoReturn:
    """A shell's loop stops at Ctrl-C only if the program died of it."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # as a container's first process, which ignores it
