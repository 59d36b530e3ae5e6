"""rowfeed.compat, called as programs call the originals."""

import copy
import itertools

import numpy as np
import pytest
import rowfeed
import torch
from processes import in_child, run_python
from ranks import on_ranks, raised
from rowfeed import compat
from test_sampler_orders import RECORDED, sequence, take
from torch.utils.data import DataLoader, Sampler


class Flagged(torch.utils.data.Dataset):
    def __init__(self, flags):
        self.flag = np.array(flags)

    def __len__(self):
        return len(self.flag)

    def __getitem__(self, index):
        return index


SCENES = Flagged(np.arange(90) // 10)


def test_the_group_sampler_gives_the_recorded_epochs():
    for case in RECORDED["group"]:
        size, world_size = case["batch_size"], case["world_size"]
        for rank, expected in enumerate(case["indices_by_rank"]):
            dataset, seed = Flagged(case["flags"]), case["seed"] or None
            sampler = compat.DistributedGroupSampler(dataset, size, world_size, rank, seed)
            sampler.set_epoch(case["epoch"])
            batches = DataLoader(dataset, size, sampler=sampler, collate_fn=list)
            assert list(itertools.chain(*batches)) == expected
            assert len(sampler) == sampler.num_samples == sampler.total_size // world_size
            assert (sampler.epoch, sampler.seed) == (case["epoch"], case["seed"])


def test_the_group_sampler_repeats_its_epoch_as_the_original_does():
    sampler = compat.DistributedGroupSampler(SCENES, 2)
    assert list(sampler) == list(sampler) == list(sampler)


def test_the_sequence_sampler_gives_the_recorded_batches():
    for case in RECORDED["sequence"]:
        cuts = {k: case[k] for k in ["seq_split_num", "warmup_split_num", "num_iters_to_seq"]}
        for rank, expected in enumerate(case["batches_by_rank"]):
            dataset = Flagged(case["flags"])
            sampler = compat.InfiniteGroupEachSampleInBatchSampler(
                dataset, case["batch_size"], case["world_size"], rank, case["seed"], **cuts
            )
            loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=list)
            first = take(loader, 3)
            sampler.set_epoch(5)
            assert first + take(loader, len(expected) - 3) == expected
            assert len(loader) == len(dataset)


@pytest.mark.parametrize(
    "make", [compat.DistributedGroupSampler, compat.InfiniteGroupEachSampleInBatchSampler]
)
def test_the_samplers_are_pytorchs_and_resume(make):
    sampler, resumed = make(SCENES, samples_per_gpu=2), make(SCENES, samples_per_gpu=2)
    assert isinstance(sampler, Sampler) and sampler.dataset is SCENES
    assert sampler.group_sizes.tolist() == [10] * 9
    sampler.epoch = 3
    stream = iter(sampler)
    take(stream, 4)
    resumed.load_state_dict(sampler.state_dict())
    assert take(copy.deepcopy(resumed), 20) == take(resumed, 20) == take(stream, 20)
    with pytest.raises(ValueError, match=r"dataset \(list\) has no `flag`"):
        make([1, 2])


def test_ranks_share_rank_0s_scenes_and_cut_them_by_their_own_seeds():
    def work(comm):
        rank = torch.distributed.get_rank()
        np.random.seed(rank)
        sampler = compat.InfiniteGroupEachSampleInBatchSampler(SCENES, 2, seed=[2**40, 7][rank])
        seeds = compat.sync_random_seed(), compat.sync_random_seed(5 + rank, "cpu")
        error = raised(compat.sync_random_seed, [1.5, 1][rank])
        return take(copy.copy(sampler), 200), sampler.seed, seeds, str(error)

    cuts = {"pieces": 2, "warmup_pieces": 11, "warmup_steps": 4000}
    drawn = np.random.RandomState(0).randint(2**31)
    for rank, (batches, seed, seeds, error) in enumerate(on_ranks(2, work)):
        options = {"world_size": 2, "rank": rank, "seed": 2**40, "cut_seed": [2**40, 7][rank]}
        assert batches == take(sequence(SCENES.flag, 2, **options, **cuts), 200)
        assert (seed, seeds) == (2**40, (drawn, 5))
        assert "seed is 1.5" in error


