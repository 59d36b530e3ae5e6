"""The library's own declarations of the driver, against the cuda.h that comes with PyTorch."""

import re
import subprocess
from importlib.metadata import distributions

import driver as cuda
import pytest

pytestmark = pytest.mark.simulated

SIZES = {"u8": 1, "i32": 4, "u32": 4, "IpcHandle": 64}
PREFIXES = {
    "driver.rs": ["CUDA_ERROR_"],
    "gpu.rs": ["CU_DEVICE_ATTRIBUTE_", "CU_STREAM_"],
    "kernel.rs": ["CU_"],
    "stream.rs": ["CU_"],
}
OTHER_NAMES = {
    "FOR_ALL_GPUS": "(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)",
    "POINTER_MEMORY_TYPE": "CU_POINTER_ATTRIBUTE_MEMORY_TYPE",
    "POINTER_DEVICE_POINTER": "CU_POINTER_ATTRIBUTE_DEVICE_POINTER",
    "POINTER_DEVICE_ORDINAL": "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL",
    "POINTER_IS_MANAGED": "CU_POINTER_ATTRIBUTE_IS_MANAGED",
    "POINTER_RANGE_START": "CU_POINTER_ATTRIBUTE_RANGE_START_ADDR",
    "MEMORY_TYPE_DEVICE": "CU_MEMORYTYPE_DEVICE",
    "READ_ONLY": "CU_MEMHOSTREGISTER_READ_ONLY",
    "LAZY_PEER_ACCESS": "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS",
}
PREAMBLE = """
#include <cuda.h>
#include <utility>
#define cuDeviceGetUuid_v2 cuDeviceGetUuid
template <class... A>
std::index_sequence<sizeof(A)...> sizes(CUresult (*)(A...));
"""


def test_signatures_and_constants_agree_with_the_header():
    packages = [p for p in distributions() if p.name.startswith("nvidia-cuda-runtime")]
    header = next(f.locate() for p in packages for f in p.files if f.name == "cuda.h")
    text, checks = header.read_text(), []
    for name, types in cuda.entry_points().items():
        sizes = ", ".join(str(SIZES.get(kind, 8)) for kind in types)
        checks.append(f"std::is_same_v<decltype(sizes({name})), std::index_sequence<{sizes}>>")
        # Under its bare name the driver keeps the first version of a call, with 32-bit sizes.
        assert not re.search(rf"#\s*define\s+{name}\s+(__CUDA_API_PT..\()?{name}_v\d", text), name
    for source in (cuda.ROOT / "src/cuda").glob("*.rs"):
        for name, value in re.findall(r"const (\w+): u(?:32|64) = (.*);", source.read_text()):
            spellings = (prefix + name for prefix in PREFIXES.get(source.name, []))
            theirs = OTHER_NAMES.get(name) or next(s for s in spellings if s in text)
            checks.append(f"{theirs} == ({value})")
    assert len(checks) > 55
    program = PREAMBLE + "".join(f"static_assert({check});\n" for check in checks)
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{header.parent}", "-xc++", "-"]
    compiled = subprocess.run(command, input=program, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
