"""The weighted, mixture and token samplers: what each promises of its global stream."""

import copy
import hashlib
import itertools
import math

import numpy as np
import pytest
import rowfeed
import torch
from rowfeed import MixtureSampler, TokenSampler, WeightedSampler


def epochs(sampler, count):
    """The sampler's first epochs, each as an array."""
    found = []
    for epoch in range(count):
        sampler.set_epoch(epoch)
        found.append(sampler.indices())
    return found


def assert_fits(counts, chances):
    """A chi-square test at the level of 0.1% on either side, by Wilson and Hilferty's formula."""
    expected = np.sum(counts) * np.asarray(chances) / np.sum(chances)
    assert expected.min() >= 5
    freedom = len(expected) - 1
    root = (((counts - expected) ** 2 / expected).sum() / freedom) ** (1 / 3)
    assert abs(root - 1 + 2 / (9 * freedom)) < 3.1 * math.sqrt(2 / (9 * freedom))


# Weighted


@pytest.mark.parametrize("scale", [1, 5e-324, 1e-300, 1e306])
def test_draws_with_replacement_follow_the_weights_at_any_scale(scale):
    weights = np.random.default_rng(0).integers(0, 100, 300) * (np.arange(300) % 7 > 0)
    drawn = WeightedSampler(weights * scale, samples=300_000).indices()
    counts = np.bincount(drawn, minlength=300)
    assert not counts[weights == 0].any()
    assert_fits(counts[weights > 0], weights[weights > 0])


def test_draws_with_replacement_are_independent_within_and_between_epochs():
    weights = np.arange(1, 6)
    first, second = epochs(WeightedSampler(weights, samples=40_000), 2)
    for one, other in [(first, second), (first[::2], first[1::2])]:
        assert_fits(np.bincount(5 * one + other), np.outer(weights, weights).ravel())


@pytest.mark.parametrize("scale", [1, 5e-324, 1e307])
def test_each_order_without_replacement_has_the_chance_of_drawing_in_turn(scale):
    weights = np.array([1, 0, 2, 3, 5])
    drawn = [tuple(e) for e in epochs(WeightedSampler(weights * scale, replacement=False), 2000)]
    orders = list(itertools.permutations([0, 2, 3, 4]))
    chances = [np.prod(weights[[*o]] / np.cumsum(weights[[*o]][::-1])[::-1]) for o in orders]
    counts = np.array([drawn.count(order) for order in orders])
    assert counts.sum() == len(drawn)
    assert_fits(counts, chances)


def test_weights_of_the_whole_range_of_floats_come_in_order_without_replacement():
    weights = np.array([1e-323, 1e308, 0, 1, 1e-200, 1e100])
    assert list(WeightedSampler(weights, replacement=False)) == [1, 5, 3, 4, 0]
    assert list(WeightedSampler(weights, replacement=False, samples=2)) == [1, 5]
    assert set(WeightedSampler(weights, samples=1000)) == {1}


def test_more_weights_than_pytorch_takes_and_more_draws_than_memory_holds():
    weights = np.zeros(2**24 + 2, bool)
    weights[-2:] = True
    sampler = WeightedSampler(weights, 64, samples=10**15)
    sampler.seek(10**13)
    assert set(next(iter(sampler.batches()))) == {2**24, 2**24 + 1}


def test_weights_may_be_any_kind_of_array_and_are_copied(tmp_path):
    weights = np.array([1.0, 0, 2, 4])
    np.save(tmp_path / "weights.npy", weights)
    expected = list(WeightedSampler(weights, samples=50))
    tensor = torch.tensor(weights)
    forms = [[1, 0, 2, 4], weights.astype("float16"), tensor, tensor.bfloat16()]
    for form in [*forms, tmp_path / "weights.npy", rowfeed.UnifiedTensor(weights)]:
        assert list(WeightedSampler(form, samples=50)) == expected
    sampler = WeightedSampler(weights, samples=50)
    weights[:] = 1
    assert list(copy.deepcopy(sampler)) == expected


# Mixture

SHARES = {
    "one": [3],
    "equal": [1] * 37,
    "one large": [300] + [1] * 300,
    "fibonacci": [1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144],
    "zeros and a wide range": [0, 1e-300, 1e300, 2e300, 0, 1e298],
    "random": np.random.default_rng(0).lognormal(0, 2, 60),
}


@pytest.mark.parametrize("name", SHARES)
def test_every_prefix_has_each_group_within_two_samples_of_its_share(name):
    shares = np.array(SHARES[name], float)
    flags = np.arange(7001) % len(shares)
    stream = flags[np.concatenate(epochs(MixtureSampler(flags, shares, seed=4), 3))]
    lengths = np.arange(1, len(stream) + 1)
    for group, share in enumerate(shares / shares.sum()):
        assert abs(np.cumsum(stream == group) - share * lengths).max() < (1.9 if share else 1)


