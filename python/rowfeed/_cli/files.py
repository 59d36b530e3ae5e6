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
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError, Error, SystemCallError
from .._store import FeatureStore
from .._tensor import UnifiedTensor, in_shard_order


def open_table(paths: Sequence[str], name: str | None = None) -> UnifiedTensor:
    return UnifiedTensor(table_paths(paths), name=name)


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
    column = UnifiedTensor(path)
    if column.shape not in ((rows,), (rows, 1)):
        raise ArgumentError(
            f"{flag} {path} has shape {list(column.shape)}, but needs one value for each of the "
            f"table's {rows} rows"
        )
    return read(column.slice(*share) if share else column).reshape(-1)


def _shard_pattern(path: str) -> tuple[str, str] | None:
    """The folder and the fnmatch pattern that an input stands for, unless it is one file."""
    if os.path.isdir(path):
        return path, "*"
    folder, name = os.path.split(path)
    if "*" in name and not os.path.exists(path):
        return folder or ".", "*".join(map(glob.escape, name.split("*")))
    return None


def _is_same(one: str, other: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _ensure_not_an_input(flag: str, output: str, source: str) -> None:
    files = [source]
    if found := _shard_pattern(source):
        folder, pattern = found
        files += [f"{folder}/{name}" for name in fnmatch.filter(os.listdir(folder), pattern)]
        home, name = os.path.split(os.path.realpath(output))
        if _is_same(home, folder) and fnmatch.fnmatchcase(name, pattern):
            raise ArgumentError(
                f"{flag} {output} would lie among the shards of {source}; name another place"
            )
    if any(_is_same(output, file) for file in files):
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


def save(arrays: Iterable[tuple[str | None, Array]]) -> None:
    """Saves each array that has a path as .npy. No file is replaced until all are on the disk."""
    drafts = []
    with contextlib.ExitStack() as cleanup:
        for path, array in arrays:
            if path is None:
                continue
            target = os.path.realpath(path)
            draft = os.path.join(os.path.dirname(target), f".rowfeed-{secrets.token_hex(16)}.npy")
            cleanup.callback(_discard, draft)
            with _writing(path):
                _inherit_access(target, draft)
            try:
                FeatureStore(array).save(draft)
            except Error as error:
                raise type(error)(str(error).replace(draft, path)) from None
            drafts.append((path, draft, target))
        for path, draft, target in drafts:
            with _writing(path):
                os.replace(draft, target)


def _inherit_access(target: str, draft: str) -> None:
    """Puts the old file at the draft's name too, so that `save` gives the draft its access."""
    try:
        os.link(target, draft)
    except FileNotFoundError:
        pass
    except OSError:  # no hard links here, so the draft is private
        os.close(os.open(draft, os.O_CREAT | os.O_EXCL, 0o600))


def _discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
