"""Splitting tables into folders, and loading them back."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rowfeed
from commands import report
from partitions import CITES, IDS, TABLES, assert_error, assert_rows, owned_by, owners, share
from ranks import on_ranks, raised
from safetensors.numpy import load_file

DATA = Path(__file__).parent.parent / "data"
WHOLE = {name: (rows, share(name, 0, 3)[1]) for name, rows in TABLES.items()}


def test_each_rank_loads_its_own_folder_and_together_they_have_every_row(tmp_path):
    rowfeed.split_tables(WHOLE, tmp_path / "all")

    def work(comm):
        folder = f"part-{comm.rank}"
        shutil.copytree(tmp_path / "all" / folder, tmp_path / f"host{comm.rank}" / folder)
        parts = rowfeed.PartitionedStore.open(tmp_path / f"host{comm.rank}", comm)
        request = {name: np.arange(len(rows)) for name, rows in TABLES.items()}
        for name, rows in parts.exchange(request).items():
            assert_rows(rows, request[name], name)
        assert parts.stats()["local_rows"] == sum((owners(n, 3) == comm.rank).sum() for n in TABLES)
        error = raised(rowfeed.PartitionedStore.open, tmp_path / "host0", comm)
        assert_error(error, FileNotFoundError, "rank 1", "part-1")

    on_ranks(3, work)


@pytest.mark.parametrize("shape, dtype", [((IDS,), "int64"), ((3, IDS), "float32")])
def test_the_hottest_remote_rows_are_cached(tmp_path, shape, dtype):
    cache_rows = 100
    hotness = np.random.default_rng(0).integers(-20, 30, size=shape).astype(dtype)
    rowfeed.split_tables(WHOLE, tmp_path, hotness={"x": hotness}, cache_rows=cache_rows)
    for partition, scores in enumerate(np.broadcast_to(hotness, (3, IDS))):
        order = np.argsort(-scores, kind="stable")
        hottest = order[owners("x", 3)[order] != partition][:cache_rows]
        x, y = (load_file(tmp_path / f"part-{partition}/table-{i}.safetensors") for i in (0, 1))
        assert x["ids"].tolist() == [*owned_by(partition, 3), *hottest]
        assert y["ids"].tolist() == [*owned_by(partition, 3)]
        assert_rows(x["rows"], x["ids"])
        assert_rows(
            rowfeed.PartitionedStore.open(tmp_path, partition=partition)["x", hottest], hottest
        )


def test_names_stay_text_and_come_back_as_they_were(tmp_path):
    names = [
        "../up",
        "/etc/x",
        "",
        "a\0b",
        "é\udc80",
        '["a", "b"]',
        ("a", "b"),
        ("a",),
        "a",
        '"a"',
        "7",
    ]
    tables = {name: (np.full(2, i), [0, 0]) for i, name in enumerate(names)}
    rowfeed.split_tables(tables, tmp_path / "split")
    files = {path.name.rstrip("0123456789.saftenor") for path in tmp_path.rglob("*")}
    assert files == {"spli", "part-", "table-", "book-", "manifest.j"}
    parts = rowfeed.PartitionedStore.open(tmp_path / "split")
    assert set(parts.names) == set(names)
    assert [parts[name, 1] for name in names] == list(range(len(names)))


@pytest.mark.parametrize(
    "tables, options, cause",
    [
        (WHOLE, {"cache_rows": -1}, "cache_rows is -1"),
        (WHOLE, {"hotness": {"z": [1]}}, "no such table"),
        ({"x": (rowfeed.FeatureStore(np.ones(2), ids=[1, 7]), [0, 0])}, {}, "row 1 has id 7, but"),
        ({}, {}, "no tables"),
    ],
)
def test_a_failed_split_leaves_nothing(tmp_path, tables, options, cause):
    for path in tmp_path / "split", tmp_path:
        with pytest.raises(ValueError, match=cause):
            rowfeed.split_tables(tables, path, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("form", ["store", "id2index", "saved", "list"])
def test_a_store_keeps_its_ids_and_its_book_and_hotness_go_by_them(tmp_path, form):
    ids = np.array([9, 2, 7, 0, 4, 5])
    id2index = np.full(10, -1)
    id2index[ids] = range(6)
    rowfeed.FeatureStore(10 * ids, ids=ids).save(tmp_path / "saved")
    rows = {
        "store": rowfeed.FeatureStore(10 * ids, ids=ids),
        "id2index": rowfeed.FeatureStore(10 * ids, id2index=id2index),
        "saved": tmp_path / "saved",
        "list": [rowfeed.FeatureStore(10 * half, ids=half) for half in np.split(ids, 2)],
    }[form]
    tables = {"x": (rows, np.arange(10) % 2)}
    rowfeed.split_tables(tables, tmp_path / "split", hotness={"x": np.arange(10)}, cache_rows=1)
    for partition, expected in enumerate([[0, 2, 4, 9], [5, 7, 9, 4]]):
        saved = load_file(tmp_path / f"split/part-{partition}/table-0.safetensors")
        assert saved["ids"].tolist() == expected
        assert saved["rows"].tolist() == [10 * one for one in expected]


def test_the_command_keeps_ids_however_far_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = np.array([2**62, 3, 2**40, 11])
    for name, half in zip(["s0", "s1"], np.split(ids, 2), strict=True):
        rowfeed.FeatureStore(-half, ids=half).save(name)
    assert report("partition s0 s1 --partitions 2 -o ranges")["owned_rows"] == [2, 2]
    last = rowfeed.PartitionedStore.open("ranges", partition=1)
    assert last["rows", [2**62, 2**40]].tolist() == [-(2**62), -(2**40)]

    rowfeed.FeatureStore(np.array([30, 10]), ids=[3, 1]).save("small")
    np.save("book.npy", [0, 1, 0, 1])
    assert report("partition small --book book.npy -o dealt")["owned_rows"] == [0, 2]
    assert rowfeed.PartitionedStore.open("dealt", partition=1)["rows", [1, 3]].tolist() == [10, 30]


def test_a_folder_that_exists_stays_itself_and_nothing_is_written_outside_it(tmp_path, monkeypatch):
    folder = tmp_path / "private"
    folder.mkdir(0o700)
    (folder / ".rowfeed-0.tmp").mkdir()  # as a killed split leaves
    os.utime(tmp_path, ns=(0, 0))
    before = folder.stat()
    monkeypatch.chdir(folder)
    rowfeed.split_tables(WHOLE, ".")
    assert sorted(os.listdir()) == [".rowfeed-0.tmp", "part-0", "part-1", "part-2"]
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)
    assert tmp_path.stat().st_mtime_ns == 0


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_loads(version):
    def work(comm):
        parts = rowfeed.PartitionedStore.open(DATA / f"partitions-v{version}", comm)
        return [rows.tolist() for rows in parts.exchange({"x": [1, 5], CITES: [4, 0]}).values()]

    assert on_ranks(2, work) == [[[[2, 3], [10, 11]], [4, 0]]] * 2


def test_a_list_of_hotness_is_shards_or_a_row_for_each_partition(tmp_path):
    tables = {"x": (np.arange(6.0), rowfeed.RangeBook([0, 3, 6]))}
    scores = np.array([[0, 9, 0, 0, 0, 9], [9, 0, 0, 9, 0, 0]])

    def files(name, hotness):
        rowfeed.split_tables(tables, tmp_path / name, hotness={"x": hotness}, cache_rows=1)
        return [path.read_bytes() for path in sorted((tmp_path / name).glob("*/*.safetensors"))]

    whole = files("whole", scores[0])
    assert files("halves", np.split(scores[0], 2)) == whole
    assert files("uneven", np.split(scores[0], [1])) == whole
    assert files("rows", list(scores)) == files("matrix", scores) != whole
