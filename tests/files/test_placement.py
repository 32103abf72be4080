"""Which file a run writes: after a resume, a failed restart, another run's checkpoint, or joining a group."""

from contextlib import contextmanager, nullcontext
from pathlib import Path

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from datafetch.records.launch import launched_as
from tests.training import trainer


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Marked(lightning.LightningModule):
    """Its loss says which run it is. All runs begin with the same weights."""

    def __init__(self, mark, fails_in=None):
        super().__init__()
        self.weight, self.mark, self.fails_in = torch.nn.Parameter(torch.zeros(())), mark, fails_in

    def setup(self, stage):
        self.reach("setup")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01 * self.mark)

    def on_fit_start(self):
        self.reach("on_fit_start")

    def training_step(self, batch):
        self.reach(self.global_step)
        return self.weight - self.weight.detach() + self.mark

    def reach(self, place):
        if place == self.fails_in:
            raise OSError("not mounted")


def fit(model, epochs, resume=None, *, to="run.db", saves_in=None, monitor=None):
    callbacks = [monitor or datafetch.DataMonitor("auto", to=to)]
    if saves_in:
        callbacks.append(lightning.pytorch.callbacks.ModelCheckpoint(saves_in, "{epoch}", save_top_k=-1))
    made = trainer(callbacks=callbacks, max_epochs=epochs, enable_checkpointing=bool(saves_in))
    with nullcontext() if model.fails_in is None else pytest.raises(OSError, match="mounted"):
        made.fit(model, DataLoader(torch.arange(2.0)), ckpt_path=resume)
    return made


def losses():
    return {path.name: [one.loss for one in datafetch.load(path).steps] for path in Path().glob("run*.db")}


def test_only_a_checkpoint_of_the_run_in_the_file_goes_on_in_it():
    fit(Marked(1), 1, to="other.db", saves_in="other")
    fit(Marked(2), 3, saves_in="own")
    fit(Marked(3), 2, "other/epoch=0.ckpt")
    assert losses() == {"run.1.db": [2] * 6, "run.db": [3, 3]}
    fit(Marked(4), 4, "own/epoch=1.ckpt")
    assert losses() == {"run.db": [2] * 4 + [4] * 4, "run.2.db": [3, 3]}


@pytest.mark.parametrize("fails_in", ["setup", "on_fit_start", 2])
def test_a_restart_that_fails_early_splits_nothing(fails_in):
    fit(Marked(1), 1).save_checkpoint("last.ckpt")
    fit(Marked(2, fails_in), 2, "last.ckpt")
    assert losses()["run.db"][:2] == [1, 1]
    fit(Marked(3), 2, "last.ckpt")
    assert losses() == {"run.db": [1, 1, 3, 3]}


def test_a_restart_that_looks_at_a_batch_first_finds_its_journal_again():
    fit(Marked(1), 2, saves_in="own")
    monitor = datafetch.DataMonitor("auto")
    with monitor.data_fetcher.enable("auto", to="run.db"):
        next(iter(datafetch.wrap(DataLoader(range(2)), data_fetcher=monitor.data_fetcher)))
        fit(Marked(2), 3, "own/epoch=0.ckpt", monitor=monitor)
    assert losses()["run.db"] == [one.loss for one in monitor.capture.steps] == [1, 1, 2, 2, 2, 2]


def test_each_fold_of_one_monitor_keeps_its_journal_and_a_longer_fit_goes_on():
    monitor = datafetch.DataMonitor("auto", to="run.db")
    fit(Marked(1), 2, monitor=monitor)
    made = fit(model := Marked(2), 1, monitor=monitor)
    made.fit_loop.max_epochs = 2
    made.fit(model, DataLoader(torch.arange(2.0)))
    assert losses() == {"run.1.db": [1] * 4, "run.db": [2] * 4}


@contextmanager
def in_group(rank):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("names", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"), ("NO", "LAUNCHER")])
def test_a_rank_that_reads_a_batch_before_it_joins_keeps_its_journal(monkeypatch, names):
    for rank in range(2):
        for name, number in zip(names, (rank, 2), strict=True):
            monkeypatch.setenv(name, str(number))
        loader = datafetch.wrap(DataLoader(range(4), sampler=range(rank, 4, 2)))
        with loader.data_fetcher.enable("auto", to="run.db"):
            next(iter(loader))
            with in_group(rank):
                list(loader)
    steps = datafetch.load("run.db").steps
    assert [(one.rank, *one.indices) for one in steps if one.epoch == 1] == [(0, 0), (1, 1), (0, 2), (1, 3)]
    assert [one.rank for one in steps if one.epoch == 0] == ([0] if "NO" in names else [0, 1])


def test_the_script_of_a_slurm_job_is_no_rank_of_its_tasks(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert launched_as() == (0, 1)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert launched_as() == (0, 4)


def test_tasks_that_never_join_a_group_need_not_share_their_samples_out(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        loader = datafetch.wrap(DataLoader(torch.rand(64 + 32 * rank, 2), 8, shuffle=True))
        with loader.data_fetcher.enable("stats", to="run.db"):
            list(loader)
    assert not datafetch.load("run.db").check().alarms
