"""Builds from other copies of the source. Each compiles the crate, so they take minutes."""

import json
import re
import shutil

import pytest
from outside import (
    ROOT,
    check_cmake_consumer,
    check_guide_with_extras,
    check_guide_without_extras,
    check_package,
    lend,
    new_environment,
    pip_install,
    run,
)

# One folder, so that dependencies compile once, and unoptimised.
CARGO = {"CARGO_TARGET_DIR": ROOT / "target/packaging", "CARGO_PROFILE_RELEASE_OPT_LEVEL": 0}


@pytest.fixture(autouse=True)
def the_crate_is_not_built():
    """Cargo would take one copy's build for another's, and so miss a file that the copy lacks."""
    run("cargo", "clean", "--release", "-p", "rowfeed", cwd=ROOT, **CARGO)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that git would have after committing the checkout as it is."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listed.split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in [["init", "-b", "main"], ["add", "-A"], ["commit", "-m", "Copy the checkout"]]:
        run(*git, *command, cwd=folder)
    return folder


def check_pip_install(source, folder):
    python = new_environment(folder)
    requires = re.search(r"^requires = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    lend(python, json.loads(requires[1]))
    pip_install(python, source, **CARGO)
    check_package(python, folder)
    check_guide_without_extras(python, folder)
    check_guide_with_extras(python, folder)


def test_the_source_distribution(tmp_path):
    run("maturin", "sdist", "--out", tmp_path, cwd=ROOT)
    (sdist,) = tmp_path.glob("*.tar.gz")
    check_pip_install(sdist, tmp_path)


def test_pip_install_from_git(repository, tmp_path):
    check_pip_install(f"git+{repository.as_uri()}", tmp_path)


def test_fetch_content_from_git(repository, tmp_path):
    target = CARGO["CARGO_TARGET_DIR"]
    check_cmake_consumer(
        tmp_path, CARGO, HOW="git", WHERE=repository, ROWFEED_CARGO_TARGET_DIR=target
    )
