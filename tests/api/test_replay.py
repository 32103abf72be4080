import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info, random_split

import datafetch
from tests.analysis import cases
from tests.integrations.test_lightning import HookedData
from tests.integrations.test_proof import set_offset
from tests.support import Items, Numbers, Stream, generator_states, noisy, ops_of, outputs, same
from tests.training import Data, Model, trainer


def run(loader, level="light", **options):
    wrapped = datafetch.wrap(loader)
    with wrapped.data_fetcher.enable(level, **options):
        return [list(wrapped) for _ in range(2)], wrapped.data_fetcher.capture


def final(capture):
    (record,) = outputs(capture, "per_sample_transform")
    return record.value


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True, "worker_init_fn": set_offset}],
)
def test_what_the_model_saw_comes_back_from_light(options):
    loader = DataLoader(Numbers(12, noisy()), 3, shuffle=True, **options)
    epochs, capture = run(loader)
    before = generator_states(), loader.dataset.transform.steps[0].rng.bit_generator.state
    for epoch, batch, at in [(0, 0, 0), (0, 3, 2), (1, 2, 1), (1, 1, 2)]:
        values, indices = epochs[epoch][batch]
        again = datafetch.replay(loader, capture, indices[at].item(), epoch=epoch)
        assert same(final(again)[0], values[at])
        assert same(outputs(again, "collate")[0].value, epochs[epoch][batch])
        assert len(ops_of(again)) == 3
        assert {(record.epoch, record.batch) for record in again.records} == {(epoch, batch)}
    assert (generator_states(), loader.dataset.transform.steps[0].rng.bit_generator.state) == before


def test_ops_that_use_the_workers_seed():
    loader = DataLoader(
        Items(range(8), lambda at: np.random.default_rng(get_worker_info().seed + at).random(2)), 2, num_workers=2
    )
    epochs, capture = run(loader)
    assert final(datafetch.replay(loader, capture, 7, epoch=1)).tolist() == epochs[1][3][1].tolist()


def test_albumentations_and_monai():
    for build, key in (
        (cases.order.albumentations_is_copied_to_workers, "image"),
        (cases.targets.monai_forgets_a_key, "image"),
    ):
        loader = build(False).train_dataloader()
        epochs, capture = run(loader)
        index = outputs(capture, "load_sample", epoch=1, batch=3)[5].index
        assert np.array_equal(final(datafetch.replay(loader, capture, index, epoch=1))[key], epochs[1][3][key][5])


class Shuffled(IterableDataset):
    def __init__(self):
        self.transform = noisy()

    def __iter__(self):
        return map(self.transform, torch.rand(6, 2))


@pytest.mark.parametrize("dataset", [Shuffled(), Stream(12, noisy())])
def test_streams_are_read_again_from_their_start(dataset):
    loader = DataLoader(dataset, 2, num_workers=2)
    epochs, capture = run(loader)
    with pytest.raises(ValueError, match=r"came 2 times in that epoch\. Say which: batch=4"):
        datafetch.replay(loader, capture, 5, epoch=1)
    assert same(outputs(datafetch.replay(loader, capture, 5, epoch=1, batch=5), "collate")[0].value, epochs[1][5])


def test_on_device_draws_after_a_real_fit():
    datamodule, model = datafetch.wrap(HookedData()), Model()
    with datamodule.data_fetcher.enable("light"):
        trainer(limit_val_batches=0).fit(model, datamodule)
    again = datafetch.replay(datamodule, datamodule.data_fetcher.capture, model.seen[4][1][2].item(), epoch=1)
    assert same(outputs(again, "per_batch_transform_on_device")[0].value, model.seen[4])


def test_setup_does_not_split_the_data_anew():
    class Splits(Data):
        def setup(self, stage):
            self.data = random_split(Numbers(24, noisy()), [12, 12])[0]

    datamodule = datafetch.wrap(Splits())
    with datamodule.data_fetcher.enable("stats"):
        trainer().fit(Model(), datamodule)
    again = datafetch.replay(datamodule, datamodule.data_fetcher.capture, 3, split="val")
    assert final(again)[1] == datamodule.data.indices[3]


def test_a_failed_sample_replays_to_its_error():
    module = cases.order.some_texts_are_missing(True)
    again = datafetch.replay(module, datafetch.scan(module), 30)
    assert "AttributeError" in again.select(op="encode").records[0].error


