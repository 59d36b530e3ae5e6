"""What Python adds to the loader. src/loader/tests.rs has its order, its errors and its states."""

import copy
import gc
import itertools
import os
import signal
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import rowfeed
import torch
from fetches import on_rank_0, stopped
from partitions import assert_rows, owned_by, some_ids
from processes import in_child, run_python
from rowfeed import FeatureStore, GroupSampler, Loader, SequenceSampler
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

TABLE = np.arange(101 * 6, dtype=np.float32).reshape(101, 3, 2)
STORE = FeatureStore(TABLE)
FLAGS = np.arange(101) // 10
BATCHES = [[step, step + 50] for step in range(8)]


def take(batches, count=None):
    """The ids of that many batches, as lists, after a check of their rows."""
    taken = []
    for ids, rows in itertools.islice(batches, count):
        np.testing.assert_array_equal(np.asarray(rows), TABLE[np.asarray(ids)], strict=True)
        taken.append(ids.tolist())
    return taken


def loader_threads():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        try:
            names.append((thread / "comm").read_text())
        except OSError:  # it has ended
            continue
    return names.count("rowfeed-loader\n")


@pytest.mark.parametrize("ahead", [0, 2, 50])
def test_passes_are_those_of_the_sampler(ahead):
    plain = GroupSampler(FLAGS, 4).batches()
    loader = Loader(STORE, GroupSampler(FLAGS, 4), ahead=ahead)
    assert len(loader) == len(plain)
    for epoch in (None, None, 7, None):
        if epoch:
            loader.set_epoch(epoch)
            plain.set_epoch(epoch)
        assert take(loader) == list(plain)
        assert loader.state_dict() == plain.state_dict()


@pytest.mark.parametrize("kind", [GroupSampler, SequenceSampler])
def test_a_checkpoint_resumes_exactly_on_more_ranks_with_marks(kind):
    sampler = kind(FLAGS, 4)
    loader = Loader(STORE, sampler, ahead=4)
    take(loader, 3)
    state = loader.state_dict()
    assert state == sampler.state_dict() and state["step"] == 3

    expected = list(itertools.islice(kind(FLAGS, 4).batches(marked=True), 3, 30))
    for rank in range(2):
        resumed = Loader(STORE, kind(FLAGS, 2, world_size=2, rank=rank).batches(marked=True))
        resumed.load_state_dict(state)
        resumed.set_epoch(0)
        found = [list(zip(*ids, strict=True)) for ids, _ in itertools.islice(resumed, 27)]
        assert found == [batch[2 * rank : 2 * rank + 2] for batch in expected]
    assert any(mark for batch in expected for _, mark in batch)


def test_a_sequence_goes_on_after_a_break_and_follows_a_seek():
    expected = list(itertools.islice(SequenceSampler(FLAGS, 4), 12))
    sampler = SequenceSampler(FLAGS, 4)
    loader = Loader(STORE, sampler)
    assert take(loader, 2) == expected[:2]
    batches = iter(loader)
    assert take(batches, 2) == expected[2:4]
    sampler.seek(10)
    assert take(batches, 2) == expected[10:]
    with pytest.raises(TypeError, match="endless"):
        len(loader)


def test_results_follow_the_ids_or_the_device():
    kinds = {
        "list": (Loader(STORE, [[1, 2]]), np.ndarray),
        "empty": (Loader(STORE, [[]]), np.ndarray),
        "two axes": (Loader(STORE, [np.array([[1], [2]], np.uint8)]), np.ndarray),
        "tensor": (Loader(STORE, DataLoader(range(9), batch_size=5)), torch.Tensor),
        "device": (Loader(STORE, GroupSampler(101, 7), device="cpu"), torch.Tensor),
        "large": (Loader(STORE, [torch.arange(9000) % 101]), torch.Tensor),
    }
    for name, (loader, kind) in kinds.items():
        ids, rows = batch = next(iter(loader))
        assert (type(ids), type(rows), str(ids.dtype)[-5:]) == (kind, kind, "int64"), name
        take([batch])
        rows += 1


