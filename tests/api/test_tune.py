"""Sleeps make the slow parts, and only large gains are asserted: these are no tests of speed."""

import json
import os
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import datafetch
from datafetch.analysis.profile.tuning import TrialResult, Tuning
from datafetch.api.forks import in_forks
from datafetch.api.tune import resources, tuning
from datafetch.api.tune.timing import Run, Settings, timed_run
from tests.support import generator_states, printed, python
from tests.training import module_of


@pytest.fixture(autouse=True)
def two_cores_and_few_runs(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 2)
    monkeypatch.setattr(tuning, "_MOST_WORKERS_FOR_A_CORE", 2)
    monkeypatch.setattr(tuning, "_ONE_RUN", 0)
    monkeypatch.setattr(tuning, "_RUNS", 2)
    monkeypatch.setattr(tuning, "_FINALISTS", 1)


class Remote(Dataset):
    """Waits for each sample. In a worker, it first calls `in_worker`."""

    def __init__(self, in_worker=None, wait=0.01):
        self.in_worker, self.wait, self.loads = in_worker, wait, 0

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        self.loads += 1
        time.sleep(self.wait)
        extra = self.in_worker() if self.in_worker and get_worker_info() else None
        return torch.arange(8.0) + index + (extra or 0)


def reasons(found):
    return " ".join(one.ruled_out or "" for one in found.trials)


def test_waiting_calls_for_more_workers_than_cores_and_nothing_is_changed():
    loader = DataLoader(dataset := Remote(), 2, shuffle=True)
    before = generator_states(), dict(vars(loader))
    found = datafetch.tune(module_of(val=loader), split="val")
    assert (found.settings["num_workers"], found.gain > 2) == (4, True)
    assert len(next(iter(DataLoader(Remote(), 2, generator=torch.Generator(), **found.settings)))) == 2
    assert (generator_states(), vars(loader), dataset.loads) == (*before, 0)
    assert (found.trials[0].settings["num_workers"], found.trials[0].gains) == (0, [])
    assert max(map(len, printed(found).splitlines())) <= 80
    assert found._repr_html_().count("<svg") == len(found.trials)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["settings"] == found.settings


class Starting(Remote):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(0 if self.loads else 0.2)
        return super().__getitem__(index) + torch.rand(())


def test_a_short_epochs_start_counts_and_the_settings_fit_the_loaders_other_arguments():
    given = {"num_workers": 2, "prefetch_factor": 3, "timeout": 30}
    found = datafetch.tune(DataLoader(Starting(wait=0), 2, **given))
    assert found.gain > 3
    assert found.settings["persistent_workers"] or not found.settings["num_workers"]
    assert len(list(DataLoader(Starting(wait=0), 2, **given | found.settings))) == 4
    assert "random draws" in " ".join(found.notes)


def test_a_long_epochs_start_counts_in_proportion():
    class Long(Starting):
        def __len__(self):
            return 100_000

    settings = Settings(1, 2, False, False)
    short, long = (timed_run(DataLoader(kind(), 2), settings, 0.1, 0, 1) for kind in (Starting, Long))
    assert long.start_share < 0.01 < 0.3 < short.start_share


@pytest.mark.parametrize(
    ("in_worker", "reason"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: time.sleep(600), "did not end"),
        (lambda: 0.5, "other samples"),
    ],
    ids=["raises", "hangs", "differs"],
)
def test_a_trial_that_goes_wrong_is_ruled_out_and_reported(in_worker, reason, monkeypatch):
    monkeypatch.setattr(tuning, "_PATIENCE", 2 if reason == "did not end" else 9)
    found = datafetch.tune(DataLoader(Remote(in_worker), 2))
    assert (found.settings, found.gain) == ({}, 1.0)
    assert reason in reasons(found)
    assert reason in " ".join(printed(found).split())


def test_a_trial_that_takes_too_much_memory_is_ended(monkeypatch):
    held = []
    monkeypatch.setattr(resources, "_available", lambda: 400e6)
    found = datafetch.tune(DataLoader(Remote(lambda: held.append(np.ones(4_000_000)) or time.sleep(0.02)), 2))
    assert found.settings == {}
    assert "of memory" in reasons(found)


