"""Level auto in plain loops: the journal, paced detail, kept batches and replay by step."""

import json
import math
import pickle
import random
import re
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, get_worker_info

import datafetch
from datafetch.cli.main import main
from datafetch.records.journal.journal import Journal
from datafetch.records.log import Origin
from datafetch.session import pacing
from datafetch.session.pacing import Pacer
from tests.support import generator_states, same, seed


class Jitter:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, value):
        return value + torch.rand(4) + np.random.rand() + random.random() + self.generator.random()


class Files(Dataset):
    """Samples are features, a cost and their index."""

    def __init__(self, size=120, blank=None, costly=None, broken=None):
        self.paths, self.transform = [f"row{at}.bin" for at in range(size)], Jitter()
        self.blank, self.costly, self.broken = blank, costly, broken

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("cut short")
        spread = torch.tensor(float(index != self.blank))
        features = self.transform(torch.zeros(4))
        features = features * spread / spread
        return features, 400.0 if index == self.costly else 1 + index % 7 / 70, index


class Stream(IterableDataset):
    def __iter__(self):
        for at in range(41):
            yield torch.rand(2) + at + (get_worker_info().id if get_worker_info() else 0)


def recorded(dataset, batch_size=4, epochs=1, enable=None, **options):
    """The capture of a loop that draws from the global generators between batches, and the batches that it got."""
    seed()
    loader, seen = datafetch.wrap(DataLoader(dataset, batch_size, **options)), []
    with loader.data_fetcher.enable("auto", **(enable or {})):
        for _ in range(epochs):
            for batch in loader:
                seen.append(batch)
                torch.rand(1), random.random()
    return loader.data_fetcher.capture, seen


def replayed(source, capture, step, **options):
    again = datafetch.replay(source, capture, step=step, **options)
    return [record.value for record in again.select(stage="collate", op=None).records]


