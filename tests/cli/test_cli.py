import json
import re
import sys

import pytest

import datafetch
from datafetch.cli.main import main
from tests.support import python

TARGETS = """
import os
from pathlib import Path
import lightning as L
import torch
from torch.utils.data import DataLoader
from tests.support import Items

class Data(L.LightningDataModule):
    def __init__(self, size: int = 24, low: float = 1.0, name: str = "", root: Path = Path()):
        super().__init__()
        assert isinstance(name, str)
        self.rows = [torch.tensor([low, at + 1.0]) for at in range(size)]

    def train_dataloader(self):
        print("chatter")
        os.write(1, b"more chatter")
        return DataLoader(Items(self.rows, torch.log), batch_size=4, shuffle=True)

def needs(size):
    return Data(size)

def broken():
    raise OSError("my own trouble")

def with_flags_like_ours(tokenizer, full=False, role=None):
    print("got", tokenizer, full, role)
    return Data()

def sentences():
    return DataLoader([{"input_ids": torch.tensor([2, 0, 1, 0, 1, 2])}] * 2, batch_size=2)

built, words = Data(), ["wet", "paint", "very"]
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    (tmp_path / "my_data.py").write_text(TARGETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        code = main(list(map(str, arguments)))
        return code, *capfd.readouterr()

    yield run
    for name in ("my_data", "_datafetch_target"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "target",
    [
        ["my_data.py:Data"],
        ["my_data:built"],
        ["my_data.py:needs", "size=8"],
        ["my_data:Data", "--size", "8", "--name=007"],
    ],
)
def test_peek_takes_a_class_an_instance_or_a_factory(cli, target):
    code, out, _ = cli("peek", *target)
    assert (code, "per_sample_transform" in out) == (0, True)


def test_a_flag_is_ours_and_a_targets_argument_of_that_name_is_a_pair(cli):
    code, out, _ = cli("peek", "my_data.py:with_flags_like_ours", "tokenizer=mine", "role=admin", "--full")
    assert (code, "got mine False admin" in out) == (0, True)


def test_the_tokenizer_flag_shows_ids_as_text(cli):
    assert "paint" not in cli("peek", "my_data.py:sentences", "--save", "ids.db")[1]
    assert "paint" in cli("peek", "my_data.py:sentences", "--tokenizer", "my_data.py:words")[1]
    assert "paint" in cli("show", "ids.db", "--tokenizer", "my_data.py:words")[1]
    code, _, err = cli("show", "ids.db", "--tokenizer", "./no-such-folder")
    assert (code, "./no-such-folder" in err) == (2, True)


def test_the_commands_and_their_exit_codes(cli, tmp_path):
    assert cli("scan", "my_data:Data", "--save", "good.db")[0] == 0
    code, out, err = cli("scan", "my_data:Data", "low=-1", "--json", "--save", "bad.db", "--html", "bad.html")
    assert (code, json.loads(out)["findings"][0]["code"], "more chatter" in err) == (1, "non-finite", True)
    assert "non-finite" in (tmp_path / "bad.html").read_text(encoding="utf-8")
    for arguments, expected in [
        (["check", "good.db"], 0),
        (["check", "bad.db"], 1),
        (["check", "bad.db", "--ignore", "non-finite"], 0),
        (["show", "bad.db"], 0),
        (["diff", "good.db", "good.db"], 0),
        (["diff", "good.db", "bad.db", "--html", "diff.html"], 1),
        (["export", "good.db", "trace.json"], 0),
        (["profile", "my_data:Data"], 0),
        (["peek", "my_data:Data", "low=-1"], 0),
    ]:
        assert cli(*arguments)[0] == expected, arguments
        code, out, _ = cli(*arguments, "--json")
        assert code == expected
        json.loads(out, parse_constant=pytest.fail)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert "First difference" in (tmp_path / "diff.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["peek", "my_data.py"], "is not a target"),
        (["peek", "missing.py:Data"], "There is no file missing.py"),
        (["peek", "missing:Data"], "There is no module 'missing'"),
        (["peek", "my_data:Dtaa"], "Did you mean 'Data'"),
        (["peek", "my_data:needs"], "missing a required argument: 'size'"),
        (["peek", "my_data:Data", "sise=3"], "Did you mean 'size'"),
        (["peek", "my_data:built", "size=3"], "is already built"),
        (["peek", "my_data:os"], "but got a module"),
        (["peek", "my_data:Data", "--split", "val"], "has no val split"),
        (["peek", "my_data:Data", "--save", "my_data.py"], "is not a datafetch capture"),
        (["peek", "my_data:Data", "--html", "no/page.html"], "does not exist"),
        (["scan", "my_data:Data", "--ignore", "nan"], "Unknown code 'nan'"),
        (["scan", "my_data:Data", "--devices", "0"], "devices=0"),
        (["scan", "missing.yaml"], "There is no config file"),
        (["show", "missing.db"], "There is no capture file missing.db"),
        (["show", "my_data.py"], "my_data.py is not a datafetch capture"),
        (["run", "missing.py"], "There is no script"),
    ],
)
def test_a_mistake_gets_one_line(cli, arguments, said):
    code, _, err = cli(*arguments)
    assert (code, said in err, len(err.splitlines())) == (2, True, 1), err


def test_the_users_exception_has_their_frames_only(cli):
    code, _, err = cli("peek", "my_data:broken")
    assert (code, err.count("File "), "my own trouble" in err) == (2, 1, True)


CONFIGS = {
    "jsonargparse": "seed_everything: 1\ntrainer:\n  max_epochs: 3\ndata:\n  class_path: my_data.Data\n  "
    "init_args:\n    size: 3\n    low: 1e-3\n",
    "hydra": "rows: 3\nmodel:\n  _target_: no.such.Model\ndata:\n  _target_: my_data.Data\n  size: ${rows}\n  "
    "low: 1e-3\n",
}


@pytest.mark.parametrize("library", CONFIGS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_configs_as_people_save_them(cli, tmp_path, library, encoding, newline):
    pytest.importorskip(library)
    named = re.sub(r"( +)low:", r"\1name: é👩\n\1low:", CONFIGS[library])
    (tmp_path / "run.yaml").write_text(named, encoding=encoding, newline=newline)
    assert "3 samples" in cli("peek", "run.yaml")[1]
    assert "2 samples" in cli("peek", "run.yaml", "size=2")[1]
    (tmp_path / "run.yaml").write_text(CONFIGS[library].replace("size", "sise"))
    code, _, err = cli("peek", "run.yaml")
    assert (code, "sise" in err, len(err.splitlines())) == (2, True, 1), err


ECHO = """
import torch
class Echo(torch.utils.data.TensorDataset):
    def __init__(self, value=None, size: int = 2, password: str = "", options: dict | None = None):
        super().__init__(torch.ones(size))
        print("got", repr(value))
        if options:
            raise ConnectionError(f"refused {options['a']['b']['c'][0]['secret']}")
