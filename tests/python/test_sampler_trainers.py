"""The samplers under the real Lightning, Accelerate and Transformers Trainer, on two ranks.

Each rank's batches are compared with those of a sampler that is told its rank and read directly.
"""

import itertools
import os

import accelerate
import lightning
import numpy as np
import pytest
import rowfeed
import torch
import transformers
from accelerate.utils import DataLoaderConfiguration
from ranks import on_ranks
from rowfeed import compat
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer, TrainingArguments

pytestmark = pytest.mark.filterwarnings("ignore")

FLAGS = np.arange(48) % 2
SCENES = np.arange(48) // 4
SAMPLES = range(48)
BATCH = 4
STEPS = 6  # in an epoch, on two ranks


def epochs(rank, count=3, order=None):
    sampler = rowfeed.GroupSampler(FLAGS, BATCH, world_size=2, rank=rank, order=order)
    batches = []
    for epoch in range(count):
        sampler.set_epoch(epoch)
        batches += sampler.indices().reshape(-1, BATCH).tolist()
    return batches


def frames(rank, steps):
    return take(rowfeed.SequenceSampler(SCENES, BATCH, world_size=2, rank=rank), steps)


def take(batches, steps):
    return list(itertools.islice(batches, steps))


def on_two_ranks(work):
    """What `work(rank)` returns on each rank, in the environment that torchrun would set."""

    def launched(comm):
        os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(comm.rank)
        os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = "2"
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="test")
        os.environ.update(GROUP_RANK="0", OMP_NUM_THREADS="1")
        return work(comm.rank)

    return on_ranks(2, launched, patience=170)


def assert_whole_epochs(by_rank):
    """In each epoch every sample comes once, and each step's batches are of one group."""
    steps = np.concatenate(by_rank, axis=1)
    assert (np.sort(steps.reshape(-1, len(FLAGS))) == SAMPLES).all()
    assert (FLAGS[steps] == FLAGS[steps[:, :1]]).all()


# Lightning


class Recorder(lightning.LightningModule):
    def __init__(self, estimates=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.estimates = estimates
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return self.weight * 1

    def validation_step(self, batch):
        pass

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches == 3 * STEPS
        return torch.optim.SGD(self.parameters(), 0.1)


def lightning_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", devices=2, **quiet, **options)


def fit(loader, folder, resume=None, every=None, validation=None, estimates=False, **options):
    """The batches trained on. Checkpoints are saved after each epoch, or `every` steps."""
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=every, enable_version_counter=False
    )
    model = Recorder(estimates)
    trainer = lightning_trainer(callbacks=[saver], **options or {"max_epochs": 3})
    trainer.fit(model, loader, validation, ckpt_path=resume and folder / f"step={resume}.ckpt")
    return model.seen


def group_loader(role="sampler", kind=DataLoader, order=None, **options):
    sampler = rowfeed.GroupSampler(FLAGS, BATCH, order=order)
    if role == "sampler":
        return kind(SAMPLES, BATCH, sampler=sampler, **options)
    return kind(SAMPLES, batch_sampler=sampler.batches(), **options)


@pytest.mark.parametrize(
    "loading",
    [{}, {"role": "batch_sampler", "num_workers": 1}, {"kind": StatefulDataLoader}],
    ids=["sampler", "batch_sampler_with_workers", "stateful"],
)
def test_lightning_trains_on_each_sample_once_and_resumes_after_any_step(tmp_path, loading):
    made_before_the_process_group = group_loader(**loading)

    def work(rank):
        whole = fit(made_before_the_process_group, tmp_path, every=2)
        assert whole == epochs(rank)
        for step in [2 * STEPS + 2, STEPS, 2]:  # each run writes the later checkpoints again
            assert fit(group_loader(**loading), tmp_path, step, every=2) == whole[step:], step
        return whole

    assert_whole_epochs(on_two_ranks(work))


@pytest.mark.parametrize("workers", [0, 1])
def test_lightning_resumes_from_its_default_checkpoints(tmp_path, workers):
    def work(rank):
        def run(*arguments, **options):
            return fit(group_loader(num_workers=workers), tmp_path, *arguments, **options)

        whole = epochs(rank)
        for validation in [None, DataLoader(range(2))]:
            assert run(validation=validation, max_epochs=2) == whole[: 2 * STEPS]
            assert run(2 * STEPS, validation=validation) == whole[2 * STEPS :]
        assert run(max_steps=STEPS + 2) == whole[: STEPS + 2]
        assert run(STEPS + 2, max_steps=3 * STEPS, estimates=True) == whole[STEPS + 2 :]

    on_two_ranks(work)


