"""`add_to_index`: ids, readers of the old file, kills, and writers that race."""

import os
import signal

import faiss
import numpy as np
import pyarrow as pa
import pytest
import rowfeed
from indexes import blobs, filled, saved
from processes import start_python

ROWS = blobs(300, 8)
MORE = blobs(50, 8, seed=1)


@pytest.fixture
def path(tmp_path):
    rowfeed.build_index(ROWS, "IVF4,SQfp16", tmp_path / "index", metric="cosine")
    return tmp_path / "index"


def ids_of(path, rows, k=1):
    return rowfeed.Index.open(path).search(rows, k, nprobe=4)[1].squeeze().tolist()


def test_rows_are_numbered_on_or_bring_their_ids(path):
    assert rowfeed.add_to_index(path, MORE[:10]) == 310
    rowfeed.add_to_index(path, MORE[10:20], np.arange(1010, 1020))
    rowfeed.add_to_index(path, rowfeed.FeatureStore(MORE[20:30], ids=np.arange(1020, 1030)))
    columns = pa.table({"id": np.arange(1030, 1050), "vector": MORE[30:].tolist()})
    assert rowfeed.add_to_index(path, columns, "id", name="vector") == 350
    assert rowfeed.add_to_index(path, MORE[:0]) == 350
    assert ids_of(path, MORE) == [*range(300, 310), *range(1010, 1050)]


def test_a_given_id_may_repeat_but_a_default_one_may_not(path):
    rowfeed.add_to_index(path, MORE[:2], [5, 303])
    assert ids_of(path, np.stack([ROWS[5], MORE[0]])) == [5, 5]
    before = path.read_bytes()
    with pytest.raises(ValueError, match="the index has the id 303 already; pass ids"):
        rowfeed.add_to_index(path, MORE)
    with pytest.raises(IndexError, match=r"ids\[1\] is -1"):
        rowfeed.add_to_index(path, MORE[:2], [0, -1])
    with pytest.raises(ValueError, match="ids has 1 values, but there are 50 rows"):
        rowfeed.add_to_index(path, MORE, [0])
    assert path.read_bytes() == before


@pytest.mark.parametrize("spec", ["IDMap2,SQfp16", "IDMap2,L2norm,Flat", "L2norm,IDMap2,Flat"])
def test_faiss_still_finds_rows_by_id_in_an_idmap2(tmp_path, spec):
    path = saved(filled(spec, ROWS, ids=np.arange(300) + 7000), tmp_path)
    rowfeed.add_to_index(path, MORE, np.arange(50) - 100)
    theirs = faiss.read_index(str(path))
    for row, row_id in [(ROWS[3], 7003), (MORE[9], -91)]:
        expected = row / np.linalg.norm(row) if "L2norm" in spec else row
        np.testing.assert_allclose(theirs.reconstruct(row_id), expected, rtol=1e-3)


def test_an_open_index_keeps_the_old_rows_and_a_link_and_the_mode_stay(path):
    link = path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o640)
    old = rowfeed.Index.open(path)
    before = old.search(MORE, 3)
    rowfeed.add_to_index(link, MORE)
    np.testing.assert_array_equal(old.search(MORE, 3), before)
    assert [len(old), len(rowfeed.Index.open(path))] == [300, 350]
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_what_is_no_index_is_named_and_kept(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    with pytest.raises(ValueError, match=r"cannot open .*rows\.npy as an index"):
        rowfeed.add_to_index(tmp_path / "rows.npy", MORE)
    with pytest.raises(FileNotFoundError, match="absent"):
        rowfeed.add_to_index(tmp_path / "absent", MORE)
    assert os.listdir(tmp_path) == ["rows.npy"]


@pytest.mark.parametrize("stage", ["add", "write"])
def test_a_kill_leaves_the_old_file_and_the_next_add_clears_up(path, stage):
    code = """
        import os

        def die(progress):
            if progress.stage == sys.argv[2]:
                os.kill(os.getpid(), 9)

        rowfeed.add_to_index(sys.argv[1], np.ones((40, 8)), progress=die, block_rows=10)
    """
    before = path.read_bytes()
    with start_python(code, path, stage) as killed:
        assert killed.wait(60) == -signal.SIGKILL
    assert path.read_bytes() == before
    assert rowfeed.add_to_index(path, MORE) == 350
    assert os.listdir(path.parent) == ["index"]


def test_writers_that_race_lose_no_row(path):
    code = """
        import time

        print("ready")
        sys.stdin.readline()
        first = int(sys.argv[2])
        for row_id in range(first, first + 8):
            while True:
                try:
                    rowfeed.add_to_index(sys.argv[1], np.ones((1, 8)), [row_id])
                    break
                except OSError as error:
                    assert "another job is using" in str(error), error
                    time.sleep(0.001)
    """
    with start_python(code, path, 1000) as one, start_python(code, path, 1008) as other:
        assert [one.stdout.readline(), other.stdout.readline()] == ["ready\n"] * 2
        for writer in [one, other]:
            print(file=writer.stdin, flush=True)
        assert [writer.communicate(timeout=60)[1] for writer in [one, other]] == ["", ""]
    assert len(rowfeed.Index.open(path)) == 316
    assert ids_of(path, np.ones(8), k=16) == list(range(1000, 1016))
