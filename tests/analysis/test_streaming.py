"""A scan judges every sample, wherever it stands and whether or not it is kept, and says what it did not judge."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision import transforms as T

import datafetch
from tests.analysis.material import IMAGENET, Made, chain, coins, photos
from tests.support import Items, printed
from tests.training import module_of

SIZE, LATE = 420, range(300, 420)


def scanned(make, op, *, size=SIZE, shuffle=False, **options):
    """Sample i is `make(i)`, and then goes through `op`."""
    return datafetch.scan(DataLoader(Made(range(size), op, make), 20, shuffle=shuffle), **options)


def alarms(capture, **options):
    findings = capture.check(ignore="fixed-order", **options)
    assert not [why for why in findings.skipped.values() if "fault in datafetch" in why]
    return {finding.code: finding.indices for finding in findings.alarms}


def brighten(image):
    return image + np.uint8(70)


def bright_at(*indices):
    return lambda at: np.random.default_rng(at).integers(0, 256 if at in indices else 150, (8, 8, 3), dtype="uint8")


@pytest.fixture(scope="module")
def overflow():
    return scanned(bright_at(401), brighten, budget="150kB")


def test_one_late_sample_is_found_past_the_budget(overflow):
    assert not overflow.select(index=379).records
    assert alarms(overflow) == {"wraparound": [401]}
    assert overflow.check().judged["train"] == {
        "batches": 21,
        "samples": 420,
        "with_statistics": 420,
        "with_values": 420,
        "in_detail": 420,
    }
    assert not overflow.check().notes


def test_the_first_example_of_a_fault_keeps_its_values(overflow):
    assert overflow.select(index=401, op="brighten").records[0].value.min() < 70
    assert alarms(overflow.select(index=range(400, 410))) == {"wraparound": [401]}
    assert "only the kept samples were judged again: 10," in overflow.select(index=range(400, 410)).check().notes[-1]


def test_verdicts_are_saved_ignored_and_selected(overflow, tmp_path):
    overflow.save(tmp_path / "all.db")
    assert datafetch.load(tmp_path / "all.db").check().to_dict() == overflow.check().to_dict()
    assert "wraparound" not in [finding.code for finding in overflow.check(ignore="wraparound")]
    assert not overflow.select(split="val").check()
    overflow.select(batch=0).save(tmp_path / "part.db")
    assert alarms(datafetch.load(tmp_path / "part.db")) == {}


def test_the_verdicts_of_ranks_are_merged():
    loader = DataLoader(Made(range(700), brighten, bright_at(690, 691)), 25)
    capture = datafetch.scan(loader, split="val", fabric=datafetch.FabricConfig(accelerator="cpu", devices=2))
    (finding,) = capture.check()
    assert "in 2 of 700 samples: #690, #691." in finding.message
    assert alarms(capture.select(rank=1)) == {"wraparound": [691]}


PHOTOS, COINS = photos(SIZE, height=24, width=20), coins(40)


def with_mask(at):
    return {"image": torch.rand(3, 16, 16), "seg": (torch.arange(256).reshape(1, 16, 16) // 90 * 3).float(), "at": at}


def blur_late_masks(sample):
    return {**sample, "seg": F.avg_pool2d(sample["seg"], 3, 1, 1) if sample["at"] == 333 else sample["seg"]}


def flip_late_images(sample):
    return {**sample, "image": sample["image"][::-1].copy() if sample["at"] in LATE else sample["image"]}


def reshape_late_images(sample):
    image, at = sample
    return (image.reshape(3, 24, 20) if at in LATE else image.transpose(2, 0, 1).copy()), at % 3


LATE_FAULTS = {
    "mask-values": (with_mask, blur_late_masks),
    "unpaired-transform": (lambda at: {**COINS[at % 40], "boxes": 0, "at": at}, flip_late_images),
    "scrambled-layout": (lambda at: (PHOTOS[at], at), reshape_late_images),
    "double-scaling": (lambda at: PHOTOS[at] / np.float32(255 if at in LATE else 1), lambda image: image / 255),
    "value-range": (
        lambda at: torch.tensor(PHOTOS[at]).permute(2, 0, 1) / (1 if at in LATE else 255),
        T.Normalize(*IMAGENET),
    ),
}


@pytest.mark.parametrize("code", LATE_FAULTS)
def test_a_fault_of_the_last_samples_is_found(code):
    found = alarms(scanned(*LATE_FAULTS[code], budget="1MB"))
    assert list(found) == [code]
    assert set(found[code]) <= set(LATE)


@pytest.mark.parametrize("code", ["double-scaling", "value-range", "scrambled-layout"])
def test_so_is_one_of_a_source_that_is_shuffled_in(code):
    found = alarms(scanned(*LATE_FAULTS[code], shuffle=True))
    assert list(found) == [code]
    assert set(found[code]) <= set(LATE)
    assert len(found[code]) > 0.8 * len(LATE)


def test_dark_photos_among_others_are_no_source_of_their_own():
    def load(at):
        return (PHOTOS[at] // (200 if at % 4 else 1)).astype("float32")

    assert alarms(scanned(load, chain(lambda image: image / 255), size=100)) == {}


@pytest.mark.parametrize(("unlabelled", "severities"), [(range(700, 1000), ["warning"]), (range(0, 1000, 4), [])])
def test_a_late_source_without_labels_is_found(unlabelled, severities):
    ids = torch.randint(5, 999, (1000, 6))
    rows = [{"ids": row, "labels": row * 0 - 100 if at in unlabelled else row + 1} for at, row in enumerate(ids)]
    assert [one.severity for one in datafetch.scan(DataLoader(rows, 100)).check(ignore="fixed-order")] == severities


def test_roles_given_to_a_scan_judge_all_and_later_ones_say_that_they_do_not(tmp_path):
    scanned(with_mask, blur_late_masks, roles={"seg": "other"}).save(tmp_path / "scan.db")
    capture = datafetch.load(tmp_path / "scan.db")
    assert (alarms(capture), capture.check().roles["train"]["seg"], capture.check().notes) == ({}, "other", [])
    again = capture.check(roles={"seg": "mask"})
    assert "mask-values" in [finding.code for finding in again]
    assert "only the kept samples were judged again: 420, of which 260 have values" in again.notes[0]
    for look in (datafetch.peek, datafetch.scan):
        with pytest.raises(ValueError, match="Unknown field 'mask'"):
            look([{"seg": 1}], roles={"mask": "mask"})


def test_no_findings_says_how_much_was_judged_and_the_table_counts_each_sample_once():
    loader = DataLoader(torch.rand(150, 4), 16, shuffle=True)
    capture = datafetch.scan(loader)
    assert "No findings. Judged: 150 samples of train." in printed(capture.check())
    assert "10 batches, 150 samples" in printed(capture)
    assert "5 batches, 80 samples" in printed(capture.select(epoch=1))
    assert capture.select(epoch=1).check().judged["train"]["samples"] == 80
    assert "stopped after 3 batches" in datafetch.scan(loader, batches=3).check().notes[0]


def test_values_that_do_not_fit_on_their_way_are_said(monkeypatch):
    monkeypatch.setattr("datafetch.api.scan._IN_FLIGHT", 0)
    findings = datafetch.scan(DataLoader(torch.rand(8, 50_000), 8), split="val", budget="200kB").check()
    assert 0 < findings.judged["val"]["with_values"] < 8
    assert "too large to copy whole" in findings.notes[0]


def test_judged_values_are_freed_at_once():
    loader = DataLoader(Made(range(200), torch.neg, lambda _: torch.rand(3, 128, 128)), 4)
    gc.disable()
    tracemalloc.start()
    try:
        datafetch.scan(loader, budget="1MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert peak < 25_000_000  # all values together are 118 MB


@pytest.mark.parametrize("collate", [None, list])
def test_nan_past_the_cut_of_a_summary_names_its_sample_and_op(collate):
    def spoil(row):
        return {**row, "c90": float("nan")} if row["c0"] == 67 else row

    rows = [{f"c{column}": float(at + column) for column in range(100)} for at in range(70)]
    findings = datafetch.scan(DataLoader(Items(rows, spoil), 70, collate_fn=collate), split="val").check()
    assert [(one.code, one.indices, one.op) for one in findings] == [("non-finite", [67], "spoil (transform)")]
    assert "(36 more items), only NaN and inf were looked for" in findings.notes[0]


def leaks(train, val, **options):
    module = module_of(train=DataLoader(train, 50), val=DataLoader(val, 50))
    return alarms(datafetch.scan(module, **options)).get("split-leak")


def test_shared_files_are_found_past_the_budget():
    class Files(Items):
        def __init__(self, numbers):
            super().__init__(numbers, lambda _: torch.rand(3))
            self.paths = [f"/photos/{number}.jpg" for number in numbers]

    assert leaks(Files(range(600)), Files(range(598, 650)), budget="100kB") == [0, 1]


def test_twins_in_train_hide_no_leak_and_a_placeholder_is_none():
    train, val = torch.randn(500, 6), torch.randn(100, 6)
    train[400:440], train[450:460] = train[:40].clone(), train[499].clone()
    val[:3], val[50] = train[100:103], train[499]
    assert leaks(TensorDataset(train), TensorDataset(val)) == [0, 1, 2]


def test_scaled_categories_that_repeat_by_chance_are_no_leak():
    rows = (torch.randint(0, 4, (600, 6), generator=torch.Generator().manual_seed(0)) - 1.5) / 1.1
    assert leaks(TensorDataset(rows[:500]), TensorDataset(rows[500:])) is None


def test_constant_rows_are_told_apart_but_one_blank_is_no_leak():
    class Whole(IterableDataset):
        def __iter__(self):
            return (torch.full((3,), float(at)) for at in torch.randperm(40))

    assert "duplicated-samples" in alarms(datafetch.scan(DataLoader(Whole(), 8, num_workers=2)))
    train, val = torch.rand(2, 50, 6).index_fill(1, torch.tensor(7), 0)
    assert leaks(train, val) is None


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("scales_val", [True, False])
def test_a_drifting_series_is_a_mismatch_only_without_its_scaler(columns, scales_val):
    raw = (np.random.default_rng(columns).normal(0.3, 1, (400, columns)).cumsum(axis=0)).astype("float32")
    scaled = (raw - raw[:300].mean(0)) / raw[:300].std(0)
    train, val = [scaled[at : at + 20] for at in range(280)], scaled if scales_val else raw
    module = module_of(train=DataLoader(train, 40), val=DataLoader([val[at : at + 20] for at in range(300, 380)], 40))
    assert list(alarms(datafetch.scan(module))) == ["split-mismatch"] * (not scales_val)


def test_solarising_the_brightest_levels_is_no_overflow():
    def load(_):
        return np.array([*range(0, 60, 2), 254, 255], "uint8").repeat(2).reshape(8, 8)

    assert alarms(scanned(load, lambda image: np.where(image > 200, 255 - image, image), size=8)) == {}


def test_lazy_samples_are_said_to_be_unjudged_and_are_no_twins():
    class Clip:
        def __getitem__(self, frame):
            raise AssertionError("it was decoded")

    module = module_of(**{split: DataLoader([Clip()], collate_fn=list) for split in ("train", "val")})
    findings = datafetch.scan(module).check()
    assert not findings
    assert "the sample was not judged (not read" in findings.notes[0]
