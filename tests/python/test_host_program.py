"""rowfeed leaves the descriptors, signals and threads of the program around it alone."""

import os
import threading

import numpy as np
import pytest
import rowfeed
from processes import run_python

WORK = """
        import os
        os.chdir(sys.argv[1])
        rows = np.random.rand(50_000, 32).astype("float32")
        np.save("rows.npy", rows)
"""


def test_no_descriptor_becomes_a_closed_standard_stream(tmp_path):
    """Another thread prints all the while, and each print must fail."""
    code = """
        import threading
        report, done, printed = os.dup(1), threading.Event(), []
        os.closerange(0, 3)

        def chatter():
            while not done.is_set():
                for fd in 0, 1, 2:
                    try:
                        printed.append(os.write(fd, b"starting epoch 1"))
                    except OSError:
                        pass

        thread = threading.Thread(target=chatter, daemon=True)
        thread.start()
        copy = rowfeed.UnifiedTensor(rows, copy=True)
        kept = [copy, rowfeed.UnifiedTensor("rows.npy"), copy.from_handle(copy.export())]
        rowfeed.FeatureStore(copy).save("saved.safetensors")
        rowfeed.build_index(copy, "IVF4,Flat", "a.index", work_dir="work")
        rowfeed.split_tables({"x": (copy, rowfeed.RangeBook([0, len(rows)]))}, "parts")
        parts = rowfeed.PartitionedStore.open("parts", listen="127.0.0.1:0")
        kept.append(rowfeed.UnifiedTensor("saved.safetensors"))
        right = all(np.array_equal(table[range(len(rows))], rows) for table in kept)
        done.set()
        thread.join()
        taken = [fd for fd in (0, 1, 2) if os.path.exists(f"/proc/self/fd/{fd}")]
        os.write(report, f"{right} {taken} {len(printed)}".encode())
    """
    assert run_python(WORK + code, tmp_path) == "True [] 0"


def test_a_child_that_closed_our_descriptors_keeps_those_that_it_opened_since(tmp_path):
    code = """
        shared, mapped = rowfeed.UnifiedTensor(rows, copy=True), rowfeed.UnifiedTensor("rows.npy")
        if os.fork() == 0:
            os.closerange(3, 1000)
            # The same file under the same number is the hardest to tell from ours.
            own = [os.open("rows.npy", os.O_RDONLY) for _ in range(20)]
            print(all(np.array_equal(table[[7]], rows[[7]]) for table in (shared, mapped)))
            try:
                shared.export()
            except OSError as error:
                print("has closed rowfeed's descriptor" in str(error))
            del shared, mapped
            print(all(os.read(fd, 6) == b"\\x93NUMPY" for fd in own))
            os._exit(0)
        os.wait()
    """
    assert run_python(WORK + code, tmp_path).split() == ["True"] * 3


OUR_THREADS = """
        def our_threads():
            tasks = os.listdir("/proc/self/task")
            names = {task: open(f"/proc/self/task/{task}/comm").read() for task in tasks}
            return [int(task) for task in tasks if names[task].startswith("rowfeed")]

        def soon(condition):  # a new thread names and places itself once it gets to run
            import time
            deadline = time.monotonic() + 20
            while not condition() and time.monotonic() < deadline:
                time.sleep(0.01)
            return condition()
"""


def test_our_threads_block_the_programs_signals_and_the_callers_mask_stays(tmp_path):
    code = """
        import re, signal
        rowfeed.set_threads(3)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        rowfeed.kmeans(rows, 16, iterations=1)
        tables = {"x": (rowfeed.FeatureStore(rows), rowfeed.RangeBook([0, len(rows)]))}
        parts = rowfeed.PartitionedStore(tables, listen="127.0.0.1:0")
        assert soon(lambda: len(our_threads()) > 2)
        for task in our_threads():
            status = open(f"/proc/self/task/{task}/status").read()
            mask = int(re.search(r"SigBlk:\\s*(\\w+)", status)[1], 16)
            for name in "INT TERM HUP PIPE CHLD ALRM USR1 RTMIN".split():
                assert mask >> getattr(signal, f"SIG{name}") - 1 & 1, name
            assert not mask >> signal.SIGSEGV - 1 & 1
        print([one.name for one in signal.pthread_sigmask(signal.SIG_BLOCK, [])])
    """
    assert run_python(WORK + OUR_THREADS + code, tmp_path) == "['SIGUSR2']"


