"""A hang and a fault, which a rehearsal of the bundle must report by name and then go on from."""

import ctypes
import signal

import driver as cuda

STORE_TO_NOWHERE = b"""
.version 8.0
.target sm_75
.address_size 64
.visible .entry nowhere()
{
    .reg .b32 %r<2>;
    .reg .b64 %rd<2>;
    mov.u64 %rd1, 8;
    mov.u32 %r1, 1;
    st.global.u32 [%rd1], %r1;
    ret;
}
"""


def test_a_planted_hang():
    """As in a driver that never returns, no Python code can run: not even a signal handler."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM, signal.SIGINT, signal.SIGTERM])
    ctypes.PyDLL(None).pause()


def test_a_planted_fault():
    """The launch succeeds, and the error comes after the test's end."""
    with cuda.on(0):
        module = cuda.get("cuModuleLoadData", STORE_TO_NOWHERE)
        kernel = cuda.get("cuModuleGetFunction", module, b"nowhere")
        cuda.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, 0, None, None)


def test_after_a_planted_fault_the_file_stops():
    raise AssertionError("a sticky error would fail every later test of this file")
