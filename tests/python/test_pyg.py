"""rowfeed.pyg, through PyG's own loader."""

import numpy as np
import pytest
import rowfeed
import rowfeed.pyg
import torch
from partitions import LOOPBACK
from ranks import on_ranks
from torch_geometric.data import EdgeAttr, GraphStore
from torch_geometric.loader import NodeLoader
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, SamplerOutput

NODES = 600
WRITES = ("author", "writes", "paper")
_random = torch.Generator().manual_seed(0)
# A batch of these is large enough to come from the pool of outputs.
X = torch.randn(NODES, 2048, generator=_random)
Y = torch.arange(NODES) % 7
AUTHORS = torch.randn(NODES // 2, 3, generator=_random).bfloat16()
HOMOGENEOUS = {"x": X, "y": Y}
HETEROGENEOUS = {
    ("paper", "x"): X,
    ("paper", "y"): Y,
    ("author", "x"): AUTHORS,
    ("venue", "x"): X[:5],
    WRITES: X[:, :2],
}


class Edges(GraphStore):
    """The samplers below compute their edges, so the loader needs only the types."""

    def get_all_edge_attrs(self):
        return [EdgeAttr(WRITES, "coo")]

    _put_edge_index = _get_edge_index = _remove_edge_index = None


class Sampler(BaseSampler):
    """Node `n` has one neighbour: node `7 * n + 1`, or author `n // 2`."""

    sample_from_edges = None

    def sample_from_nodes(self, index):
        seeds, metadata = index.node, (index.input_id, index.time)
        order = torch.arange(len(seeds))
        if index.input_type is None:
            nodes = torch.cat([seeds, (7 * seeds + 1) % NODES])
            return SamplerOutput(nodes, order + len(seeds), order, None, metadata=metadata)
        nodes, edges = {"paper": seeds, "author": seeds // 2}, {WRITES: order}
        return HeteroSamplerOutput(nodes, edges, edges, {WRITES: seeds}, metadata=metadata)


def check_epoch(features, heterogeneous, **options):
    inputs = "paper" if heterogeneous else torch.arange(NODES)
    loader = NodeLoader((features, Edges()), Sampler(), inputs, batch_size=256, **options)
    seen = []
    for batch in loader:
        papers = batch["paper"] if heterogeneous else batch
        assert torch.equal(papers.x, X[papers.n_id]) and torch.equal(papers.y, Y[papers.n_id])
        if heterogeneous:
            assert torch.equal(batch["author"].x, AUTHORS[papers.n_id // 2])
            assert sorted(batch.node_types) == ["author", "paper"]
            ids = batch[WRITES].e_id
            assert torch.equal(features[WRITES, "edge_attr", ids], X[ids, :2])
        seen += papers.n_id[: papers.batch_size].tolist()
    assert seen == list(range(NODES))
    assert not any(attr.is_set("index") for attr in features.get_all_tensor_attrs())


LOADERS = [{}, {"num_workers": 2}, {"num_workers": 1, "filter_per_worker": False}]


@pytest.mark.parametrize("options", LOADERS)
@pytest.mark.parametrize("tables", [HOMOGENEOUS, HETEROGENEOUS])
def test_a_loader_gets_the_rows_of_local_tables(tables, options):
    order = torch.randperm(NODES, generator=_random)
    first = next(iter(tables))
    stores = {**tables, first: rowfeed.FeatureStore(X[order], ids=order)}
    check_epoch(rowfeed.pyg.FeatureStore(stores), tables is HETEROGENEOUS, **options)


@pytest.mark.parametrize("name", ["edge_attr", "edge_weight", WRITES])
def test_a_homogeneous_batch_does_not_look_edges_up_by_node(name):
    weights = torch.arange(5.0 * NODES)
    features = rowfeed.pyg.FeatureStore({**HOMOGENEOUS, "knowledge": Y, name: weights})
    batch = next(iter(NodeLoader((features, Edges()), Sampler(), torch.arange(9), batch_size=9)))
    assert batch.edge_attr is None and batch.edge_weight is None
    assert torch.equal(batch.x, X[batch.n_id]) and torch.equal(batch.knowledge, Y[batch.n_id])
    key = (WRITES, "edge_attr") if name is WRITES else (None, name)
    assert features.get_tensor(*key, torch.tensor([2000])).tolist() == [2000]


def test_putting_some_rows_does_not_drop_the_others():
    features = rowfeed.pyg.FeatureStore({"y": Y})
    with pytest.raises(ValueError, match=f"would lose {NODES - 2} ids that index lacks, such as 0"):
        features.put_tensor(Y[:2], None, "y", torch.tensor([4, 5]))
    assert torch.equal(features.get_tensor(None, "y", None), Y)
    features.put_tensor(Y, None, "y", torch.arange(NODES).flip(0))
    assert torch.equal(features.get_tensor(None, "y", None), Y.flip(0))


def test_a_spawned_worker_gets_the_stores_by_handle():
    features = rowfeed.pyg.FeatureStore(HOMOGENEOUS)
    check_epoch(features, False, num_workers=1, multiprocessing_context="spawn")


def connect(comm, tables):
    def share(rows):
        ids = torch.arange(comm.rank, len(rows), 2)
        return rowfeed.FeatureStore(rows[ids], ids=ids), np.arange(len(rows)) % 2

    shares = {name: share(rows) for name, rows in tables.items()}
    return rowfeed.PartitionedStore(shares, comm, listen=LOOPBACK, map_same_host=False)


@pytest.mark.parametrize("tables", [HOMOGENEOUS, HETEROGENEOUS])
def test_a_loader_fetches_from_other_ranks(tables):
    def run(comm):
        parts = connect(comm, tables)
        for options in LOADERS:
            check_epoch(rowfeed.pyg.FeatureStore(parts), tables is HETEROGENEOUS, **options)
        torch.distributed.barrier()
        return parts.stats()["served_rows"]

    assert min(on_ranks(2, run)) > NODES


def test_every_fetch_of_a_batch_is_sent_before_any_is_awaited():
    parts = rowfeed.PartitionedStore(
        {name: (rowfeed.FeatureStore(rows), [0] * NODES) for name, rows in [("a", X), ("b", Y)]}
    )
    events, fetch = [], parts.fetch

    def watched(name, ids, **options):
        events.append("send")
        future = fetch(name, ids, **options)
        result = future.result
        future.result = lambda: events.append("wait") or result()
        return future

    parts.fetch = watched
    check_epoch(rowfeed.pyg.FeatureStore({"x": (parts, "a"), "z": Y, "y": (parts, "b")}), False)
    assert events == ["send", "send", "wait", "wait"] * 3


@pytest.mark.parametrize(
    "index",
    [3, [4, 4], [], slice(5, 2), slice(-9, None, 4), np.array([[1, 2]]), torch.tensor([9]), None],
)
def test_every_form_of_index(index):
    features = rowfeed.pyg.FeatureStore({("paper", "x"): X})
    rows, expected = features.get_tensor("paper", "x", index), X if index is None else X[index]
    assert isinstance(rows, np.ndarray) == isinstance(index, np.ndarray)
    assert torch.equal(torch.as_tensor(rows), expected)
    assert features.get_tensor_size("paper", "x", index) == expected.shape


def test_tables_are_put_replaced_and_removed():
    features = rowfeed.pyg.FeatureStore()
    features["paper", "x", None] = X
    features.put_tensor(Y[:2], "paper", "y", torch.tensor([10**12, 5]))
    assert torch.equal(features["paper"].x(), X) and features["paper", "y", [5]] == Y[1]
    with pytest.raises(ValueError, match="cannot be updated"):
        features.update_tensor(X[:1], "paper", "x", torch.tensor([0]))
    assert features.update_tensor(X[:3], "paper", "x", None)
    assert features.get_tensor_size("paper", "x") == (3, 2048)
    del features["paper", "x"]
    assert features.get_tensor_size("paper", "x") is None
    assert not features.remove_tensor("paper", "x", None)
    with pytest.raises(KeyError, match=r"no table \('paper', 'x'\).*'y'"):
        features["paper", "x", [0]]
    with pytest.raises(IndexError, match="is 6"):
        features["paper", "y", [6]]


def test_a_colon_puts_a_whole_table_and_no_other_slice_does():
    features = rowfeed.pyg.FeatureStore()
    features["paper", "x", :] = X
    assert features.update_tensor(X[:3], "paper", "x", slice(None))
    for index in [slice(1, 3), 1]:
        with pytest.raises(ValueError, match="must be None or the id of each row"):
            features["paper", "x", index] = X[index]
    assert torch.equal(features["paper", "x", :], X[:3])


def test_bad_tables_are_named():
    parts = rowfeed.PartitionedStore({"x": (rowfeed.FeatureStore(Y), [0] * NODES)})
    for tables, message in [
        ([X], "tables is a list"),
        ({3: X}, "named 3"),
        ({"x": X, (None, "x"): X}, "two tables"),
        ({"x": parts}, "whole PartitionedStore"),
        ({"x": (parts, "z")}, "no table 'z'"),
    ]:
        with pytest.raises(rowfeed.Error, match=message):
            rowfeed.pyg.FeatureStore(tables)
