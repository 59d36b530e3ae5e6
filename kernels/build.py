"""Compiles each CUDA source to the PTX that is committed beside it.

    python kernels/build.py            write the PTX
    python kernels/build.py --check    fail if it is stale, does not assemble, or uses local memory

Neither needs a GPU or a CUDA toolkit: the compilers come from NVIDIA's wheels.
"""

import argparse
import ctypes
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEST_KERNELS = ROOT / "tests/cuda_sim/kernels"
FOLDERS = [ROOT / "kernels", TEST_KERNELS]
# An old NVRTC writes PTX that old drivers load; a new ptxas knows the new GPUs.
NVRTC = "nvidia-cuda-nvrtc-cu12==12.0.140"
PTXAS = "nvidia-cuda-nvcc==13.0.88"
# Without --fmad=false the compiler may fuse a * b + c, and results would differ from the CPU's.
OPTIONS = ["--gpu-architecture=compute_75", "--fmad=false", "--std=c++17"]
ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_100"]


class BuildError(Exception):
    """A source does not compile, or its PTX fails a check."""


def wheel(requirement: str) -> Path:
    """Returns a folder that holds the wheel, apart from the CUDA libraries that PyTorch uses."""
    folder = ROOT / "target/cuda-tools" / requirement.replace("==", "-")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, "wheel")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", staged, requirement], check=True)
            staged.rename(folder)
    return folder


def compile_to_ptx(source: Path) -> bytes:
    """Returns the PTX of a source, which may include the .cuh files beside it."""
    libraries = wheel(NVRTC) / "nvidia/cuda_nvrtc/lib"
    # NVRTC opens its builtins by name, and finds them only if they are loaded already.
    ctypes.CDLL(str(libraries / "libnvrtc-builtins.so.12.0"))
    nvrtc = ctypes.CDLL(str(libraries / "libnvrtc.so.12"))
    program = ctypes.c_void_p()

    def strings(values: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
        return (ctypes.c_char_p * len(values))(*values)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    # Files are passed by bare name, so that the checkout's path cannot reach the output.
    headers = sorted(source.parent.glob("*.cuh"))
    status = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program),
        source.read_bytes(),
        source.name.encode(),
        len(headers),
        strings([header.read_bytes() for header in headers]),
        strings([header.name.encode() for header in headers]),
    )
    if status != 0:
        raise BuildError(f"NVRTC refused it with status {status}")
    try:
        options = strings([option.encode() for option in OPTIONS])
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").decode().strip()
        if status != 0 or log:
            raise BuildError(f"does not compile cleanly:\n{log}")
        return fetch("PTX").rstrip() + b"\n"
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def assemble(ptx: Path, architecture: str) -> int:
    """Returns the most registers that a kernel of the file uses on this architecture."""
    ptxas = wheel(PTXAS) / "nvidia/cu13/bin/ptxas"
    flags = [f"--gpu-name={architecture}", "--verbose", "--warn-on-spills", "--warning-as-error"]
    # The simulated driver's own kernels use local memory on purpose.
    if ptx.resolve().parent != TEST_KERNELS:
        flags.append("--warn-on-local-memory-usage")
    with tempfile.NamedTemporaryFile() as cubin:
        done = subprocess.run(
            [ptxas, *flags, "-o", cubin.name, ptx], capture_output=True, text=True
        )
    if done.returncode != 0:
        raise BuildError(f"fails for {architecture}:\n{done.stderr.strip()}")
    return max(map(int, re.findall(r"Used (\d+) registers", done.stderr)), default=0)


def check(source: Path) -> str:
    """Checks the PTX beside a source, and returns its register counts as text."""
    ptx = source.with_suffix(".ptx")
    if not ptx.exists() or ptx.read_bytes() != compile_to_ptx(source):
        raise BuildError(f"{ptx.name} is stale: run kernels/build.py and commit the result")
    return "registers " + ", ".join(f"{name} {assemble(ptx, name)}" for name in ARCHITECTURES)


def write(source: Path) -> str:
    """Writes the PTX beside a source. An unchanged file keeps its date, to spare a rebuild."""
    ptx = source.with_suffix(".ptx")
    text = compile_to_ptx(source)
    if ptx.exists() and ptx.read_bytes() == text:
        return "unchanged"
    ptx.write_bytes(text)
    return "written"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--check", action="store_true", help="check the PTX, and write nothing")
    parser.add_argument("sources", nargs="*", type=Path, help=".cu files (default: all)")
    arguments = parser.parse_args()
    sources = arguments.sources or sorted(
        # PTX whose source is gone must fail too.
        {file.with_suffix(".cu") for folder in FOLDERS for file in folder.glob("*.ptx")}
        | {file for folder in FOLDERS for file in folder.glob("*.cu")}
    )
    failed = False
    for source in sources:
        try:
            print(f"{source.name}: {check(source) if arguments.check else write(source)}")
        except (BuildError, OSError) as error:
            print(f"{source.name}: {error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
