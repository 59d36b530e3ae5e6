"""What all samplers with epochs share: resuming, loaders, options and the C handle."""

import ctypes
import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import rowfeed
from rowfeed import GroupSampler, MixtureSampler, TokenSampler, WeightedSampler
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

NUMBERS = np.arange(61) * 5 % 7
SAVED = json.loads((Path(__file__).parents[1] / "data/sampler_states_v2.json").read_text())
KINDS = {
    "with": lambda size, **options: WeightedSampler(NUMBERS, size, **options),
    "without": lambda size, **options: WeightedSampler(NUMBERS, size, replacement=False, **options),
    "mixture": lambda size, **options: MixtureSampler(NUMBERS - 1, range(6), size, **options),
    "token": lambda size, **options: TokenSampler(NUMBERS, 12, **options),
}
kinds = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def take(batches, steps):
    return list(itertools.islice(batches, steps))


def world(make, size, ranks):
    return [make(size, world_size=ranks, rank=rank) for rank in range(ranks)]


def unmarked(batches_by_rank, steps=None):
    """The global stream of that many steps, or of the rest of the epoch."""
    in_turn = itertools.chain(*take(zip(*batches_by_rank, strict=True), steps))
    return [sample for batch in in_turn for sample, is_padding in batch if not is_padding]


def stream(ranks, steps=None):
    return unmarked([rank.batches(marked=True) for rank in ranks], steps)


@kinds
def test_a_state_resumes_on_any_world_and_batch_size_with_nothing_repeated_or_lost(make):
    alone = make(1)
    expected = stream([alone]) + stream([alone])
    for before, steps, between, after in itertools.product([2, 3], [0, 1, 4], [1, 4], [2, 5]):
        seen = []
        state = make(1).state_dict()
        for size, ranks, count in [(3, before, steps), (2, between, 1), (4, after, None)]:
            samplers = world(make, size, ranks)
            for sampler in samplers:
                sampler.load_state_dict(json.loads(json.dumps(state)))
            seen += stream(samplers, count)
            state = samplers[0].state_dict()
            assert samplers[-1].state_dict() == state
        assert seen + stream(samplers) == expected


@kinds
def test_a_state_that_is_loaded_before_the_world_is_known_goes_on_in_that_world(make, monkeypatch):
    alone = make(2)
    used = stream([alone], 5)
    state = alone.state_dict()
    ranks = [make(2) for _ in range(3)]
    for sampler in ranks:
        sampler.load_state_dict(state)
    passes = []
    for rank, sampler in enumerate(ranks):
        found = rowfeed._sampler_callers.World(3, rank)
        monkeypatch.setattr(rowfeed._sampler, "process_group_world", lambda found=found: found)
        passes.append(list(sampler.batches(marked=True)))
    assert used + unmarked(passes) == stream([make(1, world_size=1, rank=0)])


@kinds
def test_the_loader_gives_the_samplers_batches_and_resumes_on_another_world(make):
    rows = np.arange(len(NUMBERS) * 2).reshape(-1, 2)
    store = rowfeed.FeatureStore(rows)
    direct = make(4)
    loader = rowfeed.Loader(store, make(4))
    assert len(loader) == len(direct.batches())
    for _ in range(2):
        for (ids, found), batch in zip(loader, direct.batches(), strict=True):
            assert ids.tolist() == batch and (found == rows[batch]).all()

    loader = rowfeed.Loader(store, make(4))
    used = [sample for ids, _ in take(loader, 2) for sample in ids.tolist()]
    passes = []
    for sampler in world(make, 1, 3):
        resumed = rowfeed.Loader(store, sampler.batches(marked=True))
        resumed.load_state_dict(loader.state_dict())
        passes.append([zip(*ids, strict=True) for ids, _ in resumed])
    assert used + unmarked(passes) == stream([make(1)])


def loader_of(kind, sampler, **options):
    if isinstance(sampler, TokenSampler):
        return kind(range(len(NUMBERS)), batch_sampler=sampler, **options)
    return kind(range(len(NUMBERS)), sampler.batch_size, sampler=sampler, **options)


