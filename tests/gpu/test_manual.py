"""The manual's snippets run. Each page's are one program for each language, in an empty folder.

This is among the GPU tests because some snippets use one. tests/python/test_guides.py runs the
guides, and `make docs` checks the links.
"""

import os
import re
import sys
import textwrap
from pathlib import Path

import driver as cuda
import pytest
from native import INCLUDE, MPICXX, ROOT, build_and_run, run

pytestmark = pytest.mark.simulated

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_SNIPPETS = [page for page in PAGES if page.parent.name not in ("guides", "reference")]

# What a page takes the reader to have.
PYTHON = """
    import numpy as np, rowfeed
    rows = other_rows = np.random.default_rng(0).random((1000, 4), "float32")
    np.save("table.npy", rows)
"""
PYTHON_OF = {
    "assigner": "import faiss.contrib.clustering; k = 8",
    "kmeans": """
        np.save("embeddings.npy", np.random.default_rng(0).random((66_000, 4), "float32"))
        np.save("rows.npy", rows)
        rows_on_gpu = rowfeed.UnifiedTensor([rows], [0])
    """,
}
CPP = 'rowfeed::Tensor tensor = rowfeed::Tensor::open("table.npy");'
START_MPI = "MPI_Init(nullptr, nullptr); std::atexit([] { MPI_Finalize(); });"
CPP_OF = {
    "assigner": "const int64_t k = 2, d = 4; std::vector<float> centroids(8);",
    "kmeans": 'tensor = rowfeed::Tensor::open("embeddings.npy");',
    "partitioned": f"""
        {START_MPI}
        rowfeed::Communicator comm = rowfeed::from_mpi(MPI_COMM_WORLD);
        rowfeed::Store store(tensor); std::vector<int64_t> owners(1000), ids{{3, 5}};
        float room[8]; const rowfeed::Array out(room, {{2, 4}});
    """,
    "ranks": START_MPI,
}


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.M | re.S)
    return list(map(textwrap.dedent, found))


def run_python(page, folder, env):
    given = map(textwrap.dedent, [PYTHON, PYTHON_OF.get(page.stem, "")])
    (folder / "page.py").write_text("\n".join([*given, *blocks(page, "python")]))
    run([sys.executable, "page.py"], cwd=folder, env=env)


def run_cpp(page, folder, env):
    # Each block has a scope of its own, inside that of the one before.
    parts = [CPP, CPP_OF.get(page.stem, ""), *blocks(page, "cpp")]
    body = "".join("{\n" + part + "\n" for part in parts) + "}" * len(parts)
    mpi = (
        {"compiler": MPICXX, "launcher": [ROOT / "tests/mpirun", "-n", "1"]}
        if "MPI_" in body
        else {}
    )
    includes = [
        "#include <numeric>",
        "#include <rowfeed.hpp>",
        *["#include <rowfeed_mpi.h>"] * bool(mpi),
    ]
    includes += re.findall("^#include.*", body, re.M)
    body = re.sub("^#include.*", "", body, flags=re.M)
    (folder / "page.cpp").write_text("\n".join([*includes, f"int main() {body}"]))
    build_and_run(folder / "page.cpp", folder, "-std=c++11", f"-I{INCLUDE}", env=env, **mpi)


@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path):
    one_rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    env = os.environ | one_rank | {"GLOO_SOCKET_IFNAME": "lo"}
    assert str(cuda.SIMULATOR) in env["LD_LIBRARY_PATH"]
    run_python(page, tmp_path, env)
    if blocks(page, "cpp"):
        run_cpp(page, tmp_path, env)
    # The other pages' commands build and install rowfeed: see tests/install.
    for commands in blocks(page, "sh") if page.stem == "cli" else []:
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        alone = {name: value for name, value in env.items() if name not in one_rank}
        commands = re.sub("^mpirun", '"$0"', commands, flags=re.M)
        run(["bash", "-ec", commands, ROOT / "tests/mpirun"], cwd=tmp_path, env=alone)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_make_target_exists(page):
    text = page.read_text()
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    commands = "".join([*blocks(page, "sh"), *re.findall("`make [^`]*`", text)])
    assert set(re.findall(r"make ([a-z-]+)(?![\w/-])", commands)) <= set(targets)
