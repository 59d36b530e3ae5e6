"""Gathers and k-means on GPU 0, against PyTorch.

With ROWFEED_BENCH_REHEARSE=1 the same code runs on the CPU at a small size, to try the script.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import rowfeed
import torch

from benches import harness
from benches.gather import IDS, SHAPES, make_table, same_bytes

REHEARSAL = bool(os.environ.get("ROWFEED_BENCH_REHEARSE"))
DEVICE = "cpu" if REHEARSAL else "cuda:0"
SHRINK = 64 if REHEARSAL else 1
ITERATIONS = 5
CALLS = 20
# With the table's 2 GiB, this keeps a gather's reads and writes out of an L2 cache of about 50 MB.
OUTPUT_BYTES = (1 << 30) // SHRINK


def per_call(
    contenders: Mapping[str, Callable[[], Any]],
    check: Callable[[Mapping[str, Any]], None],
    repeats: int,
    calls: int,
) -> dict[str, float]:
    """Seconds for each of `calls` calls in a row, up to the end of their work on the GPU."""

    def finished(contender: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            for _ in range(calls - 1):
                contender()
            output = contender()
            if not REHEARSAL:
                torch.cuda.synchronize()
            return output

        return run

    whole = {name: finished(contender) for name, contender in contenders.items()}
    return {
        name: s / calls
        for name, s in harness.median_times(whole, check=check, repeats=repeats).items()
    }


class Timing(NamedTuple):
    kernel: float  # seconds on the GPU
    call: float  # seconds on the host, to queue that work


def queue_calls(call: Callable[[int], Any]) -> float:
    start = time.perf_counter()
    for number in range(CALLS):
        call(number)
    return (time.perf_counter() - start) / CALLS


def time_apart(call: Callable[[int], Any]) -> Timing:
    """Queues calls on a stream that is held, so that events around them see no wait for Python."""
    if REHEARSAL:
        seconds = queue_calls(call)
        return Timing(seconds, seconds)
    for held_cycles in [20_000_000, 200_000_000, 2_000_000_000]:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        torch.cuda._sleep(held_cycles)
        start.record()
        seconds = queue_calls(call)
        end.record()
        was_held = not start.query()
        end.synchronize()
        if was_held:
            return Timing(start.elapsed_time(end) / 1000 / CALLS, seconds)
    raise harness.BenchmarkError("a call waits for its stream, so its kernel cannot be timed")


def gather_once(table: torch.Tensor, repeats: int) -> dict[str, Timing]:
    tensor = rowfeed.UnifiedTensor(table)
    count = IDS // SHRINK
    ids = torch.randint(len(table), (CALLS, count), device=DEVICE).unbind()
    pieces = table[: len(table) // count * count].split(count)
    room = table.new_zeros(max(OUTPUT_BYTES // pieces[0].nbytes, 1), count, table.shape[1])
    outs = [room[number % len(room)] for number in range(CALLS)]
    sources = [pieces[number % len(pieces)] for number in range(CALLS)]
    contenders: dict[str, Callable[[int], Any]] = {
        "copy": lambda i: outs[i].copy_(sources[i]),
        "index_select": lambda i: torch.index_select(table, 0, ids[i], out=outs[i]),
        "rowfeed": lambda i: tensor.gather(ids[i], out=outs[i]),
    }
    expected = contenders["index_select"](0).clone()
    contenders["copy"](0)
    same_bytes({"index_select": expected, "rowfeed": contenders["rowfeed"](0)})

    turns: dict[str, list[Timing]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            room.zero_()  # pushes the last turn's rows out of the cache
            turns[name].append(time_apart(contender))
    return {
        name: Timing(*map(statistics.median, zip(*timings, strict=True)))
        for name, timings in turns.items()
    }


def gather(repeats: int) -> harness.Table:
    kernels = ["Copy", "`index_select`", "rowfeed"]
    calls = ["`index_select`'s call", "rowfeed's call"]
    result = harness.Table(
        "Gather from GPU memory",
        ["Row", *kernels, "Of the copy", "Speed-up", "Target", *calls],
        note=f"Kernels by CUDA events, and the Python calls apart. {IDS:,} new ids for each call.",
    )
    words = make_table(1, torch.float32, shrink=SHRINK).to(DEVICE).flatten()
    for name, (width, dtype) in SHAPES.items():
        values = words.view(dtype)
        timings = gather_once(values[: len(values) // width * width].view(-1, width), repeats)
        copy, theirs, ours = timings.values()
        share = copy.kernel / ours.kernel
        result.add(
            name.replace("x", " "),
            *(harness.duration(timing.kernel) for timing in (copy, theirs, ours)),
            f"{share:.0%}, {harness.verdict('80%', share >= 0.8)}",
            *harness.speedup(theirs.kernel / ours.kernel, 1),
            *(harness.duration(timing.call) for timing in (theirs, ours)),
        )
    return result


def tiers(repeats: int) -> harness.Table:
    table = make_table(*SHAPES["100xf32"], shrink=SHRINK)
    # Zipf's law: the chance of a row is inversely proportional to its rank.
    ranks = torch.randperm(len(table))
    ids = ranks.argsort()[(len(table) ** torch.rand(IDS // SHRINK, dtype=torch.double)).long() - 1]
    share: dict[str, Any] = {"split_ratio": 0.2, "device_groups": [[0]], "device": 0}
    store = rowfeed.FeatureStore(table, hotness=-ranks, **({} if REHEARSAL else share))
    contenders = {"torch": lambda: table[ids].to(DEVICE), "rowfeed": lambda: store[ids]}
    seconds = per_call(contenders, same_bytes, repeats, calls=3)
    stats = store.stats()
    result = harness.Table(
        "20% of the rows on the GPU, power-law ids on the host",
        ["Row", "`t[ids].cuda()`", "`store[ids]`", "Speed-up", "Target"],
        note=", ".join(f"{name} {value:,}" for name, value in stats.items() if "hits" in name),
    )
    ratio = harness.speedup(seconds["torch"] / seconds["rowfeed"], 10)
    result.add("100 f32", *map(harness.duration, seconds.values()), *ratio)
    return result


def torch_labels(rows: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    norms = centroids.square().sum(1)
    tiles = (torch.addmm(norms, tile, centroids.t(), alpha=-2) for tile in rows.split(16384))
    return torch.cat([tile.argmin(1) for tile in tiles])


def torch_kmeans(rows: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    for _ in range(ITERATIONS):
        labels = torch_labels(rows, centroids)
        sums = torch.zeros_like(centroids).index_add_(0, labels, rows)
        centroids = sums / torch.bincount(labels, minlength=len(sums)).clamp(min=1)[:, None]
    return centroids


def kmeans_once(dim: int, repeats: int) -> dict[str, float]:
    rows = torch.randn(1_000_000 // SHRINK, dim, device=DEVICE)
    start = rows[: 4096 // SHRINK].clone()

    def check(outputs: Mapping[str, Any]) -> None:
        found = [torch.as_tensor(centroids, device=DEVICE) for centroids in outputs.values()]
        theirs, ours = (float((rows - c[torch_labels(rows, c)]).square().sum()) for c in found)
        if abs(ours / theirs - 1) > 1e-3:
            raise harness.BenchmarkError(f"the objectives differ: {ours} against {theirs}")

    contenders = {
        "torch": lambda: torch_kmeans(rows, start),
        "rowfeed": lambda: (
            rowfeed.kmeans(rows, len(start), init=start, iterations=ITERATIONS).centroids
        ),
    }
    return {name: s / ITERATIONS for name, s in per_call(contenders, check, repeats, 1).items()}


def kmeans(repeats: int) -> harness.Table:
    torch.set_float32_matmul_precision("highest")  # no TF32
    result = harness.Table(
        "A k-means iteration on 1 million rows, k = 4,096",
        ["Columns", "PyTorch", "rowfeed", "Speed-up", "Target"],
        note=f"The mean of {ITERATIONS} iterations, set-up included.",
    )
    for dim, target in [(32, 2), (128, 1)]:
        seconds = kmeans_once(dim, repeats)
        ratio = harness.speedup(seconds["torch"] / seconds["rowfeed"], target)
        result.add(f"d = {dim}", *map(harness.duration, seconds.values()), *ratio)
    return result


WORKLOADS = {"gather": gather, "tiers": tiers, "kmeans": kmeans}


def run_on_gpu(
    workloads: Mapping[str, Callable[[int], harness.Table]], settings: harness.Settings
) -> Iterator[harness.Table]:
    if not REHEARSAL and not torch.cuda.is_available():
        print("PyTorch sees no GPU, so the GPU benchmarks did not run.\n")
        return
    print(
        "A rehearsal on the CPU: no figure counts." if REHEARSAL else torch.cuda.get_device_name()
    )
    torch.set_num_threads(settings.threads)
    torch.manual_seed(0)
    for name in settings.workloads:
        yield workloads[name](settings.repeats)


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    return run_on_gpu(WORKLOADS, settings)


if __name__ == "__main__":
    harness.main(__doc__, WORKLOADS, run, packages=["torch"])
