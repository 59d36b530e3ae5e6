"""`rowfeed kmeans`: clusters a table, and saves its centroids, its labels or the result.

Each rank opens the whole table and passes its own range of rows to `kmeans`.
"""

import os
import time
from typing import Any

from .._cluster import KMeansStats, kmeans
from .._errors import ArgumentError
from . import files, labels
from .flags import Commands, Flags, Report, UsageError, command, positive
from .job import Job
from .terminal import Progress

_STARTS = ("random", "kmeans++")
_COUNT = {"type": positive, "metavar": "N"}
# Those that go to `kmeans` as they are.
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "iterations": ("the most in one run", {"type": int, "metavar": "N"}),
    "seed": ("decides every random choice", {"type": int, "metavar": "N"}),
    "spherical": ("centroids have length one, and the largest dot product wins", {}),
    "restarts": ("runs to make, of which the best is kept", _COUNT),
    "tolerance": ("end a run that improves by no more than this", {"type": float, "metavar": "X"}),
    "max_rows_per_centroid": ("train on a sample of k times this many rows", _COUNT),
    "max_cluster_rows": ("the most rows in any one cluster", _COUNT),
    "hierarchical": ("cluster in two levels, for a very large k", {}),
    "memory_budget": ("the most working memory of a rank", {"type": positive, "metavar": "BYTES"}),
    "checkpoint": ("save here after each iteration, and resume from here", {"metavar": "FILE"}),
}


def declare(commands: Commands) -> None:
    parser = command(commands, "kmeans", run)
    parser.add_table()
    parser.add_argument("-k", "--k", type=positive, required=True, help="the number of centroids")
    parser.add_output("FILE", "the .npy file for the centroids", required=False)
    parser.add_argument(
        "--save", metavar="FILE", help="the file for the result, for rowfeed assign"
    )
    parser.add_argument("--labels", metavar="FILE", help="the .npy file for each row's centroid")
    labels.add_flags(parser)
    parser.add_option(kmeans, "init", "random, kmeans++, or a file of centroids")
    parser.add_option(kmeans, "weights", "a file with a weight for each row", metavar="FILE")
    for name, (help, more) in _OPTIONS.items():
        parser.add_option(kmeans, name, help, **more)
    parser.add_device()
    parser.add_timeout()


def run(flags: Flags, job: Job) -> Report:
    """Cluster a table's rows."""
    start = time.monotonic()
    per_row = {"--labels": flags.labels, "--distances": flags.distances}
    if all(path is None for path in [flags.output, flags.save, *per_row.values()]):
        raise UsageError(
            "nothing would be written; pass -o/--output, --save, --labels or --distances"
        )
    init_file = None if flags.init in _STARTS else flags.init
    with Progress(job.rank == 0, "reading") as progress:
        with job.step():
            if init_file is not None and "*" not in init_file and not os.path.exists(init_file):
                raise ArgumentError(
                    f"--init is {init_file}, but must be random, kmeans++ or a file that exists"
                )
            table, ids = labels.open_table(flags, per_row, progress)
            if job.rank == 0:
                labels.check_outputs(
                    flags,
                    [init_file, flags.weights],
                    per_row,
                    arrays={"--output": flags.output},
                    others={"--checkpoint": flags.checkpoint, "--save": flags.save},
                )
        share = job.share(len(table))
        with job.step():
            init = flags.init if init_file is None else files.read(files.open_table([init_file]))
            weights = flags.weights
            if weights is not None:
                weights = files.read_column("--weights", weights, len(table), share)

        def advance(stats: KMeansStats) -> None:
            done = stats.restart * flags.iterations + stats.iteration + 1
            total = 0 if flags.hierarchical else flags.restarts * flags.iterations
            progress.update("clustering", done, total, f"objective {stats.objective:.6g}")

        progress.update("clustering")
        result = kmeans(
            table.slice(*share),
            flags.k,
            init=init,
            weights=weights,
            device=job.devices(flags.device),
            comm=job.comm,
            progress=advance,
            **{name: getattr(flags, name) for name in _OPTIONS},
        )
        outputs = [files.Output(flags.output, result.centroids)]
        for name, path in [("labels", flags.labels), ("distances", flags.distances)]:
            if path is not None:
                progress.update("labelling")
                with job.step():
                    own = getattr(result, name)
                outputs.append(files.Output(path, job.collect(own), ids))
        with job.step():
            if job.rank == 0:
                files.save(outputs)
                if flags.save is not None:
                    result.save(flags.save, labels=False)
    last = result.stats[-1] if result.stats else None
    return {
        "rows": len(table),
        "dim": table.shape[1],
        "k": flags.k,
        "iterations": len(result.stats),
        "ending": result.ending,
        "objective": last and last.objective,
        "imbalance": last and last.imbalance,
        "ranks": job.size,
        "seconds": round(time.monotonic() - start, 3),
    }
