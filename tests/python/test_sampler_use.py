"""The samplers in a program: their inputs, their errors, loaders, copies and other processes."""

import copy
import itertools
import os
import pickle
import threading

import numpy as np
import pytest
import rowfeed
import torch
from processes import in_child, run_python

FLAGS = np.arange(60) % 7
both = pytest.mark.parametrize("make", [rowfeed.GroupSampler, rowfeed.SequenceSampler])


def take(sampler, count=40):
    return list(itertools.islice(sampler, count))


class OnlyDLPack:
    def __dlpack__(self, **options):
        return FLAGS.__dlpack__(**options)

    def __dlpack_device__(self):
        return FLAGS.__dlpack_device__()


@both
def test_flags_of_every_form_give_the_same_order(make):
    read_only = FLAGS.copy()
    read_only.flags.writeable = False
    forms = [FLAGS.astype(code) for code in ["i1", "i2", "i4", "u1", "u2", "u4", "u8", ">i4"]]
    forms += [FLAGS.tolist(), tuple(FLAGS), read_only, OnlyDLPack()]
    forms += [np.repeat(FLAGS, 3)[::3], FLAGS[::-1].copy()[::-1]]
    forms += [torch.from_numpy(FLAGS), torch.from_numpy(FLAGS).to(torch.uint8)]
    expected = take(make(FLAGS, 2))
    for flags in forms:
        sampler = make(flags, 2)
        assert take(copy.deepcopy(sampler)) == take(sampler) == expected
    assert take(make(FLAGS > 2, 2)) == take(make((FLAGS > 2).astype(int), 2))


@both
def test_flags_in_a_table_a_file_or_shards_are_read_once(make, tmp_path):
    path = tmp_path / "flags.npy"
    np.save(path, FLAGS)
    forms = [path, str(path), rowfeed.UnifiedTensor(FLAGS), rowfeed.FeatureStore(FLAGS[:, None])]
    forms += [[FLAGS[:9], FLAGS[9:].astype("u8")], [path]]
    samplers = [make(flags, 2) for flags in forms]
    path.unlink()
    for sampler in samplers:
        sampler.load_state_dict(make(FLAGS, 2).state_dict(3))
        assert take(copy.deepcopy(sampler).batches(), 5) == take(make(FLAGS, 2).batches(), 8)[3:]


def test_huge_flags_cost_no_more_than_small_ones():
    huge = np.array([0, 9, 2**31, 2**32, 2**62, 2**63, 2**64 - 1], np.uint64)[FLAGS]
    sampler = rowfeed.GroupSampler(huge, 2)
    assert list(copy.copy(sampler)) == list(sampler) == list(rowfeed.GroupSampler(FLAGS, 2))


@both
def test_later_changes_to_the_flags_reach_neither_the_sampler_nor_its_copies(make):
    flags = FLAGS.astype(np.uint8)
    sampler = make(flags)
    flags[:] = 0
    assert take(copy.deepcopy(sampler)) == take(sampler) == take(make(FLAGS))


@both
@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"flags": [0, 1, -3, -4]}, ValueError, r"flags\[2\] is -3"),
        ({"flags": np.int8([0] * 5000 + [-128])}, ValueError, r"flags\[5000\] is -128"),
        ({"flags": [0, 2**70]}, rowfeed.Error, rf"flags\[1\] is {2**70}"),
        ({"flags": []}, ValueError, "flags is empty"),
        ({"flags": torch.zeros(0, dtype=torch.int64)}, ValueError, "flags is empty"),
        ({"flags": [[0, 1]]}, ValueError, r"flags has shape \[1, 2\]"),
        ({"flags": np.array(5)}, ValueError, r"flags has shape \[\]"),
        ({"flags": [0.0, 1.0]}, TypeError, "flags has dtype float64"),
        ({"flags": None}, TypeError, "flags"),
        ({"batch_size": 0}, ValueError, "batch_size is 0"),
        ({"batch_size": 2.0}, TypeError, "batch_size is 2.0"),
        ({"batch_size": 2**64}, ValueError, f"batch_size is {2**64}"),
        ({"world_size": -1}, ValueError, "world_size is -1"),
        ({"world_size": 4, "rank": 4}, ValueError, "rank is 4, .* from 0 to 3"),
        ({"world_size": 4, "rank": -1}, ValueError, "rank is -1"),
        ({"world_size": 2**32, "batch_size": 2**32}, ValueError, f"{2**32} is too large"),
        ({"seed": 2**64}, ValueError, f"seed is {2**64}"),
        ({"seed": -(2**63) - 1}, ValueError, f"seed is {-(2**63) - 1}"),
        ({"seed": None}, TypeError, "seed is None"),
        ({"order": "random"}, ValueError, "order is 'random', .* 'reference'"),
    ],
)
def test_bad_arguments(make, arguments, kind, message):
    with pytest.raises(kind, match=message) as raised:
        make(**{"flags": FLAGS, **arguments})
    assert isinstance(raised.value, rowfeed.Error)


