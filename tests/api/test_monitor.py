import copy
import csv
import pickle

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from datafetch.session.callbacks import LOOP_HOOKS
from tests.integrations.test_lightning import DEVICE, HookedData, HookedModel
from tests.support import Items, Numbers, Stream, generator_states, noisy, ops_of, outputs, same, seed
from tests.training import Data, Loaders, Model, Steps, module_of, trainer


def listener(events):
    return {name: lambda event: events.append(event) for name in LOOP_HOOKS}


def compared(run):
    results, monitor = [], datafetch.DataMonitor("values")
    for callbacks in ([], [monitor]):
        seed()
        model = run(callbacks)
        results.append((dict(model.state_dict()), model.seen, generator_states(), sorted(vars(model))))
    assert same(*results)
    assert same([record.value for record in outputs(monitor.capture, DEVICE)], model.seen)
    assert not monitor.data_fetcher.enabled
    return monitor.capture


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("where", ["datamodule", "model", "arguments"])
def test_wherever_the_loaders_are_defined(namespace, where, capsys):
    package = pytest.importorskip(namespace)

    class Scheduled(Steps, package.LightningModule):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [
                torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, self.trainer.estimated_stepping_batches)
            ]

    class Owns(Scheduled):
        batch_size, options, data = 4, {"num_workers": 1}, property(lambda self: Numbers(12, noisy()))
        train_dataloader, val_dataloader = Loaders.train_dataloader, Loaders.val_dataloader
        test_dataloader = predict_dataloader = val_dataloader

    def run(callbacks):
        model, runner = Owns() if where == "model" else Scheduled(), trainer(package, callbacks=callbacks)
        data = (
            {"datamodule": type("Data", (Loaders, package.LightningDataModule), {})()} if where == "datamodule" else {}
        )
        loaders = [Owns.val_dataloader(Owns())] if where == "arguments" else []
        runner.fit(model, *loaders, **data)
        for function in (runner.validate, runner.test, runner.predict):
            function(model, *loaders, **data)
        return model

    capture = compared(run)
    assert len(capture.select(split="train", op="Noise").records) == 24
    assert {record.split for record in capture.select(op="Noise").records} == {"train", "val", "test", "predict"}
    assert capsys.readouterr().out.count("self time") == 4


def declared():
    class Shift(datafetch.InputTransform):
        def per_batch_transform_on_device(self):
            return datafetch.ApplyToKeys("input", torch.neg)

    return datafetch.DataModule(datafetch.DatasetInput("train", Numbers()), transform=Shift(), batch_size=4)


@pytest.mark.parametrize(
    ("data", "model", "op"),
    [
        (HookedData, Model, "Tanh"),
        (Data, HookedModel, "Tanh"),
        (lambda: datafetch.wrap(HookedData()), Model, "Tanh"),
        (declared, Model, "neg"),
    ],
)
def test_on_device_ops_are_seen_once(data, model, op):
    def run(callbacks):
        trainer(callbacks=callbacks, max_epochs=1).fit(fitted := model(), data())
        return fitted

    assert sum(name.startswith(op) for name in ops_of(compared(run), split="train", stage=DEVICE)) == 3


def test_the_model_can_be_copied_in_mid_run_and_the_monitor_pickled():
    class Copies(pl.Callback):
        def on_train_epoch_end(self, runner, model):
            assert b"datafetch" not in pickle.dumps(model)
            assert copy.deepcopy(model)._on_before_batch_transfer(3) == 3
            assert pickle.loads(pickle.dumps(monitor)).capture.records

    monitor = datafetch.DataMonitor()
    trainer(callbacks=[monitor, Copies()], max_epochs=1).fit(Model(), Data())


