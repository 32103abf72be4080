import itertools
import json
import random
import re
import secrets

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import datafetch
from datafetch.testing import assert_matches
from tests.analysis import cases
from tests.support import printed, seed
from tests.training import module_of


class Scale:
    def __init__(self, by):
        self._by = by

    def __call__(self, image):
        return image / self._by


def ops(**changes):
    steps = {
        "crop": T.RandomResizedCrop(32),
        "rare": T.RandomApply([T.GaussianBlur(3)], 0.1),
        "choice": T.RandomChoice([T.RandomInvert(), T.ColorJitter(0.5), T.ColorJitter(0, 0.5), T.Grayscale(3)]),
        "extra": None,
        "tensor": T.PILToTensor(),
        "scale": Scale(255),
        "norm": T.Normalize(0.5, 0.25),
    }
    return T.Compose([step for step in (steps | changes).values() if step])


def look(photos, value=0, batch_size=8, **changes):
    seed(value)
    return datafetch.peek(DataLoader(ImageFolder(photos, ops(**changes)), batch_size, shuffle=True))


@pytest.mark.parametrize("batch_size", [2, 8, 24])
def test_seeds_make_no_difference(photos, batch_size):
    captures = [look(photos, value, batch_size) for value in range(8)]
    assert [str(diff) for one in captures for other in captures if (diff := one.diff(other))] == []


@pytest.mark.parametrize(
    "build",
    [
        cases.targets.masked_language_modelling,
        cases.values.an_audio_front_end,
        cases.targets.mixup_and_cutmix,
        cases.targets.ragged_targets_and_kept_lists,
    ],
)
def test_seeds_make_no_difference_to_other_data(build):
    captures = [(seed(value), datafetch.peek(build()))[1] for value in range(6)]
    assert [str(diff) for one in captures for other in captures if (diff := one.diff(other))] == []


@pytest.mark.parametrize(
    ("changes", "kind", "op"),
    [
        ({"extra": T.RandomVerticalFlip()}, "added", "RandomVerticalFlip (transform.3)"),
        ({"norm": None}, "removed", "Normalize (transform.5)"),
        ({"crop": T.RandomResizedCrop(48)}, "settings", "RandomResizedCrop (transform.0)"),
        ({"scale": Scale(256)}, "values", "Scale (transform.4)"),
        ({"scale": Scale(torch.full((1,), 255, dtype=torch.float64))}, "dtype", "Scale (transform.4)"),
        ({"scale": Scale(torch.full((2, 1, 1, 1), 255))}, "shape", "Scale (transform.4)"),
        ({"batch_size": 12}, "shape", None),
    ],
)
def test_one_change_is_one_difference(photos, changes, kind, op):
    diff = look(photos).diff(look(photos, 1, **changes))
    assert [(one.kind, one.op) for one in diff] == [(kind, op)]
    assert diff.first.op == op
    assert "First difference" in printed(diff)
    assert "Time, which is no difference" in diff._repr_html_()
    assert json.loads(json.dumps(diff.to_dict(), allow_nan=False))["differs"]


def test_a_new_field():
    rows = [{"x": torch.rand(3)} for _ in range(8)]
    diff = datafetch.peek(rows).diff(datafetch.peek([{**row, "y": 1} for row in rows]))
    assert [one.message for one in diff] == ["load_sample now also gives the field y."]


def test_val_against_train(photos):
    finish = T.CenterCrop(32), T.ToTensor()
    train, val = (ImageFolder(photos, T.Compose([*finish, *more])) for more in ([T.Normalize(0.5, 0.5)], []))
    capture = datafetch.peek(module_of(train=DataLoader(train, 8, shuffle=True), val=DataLoader(val, 8)))
    diff = capture.select(split="train").diff(capture.select(split="val"))
    assert [(one.kind, one.op) for one in diff] == [("removed", "Normalize (transform.2)")]
    with pytest.raises(ValueError, match="second capture has no records"):
        capture.diff(capture.select(split="test"))


class Reorder:
    def __init__(self, order):
        self._order = order

    def __call__(self, image):
        return image[self._order()]


def test_an_op_that_now_reverses_the_channels(photos):
    rgb, bgr = (
        look(photos, at, scale=Reorder(lambda order=order: order), tensor=T.ToTensor(), choice=None)
        for at, order in enumerate(([0, 1, 2], [2, 1, 0]))
    )
    assert [(one.op, "channels" in one.message) for one in rgb.diff(bgr)] == [("Reorder (transform.3)", True)]


def test_channels_that_are_shuffled_at_random_are_no_difference(photos):
    ops = {"scale": Reorder(lambda: torch.randperm(3)), "tensor": T.ToTensor()}
    captures = [look(photos, value, **ops) for value in range(4)]
    assert [str(diff) for one in captures for other in captures if (diff := one.diff(other))] == []


