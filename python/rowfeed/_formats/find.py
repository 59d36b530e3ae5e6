"""From what a caller has passed to its sources. A file is known by its first bytes."""

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import _plain_arrays
from .._library import Path, is_path, lib, listed_texts, text
from . import hugging_face
from .arrow import ArrowFile, ArrowObject
from .arrow_columns import reading
from .native import NativeFile
from .parquet import ParquetFile
from .pytorch import PyTorchFile, is_pytorch_file
from .source import Source

_FOREIGN_EXTENSIONS = (".parquet", ".arrow", ".feather", ".pt", ".pth")
# These formats have no first bytes of their own, and so may start like any other.
_HEADLESS_EXTENSIONS = ("vecs", "bin")


def is_foreign_name(path: Path) -> bool:
    return os.fsdecode(path).lower().endswith(_FOREIGN_EXTENSIONS)


def list_shards(path: Path) -> list[str]:
    """The files that a folder or a pattern stands for, in order. A file stands for itself."""
    encoded = text(path, "path")
    return hugging_face.data_files(os.fsdecode(path)) or listed_texts(
        lib.rowfeed_shards_list, encoded
    )


def file_source(path: str) -> Source:
    start = b""
    # The library says what is wrong with a file that cannot be read.
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                start = file.read(8)
    if start.startswith(b"PK\x03\x04") and is_pytorch_file(path):
        return PyTorchFile(path)
    if not path.lower().endswith(_HEADLESS_EXTENSIONS):
        if start.startswith(b"PAR1"):
            return ParquetFile(path)
        if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            return ArrowFile(path)
    return NativeFile(path)


def _is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance`, for a library that need not have been imported."""
    kinds = tuple(getattr(sys.modules.get(module), name, None) for name in names)
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in kinds)


def is_columnar(value: Any) -> bool:
    """Whether this is read through PyArrow. A pandas object is, unless it is all numbers."""
    if isinstance(value, np.ndarray) or is_path(value):
        return False
    if _is_instance(value, "pandas", "Series", "DataFrame"):
        kinds = value.dtypes if value.ndim == 2 else [value.dtype]
        return any(kind.kind == "O" for kind in kinds)
    kind = type(value)
    exports = hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__arrow_c_array__")
    return (
        (exports and not hasattr(kind, "__cuda_array_interface__"))
        or _is_instance(value, "datasets", "Dataset")
        or _is_instance(value, "pyarrow.dataset", "Dataset", "Scanner")
    )


def has_columns(value: object) -> bool:
    """Whether a name can pick a column of this."""
    return is_path(value) or is_columnar(value) or _is_instance(value, "pandas", "DataFrame")


def _object_source(value: Any) -> Source:
    label = f"the {type(value).__name__}"
    with reading(label) as pa:
        if _is_instance(value, "datasets", "Dataset"):
            # `shuffle`, `select` and `filter` leave the rows in place, and list their numbers.
            order = None if value._indices is None else value._indices.column(0).to_numpy()
            return ArrowObject(value.data.table, label, order)
        if _is_instance(value, "pandas", "Series", "DataFrame"):
            _plain_arrays.ensure_plain(value, "rows")
            value = _from_pandas(value)
        elif _is_instance(value, "pyarrow.dataset", "Dataset", "Scanner"):
            value = value.to_table()
        if isinstance(value, pa.RecordBatch):
            value = pa.Table.from_batches([value])
        if not isinstance(value, (pa.Table, pa.ChunkedArray)):
            value = pa.chunked_array(value)
        if isinstance(value, pa.ChunkedArray) and pa.types.is_struct(value.type):
            value = pa.table(value.flatten(), [field.name for field in value.type])
        return ArrowObject(value, label)


def _from_pandas(value: Any) -> Any:
    """A NaN stays a number. A column that PyArrow does not take can be no rows, and is left out."""
    import pyarrow as pa

    if value.ndim == 1:
        return pa.array(value, from_pandas=False)
    columns = {}
    for name, column in value.items():
        with contextlib.suppress(pa.ArrowException):
            columns[str(name)] = _from_pandas(column)
    return pa.table(columns)


def find_sources(items: Iterable[Any]) -> list[Source]:
    """The sources of paths, and of objects that have columns."""
    sources: list[Source] = []
    for item in items:
        sources += map(file_source, list_shards(item)) if is_path(item) else [_object_source(item)]
    return sources