@pytest.mark.parametrize("kind", ["csv", "tensorboard"])
def test_it_logs_the_wait_and_the_top_ops(tmp_path, kind):
    if kind == "tensorboard":
        reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = (pl.loggers.CSVLogger if kind == "csv" else pl.loggers.TensorBoardLogger)(tmp_path)
    runner = trainer(callbacks=[datafetch.DataMonitor()], logger=logger, log_every_n_steps=2)
    runner.fit(Model(), Data(2))
    if kind == "csv":
        with open(f"{logger.log_dir}/metrics.csv") as file:
            rows = list(csv.DictReader(file))
        names, waits = list(rows[0]), [float(row["data/wait_share"]) for row in rows if row["data/wait_share"]]
    else:
        events = reading.EventAccumulator(logger.log_dir).Reload()
        names, waits = events.Tags()["scalars"], [one.value for one in events.Scalars("data/wait_share")]
    assert len(waits) == 6
    assert all(0 < wait < 1 for wait in waits)
    assert sum(name.startswith("data/share/") for name in names) >= 3
    assert not runner.callback_metrics


def rows(spoilt):
    items = [torch.rand(2) + 1 for _ in range(120)]
    items[101] = items[101] * spoilt
    return [{"input": item, "path": f"rows/{at}.npy"} for at, item in enumerate(items)]


def test_a_batch_that_is_not_finite_warns_before_its_step(recwarn, capsys):
    class Notices(Model):
        def training_step(self, batch, batch_idx):
            self.warned = [str(one.message) for one in recwarn if "not finite" in str(one.message)]
            assert bool(self.warned) == (batch_idx >= 25)
            return super().training_step(batch, batch_idx)

    model = Notices()
    trainer(callbacks=[datafetch.DataMonitor()], max_epochs=1).fit(model, DataLoader(rows(torch.nan), 4, num_workers=2))
    (message,) = model.warned
    assert "#101 rows/101.npy" in message
    assert "non-finite" in capsys.readouterr().out


def test_nan_that_a_hook_removes_draws_no_warning(recwarn):
    module, monitor = module_of(train=DataLoader(rows(torch.nan), 4, shuffle=True)), datafetch.DataMonitor()
    module.on_after_batch_transfer = lambda batch, _: {"input": batch["input"].nan_to_num(1.5)}
    trainer(callbacks=[monitor], max_epochs=1).fit(Model(), module)
    assert not [one for one in recwarn if "not finite" in str(one.message)]
    assert not monitor.capture.check()


@pytest.mark.parametrize("stream", [False, True])
def test_a_spike_names_its_batch_even_past_the_budget(stream):
    monitor = datafetch.DataMonitor(budget="40kB")
    data = datafetch.IterableInput("train", rows(300)) if stream else rows(300)
    trainer(callbacks=[monitor], max_epochs=1, gradient_clip_val=1).fit(Model(), DataLoader(data, 4))
    (finding,) = monitor.capture.check()
    assert (finding.code, finding.indices) == ("loss-spike", [100, 101, 102, 103])
    assert "rows/101.npy" in finding.sources


def test_a_spike_in_an_unrecorded_batch_is_still_reported():
    monitor = datafetch.DataMonitor(every=10)
    trainer(callbacks=[monitor], max_epochs=1, gradient_clip_val=1).fit(Model(), DataLoader(rows(300), 4))
    (finding,) = monitor.capture.check()
    assert (finding.code, finding.indices, "batch 25" in finding.message) == ("loss-spike", [], True)


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
def test_events_and_the_report_however_the_run_ends(ending, capsys):
    class Ends(Model):
        def on_epoch_start(self, *args):
            raise AssertionError("Lightning would not have called this")

        def training_step(self, batch, batch_idx):
            if ending and batch_idx == 1:
                raise ending
            return super().training_step(batch, batch_idx)

    events = []
    monitor, model = datafetch.DataMonitor(callbacks=[listener(events)]), Ends()
    runner, loader = trainer(callbacks=[monitor], max_epochs=1), DataLoader(Stream(4), 2)
    if ending:
        with pytest.raises((ending, SystemExit)):
            runner.fit(model, loader)
    else:
        runner.fit(model, loader)
    step = ["on_train_step_start", "before_backward_pass", "on_train_step_end"]
    last = {None: [*step[1:], "on_epoch_end"], ValueError: [], KeyboardInterrupt: ["on_keyboard_interrupt"]}[ending]
    assert [event.name for event in events] == ["on_epoch_start", *step, step[0], *last]
    assert events[2].loss.requires_grad
    assert capsys.readouterr().out.count("Judged:") == 1
    assert "_call_batch_hook" not in vars(model)