def lists(batches):
    return [batch.tolist() for batch in batches]


@kinds
def test_pytorchs_loaders_resume_after_the_batches_that_the_loop_received(make):
    direct = make(2)
    first, second = list(direct.batches()), list(direct.batches())
    sampler = make(2)
    loader = loader_of(DataLoader, sampler, num_workers=1)
    assert len(loader) == len(first)
    assert lists(take(loader, 3)) == first[:3]
    resumed = make(2)
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed.batches()) == first[3:]

    loader = loader_of(StatefulDataLoader, make(2), num_workers=1)
    used = lists(take(loader, 3))
    resumed = loader_of(StatefulDataLoader, make(2), num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    assert used + lists(resumed) + lists(resumed) == first + second


@kinds
def test_a_stateful_loader_resumes_on_another_world(make):
    loader = loader_of(StatefulDataLoader, make(2))
    used = list(itertools.chain(*lists(take(loader, 5))))
    passes = []
    for sampler in world(make, 2, 3):
        resumed = loader_of(StatefulDataLoader, sampler)
        resumed.load_state_dict(loader.state_dict())
        passes.append(lists(resumed))
    rest = [sample for step in zip(*passes, strict=True) for batch in step for sample in batch]
    expected = stream([make(1)])
    assert (used + rest)[: len(expected)] == expected


@kinds
def test_a_pickle_goes_on_by_itself(make):
    sampler = make(2, world_size=3, rank=1)
    assert sampler.c_pointer
    sampler.load_state_dict(make(1).state_dict(4))
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)


