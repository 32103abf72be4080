"""What `capture.lines` holds."""

import functools
import linecache
import time
import weakref

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset
from torchvision import transforms as T

import datafetch
from tests.support import generator_states, ops_of, outputs, same, seed


def lines_of(capture, **filters):
    return {record.op: record for record in capture.select(**filters).lines}


def peek(getitem, size=2, **attributes):
    """Peek at a dataset that has this `__getitem__`."""
    dataset = type("Inline", (Dataset,), {"__getitem__": getitem, "__len__": lambda self: size})()
    vars(dataset).update(attributes)
    return datafetch.peek(dataset)


def brighten(image, by):
    image = image + by
    return np.clip(image, 0, 1)


class Photos(Dataset):
    def __init__(self, root):
        self.root, self.names = root, sorted(path.relative_to(root).with_suffix("").parts for path in root.glob("*/*"))
        self.transform = T.Compose([T.ToTensor(), T.RandomHorizontalFlip()])

    def __len__(self):
        return 8

    def __getitem__(self, index):
        image = cv2.imread(f"{self.root}/{'/'.join(self.names[index])}.jpg")
        top = np.random.randint(8)
        image = image[top : top + 32, :32]
        image = brighten(image / 255, 0.1)
        image[:4] = 0
        if index < 0:
            raise ValueError(index)
        return self.transform(image), index


def stack(samples):
    images, labels = zip(*samples, strict=True)
    images = torch.stack(images)
    return images.float(), torch.tensor(labels)


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_an_inline_dataset_line_by_line(photos, start, tmp_path):
    runs = []
    for lines in (None, False, True):
        seed()
        options = {"num_workers": 1, "multiprocessing_context": start if lines else "fork"} if start else {}
        loader = datafetch.wrap(DataLoader(Photos(photos), 4, collate_fn=stack, **options))
        if lines is None:
            runs.append((list(loader), generator_states()))
            continue
        with loader.data_fetcher.enable(lines=lines):
            runs.append((list(loader), generator_states(), loader.data_fetcher.capture))
    assert same(runs[0], runs[1][:2])
    assert same(runs[0], runs[2][:2])
    without, capture = runs[1][2], runs[2][2]
    assert not without.lines
    assert [(one.stage, one.op, one.summary, one.line) for one in capture.records] == [
        (one.stage, one.op, one.summary, None) for one in without.records
    ]
    capture.save(tmp_path / "lines.db")
    for source in (capture, datafetch.load(tmp_path / "lines.db")):
        read, top, crop, added, clipped, brightened, blanked, returned = source.select(index=5).lines[:8]
        assert [one.op for one in (top, crop, added, clipped, blanked, returned)] == [
            *("top = np.random.randint(8)", "image = image[top : top + 32, :32]", "image = image + by"),
            *("return np.clip(image, 0, 1)", "image[:4] = 0", "return self.transform(image), index"),
        ]
        file, _, number = crop.line.rpartition(":")
        assert linecache.getline(file, int(number)).strip() == crop.op
        assert same(crop.value, read.value[top.value : top.value + 32, :32].copy())
        assert brightened.value[:4].min() > 0
        assert not blanked.value[:4].any()
        assert brightened.duration >= added.duration + clipped.duration
        assert (crop.stage, returned.stage) == ("load_sample", "per_sample_transform")
        assert crop.files == [crop.source] == [str(sorted(photos.glob("*/*"))[5])]
        collated = lines_of(source, stage="collate", batch=1)
        assert collated["images = torch.stack(images)"].value.shape == (4, 3, 32, 32)
        assert list(collated["images, labels = zip(*samples, strict=True)"].value) == ["images", "labels"]
        assert not source.notes


def test_changes_in_place_are_recorded_and_statements_that_change_nothing_are_not():
    def getitem(self, index):
        sample = {"image": torch.ones(3), "tokens": [1]}
        image = sample["image"]
        image.mul_(2).add_(1)
        image += 1
        torch.neg(image, out=image)
        sample["tokens"].append(2)
        sample.keys()
        del sample["tokens"]
        self.rows[index] *= 5
        self.latest = image.sum()
        torch.flip(image, [0])
        time.sleep(0.001)
        return sample

    lines = lines_of(peek(getitem, rows=np.ones((2, 2))), index=1)
    assert [lines[text].value.tolist()[0] for text in list(lines)[1:5]] == [1, 3, 4, -4]
    assert lines['sample["tokens"].append(2)'].value["tokens"] == [1, 2]
    assert list(lines['del sample["tokens"]'].value) == ["image"]
    assert lines["self.rows[index] *= 5"].value.tolist() == [5, 5]
    assert lines["self.latest = image.sum()"].value == -12
    assert lines["torch.flip(image, [0])"].value.tolist() == [-4] * 3
    assert not {"sample.keys()", "time.sleep(0.001)", "return sample"} & lines.keys()


