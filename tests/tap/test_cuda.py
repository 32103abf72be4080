import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from tests.support import Numbers, noisy, outputs, same, seed
from tests.training import Data, Model, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_still_pinned(workers):
    loader = datafetch.wrap(DataLoader(Numbers(8, noisy()), 2, num_workers=workers, pin_memory=True))
    with loader.data_fetcher.enable():
        assert all(batch[0].is_pinned() for batch in loader)
    assert len(outputs(loader.data_fetcher.capture, "collate")) == 4


def test_device_records_are_held_on_the_host_and_change_no_weight():
    def fit(wrap):
        seed()
        model, datamodule = Model(), wrap(Data())
        trainer(accelerator="cuda", devices=1).fit(model, datamodule)
        return model, datamodule

    bare, _ = fit(lambda datamodule: datamodule)
    model, datamodule = fit(lambda datamodule: datafetch.wrap(datamodule, datafetch.BaseDataFetcher(enabled=True)))
    assert same(dict(model.state_dict()), dict(bare.state_dict()))
    record = outputs(datamodule.data_fetcher.capture, "per_batch_transform_on_device")[0]
    assert record.summary.fields[0].device == "cuda:0"
    assert record.value[0].device.type == "cpu"


def test_declared_modules_move_to_the_gpu():
    class Learned(datafetch.InputTransform):
        def per_batch_transform_on_device(self):
            return datafetch.ApplyToKeys("input", torch.nn.Linear(2, 2))

    model = Model()
    datamodule = datafetch.DataModule(datafetch.DatasetInput("train", Numbers()), transform=Learned(), batch_size=4)
    trainer(accelerator="cuda", devices=1).fit(model, datamodule)
    assert model.seen[0]["input"].is_cuda
