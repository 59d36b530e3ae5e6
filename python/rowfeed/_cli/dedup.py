"""`rowfeed dedup`: finds a table's near-duplicates, and saves the ids of the rows that are kept.

Each rank opens the whole table and passes its own range of rows to `survey_duplicates`.
"""

import argparse
import time

import numpy as np

from .._arrays import Array
from .._duplicates import METRICS, duplicates, survey_duplicates
from .._errors import ArgumentError
from .._store import FeatureStore, rows_and_ids
from .._tensor import UnifiedTensor, as_tensor
from . import files, id_lists
from .flags import Commands, Flags, Report, command, positive
from .job import Job
from .terminal import Progress


def declare(commands: Commands) -> None:
    parser = command(commands, "dedup", run)
    parser.add_table()
    help = "the least cosine between duplicates, such as 0.95, or for l2 the largest distance"
    parser.add_argument("--threshold", type=float, required=True, metavar="X", help=help)
    help = "the .npy, .txt or .parquet file for the kept ids; without one, rows are only counted"
    parser.add_output("FILE", help, required=False)
    help = "the .npy file for the number of the row that stands for each row"
    parser.add_argument("--keep", metavar="FILE", help=help)
    parser.add_ids("the column or the file with each row's id (default: a store's, or row numbers)")
    parser.add_option(duplicates, "metric", "what the threshold is of", choices=list(METRICS))
    help = "the most clusters; 1 compares all pairs (default: by the number of rows)"
    parser.add_option(duplicates, "clusters", help, type=positive, metavar="N")
    parser.add_option(duplicates, "seed", "decides the clusters", type=int, metavar="N")
    help = "up to 7 thresholds to report on, with commas between them (default: a few nearby)"
    parser.add_argument("--other-thresholds", type=_numbers, metavar="X,Y", help=help)
    parser.add_timeout()


def _numbers(text: str) -> list[float]:
    try:
        return [float(one) for one in text.split(",")] if text else []
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not numbers such as 0.9,0.99") from None


def _nearby(threshold: float, metric: str) -> list[float]:
    """Thresholds that allow a little more, and a little less."""
    if metric == "l2":
        return [float(f"{threshold * factor:.6g}") for factor in (0.8, 0.9, 1.1, 1.2)]
    if threshold == 1:
        return [0.999, 0.9999]
    gaps = [float(f"{(1 - threshold) * factor:.6g}") for factor in (1.4, 1.2, 0.8, 0.6)]
    return [round(1 - gap, 12) for gap in gaps if gap <= 2]


def _open(flags: Flags, progress: Progress) -> tuple[UnifiedTensor, Array | None]:
    """The rows and their ids, which are None where they are row numbers."""
    if flags.ids is None:
        paths = files.table_paths(flags.table)
        store = FeatureStore(paths, name=flags.name, progress=progress.decoding)
        rows, ids = rows_and_ids(store)
        return as_tensor(rows), ids
    table, ids = files.open_with_ids(flags.table, flags.name, flags.ids, progress.decoding)
    try:
        FeatureStore(table, ids=ids)  # an id that comes twice could be both kept and dropped
    except ArgumentError as error:
        raise ArgumentError(f"{error}; without --ids, the kept rows are saved by number") from None
    return table, ids


def _check_outputs(flags: Flags, ids: Array | None) -> None:
    files.check_outputs(
        [*flags.table, files.ids_file(flags.ids)],
        arrays={"--keep": flags.keep},
        files={"--output": flags.output},
    )
    if flags.output is not None:
        id_lists.check("--output", flags.output, ids)


def _save(flags: Flags, keep: Array, kept: Array, ids: Array | None) -> None:
    outputs = [files.Output(flags.keep, keep)]
    if flags.output is not None:
        outputs.append(id_lists.output(flags.output, kept if ids is None else ids[kept]))
    files.save(outputs)


def run(flags: Flags, job: Job) -> Report:
    """Find a table's near-duplicates, and save the ids of the rows to keep."""
    start = time.monotonic()
    others = flags.other_thresholds
    if others is None:
        others = _nearby(flags.threshold, flags.metric)
    others = sorted(set(others) - {flags.threshold})
    with Progress(job.rank == 0, "reading") as progress:
        with job.step():
            table, ids = _open(flags, progress)
            if job.rank == 0:
                _check_outputs(flags, ids)
        survey = survey_duplicates(
            table.slice(*job.share(len(table))),
            flags.threshold,
            others,
            metric=flags.metric,
            clusters=flags.clusters,
            seed=flags.seed,
            comm=job.comm,
            progress=progress.update,
        )
        progress.update("saving")
        keep = job.collect(survey.keep)
        with job.step():
            kept = np.flatnonzero(keep == np.arange(len(keep)))
            if job.rank == 0:
                _save(flags, keep, kept, ids)
    return {
        "rows": len(table),
        "threshold": flags.threshold,
        "kept": len(kept),
        "dropped": len(keep) - len(kept),
        "other_thresholds": [
            {"threshold": threshold, "dropped": dropped}
            for threshold, dropped in zip(others, survey.other_dropped, strict=True)
        ],
        "ranks": job.size,
        "seconds": round(time.monotonic() - start, 3),
    }
