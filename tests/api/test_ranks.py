import json
import os
import socket
import subprocess
import sys
import time

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset, random_split

import datafetch
from datafetch import FabricConfig
from tests.support import ROOT, Items, Noise, Numbers, generator_states, outputs, python
from tests.training import module_of

TWO = {"fabric": FabricConfig(devices=2)}


def codes(capture):
    return [finding.code for finding in capture.check().alarms]


def jitter(row):
    return row + torch.rand(2)


class Splits(pl.LightningDataModule):
    def __init__(self, folder, seed=None):
        super().__init__()
        self.folder, self.seed, self.rows = folder, seed, list(torch.rand(61, 2))

    def prepare_data(self):
        (self.folder / "prepared").touch(exist_ok=False)

    def setup(self, stage):
        assert (self.folder / "prepared").exists()
        assert (self.trainer.global_rank, self.trainer.world_size) == (torch.distributed.get_rank(), 2)
        generator = torch.default_generator if self.seed is None else torch.Generator().manual_seed(self.seed)
        self.train, self.val = random_split(self.rows, [41, 20], generator)

    def train_dataloader(self):
        return DataLoader(Items(self.train, jitter), 4, shuffle=True, num_workers=1)

    def val_dataloader(self):
        return DataLoader(self.val, 4)


@pytest.mark.parametrize("launch_seed", [None, "0"])
def test_a_healthy_scan_is_shared_out_and_merged(tmp_path, monkeypatch, launch_seed):
    if launch_seed:
        monkeypatch.setenv("PL_GLOBAL_SEED", launch_seed)
    source = Splits(tmp_path, seed=0)
    before = generator_states(), dict(os.environ)
    capture = datafetch.scan(source, **TWO)
    shares = [
        [one.index for one in outputs(capture, "load_sample", split="train", epoch=0, rank=rank)] for rank in (0, 1)
    ]
    assert (list(map(len, shares)), set(shares[0] + shares[1])) == ([21, 21], set(range(41)))
    assert codes(capture) == []
    assert "uneven-ranks" not in capture.check().skipped
    assert (generator_states(), dict(os.environ)) == before
    assert not torch.distributed.is_initialized()


def test_ranks_that_split_differently_leak(tmp_path):
    assert codes(datafetch.scan(Splits(tmp_path), **TWO)) == ["split-leak"]


class Shards(IterableDataset):
    def __init__(self, share, transform=None):
        self.rows, self.share, self.transform = torch.rand(48, 2), share, transform or abs

    def __iter__(self):
        rows = self.rows[self.share(torch.distributed.get_rank())]
        return map(self.transform, rows[torch.randperm(len(rows))])


def halves(rank):
    return slice(rank, None, 2)


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (lambda: Shards(halves), []),
        (lambda: Shards(lambda rank: slice(None)), ["duplicated-samples"]),
        (lambda: Shards(lambda rank: slice(20, None) if rank else slice(20)), ["uneven-ranks"]),
        (lambda: Shards(lambda rank: slice(0 if rank else None)), ["uneven-ranks"]),
        (lambda: Shards(halves, Noise()), ["repeated-randomness"]),
    ],
)
def test_faults_that_need_ranks(dataset, expected):
    assert codes(datafetch.scan(DataLoader(dataset(), 4), **TWO)) == expected


def test_a_straggler_and_a_change_of_set_up(tmp_path):
    def waits(value):
        time.sleep(0.03 * torch.distributed.get_rank() if torch.distributed.is_initialized() else 0)
        return value

    source = module_of(val=DataLoader(Numbers(24, waits), 2))
    capture = datafetch.scan(source, fabric=FabricConfig(devices=2, loggers=CSVLogger(tmp_path)))
    assert capture.profile().straggler == 1
    assert "Rank 1 straggles" in capture.profile().verdict
    assert "data/findings" in next(tmp_path.rglob("metrics.csv")).read_text()
    assert "devices was 1, is 2" in datafetch.scan(source, fabric=FabricConfig()).diff(capture).first.message


def test_the_config_keeps_live_objects_and_reads_none(tmp_path):
    class Touchy(CSVLogger):
        experiment = version = property(lambda self: pytest.fail("a logger's internals were read"))

    logger, target = Touchy(tmp_path), {"_target_": "lightning.fabric.strategies.DDPStrategy", "start_method": "fork"}
    config = FabricConfig(devices=2, strategy=target, loggers=[logger], precision="bf16-true")
    assert config.as_kwargs()["loggers"][0] is logger
    assert type(config.as_kwargs()["strategy"]).__name__ == "DDPStrategy"
    summary = json.loads(json.dumps(config.as_loggable_dict()))
    assert (summary["strategy"], summary["loggers"][0].endswith("Touchy")) == (target, True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("accelerator", "cpus"),
        ("devices", 0),
        ("devices", [0]),
        ("num_nodes", 0),
        ("strategy", "dpp"),
        ("precision", "17"),
        ("loggers", {"save_dir": "x"}),
        ("callbacks", [{"_target_": "no.Such"}]),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        FabricConfig(**{name: value})


def test_two_nodes_under_torchrun(tmp_path):
    (tmp_path / "source.py").write_text(
        "from tests.api.test_ranks import *\nsource = DataLoader(Shards(lambda rank: slice(None)), "
        "4)\nsource.dataset.rows = torch.eye(48)"
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    scan = ["-m", "datafetch", "scan", "source.py:source", "--num-nodes", "2", "--json"]
    options = {
        "cwd": tmp_path,
        "env": {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"},
        "stdout": subprocess.PIPE,
    }
    nodes = [subprocess.Popen([*launch, f"--node-rank={node}", *scan], **options) for node in range(2)]
    try:
        reports = [node.communicate(timeout=240)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [finding["code"] for finding in json.loads(reports[0])["findings"]] == ["duplicated-samples"]
    assert reports[1] == b""


TRAINING = """
import sys, torch, datafetch
from tests.training import Data, Model, trainer

class Counts(Model):
    def on_train_end(self):
        group = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
        with open(f"collectives{self.global_rank}", "a") as file:
            print(group._get_sequence_number_for_group() - self.before, file=file)

    def on_train_start(self):
        self.before = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group()

if __name__ == "__main__":
    options = {"strategy": sys.argv[1], "devices": 2, "limit_val_batches": 0}
    if sys.argv[1] == "ddp":
        trainer(**options).fit(Counts(), Data(2))
        trainer(**options, callbacks=[datafetch.DataMonitor("light", to="run.db")]).fit(Counts(), Data(2))
    else:
        data = datafetch.wrap(Data(2))
        with data.data_fetcher.enable("light", to="run.db"):
            trainer(**options).fit(Model(), data)
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_each_rank_of_real_training_writes_its_own_file(tmp_path, strategy):
    (tmp_path / "train.py").write_text(TRAINING)
    result = python("train.py", strategy, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert sorted(file.name for file in tmp_path.glob("*.db")) == ["run.rank0.db", "run.rank1.db"]
    capture = datafetch.load(tmp_path / "run.db")
    assert sorted(one.index for one in outputs(capture, "load_sample", epoch=1)) == list(range(12))
    assert not [note for note in capture.notes if "missing" in note or "Rank 0" in note]
    if strategy == "ddp":
        bare, monitored = (tmp_path / "collectives0").read_text().split()
        assert bare == monitored != "0"
    (tmp_path / "run.rank1.db").unlink()
    assert "rank 1 is missing" in str(datafetch.load(tmp_path / "run.db").check())
