"""`rowfeed index build`, `rowfeed index add` and `rowfeed index search`.

A build or an add passes the whole table to the library on every rank. In a search each rank takes a
range of the queries, block by block, and rank 0 collects the neighbours.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError, Error
from .._formats import find_sources, list_shards
from .._index import INDEX_METRICS, Index
from .._index_builder import IndexProgress, add_to_index, build_index
from .._store import FeatureStore
from .._tensor import UnifiedTensor
from . import files, info
from .flags import Commands, Flags, Report, command, positive
from .job import Job
from .terminal import Progress

# Queries that are in memory at a time.
_BLOCK = 8192


def declare(commands: Commands) -> None:
    inner = commands.add_parser("index", help="Build, extend or search an index.").commands()

    parser = command(inner, "build", build)
    parser.add_table()
    parser.add_argument("--spec", required=True, help="a factory string, such as IVF4096,PQ32")
    parser.add_output("FILE", "the index, in Faiss's format")
    parser.add_option(build_index, "metric", "the distance", choices=list(INDEX_METRICS))
    parser.add_ids("the column with each row's id, or a file of them")
    parser.add_option(build_index, "seed", "decides every random choice", type=int, metavar="N")
    parser.add_option(build_index, "work_dir", "save progress here, and resume", metavar="FOLDER")
    parser.add_device()
    parser.add_timeout()

    parser = command(inner, "add", add)
    parser.add_argument("index", metavar="INDEX", help="a file that rowfeed or Faiss wrote")
    parser.add_table()
    parser.add_ids("the column with each row's id, or a file of them")
    help = "save progress here, so that a rerun resumes and never adds twice"
    parser.add_option(add_to_index, "work_dir", help, metavar="FOLDER")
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
    help = "order the candidates by exact distance to the table that the index was built from"
    parser.add_argument("--rerank", nargs="+", metavar="TABLE", help=help)
    help = "with --rerank, the candidates of each query (default: 4 k, and at least 100)"
    parser.add_option(Index.search, "candidates", help, type=positive, metavar="N")
    help = "measure recall against an exact search of the table that the index was built from"
    parser.add_argument("--recall", nargs="+", metavar="TABLE", help=help)
    for flag in ["--rerank", "--recall"]:
        help = f"the column of {flag}'s table (default: that of --name, if the table has it)"
        parser.add_argument(f"{flag}-name", metavar="NAME", help=help)
    parser.add_ids("with --rerank or --recall, the ids that the index was built with")
    parser.add_timeout()


def _rows(
    paths: list[str], name: str | None, ids: str | None, progress: Progress
) -> tuple[UnifiedTensor | FeatureStore, Array | None]:
    """The rows of an index, and their ids from a column or a file. Saved stores bring their own."""
    if ids is None:
        return FeatureStore(files.table_paths(paths), name=name, progress=progress.decoding), None
    return files.open_with_ids(paths, name, ids, progress.decoding)


def _column(paths: list[str], given: str | None, of_queries: str | None) -> str | None:
    """The column of the index's table: the one given, or else the queries', if it has that."""
    if given is not None or of_queries is None:
        return given
    (source,) = find_sources(list_shards(paths[0])[:1])
    return of_queries if of_queries in [column.name for column in source.columns()] else None


def _write_index(flags: Flags, job: Job, flag: str, path: str, write: Callable[..., Any]) -> Report:
    """Has `write` put the table's rows in the index at `path`, which `flag` names."""
    start = time.monotonic()
    with Progress(job.rank == 0, "reading") as progress:
        with job.step():
            table, ids = _rows(flags.table, flags.name, flags.ids, progress)
            if job.rank == 0:
                files.check_outputs(
                    [*flags.table, files.ids_file(flags.ids)],
                    files={flag: path},
                    folders={"--work-dir": flags.work_dir},
                )

        def advance(now: IndexProgress) -> None:
            progress.update(now.stage, now.done, now.total)

        write(
            rows=table,
            path=path,
            ids=ids,
            work_dir=flags.work_dir,
            device=job.devices(flags.device),
            comm=job.comm,
            progress=advance,
        )
    with job.step():
        report = info.index(path) if job.rank == 0 else {}
    return {**report, "ranks": job.size, "seconds": round(time.monotonic() - start, 3)}


def build(flags: Flags, job: Job) -> Report:
    """Train an index on a table, and add the table's rows."""
    write = functools.partial(build_index, spec=flags.spec, metric=flags.metric, seed=flags.seed)
    return _write_index(flags, job, "--output", flags.output, write)


def add(flags: Flags, job: Job) -> Report:
    """Add a table's rows to an index. The file gets all of them, or stays as it is."""
    return _write_index(flags, job, "INDEX", flags.index, add_to_index)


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
    options = {name: getattr(flags, name) for name in ["k", "nprobe", "ef_search", "candidates"]}
    tables = [*(flags.rerank or []), *(flags.recall or [])]
    with Progress(job.rank == 0, "reading") as progress:
        with job.step():
            if flags.ids is not None and not tables:
                raise ArgumentError(
                    "--ids is for --recall and --rerank; to save the ids found, pass --output"
                )
            index = Index.open(flags.index)
            queries = files.open_table(flags.queries, flags.name, progress.decoding)
            if queries.shape[1:] != (index.dim,):
                shape = list(queries.shape)
                raise ArgumentError(f"the queries have shape {shape}, but need [n, {index.dim}]")
            if flags.rerank is not None:
                name = _column(flags.rerank, flags.rerank_name, flags.name)
                rows, row_ids = _rows(flags.rerank, name, flags.ids, progress)
                options["rerank"] = rows if row_ids is None else FeatureStore(rows, ids=row_ids)
            if flags.recall is not None:
                if not len(queries):
                    raise ArgumentError("--recall needs at least one query")
                name = _column(flags.recall, flags.recall_name, flags.name)
                table, table_ids = _rows(flags.recall, name, flags.ids, progress)
            if job.rank == 0:
                files.check_outputs(
                    [flags.index, *flags.queries, *tables, files.ids_file(flags.ids)],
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
