"""Checks of a GPU against the CPU.

Each runs in a process of its own, since one fault ruins a process's CUDA, and a driver can hang.
"""

import dataclasses
import subprocess
import sys

import numpy as np

from .._arrays import Array
from .._cluster import Assigner
from .._errors import DeviceError, Error
from .._library import call, lib
from .._tensor import UnifiedTensor

_DEADLINE_SECONDS = 120
_CHILD = f"import sys; from {__name__} import run; run(*sys.argv[1:])"


def _rows() -> Array:
    return np.random.RandomState(0).standard_normal((200, 19)).astype(np.float32)


def _gather(gpu: str) -> None:
    call(lib.rowfeed_system_check_gpu, int(gpu))


def _ipc(gpu: str) -> None:
    table = UnifiedTensor(_rows(), [int(gpu)])
    # Sooner than our own deadline, so that the importer is never left behind.
    if problem := in_child("import", table.export().hex(), _DEADLINE_SECONDS // 2):
        raise DeviceError(f"in another process: {problem}")


def _import(handle: str) -> None:
    rows = _rows()
    table = UnifiedTensor.from_handle(bytes.fromhex(handle))
    if not np.array_equal(table[range(len(rows))], rows):
        raise DeviceError("the rows differ from those that were exported")


def _assignment(gpu: str) -> None:
    rows = _rows()
    found, expected = (Assigner(rows, device=on).assign(rows[:7]) for on in (int(gpu), "cpu"))
    for field in dataclasses.fields(expected):
        if getattr(found, field.name).tobytes() != getattr(expected, field.name).tobytes():
            raise DeviceError(f"the {field.name} differ from the CPU's")


CHECKS = {"gather": _gather, "ipc": _ipc, "assignment": _assignment}


def run(check: str, argument: str) -> None:
    try:
        {**CHECKS, "import": _import}[check](argument)
    except Error as error:
        sys.exit(str(error))


def in_child(check: str, argument: str, seconds: int = _DEADLINE_SECONDS) -> str | None:
    """What went wrong, if anything did."""
    command = [sys.executable, "-c", _CHILD, check, argument]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        return f"it has not finished after {seconds} s"
    if done.returncode == 0:
        return None
    return done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
