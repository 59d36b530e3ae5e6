"""rowfeed.Graph, against plain loops and NumPy. The Rust tests check that draws are uniform."""

import copy
import json
import pickle
import re
import signal
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import rowfeed
import safetensors.numpy
import torch
from cold import folder_on_disk, make_cold, read_by
from commands import report
from graphs import CITES, SIZES, WRITES, listed, random_edges, typed_edges, whole_neighbourhood
from processes import in_child

NODES = 200
EDGES = random_edges(NODES, NODES, 900)
SEEDS = [7, 1, NODES - 1, 30]


def fields(sample):
    return {name: listed(value) for name, value in vars(sample).items()}


def whole(graph):
    return fields(graph.sample(SEEDS, [-1, -1]))


def expected_whole(edges=EDGES):
    found = whole_neighbourhood({CITES: edges}, "paper", SEEDS, 2)
    return {name: by_type.popitem()[1] for name, by_type in found.items()}


@pytest.mark.parametrize(
    "edges",
    [
        EDGES,
        EDGES.astype("uint8"),
        EDGES.astype("uint64"),
        EDGES.T.astype("int32", order="C").T,
        torch.tensor(EDGES),
        EDGES.tolist(),
        tuple(EDGES),
    ],
)
def test_any_form_of_edge_list_gives_the_neighbourhood_of_a_plain_loop(edges):
    graph = rowfeed.Graph(edges, NODES)
    assert (graph.num_nodes, graph.num_edges) == (NODES, 900)
    assert whole(graph) == expected_whole()


def test_columns_give_the_same_graph():
    order = np.argsort(EDGES[1], kind="stable")
    offsets = np.searchsorted(EDGES[1, order], np.arange(NODES + 1))
    assert whole(rowfeed.Graph.from_csc(offsets, EDGES[0, order], order)) == expected_whole()
    by_position = rowfeed.Graph.from_csc(offsets, EDGES[0, order])
    assert whole(by_position) == expected_whole(EDGES[:, order])
    typed = rowfeed.Graph.from_csc({CITES: offsets}, {CITES: EDGES[0, order]}, {CITES: None})
    assert typed.num_nodes == {"paper": NODES}


def test_types_have_their_own_nodes_edges_and_fanouts():
    edges = typed_edges()
    graph = rowfeed.Graph(edges, SIZES)
    assert (graph.num_nodes, graph.num_edges) == (SIZES, dict.fromkeys(edges, 700))
    sample = graph.sample(("paper", SEEDS), [-1, -1, -1])
    for name, by_type in whole_neighbourhood(edges, "paper", SEEDS, 3).items():
        assert {key: listed(getattr(sample, name)[key]) for key in by_type} == by_type
    assert sample.nodes_per_hop["venue"] == [0, 0, 0, 0]

    fanouts = dict.fromkeys(edges, (0, 0)) | {WRITES: [2, 0]}
    sample = graph.sample(("paper", torch.arange(299)), fanouts)
    degrees = np.bincount(edges[WRITES][1], minlength=299)
    assert (
        sample.edge_index[WRITES][1].bincount(minlength=299).tolist() == degrees.clip(0, 2).tolist()
    )
    assert sample.edge_index[CITES].shape == (2, 0)


def test_a_sample_depends_on_its_seed_and_not_on_the_threads():
    edges = random_edges(50_000, 50_000, 600_000)
    drawn = []
    for threads, seed in [(1, 3), (4, 3), (4, 4)]:
        rowfeed.set_threads(threads)
        sample = rowfeed.Graph(edges).sample([5, *range(500)], [8, 4], seed=seed)
        assert np.array_equal(sample.nodes[sample.edge_index], edges[:, sample.edge_ids])
        assert len(set(sample.nodes)) == len(sample.nodes) and sample.nodes_per_hop[0] == 500
        drawn.append(sample.edge_ids.tolist())
    assert drawn[0] == drawn[1] != drawn[2]


def test_nothing_to_sample_is_no_error():
    empty = rowfeed.Graph(np.empty((2, 0)), 3)
    assert empty.sample([2], [4], replace=True).nodes_per_hop == [1, 0]
    assert rowfeed.Graph([[], []]).sample([], [4]).edge_index.shape == (2, 0)
    assert rowfeed.Graph(EDGES).sample([4], []).nodes.tolist() == [4]