"""
HEADS = {"jsonargparse": "class_path: my_data.Echo\ninit_args:\n", "hydra": "data:\n  _target_: my_data.Echo\n"}


def peek_at_config(cli, folder, library, *lines):
    pytest.importorskip(library)
    (folder / "my_data.py").write_text(ECHO)
    (folder / "run.yaml").write_text(HEADS[library] + "".join(f"  {line}\n" for line in lines))
    return cli("peek", "run.yaml")


@pytest.mark.parametrize("library", HEADS)
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2024-02-30", "2024-02-30"),
        ("2024-03-05T10:00:00Z", "2024-03-05T10:00:00Z"),
        ("{0: 1e-3, 1: '1e-3', 2: .inf}", {0: 0.001, 1: "1e-3", 2: float("inf")}),
    ],
)
def test_a_value_reads_as_under_the_configs_own_library(cli, tmp_path, library, text, value):
    assert f"got {value!r}\n" in peek_at_config(cli, tmp_path, library, f"value: {text}")[1]


def test_a_path_that_omegaconf_saved_is_read(cli, tmp_path):
    line = "value: !!python/object/apply:pathlib.PosixPath [/, data, photos]"
    assert "got PosixPath('/data/photos')" in peek_at_config(cli, tmp_path, "hydra", line)[1]


@pytest.mark.parametrize("library", HEADS)
@pytest.mark.parametrize(
    "lines",
    [
        ["password: made up\\hunter2", "size: eight"],
        ["pasword: x", "password: hunter2"],
        ["password: !hunter2"],
        ["password: *hunter2"],
        ['password: "hunter2'],
        ["password: hunter2: x"],
        ["password: !!int hunter2"],
        ["password: ab${hunter2", "size: eight"],
        ["value: !!timestamp 2024-02-30"],
        ["options: {a: {b: {c: [{secret: hunter2}]}}}"],
    ],
)
def test_the_error_about_a_config_has_no_credential_of_it(cli, tmp_path, library, lines, monkeypatch):
    for name in ("_known", "_distinctive"):
        monkeypatch.setattr(f"datafetch.values.secrets.{name}", ())
    code, out, err = peek_at_config(cli, tmp_path, library, *lines)
    assert (code, "hunter2" in out + err) == (2, False), err
    # Only what the user's own constructor raises has one, and Hydra words that itself.
    assert ("Traceback" in err) == ("refused" in err and library != "hydra")


def test_hydra_defaults_and_a_config_without_its_class(cli, tmp_path):
    pytest.importorskip("hydra")
    pytest.importorskip("jsonargparse")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "small.yaml").write_text("_target_: my_data.Data\nsize: 3\n")
    (tmp_path / "train.yaml").write_text("defaults:\n  - data: small\n")
    assert "3 samples" in cli("peek", "train.yaml")[1]
    (tmp_path / "bare.yaml").write_text("data:\n  size: 2\n")
    assert "add class_path=" in cli("peek", "bare.yaml")[2]
    assert "2 samples" in cli("peek", "bare.yaml", "class_path=my_data.Data")[1]


HYDRA_TARGET = """
import json, hydra, torch