def test_an_epoch_too_large_to_address_or_to_allocate():
    with pytest.raises(ValueError, match=f"batch_size {2**59} .* cannot be addressed"):
        rowfeed.GroupSampler(FLAGS, 2**59)
    for options in [{"batch_size": 2**50}, {"world_size": 2**50, "order": "reference"}]:
        sampler = rowfeed.GroupSampler([0], **options)
        for method in [sampler.indices, sampler.padding]:
            with pytest.raises(MemoryError, match="bytes") as raised:
                method()
            assert isinstance(raised.value, rowfeed.Error)


def test_an_iterator_keeps_its_epoch_and_a_bad_epoch_changes_nothing():
    sampler = rowfeed.GroupSampler(FLAGS)
    sampler.set_epoch(0)
    first, iterator = list(sampler), iter(sampler)
    sampler.set_epoch(np.int64(1))
    second = list(sampler)
    with pytest.raises(TypeError, match=r"epoch is 1\.5"):
        sampler.set_epoch(1.5)
    assert list(iterator) == first != second == list(sampler)
    assert {type(index) for index in first} == {int}


@pytest.mark.parametrize("workers", [0, 2])
def test_in_a_data_loader(workers):
    def batches(**options):
        loader = torch.utils.data.DataLoader(range(60), num_workers=workers, **options)
        return [batch.tolist() for batch in take(loader)]

    group = rowfeed.GroupSampler(FLAGS, 4)
    assert batches(sampler=group, batch_size=4) == group.indices().reshape(-1, 4).tolist()
    sequence = rowfeed.SequenceSampler(FLAGS, 4)
    assert batches(batch_sampler=sequence) == take(rowfeed.SequenceSampler(FLAGS, 4))


class Named(rowfeed.GroupSampler):
    def __init__(self, name):
        super().__init__(FLAGS, 2, world_size=3, rank=1, seed=-5)
        self.name = name


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda sampler: pickle.loads(pickle.dumps(sampler))]
)
def test_a_copy_goes_on_from_the_same_place_on_its_own(clone):
    group = Named("train")
    group.set_epoch(9)
    assert (list(clone(group)), clone(group).name) == (list(group), "train")

    sequence = rowfeed.SequenceSampler(FLAGS, 3, world_size=2, rank=1, warmup_steps=20)
    for steps in [0, 1, 12_000]:
        take(sequence, steps)
        assert take(clone(clone(sequence))) == take(sequence)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_goes_on_from_its_parents_place(method):
    rowfeed.set_threads(2)
    group = rowfeed.GroupSampler(np.arange(300_000) % 3, 4)
    group.set_epoch(2)
    expected = group.indices()  # on the thread pool
    assert np.array_equal(in_child(group.indices, method=method), expected)

    sequence = rowfeed.SequenceSampler(FLAGS, 7)
    take(sequence, 25_000)
    assert in_child(take, sequence, method=method) == take(sequence)


def test_a_fork_while_another_thread_takes_steps():
    # Batches this large keep the other thread inside a step much of the time.
    sampler = rowfeed.SequenceSampler(np.arange(20_000), 20_000)
    stop = threading.Event()

    def agrees_with_a_copy():
        return take(copy.copy(sampler), 2) == take(sampler, 2)

    def step():
        for _ in itertools.islice(sampler, 300):
            if stop.is_set():
                return

    thread = threading.Thread(target=step)
    thread.start()
    try:
        assert all(in_child(agrees_with_a_copy) for _ in range(5))
    finally:
        stop.set()
        thread.join()