def test_a_long_loop_gives_a_count_and_its_last_value():
    def getitem(self, index):
        total, tokens, image, row = 0, [], np.zeros((100, 100)), np.zeros(3)
        for step in range(1000):
            total += step
            tokens.append(step)
            image = image + 1
            image = image * 1
            row = row + 2
        for view in range(2):
            crop = image[view]
        return crop

    capture = peek(getitem, size=1)
    lines = lines_of(capture)
    assert len(capture.lines) == 11
    assert {lines[text].params["count"] for text in list(lines)[1:7]} == {1000}
    assert (lines["for step in range(1000):"].value, lines["total += step"].value) == (999, 499500)
    assert lines["tokens.append(step)"].value == list(range(1000))
    assert (lines["image = image * 1"].value.max(), lines["row = row + 2"].value.max()) == (1000, 2000)
    overwritten = lines["image = image + 1"]
    assert (overwritten.value.max(), overwritten.note) == (8, "It ran 1,000 times, and this is the value of run 8.")


def test_no_value_lives_longer_than_it_would():
    def getitem(self, index):
        image = np.ones((80, 80))
        first = weakref.ref(image)
        image = image + 1
        alive = [first() is not None]
        for _ in range(20):
            image = image + 1
        second = weakref.ref(image)
        del image
        alive.append(second() is not None)
        grown = np.zeros(2)
        grown.resize(4)  # NumPy refuses this if anything else refers to the array
        with datafetch.op("block"):
            third = weakref.ref(grown)
            grown = grown + 1
            alive.append(third() is not None)
        return alive

    assert outputs(peek(getitem), "per_sample_transform")[0].value == [False] * 3


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Shift(torch.nn.Module):
    def forward(self, value):
        shifted = value + 1
        return shifted


class Everywhere(Dataset):
    def __init__(self):
        self.transform = T.Compose([Shift(), T.Lambda(lambda value: value * 2), functools.partial(brighten, by=0)])

    def __len__(self):
        return 2

    @property
    def base(self):
        from_property = torch.zeros(1)
        return from_property

    @staticmethod
    @logged
    def decorated(value):
        from_decorated = value - 1
        return from_decorated

    def __getitem__(self, index):
        def nested(value):
            from_nested = value * 1
            return from_nested

        (value,) = map(nested, [self.decorated(self.base)])
        return self.transform(value)


@pytest.mark.parametrize("wrap", [lambda one: Subset(one, [1]), lambda one: ConcatDataset([one] * 40)])
def test_ops_bodies_and_helpers_of_every_kind_are_traced(wrap):
    capture = datafetch.peek(wrap(Everywhere()))
    texts = " ".join(lines_of(capture, index=0))
    for part in ("from_property =", "from_decorated =", "from_nested =", "shifted =", "value * 2", "image + by"):
        assert part in texts
    assert list(lines_of(capture, index=0, op="Shift")) == ["shifted = value + 1"]


class Rows(IterableDataset):
    def read(self):
        for number in range(8):
            row = torch.full((2,), float(number))
            yield row

    def __iter__(self):
        for row in self.read():
            doubled = row * 2
            yield doubled


class Returned(Rows):
    def __iter__(self):
        return self.read()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Rows, Returned])
def test_a_stream_is_traced_sample_by_sample(kind, workers):
    capture = datafetch.peek(DataLoader(kind(), 2, num_workers=workers), batches=2)
    rows = capture.select(op="row = torch.full((2,), float(number))").lines
    assert [(one.index, one.value[0].item()) for one in rows] == [(at, at) for at in range(4)]
    assert len(capture.select(op="doubled = row * 2").lines) == (4 if kind is Rows else 0)
    assert not capture.notes


def test_a_stream_that_began_before_lines_were_asked_for_is_said_to_be_unseen():
    loader = datafetch.wrap(DataLoader(Rows(), 2))
    batches = iter(loader)
    with loader.data_fetcher.enable(lines=True):
        next(batches)
    assert loader.data_fetcher.capture.notes == [
        "The lines of Rows.__iter__ were not seen, as it began before lines were recorded."
    ]


def plus_one(value):
    result = value + 1
    return result


