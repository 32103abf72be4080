import copy
import pickle
import sys
from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch.trainer.states import RunningStage as LightningStage
from torch.utils.data import SequentialSampler
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import datafetch
from datafetch import (
    ApplyToKeys,
    DataKeys,
    DataModule,
    DatasetInput,
    Input,
    InputTransform,
    IterableInput,
    RunningStage,
)
from datafetch.records.stages import SPLITS
from tests.pipeline.travelling import Travelling
from tests.support import Numbers, generator_states, ops_of, outputs, same, seed
from tests.training import Model, trainer


def inputs(count=4, size=8):
    return [DatasetInput(split, Numbers(size)) for split in SPLITS[:count]]


def plus(amount):
    return ApplyToKeys(DataKeys.INPUT, lambda value: value + amount)


@dataclass
class Shifts(InputTransform):
    amount: float = 10

    def per_sample_transform(self):
        return plus(self.amount)

    def train_per_sample_transform(self):
        return plus(100)

    def predict_per_sample_transform(self):
        return None

    def per_batch_transform_on_device(self):
        return plus(1000)


def test_every_trainer_function_gets_its_splits_stages():
    datamodule, model = DataModule(*inputs(), transform=Shifts, transform_kwargs={"amount": 20}, batch_size=8), Model()
    runner = trainer(max_epochs=1, num_sanity_val_steps=0)
    with datamodule.data_fetcher.enable():
        for run in (runner.fit, runner.validate, runner.test, runner.predict):
            run(model, datamodule=datamodule)
    assert [batch["input"][0, 1].item() for batch in model.seen] == [1101, 1021, 1021, 1021, 1001]
    assert model.seen[0]["target"].tolist() != list(range(8))
    assert model.seen[1]["target"].tolist() == list(range(8))
    recorded = outputs(datamodule.data_fetcher.capture, "per_batch_transform_on_device")
    assert same([record.value for record in recorded], model.seen)


def test_only_given_splits_exist():
    datamodule = DataModule(*inputs(1), Input(RunningStage.VALIDATING), batch_size=4)
    for one in (datamodule, pickle.loads(pickle.dumps(datamodule)), copy.deepcopy(datamodule)):
        model = Model()
        trainer(max_epochs=1).fit(model, one)
        assert len(model.seen) == 2
    assert (len(datamodule.train_dataset), datamodule.val_dataset) == (8, None)


class OnDevice(InputTransform):
    def per_sample_transform_on_device(self):
        return plus(5)


@pytest.mark.parametrize("enabled", [False, True])
def test_per_sample_on_device_moves_collation_behind_it(enabled):
    calls, transform, model = [], OnDevice(), Model()
    if enabled:
        stages = ("per_batch_transform", "per_sample_transform_on_device", "collate", "per_batch_transform_on_device")
        transform.add_callbacks([{f"on_{stage}": lambda *_, stage=stage: calls.append(stage) for stage in stages}])
    datamodule = DataModule(None, inputs(2, 2)[1], transform=transform, batch_size=2, num_workers=2)
    datamodule.data_fetcher.enabled = enabled
    trainer().validate(model, datamodule, verbose=False)
    assert model.seen[0]["input"].tolist() == [[5, 6], [6, 6]]
    if enabled:
        assert calls == [stages[0], stages[1], stages[1], stages[2], stages[3]]
        assert [record.index for record in outputs(datamodule.data_fetcher.capture, stages[1])] == [0, 1]


def test_per_sample_on_device_excludes_per_batch():
    class Both(OnDevice):
        def val_per_batch_transform(self):
            return abs

    with pytest.raises(TypeError, match="for the val split"):
        Both()


def test_a_stage_method_must_return_a_callable():
    class TakesData(InputTransform):
        def per_sample_transform(self, sample):
            return sample

    class ReturnsList(InputTransform):
        def test_collate(self):
            return [abs]

    with pytest.raises(TypeError, match="takes no data and returns a callable"):
        TakesData()
    with pytest.raises(TypeError, match=r"test_collate\(\) must return a callable"):
        ReturnsList()


