"""rowfeed.pyg.NeighborLoader, against a plain loop that takes every edge."""

import itertools
import json
import pickle

import numpy as np
import pytest
import rowfeed
import torch
from graphs import CITES, SIZES, WRITES, listed, random_edges, typed_edges, whole_neighbourhood
from ranks import on_ranks
from rowfeed.pyg import FeatureStore, NeighborLoader
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import SAGEConv
from torch_geometric.sampler import NumNeighbors
from torch_geometric.utils import trim_to_layer

NODES = 200
EDGES = random_edges(NODES, NODES, 1500)
_random = torch.Generator().manual_seed(0)
X = torch.randn(NODES, 6, generator=_random)
Y = torch.arange(NODES) % 7
EDGE_ATTR = torch.randn(1500, 2, generator=_random)
INPUTS = torch.tensor([9, 1, NODES - 1, 9, 40, 77, 3])
PYG_NAMES = {
    "nodes": "n_id",
    "edge_index": "edge_index",
    "edge_ids": "e_id",
    "nodes_per_hop": "num_sampled_nodes",
    "edges_per_hop": "num_sampled_edges",
}


def data(**more):
    return Data(X, torch.tensor(EDGES), EDGE_ATTR, Y, **more)


def with_store():
    return FeatureStore({"x": X, "y": Y.numpy(), "edge_attr": EDGE_ATTR}), rowfeed.Graph(
        EDGES, NODES
    )


def check_epoch(source):
    loader = NeighborLoader(source, [-1, -1], INPUTS, batch_size=5)
    assert len(loader) == 2
    for batch, positions in zip(loader, torch.arange(7).split(5), strict=True):
        expected = whole_neighbourhood({CITES: EDGES}, "paper", INPUTS[positions].tolist(), 2)
        for name, by_type in expected.items():
            assert [listed(batch[PYG_NAMES[name]])] == list(by_type.values())
        assert type(batch) is Data and batch.num_nodes == len(batch.n_id)
        assert batch.batch_size == len(positions) and batch.input_id.equal(positions)
        assert batch.x.equal(X[batch.n_id]) and batch.y.equal(Y[batch.n_id])
        assert batch.edge_attr.equal(EDGE_ATTR[batch.e_id])


@pytest.mark.parametrize("source", [data, with_store])
def test_batches_have_pygs_layout_with_repeated_seeds_too(source):
    check_epoch(source())


def check_partitioned(comm):
    tables = {}
    for name, rows in {"x": X, "y": Y, "edge_attr": EDGE_ATTR}.items():
        owners = np.arange(len(rows)) % 2
        mine = np.flatnonzero(owners == comm.rank)
        tables[name] = rowfeed.FeatureStore(rows[mine], ids=mine), owners
    with rowfeed.PartitionedStore(tables, comm) as parts:
        check_epoch((FeatureStore(parts), rowfeed.Graph(EDGES, NODES)))
        torch.distributed.barrier()
    return True


def test_the_features_may_be_partitioned():
    assert on_ranks(2, check_partitioned) == [True, True]


@pytest.mark.parametrize("from_store", [False, True])
def test_a_graph_with_types_gives_hetero_data(from_store):
    edges = typed_edges()
    tables = {(name, "x"): torch.arange(size * 2.0).view(size, 2) for name, size in SIZES.items()}
    tables[WRITES, "weight"] = torch.arange(700.0)
    source = HeteroData({kind: {"edge_index": torch.tensor(pair)} for kind, pair in edges.items()})
    for (kind, name), table in tables.items():
        source[kind][name] = table
    if from_store:
        source = tables, rowfeed.Graph(edges, SIZES)
    fanouts = NumNeighbors({CITES: [-1, -1]}, default=[-1, -1])
    (batch,) = NeighborLoader(source, fanouts, ("paper", INPUTS), batch_size=10)
    for name, by_type in whole_neighbourhood(edges, "paper", INPUTS.tolist(), 2).items():
        assert {kind: listed(batch[kind][PYG_NAMES[name]]) for kind in by_type} == by_type
    assert batch["paper"].batch_size == 7 and batch["venue"].x.shape == (0, 2)
    assert batch["author"].x.equal(tables["author", "x"][batch["author"].n_id])
    assert batch[WRITES].weight.equal(batch[WRITES].e_id.float())
    assert len(NeighborLoader(source, [1], "author", batch_size=50)) == 3


