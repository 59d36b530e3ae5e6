"""`rowfeed doctor`: reports on the machine.

It shows what the library finds, and runs `gpu_checks` on each GPU.
"""

import json

from .. import _comm_nccl
from .._library import __version__, ffi, lib, listed
from . import gpu_checks
from .flags import Commands, Flags, Report, command
from .job import Job
from .terminal import Progress

_KEYS = "threads instruction_set huge_pages driver driver_error gpus peer_groups nccl nccl_error"


def declare(commands: Commands) -> None:
    command(commands, "doctor", run)


def run(_flags: Flags, _job: Job) -> Report:
    """Show what rowfeed finds on this machine, and check each GPU against the CPU."""
    with Progress(True, "looking") as progress:
        _comm_nccl.load()
        system = json.loads(ffi.string(listed("char", lib.rowfeed_system_describe)))
        gpus = system["gpus"]
        problems = []
        for i, gpu in enumerate(gpus):
            for check in gpu_checks.CHECKS:
                progress.update("checking GPUs", i, len(gpus), check)
                problem = gpu_checks.in_child(check, str(gpu["device"]))
                gpu[check] = "ok" if problem is None else "failed"
                if problem is not None:
                    problems.append(f"{check} on GPU {gpu['device']}: {problem}")
    facts = {key: system[key] for key in _KEYS.split()}
    return {"version": __version__, **facts, "problems": problems}
