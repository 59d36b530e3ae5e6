"""Saving, restoring and seeking, alone and under loaders."""

import copy
import io
import itertools
import json
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import rowfeed
import torch
from processes import run_python
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

FLAGS = np.arange(45) % 7
SAVED = json.loads((Path(__file__).parents[1] / "data/sampler_states_v1.json").read_text())
orders = pytest.mark.parametrize("order", ["reference", "elastic"])
pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


def take(batches, steps=20):
    return list(itertools.islice(batches, steps))


def group(order, **options):
    defaults = {"flags": FLAGS, "batch_size": 2, "world_size": 3, "rank": 1, "seed": 2**64 - 3}
    return rowfeed.GroupSampler(order=order, **{**defaults, **options})


def sequence(order, **options):
    defaults = {"flags": FLAGS, "batch_size": 2, "world_size": 3, "rank": 1, "warmup_steps": 9}
    return rowfeed.SequenceSampler(order=order, **{**defaults, **options})


both = pytest.mark.parametrize("make", [group, sequence])


def checkpointed(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@orders
def test_a_group_sampler_resumes_after_any_sample(order):
    sampler = group(order)
    sampler.set_epoch(4)
    epoch = list(sampler)
    for given in range(len(epoch) + 1):
        assert take(sampler, given) == epoch[:given]
        resumed = group(order)
        resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
        assert (resumed.epoch, resumed.step, len(resumed)) == (4, given // 2, len(epoch))
        assert resumed.state_dict() == sampler.state_dict()
        resumed.set_epoch(4)
        iter(resumed)
        assert list(resumed) == epoch[given:]
        assert list(resumed) == resumed.indices().tolist() == epoch
        resumed.load_state_dict(sampler.state_dict())
        assert list(itertools.chain(*resumed.batches())) == epoch[given:]
        resumed.load_state_dict(sampler.state_dict())
        resumed.set_epoch(5)
        assert list(resumed) == resumed.indices().tolist() != epoch


@orders
def test_a_sequence_resumes_and_seeks_at_any_step(order):
    expected = take(sequence(order).batches(marked=True), 700)
    sampler, resumed = sequence(order), sequence(order)
    for step in range(40):
        resumed.load_state_dict(checkpointed(sampler.state_dict()))
        assert resumed.step == step
        assert take(resumed.batches(marked=True)) == expected[step : step + 20]
        next(iter(sampler))
    for step in [600, 3, 257, 0]:
        sampler.seek(step)
        assert take(sampler.batches(marked=True)) == expected[step : step + 20]


@both
def test_elastic_state_resumes_on_any_rank_of_any_world(make):
    expected = take(make("elastic", batch_size=6, world_size=1, rank=0).batches(), 10)
    for step in [0, 4, 10]:
        saver = make("elastic")
        take(saver.batches(), step)
        for world_size in [1, 2, 6]:
            share = {"batch_size": 6 // world_size, "world_size": world_size}
            ranks = [make("elastic", rank=rank, **share) for rank in range(world_size)]
            for rank in ranks:
                rank.load_state_dict(saver.state_dict())
                assert rank.state_dict() == saver.state_dict()
            rest = zip(*(take(rank.batches(), 10 - step) for rank in ranks), strict=True)
            assert [list(itertools.chain(*parts)) for parts in rest] == expected[step:]


@both
@pytest.mark.parametrize(
    ("order", "change", "message"),
    [
        ("reference", {"order": "elastic"}, 'order is "reference", but .* is "elastic"'),
        ("reference", {"world_size": 2, "batch_size": 3}, "world_size is 3, but .* 2; .* elastic"),
        ("elastic", {"seed": 5}, "seed is .* is 5"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(make, order, change, message):
    other, untouched = (make(**{"order": order, **change}) for _ in "ab")
    with pytest.raises(ValueError, match=f"the state's {message}") as raised:
        other.load_state_dict(make(order).state_dict(step=3))
    assert isinstance(raised.value, rowfeed.Error)
    assert take(other) == take(untouched)


@both
def test_damaged_states_and_bad_steps(make):
    sampler = make("elastic")
    good = sampler.state_dict(step=2)
    damaged = [({k: v for k, v in good.items() if k != name}, f"no {name}") for name in good]
    damaged += [({**good, "step": step}, "step is") for step in [-1, 1.5, "2", None, 2**63, 2**70]]
    damaged += [({**good, "version": 3}, "version is 3"), ({**good, "x": "y" * 5000}, "at most")]
    damaged += [({**good, "step": object()}, "not a sampler's"), ([], "state is a list")]
    for state, message in damaged:
        with pytest.raises(rowfeed.Error, match=message):
            sampler.load_state_dict(state)
    for step, method in itertools.product([-1, 1.0, 2**63], [sampler.seek, sampler.state_dict]):
        with pytest.raises(rowfeed.Error, match=f"step is {step}"):
            method(step)
    assert sampler.step == 0
    sampler.load_state_dict({**good, "step": np.int64(3), "samples": torch.tensor(45)})
    assert sampler.step == 3


def test_a_group_sampler_seeks_no_further_than_its_end():
    sampler = group("elastic")
    sampler.seek(10)
    assert list(sampler) == []
    with pytest.raises(ValueError, match="step is 11, but must be from 0 to 10"):
        sampler.seek(11)
    with pytest.raises(ValueError, match=r"step is 11 .* has 10 steps"):
        sampler.load_state_dict({**sampler.state_dict(), "step": 11})


@pytest.mark.parametrize("case", SAVED)
@pytest.mark.parametrize("names_its_order", [True, False])
def test_states_of_version_1_still_resume(case, names_its_order):
    arguments = dict(case["arguments"])
    if not names_its_order:
        del arguments["order"]
    sampler = getattr(rowfeed, case["class"])(**arguments)
    sampler.load_state_dict(case["state"])
    assert sampler.state_dict() == case["state"]
    assert take(copy.deepcopy(sampler), 8) == take(sampler, 8) == case["next"]


@both
def test_a_default_sampler_goes_on_in_the_order_of_each_state_that_it_restores(make):
    sampler = make(None)
    for order in ["reference", "elastic"]:
        sampler = copy.copy(sampler)
        sampler.load_state_dict(make(order).state_dict(3))
        assert take(sampler.batches(), 5) == take(make(order).batches(), 8)[3:]
        assert sampler.state_dict() == make(order).state_dict(8)


@pytest.mark.parametrize("calls", list(itertools.permutations(range(4))))
def test_a_restored_place_survives_any_order_of_calls(calls):
    saver = group("elastic")
    saver.set_epoch(3)
    sampler = group("elastic")
    steps = [
        lambda: sampler.load_state_dict(saver.state_dict(4)),
        lambda: iter(sampler),
        lambda: len(sampler),
        lambda: (sampler.set_epoch(0), sampler.set_epoch(3)),
    ]
    results = {call: steps[call]() for call in calls}
    assert take(results[1], 4) == saver.indices()[8:12].tolist()
    assert sampler.state_dict() == saver.state_dict(6)


def test_a_pass_that_was_made_before_set_epoch_of_its_own_epoch_still_counts():
    sampler = group("elastic")
    batches = iter(sampler.batches())
    sampler.set_epoch(0)
    take(batches, 3)
    assert sampler.state_dict() == sampler.state_dict(3)


def test_a_signal_stops_a_long_replay_and_the_sampler_goes_on():
    code = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for order in ["reference", "elastic"]:
            sampler = rowfeed.SequenceSampler([0, 0, 1, 2], 2, order=order)
            first = next(iter(sampler))
            sampler.seek(2**62)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                next(iter(sampler))
            except KeyboardInterrupt:
                sampler.seek(0)
                print(next(iter(sampler)) == first)
    """
    assert run_python(code).split() == ["True", "True"]


@both
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_the_state_counts_the_batches_that_the_loop_received(make, kind):
    sampler = make("elastic")
    expected = take(make("elastic").batches(), 10)
    children = set(multiprocessing.active_children())
    loader = kind(range(45), batch_sampler=sampler.batches(), num_workers=2, collate_fn=list)
    for step, batch in zip(range(1, 10), loader, strict=False):
        assert batch == expected[step - 1]
        assert sampler.state_dict() == sampler.state_dict(step)
    del loader
    assert set(multiprocessing.active_children()) <= children
    assert sampler.step == copy.copy(sampler).step == 9
    sampler.seek(3)
    assert take(sampler.batches(), 7) == expected[3:]


def test_a_restored_sampler_counts_on_under_persistent_workers():
    sampler = group("elastic")
    sampler.seek(7)
    loader = DataLoader(range(45), 2, sampler=sampler, num_workers=1, persistent_workers=True)
    places = [(sampler.epoch, sampler.step) for _ in range(2) for _ in loader]
    assert places == [(0, 8), (0, 9), (0, 10)] + [(1, step) for step in range(1, 11)]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_second_pass_over_a_sequence_starts_with_what_was_only_read_ahead(persistent):
    options = {"num_workers": 1, "persistent_workers": persistent, "collate_fn": list}
    loader = DataLoader(range(45), batch_sampler=sequence("elastic"), **options)
    assert take(loader, 3) + take(loader, 4) == take(sequence("elastic"), 7)


class EveryOther:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        yield from itertools.islice(self.sampler, 0, None, 2)


@pytest.mark.parametrize(
    ("wrap", "options", "message"),
    [(EveryOther, {}, r"state_dict\(step\)"), (lambda same: same, {"in_order": False}, "in_order")],
)
def test_batches_that_cannot_be_counted_are_an_error(wrap, options, message):
    sampler = group("elastic")
    take(DataLoader(range(45), 2, sampler=wrap(sampler), num_workers=1, **options), 2)
    with pytest.raises(ValueError, match=message):
        sampler.state_dict()
    assert sampler.state_dict(4)["step"] == 4


class EagerSubclass(rowfeed.GroupSampler):
    def __iter__(self):
        return iter(list(super().__iter__()))


class EagerWrapper:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return iter(take(self.sampler, 1000))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_subclass_that_reads_its_epoch_at_once_is_counted_by_its_loader(kind, workers):
    def make():
        sampler = EagerSubclass(FLAGS, 2)
        return kind(range(45), 2, sampler=sampler, num_workers=workers, collate_fn=list)

    loader = make()
    resumed = make()
    take(loader, 3)
    assert loader.sampler.state_dict() == loader.sampler.state_dict(3)
    if kind is DataLoader:
        resumed.sampler.load_state_dict(loader.sampler.state_dict())
    else:
        resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(rowfeed.GroupSampler(FLAGS, 2).batches())[3:]


@both
@pytest.mark.parametrize("workers", [0, 1])
def test_a_wrapper_that_reads_ahead_is_an_error(make, workers):
    sampler = make("elastic")
    take(
        DataLoader(range(45), batch_sampler=EagerWrapper(sampler.batches()), num_workers=workers), 1
    )
    for each in [sampler, copy.deepcopy(sampler)]:
        with pytest.raises(ValueError, match=r"state_dict\(step\)"):
            each.state_dict()


@both
def test_a_wrapper_that_does_not_read_ahead_is_counted(make):
    sampler = make("elastic")
    take(DataLoader(range(45), batch_sampler=(batch for batch in sampler.batches())), 3)
    assert sampler.state_dict() == sampler.state_dict(3)


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("step", [None, 10])
def test_a_resume_from_the_end_of_an_epoch_loses_no_pass(step, sets_epoch):
    sampler = group("elastic")
    list(sampler)
    resumed = group("elastic")
    resumed.load_state_dict(sampler.state_dict(step))
    assert resumed.epoch == 1
    for epoch in range(resumed.epoch, 3):
        if sets_epoch:
            resumed.set_epoch(epoch)
        assert list(resumed) == list(sampler)


class Echo:
    def __getitem__(self, sample):
        return sample


def stateful(sampler, role, **options):
    roles = {
        "sampler": {"sampler": sampler, "batch_size": sampler.batch_size},
        "batch_sampler": {"batch_sampler": sampler},
        "whole": {"sampler": sampler, "batch_size": None},
        "marked": {"batch_sampler": sampler.batches(marked=True)},
    }
    return StatefulDataLoader(Echo(), collate_fn=list, **roles[role], **options)


WORKERS = [
    {},
    {"num_workers": 2},
    {"num_workers": 1, "persistent_workers": True, "snapshot_every_n_steps": 3},
]


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize(("order", "role"), [("reference", "sampler"), ("elastic", "marked")])
def test_a_stateful_loader_resumes_epochs(order, role, options):
    def train(first_epoch, state=None, set_epoch=True):
        """Two epochs' batches, and each checkpoint with the epoch at which its user restarts."""
        sampler = group(order, flags=np.arange(24) % 2)
        loader = stateful(sampler, role, **options)
        loader.load_state_dict(state or {})
        batches, saved = [], []
        for epoch in range(first_epoch, 2):
            if set_epoch:
                sampler.set_epoch(epoch)
            for batch in loader:
                batches.append(batch)
                saved.append((len(batches), epoch, checkpointed(loader.state_dict())))
            saved.append((len(batches), epoch + 1, checkpointed(loader.state_dict())))
        return batches, saved

    batches, saved = train(0)
    assert len(batches) == 8 and batches[:4] != batches[4:]
    for done, epoch, state in saved[1:6]:
        assert train(epoch, state)[0] == batches[done:], (done, epoch)
    assert train(1, saved[4][2], set_epoch=False)[0] == batches[4:]
    if "snapshot_every_n_steps" not in options:  # saved at the last step, restarted after it
        assert train(1, saved[3][2])[0] == batches[4:]


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize(
    ("order", "role"), [("reference", "batch_sampler"), ("elastic", "marked"), ("elastic", "whole")]
)
def test_a_stateful_loader_resumes_a_sequence(order, role, options):
    loader = stateful(sequence(order), role, **options)
    batches = iter(loader)
    take(batches, 7)
    state = checkpointed(loader.state_dict())
    resumed = stateful(sequence(order), role, **options)
    resumed.load_state_dict(state)
    assert take(resumed) == take(batches)


def test_a_stateful_loader_resumes_on_another_world():
    loader = stateful(group("elastic"), "sampler", num_workers=1)
    take(loader, 4)
    alone = group("elastic", batch_size=6, world_size=1, rank=0)
    expected = list(alone.batches())[4:]
    resumed = stateful(alone, "sampler", num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == expected