def test_every_kind_of_attribute_follows_its_nodes():
    learned = torch.nn.Parameter(X.clone())
    names = [f"node {node}" for node in range(NODES)]
    source = data(mask=Y == 3, learned=learned, names=names, y_index=Y[None], title="Cora")
    source.stored = rowfeed.FeatureStore(X.half())
    loader = NeighborLoader(source, [3], source.mask, 100, dtype={"stored": "float32"})
    (batch,) = loader
    assert batch.input_id.equal(source.mask.nonzero()[:, 0]) and batch.title == "Cora"
    assert batch.mask.equal(source.mask[batch.n_id]) and batch.y_index.equal(Y[None, batch.n_id])
    assert batch.names == [names[node] for node in batch.n_id]
    assert batch.stored.equal(X.half().float()[batch.n_id])
    batch.learned.sum().backward()
    assert learned.grad[:, 0].nonzero()[:, 0].equal(batch.n_id.sort().values)

    source.y = Y + 1
    source.mask.fill_(True)
    (batch,) = loader
    assert batch.y.equal(Y[batch.n_id] + 1) and batch.mask.all()


def test_a_write_that_pytorch_does_not_count_is_seen():
    source = data()
    source.x = X.clone()
    loader = NeighborLoader(source, [2], batch_size=NODES)
    source.x.numpy()[77, 1] += 1
    (batch,) = loader
    assert batch.x.equal(source.x[batch.n_id]) and not source.x.equal(X)


def test_trimmed_layers_give_the_seeds_what_the_whole_graph_does():
    layers = [SAGEConv(6, 6) for _ in range(3)]
    (batch,) = NeighborLoader(data(), [-1] * 3, INPUTS, batch_size=7)
    whole = X
    x = batch.x
    edges = batch.edge_index
    for number, layer in enumerate(layers):
        whole = layer(whole, torch.tensor(EDGES))
        counts = batch.num_sampled_nodes, batch.num_sampled_edges
        x, edges, _ = trim_to_layer(number, *counts, x, edges)
        x = layer(x, edges)
    torch.testing.assert_close(x[:7], whole[INPUTS])


def test_ranks_draw_other_neighbours_of_a_node_that_both_reach():
    # Nodes 1 and 2 each have one edge from node 0, which has 100.
    graph = rowfeed.Graph([[0, 0, *range(3, 103)], [1, 2, *[0] * 100]])
    drawn = []
    for rank in range(2):
        sampler = rowfeed.GroupSampler(2, world_size=2, rank=rank)
        (batch,) = NeighborLoader(graph, [1, 5], [1, 2], sampler=sampler)
        drawn.append(batch.e_id[1:].tolist())
    assert drawn[0] != drawn[1]


def contents(batches):
    return [(batch.input_id.tolist(), batch.e_id.tolist()) for batch in batches]


