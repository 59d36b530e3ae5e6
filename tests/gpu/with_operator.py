"""examples/torch_extension on a GPU. Like with_torch.py, only the bundle runs this file."""

import os
import sys

import driver as cuda
import pytest
import rowfeed
import torch

sys.path.insert(0, str(cuda.ROOT / "examples/torch_extension"))
from rowfeed_gather import Gather, build, load

TABLE = torch.arange(4000.0).view(-1, 4)
IDS = torch.randint(1000, (500,), generator=torch.Generator().manual_seed(0))

needs_hardware = pytest.mark.skipif(
    "ROWFEED_BENCH_REHEARSE" in os.environ, reason="PyTorch cannot run on the simulated driver"
)


@pytest.fixture(scope="module", autouse=True)
def extension(tmp_path_factory):
    load(build(tmp_path_factory.mktemp("extension")))


def test_it_builds_against_this_pytorch_and_reads_on_the_host():
    assert torch.equal(Gather(rowfeed.FeatureStore(TABLE))(IDS), TABLE[IDS])


@needs_hardware
def test_it_gathers_on_pytorchs_current_stream():
    gather = Gather(rowfeed.FeatureStore(TABLE, split_ratio=0.5, device_groups=[[0]]))
    final = IDS.cuda()
    ids = torch.zeros_like(final)
    gather(ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        ids.copy_(final)
        found = gather(ids)
    torch.cuda.synchronize()
    assert found.is_cuda and torch.equal(found.cpu(), TABLE[IDS])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_hardware)])
def test_it_exchanges_rows_on_the_device_of_the_ids(device):
    tables = {"x": (rowfeed.FeatureStore(TABLE), torch.zeros(len(TABLE), dtype=torch.int64))}
    parts = rowfeed.PartitionedStore(tables)
    found = torch.ops.rowfeed_example.exchange(parts.c_pointer, "x", IDS.to(device))
    assert found.device.type == device and torch.equal(found.cpu(), TABLE[IDS])