def test_degrees_and_presampling_count_as_numpy_does():
    graph = rowfeed.Graph(EDGES, NODES)
    assert np.array_equal(graph.degrees(), np.bincount(EDGES[0], minlength=NODES))
    assert np.array_equal(graph.degrees(incoming=True), np.bincount(EDGES[1], minlength=NODES))
    reached = np.concatenate([graph.sample([seed], [-1, -1]).nodes for seed in SEEDS])
    hotness = graph.presample(SEEDS, [-1, -1], batch_size=1)
    assert np.array_equal(hotness, np.bincount(reached, minlength=NODES))

    edges = typed_edges()
    from_papers = np.concatenate([pair[0] for kind, pair in edges.items() if kind[0] == "paper"])
    degrees = rowfeed.Graph(edges, SIZES).degrees()
    assert np.array_equal(degrees["paper"], np.bincount(from_papers, minlength=300))
    assert degrees["venue"].tolist() == [0] * 4


@pytest.mark.parametrize("mapped", [False, True])
def test_it_reaches_other_processes_and_later_ones(tmp_path, mapped):
    graph = rowfeed.Graph(EDGES, NODES)
    if mapped:
        graph.save(tmp_path / "graph.safetensors")
        graph = rowfeed.Graph.open(tmp_path / "graph.safetensors")
    graph.name = "mine"
    pickled = pickle.dumps(graph)
    assert (len(pickled) < 1000) == mapped
    handle = graph.export()
    assert in_child(lambda: whole(rowfeed.Graph.from_handle(handle))) == expected_whole()
    assert whole(pickle.loads(pickled)) == expected_whole()
    assert pickle.loads(pickled).name == "mine" and copy.deepcopy(graph) is graph
    with pytest.raises(ValueError, match="is of a graph, not of a tensor"):
        rowfeed.UnifiedTensor.from_handle(graph.export())


def test_a_spawned_worker_shares_the_graph():
    graph = rowfeed.Graph(EDGES, NODES)
    degrees = in_child(rowfeed.Graph.degrees, graph, method="spawn")
    assert np.array_equal(degrees, graph.degrees())
    sent = ForkingPickler.dumps(graph)
    assert len(sent) < 1000 < graph.nbytes
    assert whole(pickle.loads(sent)) == expected_whole()


