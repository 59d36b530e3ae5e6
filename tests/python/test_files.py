import os
import struct
from pathlib import Path

import numpy as np
import pytest
import rowfeed
import safetensors.numpy
import safetensors.torch
from processes import run_python, start_python
from rowfeed import FeatureStore, UnifiedTensor
from table_files import FORMATS, npy, npy_of, vecs, write
from tables import DTYPES, NUMPY_DTYPES, assert_same, random_table, to_torch

DATA = Path(__file__).parent.parent / "data"


@pytest.mark.parametrize("extension", FORMATS)
def test_each_format_is_mapped_and_gives_its_rows(extension, tmp_path):
    table = random_table((200, 13), FORMATS[extension])
    store = FeatureStore.open(write(tmp_path / f"größe $(x) 1.{extension}", table))
    assert_same(store[range(200)], table)
    assert (store.stats()["file_bytes"], store.stats()["shared_bytes"]) == (table.nbytes, 0)
    store.save(tmp_path / "saved.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "saved.safetensors")["rows"], table)


@pytest.mark.parametrize("extension", FORMATS)
def test_a_file_cut_anywhere_is_called_truncated(extension, tmp_path):
    path = write(tmp_path / f"t.{extension}", random_table((3, 5), FORMATS[extension]))
    whole = path.read_bytes()
    for size in range(len(whole)):
        if extension.endswith("vecs") and size % (len(whole) // 3) == 0:
            continue  # the format has no row count, so this is a whole, shorter table
        path.write_bytes(whole[:size])
        with pytest.raises(rowfeed.Error, match=rf"t\.{extension}: it is truncated"):
            FeatureStore.open(path)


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


def test_an_empty_vecs_file_is_an_empty_shard(tmp_path):
    table = random_table((4, 3))
    paths = [write(tmp_path / "0.fvecs", table[:0]), write(tmp_path / "1.fvecs", table)]
    assert_same(UnifiedTensor(paths)[range(4)], table)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.dat", bytes(range(30)), "the format is not known"),
        ("t.dat", b"", "it is empty"),
        ("t.npy", b"<!DOCTYPE html>\n<p>Not found", 'text that starts with "<!DOCTYPE html>"'),
        ("t.npy", b"version https://git-lfs.github.com/spec/v1\n", "lfs pull"),
        ("t.npy", (npy_of("'|u1'", "(1,)") + b"x") * 2, "several arrays"),
        ("t.npz", b"PK\x05\x06" + bytes(18), "no .npy file in it"),
        ("t", vecs([np.ones(3, "f4")] * 5), r"rename it to .fvecs for \[5, 3\] float32, or .ivecs"),
        ("t.npy", npy("{'descr': '<f4'}\n"), "header is damaged"),
        ("t.npy", npy_of("'<U3'", "(1,)"), "not a type of number"),
        ("t.npy", npy_of("[('a', '<f4')]", "(1,)"), "structured array"),
        ("t.npy", npy_of("'<f4'", "()") + bytes(4), "at least one axis"),
        ("t.npy", npy_of("'<f4'", f"({2**40}, {2**40})"), "too large"),
        ("t.fvecs", vecs([np.ones(3, "f4"), np.ones(1, "f4"), np.ones(1, "f4")]), "has length 1"),
        ("t.u8bin", struct.pack("<II", 1, 2) + bytes(8), "right type"),
        ("t.safetensors", struct.pack("<Q", 2) + b"{x", "header is damaged"),
    ],
)
def test_a_file_that_is_no_table_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        FeatureStore.open(tmp_path / name)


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


@pytest.mark.parametrize("kind", MAPS)
def test_stores_of_format_version_1_open(kind):
    store = FeatureStore.open(DATA / f"store_v1_{kind}.safetensors")
    assert_same(store[MAPS[kind][1]], FIXTURE_ROWS)


def test_a_later_version_or_a_damaged_map_is_refused(tmp_path):
    def saved(version, **maps):
        path = tmp_path / f"{version}{''.join(maps)}.safetensors"
        safetensors.numpy.save_file({"rows": np.ones(2), **maps}, path, {"rowfeed.store": version})
        return FeatureStore.open(path)

    with pytest.raises(ValueError, match='version "3"'):
        saved("3")
    with pytest.raises(ValueError, match="duplicate"):
        saved("1", ids=np.array([4, 4]))
    with pytest.raises(ValueError, match="puts id 1 in row 2"):
        saved("1", id2index=np.array([0, 2]))[[1]]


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


def test_an_npy_header_from_python_2(tmp_path):
    (tmp_path / "t.npy").write_bytes(npy_of("'|u1'", "(2L, 1L)") + b"\x05\x06")
    assert FeatureStore.open(tmp_path / "t.npy")[[1]].tolist() == [[6]]


@pytest.mark.parametrize("extension", FORMATS)
def test_a_store_saved_under_another_extension_opens(extension, tmp_path):
    """The first release wrote this format under any name."""
    FeatureStore(FIXTURE_ROWS).save(tmp_path / "t")
    (tmp_path / "t").rename(tmp_path / f"t.{extension}")
    assert_same(FeatureStore.open(tmp_path / f"t.{extension}")[range(3)], FIXTURE_ROWS)
