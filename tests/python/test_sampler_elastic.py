"""The elastic orders through the Python classes. src/sampler/tests checks the orders themselves."""

import itertools

import numpy as np
import pytest
import rowfeed
from processes import run_python


def take(batches, steps):
    return list(itertools.islice(batches, steps))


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


def test_the_default_order_is_the_elastic_one():
    scenes = np.repeat(np.arange(8), 40)
    ranks = [rowfeed.SequenceSampler(scenes, 1, world_size=4, rank=rank) for rank in range(4)]
    assert all(
        len(set(scenes[np.ravel(step)])) == 4 for step in take(zip(*ranks, strict=True), 200)
    )
    epoch = list(rowfeed.GroupSampler(scenes, 3).batches(marked=True))
    assert epoch == list(rowfeed.GroupSampler(scenes, 3, order="elastic").batches(marked=True))
    assert sorted(rowfeed.GroupSampler(5)) == [0, 1, 2, 3, 4]


def test_a_count_stands_for_equal_flags():
    counted, flagged = (rowfeed.GroupSampler(x, 3, order="elastic") for x in (100, [7] * 100))
    assert list(counted) == list(flagged)
    assert counted.state_dict() == flagged.state_dict()


def test_a_quadrillion_samples_take_no_memory():
    code = """
        import copy, resource
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        sampler = rowfeed.GroupSampler(10**15, 4, world_size=2, rank=1, seed=3, order="elastic")
        sampler.seek(10**14)
        print(*next(iter(copy.copy(sampler).batches())))
    """
    expected = [227073702171702, 693342506332375, 358887632493176, 212796435141973]
    assert run_python(code).split() == list(map(str, expected))


def test_too_few_groups_are_split_on_request():
    with pytest.raises(ValueError, match="set split_groups"):
        rowfeed.SequenceSampler([0, 0], 2)
    assert sorted(next(iter(rowfeed.SequenceSampler([0, 0], 2, split_groups=True)))) == [0, 1]


def test_the_reference_order_marks_starts_too():
    flags = np.repeat(np.arange(5), 8)
    options = {"pieces": 3, "warmup_steps": 0, "order": "reference"}
    batches = np.array(take(rowfeed.SequenceSampler(flags, 2, **options).batches(marked=True), 400))
    samples, starts = batches[..., 0], batches[..., 1] == 1
    assert samples.tolist() == take(rowfeed.SequenceSampler(flags, 2, **options), 400)
    assert starts[0].all() and (np.diff(samples, axis=0)[~starts[1:]] == 1).all()
    assert starts.mean() == pytest.approx(3 / 8, abs=0.02)
