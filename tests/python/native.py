"""Building C and C++ programs against the library that the Python package has loaded."""

import subprocess
from pathlib import Path

import rowfeed

ROOT = Path(__file__).parents[2]
INCLUDE = ROOT / "include"
MPICXX = ROOT / ".venv/bin/mpicxx"  # of the Open MPI that tests/mpirun starts


def run(command, **options):
    """What a command prints. It must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=170, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_and_run(source, folder, *flags, compiler=None, launcher=(), env=None):
    """What the program prints, when run in `folder`."""
    (folder / "librowfeed.so.1").symlink_to(rowfeed.get_library())
    compiler = compiler or ("cc" if source.suffix == ".c" else "c++")
    link = f"-L{folder}", "-l:librowfeed.so.1", "-Wl,-rpath,$ORIGIN"
    run([compiler, *flags, source, "-o", folder / "program", *link])
    return run([*launcher, folder / "program"], cwd=folder, env=env)