def test_the_world_defaults_to_one_rank_without_importing_torch():
    code = """
        sampler = rowfeed.GroupSampler([0, 0, 1])
        print(sampler.world_size, sampler.rank, sorted(sampler), "torch" in sys.modules)
    """
    assert run_python(code) == "1 0 [0, 1, 2] False"


def in_a_process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", FakeStore(), world_size=3, rank=2)
    return [
        (take(make(FLAGS)), make(FLAGS, rank=0).rank, make(FLAGS, world_size=5).world_size)
        for make in (rowfeed.GroupSampler, rowfeed.SequenceSampler)
    ]


def test_the_world_defaults_to_torch_distributeds():
    assert in_child(in_a_process_group) == [
        (take(make(FLAGS, world_size=3, rank=2)), 0, 5)
        for make in (rowfeed.GroupSampler, rowfeed.SequenceSampler)
    ]


def made_before_the_process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ["WORLD_SIZE"] = "3"
    makers = rowfeed.GroupSampler, rowfeed.SequenceSampler
    samplers = [make(FLAGS, 2) for make in makers]
    restored = [make(FLAGS, 2) for make in makers]
    for sampler, make in zip(restored, makers, strict=True):
        sampler.load_state_dict(make(FLAGS, 2, world_size=3).state_dict(4))
    of_another_world = rowfeed.GroupSampler(FLAGS, 2)
    of_another_world.load_state_dict(rowfeed.GroupSampler(FLAGS, 2, world_size=4).state_dict(1))
    torch.distributed.init_process_group("fake", FakeStore(), world_size=3, rank=2)
    batches = [take(sampler.batches(), 8) for sampler in samplers + restored]
    with pytest.raises(ValueError, match="global_batch is 8, but this sampler's is 6"):
        list(of_another_world)
    torch.distributed.destroy_process_group()
    return batches, [(sampler.world_size, sampler.rank) for sampler in samplers]


def test_the_default_world_is_found_when_the_sampler_is_used():
    makers = rowfeed.GroupSampler, rowfeed.SequenceSampler
    expected = [take(make(FLAGS, 2, world_size=3, rank=2).batches(), 12) for make in makers]
    batches, worlds_afterwards = in_child(made_before_the_process_group)
    assert batches == [each[:8] for each in expected] + [each[4:] for each in expected]
    assert worlds_afterwards == [(3, 2)] * 2


def epochs_of(sampler, count):
    sampler = copy.copy(sampler)
    epochs = []
    for epoch in range(count):
        sampler.set_epoch(epoch)
        epochs.append(list(sampler))
    return epochs


@pytest.mark.parametrize("order", ["reference", "elastic"])
def test_without_set_epoch_a_whole_pass_is_followed_by_the_next_epoch(order):
    sampler = rowfeed.GroupSampler(FLAGS, 2, order=order)
    epochs = epochs_of(sampler, 4)
    assert take(sampler, 5) == epochs[0][:5]
    assert list(sampler) == epochs[0] != epochs[1]
    iter(sampler)
    assert take(sampler, len(sampler)) == epochs[1]
    assert (list(sampler), sampler.epoch) == (epochs[2], 2)
    sampler.set_epoch(3)
    assert list(sampler) == list(sampler) == epochs[3]


@pytest.mark.parametrize("calls", ["pad read pad read pad read", "read pad read pad read pad"])
def test_padding_fits_the_pass_before_it_and_the_pass_after_it(calls):
    sampler = rowfeed.GroupSampler(np.arange(10) % 3, 4)
    latest = {}
    for call in calls.split():
        latest[call] = sampler.padding() if call == "pad" else np.array(list(sampler))
        if len(latest) == 2:
            assert sorted(latest["read"][~latest["pad"]]) == list(range(10))


