"""This process's place among the ranks that torchrun or mpirun has started, if either has.

The launcher's environment variables give the rank. A command does its local work in `Job.step`, so
that a failure on any rank ends them all with one message. Rank 0 collects the results and writes.
"""

import contextlib
import datetime
import os
import time

import numpy as np

from .._arrays import Array
from .._comm import Communicator
from .._comm_engine import Engine
from .._ctrl_c import shielded
from .._errors import ArgumentError, PeerError
from .._library import get_threads, set_threads
from . import terminal
from .flags import UsageError

# Each launcher's mark, then its variables for the rank and the size, in the job and on the host.
# RANK alone is no mark: clusters set it in shells where nobody else will join.
_TORCHRUN = "TORCHELASTIC_RUN_ID"
_LAUNCHERS = {
    _TORCHRUN: ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "OMPI_COMM_WORLD_SIZE": tuple(
        f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    ),
    "PMI_SIZE": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}
# Seconds in which rank 0 is expected to report a failure that it meets too, and so end the job.
_GRACE_SECONDS = 10


class Job:
    comm: Communicator | None = None

    def __init__(self) -> None:
        self._launcher = next((mark for mark in _LAUNCHERS if mark in os.environ), "")
        place = [0, 1, 0, 1]
        for i, name in enumerate(_LAUNCHERS.get(self._launcher, ())):
            if (value := os.environ.get(name, "")).isdecimal():
                place[i] = int(value)
        self.rank, self.size, self._local_rank, self._local_size = place

    def join(self, timeout: float) -> None:
        if self.size == 1:
            return
        if not os.environ.get("ROWFEED_THREADS"):
            set_threads(min(get_threads(), max(1, (os.cpu_count() or 1) // self._local_size)))
        try:
            engine = (_torch if self._launcher == _TORCHRUN else _mpi)(timeout)
        except ImportError as error:
            raise PeerError(f"many ranks need {error.name}; install it with pip") from None
        if (found := engine.world_size) != self.size:
            raise PeerError(
                f"the launcher started {self.size} ranks, but mpi4py sees {found}; install mpi4py "
                "for the MPI that the launcher belongs to"
            )
        self.comm = Communicator._from_engine(engine)

    def leave(self) -> None:
        if self.comm is not None and self._launcher == _TORCHRUN:
            import torch.distributed as dist

            dist.destroy_process_group()
        self.comm = None

    def fail(self, error: BaseException, line: str) -> None:
        """Has one rank print the line, before any exits and the launcher kills the rest."""
        if self.rank == 0:
            terminal.log(line)
        with contextlib.suppress(KeyboardInterrupt):
            if self.comm is not None and not self.comm.broken:
                with shielded():
                    self.comm._tell_others(error)
            if self.rank > 0 and (self.comm is None or self.comm.broken):
                time.sleep(_GRACE_SECONDS)
                if not isinstance(error, UsageError):
                    terminal.log(f"{line} (on rank {self.rank})")

    def step(self) -> contextlib.AbstractContextManager[None]:
        """A block of local work. If it raises on any rank, it raises on all."""
        return contextlib.nullcontext() if self.comm is None else self.comm.agree()

    def devices(self, gpus: list[int]) -> list[int] | None:
        """This rank's share of the host's GPUs."""
        return gpus[self._local_rank % len(gpus) :: self._local_size] if gpus else None

    def share(self, rows: int) -> tuple[int, int]:
        """Collective. Where this rank's part starts and stops, of a table that all have opened."""
        counts = self.collect(np.array([rows]))
        with self.step():
            for rank, theirs in enumerate(counts):
                if theirs != rows:
                    raise ArgumentError(
                        f"rank 0 reads {rows} rows, but rank {rank} reads {theirs}; every rank "
                        "needs the same files"
                    )
        return rows * self.rank // self.size, rows * (self.rank + 1) // self.size

    def collect(self, mine: Array) -> Array:
        """Collective. On rank 0, the rows of all ranks in order. The others get none."""
        joined = mine if self.comm is None else self.comm.gather(mine)
        return mine[:0] if joined is None else joined


def _torch(timeout: float) -> Engine:
    import torch.distributed as dist

    from .._comm_torch import TorchEngine

    # Some releases of Gloo announce each connection there, which would spoil --json.
    with terminal.stdout_discarded():
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout))
    return TorchEngine(None)


def _mpi(timeout: float) -> Engine:
    from mpi4py import MPI

    from .._comm_mpi import MpiEngine

    return MpiEngine(MPI.COMM_WORLD, timeout)
