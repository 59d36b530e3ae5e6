"""The tests' own way to the CUDA driver.

ROWFEED_TEST_GPU is `real`, or the folder of the simulated driver, by default the checkout's.
"""

import contextlib
import ctypes
import dataclasses
import gc
import os
import re
import sys
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np

SIMULATED = os.environ.get("ROWFEED_TEST_GPU") != "real"
ROOT = Path(__file__).resolve().parents[2]
SIMULATOR = Path(os.environ.get("ROWFEED_TEST_GPU", ROOT / "target/simulated"))

if SIMULATED:
    # Loaded first, it is what the name means here. The variable does the same for children.
    driver = ctypes.CDLL(str(SIMULATOR / "libcuda.so.1"))
    os.environ["LD_LIBRARY_PATH"] = f"{SIMULATOR}:{os.environ.get('LD_LIBRARY_PATH', '')}".strip(
        ":"
    )
else:
    driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    """Plain integers are passed as 64 bits, which also suits narrower parameters."""
    status = getattr(driver, name)(*(c_uint64(a) if type(a) is int else a for a in arguments))
    assert status == 0, f"{name} gave {status}: {violation() if SIMULATED else ''}"


def get(name, *arguments, kind=c_uint64):
    value = kind()
    call(name, byref(value), *arguments)
    return value.value


def gpu_count():
    call("cuInit", 0)
    return get("cuDeviceGetCount", kind=c_int)


def are_peers(gpu, other):
    return bool(get("cuDeviceCanAccessPeer", gpu, other, kind=c_int))


_contexts = {}


@contextlib.contextmanager
def on(gpu):
    if gpu not in _contexts:
        call("cuInit", 0)
        _contexts[gpu] = get("cuDevicePrimaryCtxRetain", gpu)
    call("cuCtxPushCurrent_v2", _contexts[gpu])
    try:
        yield
    finally:
        get("cuCtxPopCurrent_v2")


def synchronize(gpu=0):
    with on(gpu):
        call("cuCtxSynchronize")


def sticky_error():
    """Waits for the GPUs that the tests have used. Not 0 if a fault has ruined the process."""
    for context in _contexts.values():
        status = driver.cuCtxPushCurrent_v2(c_uint64(context)) or driver.cuCtxSynchronize()
        driver.cuCtxPopCurrent_v2(byref(c_uint64()))
        if status:
            return status
    return 0


class Owned:
    """Something of the driver's that is destroyed with this object, except in a forked child."""

    def __init__(self, gpu, make, destroy, *arguments):
        self.gpu, self._destroy, self._pid = gpu, destroy, os.getpid()
        with on(gpu):
            self.ptr = get(make, *arguments)

    def __del__(self, exiting=sys.is_finalizing):  # by then this module's names may be gone
        if not exiting() and self._pid == os.getpid() and hasattr(self, "ptr"):
            with on(self.gpu):
                call(self._destroy, self.ptr)


class Stream(Owned):
    """A stream that does not wait for the default one."""

    def __init__(self, gpu=0):
        super().__init__(gpu, "cuStreamCreate", "cuStreamDestroy_v2", 1)

    def synchronize(self):
        with on(self.gpu):
            call("cuStreamSynchronize", self.ptr)

    def capture(self, work):
        """A graph of what `work` queues here, under the strictest rules."""
        graph = c_uint64()
        with on(self.gpu):
            call("cuStreamBeginCapture_v2", self.ptr, 0)
            gc.disable()  # freeing an earlier test's memory would ruin the capture
            try:
                work()
            finally:
                gc.enable()
                call("cuStreamEndCapture", self.ptr, byref(graph))
            executable = Graph(
                self.gpu, "cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, 0
            )
            call("cuGraphDestroy", graph)
        return executable


class Graph(Owned):
    def launch(self, stream):
        with on(self.gpu):
            call("cuGraphLaunch", self.ptr, stream.ptr)


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        *[
            ("data", c_void_p),
            ("device", c_int * 2),
            ("ndim", c_int),
            ("dtype", ctypes.c_uint8 * 4),
        ],
        *[
            ("shape", c_void_p),
            ("strides", c_void_p),
            ("offset", c_uint64),
            ("owner", c_void_p * 2),
        ],
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}


