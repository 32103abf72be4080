"""Resumes, ranks and workers: tried out before a job by `audit`, and judged afterwards from the journal."""

import copy
import itertools
import json
import multiprocessing
import os
import pickle
import signal
import time

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import datafetch
from datafetch.analysis.signals.delivery import Known, Part, outcomes_of
from datafetch.api.audit import auditing
from datafetch.records.journal.pages import identities_in, pack_stream, unpack_indices
from tests.support import generator_states, python, seed
from tests.training import module_of, trainer

COUNT = 64
ROWS = torch.randn(COUNT, 8, generator=torch.Generator().manual_seed(0))
TWO = datafetch.FabricConfig(devices=2)


def place():
    return (
        (torch.distributed.get_rank(), torch.distributed.get_world_size())
        if torch.distributed.is_initialized()
        else (0, 1)
    )


class Rows(Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return {"x": ROWS[index] + 0.01 * torch.rand(8)}


class Reader(IterableDataset):
    """Gives each row once. Its state is a count, which `fault` spoils."""

    def __init__(self, fault=None, *, noise=0.0, is_named=False):
        self.fault, self.noise, self.is_named, self.given, self.start = fault, noise, is_named, 0, 0

    def __iter__(self):
        worker = get_worker_info()
        share = range(COUNT)[worker.id :: worker.num_workers] if worker else range(COUNT)
        self.given, self.start = self.start, self.start * (self.fault == "stays")
        return self.rest(share[self.given :])

    def rest(self, share):
        for index in share:
            self.given += 1
            yield {"x": ROWS[index] + self.noise * torch.rand(8)} | ({"id": index} if self.is_named else {})
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = {"starts over": 0, "ahead": state["given"] + 6, "behind": max(0, state["given"] - 6)}.get(
            self.fault, state["given"]
        )


class Packer(Reader):
    """Cuts documents of 7 numbers into rows of 8."""

    def __init__(self, saves_rest):
        super().__init__()
        self.saves_rest, self.held, self.loaded = saves_rest, [], []

    def rest(self, share):
        self.held, self.loaded = self.loaded, []
        for index in share:
            self.given += 1
            self.held += ROWS[index, :7].tolist()
            if len(self.held) >= 8:
                row, self.held = self.held[:8], self.held[8:]
                yield {"x": torch.tensor(row)}
        self.given, self.held = 0, []

    def state_dict(self):
        return {"given": self.given, "held": list(self.held) * self.saves_rest}

    def load_state_dict(self, state):
        self.start, self.loaded = state["given"], state["held"]


def stateful(dataset, **options):
    return StatefulDataLoader(dataset, 4, **options)


SOUND = {
    "shuffled": lambda: stateful(Rows(), shuffle=True),
    "drop_last": lambda: StatefulDataLoader(Rows(), 5, shuffle=True, drop_last=True),
    "with replacement": lambda: stateful(Rows(), sampler=RandomSampler(Rows(), replacement=True)),
    "a stream": lambda: stateful(Reader(), num_workers=2),
    "an augmented stream": lambda: stateful(Reader(noise=0.1)),
    "a packer": lambda: stateful(Packer(True)),
}
FAULTY = {
    "new permutation": (lambda: stateful(Rows(), sampler=RandomSampler(Rows())), "in a new order"),
    "starts over": (
        lambda: stateful(Reader("starts over")),
        "repeated 20 samples (at positions #0, #1, #2 and 17 more)",
    ),
    "named and augmented": (lambda: stateful(Reader("behind", noise=0.1, is_named=True)), "repeated 6 samples"),
    "only augmented": (lambda: stateful(Reader("starts over", noise=0.1)), "repeated 20 samples"),
    "ahead": (lambda: stateful(Reader("ahead")), "lost 6 samples (at positions #20, #21, #22 and 3 more)"),
    "stays": (lambda: stateful(Reader("stays")), "stays for later epochs"),
    "a packer's rest": (lambda: stateful(Packer(False)), "What a packer held over"),
}


def resumed(make, fetcher, *, is_new=True):
    """One epoch, five batches of the next and two that are undone, and then the rest of that epoch and one more."""
    loader = datafetch.wrap(make(), fetcher)
    with fetcher.enable("auto"):
        list(loader)
        batches = iter(loader)
        list(itertools.islice(batches, 5))
        state = pickle.dumps(loader.state_dict())
        list(itertools.islice(batches, 2))
    del batches
    seed(1)
    loader = datafetch.wrap(make(), fetcher) if is_new else loader
    loader.load_state_dict(pickle.loads(state))
    with fetcher.enable("auto"):
        list(loader), list(loader)
    return fetcher.capture.check()


def broken(findings):
    return [one for one in findings.alarms if one.code == "broken-resume"]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_resume_is_quiet(name):
    assert not datafetch.audit(SOUND[name]).alarms
    findings = resumed(SOUND[name], fetcher := datafetch.BaseDataFetcher())
    assert not broken(findings)
    assert "broken-resume" not in findings.skipped
    steps = fetcher.capture.steps
    assert [one.step for one in steps] == list(range(len(steps)))
    assert {(one.loader, one.epoch) for one in steps} == {(0, 0), (0, 1), (0, 2)}


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("name", FAULTY)
def test_the_journal_names_a_faulty_resume(name, is_new):
    make, words = FAULTY[name]
    (finding,) = broken(resumed(make, datafetch.BaseDataFetcher(), is_new=is_new))
    assert words in finding.message
    assert f"The run resumed at step {finding.step}," in finding.message
    assert finding.step == len(list(make())) + 5


@pytest.mark.parametrize("name", FAULTY)
def test_an_audit_names_it_too_and_changes_nothing(name):
    loader = FAULTY[name][0]()
    before = copy.deepcopy(vars(loader.dataset)), generator_states()
    assert len(broken(datafetch.audit(loader))) == 1
    assert (vars(loader.dataset), generator_states()) == before


def test_what_cannot_be_told_is_said():
    assert any(
        "could only be counted" in note
        for note in resumed(SOUND["an augmented stream"], datafetch.BaseDataFetcher()).notes
    )
    findings = datafetch.audit(DataLoader(Rows(), 4))
    assert "neither the loader nor its dataset has a state_dict" in findings.skipped["broken-resume"]
    with pytest.raises(ValueError, match="could not be read: it raised ZeroDivisionError"):
        datafetch.audit(lambda: 1 / 0)


def test_an_epoch_that_is_cut_short_on_purpose_is_no_loss():
    loader = datafetch.wrap(stateful(Rows(), shuffle=True))
    with loader.data_fetcher.enable("auto"):
        list(itertools.islice(loader, 5))
        loader.load_state_dict(loader.state_dict())
        for _ in range(3):
            list(itertools.islice(loader, 6))
    assert not broken(loader.data_fetcher.capture.check())


class Endless(Reader):
    def __iter__(self):
        self.given, self.start = self.start, 0
        return self.rest(itertools.count(self.given))

    def rest(self, share):
        for index in share:
            self.given += 1
            yield {"x": torch.full((8,), float(index))}


@pytest.mark.parametrize("fault", [None, "ahead", "starts over"])
def test_an_endless_stream_is_audited_as_far_as_the_time_allows(fault, monkeypatch):
    monkeypatch.setattr(auditing, "_READING", 0.3)
    monkeypatch.setattr(auditing, "_EPOCH", 0.05)
    findings = datafetch.audit(stateful(Endless(fault)))
    assert len(findings.alarms) == bool(fault)
    assert any("over the first" in note for note in findings.notes)


@pytest.mark.parametrize("estimates", [False, True])
def test_lightning_resumes_otherwise_than_state_dict(estimates):
    class Model(pl.LightningModule):
        def configure_optimizers(self):
            return self.trainer.estimated_stepping_batches

    module = pl.LightningDataModule()
    module.train_dataloader = SOUND["shuffled"]
    findings = datafetch.audit(module, model=Model() if estimates else None)
    assert [(one.severity, "last batch" in one.message) for one in findings] == [
        ("warning", False) if estimates else ("info", True)
    ]


class Shares(IterableDataset):
    def __init__(self, shares):
        self.shares = shares

    def __iter__(self):
        rank, ranks = place()
        return iter(ROWS[self.shares[rank] if ranks > 1 else slice(None)])


@pytest.mark.parametrize(
    ("shares", "words"),
    [
        ((slice(0, 32), slice(32, 64)), None),
        ((slice(0, 32), slice(24, 56)), "deliver 8 samples more than once and leave 8 of 64 out"),
        ((slice(0, 24), slice(32, 56)), "leave 16 of 64 out"),
        ((slice(0, 28), slice(28, 64)), "Rank 0 gets 7 batches, but rank 1 gets 9"),
    ],
)
def test_ranks_share_a_stream(shares, words):
    found = [one.message for one in datafetch.audit(DataLoader(Shares(shares), 4), fabric=TWO).alarms]
    assert [words in message for message in found] == [True] * bool(words)


@pytest.mark.parametrize(("held_out", "severities"), [(21, ["warning"]), (201, []), (22, [])])
def test_padding_matters_only_for_a_small_held_out_set(held_out, severities):
    source = {"train": DataLoader(ROWS[:63], 4, shuffle=True), "val": DataLoader(torch.rand(held_out, 8), 4)}
    assert [(one.split, one.severity) for one in datafetch.audit(source, fabric=TWO)] == [
        ("val", one) for one in severities
    ]


def test_workers_that_all_read_the_whole_stream():
    (finding,) = datafetch.audit(DataLoader(Shares(None), 4, num_workers=2))
    assert "the workers deliver 64 samples more than once" in finding.message


def hf_trainer(folder, callbacks=(), **options):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": 1 + 0 * super().forward(x).sum()}

    fixed = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 4}
    arguments = transformers.TrainingArguments(str(folder), num_train_epochs=2, save_steps=6, **fixed, **options)
    return transformers.Trainer(Model(8, 1), arguments, train_dataset=Rows(), callbacks=list(callbacks))