@pytest.mark.parametrize("is_sharded", [True, False])
def test_a_stream_gets_workers_only_if_it_shares_its_samples_among_them(is_sharded):
    class Stream(IterableDataset):
        def __iter__(self):
            worker = get_worker_info() if is_sharded else None
            for index in range(9000)[worker.id :: worker.num_workers] if worker else range(9000):
                time.sleep(0.01)
                yield torch.arange(40.0).sin() + index

    found = datafetch.tune(DataLoader(Stream(), 2))
    assert (found.settings.get("num_workers", 0) > 1) == is_sharded
    assert ("duplicated-samples" in reasons(found)) != is_sharded


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_the_callers_open_file_stays_where_it_was(mode, tmp_path):
    class Lines(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            file.seek(8 * index)
            return torch.tensor(list(file.read(8)))

    (tmp_path / "rows").write_bytes(bytes(range(128)))
    with open(tmp_path / "rows", mode, buffering=0) as file:
        file.seek(5)
        datafetch.tune(DataLoader(Lines(), 4), seconds=20)
        assert file.read(1) == b"\5"


def scripted(monkeypatch, rate_of):
    """Make the trials' rates up, to test the choice alone. `rate_of` gets the settings and the number of the run."""
    monkeypatch.setattr(tuning, "_RUNS", 4)
    monkeypatch.setattr(tuning, "timed_run", lambda _, one, __, run, ___: Run(rate_of(one, run), 0, None, 0, False))
    return datafetch.tune(DataLoader(Remote(wait=0), 2, num_workers=1))


def test_a_machine_that_gets_faster_is_no_gain(monkeypatch):
    assert scripted(monkeypatch, lambda _, run: 10 * 1.3**run).settings == {}


def test_one_lucky_run_is_no_gain(monkeypatch):
    assert scripted(monkeypatch, lambda _, run: 30 if run == 3 else 10).settings == {}


def test_of_equal_settings_the_cheaper_is_taken(monkeypatch):
    found = scripted(monkeypatch, lambda one, _: {0: 5, 1: 10, 2: 20, 4: 20.5}[one.num_workers])
    assert (found.settings, found.gain) == ({"num_workers": 2, "persistent_workers": False}, 2)


def test_ranks_share_the_nodes_cores_and_memory(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 16)
    alone = resources.Share()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (alone.cores, resources.Share().cores) == (16, 4)
    assert resources.Share().memory < alone.memory / 3


def test_it_keeps_to_its_time_and_leaves_no_process():
    began = time.monotonic()
    with pytest.raises(ValueError, match="too few batches in 1 s"):
        datafetch.tune(DataLoader(Remote(wait=600), num_workers=1), seconds=1)
    assert time.monotonic() - began < 30
    assert not [one for one in resources._children_of(os.getpid()) if os.getpgid(one) == one]


@pytest.mark.parametrize(
    ("source", "options", "error"),
    [
        (DataLoader([1]), {"seconds": 0}, "above 0"),
        (DataLoader([1]), {"split": "trian"}, "train"),
        (DataLoader(Remote(lambda: 1 / 0), num_workers=1), {}, "as it is: it raised ZeroDivisionError"),
        (DataLoader([]), {}, "no batch"),
    ],
)
def test_what_cannot_be_tuned_is_refused_with_its_cause(source, options, error):
    with pytest.raises(ValueError, match=error):
        datafetch.tune(source, **options)


def test_a_failures_text_stays_text():
    trials = [TrialResult(Settings(0, None, False, False)._asdict(), [2.0])]
    trials.append(TrialResult(Settings(2, 2, False, False)._asdict(), ruled_out="It raised <b>[bold]x\x1b[2J."))
    found = Tuning({}, 1.0, trials, [], [])
    assert ("<b>[bold]x" in printed(found), "\x1b[2J" in printed(found)) == (True, False)
    assert "<b>[bold]" not in found._repr_html_()


SCRIPT = """
import torch
from tests.api.test_tune import DataLoader, Remote

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in DataLoader(Remote(), 2, shuffle=True):
    model(batch).sum().backward()
    optimizer.step()
    open("trained", "w")
"""


def test_a_scripts_loader_is_tuned_and_nothing_is_trained(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = python("-m", "datafetch", "run", "--tune", "--seconds", "15", "--json", "train.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert max(one["settings"]["num_workers"] for one in json.loads(done.stdout)["trials"]) > 0
    assert not (tmp_path / "trained").exists()


def test_a_trial_without_workers_has_torchs_threads_also_after_the_caller_used_them():
    def multiplied():
        return float((torch.ones(600, 600) @ torch.ones(600, 600)).exp().isinf().sum()), torch.get_num_threads()

    def in_a_trial(threads):
        torch.set_num_threads(threads)
        return multiplied()

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = multiplied()
        assert in_forks(partial(in_a_trial, resources.Share().threads()), 60) == [expected] == [multiplied()]
    finally:
        torch.set_num_threads(before)