def test_indices_hold_back_one_shuffle_between_passes_and_none_within_a_pass():
    sampler = rowfeed.GroupSampler(FLAGS, 2)
    epochs = epochs_of(sampler, 3)
    assert list(sampler) == sampler.indices().tolist() == list(sampler) == epochs[0]
    for epoch in epochs[1:]:
        for _ in sampler.batches():
            assert sampler.indices().tolist() == epoch
            sampler.padding()


def test_a_new_shuffle_under_a_kept_padding_mask_is_an_error():
    sampler = rowfeed.GroupSampler(FLAGS, 4)
    sampler.padding()
    first = list(sampler)
    with pytest.raises(ValueError, match=r"padding\(\) was last called for epoch 0, .* set_epoch"):
        list(sampler)
    sampler.set_epoch(0)
    assert list(sampler) == first


def test_a_padding_mask_fits_every_epoch_that_is_not_shuffled():
    sampler = rowfeed.GroupSampler(FLAGS, 4, shuffle=False)
    padding = sampler.padding()
    for _ in range(3):
        assert sorted(np.array(list(sampler))[~padding]) == list(range(len(FLAGS)))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("samples", [16, 18])
def test_a_pass_that_only_the_workers_finished_is_not_followed_by_a_shuffle(persistent, samples):
    sampler = rowfeed.GroupSampler(samples)
    epochs = epochs_of(sampler, 3)
    options = {"num_workers": 1, "prefetch_factor": 6, "persistent_workers": persistent}
    loader = torch.utils.data.DataLoader(
        range(samples), 4, None, sampler, drop_last=True, **options
    )
    for epoch in epochs:
        next(iter(loader))
        assert torch.cat(take(loader, 4)).tolist() == epoch[:16]


def test_a_loader_may_not_cut_across_the_batches_of_several_groups():
    def read(flags, batch_size):
        sampler = rowfeed.GroupSampler(flags, batch_size)
        return list(torch.utils.data.DataLoader(FLAGS, 4, sampler=sampler))

    with pytest.raises(ValueError, match="loader's batch_size is 4 and the sampler's is 1"):
        read(FLAGS, 1)
    assert all(len(batch.unique()) == 1 for batch in read(FLAGS, 8))
    assert len(read([5] * 60, 1)) == 15


def test_a_sampler_is_a_distributed_sampler_even_if_it_was_made_before_pytorch_was_imported():
    code = """
        import collections.abc
        samplers = rowfeed.GroupSampler([0]), rowfeed.SequenceSampler([0])
        from torch.utils.data import DistributedSampler
        for sampler in samplers:
            made_again = sampler.__class__([0])
            print(isinstance(sampler, DistributedSampler), type(made_again) is type(sampler))
            print(isinstance(sampler, collections.abc.Sized))
    """
    assert run_python(code).split() == ["True"] * 5 + ["False"]


def test_a_signal_stops_a_long_epoch():
    # Signals that arrive during a C call run their handler only once, unless the call lets it run.
    code = """
        import signal
        world = {"world_size": 200_000_000, "rank": 199_999_999}
        sampler = rowfeed.GroupSampler([0], order="reference", **world)
        runs = []

        def handler(number, frame):
            runs.append(number)
            if len(runs) == 4:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        rowfeed.set_threads(1)
        try:
            sampler.indices()
        except KeyboardInterrupt:
            print("stopped")
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert run_python(code) == "stopped"


@pytest.mark.parametrize(
    "work",
    [
        "rowfeed.GroupSampler(sparse)",
        "rowfeed.SequenceSampler(pairs, 750_000, split_groups=True)",
    ],
    ids=["sparse_flags", "split_groups"],
)
def test_under_any_limit_on_address_space_a_sampler_is_made_or_raises_memory_error(work):
    code = f"""
        import os, resource
        pairs = np.arange(1 << 20)
        sparse = np.random.default_rng(0).integers(0, 1 << 60, len(pairs))
        pairs //= 2
        outcomes = set()
        for mib in [*range(2, 40, 2), 1024]:
            if (child := os.fork()) == 0:
                used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + (mib << 20), resource.RLIM_INFINITY))
                try:
                    {work}
                except MemoryError:
                    os._exit(1)
                os._exit(0)
            outcomes.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        print(sorted(outcomes))
    """
    assert run_python(code) == "[0, 1]"
