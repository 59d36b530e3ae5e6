"""Ten times the shards is ten times the work, counted in calls."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from processes import run_python
from rowfeed import FeatureStore

COUNTER = """
#define _GNU_SOURCE
#include <fcntl.h>
#include <unistd.h>
long links_read;
ssize_t readlink(const char *path, char *target, size_t size) {
  ++links_read;
  return readlinkat(AT_FDCWD, path, target, size);
}
"""


@pytest.mark.parametrize("lend", [np.asarray, torch.from_numpy, FeatureStore])
def test_making_and_exporting(lend):
    def calls(count):
        shards, events = [lend(np.ones((4, 8))) for _ in range(count)], []
        sys.setprofile(lambda *_: events.append(None))
        try:
            store = FeatureStore(shards)
            FeatureStore.from_handle(store.export())
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(1000) < 11 * calls(100)


def test_importing_with_descriptors(tmp_path):
    shim = tmp_path / "counter.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=COUNTER, text=True, check=True
    )
    program = """
        import ctypes
        links_read = ctypes.c_long.in_dll(ctypes.CDLL(None), "links_read")
        for count in (20, 200):
            shards = [rowfeed.UnifiedTensor(np.array([i]), copy=True) for i in range(count)]
            tensor = rowfeed.UnifiedTensor(shards)
            handle, descriptors = tensor.export(), tensor.descriptors()[::-1]
            links_read.value = 0
            imported = rowfeed.UnifiedTensor.from_handle(handle, descriptors=descriptors)
            print(links_read.value)
            assert imported[range(count)].tolist() == list(range(count))
    """
    few, many = map(int, run_python(program, env={"LD_PRELOAD": str(shim)}).split())
    assert 0 < many < 11 * few
