"""Checkpoints: a fit that is killed and resumed gives the bytes of one that is not."""

import os
import signal
import time

import numpy as np
import pytest
import rowfeed
from processes import start_python

ROWS = ((np.arange(9000 * 3) ** 2 * 7919 % 10007).reshape(-1, 3) / 64).astype(np.float32)


def essence(result):
    stats = [(s.restart, s.iteration, s.objective, s.imbalance, s.splits) for s in result.stats]
    return result.centroids.tobytes(), stats, result.ending


def fit(rows=ROWS, **options):
    """The result, and how many iterations the call made."""
    heard = []
    return essence(rowfeed.kmeans(rows, progress=heard.append, **options)), len(heard)


def test_kill_9_at_any_moment_loses_at_most_an_iteration(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    options = {"k": 300, "iterations": 5, "restarts": 12}
    code = f"""
    def report(stats):
        print(stats)
        sys.stdin.read(1)  # so that it cannot finish before it is killed

    rowfeed.kmeans(sys.argv[1], checkpoint=sys.argv[2], progress=report, **{options})
    """
    expected, total = fit(**options)
    reported = 0
    for delay in (0, 0.0003, 0.001, 0.003, 0.01):
        with start_python(code, tmp_path / "rows.npy", tmp_path / "fit") as program:
            assert program.stdout.readline()
            print("go on", file=program.stdin, flush=True)
            time.sleep(delay)
            program.kill()
            reported += 1 + len(program.stdout.readlines())
        assert program.returncode == -signal.SIGKILL
    result, left = fit(checkpoint=tmp_path / "fit", **options)
    assert result == expected and 0 < left <= total - reported


def test_a_path_that_cannot_be_written_fails_before_any_iteration(tmp_path):
    for path in (tmp_path / "missing" / "fit", tmp_path):
        with pytest.raises(OSError, match=str(tmp_path)):
            rowfeed.kmeans(ROWS, 4, checkpoint=path, progress=pytest.fail)
    assert os.listdir(tmp_path) == []
