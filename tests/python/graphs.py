"""Neighbourhoods by a plain loop, for the tests of graphs and of their loader."""

import numpy as np

WRITES = ("author", "writes", "paper")
CITES = ("paper", "cites", "paper")
WRITTEN_BY = ("paper", "written by", "author")
SIZES = {"paper": 300, "author": 120, "venue": 4}


def random_edges(sources, targets, count, seed=0):
    """They have self-loops and repeats, and none leads into the last target."""
    random = np.random.default_rng(seed)
    edges = np.stack(
        [random.integers(sources, size=count), random.integers(targets - 1, size=count)]
    )
    edges[:, :3] = 1
    return edges


def typed_edges():
    kinds = [WRITES, CITES, WRITTEN_BY]
    return {
        kind: random_edges(SIZES[kind[0]], SIZES[kind[2]], 700, i) for i, kind in enumerate(kinds)
    }


def whole_neighbourhood(edges, seed_type, seeds, hops):
    """The fields of a sample that takes every edge, as dicts of lists. Seeds may be repeated."""
    nodes = {name: [] for kind in edges for name in kind[::2]} | {seed_type: list(seeds)}
    nodes_per_hop = {name: [len(found)] for name, found in nodes.items()}
    edge_index = {kind: [[], []] for kind in edges}
    edge_ids = {kind: [] for kind in edges}
    edges_per_hop = {kind: [] for kind in edges}
    for _ in range(hops):
        new = {name: range(sum(counts[:-1]), sum(counts)) for name, counts in nodes_per_hop.items()}
        for kind, (sources, targets) in edges.items():
            reached = nodes[kind[0]]
            for position in new[kind[2]]:
                for edge in np.flatnonzero(targets == nodes[kind[2]][position]):
                    if sources[edge] not in reached:
                        reached.append(sources[edge])
                    edge_index[kind][0].append(reached.index(sources[edge]))
                    edge_index[kind][1].append(position)
                    edge_ids[kind].append(edge)
            edges_per_hop[kind].append(len(edge_ids[kind]) - sum(edges_per_hop[kind]))
        for name, counts in nodes_per_hop.items():
            counts.append(len(nodes[name]) - sum(counts))
    return {
        "nodes": nodes,
        "edge_index": edge_index,
        "edge_ids": edge_ids,
        "nodes_per_hop": nodes_per_hop,
        "edges_per_hop": edges_per_hop,
    }


def listed(value):
    return value if isinstance(value, list) else value.tolist()
