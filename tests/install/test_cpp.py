"""`make install`, and each way in which a C or C++ project gets the library."""

import shlex

import pytest
from outside import (
    ROOT,
    SUMS,
    VERSION,
    check_cmake_consumer,
    check_library,
    configure,
    consumer,
    headers,
    manual,
    run,
)


def install(*settings, **options):
    return run("make", "install", *settings, cwd=ROOT, **options)


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """A prefix that is no longer where it was installed."""
    folder = tmp_path_factory.mktemp("prefixes")
    install(f"PREFIX={folder}/first place")
    return (folder / "first place").rename(folder / "second place")


def test_find_package(moved, tmp_path):
    check_cmake_consumer(tmp_path, HOW="find_package", CMAKE_PREFIX_PATH=moved, WANTED=VERSION)
    for wanted in [f"{VERSION};EXACT", "0.0.1", "0.1...99"]:
        configure(tmp_path, WANTED=wanted)
    for wanted in ["99", "0.0.1;EXACT", f"0.0.1...<{VERSION}"]:
        assert f"version: {VERSION}" in configure(tmp_path, fails=True, WANTED=wanted)


def check_pkg_config(libdir, folder):
    def ask(*options):
        return run("pkg-config", *options, "rowfeed", PKG_CONFIG_PATH=libdir / "pkgconfig")

    source = consumer(folder)
    run("c++", "job.cpp", *shlex.split(ask("--cflags", "--libs")), "-o", "job", cwd=source)
    assert run(source / "job", LD_LIBRARY_PATH=libdir) == SUMS
    assert ask("--modversion") == VERSION


def test_pkg_config(moved, tmp_path):
    check_pkg_config(moved / "lib", tmp_path)


def test_the_manuals_commands(tmp_path):
    installing, compiling = manual("sh")
    # Cargo would not find its files under another home, so it is left off the path.
    run("sh", "-ec", installing, cwd=ROOT, HOME=tmp_path, PATH="/usr/bin:/bin")
    source = consumer(tmp_path)
    run("sh", "-ec", compiling, cwd=source, HOME=tmp_path)
    assert run(source / "a.out") == SUMS
    assert str(tmp_path / ".local") in run("ldd", source / "a.out")


def test_the_library_is_small_and_links_only_the_c_runtime(moved, tmp_path):
    check_library(moved / "lib/librowfeed.so")


def test_a_distributions_layout_under_destdir(tmp_path):
    for _ in range(2):
        install(f"DESTDIR={tmp_path}/a stage", "PREFIX=/opt/feed", "LIBDIR=lib/a-triplet/")
    libdir = tmp_path / "a stage/opt/feed/lib/a-triplet"
    check_pkg_config(libdir, tmp_path)
    check_cmake_consumer(tmp_path, HOW="find_package", rowfeed_DIR=libdir / "cmake/rowfeed")


def test_a_prefix_is_only_a_path(tmp_path):
    name = """it's "$HOME" $(words a) `b` & c|d;#%\\"""
    install(f"PREFIX=~/{name}", HOME=tmp_path, PATH="/usr/bin:/bin")  # as under sudo
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert headers(tmp_path / name / "include") == headers(ROOT / "include")


@pytest.mark.parametrize("setting", ["PREFIX=", "LIBDIR=/usr/lib", "LIBDIR=../lib", "LIBDIR="])
def test_a_bad_setting_is_named_and_installs_nothing(setting, tmp_path):
    assert f"{setting.split('=')[0]} is" in install(f"DESTDIR={tmp_path}", setting, fails=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("how", ["add_subdirectory", "FetchContent"])
def test_building_it_inside_another_project(how, tmp_path):
    # In the checkout's own target folder Cargo has nothing left to do.
    check_cmake_consumer(tmp_path, HOW=how, WHERE=ROOT, ROWFEED_CARGO_TARGET_DIR=ROOT / "target")
