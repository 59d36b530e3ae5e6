"""A wheel built from the checkout, in an environment with only what it asks for, and as much of
the source distribution as can be checked without compiling it."""

import json
import sys

import pytest
from outside import (
    PIP,
    ROOT,
    check_guide_with_extras,
    check_guide_without_extras,
    check_library,
    check_package,
    new_environment,
    pip_install,
    run,
)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def python(wheel):
    python = new_environment(wheel.parent)
    pip_install(python, wheel)
    return python


def test_the_main_job(python, tmp_path):
    check_package(python, tmp_path)


@pytest.mark.parametrize("check", [check_guide_without_extras, check_guide_with_extras])
def test_a_guide(check, wheel, tmp_path):
    """A guide adds packages, so each gets an environment of its own."""
    python = new_environment(tmp_path)
    pip_install(python, wheel)
    check(python, tmp_path)


def test_the_command(python, tmp_path):
    run(python, "-c", "import numpy; numpy.save('t.npy', [[0.0], [2.0], [9.0]])", cwd=tmp_path)
    line = "kmeans t.npy -k 2 -o c.npy --json"
    assert (
        json.loads(run(python.with_name("rowfeed"), *line.split(), cwd=tmp_path))["objective"] == 2
    )


def test_its_library_is_small_and_links_only_the_c_runtime(python, tmp_path):
    ask = "import rowfeed; print(rowfeed.get_library())"
    check_library(run(python, "-c", ask, cwd=tmp_path))


def test_a_type_checker_sees_its_hints(python, tmp_path):
    (tmp_path / "typed.py").write_text(
        "import rowfeed\n"
        "step: int = rowfeed.SequenceSampler([0]).step\n"
        "rowfeed.GroupSampler([0], batch_size='4')  # type: ignore[arg-type]\n"
    )
    # In strict mode, an ignore that hides nothing is an error.
    check = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "typed.py"]
    assert run(*check, cwd=tmp_path).startswith("Success")


def test_the_source_distribution_resolves_with_its_lock_file(tmp_path):
    """`make install` and CMake pass --locked, and the archive lacks a member of the workspace."""
    run("maturin", "sdist", "--out", tmp_path, cwd=ROOT)
    run("tar", "-xf", *tmp_path.glob("*.tar.gz"), "--strip-components=1", cwd=tmp_path)
    assert run("cargo", "tree", "--locked", "--depth=0", cwd=tmp_path).startswith("rowfeed v")
    assert (tmp_path / "install/install.sh").exists() and (tmp_path / "CMakeLists.txt").exists()