@pytest.mark.parametrize("workers", [0, 1])
def test_lightning_resumes_from_a_validation_within_an_epoch(tmp_path, workers):
    def work(rank):
        options = {"validation": DataLoader(range(2)), "val_check_interval": 0.5, "max_epochs": 2}
        for step in [None, STEPS + 3, STEPS, 3]:
            seen = fit(group_loader(num_workers=workers), tmp_path, step, **options)
            assert seen == epochs(rank, 2)[step:], step

    on_two_ranks(work)


def test_lightning_plays_and_resumes_a_sequence(tmp_path):
    def work(rank):
        for kind, workers in [(DataLoader, 1), (StatefulDataLoader, 0)]:
            for resume in [None, 4]:
                sampler = rowfeed.SequenceSampler(SCENES, BATCH)
                loader = kind(SAMPLES, batch_sampler=sampler, num_workers=workers)
                seen = fit(loader, tmp_path, resume, 4, max_steps=9, limit_train_batches=6)
                assert seen == frames(rank, 9)[resume:], (kind, resume)
                assert sampler.state_dict() == sampler.state_dict(9)

    on_two_ranks(work)


class Flagged(torch.utils.data.Dataset):
    flag = SCENES

    def __len__(self):
        return len(SCENES)

    def __getitem__(self, sample):
        return torch.tensor(sample)


def test_lightning_with_marks_the_reference_order_and_a_sampler_for_one_rank(tmp_path):
    def work(rank):
        assert fit(group_loader(order="reference"), tmp_path) == epochs(rank, order="reference")

        marked = rowfeed.GroupSampler(SCENES, BATCH).batches(marked=True)
        trainer = lightning_trainer(enable_checkpointing=False)
        predicted = trainer.predict(Recorder(), DataLoader(Flagged(), batch_sampler=marked))
        direct = rowfeed.GroupSampler(SCENES, BATCH, world_size=2, rank=rank).batches(marked=True)
        assert torch.stack(predicted).tolist() == np.array(list(direct)).tolist()

        streampetr = compat.InfiniteGroupEachSampleInBatchSampler
        loader = DataLoader(Flagged(), batch_sampler=streampetr(Flagged(), 2))
        assert fit(loader, tmp_path, max_epochs=1) == take(streampetr(Flagged(), 2), len(SCENES))

        alone = rowfeed.GroupSampler(FLAGS, BATCH, world_size=1, rank=0)
        with pytest.raises(ValueError, match="each of Lightning's 2 ranks would get every sample"):
            fit(DataLoader(SAMPLES, BATCH, sampler=alone), tmp_path)

    on_two_ranks(work)


def test_fabric_reshuffles_and_keeps_a_restored_place():
    def work(rank):
        fabric = lightning.Fabric(accelerator="cpu", devices=2)
        fabric.launch()
        loader = group_loader()
        saver = rowfeed.GroupSampler(FLAGS, BATCH)
        saver.set_epoch(1)
        loader.sampler.load_state_dict(saver.state_dict(2))
        assert passes(fabric.setup_dataloaders(loader), 2) == epochs(rank)[STEPS + 2 :]

    on_two_ranks(work)


# Accelerate


def prepared(loader, **configuration):
    configuration = DataLoaderConfiguration(**configuration)
    return accelerate.Accelerator(cpu=True, dataloader_config=configuration).prepare(loader)


def passes(loader, count=3):
    return [batch.tolist() for _ in range(count) for batch in loader]


