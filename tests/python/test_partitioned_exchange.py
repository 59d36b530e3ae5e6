"""Connecting and exchanging, on real ranks."""

import concurrent.futures as futures
import os
import signal
import time

import numpy as np
import pytest
import rowfeed
import torch
from partitions import (
    CITES,
    IDS,
    LOOPBACK,
    TABLES,
    assert_error,
    assert_rows,
    connect,
    owned_by,
    owners,
    share,
    some_ids,
)
from processes import in_child
from ranks import on_ranks, raised

either_way = pytest.mark.parametrize("mapped", [False, True], ids=["network", "mapped"])


def cost(comm, parts, request):
    before = comm.stats()
    rows = parts.exchange(request)
    assert list(rows) == list(request)
    for name, ids in request.items():
        assert_rows(rows[name], ids, name)
    return {key: value - before[key] for key, value in comm.stats().items()}


@either_way
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("batches, rounds", [(9, 2), (200, 3)])
def test_any_number_of_tables_takes_three_collectives_at_most(batches, rounds, ranks, mapped):
    def work(comm):
        parts = connect(comm, map_same_host=mapped)
        shape = (40, batches if comm.rank == 0 else 1)
        request = {name: some_ids(comm.rank, shape, name) for name in reversed(TABLES)}
        return cost(comm, parts, request)["calls"], parts.stats()

    for calls, stats in on_ranks(ranks, work):
        remote = ranks > 1 and not mapped
        assert calls == (rounds if remote else 1)
        assert (stats["remote_rows"] > 0, stats["served_rows"] > 0) == (remote, remote)
        assert (stats["mapped_rows"] > 0) == (ranks > 1 and mapped)


@either_way
def test_a_rank_may_ask_for_nothing_or_be_asked_for_nothing(mapped):
    def work(comm):
        parts = connect(comm, map_same_host=mapped)
        cost(comm, parts, [{}, {"y": [], "x": owned_by(0, 3)}, {CITES: [5]}][comm.rank])
        assert cost(comm, parts, {})["calls"] == 1

    on_ranks(3, work)


def test_results_go_to_the_arrays_given():
    def work(comm):
        parts, ids = connect(comm, listen=LOOPBACK, map_same_host=False), some_ids(comm.rank)
        first, second = np.zeros((2, len(ids), 25), np.float32)
        assert parts.fetch("x", ids, out=first).result() is first
        assert_error(parts.fetch("x", ids, out=first[1:]).exception(), ValueError, "out has shape")
        error = raised(parts.exchange, {"x": ids}, out={"y": second} if comm.rank else None)
        assert_error(error, ValueError, "out must map names that are in ids")
        assert parts.exchange({"x": ids, "y": ids}, out={"x": second})["x"] is second
        assert_rows(first, ids)
        assert_rows(second, ids)

    on_ranks(2, work)


def test_results_follow_the_kind_of_their_ids():
    def work(comm):
        parts, ids = connect(comm, map_same_host=False), some_ids(comm.rank)
        rows = parts.exchange({"x": torch.from_numpy(ids).int()[::2], "y": ids.tolist(), CITES: 7})
        assert [type(value) for value in rows.values()] == [torch.Tensor, np.ndarray, np.ndarray]
        assert_rows(rows["x"], ids[::2])
        assert_rows(rows[CITES], 7, CITES)
        assert set(parts.names) == set(TABLES)
        assert (parts.shape(CITES), parts.dtype(CITES)) == (TABLES[CITES].shape, np.float16)

    on_ranks(2, work)


def test_a_collective_call_inside_agree_is_refused_and_the_ranks_stay_in_step():
    def work(comm):
        parts = connect(comm)
        for call in [comm.check, lambda: parts.exchange({}), comm.agree().__enter__]:
            with pytest.raises(Exception, match=r"disk|must come after"), comm.agree():
                if comm.rank == 0:
                    raise OSError("disk")
                call()
        return rowfeed.sync_random_seed(7 + comm.rank, comm=comm)

    assert on_ranks(2, work) == [7, 7]


class Interrupting:
    def __array__(self, *_, **__):
        raise KeyboardInterrupt


