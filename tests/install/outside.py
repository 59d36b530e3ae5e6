"""Using rowfeed from outside the checkout, as its users do."""

import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from guides import blocks, run_guide
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
VERSION = re.search(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[1]
SUMS = "6\n303"  # what both of the consumer's jobs print
PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(*command, cwd=None, fails=False, **variables):
    """What a command prints, with the development tools on its path and no hint of the checkout."""
    hints = {"PYTHONPATH", "LD_LIBRARY_PATH", "MAKEFLAGS", "MAKELEVEL"}
    env = {name: value for name, value in os.environ.items() if name not in hints}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    env.update({name: str(value) for name, value in variables.items()})
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert (done.returncode != 0) == fails, done.stdout + done.stderr
    return (done.stderr if fails else done.stdout).strip()


def manual(language):
    """The code blocks of docs/install.md in that language."""
    page = (ROOT / "docs/install.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def consumer(folder):
    """A copy of the consumer, with a file for each of the manual's ways to get rowfeed in CMake."""
    source = Path(__file__).with_name("consumer")
    copy = shutil.copytree(source, folder / "a consumer", dirs_exist_ok=True)
    (block,) = manual("cmake")
    ways = block.replace("URL", '"${WHERE}"').replace("COMMIT", "main").split("\n\n")
    for name, way in zip(["find_package", "add_subdirectory", "fetch"], ways, strict=True):
        (copy / f"{name}.cmake").write_text(way + "\n")
    return copy


def configure(folder, fails=False, **settings):
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    return run("cmake", "-S", consumer(folder), "-B", folder / "its build", *defines, fails=fails)


def check_cmake_consumer(folder, variables=None, **settings):
    configure(folder, **settings)
    run("cmake", "--build", folder / "its build", **variables or {})
    assert run(folder / "its build/job") == SUMS
    assert run(folder / "its build/version") == VERSION


def new_environment(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder / "an environment")
    return folder / "an environment/bin/python"


def site_packages(python):
    return next(python.parents[1].glob("lib/python*/site-packages"))


def pip_install(python, source, **variables):
    """Installs rowfeed, and lends it what its metadata asks for."""
    options = ["--no-build-isolation", "--no-deps", "--no-index"]
    run(*PIP, "--python", python, "install", *options, source, cwd=python.parent, **variables)
    lend(python, requirements_of_rowfeed(python))


def requirements_of_rowfeed(python):
    """What the copy in that environment asks for, with and without its extras."""
    (metadata,) = site_packages(python).glob("rowfeed-*.dist-info")
    return importlib.metadata.PathDistribution(metadata).requires


def lend(python, requirements, extras=(), lent=None):
    """Links installed distributions into an environment, in place of downloading them.

    `extras` are those of the package that has these requirements.
    """
    packages = site_packages(python)
    lent = set() if lent is None else lent
    for requirement in map(Requirement, requirements):
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in ["", *extras]):
            continue
        if str(requirement) in lent:
            continue
        lent.add(str(requirement))
        distribution = importlib.metadata.distribution(requirement.name)
        assert distribution.version in requirement.specifier
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
        lend(python, distribution.requires or [], requirement.extras, lent)


def headers(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.h*")}


def check_package(python, folder):
    """The main job in Python and in C++, against the package's own files, and its command."""
    source = consumer(folder)
    assert run(python, "job.py", cwd=source) == SUMS
    ask = "import rowfeed as r; print(r.__version__, r.get_include(), r.get_library(), sep='\\n')"
    version, include, library = run(python, "-c", ask, cwd=source).splitlines()
    assert version == VERSION
    assert "float32" in run(python.with_name("rowfeed"), "info", "rows.npy", cwd=source)
    assert all(Path(path).is_relative_to(python.parents[1]) for path in (include, library))
    (source / "librowfeed.so.1").symlink_to(library)
    link = ["librowfeed.so.1", "-Wl,-rpath,$ORIGIN"]
    run("c++", "-std=c++11", "-I", include, "job.cpp", *link, "-o", "job", cwd=source)
    assert run(source / "job") == SUMS
    run("c++", "-I", include, "-include", "rowfeed_dlopen.hpp", "job.cpp", "-ldl", cwd=source)
    assert run(source / "a.out", LD_LIBRARY_PATH=source) == SUMS
    assert headers(Path(include)) == headers(ROOT / "include")
    assert (Path(include).parent / "py.typed").exists()


def follow_guide(name, python, folder):
    """Lends what the guide's `pip install` line asks for beside rowfeed, and runs the guide."""
    page = ROOT / "docs/guides" / name
    (line,) = (block.code for block in blocks(page) if block.code.startswith("pip install "))
    checkout, *others = shlex.split(line)[2:]
    extras = Requirement(checkout.replace(".", "rowfeed", 1)).extras
    lend(python, requirements_of_rowfeed(python), extras)
    lend(python, others)
    (folder / page.stem).mkdir()
    run_guide(page, folder / page.stem, python)


def check_guide_without_extras(python, folder):
    """A guide runs without PyArrow or PyTorch, and a Parquet file then asks for the extra."""
    follow_guide("cpp-trainer.md", python, folder)
    for absent in ["pyarrow", "torch"]:
        error = run(python, "-c", f"import {absent}", cwd=folder, fails=True)
        assert f"No module named '{absent}'" in error
    pq.write_table(pa.table({"embedding": [[0.0, 1.0]]}), folder / "rows.parquet")
    opening = "import rowfeed; rowfeed.FeatureStore('rows.parquet')"
    assert "rowfeed[arrow]" in run(python, "-c", opening, cwd=folder, fails=True)


def check_guide_with_extras(python, folder):
    """This guide gets PyArrow only through the `arrow` extra of the installed metadata."""
    follow_guide("corpus.md", python, folder)


def check_library(library):
    assert Path(library).stat().st_size < 10_000_000
    dynamic = run("readelf", "--dynamic", library, LC_ALL="C")
    needed = set(re.findall(r"Shared library: \[(.*?)\.so", dynamic))
    runtime = {"libc", "libm", "libdl", "libpthread", "librt", "libutil", "libgcc_s"}
    assert "libc" in needed
    assert not [name for name in needed - runtime if not name.startswith("ld-linux")]
    assert "soname: [librowfeed.so.1]" in dynamic
