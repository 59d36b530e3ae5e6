"""Making tables block by block: in a file, or in shared memory."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from processes import in_child, run_python
from rowfeed import FeatureStore, TableWriter, TensorBuilder, UnifiedTensor
from tables import assert_same, random_table, to_torch

ROWS = np.random.default_rng(0).normal(size=(1000, 3, 2)).astype("float32")


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_numpy_and_safetensors_read_what_was_streamed(count, tmp_path):
    rows = ROWS[:count]
    for name in "t.npy", "t.safetensors":
        with TableWriter(tmp_path / name, "float32", (3, 2)) as writer:
            writer.append(np.asfortranarray(rows[:7]))
            writer.append(to_torch(ROWS)[7:count][:50])
            writer.append(UnifiedTensor(rows[57:]))
            assert len(writer) == count and not (tmp_path / name).exists()
        assert_same(np.asarray(UnifiedTensor(tmp_path / name)), rows)
    assert_same(np.load(tmp_path / "t.npy"), rows)
    assert_same(safetensors.numpy.load_file(tmp_path / "t.safetensors")["rows"], rows)


@pytest.mark.parametrize("storage", [None, "f16", "int8"])
@pytest.mark.parametrize("ids", [np.arange(1000) * -3, [f"doc-{i}" for i in range(1000)]])
def test_ids_and_a_storage_give_the_store_that_save_would(storage, ids, tmp_path):
    with TableWriter(tmp_path / "t", ROWS.dtype, ROWS.shape[1:], storage=storage) as writer:
        for start in range(0, 1000, 300):
            writer.append(ROWS[start : start + 300], ids[start : start + 300])
    opened = FeatureStore.open(tmp_path / "t")
    assert_same(opened[ids], FeatureStore(ROWS, ids=ids, storage=storage)[ids])
    assert opened.storage == storage


def test_a_failure_leaves_the_old_file(tmp_path):
    path = tmp_path / "t.safetensors"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), TableWriter(path, "int64", ()) as writer:
        writer.append(np.arange(3))
        raise ZeroDivisionError
    with pytest.raises(ValueError, match="a duplicate"), TableWriter(path, "int64", ()) as writer:
        writer.append(np.arange(2), ids=[4, 4])
    writer = TableWriter(path, "float32", 1, storage="f16")
    writer.append(np.ones((5, 1), "float32"))
    with pytest.raises(ValueError, match="of row 6 is 1e9"):
        writer.append(np.float32([[1], [1e9]]))
    with pytest.raises(ValueError, match="finished or failed"):
        writer.close()
    assert os.listdir(tmp_path) == [path.name] and path.read_text() == "old"


def test_a_wrong_block_changes_nothing(tmp_path):
    with TableWriter(tmp_path / "t.npy", "float32", (3, 2)) as writer:
        for block in ROWS.astype("float64"), ROWS[0]:
            with pytest.raises(ValueError, match="but the file"):
                writer.append(block)
        with pytest.raises(ValueError, match="cannot hold the ids"):
            writer.append(ROWS, range(1000))
        writer.append(ROWS[:2])
        with pytest.raises(ValueError, match="forked child"):
            in_child(writer.append, ROWS)
    assert_same(np.load(tmp_path / "t.npy"), ROWS[:2])
    with pytest.raises(ValueError, match="is closed"):
        writer.append(ROWS)
    with pytest.raises(ValueError, match="only read"):
        TableWriter(tmp_path / "t.parquet", "float32", 2)


def test_a_file_size_limit_is_an_error_and_no_signal(tmp_path):
    code = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            rowfeed.TableWriter(sys.argv[1], "uint8", ()).append(np.zeros(2 << 20, "uint8"))
        except rowfeed.Error as error:
            print(error)
    """
    assert "file size limit" in run_python(code, tmp_path / "t.npy")


def test_threads_fill_a_builder_in_place_and_by_copy():
    rows = random_table((64_000, 16), "bfloat16")
    builder = TensorBuilder(rows.shape, "bfloat16")

    def fill(start):
        if start % 2000:
            return builder.write(start - 500, rows[start - 500 : start + 1000])
        with builder.fill(start, start + 500) as block:
            block[:] = rows[start : start + 500]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fill, range(0, len(rows), 1000)))
    assert_same(np.asarray(builder.finish()), rows)


def test_a_block_counts_only_if_it_is_left_well_and_cannot_change_the_table():
    builder = TensorBuilder((4, 2), "int32")
    with pytest.raises(ZeroDivisionError), builder.fill(0, 4):
        raise ZeroDivisionError
    with pytest.raises(ValueError, match="rows 0 to 3 have not been written"):
        builder.finish()
    with pytest.raises(IndexError, match="do not fit"), builder.fill(3, 5):
        pass
    with builder.fill(0, 4) as block:
        kept = block[1:]
        block[:] = 7
    table = builder.finish()
    del builder, block
    kept[:] = 0
    assert (table[range(4)] == 7).all() and not kept.any()
