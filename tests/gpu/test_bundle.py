"""The bundle's runner, on the simulated driver."""

import subprocess
import sys

import driver as cuda
import pytest

pytestmark = pytest.mark.simulated


def run_bundle(logs, *arguments):
    script = cuda.ROOT / "tests/gpu/bundle/run.py"
    command = [sys.executable, script, "--rehearse", cuda.SIMULATOR, "--logs", logs, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == (logs / "summary.md").read_text(), done.stderr
    return done.returncode, done.stdout


def test_a_hang_and_a_fault_are_named_and_the_next_file_runs(tmp_path):
    status, table = run_bundle(tmp_path, "planted_hang", "planted_fault", "test_one_rank")
    rows = [row.split(" | ") for row in table.splitlines() if row.startswith(("| pl", "| te"))]
    assert (status, [row[1] for row in rows]) == (0, ["TIMED OUT", "FAILED", "ok"]), table
    assert "::test_a_planted_hang, at planted.py line" in table
    assert "::test_a_planted_fault: Failed: CUDA error 700" in table
    assert "the_file_stops" not in table
    assert " skipped: it needs the simulated driver's controls" in table
    assert "in test_a_planted_hang\n" in (tmp_path / "planted.log").read_text()


def test_parts_past_the_limit_of_the_whole_run_are_named(tmp_path):
    status, table = run_bundle(tmp_path, "--seconds=0", "test_smoke")
    assert status == 1 and "| test_smoke | OUT OF TIME |" in table
