"""A write loses nothing, and shows its contents to nobody who could not read the old ones."""

import os
import stat
import struct
import tempfile
from pathlib import Path

import commands
import numpy as np
import pytest
import rowfeed
import safetensors.numpy
import torch
from processes import in_child
from rowfeed import FeatureStore, UnifiedTensor
from tables import assert_same, random_table

ROWS = np.random.default_rng(0).normal(size=(100, 8)).astype("float32")
IDS = np.arange(100)[::-1].copy()
NOBODY = 65534
ACL = "system.posix_acl_access"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(path):
    np.save("rows.npy", ROWS)
    commands.report("kmeans rows.npy -k 2 -o", path)


WRITERS = {
    "store": lambda path: FeatureStore(ROWS).save(path),
    "index": lambda path: rowfeed.build_index(ROWS, "Flat", path),
    "checkpoint": lambda path: rowfeed.kmeans(ROWS, 2, checkpoint=path),
    "command": command,
}
replacing = pytest.mark.parametrize("writer", ["store", "index", "command"])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex128"])
@pytest.mark.parametrize("shape", [(5,), (0, 3), (4, 3, 2)])
def test_a_npy_name_gives_the_file_that_numpy_writes(dtype, shape):
    table = random_table(shape, dtype)
    FeatureStore(table).save("ours.NPY")
    assert_same(np.load("ours.NPY"), table)
    assert (os.path.getsize("ours.NPY") - table.nbytes) % 64 == 0


@pytest.mark.parametrize(
    "save",
    [
        np.savez,
        np.savez_compressed,
        lambda file, **arrays: file.write(safetensors.numpy.save(arrays)),
    ],
)
def test_the_other_arrays_of_a_file_are_not_lost(save):
    with open("data", "wb") as file:
        save(file, embedding=ROWS, label=IDS)
    for storage in None, "f16":
        with pytest.raises(ValueError, match="it holds 2 arrays"):
            FeatureStore("data", name="embedding", storage=storage).save("data")
    assert_same(UnifiedTensor("data", name="label")[range(100)], IDS)


def test_nor_are_those_of_a_pytorch_file():
    torch.save({"embedding": torch.tensor(ROWS), "label": torch.tensor(IDS)}, "data.pt")
    with pytest.raises(ValueError, match="it holds 2 arrays"):
        FeatureStore(torch.load("data.pt")["embedding"]).save("data.pt")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_link_stays_a_link_even_if_it_points_to_nothing_yet(writer):
    os.mkdir("disk")
    os.symlink("target", "disk/second")
    os.symlink("disk/second", "first")
    WRITERS[writer]("first")
    assert os.path.islink("first") and os.path.islink("disk/second")
    assert os.path.getsize("disk/target") > 0


@replacing
def test_a_replacement_keeps_the_owner_the_group_and_the_mode(writer):
    Path("out").touch()
    os.chmod("out", 0o640)
    os.chown("out", *((NOBODY, 4321) if os.geteuid() == 0 else (-1, os.getgroups()[-1])))
    before = os.stat("out")
    WRITERS[writer]("out")
    after = os.stat("out")
    assert after.st_size > 0
    assert [after.st_uid, after.st_gid, after.st_mode] == [
        before.st_uid,
        before.st_gid,
        before.st_mode,
    ]


def access_list(guest):
    """Read and write for the owner, `guest` for user 1234, and nothing for the group or others."""
    entries = [(1, 6, -1), (2, guest, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@replacing
def test_a_replacement_keeps_its_access_list_and_takes_none_from_its_folder(writer):
    for name in "listed", "plain":
        Path(name).touch(0o640)
    os.setxattr("listed", ACL, access_list(0))
    os.setxattr(".", "system.posix_acl_default", access_list(4))
    for name in "listed", "plain":
        WRITERS[writer](name)
    assert os.getxattr("listed", ACL) == access_list(0)
    assert ACL not in os.listxattr("plain")


def as_another_user(work):
    """Root may write anything, and join any group."""

    def run():
        if os.geteuid() == 0:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        return work()

    return in_child(run)


@pytest.fixture
def open_folder(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        monkeypatch.chdir(folder)
        yield


@pytest.mark.usefixtures("open_folder")
def test_a_group_that_cannot_be_kept_gets_no_new_reader():
    Path("out").touch(0o640)
    if os.geteuid() == 0:
        os.chown("out", NOBODY, 4321)
    before = os.stat("out").st_gid
    as_another_user(lambda: FeatureStore(ROWS).save("out"))
    after = os.stat("out")
    assert stat.S_IMODE(after.st_mode) == (0o640 if after.st_gid == before else 0o600)


@pytest.mark.usefixtures("open_folder")
def test_a_read_only_file_is_not_replaced():
    Path("out").touch(0o444)
    with pytest.raises(OSError, match="cannot write out: Permission denied"):
        as_another_user(lambda: FeatureStore(ROWS).save("out"))
    assert os.path.getsize("out") == 0