def test_the_file_is_safetensors_and_is_checked(tmp_path):
    path = tmp_path / "graph.safetensors"
    rowfeed.Graph(typed_edges(), SIZES).save(path)
    described = report("info", path)
    assert described["kind"] == "graph" and described["num_edges"] == 2100
    assert described["edge_types"][0] == {"name": list(WRITES), "num_edges": 700}

    rowfeed.Graph(EDGES, NODES).save(path)
    order = np.argsort(EDGES[1], kind="stable")
    assert np.array_equal(safetensors.numpy.load_file(path)["edges.0"].T, [EDGES[0, order], order])
    graph = rowfeed.Graph.open(path)
    saved = path.read_bytes()
    for contents, message in [
        (saved[:-4], "truncated"),
        (saved.replace(b'graph":"1', b'graph":"2'), 'version "2".*upgrade'),
        (b"0 1\n1 2\n", "not a graph"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            rowfeed.Graph.open(path)
    with pytest.raises(OSError, match="cut short"):
        graph.sample(SEEDS, [1])

    safetensors.numpy.save_file({"a": EDGES, "b": EDGES}, path)
    np.save(tmp_path / "edges.npy", EDGES)
    for other in (path, tmp_path / "edges.npy"):
        with pytest.raises(ValueError, match="holds rows, which the graph would replace"):
            rowfeed.Graph(EDGES).save(other)


def test_a_file_of_more_than_2_to_the_32_edges_is_sampled_to_its_end(tmp_path):
    """The file is nearly all a hole: node 1 is a hub of edges from node 0."""
    edges = 2**33 + 3
    types = {
        "node_types": [{"name": None, "num_nodes": 3}],
        "edge_types": [{"source": 0, "relation": None, "target": 0, "source_words": 1}],
    }
    header = {
        "__metadata__": {"rowfeed.graph": "1", "rowfeed.types": json.dumps(types)},
        "edges.0": {"dtype": "U32", "shape": [edges, 1], "data_offsets": [0, 4 * edges]},
        "offsets.0": {"dtype": "U32", "shape": [4, 2], "data_offsets": [4 * edges, 4 * edges + 32]},
    }
    with open(tmp_path / "huge", "wb") as file:
        file.write((1016).to_bytes(8, "little") + json.dumps(header).encode().ljust(1016))
        file.seek(1024 + 4 * (edges - 3))
        file.write(np.uint32([1, 2, 1]).tobytes() + np.uint64([0, 0, edges - 3, edges]).tobytes())
    graph = rowfeed.Graph.open(tmp_path / "huge")
    assert graph.degrees(incoming=True).tolist() == [0, edges - 3, 3]
    sample = graph.sample([2], [-1, 200])
    assert sample.nodes.tolist() == [2, 1, 0] and sample.edges_per_hop == [3, 200]
    assert sample.edge_ids[:3].tolist() == [edges - 3, edges - 2, edges - 1]
    assert 60 < (sample.edge_ids[3:] > 2**32).sum() < 140


def test_a_sample_of_a_cold_file_reads_only_its_own_pages():
    with folder_on_disk() as folder:
        built = rowfeed.Graph(random_edges(200_000, 200_000, 4_000_000))
        built.save(folder / "graph")
        make_cold(folder / "graph")
        graph = rowfeed.Graph.open(folder / "graph")
        sample, read = read_by(lambda: graph.sample(SEEDS, [5, 5]))
        assert fields(sample) == fields(built.sample(SEEDS, [5, 5]))
        assert 0 < read < graph.nbytes / 20


def test_ctrl_c_stops_a_long_call():
    edges = np.broadcast_to(np.int64([[0], [1]]), (2, 2**36))
    earlier = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            rowfeed.Graph(edges)
    finally:
        signal.signal(signal.SIGVTALRM, earlier)


def plain():
    return rowfeed.Graph(EDGES, NODES)


def typed():
    return rowfeed.Graph(typed_edges())


from_csc = rowfeed.Graph.from_csc
MISTAKES = [
    (
        lambda: rowfeed.Graph([[0, 1], [1, 5]], 5),
        IndexError,
        "edge_index[1, 1] is 5, but the graph has 5",
    ),
    (lambda: rowfeed.Graph([[0, -1], [1, 5]]), IndexError, "edge_index[0, 1] is -1"),
    (lambda: rowfeed.Graph(np.uint64([[0], [2**63]])), IndexError, f"[1, 0] is {2**63}"),
    (lambda: rowfeed.Graph([[0], [2**39]]), MemoryError, f"a graph of {2**39 + 1} nodes"),
    (
        lambda: rowfeed.Graph(EDGES.T),
        ValueError,
        "[900, 2], but must be [2, edges]; pass its transpose",
    ),
    (lambda: rowfeed.Graph(EDGES[0]), ValueError, "edge_index has shape [900]"),
    (lambda: rowfeed.Graph(EDGES / 2), TypeError, "edge_index has dtype float64"),
    (lambda: rowfeed.Graph(np.broadcast_to(0, (2, 2**41))), ValueError, "the limit is"),
    (lambda: rowfeed.Graph(EDGES, -1), ValueError, "num_nodes is -1"),
    (lambda: rowfeed.Graph(EDGES, SIZES), TypeError, "must be one number"),
    (lambda: rowfeed.Graph({}), ValueError, "no edge types"),
    (lambda: rowfeed.Graph({"cites": EDGES}), ValueError, "has the key 'cites'"),
    (
        lambda: rowfeed.Graph({WRITES: [[0], [4]]}, {"paper": 4}),
        IndexError,
        "'writes', 'paper'): edge_index[1, 0] is 4",
    ),
    (lambda: from_csc([0, 2, 1, 2], [0, 0]), ValueError, "offsets[2] is 1, but offsets[1] is 2"),
    (lambda: from_csc([1, 2], [0, 0]), ValueError, "offsets[0] is 1"),
    (lambda: from_csc([0, 1], [0, 0]), ValueError, "offsets[1] is 1, but sources has 2"),
    (lambda: from_csc([0, 2], [0, 1]), IndexError, "sources[1] is 1, but the graph has 1 nodes"),
    (lambda: from_csc([0, 2], [0, 0], [0, 2]), IndexError, "edge_ids[1] is 2"),
    (lambda: from_csc([0, 2], [0, 0], num_nodes=4), ValueError, "offsets has 2 values"),
    (lambda: plain().sample([0, NODES], [1]), IndexError, f"seeds[1] is {NODES}"),
    (lambda: plain().sample([[0]], [1]), ValueError, "seeds has shape [1, 1]"),
    (lambda: plain().sample([0], [1, -2]), ValueError, "fanouts[1] is -2"),
    (lambda: plain().sample([0], 10), TypeError, "a number for each hop"),
    (lambda: plain().sample([0], [1] * 2000), ValueError, "2000 hops"),
    (lambda: plain().sample([1], [2**62], replace=True), ValueError, "smaller fanouts"),
    (lambda: plain().sample(("paper", [0]), [1]), ValueError, "it has no types"),
    (lambda: plain().presample([0], [1], 0), ValueError, "batch_size is 0"),
    (lambda: typed().sample([0], [1]), TypeError, "must be (type, nodes)"),
    (lambda: typed().sample(("papers", [0]), [1]), ValueError, "no node type 'papers'"),
    (lambda: typed().sample(("paper", [0]), {CITES: [1]}), ValueError, "lacks ('author'"),
]


@pytest.mark.parametrize(("call", "kind", "message"), MISTAKES)
def test_a_mistake_is_named(call, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        call()
