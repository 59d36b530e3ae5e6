"""Lookups in a table that is spread over processes, against Gloo and torch.distributed.rpc."""

import functools
import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import rowfeed
import torch
import torch.distributed as dist
from torch.distributed import rpc

from benches import harness

T = TypeVar("T")
Lookup = Callable[[torch.Tensor], torch.Tensor]

ROWS = 2_450_000
WIDTH = 100
# Ids in a lookup, and the lookups in a turn. Each lookup has other ids, so the cache is no help.
SIZES = {250_000: 3, 1024: 300}
TRAFFIC_IDS = 100_000
OVER_TCP = (["uv"], ["basic"])


class Workload(NamedTuple):
    title: str
    peer: str
    targets: tuple[float | None, float | None]
    mapped: bool = False
    # TensorPipe's transports and channels. None leaves it all, those in shared memory included.
    pipes: tuple[list[str] | None, list[str] | None] | None = None
    encrypt: bool = True


RACES = {
    "exchange": Workload("exchange, mapping off", "Gloo", (1.3, 1)),
    "exchange-mapped": Workload("exchange, mapping on", "Gloo", (2.5, 2), mapped=True),
    # RPC never encrypts, so only the second of these is a like-for-like comparison.
    "fetch": Workload("fetch, mapping off, TLS", "RPC over TCP", (3, 3), pipes=OVER_TCP),
    "fetch-clear": Workload(
        "fetch, mapping off, encrypt=False", "RPC over TCP", (3, 3), pipes=OVER_TCP, encrypt=False
    ),
    "fetch-mapped": Workload(
        "fetch, mapping on", "RPC over shared memory", (None, None), True, (None, None)
    ),
}


