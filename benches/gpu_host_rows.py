"""Gathers into GPU 0 of rows that are partly on the host, against PyTorch.

With ROWFEED_BENCH_REHEARSE=1 the same code runs on the CPU at a small size, to try the script.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import rowfeed
import torch

from benches import harness
from benches.gather import IDS, make_table, same_bytes
from benches.gpu import DEVICE, REHEARSAL, SHRINK, per_call, run_on_gpu

# Tables of 512 MiB, since each store here pins or copies its own.
TABLE_SHRINK = 4 * SHRINK
ON_GPU: dict[str, Any] = {} if REHEARSAL else {"device": 0}
# The most ids that rowfeed never sorts.
UNSORTED_IDS = 16383


def random_ids(table: torch.Tensor) -> torch.Tensor:
    return torch.randint(len(table), (IDS // SHRINK,))


def host_copy(repeats: int) -> harness.Table:
    table = make_table(100, torch.float32, shrink=TABLE_SHRINK)
    ids = random_ids(table)
    ids_on_gpu = ids.to(DEVICE)
    hotness = torch.rand(len(table))
    result = harness.Table(
        "A store with and without its host copy",
        ["On the GPU", "`t[ids].cuda()`", "With", "Without", "Host MiB with", "Host MiB without"],
        note="Rows of 100 f32, uniform ids, and a random share of the rows on the GPU.",
    )
    for ratio in (0.5, 1.0):
        share = {} if REHEARSAL else {"split_ratio": ratio, "device_groups": [[0]], **ON_GPU}
        stores = {
            name: rowfeed.FeatureStore(table, hotness=hotness, host_copy=name == "with", **share)
            for name in ("with", "without")
        }
        gathers = {name: functools.partial(one.gather, ids_on_gpu) for name, one in stores.items()}
        contenders: dict[str, Any] = {"torch": lambda: table[ids].to(DEVICE), **gathers}
        seconds = per_call(contenders, same_bytes, repeats, calls=3)
        held = [f"{store.stats()['shared_bytes'] >> 20}" for store in stores.values()]
        result.add(f"{ratio:.0%}", *map(harness.duration, seconds.values()), *held)
    return result


def capped(repeats: int) -> harness.Table:
    table = make_table(256, torch.float32, shrink=TABLE_SHRINK)
    store = rowfeed.FeatureStore(table, **ON_GPU)
    ids = random_ids(table).to(DEVICE)
    expected = table[ids.cpu()].to(DEVICE)
    weights = torch.randn(4096 // SHRINK, 4096 // SHRINK, device=DEVICE)
    side = None if REHEARSAL else torch.cuda.Stream()

    def train() -> None:
        for _ in range(4):
            weights.mm(weights)

    def gather(max_sms: int | None, beside_training: bool) -> Any:
        with contextlib.nullcontext() if side is None else torch.cuda.stream(side):
            rows = store.gather(ids, max_sms=max_sms)
        if beside_training:
            train()
        return rows

    step = per_call({"step": train}, lambda _: None, repeats, calls=3)["step"]
    result = harness.Table(
        "A gather over PCIe beside a training step",
        ["`max_sms`", "Gather alone", "Both at once", "Of one after the other"],
        note=f"Rows of 256 f32. The step, four matrix products, takes {harness.duration(step)}.",
    )
    for max_sms in (None, 16, 8, 4, 2):
        contenders = {
            "alone": functools.partial(gather, max_sms, False),
            "both": functools.partial(gather, max_sms, True),
        }
        seconds = per_call(contenders, lambda rows: same_bytes({"": expected, **rows}), repeats, 3)
        share = seconds["both"] / (seconds["alone"] + step)
        result.add(str(max_sms), *map(harness.duration, seconds.values()), f"{share:.0%}")
    return result


def sorting_once(width: int, repeats: int) -> dict[str, float]:
    table = make_table(width, torch.float32, shrink=TABLE_SHRINK)
    store = rowfeed.FeatureStore(table, **ON_GPU)
    ids = random_ids(table)
    ids_on_gpu = ids.to(DEVICE)
    out = torch.empty(len(ids), width, device=DEVICE)
    pieces = list(zip(ids_on_gpu.split(UNSORTED_IDS), out.split(UNSORTED_IDS), strict=True))

    def in_pieces() -> torch.Tensor:
        for piece, target in pieces:
            store.gather(piece, target)
        return out

    contenders = {
        "torch": lambda: table[ids].to(DEVICE),
        "unsorted": in_pieces,
        "whole": lambda: store[ids_on_gpu],
    }
    return per_call(contenders, same_bytes, repeats, calls=2)


def sorting(repeats: int) -> harness.Table:
    result = harness.Table(
        "Gathers from pinned memory, which are sorted for rows of up to 512 bytes",
        [
            "Row bytes",
            "`t[ids].cuda()`",
            "In pieces, never sorted",
            "`store[ids]`",
            "Of the pieces",
        ],
        note="Rows of 512 and 528 bytes are nearly alike, so they show what sorting gains there.",
    )
    for width in (16, 128, 132):
        seconds = sorting_once(width, repeats)
        share = seconds["whole"] / seconds["unsorted"]
        result.add(str(4 * width), *map(harness.duration, seconds.values()), f"{share:.0%}")
    return result


WORKLOADS = {"host_copy": host_copy, "capped": capped, "sorting": sorting}


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    return run_on_gpu(WORKLOADS, settings)


if __name__ == "__main__":
    harness.main(__doc__, WORKLOADS, run, packages=["torch"])
