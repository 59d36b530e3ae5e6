"""GPU memory shared between processes."""

import contextlib
import ctypes
import os
import pickle
from pathlib import Path

import driver as cuda
import numpy as np
import pytest
from processes import in_child, run_python, start_python
from rowfeed import FeatureStore, UnifiedTensor
from tables import assert_same

TABLE = np.arange(4000.0).reshape(-1, 4)
ALL = np.arange(1000)
PRELUDE = f"""
    sys.path.insert(0, {str(Path(__file__).parent)!r})
    import driver as cuda
    table, ids = np.arange(4000.0).reshape(-1, 4), np.arange(1000)
    handle = bytes.fromhex(sys.argv[1]) if sys.argv[1:] else None
"""
READ_STORE = """
    store = rowfeed.FeatureStore.from_handle(handle, device=int(sys.argv[2]))
    rows, stats = cuda.gather(store, cuda.Array(ids * 3, store.device), store.device), store.stats()
    print((rows == table).all(), *(stats[f"{tier}_hits"] for tier in ("gpu", "peer", "pinned")))
"""


def hot_store(gpu=0):
    return FeatureStore(TABLE, ids=ALL * 3, hotness=ALL, split_ratio=0.4, device_groups=[[gpu]])


@contextlib.contextmanager
def running(code, *arguments):
    """A program that has printed its first line and is waiting for input."""
    with start_python(PRELUDE + code, *arguments) as program:
        try:
            program.said = program.stdout.readline().strip()
            assert program.said, program.stderr.read()
            yield program
        finally:
            program.kill()


def test_another_process_reads_the_same_gpu_memory():
    store = hot_store()
    assert run_python(PRELUDE + READ_STORE, store.export().hex(), 0) == "True 400 0 600"


def test_an_importer_on_a_peer_whatever_its_visible_devices(peers):
    store = hot_store(peers[0])
    visible = {"CUDA_VISIBLE_DEVICES": f"{peers[1]},{peers[0]}"}
    for device, hits in [(0, "0 400"), (1, "400 0")]:
        printed = run_python(PRELUDE + READ_STORE, store.export().hex(), device, env=visible)
        assert printed == f"True {hits} 600"


def test_an_importer_that_cannot_reach_the_gpu_reads_a_stores_host_copy(strangers):
    store, tensor = hot_store(strangers[0]), UnifiedTensor([TABLE], [strangers[0]])
    visible = {"CUDA_VISIBLE_DEVICES": str(strangers[1])}
    assert run_python(PRELUDE + READ_STORE, store.export().hex(), 0, env=visible) == "True 0 0 1000"
    code = """
    try:
        rowfeed.UnifiedTensor.from_handle(handle, device=0)
    except RuntimeError as error:
        print(error)
    """
    assert "no GPU here can read" in run_python(PRELUDE + code, tensor.export().hex(), env=visible)


def test_an_importer_with_no_gpu_looks_up_on_the_host():
    store, code = hot_store(), "    print(rowfeed.FeatureStore.from_handle(handle)[[3]])"
    printed = run_python(PRELUDE + code, store.export().hex(), env={"CUDA_VISIBLE_DEVICES": ""})
    assert printed == "[[4. 5. 6. 7.]]"


def test_a_spawned_worker_receives_a_tensor_with_borrowed_gpu_rows():
    tensor = UnifiedTensor([cuda.Array(TABLE[:500]), TABLE[500:]])
    assert_same(in_child(cuda.gather, tensor, ALL, method="spawn"), TABLE)


def test_a_pickle_holds_gpu_rows_and_loads_on_the_host():
    tensor = pickle.loads(pickle.dumps(UnifiedTensor([cuda.Array(TABLE[:500]), TABLE[500:]])))
    store = pickle.loads(pickle.dumps(hot_store()))
    assert FeatureStore(tensor).stats()["gpu_bytes"] == store.stats()["gpu_bytes"] == 0
    assert_same(tensor[ALL], TABLE)
    assert_same(cuda.gather(store, ALL * 3), TABLE)