class TunedTorch:
    """One rank's range of the table, in the fastest form that we found for PyTorch.

    An owner is a division, with no id map. Local ids never enter a collective. Every buffer is
    reused, and remote rows land behind the local ones, so that one index_select makes the result.
    """

    def __init__(self, rows: torch.Tensor, rank: int, ranks: int) -> None:
        most = max(SIZES)
        self.rank = rank
        self.ranks = ranks
        self.share = len(rows)
        self.table = torch.cat([rows, rows.new_zeros(most, WIDTH)])
        self.served = rows.new_zeros(ranks * most, WIDTH)
        self.out = rows.new_zeros(most, WIDTH)
        self.spare = torch.arange(self.share, self.share + most)

    def route(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
        """Each id's row in `table`, the remote rows to ask for, and how many of each rank."""
        owners, rows = np.divmod(ids.numpy(), self.share)
        places = [np.flatnonzero(owners == r) for r in range(self.ranks) if r != self.rank]
        counts = [len(part) for part in places]
        counts.insert(self.rank, 0)
        remote = np.concatenate(places)
        wanted = rows[remote]
        rows[remote] = self.spare.numpy()[: len(remote)]
        return torch.from_numpy(rows), torch.from_numpy(wanted), counts

    def serve(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.index_select(self.table, 0, rows, out=self.served[: len(rows)])

    def exchange(self, ids: torch.Tensor) -> torch.Tensor:
        rows, wanted, counts = self.route(ids)
        theirs = torch.empty(self.ranks, dtype=torch.int64)
        dist.all_to_all_single(theirs, torch.tensor(counts))
        asked_counts = theirs.tolist()
        asked = torch.empty(sum(asked_counts), dtype=torch.int64)
        dist.all_to_all_single(asked, wanted, asked_counts, counts)
        landing = self.table[self.share : self.share + len(wanted)]
        dist.all_to_all_single(landing, self.serve(asked), counts, asked_counts)
        return torch.index_select(self.table, 0, rows, out=self.out[: len(ids)])

    def fetch(self, ids: torch.Tensor) -> torch.Tensor:
        """For two ranks. RPC allocates its reply, so the local rows are gathered meanwhile."""
        owners, rows = np.divmod(ids.numpy(), self.share)
        remote = np.flatnonzero(owners != self.rank)
        reply = rpc.rpc_async(str(1 - self.rank), _serve, (torch.from_numpy(rows[remote]),))
        rows[remote] = 0
        out = torch.index_select(self.table, 0, torch.from_numpy(rows), out=self.out[: len(ids)])
        # NumPy copies whole rows, where index_copy_ goes element by element.
        out.numpy()[remote] = reply.wait().numpy()
        return out


_serving: list[TunedTorch] = []


def _serve(rows: torch.Tensor) -> torch.Tensor:
    return _serving[0].serve(rows)


def make_table(rank: int, ranks: int, rows: int, **options: Any) -> tuple[Any, torch.Tensor]:
    """This rank's partitioned store and rows. Every element of a row is its id."""
    share = rows // ranks
    ids = np.arange(rank * share, (rank + 1) * share)
    mine = np.repeat(ids.astype(np.float32)[:, None], WIDTH, axis=1)
    store = rowfeed.FeatureStore(rowfeed.UnifiedTensor(mine, copy=True), ids=ids)
    tables = {"x": (store, rowfeed.RangeBook(np.arange(ranks + 1) * share))}
    comm = rowfeed.Communicator.from_torch()
    return (rowfeed.PartitionedStore(tables, comm, **options), comm), torch.from_numpy(mine)


def turn(lookup: Lookup, batches: Sequence[torch.Tensor]) -> torch.Tensor:
    for ids in batches[:-1]:
        lookup(ids)
    last = lookup(batches[-1])
    dist.barrier()  # a turn lasts as long as its slowest rank
    return last


def time_lookups(
    rank: int, folder: str, workload: Workload, repeats: int
) -> list[dict[str, float]]:
    """Seconds per lookup at each size."""
    (parts, _), rows = make_table(
        rank, 2, ROWS, listen="127.0.0.1:0", map_same_host=workload.mapped, encrypt=workload.encrypt
    )
    tuned = TunedTorch(rows, rank, 2)
    lookups: dict[str, Lookup]
    if workload.pipes is None:
        lookups = {"peer": tuned.exchange, "rowfeed": lambda ids: parts.exchange({"x": ids})["x"]}
    else:
        lookups = {"peer": tuned.fetch, "rowfeed": lambda ids: parts.fetch("x", ids).result()}
        _serving.append(tuned)
        settings = rpc.TensorPipeRpcBackendOptions(
            num_worker_threads=2,
            init_method=f"file://{folder}/rpc",
            _transports=workload.pipes[0],
            _channels=workload.pipes[1],
        )
        rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=settings)
    results = []
    for size, count in SIZES.items():
        batches = list(
            torch.from_numpy(np.random.default_rng(rank).integers(ROWS, size=(count, size)))
        )
        expected = batches[-1].float()[:, None].expand(size, WIDTH)
        seconds = harness.median_times(
            {name: functools.partial(turn, lookup, batches) for name, lookup in lookups.items()},
            check=lambda got, ids=expected: harness.all_equal({"the ids": ids, **got}),  # type: ignore[misc]
            repeats=repeats,
        )
        results.append({name: total / count for name, total in seconds.items()})
    if workload.pipes is not None:
        rpc.shutdown()
    return results


def traffic(rank: int, _folder: str, ranks: int) -> dict[str, int]:
    """What one exchange costs this rank."""
    (parts, comm), _ = make_table(rank, ranks, 1 << 20, map_same_host=False)
    before = comm.stats()
    parts.exchange({"x": np.random.default_rng(rank).integers(1 << 20, size=TRAFFIC_IDS)})
    spent = {name: value - before[name] for name, value in comm.stats().items()}
    return {**spent, **parts.stats()}


def _rank(work: Callable[..., T], rank: int, ranks: int, folder: str, *arguments: object) -> T:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["TP_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("ignore", module="torch")
    torch.set_num_threads(1)
    rowfeed.set_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=ranks)
    try:
        return work(rank, folder, *arguments)
    finally:
        dist.destroy_process_group()


def on_ranks(ranks: int, work: Callable[..., T], *arguments: object) -> list[T]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "rowfeed"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, context) as pool:
        jobs = [pool.submit(_rank, work, rank, ranks, folder, *arguments) for rank in range(ranks)]
        return [job.result() for job in jobs]


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    table = harness.Table(
        "Lookups across 2 processes",
        ["Lookup", "Ids per rank", "Peer", "Its time", "rowfeed", "Speed-up", "Target"],
        note=f"{ROWS:,} x {WIDTH} float32, half the ids remote. Both ranks look up at once, each "
        "with 1 thread whatever --threads says.",
    )
    for workload in (RACES[name] for name in settings.workloads if name in RACES):
        results = on_ranks(2, time_lookups, workload, settings.repeats)[0]
        for size, seconds, target in zip(SIZES, results, workload.targets, strict=True):
            times = harness.duration(seconds["peer"]), harness.duration(seconds["rowfeed"])
            ratio = harness.speedup(seconds["peer"] / seconds["rowfeed"], target)
            table.add(workload.title, f"{size:,}", workload.peer, *times, *ratio)
    if table.rows:
        yield table
    if "traffic" not in settings.workloads:
        return
    table = harness.Table(
        "Traffic of one exchange",
        ["Ranks", "Collectives", "Messages", "Remote rows", "Bytes sent", "Bytes received"],
        note=f"The busiest rank, of {TRAFFIC_IDS:,} uniform ids each in {1 << 20:,} x {WIDTH} "
        "float32, mapping off. A collective is one message to each other rank.",
    )
    for ranks in (2, 4, 8):
        counts = on_ranks(ranks, traffic, ranks)
        calls, *rest = (
            max(count[name] for count in counts)
            for name in ("calls", "remote_rows", "bytes_sent", "bytes_received")
        )
        table.add(*(f"{value:,}" for value in (ranks, calls, calls * (ranks - 1), *rest)))
    yield table


if __name__ == "__main__":
    harness.main(__doc__, [*RACES, "traffic"], run, packages=["torch"])
