"""The package's own threads. Each starts with signals blocked, so that they go to the program."""

import signal
import threading
from collections.abc import Callable

# A thread raises these on itself. Blocked, they would end the process without its handlers.
_FAULTS = {
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGSYS,
    signal.SIGTRAP,
}


def start(name: str, work: Callable[[], object]) -> threading.Thread:
    """Starts a daemon thread that never takes a signal meant for the program."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return thread
