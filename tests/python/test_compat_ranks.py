"""The classes of rowfeed.compat that work over ranks, called as programs call the originals."""

import types

import faiss.contrib.clustering as clustering
import numpy as np
import pytest
import rowfeed
import torch
import torch.distributed as dist
from ranks import on_ranks, raised
from rowfeed import compat

CITES = ("paper", "cites", "paper")
TABLES = {"paper": torch.arange(120.0).reshape(40, 3), CITES: torch.arange(60).reshape(30, 2)}
BOOKS = {name: torch.arange(len(rows)) * 7 % 3 for name, rows in TABLES.items()}
IDS = torch.tensor([5, 0, 29, 1, 5, 2])
ROWS = np.random.default_rng(0).normal(size=(3000, 16)).astype("float32")
BOUNDS = [1000, 1000]  # the second rank has no rows


def local_feature(name, partition, absent=0):
    """GraphLearn maps the ids of other partitions to row 0."""
    ids = torch.nonzero(BOOKS[name] == partition).flatten().flip(0)
    id2index = torch.full((int(ids.max()) + 1,), absent)
    id2index[ids] = torch.arange(len(ids))
    return compat.Feature(TABLES[name][ids], id2index, with_gpu=False)


@pytest.mark.parametrize("absent", [0, -1])
def test_one_type_is_looked_up_in_every_way(absent):
    def work(comm):
        rank = comm.rank
        feature = local_feature("paper", rank, absent)
        spread = compat.DistFeature(3, rank, feature, BOOKS["paper"], rpc_router=object())
        assert spread.parts.address.startswith("127.0.0.1:")
        expected = TABLES["paper"][IDS]
        future = spread.async_get(IDS)
        assert isinstance(future, torch.futures.Future)
        nested = future.then(lambda done: done.wait() + spread.async_get(IDS).wait())
        assert torch.equal(nested.wait(), 2 * expected)
        assert torch.equal(torch.futures.wait_all([spread.async_get(IDS)])[0], expected)
        assert torch.equal(spread[IDS], expected)
        assert torch.equal(spread.get_all2all(types.SimpleNamespace(node=IDS)), expected)
        own = IDS[BOOKS["paper"][IDS] == rank]
        assert torch.equal(spread.local_get(own), TABLES["paper"][own])
        with pytest.raises(IndexError):
            spread.local_get(torch.tensor([(rank + 1) % 3]))
        with pytest.raises(IndexError, match="40"):
            spread.async_get(torch.tensor([40])).wait()
        dist.barrier()

    on_ranks(3, work)


def test_many_types_and_a_failure_on_one_rank():
    def work(comm):
        rank = comm.rank
        features = {name: local_feature(name, rank) for name in TABLES}
        spread = compat.DistFeature(3, rank, features, BOOKS, comm=comm)
        for name, rows in TABLES.items():
            assert torch.equal(spread[name, IDS], rows[IDS])
            assert torch.equal(spread.async_get(IDS, name).wait(), rows[IDS])
        sampled = types.SimpleNamespace(node={"paper": IDS[rank:]} | ({} if rank else {CITES: IDS}))
        error = raised(spread.get_all2all, sampled, ["author" if rank == 1 else "paper"])
        assert "'author'" in str(error)
        found = spread.get_all2all(sampled, list(TABLES))
        assert torch.equal(found["paper"], TABLES["paper"][IDS[rank:]])
        assert torch.equal(found[CITES], TABLES[CITES][IDS[: 0 if rank else None]])
        with pytest.raises(IndexError, match="the type is None"):
            spread[IDS]
        dist.barrier()

    on_ranks(3, work)


def test_a_feature_that_is_only_local_and_bad_arguments():
    feature = local_feature("paper", 1)
    book = BOOKS["paper"]
    alone = compat.DistFeature(3, 1, feature, book, local_only=True)
    assert torch.equal(alone[torch.tensor([1, 4])], TABLES["paper"][[1, 4]])
    with pytest.raises(rowfeed.Error):
        alone[torch.tensor([0])]
    refused = {
        "the number of ranks is 1": (3, 1, feature, book),
        "partition_idx is 3": (3, 3, feature, book, True),
        "names partition 2": (2, 1, feature, book, True),
        "both must be dicts": (3, 1, {"paper": feature}, book, True),
        "no book for the type 'author'": (3, 1, {"author": feature}, BOOKS, True),
        "is a Tensor, but must be a compat.Feature": (3, 1, TABLES["paper"], book, True),
    }
    for message, arguments in refused.items():
        with pytest.raises(rowfeed.Error, match=message):
            compat.DistFeature(*arguments)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_rank_0_drives_the_kmeans_of_faiss_over_uneven_shards(kind):
    def fit(comm):
        data = compat.DatasetAssign(
            kind(ROWS if comm is None else np.split(ROWS, BOUNDS)[comm.rank])
        )
        assert (data.count(), data.dim()) == ROWS.shape
        if comm is None or comm.rank == 0:
            centroids, stats = clustering.kmeans(20, data, 8, verbose=False, return_stats=True)
            assert type(centroids) is type(kind(ROWS))
            return np.asarray(centroids), stats[-1]["obj"]
        assert [data.get_subset(None), *(data.assign_to(None) for _ in range(8))] == [None] * 9
        return None

    original = clustering.DatasetAssign(ROWS)
    expected, stats = clustering.kmeans(20, original, 8, verbose=False, return_stats=True)
    alone, objective = fit(None)
    np.testing.assert_allclose(alone, expected, atol=1e-4, strict=True)
    assert objective == pytest.approx(stats[-1]["obj"], rel=1e-5)
    np.testing.assert_array_equal(on_ranks(3, fit)[0][0], alone)


def test_weights_may_change_and_an_error_of_rank_0_reaches_all():
    weights = np.random.default_rng(1).random(len(ROWS), "float32")
    turns = [weights, weights, None, None, weights[::-1].copy()]

    def work(comm):
        data = compat.DatasetAssign(np.split(ROWS, BOUNDS)[comm.rank], comm)

        def assign_to(*arguments):
            return data.assign_to(*(arguments if comm.rank == 0 else [None]))

        assert "None on rank 0" in str(raised(assign_to, None))
        assert "weights has shape [5]" in str(raised(assign_to, ROWS[:7], weights[:5]))
        assert "-" in str(raised(assign_to, ROWS[:7], -weights))
        return [assign_to(ROWS[:7], turn) for turn in turns]

    for turn, found in zip(turns, on_ranks(3, work)[0], strict=True):
        labels, distances, sums = clustering.DatasetAssign(ROWS).assign_to(ROWS[:7], turn)
        np.testing.assert_array_equal(found[0], labels, strict=True)
        np.testing.assert_allclose(found[1], distances, atol=1e-4, strict=True)
        np.testing.assert_allclose(found[2], sums, atol=1e-3, strict=True)


def test_a_communicator_broadcasts_and_gathers():
    def work(comm):
        rank = comm.rank
        values = np.full(11, rank + 5, np.int8)
        comm.broadcast(values)
        assert values.tolist() == [5] * 11
        assert "the size is 2" in str(raised(comm.broadcast, values[: 1 + rank]))
        assert "another dtype" in str(raised(comm.gather, np.zeros(2, "if"[rank % 2])))
        assert "NumPy" in str(raised(comm.gather, [1] if rank == 2 else values))
        return comm.gather(np.full((2 - rank, 2), rank))

    first, *others = on_ranks(3, work)
    assert first.tolist() == [[0, 0], [0, 0], [1, 1]] and others == [None, None]