def loader(cfg, root, seed=0):
    seen = {"size": cfg.size, "type": type(cfg).__name__, "root": root, "seed": seed}
    print(json.dumps(seen | {"cwd": hydra.utils.get_original_cwd()}))
    return torch.utils.data.DataLoader(torch.rand(8, 2), cfg.size)

def plain(cfg, root):
    print(json.dumps({"type": type(cfg).__name__}))
    return torch.utils.data.DataLoader(torch.rand(8, 2), cfg["size"])
"""
HYDRA_DATA = "_target_: my_data.loader\nroot: ${hydra:runtime.cwd}\ncfg:\n  size: ${rows}\n"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], {"size": 3, "type": "DictConfig", "root": "{cwd}", "cwd": "{cwd}"}),
        (["rows=5"], {"size": 5}),
        (["seed=7"], {"seed": 7}),
        (["cfg.size=2"], {"size": 2}),
        (["data.cfg.size=2"], {"size": 2}),
        (["+data.seed=4", "++rows=6"], {"seed": 4, "size": 6}),
        (["data=plain"], {"type": "dict"}),
        (["root=${hydra:runtime.output_dir}/${hydra:job.config_name}"], {"root": "{cwd}/runs/small/train"}),
    ],
)
def test_a_hydra_config_reads_as_under_hydra(cli, tmp_path, arguments, expected):
    pytest.importorskip("hydra")
    (tmp_path / "my_data.py").write_text(HYDRA_TARGET)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "small.yaml").write_text(HYDRA_DATA)
    (tmp_path / "data" / "plain.yaml").write_text(HYDRA_DATA.replace("loader", "plain\n_convert_: all"))
    (tmp_path / "train.yml").write_text(
        "defaults: [_self_, data: small]\nrows: 3\nseed: 1\nhydra:\n  run:\n"
        "    dir: runs/${hydra.runtime.choices.data}\n"
    )
    code, out, err = cli("peek", "train.yml", *arguments)
    assert code == 0, err
    seen = json.loads(out.splitlines()[0].replace(str(tmp_path), "{cwd}"))
    assert {key: seen[key] for key in expected} == expected
    assert not (tmp_path / "runs").exists()


PARSES = """
import argparse, lightning, torch

def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batches", type=int, default=3)
    return parser.parse_args().batches

parse()

class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.rand(9, 2), parse(), shuffle=True)
"""


@pytest.mark.parametrize("command", ["peek", "scan", "profile"])
@pytest.mark.parametrize("target", ["my_data.py:Data", "my_data:Data", "run.yaml"])
def test_a_target_does_not_see_our_arguments(cli, tmp_path, monkeypatch, command, target):
    pytest.importorskip("jsonargparse")
    (tmp_path / "my_data.py").write_text(PARSES)
    (tmp_path / "run.yaml").write_text("class_path: my_data.Data\n")
    ours = ["datafetch", command, target, "--batches", "1", "--save", "run.db"]
    monkeypatch.setattr(sys, "argv", list(ours))
    assert cli(*ours[1:])[0] == 0
    assert datafetch.load("run.db").select(stage="collate").records[0].summary.fields[0].shape == (3, 2)
    assert sys.argv == ours


@pytest.mark.parametrize("code", [0, 1])
def test_a_target_that_exits_is_neither_clean_nor_a_finding(cli, tmp_path, code):
    (tmp_path / "my_data.py").write_text(f"raise SystemExit({code})")
    result, _, err = cli("scan", "my_data.py:Data")
    assert (result, f"called sys.exit({code})" in err) == (2, True)


def test_the_demo_finds_its_fault(cli):
    code, out, _ = cli("demo")
    assert (code, "Standardize made NaN in 1 of 96 samples: #57 coffee/0057.jpg" in out) == (0, True)


def test_help_imports_nothing_heavy():
    result = python("-X", "importtime", "-m", "datafetch", "scan", "--help")
    assert "--accelerator" in result.stdout
    assert not [
        line for line in result.stderr.splitlines() if line.split("|")[-1].strip() in ("torch", "numpy", "rich")
    ]


SCRIPT = """
import os, sys, torch, datafetch
from torch.utils.data import DataLoader
from tests.support import Numbers, noisy

