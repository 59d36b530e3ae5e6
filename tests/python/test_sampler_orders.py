"""The reference orders, against recorded output and against plain loops over torch.randperm."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import rowfeed
import torch

RECORDED = json.loads((Path(__file__).parents[1] / "data/samplers.json").read_text())
ReferenceGroups = functools.partial(rowfeed.GroupSampler, order="reference")
ReferenceSequence = functools.partial(rowfeed.SequenceSampler, order="reference")


def take(sampler, steps):
    return list(itertools.islice(sampler, steps))


@pytest.mark.parametrize("case", RECORDED["group"])
def test_recorded_group_epochs(case):
    for rank, expected in enumerate(case["indices_by_rank"]):
        sampler = ReferenceGroups(
            case["flags"],
            case["batch_size"],
            world_size=case["world_size"],
            rank=rank,
            seed=case["seed"],
        )
        sampler.set_epoch(case["epoch"])
        assert list(sampler) == sampler.indices().tolist() == expected
        assert len(sampler) == len(expected)


@pytest.mark.parametrize("case", RECORDED["sequence"])
def test_recorded_sequences(case):
    for rank, expected in enumerate(case["batches_by_rank"]):
        sampler = ReferenceSequence(
            case["flags"],
            case["batch_size"],
            world_size=case["world_size"],
            rank=rank,
            seed=case["seed"],
            pieces=case["seq_split_num"],
            warmup_pieces=case["warmup_split_num"] + 1,
            warmup_steps=case["num_iters_to_seq"],
        )
        assert take(sampler, 3) + take(sampler, len(expected) - 3) == expected


def permutations(seed):
    generator = torch.Generator().manual_seed(seed % 2**64)
    return lambda n: torch.randperm(n, generator=generator).numpy()


def group_epoch(flags, batch_size, world_size, seed):
    """The indices and the padding marks, with one row per rank."""
    perm = permutations(seed)
    indices, padding = [], []
    for flag in np.unique(flags):
        members = np.flatnonzero(flags == flag)
        padded = len(members) + -len(members) % (batch_size * world_size)
        indices.append(np.resize(members[perm(len(members))], padded))
        padding.append(np.arange(padded) >= len(members))
    indices, padding = (np.concatenate(x).reshape(-1, batch_size) for x in (indices, padding))
    order = perm(len(indices))
    return indices[order].reshape(world_size, -1), padding[order].reshape(world_size, -1)


def check_group_epoch(flags, batch_size, world_size, seed, epoch):
    indices, padding = group_epoch(flags, batch_size, world_size, seed + epoch)
    assert np.array_equal(np.sort(indices[~padding]), np.arange(len(flags)))
    for rank in range(world_size):
        sampler = ReferenceGroups(flags, batch_size, world_size=world_size, rank=rank, seed=seed)
        sampler.set_epoch(epoch)
        np.testing.assert_array_equal(sampler.indices(), indices[rank], strict=True)
        np.testing.assert_array_equal(sampler.padding(), padding[rank], strict=True)
    assert list(sampler) == indices[-1].tolist()


def test_random_group_epochs():
    rng = np.random.default_rng(0)
    for _ in range(150):
        values = rng.integers(rng.choice([3, 40, 2**62]), size=rng.integers(1, 30))
        flags = rng.choice(values, size=rng.integers(1, 700))
        batch_size, world_size, epoch = rng.integers(1, 7, size=3).tolist()
        check_group_epoch(flags, batch_size, world_size, int(rng.integers(-(2**63), 2**63)), epoch)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    ("sizes", "batch_size"),
    [([600_000], 1), ([300_000, 1, 70_000, 5, 200_000], 3), ([999] * 300, 7), ([5, 9], 100_003)],
)
def test_group_epochs_large_enough_for_threads(sizes, batch_size, threads):
    rowfeed.set_threads(threads)
    flags = np.random.default_rng(1).permutation(np.repeat(np.arange(len(sizes)), sizes))
    check_group_epoch(flags, batch_size, 2, 5, 1)


@pytest.mark.parametrize(
    ("seed", "epoch"), [(-(2**63), 0), (2**64 - 1, 0), (2**64 - 1, 3), (2**32 - 1, 1), (5, -9)]
)
def test_seeds_cover_pytorchs_range_and_sums_wrap(seed, epoch):
    check_group_epoch(np.arange(50) % 3, 2, 2, seed, epoch)


def sequence(
    flags, batch_size, *, world_size, rank, seed, pieces, warmup_pieces, warmup_steps, cut_seed=None
):
    groups = [np.flatnonzero(flags == flag) for flag in range(flags.max() + 1)]
    cut, queues = (
        permutations((seed if cut_seed is None else cut_seed) + rank),
        [[] for _ in groups],
    )

    def stream(slot):
        perm = permutations(seed)
        entries = (group for _ in itertools.count() for group in perm(len(groups)))
        return itertools.islice(entries, slot, None, batch_size * world_size)

    def frames(slot):
        for group in stream(slot):
            if not queues[group]:
                count = warmup_pieces if step < warmup_steps else pieces
                offsets = [offset for offset in cut(len(groups[group])) if offset][: count - 1]
                parts = np.split(groups[group], sorted(offsets))
                queues[group] = [parts[i] for i in cut(len(parts))]
            yield from queues[group].pop(0).tolist()

    slots, step = [frames(rank * batch_size + j) for j in range(batch_size)], 0
    while True:
        yield [next(slot) for slot in slots]
        step += 1


def test_random_sequences():
    rng = np.random.default_rng(2)
    for _ in range(60):
        batch_size, world_size = rng.integers(1, 5, size=2).tolist()
        sizes = rng.choice([1, 2, 3, 10, 300], size=batch_size * world_size + rng.integers(9))
        flags = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
        options = {
            "world_size": world_size,
            "rank": int(rng.integers(world_size)),
            "seed": [2**64 - 1, -(2**63), 7][rng.integers(3)],
            "pieces": int(rng.choice([1, 2, 5, 2**63 - 1])),
            "warmup_pieces": int(rng.integers(1, 12)),
            "warmup_steps": int(rng.integers(100)),
        }
        sampler = ReferenceSequence(flags, batch_size, **options)
        assert take(sampler, 400) == take(sequence(flags, batch_size, **options), 400), options


def test_a_seek_with_many_slots_and_scenes_lands_where_the_plain_loop_does():
    sizes = np.random.default_rng(3).choice([1, 2, 40, 256, 700], size=333)
    flags = np.repeat(np.arange(333), sizes)
    options = {"world_size": 2, "rank": 1, "seed": 5}
    options |= {"pieces": 1, "warmup_pieces": 3, "warmup_steps": 50}
    sampler = ReferenceSequence(flags, 130, **options)
    sampler.seek(1500)
    assert take(sampler, 20) == take(sequence(flags, 130, **options), 1520)[1500:]


def test_the_default_sequence_warms_up_for_4000_steps():
    flags = np.repeat(np.arange(3), 30)
    defaults = {"seed": 0, "pieces": 2, "warmup_pieces": 11, "warmup_steps": 4000}
    expected = sequence(flags, 1, world_size=1, rank=0, **defaults)
    assert take(ReferenceSequence(flags), 4500) == take(expected, 4500)