@pytest.mark.parametrize(
    ("base", "wrong", "right"),
    [
        (InputTransform, "per_sample_transforms", "per_sample_transform"),
        (InputTransform, "validation_per_batch_transform", "val_per_batch_transform"),
        (InputTransform, "colate", "collate"),
        (Input, "load_samples", "load_sample"),
    ],
)
def test_a_misspelt_method_warns(base, wrong, right):
    with pytest.warns(UserWarning, match=f"Did you mean '{right}'"):
        type("Mine", (base,), {wrong: lambda self: None})


@pytest.mark.filterwarnings("error")
def test_helpers_and_late_attributes_are_fine():
    class Mine(InputTransform):
        def __init__(self):
            super().__init__()
            self.scale = 2

        def collate_fn(self, samples):
            return sum(samples)

        def collate(self):
            return self.collate_fn

        def per_sample_transform(self):
            return self.scale.__mul__

    datamodule = DataModule(None, Input("val", range(4)), transform=Mine(), batch_size=4)
    assert list(datamodule.val_dataloader()) == [12]


def test_modules_follow_the_batchs_device():
    class Meta(DataModule):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return {key: value.to("meta") for key, value in batch.items()}

    class Learned(InputTransform):
        def per_batch_transform_on_device(self):
            return ApplyToKeys("input", T.Compose([torch.nn.Linear(2, 3)]))

    last = datafetch.peek(Meta(*inputs(1), transform=Learned(), batch_size=2)).records[-1]
    assert (last.summary.fields[0].device, last.summary.fields[0].shape) == ("meta", (2, 3))


def test_the_models_hook_runs_after_the_declared_stage():
    class Hooked(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {**batch, "input": -batch["input"]}

    datamodule, model = DataModule(None, inputs()[1], transform=Shifts(), batch_size=8), Hooked()
    with datamodule.data_fetcher.enable():
        trainer().validate(model, datamodule, verbose=False)
    assert model.seen[0]["input"][0, 1] == -1011
    assert ops_of(datamodule.data_fetcher.capture)[-1] == "on_after_batch_transfer (Hooked)"


def test_inputs_and_their_prefixes():
    class Mine(Input):
        def load_data(self, count, start=0):
            return [{"x": at, "metadata": {}} for at in range(start, count)]

        def test_load_data(self, count):
            return self.load_data(count, 2)

        def val_load_sample(self, sample):
            sample["metadata"]["seen"] = True
            return {DataKeys.INPUT: sample["x"]}

    val = Mine(LightningStage.SANITY_CHECKING, 3, start=1)
    assert [val[0], len(val), val.validating, val.running_stage] == [{"input": 1}, 2, True, LightningStage.VALIDATING]
    assert val.data[0] == {"x": 1, "metadata": {}}
    assert Mine(RunningStage.TESTING, 3)[0]["x"] == 2
    assert list(IterableInput("predict", iter("ab"))) == ["a", "b"]
    assert DatasetInput("train", [(1, 2), 3])[0] == {"input": 1, "target": 2}
    assert DatasetInput("train", [(1, 2), 3])[1] == {"input": 3}
    with pytest.raises(TypeError, match="use IterableInput"):
        Input("train", iter("ab"))
    with pytest.raises(ValueError, match="takes a RunningStage first"):
        Input([1, 2])


def test_a_stream_trains():
    model = Model()
    trainer().fit(model, DataModule(IterableInput("train", [{"input": torch.ones(2)}] * 5), batch_size=2))
    assert [len(batch["input"]) for batch in model.seen] == [2, 2, 1] * 2


def test_apply_to_keys():
    assert ApplyToKeys(["a", "b"], lambda pair: pair[::-1])({"a": 1, "b": 2, "c": 3}) == {"a": 2, "b": 1, "c": 3}
    assert ApplyToKeys("missing", abs)({"a": -1}) == {"a": -1}
    with pytest.raises(TypeError, match="needs a mapping"):
        ApplyToKeys("a", abs)((1, 2))


def test_metadata_stays_a_list_and_stays_in_the_samples():
    samples = [{"input": at, "metadata": {"filepath": f"{at}.png"}} for at in range(2)]
    capture = datafetch.peek(DataModule(None, Input("val", samples), batch_size=2))
    assert outputs(capture, "collate")[0].value["metadata"] == [{"filepath": "0.png"}, {"filepath": "1.png"}]
    assert [record.value for record in outputs(capture, "per_sample_transform")] == samples
    assert [record.source for record in outputs(capture, "load_sample")] == ["0.png", "1.png"]


def test_a_list_sample_at_batch_size_one_stays_one_sample():
    (batch,) = DataModule(None, Input("val", [[torch.ones(3), torch.zeros(3)]]), batch_size=1).val_dataloader()
    assert [part.shape for part in batch] == [(1, 3), (1, 3)]


def test_in_place_ops_do_not_rewrite_earlier_records(photos):
    class InPlace(InputTransform):
        def per_sample_transform(self):
            return ApplyToKeys("input", T.Normalize(0.5, 0.5, inplace=True))

    dataset = ImageFolder(photos, T.Compose([T.CenterCrop(8), T.ToTensor()]))
    capture = datafetch.peek(DataModule(None, DatasetInput("val", dataset), transform=InPlace(), batch_size=2))
    before, after = (outputs(capture, stage)[1] for stage in ("load_sample", "per_sample_transform"))
    assert torch.equal(before.value["input"], dataset[1][0])
    assert torch.equal(after.value["input"], (dataset[1][0] - 0.5) / 0.5)
    assert after.source == dataset.samples[1][0]


def test_val_split_ignores_the_seed_and_draws_nothing():
    def parts(value):
        seed(value)
        before = generator_states()
        datamodule = DataModule(Input("train", range(100)), val_split=0.29, batch_size=2)
        assert generator_states() == before
        return list(datamodule.train_dataset), list(datamodule.val_dataset)

    train, val = parts(1)
    assert (train, val) == parts(2)
    assert (len(val), sorted(train + val)) == (29, list(range(100)))


@pytest.mark.parametrize("as_class", [True, False])
def test_a_sampler_orders_training(as_class):
    data = Input("train", range(6))
    datamodule = DataModule(data, batch_size=6, sampler=SequentialSampler if as_class else SequentialSampler(data))
    assert next(iter(datamodule.train_dataloader())).tolist() == list(range(6))


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"batch_size": None}, TypeError, "needs a batch_size"),
        ({"val_split": 2.0}, ValueError, "between 0 and 1"),
        ({"val_split": 0.01}, ValueError, "leaves none"),
        ({"val_split": 0.5, "val_input": Input("val", [1])}, TypeError, "Pass one of them"),
        ({"transform": T.ToTensor()}, TypeError, "must be an InputTransform"),
    ],
)
def test_bad_arguments(options, error, match):
    with pytest.raises(error, match=match):
        DataModule(Input("train", range(4)), **{"batch_size": 2, **options})


