"""`rowfeed partition`: splits a table into a folder for each partition.

It reads a book of owners, or makes one of even ranges, and passes that to `split_tables`.
"""

import time
from typing import Any

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError
from .._partitioned_books import RangeBook, split_tables
from .._store import FeatureStore
from . import files
from .flags import Commands, Flags, Report, command, positive
from .job import Job
from .terminal import Progress


def declare(commands: Commands) -> None:
    parser = command(commands, "partition", run)
    parser.add_table()
    parser.add_ids("the column with each row's id, or a file of them")
    owners = parser.add_mutually_exclusive_group(required=True)
    owners.add_argument(
        "--partitions",
        type=positive,
        metavar="N",
        help="split into this many ranges of ids with equally many rows",
    )
    owners.add_argument("--book", metavar="FILE", help="a file with the partition of each id")
    parser.add_output("FOLDER", "a new or empty folder, for PartitionedStore.open")
    parser.add_argument(
        "--table-name",
        default="rows",
        metavar="NAME",
        help="what the store calls the table (default: %(default)s)",
    )
    help = "a file with a score for each id, or a row of such scores for each partition"
    parser.add_option(split_tables, "hotness", help, metavar="FILE")
    help = "how many of the others' hottest rows each partition also holds"
    parser.add_option(split_tables, "cache_rows", help, type=int, metavar="N")
    parser.add_option(split_tables, "storage", "compress the rows", choices=["f16", "bf16", "int8"])


def run(flags: Flags, _job: Job) -> Report:
    """Split a table into a folder for each partition."""
    start = time.monotonic()
    name = flags.table_name
    with Progress(True, "reading") as progress:
        paths = files.table_paths(flags.table)
        table = FeatureStore(paths, name=flags.name, ids=flags.ids, progress=progress.decoding)
        if table._has_string_ids:
            raise ArgumentError("the table's ids are strings, but only integers can be partitioned")
        progress.update("partitioning")
        inputs = [*flags.table, flags.book, flags.hotness, files.ids_file(flags.ids)]
        files.check_outputs(inputs, folders={"--output": flags.output})
        ids = np.sort(table.ids) if table.stats()["id_map_bytes"] else None
        rows = len(table) if ids is None else len(ids)
        if flags.partitions is None:
            book = _read_book(flags.book, rows, ids)
        else:
            book = _even_ranges(flags.partitions, rows, ids)
        hotness = {}
        if flags.hotness is not None:
            hotness[name] = files.read(files.open_table([flags.hotness]))
        split_tables(
            {name: (table, book)},
            flags.output,
            hotness=hotness,
            cache_rows=flags.cache_rows,
            storage={name: flags.storage or table.storage},
        )
    owned = _owned_rows(book, ids)
    return {
        "rows": rows,
        "partitions": len(owned),
        "owned_rows": owned.tolist(),
        "seconds": round(time.monotonic() - start, 3),
    }


def _read_book(path: str, rows: int, ids: Array | None) -> Array:
    """`ids` are sorted, or None where they are row numbers."""
    covered = rows if ids is None else len(files.open_table([path]))
    return files.read_column("--book", path, covered)


def _owned_rows(book: Any, ids: Array | None) -> Array:
    if isinstance(book, RangeBook):
        return np.diff(book.bounds if ids is None else np.searchsorted(ids, book.bounds))
    owners = book if ids is None else book[ids]
    return np.bincount(owners[owners >= 0].astype(int), minlength=int(book.max(initial=0)) + 1)


def _even_ranges(count: int, rows: int, ids: Array | None) -> RangeBook:
    if count > max(rows, 1):
        raise ArgumentError(f"--partitions is {count}, but the table has only {rows} rows")
    edges = [rows * i // count for i in range(count + 1)]
    if ids is None or rows == 0:
        return RangeBook(edges)
    if ids[0] < 0:
        raise ArgumentError(f"the table has id {ids[0]}, but only ids from 0 can be partitioned")
    return RangeBook([0, *ids[edges[1:-1]], int(ids[-1]) + 1])
