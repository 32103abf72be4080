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


def test_on_device_ops_are_timed_by_events_and_light_never_waits():
    def spin(batch):
        torch.cuda._sleep(10**7)
        return batch

    class Spins(datafetch.InputTransform):
        def per_batch_transform_on_device(self):
            return spin

    class Strict(Model):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            batch = super().transfer_batch_to_device(batch, device, dataloader_idx)
            torch.cuda.set_sync_debug_mode("error")
            return batch

        def training_step(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("default")
            return super().training_step(batch, batch_idx)

    monitor = datafetch.DataMonitor()
    datamodule = datafetch.DataModule(datafetch.DatasetInput("train", Numbers()), transform=Spins(), batch_size=4)
    try:
        trainer(accelerator="cuda", devices=1, callbacks=[monitor]).fit(Strict(), datamodule)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    records = monitor.capture.select(op="spin").records
    assert len(records) == 6
    assert all(record._position in record._log.on_device for record in records)
    assert not monitor.capture.notes
