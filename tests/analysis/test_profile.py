"""Sleeps make the slow parts, and only lower bounds and rankings are asserted: these are no tests of speed."""

import json
import os
import subprocess
import sys
import time
from itertools import pairwise

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import datafetch
from datafetch.analysis.profile.pace import Pace, verdict_of
from datafetch.recording.clocks import queued_time
from datafetch.records.log import BatchLog, Origin, Timing
from tests.support import Chain, Numbers, printed
from tests.training import Data


def slow(value):
    time.sleep(0.2 if value[0] == 9 else 0.01)
    return value


def recorded(loader, step=0.0, **options):
    loader = datafetch.wrap(loader)
    with loader.data_fetcher.enable("light", **options):
        for _ in loader:
            time.sleep(step)
    return loader.data_fetcher.capture


@pytest.mark.parametrize("workers", [0, 2])
def test_the_slow_op_and_sample_are_named_by_self_time(workers):
    profile = recorded(DataLoader(Numbers(32, Chain(torch.neg, torch.neg, slow)), 4, num_workers=workers)).profile()
    top = profile.ops[0]
    assert (top.op, top.calls, top.slowest[0][0]) == ("slow (transform.steps.2)", 32, 9)
    assert top.median >= 0.01
    assert sum(row.share for row in profile.ops) == pytest.approx(1)
    assert {"load_sample", "collate", "Chain (transform)"} <= {row.op for row in profile.ops}
    assert profile.wait_share > 0.5
    assert "waits for data" in profile.verdict
    assert "slow (transform.steps.2) takes" in profile.verdict
    assert "first batch" in profile.startup
    assert profile.overhead > 0
    assert max(map(len, printed(profile).splitlines())) <= 80
    assert "slow (transform.steps.2)" in profile._repr_html_()
    json.dumps(profile.to_dict(), allow_nan=False)


class Slow(Numbers):
    """A sleep takes 1 part of a sample's time, and a read from a slow disk 3 parts."""

    def __getitem__(self, index):
        value = torch.ones(2)
        time.sleep(0.01)
        value = value + self.read(index)
        return self.transform(value) if self.transform else value

    def read(self, index):
        return time.sleep(0.15 if index == 9 else 0.025) or index


@pytest.mark.parametrize("workers", [0, 2])
def test_the_slow_lines_are_named(workers):
    capture = recorded(DataLoader(Slow(24, torch.neg), 2, num_workers=workers), lines=True)
    profile = capture.profile()
    read, sleep = profile.lines[:2]
    assert (read.op[:17], sleep.op) == ("return time.sleep", "time.sleep(0.01)")
    assert read.line == f"{__file__}:{Slow.read.__code__.co_firstlineno + 1}"
    assert read.share > sleep.share > 0.1
    assert read.median >= 0.025
    assert read.line in profile.verdict
    assert max(map(len, printed(profile).splitlines())) <= 80
    assert "time.sleep(0.01)" in printed(profile)
    assert json.loads(json.dumps(profile.to_dict()))["lines"][1]["line"] == sleep.line
    assert (read.calls, read.slowest[0][0]) == (24, 9)
    assert sum(row.share for row in profile.lines) == pytest.approx(1, abs=0.15)


