import os

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
from processes import run_python, start_python
from rowfeed import FeatureStore, UnifiedTensor
from table_files import FORMATS, write
from tables import DTYPES, NUMPY_DTYPES, assert_same, random_table, to_torch


@pytest.mark.parametrize("extension", FORMATS)
def test_each_format_is_mapped_and_gives_its_rows(extension, tmp_path):
    table = random_table((200, 13), FORMATS[extension])
    store = FeatureStore.open(write(tmp_path / f"größe $(x) 1.{extension}", table))
    assert_same(store[range(200)], table)
    assert (store.stats()["file_bytes"], store.stats()["shared_bytes"]) == (table.nbytes, 0)
    store.save(tmp_path / "saved.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "saved.safetensors")["rows"], table)


@pytest.mark.parametrize("dtype", [*NUMPY_DTYPES, "complex128"])
@pytest.mark.parametrize("shape", [(9,), (70, 3, 2), (0, 3)])
def test_npy_in_every_version_order_and_byte_order(dtype, shape, tmp_path):
    table = random_table(shape, dtype)
    swapped = table.byteswap().view(table.dtype.newbyteorder(">"))
    forms = [table, np.asfortranarray(table), swapped, np.asfortranarray(swapped)]
    for i, stored in enumerate(forms):
        with open(tmp_path / f"{i}.NPY", "wb") as file:
            np.lib.format.write_array(file, stored, version=(i % 3 + 1, 0))
        assert_same(UnifiedTensor(tmp_path / f"{i}.NPY")[range(len(table))], table)


@pytest.mark.parametrize("dtype", DTYPES)
def test_safetensors_of_every_dtype_go_both_ways(dtype, tmp_path):
    table, path = to_torch(random_table((6, 3), dtype)), tmp_path / "no extension"
    safetensors.torch.save_file({"x": table}, path)
    store = FeatureStore.open(path)
    assert_same(store[range(6)], table)
    store.save(path)
    assert_same(safetensors.torch.load_file(path)["rows"], table)


def test_one_of_several_tensors_is_picked_by_name(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"rows": np.ones((2, 2)), "ids": np.arange(2) + 5}, path)
    assert FeatureStore.open(path, name="ids")[[1]].tolist() == [6]
    assert FeatureStore.open(path, name="rows")[[0]].tolist() == [[1, 1]]
    with pytest.raises(ValueError, match=r'2 tensors, among them \["ids", "rows"\]; pass the name'):
        FeatureStore.open(path)
    with pytest.raises(ValueError, match='none is "other"'):
        FeatureStore.open(path, name="other")


def test_a_path_that_is_no_file_is_named(tmp_path):
    store = FeatureStore(np.ones(3))
    os.mkfifo(tmp_path / "pipe.npy")
    for use in (FeatureStore.open, store.save):
        with pytest.raises(FileNotFoundError, match="missing"):
            use(tmp_path / "missing" / "t.npy")
        for path in (tmp_path, tmp_path / "pipe.npy"):  # to open, the folder stands for the pipe
            with pytest.raises(OSError, match="not a regular file"):
                use(path)
        with pytest.raises(ValueError, match="NUL"):
            use(f"{tmp_path}/a\0b")


MAPS = {
    "plain": ({}, [0, 1, 2]),
    "dense": ({"id2index": np.array([-1, 2, 0, -1, 1], np.int32)}, [2, 4, 1]),
    "sparse": ({"ids": np.array([2**62, -5, 11])}, [2**62, -5, 11]),
}
FIXTURE_ROWS = np.arange(15, dtype=np.float16).reshape(3, 5)


@pytest.mark.parametrize("kind", MAPS)
def test_a_saved_store_keeps_its_id_map(kind, tmp_path):
    (options, ids), path = MAPS[kind], tmp_path / "store.safetensors"
    FeatureStore(UnifiedTensor([FIXTURE_ROWS[:1], FIXTURE_ROWS[1:]]), **options).save(path)
    saved = safetensors.numpy.load_file(path)
    assert saved.keys() == {"rows", *options}
    for name, expected in {"rows": FIXTURE_ROWS, **options}.items():
        assert_same(saved[name], expected)
    assert_same(FeatureStore.open(path)[ids], FIXTURE_ROWS)
    assert_same(FeatureStore.open(path, ids=[7, 8, 9])[[7, 8, 9]], FIXTURE_ROWS)


def test_saving_over_the_open_file_keeps_its_readers_links_and_permissions(tmp_path):
    table, path, link = random_table((2000, 8)), tmp_path / "t.safetensors", tmp_path / "link"
    FeatureStore(table).save(path)
    path.chmod(0o640)
    link.symlink_to(path)
    old = FeatureStore.open(path)
    FeatureStore(old, ids=np.arange(2000) + 1).save(link)
    assert_same(old[range(2000)], table)
    assert_same(FeatureStore.open(path)[range(1, 2001)], table)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert sorted(tmp_path.iterdir()) == [link, path]


def test_a_save_that_fails_or_is_killed_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "t.safetensors"
    FeatureStore(np.ones(3)).save(path)
    before = path.read_bytes()
    huge = """
        import resource, signal
        store = rowfeed.FeatureStore(np.broadcast_to(np.ones(4096, "u1"), (1 << 22, 4096)))
    """
    limited = """
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            store.save(sys.argv[1])
        except OSError as error:
            print(error)
    """
    assert "over the file size limit of 1000" in run_python(huge + limited, path)
    killed = """
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGKILL))
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        store.save(sys.argv[1])
    """
    with start_python(huge + killed, path) as program:
        assert program.wait() == -9
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_more_file_shards_than_descriptors(tmp_path):
    for i in range(300):
        np.save(tmp_path / f"{i}.npy", [i])
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        shards = [f"{sys.argv[1]}/{i}.npy" for i in range(300)]
        tensor = rowfeed.UnifiedTensor(shards + [np.array([i]) for i in range(300, 600)])
        print(rowfeed.UnifiedTensor.from_handle(tensor.export())[range(600)].tolist())
    """
    assert run_python(code, tmp_path) == str(list(range(600)))
