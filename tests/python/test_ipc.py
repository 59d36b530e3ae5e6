import contextlib
import copy
import gc
import multiprocessing
import os
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import rowfeed
import torch
from processes import in_child, run_python, start_python
from rowfeed import FeatureStore, TensorBuilder, UnifiedTensor
from tables import assert_same, random_table

TABLE = random_table((3000, 40))
IDS = np.arange(3000) * 7 + 1


def open_or_mapped(pid):
    names = Path(f"/proc/{pid}/maps").read_text().split()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names += os.readlink(link).split()
    return names


def memory_files(pid="self"):
    """The names of the shared memory that a process has open or mapped."""
    return {name for name in open_or_mapped(pid) if name.startswith("/memfd:rowfeed-")}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_receive_tables_as_arguments(method, tmp_path):
    np.save(tmp_path / "head.npy", TABLE[:10])
    tensor = UnifiedTensor([tmp_path / "head.npy", TABLE[10:]])
    id2index = np.full(IDS.max() + 1, -1)
    id2index[IDS] = np.arange(3000)
    sparse, dense = FeatureStore(tensor, ids=IDS), FeatureStore(tensor, id2index=id2index)
    # All three have the same descriptors. The expression spares the child an import of torch.
    scope = {"tables": [(tensor, np.arange(3000)), (sparse, IDS), (dense, IDS)]}
    for rows in in_child(eval, "[table[ids] for table, ids in tables]", scope, method=method):
        assert_same(rows, TABLE)


def test_a_temporary_survives_a_queue():
    before, queue = memory_files(), multiprocessing.get_context("fork").SimpleQueue()
    queue.put(FeatureStore(TABLE, ids=IDS))
    assert_same(in_child(lambda: queue.get()[IDS]), TABLE)
    queue.put(FeatureStore(TABLE))
    assert_same(queue.get()[range(3000)], TABLE)
    for _ in range(100):  # multiprocessing closes the sender's copies on a thread of its own
        if memory_files() != before:
            threading.Event().wait(0.05)
    assert memory_files() == before


class Rows(torch.utils.data.Dataset):
    def __init__(self, table):
        self.table, self.store = table, FeatureStore(table, ids=IDS)

    def __len__(self):
        return 3000

    def __getitems__(self, rows):
        return self.store[torch.from_numpy(IDS[rows])]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers_look_rows_up(method):
    rows = Rows(torch.from_numpy(TABLE).clone())
    loader = torch.utils.data.DataLoader(
        rows, 1000, num_workers=1, collate_fn=torch.as_tensor, multiprocessing_context=method
    )
    assert_same(torch.cat(list(loader)), TABLE)
    assert_same(rows.store[IDS], TABLE)


EXPORTER = """
    store = rowfeed.FeatureStore(np.arange(4000.0).reshape(-1, 4), ids=np.arange(1000) * 7)
    print(store.export().hex())
    input()
"""


def test_rows_outlive_a_killed_exporter_and_can_be_exported_again():
    with start_python(EXPORTER) as exporter:
        handle = bytes.fromhex(exporter.stdout.readline())
        before, store = memory_files(), FeatureStore.from_handle(handle)
        assert memory_files() - before == memory_files(exporter.pid), "the import copied"
        exporter.kill()
    assert store[[7]].tolist() == [[4, 5, 6, 7]]
    code = "print(rowfeed.FeatureStore.from_handle(bytes.fromhex(sys.argv[1]))[[14]].tolist())"
    assert run_python(code, store.export().hex()) == "[[8.0, 9.0, 10.0, 11.0]]"
    with pytest.raises(OSError, match=f"stale: its exporter, process {exporter.pid}"):
        in_child(eval, "f(h)", {"f": FeatureStore.from_handle, "h": handle}, method="spawn")


def test_killing_everyone_leaves_nothing_behind():
    """The kernel frees a memfd with its last holder, unlike memory that has a path or a key."""

    def holders(names):
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                if names & memory_files(pid):
                    yield int(pid)

    make = "t = rowfeed.UnifiedTensor(np.ones(1 << 22, 'u1')); print(t.export().hex()); input()"
    take = "t = rowfeed.UnifiedTensor.from_handle(bytes.fromhex(sys.argv[1])); print(t[5]); input()"
    with start_python(make) as exporter:
        with start_python(take, exporter.stdout.readline()) as importer:
            assert importer.stdout.readline() == "1\n"
            names, pids = memory_files(exporter.pid), {exporter.pid, importer.pid}
            assert set(holders(names)) == pids
            for pid in pids:
                assert not [n for n in open_or_mapped(pid) if n.startswith(("/dev/shm", "/SYSV"))]
            importer.kill()
        exporter.kill()
    assert not set(holders(names))


def test_passed_descriptors_need_no_exporter():
    store = FeatureStore(TABLE, ids=IDS)
    handle, descriptors = store.export(), [os.dup(fd) for fd in reversed(store.descriptors())]
    del store
    with pytest.raises(OSError, match="stale"):
        FeatureStore.from_handle(handle)
    imported = FeatureStore.from_handle(handle, descriptors=descriptors)
    for fd in descriptors:
        os.close(fd)
    assert_same(imported[IDS], TABLE)


def test_a_reused_descriptor_is_not_taken_for_the_table():
    tensor = UnifiedTensor(TABLE)
    handle, (fd,) = tensor.export(), tensor.descriptors()
    del tensor
    other = UnifiedTensor(TABLE, copy=True)
    assert other.descriptors() == [fd]
    with pytest.raises(OSError, match="stale"):
        UnifiedTensor.from_handle(handle)
    del other
    pipe = os.pipe()
    assert fd in pipe
    with pytest.raises(OSError, match="stale"):
        UnifiedTensor.from_handle(handle)
    for end in pipe:
        os.close(end)