def test_an_exporters_gpu_reads_the_exported_copy_of_borrowed_rows():
    pinned = cuda.Owned(0, "cuMemHostAlloc", "cuMemFreeHost", 16, 3)
    on_host = np.frombuffer((ctypes.c_char * 16).from_address(pinned.ptr))
    on_host[:] = 1
    on_gpu = cuda.Array([2.0, 2.0])
    tensors = [UnifiedTensor(on_host), UnifiedTensor(on_gpu)]
    for value, tensor in enumerate(tensors, 1):
        assert cuda.gather(tensor, [0]) == value
        tensor.export()
    on_host[:] = 7
    on_gpu.write([7, 7])
    for value, tensor in enumerate(tensors, 1):
        assert cuda.gather(tensor, [0]) == tensor[[0]] == value
    del tensor, tensors


def test_100_rounds_of_export_and_import_in_one_process_leak_nothing():
    def round_trip():
        imported = FeatureStore.from_handle((store := hot_store()).export())
        del store
        assert_same(cuda.gather(imported, ALL * 3), TABLE)
        assert imported.stats()["gpu_hits"] == 400

    def usage():
        gpu = cuda.count("live") if cuda.SIMULATED else cuda.free_memory()
        return gpu, len(os.listdir("/proc/self/fd"))

    round_trip()
    before = usage()
    for _ in range(100):
        round_trip()
    assert usage() == before


def test_100_rounds_with_another_process_leak_nothing_on_either_side():
    code = """
    import os
    print("ready")
    for line in sys.stdin:
        rows = cuda.gather(rowfeed.UnifiedTensor.from_handle(bytes.fromhex(line)), ids)
        held = cuda.SIMULATED and cuda.count("live"), len(os.listdir("/dev/fd"))
        print((rows == table).all(), *held)
    """
    seen = set()
    with running(code) as importer:
        for _ in range(100):
            tensor = UnifiedTensor([TABLE], [0])
            print(tensor.export().hex(), file=importer.stdin, flush=True)
            theirs = importer.stdout.readline()
            del tensor
            seen.add((theirs, cuda.free_memory(), len(os.listdir("/dev/fd"))))
    assert len(seen) == 1 and theirs.startswith("True")


@pytest.mark.simulated
def test_a_failure_of_each_call_of_a_cold_importer_is_named_or_harmless():
    code = """
    import os
    def job():
        tensor = rowfeed.UnifiedTensor.from_handle(handle, device=1)
        return (tensor.gather(ids) == table).all()
    def in_fresh_process(name, skip):
        if (pid := os.fork()) == 0:
            cuda.fail(name, skip)
            try:
                right = job() and not cuda.violation()
                status = int(cuda.calls(name) > skip) if right else 9
            except rowfeed.Error as error:
                status = 2 if name in str(error) else 8
            os._exit(status)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    for name in cuda.fallible_calls():
        skip = 0
        while status := in_fresh_process(name, skip):
            print(name, {1: "harmless", 2: "named"}[status])
            skip += 1
    """
    tensor = UnifiedTensor([TABLE[:500], TABLE[500:]], [0, None])
    outcomes = set(run_python(PRELUDE + code, tensor.export().hex()).splitlines())
    cold = ["cuInit", "cuDevicePrimaryCtxRetain", "cuModuleLoadDataEx", "cuModuleGetFunction"]
    cold += ["cuMemHostAlloc", "cuEventCreate", "cuIpcOpenMemHandle_v2"]
    assert {f"{name} named" for name in cold} <= outcomes


HOLDER = """
    import os, time
    tensor, other = (rowfeed.UnifiedTensor.from_handle(handle, device=0) for _ in range(2))
    del other
    if os.fork() == 0:  # a worker that outlives this process must not keep its lease
        for fd in os.listdir("/proc/self/fd"):  # a real driver frees nothing while these are open
            if "/dev/nvidia" in os.path.realpath(f"/proc/self/fd/{fd}"):
                os.close(int(fd))
        time.sleep(2)
        os._exit(0)
    print(tensor.export().hex())
    input()
    print((cuda.gather(tensor, ids) == table).all())
    del tensor
    print("closed")
    input()
"""


