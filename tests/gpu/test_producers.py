"""Other libraries' GPU arrays, and the GPU state that rowfeed leaves behind."""

import ctypes
import weakref

import driver as cuda
import numpy as np
import pytest
import rowfeed
from processes import run_python
from rowfeed import FeatureStore, UnifiedTensor
from tables import assert_same, random_table

TABLE = random_table((100, 6))
IDS = np.arange(100)[::-3]
READ_ONLY, COPIED = 1, 2


class Interface:
    """An array that has only `__cuda_array_interface__`, as Numba's do."""

    def __init__(self, array, **fields):
        self.array = array
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (array.ptr, False),
            **fields,
        }


class Versioned:
    """An array that speaks only DLPack 1."""

    def __init__(self, array, flags=0, major=1):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__
        head = bytes((ctypes.c_uint64 * 4)(major, 0, 0, flags))
        self.managed = ctypes.create_string_buffer(head + bytes(array._tensor))

    def __dlpack__(self, *, max_version, stream, copy):
        assert max_version >= (1, 0) and stream
        return cuda._new_capsule(ctypes.addressof(self.managed), b"dltensor_versioned", None)


@pytest.mark.parametrize("wrap", [Interface, Versioned])
def test_rows_ids_and_outputs_of_each_protocol(wrap):
    gpu = cuda.gpu_count() - 1
    out = cuda.filled((len(IDS), 6), "float32", gpu)
    rows, ids = wrap(cuda.Array(TABLE, gpu)), wrap(cuda.Array(IDS, gpu))
    for table in (UnifiedTensor(rows), FeatureStore([rows, TABLE])):
        out.write(np.zeros(out.shape))
        table.gather(ids, wrap(out))
        assert_same(out.read(), TABLE[IDS])
        assert_same(table[ids], TABLE[IDS])


def test_an_interfaces_strides_count_bytes_and_an_empty_array_has_no_address():
    columns = Interface(cuda.Array(TABLE), shape=(50, 4), strides=(48, 4))
    nothing = Interface(cuda.Array(IDS), shape=(0,), data=(0, False))
    assert_same(UnifiedTensor(columns)[range(50)], TABLE[::2, :4])
    assert UnifiedTensor(TABLE)[nothing].shape == (0, 6)


def test_a_gather_comes_after_the_stream_that_an_interface_names():
    theirs, ours = cuda.Stream(), cuda.Stream()
    ids, out = cuda.Array(np.zeros_like(IDS)), cuda.filled((len(IDS), 6), "float32")
    numbers, table = UnifiedTensor([np.arange(100)], [0]), UnifiedTensor([TABLE], [0])
    numbers.gather(IDS, ids, stream=theirs)
    table.gather(Interface(ids, stream=theirs.ptr), out, stream=ours)
    assert_same(out.read(ours), TABLE[IDS])


def test_arrays_that_cannot_be_used_as_asked_are_refused():
    tensor, out = UnifiedTensor(np.ones(3)), cuda.Array([0.0])
    for given, message in [
        (Interface(out, data=(out.ptr, True)), "out is read-only"),
        (Interface(out, mask=Interface(out)), "out has a mask"),
        (Interface(out, typestr=">f8"), "byte order"),
        (Interface(out, data=None), "malformed"),
        (Interface(out, data=(TABLE.ctypes.data, False)), "is not CUDA memory"),
        (Versioned(out, READ_ONLY), "out is read-only"),
        (Versioned(out, COPIED), "hands over a copy"),
        (Versioned(out, major=2), r"DLPack 2\.0"),
    ]:
        with pytest.raises(rowfeed.Error, match=message):
            tensor.gather([1], given)
    assert tensor[Versioned(cuda.Array([1]), READ_ONLY)].tolist() == [1]


def moved_to(memory, array):
    """The array, over other memory."""
    array.memory, array.ptr = memory, memory.ptr
    return array.view(lambda whole: whole)


def managed(values, gpu):
    """DLPack has managed memory claim GPU 0, wherever it was allocated."""
    memory = cuda.Owned(gpu, "cuMemAllocManaged", "cuMemFree_v2", values.nbytes, 1)
    array = moved_to(memory, cuda.Array(values))
    array.write(values)
    array._tensor.device[0] = 13
    array.__dlpack_device__ = lambda: (13, 0)
    return array


