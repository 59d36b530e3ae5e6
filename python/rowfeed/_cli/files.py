"""The files that a command reads and writes.

Outputs are checked before any long work, so that none is found to be unwritable at the end, or
replaces an input. Arrays are written under temporary names, and renamed once all are whole.
"""

import contextlib
import fnmatch
import glob
import os
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError, Error, SystemCallError
from .._formats import Progress, list_shards
from .._store import with_id_column
from .._strings import Strings
from .._tensor import UnifiedTensor, in_shard_order
from .._writer import TableWriter


def open_table(
    paths: Sequence[str], name: str | None = None, progress: Progress = None
) -> UnifiedTensor:
    return UnifiedTensor(table_paths(paths), name=name, progress=progress)


def open_with_ids(
    paths: Sequence[str], name: str | None, ids: str, progress: Progress
) -> tuple[UnifiedTensor, Array]:
    """A table and the id of each row. `ids` is the value of --ids: a column, or a file."""
    rows, name, found = with_id_column(table_paths(paths), name, ids, progress)
    table = UnifiedTensor(rows, name=name, progress=progress)
    if isinstance(found, Strings):
        return table, found.to_numpy()
    return table, read_column("--ids", ids, len(table)) if isinstance(found, str) else found


def ids_file(ids: str | None) -> str | None:
    """The value of --ids, if it may be a file that is read."""
    return ids if ids is not None and (os.path.exists(ids) or "*" in ids) else None


def table_paths(paths: Sequence[str]) -> list[str]:
    """The paths of a TABLE argument, as the library is to open them."""
    pattern = _unexpanded(paths)
    return in_shard_order(paths) if pattern is None else [pattern]


def _unexpanded(paths: Sequence[str]) -> str | None:
    """The pattern that a shell has expanded to these paths, if there is one.

    A shell takes backups along. Given the pattern, the library leaves them out, as in a folder.
    """
    folders = {os.path.dirname(path) for path in paths}
    if len(paths) < 2 or len(folders) > 1 or not all(map(os.path.isfile, paths)):
        return None
    start = _common_start(paths)
    end = _common_start([path[len(start) :][::-1] for path in paths])[::-1]
    expansion = glob.glob(f"{glob.escape(start)}*{glob.escape(end)}")
    in_a_shells_order = list(paths) in (sorted(paths), sorted(paths, key=str.lower))
    if "*" in start + end or not in_a_shells_order or sorted(expansion) != sorted(paths):
        return None
    return f"{start}*{end}"


def _common_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071 (letters are meant, not folders)


def read(table: UnifiedTensor) -> Array:
    return table[np.arange(len(table))]


def read_column(flag: str, path: str, rows: int, share: tuple[int, int] | None = None) -> Array:
    """A file with one value for each of a table's rows, or that share of it."""
    try:
        column = UnifiedTensor(path)
    except ArgumentError as error:  # the file has several columns, and --name is the table's
        raise ArgumentError(
            f"{flag} needs a file of one column: {str(error).partition('; pass')[0]}"
        ) from None
    if column.shape not in ((rows,), (rows, 1)):
        raise ArgumentError(
            f"{flag} {path} has shape {list(column.shape)}, but needs one value for each of the "
            f"table's {rows} rows"
        )
    return read(column.slice(*share) if share else column).reshape(-1)


