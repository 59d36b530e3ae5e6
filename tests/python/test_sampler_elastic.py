"""The elastic orders: against a plain model, and against each promise that they make."""

import collections
import itertools

import elastic_model as model
import numpy as np
import pytest
import rowfeed
from processes import run_python


def take(batches, steps):
    return list(itertools.islice(batches, steps))


def global_batches(make, flags, size, world_size, steps=None, epoch=None, **options):
    """Marked batches, joined over the ranks."""
    ranks = []
    for rank in range(world_size):
        share = {"batch_size": size // world_size, "world_size": world_size, "rank": rank}
        sampler = make(flags, order="elastic", **share, **options)
        if epoch is not None:
            sampler.set_epoch(epoch)
        ranks.append(take(sampler.batches(marked=True), steps))
    return [list(itertools.chain(*step)) for step in zip(*ranks, strict=True)]


def worlds(size):
    return [world_size for world_size in range(1, size + 1) if size % world_size == 0]


def random_flags(rng, groups, sizes):
    values = rng.choice(2**62 if rng.integers(2) else 2 * groups, groups, replace=False)
    return rng.permutation(np.repeat(values, rng.choice(sizes, groups))).tolist()


def test_group_epochs_are_the_models_on_every_world():
    rng = np.random.default_rng(0)
    for _ in range(30):
        flags = random_flags(rng, rng.integers(1, 7), [1, 2, 12, 64, 65, 300])
        size, (seed, epoch) = int(rng.choice([1, 4, 6, 12])), rng.integers(2**63, size=2).tolist()
        expected = model.group_epoch(flags, size, seed, epoch)
        for world_size in worlds(size):
            options = {"seed": seed, "epoch": epoch}
            batches = global_batches(rowfeed.GroupSampler, flags, size, world_size, **options)
            assert batches == expected
        assert all(len({flags[i] for i, _ in batch}) == 1 for batch in batches)
        counted = [i for batch in batches for i, padding in batch if not padding]
        assert sorted(counted) == list(range(len(flags)))
        assert len(batches) == sum(-(-n // size) for n in collections.Counter(flags).values())


@pytest.mark.parametrize("threads", [1, 3])
def test_arrays_and_iterators_agree_on_a_long_epoch(threads):
    rowfeed.set_threads(threads)
    flags = np.arange(300_001) % 3
    ranks = [rowfeed.GroupSampler(flags, 7, world_size=2, rank=r, order="elastic") for r in (0, 1)]
    counted = np.concatenate([rank.indices()[~rank.padding()] for rank in ranks])
    assert np.array_equal(np.sort(counted), np.arange(len(flags)))
    pairs = list(zip(ranks[1].indices().tolist(), ranks[1].padding().tolist(), strict=True))
    assert list(itertools.chain(*ranks[1].batches(marked=True))) == pairs
    ranks[1].set_epoch(0)
    assert list(ranks[1]) == ranks[1].indices().tolist()


def test_seed_and_epoch_are_separate_and_all_their_bits_matter():
    orders = set()
    values = [0, 1, 2**32, 2**63]
    for seed, epoch in itertools.product(values, values):
        sampler = rowfeed.GroupSampler(50, seed=seed, order="elastic")
        sampler.set_epoch(epoch)
        orders.add(tuple(sampler))
    assert len(orders) == 16


@pytest.mark.parametrize("size", [5, 100])
def test_each_sample_is_as_likely_at_each_place(size):
    sampler, counts = rowfeed.GroupSampler(size, size, order="elastic"), np.zeros((size, size))
    for epoch in range(2000):
        sampler.set_epoch(epoch)
        counts[np.arange(size), sampler.indices()] += 1
    freedom = (size - 1) ** 2
    chi_square = ((counts - 2000 / size) ** 2 / (2000 / size)).sum() * (size - 1) / size
    assert abs(chi_square - freedom) < 4 * (2 * freedom) ** 0.5


def test_the_default_order_is_the_elastic_one():
    scenes = np.repeat(np.arange(8), 40)
    ranks = [rowfeed.SequenceSampler(scenes, 1, world_size=4, rank=rank) for rank in range(4)]
    assert all(
        len(set(scenes[np.ravel(step)])) == 4 for step in take(zip(*ranks, strict=True), 200)
    )
    epoch = list(rowfeed.GroupSampler(scenes, 3).batches(marked=True))
    assert epoch == model.group_epoch(scenes.tolist(), 3, 0, 0)
    assert sorted(rowfeed.GroupSampler(5)) == [0, 1, 2, 3, 4]


def test_a_count_stands_for_equal_flags():
    counted, flagged = (rowfeed.GroupSampler(x, 3, order="elastic") for x in (100, [7] * 100))
    assert list(counted) == list(flagged)
    assert counted.state_dict() == flagged.state_dict()
    with pytest.raises(ValueError, match=r"count \(100\) .* only in the elastic order"):
        rowfeed.GroupSampler(100, order="reference")
    with pytest.raises(ValueError, match="sample count is 0"):
        rowfeed.GroupSampler(0, order="elastic")
    with pytest.raises(ValueError, match=f"{2**63 - 1} samples, .* cannot be addressed"):
        rowfeed.GroupSampler(2**63 - 1, order="elastic")


def test_a_quadrillion_samples_take_no_memory():
    code = """
        import copy, resource
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        sampler = rowfeed.GroupSampler(10**15, 4, world_size=2, rank=1, seed=3, order="elastic")
        sampler.seek(10**14)
        print(*next(iter(copy.copy(sampler).batches())))
    """
    batch = model.bijection(model.key_of(3, model.STEPS, 0), 10**15 // 8, 10**14)
    key = model.key_of(3, model.MEMBERS, 0, 0)
    expected = [model.bijection(key, 10**15, 8 * batch + j) for j in range(4, 8)]
    assert run_python(code).split() == list(map(str, expected))


def test_sequences_are_the_models_on_every_world():
    rng = np.random.default_rng(1)
    for case in range(20):
        size = int(rng.choice([1, 4, 6])) if case else 67
        groups = max(1, size + rng.choice([-4, -1, 0, 1, 20]))
        flags = random_flags(rng, groups, [6, 256, 300] if groups < size else [1, 2, 3, 10, 256])
        options = {
            "seed": int(rng.integers(2**63)),
            "pieces": int(rng.choice([1, 2, 2**63 - 1])),
            "warmup_pieces": int(rng.integers(1, 12)),
            "warmup_steps": int(rng.integers(100)),
        }
        expected = take(model.sequence(flags, size, **options), 330)
        for world_size in worlds(size):
            arguments = rowfeed.SequenceSampler, flags, size, world_size, 330
            assert global_batches(*arguments, split_groups=True, **options) == expected


@pytest.mark.parametrize("groups", [75, 400])
def test_a_seek_over_many_long_passes_lands_where_the_model_does(groups):
    flags = np.repeat(np.arange(groups), np.random.default_rng(3).integers(1, 12, groups))
    options = {"seed": 5, "pieces": 2, "warmup_pieces": 3, "warmup_steps": 9}
    sampler = rowfeed.SequenceSampler(flags, 70, order="elastic", **options)
    sampler.seek(200)
    expected = take(model.sequence(flags.tolist(), 70, **options), 210)
    assert take(sampler.batches(marked=True), 10) == expected[200:]


@pytest.mark.parametrize("groups", [6, 7, 40])
def test_slots_play_whole_groups_apart_in_marked_pieces(groups):
    sizes = np.random.default_rng(2).integers(1, 30, groups)
    flags = np.repeat(np.arange(groups), sizes)
    options = {"pieces": 2, "warmup_pieces": 5, "warmup_steps": 100}
    batches = np.array(global_batches(rowfeed.SequenceSampler, flags, 6, 3, 1000, **options))
    samples, starts = batches[..., 0], batches[..., 1] == 1
    assert all(len(set(step)) == 6 for step in flags[samples].tolist())
    assert (np.diff(samples, axis=0)[~starts[1:]] == 1).all()
    assert set(samples.flat) == set(range(len(flags)))
    for slot in range(6):
        step = 0
        while step < 950:
            group = flags[samples[step, slot]]
            stint = slice(step, step + sizes[group])
            assert sorted(samples[stint, slot]) == np.flatnonzero(flags == group).tolist()
            assert starts[step, slot]
            assert starts[stint, slot].sum() == min(5 if step < 100 else 2, sizes[group])
            step = stint.stop


def test_groups_that_never_overlap_come_in_whole_shuffled_passes():
    batches = take(rowfeed.SequenceSampler(range(12), 4, order="elastic"), 300)
    passes = np.reshape(batches, (100, 12))
    assert (np.sort(passes) == np.arange(12)).all()
    assert len(np.unique(passes, axis=0)) == 100


@pytest.mark.parametrize("order", ["reference", "elastic"])
def test_too_few_groups_are_split_on_request(order):
    flags = [0] * 10 + [1] * 2 + [2] * 7
    with pytest.raises(ValueError, match=r"groups in flags is 3, .* of 6 .* set split_groups"):
        rowfeed.SequenceSampler(flags, 6, order=order)
    with pytest.raises(ValueError, match=r"samples in flags is 19, .* global batch of 20"):
        rowfeed.SequenceSampler(flags, 20, order=order, split_groups=True)
    runs = np.repeat(np.arange(6), [4, 3, 3, 2, 4, 3])
    for size, same in [(6, runs), (3, flags), (19, range(19))]:
        split = rowfeed.SequenceSampler(flags, size, order=order, split_groups=True)
        assert take(split, 50) == take(rowfeed.SequenceSampler(same, size, order=order), 50)


def test_the_reference_order_marks_starts_too():
    flags = np.repeat(np.arange(5), 8)
    options = {"pieces": 3, "warmup_steps": 0, "order": "reference"}
    batches = np.array(take(rowfeed.SequenceSampler(flags, 2, **options).batches(marked=True), 400))
    samples, starts = batches[..., 0], batches[..., 1] == 1
    assert samples.tolist() == take(rowfeed.SequenceSampler(flags, 2, **options), 400)
    assert starts[0].all() and (np.diff(samples, axis=0)[~starts[1:]] == 1).all()
    assert starts.mean() == pytest.approx(3 / 8, abs=0.02)
