"""Graphs: building, sampling and loading, against PyG with pyg-lib, and at ten times the size.

pyg-lib is not on PyPI, and is built for one PyTorch. So it runs in a process of its own, which
takes turns with this one. Without it, rowfeed is measured alone.
"""

import contextlib
import functools
import json
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import rowfeed

from benches import harness
from benches.harness import BenchmarkError, duration

NODES = 2_000_000
EDGES = 40_000_000
WIDTH = 100
BATCH_SIZE = 1024
BATCHES = 8  # in an epoch of a loader
SAMPLES = 4  # in a turn of a sampler
FANOUTS = [15, 10, 5]
HUB_EDGES = 10_000_000
BUILD_TARGET = 3
MEMORY_TARGET = 1.5
SAMPLE_TARGET = 8
LOADER_TARGET = 5
OURS = "rowfeed"

ROOT = Path(__file__).parents[1]
PEER_PYTHON = Path(os.environ.get("ROWFEED_BENCH_PYG", ROOT / "target/pyg-lib/bin/python"))
HOW_TO_GET_THE_PEER = (
    f"PyG was not measured, since there is no {PEER_PYTHON}. pyg-lib is not on PyPI. Install it "
    "from conda-forge, with `micromamba create -p ./target/pyg-lib -c conda-forge 'pyg-lib=*=cpu*' "
    "pytorch_geometric`, or set ROWFEED_BENCH_PYG to a Python that has it."
)


def random_edges(nodes: int, edges: int, dtype: type = np.int64) -> Any:
    return np.random.default_rng(0).integers(nodes, size=(2, edges), dtype=dtype)


def seed_batches(nodes: int) -> Any:
    return np.random.default_rng(1).choice(nodes, (BATCHES, BATCH_SIZE), replace=False)


class Peer:
    """The process that runs `_graph_peer.py`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        program = [PEER_PYTHON, "-I", Path(__file__).with_name("_graph_peer.py"), folder, NODES]
        self.process = subprocess.Popen(
            list(map(str, program)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, *request: object) -> Any:
        assert self.process.stdin is not None and self.process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise BenchmarkError(f"PyG has failed under {PEER_PYTHON}; does that have pyg-lib?")
        return json.loads(answer)


class Comparison:
    """One graph, here and in the peer's process."""

    def __init__(self, settings: harness.Settings, stack: contextlib.ExitStack) -> None:
        self.settings = settings
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.edges = random_edges(NODES, EDGES)
        self.seeds = seed_batches(NODES)
        self.graph = rowfeed.Graph(self.edges, NODES)
        self.peer = None
        self.note = HOW_TO_GET_THE_PEER
        if PEER_PYTHON.exists():
            np.save(self.folder / "edges.npy", self.edges)
            np.save(self.folder / "seeds.npy", self.seeds)
            self.peer = Peer(self.folder)
            stack.enter_context(self.peer.process)
            self.note = f"The peer is {self.peer.ask('versions')}, in a process of its own."
            self.check_whole_neighbourhood(self.peer)

    def check_whole_neighbourhood(self, peer: Peer) -> None:
        """With all edges taken nothing is random, so the two must give the same edges."""
        peer.ask("save_whole_neighbourhood", 2)
        sample = self.graph.sample(self.seeds[0], [-1, -1])
        found = {
            OURS: np.vstack([sample.edge_ids, sample.nodes[sample.edge_index]]),
            "pyg-lib": np.load(self.folder / "whole.npy"),
        }
        harness.all_equal({name: edges[:, edges[0].argsort()] for name, edges in found.items()})

    def times(
        self,
        threads: int,
        ours: Mapping[str, Callable[[], float]],
        requests: Mapping[str, tuple[object, ...]],
    ) -> dict[str, float]:
        """Each contender gives a total of what it has made, and those must be within 2%."""
        contenders = dict(ours)
        if self.peer is not None:
            self.peer.ask("set_threads", threads)
            for name, request in requests.items():
                contenders[name] = functools.partial(self.peer.ask, *request)

        def agree(totals: Mapping[str, float]) -> None:
            if not math.isclose(min(totals.values()), max(totals.values()), rel_tol=0.02):
                raise BenchmarkError(f"the contenders have done different work: {totals}")

        with rowfeed.thread_limit(threads):
            return harness.median_times(contenders, check=agree, repeats=self.settings.repeats)


