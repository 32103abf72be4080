import copy
import json
import pickle
import warnings

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.trainer.connectors import data_connector
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader

import datafetch
from tests.support import Numbers, Stream, generator_states, noisy, ops_of, outputs, python, same, seed
from tests.training import Data, Loaders, Model, Steps, module_of, trainer

DEVICE = "per_batch_transform_on_device"


def watched(source):
    return datafetch.wrap(source, datafetch.BaseDataFetcher(enabled=True))


def compared(make_data, make_model=Model, run=None, **options):
    """Train bare and wrapped, require the same bits, and give the wrapped run's capture and model."""
    results = []
    for wrap in (lambda source: source, watched):
        seed()
        model, datamodule, runner = make_model(), wrap(make_data()), trainer(**options)
        (run or (lambda runner, model, data: runner.fit(model, datamodule=data)))(runner, model, datamodule)
        results.append((dict(model.state_dict()), model.seen, generator_states()))
    assert same(*results)
    return datamodule.data_fetcher.capture, model


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("workers", [0, 2])
def test_every_trainer_function(namespace, workers):
    package = pytest.importorskip(namespace)

    def everything(runner, model, datamodule):
        for run in (runner.fit, runner.validate, runner.test, runner.predict):
            run(model, datamodule=datamodule)

    data = type("Data", (Loaders, package.LightningDataModule), {})
    model = type("Model", (Steps, package.LightningModule), {})
    capture, model = compared(lambda: data(6, num_workers=workers), model, everything, package=package)
    assert same([one.value for one in outputs(capture, DEVICE)], model.seen)
    assert [(one.epoch, one.batch) for one in outputs(capture, DEVICE, split="train")] == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]
    for split in ("test", "predict"):
        assert [one.index for one in capture.select(split=split, op="Noise").records] == list(range(12))
    assert {one.split for one in datafetch.peek(data()).records} == {"train", "val", "test", "predict"}


def test_seeded_workers(monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    assert compared(lambda: Data(num_workers=2), limit_val_batches=0)[0].records


def test_tuner(tmp_path):
    def tune(runner, model, datamodule):
        Tuner(runner).scale_batch_size(model, datamodule=datamodule, max_trials=2, steps_per_trial=1)
        Tuner(runner).lr_find(model, datamodule=datamodule, num_training=4, update_attr=False)
        runner.fit(model, datamodule)

    capture, model = compared(Data, run=tune, default_root_dir=tmp_path)
    assert same([one.value for one in outputs(capture, DEVICE)], model.seen)


def loaders(*sizes):
    return [DataLoader(Numbers(size, noisy()), 2) for size in sizes]


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: [a, b],
        lambda a, b: {"a": a, "b": b},
        lambda a, b: CombinedLoader({"a": a, "b": b}, "min_size"),
    ],
)
def test_several_loaders_are_kept_apart(combine):
    capture, model = compared(
        lambda: module_of(train=combine(*loaders(4, 6)), val=loaders(2, 4)), max_epochs=1, num_sanity_val_steps=0
    )
    for split in ("train", "val"):
        for loader in (0, 1):
            collated, moved = (outputs(capture, stage, split=split, loader=loader) for stage in ("collate", DEVICE))
            assert collated
            assert same([(one.batch, one.value) for one in collated], [(one.batch, one.value) for one in moved])
    first = model.seen[0]["b"] if isinstance(model.seen[0], dict) else model.seen[0][1]
    assert same(outputs(capture, DEVICE, split="train", loader=1)[0].value, first)
    assert "val, loader 1" in str(capture)


def test_from_datasets():
    def make():
        return pl.LightningDataModule.from_datasets(Numbers(8, noisy()), Numbers(4, noisy()), batch_size=4)

    assert {one.split for one in compared(make)[0].select(op="Noise").records} == {"train", "val"}


class Hooks:
    def build(self):
        self.before, self.after = nn.Sequential(nn.Dropout(0.1)), nn.Sequential(nn.Tanh(), nn.Dropout(0.1))

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [self.before(batch[0]), batch[1]]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [self.after(batch[0]) if self.trainer.training else batch[0], batch[1]]


class HookedData(Hooks, Data):
    def __init__(self):
        super().__init__()
        self.build()


class HookedModel(Hooks, Model):
    def __init__(self):
        super().__init__()
        self.build()
        self.example_input_array = [torch.ones(1, 2), None]

    def forward(self, value, label):
        return self.layer(value)


def hook_warnings(datamodule, model):
    """What Lightning says in one fit about whose transfer hooks it uses."""
    data_connector.warning_cache.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(fast_dev_run=True).fit(model, datamodule=datamodule)
    return sorted(str(one.message) for one in caught if "It will use the implementation from" in str(one.message))


