import multiprocessing

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import datafetch
from tests.support import Items, Numbers, generator_states, noisy, ops_of, outputs, same, seed
from tests.training import Data, Model, module_of, trainer


class Photos(pl.LightningDataModule):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def setup(self, stage):
        self.train_set = ImageFolder(self.root, T.Compose([T.RandomResizedCrop(224), T.ToTensor(), T.Normalize(0, 1)]))

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=16, shuffle=True, num_workers=2)


def test_the_main_job(photos, capsys):
    before = set(multiprocessing.active_children())
    datamodule = Photos(photos)
    capture = datafetch.peek(datamodule)
    capture.show()
    table = capsys.readouterr().out
    for word in ("load_sample", "RandomResizedCrop", "Normalize", "16×3×224×224", "per_batch_transform_on_device"):
        assert word in table
    for record in outputs(capture, "load_sample"):
        assert (record.source, record.worker) == (datamodule.train_set.samples[record.index][0], 0)
    assert all(record.kept for record in capture.records)
    assert set(multiprocessing.active_children()) <= before
    assert datamodule.trainer is None


def test_hooks_are_called_as_a_trainer_would():
    calls = []

    class Logs(Data):
        def prepare_data(self):
            calls.append("prepare")

        def setup(self, stage):
            calls.append(stage)
            super().setup(stage)

    capture = datafetch.peek(Logs(), batches=2)
    assert calls == ["prepare", "fit", "test", "predict"]
    assert len(outputs(capture, "collate")) == 8
    assert {record.split for record in datafetch.peek(Logs(), "val").records} == {"val"}


class Counting(RandomSampler):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(list(super().__iter__())[self.passes :])

    def __len__(self):
        return 10


class Owns(pl.LightningDataModule):
    def __init__(self, workers):
        super().__init__()
        data = Numbers(12, noisy())
        sampler = Counting(data, generator=torch.Generator().manual_seed(1))
        self.loader = DataLoader(
            data,
            2,
            sampler=sampler,
            generator=torch.Generator().manual_seed(2),
            num_workers=workers,
            persistent_workers=bool(workers),
        )

    def setup(self, stage):
        torch.rand(1)

    def train_dataloader(self):
        return self.loader


@pytest.mark.parametrize("workers", [0, 2])
def test_peeking_and_then_fitting_equals_fitting(workers):
    def fit(peek):
        seed()
        model, datamodule = Model(), Owns(workers)
        if peek:
            datafetch.peek(datamodule, batches=2, model=model)
        trainer().fit(model, datamodule)
        return dict(model.state_dict()), model.seen, generator_states()

    assert same(fit(True), fit(False))


def test_a_loader_in_mid_epoch_is_not_disturbed():
    sampler = DistributedSampler(range(12), 1, 0)
    sampler.set_epoch(4)
    loader = DataLoader(Numbers(12), 2, sampler=sampler, num_workers=1, persistent_workers=True)
    expected, iterator = list(loader), iter(loader)
    first = next(iterator)
    assert outputs(datafetch.peek(loader, "test"), "load_sample", split="test")
    assert sampler.epoch == 4
    assert same([first, *(next(iterator) for _ in range(5))], expected)


def test_state_is_put_back_after_an_exception():
    before, children = generator_states(), set(multiprocessing.active_children())
    with pytest.raises(ZeroDivisionError):
        datafetch.peek(DataLoader(Items([0] * 9, lambda value: 1 / value), shuffle=True, num_workers=2))
    assert generator_states() == before
    assert set(multiprocessing.active_children()) <= children


def test_a_dataset_needs_no_collation():
    capture = datafetch.peek(Items([torch.ones(size) for size in range(1, 20)], torch.neg))
    assert len(ops_of(capture)) == 8
    assert {record.stage for record in capture.records} == {"load_sample", "per_sample_transform"}


def test_a_wrapped_sources_own_fetcher_is_left_alone():
    datamodule = datafetch.wrap(Data())
    assert len(datafetch.peek(datamodule).records) == len(datafetch.peek(Data()).records)
    assert not datamodule.data_fetcher.capture.records


def test_a_hook_gets_the_combined_batch():
    class Sums(pl.LightningDataModule):
        def train_dataloader(self):
            return {"a": DataLoader([1]), "b": DataLoader([10, 20])}

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch["a"] + batch["b"]

    moved = outputs(datafetch.peek(Sums(), batches=2), "per_batch_transform_on_device")
    assert [(record.loader, record.value.item()) for record in moved] == [(None, 11), (None, 21)]


def test_each_split_gets_a_share_of_the_budget():
    loader = DataLoader([torch.rand(50_000) for _ in range(16)], 16)
    capture = datafetch.peek(module_of(train=loader, val=loader), budget="4MB")
    for split in ("train", "val"):
        assert 3 < sum(record.kept for record in outputs(capture, "load_sample", split=split)) < 16


@pytest.mark.parametrize(
    ("source", "options", "error", "match"),
    [
        (pl.LightningDataModule(), {}, ValueError, "defines no train_dataloader"),
        (module_of(train=DataLoader([1])), {"split": "test"}, ValueError, "has no test split: it has train"),
        (module_of(train=DataLoader([1])), {"split": "valid"}, ValueError, "Did you mean 'val'"),
        (DataLoader([1], 2, drop_last=True), {}, ValueError, "gave no batch"),
        (module_of(train=None), {}, ValueError, "gave no batch"),
        (Items([]), {}, ValueError, "has no data"),
        (Data, {}, TypeError, "Pass an instance"),
        ("photos/", {}, TypeError, "but got a str"),
        (Items([1]), {"batches": 0}, ValueError, "batches=0"),
        (Items([1]), {"model": "resnet"}, TypeError, "is an nn.Module"),
    ],
)
def test_clear_errors(source, options, error, match):
    with pytest.raises(error, match=match):
        datafetch.peek(source, **options)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("look", [datafetch.peek, datafetch.scan])
def test_a_loader_that_pins_its_batches_does_not_ask_for_the_accelerator(look, workers, monkeypatch):
    """torch asks only in order to pin, and on a GPU both the question and the pinning start CUDA."""
    asked = []
    for module in (torch.cuda, torch.accelerator):
        monkeypatch.setattr(module, "is_available", lambda: asked.append(True))
    loader = DataLoader(Numbers(8), 4, num_workers=workers, pin_memory=True)
    assert outputs(look(loader), "collate")
    assert outputs(look(datafetch.DataModule(datafetch.DatasetInput("train", Numbers(8)), batch_size=4)), "collate")
    assert (asked, loader.pin_memory) == ([], True)
    with pytest.warns(UserWarning, match="pin_memory"):
        list(datafetch.wrap(loader))
    assert asked
