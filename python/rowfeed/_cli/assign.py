"""`rowfeed assign`: labels a table's rows with the centroids of a saved k-means result.

Each rank loads the result, and labels its own range of rows. Rank 0 writes them all.
"""

import time
import zlib

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError
from .._kmeans_result import KMeansResult
from .._tensor import UnifiedTensor
from . import files, labels
from .flags import Commands, Flags, Report, command
from .job import Job
from .terminal import Progress

# The products of a row's value and a centroid's that come between two updates of the progress bar.
_STEP_WORK = 1 << 36
_LEAST_STEP_ROWS = 1 << 14


def declare(commands: Commands) -> None:
    parser = command(commands, "assign", run)
    parser.add_argument("result", metavar="RESULT", help="the file that kmeans --save wrote")
    parser.add_table()
    parser.add_output("FILE", "the .npy file for each row's nearest centroid")
    labels.add_flags(parser)
    parser.add_device()
    parser.add_timeout()


def run(flags: Flags, job: Job) -> Report:
    """Label a table's rows with a saved k-means result."""
    start = time.monotonic()
    per_row = {"--output": flags.output, "--distances": flags.distances}
    with Progress(job.rank == 0, "reading") as progress:
        with job.step():
            result = KMeansResult.load(flags.result, device=job.devices(flags.device))
            table, ids = labels.open_table(flags, per_row, progress)
            k, dim = result.centroids.shape
            if table.shape[1:] != (dim,):
                raise ArgumentError(
                    f"the table has shape {list(table.shape)}, but the centroids in "
                    f"{flags.result} have {dim} columns"
                )
            if job.rank == 0:
                labels.check_outputs(flags, [flags.result], per_row)
        share = job.share(len(table))
        _ensure_same_centroids(result, flags.result, job)
        with job.step():
            found, distances = _predict(result, table, share, progress)
        found = job.collect(found)
        if flags.distances is not None:
            distances = job.collect(distances)
        with job.step():
            if job.rank == 0:
                files.save(
                    [
                        files.Output(flags.output, found, ids),
                        files.Output(flags.distances, distances, ids),
                    ]
                )
    return {
        "rows": len(table),
        "dim": dim,
        "k": k,
        "ranks": job.size,
        "seconds": round(time.monotonic() - start, 3),
    }


def _ensure_same_centroids(result: KMeansResult, path: str, job: Job) -> None:
    """Collective. One path may name different files on different hosts."""
    checksums = job.collect(np.array([zlib.crc32(result.centroids)]))
    with job.step():
        for rank, checksum in enumerate(checksums):
            if checksum != checksums[0]:
                raise ArgumentError(
                    f"{path} has other centroids on rank {rank} than on rank 0; every rank needs "
                    "the same files"
                )


def _predict(
    result: KMeansResult, table: UnifiedTensor, share: tuple[int, int], progress: Progress
) -> tuple[Array, Array]:
    """The labels and the distances of a share, a step at a time so that progress can be shown."""
    start, stop = share
    found = np.empty(stop - start, np.int64)
    distances = np.empty(stop - start, np.float32)
    step = max(_STEP_WORK // result.centroids.size, _LEAST_STEP_ROWS)
    for first in range(start, stop, step):
        progress.update("labelling", first - start, stop - start)
        end = min(first + step, stop)
        try:
            part = result.predict(table.slice(first, end), return_distances=True)
        except ArgumentError as error:
            if first == 0:
                raise
            raise type(error)(f"counting from row {first}, {error}") from None
        place = slice(first - start, end - start)
        found[place], distances[place] = part
    return found, distances