def test_a_pinned_first_caller_pins_neither_the_count_nor_the_pool(tmp_path):
    code = """
        import threading
        processors = os.sched_getaffinity(0)

        def pinned():
            os.sched_setaffinity(0, {min(processors)})
            print(rowfeed.get_threads())
            rowfeed.set_threads(2)
            rowfeed.kmeans(rows, 16, iterations=1)

        thread = threading.Thread(target=pinned)
        thread.start()
        thread.join()
        print(soon(lambda: list(map(os.sched_getaffinity, our_threads())) == [processors]))
    """
    printed = run_python(WORK + OUR_THREADS + code, tmp_path)
    assert printed == f"{rowfeed.get_threads()}\nTrue"


def test_a_thread_limit_holds_for_one_thread_and_one_block():
    rowfeed.set_threads(4)
    seen = []
    other = threading.Thread(target=lambda: seen.append(rowfeed.get_threads()))
    with rowfeed.thread_limit(2):
        with rowfeed.thread_limit(9):
            seen.append(rowfeed.get_threads())
        seen.append(rowfeed.get_threads())
        other.start()
        other.join()
    assert [*seen, rowfeed.get_threads()] == [4, 2, 4, 4]
    with pytest.raises(ValueError, match="threads is -1"), rowfeed.thread_limit(-1):
        pass


def test_a_limit_of_one_starts_no_thread(tmp_path):
    code = """
        rowfeed.set_threads(2)
        with rowfeed.thread_limit(1):
            rowfeed.kmeans(rows, 16, iterations=1)
        print(our_threads())
    """
    assert run_python(WORK + OUR_THREADS + code, tmp_path) == "[]"


def test_a_fallback_is_logged_once_and_never_printed(tmp_path):
    code = """
        import logging
        if sys.argv[2] == "listen":
            logging.basicConfig(stream=sys.stdout, format="%(name)s %(levelname)s %(message)s")
        np.save("fortran.npy", np.asfortranarray(rows[:10]))
        for _ in range(3):
            rowfeed.UnifiedTensor("fortran.npy")[[0]]
    """
    (line,) = run_python(WORK + code, tmp_path, "listen").splitlines()
    assert line.startswith("rowfeed WARNING ") and "fortran.npy is " in line
    assert "copied to memory" in line
    assert run_python(WORK + code, tmp_path, "ignore") == ""


def test_a_variable_overrides_the_estimate_of_free_memory(monkeypatch):
    rows = np.broadcast_to(np.uint8(1), (40, 1 << 20))
    monkeypatch.setenv("ROWFEED_FREE_MEMORY_BYTES", str(39 << 20))
    with pytest.raises(MemoryError, match=f"only {39 << 20} bytes.*ROWFEED_FREE_MEMORY_BYTES"):
        rowfeed.UnifiedTensor(rows, copy=True)
    monkeypatch.setenv("ROWFEED_FREE_MEMORY_BYTES", str(41 << 20))
    assert rowfeed.UnifiedTensor(rows, copy=True)[[39]].all()


def test_a_second_copy_of_the_library_takes_ipc_handles_and_refuses_pointers(tmp_path):
    code = """
        import ctypes, shutil
        other = ctypes.CDLL(shutil.copy(rowfeed.get_library(), "./second.so"))
        other.rowfeed_last_error.restype = ctypes.c_char_p
        store = rowfeed.FeatureStore(rows)
        pointer, theirs = ctypes.c_void_p(store.c_pointer), ctypes.c_void_p()
        assert other.rowfeed_store_save(pointer, b"saved.npy") != 0
        message = other.rowfeed_last_error().decode()
        assert rowfeed.get_library() in message and "second.so" in message, message
        assert other.rowfeed_store_retain(pointer) != 0
        other.rowfeed_store_free(pointer)
        handle = store.export()
        size = ctypes.c_size_t(len(handle))
        assert other.rowfeed_store_import(handle, size, None, ctypes.byref(theirs)) == 0
        assert other.rowfeed_store_save(theirs, b"saved.npy") == 0
        print(np.array_equal(np.load("saved.npy"), store[range(len(rows))]))
    """
    assert run_python(WORK + code, tmp_path) == "True"


def test_a_handle_in_the_wrong_place_is_not_printed():
    table = rowfeed.UnifiedTensor(np.ones(3), copy=True)
    handle = table.export()
    for misuse in rowfeed.Index.open, rowfeed.set_threads, rowfeed.UnifiedTensor:
        for given in handle, handle.replace(b"\0", b"\1"), os.fsdecode(handle):
            with pytest.raises(rowfeed.Error, match="IPC handle") as error:
                misuse(given)
            assert "RFH" not in str(error.value)
