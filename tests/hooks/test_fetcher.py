import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from datafetch import BaseDataFetcher, ControlFlow, DataModule, FlashCallback, Input, InputTransform, RunningStage
from datafetch.records.stages import STAGES
from tests.support import Numbers, noisy, outputs, same
from tests.training import Data, Model, trainer


def five(**options):
    return DataModule(val_input=Input(RunningStage.VALIDATING, range(5)), batch_size=5, **options)


def listener(calls):
    return {f"on_{stage}": lambda value, at, stage=stage: calls.append((stage, at)) for stage in STAGES}


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_of_one_validation_batch(workers):
    datamodule = five(num_workers=workers)
    with datamodule.data_fetcher.enable():
        next(iter(datamodule.val_dataloader()))
    samples, batch = [0, 1, 2, 3, 4], [torch.arange(5)]
    val = {"load_sample": samples, "per_sample_transform": samples, "collate": batch, "per_batch_transform": batch}
    assert same(datamodule.data_fetcher.batches, {"train": {}, "val": val, "test": {}, "predict": {}})
    earlier = datamodule.data_fetcher.capture
    datamodule.data_fetcher.reset()
    assert datamodule.data_fetcher.batches == {"train": {}, "val": {}, "test": {}, "predict": {}}
    assert len(earlier.records) == 12


def test_enable_nests_and_ends_on_an_exception():
    fetcher = BaseDataFetcher()
    loader = datafetch.wrap(DataLoader(range(2)), fetcher)
    with fetcher.enable("light"):
        with pytest.raises(KeyError), fetcher.enable():
            raise KeyError
        list(loader)
    assert not fetcher.enabled
    assert {record.kept for record in fetcher.capture.records} == {False}


def test_enabled_is_assignable():
    datamodule = five(data_fetcher=BaseDataFetcher(enabled=True))
    list(datamodule.val_dataloader())
    datamodule.data_fetcher.enabled = False
    list(datamodule.val_dataloader())
    assert len(datamodule.data_fetcher.batches["val"]["collate"]) == 1


@pytest.mark.parametrize(
    ("options", "match"), [({"level": "value"}, "Did you mean 'values'"), ({"every": 0}, "every=0")]
)
def test_bad_options_fail_at_once(options, match):
    with pytest.raises(ValueError, match=match):
        BaseDataFetcher().enable(**options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["declared", "wrapped"])
def test_the_exact_order_of_hooks_with_the_fetcher_disabled(kind, workers):
    calls = []
    if kind == "declared":
        data = [{"input": torch.ones(2)}] * 2
        datamodule = DataModule(*(Input(split, data) for split in ("train", "val")), batch_size=2, num_workers=workers)
        datamodule.input_transform.add_callbacks([listener(calls)])
    else:
        datamodule = datafetch.wrap(Data(2, num_workers=workers), callbacks=[listener(calls)])
    trainer(max_epochs=1, limit_train_batches=1, limit_val_batches=1).fit(Model(), datamodule)
    batch = [*["load_sample"] * 2, *["per_sample_transform"] * 2, "collate", "per_batch_transform", STAGES[-1]]
    splits = RunningStage.VALIDATING, RunningStage.TRAINING, RunningStage.VALIDATING
    assert calls == [(stage, split) for split in splits for stage in batch]
    assert not datamodule.data_fetcher.capture.records


def test_a_disabled_stock_fetcher_asks_for_nothing():
    class Untouchable:
        def __reduce_ex__(self, protocol):
            touched.append(self)

    touched = []
    loader = datafetch.wrap(DataLoader([Untouchable()], collate_fn=len), callbacks=[FlashCallback()])
    list(loader)
    assert not touched
    with loader.data_fetcher.enable():
        list(loader)
    assert touched


def test_hooks_get_copies_and_go_on_after_the_budget():
    seen = []

    class Spoiler(BaseDataFetcher):
        def on_load_sample(self, sample, running_stage):
            super().on_load_sample(sample, running_stage)
            seen.append(sample[0].item())
            sample.zero_()

    loader = datafetch.wrap(DataLoader(Numbers(200, noisy()), 4), Spoiler())
    with loader.data_fetcher.enable(budget=100_000):
        firsts = [value for batch in loader for value in batch[0][:, 0].tolist()]
    assert seen == firsts == list(range(200))
    kept = loader.data_fetcher.batches["train"]["load_sample"]
    assert 1 < len(kept) < 200
    assert [value[0] for value in kept] == list(range(len(kept)))


def test_control_flow_fans_out_in_order():
    calls, fetcher = [], BaseDataFetcher(enabled=True)

    class Some:
        def on_collate(self, batch, running_stage):
            calls.append("object")

    flow = ControlFlow([Some(), {"on_collate": lambda *_: calls.append("dict")}, ControlFlow([Some()]), fetcher])
    flow.on_load_sample(1, RunningStage.TESTING)
    flow.run_for_all_callbacks([1], RunningStage.TESTING, method_name="on_collate")
    assert calls == ["object", "dict", "object"]
    assert fetcher.batches["test"] == {"load_sample": [1], "collate": [[1]]}


@pytest.mark.parametrize(
    ("callback", "error", "match"),
    [
        ({"on_colate": print}, ValueError, "Did you mean 'on_collate'"),
        ({"on_collate": 3}, TypeError, "must be callable"),
        (print, TypeError, "name its hook"),
        (FlashCallback, TypeError, "got the class"),
    ],
)
def test_bad_callbacks(callback, error, match):
    with pytest.raises(error, match=match):
        ControlFlow([callback])


def test_the_datamodule_keeps_the_transforms_callbacks_and_later_ones_join():
    calls, transform, late = [], InputTransform(), BaseDataFetcher(enabled=True)
    transform.add_callbacks([listener(calls)])
    datamodule = five(transform=transform)
    loader = datamodule.val_dataloader()
    for fetcher in (late, late, datamodule.data_fetcher):
        fetcher.attach_to_input_transform(transform)
    with datamodule.data_fetcher.enable():
        list(loader)
    assert len(calls) == len(late.capture.records) == len(datamodule.data_fetcher.capture.records) == 12


def test_sanity_checks_are_marked():
    datamodule = datafetch.wrap(Data(), BaseDataFetcher(enabled=True))
    trainer(max_epochs=1).fit(Model(), datamodule)
    marks = [record.sanity for record in outputs(datamodule.data_fetcher.capture, "collate", split="val")]
    assert marks == [True, True, False, False, False]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "broken",
    [
        "recording.snapshots.summarise",
        "recording.worker_state.owned_generators",
        "integrations.torch.iteration.facts_of",
        "recording.recorder.BatchLog",
        "recording.loading.opened_images",
        "records.store.Store.add",
    ],
)
@pytest.mark.parametrize("action", ["always", "error"])
def test_a_fault_of_ours_warns_once_and_the_run_goes_on(monkeypatch, caplog, broken, workers, action):
    loader = datafetch.wrap(DataLoader(Numbers(12, noisy()), 2, num_workers=workers))
    monkeypatch.setattr(f"datafetch.{broken}", lambda *args, **kwargs: 1 / 0)
    with warnings.catch_warnings(record=True) as caught, loader.data_fetcher.enable():
        warnings.simplefilter(action, RuntimeWarning)
        assert [index for _ in range(2) for batch in loader for index in batch[1].tolist()] == [*range(12)] * 2
    said = [str(warning.message) for warning in caught] + caplog.messages
    assert sum("stopped recording" in message for message in said) == 1
    assert "ZeroDivisionError" in loader.data_fetcher.capture.notes[0]