@pytest.mark.parametrize(
    ("saver", "other", "message"),
    [
        (WeightedSampler([1, 2]), WeightedSampler([2, 1]), "weights is"),
        (WeightedSampler([1, 2]), WeightedSampler([1, 2], samples=3), "epoch_samples is 2"),
        (WeightedSampler([1, 2]), WeightedSampler([1, 2], replacement=False), "replacement is 1"),
        (WeightedSampler([1, 2]), WeightedSampler([1, 2], seed=1), "seed is 0"),
        (WeightedSampler([1, 2]), TokenSampler([1, 2], 2), 'sampler is "weighted"'),
        (MixtureSampler([0, 1], [1, 2]), MixtureSampler([0, 1], [2, 1]), "shares is"),
        (MixtureSampler([0, 1], None), MixtureSampler([1, 0], None), "flags is"),
        (MixtureSampler([0, -1], None), MixtureSampler([-1, 0], None), "flags is"),
        (TokenSampler([1, 2], 4), TokenSampler([1, 3], 4), "lengths is"),
        (TokenSampler([1, 2], 4), TokenSampler([1, 2], 5), "max_tokens is 4"),
        (GroupSampler(4), GroupSampler(4, shuffle=False), "shuffle is 1"),
        (GroupSampler(4, drop_last=True), GroupSampler(4), "drop_last is 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_state_of_another_order_is_named(saver, other, message):
    with pytest.raises(ValueError, match=f"the state's {message}"):
        other.load_state_dict(saver.state_dict())


def test_a_state_from_within_a_batch_or_past_the_end_fits_no_other():
    sampler = WeightedSampler(NUMBERS, 2)
    take(sampler, 3)
    with pytest.raises(ValueError, match="within a global batch of 2, but this sampler's is 4"):
        WeightedSampler(NUMBERS, 2, world_size=2, rank=0).load_state_dict(sampler.state_dict())
    with pytest.raises(ValueError, match="used is 62, but an epoch has only 61"):
        sampler.load_state_dict({**sampler.state_dict(), "used": 62})


@pytest.mark.parametrize("case", SAVED, ids=lambda case: case["class"])
def test_states_of_version_2_still_resume(case):
    sampler = getattr(rowfeed, case["class"])(**case["arguments"])
    sampler.load_state_dict(case["state"])
    assert sampler.state_dict() == case["state"]
    assert take(sampler, len(case["next"])) == case["next"]


def test_without_shuffle_the_groups_come_in_order_in_every_epoch():
    flags = [1, 0, 1, 1, 0, 1, 1]
    ranks = [GroupSampler(flags, 2, world_size=2, rank=rank, shuffle=False) for rank in (0, 1)]
    for _ in range(2):
        assert list(map(list, ranks)) == [[1, 4, 0, 2, 6, 0], [1, 4, 3, 5, 2, 3]]
    assert stream(ranks) == [1, 4, 0, 2, 3, 5, 6]
    assert list(GroupSampler(1000, shuffle=False)) == list(range(1000))


def test_drop_last_cuts_each_group_to_whole_global_batches_and_drops_others_each_epoch():
    flags = np.repeat([0, 1, 2, 3], [3, 103, 8, 2])
    ranks = [GroupSampler(flags, 2, world_size=2, rank=rank, drop_last=True) for rank in (0, 1)]
    assert not any(rank.padding().any() for rank in ranks)
    for rank in ranks:
        rank.set_epoch(0)
    first = stream(ranks)
    assert len(set(first)) == len(first) and np.bincount(flags[first]).tolist() == [0, 100, 8]
    assert (np.ptp(flags[first].reshape(-1, 4), axis=1) == 0).all()
    for rank in ranks:
        rank.set_epoch(1)
    assert set(stream(ranks)) != set(first)
    assert list(GroupSampler(5, 2, shuffle=False, drop_last=True)) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=r"drop_last leaves no batch.* has 3 samples"):
        GroupSampler(3, 4, drop_last=True)
    with pytest.raises(ValueError, match="shuffle is off, but the reference order"):
        GroupSampler([0], shuffle=False, order="reference")


def test_samplers_report_their_options():
    shared = {"world_size": 2, "rank": 1, "seed": 7}
    cuts = {"pieces": 3, "warmup_pieces": 11, "warmup_steps": 5, "split_groups": True}
    for kind, arguments, options in [
        (GroupSampler, [], {"batch_size": 2, "order": "elastic", "shuffle": 0, "drop_last": 1}),
        (rowfeed.SequenceSampler, [], {"batch_size": 2, "order": "reference", **cuts}),
        (WeightedSampler, [], {"batch_size": 2, "samples": 9, "replacement": False}),
        (MixtureSampler, [None], {"batch_size": 2, "samples": 9}),
        (TokenSampler, [], {"max_tokens": 9, "max_batch_size": None}),
    ]:
        assert kind(NUMBERS, *arguments, **options, **shared).options == {**options, **shared}
    assert WeightedSampler(NUMBERS).options["samples"] == len(NUMBERS)


def batch_from_c(pointer):
    """What an extension does: it takes the batch at the cursor through the C interface."""
    out = np.empty(len(NUMBERS), np.int64)
    view = rowfeed._arrays.View(out, "out")
    array = int(rowfeed._library.ffi.cast("uintptr_t", view.pointer))
    count = ctypes.c_int64()
    take_batch = ctypes.CDLL(rowfeed.get_library()).rowfeed_sampler_next
    assert not take_batch(*map(ctypes.c_void_p, [pointer, array, None]), ctypes.byref(count))
    return out[: count.value].tolist()


@pytest.mark.parametrize("make", [*KINDS.values(), lambda size: GroupSampler(NUMBERS, size)])
def test_an_extension_takes_batches_from_where_the_sampler_stands(make):
    direct = make(3)
    expected = list(direct.batches()) + list(direct.batches())
    sampler = make(3)
    take(sampler.batches(), 2)
    assert [batch_from_c(sampler.c_pointer) for _ in expected[2:]] == expected[2:]
    earlier = sampler.c_pointer
    sampler.load_state_dict(make(3).state_dict(1))
    assert batch_from_c(sampler.c_pointer) == expected[1]
    assert batch_from_c(earlier)


def test_an_extension_moves_a_sequence_sampler():
    sampler = rowfeed.SequenceSampler(NUMBERS, 2)
    seek = ctypes.CDLL(rowfeed.get_library()).rowfeed_sequence_sampler_seek
    assert not seek(ctypes.c_void_p(sampler.c_pointer), ctypes.c_int64(5))
    assert sampler.step == 5