@pytest.mark.parametrize(
    "loading",
    [{}, {"role": "batch_sampler", "num_workers": 1}, {"order": "reference"}],
    ids=["sampler", "batch_sampler_with_workers", "reference"],
)
def test_accelerate_trains_on_each_sample_once_and_resumes_after_any_step(loading):
    def make():
        loader = group_loader(**loading)
        return loader.batch_sampler.sampler, prepared(loader)

    def work(rank):
        sampler, loader = make()
        assert len(loader) == STEPS
        whole = []
        states = {}
        for _ in range(3):
            for batch in loader:
                whole.append(batch.tolist())
                states[len(whole)] = sampler.state_dict()
        assert whole == epochs(rank, order=loading.get("order"))

        for step in [2, STEPS + 5, 2 * STEPS]:
            sampler, loader = make()
            sampler.load_state_dict(states[step])
            assert passes(loader, 3 - sampler.epoch) == whole[step:], step

        for restores in [False, True]:
            sampler, loader = make()
            sampler.set_epoch(1)
            if restores:
                sampler.load_state_dict(states[STEPS + 2])
            rest = accelerate.skip_first_batches(loader, 2)
            assert next(iter(rest)).tolist() == whole[STEPS + 2]
            assert sampler.state_dict() == states[STEPS + 3]
            assert passes(rest, 1) + passes(loader, 1) == whole[STEPS + 2 :]
        return whole

    by_rank = on_two_ranks(work)
    if "order" not in loading:
        assert_whole_epochs(by_rank)


def test_accelerate_between_two_passes(tmp_path):
    def work(rank):
        accelerator = accelerate.Accelerator(cpu=True)
        loader = group_loader(num_workers=1, persistent_workers=True)
        sampler = loader.sampler
        loader = accelerator.prepare(loader)
        accelerator.register_for_checkpointing(sampler)
        next(iter(loader))
        assert passes(loader, 1) == epochs(rank, 1)
        accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        accelerator.load_state(tmp_path)
        assert passes(loader, 2) == epochs(rank)[STEPS:]
        described = sampler.indices().reshape(-1, BATCH).tolist()
        assert passes(loader, 1) == described
        for _ in range(2):
            sampler.set_epoch(0)
            assert passes(loader, 1) == epochs(rank, 1)

    on_two_ranks(work)


def test_accelerate_plays_and_resumes_a_sequence():
    def work(rank):
        sampler, resumed = (rowfeed.SequenceSampler(SCENES, BATCH) for _ in range(2))
        loader = prepared(DataLoader(SAMPLES, batch_sampler=sampler, num_workers=1))
        seen = take(loader, 3) + take(loader, 2)
        resumed.load_state_dict(sampler.state_dict())
        seen += take(prepared(DataLoader(SAMPLES, batch_sampler=resumed)), 4)
        assert torch.stack(seen).tolist() == frames(rank, 9)

    on_two_ranks(work)


def test_accelerates_other_ways_to_share_batches_out():
    def loader(batch_size, **options):
        sampler = rowfeed.GroupSampler(FLAGS, batch_size, **options)
        return DataLoader(SAMPLES, batch_size, sampler=sampler)

    def work(rank):
        assert passes(prepared(loader(2 * BATCH), split_batches=True)) == epochs(rank)
        split_on_rank_0 = prepared(loader(2 * BATCH), split_batches=True, dispatch_batches=True)
        assert passes(split_on_rank_0) == epochs(rank)
        assert passes(prepared(loader(BATCH, world_size=2, rank=rank))) == epochs(rank)
        stateful = prepared(loader(BATCH), use_stateful_dataloader=True)
        take(stateful, 2)
        resumed = prepared(loader(BATCH), use_stateful_dataloader=True)
        resumed.load_state_dict(stateful.state_dict())
        assert passes(resumed) == epochs(rank)[2:]

        with pytest.raises(ValueError, match="leave dispatch_batches out"):
            len(prepared(loader(BATCH), dispatch_batches=True))
        with pytest.raises(ValueError, match=r"world_size=4 .* needs 2 .* leave both out"):
            passes(prepared(loader(BATCH, world_size=4, rank=rank)))
        return passes(prepared(loader(BATCH, world_size=1, rank=0)), 1)

    for_one_rank = np.concatenate(on_two_ranks(work))
    assert sorted(for_one_rank.flat) == list(SAMPLES)
    assert (FLAGS[for_one_rank] == FLAGS[for_one_rank[:, :1]]).all()


# The Transformers Trainer


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seen = []

    def forward(self, sample):
        self.seen.append(sample.tolist())
        return {"loss": self.weight.sum()}


