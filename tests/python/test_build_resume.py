"""The work folder: callbacks, signals and two jobs. src/index/tests has its other tests."""

import os
import signal
import time
from pathlib import Path

import faiss
import numpy as np
import pytest
import rowfeed
import torch
from builds import Reader, built, clustered, load, written
from processes import in_child, start_python

ROWS, SPEC = clustered(600, 8), "OPQ2,IVF6_HNSW4,PQ4x4"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return built(tmp_path_factory.mktemp("expected"), ROWS, SPEC)


def run(folder, reader=None, *, spec=SPEC, add=None, **options):
    builder = rowfeed.IndexBuilder(spec, 8, folder, **{"block_rows": 200, **options})
    builder.train(ROWS)
    builder.add(600, reader or Reader(ROWS), **(add or {}))
    return written(builder, folder / "index")


def test_a_cancelled_write_leaves_the_old_index(tmp_path):
    (tmp_path / "index").write_text("old")
    with pytest.raises(rowfeed.Error, match="cancelled"):
        run(tmp_path, progress=lambda progress: progress.stage != "write")
    assert (tmp_path / "index").read_text() == "old"


def test_an_exception_comes_through_and_another_job_adds_without_training(tmp_path, expected):
    with pytest.raises(ZeroDivisionError, match="the model broke"):
        run(tmp_path, Reader(ROWS, fail_at=400))
    builder, reader = rowfeed.IndexBuilder(SPEC, 8, tmp_path, block_rows=200), Reader(ROWS)
    builder.add(600, reader)
    assert (written(builder, tmp_path / "index"), reader.starts) == (expected, [400])


def test_ctrl_c_stops_a_build_and_leaves_nothing(tmp_path):
    code = """
        rows = np.random.default_rng(0).random((70_000, 64), np.float32)
        print("begun")
        rowfeed.build_index(rows, "OPQ32,IVF1024,PQ32", sys.argv[1])
    """
    with start_python(code, tmp_path / "index") as program:
        program.stdout.readline()
        while not os.listdir(tmp_path):
            time.sleep(0.01)
        program.send_signal(signal.SIGINT)
        assert program.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
    assert os.listdir(tmp_path) == []


NUDGED = ROWS.copy()
NUDGED[599, 7] = np.nextafter(NUDGED[599, 7], np.float32(99))


def test_another_fingerprint_is_refused(tmp_path):
    run(tmp_path, spec="Flat")
    with pytest.raises(ValueError, match='the added rows was none and is now "v2"'):
        run(tmp_path, spec="Flat", add={"fingerprint": "v2"})


def test_another_table_or_starting_index_is_refused(tmp_path):
    built(tmp_path, ROWS, "IVF6,Flat")

    def append(rows):
        builder = rowfeed.IndexBuilder.open(tmp_path / "built.faiss", tmp_path)
        builder.add(rows)
        return builder

    builder = append(ROWS)
    with pytest.raises(ValueError, match="the fingerprint of the added rows was"):
        append(NUDGED)
    whole = written(builder, tmp_path / "built.faiss")
    assert written(append(ROWS), tmp_path / "built.faiss") == whole
    with pytest.raises(ValueError, match="the fingerprint of the added rows was"):
        append(NUDGED)
    built(tmp_path, NUDGED, "IVF6,Flat")
    with pytest.raises(ValueError, match="the index that it starts from was"):
        append(ROWS)


@pytest.mark.parametrize("spec", ["Flat", "IVF6,Flat"])
def test_a_job_that_replaces_its_starting_index_adds_no_row_twice(tmp_path, spec):
    path, many = tmp_path / "built.faiss", clustered(20_000, 8)

    def job(folder, first, second):
        builder = rowfeed.IndexBuilder.open(path, tmp_path / folder, block_rows=200)
        builder.add(many)
        builder.add(400, first)
        builder.write(path)
        builder.add(600, second)
        assert builder.count() == 21_600
        return written(builder, path)

    built(tmp_path, ROWS, spec)
    expected = job("once", Reader(ROWS), Reader(ROWS))
    built(tmp_path, ROWS, spec)
    with pytest.raises(ZeroDivisionError):
        job("twice", Reader(ROWS), Reader(ROWS, fail_at=400))
    assert job("twice", Reader(ROWS, fail_at=0), reader := Reader(ROWS)) == expected
    assert reader.starts == [400]
    assert job("twice", Reader(ROWS, fail_at=0), Reader(ROWS, fail_at=0)) == expected
    with pytest.raises(ValueError, match="read_block now gives other rows"):
        job("twice", Reader(-ROWS), pytest.fail)
    for spot_check in tmp_path.glob("twice/*/spot-check-*"):
        spot_check.unlink()
    with pytest.raises(ValueError, match=r"already holds add 2 .* nothing tells"):
        job("twice", pytest.fail, pytest.fail)
    assert path.read_bytes() == expected


