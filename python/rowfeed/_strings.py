"""String ids on their way to C, as one text and the place of each string in it, and back."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._errors import ArgumentError, DTypeError
from ._library import CData, ffi


@dataclasses.dataclass
class Strings:
    """String `i` is the UTF-8 in `text[starts[i] : ends[i]]`. They are an array of that `shape`."""

    text: Any
    starts: Any
    ends: Any
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        self._fields = (
            ffi.from_buffer("char[]", self.text),
            len(self.text),
            ffi.from_buffer("int64_t[]", self.starts),
            ffi.from_buffer("int64_t[]", self.ends),
            len(self.starts),
        )
        self.pointer: CData = ffi.new("rowfeed_strings *", self._fields)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, position: int) -> str:
        return bytes(self.text[self.starts[position] : self.ends[position]]).decode()

    def to_numpy(self) -> Any:
        """An array of `str` objects."""
        text = bytes(self.text)
        places = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        strings = (text[start:end].decode() for start, end in places)
        return np.fromiter(strings, object, len(self)).reshape(self.shape)

    @classmethod
    def of_c(cls, strings: CData) -> "Strings":
        """A view of a `rowfeed_strings`."""
        starts, ends = (
            np.frombuffer(ffi.buffer(places, 8 * strings.count), np.int64)
            for places in (strings.starts, strings.ends)
        )
        return cls(ffi.buffer(strings.text, strings.size), starts, ends, (strings.count,))

    @classmethod
    def of_arrow(cls, array: Any) -> "Strings":
        """The strings of a PyArrow array, or a chunked one, that has no nulls."""
        pyarrow = sys.modules["pyarrow"]
        array = array.cast(pyarrow.large_string())
        if isinstance(array, pyarrow.ChunkedArray):
            array = array.combine_chunks()
        if len(array) == 0:
            return cls.of_list([], (0,))
        _, offsets, text = array.buffers()
        places = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        return cls(text or b"", places[:-1], places[1:], (len(array),))

    @classmethod
    def of_list(cls, strings: Sequence[str], shape: tuple[int, ...]) -> "Strings":
        try:
            text = "\0".join(strings).encode()
        except TypeError:
            position = next(i for i, item in enumerate(strings) if not isinstance(item, str))
            message = f"ids[{position}] is {strings[position]!r}, but the ids are strings"
            raise DTypeError(message) from None
        except UnicodeEncodeError as cause:
            raise ArgumentError(f"an id cannot be written as UTF-8: {cause.reason}") from None
        ends = np.append(np.flatnonzero(np.frombuffer(text, np.uint8) == 0), len(text))
        if len(ends) != len(strings):  # there are none, or one has a NUL of its own
            ends = np.cumsum([len(one.encode()) + 1 for one in strings], dtype=np.int64) - 1
        return cls(text, np.append(0, ends + 1)[:-1], ends, shape)


def is_arrow_text(kind: Any) -> bool:
    """Whether a PyArrow type is one of strings."""
    types = sys.modules["pyarrow"].types
    kind = kind.value_type if types.is_dictionary(kind) else kind
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def as_strings(value: Any) -> Strings | None:
    """A list or an array of strings as `Strings`, and anything else as None."""
    pyarrow = sys.modules.get("pyarrow")
    if isinstance(value, Strings):
        return value
    if pyarrow is not None and isinstance(value, (pyarrow.Array, pyarrow.ChunkedArray)):
        if not is_arrow_text(value.type):
            return None
        if value.null_count:
            position = np.argmax(np.asarray(value.is_null()))
            raise DTypeError(f"ids[{position}] is null, but the ids are strings")
        return Strings.of_arrow(value)
    if type(value).__module__.partition(".")[0] in ("pandas", "polars"):
        value = np.asarray(value)
    if isinstance(value, (list, tuple)) and value:
        if isinstance(value[0], str):
            return Strings.of_list(value, (len(value),))
        value = np.array(value, dtype=object) if isinstance(value[0], (list, tuple)) else None
    if isinstance(value, np.ndarray) and value.size and isinstance(value.flat[0], str):
        return Strings.of_list(value.ravel().tolist(), value.shape)
    return None


def join_strings(parts: Sequence[Strings]) -> Strings:
    """The strings of all the parts, one after another."""
    if len(parts) == 1:
        return parts[0]
    texts = []
    starts = []
    ends = []
    size = 0
    for part in filter(len, parts):
        # A slice of an Arrow array has all of that array's text.
        first = int(part.starts[0])
        texts.append(memoryview(part.text)[first : part.ends[-1]])
        starts.append(part.starts + (size - first))
        ends.append(part.ends + (size - first))
        size += len(texts[-1])
    if not texts:
        return Strings.of_list([], (0,))
    all_starts = np.concatenate(starts)
    return Strings(b"".join(texts), all_starts, np.concatenate(ends), all_starts.shape)
