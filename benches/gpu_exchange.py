"""An exchange over NCCL with one rank on each GPU, against the same in PyTorch.

With one GPU every row is local, so that measures only the routing and the gather. With
ROWFEED_BENCH_REHEARSE=1 the same code runs on two CPU ranks at a small size, to try the script.
"""

import functools
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor

import rowfeed
import torch
import torch.distributed as dist

from benches import harness
from benches.gpu import REHEARSAL, SHRINK, per_call

ROWS_PER_RANK = 1_000_000 // SHRINK
WIDTH = 100
SIZES = [250_000 // SHRINK, 1024]
CALLS = 10


def torch_exchange(rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """An owner is a division, with no id map. As in rowfeed, the host sees only the counts."""
    owners, order = (ids // len(rows)).sort()
    ranks = torch.arange(dist.get_world_size() + 1, device=ids.device)
    counts = torch.searchsorted(owners, ranks).diff()
    their_counts = torch.empty_like(counts)
    dist.all_to_all_single(their_counts, counts)
    sent, received = torch.stack([counts, their_counts]).tolist()
    asked = ids.new_empty(sum(received))
    dist.all_to_all_single(asked, ids[order] % len(rows), received, sent)
    replies = rows.new_empty(len(ids), WIDTH)
    dist.all_to_all_single(replies, rows.index_select(0, asked), sent, received)
    return torch.empty_like(replies).index_copy_(0, order, replies)


def time_sizes(rank: int, ranks: int, repeats: int) -> list[dict[str, float]]:
    device = "cpu" if REHEARSAL else f"cuda:{rank}"
    held = torch.arange(ROWS_PER_RANK) + rank * ROWS_PER_RANK
    mine = held.float()[:, None].repeat(1, WIDTH).numpy()
    tiers = {} if REHEARSAL else {"split_ratio": 1.0, "device_groups": [[rank]]}
    store = rowfeed.FeatureStore(mine, ids=held, **tiers)  # type: ignore[arg-type]
    book = rowfeed.RangeBook(range(0, (ranks + 1) * ROWS_PER_RANK, ROWS_PER_RANK))
    comm = rowfeed.Communicator.from_torch()
    parts = rowfeed.PartitionedStore({"x": (store, book)}, comm, map_same_host=False)
    rows = torch.from_numpy(mine).to(device)

    def exchange(ids: torch.Tensor) -> torch.Tensor:
        found: torch.Tensor = parts.exchange({"x": ids})["x"]
        return found

    results = []
    torch.manual_seed(rank)
    for size in SIZES:
        ids = torch.randint(ranks * ROWS_PER_RANK, (size,), device=device)
        expected = ids.float()[:, None].expand(size, WIDTH).cpu()

        def check(outputs: Mapping[str, torch.Tensor], wanted: torch.Tensor = expected) -> None:
            harness.all_equal({"the ids": wanted, **{n: out.cpu() for n, out in outputs.items()}})

        contenders = {
            "PyTorch": functools.partial(torch_exchange, rows, ids),
            "rowfeed": functools.partial(exchange, ids),
        }
        results.append(per_call(contenders, check, repeats, CALLS))
    return results


def on_rank(rank: int, ranks: int, folder: str, repeats: int) -> list[dict[str, float]]:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if not REHEARSAL:
        torch.cuda.set_device(rank)
    backend = "gloo" if REHEARSAL else "nccl"
    dist.init_process_group(backend, f"file://{folder}/ranks", rank=rank, world_size=ranks)
    try:
        return time_sizes(rank, ranks, repeats)
    finally:
        dist.destroy_process_group()


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    ranks = 2 if REHEARSAL else torch.cuda.device_count()
    if ranks == 0:
        print("PyTorch sees no GPU, so the exchange between GPUs did not run.\n")
        return
    print(
        "A rehearsal on the CPU: no figure counts." if REHEARSAL else torch.cuda.get_device_name()
    )
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, context) as pool:
        jobs = [
            pool.submit(on_rank, rank, ranks, folder, settings.repeats) for rank in range(ranks)
        ]
        results, *_ = [job.result() for job in jobs]
    table = harness.Table(
        "An exchange with ids and rows on the GPUs",
        ["Ranks", "Ids per rank", "PyTorch", "rowfeed", "Speed-up", "Target"],
        note=f"{ROWS_PER_RANK:,} x {WIDTH} float32 on each rank, uniform ids, mapping off.",
    )
    for size, seconds in zip(SIZES, results, strict=True):
        ratio = harness.speedup(seconds["PyTorch"] / seconds["rowfeed"], 1)
        table.add(str(ranks), f"{size:,}", *map(harness.duration, seconds.values()), *ratio)
    yield table


if __name__ == "__main__":
    harness.main(__doc__, ["exchange"], run, packages=["torch"])
