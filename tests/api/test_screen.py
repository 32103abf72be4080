"""A scan of more samples than it records in detail."""

import itertools
import linecache
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from skimage import data as bundled
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info
from torchvision import transforms as T

import datafetch
from datafetch.recording.screen import chooser
from datafetch.recording.screen.columns import Columns
from datafetch.records.entry import Entry
from datafetch.records.identity import content_from, content_of
from datafetch.values.describe import describe
from tests.support import Items, Numbers, generator_states, noisy, outputs, printed, python, same, seed
from tests.training import module_of

SIZE, LATE = 800, 701
PHOTO = bundled.astronaut()


@pytest.fixture(autouse=True)
def little_detail(monkeypatch):
    monkeypatch.setattr(chooser, "FIRST_SAMPLES", 64)
    monkeypatch.setattr(chooser, "_EARLY_SAMPLES", 4)


def read(index, fault):
    if fault == "swallowed-error" and index == LATE:
        raise OSError("the file is cut short")
    top, left = divmod(index * 7, 110)
    patch = PHOTO[top::24, left::24][:16, :16]
    return patch.copy() if fault == "wraparound" and index == LATE else patch // 2


def make(index, fault):
    is_late = index == LATE
    try:
        image = read(index, fault)
    except OSError:
        image = np.zeros((16, 16, 3), np.uint8)
    image = image + np.uint8(90)
    image = image / np.float32(1 if fault == "value-range" and is_late else 255)
    spread = np.float32(not (fault == "non-finite" and is_late))
    image = image * spread / spread
    return torch.from_numpy(image).permute(2, 0, 1), 9999 if fault == "label-range" and is_late else index * 7 % 10


class Patches(Dataset):
    def __init__(self, fault=None, size=SIZE):
        self.fault, self.size = fault, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return make(index, self.fault)


class PatchStream(IterableDataset):
    def __init__(self, fault=None, size=SIZE):
        self.fault, self.size = fault, size

    def __iter__(self):
        worker = get_worker_info()
        for index in range(self.size)[worker.id :: worker.num_workers] if worker else range(self.size):
            yield make(index, self.fault)


def alarms(capture, **options):
    return [one for one in capture.check(ignore=["fixed-order"], **options) if one.severity != "info"]


