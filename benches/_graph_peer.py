"""PyG and pyg-lib, for `benches.graph`, as a program for an interpreter that has them.

It gets a folder of arrays. Then it reads one request from each line, a JSON list of a method of
`Peer` and its arguments, and answers with a line of JSON.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.sampler import NeighborSampler
from torch_geometric.sampler.utils import to_csc


class Peer:
    def __init__(self, folder: Path, nodes: int) -> None:
        self.pyg_lib = importlib.import_module("pyg_lib")  # which the linters lack
        self.folder = folder
        self.data = Data(edge_index=self.load("edges"), num_nodes=nodes)
        self.sampler = NeighborSampler(self.data, [])
        self.seeds = self.load("seeds")
        csc = self.sampler.colptr, self.sampler.row, self.seeds
        self.arrays = {"int64": csc, "int32": [array.int() for array in csc]}
        self.loaders: dict[object, Any] = {}

    def load(self, name: str) -> Any:
        # A clone is in PyTorch's own memory, as a data set's tensors are.
        return torch.from_numpy(np.load(self.folder / f"{name}.npy")).clone()

    def versions(self) -> str:
        return (
            f"pyg-lib {self.pyg_lib.__version__}, PyG {torch_geometric.__version__} and PyTorch "
            f"{torch.__version__}"
        )

    def set_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def convert(self) -> int:
        _, sources, _ = to_csc(self.data)
        return len(sources)

    def draw(self, dtype: str, batch: int, fanouts: list[int]) -> Any:
        offsets, sources, seeds = self.arrays[dtype]
        return self.pyg_lib.sampler.neighbor_sample(
            offsets, sources, seeds[batch], fanouts, csc=True
        )

    def sample(self, dtype: str, batches: int, fanouts: list[int]) -> int:
        """The nodes of that many samples. It leaves the edge ids as positions in its own order."""
        return sum(len(self.draw(dtype, batch, fanouts)[2]) for batch in range(batches))

    def save_whole_neighbourhood(self, hops: int) -> None:
        sources, targets, nodes, edges, *_ = self.draw("int64", 0, [-1] * hops)
        whole = torch.stack([self.sampler.perm[edges], nodes[sources], nodes[targets]])
        np.save(self.folder / "whole.npy", whole.numpy())

    def epoch(self, fanouts: list[int], workers: int, filter_per_worker: bool) -> float:
        """The sum of one feature of each node of each batch."""
        if "x" not in self.data:
            self.data.x = self.load("x")
            self.data.y = self.load("y")
        self.sampler.num_neighbors = fanouts
        if (key := (workers, filter_per_worker)) not in self.loaders:
            self.loaders[key] = NeighborLoader(
                self.data,
                fanouts,
                self.seeds.flatten(),
                batch_size=self.seeds.shape[1],
                neighbor_sampler=self.sampler,
                num_workers=workers,
                persistent_workers=workers > 0,
                filter_per_worker=filter_per_worker,
            )
        return sum(float(batch.x[::64, 0].sum()) for batch in self.loaders[key])


if __name__ == "__main__":
    peer = Peer(Path(sys.argv[1]), int(sys.argv[2]))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(peer, method)(*arguments)), flush=True)
