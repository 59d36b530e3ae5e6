"""Tables for tests, and comparing them byte for byte."""

import ml_dtypes  # noqa: F401  (gives NumPy the names of bfloat16 and float8)
import numpy as np
import torch

NUMPY_DTYPES = [
    *["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *["float16", "float32", "float64", "complex64"],
]
DTYPES = [
    *NUMPY_DTYPES,
    *["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"],
    "float8_e8m0fnu",
]


def random_table(shape, dtype="float32", seed=0):
    """Random bits, so NaN payloads and subnormals are among the values."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    bits = np.random.default_rng(seed).integers(0, 2 if dtype == "bool" else 256, size, np.uint8)
    return bits.view(dtype).reshape(shape)


def to_torch(array):
    bits = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
    return bits.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def contents(array):
    if isinstance(array, torch.Tensor):
        bits = array.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return str(array.dtype).removeprefix("torch."), tuple(array.shape), bits.tobytes()
    return array.dtype.name, array.shape, array.tobytes()


def assert_same(found, expected):
    found, expected = contents(found), contents(expected)
    assert found[:2] == expected[:2]
    assert bool(found[2] == expected[2]), "the bytes differ"


def before_each_gather(table, action):
    """Has a new table call `action` just before it calls C, on the short path or the general."""

    def preceded(function):
        def call(*arguments):
            action()
            return function(*arguments)

        return call

    gather = preceded(table._function("gather"))
    function = table._function
    table._function = lambda verb: gather if verb == "gather" else function(verb)
    table._lookup = preceded(table._lookup)