def test_blocks_with_and_without_ids_are_not_mixed(tmp_path):
    def with_ids(start, stop):
        return ROWS[start:stop], np.arange(start, stop) + 1000

    with pytest.raises(ZeroDivisionError):
        run(tmp_path, Reader(ROWS, fail_at=400), spec="Flat")
    with pytest.raises(ValueError, match="gives for row 0 was none and is now 1000"):
        run(tmp_path, with_ids, spec="Flat")
    with pytest.raises(ValueError, match=r"ids for rows 400..600, but none for rows 0..200"):
        run(tmp_path, lambda a, b: with_ids(a, b) if a == 400 else ROWS[a:b], spec="Flat")
    assert run(tmp_path, spec="Flat") == built(tmp_path, ROWS, "Flat")


def interrupted(folder, rows, **options):
    with pytest.raises(ZeroDivisionError):
        run(folder, Reader(rows, fail_at=400), spec="Flat", **options)


@pytest.mark.parametrize("rows", [ROWS, np.ones_like(ROWS) / 3], ids=["varied", "all alike"])
def test_it_allows_for_a_models_rounding(tmp_path, rows):
    layers = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0)) / 3

    def embed(dtype):
        values = torch.tensor(rows, dtype=dtype)
        for layer in layers.to(dtype):
            values = values + torch.tanh(values @ layer)
        return values.float().numpy()

    exact, rounded = embed(torch.float32), embed(torch.bfloat16)
    interrupted(tmp_path, exact)
    resumed = run(tmp_path, Reader(rounded), spec="Flat")
    assert resumed == built(tmp_path, np.vstack([exact[:400], rounded[400:]]), "Flat")
    assert abs(exact - rounded).max() > 1e-3


def test_it_asks_for_few_rows_and_takes_a_whole_block_too(tmp_path):
    interrupted(tmp_path, ROWS, block_rows=10)
    expected = run(tmp_path, reader := Reader(ROWS), spec="Flat", block_rows=10)
    assert (reader.checked, reader.starts[0]) == ([0, 60, 120, 180, 240, 300, 360, 390], 400)
    assert run(tmp_path, lambda a, _: ROWS[a : a + 10], spec="Flat", block_rows=10) == expected


def test_a_second_job_is_refused_while_the_first_goes_on(tmp_path, expected):
    def read_block(start, stop):
        for second in (lambda: run(tmp_path), lambda: in_child(run, tmp_path)):
            with pytest.raises(OSError, match="another job is using"):
                second()
        return ROWS[start:stop]

    assert run(tmp_path, read_block) == expected
    with pytest.raises(OSError, match="another job is using"):
        built(tmp_path, ROWS, SPEC, progress=lambda _: built(tmp_path, ROWS, "Flat"))


def test_a_worker_that_outlives_a_killed_job_does_not_keep_its_folder(tmp_path):
    code = """
        import os
        def read_block(start, stop):
            if os.fork():
                os.kill(os.getpid(), 9)
            sys.stdin.read()
            os._exit(0)
        rowfeed.IndexBuilder("Flat", 8, sys.argv[1]).add(600, read_block)
    """
    with start_python(code, tmp_path) as job:
        assert job.wait(60) == -9
        assert run(tmp_path, spec="Flat") == built(tmp_path, ROWS, "Flat")


def fixture_build(folder, reader):
    """tests/data/index-build-v1 is what this left when `reader` raised at row 200."""
    builder = rowfeed.IndexBuilder("OPQ1_2,IVF3_HNSW2,PQ2x2", 3, folder, block_rows=100)
    builder.train(reader.rows)
    builder.add(300, reader, fingerprint="squares")
    return written(builder, folder / "index")


SQUARES = (np.arange(900) ** 2 % 251).reshape(300, 3).astype(np.uint8)


def test_an_index_file_of_the_first_release_opens_and_is_what_a_build_still_writes(tmp_path):
    path = Path(__file__).parents[1] / "data/first.index"
    now = load(fixture_build(tmp_path, Reader(SQUARES)))
    faiss.extract_index_ivf(now).nprobe = 1  # that release chose none
    assert faiss.serialize_index(now).tobytes() == path.read_bytes()
    theirs, queries = faiss.read_index(str(path)), SQUARES[:20].astype(np.float32)
    found = rowfeed.Index.open(path).search(queries, 3)[0]
    np.testing.assert_allclose(found, theirs.search(queries, 3)[0], rtol=1e-3, atol=0.1)