@pytest.mark.parametrize(("workers", "accumulation"), [(0, 1), (1, 2)])
def test_the_trainer_trains_on_each_sample_once_and_resumes(tmp_path, workers, accumulation):
    sampler = rowfeed.GroupSampler(FLAGS, BATCH)

    class GroupedTrainer(Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return sampler

    def train(resume=None):
        arguments = TrainingArguments(
            tmp_path,
            use_cpu=True,
            per_device_train_batch_size=BATCH,
            dataloader_num_workers=workers,
            gradient_accumulation_steps=accumulation,
            save_steps=2 // accumulation,
            disable_tqdm=True,
        )
        model = Model()
        trainer = GroupedTrainer(model, arguments, train_dataset=[{"sample": i} for i in SAMPLES])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume and str(tmp_path / f"checkpoint-{resume // accumulation}"))
        return model.seen

    def work(rank):
        whole = train()
        assert whole == epochs(rank)
        for step in [2, STEPS, STEPS + 2]:
            assert train(step) == whole[step:], step
        return whole

    assert_whole_epochs(on_two_ranks(work))


# The weighted, mixture and token samplers

STREAMS = {
    "weighted": lambda **world: rowfeed.WeightedSampler(SCENES, BATCH, samples=30, **world),
    "mixture": lambda **world: rowfeed.MixtureSampler(FLAGS, [1, 3], BATCH, samples=30, **world),
    "token": lambda **world: rowfeed.TokenSampler(SCENES, 50, **world),
}


def stream_loader(sampler, dataset=SAMPLES):
    if isinstance(sampler, rowfeed.TokenSampler):
        return DataLoader(dataset, batch_sampler=sampler)
    return DataLoader(dataset, BATCH, sampler=sampler)


def stream_epochs(make, rank):
    sampler = make(world_size=2, rank=rank)
    return [batch for _ in range(3) for batch in sampler.batches()]


def test_the_streams_under_lightning(tmp_path):
    def work(rank):
        for name, make in STREAMS.items():
            whole = stream_epochs(make, rank)
            for step in [None, 6]:
                seen = fit(stream_loader(make()), tmp_path / name, step, every=6)
                assert seen == whole[step:], (name, step)
        # Where no groups are at stake, the sampler need not know the loader's batch size.
        unbatched = rowfeed.WeightedSampler(SCENES, samples=30)
        direct = rowfeed.WeightedSampler(SCENES, samples=30, world_size=2, rank=rank)
        assert fit(stream_loader(unbatched), tmp_path) == passes(stream_loader(direct))

    on_two_ranks(work)


def test_the_streams_under_accelerate_also_from_the_state_of_one_rank():
    def work(rank):
        for name, make in STREAMS.items():
            sampler = make()
            loader = prepared(stream_loader(sampler))
            whole = stream_epochs(make, rank)
            assert len(loader) * 3 == len(whole)
            seen = [*passes(loader, 2), next(iter(loader)).tolist()]
            assert seen == whole[: len(seen)], name
            resumed = make()
            resumed.load_state_dict(sampler.state_dict())
            assert passes(prepared(stream_loader(resumed)), 1) == whole[len(seen) :], name

            alone = make(world_size=1, rank=0)
            resumed = make()
            resumed.load_state_dict(alone.state_dict(1))
            rest = list(alone.batches())[1 + rank :: 2]
            assert passes(prepared(stream_loader(resumed)), 1)[: len(rest)] == rest, name

        unbatched = prepared(stream_loader(rowfeed.WeightedSampler(SCENES, samples=30)))
        direct = rowfeed.WeightedSampler(SCENES, samples=30, world_size=2, rank=rank)
        for _ in range(2):
            seen = passes(unbatched, 1)
            assert len(seen) == len(unbatched) and np.ravel(seen)[:15].tolist() == list(direct)

    on_two_ranks(work)


def test_the_streams_under_the_trainer(tmp_path):
    def train(sampler, folder, resume):
        class StreamTrainer(Trainer):
            def _get_train_sampler(self, train_dataset=None):
                return sampler

        class BudgetTrainer(Trainer):
            def get_train_dataloader(self):
                return self.accelerator.prepare(stream_loader(sampler, self.train_dataset))

        options = {"per_device_train_batch_size": BATCH, "save_steps": 6, "disable_tqdm": True}
        arguments = TrainingArguments(folder, use_cpu=True, **options)
        model = Model()
        kind = BudgetTrainer if isinstance(sampler, rowfeed.TokenSampler) else StreamTrainer
        trainer = kind(model, arguments, train_dataset=[{"sample": i} for i in SAMPLES])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume and str(folder / f"checkpoint-{resume}"))
        return model.seen

    def work(rank):
        for name, make in STREAMS.items():
            for step in [None, 6]:
                assert train(make(), tmp_path / name, step) == stream_epochs(make, rank)[step:], (
                    name
                )

    on_two_ranks(work)
