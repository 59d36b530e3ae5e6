"""The parser, and the flags that several commands share.

A flag has the name of the Python option that it sets. It must not be the start of two of
torchrun's, which would refuse it as an ambiguous abbreviation of its own.
"""

import argparse
import inspect
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from .._errors import ArgumentError

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"
Flags: TypeAlias = argparse.Namespace
Report: TypeAlias = dict[str, Any]

DEFAULT_TIMEOUT = 1800


class UsageError(ArgumentError):
    """The command line cannot be understood."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        # An abbreviation would stop working when a flag is added.
        super().__init__(allow_abbrev=False, **keywords)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")

    def commands(self) -> Commands:
        return self.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_table(self, name: str = "table") -> None:
        self.add_argument(
            name, nargs="+", metavar=name.upper(), help="files, a folder of shards, or a pattern"
        )
        self.add_argument("--name", help="the column or tensor to read, of files that hold several")

    def add_ids(self, help: str) -> None:
        self.add_argument("--ids", metavar="COLUMN|FILE", help=help)

    def add_output(self, metavar: str, help: str, required: bool = True) -> None:
        self.add_argument("-o", "--output", metavar=metavar, required=required, help=help)

    def add_device(self) -> None:
        help = "cpu (the default), or GPUs such as 0,1, which the ranks of a host share out"
        self.add_argument("--device", type=_gpus, default=[], metavar="GPUS", help=help)

    def add_timeout(self) -> None:
        """Only commands that have this flag run on all ranks."""
        help = f"the longest wait for another rank (default: {DEFAULT_TIMEOUT})"
        self.add_argument("--timeout", type=positive, metavar="SECONDS", help=help)

    def add_option(self, function: Callable[..., Any], name: str, help: str, **more: Any) -> None:
        """The flag for a keyword argument of `function`, with the same default."""
        default = inspect.signature(function).parameters[name].default
        if default is False:
            more["action"] = "store_true"
        elif default is not None:
            help += " (default: %(default)s)"
        self.add_argument(f"--{name.replace('_', '-')}", default=default, help=help, **more)


def command(commands: Commands, name: str, run: Callable[..., Report]) -> Parser:
    """A command, which the docstring of `run` describes."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.set_defaults(run=run)
    return parser


def positive(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text) or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _gpus(text: str) -> list[int]:
    names = (
        [] if text == "cpu" else [name.strip().removeprefix("cuda:") for name in text.split(",")]
    )
    if not all(map(str.isdecimal, names)):
        raise argparse.ArgumentTypeError(f"{text!r} is neither cpu nor GPUs such as 0 or 0,1")
    return list(map(int, names))
