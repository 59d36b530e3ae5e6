"""A folder's rows are those that its owner meant, or an error where the names leave a doubt."""

import hashlib
import os

import commands
import numpy as np
import pytest
from rowfeed import FeatureStore, UnifiedTensor


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("shards")


def write(*names):
    """Shard i has three rows of the value i."""
    for i, name in enumerate(names):
        with open(f"shards/{name}", "wb") as file:
            np.save(file, np.full((3, 2), i, "float32"))
    return [f"shards/{name}" for name in names]


def order(source="shards"):
    table = UnifiedTensor(source)
    return table[range(0, len(table), 3)][:, 0].tolist()


SPARES = [
    *(f"part1.npy{end}" for end in (".bak", "~", ".tmp", ".orig", ".OLD", ".~1~", ".crdownload")),
    *(f"part1{end}.npy" for end in (" copy", " copy 2", " - Copy (2)", "_backup", ".tmp", ".bak")),
    "Copy of part1.npy",
    "#part1.npy#",
    "backup_part1.npy",
    *(f"part1.npy{end}" for end in (".bak2", ".bak.1", ".tmp.12345", "_bak", ".save")),
    "part1.partial.npy",
    "part2.npy.tmp",
]


@pytest.mark.parametrize("spare", SPARES)
def test_a_backup_or_a_draft_is_no_shard(spare):
    write("part0.npy", "part1.npy", spare)
    assert order() == order("shards/*part*") == [0, 1]


def test_a_pattern_may_ask_for_backups_and_a_word_alone_makes_none():
    write("hard-copy.npy", "soft-copy.npy", "part0.npy.bak")
    assert order() == [0, 1]
    assert order("shards/*.bak") == [2]


@pytest.mark.parametrize(
    "names",
    [
        ["part0.npy", "part1.npy.crdownload"],
        ["part0.npy", "part1.npy", "part1.npy.aria2"],
        ["part0.npy", "part1.tmp.npy", "part2.npy"],
        ["part0.npy", "part1.npy.bak", "part2.npy"],
    ],
)
def test_a_draft_that_shows_a_missing_shard_is_an_error(names):
    write(*names)
    for source in "shards", "shards/*.npy":
        with pytest.raises(FileNotFoundError, match=r"shard part1\.npy is unfinished or missing"):
            order(source)


def test_names_that_build_on_each_other_are_shards():
    write("emb.npy", "emb_1.npy", "emb_2.npy")
    assert order() == [0, 1, 2]


@pytest.mark.parametrize(
    "other",
    [
        *(f"part1{end}.npy" for end in (" (1)", "_old", "-new", "_v2", " 2")),
        *(f"part1.npy{end}" for end in (".1", ".20241229", ".new")),
        "fixed_part1.npy",
    ],
)
def test_two_versions_of_a_shard_are_an_error(other):
    write("part0.npy", "part1.npy", other)
    with pytest.raises(ValueError, match="another version of a shard") as error:
        order()
    assert other in str(error.value)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("missing", range(4))
def test_a_gap_in_a_counted_set_is_named(first, missing):
    paths = write(*(f"part-{first + i:05}-of-00004.npy" for i in range(4)))
    assert order() == [0, 1, 2, 3]
    assert order(f"shards/part-*{first + 1}-of*") == [1]
    os.unlink(paths.pop(missing))
    for source in "shards", "shards/*.npy":
        with pytest.raises(FileNotFoundError, match=rf"shard .*{first + missing}.* of the 4 "):
            order(source)
    assert len(order(paths)) == 3
    assert " of the 4 " in commands.refusal("info", *paths)  # as a shell expands *.npy


def test_shards_of_an_earlier_run_are_an_error():
    write("t-0-of-2.npy", "t-1-of-2.npy", "t-0-of-1.npy")
    with pytest.raises(ValueError, match="mixes two sets"):
        order()
    assert order("shards/*-of-2.npy") == [0, 1]


@pytest.mark.parametrize(
    "names",
    [
        [f"{i:02x}.npy" for i in range(40)],
        sorted(hashlib.sha256(bytes([i])).hexdigest()[:8] + ".npy" for i in range(40)),
        ["01a1.npy", "1a01.npy"],
    ],
    ids=["hexadecimal", "hashes", "zeros"],
)
def test_names_of_one_length_sort_as_ls_sorts_them(names):
    write(*names)
    assert order() == list(range(len(names)))


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("storage", [None, "f16"])
def test_a_table_saved_among_its_shards_does_not_double_them(count, storage):
    write(*(f"part{i}.npy" for i in range(count)))
    FeatureStore("shards", storage=storage).save("shards/store.safetensors")
    with pytest.raises(ValueError, match=r"looks like the other shards joined"):
        order()
    assert order("shards/part*") == list(range(count))


def test_nor_does_the_only_file_of_a_folder_saved_under_another_name():
    np.save("shards/emb.npy", np.arange(12.0).reshape(6, 2))
    FeatureStore("shards").save("shards/all.npy")
    with pytest.raises(ValueError, match=r"looks like the other shards joined"):
        order()


def test_a_shard_that_merely_has_half_of_the_rows_is_one():
    write("test.npy", "valid.npy")
    assert order() == [0, 1]
    np.save("shards/train.npy", np.full((6, 2), 2, "float32"))
    assert order() == [0, 2, 2, 1]
