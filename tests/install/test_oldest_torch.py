"""The package with the oldest PyTorch that the manual names, and the oldest NumPy it allows."""

import re

from outside import PIP, ROOT, consumer, lend, new_environment, run


def test_the_oldest_pytorch(tmp_path):
    page = (ROOT / "docs/install.md").read_text()
    (torch,) = re.findall(r"oldest that works is PyTorch (\d+\.\d+)", page)
    (numpy,) = re.findall(r'"numpy>=(1\.\d+)"', (ROOT / "pyproject.toml").read_text())
    python = new_environment(tmp_path)
    wanted = [f"torch=={torch}.0", f"numpy=={numpy}.*", "ml_dtypes", "cffi", "tqdm"]
    run(*PIP, "--python", python, "install", "--no-compile", "--only-binary=:all:", *wanted)
    lend(python, ["rowfeed"])
    assert run(python, "torch_job.py", cwd=consumer(tmp_path)).startswith(f"{torch}.0")
