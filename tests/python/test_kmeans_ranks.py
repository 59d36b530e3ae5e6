"""The assigner and k-means on several real ranks, against one process."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import rowfeed
import torch
from ranks import on_ranks, raised

RANDOM = np.random.RandomState(0)
# Later rows are larger, so that each rank alone would choose another scale for its sums.
ROWS = (RANDOM.standard_normal((900, 11)) * np.geomspace(1, 1e4, 900)[:, None]).astype(np.float32)
WEIGHTS = RANDOM.uniform(-0.2, 1, 900).clip(0).astype(np.float32)
K = 20


def essence(result):
    stats = [(s.restart, s.objective, s.imbalance, s.splits) for s in result.stats]
    return result.centroids.tobytes(), stats, result.ending


def half(comm):
    return np.split(ROWS, 2)[comm.rank].copy()


def works(comm):
    """Whether the communicator still gives the right result."""
    ours = rowfeed.kmeans(half(comm), K, iterations=2, comm=comm)
    return essence(ours) == essence(rowfeed.kmeans(ROWS, K, iterations=2))


@pytest.mark.parametrize("edges", [[], [0, 3, 3, 700]])
def test_every_option_gives_the_bytes_of_one_process(edges):
    cases = [
        {},
        {"init": "kmeans++", "weights": WEIGHTS},
        {"init": np.zeros((K, 11))},  # all but one cluster start empty
        {"spherical": True, "restarts": 3, "seed": 9},
        {"max_rows_per_centroid": 10, "tolerance": 0.05, "weights": WEIGHTS},
        {"hierarchical": True},
    ]

    def run(comm):
        part = np.split(np.arange(900), edges)[comm.rank] if comm else slice(None)
        results = []
        for options in cases:
            local = {"weights": WEIGHTS[part]} if "weights" in options else {}
            results.append(
                rowfeed.kmeans(ROWS[part], K, iterations=5, comm=comm, **options | local)
            )
        return [essence(result) for result in results], np.stack([r.labels for r in results])

    alone, labels = run(None)
    essences, parts = zip(*on_ranks(len(edges) + 1, run), strict=True)
    assert all(essences == alone for essences in essences)
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), labels)


def test_an_assigner_counts_and_sums_over_all_ranks_and_labels_its_own():
    rows = RANDOM.randint(0, 256, (100, 6)).astype(np.uint8)
    centroids, ids = rows[:7].astype(np.float32), [99, 0, 2, 50, 2]

    def work(comm):
        assigner = rowfeed.Assigner(np.split(rows, [3, 3])[comm.rank], comm=comm)
        return assigner.count(), assigner.subset(ids), assigner.assign(centroids)

    labels = np.square(rows[:, None] - centroids).sum(axis=2).argmin(axis=1)
    members = np.eye(7)[labels].T
    for (count, subset, found), own in zip(
        on_ranks(3, work), np.split(labels, [3, 3]), strict=True
    ):
        assert count == 100
        np.testing.assert_array_equal(subset, rows[ids])
        np.testing.assert_array_equal(found.labels, own)
        np.testing.assert_array_equal(found.sums, members @ rows)
        np.testing.assert_array_equal(found.counts, members.sum(axis=1))


def test_traffic_does_not_grow_with_the_rows():
    def work(comm):
        totals = []
        for copies in (1, 16):
            rows, seen = np.tile(half(comm).round(), (copies, 1)), []
            options = {"iterations": 3, "init": ROWS[::45], "comm": comm}
            rowfeed.kmeans(rows, K, progress=lambda _, s=seen: s.append(comm.stats()), **options)
            totals.append({name: seen[2][name] - seen[1][name] for name in seen[0]})
        return totals

    few, many = on_ranks(2, work)[0]
    assert few == many and K * 11 * 4 < few["bytes_sent"] < K * 11 * 6  # small integers, in pairs


def test_a_fault_on_one_rank_is_named_on_all_and_the_next_call_works():
    def fail(_stats):
        raise ZeroDivisionError("planted")

    nan = ROWS[450:].copy()
    nan[7, 3] = np.nan
    faults = [
        ({"rows": nan}, ValueError, "rank 1: rows[7, 3] is NaN"),
        ({"rows": ROWS[:, :4]}, ValueError, "on rank 1 the number of columns is 4"),
        ({"rows": "absent.npy"}, FileNotFoundError, "absent.npy"),
        ({"rows": object()}, TypeError, "rank 1: rows"),
        ({"k": 21}, ValueError, "on rank 0 k is 20 and on rank 1 k is 21"),
        ({"k": "many"}, TypeError, "rank 1: k is 'many'"),
        ({"seed": 5}, ValueError, "on rank 1 seed is 5"),
        ({"init": "best"}, ValueError, "rank 1: init is 'best'"),
        ({"weights": [1.0]}, ValueError, "rank 1: weights has 1 values"),
        ({"iteratons": 3}, RuntimeError, "rank 1: TypeError: "),
        ({"progress": lambda _: False}, RuntimeError, "rank 1: the progress callback cancelled"),
        ({"progress": fail}, RuntimeError, "rank 1: the progress callback cancelled"),
    ]

    def work(comm):
        errors = []
        for fault, _, _ in faults:
            arguments = {"rows": half(comm), "k": K} | (fault if comm.rank else {})
            errors.append(raised(rowfeed.kmeans, comm=comm, **arguments))
            assert works(comm)
        return errors

    errors, own = on_ranks(2, work)
    for error, (_, kind, text) in zip(errors, faults, strict=True):
        assert isinstance(error, kind) and isinstance(error, rowfeed.Error) and text in str(error)
        assert "rank 1" in str(error)
    assert type(own[-1]) is ZeroDivisionError


def test_an_assigners_faults_on_one_rank_are_named_on_all():
    def work(comm):
        odd, rows = comm.rank == 1, torch.tensor(half(comm))
        assigner = rowfeed.Assigner(rows, comm=comm)
        errors = [
            raised(rowfeed.Assigner, rows, metric="cos" if odd else "l2", comm=comm),
            raised(assigner.subset, [900 if odd else 0]),
            raised(assigner.subset, [2**70 if odd else 0]),
            raised(assigner.assign, "centroids" if odd else ROWS[:3]),
            raised(assigner.assign, ROWS[odd : 3 + odd]),
            raised(assigner.subset, [0]) if odd else raised(assigner.assign, ROWS[:3]),
        ]
        assert assigner.assign(ROWS[:3]).counts.sum() == 900
        if odd:
            rows.share_memory_()
        return [*errors, raised(assigner.assign, ROWS[:3])], works(comm)

    (errors, usable), _ = on_ranks(2, work)
    parts = ["metric is 'cos'", "ids[0] is 900", "does not fit", "centroids", "checksum"]
    for error, part in zip(errors, [*parts, "the call is subset", "has moved"], strict=True):
        assert "rank 1" in str(error) and part in str(error)
    assert usable


@pytest.mark.parametrize("place", ["arguments", "collective"])
def test_ctrl_c_on_one_rank_cancels_all_and_the_next_call_works(place):
    def work(comm):
        class Rows:
            def __array__(self, *_, **__):
                if place == "arguments" and comm.rank == 1:
                    signal.raise_signal(signal.SIGINT)
                return half(comm)

        def interrupted(*arguments, **keywords):
            if place == "collective" and comm.rank == 1 and comm.stats()["calls"] == 40:
                signal.raise_signal(signal.SIGINT)
            return all_reduce(*arguments, **keywords)

        all_reduce, torch.distributed.all_reduce = torch.distributed.all_reduce, interrupted
        signal.signal(signal.SIGINT, signal.default_int_handler)
        error = raised(rowfeed.kmeans, Rows(), K, restarts=10**9, comm=comm)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return error, works(comm)

    (other, usable), (own, also_usable) = on_ranks(2, work)
    assert type(own) is KeyboardInterrupt and usable and also_usable
    assert isinstance(other, rowfeed.Error) and str(other) == "rank 1: the call was interrupted"


def test_a_rank_killed_in_the_middle_fails_the_others():
    def work(comm):
        def progress(_stats):
            if comm.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        return raised(rowfeed.kmeans, half(comm), K, progress=progress, comm=comm)

    assert isinstance(on_ranks(2, work, lost=[1])[0], ConnectionError)


def test_under_torchrun(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    (tmp_path / "job.py").write_text(
        "import numpy as np, rowfeed, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "comm = rowfeed.Communicator.from_torch()\n"
        "rows = np.split(np.load('rows.npy'), [100])[comm.rank]\n"
        "seed = rowfeed.sync_random_seed(7 + comm.rank)\n"
        "np.save(f'{comm.rank}.npy', rowfeed.kmeans(rows, 20, seed=seed, comm=comm).centroids)\n"
        "dist.destroy_process_group()\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, *loopback, "job.py"], cwd=tmp_path, env=env, check=True, timeout=150)
    alone = rowfeed.kmeans(ROWS, K, seed=7).centroids.tobytes()
    assert [np.load(tmp_path / f"{rank}.npy").tobytes() for rank in (0, 1)] == [alone] * 2
