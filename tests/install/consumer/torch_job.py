"""Each of rowfeed's ways to meet PyTorch, against PyTorch's own result."""

import os
import tempfile
import types
from pathlib import Path

import numpy as np
import rowfeed
import torch
import torch.distributed as dist
from rowfeed import compat
from torch.utils.data import DataLoader

TABLE = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([[3, 63], [0, 3]])
FLAGS = torch.arange(64) % 2


def tables():
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    for dtype in [torch.bool, torch.uint8, torch.int8, torch.int64, *floats]:
        rows = TABLE.to(dtype)
        for table in rowfeed.UnifiedTensor([rows[:9], rows[9:]]), rowfeed.FeatureStore(rows):
            assert torch.equal(table[IDS], rows[IDS]), dtype
            out = rows.new_zeros(2, 2, 8)
            assert torch.equal(table.gather(IDS.int().t(), out=out), rows[IDS.t()]), dtype
    many = torch.arange(1 << 17) % 64
    assert torch.equal(rowfeed.FeatureStore(TABLE)[many], TABLE[many])
    assert torch.equal(rowfeed.FeatureStore(TABLE, storage="f16")[IDS], TABLE[IDS].half().float())
    assert torch.equal(compat.Feature(TABLE, with_gpu=False)[IDS], TABLE[IDS])

    rows = TABLE.clone()
    store = rowfeed.FeatureStore(rows, ids=7 * torch.arange(64))
    rows.share_memory_()
    assert torch.equal(store[7 * IDS], TABLE[IDS])


def files(folder):
    store = rowfeed.FeatureStore(TABLE)
    store.save(folder / "rows.safetensors")
    assert torch.equal(rowfeed.FeatureStore.open(folder / "rows.safetensors")[IDS], TABLE[IDS])
    torch.save(store, folder / "store.pt")
    assert torch.equal(torch.load(folder / "store.pt", weights_only=False)[IDS], TABLE[IDS])


def clusters_and_indexes(folder):
    result = rowfeed.kmeans(TABLE, 4, weights=torch.ones(64))
    assert torch.equal(result.labels.long(), torch.cdist(TABLE, result.centroids).argmin(1))
    rowfeed.build_index(TABLE, "Flat", folder / "rows.index")
    _, found = rowfeed.Index.open(folder / "rows.index").search(TABLE, 1)
    assert torch.equal(found[:, 0], torch.arange(64))


def loaders():
    store = rowfeed.FeatureStore(TABLE)
    for method in ["fork", "spawn"]:
        sampler = rowfeed.GroupSampler(FLAGS.bool(), 4)
        loader = DataLoader(
            store, None, sampler=sampler.batches(), num_workers=1, multiprocessing_context=method
        )
        batches = zip(loader, sampler.indices().reshape(-1, 4), strict=True)
        for step, (rows, batch) in enumerate(batches, 1):
            assert np.array_equal(rows, TABLE[batch])
            assert sampler.state_dict() == sampler.state_dict(step)
    sampler = compat.DistributedGroupSampler(types.SimpleNamespace(flag=[0] * 64))
    assert isinstance(sampler, torch.utils.data.DistributedSampler)
    assert sorted(DataLoader(range(64), None, sampler=sampler)) == list(range(64))


def on_a_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
    comm = rowfeed.Communicator.from_torch()
    mine = TABLE.chunk(2)[rank]
    centroids = rowfeed.kmeans(mine, 4, comm=comm).centroids
    assert torch.equal(centroids, rowfeed.kmeans(TABLE, 4).centroids)
    store = rowfeed.FeatureStore(mine, ids=torch.arange(64).chunk(2)[rank])
    tables = {"x": (store, rowfeed.RangeBook([0, 32, 64]))}
    with rowfeed.PartitionedStore(tables, comm, listen="127.0.0.1:0", map_same_host=False) as parts:
        assert torch.equal(parts.fetch("x", IDS).result(), TABLE[IDS])
        assert torch.equal(parts.exchange({"x": IDS})["x"], TABLE[IDS])
    assert (rowfeed.GroupSampler(FLAGS).rank, compat.sync_random_seed(5 + rank)) == (rank, 5)
    dist.barrier()
    os._exit(0)  # PyTorch 2.2 can hang while it destroys a Gloo group that was just used


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        tables()
        files(Path(name))
        clusters_and_indexes(Path(name))
        loaders()
        torch.multiprocessing.spawn(on_a_rank, (Path(name),), nprocs=2)
    print(torch.__version__)
