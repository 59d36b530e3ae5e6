"""Exchanges whose ids and rows stay on the GPU.

Ranks that are threads share one GPU, so these kernels run on any machine that has one. The costs
are counted between processes on NCCL.
"""

import driver as cuda
import numpy as np
import pytest
import rowfeed
from nccl import on_nccl_ranks
from thread_ranks import on_threads

COUNT = 600
_random = np.random.default_rng(0)
ROWS = _random.normal(size=(COUNT, 7)).astype(np.float32)
SPARSE = _random.integers(-(2**63), 2**63 - 1, COUNT)
DENSE = np.arange(COUNT)
OWNERS = _random.integers(3, size=COUNT)
# The id of each row, and the book.
TABLES = {
    "owners": (DENSE, rowfeed.Book(OWNERS)),
    "ranges": (DENSE + 5, rowfeed.RangeBook([5, 200, 201, COUNT + 5])),
    "hashed": (SPARSE, rowfeed.HashBook(3)),
    "sparse": (SPARSE, rowfeed.Book(OWNERS, ids=SPARSE)),
}


def connect(comm, lost=(), **options):
    """Ranks 0 and 1 map each other, and rank 2 is remote. No rank holds the rows in `lost`."""
    tables = {}
    for name, (ids, book) in TABLES.items():
        mine = (book.owner(ids) == comm.rank) & ~np.isin(DENSE, lost)
        tables[name] = rowfeed.FeatureStore(ROWS[mine], ids=ids[mine], **options), book
    return rowfeed.PartitionedStore(tables, comm, map_same_host=comm.rank != 2)


def exchange(parts, request, gpu=0, **options):
    """The rows of `{name: ids}`, by way of that GPU."""
    out = {name: cuda.filled((*np.shape(ids), 7), "float32", gpu) for name, ids in request.items()}
    parts.exchange({n: cuda.Array(ids, gpu) for n, ids in request.items()}, out=out, **options)
    return {name: rows.read() for name, rows in out.items()}


def assert_found(parts, rows):
    found = exchange(parts, {name: ids[rows] for name, (ids, _) in TABLES.items()})
    for one in found.values():
        np.testing.assert_array_equal(one, ROWS[rows])


def test_every_kind_of_book_is_read_on_the_gpu_and_counts_as_on_the_host():
    def run(comm, engine):
        rows = np.random.default_rng(comm.rank).integers(COUNT, size=(111, 3))
        parts, on_host = connect(comm), connect(comm)
        assert_found(parts, rows)
        assert engine.calls_on_gpu == 2
        on_host.exchange({name: ids[rows] for name, (ids, _) in TABLES.items()})
        assert parts.stats() == on_host.stats()

    on_threads(run)


def test_ids_of_any_integer_type_and_stride():
    def run(comm, _):
        parts = connect(comm)
        for dtype in "uint8", "int16", "uint32", "uint64":
            ids = cuda.Array(np.arange(200, dtype=dtype)).view(lambda whole: whole[::3])
            out = cuda.filled((67, 7), "float32")
            parts.exchange({"owners": ids}, out={"owners": out})
            np.testing.assert_array_equal(out.read(), ROWS[:200:3])
        assert_found(parts, DENSE[:0])

    on_threads(run)


def test_ranks_on_the_host_and_ranks_that_ask_for_nothing_take_part():
    def run(comm, engine):
        parts = connect(comm)
        if comm.rank == 0:
            np.testing.assert_array_equal(parts.exchange({"hashed": SPARSE})["hashed"], ROWS)
        elif comm.rank == 1:
            assert_found(parts, DENSE)
        else:
            parts.exchange({})
        assert engine.calls_on_gpu == [0, 2, 2][comm.rank]

    on_threads(run)


def test_absent_ids_are_filled_wherever_they_are_found_to_be_absent():
    lost = DENSE[::4]

    def run(comm, engine):
        # No book gives the first id an owner but the hash, and the others come twice.
        request = {name: np.r_[COUNT + 5, ids, ids] for name, (ids, _) in TABLES.items()}
        filled = np.where(np.isin(DENSE, lost)[:, None], np.float32(2.5), ROWS)
        for found in exchange(connect(comm, lost), request, missing=2.5).values():
            np.testing.assert_array_equal(found, np.r_[np.full((1, 7), 2.5), filled, filled])
        assert engine.calls_on_gpu == 2

    on_threads(run)


@pytest.mark.parametrize(
    ("owner", "message"),
    [
        (0, "rank 0: .*ids.1. is {}, .* but rank 0's store does not hold it"),
        (1, "rank 0: .*ids.1. is {}, .* but rank 1's store does not hold it"),
        (2, "rank 2: asked by rank 0: .* gives id {} to this rank's partition"),
        (None, "rank 0: .*ids.1. is {}, but the book covers only"),
    ],
)
def test_a_bad_id_fails_all_ranks_and_writes_no_output(owner, message):
    bad = COUNT if owner is None else DENSE[np.equal(OWNERS, owner)][-1]

    def run(comm, _):
        parts = connect(comm, lost=[bad])
        ids = cuda.Array(np.array([1, bad if comm.rank == 0 else 2, 3]))
        out = cuda.filled((3, 7), "float32")
        before = out.read().tobytes()
        with pytest.raises(IndexError, match=message.format(bad)):
            parts.exchange({"owners": ids}, out={"owners": out})
        assert out.read().tobytes() == before
        assert_found(parts, DENSE[:50])

    on_threads(run)


