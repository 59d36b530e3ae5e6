"""Trains GraphSAGE on ranks that each hold a part of a graph's features.

    torchrun --standalone --nproc-per-node 2 examples/graphsage.py FOLDER

FOLDER has features.npy, with a row for each node; labels.npy, with a class for each; and edges.npy,
with the sources and then the targets. The first nodes are for training and the last for testing.

The loader's workers sample neighbours and send only ids. The trainer gathers the rows, which costs
far less than receiving them from a worker.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import rowfeed
import torch
import torch.distributed as dist
from torch.nn import functional

FANOUTS = 25, 10
HIDDEN = 64
DROPOUT = 0.8

# For each layer, where each of its nodes and their sampled neighbours are in the layer's input.
Hops = list[tuple[np.ndarray, np.ndarray]]
Batch = tuple[np.ndarray, np.ndarray, Hops]
Lookup = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]


class Neighbours:
    """Runs in the loader's workers, and turns seed nodes into the ids that a batch needs."""

    def __init__(self, edges: np.ndarray, nodes: int) -> None:
        if edges.ndim != 2 or 2 not in edges.shape:
            raise SystemExit(f"edges.npy has shape {edges.shape}, but must be (2, edges)")
        # Each node is its own neighbour, so that none is without.
        sources, targets = np.hstack([edges if len(edges) == 2 else edges.T, [range(nodes)] * 2])
        self.sources = sources[np.argsort(targets, kind="stable")]
        self.degrees = np.bincount(targets)
        self.starts = np.cumsum(self.degrees) - self.degrees

    def __call__(self, seeds: list[int] | np.ndarray) -> Batch:
        random = np.random.default_rng(int(torch.randint(2**62, ())))  # the loader seeds PyTorch
        nodes = np.asarray(seeds)
        hops = []
        for fanout in FANOUTS:
            picks = random.integers(self.degrees[nodes, None], size=(len(nodes), fanout))
            sampled = np.column_stack([nodes, self.sources[self.starts[nodes, None] + picks]])
            nodes, places = np.unique(sampled, return_inverse=True)
            places = places.reshape(sampled.shape)
            hops.insert(0, (places[:, 0], places[:, 1:]))
        # Small NumPy arrays cross from a worker faster than tensors, which each need a descriptor.
        return np.asarray(seeds), nodes, hops


class GraphSage(torch.nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        sizes = [(features, HIDDEN), (HIDDEN, classes)]
        self.own = torch.nn.ModuleList(torch.nn.Linear(*size) for size in sizes)
        self.others = torch.nn.ModuleList(torch.nn.Linear(*size, bias=False) for size in sizes)

    def forward(self, x: torch.Tensor, hops: Hops) -> torch.Tensor:
        x = functional.normalize(x.float(), p=1)
        for layer, (nodes, neighbours) in enumerate(hops):
            x = functional.dropout(x.relu(), DROPOUT, self.training) if layer else x
            x = self.own[layer](x[nodes]) + self.others[layer](x)[neighbours].mean(1)
        return x


def partitioned(features: np.ndarray, labels: np.ndarray, storage: str | None) -> Lookup:
    """Each rank keeps one range of the nodes, and all look rows up together."""
    comm = rowfeed.Communicator.from_torch()
    bounds = np.arange(comm.world_size + 1) * len(labels) // comm.world_size
    book = rowfeed.RangeBook(bounds)
    mine = np.arange(*bounds[comm.rank :][:2])
    rows = features[mine].astype(np.float32) if storage else features[mine]
    tables = {
        "x": (rowfeed.FeatureStore(rows, ids=mine, storage=storage), book),
        "y": (rowfeed.FeatureStore(labels[mine], ids=mine), book),
    }
    return rowfeed.PartitionedStore(tables, comm).exchange


def plain(features: np.ndarray, labels: np.ndarray) -> Lookup:
    """Each rank keeps every row, in a tensor."""
    tables = {"x": torch.tensor(features), "y": torch.tensor(labels)}
    return lambda wanted: {name: tables[name][ids] for name, ids in wanted.items()}


def predict(model: torch.nn.Module, look_up: Lookup, batch: Batch) -> tuple[torch.Tensor, ...]:
    seeds, nodes, hops = batch
    rows = look_up({"x": torch.from_numpy(nodes), "y": torch.from_numpy(seeds)})
    return model(rows["x"], hops), rows["y"].long()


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
    parser.add_argument("--workers", type=int, default=1, help="for each rank")
    parser.add_argument("--seed", type=int, default=0)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--storage", choices=["f16", "bf16", "int8"], help="compress the features")
    source.add_argument("--plain", action="store_true", help="index tensors, for comparison")
    return parser.parse_args()


def main() -> None:
    options = parse()
    features, labels, edges = (
        np.load(options.folder / f"{name}.npy", mmap_mode="r")
        for name in ("features", "labels", "edges")
    )
    nodes = len(labels)
    if min(options.train, options.test) < 1 or options.train + options.test > nodes:
        raise SystemExit(f"--train and --test must be positive, and fit the graph's {nodes} nodes")
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    torch.manual_seed(options.seed * ranks + rank)
    look_up = (
        plain(features, labels) if options.plain else partitioned(features, labels, options.storage)
    )

    sample = Neighbours(edges, nodes)
    sampler = rowfeed.GroupSampler([0] * options.train, options.batch_size, seed=options.seed)
    loader = torch.utils.data.DataLoader(
        range(options.train),
        options.batch_size,
        sampler=sampler,
        collate_fn=sample,
        num_workers=options.workers,
        persistent_workers=options.workers > 0,
    )
    model = GraphSage(features.shape[1], int(labels.max()) + 1)
    replicas = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        total = 0.0
        for batch in loader:
            loss = functional.cross_entropy(*predict(replicas, look_up, batch))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        mean = over_ranks(total) / (ranks * len(loader))
        if rank == 0:
            print(f"epoch {epoch}: loss {mean:.9f}")

    # A lookup is collective, so each rank takes the same number of steps.
    model.eval()
    mine = np.arange(nodes - options.test, nodes)[rank::ranks]
    right = 0
    with torch.no_grad():
        for seeds in np.array_split(mine, -(-options.test // (ranks * options.batch_size))):
            scores, classes = predict(model, look_up, sample(seeds))
            right += int((scores.argmax(1) == classes).sum())
    accuracy = over_ranks(right) / options.test
    if rank == 0:
        print(f"test accuracy {accuracy:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
