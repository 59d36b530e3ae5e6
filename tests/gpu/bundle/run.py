"""Runs rowfeed's GPU tests and benchmarks, each file in a process of its own, and prints a table.

It needs an NVIDIA driver, Python 3.12 and PyTorch 2.11 or later. It installs nothing and uses no
network. tests/gpu/README.md describes it.
"""

import argparse
import collections
import contextlib
import importlib.util
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

# In the bundle this file is at the top. In a checkout it is in tests/gpu/bundle.
ROOT = next(folder for folder in Path(__file__).resolve().parents if (folder / "tests").is_dir())
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", "progress", "-s"]
# After the smoke test, these files come first. The others follow by name.
FIRST = ["test_smoke", "test_handles", "test_gather", "with_torch", "test_one_rank"]
SIMULATOR_SLOWDOWN = 10
GRACE_SECONDS = 3  # for a process to write its traceback, and again for it to die
# What a rehearsal must say of each planted part.
PLANTED = {
    "planted_hang": r"TIMED OUT.* in \S+::test_a_planted_hang, at planted.py",
    "planted_fault": r"FAILED.*::test_a_planted_fault: .*CUDA error 700.*",
}


class Part(NamedTuple):
    name: str
    log: str  # parts share a few logs, since a remote machine may hand back only a few files
    command: list[str]
    seconds: float


class Result(NamedTuple):
    outcome: str
    details: list[str]


def test_parts(simulator: Path | None) -> list[Part]:
    files = {path.stem for path in (ROOT / "tests/gpu").glob("*.py")}
    names = sorted(name for name in files if name.startswith(("test_", "with_")))
    names.sort(key=lambda name: FIRST.index(name) if name in FIRST else len(FIRST))
    parts = []
    for name in names:
        command = [*PYTEST, f"tests/gpu/{name}.py"]
        if simulator and name == "with_torch":  # PyTorch cannot run on the simulated driver
            command.append("--collect-only")
        if simulator and name == "test_one_rank":  # the others' PyTorch could not load its NCCL
            folders = prepend("LD_LIBRARY_PATH", simulator, simulator / "nccl")
            command = ["env", f"LD_LIBRARY_PATH={folders}", *command]
        if name == "test_smoke":
            parts.append(Part(name, "smoke", command, 30))
        else:
            parts.append(Part(name, "tests", command, 75))
    return parts


def all_parts(simulator: Path | None) -> list[Part]:
    parts = test_parts(simulator)
    benchmarks = {name: ["benches.gpu", name] for name in ["gather", "tiers", "kmeans"]}
    for path in sorted((ROOT / "benches").glob("gpu_*.py")):
        benchmarks[path.stem] = [f"benches.{path.stem}"]
    for name, arguments in benchmarks.items():
        command = [sys.executable, "-m", *arguments, "--repeats=3"]
        parts.append(Part(f"bench_{name}", "benchmarks", command, 50))
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    kernels = [*PYTEST, "tests/gpu/test_smoke.py", "tests/gpu/test_gather.py"]
    parts.append(Part("compute-sanitizer", "sanitizer", sanitizer + kernels, 70))
    if simulator is None:
        return parts
    smoke, *others = (part._replace(seconds=part.seconds * SIMULATOR_SLOWDOWN) for part in parts)
    planted = [
        Part(name, "planted", [*PYTEST, "tests/gpu/bundle/planted.py", "-k", name], seconds)
        for name, seconds in [("planted_hang", 10), ("planted_fault", 60)]
    ]
    return [smoke, *planted, *others]


def unpack(site: Path) -> None:
    """Unpacks rowfeed, and those of the other wheels that this Python lacks."""
    for wheel in (ROOT / "wheels").glob("*.whl"):
        name = wheel.name.split("-")[0].lower()
        if name == "rowfeed" or importlib.util.find_spec(name) is None:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def prepend(name: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))


def environment_for(site: Path, simulator: Path | None) -> dict[str, str]:
    environment = {
        **os.environ,
        "PYTHONPATH": prepend("PYTHONPATH", site, ROOT / "tests/gpu/bundle"),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "ROWFEED_TEST_GPU": "real",
        "CI": "",  # some tests have to skip, which in CI would count as failing
    }
    if simulator is not None:
        # The tests take the simulator for one real GPU.
        environment["LD_LIBRARY_PATH"] = prepend("LD_LIBRARY_PATH", simulator)
        environment["CUDA_VISIBLE_DEVICES"] = "0"
        environment["CUDASIM_HOST_POINTERS"] = "1"
        environment["ROWFEED_BENCH_REHEARSE"] = "1"
    return environment