@either_way
def test_a_mistake_on_one_rank_is_named_on_all_and_the_next_call_works(mapped):
    mistakes = [
        ({"x": [1, IDS]}, IndexError, f"ids[1] is {IDS}, but the book covers only the {IDS} ids"),
        ({"x": [[0, 1], [IDS, 2]]}, IndexError, f"ids[1, 0] is {IDS}"),
        ({CITES: [-1]}, IndexError, "ids[0] is -1"),
        ({"x": [2**70]}, IndexError, "does not fit int64"),
        ({"z": [1]}, KeyError, "there is no table 'z'"),
        ({"y": [7]}, IndexError, "partition 9, but no rank holds that"),
        ({"y": [8]}, IndexError, "gives no owner"),
        ({"x": [1.5]}, TypeError, "float64"),
        ({5: [1]}, TypeError, "a table is named 5"),
        ([1, 2], TypeError, "must map names to ids"),
    ]

    def work(comm):
        tables = {name: share(name, comm.rank, 3) for name in TABLES}
        ids = np.setdiff1d(owned_by(comm.rank, 3), [7, 8])
        tables["y"] = rowfeed.FeatureStore(TABLES["y"][ids], ids=ids), owners("y", 3)
        tables["y"][1][[7, 8]] = 9, -1
        parts, good = (
            rowfeed.PartitionedStore(tables, comm, map_same_host=mapped),
            {"x": some_ids(0)},
        )
        for request, kind, cause in mistakes:
            error = raised(parts.exchange, request if comm.rank == 1 else good)
            assert_error(error, kind, cause, "" if comm.rank == 1 else "rank 1")
            cost(comm, parts, good)
        error = raised(parts.exchange, {"x": Interrupting()} if comm.rank == 1 else good)
        if comm.rank == 1:
            assert_error(error, KeyboardInterrupt)
        else:
            assert_error(error, rowfeed.Error, "rank 1: KeyboardInterrupt")
        cost(comm, parts, good)
        if comm.rank == 1:
            parts.close()
        assert_error(raised(parts.exchange, good), ValueError, "rank 1", "closed")

    on_ranks(3, work)


def test_ctrl_c_during_an_exchange_cancels_it_on_every_rank():
    def work(comm):
        parts, request = connect(comm, map_same_host=False), {"x": some_ids(0)}
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            time.sleep(1)
        error = raised(parts.exchange, request)
        cost(comm, parts, request)
        return error

    interrupted, other = on_ranks(2, work)
    assert_error(interrupted, KeyboardInterrupt)
    assert_error(other, rowfeed.Error, "rank 0", "interrupted")


def test_a_dead_rank_fails_the_exchange_and_is_named():
    def work(comm):
        parts = connect(comm, map_same_host=False)
        parts.exchange({})
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return raised(parts.exchange, {"x": some_ids(0)})

    first, _, last = on_ranks(3, work, lost=[1])
    assert_error(first, ConnectionError, "rank 1 died")
    assert_error(last, ConnectionError, "rank 1 died")


def test_a_rank_that_never_exchanges_is_named():
    def work(comm):
        parts = connect(comm, map_same_host=False)
        return None if comm.rank == 1 else raised(parts.exchange, {"x": some_ids(0)})

    first, _, last = on_ranks(3, work, timeout=4)
    assert_error(first, OSError, "rank 1 did not arrive")
    assert_error(last, OSError, "rank 1 did not arrive")


def test_another_call_in_place_of_an_exchange_fails_both_and_the_next_works():
    def load(comm):
        with comm.agree():
            raise OSError("no disk")

    def work(comm):
        parts, request = connect(comm, map_same_host=False), {"x": some_ids(0)}
        error = raised(comm.check) if comm.rank else raised(parts.exchange, request)
        assert_error(error, ValueError, "on rank 0 the call is exchange and on rank 1 the call is")
        error = raised(load, comm) if comm.rank else raised(parts.exchange, request)
        assert_error(error, Exception, "no disk")
        cost(comm, parts, request)

    on_ranks(2, work)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "uint64"])