@pytest.mark.parametrize("end", ["closes", "is killed"])
def test_the_exporter_frees_gpu_memory_only_after_the_last_importer(end):
    other = UnifiedTensor([TABLE], [0])
    cuda.gather(other, [0])
    tensor = UnifiedTensor([TABLE, np.zeros((1 << 21, 4))], [0, 0])
    with running(HOLDER, tensor.export().hex()) as holder:
        free = cuda.free_memory()
        del tensor
        cuda.gather(other, [0])
        assert cuda.free_memory() - free < 32 << 20

        # What the importer exports is the original memory, which is still there.
        forwarded = UnifiedTensor.from_handle(bytes.fromhex(holder.said))
        assert_same(cuda.gather(forwarded, ALL), TABLE)
        del forwarded
        if end == "closes":
            print(file=holder.stdin, flush=True)
            assert [holder.stdout.readline() for _ in range(2)] == ["True\n", "closed\n"]
        else:
            holder.kill()
            holder.wait()
        free = cuda.free_memory()
        cuda.gather(other, [0])
        assert cuda.free_memory() - free >= 60 << 20


EXPORTER = """
    store = rowfeed.FeatureStore(table, ids=ids * 3, split_ratio=1, device_groups=[[0]])
    tensor = rowfeed.UnifiedTensor([table], [0])
    print(store.export().hex(), tensor.export().hex())
    input()
"""


def test_after_the_exporters_death_a_store_goes_on_and_a_tensor_says_why_not():
    with running(EXPORTER) as exporter:
        handles = [bytes.fromhex(text) for text in exporter.said.split()]
        store, tensor = FeatureStore.from_handle(handles[0]), UnifiedTensor.from_handle(handles[1])
        assert_same(cuda.gather(store, ALL * 3), TABLE)
        assert_same(cuda.gather(tensor, ALL), TABLE)
        assert run_python(PRELUDE + READ_STORE, store.export().hex(), 0) == "True 1000 0 0"
    assert_same(cuda.gather(store, ALL * 3), TABLE)
    stats = store.stats()
    assert (stats["gpu_hits"], stats["pinned_hits"], stats["gpu_bytes"]) == (1000, 1000, 0)
    assert run_python(PRELUDE + READ_STORE, store.export().hex(), 0) == "True 0 0 1000"
    for use in (lambda: cuda.gather(tensor, [0]), lambda: tensor[[0]], tensor.export):
        with pytest.raises(OSError, match="their exporter has ended"):
            use()


def test_a_handle_of_freed_gpu_rows_is_stale():
    handle = UnifiedTensor([TABLE], [0]).export()
    with pytest.raises(OSError, match="freed them before the import"):
        UnifiedTensor.from_handle(handle)


def test_a_forked_child_gets_host_lookups_and_a_named_error_for_gpu_ones():
    held = [hot_store(), UnifiedTensor([TABLE], [0])]
    out, handle = cuda.filled((1, 4), "float64"), held[0].export()
    held[0].gather([0], out)

    def child():
        for use in (lambda: held[0].gather([0], out), lambda: held[1][[0]]):
            with pytest.raises(RuntimeError, match="child forked after it started"):
                use()
        rows = [held[0][ALL * 3], FeatureStore.from_handle(handle)[ALL * 3]]
        held[0].stats()
        before = cuda.SIMULATED and cuda.calls()
        held.clear()
        assert before == (cuda.SIMULATED and cuda.calls()), "a destructor called the driver"
        return rows

    for rows in in_child(child):
        assert_same(rows, TABLE)
    assert_same(cuda.gather(held[0], ALL * 3), TABLE)
