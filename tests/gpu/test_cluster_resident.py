"""k-means keeps its sums, centroids and draws on the GPUs, and still gives the CPU's bytes."""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import driver as cuda
import numpy as np
import pytest
import rowfeed
from nccl import on_nccl_ranks
from rowfeed import UnifiedTensor, kmeans
from rowfeed._library import ffi, interruptible
from test_cluster import HOSTILE, ROOM, ThreadEngine, all_gpus, noise, outcome

# GPU 3 is no peer of the others.
DEVICES = pytest.mark.parametrize("device", [[0], [1, 0, 3]], ids=["one GPU", "three GPUs"])
K = 6
# The clusters' weights, the objective's limbs and two flags.
REPORT_BYTES = 8 * (K + 12)


def iteration_costs(rows, **options):
    """The result of a fit, and the costs of each of its iterations but the first."""
    totals = []
    result = kmeans(rows, K, progress=lambda _: totals.append(cuda.costs_so_far()), **options)
    return result, [later - earlier for earlier, later in itertools.pairwise(totals)]


def assert_steady(costs):
    assert len(costs) == 2
    for spent in costs:
        assert 0 < spent.synchronizations <= 2
        assert (spent.allocation_calls, spent.host_to_device_bytes) == (0, 0)
        assert 8 * K <= spent.device_to_host_bytes <= REPORT_BYTES


@pytest.mark.simulated
@DEVICES
@pytest.mark.parametrize(
    "options", [{}, {"spherical": True, "weights": np.arange(300) % 7}], ids=["plain", "spherical"]
)
def test_an_iteration_waits_twice_and_sends_the_host_only_the_clusters_weights(device, options):
    rows = noise(300, 20)
    result, costs = iteration_costs(rows, device=device, iterations=3, **options)
    assert_steady(costs)
    assert outcome(result) == outcome(kmeans(rows, K, iterations=3, **options))


@pytest.mark.simulated
@DEVICES
def test_refilling_empty_clusters_sends_the_host_less_than_a_byte_for_each_row(device):
    rows = noise(1000, 3)
    with cuda.costs() as spent:
        found = kmeans(rows, K, init=np.full((K, 3), 9.0), iterations=1, device=device)
    assert found.stats[0].splits == K - 1
    assert spent.device_to_host_bytes < len(rows)


def plus_plus_costs(rows, k, **options):
    with cuda.costs() as spent:
        found = kmeans(rows, k, init="kmeans++", iterations=0, **options)
    return found.centroids.tobytes(), spent


@pytest.mark.simulated
@DEVICES
def test_plus_plus_waits_as_often_for_any_k_and_sends_the_host_only_the_centroids(device):
    rows = noise(90, 4)
    plus_plus_costs(rows, 2, device=device)  # fills the pools
    _, few = plus_plus_costs(rows, 2, device=device)
    centroids, many = plus_plus_costs(rows, 20, device=device)
    assert many.synchronizations == few.synchronizations
    assert many.device_to_host_bytes == len(centroids)
    assert centroids == kmeans(rows, 20, init="kmeans++", iterations=0).centroids.tobytes()


@pytest.mark.parametrize("spherical", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in HOSTILE if kind != "zeros"])
@pytest.mark.filterwarnings("ignore:.*distinct")
def test_hostile_rows_and_weights(kind, spherical):
    rows = HOSTILE[kind]((40, 5))
    weights = np.exp(noise(40, seed=2) * 8) * (np.arange(40) % 5 != 3)
    options = {"init": "kmeans++", "iterations": 2, "spherical": spherical, "weights": weights}
    assert outcome(kmeans(rows, 3, device=0, **options)) == outcome(kmeans(rows, 3, **options))