def test_ids_and_owners_may_be_of_any_integer_type(dtype):
    def work(comm):
        store, book = share("x", comm.rank, 2)
        tables = {"x": (store, book.astype(dtype))}
        parts = rowfeed.PartitionedStore(tables, comm, listen=LOOPBACK, map_same_host=False)
        ids = np.arange(128).astype(dtype)
        assert_rows(parts["x", ids], ids)
        assert_rows(parts.exchange({"x": ids})["x"], ids)

    on_ranks(2, work)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_an_output_that_is_read_only_or_overlaps_is_refused(tmp_path):
    rows = {name: np.arange(8) + 10 * i for i, name in enumerate("ab")}
    book = rowfeed.RangeBook([0, 8])
    parts = rowfeed.PartitionedStore({n: (rowfeed.FeatureStore(rows[n]), book) for n in rows})
    np.save(tmp_path / "out.npy", np.zeros(2, int))
    mapped = np.load(tmp_path / "out.npy", mmap_mode="r")
    ids, spare = np.array([3, 2]), np.zeros(3, int)

    def fetch(out):
        future = parts.fetch("a", ids, out=out)
        futures.wait([future])
        future.result()

    for out, cause in [
        (mapped, "read-only"),
        (rows["a"][:2], "overlaps"),
        (rows["b"][:2], "overlaps"),
    ]:
        for array in out, torch.from_numpy(out):
            assert_error(raised(parts.exchange, {"a": ids}, out={"a": array}), ValueError, cause)
            assert_error(raised(fetch, array), ValueError, cause)
    for out in {"a": spare[:2], "b": spare[1:]}, {"a": ids}:
        assert_error(raised(parts.exchange, {"a": ids, "b": ids}, out=out), ValueError, "overlap")
    assert parts["a", range(8)].tolist() == [*range(8)] and rows["b"][0] == 10 and not spare.any()


def test_workers_cannot_exchange():
    def work(comm):
        parts = connect(comm)
        assert_error(in_child(raised, parts.exchange, {}), ValueError, "forked child")
        imported = rowfeed.PartitionedStore.from_handle(parts.export())
        assert_error(raised(imported.exchange, {}), ValueError, "use fetch")

    on_ranks(1, work)


def test_a_mistake_in_connecting_is_named_on_all_ranks():
    def work(comm):
        store, book = share("x", comm.rank, 2)
        good, rows = {"x": (store, book)}, TABLES["x"][owned_by(1, 2)]

        def holding(rows, **options):
            return {"x": (rowfeed.FeatureStore(rows, **options), book)}

        ids = owned_by(1, 2)
        for tables, options, kind, cause in [
            ({"z": (store, book)}, {}, ValueError, "rank 0 has 'x' and rank 1 has 'z'"),
            (holding(rows.astype("f8"), ids=ids), {}, ValueError, "float64 rows of shape [25] on"),
            (holding(rows[:, :5], ids=ids), {}, ValueError, "shape [25] on rank 0"),
            (holding(rows), {}, ValueError, "no id map"),
            ({"x": (rows, book)}, {}, TypeError, "needs a FeatureStore"),
            ({"x": (store, book / 2)}, {}, TypeError, "must hold integers"),
            ({"x": (store, book << 40)}, {}, ValueError, "partitions are numbered below"),
            ({"x": store}, {}, TypeError, "must be a pair"),
            ({}, {}, ValueError, "there are no tables"),
            (good, {"partition": -1}, ValueError, "partition is -1"),
            (good, {"listen": "127.0.0.1"}, ValueError, "must be a host and a port"),
        ]:
            tables, options = (tables, options) if comm.rank == 1 else (good, {})
            error = raised(rowfeed.PartitionedStore, tables, comm, **options)
            assert_error(error, kind, cause, "" if comm.rank == 1 else "rank 1")
        cost(comm, rowfeed.PartitionedStore(good, comm), {"x": some_ids(0)})

    on_ranks(2, work)


def test_without_a_communicator_only_local_rows_are_served():
    parts = rowfeed.PartitionedStore({"x": share("x", 1, 2)}, partition=1)
    mine, theirs = owned_by(1, 2), owned_by(0, 2)
    for lookup in [parts.local, lambda *key: parts[key], lambda n, i: parts.exchange({n: i})[n]]:
        assert_rows(lookup("x", mine), mine)
        with pytest.raises(IndexError, match=rf"ids\[0\] is {theirs[0]}"):
            lookup("x", theirs)


@pytest.mark.parametrize("bounds, cause", [([0, 5, 4], "decrease"), (7, "sequence")])
def test_bad_bounds_are_refused(bounds, cause):
    with pytest.raises(ValueError, match=cause):
        rowfeed.RangeBook(bounds)
