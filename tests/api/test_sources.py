"""Sources by split, and splits that give nothing."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from tests.support import Items, Numbers, outputs, same


def rows(start, stop):
    return Items([torch.arange(4.0) + at for at in range(start, stop)])


@pytest.mark.parametrize("name", ["val", "valid", "validation", "eval", "dev"])
def test_a_dict_of_sources_is_checked_across_its_splits(name):
    source = {name: rows(30, 40), "train": DataLoader(rows(0, 32), 4, shuffle=True)}
    capture = datafetch.scan(source)
    assert [one.code for one in capture.check().alarms] == ["split-leak"]
    again = datafetch.replay(source, capture, 3, split=name)
    assert same(outputs(again, "load_sample")[0].value, rows(30, 40)[3])


def test_a_dataset_dict_may_have_several_sets_for_a_split_and_others():
    datasets = pytest.importorskip("datasets")
    names = ("train", "validation_matched", "validation_mismatched", "unsupervised")
    source = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": [name]}) for name in names})
    capture = datafetch.peek(source)
    seen = [(one.split, one.loader, one.value["text"]) for one in outputs(capture, "load_sample")]
    assert seen == [("train", 0, names[0]), ("val", 0, names[1]), ("val", 1, names[2])]
    assert "'unsupervised' was left out" in capture.notes[0]


def test_a_models_transfer_hooks_run_for_each_split_of_a_dict():
    class Model(lightning.LightningModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch + self.training

    capture = datafetch.peek({"train": DataLoader([0, 0]), "test": DataLoader([0, 0])}, model=Model())
    assert [one.value.item() for one in outputs(capture, "per_batch_transform_on_device")] == [1, 0]


@pytest.mark.parametrize(
    ("source", "options", "error", "match"),
    [
        ({"trian": Numbers()}, {}, ValueError, "Did you mean 'train'"),
        ({}, {}, ValueError, "no source under train"),
        ({"train": "photos/"}, {}, TypeError, "but got a str"),
        ({"train": Numbers()}, {"split": "test"}, ValueError, "has no test split"),
    ],
)
def test_a_bad_dict_is_named(source, options, error, match):
    with pytest.raises(error, match=match):
        datafetch.peek(source, **options)


class Partial(lightning.LightningDataModule):
    size = 8

    def setup(self, stage):
        if stage == "predict":
            raise OSError("no files to predict")

    def train_dataloader(self):
        return DataLoader(Numbers(self.size), 4)

    def val_dataloader(self):
        return DataLoader([])

    def test_dataloader(self):
        return DataLoader([], shuffle=True)

    predict_dataloader = train_dataloader


@pytest.mark.parametrize("look", [datafetch.peek, datafetch.scan])
def test_a_split_without_data_is_a_note_as_long_as_another_has_some(look):
    source = Partial()
    notes = " ".join(look(source).notes)
    assert "The val split gave no batch" in notes
    assert "The test split was left out" in notes
    assert "The predict split was left out, as it could not be set up: OSError: no files to predict" in notes
    with pytest.raises(OSError, match="no files"):
        look(source, "predict")
    source.size = 0
    with pytest.raises(ValueError, match="num_samples"):
        look(source)
