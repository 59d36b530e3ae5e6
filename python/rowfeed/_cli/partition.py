"""`rowfeed partition`: splits a table into a folder for each partition.

It reads a book of owners, or makes one of even ranges or a hash, and passes that to `split_tables`.
"""

import time

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError
from .._partitioned_books import Book, BookBase, HashBook, RangeBook, split_tables
from .._store import FeatureStore
from . import files
from .flags import Commands, Flags, Report, command, positive
from .job import Job
from .terminal import Progress

_BLOCK = 1 << 22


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
    parser.add_argument(
        "--hash",
        action="store_true",
        help="with --partitions: split by a hash of the id, which may then be any 64-bit integer",
    )
    parser.add_argument(
        "--book-ids",
        metavar="FILE",
        help="with --book: a file with the id of each of its owners, where those are not 0, 1, 2",
    )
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
    if flags.hash and flags.partitions is None:
        raise ArgumentError("--hash needs --partitions, in place of --book")
    if flags.book_ids is not None and flags.book is None:
        raise ArgumentError("--book-ids needs --book, with the partition of each of those ids")
    start = time.monotonic()
    name = flags.table_name
    with Progress(True, "reading") as progress:
        paths = files.table_paths(flags.table)
        table = FeatureStore(paths, name=flags.name, ids=flags.ids, progress=progress.decoding)
        if table._has_string_ids:
            raise ArgumentError("the table's ids are strings, but only integers can be partitioned")
        progress.update("partitioning")
        inputs = [
            *flags.table,
            flags.book,
            flags.book_ids,
            flags.hotness,
            files.ids_file(flags.ids),
        ]
        files.check_outputs(inputs, folders={"--output": flags.output})
        ids = np.sort(table.ids) if table.stats()["id_map_bytes"] else None
        rows = len(table) if ids is None else len(ids)
        book = _book(flags, rows, ids)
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
    owned = _owned_rows(book, rows, ids)
    return {
        "rows": rows,
        "partitions": len(owned),
        "owned_rows": owned.tolist(),
        "seconds": round(time.monotonic() - start, 3),
    }


def _book(flags: Flags, rows: int, ids: Array | None) -> BookBase:
    """`ids` are sorted, or None where they are row numbers."""
    count = flags.partitions
    if count is not None:
        if count > max(rows, 1):
            raise ArgumentError(f"--partitions is {count}, but the table has only {rows} rows")
        return HashBook(count) if flags.hash else _even_ranges(count, rows, ids)
    if ids is None and flags.book_ids is None:
        return Book(files.read_column("--book", flags.book, rows))
    owners = files.read_column("--book", flags.book, len(files.open_table([flags.book])))
    return Book(owners, ids=flags.book_ids)


def _owned_rows(book: BookBase, rows: int, ids: Array | None) -> Array:
    """For each partition, how many of the table's rows it owns."""
    owned = np.zeros(max(book.partitions, 1), np.int64)
    for start in range(0, rows, _BLOCK):
        stop = min(start + _BLOCK, rows)
        owners = book.owner(np.arange(start, stop) if ids is None else ids[start:stop])
        owned += np.bincount(owners[owners >= 0], minlength=len(owned))
    return owned


def _even_ranges(count: int, rows: int, ids: Array | None) -> RangeBook:
    edges = [rows * i // count for i in range(count + 1)]
    if ids is None or rows == 0:
        return RangeBook(edges)
    if ids[0] < 0:
        raise ArgumentError(f"the table has id {ids[0]}, but ranges start at 0; add --hash")
    return RangeBook([0, *ids[edges[1:-1]], int(ids[-1]) + 1])
