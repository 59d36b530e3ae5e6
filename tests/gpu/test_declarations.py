"""The library's declarations of the driver and NCCL, against the headers that come with PyTorch.

The Rust compiler compares them with cudarc's, which are those of old releases. These headers are of
new ones. The few constants that cudarc lacks are compared here too.
"""

import re
import subprocess
from importlib.metadata import distributions

import driver as cuda
import pytest
from processes import run_python

pytestmark = pytest.mark.simulated

NCCL_SOURCE = "src/comm/nccl/library.rs"
# Every other type has the header's own name.
C_TYPES = {
    "c_char": "char",
    "c_void": "void",
    "i32": "int",
    "u8": "unsigned char",
    "u32": "unsigned",
    "usize": "size_t",
}


def installed(package, name):
    packages = [p for p in distributions() if p.name.startswith(package)]
    return next(file.locate() for p in packages for file in p.files if file.name == name)


def c_type(rust):
    if rust.startswith("*mut "):
        return c_type(rust.removeprefix("*mut ")) + "*"
    if rust.startswith("*const "):
        return c_type(rust.removeprefix("*const ")) + " const*"
    return C_TYPES.get(rust, rust)


def same_signatures(functions):
    """For each function, a C++ condition that the header gives it our signature."""
    conditions = []
    for name, (arguments, result) in functions.items():
        ours = f"{c_type(result)}({', '.join(map(c_type, arguments))})"
        conditions.append(f"std::is_same_v<decltype({name}), {ours}>")
    return conditions


def constant(source, name):
    return re.search(rf"const {name}: \w+ = (.*);", (cuda.ROOT / source).read_text())[1]


def assert_at_compile_time(preamble, conditions, *folders):
    lines = ["#include <cstddef>", "#include <type_traits>", *preamble]
    lines += [f"static_assert({condition});" for condition in conditions]
    includes = [f"-I{folder}" for folder in folders]
    command = ["c++", "-std=c++17", "-fsyntax-only", *includes, "-xc++", "-"]
    compiled = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr


def test_the_drivers_signatures_and_special_streams_agree_with_the_header():
    header = installed("nvidia-cuda-runtime", "cuda.h")
    text = header.read_text()
    functions = cuda.entry_points()
    assert len(functions) > 40
    for name in functions:
        # Under its bare name the driver keeps the first version of a call, with 32-bit sizes.
        assert not re.search(rf"#\s*define\s+{name}\s+(__CUDA_API_PT..\()?{name}_v\d", text), name
    for name in "CU_STREAM_LEGACY", "CU_STREAM_PER_THREAD":
        theirs = re.search(rf"#define {name}\s+\(\(CUstream\)(\w+)\)", text)[1]
        assert int(theirs, 0) == int(constant("src/cuda/stream.rs", name))
    preamble = ["#include <cuda.h>", "using Status = CUresult;"]
    conditions = [*same_signatures(functions), "sizeof(Status) == 4"]
    assert_at_compile_time(preamble, conditions, header.parent)


def test_nccls_signatures_constants_and_config_agree_with_the_header(tmp_path):
    functions = cuda.entry_points(NCCL_SOURCE)
    assert len(functions) > 15
    oldest = constant(NCCL_SOURCE, "OLDEST_VERSION").replace("_", "")
    conditions = [
        *same_signatures(functions),
        "sizeof(Status) == 4",
        f"NCCL_API_MAGIC == {constant(NCCL_SOURCE, 'NCCL_API_MAGIC')}",
        f"NCCL_CONFIG_UNDEF_INT == {constant(NCCL_SOURCE, 'NCCL_CONFIG_UNDEF_INT')}",
        f"ncclTimeout == {constant(NCCL_SOURCE, 'NCCL_TIMEOUT')}",
        f"NCCL_VERSION(2, 19, 0) == {oldest}",
        # The config grows at its end. The part that we fill must still lie where cudarc has it.
        "offsetof(ncclConfig_t, blocking) == 16",
        "offsetof(ncclConfig_t, netName) == 32",
        "offsetof(ncclConfig_t, splitShare) == 40",
    ]
    # NCCL takes only a stream's type from the CUDA toolkit, whose headers need its compiler's.
    (tmp_path / "cuda_runtime.h").write_text("using cudaStream_t = struct CUstream_st*;")
    (tmp_path / "cuda_fp16.h").touch()
    preamble = ["#include <nccl.h>", "using Status = ncclResult_t;"]
    include = installed("nvidia-nccl", "nccl.h").parent
    assert_at_compile_time(preamble, conditions, tmp_path, include)


def test_the_real_nccl_is_found_and_answers():
    """It makes an id without a GPU. It cannot start on the simulated driver, and has to say so."""
    code = """
        try:
            rowfeed.Communicator.from_nccl(8)
        except rowfeed.Error as error:
            print(error)
        ids = {rowfeed.Communicator.nccl_unique_id() for _ in range(2)}
        print(len(ids), sys.argv[1] in open("/proc/self/maps").read())
        try:
            rowfeed.Communicator.nccl(ids.pop(), 0, 1, timeout=20)
        except rowfeed.Error as error:
            print(error)
    """
    library = installed("nvidia-nccl", "libnccl.so.2").resolve()
    unloaded, made, refused = run_python(code, library, env={"NCCL_SOCKET_IFNAME": "lo"}).split(
        "\n"
    )
    assert unloaded.startswith("this process has not loaded NCCL") and made == "2 True"
    assert refused.startswith("NCCL failed while connecting: unhandled cuda error")
