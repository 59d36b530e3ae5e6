"""Ids, appends, and what a write must neither lose nor show."""

import os
import stat

import faiss
import numpy as np
import pytest
import rowfeed
from builds import Reader, built, clustered, written
from indexes import filled, saved
from processes import start_python

ROWS, MORE = clustered(600, 8), clustered(300, 8, seed=1)
IDS = np.arange(600)[::-1] * 3 + 10_000


def ids_of(path, rows):
    return rowfeed.Index.open(path).search(rows, 1, nprobe=1000)[1][:, 0].tolist()


@pytest.mark.parametrize("form", ["store", "file", "list", "id2index"])
def test_an_index_of_a_store_keeps_its_ids(tmp_path, form):
    store = rowfeed.FeatureStore(ROWS, ids=IDS)
    store.save(tmp_path / "store.safetensors")
    id2index = np.full(IDS.max() + 1, -1)
    id2index[IDS] = np.arange(600)
    rows = {
        "store": store,
        "file": tmp_path / "store.safetensors",
        "list": [rowfeed.FeatureStore(ROWS[i::2], ids=IDS[i::2]) for i in (0, 1)],
        "id2index": rowfeed.FeatureStore(np.vstack([ROWS, MORE]), id2index=id2index),
    }[form]
    rowfeed.build_index(rows, "IVF4,Flat", tmp_path / "built")
    builder = rowfeed.IndexBuilder("Flat", 8, tmp_path)
    builder.add(rows)
    builder.write(tmp_path / "added")
    assert ids_of(tmp_path / "built", ROWS) == ids_of(tmp_path / "added", ROWS) == IDS.tolist()
    assert rowfeed.Index.open(tmp_path / "added").recall(rows, MORE) == 1


def test_ids_may_be_any_integers_a_path_or_a_table_and_override_a_stores(tmp_path):
    np.save(tmp_path / "ids.npy", IDS[:, None].astype("uint32"))
    expected = built(tmp_path, ROWS, "Flat", ids=IDS)
    store = rowfeed.FeatureStore(ROWS, ids=np.arange(600) + 1)
    typed = [IDS.astype(dtype) for dtype in ["int16", "uint16", "uint32", "uint64"]]
    for ids in [*typed, tmp_path / "ids.npy", rowfeed.UnifiedTensor(IDS), np.split(IDS, 2)]:
        assert built(tmp_path, store, "Flat", ids=ids) == expected


@pytest.mark.parametrize("spec", ["IVF4,Flat", "IDMap,Flat"])
def test_an_add_after_a_removal_asks_for_ids(tmp_path, spec):
    theirs = filled(spec, ROWS, ids=np.arange(600))
    theirs.remove_ids(np.arange(10))
    builder = rowfeed.IndexBuilder.open(saved(theirs, tmp_path), tmp_path)
    for arguments in [(MORE,), (300, Reader(MORE))]:
        with pytest.raises(ValueError, match=r"590 to 889, .* the id 590 .* largest in use is 599"):
            builder.add(*arguments)
    builder.add(MORE, ids=np.arange(600, 900))
    builder.write(tmp_path / "index")
    assert ids_of(tmp_path / "index", np.vstack([ROWS[10:], MORE])) == list(range(10, 900))


@pytest.mark.parametrize("through", ["argument", "callback"])
def test_numbering_stops_short_of_an_id_that_an_earlier_add_gave(tmp_path, through):
    ids = np.r_[-5 - np.arange(599), 700]
    for is_rerun in [False, True]:
        builder = rowfeed.IndexBuilder("IVF4,Flat", 8, tmp_path, block_rows=250)
        builder.train(ROWS)
        if through == "argument":
            builder.add(ROWS, ids=ids)
        else:
            builder.add(600, lambda start, stop: (ROWS[start:stop], ids[start:stop]))
        builder.add(MORE[:100])
        if not is_rerun:
            with pytest.raises(ValueError, match="has the id 700 already"):
                builder.add(MORE[100:101])
        builder.add(MORE[100:101], ids=[-2])
        builder.add(MORE[101:])
        builder.write(tmp_path / "index")
        assert ids_of(tmp_path / "index", MORE) == [*range(600, 700), -2, *range(701, 900)]


ARRAY, HASHTABLE = faiss.DirectMap.Array, faiss.DirectMap.Hashtable


@pytest.mark.parametrize(
    ("spec", "direct_map", "with_ids", "expected_map"),
    [
        ("IDMap2,Flat", None, True, None),
        ("IVF4,Flat", ARRAY, False, ARRAY),
        ("IVF4,Flat", ARRAY, True, HASHTABLE),
        ("IVF4,SQ8", HASHTABLE, True, HASHTABLE),
        ("OPQ2,IVF4,SQ8", HASHTABLE, False, HASHTABLE),
        ("IDMap2,IVF4,Flat", ARRAY, True, ARRAY),
        ("IDMap2,OPQ2,IVF4,Flat", HASHTABLE, True, HASHTABLE),
    ],
)
def test_faiss_finds_each_row_by_id_after_an_add(
    tmp_path, spec, direct_map, with_ids, expected_map
):
    old_ids = IDS if spec.startswith("IDMap") else np.arange(600)
    theirs = filled(spec, ROWS, ids=old_ids)
    if direct_map is not None:
        faiss.extract_index_ivf(theirs).set_direct_map_type(direct_map)
    path = saved(theirs, tmp_path)
    builder = rowfeed.IndexBuilder.open(path, tmp_path, block_rows=2)  # merged in two rounds
    if direct_map != HASHTABLE:  # whose order is Faiss's own
        assert written(builder, tmp_path / "same") == path.read_bytes()
    new_ids = np.arange(600, 900) * (-7 if with_ids else 1)
    builder.add(MORE, ids=new_ids if with_ids else None)
    builder.write(path)

    index, rows, ids = faiss.read_index(str(path)), np.vstack([ROWS, MORE]), np.r_[old_ids, new_ids]
    assert type(index) is type(theirs)
    if direct_map is not None:
        assert faiss.extract_index_ivf(index).direct_map.type == expected_map
    found = np.stack([index.reconstruct(int(id)) for id in ids])
    assert np.median(abs(found - rows)) < 0.03 and np.allclose(found[:600], rows[:600], atol=0.2)
    assert index.search(rows, 1)[1][:, 0].tolist() == ids_of(path, rows) == ids.tolist()


