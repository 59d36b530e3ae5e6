"""`rowfeed index build` and `rowfeed index search`.

A build passes the whole table to `build_index` on every rank. In a search each rank takes a range
of the queries, block by block, and rank 0 collects the neighbours.
"""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError, Error
from .._formats import find_sources, list_shards
from .._index import Index
from .._index_builder import IndexProgress, build_index
from .._store import FeatureStore
from .._tensor import UnifiedTensor
from . import files, info
from .flags import Commands, Flags, Report, command, positive
from .job import Job
from .terminal import Progress

# Queries that are in memory at a time.
_BLOCK = 8192


def declare(commands: Commands) -> None:
    inner = commands.add_parser("index", help="Build or search an index.").commands()

    parser = command(inner, "build", build)
    parser.add_table()
    parser.add_argument("--spec", required=True, help="a factory string, such as IVF4096,PQ32")
    parser.add_output("FILE", "the index, in Faiss's format")
    parser.add_option(build_index, "metric", "the distance", choices=["l2", "ip"])
    parser.add_ids("the column with each row's id, or a file of them")
    parser.add_option(build_index, "seed", "decides every random choice", type=int, metavar="N")
    parser.add_option(build_index, "work_dir", "save progress here, and resume", metavar="FOLDER")
    parser.add_device()
    parser.add_timeout()

    parser = command(inner, "search", search)
    parser.add_argument("index", metavar="INDEX", help="a file that rowfeed or Faiss wrote")
    parser.add_table("queries")
    parser.add_argument("-k", "--k", type=positive, required=True, help="neighbours of each query")
    parser.add_output("FILE", "the .npy file for the neighbours' ids", required=False)
    parser.add_argument("--distances", metavar="FILE", help="the .npy file for their distances")
    parser.add_option(Index.search, "nprobe", "lists to visit", type=positive, metavar="N")
    parser.add_option(Index.search, "ef_search", "the graph's breadth", type=positive, metavar="N")
    help = "measure recall against an exact search of the table that the index was built from"
    parser.add_argument("--recall", nargs="+", metavar="TABLE", help=help)
    help = "the column of that table (default: that of --name, if the table has it)"
    parser.add_argument("--recall-name", metavar="NAME", help=help)
    parser.add_ids("with --recall, the ids that the index was built with")
    parser.add_timeout()


def _rows(
    paths: list[str], name: str | None, ids: str | None, progress: Progress
) -> tuple[UnifiedTensor | FeatureStore, Array | None]:
    """The rows of an index, and their ids from a column or a file. Saved stores bring their own."""
    if ids is None:
        return FeatureStore(files.table_paths(paths), name=name, progress=progress.decoding), None
    return files.open_with_ids(paths, name, ids, progress.decoding)


def _recall_name(flags: Flags) -> str | None:
    if flags.recall_name is not None or flags.name is None:
        return flags.recall_name  # type: ignore[no-any-return]
    (source,) = find_sources(list_shards(flags.recall[0])[:1])
    return flags.name if flags.name in [column.name for column in source.columns()] else None


def build(flags: Flags, job: Job) -> Report:
    """Train an index on a table, and add the table's rows."""
    start = time.monotonic()
    with Progress(job.rank == 0, "reading") as progress:
        with job.step():
            table, ids = _rows(flags.table, flags.name, flags.ids, progress)
            if job.rank == 0:
                files.check_outputs(
                    [*flags.table, files.ids_file(flags.ids)],
                    files={"--output": flags.output},
                    folders={"--work-dir": flags.work_dir},
                )

        def advance(now: IndexProgress) -> None:
            progress.update(now.stage, now.done, now.total)

        build_index(
            table,
            flags.spec,
            flags.output,
            metric=flags.metric,
            ids=ids,
            seed=flags.seed,
            work_dir=flags.work_dir,
            device=job.devices(flags.device),
            comm=job.comm,
            progress=advance,
        )
    with job.step():
        report = info.index(flags.output) if job.rank == 0 else {}
    return {**report, "ranks": job.size, "seconds": round(time.monotonic() - start, 3)}


def _search_blocks(
    index: Index, queries: UnifiedTensor, share: tuple[int, int], progress: Progress, **options: Any
) -> Iterator[tuple[Array, Array]]:
    """The distances and ids of each block, of which there is one even without queries."""
    start, stop = share
    for first in range(start, max(stop, start + 1), _BLOCK):
        progress.update("searching", first - start, stop - start)
        block = files.read(queries.slice(first, min(first + _BLOCK, stop)))
        try:
            yield index.search(block, **options)
        except Error as error:
            if first == 0:
                raise
            raise type(error)(f"counting from query {first}: {error}") from None


def search(flags: Flags, job: Job) -> Report:
    """Find each query's nearest rows. Without an output file or --recall, print them."""
    options = {"k": flags.k, "nprobe": flags.nprobe, "ef_search": flags.ef_search}
    with Progress(job.rank == 0, "reading") as progress:
        with job.step():
            if flags.ids is not None and flags.recall is None:
                raise ArgumentError("--ids is for --recall; to save the ids found, pass --output")
            index = Index.open(flags.index)
            queries = files.open_table(flags.queries, flags.name, progress.decoding)
            if queries.shape[1:] != (index.dim,):
                shape = list(queries.shape)
                raise ArgumentError(f"the queries have shape {shape}, but need [n, {index.dim}]")
            if flags.recall is not None:
                if not len(queries):
                    raise ArgumentError("--recall needs at least one query")
                table, table_ids = _rows(flags.recall, _recall_name(flags), flags.ids, progress)
            if job.rank == 0:
                files.check_outputs(
                    [flags.index, *flags.queries, *(flags.recall or []), files.ids_file(flags.ids)],
                    arrays={"--output": flags.output, "--distances": flags.distances},
                )
        share = job.share(len(queries))
        start = time.monotonic()
        with job.step():
            blocks = zip(*_search_blocks(index, queries, share, progress, **options), strict=True)
            distances, ids = map(np.concatenate, blocks)
        distances = job.collect(distances)
        ids = job.collect(ids)
        seconds = round(time.monotonic() - start, 3)
        report: Report = {"queries": len(queries), "k": flags.k, "ranks": job.size}
        report["seconds"] = seconds
        if flags.recall is not None:
            progress.update("measuring recall")
            with job.step():
                mine = files.read(queries.slice(*share))
                recall = index.recall(table, mine, ids=table_ids, **options) if len(mine) else 0.0
            weighted = job.collect(np.array([recall * len(mine)]))
            report["recall"] = round(float(weighted.sum()) / len(queries), 9)
        with job.step():
            if job.rank == 0:
                files.save(
                    [files.Output(flags.output, ids), files.Output(flags.distances, distances)]
                )
    if flags.output is flags.distances is flags.recall is None:
        report["neighbours"] = [
            {"ids": found[found != -1].tolist(), "distances": how_far[found != -1].tolist()}
            for found, how_far in zip(ids, distances, strict=True)
        ]
    return report
