"""The arguments of PyG's `NeighborLoader`, turned into those of ours."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.sampler import NumNeighbors

from . import _arrays
from ._arrays import Array
from ._errors import ArgumentError, DTypeError, IdError
from ._graph_types import GraphTypes, NodeType
from ._library import integer
from ._loader_neighbors import Attribute, PlainOrder
from ._loader_samplers import sampler_source
from ._sampler import Batches, Sampler, wrapping
from ._sampler_streams import TokenSampler

# These say how PyG's processes share its work, and change no batch.
_WITHOUT_EFFECT = {
    "filter_per_worker",
    "in_order",
    "is_sorted",
    "multiprocessing_context",
    "persistent_workers",
    "prefetch_factor",
}
# What we lack: for each option, the value at which it does nothing, and the reason or the way out.
_LACKING = {
    "collate_fn": (None, "use transform"),
    "custom_cls": (None, "use transform"),
    "directed": (True, "a batch has only the edges that were sampled"),
    "disjoint": (False, "the seeds of a batch share one subgraph"),
    "input_id": (None, "index your own ids by batch.input_id"),
    "input_time": (None, "there is no temporal sampling"),
    "neighbor_sampler": (None, "the loader samples a rowfeed.Graph"),
    "pin_memory": (False, "pass device to get batches on a GPU"),
    "pin_memory_device": ("", "pass device to get batches on a GPU"),
    "subgraph_type": ("directional", "a batch has only the edges that were sampled"),
    "temporal_strategy": ("uniform", "there is no temporal sampling"),
    "time_attr": (None, "there is no temporal sampling"),
    "transform_sampler_output": (None, "use transform"),
    "weight_attr": (None, "there is no weighted sampling"),
    "worker_init_fn": (None, "there are no worker processes"),
}


def refuse_unsupported(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name in _WITHOUT_EFFECT:
            continue
        if name not in _LACKING:
            raise DTypeError(f"NeighborLoader has no option {name!r}")
        default, reason = _LACKING[name]
        plain = value.value if isinstance(value, enum.Enum) else value
        if type(plain) is not type(default) or plain != default:
            raise ArgumentError(f"rowfeed's NeighborLoader does not support {name}: {reason}")


class InputNodes(NamedTuple):
    """The seeds of an epoch. A source of batches gives positions in them."""

    type: NodeType
    nodes: Array
    ids: Array  # PyG's `input_id` for each: the node if a mask chose it, and otherwise its position

    @classmethod
    def of(cls, given: Any, types: GraphTypes) -> "InputNodes":
        given = (given, None) if isinstance(given, str) and types.are_named else given
        node_type, chosen = types.split_seeds(given, "input_nodes")
        count = types.num_nodes[node_type]
        if chosen is None:
            everything = np.arange(count)
            return cls(node_type, everything, everything)
        chosen = chosen.numpy(force=True) if _arrays.is_torch(chosen) else chosen
        if (mask := np.asarray(chosen)).dtype == bool:
            if mask.shape != (count,):
                raise ArgumentError(
                    f"input_nodes is a mask of shape {list(mask.shape)}, but the graph has {count} "
                    "nodes"
                )
            nodes = np.flatnonzero(mask)
            return cls(node_type, nodes, nodes)
        nodes = _arrays.int64_column(chosen, "input_nodes")
        if len(bad := np.flatnonzero((nodes < 0) | (nodes >= count))):
            raise IdError(
                f"input_nodes[{bad[0]}] is {nodes[bad[0]]}, but the graph has {count} nodes"
            )
        return cls(node_type, nodes, np.arange(len(nodes)))


def fanouts(num_neighbors: Any, types: GraphTypes) -> Any:
    """`num_neighbors` as `Graph.sample` takes it."""
    if isinstance(num_neighbors, NumNeighbors):
        return num_neighbors.get_values(list(types.num_edges) if types.are_named else None)
    return num_neighbors


def batches(
    count: int, batch_size: int, *, shuffle: bool, drop_last: bool, sampler: Any, batch_sampler: Any
) -> PlainOrder | Iterable[Any]:
    """The source of batches of positions among `count` input nodes."""
    if (batch_size := integer(batch_size, "batch_size")) < 1:
        raise ArgumentError(f"batch_size is {batch_size}, but must be positive")
    if sampler is None and batch_sampler is None:
        return PlainOrder(batch_size, bool(shuffle), bool(drop_last))
    if shuffle:
        raise ArgumentError("shuffle is True, but the sampler decides the order; leave it out")
    if batch_sampler is not None:
        if sampler is not None or drop_last or batch_size != 1:
            raise ArgumentError("batch_sampler excludes sampler, batch_size and drop_last")
        return batch_sampler  # type: ignore[no-any-return]
    if isinstance(sampler, Batches | TokenSampler):
        raise ArgumentError("sampler gives whole batches; pass it as batch_sampler")
    is_ours = sampler_source(sampler) is not None
    if is_ours and batch_size == 1:
        batch_size = sampler.batch_size
    if is_ours and batch_size == sampler.batch_size and not drop_last:
        return sampler  # type: ignore[no-any-return]
    return torch.utils.data.DataLoader(  # type: ignore[no-any-return]
        range(count), batch_size, sampler=sampler, drop_last=drop_last, collate_fn=np.array
    )


def seed(given: int | None, generator: Any, sampler: Any) -> int:
    if given is not None:
        return wrapping(given, "seed")
    sampler = sampler.sampler if isinstance(sampler, Batches) else sampler
    if isinstance(sampler, Sampler) and generator is None:
        return sampler._options["seed"]
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**63 - 1, (), generator=generator, device=device))


def for_each_table(option: str, by_name: Any, tables: Iterable[Attribute]) -> dict[Attribute, Any]:
    """An option that is a dict by attribute, for each table that has one of those names."""
    if not isinstance(by_name, Mapping | None):
        raise DTypeError(f"{option} is {by_name!r}, but must be a dict such as {{'x': ...}}")
    names = sorted({table.name for table in tables})
    for name in by_name or ():
        if name not in names:
            raise ArgumentError(f"{option} names {name!r}, but the loader's tables are {names}")
    return {table: by_name[table.name] for table in tables if by_name and table.name in by_name}