def test_a_mean_is_of_the_exact_sum_rounded_once():
    # The first two rows put the mean halfway between two float32s, and the third puts the sum
    # halfway between two float64s. So the last, however small, decides both roundings.
    lasts = [0, 2.0**-149, -(2.0**-149), 2.0**-60, -(2.0**-60), 2.0**-13, -(2.0**-13)]
    columns = [
        [sign * value for value in (2.0**50, 2.0**26 * odd, 2.0**-3 * third, last)]
        for sign, odd, third, last in itertools.product([1, -1], [1, 3], [1, -1], lasts)
    ]
    expected = np.array([math.fsum(column) / 4 for column in columns], "float32")
    assert expected[0] != expected[1]
    rows = np.array(columns, "float32").T.copy()
    found = kmeans(rows, 1, iterations=1, device=all_gpus()).centroids
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("seed", range(3))
def test_draws_among_many_rows_whose_odds_pass_64_bits(seed):
    rows = noise(5000, 1, seed=seed)
    # The GPUs' runs of rows are out of order.
    placed = UnifiedTensor([rows[:1700], rows[1700:2900], rows[2900:]], [0, all_gpus()[-1], 0])
    options = {"init": "kmeans++", "iterations": 0, "seed": seed}
    found = kmeans(placed, 3, **options).centroids
    assert found.tobytes() == kmeans(rows, 3, **options).centroids.tobytes()


def test_plus_plus_takes_row_0_once_every_row_is_on_a_centroid():
    rows = np.array([[-0.0, -0.0, 0], [0, 3, 4]] * 4, "float32")
    options = {"init": "kmeans++", "iterations": 0, "spherical": True}
    found = kmeans(rows, 4, device=all_gpus(), **options).centroids
    assert found.tobytes() == kmeans(rows, 4, **options).centroids.tobytes()
    assert found[2:].tobytes() == np.array([[1, -0.0, 0]] * 2, "float32").tobytes()


@pytest.mark.parametrize("options", [{"tolerance": 0.02}, {"restarts": 3}], ids=str)
def test_runs_end_where_those_of_the_cpu_do(options):
    rows = noise(60, 2)
    found = kmeans(rows, 3, device=0, **options)
    assert found.ending == "converged"
    assert outcome(found) == outcome(kmeans(rows, 3, **options))


def test_a_checkpoint_has_the_centroids_that_were_on_the_gpu(tmp_path):
    rows = noise(100, 3)
    options = {"iterations": 3, "restarts": 2}
    saved = {"checkpoint": tmp_path / "fit", **options}
    with pytest.raises(rowfeed.Error, match="cancelled"):
        kmeans(rows, 5, device=0, progress=lambda stats: stats.iteration < 1, **saved)
    with pytest.raises(rowfeed.Error, match="cancelled"):
        kmeans(rows, 5, progress=lambda stats: stats.restart < 1, **saved)
    assert outcome(kmeans(rows, 5, device=0, **saved)) == outcome(kmeans(rows, 5, **options))


@pytest.mark.simulated
def test_an_interrupt_calls_off_the_work_that_is_queued(monkeypatch):
    # Rows stream in blocks of 128. One has run, and the next are queued, when the hook says stop.
    monkeypatch.setenv(ROOM, str(4 * 128 * 32))
    assigner = rowfeed.Assigner(noise(4000, 8), device=0)
    one_block = 128 * 2000 * 8  # multiply-adds
    start = cuda.count("instructions")
    stops = []

    @ffi.callback("int32_t(void *)")
    def should_stop(_):
        if cuda.count("instructions") > start + 2 * one_block:
            stops.append(cuda.count("instructions"))
        return len(stops)

    with interruptible(should_stop), pytest.raises(rowfeed.Error, match="interrupted"):
        assigner.assign(noise(2000, 8))
    assert 0 < cuda.count("instructions") - stops[0] < one_block


ROWS = noise(200, 21)
RANK_OPTIONS = [
    {"iterations": 3, "init": "kmeans++", "spherical": True},
    {"iterations": 2, "init": np.full((K, 21), 9.0)},
]


def of_all_ranks(result):
    return outcome(result)[:-1]


