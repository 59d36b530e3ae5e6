"""Runs the benchmarks, each in a process of its own, and prints their tables as Markdown."""

import argparse
import pkgutil
import subprocess
import sys
from pathlib import Path

from benches import harness

FOLDER = Path(__file__).parent
SUPPORT = {"cold", "datasets", "harness"}


def discover() -> list[str]:
    """Every other module here is a benchmark, unless its name starts with an underscore."""
    names = (module.name for module in pkgutil.iter_modules([str(FOLDER)]))
    return sorted(name for name in names if name not in SUPPORT and not name.startswith("_"))


def main() -> None:
    known = discover()
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME[:WORKLOAD]",
        help=f"{', '.join(known)} (default: all); python -m benches.NAME --help lists workloads",
    )
    harness.add_options(parser)
    arguments = parser.parse_args()
    chosen = [name.partition(":") for name in arguments.names or known]
    for name, _, _ in chosen:
        if name not in known:
            parser.error(f"there is no benchmark {name!r}; choose from {', '.join(known)}")

    options = [f"--threads={arguments.threads}", f"--repeats={arguments.repeats}"]
    failed = []
    for name, _, workload in chosen:
        command = [sys.executable, "-m", f"benches.{name}", *options]
        command += ["--", workload] if workload else []
        if subprocess.run(command, cwd=FOLDER.parent).returncode != 0:
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
