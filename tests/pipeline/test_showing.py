import pytest

from datafetch import BaseVisualization, DataModule, Input, RunningStage
from datafetch.records.stages import SPLITS


def datamodule(**options):
    return DataModule(*(Input(split, range(4)) for split in SPLITS), batch_size=4, **options)


class Draws(BaseVisualization):
    def __init__(self):
        super().__init__()
        self.calls = []

    def show_load_sample(self, samples, running_stage, limit_nb_samples=None, figsize=(6.4, 4.8)):
        self.calls.append((sorted(samples), running_stage, limit_nb_samples, figsize))

    def show_per_batch_transform_on_device(self, batches, running_stage, limit_nb_samples, figsize):
        self.calls.append([batch.shape for batch in batches])


@pytest.mark.parametrize(("split", "stage"), list(zip(SPLITS, ["train", "validate", "test", "predict"], strict=True)))
def test_hooks_get_their_stages_values(split, stage, capsys):
    module = datamodule(data_fetcher=Draws())
    getattr(module, f"show_{split}_batch")(
        ["load_sample", "per_batch_transform_on_device"], limit_nb_samples=2, figsize=(1, 2)
    )
    assert module.data_fetcher.calls == [([0, 1, 2, 3], RunningStage(stage), 2, (1, 2)), [(4,)]]
    assert module.data_fetcher.batches[split] == {}
    assert not module.data_fetcher.enabled
    assert not capsys.readouterr().out


def test_without_reset_the_records_stay():
    module = datamodule(data_fetcher=Draws())
    module.show_val_batch(reset=False)
    module.show_test_batch()
    assert module.data_fetcher.batches["val"]["load_sample"] == [0, 1, 2, 3]


@pytest.mark.parametrize("fetcher", [None, BaseVisualization(), Draws()])
def test_our_own_view_is_the_default(fetcher, capsys):
    datamodule(data_fetcher=fetcher).show_train_batch("collate")
    table = capsys.readouterr().out
    assert "collate" in table
    assert "load_sample" not in table


def test_an_unknown_stage():
    with pytest.raises(ValueError, match="Did you mean 'per_sample_transform'"):
        datamodule().show_train_batch("per_sample")
