"""Splitting tables into folders, and loading them back."""

import json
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


@pytest.mark.parametrize("cache_rows", [0, 100, 10**9])
@pytest.mark.parametrize(
    "shape, dtype", [((IDS,), "int64"), ((3, IDS), "float32"), ((3, IDS), "int8")]
)
def test_the_hottest_remote_rows_are_cached(tmp_path, shape, dtype, cache_rows):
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


def test_a_partition_may_be_empty(tmp_path):
    rowfeed.split_tables({"x": (np.arange(4), rowfeed.RangeBook([0, 0, 4]))}, tmp_path)

    def work(comm):
        return rowfeed.PartitionedStore.open(tmp_path, comm).exchange({"x": [3, 0]})["x"].tolist()

    assert on_ranks(2, work) == [[3, 0], [3, 0]]


@pytest.mark.parametrize(
    "tables, options, cause",
    [
        ({"x": (TABLES["x"], [0, 1])}, {}, f"covers 2 ids, but there are {IDS} rows"),
        (WHOLE, {"cache_rows": 5}, "no table has a hotness"),
        (WHOLE, {"cache_rows": -1}, "cache_rows is -1"),
        (WHOLE, {"hotness": {"z": [1]}}, "no such table"),
        (WHOLE, {"hotness": {CITES: np.ones(5)}}, r"hotness has shape \[5\]"),
        (WHOLE, {"hotness": {"y": np.full(IDS, np.nan)}}, "table 'y': the hotness of id 0 is NaN"),
        ({"x": (rowfeed.FeatureStore(np.ones(2), ids=[1, 7]), [0, 0])}, {}, "row 1 has id 7, but"),
        ({}, {}, "no tables"),
    ],
)
def test_a_failed_split_leaves_nothing(tmp_path, tables, options, cause):
    for path in tmp_path / "split", tmp_path:
        with pytest.raises(ValueError, match=cause):
            rowfeed.split_tables(tables, path, **options)
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path in [tmp_path, tmp_path / "notes"]:
        with pytest.raises(OSError, match="it exists"):
            rowfeed.split_tables(WHOLE, path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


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


def test_folders_of_different_splits_do_not_connect_but_those_of_equal_ones_do(tmp_path):
    rows, book = np.arange(6), [0, 0, 0, 1, 1, 1]
    splits = {
        "first": (rows, book),
        "again": (rows.copy(), book),
        "rows": ([9, 1, 2, 3, 4, 5], book),  # rank 1's own files are those of the first split
        "book": (rows, [0, 0, 1, 1, 1, 1]),
    }
    for name, table in splits.items():
        rowfeed.split_tables({"x": table}, tmp_path / name)
    split_as_the_fixture(tmp_path / "v2")
    shutil.copytree(DATA / "partitions-v1", tmp_path / "v1")
    shutil.copytree(DATA / "partitions-v1", tmp_path / "other v1")
    manifest = tmp_path / "other v1/part-1/manifest.json"
    manifest.write_text(manifest.read_text().replace(" 2,\n        5", " 3,\n        5"))

    def work(comm):
        def connect(*names):
            return rowfeed.PartitionedStore.open(tmp_path / names[comm.rank], comm)

        for pair in ("first", "rows"), ("first", "book"), ("v1", "v2"), ("v1", "other v1"):
            assert_error(raised(connect, *pair), ValueError, "ranks 0 and 1", "different splits")
        assert connect("first", "again").exchange({"x": [5, 0]})["x"].tolist() == [5, 0]

    on_ranks(2, work)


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


@pytest.mark.parametrize("exists", [False, True])
def test_a_link_is_followed_and_kept(tmp_path, exists):
    (tmp_path / "link").symlink_to("target")
    if exists:
        (tmp_path / "target").mkdir()
    rowfeed.split_tables(WHOLE, f"{tmp_path}/link/")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target/part-2").is_dir()


def split_as_the_fixture(path):
    tables = {
        "x": (np.arange(12, dtype=np.float32).reshape(6, 2), [0, 1, 1, 0, 1, 0]),
        CITES: (np.arange(5, dtype=np.int16), rowfeed.RangeBook([0, 2, 5])),
    }
    rowfeed.split_tables(tables, path, hotness={"x": np.arange(6)}, cache_rows=1)


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_loads(version):
    def work(comm):
        parts = rowfeed.PartitionedStore.open(DATA / f"partitions-v{version}", comm)
        return [rows.tolist() for rows in parts.exchange({"x": [1, 5], CITES: [4, 0]}).values()]

    assert on_ranks(2, work) == [[[[2, 3], [10, 11]], [4, 0]]] * 2


def test_version_2_is_what_is_written(tmp_path):
    split_as_the_fixture(tmp_path)
    written, kept = (
        {path.relative_to(root): path.read_bytes() for path in root.glob("*/*")}
        for root in (tmp_path, DATA / "partitions-v2")
    )
    assert written == kept


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"rowfeed.partition": 3, "tables": None}, "version 3"),
        ({"split": None}, "names no split"),
        ({"partition": 1}, "is of partition 1, not of 0"),
        ({"tables": 5}, "damaged"),
        ({"tables": [{"name": "x", "bounds": [3, 1]}]}, "must not decrease"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(tmp_path, change, cause):
    split_as_the_fixture(tmp_path)
    manifest = tmp_path / "part-0" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(OSError, match=cause):
        rowfeed.PartitionedStore.open(tmp_path)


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