@pytest.mark.parametrize(
    ("data", "model", "warned"), [(HookedData, Model, 0), (Data, HookedModel, 2), (HookedData, HookedModel, 2)]
)
def test_transfer_hooks_are_recorded_with_their_ops(data, model, warned):
    capture, fitted = compared(data, model, enable_model_summary=True)
    peeked = datafetch.peek(data(), model=model())
    for seen in (capture.select(epoch=0, batch=0), peeked):
        assert ops_of(seen, split="train", stage="per_batch_transform") == ["Dropout (before.0)"]
        assert ops_of(seen, split="train", stage=DEVICE) == ["Tanh (after.0)", "Dropout (after.1)"]
        assert not ops_of(seen, split="val", stage=DEVICE)
        assert len(outputs(seen, "per_batch_transform", split="train")) == 1
    assert same([one.value for one in outputs(capture, DEVICE)], fitted.seen)
    # A wrapped datamodule has every transfer hook, so what Lightning would say of it is not true of the user's code.
    assert len(hook_warnings(data(), model())) == warned
    assert hook_warnings(watched(data()), model()) == []


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_device_records_pair_with_their_batch_when_lightning_fetches_ahead(precision):
    def make():
        return module_of(train=DataLoader(Stream(10, noisy()), 2))

    capture, _ = compared(make, precision=precision, limit_train_batches=3)
    moved = [(one.epoch, one.batch, one.value[1].tolist()) for one in outputs(capture, DEVICE)]
    assert moved == [(epoch, batch, [2 * batch, 2 * batch + 1]) for epoch in range(2) for batch in range(3)]


def test_a_hook_that_raises_is_named():
    class Fails(Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            raise KeyError("image")

    with pytest.raises(KeyError, match=f"raised by {DEVICE}: split train, batch 0"):
        datafetch.peek(Fails())


def test_lone_loaders_take_split_and_epoch_from_the_trainer():
    fetcher = datafetch.BaseDataFetcher(enabled=True)
    train, *val = (datafetch.wrap(loader, fetcher) for loader in loaders(2, 2, 2))
    trainer(check_val_every_n_epoch=2).fit(Model(), train, val)
    seen = [(one.split, one.loader, one.epoch, one.sanity) for one in outputs(fetcher.capture, "collate")]
    sanity, last = [("val", at, 0, True) for at in (0, 1)], [("val", at, 1, False) for at in (0, 1)]
    assert seen == [*sanity, ("train", 0, 0, False), ("train", 0, 1, False), *last]


def test_any_iterable_is_recorded_by_what_it_yields():
    class Batches:
        def __iter__(self):
            return iter([torch.ones(1, 2)] * 2)

    capture, _ = compared(lambda: module_of(train=Batches()), max_epochs=1)
    assert len(outputs(capture, "collate")) == 2
    assert "it is not a DataLoader" in capture.notes[0]


def test_a_loader_that_is_already_wrapped_keeps_its_fetcher():
    loader = watched(loaders(4)[0])
    datamodule = watched(module_of(train=loader))
    list(datamodule.train_dataloader())
    assert len(loader.data_fetcher.capture.records) == len(datamodule.data_fetcher.capture.records) == 24


def test_checkpoints_move_both_ways(tmp_path):
    def fit(wrap, epochs, resume=None):
        seed()
        model, datamodule, runner = Model(), wrap(Data()), trainer(max_epochs=epochs)
        runner.fit(model, datamodule, ckpt_path=resume)
        path = tmp_path / f"{wrap.__name__}{epochs}" / "last.ckpt"
        runner.save_checkpoint(path)
        return path, datamodule

    def bare(source):
        return source

    (from_bare, _), (from_wrapped, _) = fit(bare, 1), fit(watched, 1)
    assert from_bare.read_bytes() == from_wrapped.read_bytes()
    (one, wrapped), (other, unwrapped) = fit(watched, 2, from_bare), fit(bare, 2, from_wrapped)
    assert same(*(dict(torch.load(path)["state_dict"]) for path in (one, other)))
    assert wrapped.saved == unwrapped.saved == "yes"
    assert {record.epoch for record in wrapped.data_fetcher.capture.select(split="train").records} == {1}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda source: pickle.loads(pickle.dumps(source))])
def test_a_wrapped_datamodule_shares_its_attributes_and_can_be_copied(clone):
    original = Data()
    wrapped = watched(original)
    wrapped.setup("fit")
    assert original.data is wrapped.data
    assert not hasattr(original, "data_fetcher")
    twin = clone(wrapped)
    list(twin.val_dataloader())
    assert isinstance(twin, Data)
    assert twin.data_fetcher.capture.records


DDP = """
import json, multiprocessing, sys, datafetch
from tests.support import seed
from tests.training import Data, Model, trainer

multiprocessing.set_start_method("fork")
results = []
for wrap in (False, True):
    seed()
    model, data = Model(), Data(2, num_workers=1)
    data = datafetch.wrap(data, datafetch.BaseDataFetcher(enabled=True)) if wrap else data
    runner = trainer(strategy="ddp", devices=2, limit_val_batches=0)
    runner.fit(model, data)
    results.append(model.layer.weight.tolist())
records = data.data_fetcher.capture.select(op="Noise", epoch=1, rank=runner.global_rank).records
with open(f"{sys.argv[1]}/{runner.global_rank}.json", "w") as file:
    json.dump({"weights": results, "indices": [record.index for record in records]}, file)
"""


def test_two_process_ddp(tmp_path):
    (tmp_path / "train.py").write_text(DDP)
    result = python(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        tmp_path / "train.py",
        tmp_path,
    )
    assert result.returncode == 0, result.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert ranks[0]["weights"][0] == ranks[0]["weights"][1] == ranks[1]["weights"][1]
    assert sorted(ranks[0]["indices"] + ranks[1]["indices"]) == list(range(12))
