"""Prints the host's time for one small GPU gather, without the time inside the simulated driver.

What is left is rowfeed's own, in Python and in Rust. A real driver adds its launch, and PyTorch its
allocator where there is no `out`.
"""

import statistics
import time

import driver as cuda
import numpy as np
import rowfeed
import torch
from simulated_torch import simulated_torch

CALLS = 200
ROUNDS = 15


def microseconds(call):
    rounds = []
    for _ in range(ROUNDS):
        cuda.driver.cudasim_drain()
        in_driver = cuda.count("driver_nanoseconds")
        start = time.perf_counter_ns()
        for _ in range(CALLS):
            call()
        elapsed = time.perf_counter_ns() - start
        rounds.append(elapsed - (cuda.count("driver_nanoseconds") - in_driver))
    return statistics.median(rounds) / CALLS / 1000


def main():
    store = rowfeed.FeatureStore(np.ones((100, 4), "float32"), split_ratio=1, device=0)
    values = np.arange(8)
    with simulated_torch() as simulated:
        ids = simulated.tensor(values)
        host_ids = torch.from_numpy(values)
        out = simulated.tensor(store[values])
        simulated.empty = lambda *_: out
        other_ids = cuda.Array(values)
        other_out = cuda.Array(store[values])
        calls = {
            "gather(ids, out), PyTorch": lambda: store.gather(ids, out),
            "store[ids], PyTorch": lambda: store[ids],
            "store[ids], PyTorch, ids on the host": lambda: store[host_ids],
            "gather(ids, out), DLPack": lambda: store.gather(other_ids, other_out),
        }
        for name, call in calls.items():
            print(f"{name}: {microseconds(call):.1f} µs")


if __name__ == "__main__":
    main()
