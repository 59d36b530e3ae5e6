"""Passes of a loader whose threads also sample a graph, and look its tables up by the sample.

The C loader keys its random choices on the epoch and the step of a batch. One of our samplers gives
it both. Any other source gives only the step, so this module counts the epochs, and adds them to
the seed.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _library
from ._arrays import Array, View
from ._errors import ArgumentError, FormatError
from ._graph import Graph
from ._graph_sample import GraphSample, read_sample
from ._graph_types import NodeType
from ._library import CData, call, check, create, ffi, lib
from ._loader import Pass, Settings
from ._loader_iterables import IterableSource
from ._loader_samplers import sampler_source
from ._loader_sources import Source
from ._sampler import wrapping
from ._sampler_epochs import read_slice

_VERSION = 1
# An odd number near 2^64 over the golden ratio, so that no two small seeds share an epoch's.
_EPOCH_STRIDE = 0x9E3779B97F4A7C15


class Sampling(NamedTuple):
    """How each batch is sampled."""

    graph: Graph
    node_type: NodeType
    input_nodes: Array  # the source's ids are positions in these
    fanouts: Array
    replace: bool


class Attribute(NamedTuple):
    """The key of a table that is looked up by a sample's nodes or edges of one type."""

    of_edges: bool
    type: Any
    name: str

    def __str__(self) -> str:
        return self.name if self.type is None else f"{self.type}.{self.name}".replace("'", "")


class NeighborBatch(NamedTuple):
    ids: Any  # the source's, with their marks if it gives those
    rows: dict[Any, Array]
    sample: GraphSample


class _NeighborPass(Pass):
    def __init__(self, settings: Settings, passes: "NeighborPasses") -> None:
        super().__init__(settings, passes.source)
        self._passes = passes
        self._types = passes.sampling.graph._types

    def _prepare(self, loader: CData) -> None:
        graph, node_type, input_nodes, fanouts, replace = self._passes.sampling
        nodes = View(input_nodes, "input_nodes")
        hops = View(fanouts, "num_neighbors")
        seed = self._passes.begin()
        options = self._types.sample_options(node_type, seed, replace, keep_repeated_seeds=True)
        arguments = graph._handle, nodes.pointer, hops.pointer, options
        call(lib.rowfeed_loader_set_graph, loader, *arguments)

    def _note_added(self, loader: CData, key: object) -> None:
        if isinstance(key, Attribute) and key.of_edges:
            check(lib.rowfeed_loader_look_up_by_edges(loader, self._types.edge_number(key.type)))
        elif isinstance(key, Attribute):
            check(lib.rowfeed_loader_look_up_by_nodes(loader, self._types.node_number(key.type)))

    def _item(self, loader: CData, ids: Any, rows: Any) -> NeighborBatch:
        sample = create("graph_sample", lib.rowfeed_loader_take_sample, loader)
        return NeighborBatch(ids, rows, read_sample(sample, self._types, torch=True))


class PlainOrder(NamedTuple):
    """Batches of the input nodes without a sampler. The last may be short."""

    batch_size: int
    shuffle: bool
    drop_last: bool


@dataclasses.dataclass
class _Draws:
    """What decides the random choices of a pass."""

    seed: int
    epoch: int = 0  # of the latest pass, or of the next if that has been chosen
    next_is_chosen: bool = True


class _PlainBatches(Sequence[Array]):
    """The batches of the epoch that `draws` is in. As a sequence, it resumes by position."""

    def __init__(self, count: int, order: PlainOrder, draws: _Draws) -> None:
        self._count = count
        self._order = order
        self._draws = draws
        dropped = count % order.batch_size if order.drop_last else 0
        self._starts = range(0, count - dropped, order.batch_size)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, step: Any) -> Any:
        return list(self)[step]

    def __iter__(self) -> Iterator[Array]:
        positions = self._shuffled() if self._order.shuffle and self else np.arange(self._count)
        for start in self._starts:
            yield positions[start : start + self._order.batch_size]

    def _shuffled(self) -> Array:
        # Not a `GroupSampler`, which would follow the epochs and the ranks of a trainer.
        options = _library.options("group_sampler")
        options.seed = self._draws.seed
        sampler = create("sampler", lib.rowfeed_group_sampler_new_count, self._count, options)
        start = ffi.new("rowfeed_sampler_place *", {"epoch": self._draws.epoch})
        return read_slice(sampler, start, self._count, indices=True, padding=False)[0]


class NeighborPasses:
    """The passes over a source of seeds, each with other neighbours, and the place among them."""

    def __init__(self, sampling: Sampling, batches: PlainOrder | Iterable[Any], seed: int) -> None:
        self.sampling = sampling
        self._draws = _Draws(seed)
        self._is_resuming = False  # in the middle of a pass
        # What a state must agree with.
        self._identity: dict[str, Any] = {"input_nodes": len(sampling.input_nodes)}
        if isinstance(batches, PlainOrder):
            self._identity |= batches._asdict()
            batches = _PlainBatches(len(sampling.input_nodes), batches, self._draws)
        self.source: Source = sampler_source(batches) or IterableSource(batches, None, [None])
        self._counts_epochs = isinstance(self.source, IterableSource)

    def run(self, settings: Settings) -> Iterator[NeighborBatch]:
        """One pass. The first table of `settings` must be looked up by the source's ids."""
        return _NeighborPass(settings, self)

    def begin(self) -> int:
        """Counts a pass that is about to read its first batch, and gives its C loader's seed."""
        draws = self._draws
        self._is_resuming = False
        if not self._counts_epochs:
            return draws.seed
        draws.epoch = (draws.epoch + (not draws.next_is_chosen)) % 2**64
        draws.next_is_chosen = False
        return (draws.seed + draws.epoch * _EPOCH_STRIDE) % 2**64

    def set_epoch(self, epoch: int) -> None:
        if self._is_resuming and wrapping(epoch, "epoch") == self._draws.epoch:
            return
        self.source.set_epoch(epoch)
        self._is_resuming = False
        self._draws.epoch = wrapping(epoch, "epoch")
        self._draws.next_is_chosen = True

    def state_dict(self) -> dict[str, Any]:
        batches = self.source.state_dict()
        draws = self._draws
        state = {"version": _VERSION, **self._identity, "seed": draws.seed, "batches": batches}
        if isinstance(self.source, IterableSource):
            # Until `set_epoch` is called, the end of a pass is saved as the start of the next.
            if batches["epoch"] is None and self.source.has_ended():
                batches["step"] = 0
            is_over = batches["step"] == 0 and not batches["ended"] and not draws.next_is_chosen
            state["epoch"] = (draws.epoch + is_over) % 2**64
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        match state:
            case {"version": 1, "seed": seed, "batches": batches}:
                seed = wrapping(seed, "the state's seed")
                epoch = wrapping(state.get("epoch", 0), "the state's epoch")
            case _:
                raise FormatError("the state is not that of a NeighborLoader")
        for name, own in self._identity.items():
            if state.get(name) != own:
                raise ArgumentError(
                    f"the state's {name} is {state.get(name)}, but this loader's is {own}"
                )
        self.source.load_state_dict(batches)
        self._is_resuming = self._counts_epochs and batches["step"] > 0
        self._draws.seed = seed
        self._draws.epoch = epoch
        self._draws.next_is_chosen = True