def test_compiled_code_and_code_without_source_are_left_alone_and_said_to_be():
    namespace, compiled = {}, torch.compile(lambda value: plus_one(value) * 2, backend="eager", fullgraph=True)
    exec("def made(value):\n    return value + 1", namespace)

    def getitem(self, index):
        value = plus_one(torch.ones(2))
        value = compiled(value)
        value = namespace["made"](value)
        return plus_one(value)

    capture = peek(getitem)
    assert outputs(capture, "per_sample_transform")[0].value.tolist() == [8, 8]
    assert len(capture.select(index=0, op="result = value + 1").lines) == 2
    assert capture.notes == [
        "The lines of <lambda> were not seen, as it is compiled.",
        "The lines of made were not seen, as it has no source file.",
    ]


def test_what_the_dataset_stores_whole_is_not_read_for_each_statement(tmp_path):
    np.save(tmp_path / "volume.npy", np.ones((2000, 1000), np.float32))

    def getitem(self, index):
        table = self.table
        volume = np.load(tmp_path / "volume.npy", mmap_mode="r")
        with open(tmp_path / "volume.npy", "rb") as file:
            file.read(1)
        return table[index] + volume[index]

    *large, file, result = peek(getitem, size=1, table=np.ones((2000, 1000))).lines
    assert [(one.kept, one.summary.fields[0].max, one.summary.fields[0].shape) for one in large] == [
        (False, None, (2000, 1000))
    ] * 2
    assert "too large" in large[0].summary.fields[0].note
    assert (file.kept, file.summary.type, result.value.max()) == (False, "BufferedReader", 2)


def test_the_files_of_a_sample_are_those_that_were_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (4, 4)).save("a.png")
    Image.new("L", (4, 4)).save("b.png")
    np.save("c.npy", np.ones(2))
    torch.save(torch.ones(2), "d.pt")
    for name in ("e.txt", "only_looked_at.txt"):
        (tmp_path / name).write_text("text")

    def getitem(self, index):
        (tmp_path / "written.txt").write_text(str((tmp_path / "only_looked_at.txt").is_file()))
        print("only_looked_at.txt")
        mask = cv2.imread(filename="b" + ".png")
        return mask, Image.open("a.png").size, np.load("c.npy"), torch.load("d.pt"), (tmp_path / "e.txt").read_text()

    (record, *_) = peek(getitem).records
    assert (record.source, record.files) == ("b.png", ["b.png", "a.png", "c.npy", "d.pt", str(tmp_path / "e.txt")])


def test_an_exception_has_the_users_innermost_line_and_the_missing_file(tmp_path):
    def read(path):
        return np.load(path)

    class Missing(Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return read(f"{tmp_path}/{index}.npy")

    (failed,) = [one for one in datafetch.scan(Missing()).select(epoch=0).records if one.error]
    assert (failed.line, failed.source) == (f"{__file__}:{read.__code__.co_firstlineno + 1}", f"{tmp_path}/0.npy")


@pytest.mark.parametrize("lines", [False, True])
def test_a_marked_block_is_an_op(lines):
    class Blocks(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            image, other = torch.ones(2), torch.zeros(2)
            with datafetch.op("scale"):
                factor = 3
                image = image * factor
                with datafetch.op("shift"):
                    image.add_(1)
            return image + other

    assert Blocks()[0].tolist() == [4, 4]
    capture = datafetch.peek(Blocks(), lines=lines)
    assert ops_of(capture, index=0) == ["shift (Blocks.__getitem__)", "scale (Blocks.__getitem__)"]
    assert [one.value.tolist() for one in capture.select(index=0).records] == [[1, 1], [4, 4], [4, 4], [4, 4]]
    assert list(lines_of(capture, op="shift")) == ["image.add_(1)"] * lines


def test_lines_never_take_the_budget_of_the_records(photos):
    def kept(budget, lines):
        capture = datafetch.peek(DataLoader(Photos(photos), 2), batches=4, budget=budget, lines=lines)
        store = capture._selection.store
        assert store.used + store.statement_room.used <= budget
        return [record.kept for record in capture.records], capture

    for budget in (30_000, 600_000, 1_500_000):
        records, capture = kept(budget, lines=True)
        assert records == kept(budget, lines=False)[0]
        assert any("budget" in note for note in capture.notes)
    assert 0 < sum(record.kept for record in capture.lines) < len(capture.lines)


def test_calls_that_share_a_statement_each_change_their_variable():
    def getitem(self, index):
        ids, labels = [1, 2], [0, 0]
        ids.extend([0]), labels.extend([-100])
        return ids, labels

    record = lines_of(peek(getitem, size=1))["ids.extend([0]), labels.extend([-100])"]
    assert record.value == {"ids": [1, 2, 0], "labels": [0, 0, -100]}