def cluster_over_nccl(join):
    comm = join()
    mine = np.split(ROWS, [70, 70])[comm.rank]
    # The communicator's GPU need not be the first, or the only one.
    place = {"comm": comm, "device": [4, 2] if comm.rank == 2 else comm.rank}
    found = [of_all_ranks(kmeans(mine, K, **place, **options)) for options in RANK_OPTIONS]
    _, costs = iteration_costs(mine, iterations=3, **place)
    assert_steady(costs)

    _, few = plus_plus_costs(mine, 2, **place)
    _, many = plus_plus_costs(mine, 12, **place)
    assert many.synchronizations == few.synchronizations

    for last in (0, 2):  # the cancel travels with the next sums, or with the end of the run
        heard = []

        def progress(stats, last=last, heard=heard):
            heard.append(stats.iteration)
            return comm.rank != 1 or stats.iteration != last

        with pytest.raises(rowfeed.Error, match="rank 1: the progress callback cancelled"):
            kmeans(mine, K, iterations=3, progress=progress, **place)
        assert heard[-1] == last

    place["device"] = "cpu" if comm.rank == 0 else comm.rank
    return [*found, of_all_ranks(kmeans(mine, K, **place, **RANK_OPTIONS[0]))]


@pytest.mark.simulated
def test_ranks_over_nccl_keep_to_their_gpus_and_fail_together():
    alone = [of_all_ranks(kmeans(ROWS, K, **options)) for options in RANK_OPTIONS]
    assert on_nccl_ranks(3, cluster_over_nccl) == [[*alone, alone[0]]] * 3


def draw_in_batches(join):
    comm = join()
    mine = np.split(ROWS[:80, :2], [30])[comm.rank]
    found = kmeans(mine, 70, init="kmeans++", iterations=0, comm=comm, device=comm.rank)
    return found.centroids.tobytes()


def test_ranks_draw_more_centroids_than_they_queue_at_once():
    alone = kmeans(ROWS[:80, :2], 70, init="kmeans++", iterations=0).centroids.tobytes()
    assert on_nccl_ranks(2, draw_in_batches) == [alone] * 2


def fail_to_launch(join):
    comm = join()
    options = {"iterations": 3, "comm": comm, "device": comm.rank}
    mine = np.split(ROWS, 2)[comm.rank]

    def fail_next_launch(_):
        if comm.rank == 1:
            cuda.fail("cuLaunchKernel", status=2)

    with pytest.raises(rowfeed.Error, match=r"rank 1: .*cuLaunchKernel"):
        kmeans(mine, K, progress=fail_next_launch, **options)
    return kmeans(mine, K, **options).centroids.tobytes()


@pytest.mark.simulated
def test_a_pass_that_fails_on_one_rank_fails_on_all_and_the_next_call_works():
    alone = kmeans(ROWS, K, iterations=3).centroids.tobytes()
    assert on_nccl_ranks(2, fail_to_launch) == [alone] * 2


class GpuThreadEngine(ThreadEngine):
    """It moves GPU memory but cannot sum it, like a torch.distributed group on NCCL."""

    gpu = 0
    longest_sum = 0

    def sum(self, values):
        self.longest_sum = max(self.longest_sum, len(values))
        super().sum(values)

    def all_to_all_on_gpu(self, send, send_bytes, receive, receive_bytes, stream):
        (size,) = {*send_bytes, *receive_bytes}
        with cuda.on(self.gpu):
            cuda.call("cuStreamSynchronize", stream)
            sources = np.frombuffer(self.everyones(send.to_bytes(8, "little")), "uint64")
            for rank, source in enumerate(sources.tolist()):
                to = receive + rank * size
                cuda.call("cuMemcpyDtoDAsync_v2", to, source + self.rank * size, size, stream)
            cuda.call("cuStreamSynchronize", stream)
        self.barrier.wait(20)


def test_ranks_whose_engine_only_moves_gpu_memory_keep_their_sums_there_too():
    slots = [b""] * 3
    barrier = threading.Barrier(3)

    def fit(rank, mine):
        engine = GpuThreadEngine(rank, slots, barrier)
        comm = rowfeed.Communicator._from_engine(engine)
        options = {"iterations": 3, "init": ROWS[:K], "device": 0, "comm": comm}
        with pytest.raises(rowfeed.Error, match="rank 2: the progress callback cancelled"):
            kmeans(mine, K, progress=lambda _: rank != 2, **options)
        return of_all_ranks(kmeans(mine, K, **options)), engine.longest_sum < 8 * K * 21

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(fit, range(3), np.split(ROWS, [70, 70])))
    assert found == [(of_all_ranks(kmeans(ROWS, K, iterations=3, init=ROWS[:K])), True)] * 3