def test_a_group_is_used_up_before_it_is_reshuffled_and_its_walk_goes_on_across_epochs():
    sizes = [7, 65, 5000, 3]
    flags = np.random.default_rng(0).permutation(np.repeat([0, 1, 3, -1], sizes))
    stream = np.concatenate(epochs(MixtureSampler(flags, [1, 1, 0, 5], samples=1001), 20))
    assert (flags[stream] >= 0).all()
    for group, size in zip([0, 1, 3], sizes, strict=False):
        walk = stream[flags[stream] == group]
        passes = walk[: len(walk) // size * size].reshape(-1, size)
        assert (np.sort(passes) == np.flatnonzero(flags == group)).all()
        assert len(np.unique(passes, axis=0)) > max(0.9 * len(passes), 1)


@pytest.mark.parametrize("size", [5, 65])
def test_a_walk_puts_each_sample_at_each_place_equally_often(size):
    passes = MixtureSampler([0] * size, [1], samples=size * size * 30).indices().reshape(-1, size)
    for place in [0, size - 1]:
        assert_fits(np.bincount(passes[:, place]), np.ones(size))


def test_equal_shares_tie_no_group_to_a_rank():
    flags = np.arange(4000) % 4
    drawn = MixtureSampler(flags, None, world_size=4, rank=1).indices()
    assert_fits(np.bincount(flags[drawn]), np.ones(4))


def test_no_shares_are_equal_ones_for_the_groups_that_have_samples():
    flags = np.array([200, -7, 5, 5, 5, -(2**40), 2**40])
    sampler = MixtureSampler(flags, None, samples=300)
    assert np.unique(flags[sampler.indices()], return_counts=True)[1].tolist() == [100] * 3
    assert len(MixtureSampler(flags, None)) == 5


def test_sizes_stand_for_consecutive_flags():
    sizes = [70, 0, 3, 200]
    of_flags = MixtureSampler(np.repeat(range(4), sizes), [1, 0, 1, 2], 4, seed=1)
    of_sizes = MixtureSampler.from_sizes(sizes, [1, 0, 1, 2], 4, seed=1)
    assert list(of_flags) == list(of_sizes)
    assert of_flags.state_dict() == of_sizes.state_dict()


def test_a_mixture_of_a_trillion_samples_seeks_at_once():
    sampler = MixtureSampler.from_sizes([10**12, 10**9, 10], [6, 3, 1], 1000, world_size=8, rank=7)
    sampler.set_epoch(1000)
    sampler.seek(10**8)
    batch = next(iter(sampler.batches()))
    counts = np.histogram(batch, [0, 10**12, 10**12 + 10**9, 10**12 + 10**9 + 10])[0]
    assert abs(counts - [600, 300, 100]).max() < 4
    assert len(set(batch)) == counts[0] + counts[1] + 10


# Token

LENGTHS = {
    "log-normal": np.random.default_rng(0).lognormal(5, 0.8, 20_000).clip(1, 4096).astype(int),
    "all different": np.arange(3, 4096, 3),
    "all equal": np.full(1000, 100),
    "with zeros": np.arange(40_000) % 3,
}


@pytest.mark.parametrize("max_batch_size", [None, 16])
@pytest.mark.parametrize("name", LENGTHS)
def test_token_batches_fit_hold_each_sample_once_and_differ_between_epochs(name, max_batch_size):
    lengths = LENGTHS[name]
    sampler = TokenSampler(lengths, 4096, max_batch_size=max_batch_size)
    first, second = list(sampler), list(sampler)
    for batches in (first, second):
        assert len(batches) == len(sampler)
        assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
        assert max(len(batch) * lengths[batch].max() for batch in batches) <= 4096
        assert max(map(len, batches)) <= (max_batch_size or 4096)
    shared = {frozenset(batch) for batch in first if len(batch) > 3} & {*map(frozenset, second)}
    assert len(shared) <= 0.05 * len(first) + 2
    assert sampler.batch_sizes().tolist() == list(map(len, second))
    assert sampler.indices().tolist() == list(itertools.chain(*second))


@pytest.mark.parametrize("max_batch_size", [None, 16])
def test_token_batches_have_little_padding_and_neighbours_cost_about_the_same(max_batch_size):
    lengths = LENGTHS["log-normal"]
    batches = list(TokenSampler(lengths, 4096, max_batch_size=max_batch_size))
    longest = np.array([lengths[batch].max() for batch in batches])
    costs = longest * list(map(len, batches))
    assert lengths.sum() > 0.97 * costs.sum()
    assert max_batch_size or costs.mean() > 0.93 * 4096
    for world_size, idle in [(3, 0.04), (8, 0.04)]:
        steps = costs[: len(costs) // world_size * world_size].reshape(-1, world_size)
        assert steps.mean() > (1 - idle) * steps.max(axis=1).mean()
    # An epoch does not go from long to short.
    assert abs(np.corrcoef(np.log(longest), np.arange(len(batches)))[0, 1]) < 0.3


# All three

NUMBERS = np.arange(100_003) * 7919 % 1009
KINDS = {
    "with": lambda **options: WeightedSampler(NUMBERS / 3, seed=5, **options),
    "without": lambda **options: WeightedSampler(NUMBERS / 3, replacement=False, seed=5, **options),
    "mixture": lambda **options: MixtureSampler(NUMBERS % 9 - 1, range(8), seed=5, **options),
    "token": lambda **options: TokenSampler(NUMBERS, 3000, seed=5, **options),
}
DIGESTS = {
    "with": "908206e35f249bf8",
    "without": "1c9f908bf2c688c3",
    "mixture": "15611186b1add98c",
    "token": "2f196e9fd13e93fb",
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_the_orders_never_change(kind, threads):
    with rowfeed.thread_limit(threads):
        stream = np.concatenate(epochs(KINDS[kind](), 2))
    assert hashlib.sha256(stream.astype("<i8").tobytes()).hexdigest()[:16] == DIGESTS[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_take_turns_in_one_stream_and_only_its_tail_is_padding(kind):
    size = {} if kind == "token" else {"batch_size": 5}
    ranks = [KINDS[kind](world_size=7, rank=rank, **size) for rank in range(7)]
    steps = list(zip(*(rank.batches(marked=True) for rank in ranks), strict=True))
    assert len(steps) == len(ranks[0].batches())
    samples, padding = np.array([pair for step in steps for batch in step for pair in batch]).T
    alone = KINDS[kind]().indices()
    assert padding.tolist() == [0] * len(alone) + [1] * (len(samples) - len(alone))
    assert padding.any() and (samples == np.resize(alone, len(samples))).all()
    marked = [list(pair) for step in steps for pair in step[6]]
    assert np.stack([ranks[6].indices(), ranks[6].padding()], 1).tolist() == marked


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WeightedSampler([1, -0.5]), r"weights\[1\] is -0.5"),
        (lambda: WeightedSampler([1, 2, np.nan]), r"weights\[2\] is NaN"),
        (lambda: WeightedSampler([np.inf]), r"weights\[0\] is inf"),
        (lambda: WeightedSampler([0, 0]), "all 2 weights are 0"),
        (lambda: WeightedSampler([]), "weights is empty"),
        (lambda: WeightedSampler([[1, 2], [3, 4]]), "weights has shape"),
        (lambda: WeightedSampler(["a"]), "weights"),
        (lambda: WeightedSampler([1], samples=0), "samples is 0"),
        (lambda: WeightedSampler([1], samples=2**61), "too large"),
        (lambda: WeightedSampler([1, 0], samples=2, replacement=False), "is 2, but only 1 weights"),
        (lambda: MixtureSampler([0, 1, 2], [1, 1]), r"flags\[2\] is 2, but shares has only 2"),
        (lambda: MixtureSampler([0, 2], [1, 0.5, 1]), r"shares\[1\] is 0.5, but no sample"),
        (lambda: MixtureSampler([0, 1], [1, -1]), r"shares\[1\] is -1"),
        (lambda: MixtureSampler([0, 1], [0, 0]), "all 2 shares are 0"),
        (lambda: MixtureSampler([0, 1], {0: 1, 1: 1}), "shares is a mapping"),
        (lambda: MixtureSampler([-1, -1], [1]), "all 2 flags are negative"),
        (lambda: MixtureSampler([0.5], [1]), "flags"),
        (lambda: MixtureSampler.from_sizes([1, -2], [1, 1]), r"sizes\[1\] is -2"),
        (lambda: MixtureSampler.from_sizes([2**60, 1], None), r"sizes\[1\] is 1, .* 2\^60"),
        (lambda: MixtureSampler.from_sizes([1, 2], [1]), "shares has 1 values, but sizes has 2"),
        (lambda: MixtureSampler.from_sizes([0], [1]), "sizes add up to 0"),
        (lambda: TokenSampler([3, 11, 12], 10), r"lengths\[1\] is 11, but max_tokens is 10.* 12"),
        (lambda: TokenSampler([3, -1], 10), r"lengths\[1\] is -1"),
        (lambda: TokenSampler([], 10), "lengths is empty"),
        (lambda: TokenSampler([3], 0), "max_tokens is 0"),
        (lambda: TokenSampler([3], 9, max_batch_size=0), "max_batch_size is 0"),
        (lambda: TokenSampler([3], 9, world_size=2, rank=2), "rank is 2"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(rowfeed.Error, match=message):
        make()