FAULTS = ["non-finite", "swallowed-error", "wraparound", "value-range", "label-range"]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("fault", [None, *FAULTS])
@pytest.mark.parametrize(("kind", "workers"), [(Patches, 2), (PatchStream, 0), (PatchStream, 2)])
def test_one_late_sample_is_named(fault, kind, workers):
    capture = datafetch.scan(DataLoader(kind(fault), 16, shuffle=kind is Patches, num_workers=workers))
    found, judged = alarms(capture), capture.check().judged["train"]
    # Each worker of a stream counts its own samples.
    index = LATE // workers if kind is PatchStream and workers else LATE
    assert [(one.code, one.indices) for one in found] == ([(fault, [index])] if fault else [])
    assert judged["samples"] == SIZE
    assert judged["in_detail"] < SIZE / 2
    if fault == "non-finite":
        assert found[0].line_text == "image = image * spread / spread"


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("odd-sample", "frames = frames[:0]"),
        ("odd-sample", "tags = tags.repeat(7)"),
        ("misaligned-fields", "tags = tags[1:]"),
    ],
)
def test_late_samples_that_break_an_invariant_are_all_named_with_their_line(code, line):
    odd = list(range(LATE, LATE + 60, 6))

    class Utterances(Dataset):
        def __len__(self):
            return SIZE

        def __getitem__(self, index):
            length = 9 if index in odd and "repeat" in line else 8 + index * 7 % 60
            frames, tags = torch.arange(index, index + 3.0 * length).sin().view(-1, 3), torch.arange(length) % 5
            if index in odd and line == "frames = frames[:0]":
                frames = frames[:0]
            elif index in odd and line == "tags = tags[1:]":
                tags = tags[1:]
            elif index in odd:
                tags = tags.repeat(7)
            return {"features": frames, "labels": tags if code == "misaligned-fields" else tags[: len(tags) // 2]}

    capture = datafetch.scan(DataLoader(Utterances(), 4, collate_fn=list), "val")
    assert [(one.code, one.indices) for one in alarms(capture)] == [(code, odd)]
    assert alarms(capture)[0].line_text == line or "repeat" in line
    assert capture.check().judged["val"]["in_detail"] < SIZE / 2


def test_a_suspect_is_made_again_with_the_same_draws():
    drawn = []

    class Rarely(Dataset):
        def __len__(self):
            return SIZE

        def __getitem__(self, index):
            value = torch.rand(8) + random.random() + np.random.rand()
            if index == LATE:
                drawn.append(value.clone())
                value = (-value).log()
            return value

    seed()
    batches, drawn[:] = list(DataLoader(Rarely(), 16)), []
    seed()
    before, seen = generator_states(), []
    module = module_of(val=DataLoader(Rarely(), 16))
    module.on_after_batch_transfer = lambda batch, _: seen.append(batch) or batch
    (finding,) = (one for one in datafetch.scan(module).check() if one.code == "non-finite")
    assert linecache.getline(__file__, int(finding.line.rpartition(":")[2])).strip() == "value = (-value).log()"
    assert len(drawn) == 2
    assert same(*drawn)
    assert same(seen[len(batches) - 1], batches[-1])
    assert generator_states() == before


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_stream_that_cannot_be_read_again_still_has_its_sample_named():
    class Once(IterableDataset):
        source = itertools.count()

        def __iter__(self):
            return (make(index, "non-finite") for index in itertools.islice(self.source, SIZE))

    capture = datafetch.scan(DataLoader(Once(), 16))
    assert [(one.code, one.indices, one.line) for one in alarms(capture)] == [("non-finite", [LATE], None)]
    assert any("gave other samples when it was read again" in note for note in capture.notes)


def test_every_sample_that_raises_is_named():
    numbers = [0 if at % 50 == 7 else at + 1 for at in range(3000)]
    (finding,) = alarms(datafetch.scan(DataLoader(Items(numbers, lambda one: 1 / one), 16), "val"))
    assert (finding.code, finding.indices) == ("load-failure", list(range(7, 3000, 50)))


def test_a_new_part_and_a_new_form_are_seen_in_detail():
    rows = list(torch.rand(SIZE, 8))
    rows[LATE] = rows[LATE].double()
    dataset = ConcatDataset([Items(rows), Items(list(torch.rand(16, 8)))])
    recorded = {one.index for one in outputs(datafetch.scan(DataLoader(dataset, 16), "val"), "load_sample", epoch=0)}
    assert {LATE, SIZE} <= recorded
    assert len(recorded) < SIZE / 2


def test_the_choice_of_detail_is_the_same_each_time():
    def recorded():
        seed()
        capture = datafetch.scan(DataLoader(Numbers(SIZE, noisy()), 8, shuffle=True, num_workers=2))
        return sorted(one.index for one in outputs(capture, "load_sample", epoch=0))

    assert recorded() == recorded()


def test_a_leak_between_screened_samples_is_found_before_augmentation_and_survives_saving(tmp_path):
    pictures = [PHOTO[at % 40 * 12 :, at // 40 * 12 :][:20, :20].copy() for at in range(1200)]
    pictures = [one ^ np.random.randint(0, 4, one.shape, np.uint8) for one in pictures]
    steps = T.Compose([T.RandomCrop(16), T.ToTensor()])
    train, val = (list(map(Image.fromarray, some)) for some in (pictures[:SIZE], [*pictures[SIZE:], pictures[LATE]]))
    loaders = {"train": DataLoader(Items(train, steps), 16, shuffle=True), "val": DataLoader(Items(val, steps), 16)}
    capture = datafetch.scan(loaders)
    capture.save(tmp_path / "scan.db")
    for one in (capture, datafetch.load(tmp_path / "scan.db")):
        assert [found.indices for found in one.check() if found.code == "split-leak"] == [[400]]
        assert one.check().judged == capture.check().judged


def test_workers_that_repeat_each_other_late_are_found():
    class Overlapping(IterableDataset):
        def __iter__(self):
            own = torch.rand(400, 32, generator=torch.Generator().manual_seed(get_worker_info().id))
            yield from own
            yield from torch.rand(400, 32, generator=torch.Generator().manual_seed(9))

    found = alarms(datafetch.scan(DataLoader(Overlapping(), 16, num_workers=2)))
    assert "duplicated-samples" in [one.code for one in found]


def test_a_dataset_that_loads_whole_batches_is_screened():
    datasets = pytest.importorskip("datasets")
    rows = np.random.rand(SIZE, 8).astype("float32")
    rows[LATE, 3] = np.inf
    table = datasets.Dataset.from_dict({"x": rows, "label": np.arange(SIZE) % 3}).with_format("torch")
    capture = datafetch.scan(DataLoader(table, 16, shuffle=True))
    assert [(one.code, one.indices) for one in alarms(capture)] == [("non-finite", [LATE])]
    assert capture.check().judged["train"]["in_detail"] < SIZE / 2


def test_a_transfer_hook_that_spoils_a_screened_batch_is_found():
    module = module_of(val=DataLoader(Numbers(SIZE), 16))
    module.on_after_batch_transfer = lambda batch, _: [batch[0] / (batch[1][:, None] != LATE), batch[1]]
    (finding,) = alarms(datafetch.scan(module))
    assert finding.code == "non-finite"
    assert LATE in finding.indices


def test_the_findings_say_how_much_was_seen_in_detail():
    loader = DataLoader(TensorDataset(torch.rand(SIZE, 4)), 16, shuffle=True)
    capture = datafetch.scan(loader)
    findings = capture.check(extra=[lambda _: []])
    count = findings.judged["train"]["in_detail"]
    assert f"{SIZE} samples of train (all screened, {count} in detail)" in " ".join(printed(findings).split())
    assert any(f"own checks saw the records of {count} samples" in note for note in findings.notes)
    screened = min(set(range(SIZE)) - {one.index for one in capture.records})
    with pytest.raises((LookupError, ValueError), match="detail='all'"):
        datafetch.replay(loader, capture, index=screened)
    whole = datafetch.scan(loader, detail="all")
    assert len(outputs(whole, "load_sample", epoch=0)) == SIZE
    assert not whole.notes
    with pytest.raises(ValueError, match="detail 'some'"):
        datafetch.scan(loader, detail="some")


def test_ctrl_c_gives_the_findings_so_far_and_the_error_was_printed_before(capsys):
    class Interrupted(IterableDataset):
        def __iter__(self):
            yield from (torch.rand(4) / (at != 5) for at in range(SIZE))
            raise KeyboardInterrupt

    capture = datafetch.scan(DataLoader(Interrupted(), 16))
    assert "non-finite" in capsys.readouterr().err
    assert [(one.code, one.indices) for one in alarms(capture)] == [("non-finite", [5])]
    assert capture.check().judged["train"]["samples"] == SIZE


def test_a_plain_loader_needs_neither_lightning_nor_transformers():
    code = (
        "import sys, torch, datafetch\n"
        "datafetch.scan(torch.utils.data.DataLoader(torch.rand(3000, 4), 64, True)).check().show()\n"
        "print('imported:', list({'lightning', 'pytorch_lightning', 'transformers'} & set(sys.modules)))"
    )
    assert "imported: []" in python("-c", code).stdout


numbers = arrays.arrays(st.sampled_from(["uint8", "int64", "float32", "float64", "bool"]), arrays.array_shapes())
leaves = numbers | numbers.map(torch.from_numpy) | st.integers() | st.floats() | st.text(max_size=5) | st.none()
samples = leaves | st.tuples(leaves, leaves) | st.dictionaries(st.sampled_from(["image", "label", "id"]), leaves)


@given(st.lists(samples, min_size=1, max_size=4))
def test_the_screen_and_the_records_agree_on_a_samples_content(values):
    columns = Columns(frozenset())
    for row, value in enumerate(values):
        columns.add(row, value)
    columns.finish()
    recorded = [content_of([Entry("load_sample", None, 0, summary=describe(value))]) for value in values]
    assert [content_from([parts]) for parts in columns.parts().values()] == recorded
