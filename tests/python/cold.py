"""Files that are not in memory, and how much is read from the disk."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

PAGE = os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def folder_on_disk():
    """A temporary folder in the build's own, since the system's may be in memory."""
    parent = Path(__file__).parents[2] / "target"
    parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


def make_cold(*paths):
    """Drops the files from the page cache, except for pages that are mapped."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read():
    """What this process has had read from disks so far."""
    return int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


def read_by(call):
    """The call's result, and the bytes that it had read from disks."""
    before = bytes_read()
    result = call()
    return result, bytes_read() - before