@pytest.mark.parametrize("ranks", [None, TWO])
@pytest.mark.parametrize("skips_nothing", [False, True])
def test_transformers_resumes_by_itself(tmp_path, skips_nothing, ranks):
    source = hf_trainer(tmp_path / "out", ignore_data_skip=skips_nothing, gradient_accumulation_steps=2)
    findings = datafetch.audit(source, fabric=ranks)
    assert len(findings.alarms) == len(broken(findings)) == skips_nothing
    assert "transformers' Trainer" in findings.notes[-1]
    assert not list((tmp_path / "out").glob("*"))


def die():
    time.sleep(1.2)  # for the writer to commit the steps that will be undone
    os.killpg(os.getpid(), signal.SIGKILL)


def with_lightning(folder, is_exact, dies):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch):
            return die() if dies and self.global_step == 9 else 1 + 0 * self.layer(batch["x"]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    loader = (StatefulDataLoader if is_exact else DataLoader)(Reader(), 4, num_workers=2)
    saving = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=6, save_top_k=-1)
    runner = trainer(callbacks=[datafetch.DataMonitor(to=folder / "run.db"), saving], enable_checkpointing=True)
    runner.fit(Model(), module_of(train=loader), ckpt_path=None if dies else folder / "step=6.ckpt")


