"""mpi4py and the C++ example, under a real mpirun."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import rowfeed
from native import MPICXX, ROOT

PRELUDE = """
import os, signal, numpy as np, pytest, rowfeed
from mpi4py import MPI
world, from_mpi = MPI.COMM_WORLD, rowfeed.Communicator.from_mpi
"""


def mpirun(size, *command):
    launch = [ROOT / "tests/mpirun", "-n", size, *command]
    return subprocess.run(list(map(str, launch)), capture_output=True, text=True, timeout=150)


def run_ranks(size, code):
    # With mpi4py's launcher an exception on one rank ends them all.
    return mpirun(size, sys.executable, "-m", "mpi4py", "-c", PRELUDE + textwrap.dedent(code))


def test_mpi4py_gives_the_bytes_of_one_process_and_shares_errors():
    job = run_ranks(
        3,
        """
        import rowfeed._comm_mpi
        rows = np.random.RandomState(0).standard_normal((500, 9)).astype(np.float32)
        mine = np.split(rows, [4, 4])[world.rank].copy()
        alone = rowfeed.kmeans(rows, 20, iterations=4).centroids
        # Our own message, which is pending all along, must meet none of the library's.
        ours = world.isend("ours", (world.rank + 1) % 3, tag=0)
        for piece in (rowfeed._comm_mpi.PIECE_BYTES, 4096):
            rowfeed._comm_mpi.PIECE_BYTES = piece
            for timeout in (None, 60):
                comm = from_mpi(world, timeout)
                for length in (0, 1, 100_003):
                    comm.check(length)
                with pytest.raises(TypeError, match="k is 'x'"):
                    rowfeed.kmeans(mine, "x" if comm.rank == 2 else 20, comm=comm)
                ranks = rowfeed.kmeans(mine, 20, iterations=4, comm=comm).centroids
                assert ranks.tobytes() == alone.tobytes()
        assert world.recv(tag=0) == "ours"
        ours.wait()

        pair = from_mpi(world.Split(world.rank > 0))
        assert rowfeed.sync_random_seed(world.rank, comm=pair) == min(world.rank, 1)
        for given, timeout, kind in [("world", 1, TypeError), (world, 0, ValueError)]:
            with pytest.raises(kind, match="must be"):
                from_mpi(given, timeout)
        MPI.Finalize()
        with pytest.raises(ConnectionError, match="MPI is finalized"):
            comm.check()
        os.write(1, b"+")
        """,
    )
    assert (job.returncode, job.stdout) == (0, "+++"), job.stderr


def test_a_stopped_rank_times_the_others_out_and_is_named():
    job = run_ranks(
        3,
        """
        world.Barrier()
        pair = world.Split(world.rank == 1)
        comm = from_mpi(world, timeout=600 if world.rank == 2 else 3)
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(TimeoutError, match="rank 1 did not arrive"):
            comm.check()
        with pytest.raises(ConnectionError, match="is broken"):
            comm.check()
        pair.Barrier()
        world.Abort(42)
        """,
    )
    assert job.returncode == 42, job.stderr


def test_ctrl_c_ends_the_wait_for_a_rank_that_never_comes():
    job = run_ranks(
        2,
        """
        import threading
        comm = from_mpi(world)
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            comm.check()
        world.Abort(42 if comm.broken else 1)
        """,
    )
    assert job.returncode == 42, job.stderr


def test_the_header_compiles_without_exceptions(tmp_path):
    source = """
        #include <rowfeed_mpi.h>
        int make(rowfeed_comm** comm) { return rowfeed_comm_from_mpi(MPI_COMM_WORLD, 1, comm); }
    """
    flags = "-fno-exceptions", "-fsyntax-only", "-DOMPI_SKIP_MPICXX", f"-I{ROOT}/include"
    (tmp_path / "plain.cpp").write_text(source)
    subprocess.run([MPICXX, *flags, tmp_path / "plain.cpp"], check=True)


def test_a_killed_rank_ends_the_job():
    job = run_ranks(
        2,
        """
        comm = from_mpi(world)
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.check()
        """,
    )
    assert job.returncode == 128 + 9 and "rank 1" in job.stdout + job.stderr


@pytest.fixture(scope="module")
def example():
    program = "target/cpp/kmeans_mpi"
    env = {**os.environ, "PATH": f"{MPICXX.parent}:{os.environ['PATH']}"}
    subprocess.run(["make", "--silent", program], cwd=ROOT, env=env, check=True)
    return ROOT / program


def test_the_example_prints_the_same_on_any_number_of_ranks(example):
    one, three = (mpirun(size, example).stdout.splitlines() for size in (1, 3))
    assert one[:-1] == three[:-1] and one[-2].startswith("centroids: ")
    assert three[-1].startswith("rank 0 of 3: 33333 labels")


def test_the_example_clusters_files_as_python_does_and_names_a_missing_one(example, tmp_path):
    rows = np.random.RandomState(0).standard_normal((300, 5)).astype(np.float32)
    paths = [tmp_path / f"{i}.npy" for i in range(3)]
    for path, shard in zip(paths, np.split(rows, [10, 200]), strict=True):
        np.save(path, shard)
    fingerprint = 0
    for byte in rowfeed.kmeans(rows, 12, iterations=10).centroids.tobytes():
        fingerprint = (fingerprint * 1000003 + byte) % 2**64
    for size in (2, 4):
        assert f"centroids: {fingerprint:016x}" in mpirun(size, example, 12, *paths).stdout
    job = mpirun(2, example, 12, paths[0], tmp_path / "absent.npy")
    assert job.returncode == 1 and "error: rank 1: " in job.stderr and "absent.npy" in job.stderr


def test_a_partitioned_store_exchanges_over_mpi():
    job = run_ranks(
        3,
        """
        rows, owners = np.arange(60_000.0).reshape(-1, 3), np.arange(20_000) % 3
        mine = np.flatnonzero(owners == world.rank)
        tables = {"x": (rowfeed.FeatureStore(rows[mine], ids=mine), owners)}
        with rowfeed.PartitionedStore(tables, from_mpi(world, 60), map_same_host=False) as parts:
            with pytest.raises(IndexError, match="rank 1.* is 20000"):
                parts.exchange({"x": [20_000 if world.rank == 1 else 0]})
            for count in (5, 30_000):
                ids = np.random.default_rng(world.rank).integers(0, 20_000, count * world.rank)
                assert np.array_equal(parts.exchange({"x": ids})["x"], rows[ids])
        """,
    )
    assert job.returncode == 0, job.stderr
