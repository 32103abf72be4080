"""`datafetch run` on scripts that build their loaders themselves."""

import json
import shlex
import sys
import textwrap
import threading

import pytest

import datafetch
from datafetch.cli.first_import import once_torch_is_imported
from datafetch.cli.main import main
from tests.support import python

HEAD = """
import torch
from pathlib import Path
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
seen, unseen = (TensorDataset(torch.randn(size, 16), torch.arange(size) % 4) for size in (32, 24))
model = torch.nn.Linear(16, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.001)

def step(inputs, labels):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    print("step")

def evaluate(loader):
    for inputs, _ in loader:
        model(inputs)
"""


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Runs a script in this process, and returns the exit code, stdout, and stderr on one line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("argv", "orig_argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(body, *flags, arguments=()):
        if body is not None:
            (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(body))
        code = main(["run", *map(str, flags), *["train.py"][: body is not None], *arguments])
        run.out, run.lines = capsys.readouterr()
        return code, run.out, " ".join(run.lines.split())

    return run


def batches_by_loader():
    """For each loader in the journal, how many batches it has, and how many of them have a loss."""
    losses = {}
    for one in datafetch.load("run.db").steps:
        losses.setdefault((one.split, one.loader), []).append(one.loss is not None)
    return {key: (len(some), sum(some)) for key, some in losses.items()}


LOOPS = {
    "a shuffled evaluation comes first": (
        """
        first, second = DataLoader(unseen, 8, shuffle=True), DataLoader(seen, 8)
        for epoch in range(2):
            evaluate(first)
            for batch in second:
                step(*batch)
        """,
        {("val", 0): (6, 0), ("train", 0): (8, 8)},
    ),
    "an evaluation is left early, inside a step": (
        """
        other = DataLoader(unseen, 8, shuffle=True)
        for at, batch in enumerate(DataLoader(seen, 4, shuffle=True)):
            if at % 3 == 2:
                model(next(iter(other))[0])
            step(*batch)
        """,
        {("train", 0): (8, 8), ("val", 0): (2, 0)},
    ),
    "a later phase trains in order": (
        """
        for loader in (DataLoader(seen, 8, shuffle=True), DataLoader(unseen, 8)):
            for batch in loader:
                step(*batch)
        """,
        {("train", 0): (4, 4), ("train", 1): (3, 3)},
    ),
    "two loaders train together": (
        """
        for one, other in zip(DataLoader(seen, 4, shuffle=True), DataLoader(unseen, 3)):
            step(*map(torch.cat, zip(one, other)))
        """,
        {("train", 0): (8, 8), ("train", 1): (8, 7)},
    ),
    "a copy of the training set fills a bank": (
        """
        for batch in DataLoader(seen, 8, shuffle=True):
            step(*batch)
        bank, held_out = DataLoader(TensorDataset(*seen.tensors), 8), DataLoader(unseen, 8)
        evaluate(bank), evaluate(held_out)
        """,
        {("train", 0): (4, 4), ("predict", 0): (4, 0), ("val", 0): (3, 0)},
    ),
    "nothing trains": (
        "evaluate(a := DataLoader(seen, 8, shuffle=True)), evaluate(b := DataLoader(unseen, 8, shuffle=True))",
        {("train", 0): (4, 0), ("train", 1): (3, 0)},
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_splits_follow_use(run, name):
    body, expected = LOOPS[name]
    said = run(body, "--save", "run.db")[2]
    assert batches_by_loader() == expected
    assert "error" not in said
    for split, number in expected:
        assert f"of {split}{f' loader {number}' * bool(number)}" in said


def test_the_only_evaluation_set_being_the_training_set_is_a_leak(run):
    body = """
    train = DataLoader(seen, 8, shuffle=True)
    for batch in train:
        step(*batch)
    evaluate(other := DataLoader(TensorDataset(*seen.tensors), 8, shuffle=True))
    """
    assert "error split-leak val" in run(body)[2]
    assert "split-leak" not in run(body, "--loader", "other=predict")[2]
    assert (
        "--loader names another, which holds no loader of the script. Its loaders are in: loader, other, train."
        in run(body, "--loader", "another=val")[2]
    )


def test_only_training_batches_count(run):
    assert run(LOOPS["a shuffled evaluation comes first"][0], "--batches", 6)[1].count("step") == 6


def test_the_first_values_are_judged_early_and_their_verdicts_are_saved(run):
    body = """
    import sys, numpy as np
    from skimage import data

    class Photos(torch.utils.data.Dataset):
        def __len__(self):
            return 60
        def __getitem__(self, index):
            image = data.astronaut()[index::16, ::16][:24, :24]
            image = image + np.uint8(100)
            return torch.from_numpy(image).permute(2, 0, 1) / 255, index % 4

    for inputs, labels in DataLoader(Photos(), 4, shuffle=True):
        step(inputs.flatten(1)[:, :16], labels)
    print("the end", file=sys.stderr)
    """
    early, _, late = run(body, "--save", "run.db")[2].partition("the end")
    assert "datafetch: wraparound: This line overflows uint8" in early
    assert "error wraparound train" in late
    capture = datafetch.load("run.db")
    assert [(one.code, one.line_text) for one in capture.check().alarms] == [
        ("wraparound", "image = image + np.uint8(100)")
    ]
    assert capture.check().judged["train"]["with_values"] == 32
    assert not any(record.kept for record in capture.records)
    assert "wraparound" not in run(body, "--ignore", "wraparound")[2]


def test_a_clean_run_says_little_and_names_flags(run):
    body = LOOPS["a copy of the training set fills a bank"][0]
    run(body)
    assert "Judged:" in run.lines
    assert len(run.lines.splitlines()) <= 12
    said = run(body, "--verbose")[2]
    assert "Not checked:" in said
    assert "mutated-dataset: needs --scan." in said
    assert "self time" in said


def test_an_import_in_another_thread_does_not_start_the_recording():
    started = []
    with once_torch_is_imported(lambda: started.append(threading.get_ident())):
        (other := threading.Thread(target=lambda: __import__("json"))).start()
        other.join()
    assert started == [threading.get_ident()]


NO_LOADER = """
for at in range(60):
    rows = torch.randint(32, (8,))
    inputs, labels = seen[rows]
    with torch.no_grad():
        model(unseen.tensors[0])
    step(inputs / (at != 59), labels)
"""


def test_a_loop_with_no_loader_gets_a_journal(run):
    said = run(NO_LOADER, "--save", "run.db")[2]
    capture = datafetch.load("run.db")
    assert [(one.step, one.finite, one.indices, one.wait) for one in capture.steps] == [
        (at, at != 59, [], 0) for at in range(60)
    ]
    assert all(0.5 < one.loss < 3 for one in capture.steps[:59])
    assert [field.shape for field in capture.records[0].summary.fields] == [(8, 16), (8,)]
    assert "non-finite" in said
    assert "indices, files and time of loading are not known" in said


@pytest.mark.parametrize("flags", [["--peek"], ["--scan"]])
def test_a_verb_ends_a_loop_with_no_loader_with_an_error(run, flags):
    code, out, said = run(NO_LOADER, *flags)
    assert (code, out) == (2, "")
    assert "began to train without a DataLoader" in said


SOURCES = {
    "named": """
        loaders = {"test": DataLoader(unseen, 8, shuffle=True), "train": DataLoader(seen, 8)}
        evaluate(loaders["test"])
        Path("checkpoint").touch()
        """,
    "known only by the backward pass": """
        a, b = DataLoader(unseen, 8, shuffle=True), DataLoader(seen, 8, shuffle=True)
        evaluate(a)
        for batch in b:
            step(*batch)
        """,
    "built again after its mean was taken": """
        del optimizer
        loader = DataLoader(TensorDataset(torch.rand(7, 16), torch.zeros(7)), 8, shuffle=True)
        evaluate(loader)
        loader, other = DataLoader(seen, 8, shuffle=True), DataLoader(unseen, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for batch in loader:
            step(*batch)
        """,
    "never trained on": """
        del optimizer
        def main():
            evaluate(DataLoader(seen, 8, shuffle=True))
            evaluate(DataLoader(unseen, 8))
        main()
        """,
    "Accelerate": """
        import accelerate
        originals = DataLoader(seen, 8, shuffle=True), DataLoader(unseen, 8)
        model, optimizer, a, b = accelerate.Accelerator(cpu=True).prepare(model, optimizer, *originals)
        for batch in a:
            step(*batch)
        """,
    "Fabric": """
        import lightning
        originals = DataLoader(seen, 8, shuffle=True), DataLoader(unseen, 8)
        a, b = lightning.Fabric(accelerator="cpu").setup_dataloaders(*originals)
        for batch in a:
            step(*batch)
        """,
    "a module with its own loaders": """
        import lightning
        class Model(lightning.LightningModule):
            def setup(self, stage):
                self.sets = seen, unseen
            def training_step(self, batch):
                print("step")
            def train_dataloader(self):
                return DataLoader(self.sets[0], 8, shuffle=True)
            def val_dataloader(self):
                return DataLoader(self.sets[1], 8)
        lightning.Trainer(logger=False).fit(Model())
        """,
    "loaders given to fit": """
        import lightning
        class Model(lightning.LightningModule):
            def training_step(self, batch):
                print("step")
        lightning.Trainer(logger=False).fit(Model(), DataLoader(seen, 8, shuffle=True), [DataLoader(unseen, 8)])
        """,
    "transformers": """
        import transformers as hf
        class Model(torch.nn.Linear):
            def forward(self, inputs, labels):
                print("step")
        sets = [[{"inputs": x, "labels": y} for x, y in one] for one in (seen, unseen)]
        arguments = hf.TrainingArguments("out", report_to=[], use_cpu=True)
        hf.Trainer(Model(16, 4), arguments, train_dataset=sets[0], eval_dataset=sets[1]).train()
        """,
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_scan_takes_what_the_script_has_built(run, tmp_path, name):
    code, out, said = run(SOURCES[name], "--scan", "--json", "--ignore", "fixed-order")
    assert code == 0, out + said
    held_out = "test" if name == "named" else "val"
    assert {split: one["samples"] for split, one in json.loads(out)["judged"].items()} == {"train": 32, held_out: 24}
    assert "step" not in said.split()
    assert not (tmp_path / "checkpoint").exists()


def test_the_scripts_model_is_checked_against(run):
    body = """
    model = torch.nn.Linear(16, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    evaluate(DataLoader(seen, 8, True))
    """
    code, out, _ = run(body, "--scan")
    assert code == 1
    assert "Linear has 3 outputs" in out


@pytest.mark.parametrize(
    ("body", "flags", "message"),
    [
        ("print('hello')", ["--peek"], "ended without a DataLoader"),
        ("1 / 0", ["--peek"], "ZeroDivisionError"),
        ("raise SystemExit(3)", ["--scan"], "exited before it began to train"),
        ("torch.multiprocessing.spawn(print, nprocs=2)", ["--scan"], "starts 2 processes"),
        ("", ["--replay", "run.db"], "needs --step N"),
        ("", ["--step", "3"], "--step goes with --replay"),
        ("", ["--replay", "run.db", "--step", "3", "--save", "run.db"], "--save would replace"),
    ],
)
def test_what_cannot_be_done_gets_a_clear_error(run, body, flags, message):
    code, _, said = run(body, *flags)
    assert code == 2
    assert message in said


SPIKE = """
import sys
class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return (inputs + torch.randn(16)) / (index != 5), label
other, loader = DataLoader(unseen, 8, shuffle=True), DataLoader(Noisy(*seen.tensors), 1, shuffle=True, num_workers=2)
evaluate(other)
for batch in loader:
    step(*batch)
"""


@pytest.mark.filterwarnings("ignore:datafetch")
def test_the_command_of_a_finding_replays_its_step_and_holds_no_credential(run, tmp_path):
    run(
        SPIKE, "--save", "run.db", arguments=["--name", "a b", "--api-key", "hunter2hunter2", "db.password=opensesame1"]
    )
    command = next(line.strip() for line in run.lines.splitlines() if "--replay" in line)
    assert command.endswith("train.py --name 'a b' --api-key '***' 'db.password=***'")
    assert datafetch.load("run.db")._selection.store.run.command[1] in command
    code, out, _ = run(None, *shlex.split(command)[2:])
    assert code == 0
    assert "non-finite" in out
    assert "step\n" not in out


@pytest.mark.filterwarnings("ignore:datafetch")
def test_show_and_the_report_lead_from_a_sample_to_its_steps_and_back(run, capsys, tmp_path):
    run(SPIKE, "--save", "run.db", "--html", "run.html")
    (step,) = (one for one in datafetch.load("run.db").select(split="train").steps if one.indices == [5])
    assert main(["show", "run.db", "--index", "5"]) == 0
    assert f"#5 of train was in 1 batch, at these steps:\n  {step.step} (loss nan)" in capsys.readouterr().out
    page = (tmp_path / "run.html").read_text()
    assert f'href="#df-step-{step.step}"' in page
    assert "<div>#5</div>" in page.partition(f'id="df-step-{step.step}"')[2].partition("</details>")[0]
    assert "value not kept" not in page.partition('df-title">val')[2]


def test_no_handler_of_the_script_saves_the_untrained_model(tmp_path):
    body = """
    import atexit, tempfile
    atexit.register(Path("at exit").touch)
    with tempfile.TemporaryDirectory(dir="."):
        try:
            evaluate(DataLoader(seen, 8, shuffle=True, num_workers=1))
        finally:
            Path("checkpoint").touch()
    """
    (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(body))
    done = python("-m", "datafetch", "run", "--peek", "train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout.split()[:3]) == (0, ["train", "1", "batch,"]), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_under_torchrun_each_rank_scans_its_share(tmp_path):
    body = """
    torch.distributed.init_process_group("gloo")
    seen.tensors[0][[3, 4]] = torch.nan
    for batch in DataLoader(seen, 4, sampler=torch.utils.data.DistributedSampler(seen)):
        step(*batch)
    """
    (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(body))
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    done = python(*launcher, "-m", "datafetch", "run", "--scan", "--json", "train.py", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert done.returncode == 1
    assert [(one["code"], one["indices"]) for one in found["findings"]] == [("non-finite", [3, 4])]
    assert found["judged"]["train"]["samples"] == 32