def _is_same(one: str, other: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _would_be_a_shard(output: str, source: str) -> bool:
    """Whether a folder or a pattern would take in a file at `output`."""
    home, name = os.path.split(os.path.realpath(output))
    if os.path.isdir(source):
        return _is_same(home, source)
    if "*" not in source or os.path.exists(source):
        return False
    folders, pattern = os.path.split("*".join(map(glob.escape, source.split("*"))))
    is_inside = any(_is_same(home, folder) for folder in glob.glob(folders or ".", recursive=True))
    return is_inside and fnmatch.fnmatchcase(name, pattern)


def _ensure_not_an_input(flag: str, output: str, source: str) -> None:
    if _would_be_a_shard(output, source):
        raise ArgumentError(
            f"{flag} {output} would lie among the shards of {source}; name another place"
        )
    if os.path.exists(output) and any(_is_same(output, file) for file in list_shards(source)):
        raise ArgumentError(f"{flag} {output} would overwrite the input {source}; name another")


@contextlib.contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SystemCallError(f"cannot write {path}: {error.strerror or error}") from None


def check_outputs(
    inputs: Iterable[str | None],
    *,
    arrays: Mapping[str, str | None] = {},
    files: Mapping[str, str | None] = {},
    folders: Mapping[str, str | None] = {},
) -> None:
    """Fails now for an output that could not be written later, or must not be. Keys are flags."""
    sources = [path for path in inputs if path is not None]
    earlier: dict[str, str] = {}
    for flag, path in {**arrays, **files, **folders}.items():
        if path is None:
            continue
        if not path:
            raise ArgumentError(f"{flag} is empty, but must be a path")
        for source in sources:
            _ensure_not_an_input(flag, path, source)
        target = os.path.realpath(path)
        if (other := earlier.setdefault(target, flag)) != flag:
            raise ArgumentError(f"{other} and {flag} are both {path}; name two places")
        if flag in arrays and os.path.splitext(path)[1].lower() not in ("", ".npy"):
            raise ArgumentError(f"{flag} is {path}, but the array is saved as .npy; end it so")
        with _writing(path):
            is_right_kind = os.path.isdir if flag in folders else os.path.isfile
            with contextlib.suppress(FileNotFoundError):
                os.stat(target)  # also refuses a name that is too long
                if not is_right_kind(target):
                    raise OSError(f"it is not a {'folder' if flag in folders else 'regular file'}")
                if not os.access(target, os.W_OK):
                    raise OSError("it is read-only")
            home = target if flag in folders else os.path.dirname(target)
            while flag in folders and not os.path.exists(home):
                home = os.path.dirname(home)
            tempfile.TemporaryFile(dir=home).close()


class Output(NamedTuple):
    path: str | None  # None if it is not wanted
    rows: Array
    ids: Array = None  # with them it is a saved store, and otherwise a .npy file
    write: Callable[[BinaryIO, Array], None] | None = None  # for rows in any other format


def save(outputs: Iterable[Output]) -> None:
    """No file is replaced until all are on the disk."""
    drafts = []
    with contextlib.ExitStack() as cleanup:
        for path, rows, ids, write in outputs:
            if path is None:
                continue
            target = os.path.realpath(path)
            draft = os.path.join(os.path.dirname(target), f".rowfeed-{secrets.token_hex(16)}")
            draft += ".npy" if ids is None else ".safetensors"
            cleanup.callback(_discard, draft)
            with _writing(path):
                _inherit_access(target, draft)
            try:
                if write is None:
                    with TableWriter(draft, rows.dtype, rows.shape[1:]) as writer:
                        writer.append(rows, ids)
                else:
                    with _writing(path), _new_file(draft) as file:
                        write(file, rows)
            except Error as error:
                raise type(error)(str(error).replace(draft, path)) from None
            drafts.append((path, draft, target))
        for path, draft, target in drafts:
            with _writing(path):
                os.replace(draft, target)


@contextlib.contextmanager
def _new_file(draft: str) -> Iterator[BinaryIO]:
    """An empty file in place of the draft, with its permissions. It is on the disk at the end."""
    old = os.stat(draft) if os.path.exists(draft) else None
    _discard(draft)
    with open(draft, "xb") as file:
        if old is not None:
            os.fchmod(file.fileno(), old.st_mode & 0o777)
            with contextlib.suppress(PermissionError):
                os.fchown(file.fileno(), -1, old.st_gid)
        yield file
        file.flush()
        os.fsync(file.fileno())


def _inherit_access(target: str, draft: str) -> None:
    """Puts the old file at the draft's name too, so that the writer gives the draft its access."""
    try:
        os.link(target, draft)
    except FileNotFoundError:
        pass
    except OSError:  # no hard links here, so the draft is private
        os.close(os.open(draft, os.O_CREAT | os.O_EXCL, 0o600))


def _discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