class Array:
    """A copy of a NumPy array on a GPU, `offset` bytes into its allocation, that speaks DLPack."""

    def __init__(self, values, gpu=0, offset=0):
        values = np.array(values, order="C")
        self.gpu, self.offset, self._whole = gpu, offset, values
        self.memory = Owned(gpu, "cuMemAlloc_v2", "cuMemFree_v2", max(values.nbytes + offset, 1))
        self.ptr = self.memory.ptr + offset
        self.view(lambda whole: whole).write(values)

    def view(self, select):
        """From now on, stands for `select(array)`, a NumPy view of it."""
        part = select(self._whole)
        self._select, self.shape, self.dtype = select, part.shape, part.dtype
        self._axes = [
            (c_int64 * part.ndim)(*numbers)
            for numbers in (part.shape, [step // part.itemsize for step in part.strides])
        ]
        start = self.ptr + part.ctypes.data - self._whole.ctypes.data
        dtype = (_CODES[part.dtype.kind], 8 * part.itemsize, 1, 0)
        addresses = map(ctypes.addressof, self._axes)
        self._tensor = _ManagedTensor(start, (2, self.gpu), part.ndim, dtype, *addresses)
        return self

    def write(self, values):
        values = np.array(values, self.dtype, order="C")
        with on(self.gpu):
            if values.size:
                call("cuMemcpyHtoD_v2", self.ptr, values.ctypes.data, values.nbytes)
            call("cuStreamSynchronize", 0)

    def read(self, stream=None):
        """The contents once `stream`, or the default one, is done. It waits for no other."""
        values, handle = np.empty_like(self._whole), stream.ptr if stream else 0
        with on(self.gpu):
            if values.size:
                call("cuMemcpyDtoHAsync_v2", values.ctypes.data, self.ptr, values.nbytes, handle)
            call("cuStreamSynchronize", handle)
        return self._select(values)

    def __dlpack__(self, stream=None, **_):
        self.consumers_stream = stream
        return _new_capsule(ctypes.addressof(self._tensor), b"dltensor", None)

    def __dlpack_device__(self):
        return 2, self.gpu


def filled(shape, dtype, gpu=0, offset=0):
    """An output whose bytes are not zero, so that rows left unwritten show."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return Array(np.full(size, 0xA5, np.uint8).view(dtype).reshape(shape), gpu, offset)


def gather(table, ids, gpu=0, stream=None):
    """`table[ids]` by way of a GPU. The ids may be on the host or on it."""
    out = filled((*np.shape(ids), *table.shape[1:]), table.dtype, gpu)
    return table.gather(ids, out, stream=stream).read(stream)


def free_memory(gpu=0):
    with on(gpu):
        return get("cuMemGetInfo_v2", byref(c_size_t()))


# The simulated driver's controls: see tests/cuda_sim/README.md.


def count(what):
    driver.cudasim_count.restype = c_int64
    return driver.cudasim_count(what.encode())


def calls(*names):
    """How often those calls have been made; with no name, all calls."""
    driver.cudasim_calls.restype = c_uint64
    return sum(driver.cudasim_calls(name and name.encode()) for name in names or [None])


@dataclasses.dataclass
class Costs:
    """What would cost time on a GPU. tests/cuda_sim/README.md says what each one counts."""

    launches: int = 0
    blocks: int = 0
    synchronizations: int = 0
    allocation_calls: int = 0
    host_to_device_bytes: int = 0
    device_to_host_bytes: int = 0
    sectors: int = 0
    sector_requests: int = 0

    def __sub__(self, earlier):
        return Costs(**{name: total - getattr(earlier, name) for name, total in vars(self).items()})


def costs_so_far():
    """This process's totals, once all queued work has run. Running it is no synchronisation."""
    driver.cudasim_drain()
    return Costs(**{field.name: count(field.name) for field in dataclasses.fields(Costs)})


@contextlib.contextmanager
def costs():
    """Gives `Costs` that are filled in, when the block ends, with those of the work that it did."""
    spent = Costs()
    before = costs_so_far()
    gc.disable()  # freeing an earlier test's memory would count as a synchronisation
    try:
        yield spent
    finally:
        gc.enable()
    vars(spent).update(vars(costs_so_far() - before))


def configure(**settings):
    for name, value in settings.items():
        assert driver.cudasim_set(name.encode(), c_uint64(value)) == 0


def fail(name, skip=0, times=1, status=999):
    driver.cudasim_fail(name and name.encode(), c_uint64(skip), c_uint64(times), status)


def violation():
    text = ctypes.create_string_buffer(1000)
    driver.cudasim_violation(text, c_size_t(len(text)))
    return text.value.decode()


def entry_points(source="src/cuda/driver.rs"):
    """The argument types and the result type of each function that the library declares there."""
    declared = re.findall(
        r"^    (\w+)\((.*)\) -> (.*);$", (ROOT / source).read_text(), re.MULTILINE
    )
    return {name: (re.findall(r"[^, ][^,]*", types), result) for name, types, result in declared}


def fallible_calls():
    """Those that tests make fail. Nothing can be done about a failure to let go of something."""
    releases = ("Free", "FreeHost", "Unregister", "Destroy", "PopCurrent", "CloseMemHandle")
    return [name for name in entry_points() if not name.removesuffix("_v2").endswith(releases)]
