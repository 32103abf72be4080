"""A run with workers and accumulation is killed and resumed, on one rank and on two. Then any of its steps replays."""

import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from contextlib import suppress

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from datafetch.api.everywhere import everywhere
from datafetch.session.settings import checked_settings
from datafetch.training.run import TrainingRun
from tests.recording.test_journal import Files
from tests.support import same, seed
from tests.training import trainer

ACCUMULATED, SAVED, KILLED, STEPS = 2, 6, 9, 14


def note(folder, step, batch):
    """Save what the model got. A step that is run again replaces its files."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    note.count = getattr(note, "count", -1) + 1
    torch.save(batch, folder / f"seen-{step}-{rank}-{note.count % ACCUMULATED}.pt")


def die():
    """End this rank and its workers without warning, once the writer has had time to commit."""
    time.sleep(1.2)
    os.killpg(os.getpid(), signal.SIGKILL)


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Files(40 * 4), 4, shuffle=True, num_workers=2)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + torch.rand(4), *batch[1:]]


class Model(pl.LightningModule):
    def __init__(self, folder, dies):
        super().__init__()
        self.layer, self.folder, self.dies = torch.nn.Linear(4, 1), folder, dies

    def training_step(self, batch):
        if self.dies and self.global_step == KILLED:
            die()
        note(self.folder, self.global_step, batch)
        return self.layer(torch.dropout(batch[0].float(), 0.5, True)).mean() + 10

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def with_lightning(folder, ranks, dies):
    saving = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=SAVED, save_top_k=-1)
    options = {"devices": ranks, "strategy": "ddp"} if ranks > 1 else {}
    trainer(
        callbacks=[datafetch.DataMonitor("auto", to=folder / "run.db"), saving],
        enable_checkpointing=True,
        accumulate_grad_batches=ACCUMULATED,
        max_steps=STEPS,
        **options,
    ).fit(Model(folder, dies), Data(), ckpt_path=None if dies else folder / f"step={SAVED}.ckpt")


class Rows(Files):
    def __getitem__(self, index):
        features, cost, index = super().__getitem__(index)
        return {"features": features.float(), "labels": cost, "index": index}


class Net(torch.nn.Linear):
    def forward(self, features, labels, index):
        step = self.state().global_step + 1
        if self.dies and step == KILLED:
            die()
        note(self.folder, step, {"features": features, "labels": labels, "index": index})
        return {"loss": super().forward(torch.dropout(features, 0.5, True)).mean() + 10}


def transformers_trainer(folder, dies=False, callbacks=()):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=ACCUMULATED,
        dataloader_num_workers=2,
        dataloader_pin_memory=False,
        max_steps=STEPS,
        save_steps=SAVED,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    made = transformers.Trainer(net := Net(4, 1), arguments, train_dataset=Rows(40 * 4), callbacks=list(callbacks))
    net.state, net.folder, net.dies = lambda: made.state, folder, dies
    return made


def with_transformers(folder, ranks, dies):
    made = transformers_trainer(folder, dies, [datafetch.TransformersMonitor(to=folder / "run.db")])
    made.train(resume_from_checkpoint=None if dies else str(folder / f"checkpoint-{SAVED}"))


def as_rank(job, folder, rank, ranks, port, dies):
    os.setsid()
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update(
            {name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=port
        )
        pl.utilities.rank_zero_only.rank = rank
    torch.set_num_threads(1)
    seed()
    job(folder, ranks, dies)


def launch(job, folder, ranks, *, dies):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=as_rank, args=(job, folder, rank, ranks, port, dies)) for rank in range(ranks)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("job", [with_lightning, with_transformers])
def test_a_step_replays_bit_for_bit_after_a_kill_and_a_resume(tmp_path, job, ranks):
    first = int(job is with_transformers)
    if first:
        # Before version 5, a Trainer cannot load its optimizer's state on several CPU ranks.
        pytest.importorskip("transformers", minversion="5" if ranks > 1 else None)
        pytest.importorskip("transformers.trainer")
    assert launch(job, tmp_path, ranks, dies=True) == [-signal.SIGKILL] * ranks
    killed = datafetch.load(tmp_path / "run.db")
    assert killed.steps[-1].step == KILLED
    assert launch(job, tmp_path, ranks, dies=False) == [0] * ranks
    assert not list(tmp_path.glob("run*.1.db"))
    capture, steps = datafetch.load(tmp_path / "run.db"), range(first, first + STEPS)

    def seen(step):
        return [torch.load(path) for path in sorted(tmp_path.glob(f"seen-{step}-*.pt"))]

    indices = "index" if first else 2
    assert [(one.step, one.rank, one.indices) for one in capture.steps] == [
        (step, at // ACCUMULATED, batch[indices].tolist()) for step in steps for at, batch in enumerate(seen(step))
    ]
    assert all(one.loss > 5 for one in capture.steps)
    assert len(capture.select(step=first + SAVED, stage="collate", op=None).records) == ranks * ACCUMULATED
    source, stage = (transformers_trainer(tmp_path), "collate") if first else (Data(), "per_batch_transform_on_device")
    # One step of each attempt, past the batches that have records.
    for step in (random.choice(steps[SAVED - 2 : SAVED]), random.choice(steps[SAVED + 4 :])):
        again = datafetch.replay(source, capture, step=step).select(stage=stage, op=None)
        assert same([record.value for record in again.records], seen(step)), step


def test_an_unchanged_transformers_script_has_the_trainers_steps_across_a_resume(tmp_path):
    pytest.importorskip("transformers.trainer")
    for checkpoint in (None, str(tmp_path / f"checkpoint-{SAVED}")):
        fetcher = datafetch.BaseDataFetcher()
        training = TrainingRun(fetcher, checked_settings("auto", to=tmp_path / "run.db"))
        with training, everywhere(fetcher, training):
            transformers_trainer(tmp_path).train(resume_from_checkpoint=checkpoint)
        expected = [step for step in range(1, STEPS + 1) for _ in range(ACCUMULATED)]
        for capture in (fetcher.capture, datafetch.load(tmp_path / "run.db")):
            assert [one.step for one in capture.steps] == expected
