"""Trains GraphSAGE on ranks that each hold a part of a graph's features.

    torchrun --standalone --nproc-per-node 2 examples/graphsage.py FOLDER

FOLDER has features.npy, with a row for each node; labels.npy, with a class for each; and edges.npy,
with the sources and then the targets. The first nodes are for training and the last for testing.

Each rank has the whole graph. The threads of its loader sample the neighbours of the next batches,
and fetch their rows from the ranks that hold them. It needs torch_geometric, but not pyg-lib.
"""

import argparse
from pathlib import Path

import numpy as np
import rowfeed
import rowfeed.pyg
import torch
import torch.distributed as dist
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import trim_to_layer

FANOUTS = [25, 10]
HIDDEN = 64
DROPOUT = 0.8


class GraphSage(torch.nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList([SAGEConv(features, HIDDEN), SAGEConv(HIDDEN, classes)])

    def forward(self, batch: Data) -> torch.Tensor:
        """The scores of the batch's seeds, which are its first nodes."""
        x = functional.normalize(batch.x.float(), p=1)
        edges = batch.edge_index
        for number, layer in enumerate(self.layers):
            # A later layer needs only the nodes that are nearer to the seeds.
            x, edges, _ = trim_to_layer(
                number, batch.num_sampled_nodes, batch.num_sampled_edges, x, edges
            )
            x = functional.dropout(x.relu(), DROPOUT, self.training) if number else x
            x = layer(x, edges)
        return x[: batch.batch_size]


def partitioned(
    features: np.ndarray, labels: np.ndarray, options: argparse.Namespace
) -> rowfeed.PartitionedStore:
    """Each rank keeps one range of the nodes."""
    comm = rowfeed.Communicator.from_torch()
    bounds = np.arange(comm.world_size + 1) * len(labels) // comm.world_size
    book = rowfeed.RangeBook(bounds)
    mine = np.arange(bounds[comm.rank], bounds[comm.rank + 1])
    rows = features[mine].astype(np.float32) if options.storage else features[mine]
    tables = {
        "x": (rowfeed.FeatureStore(rows, ids=mine, storage=options.storage), book),
        "y": (rowfeed.FeatureStore(labels[mine], ids=mine), book),
    }
    return rowfeed.PartitionedStore(tables, comm, listen=options.listen)


def over_ranks(value: float) -> float:
    total = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(total)
    return total.item()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains GraphSAGE from a partitioned store.")
    parser.add_argument("folder", type=Path, help="has features.npy, labels.npy and edges.npy")
    parser.add_argument("--train", type=int, default=140, help="nodes to train on")
    parser.add_argument("--test", type=int, default=1000, help="nodes to test on")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=35, help="for each rank")
    parser.add_argument("--workers", type=int, default=1, help="loader threads for each rank")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--listen", help="this host's address, if the ranks are on several hosts")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--storage", choices=["f16", "bf16", "int8"], help="compress the features")
    source.add_argument("--plain", action="store_true", help="use a PyG Data, for comparison")
    return parser.parse_args()


def main() -> None:
    options = parse()
    features, labels, edges = (
        np.load(options.folder / f"{name}.npy", mmap_mode="r")
        for name in ("features", "labels", "edges")
    )
    edges = edges if len(edges) == 2 else edges.T
    nodes = len(labels)
    if min(options.train, options.test) < 1 or options.train + options.test > nodes:
        raise SystemExit(f"--train and --test must be positive, and fit the graph's {nodes} nodes")
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    torch.manual_seed(options.seed * ranks + rank)
    if options.plain:
        data = Data(torch.tensor(features), torch.tensor(edges), y=torch.tensor(labels))
    else:
        data = partitioned(features, labels, options), rowfeed.Graph(edges, nodes)

    # The sampler gives each rank its share of the training nodes.
    sampler = rowfeed.GroupSampler(options.train, options.batch_size, seed=options.seed)
    loader = rowfeed.pyg.NeighborLoader(
        data, FANOUTS, range(options.train), sampler=sampler, ahead=options.workers
    )
    model = GraphSage(features.shape[1], int(labels.max()) + 1)
    replicas = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for epoch in range(options.epochs):
        loader.set_epoch(epoch)
        total = 0.0
        for batch in loader:
            loss = functional.cross_entropy(replicas(batch), batch.y[: batch.batch_size].long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        mean = over_ranks(total) / (ranks * len(loader))
        if rank == 0:
            print(f"epoch {epoch}: loss {mean:.9f}")

    model.eval()
    mine = range(nodes - options.test, nodes)[rank::ranks]
    right = 0
    with torch.no_grad():
        for batch in rowfeed.pyg.NeighborLoader(data, FANOUTS, mine, options.batch_size):
            right += int((model(batch).argmax(1) == batch.y[: batch.batch_size]).sum())
    # No rank leaves before this sum, so none takes away rows that another still needs.
    accuracy = over_ranks(right) / options.test
    if rank == 0:
        print(f"test accuracy {accuracy:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
