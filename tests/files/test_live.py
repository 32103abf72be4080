"""Nothing that others do to a live file damages it or stalls its run."""

import copy
import multiprocessing
import os
import pickle
import sqlite3
import subprocess
import sys
from contextlib import closing

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from datafetch.files import live, reading
from tests.support import outputs, python


def batches_in(*paths):
    return len(outputs(datafetch.load(*paths), "collate"))


def counting(batches):
    return datafetch.wrap(DataLoader(range(batches)))


def record(path, batches):
    loader = counting(batches)
    with loader.data_fetcher.enable("light", to=path):
        list(loader)


def in_a_fork(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.filterwarnings("ignore:Another run is writing")
@pytest.mark.parametrize("run", [lambda function, *args: function(*args), in_a_fork], ids=["same process", "another"])
def test_a_second_job_writes_beside_the_first(tmp_path, run):
    loader = counting(10)
    with loader.data_fetcher.enable("light", to=tmp_path / "run.db"):
        for at, _ in enumerate(loader):
            if at == 2:
                run(record, tmp_path / "run.db", 3)
    assert {path.name: batches_in(path) for path in tmp_path.iterdir()} == {"run.db": 10, "run.1.db": 3}
    assert "Another run is writing" in datafetch.load(tmp_path / "run.1.db").notes[0]


def test_a_run_does_not_add_to_the_file_of_one_that_came_between(tmp_path):
    loader = counting(10)
    for _ in range(2):
        with loader.data_fetcher.enable("light", to=tmp_path / "run.db"):
            list(loader)
        record(tmp_path / "run.db", 3)
    assert sorted(map(batches_in, tmp_path.iterdir())) == [3, 3, 10, 10]


def test_save_leaves_a_live_file_alone(tmp_path):
    loader = counting(3)
    with loader.data_fetcher.enable("light", to=tmp_path / "run.db"):
        list(loader)
        with pytest.raises(FileExistsError, match="still writing"):
            loader.data_fetcher.capture.save(tmp_path / "run.db")
    assert batches_in(tmp_path / "run.db") == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_of_a_loader_writes_nothing(tmp_path, duplicate):
    loader = counting(5)
    with loader.data_fetcher.enable("light", to=tmp_path / "run.db"):
        list(duplicate(loader))
        for _ in loader:
            list(duplicate(loader))
    assert {path.name: batches_in(path) for path in tmp_path.iterdir()} == {"run.db": 5}


@pytest.mark.filterwarnings("ignore:Another run is writing")
def test_a_forked_process_neither_waits_for_the_writer_nor_damages_its_file(tmp_path):
    loader = counting(200)
    with loader.data_fetcher.enable("light", to=tmp_path / "run.db"):
        list(loader)
        in_a_fork(list, loader)
    assert {path.name: batches_in(path) for path in tmp_path.iterdir()} == {"run.db": 200, "run.1.db": 200}


@pytest.mark.filterwarnings("ignore:.*is not taking data")
@pytest.mark.parametrize("room", [1 << 28, 50_000])
def test_a_reader_that_never_lets_go_stalls_nothing(tmp_path, monkeypatch, room):
    """The reader is in the loop's own thread, so a loop that waited for it would never end."""
    monkeypatch.setattr(live, "_LEAST_ROOM", room)
    monkeypatch.setattr(live, "_SHARE_OF_BUDGET", 0)
    monkeypatch.setattr(live, "_WAIT_BRIEFLY", 60)
    path, loader = tmp_path / "run.db", counting(300)
    with closing(sqlite3.connect(path)) as reader, loader.data_fetcher.enable("light", to=path):
        for at, _ in enumerate(loader):
            if at == 0:
                reader.execute("BEGIN")
                reader.execute("SELECT count(*) FROM logs").fetchone()
    notes = " ".join(datafetch.load(path).notes)
    lacking = 300 - batches_in(path)
    assert bool(lacking) == (room == 50_000) == (f"lacks the records of {lacking} batches" in notes)
    assert "unfinished" not in notes
    assert os.listdir(tmp_path) == ["run.db"]


def test_loading_a_file_keeps_the_locks_that_this_process_has_on_it(tmp_path):
    record(path := tmp_path / "run.db", 1)
    steal = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN IMMEDIATE')"
    with closing(sqlite3.connect(path)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert batches_in(path) == 1
        datafetch.BaseDataFetcher().enable(to=path)
        assert b"database is locked" in subprocess.run([sys.executable, "-c", steal, path], capture_output=True).stderr


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def test_step(self, batch):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_forked_ranks_add_to_their_files_in_each_stage(tmp_path):
    # Lightning leaves its variables in the environment, and autograd's threads do not survive a fork.
    code = f"""
import lightning, torch, datafetch
from tests.files.test_live import Model
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
monitor = datafetch.DataMonitor(to={str(tmp_path / "run.db")!r})
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=1, callbacks=monitor, **quiet)
model, loader = Model(), torch.utils.data.DataLoader(torch.rand(8, 1), 2)
trainer.fit(model, loader)
trainer.test(model, loader)
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
    assert sorted(os.listdir(tmp_path)) == ["run.rank0.db", "run.rank1.db"]
    capture = datafetch.load(tmp_path / "run.db")
    assert sorted((one.split, one.rank) for one in outputs(capture, "collate")) == sorted(
        2 * [("train", 0), ("train", 1), ("test", 0), ("test", 1)]
    )
    assert {split for split, _ in reading.read([tmp_path / "run.db"]).run.facts} == {"train", "test"}