def test_nor_is_a_random_swap_that_by_chance_went_the_other_way_each_time(photos):
    def look_with(first):
        seed(first + 1)
        orders = itertools.cycle([[0, 1, 2], [2, 1, 0]][::first])
        steps = T.Compose([T.CenterCrop(64), T.ToTensor(), Reorder(lambda: next(orders)), T.Normalize(0.5, 0.5)])
        return datafetch.peek(DataLoader(ImageFolder(photos, steps), 8))

    assert not look_with(1).diff(look_with(-1))


def reading(photos, step, shuffle=False):
    def load(path):
        return np.array(Image.open(path))[..., ::step].copy()

    return DataLoader(ImageFolder(photos, T.Compose([T.ToTensor(), T.RandomCrop(64)]), loader=load), 8, shuffle)


def test_a_loader_that_now_reads_bgr(photos, tmp_path):
    diff = datafetch.peek(reading(photos, 1)).diff(datafetch.peek(reading(photos, -1)))
    assert [(one.stage, "channels" in one.message) for one in diff] == [("load_sample", True)]
    assert_matches(reading(photos, 1, True), tmp_path / "base.db", update=True)
    assert not any(record.kept for record in datafetch.load(tmp_path / "base.db").records)
    assert_matches(reading(photos, 1, True), tmp_path / "base.db")
    with pytest.raises(AssertionError, match="channels"):
        assert_matches(reading(photos, -1, True), tmp_path / "base.db")


def test_it_is_said_where_channels_cannot_be_compared(photos):
    diff = datafetch.peek(reading(photos, 1)).diff(datafetch.peek(reading(photos, -1), budget="60kB"))
    assert not diff
    assert "channels was not compared" in diff.notes[-1]


class Signals(Dataset):
    def __init__(self, count=48, backwards=False, fresh=False):
        self.rows, self.backwards = np.random.default_rng(0).normal(size=(count, 40)).astype("float32"), backwards
        self.fresh = fresh

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index] + np.float32(random.random())
        if self.backwards and index % 4 == 0:
            row = row[::-1].copy()
        return row * np.float32(secrets.randbelow(100) / 1000 + 1) if self.fresh else row


def scanned(dataset, value=0):
    seed(value)
    return datafetch.scan(DataLoader(dataset, 8, shuffle=True))


def test_the_number_of_samples_is_compared_whatever_the_seeds():
    (difference,) = scanned(Signals(48)).diff(scanned(Signals(41), 1))
    assert (difference.kind, difference.message) == ("count", "The dataset had 48 samples, and has 41.")


def test_the_same_samples_under_the_same_draws_name_the_line_and_both_values():
    before, after = scanned(Signals()), scanned(Signals(backwards=True))
    (added,), (removed,) = before.diff(after), after.diff(before)
    assert added.line == removed.line
    assert "`row = row[::-1].copy()`, is where they part" in added.message
    assert "`row = row[::-1].copy()`, runs only in the first" in removed.message
    index, was, place, now = re.search(
        r"#(\d+), the value was (\S+) at \[(\d+)\], and is (\S+) ", added.message
    ).groups()
    row = Signals().rows[int(index)]
    assert float(now) - float(was) == pytest.approx(row[39 - int(place)] - row[int(place)], abs=0.01)
    assert "12 of 48 samples" in added.message


def test_other_seeds_are_said_to_leave_the_samples_uncompared():
    diff = scanned(Signals()).diff(scanned(Signals(), 1))
    assert not diff
    assert "same seeds" in diff.notes[-1]


def test_a_new_alarm_is_a_difference():
    before, after = (datafetch.scan(cases.invariants.the_action_is_a_copy_of_the_state(one)) for one in (False, True))
    assert "Only the second has the warning target-leak" in list(before.diff(after))[-1].message
    assert "Only the first has the warning target-leak" in list(after.diff(before))[-1].message


def test_a_baseline_guards_the_count_and_each_sample_within_a_tolerance(tmp_path):
    def check(dataset, **options):
        assert_matches(DataLoader(dataset, 8, shuffle=True), tmp_path / "base.db", **options)

    check(Signals(), update=True)
    rounded, spoilt = Signals(), Signals()
    rounded.rows = rounded.rows.astype("float16").astype("float32")
    spoilt.rows[::6] *= 1.2
    check(rounded)
    with pytest.raises(AssertionError, match=r"samples\s+with\s+the\s+same\s+draws"):
        check(spoilt)
    with pytest.raises(AssertionError, match=r"had\s+48\s+samples"):
        check(Signals(47))


def test_a_baseline_allows_for_randomness_that_no_seed_fixes(tmp_path):
    for update in (True, False):
        assert_matches(DataLoader(Signals(fresh=True), 8), tmp_path / "base.db", update=update)
    assert len(datafetch.load(tmp_path / "base.db").records) > 32