@pytest.mark.parametrize("level", ["light", "stats"])
def test_it_says_when_a_sample_cannot_be_reproduced(level):
    def fresh(value):
        return value + np.random.default_rng().random()

    loader = DataLoader(Numbers(4, fresh), 2)
    with pytest.raises(ValueError, match="cannot be reproduced.*" + ("first at fresh" if level == "stats" else "")):
        datafetch.replay(loader, run(loader, level)[1], 1)


def test_a_faulty_batch_can_be_replayed_after_the_budget_is_spent():
    loader = DataLoader(Items(list(torch.arange(600.0)[:, None]), lambda at: torch.rand(2) / (at - 590)), 4)
    epochs, capture = run(loader, budget="100kB")
    assert same(final(datafetch.replay(loader, capture, 590, epoch=1)), epochs[1][147][2])
    with pytest.raises(ValueError, match="the budget dropped it"):
        datafetch.replay(loader, capture, 500)


class OnDevice(torch.Tensor):
    is_cpu = False


def verdict(loader, level, **which):
    """What a replay in the second epoch says of itself. Level `auto` has no records of step 70."""
    return datafetch.replay(loader, run(loader, level)[1], **which).notes[0]


def stacked_as(convert):
    return lambda samples: convert(torch.stack(samples))


@pytest.mark.parametrize(
    ("size", "collate", "unknown"),
    [
        (4, None, None),
        (9000, None, "the output"),
        (4, stacked_as(lambda batch: batch.as_subclass(OnDevice)), "the output"),
        (4, stacked_as(lambda batch: {"x": batch, "raw": bytearray(b"a"), "nothing": None}), "raw"),
        (4, stacked_as(lambda batch: {"x": batch, "sparse": batch.to_sparse()}), "sparse"),
    ],
)
def test_a_step_is_called_reproduced_only_if_all_of_its_numbers_were_compared(size, collate, unknown):
    note = verdict(DataLoader(Items([size] * 80, torch.rand), 2, collate_fn=collate), "auto", step=70)
    assert ("Step 70 was reproduced" in note) == (unknown is None)
    assert unknown is None or note.endswith(f"may differ: {unknown} in per_batch_transform.")


def test_a_step_that_was_recorded_in_detail_is_compared_in_full():
    assert "Step 0 was reproduced" in verdict(DataLoader(Items([9000] * 4, torch.rand), 2), "auto", step=0)


@pytest.mark.parametrize(
    ("level", "size", "collate", "unknown"),
    [
        ("light", 4, None, None),
        ("light", 500, None, "per_sample_transform"),
        ("light", 4, torch.stack, "collate"),
        ("stats", 500, torch.stack, None),
    ],
)
def test_a_sample_is_called_reproduced_only_if_all_of_its_numbers_were_compared(level, size, collate, unknown):
    note = verdict(DataLoader(Items([size] * 4, torch.rand), 2, collate_fn=collate), level, index=1)
    assert ("was reproduced" in note) == (unknown is None)
    assert unknown is None or f"may differ: the output in {unknown}" in note


@pytest.mark.parametrize("owner", [None, "datamodule", "model"])
def test_a_replay_does_not_vouch_for_a_hook_that_it_did_not_compare(owner):
    class Long(Data):
        def train_dataloader(self):
            return DataLoader(Numbers(80), 1)

    class Hooked:
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch

    datamodule = datafetch.wrap(type("Module", (Hooked, Long), {})() if owner == "datamodule" else Long())
    model = type("Net", (Hooked, Model), {})() if owner == "model" else Model()
    with datamodule.data_fetcher.enable("auto"):
        trainer(limit_val_batches=0, max_epochs=1).fit(model, datamodule)
    notes = " ".join(datafetch.replay(datamodule, datamodule.data_fetcher.capture, step=70).notes)
    assert ("was reproduced" in notes) == (owner is None)
    assert ("in per_batch_transform_on_device" in notes) == (owner == "datamodule")
    assert ("pass model=" in notes) == (owner == "model")


class Epochs(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(16, generator=torch.Generator().manual_seed(self.epoch)))


@pytest.mark.parametrize("tells", [True, False])
def test_a_stream_is_told_the_epoch_if_the_loop_told_it(tells):
    loader, batches = datafetch.wrap(DataLoader(Epochs(), 4)), []
    with loader.data_fetcher.enable("auto"):
        for epoch in range(3):
            loader.dataset.set_epoch(epoch * tells)
            batches += loader
    again = datafetch.replay(loader, loader.data_fetcher.capture, step=5)
    assert same(outputs(again, "collate")[0].value, batches[5])
    assert loader.dataset.epoch == 2 * tells