def with_transformers(folder, is_exact, dies):
    import transformers

    class Dies(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            return die() if dies and state.global_step == 9 else None

    callbacks = [datafetch.TransformersMonitor(to=folder / "run.db"), Dies()]
    runner = hf_trainer(folder, callbacks, ignore_data_skip=not is_exact, dataloader_num_workers=2)
    runner.train(None if dies else str(folder / "checkpoint-6"))


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize("train", [with_lightning, with_transformers])
def test_a_run_that_was_killed_and_resumed(tmp_path, train, is_exact):
    for dies in (True, False):
        job = multiprocessing.Process(target=lambda dies=dies: (os.setpgid(0, 0), train(tmp_path, is_exact, dies)))
        job.start()
        job.join()
        assert job.exitcode == (-signal.SIGKILL if dies else 0)
    findings = datafetch.load(tmp_path / "run.db").check()
    assert ["repeated 24 samples" in one.message for one in broken(findings)] == [True] * (not is_exact)
    assert "broken-resume" not in findings.skipped


SCRIPT = """
import os, torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torch.utils.data import RandomSampler
torch.manual_seed(os.getpid())
rows, weight = list(torch.arange(64.0)[:, None] * torch.ones(8)), torch.ones((), requires_grad=True)
loader = StatefulDataLoader(rows, 4, sampler=RandomSampler(rows))
optimizer, resumes = torch.optim.SGD([weight], 0.0), os.path.exists("state")
if resumes:
    loader.load_state_dict(torch.load("state"))
for at, batch in enumerate(loader, 1):
    (weight + 0 * batch.sum()).backward()
    optimizer.step()
    if at == 8 and not resumes:
        torch.save(loader.state_dict(), "state")
    if at == 10 and not resumes:
        os._exit(9)
"""


def test_a_plain_script_is_followed_across_its_restart(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    run = "-m", "datafetch", "run", "--json"
    audited = python(*run, "--audit", "train.py", cwd=tmp_path)
    assert (audited.returncode, json.loads(audited.stdout)["findings"][0]["code"]) == (1, "broken-resume")
    assert python(*run, "--save", "run.db", "train.py", cwd=tmp_path).returncode == 9
    (finding,) = json.loads(python(*run, "--save", "run.db", "train.py", cwd=tmp_path).stdout)["findings"]
    steps = datafetch.load(tmp_path / "run.db").steps
    assert [one.step for one in steps] == list(range(16))
    again = {index for one in steps[:8] for index in one.indices} & {
        index for one in steps[8:] for index in one.indices
    }
    assert (finding["code"], finding["step"], finding["indices"]) == ("broken-resume", 8, sorted(again))


def test_the_command_audits_a_target():
    done = python("-m", "datafetch", "audit", "tests.api.test_audit:Data", "--devices", "2")
    assert (done.returncode, "broken-resume" in done.stdout, "2 ranks" in done.stdout) == (1, True, True), done.stderr


def test_loaders_that_are_given_to_fit_are_resumed_by_lightning():
    findings = datafetch.audit({"train": [DataLoader(Rows(), 4, shuffle=True)]}, model=pl.LightningModule())
    assert [one.code for one in findings.alarms] == ["broken-resume"]
    assert "Lightning's Trainer" in " ".join(findings.notes)


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Rows(), 4, shuffle=True)


@given(st.integers(0, 2**40), st.lists(st.integers(0, 2**64 - 1)))
def test_a_streams_identities_are_packed_whole(first, identities):
    packed = pack_stream(positions := range(first, first + len(identities)), identities)
    assert (unpack_indices(packed), identities_in(packed).tolist()) == (list(positions), identities)


@given(
    st.integers(0, 999), st.integers(20, 200), st.integers(1, 9), st.floats(0.05, 0.95), st.booleans(), st.booleans()
)
def test_an_exact_resume_is_never_a_breach(number, size, batch, share, is_stream, drops_last):
    generator, count = np.random.default_rng(number), size // batch if drops_last else -(-size // batch)
    orders = [generator.permutation(size).astype(np.uint64) for _ in range(3)]
    epochs = [[order[at * batch : (at + 1) * batch] for at in range(count)] for order in orders]
    cut = max(1, int(count * share))
    halves = [Part(1, count, False, {0: epochs[1][:cut]}), Part(1, count + cut, True, {0: epochs[1][cut:]})]
    parts = [Part(0, 0, False, {0: epochs[0]}), *halves, Part(2, 2 * count, False, {0: epochs[2]})]
    known = Known(is_stream, population=None if is_stream else size, ran_out=frozenset(range(3)))
    assert [outcome.breach for _, outcome in outcomes_of(parts, known)] == [None]