def test_subclasses_choose_the_fetcher_and_the_transform():
    class Fetcher(datafetch.BaseDataFetcher):
        pass

    class Mine(DataModule):
        input_transform_cls = Shifts

        @staticmethod
        def configure_data_fetcher():
            return Fetcher()

    datamodule = Mine(*inputs(2), batch_size=2)
    assert (type(datamodule.data_fetcher), type(datamodule.input_transform)) == (Fetcher, Shifts)
    loader, datamodule.data_fetcher = datamodule.val_dataloader(), datafetch.BaseDataFetcher(enabled=True)
    list(loader)
    assert datamodule.data_fetcher.capture.records


def test_spawned_workers_get_neither_callbacks_nor_lightning():
    datamodule = DataModule(None, Input("val", range(2)), transform=Travelling(), batch_size=2, num_workers=1)
    seen = []
    datamodule.input_transform.add_callbacks(
        [{"on_collate": lambda batch, _: seen.append(batch)}, datafetch.FlashCallback()]
    )
    loader = datamodule.val_dataloader()
    loader.multiprocessing_context = "spawn"
    assert "lightning" in sys.modules
    assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in seen] == [[False, False]]


def test_what_flash_lets_pass_is_refused_with_a_remedy():
    with pytest.raises(TypeError, match="add_callbacks"):
        DataModule(Input("train", range(4)), batch_size=2, data_fetcher=datafetch.FlashCallback())
    assigned = Input("train")
    assigned.data = iter("ab")
    with pytest.raises(TypeError, match="use IterableInput"):
        len(assigned)
    with pytest.raises(ValueError, match="Did you mean 'collate'"):
        datafetch.BaseVisualization().show({}, "train", ["load_sample", "colate"])
    with pytest.raises(ValueError, match="one value for each"):
        ApplyToKeys(["a", "b"], lambda values: [*values, 3])({"a": 1, "b": 2})
