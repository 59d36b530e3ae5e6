"""The files of labels and distances that `rowfeed kmeans` and `rowfeed assign` write.

Each has a value for every row of the table. It is a .npy file, or with --ids a saved store.
"""

from collections.abc import Iterable, Mapping

from .._arrays import Array
from .._errors import ArgumentError
from .._store import FeatureStore
from .._tensor import UnifiedTensor
from . import files
from .flags import Flags, Parser
from .terminal import Progress

Outputs = Mapping[str, str | None]  # each flag's path


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--distances",
        metavar="FILE",
        help="the .npy file for each row's squared distance from its centroid, or dot product",
    )
    parser.add_ids("the column or the file with each row's id; labels are then a saved store")


def open_table(
    flags: Flags, per_row: Outputs, progress: Progress
) -> tuple[UnifiedTensor, Array | None]:
    """The table and its ids. `per_row` starts with the flag for the labels."""
    if flags.ids is None:
        return files.open_table(flags.table, flags.name, progress.decoding), None
    given = [flag for flag, path in per_row.items() if path is not None]
    for flag in given or list(per_row)[:1]:
        if not (per_row[flag] or "").lower().endswith(".safetensors"):
            values = "distances" if flag == "--distances" else "labels"
            raise ArgumentError(
                f"with --ids, the {values} are saved by id; pass {flag} FILE.safetensors"
            )
    table, ids = files.open_with_ids(flags.table, flags.name, flags.ids, progress.decoding)
    FeatureStore(table, ids=ids)  # an id that comes twice is refused now, and not after the work
    return table, ids


def check_outputs(
    flags: Flags,
    inputs: Iterable[str | None],
    per_row: Outputs,
    *,
    arrays: Mapping[str, str | None] = {},
    others: Mapping[str, str | None] = {},
) -> None:
    """`files.check_outputs`, where `inputs` are those besides the table and its ids."""
    sources = [*flags.table, files.ids_file(flags.ids), *inputs]
    if flags.ids is None:
        files.check_outputs(sources, arrays={**arrays, **per_row}, files=others)
    else:
        files.check_outputs(sources, arrays=arrays, files={**others, **per_row})
