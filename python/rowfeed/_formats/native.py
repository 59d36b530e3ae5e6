"""A file that the library reads itself, as a source among others."""

import os
from typing import Any

from .._library import create, ffi, lib, listed_texts, text
from .source import Column, FileSource, Holds, Piece
from .tensors import Rows


def open_native(path: Any, name: str | None) -> Rows:
    tensor_name = ffi.NULL if name is None else text(name, "name")
    return Rows(create("tensor", lib.rowfeed_tensor_open, text(path, "path"), tensor_name))


class NativeFile(FileSource):
    def columns(self) -> list[Column]:
        names = listed_texts(lib.rowfeed_file_get_names, os.fsencode(self.path))
        return [Column(name, Holds.VECTORS, "array") for name in sorted(set(names))]

    def in_place(self, name: str | None) -> Rows:
        return open_native(self.path, name)

    def pieces(self, name: str | None) -> list[Piece]:
        return [Piece.of(self.in_place(name).to_numpy())]

    def ids(self, name: str) -> Any:
        return self.in_place(name).to_numpy()
