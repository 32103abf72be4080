"""The monitor's batches, epochs, steps and losses are the Trainer's own."""

import csv
import itertools

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import datafetch
from tests.hooks.test_plain_loop import as_it_comes, changed, copied, in_a_thread
from tests.support import Numbers, Stream, noisy
from tests.training import BAD_BATCH, Costs, Model, Paying, module_of, spikes, trainer

BAD_INDICES = list(range(4 * BAD_BATCH, 4 * BAD_BATCH + 4))


def fit(model, loader, *callbacks, resume=None, **options):
    monitor = datafetch.DataMonitor("light")
    trainer(callbacks=[monitor, *callbacks], **{"max_epochs": 1, **options}).fit(model, loader, ckpt_path=resume)
    return monitor.capture


def assert_the_bad_batch_is_blamed(capture):
    (spike,) = spikes(capture)
    assert spike.indices == BAD_INDICES
    assert "went to 101," in spike.message


@pytest.mark.parametrize("prepare", [as_it_comes, copied, changed])
def test_a_loader_that_runs_in_a_thread(prepare):
    class Threaded(DataLoader):
        def batches(self):
            yield from prepare(super().__iter__())

        def __iter__(self):
            return in_a_thread(self.batches())

    assert_the_bad_batch_is_blamed(fit(Paying(), Threaded(Costs(), 4)))


def test_a_loader_that_repeats_and_drops_batches():
    class Uneven(DataLoader):
        def __iter__(self):
            for at, batch in enumerate(super().__iter__()):
                yield from [batch] * {3: 2, 5: 0, 6: 0, 11: 2}.get(at, 1)

    assert_the_bad_batch_is_blamed(fit(Paying(), Uneven(Costs(), 4)))


def test_a_batch_that_is_none_is_a_skipped_step():
    class Skipping(DataLoader):
        def __iter__(self):
            return (batch and [batch[0] + 1, batch[1] + 1e-3] for batch in super().__iter__())

    calls = itertools.count()
    loader = Skipping(Costs(), 4, collate_fn=lambda samples: None if next(calls) == 7 else default_collate(samples))
    assert_the_bad_batch_is_blamed(fit(Paying(), loader))


def test_a_change_of_accumulation_changes_no_loss():
    capture = fit(
        Paying(), DataLoader(Costs(), 4), pl.callbacks.GradientAccumulationScheduler({0: 8, 1: 1}), max_epochs=2
    )
    found = capture._selection.store.run.spikes
    assert [(spike.origin.batch, round(spike.loss)) for spike in found] == [(BAD_BATCH, 101)] * 2


def test_manual_optimization_with_a_scaler_and_accumulation():
    class Manual(Paying):
        def training_step(self, batch, batch_idx):
            self.manual_backward(scaler.scale(self(batch) / 3))
            if batch_idx % 3 == 2:
                self.optimizers().step()

    model, scaler = Manual(), torch.amp.GradScaler("cpu")
    model.automatic_optimization = False
    assert_the_bad_batch_is_blamed(fit(model, DataLoader(Costs(), 4)))


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_step_that_takes_the_iterator(looks_ahead):
    class Pulling(Paying):
        def training_step(self, dataloader_iter):
            while len(self.seen) <= looks_ahead:
                self.seen.append(next(dataloader_iter)[0])
            return self(self.seen.pop(0))

    assert_the_bad_batch_is_blamed(fit(Pulling(), DataLoader(Costs(), 4)))


