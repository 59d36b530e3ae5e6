"""rowfeed's samplers as a loader's source of ids.

The C loader reads ahead in the C sampler by itself. The Python sampler is moved on only as the loop
receives batches. So the place is the sampler's, and its own `set_epoch`, `seek` and `state_dict`
work as they would without a loader.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ._errors import DTypeError
from ._library import CData, check, lib
from ._loader_sources import IdsForm, Source, SourcePass
from ._sampler import Batches, state_text, wrapping
from ._sampler_epochs import EpochSampler
from ._sampler_sequence import SequenceSampler
from ._sampler_streams import TokenSampler


class _EpochPass(SourcePass):
    def __init__(self, sampler: EpochSampler, form: IdsForm) -> None:
        self._sampler = sampler
        self._form = form
        self._place = sampler._start_loader_pass()

    def constructor(self) -> tuple[Callable[..., int], tuple[object, ...]]:
        return lib.rowfeed_loader_new_sampler, (self._sampler._handle,)

    def position(self, loader: CData) -> None:
        state = state_text(self._sampler._save(self._place, self._place.position))
        check(lib.rowfeed_loader_restore(loader, state, len(state)))
        self._place.resume = False

    def form_of(self, step: int) -> IdsForm:
        return self._form

    def note_handed(self, step: int) -> None:
        self._place.position = (step + 1) * self._sampler._step_items

    def note_end(self) -> None:
        self._place.ended = True


class _SequencePass(SourcePass):
    def __init__(self, sampler: SequenceSampler, form: IdsForm) -> None:
        sampler._set_up()
        self._sampler = sampler
        self._form = form
        self._handle = sampler._handle
        self._step = sampler._given

    def constructor(self) -> tuple[Callable[..., int], tuple[object, ...]]:
        return lib.rowfeed_loader_new_sequence, (self._handle,)

    def form_of(self, step: int) -> IdsForm:
        return self._form

    def note_handed(self, step: int) -> None:
        self._step = step + 1
        self._sampler._seek(self._handle, self._step)

    def has_moved(self) -> bool:
        return self._sampler._handle is not self._handle or self._sampler._given != self._step


class _SamplerSource(Source):
    def __init__(self, sampler: EpochSampler | SequenceSampler, marked: bool) -> None:
        self._sampler = sampler
        self._form = IdsForm(marked=marked)

    def start_pass(self) -> SourcePass:
        if isinstance(self._sampler, EpochSampler):
            return _EpochPass(self._sampler, self._form)
        return _SequencePass(self._sampler, self._form)

    def length(self) -> int:
        if not isinstance(self._sampler, EpochSampler):
            raise DTypeError("the loader has no length, since a SequenceSampler is endless")
        return len(self._sampler.batches())

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self._sampler, EpochSampler):
            self._sampler.set_epoch(epoch)
        else:
            wrapping(epoch, "epoch")  # a sequence has no epochs

    def state_dict(self) -> dict[str, Any]:
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sampler.load_state_dict(state)


def sampler_source(batches: Any) -> Source | None:
    """The source for a sampler or its `batches()`, unless a subclass iterates in its own way."""
    iterate = getattr(type(batches), "__iter__", None)
    if iterate is Batches.__iter__:
        return _SamplerSource(batches.sampler, batches._marked)
    if iterate in (EpochSampler.__iter__, TokenSampler.__iter__, SequenceSampler.__iter__):
        return _SamplerSource(batches, marked=False)
    return None