def opened(path, name, rows, first_id):
    builder = rowfeed.IndexBuilder.open(path, path.parent / name)
    builder.add(rows, ids=np.arange(len(rows)) + first_id)
    return builder


def test_a_write_does_not_erase_an_append_made_in_the_meantime(tmp_path):
    path, link = tmp_path / "index", tmp_path / "link"
    link.symlink_to(path)
    maker = rowfeed.IndexBuilder("Flat", 8, tmp_path / "maker")
    maker.add(ROWS)
    maker.write(path)
    first, second = opened(path, "first", MORE[:10], 1000), opened(path, "second", MORE, 2000)
    first.write(path)
    first.write(path)
    for builder, name in [(second, path), (second, link), (maker, path)]:
        with pytest.raises(OSError, match="index has changed since this builder read or wrote it"):
            builder.write(name)
    second.write(tmp_path / "other")
    assert [len(rowfeed.Index.open(name)) for name in (path, tmp_path / "other")] == [610, 900]


def test_nor_one_that_faiss_makes_during_the_write(tmp_path):
    path = saved(filled("IVF4,Flat", ROWS), tmp_path)

    def replace(progress):
        if progress.stage == "write":
            saved(filled("IVF4,Flat", MORE), tmp_path, "new").replace(path)

    with pytest.raises(OSError, match="has changed since"):
        rowfeed.IndexBuilder.open(path, tmp_path, progress=replace).write(path)
    assert len(rowfeed.Index.open(path)) == 300


def test_of_two_processes_that_write_at_once_one_is_refused(tmp_path):
    built(tmp_path, ROWS, "IVF4,Flat")
    path = tmp_path / "built.faiss"
    code = """
        def pause(progress):
            if progress.stage == "write":
                print("writing")
                sys.stdin.readline()

        builder = rowfeed.IndexBuilder.open(*sys.argv[1:], progress=pause)
        builder.add(np.ones((7, 8)))
        builder.write(sys.argv[1])
    """
    ours = opened(path, "ours", MORE, 1000)
    with start_python(code, path, tmp_path / "theirs") as other:
        assert other.stdout.readline() == "writing\n"
        with pytest.raises(OSError, match="to write the same index"):
            ours.write(path)
        assert other.communicate("\n", timeout=60)[1] == ""
    assert len(rowfeed.Index.open(path)) == 607
    assert sorted(os.listdir(tmp_path)) == ["built.faiss", "ours", "theirs"]


def test_the_file_that_rows_or_ids_came_from_is_not_replaced(tmp_path):
    np.save(tmp_path / "columns.npy", np.asfortranarray(ROWS))
    np.save(tmp_path / "ids.npy", IDS)
    np.savez_compressed(tmp_path / "both.npz", rows=ROWS, ids=IDS)
    rowfeed.FeatureStore(ROWS, storage="int8").save(tmp_path / "store")
    ROWS.tofile(tmp_path / "raw")
    for name, rows, ids in [
        ("columns.npy", tmp_path / "columns.npy", None),
        ("ids.npy", ROWS, tmp_path / "ids.npy"),
        ("both.npz", rowfeed.UnifiedTensor(tmp_path / "both.npz", name="rows"), None),
        ("store", tmp_path / "store", None),
        ("raw", np.memmap(tmp_path / "raw", "float32", "r", shape=ROWS.shape), None),
    ]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=f"{name} is a file that holds rows"):
            rowfeed.build_index(rows, "Flat", tmp_path / name, ids=ids)
        assert (tmp_path / name).read_bytes() == before


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("work_dir", [None, "work"])
def test_new_work_files_are_private(tmp_path, work_dir):
    modes = set()

    def look(_progress):
        modes.update(mode(block.parent) for block in tmp_path.rglob("*block*"))

    old_mask = os.umask(0)
    try:
        built(tmp_path, ROWS, "Flat", work_dir=work_dir and tmp_path / work_dir, progress=look)
    finally:
        os.umask(old_mask)
    assert modes == {0o700} and mode(tmp_path / "built.faiss") == 0o666


@pytest.mark.parametrize("call", ["build", "open", "write"])
@pytest.mark.parametrize(("index", "expected"), [(0o600, 0o700), (0o640, 0o750), (0o644, 0o775)])
def test_an_open_work_folder_is_closed_to_those_who_cannot_read_the_index(
    tmp_path, call, index, expected
):
    built(tmp_path, ROWS, "Flat")
    path, ours = tmp_path / "built.faiss", tmp_path / "index-build"
    ours.mkdir()
    ours.chmod(0o775)
    path.chmod(index)
    if call == "build":
        built(tmp_path, ROWS, "Flat", work_dir=tmp_path)
    elif call == "open":
        rowfeed.IndexBuilder.open(path, tmp_path)
    else:
        rowfeed.IndexBuilder("Flat", 8, tmp_path).write(path)
    assert (mode(ours), mode(path)) == (expected, index)
