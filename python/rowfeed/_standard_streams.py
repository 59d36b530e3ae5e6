"""Keeps new descriptors off 0, 1 and 2, where the program's next print would write to them.

src/host/descriptor.rs does the same for the descriptors that the library makes.
"""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator

_STDERR = 2


class _Placeholders:
    """They are shared by threads, so that none takes another's placeholder for an open stream."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # a signal handler may send a table too
        self._users: set[object] = set()
        self._close()

    def _close(self) -> None:
        while self._numbers:
            fd = self._numbers.pop()
            with contextlib.suppress(OSError):
                # The program may have put a stream there meanwhile.
                if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH:
                    os.close(fd)

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Fills the closed standard numbers with files that can be neither read nor written."""
        user = object()
        try:
            with self._lock:
                self._users.add(user)
                while (fd := os.open("/", os.O_PATH)) <= _STDERR:
                    self._numbers.append(fd)
                os.close(fd)
            yield
        finally:
            with self._lock:
                self._users.discard(user)
                if not self._users:
                    self._close()


reserved = _Placeholders().reserved
