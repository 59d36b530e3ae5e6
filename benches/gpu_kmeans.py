"""The parts of k-means that stay on the GPUs, against PyTorch.

With ROWFEED_BENCH_REHEARSE=1 the same code runs on the CPU at a small size, to try the script.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import rowfeed
import torch

from benches import harness
from benches.gpu import DEVICE, REHEARSAL, SHRINK, per_call, torch_labels

COLUMNS = 128
ITERATIONS = 10


def compare_objectives(rows: torch.Tensor, tolerance: float) -> Callable[[Mapping[str, Any]], None]:
    """A check that all contenders' centroids are about as good as the first one's."""

    def objective(centroids: Any) -> float:
        centroids = torch.as_tensor(centroids, device=DEVICE)
        return float((rows - centroids[torch_labels(rows, centroids)]).square().sum())

    def check(outputs: Mapping[str, Any]) -> None:
        theirs, *others = map(objective, outputs.values())
        for ours in others:
            if abs(ours / theirs - 1) > tolerance:
                raise harness.BenchmarkError(f"the objectives differ: {ours} against {theirs}")

    return check


def torch_lloyd(rows: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    """It never waits for the GPU."""
    ones = rows.new_ones(len(rows), 1)
    for _ in range(ITERATIONS):
        labels = torch_labels(rows, centroids)
        sums = torch.zeros_like(centroids).index_add_(0, labels, rows)
        counts = rows.new_zeros(len(centroids), 1).index_add_(0, labels, ones)
        centroids = sums / counts.clamp(min=1)
    return centroids


def placements() -> dict[str, dict[str, Any]]:
    """Options for each way of adding up the sums that this machine can run."""
    if REHEARSAL:
        return {"the CPU": {}}
    unique_id = rowfeed.Communicator.nccl_unique_id()
    ways: dict[str, dict[str, Any]] = {
        "one GPU": {},
        "one rank over NCCL": {"comm": rowfeed.Communicator.nccl(unique_id, 0, 1, device=0)},
    }
    count = torch.cuda.device_count()
    if count > 1:
        ways[f"{count} GPUs"] = {"device": list(range(count))}
    return ways


def iteration(repeats: int) -> harness.Table:
    rows = torch.randn(200_000 // SHRINK, COLUMNS, device=DEVICE)
    start = rows[: 8192 // SHRINK].clone()

    def fit(options: Mapping[str, Any]) -> Callable[[], Any]:
        settings = {"init": start, "iterations": ITERATIONS, **options}
        return lambda: rowfeed.kmeans(rows, len(start), **settings).centroids

    ours = {name: fit(options) for name, options in placements().items()}
    contenders = {"torch": lambda: torch_lloyd(rows, start), **ours}
    seconds = per_call(contenders, compare_objectives(rows, 1e-3), repeats, calls=1)
    result = harness.Table(
        f"k-means with few rows for each centroid: {len(rows):,} rows, k = {len(start):,}",
        ["rowfeed on", "PyTorch on one GPU", "rowfeed", "Speed-up", "Target"],
        note=f"A fit of up to {ITERATIONS} iterations on {COLUMNS} columns, set-up included.",
    )
    for name in ours:
        times = map(harness.duration, (seconds["torch"], seconds[name]))
        result.add(name, *times, *harness.speedup(seconds["torch"] / seconds[name], 1))
    return result


def torch_plus_plus(rows: torch.Tensor, k: int) -> torch.Tensor:
    """It never waits for the GPU, and finds distances by a matrix product."""
    norms = rows.square().sum(1)
    odds = torch.ones_like(norms)
    centroids = rows.new_empty(k, rows.shape[1])
    for number in range(k):
        ends = odds.cumsum(0, dtype=torch.double)
        point = torch.rand(1, dtype=torch.double, device=rows.device) * ends[-1]
        drawn = torch.searchsorted(ends, point)
        centroids[number : number + 1] = rows[drawn]
        distances = torch.addmv(norms + norms[drawn], rows, centroids[number], alpha=-2)
        odds = distances.clamp(min=0) if number == 0 else odds.minimum(distances).clamp(min=0)
    return centroids


def plus_plus(repeats: int) -> harness.Table:
    rows = torch.randn(1_000_000 // SHRINK, COLUMNS, device=DEVICE)
    k = 64 if REHEARSAL else 512

    def draw(options: Mapping[str, Any]) -> Callable[[], Any]:
        return lambda: rowfeed.kmeans(rows, k, init="kmeans++", iterations=0, **options).centroids

    ours = {name: draw(options) for name, options in placements().items()}
    contenders = {"torch": lambda: torch_plus_plus(rows, k), **ours}
    # The contenders draw different rows.
    seconds = per_call(contenders, compare_objectives(rows, 0.05), repeats, calls=1)
    result = harness.Table(
        f"k-means++ on {len(rows):,} rows, k = {k}",
        ["rowfeed on", "PyTorch on one GPU", "rowfeed", "Speed-up", "Target"],
        note=f"The time for each centroid, on {COLUMNS} columns, set-up included.",
    )
    for name in ours:
        times = map(harness.duration, (seconds["torch"] / k, seconds[name] / k))
        result.add(name, *times, *harness.speedup(seconds["torch"] / seconds[name], 1))
    return result


WORKLOADS = {"iteration": iteration, "plus_plus": plus_plus}


def run(settings: harness.Settings) -> Iterator[harness.Table]:
    if not REHEARSAL and not torch.cuda.is_available():
        print("PyTorch sees no GPU, so the GPU benchmarks did not run.\n")
        return
    print(
        "A rehearsal on the CPU: no figure counts." if REHEARSAL else torch.cuda.get_device_name()
    )
    torch.set_num_threads(settings.threads)
    torch.set_float32_matmul_precision("highest")  # no TF32
    torch.manual_seed(0)
    for name in settings.workloads:
        yield WORKLOADS[name](settings.repeats)


if __name__ == "__main__":
    harness.main(__doc__, WORKLOADS, run, packages=["torch"])