def against_best(ours: float, peers: list[float], target: float | None) -> tuple[str, str]:
    return harness.speedup(min(peers) / ours, target) if peers else ("", "")


def build(comparison: Comparison) -> harness.Table:
    table = harness.Table(
        f"Building a graph of {NODES:,} nodes from {EDGES:,} edges in random order",
        ["rowfeed", "PyG `to_csc`", "Speed-up", "Target", "Peak memory / graph", "Target"],
        comparison.note,
    )

    def ours() -> float:
        return float(rowfeed.Graph(comparison.edges, NODES).num_edges)

    times = comparison.times(comparison.settings.threads, {OURS: ours}, {"PyG": ("convert",)})
    own = times.pop(OURS)
    ratio = harness.working_memory(ours) / comparison.graph.nbytes
    table.add(
        duration(own),
        duration(times["PyG"]) if times else "",
        *against_best(own, list(times.values()), BUILD_TARGET),
        f"{ratio:.2f}",
        harness.verdict(f"{MEMORY_TARGET:g}", ratio <= MEMORY_TARGET),
    )
    return table


def sampled_nodes(graph: rowfeed.Graph, seeds: Any, fanouts: list[int]) -> float:
    samples = (graph.sample(seeds[batch], fanouts, seed=batch) for batch in range(SAMPLES))
    return sum(len(sample.nodes) for sample in samples)


def sample(comparison: Comparison) -> harness.Table:
    table = harness.Table(
        f"One sample of {BATCH_SIZE:,} seeds",
        ["Fanouts", "Threads", "Nodes", "rowfeed", "Mapped file", "pyg-lib", "Speed-up", "Target"],
        "pyg-lib samples on one thread, and has the faster of int64 and int32 indices. The file is "
        f"in the page cache. {comparison.note}",
    )
    comparison.graph.save(path := comparison.folder / "graph.safetensors")
    graphs = {OURS: comparison.graph, "mapped": rowfeed.Graph.open(path)}
    cases = [(FANOUTS, 1), ([10, 10], 1), (FANOUTS, comparison.settings.threads)]
    for fanouts, threads in cases:
        ours = {
            name: functools.partial(sampled_nodes, graph, comparison.seeds, fanouts)
            for name, graph in graphs.items()
        }
        requests = {dtype: ("sample", dtype, SAMPLES, fanouts) for dtype in ("int64", "int32")}
        times = comparison.times(threads, ours, requests if threads == 1 else {})
        own = times.pop(OURS) / SAMPLES
        mapped = times.pop("mapped") / SAMPLES
        peers = [seconds / SAMPLES for seconds in times.values()]
        table.add(
            ", ".join(map(str, fanouts)),
            str(threads),
            f"{ours[OURS]() / SAMPLES:,.0f}",
            duration(own),
            duration(mapped),
            duration(min(peers)) if peers else "",
            *against_best(own, peers, SAMPLE_TARGET if fanouts == FANOUTS else None),
        )
    return table


def loader(comparison: Comparison) -> harness.Table:
    import rowfeed.pyg
    import torch
    from torch_geometric.data import Data

    table = harness.Table(
        f"`NeighborLoader`, with fanouts {FANOUTS} and {WIDTH} float32 features",
        ["Loader", "Batches a second", "Speed-up", "Target"],
        f"Both take the same `Data`. A turn is an epoch of {BATCHES} batches, and PyG's workers "
        f"stay between epochs. The speed-up is over PyG's best. {comparison.note}",
    )
    threads = comparison.settings.threads
    torch.set_num_threads(threads)
    arrays: dict[str, Any] = {
        "x": np.random.default_rng(2).random((NODES, WIDTH), np.float32),
        "y": np.arange(NODES) % 47,
    }
    data = Data(edge_index=torch.from_numpy(comparison.edges))
    for name, array in arrays.items():
        data[name] = torch.from_numpy(array)
        if comparison.peer is not None:
            np.save(comparison.folder / f"{name}.npy", array)
    batches = rowfeed.pyg.NeighborLoader(
        data, FANOUTS, comparison.seeds.ravel(), BATCH_SIZE, ahead=max(2, threads)
    )
    requests = {"PyG, no workers": ("epoch", FANOUTS, 0, False)}
    # A trainer that gathers needs a processor too.
    for workers, in_workers in [(threads, True), (threads, False), (max(1, threads - 1), False)]:
        place = "the workers" if in_workers else "the trainer"
        name = f"PyG, `num_workers={workers}`, features gathered in {place}"
        requests[name] = "epoch", FANOUTS, workers, in_workers

    def epoch() -> float:
        return sum(float(batch.x[::64, 0].sum()) for batch in batches)

    times = comparison.times(threads, {OURS: epoch}, requests)
    own = times.pop(OURS)
    for name, seconds in times.items():
        table.add(name, f"{BATCHES / seconds:.1f}", "", "")
    table.add(OURS, f"{BATCHES / own:.1f}", *against_best(own, list(times.values()), LOADER_TARGET))
    return table