def stop(process: subprocess.Popen[bytes], number: signal.Signals) -> None:
    """Signals a part's processes. One that is stuck in the driver may never end, and is left."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)


def execute(part: Part, environment: dict[str, str], log: Path) -> tuple[int | None, str]:
    """The part's exit status, or None if it passed its deadline, and what it wrote."""
    with log.open("ab", buffering=0) as output:
        output.write(f"\n===== {part.name} =====\n".encode())
        start = output.tell()
        process = subprocess.Popen(
            part.command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = process.wait(part.seconds)
        except subprocess.TimeoutExpired:
            status = None
            stop(process, signal.SIGABRT)  # Python's fault handler prints each thread's stack
        finally:
            stop(process, signal.SIGKILL)
    return status, log.read_bytes()[start:].decode(errors="replace")


def benchmark_rows(text: str) -> list[str]:
    """The rows of each table, each cell under its column's name."""
    rows = []
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        grid = [[c.strip() for c in line.strip("|").split("|")] for line in table.splitlines()]
        rows += [", ".join(map(" ".join, zip(grid[0], row, strict=False))) for row in grid[2:]]
    return rows


def judge(status: int | None, text: str) -> Result:
    """Reads the lines that progress.py writes, or a benchmark's table."""
    lines = [line for line in text.splitlines() if line.strip()]
    events = re.findall(r"^\[bundle\] (\w+) (.*)$", text, re.MULTILINE)
    counts = collections.Counter(kind for kind, _ in events if kind != "started")
    failures = [what for kind, what in events if kind == "failed"]
    reasons = collections.Counter(what for kind, what in events if kind == "skipped")
    details = [", ".join(f"{count} {kind}" for kind, count in counts.items())] if counts else []
    details += failures[:3]
    details += [f"{count} skipped: {reason}" for reason, count in reasons.items()]
    details += benchmark_rows(text)
    if status is None or status < 0:
        started = [what for kind, what in events if kind == "started"]
        frame = re.search(r'most recent call first.*\n  File ".*?([^/]+)", (line \d+)', text)
        where = f"in {started[-1]}" if started else "before any test"
        where += f", at {frame[1]} {frame[2]}" if frame else ""
        return Result("TIMED OUT" if status is None else "CRASHED", [where, *details])
    if "Device not supported" in text:
        return Result("not run", ["compute-sanitizer does not support this machine"])
    if status or "did not run" in text:
        return Result("FAILED", details if failures else details + lines[-1:])
    return Result("not run" if set(counts) == {"skipped"} else "ok", details or lines[-1:])


def run(part: Part, environment: dict[str, str], logs: Path, seconds_left: float) -> Result:
    """The part's result. Whatever happens to it, the others still run."""
    if shutil.which(part.command[0]) is None:
        return Result("not run", [f"{part.command[0]} is not installed"])
    if seconds_left < min(part.seconds, 20):
        return Result("OUT OF TIME", [f"run it by name: run.py {part.name}"])
    part = part._replace(seconds=min(part.seconds, seconds_left))
    return judge(*execute(part, environment, logs / f"{part.log}.log"))


def is_as_expected(part: Part, result: Result) -> bool:
    if part.name in PLANTED:
        return re.match(PLANTED[part.name], " ".join([result.outcome, *result.details])) is not None
    return result.outcome in ("ok", "not run")


def parse_arguments() -> tuple[argparse.Namespace, list[Part]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="run only these (default: all)")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="where to write the logs")
    parser.add_argument("--seconds", type=float, default=470, help="the limit for the whole run")
    parser.add_argument("--rehearse", type=Path, metavar="DIR", help="a simulated driver's folder")
    arguments = parser.parse_args()
    arguments.rehearse = arguments.rehearse and arguments.rehearse.resolve()
    parts = all_parts(arguments.rehearse)
    names = [part.name for part in parts]
    for name in arguments.parts:
        if name not in names:
            parser.error(f"there is no part {name!r}; choose from {', '.join(names)}")
    return arguments, [part for part in parts if part.name in (arguments.parts or names)]


def main() -> int:
    arguments, parts = parse_arguments()
    simulator = arguments.rehearse
    deadline = time.monotonic() + arguments.seconds * (SIMULATOR_SLOWDOWN if simulator else 1)
    logs = arguments.logs or Path(tempfile.mkdtemp(prefix="rowfeed-gpu-"))
    logs.mkdir(parents=True, exist_ok=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # So that whoever stops this program also stops the part that is running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def say(line: str) -> None:
        print(line, flush=True)
        with (logs / "summary.md").open("a") as summary:
            print(line, file=summary)

    say(f"{'A rehearsal: no figure counts. ' if simulator else ''}The logs are in {logs}\n")
    say("| Part | Outcome | Seconds | Detail |\n|---|---|---|---|")
    surprises = []
    with tempfile.TemporaryDirectory() as site:
        unpack(Path(site))
        environment = environment_for(Path(site), simulator)
        for part in parts:
            start = time.monotonic()
            result = run(part, environment, logs, deadline - start)
            cells = f"{part.name} | {result.outcome} | {time.monotonic() - start:.0f}"
            for detail in result.details or [""]:
                say(f"| {cells} | {detail[:240]} |")
                cells = "| |"
            if not is_as_expected(part, result):
                surprises.append(part.name)
    say(f"\nThese went wrong: {', '.join(surprises)}" if surprises else "\nAll went as it should.")
    return int(bool(surprises))


if __name__ == "__main__":
    sys.exit(main())
