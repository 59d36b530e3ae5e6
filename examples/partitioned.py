"""Ranks that each hold a part of a graph's features, and look up rows from all of it.

    torchrun --standalone --nproc-per-node 2 examples/partitioned.py /tmp/split

The first run writes the folder. On several hosts, put it where all can read it, and give each
host's own address with --listen.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import rowfeed
import torch
import torch.distributed as dist

NODES = 100_000
WIDTH = 64
BATCH = 1024
STEPS = 20


def split(path: Path, partitions: int) -> None:
    """A node's features all equal its id, so that every lookup can be checked."""
    ids = np.arange(NODES)
    features = np.repeat(ids.astype(np.float32)[:, None], WIDTH, axis=1)
    book = np.random.default_rng(0).integers(partitions, size=NODES)
    tables = {"features": (features, book), "labels": (ids % 7, book)}
    # Batches below favour low ids, so each partition caches the lowest of the others'.
    rowfeed.split_tables(tables, path, hotness={"features": -ids}, cache_rows=NODES // 20)


def load(parts: rowfeed.PartitionedStore, ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Runs in a loader's worker. Both fetches are in flight together."""
    features = parts.fetch("features", ids)
    labels = parts.fetch("labels", ids)
    return ids, features.result(), labels.result()


def verify(ids: torch.Tensor, features: torch.Tensor, labels: torch.Tensor) -> None:
    if not (torch.all(features == ids[:, None]) and torch.all(labels == ids % 7)):
        raise SystemExit("a row is wrong; is the folder another program's?")


def main() -> None:
    parser = argparse.ArgumentParser(description="Looks up rows in a partitioned store.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--listen", default="127.0.0.1:0", help="where to answer fetches")
    parser.add_argument("--no-mapping", action="store_true", help="use the network within a host")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    comm = rowfeed.Communicator.from_torch()
    with comm.agree():  # the other ranks wait here, and hear of a failure
        if comm.rank == 0 and not arguments.folder.exists():
            split(arguments.folder, comm.world_size)
    random = torch.Generator().manual_seed(comm.rank)
    batches = (NODES * torch.rand(STEPS, BATCH, generator=random) ** 3).long()

    options = {"listen": arguments.listen, "map_same_host": not arguments.no_mapping}
    with rowfeed.PartitionedStore.open(arguments.folder, comm, **options) as parts:
        # In step with the other ranks: one collective lookup for all tables.
        for ids in batches:
            rows = parts.exchange({"features": ids, "labels": ids})
            verify(ids, rows["features"], rows["labels"])
        counts = ", ".join(f"{count} {kind}" for kind, count in parts.stats().items())

        # At each rank's own pace, from its workers.
        fetch = functools.partial(load, parts)
        for batch in torch.utils.data.DataLoader(batches, None, num_workers=1, collate_fn=fetch):
            verify(*batch)
        dist.barrier()  # no rank may close while another still fetches from it

    print(f"rank {comm.rank}: all rows are right; exchanges took {counts}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
