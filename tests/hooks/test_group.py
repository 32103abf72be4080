import lightning.pytorch as pl
import pytest
from torch.utils.data import DataLoader

import datafetch
from datafetch.api.everywhere import everywhere
from datafetch.session.callbacks import PHASES
from datafetch.training.run import TrainingRun
from tests.support import Numbers, noisy, outputs
from tests.training import Data, Model, trainer


@pytest.fixture
def events():
    group, seen = datafetch.CallbackGroup.get_instance(), []
    names = [f"on_{phase}_{edge}" for phase in PHASES for edge in ("start", "end")]
    callback = {name: lambda event: seen.append(event.name[3:]) for name in names}
    group.register(callback)
    group.register(callback)
    yield seen
    group.unregister(callback)


def paired(*phases):
    return [f"{phase}_{edge}" for phase in phases for edge in ("start", "end")]


def test_its_callbacks_join_a_wrapped_source(events):
    trainer(max_epochs=1, limit_val_batches=0).fit(Model(), datafetch.wrap(Data(num_workers=1)))
    assert events == paired("setup", "loader_init", "worker_init", "first_batch")


def test_hooked_classes_emit_once_each_and_are_restored(events):
    before = [dict(vars(cls)) for cls in (DataLoader, pl.LightningDataModule, pl.Trainer, Data)]
    fetcher = datafetch.BaseDataFetcher(enabled=True)
    with TrainingRun(fetcher, None) as training, everywhere(fetcher, training):

        class Parent(pl.LightningDataModule):
            def __init__(self):
                super().__init__()

            def setup(self, stage):
                super().setup(stage)

        class Child(Parent):
            def __init__(self):
                super().__init__()

            def prepare_data(self):
                super().prepare_data()

            def setup(self, stage):
                super().setup(stage)

            def train_dataloader(self):
                return DataLoader(Numbers(8, noisy()), 4, num_workers=1)

        trainer(max_epochs=1).fit(Model(), Child())
    assert events == paired("init", "prepare_data", "setup", "loader_init", "worker_init", "first_batch")
    assert len(outputs(fetcher.capture, "per_batch_transform_on_device")) == 2
    assert {"starting workers", "first batch"} <= fetcher.capture.profile().startup.keys()
    assert [dict(vars(cls)) for cls in (DataLoader, pl.LightningDataModule, pl.Trainer, Data)] == before
    assert not hasattr(Child.setup, "__wrapped__")


def test_a_trainer_gets_its_lightning_callbacks_once():
    group, callback, runner = datafetch.CallbackGroup.get_instance(), datafetch.FlashCallback(), trainer()
    group.register(callback)
    try:
        group.attach(runner)
        group.attach(runner)
    finally:
        group.unregister(callback)
    assert runner.callbacks.count(callback) == 1