def test_a_dict_of_tables_gives_dicts_and_each_may_have_its_own_ids():
    tables = {"x": STORE, ("y", 1): rowfeed.UnifiedTensor(np.arange(101) * 2)}
    batches = iter(Loader(tables, [[4, 5], {("y", 1): [6], "x": []}, [101], {"x": [1]}]))
    ids, rows = next(batches)
    assert ids.tolist() == [4, 5] and rows["y", 1].tolist() == [8, 10]
    np.testing.assert_array_equal(rows["x"], TABLE[4:6])
    ids, rows = next(batches)
    assert (ids["y", 1].tolist(), rows["y", 1].tolist(), rows["x"].shape) == ([6], [12], (0, 3, 2))
    with pytest.raises(IndexError, match=r"batch 2: table 'x': ids\[0\] is 101"):
        next(batches)
    with pytest.raises(ValueError, match=r"ids for \['x'\], but the tables are"):
        next(batches)


def test_a_source_may_reuse_its_array_and_kept_batches_outlive_everything():
    def source():
        ids = np.zeros(9000, np.int64)
        for step in range(20):
            ids[:] = step
            yield ids

    kept = list(Loader(FeatureStore(TABLE.copy()), source()))
    gc.collect()
    assert take(kept) == [[step] * 9000 for step in range(20)]


def test_an_error_of_the_source_comes_at_its_batch():
    def source():
        yield from BATCHES[:3]
        raise KeyError("planted")

    batches = iter(Loader(STORE, source(), ahead=5))
    assert take(batches, 3) == BATCHES[:3]
    with pytest.raises(KeyError, match="planted"):
        next(batches)


def test_a_failed_batch_is_not_counted_and_the_pass_can_go_on():
    loader = Loader(STORE, [[0], [-1], [0.5], [3]])
    batches = iter(loader)
    next(batches)
    for kind, message in [(IndexError, "batch 1: ids"), (TypeError, "batch 2: ids")]:
        with pytest.raises(kind, match=message):
            next(batches)
        assert loader.state_dict()["step"] == 1
    assert take(batches) == [[3]]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((TABLE, BATCHES), TypeError, "wrap an array or a path in FeatureStore"),
        (({}, BATCHES), ValueError, "no tables"),
        ((STORE, 5), TypeError, "batches is a int"),
        ((STORE, range(3)), ValueError, "the single number 0"),
        ((STORE, DataLoader(TensorDataset(*torch.eye(2).long()))), TypeError, "list of 2 arrays"),
    ],
)
def test_mistakes_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        list(Loader(*arguments))


def over_our_sampler():
    return DataLoader(range(101), batch_sampler=GroupSampler(FLAGS, 16).batches())


def over_our_sampler_in_a_worker():
    return DataLoader(range(101), batch_size=16, sampler=GroupSampler(FLAGS, 16), num_workers=1)


def stateful():
    sampler = torch.utils.data.DistributedSampler(range(101), num_replicas=1, rank=0)
    return StatefulDataLoader(range(101), batch_size=16, sampler=sampler)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize(
    "source", [BATCHES.copy, over_our_sampler, over_our_sampler_in_a_worker, stateful]
)
def test_other_sources_resume_after_the_last_batch_received(source):
    loader = Loader(STORE, source(), ahead=3)
    loader.set_epoch(2)
    batches = iter(loader)
    take(batches, 2)
    state = copy.deepcopy(loader.state_dict())
    rest = take(batches)
    loader.set_epoch(3)

    resumed = Loader(STORE, source())
    resumed.load_state_dict(state)
    resumed.set_epoch(2)
    assert take(resumed) == rest and len(rest) == len(loader) - 2
    resumed.set_epoch(3)
    assert take(resumed) == take(loader)