ORDERS = {
    "in order": lambda: {"batch_size": 64},
    "shuffled": lambda: {"batch_size": 64, "shuffle": True},
    "our sampler": lambda: {"sampler": rowfeed.GroupSampler(NODES, 50)},
    "our single samples": lambda: {"sampler": rowfeed.WeightedSampler(Y + 1.0), "batch_size": 50},
    "a list": lambda: {"batch_sampler": [[1, 2]] * 4},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_each_batch_has_other_neighbours_and_any_place_resumes(order, sets_epoch):
    def epochs(loader, first):
        for epoch in range(first, 3):
            if sets_epoch:
                loader.set_epoch(epoch)
            for batch in loader:
                yield epoch, batch

    torch.manual_seed(0)
    loader = NeighborLoader(data(), [2, 2], **ORDERS[order]())
    states = []
    batches = []
    for epoch, batch in epochs(loader, 0):
        states.append((epoch, json.loads(json.dumps(loader.state_dict()))))
        batches.append(batch)
    expected = contents(batches)
    assert len({tuple(edges) for _, edges in expected}) == 12
    for received in (2, 4, 5, 8):
        epoch, state = states[received - 1]
        resumed = NeighborLoader(data(), [2, 2], ahead=0, **ORDERS[order]())
        resumed.load_state_dict(state)
        rest = itertools.islice(epochs(resumed, epoch), 4)
        assert contents(batch for _, batch in rest) == expected[received:][:4]


def test_drop_last_keeps_a_samplers_batch_size():
    loader = NeighborLoader(data(), [1], sampler=rowfeed.GroupSampler(NODES, 50), drop_last=True)
    assert [batch.batch_size for batch in loader] == [50] * 4


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("source", [data, with_store])
def test_a_loader_can_be_sent_to_a_spawned_process(source, order):
    loader = NeighborLoader(source(), [2], **ORDERS[order]())
    contents(loader)
    assert contents(pickle.loads(pickle.dumps(loader))) == contents(loader)


def test_the_default_order_is_pygs():
    def epoch(**options):
        return [
            batch.input_id.tolist() for batch in NeighborLoader(data(), [1], None, 64, **options)
        ]

    assert epoch() == [list(range(NODES))[first:][:64] for first in range(0, NODES, 64)]
    assert list(map(len, epoch(drop_last=True, num_workers=3, persistent_workers=True))) == [64] * 3
    torch.manual_seed(1)
    first = epoch(shuffle=True)
    assert sorted(itertools.chain(*first)) == list(range(NODES)) and first != epoch(shuffle=True)
    torch.manual_seed(1)
    assert epoch(shuffle=True) == first
    assert epoch(shuffle=True, seed=5) == epoch(shuffle=True, seed=5)
    assert epoch(sampler=range(9, 0, -1)) == [list(range(9, 0, -1))]
    assert list(NeighborLoader(data(), [1], [], shuffle=True)) == []

    loader = NeighborLoader(data(), [1], None, 64, True, transform=lambda batch: batch.input_id)
    assert not next(iter(loader)).equal(next(iter(loader)))


def test_loaders_share_a_copy_and_make_none_of_a_mapped_tensor(tmp_path):
    np.save(tmp_path / "wide.npy", X.repeat(1, 300).numpy())
    source = data(wide=torch.from_numpy(np.load(tmp_path / "wide.npy", mmap_mode="c")))
    loaders = [NeighborLoader(source, [2]) for _ in range(2)]
    first, second = (loader._maker.tables() for loader in loaders)
    assert {key.name for key in first} == {"x", "y", "edge_attr"}
    assert all(first[key] is second[key] for key in first)
    batch = next(iter(loaders[0]))
    assert batch.wide.equal(source.wide[batch.n_id])


def test_a_samplers_marks_come_with_the_batch():
    sampler = rowfeed.GroupSampler(len(INPUTS), 4)
    batches = list(NeighborLoader(data(), [1], INPUTS, batch_sampler=sampler.batches(marked=True)))
    counted = torch.cat([batch.n_id[: batch.batch_size][~batch.marks] for batch in batches])
    assert sorted(counted.tolist()) == sorted(INPUTS.tolist())


@pytest.mark.parametrize(
    "option",
    [
        {"time_attr": "time"},
        {"input_time": torch.ones(NODES)},
        {"weight_attr": "edge_weight"},
        {"disjoint": True},
        {"subgraph_type": "induced"},
        {"directed": False},
        {"pin_memory": True},
    ],
)
def test_an_option_that_we_lack_is_named(option):
    with pytest.raises(ValueError, match=f"does not support {next(iter(option))}"):
        NeighborLoader(data(), [1], **option)


def test_a_table_of_edges_is_not_looked_up_by_node():
    weight = rowfeed.FeatureStore(EDGE_ATTR.numpy())
    for source in data(weight=weight), ({"weight": weight}, rowfeed.Graph(EDGES, NODES)):
        with pytest.raises(ValueError, match="name it 'edge_weight'"):
            NeighborLoader(source, [1])


def test_other_mistakes_are_named():
    graph = rowfeed.Graph(EDGES, NODES)
    NeighborLoader(data(), [1], disjoint=False, subgraph_type="directional")
    with pytest.raises(TypeError, match="no option 'shufle'"):
        NeighborLoader(data(), [1], shufle=True)
    with pytest.raises(IndexError, match=r"input_nodes\[1\] is 200"):
        NeighborLoader(data(), [1], [0, NODES])
    with pytest.raises(ValueError, match="mask of shape"):
        NeighborLoader(data(), [1], Y[:9] > 0)
    with pytest.raises(ValueError, match=r"table 'paper\.x'.*no types"):
        NeighborLoader(({("paper", "x"): X}, graph), [1])
    with pytest.raises(IndexError, match="batch 0: table 'x'"):
        next(iter(NeighborLoader((X[:5], graph), [-1], batch_size=50)))
    with pytest.raises(IndexError, match="is 7, but there are 7 input nodes"):
        next(iter(NeighborLoader(graph, [1], INPUTS, batch_sampler=[[7]])))
    with pytest.raises(ValueError, match="state's batch_size is 1, but this loader's is 2"):
        NeighborLoader(graph, [1], None, 2).load_state_dict(NeighborLoader(graph, [1]).state_dict())


def test_a_table_counts_the_nodes_that_have_no_edges():
    source = Data(x=rowfeed.FeatureStore(X.numpy()), edge_index=torch.tensor([[0], [1]]))
    loader = NeighborLoader(source, [1], batch_size=NODES)
    (batch,) = loader
    assert len(loader.dataset) == NODES and batch.x.equal(X)