def test_the_samplers_need_no_pytorch():
    code = """
        import types
        sys.modules["torch"] = None
        from rowfeed.compat import DistributedGroupSampler, sync_random_seed
        dataset = types.SimpleNamespace(flag=[0, 1, 0])
        print(sorted(DistributedGroupSampler(dataset)), sync_random_seed(4))
    """
    assert run_python(code) == "[0, 1, 2] 4"


TABLE = torch.arange(60.0, dtype=torch.float64).view(12, 5)
ID2INDEX = torch.randperm(12, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([3, 3, 11, 0])


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy])
def test_a_feature_looks_up_as_indexing_does(form):
    groups = [compat.DeviceGroup(0, [0, 1])]
    feature = compat.Feature(form(TABLE), form(ID2INDEX), 0.5, groups, 0, False)
    for ids in [IDS, IDS.int(), IDS.view(2, 2), IDS[:0], IDS[2], IDS.tolist(), IDS.numpy()]:
        for found in [feature[ids], feature.cpu_get(ids)]:
            torch.testing.assert_close(found, TABLE[ID2INDEX[ids]], rtol=0, atol=0)
    assert feature.shape == feature.size() == TABLE.shape and feature.size(-1) == 5
    assert (feature.dtype, groups[0].size) == (torch.float64, 2)
    for bad in [12, -1]:
        with pytest.raises(IndexError, match=f"is {bad}"):
            feature[torch.tensor([bad])]
    assert torch.equal(feature[IDS.numpy()[::-1]], TABLE[ID2INDEX[IDS.flip(0)]])
    for bad in [slice(2), None, "3"]:
        with pytest.raises(rowfeed.Error, match=f"ids is a {type(bad).__name__}, but must be int"):
            feature[bad]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_feature_converts_to_the_dtype_asked_for(dtype):
    feature = compat.Feature(TABLE, with_gpu=False, dtype=dtype)
    torch.testing.assert_close(feature[IDS], TABLE[IDS].to(dtype))
    assert feature.dtype == dtype


def test_without_a_gpu_only_asking_for_one_is_an_error():
    code = """
        import torch
        from rowfeed.compat import Feature
        print(Feature([[1.0], [2.0]])[torch.tensor([1])])
        for asked in [{"split_ratio": 0.5}, {"device": 0}]:
            try:
                Feature(torch.ones(4, 2), **asked)
            except rowfeed.Error as error:
                print("GPU" in str(error))
    """
    assert run_python(code, env={"CUDA_VISIBLE_DEVICES": ""}) == "tensor([[2.]])\nTrue\nTrue"


@pytest.mark.parametrize(("ranks", "groups"), [("1", [[0], [1]]), ("2", None)])
def test_under_torchrun_a_feature_leaves_the_other_ranks_gpus_alone(monkeypatch, ranks, groups):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(rowfeed._compat_feature, "FeatureStore", lambda rows, **options: options)
    options = compat.Feature(TABLE, split_ratio=0.5, device=1).store
    assert (options["device"], options.get("device_groups")) == (1, groups)


def look_up(feature, handle):
    both = feature, compat.Feature.from_ipc_handle(handle)
    return [(one[IDS].tolist(), one.store.stats()["shared_bytes"]) for one in both]


def test_a_feature_and_its_handle_reach_another_process_in_shared_memory():
    feature = compat.Feature(TABLE.clone(), ID2INDEX, with_gpu=False)
    assert isinstance(feature.store, rowfeed.FeatureStore)
    found = in_child(look_up, feature, feature.share_ipc(), method="spawn")
    assert found == [(TABLE[ID2INDEX[IDS]].tolist(), TABLE.nbytes)] * 2