def test_a_source_that_cannot_resume_is_saved_only_between_passes():
    loader = Loader(STORE, DataLoader(range(6), batch_size=2, shuffle=True))
    loader.set_epoch(4)
    batches = iter(loader)
    next(batches)
    with pytest.raises(ValueError, match="1 batches into a DataLoader, which cannot resume"):
        loader.state_dict()
    take(batches, 2)
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(4)
    assert take(loader) == []
    loader.set_epoch(5)
    assert len(take(loader)) == 3

    with pytest.raises(ValueError, match="another kind of source"):
        loader.load_state_dict(Loader(STORE, BATCHES).state_dict())
    with pytest.raises(ValueError, match="of 8 batches, but the source has 7"):
        Loader(STORE, BATCHES[1:]).load_state_dict(Loader(STORE, BATCHES).state_dict())
    with pytest.raises(ValueError, match="not that of a loader over an iterable"):
        loader.load_state_dict(GroupSampler(5).state_dict())


def test_a_break_loses_no_batch_of_an_iterator():
    loader = Loader(STORE, iter(BATCHES))
    assert take(loader, 3) + take(loader, 2) + take(loader) == BATCHES


def test_the_next_batches_are_looked_up_while_the_loop_works():
    store = FeatureStore(TABLE)
    batches = iter(Loader(store, BATCHES, ahead=3))
    next(batches)
    while store.stats()["host_hits"] < 2 * 4:
        os.sched_yield()
    del batches
    assert store.stats()["host_hits"] == 2 * 4


def test_leaving_a_loop_ends_its_threads_and_frees_its_source_and_table():
    def leave():
        gc.disable()
        rows = TABLE.copy()
        source = (batch for batch in BATCHES)
        watched = [weakref.ref(rows), weakref.ref(source)]
        for _ in Loader(FeatureStore(rows), source, ahead=3):
            while loader_threads() < 3:  # each names itself
                os.sched_yield()
            break
        del rows, source
        while loader_threads():  # a thread that has been joined may still be listed
            os.sched_yield()
        return [each() for each in watched]

    assert in_child(leave) == [None, None]


def test_a_program_may_exit_in_the_middle_of_a_pass():
    program = """
        store = rowfeed.FeatureStore(np.ones((1000, 1000)))
        batches = iter(rowfeed.Loader(store, rowfeed.SequenceSampler(np.arange(1000), 999)))
        print(next(batches)[1].shape)
    """
    assert run_python(program) == "(999, 1000)"


def test_a_forked_child_goes_on_by_itself():
    expected = list(GroupSampler(FLAGS, 4).batches())
    batches = iter(Loader(STORE, GroupSampler(FLAGS, 4), ahead=8))
    first = next(batches)
    assert in_child(lambda: take([first]) + take(batches)) == expected
    assert take(batches) == expected[1:]


def test_a_table_that_pytorch_can_move_is_read_from_a_copy():
    rows = torch.from_numpy(TABLE).clone()
    batches = iter(Loader(FeatureStore(rows), BATCHES))
    next(batches)
    rows.zero_().share_memory_()
    assert take(batches) == BATCHES[1:]


def test_ctrl_c_in_the_source_comes_at_once_and_does_not_pass_for_the_end():
    def source():
        yield from BATCHES[:2]
        signal.raise_signal(signal.SIGINT)

    batches = iter(Loader(STORE, source()))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert take(batches, 2) == BATCHES[:2]
    with pytest.raises(ValueError, match="the source was interrupted"):
        next(batches)


def test_partitioned_tables_come_over_the_network_and_a_stopped_rank_hangs_nothing():
    def work(parts, pids):
        sources = [some_ids(seed) for seed in range(6)]
        tables = {"far": (parts, "x"), "labels": (parts, "y")}
        for given, (_, rows) in zip(sources, Loader(tables, sources), strict=True):
            assert_rows(rows["far"], given)
            assert_rows(rows["labels"], given, "y")
        assert tuple(next(iter(Loader(parts, sources)))[1]) == parts.names

        local = owned_by(0, 2)
        remote = owned_by(1, 2)
        batches = iter(Loader((parts, "x"), [local, remote, remote], timeout=None))
        with stopped(pids[1]):
            with pytest.raises(TimeoutError, match="batch 0"):
                next(iter(Loader((parts, "x"), [remote], timeout=0.1)))
            next(iter(Loader((parts, "x"), [local, remote, remote], timeout=None)))  # and dropped
            next(batches)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                next(batches)
        assert [len(rows) for _, rows in batches] == [len(remote)] * 2

    on_rank_0(work)
