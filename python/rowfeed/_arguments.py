"""The arguments that clustering and indexes have in common, on their way to C.

Each function checks one kind of argument, and gives what the C function takes for it. `ResultKind`
goes the other way: it makes results of the kind of array that a call was given.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from . import _cuda, _library
from ._arrays import Array, View, empty, is_shards, is_torch
from ._errors import ArgumentError, DTypeError
from ._formats import is_columnar
from ._handle import Handle
from ._library import CData, callback, ffi, integer, lib
from ._tensor import UnifiedTensor, named_tensor

_T = TypeVar("_T")
# None for where the rows are; "cpu"; a GPU, by ordinal, name or `torch.device`; or a list of GPUs.
Device: TypeAlias = Any
METRICS = {"l2": lib.ROWFEED_METRIC_L2, "ip": lib.ROWFEED_METRIC_INNER_PRODUCT}


def choice(value: object, name: str, choices: dict[str, _T]) -> _T:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} is {value!r}, but must be {' or '.join(map(repr, choices))}")
    return choices[value]


def optional_limit(value: int | None, name: str) -> int:
    """A positive number, or 0 for None."""
    if value is not None and (value := integer(value, name)) < 1:
        raise ArgumentError(f"{name} is {value}, but must be positive, or None")
    return value or 0


def checked_seed(seed: int) -> int:
    if not 0 <= (seed := integer(seed, "seed", 65)) < 2**64:
        raise ArgumentError(f"seed is {seed}, but must be from 0 to 2**64 - 1")
    return seed


def shape_of(tensor: Handle) -> tuple[int, ...]:
    layout = _library.result("layout", lib.rowfeed_tensor_get_layout, tensor.get())
    return tuple(ffi.unpack(layout.shape, layout.ndim))


def detached(value: Any) -> Any:
    """Tensors without their gradients, which no label, centroid or neighbour could carry."""
    if is_shards(value):
        return [detached(shard) for shard in value]
    return value.detach() if is_torch(value) else value


def rows_handle(rows: Any, name: str | None = None) -> Handle:
    return named_tensor(detached(rows), name)


def matrix_view(value: Any, name: str) -> View:
    """A view of queries or centroids. A list of vectors holds rows, and any other list shards."""
    value = detached(value)
    if is_columnar(value) or (is_shards(value) and len(getattr(value[0], "shape", ())) != 1):
        value = UnifiedTensor(value)
    return View(value, name)


def optional_view(value: Array | None, name: str) -> View | None:
    return None if value is None else View(value, name)


def pointer_of(view: View | None) -> CData:
    return ffi.NULL if view is None else view.pointer


def device_array(device: Device) -> CData:
    """The array for the `devices` of C options, which must outlive their use."""
    several = isinstance(device, Sequence) and not isinstance(device, (str, bytes))
    if several and not device:
        raise ArgumentError(f"device is {device!r}, but must name a GPU, or be None")
    named = device if several else [] if device is None else [device]
    if any(one is None for one in named):
        raise ArgumentError(f"device is {device!r}, but a list of devices cannot hold None")
    gpus = map(_cuda.ordinal, named)
    return ffi.new("int32_t[]", [lib.ROWFEED_ON_CPU if gpu is None else gpu for gpu in gpus])


@dataclasses.dataclass(frozen=True)
class ResultKind:
    """The kind of array that a call was given, which its results follow."""

    torch: bool
    gpu: int | None

    @classmethod
    def of(cls, value: object) -> "ResultKind":
        given: Any = value
        torch = is_torch(given)
        return cls(torch, given.device.index if torch and given.is_cuda else None)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        if self.gpu is None:
            return empty(shape, dtype, self.torch)
        return _cuda.empty(shape, dtype, self.gpu)


def current_stream(*views: View | None) -> CData:
    """PyTorch's current stream on the GPU that the arrays are on, if any is."""
    gpus = sorted({view.gpu for view in views if view is not None and view.gpu is not None})
    if len(gpus) > 1:
        raise ArgumentError(f"init and weights are on GPUs {gpus}, but must not be on two")
    return _cuda.stream_handle(None, gpus[0] if gpus else None)


def is_false(answer: object) -> bool:
    """Whether it is False as Python, NumPy or PyTorch spell it. None and 0 are not."""
    return str(getattr(answer, "dtype", type(answer).__name__)).endswith("bool") and not answer


def progress_callback(
    progress: object,
    signature: str,
    arguments_of: Callable[..., Sequence[object]],
    guards: Sequence[Callable[[], object]],
) -> CData:
    """A C callback that calls `progress`, and cancels if that returns False.

    `arguments_of` turns the C arguments after the context into those of `progress`. Each of the
    `guards` then checks that `progress` has not moved a borrowed array.
    """
    if not callable(progress):
        raise DTypeError(f"progress is {progress!r}, but must be callable")

    def tell(_context: CData, *reported: object) -> bool:
        answer = progress(*arguments_of(*reported))
        for ensure_unmoved in guards:
            ensure_unmoved()
        return is_false(answer)

    return callback(signature, tell)
