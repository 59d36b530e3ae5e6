"""A file that is rewritten under an open table or index is an error that names it."""

import os
import resource

import numpy as np
import pytest
import rowfeed
from processes import in_child
from rowfeed import FeatureStore, UnifiedTensor

ROWS = np.random.default_rng(0).normal(size=(4000, 16)).astype("float32")
LAST = [len(ROWS) - 1]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\1\1\1")


CHANGES = {"rewritten": overwrite, "cut short": lambda path: os.truncate(path, 200)}


def whole(table):
    return {"x": (table, rowfeed.RangeBook([0, len(table)]))}


def fetch(table):
    parts = rowfeed.PartitionedStore(whole(FeatureStore(table)))
    return lambda: parts["x", LAST]


def exchange(table):
    parts = rowfeed.PartitionedStore(whole(FeatureStore(table)))
    return lambda: parts.exchange({"x": LAST})


def assign(table):
    assigner = rowfeed.Assigner(table)
    return lambda: assigner.assign(ROWS[:2])


def subset(table):
    assigner = rowfeed.Assigner(table)
    return lambda: assigner.subset(LAST)


def predict(table):
    result = rowfeed.kmeans(ROWS, 2)
    return lambda: result.predict(table)


def recall(table):
    rowfeed.build_index(ROWS, "Flat", "a.index")
    return lambda: rowfeed.Index.open("a.index").recall(table, ROWS[:2], k=1)


def imported(table):
    other = UnifiedTensor.from_handle(table.export())
    return lambda: other[LAST]


# Each gets the open table, and returns the call to make after the change.
READERS = {
    "gather": lambda table: lambda: table[np.array(LAST)],
    "slice": lambda table: lambda: table.slice(3000, 4000)[[999]],
    "compress": lambda table: lambda: FeatureStore(table, storage="int8"),
    "save": lambda table: lambda: FeatureStore(table).save("saved.safetensors"),
    "kmeans": lambda table: lambda: rowfeed.kmeans(table, 2),
    "build": lambda table: lambda: rowfeed.build_index(table, "IVF2,Flat", "a.index"),
    "add": lambda table: lambda: rowfeed.IndexBuilder("Flat", 16, "work").add(table),
    "split": lambda table: lambda: rowfeed.split_tables(whole(table), "parts"),
    **{one.__name__: one for one in (fetch, exchange, assign, subset, predict, recall, imported)},
}


def assert_refused(prepare, path, change):
    """In a child, since the fault would be a SIGBUS."""

    def work():
        read = prepare()
        CHANGES[change](path)
        read()

    with pytest.raises(OSError, match=f"{path} has been {change} since it was opened"):
        in_child(work)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reader", READERS)
def test_every_reader_of_a_table_notices(reader, change):
    assert_refused(lambda: READERS[reader](UnifiedTensor("rows.npy")), "rows.npy", change)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("storage", [None, "int8"])
def test_a_saved_id_map_is_not_read_either(storage, change):
    FeatureStore(ROWS, id2index=np.arange(4000)[::-1].copy()).save("store.safetensors")

    def prepare():
        store = FeatureStore.open("store.safetensors", storage=storage)
        return lambda: store[LAST]

    assert_refused(prepare, "store.safetensors", change)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("use", ["search", "append"])
def test_an_index_notices(use, change):
    rowfeed.build_index(ROWS, "IVF2,Flat", "a.index")

    def prepare():
        if use == "search":
            index = rowfeed.Index.open("a.index")
            return lambda: index.search(ROWS[:2], 1, nprobe=2)
        builder = rowfeed.IndexBuilder.open("a.index", "work")
        return lambda: builder.write("b.index")

    assert_refused(prepare, "a.index", change)


def test_a_change_in_the_middle_of_a_long_call_spoils_its_result():
    with pytest.raises(OSError, match=r"rows\.npy has been rewritten"):
        rowfeed.kmeans("rows.npy", 8, progress=lambda _stats: overwrite("rows.npy"))
    with pytest.raises(OSError, match=r"rows\.npy has been rewritten"):
        rowfeed.build_index(
            "rows.npy", "IVF8,Flat", "a.index", progress=lambda _: overwrite("rows.npy")
        )
    assert not os.path.exists("a.index")


def test_a_second_save_within_one_tick_of_the_clock_is_noticed():
    for _ in range(50):
        np.save("small.npy", ROWS[:2])
        table = UnifiedTensor("small.npy")
        np.save("small.npy", -ROWS[:2])
        with pytest.raises(OSError, match="rewritten"):
            table[[0]]


def test_replacing_renaming_or_deleting_the_file_keeps_the_rows():
    table = UnifiedTensor("rows.npy")
    os.rename("rows.npy", "moved.npy")
    np.save("rows.npy", -ROWS)
    os.chmod("moved.npy", 0o600)
    assert np.array_equal(table[LAST], ROWS[LAST])
    overwrite("moved.npy")
    with pytest.raises(OSError, match="rewritten"):
        table[LAST]
    table = UnifiedTensor("rows.npy")
    os.unlink("rows.npy")
    assert np.array_equal(table[LAST], -ROWS[LAST])


def test_shards_that_keep_no_descriptor_are_checked_by_their_path():
    def work():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        os.mkdir("shards")
        for i, piece in enumerate(np.split(ROWS, 200)):
            np.save(f"shards/{i}.npy", piece)
        table = UnifiedTensor("shards")
        overwrite("shards/199.npy")
        assert np.array_equal(table[[0, 3979]], ROWS[[0, 3979]])
        for ids in LAST, range(4000):
            with pytest.raises(OSError, match=r"199\.npy has been rewritten"):
                table[ids]

    in_child(work)


@pytest.mark.parametrize("shape", [(3999, 16), (0, 16), (4, 0, 16)])
def test_rows_that_the_header_does_not_count_are_an_error(shape):
    with open("long.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(ROWS.tobytes())
    with pytest.raises(ValueError, match=r"long\.npy: it is too long.*header must count them"):
        UnifiedTensor("long.npy")