def test_the_shares_of_lines_hold_where_the_budget_dropped_some():
    capture = recorded(DataLoader(Slow(9), 1), lines=True)
    room = capture._selection.store.statement_room
    room.shrink_to(room.used // 2)
    lines = capture.profile().lines
    assert lines[0].calls < 6
    assert sum(row.share for row in lines) > 0.7


def test_the_verdict_names_a_slow_op_and_not_its_line():
    profile = recorded(DataLoader(Numbers(16, slow), 4), lines=True).profile()
    assert profile.lines[0].op.startswith("time.sleep")
    assert "slow (transform) takes" in profile.verdict


def test_the_trace_has_statements(tmp_path):
    datafetch.peek(DataLoader(Slow(2, torch.neg), 2)).export(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    sleeps = [event for event in events if event["name"] == "time.sleep(0.01)"]
    assert [(event["args"]["index"], event["dur"] >= 10_000) for event in sleeps] == [(0, True), (1, True)]
    assert sleeps[0]["args"]["line"].startswith(__file__)


def pace(workers, making, cpu, wait, step, queued=0.0):
    found = Pace("train", {"workers": workers, "cores": 4})
    for batch in range(10):
        timing = Timing(making=making, cpu=cpu, wait=wait, step=step, queued=queued)
        found.add(BatchLog(b"", 0, Origin(batch=batch), worker=0 if workers else None, indices=[0], timing=timing))
    return found


@pytest.mark.parametrize(("wait", "queued"), [(0.8, 0.0), (0.8, 0.4), (0.001, 0.0)])
def test_the_verdict_says_what_was_measured_and_predicts_nothing(wait, queued):
    rows = [("train", "A", "per_sample_transform", 3.0), ("train", "B", "per_sample_transform", 1.0)]
    verdict, _ = verdict_of({("train", 0, 0): pace(0, 0.8, 0.4, wait, 0.2, queued)}, rows)
    if wait < 0.1:
        assert verdict == "Data is not the bottleneck: the train loop waits for it 0% of the time."
    else:
        assert verdict.startswith("The train loop waits for data 80% of the time. A takes 75% of the loading.")
        assert ("cores are busy" in verdict, "--tune" in verdict, "×" in verdict) == (bool(queued), True, False)


@pytest.mark.skipif(queued_time() is None, reason="needs Linux's scheduler statistics")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_busy_core_is_not_taken_for_io(workers):
    def compute(value):
        until = time.thread_time() + 0.005
        while time.thread_time() < until:
            pass
        return value

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    rivals = [subprocess.Popen([sys.executable, "-c", "for _ in range(10**9): pass"]) for _ in range(2)]
    try:
        profile = recorded(DataLoader(Numbers(24, compute), 4, num_workers=workers)).profile()
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.kill()
            rival.wait()
    assert "The cores are busy" in profile.verdict


def test_lazy_decoding_has_a_row_of_its_own(photos):
    dataset = ImageFolder(photos, T.Compose([T.CenterCrop(8), T.ToTensor()]), loader=Image.open)
    capture = recorded(DataLoader(dataset, 4))
    rows = {row.op: row for row in capture.profile().ops}
    assert rows["decode (lazy images)"].calls == 24
    assert rows["decode (lazy images)"].slowest[0][1].endswith(".jpg")
    for record in capture.select(op="CenterCrop").records:
        assert record._entry.own + record._entry.decode == pytest.approx(record.duration)


def test_dropped_batches_still_count():
    profile = recorded(DataLoader(Numbers(800, torch.neg), 2), budget="50kB").profile()
    assert {row.op: row.calls for row in profile.ops}["neg (transform)"] == 800
    assert "dropped" in profile.notes[0]


def test_a_peek_has_a_transfer_row_and_admits_too_few_batches():
    profile = datafetch.peek(Data(), "train").profile()
    assert "transfer" in {row.op for row in profile.ops}
    assert "Too few batches" in profile.verdict


def test_the_trace_has_nested_spans_on_a_track_for_each_worker(tmp_path):
    recorded(DataLoader(Numbers(16, Chain(torch.neg, torch.abs)), 2, num_workers=2)).export(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert sorted(tracks.values()) == ["consumer", "train worker 0", "train worker 1"]
    assert sum(event["name"].startswith("neg") for event in events) == 16
    for track in tracks:
        spans = [(one["ts"], one["ts"] + one["dur"]) for one in events if one["ph"] == "X" and one["tid"] == track]
        assert all(one[0] <= other[0] for one, other in pairwise(spans))
        assert not [
            (one, other) for one in spans for other in spans if one[0] < other[0] < one[1] - 0.01 < other[1] - 0.02
        ]