class Listens(torch.nn.Linear):
    def before_backward_pass(self, event):
        self.losses.append(event.loss.item())


def plain_loop(loader, model, criterion, optimizer):
    for batch in loader:
        optimizer.zero_grad()
        criterion(model(batch["input"]), torch.zeros(len(batch["input"]), 1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


def test_watch_reaches_the_module_inside_ddp(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        seed()
        model, loader, criterion = Listens(2, 1), datafetch.wrap(DataLoader(Items(rows(300)), 4)), torch.nn.MSELoss()
        model.losses, optimizer = [], torch.optim.SGD(model.parameters(), 1e-3)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        with loader.data_fetcher.watch(parallel, criterion, optimizer) as fetcher:
            plain_loop(loader, parallel, criterion, optimizer)
    finally:
        torch.distributed.destroy_process_group()
    assert len(model.losses) == 30
    assert [(one.code, one.indices) for one in fetcher.capture.check()] == [("loss-spike", [100, 101, 102, 103])]


@pytest.mark.parametrize("criterion", [torch.nn.MSELoss(), torch.nn.functional.mse_loss])
@pytest.mark.parametrize("accelerated", [False, True])
def test_watch_ties_each_loss_to_its_batch(criterion, accelerated, capsys):
    weights, events, backward = [], [], torch.autograd.backward
    for watched in (False, True):
        seed()
        model, loader = Listens(2, 1), DataLoader(Items(rows(300)), 4)
        model.losses, optimizer = [], torch.optim.SGD(model.parameters(), 1e-3)
        loader = datafetch.wrap(loader, callbacks=[listener(events)]) if watched else loader
        loader = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(loader) if accelerated else loader
        if watched:
            with datafetch.fetcher_of(loader).watch(torch.nn.DataParallel(model), criterion, optimizer) as fetcher:
                plain_loop(loader, model, criterion, optimizer)
        else:
            plain_loop(loader, model, criterion, optimizer)
        weights.append(dict(model.state_dict()))
    assert same(*weights)
    (finding,) = fetcher.capture.check()
    assert (finding.code, finding.indices) == ("loss-spike", [100, 101, 102, 103])
    step = ["on_train_step_start", "before_backward_pass", "on_train_step_end"]
    assert [event.name for event in events] == ["on_epoch_start", *step * 30, "on_epoch_end"]
    assert model.losses.index(max(model.losses)) == 25
    assert "loss-spike" in capsys.readouterr().out
    assert torch.autograd.backward is backward


def test_real_training_with_noisy_losses_has_no_spike():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    data = torch.utils.data.TensorDataset(
        torch.tensor(digits.data[:600] / 16).float(), torch.tensor(digits.target[:600])
    )
    model, criterion = (
        torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)),
        torch.nn.CrossEntropyLoss(),
    )
    loader, optimizer = datafetch.wrap(DataLoader(data, 16, shuffle=True)), torch.optim.Adam(model.parameters(), 1e-2)
    with loader.data_fetcher.watch(model, criterion, optimizer):
        for _ in range(12):
            for inputs, labels in loader:
                optimizer.zero_grad()
                criterion(model(inputs), labels).backward()
                optimizer.step()
    findings = loader.data_fetcher.capture.check()
    assert (list(findings), "loss-spike" in findings.skipped) == ([], False)


def test_watch_passes_ctrl_c_on(capsys):
    events = []
    loader = datafetch.wrap(DataLoader(range(4)), callbacks=[listener(events)])

    def loop():
        for _ in loader:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), loader.data_fetcher.watch():
        loop()
    assert events[-1].name == "on_keyboard_interrupt"
    assert "No findings" in capsys.readouterr().out
