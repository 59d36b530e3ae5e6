"""The command line under torchrun and mpirun."""

import argparse
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import rowfeed
from commands import ALONE, finish, mpirun, refusal, report, start, torchrun
from rowfeed._cli import parser
from tables import assert_same
from torch.distributed.run import get_args_parser

TABLE = np.random.RandomState(0).standard_normal((101, 8)).astype(np.float32)

on_both = pytest.mark.parametrize(
    "on",
    [pytest.param(mpirun(3), id="mpi"), pytest.param(torchrun(2), id="torch")],
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("t.npy", TABLE)


@on_both
def test_kmeans_gives_the_bytes_of_one_process_and_one_report(on):
    weights = np.arange(101.0)
    np.save("w.npy", weights)
    found = report("kmeans t.npy -k 5 -o c.npy --labels l.npy --weights w.npy", on=on)
    expected = rowfeed.kmeans(TABLE, 5, weights=weights)
    assert_same(np.load("c.npy"), expected.centroids)
    assert_same(np.load("l.npy"), expected.labels)
    assert found["ranks"] > 1 and found["objective"] == expected.stats[-1].objective


@on_both
def test_a_failure_on_the_last_rank_is_one_line(on):
    np.save("bad.npy", np.vstack([TABLE, np.full((1, 8), np.nan, "f4")]))
    assert "is NaN" in refusal("kmeans bad.npy -k 5 -o c.npy", on=on)
    assert not os.path.exists("c.npy")


def test_failures_before_the_work_are_one_line():
    assert "required" in refusal("kmeans t.npy", on=mpirun(2))
    assert "cannot write" in refusal("kmeans t.npy -k 5 -o missing/c.npy", on=mpirun(2))
    np.save("short.npy", TABLE[:9])
    for table, message in [("lost.npy", "rank 1: cannot open"), ("short.npy", "rank 1 reads 9")]:
        second = f": -n 1 {' '.join(ALONE)} kmeans {table} -k 5 -o c.npy"
        assert message in refusal(f"kmeans t.npy -k 5 -o c.npy {second}", on=mpirun(1))


def test_ranks_without_rows_and_commands_for_one_process():
    np.save("two.npy", TABLE[:2])
    report("kmeans two.npy -k 2 -o c.npy --labels l.npy", on=mpirun(3))
    assert_same(np.load("c.npy")[np.load("l.npy")], TABLE[:2])
    assert report("partition t.npy --partitions 2 -o out", on=mpirun(2))["owned_rows"] == [50, 51]
    assert finish(start("--version", on=mpirun(2)))[1] == f"rowfeed {rowfeed.__version__}\n"


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGSTOP, "after 5 s"), (signal.SIGINT, "nterrupt")]
)
def test_a_rank_that_is_stopped_or_interrupted_ends_the_job(number, message):
    named = ["sh", "-c", 'echo $$ > pid-$OMPI_COMM_WORLD_RANK; exec "$@"', "sh"]
    line = "kmeans t.npy -k 9 --restarts 1000000000 -o c.npy --checkpoint saved --timeout 5"
    job = start(line, on=[*mpirun(2)[:3], *named, *ALONE])
    while not os.path.exists("saved") and job.poll() is None:
        time.sleep(0.02)
    os.kill(int(Path("pid-1").read_text()), number)
    status, _, errors = finish(job)
    (line,) = [line for line in errors.splitlines() if line.startswith("rowfeed: ")]
    assert status != 0 and message in line


def test_a_launchers_variables_in_a_plain_shell_are_ignored():
    assert report("kmeans t.npy -k 2 -o c.npy", env={"RANK": "1", "WORLD_SIZE": "2"})["ranks"] == 1


def flags_of(command):
    for action in command._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from flags_of(inner)


def test_torchrun_takes_no_flag_for_an_abbreviation_of_its_own():
    flags = sorted(set(flags_of(parser())))
    assert len(flags) > 20
    theirs = get_args_parser()
    assert theirs.parse_args(["-m", "rowfeed", *flags]).training_script_args == flags
    # Whether an ambiguous one is refused depends on the release of Python.
    for flag in flags:
        assert sum(name.startswith(flag) for name in theirs._option_string_actions) < 2, flag