def test_managed_memory():
    arrays = TABLE, IDS, np.zeros_like(TABLE[IDS])
    rows, ids, out = (managed(values, cuda.gpu_count() - 1) for values in arrays)
    stream = cuda.Stream()
    UnifiedTensor(rows).gather(ids, out, stream=stream)
    assert_same(out.read(stream), TABLE[IDS])
    assert ids.consumers_stream == stream.ptr


@pytest.mark.simulated
@pytest.mark.parametrize("wrap", [lambda array: array, Interface, Versioned])
def test_an_array_lives_until_the_gather_that_reads_it_has_run(wrap):
    tensor, stream = UnifiedTensor([TABLE], [0]), cuda.Stream()
    ids, out = cuda.Array(IDS), cuda.filled((len(IDS), 6), "float32")
    alive = weakref.ref(ids)
    rowfeed.release_scratch()  # freeing an earlier test's arrays would run the gather
    tensor.gather(wrap(ids), out, stream=stream)
    del ids
    assert alive() is not None and cuda.count("pending") > 0
    assert_same(out.read(stream), TABLE[IDS])
    tensor.gather([], cuda.filled((0, 6), "float32"))
    assert alive() is None


@pytest.mark.simulated
def test_a_capture_takes_addresses_that_its_graph_will_allocate():
    tensor, stream, ids = UnifiedTensor([TABLE], [0]), cuda.Stream(), cuda.Array(IDS)
    out = cuda.filled((len(IDS), 6), "float32")
    tensor.gather(ids, out).read()
    before = out.memory

    def work():
        memory = cuda.Owned(0, "cuMemAllocAsync", "cuMemFree_v2", TABLE[IDS].nbytes, stream.ptr)
        tensor.gather(ids, moved_to(memory, out), stream=stream)

    graph = stream.capture(work)
    with pytest.raises(ValueError, match="is not CUDA memory"):
        tensor.gather(ids, out, stream=stream)
    graph.launch(stream)
    stream.synchronize()
    assert out.memory is not before
    assert_same(out.read(stream), TABLE[IDS])


@pytest.mark.simulated
def test_a_module_that_does_not_load_gives_the_drivers_log():
    program = """
        try:
            rowfeed.FeatureStore(np.ones(3), device=0)
        except rowfeed.Error as error:
            print(error)
    """
    printed = run_python(program, env={"CUDASIM_PTX_VERSION": "78"})
    assert "(222); the driver's log says: Unsupported .version 8.0; current" in printed


@pytest.mark.simulated
def test_idle_scratch_is_capped_and_can_be_released():
    program = """
        sys.path.insert(0, sys.argv[1])
        import driver as cuda
        store = rowfeed.FeatureStore(np.ones(1000, "uint8"), device=0)
        outs = {count: cuda.filled((count,), "uint8") for count in (20_000, 70_000)}
        used = lambda: np.array([cuda.count("device_bytes"), cuda.count("pinned_bytes")])
        before = used()
        for count, out in outs.items():
            assert store.gather(np.zeros(count, int), out).read().all()
            store.check()
            print(*used() - before)
        rowfeed.release_scratch()
        print(*used() - before)
    """
    limit = 1 << 19
    printed = run_python(
        program, cuda.ROOT / "tests/gpu", env={"ROWFEED_SCRATCH_BYTES": str(limit)}
    )
    small, large, released = (list(map(int, line.split())) for line in printed.splitlines())
    assert min(small) > 0 and max(small + large) <= limit and released == [0, 0]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("variables", "options", "holders"),
    [
        ({"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "5"}, {}, [3]),
        ({"LOCAL_RANK": "7", "WORLD_SIZE": "8"}, {}, [2]),
        ({"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "5"}, {"device": 1}, [1]),
        ({"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "5"}, {"device_groups": [[0, 1]]}, [0, 1]),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, {}, [1]),
        ({"SLURM_LOCALID": "2", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, {}, [2]),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "WORLD_SIZE": "4"}, {}, [0, 1, 2, 3, 4]),
    ],
)
def test_one_of_several_ranks_fills_only_its_own_gpu(variables, options, holders, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    rowfeed.release_scratch()
    before = [cuda.free_memory(gpu) for gpu in range(5)]
    store = FeatureStore(TABLE, split_ratio=0.5, **options)
    assert [gpu for gpu in range(5) if cuda.free_memory(gpu) < before[gpu]] == holders
    assert_same(cuda.gather(store, IDS, holders[0]), TABLE[IDS])