@pytest.mark.parametrize("accumulated", [1, 3])
def test_metrics_are_logged_at_the_steps_of_the_loss(tmp_path, accumulated):
    logger = pl.loggers.CSVLogger(tmp_path)
    options = {"logger": logger, "log_every_n_steps": 5, "accumulate_grad_batches": accumulated, "max_epochs": 2}
    fit(Paying(), DataLoader(Costs(), 4), **options)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    ours, theirs = ([int(row["step"]) for row in rows if row[name]] for name in ("data/wait_share", "loss"))
    assert ours == theirs == list(range(4, 60 // accumulated, 5))


@pytest.mark.filterwarnings("ignore:You're resuming")
@pytest.mark.parametrize("saved_at", [4, 6, 8, "epoch"])
@pytest.mark.parametrize("dataset", [Numbers, Stream])
def test_numbers_and_replay_after_a_resume(tmp_path, dataset, saved_at):
    class Counting(Model):
        def training_step(self, batch, batch_idx):
            self.places.append((self.current_epoch, batch_idx))
            return super().training_step(batch, batch_idx)

    def model():
        made = Counting()
        made.places = []
        return made

    loader = DataLoader(dataset(12, noisy()), 2)
    when = {"every_n_epochs": 1} if saved_at == "epoch" else {"every_n_train_steps": saved_at}
    saving = pl.callbacks.ModelCheckpoint(tmp_path, filename="{step}", save_top_k=-1, **when)
    trainer(callbacks=[saving], enable_checkpointing=True).fit(model(), loader)
    path = tmp_path / f"step={6 if saved_at == 'epoch' else saved_at}.ckpt"
    capture = fit(resumed := model(), loader, resume=path, max_epochs=3, reload_dataloaders_every_n_epochs=2)
    assert sorted({(one.epoch, one.batch) for one in capture.records}) == resumed.places
    assert datafetch.replay(loader, capture, 3, epoch=resumed.places[0][0]).records


def test_the_shorter_of_two_loaders_keeps_the_trainers_numbers():
    capture = fit(Model(), {"long": DataLoader(Numbers(12), 2), "short": DataLoader(Numbers(4), 2)})
    assert {one.batch for one in capture.select(loader=1, stage="collate").records} == set(range(6))


def test_a_loader_after_a_wrapped_datamodule():
    monitor = datafetch.DataMonitor()
    runner = trainer(callbacks=[monitor], max_epochs=1)
    runner.fit(Paying(), datafetch.wrap(module_of(train=DataLoader(Costs(), 40))))
    runner.test(Paying(), DataLoader(Costs(), 40), verbose=False)
    assert {one.batch for one in monitor.capture.select(split="test").records} == {0, 1, 2}


def test_lightning_cli_takes_the_options():
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    words = ["--trainer.logger=false", "--trainer.callbacks+=datafetch.DataMonitor", "--trainer.callbacks.every=3"]
    words += ["--trainer.callbacks.budget=1MiB", "--trainer.callbacks.to=run.db"]
    made = LightningCLI(Paying, run=False, args=words, parser_kwargs={"exit_on_error": False})
    (monitor,) = (one for one in made.trainer.callbacks if isinstance(one, datafetch.DataMonitor))
    assert monitor._options == {
        "level": None,
        "every": 3,
        "budget": "1MiB",
        "to": "run.db",
        "lines": None,
        "stall": 60,
    }


def test_light_reads_no_tensor_of_the_model(monkeypatch):
    from torchmetrics import MeanMetric

    class Shift(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.by = torch.ones(1)

        def forward(self, batch):
            return batch

    class Measuring(Paying):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return self.shift(batch)

        def training_step(self, batch, batch_idx):
            self.mean.mean_value = self.mean.mean_value + 1
            return self(batch)

    model, read = Measuring(), []
    model.mean, model.shift = MeanMetric(), Shift()
    monkeypatch.setattr("datafetch.values.plain.numbers_of", lambda value: read.append(value) or value.numpy())
    for level, setting in (("light", "<Tensor 1>"), ("stats", [1.0])):
        monitor = datafetch.DataMonitor(level)
        trainer(callbacks=[monitor], max_epochs=1).fit(model, DataLoader(Costs(), 40))
        assert [one.settings["by"] for one in monitor.capture.select(op="Shift").records] == [setting] * 3
        assert bool(read) == (level == "stats")