if __name__ == "__main__":
    datafetch.CallbackGroup.get_instance().register({"on_app_end": lambda event: print("the end")})
    torch.manual_seed(0)
    for epoch in range(2):
        print([batch[1].tolist() for batch in DataLoader(Numbers(12, noisy()), 4, shuffle=True, num_workers=2)])
        list(DataLoader(Numbers(12, torch.log), 4))
    print(sys.argv[1:])
    ending = sys.argv[1]
    raise SystemExit(3) if ending == "exit" else KeyboardInterrupt() if ending == "interrupt" else KeyError("mine")
"""


@pytest.mark.parametrize(("ending", "code"), [("exit", 3), ("error", 1), ("interrupt", 130)])
def test_run_leaves_the_script_its_arguments_output_and_exit_code(tmp_path, ending, code):
    (tmp_path / "train.py").write_text(SCRIPT)
    script = ["-m", "train"] if ending == "error" else ["train.py"]
    result = python("-m", "datafetch", "run", "--save", "run.db", *script, ending, "--level", "x", cwd=tmp_path)
    assert result.returncode == code, result.stderr
    assert result.stdout.splitlines()[2:] == [str([ending, "--level", "x"]), "the end"]
    assert ("non-finite" in result.stderr, "Judged:" in result.stderr, "datafetch/" in result.stderr) == (
        True,
        True,
        False,
    )
    capture = datafetch.load(tmp_path / "run.db")
    found = capture.check(ignore=["split-leak", "repeated-randomness"])
    assert [(one.code, one.split, one.indices) for one in found] == [("non-finite", "val", [0])]
    assert len(capture.select(split="train", loader=0, epoch=1, op="Noise").records) == 12
    if ending == "exit":
        assert python("train.py", ending, "--level", "x", cwd=tmp_path).stdout == result.stdout


def test_replay_and_show_one_sample(cli):
    cli("scan", "my_data.py:Data", "low=0", "--save", "a.db")
    code, out, _ = cli("replay", "my_data.py:Data", "a.db", "--index", 5, "low=0", "--html", "a.html")
    assert (code, "Sample 5 of epoch 0 was reproduced" in out, "1 sample" in out) == (0, True, True)
    code, _, err = cli("replay", "my_data.py:Data", "a.db", "--index", 5)
    assert (code, "cannot be reproduced" in err) == (2, True)
    records = json.loads(cli("show", "a.db", "--index", 5, "--index", 7, "--json")[1])["records"]
    assert {record["index"] for record in records} == {5, 7}
    code, _, err = cli("show", "a.db", "--index", 99)
    assert (code, "no sample with the index 99" in err) == (2, True)


def test_roles_and_full(cli):
    assert json.loads(cli("scan", "my_data.py:Data", "--role", "=label", "--json")[1])["roles"] == {
        "train": {"": "label"}
    }
    cli("peek", "my_data.py:Data", "--save", "a.db")
    assert "label (the sample)" in cli("check", "a.db", "--role", "=label")[1]
    for command in (["show", "a.db"], ["check", "a.db"], ["export", "a.db", "a.html"], ["peek", "my_data.py:Data"]):
        code, _, err = cli(*command, "--role", "b=mask")
        assert (code, "no sample has" in err) == (2, True)
    assert json.loads(cli("peek", "my_data.py:Data", "--no-lines", "--json")[1])["lines"] == []
    assert "Folded" not in cli("show", "a.db", "--full")[1]


ENDLESS = """
import atexit, sys, lightning, torch
from torch.utils.data import DataLoader
from tests.support import Numbers

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        print("step")
        return self.layer(batch[0].nan_to_num(neginf=0)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)

atexit.register(print, "late")
model, loader = Model(), DataLoader(Numbers(12, torch.log), 4, num_workers=1, multiprocessing_context="fork")
if sys.argv[1] == "trainer":
    lightning.Trainer(barebones=True, max_epochs=50, accelerator="cpu").fit(model, loader)
for epoch in range(50):
    try:
        for batch in loader:
            model.training_step(batch).backward()
    except Exception:
        pass
print("saved")
"""


@pytest.mark.parametrize(("loop", "ignored"), [("plain", []), ("trainer", ["--ignore", "non-finite"])])
def test_run_ends_the_script_after_some_batches(tmp_path, loop, ignored):
    (tmp_path / "train.py").write_text(ENDLESS)
    result = python("-m", "datafetch", "run", "--batches", 5, "--json", *ignored, "train.py", loop, cwd=tmp_path)
    lines = result.stderr.splitlines()
    assert (result.returncode, lines.count("step"), "saved" in lines) == (0, 5, False), result.stderr
    report = json.loads(result.stdout)
    assert [one["code"] for one in report["findings"] if one["severity"] == "error"] == ["non-finite"] * (not ignored)
    assert report["profile"]["ops"]