def train(loader, accumulate=1, optimizers=1, **options):
    weight, losses = torch.nn.Parameter(torch.zeros(())), []
    steppers = [torch.optim.SGD([weight], 0.1) for _ in range(optimizers)]
    with loader.data_fetcher.enable("auto", **options), loader.data_fetcher.watch():
        for at, (_, costs, _) in enumerate(loader, 1):
            losses.append((loss := costs.mean() + 0 * weight).item())
            (loss / accumulate).backward()
            for optimizer in steppers if at % accumulate == 0 else ():
                optimizer.step()
    return loader.data_fetcher.capture, losses


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_every_batch_is_journalled_and_replays_and_no_bit_changes(tmp_path, options):
    seed()
    loader, bare = DataLoader(Files(), 4, shuffle=True, **options), []
    for _ in range(2):
        for batch in loader:
            bare.append(batch)
            torch.rand(1), random.random()
    states = generator_states()
    live, seen = recorded(Files(), epochs=2, enable={"to": tmp_path / "run.db"}, shuffle=True, **options)
    assert same(seen, bare)
    assert same(generator_states(), states)
    capture = datafetch.load(tmp_path / "run.db")
    expected = [(at, at // 30, at % 30, batch[2].tolist(), True) for at, batch in enumerate(seen)]
    for steps in (live.steps, capture.steps):
        assert [(one.step, one.epoch, one.batch, one.indices, one.finite) for one in steps] == expected
    assert {record.step for record in capture.select(step=range(3)).records} == {0, 1, 2}
    assert capture.lines
    assert any("of 60 batches in detail" in note for note in capture.check().notes)
    # Forked workers each get a copy of the op's own generator.
    assert [one.code for one in capture.check().alarms] == (["repeated-randomness"] if options else [])
    for step in (21, 59):
        assert same(replayed(DataLoader(Files(), 4, shuffle=True, **options), capture, step), [seen[step]])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_replays_and_its_short_batch_has_its_own_length(workers):
    capture, seen = recorded(Stream(), epochs=2, num_workers=workers)
    assert [len(one.indices) for one in capture.steps] == list(map(len, seen))
    assert same(replayed(DataLoader(Stream(), 4, num_workers=workers), capture, len(seen) - 2), [seen[-2]])


def test_indices_of_any_type_are_kept():
    keys = [("a", at) for at in range(12)]
    capture, _ = recorded({key: torch.ones(2) * key[1] for key in keys}, 1, sampler=keys)
    assert [one.indices for one in capture.steps] == [[key] for key in keys]
    assert [one.step for one in capture.select(index=("a", 10)).steps] == [10]


def test_changed_data_and_missing_steps_are_refused():
    capture, _ = recorded(Files())
    with pytest.raises(ValueError, match="Step 20 cannot be reproduced: batch 20 of epoch 0"):
        datafetch.replay(DataLoader(Files(costly=81), 4), capture, step=20)
    with pytest.raises(ValueError, match="go from 0 to 29"):
        datafetch.replay(DataLoader(Files(), 4), capture, step=30)
    with pytest.raises(ValueError, match="no journal"):
        datafetch.replay(DataLoader(Files(), 4), datafetch.peek(DataLoader(Files(), 4)), step=0)
    with pytest.raises(ValueError, match="pass step=20"):
        datafetch.replay(DataLoader(Files(), 4), capture, 81)
    with pytest.raises(ValueError, match="every=2 does not go"):
        datafetch.BaseDataFetcher().enable("auto", every=2)


@pytest.mark.parametrize("blank", [5, 101])
def test_a_batch_that_is_not_finite_is_kept_and_its_replay_names_the_line(tmp_path, monkeypatch, blank):
    monkeypatch.chdir(tmp_path)
    _, seen = recorded(Files(blank=blank), enable={"to": "run.db"})
    capture, step = datafetch.load("run.db"), blank // 4
    (finding,) = capture.check().alarms
    assert (finding.code, finding.indices, finding.step) == ("non-finite", [blank], step)
    assert finding.sources == [f"row{blank}.bin"]
    # The first batches are recorded in detail, and need no replay.
    assert (f"datafetch replay TARGET run.db --step {step}" in finding.message) == (step >= 8)
    assert [one.step for one in capture.steps if not one.finite] == [step]
    (kept,) = [record.value for record in capture.records if record.kept]
    assert kept[0].numpy().tobytes() == seen[step][0].numpy().tobytes()
    again = datafetch.replay(DataLoader(Files(blank=blank), 4), capture, step=step)
    assert "features = features * spread / spread" in {line.op for line in again.lines}
    assert [(one.indices, one.step) for one in again.check().alarms] == [([blank], step)]


@pytest.mark.parametrize(("accumulate", "optimizers"), [(1, 0), (1, 2), (3, 1)])
def test_steps_count_the_optimizer_and_a_spike_keeps_its_batch(tmp_path, capsys, accumulate, optimizers):
    loader = datafetch.wrap(DataLoader(Files(costly=101), 4))
    live, losses = train(loader, accumulate, optimizers, to=tmp_path / "run.db")
    for capture in (live, datafetch.load(tmp_path / "run.db")):
        assert [one.step for one in capture.steps] == [at // accumulate for at in range(30)]
        assert [one.loss for one in capture.steps] == pytest.approx(losses)
        assert all(record.step == record.batch // accumulate for record in capture.records)
        (spike,) = [finding for finding in capture.check() if finding.code == "loss-spike"]
        assert (spike.step, spike.indices) == (25 // accumulate, [100, 101, 102, 103])
        assert f"--step {spike.step}" in spike.message
        assert "row101.bin" in spike.sources
        assert [record.value[1].max() for record in capture.records if record.kept] == [400]
        assert not [one for one in capture.select(step=1).check() if one.code == "loss-spike"]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_names_its_sample_also_without_detail(workers):
    loader = datafetch.wrap(DataLoader(Subset(Files(600, broken=402), range(300, 600)), 4, num_workers=workers))
    with pytest.raises(OSError, match="cut short") as raised, loader.data_fetcher.enable("auto"):
        list(loader)
    assert "index 102, file row402.bin" in raised.value.__notes__[0]
    (failure,) = [one for one in loader.data_fetcher.capture.check() if one.code == "load-failure"]
    assert (failure.indices, failure.step, failure.line_text) == ([102], 25, 'raise OSError("cut short")')


def test_a_long_run_keeps_all_in_its_file_and_otherwise_the_latest(tmp_path):
    rows = TensorDataset(torch.arange(3000.0))
    live, _ = recorded(rows, 1, enable={"budget": "400kB"})
    steps = [one.step for one in live.steps]
    assert 256 < len(steps) < 2000
    assert steps == list(range(3000 - len(steps), 3000))
    assert any(f"{3000 - len(steps):,} earlier batches were dropped" in note for note in live.notes)
    live.save(tmp_path / "latest.db")
    assert datafetch.load(tmp_path / "latest.db").notes == live.notes
    live, _ = recorded(rows, 1, enable={"budget": "400kB", "to": tmp_path / "run.db"})
    live.select(step=range(700, 703)).save(tmp_path / "some.db")
    for capture in (live, pickle.loads(pickle.dumps(live.steps[:])), datafetch.load(tmp_path / "run.db")):
        assert [one.indices for one in getattr(capture, "steps", capture)] == [[at] for at in range(3000)]
    some = datafetch.load(tmp_path / "some.db")
    assert [one.step for one in some.steps] == [700, 701, 702]
    assert replayed(DataLoader(rows, 1), some, 701)[0][0].item() == 701


def test_pages_leave_the_memory_once_the_file_has_them(tmp_path, monkeypatch):
    monkeypatch.setattr("datafetch.records.journal.journal._CACHED_BYTES", 0)
    monkeypatch.setattr("datafetch.files.live_writer._COMMIT_EVERY", 0.01)
    hold = Journal._hold
    # So the file's thread commits between a batch's entry and the page that it fills.
    monkeypatch.setattr(Journal, "_hold", lambda *arguments: (time.sleep(0.1), hold(*arguments)))
    loader, deadline = datafetch.wrap(DataLoader(range(1000), 1)), time.monotonic() + 60
    with loader.data_fetcher.enable("auto", to=tmp_path / "run.db"):
        journal = loader.data_fetcher._session.store.journal
        for _ in loader:
            while any(page.copy is None for page in journal.pages):
                assert time.monotonic() < deadline, "A full page never reached the file."
                time.sleep(0.01)
        assert not journal.pages[0].bytes_in_memory
        assert [one.indices[0] for one in loader.data_fetcher.capture.steps] == list(range(1000))


def test_a_loss_that_is_set_just_after_a_commit_reaches_the_file(tmp_path, monkeypatch):
    loader, entry_of = datafetch.wrap(DataLoader(range(2))), Journal.entry_of
    session, deadline = loader.data_fetcher._session, time.monotonic() + 60

    def found_and_committed(journal, origin):
        entry = entry_of(journal, origin)
        assert session.archive.file_at(tmp_path / "run.db")._writer.hurry().wait(60)
        return entry

    with loader.data_fetcher.enable("auto", to=tmp_path / "run.db"):
        list(loader)
        monkeypatch.setattr(Journal, "entry_of", found_and_committed)
        session.policy.add_loss([Origin(batch=1)], 7.0, None, is_spike=False)
        while [one.loss for one in datafetch.load(tmp_path / "run.db").steps] != [None, 7.0]:
            assert time.monotonic() < deadline, "The loss never reached the file."
            time.sleep(0.05)


def test_a_long_pass_before_the_first_optimizer_step_is_all_of_step_zero(tmp_path, monkeypatch):
    monkeypatch.setattr("datafetch.files.live_writer._MOST_RENUMBERED", 2)
    loader, weight = datafetch.wrap(DataLoader(torch.arange(700.0))), torch.nn.Parameter(torch.zeros(()))
    optimizer, fetcher = torch.optim.SGD([weight], 0.1), loader.data_fetcher
    with fetcher.enable("auto", to=tmp_path / "run.db"), fetcher.watch():
        list(loader)
        for _ in range(2):
            assert fetcher._session.archive.file_at(tmp_path / "run.db")._writer.hurry().wait(60)
        for _, batch in zip(range(5), loader, strict=False):
            (1 + 0 * weight * batch.sum()).backward()
            optimizer.step()
    for capture in (fetcher.capture, datafetch.load(tmp_path / "run.db")):
        assert [one.step for one in capture.steps] == [0] * 701 + [1, 2, 3, 4]
        assert [(one.epoch, one.batch) for one in capture.select(step=3).steps] == [(1, 3)]
        assert {record.step for record in capture.select(epoch=0).records} == {0}


def test_names_are_stored_once_and_states_now_and_then(tmp_path):
    recorded(Files(1024), 32, epochs=2, enable={"to": tmp_path / "run.db"}, shuffle=True, num_workers=1)
    steps = datafetch.load(tmp_path / "run.db")._selection.steps
    assert sum(len(page.names()) for page in steps.pages) == 1024
    assert steps.sources_of(steps.row(60)) == [f"row{index}.bin" for index in steps[60].indices]
    assert sum(bool(row.states()) for row in steps.rows()) == 4


def test_a_damaged_page_is_refused(tmp_path):
    recorded(Files(), enable={"to": tmp_path / "run.db"})
    with closing(sqlite3.connect(tmp_path / "run.db")) as connection, connection:
        connection.execute("UPDATE journal SET indices = zeroblob(length(indices))")
    with pytest.raises(ValueError, match=r"run\.db is damaged.*checksum"):
        datafetch.load(tmp_path / "run.db")


def test_detail_takes_its_share_goes_round_the_workers_and_has_a_cap():
    def chosen(batches, size):
        pacer, found = Pacer(), []
        for batch in range(batches):
            if pacer.is_due(batch, 3, is_first=batch == 0):
                found.append(batch)
                pacer.recorded(0.25, size, follows=False)
            pacer.made(1.0, 4)
        return found

    found = chosen(10_000, 0)
    assert found[:8] == list(range(8))
    assert math.isclose(len(found[8:]) * 0.25 * (1 + pacing._AFTERWARDS), 100, rel_tol=0.05)
    assert [batch % 3 for batch in found[8:14]] == [0, 1, 2, 0, 1, 2]
    found = chosen(200_000, pacing.MOST_DETAIL_BYTES // 10)
    assert len(found) == 18
    assert found[-1] > 20_000


class Mixer:
    """Fetches a batch ahead, as a prefetcher does, and adds noise."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        ahead = None
        for features, costs, indices in self.loader:
            batch, ahead = ahead, [features + torch.rand(4), costs, indices]
            if batch is not None:
                yield batch
        yield ahead


def test_an_iterable_around_a_loader_is_journalled_and_replays():
    def source():
        return Mixer(DataLoader(Files(), 4, shuffle=True, num_workers=1))

    mixer = datafetch.wrap(source())
    with mixer.data_fetcher.enable("auto"):
        seen = list(mixer)
    capture = mixer.data_fetcher.capture
    assert [(one.batch, one.indices) for one in capture.steps] == [(at, one[2].tolist()) for at, one in enumerate(seen)]
    assert len({record.batch for record in capture.records}) < 20
    again = datafetch.replay(source(), capture, step=25).select(stage="per_batch_transform", op=None)
    assert same(again.records[-1].value, seen[25])


def test_the_commands_show_and_replay_a_step_and_the_reports_plot_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    capture, _ = train(datafetch.wrap(DataLoader(Files(blank=61, costly=101), 4)), to="run.db")
    report = capsys.readouterr().out
    loss, marks = (
        next(line for line in report.splitlines() if line.startswith(start)) for start in ("loss ", " " * 21 + "^")
    )
    assert loss.index("█") == marks.rindex("^") == 6 + 25
    assert "non-finite at step 15, loss-spike at step 25" in report
    capture.export("report.html")
    assert "<title>loss-spike at step 25</title>" in (tmp_path / "report.html").read_text()
    assert main(["show", "run.db", "--step", "25"]) == 0
    assert re.search(r"loss 100\.\d+, waited .*\n.*#100 row100.bin", capsys.readouterr().out)
    assert main(["show", "run.db", "--step", "20", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"][0]["sources"] == [f"row{at}.bin" for at in range(80, 84)]
    assert main(["replay", f"{__name__}:spoilt", "run.db", "--step", "15"]) == 0
    assert re.search(r"non-finite.*test_journal.py:\d+\s+features = features \* spread", capsys.readouterr().out, re.S)
    assert main(["show", "run.db", "--step", "30"]) == 2
    assert "0 to 29" in " ".join(capsys.readouterr().err.split())


def spoilt():
    return DataLoader(Files(blank=61, costly=101), 4)