def connect_on_nccl(join, count):
    """Rank r's GPU has the rows of the ids r, r + 2 and so on. Each value is the row's id."""
    ids = np.arange(join.rank, count, 2)
    rows = np.repeat(ids.astype(np.float32)[:, None], 7, axis=1)
    store = rowfeed.FeatureStore(rows, ids=ids, split_ratio=1, device_groups=[[join.rank]])
    tables = {"x": (store, np.arange(count) % 2)}
    return rowfeed.PartitionedStore(tables, join(), map_same_host=False)


def count_costs(join):
    parts, spent = connect_on_nccl(join, 4000), []
    for count in 4000, 4000, 4000, 40, 4000:  # the first ones fill the pools
        wanted = np.random.default_rng(count).permutation(count)
        ids, out = cuda.Array(wanted, join.rank), cuda.filled((count, 7), "float32", join.rank)
        with cuda.costs() as costs:
            parts.exchange({"x": ids}, out={"x": out})
        assert (out.read() == wanted[:, None]).all()
        spent.append(costs)
    return spent[-2:]


@pytest.mark.simulated
def test_an_exchange_between_gpus_moves_no_id_or_row_through_the_host():
    for few, many in on_nccl_ranks(2, count_costs):
        # The first all-to-all has 16 KiB, whatever is asked for. The rest is sizes and statuses.
        assert few.host_to_device_bytes == many.host_to_device_bytes < 18 << 10
        assert few.device_to_host_bytes == many.device_to_host_bytes < 17 << 10
        assert few.launches == many.launches
        assert many.allocation_calls == 0


def count_groups(join):
    """Rank 0 asks for 17 MiB, which is two rounds for two ranks that go by the host."""
    mine = np.full((17, 1 << 18), join.rank, np.float32)
    store = rowfeed.FeatureStore(mine, ids=np.arange(17) + 17 * join.rank)
    tables = {"x": (store, rowfeed.RangeBook([0, 17, 34]))}
    parts = rowfeed.PartitionedStore(tables, join(), map_same_host=False)
    wanted = np.arange(17, 34) if join.rank == 0 else np.arange(1)
    groups = []
    for on_gpu in True, join.rank == 1:
        before = cuda.calls("ncclGroupEnd")
        if on_gpu:
            out = cuda.filled((len(wanted), 1 << 18), "float32", join.rank)
            found = parts.exchange({"x": cuda.Array(wanted, join.rank)}, out={"x": out})["x"].read()
        else:
            found = parts.exchange({"x": wanted})["x"]
        assert (found == 1 - join.rank).all()
        groups.append(cuda.calls("ncclGroupEnd") - before)
    return groups


@pytest.mark.simulated
def test_sizes_ids_and_rows_are_one_group_each_unless_a_rank_uses_the_host():
    assert on_nccl_ranks(2, count_groups) == [[3, 4], [3, 4]]


def serve_unpinned_rows(join):
    if join.rank == 1:
        cuda.fail("cuMemHostRegister_v2", times=100)
    ids = np.arange(join.rank, COUNT, 2)
    tables = {"x": (rowfeed.FeatureStore(ROWS[ids], ids=ids), DENSE % 2)}
    parts = rowfeed.PartitionedStore(tables, join(), map_same_host=False)
    for wanted in DENSE, DENSE[: COUNT * (1 - join.rank)]:
        request = {"x": wanted} if len(wanted) else {}
        for found in exchange(parts, request, join.rank).values():
            np.testing.assert_array_equal(found, ROWS)
    return cuda.calls("exchange_route")


@pytest.mark.simulated
def test_a_rank_whose_gpu_cannot_read_its_rows_goes_through_the_host():
    assert on_nccl_ranks(2, serve_unpinned_rows) == [2, 0]


def fail_each_call(join, call, status):
    """Fails the first such call of an exchange on rank 1, then the second, and so on."""
    parts, wanted = connect_on_nccl(join, 40), np.arange(40)
    ids = cuda.Array(wanted, join.rank)
    outcomes = []
    for skip in range(9):
        out = cuda.filled((40, 7), "float32", join.rank)
        rowfeed.release_scratch()
        if join.rank == 1:
            cuda.fail(call, skip, status=status)
        try:
            parts.exchange({"x": ids}, out={"x": out})
            outcomes.append("done")
        except (RuntimeError, MemoryError) as error:
            outcomes.append("shared" if str(error).startswith("rank 1: ") else "own")
        assert cuda.violation() == ""
        cuda.driver.cudasim_reset()  # drops a failure that was not reached
        assert outcomes[-1] != "done" or (out.read() == wanted[:, None]).all()
    return outcomes


@pytest.mark.simulated
def test_a_rank_whose_gpu_has_no_room_goes_through_the_host():
    assert on_nccl_ranks(2, fail_each_call, "cuMemAlloc_v2", 2) == [["done"] * 9] * 2


@pytest.mark.simulated
def test_a_failed_launch_strands_no_rank():
    other, failing = on_nccl_ranks(2, fail_each_call, "cuLaunchKernel", 999)
    assert set(failing) == {"shared", "own", "done"}
    # Only the last gathers, which come after all messages, fail one rank alone.
    assert other == ["done" if outcome == "own" else outcome for outcome in failing]