def test_a_handle_damaged_anywhere_is_refused():
    store = FeatureStore(TABLE, ids=IDS)
    handle = store.export()
    for i in range(len(handle)):
        flipped = handle[:i] + bytes([handle[i] ^ 1 << i % 8]) + handle[i + 1 :]
        for damaged in (flipped, handle[:i], handle + handle[i:]):
            with pytest.raises(ValueError, match=r"damaged|not a rowfeed handle"):
                FeatureStore.from_handle(damaged)
    with pytest.raises(ValueError, match="of a store, not of a tensor"):
        UnifiedTensor.from_handle(handle)
    with pytest.raises(TypeError, match="handle is a str"):
        FeatureStore.from_handle(handle.hex())


def test_a_file_is_found_after_it_is_replaced_but_not_after_it_is_rewritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FeatureStore(TABLE).save("t.safetensors")
    store = FeatureStore.open("t.safetensors")
    FeatureStore(TABLE[::-1]).save("t.safetensors")
    newer = FeatureStore.open("t.safetensors")
    monkeypatch.chdir("/")
    assert_same(FeatureStore.from_handle(store.export())[range(3000)], TABLE)
    os.utime(tmp_path / "t.safetensors", (1, 1))
    with pytest.raises(OSError, match=r"t\.safetensors has changed"):
        FeatureStore.from_handle(newer.export())


def test_export_copies_borrowed_rows_once_and_nothing_leaks():
    gc.collect()
    before = memory_files()
    descriptors = len(os.listdir("/proc/self/fd"))
    store = FeatureStore(TABLE)
    assert copy.deepcopy(store) is store and memory_files() == before
    for _ in range(100):
        assert_same(FeatureStore.from_handle(store.export())[[5]], TABLE[[5]])
    assert len(memory_files() - before) == 1
    del store
    assert memory_files() == before and len(os.listdir("/proc/self/fd")) == descriptors


@pytest.mark.parametrize("lend", [np.asarray, torch.from_numpy])
def test_an_exporter_reads_what_its_importers_do_after_a_borrowed_array_changes(lend, tmp_path):
    table = np.arange(24, dtype="float32").reshape(6, 4)
    rows = lend(table.copy())
    tensor = UnifiedTensor([rows[:2], rows[2:]])
    store = FeatureStore(tensor)
    readers = [UnifiedTensor.from_handle(tensor.export()), FeatureStore.from_handle(store.export())]
    rows += 100
    if lend is torch.from_numpy:
        rows.share_memory_()
    store.save(tmp_path / "store.safetensors")
    readers += [tensor, store, tensor.slice(0, 6), UnifiedTensor([store]), FeatureStore(store)]
    readers += [pickle.loads(pickle.dumps(store)), FeatureStore(tmp_path / "store.safetensors")]
    for reader in readers:
        assert_same(reader[range(6)], table)
    assert_same(rowfeed.kmeans(tensor, 1).centroids, table.mean(0, keepdims=True))


def test_children_forked_while_other_threads_gather_use_every_call(tmp_path):
    rowfeed.set_threads(3)
    store, ids, stop = FeatureStore(TABLE, ids=IDS), np.tile(IDS, 10), threading.Event()

    def gather_forever():
        while not stop.is_set():
            store[ids]

    def child():
        builder = TensorBuilder((30_000, 40), "float32")
        builder.write(0, store[ids])
        FeatureStore(builder.finish()).save(tmp_path / "child.safetensors")
        imported = FeatureStore.from_handle(store.export())
        return in_child_of_child(imported)

    def in_child_of_child(imported):
        if (pid := os.fork()) == 0:
            os._exit(int(imported[ids].tobytes() != TABLE.tobytes() * 10))
        return os.waitpid(pid, 0)[1]

    threads = [threading.Thread(target=gather_forever) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        assert [in_child(child) for _ in range(10)] == [0] * 10
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert_same(FeatureStore.open(tmp_path / "child.safetensors")[range(3000)], TABLE)


def test_a_forked_child_cannot_write_through_the_parents_builder():
    builder = TensorBuilder(3, "int64")
    with pytest.raises(ValueError, match="not in a forked child"):
        in_child(builder.write, 0, np.arange(3))


def test_a_temporary_over_a_deleted_file_survives_a_queue(tmp_path):
    def temporary():
        np.save(tmp_path / "t.npy", TABLE)
        store = FeatureStore.open(tmp_path / "t.npy")
        os.unlink(tmp_path / "t.npy")
        return store

    queue = multiprocessing.SimpleQueue()
    queue.put(temporary())
    assert_same(queue.get()[range(3000)], TABLE)


def test_a_table_on_its_way_never_becomes_a_closed_standard_stream():
    def standard():
        return [fd for fd in range(3) if os.path.exists(f"/proc/self/fd/{fd}")]

    def send(table):
        os.closerange(0, 3)
        sent = multiprocessing.reduction.ForkingPickler.dumps(table)
        taken, received, rebuild = standard(), [], type(table).from_handle

        def from_handle(handle, descriptors):
            received.extend(descriptors)
            return rebuild(handle, descriptors=descriptors)

        type(table).from_handle = from_handle
        pickle.loads(sent)
        return taken, min(received) > 2

    store = FeatureStore(TABLE)
    parts = rowfeed.PartitionedStore({"x": (store, rowfeed.RangeBook([0, len(TABLE)]))})
    assert in_child(send, store) == in_child(send, parts) == ([], True)