def seconds_of(call: Callable[[], object], repeats: int) -> float:
    return harness.median_times({OURS: call}, check=lambda _: None, repeats=repeats)[OURS]


def measure_at(scale: int, repeats: int) -> dict[str, str]:
    nodes = scale * NODES
    edges = random_edges(nodes, scale * EDGES, np.int32)
    seeds = seed_batches(nodes)
    build_seconds = seconds_of(lambda: rowfeed.Graph(edges, nodes).num_edges, min(repeats, 3))
    built: list[rowfeed.Graph] = []
    peak = harness.working_memory(lambda: built.append(rowfeed.Graph(edges, nodes)))
    (graph,) = built
    calls: dict[str, Callable[[], object]] = {
        f"Sample {BATCH_SIZE:,} seeds": lambda: graph.sample(seeds[0], FANOUTS),
        "`degrees()`": graph.degrees,
        f"Presample {BATCHES} batches": lambda: graph.presample(seeds.ravel(), FANOUTS),
    }
    return {
        "Build": duration(build_seconds),
        "Graph": f"{graph.nbytes / 1e6:,.0f} MB",
        "Peak memory / graph": f"{peak / graph.nbytes:.2f}",
        **{name: duration(seconds_of(call, repeats)) for name, call in calls.items()},
    }


def scale(settings: harness.Settings) -> harness.Table:
    sizes = {factor: measure_at(factor, settings.repeats) for factor in (1, 10)}
    table = harness.Table(
        "A graph of ten times the size",
        ["", *(f"{factor * EDGES:,} edges" for factor in sizes)],
        f"Each has 20 edges a node, given as int32. The fanouts are {FANOUTS}.",
    )
    for name in sizes[1]:
        table.add(name, *(figures[name] for figures in sizes.values()))
    return table


def hub(settings: harness.Settings) -> harness.Table:
    table = harness.Table(
        "A hub",
        ["Edges into the hub", "Build", "Peak memory / graph", "Sample 1,000 of its edges"],
        f"Each graph has {NODES:,} nodes and {EDGES:,} edges.",
    )
    edges = random_edges(NODES, EDGES)
    for degree in (HUB_EDGES // 1000, HUB_EDGES):
        edges[1, :: EDGES // degree] = 0
        make = functools.partial(rowfeed.Graph, edges, NODES)
        graph = make()
        times = harness.median_times(
            {OURS: functools.partial(graph.sample, [0], [1000])},
            check=lambda _: None,
            repeats=settings.repeats,
            calls=100,
        )
        table.add(
            f"{degree:,}",
            duration(seconds_of(make, settings.repeats)),
            f"{harness.working_memory(make) / graph.nbytes:.2f}",
            duration(times[OURS]),
        )
    return table


COMPARED = {"build": build, "sample": sample, "loader": loader}
ALONE = {"hub": hub, "scale": scale}


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    if compared := [COMPARED[name] for name in settings.workloads if name in COMPARED]:
        with contextlib.ExitStack() as stack:
            comparison = Comparison(settings, stack)
            yield from (measure(comparison) for measure in compared)
        del comparison
    yield from (ALONE[name](settings) for name in settings.workloads if name in ALONE)


if __name__ == "__main__":
    harness.main(__doc__, [*COMPARED, *ALONE], run, packages=["torch", "torch_geometric"])
