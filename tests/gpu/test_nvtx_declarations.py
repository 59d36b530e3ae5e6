"""NVTX ranges, as a profiler sees them that is compiled against NVIDIA's own header."""

import subprocess
from pathlib import Path

import pytest
from processes import run_python
from test_declarations import installed

pytestmark = pytest.mark.simulated

PROFILER = r"""
#define NVTX_NO_IMPL
#include <nvToolsExt.h>
#include <stdio.h>

static int push(const char *name) { return printf("[%s", name), fflush(stdout); }
static int pop(void) { return printf("]"), fflush(stdout); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get) {
  const NvtxExportTableVersionInfo *info = get(NVTX_ETID_VERSIONINFO);
  const NvtxExportTableCallbacks *callbacks = get(NVTX_ETID_CALLBACKS);
  if (info->struct_size != sizeof *info || info->version != NVTX_VERSION) return 0;
  if (callbacks->struct_size != sizeof *callbacks) return 0;
  info->SetInjectionNvtxVersion(NVTX_VERSION);
  NvtxFunctionTable table;
  unsigned size;
  for (int module = NVTX_CB_MODULE_SIZE - 1; module >= NVTX_CB_MODULE_CORE; --module) {
    if (!callbacks->GetModuleFunctionTable(module, &table, &size)) return 0;
    if (size < NVTX_CBID_CORE2_SIZE) return 0;
    for (unsigned slot = 1; slot < size; ++slot) *table[slot] = 0;
  }
  *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
"""
GATHERS = f"""
    sys.path.insert(0, {str(Path(__file__).parent)!r})
    import contextlib, logging, driver as cuda
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    table = rowfeed.UnifiedTensor([np.arange(5)], [0])
    assert cuda.gather(table, [3]) == 3
    with contextlib.suppress(IndexError):
        cuda.gather(table, [9])
"""


def test_ranges_nest_and_end_with_their_call_even_if_it_fails(tmp_path):
    folder = installed("nvidia-nvtx", "nvToolsExt.h").parent
    profiler = tmp_path / "profiler.so"
    command = ["cc", "-shared", "-fPIC", f"-I{folder}", "-o", profiler, "-xc", "-"]
    subprocess.run(command, input=PROFILER, text=True, check=True)
    printed = run_python(GATHERS, env={"NVTX_INJECTION64_PATH": str(profiler)})
    assert printed == "[rowfeed gather[rowfeed prepare]][rowfeed gather]"


def test_a_library_that_is_no_profiler_is_logged_and_gathers_go_on():
    printed = run_python(GATHERS, env={"NVTX_INJECTION64_PATH": "libm.so.6"})
    assert "gives no NVTX ranges: libm.so.6 has no InitializeInjectionNvtx2" in printed
