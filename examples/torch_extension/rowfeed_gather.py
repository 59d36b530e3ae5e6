"""Builds and loads gather.cpp, and wraps its gather as a module that torch.compile can trace.

To try it:  python examples/torch_extension/rowfeed_gather.py
"""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import rowfeed
import torch


def build(folder: Path) -> Path:
    """Needs only a C++ compiler: no CUDA toolkit, and no Python headers."""
    pytorch = Path(torch.__file__).parent
    extension = folder / "rowfeed_gather.so"
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-O1", "-shared", "-fPIC"]
    command += ["-isystem", str(pytorch / "include"), "-I", rowfeed.get_include()]
    command += [str(Path(__file__).with_name("gather.cpp")), "-o", str(extension)]
    subprocess.run([*command, "-L", str(pytorch / "lib"), "-ltorch_cpu", "-ldl"], check=True)
    return extension


def load(extension: Path) -> None:
    """Registers the operators. Call it once in each process."""
    torch.ops.load_library(str(extension))

    @torch.library.register_fake("rowfeed_example::gather")
    def _(store: int, ids: torch.Tensor, row_shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        return ids.new_empty((*ids.shape, *row_shape), dtype=dtype)


class Gather(torch.nn.Module):
    """`store[ids]`, on the device of the ids. It keeps the store, and so the pointer, alive."""

    def __init__(self, store: rowfeed.FeatureStore) -> None:
        super().__init__()
        self.store = store
        self.pointer = store.c_pointer
        self.row_shape = store.shape[1:]
        self.dtype = getattr(torch, store.dtype.name)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.ops.rowfeed_example.gather(self.pointer, ids, self.row_shape, self.dtype)

    def __reduce__(self) -> tuple[object, ...]:
        # Another process has a pointer of its own.
        return Gather, (self.store,)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        load(build(Path(folder)))
    features = rowfeed.FeatureStore(torch.rand(1000, 16))
    model = torch.nn.Sequential(Gather(features), torch.nn.Linear(16, 2))
    sampler = rowfeed.GroupSampler(torch.arange(1000) % 3, batch_size=4)
    first_batch = torch.ops.rowfeed_example.samples(sampler.c_pointer, 0, 0, 4)
    print(torch.compile(model, fullgraph=True)(first_batch))
