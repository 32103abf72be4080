"""A run after `peek` equals a run without it, wherever the pipeline keeps its state."""

import collections
import dataclasses
import functools
import itertools
import multiprocessing
import random
import tracemalloc
import types

import attrs
import lightning
import numpy as np
import pydantic
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, random_split

import datafetch
from datafetch.api import rewind
from datafetch.values.state import arrays as saved_arrays
from datafetch.values.state import contents as saved_contents
from tests.support import outputs


class Data(Dataset):
    def __init__(self, transform, size=8):
        self.transform, self.size = transform, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.transform(torch.full((2,), float(index)))


@dataclasses.dataclass(slots=True)
class Slotted:
    rng: object = dataclasses.field(default_factory=lambda: np.random.default_rng(0))
    calls: int = 0

    def __call__(self, x):
        self.calls += 1
        return x + self.rng.random() + self.calls


@attrs.define
class Attrs:
    rng = attrs.field(factory=lambda: random.Random(0))
    calls = attrs.field(default=0)
    __call__ = Slotted.__call__


class Pydantic(pydantic.BaseModel):
    _rng = pydantic.PrivateAttr(default_factory=lambda: np.random.default_rng(0))
    _calls = pydantic.PrivateAttr(0)
    total: float = 0

    def __call__(self, x):
        self._calls += 1
        self.total += self._rng.random()
        return x + self.total + self._calls


def jitter():
    global CALLS
    CALLS += 1
    jitter.calls += 1
    return RNG.random() + CALLS + jitter.calls + cached_rng().random()


@functools.cache
def cached_rng():
    return random.Random(0)


def through_helpers():
    global RNG, CALLS
    RNG, CALLS, jitter.calls = np.random.default_rng(0), 0, 0
    cached_rng.cache_clear()
    return lambda x: x + jitter()


def closure():
    calls = 0

    def op(x, seen=[]):  # noqa: B006
        nonlocal calls
        calls += 1
        seen.append(x)
        return x + calls + len(seen)

    return op


def on_class():
    class Op:
        own = _shared = 0

        def __call__(self, x):
            self.own += 1
            type(self)._shared += 1
            return x + self.own + self._shared

    return Op()


class Containers:
    def __init__(self):
        self.pool, self.recent, self.counts = [], collections.deque(maxlen=3), collections.Counter()
        self.nested, self.order = {"seen": set()}, np.arange(5)
        self.holder, self.shared = types.SimpleNamespace(calls=0), multiprocessing.Value("i")

    def __call__(self, x):
        self.pool.append(x)
        self.recent.append(x)
        self.counts["calls"] += 1
        self.nested["seen"].add(x[0].item())
        self.order[:] = np.roll(self.order, 1)
        self.holder.calls += 1
        self.shared.value += 1
        counts = len(self.pool), self.counts["calls"], len(self.nested["seen"]), self.holder.calls, self.shared.value
        return self.recent[0] + sum(counts) + self.order[0]


class Spawning:
    def __init__(self):
        self.rng, self.seeds = np.random.default_rng(0), np.random.SeedSequence(0)

    def __call__(self, x):
        return x + self.rng.spawn(1)[0].random() + np.random.default_rng(self.seeds.spawn(1)[0]).random()


class Buffers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("in_place", torch.zeros(2))
        self.register_buffer("replaced", torch.zeros(2))

    def forward(self, x):
        self.in_place.data += x
        self.replaced = self.replaced + 1
        return x + self.in_place + self.replaced


class Lazy:
    def __init__(self):
        self.is_ready, self.table, self.cache = False, [], {}

    def __call__(self, x):
        if not self.is_ready:
            self.is_ready, self.rng = True, random.Random(0)
            self.table.extend(torch.rand(3))
        if (key := x[0].item()) not in self.cache:
            self.cache[key] = x + torch.rand(1)
        return self.cache[key] + sum(self.table) + self.rng.random()


class OneGeneratorForEachSample:
    def __init__(self):
        self.rngs = [np.random.default_rng(seed) for seed in range(300)]

    def __call__(self, x):
        return x + self.rngs[-1 - int(x[0])].random()


def after_a_peek(make):
    """The batches of a new loader after a peek, those of another without one, and the peek's notes."""
    torch.manual_seed(0)
    expected = torch.cat(list(make()))
    torch.manual_seed(0)
    loader = make()
    notes = datafetch.peek(loader, batches=2).notes
    return torch.cat(list(loader)).tolist(), expected.tolist(), notes


OPS = [Slotted, Attrs, Pydantic, through_helpers, closure, on_class, Containers, Spawning, Buffers, Lazy]


@pytest.mark.parametrize("make", [*OPS, OneGeneratorForEachSample])
def test_the_run_after_a_peek_is_unchanged(make):
    batches, expected, notes = after_a_peek(lambda: DataLoader(Data(make()), 2))
    assert (batches, notes) == (expected, [])


def test_every_part_of_a_large_concat_is_put_back(monkeypatch):
    monkeypatch.setattr(rewind, "_MOST_OBJECTS", 100)

    def make():
        whole = ConcatDataset([Data(Slotted(), 1) for _ in range(400)])
        return DataLoader(whole, 4, sampler=range(399, 380, -1))

    batches, expected, notes = after_a_peek(make)
    assert (batches, notes) == (expected, [])


@pytest.mark.parametrize("make", [Spawning, lambda: Slotted().rng])
def test_replay_restores_what_the_wider_search_finds(make):
    holder = Attrs(make())
    op = holder.rng if make is Spawning else lambda x: x + holder.rng.random()
    loader = datafetch.wrap(DataLoader(Data(op), 2))
    with loader.data_fetcher.enable("light"):
        batches = list(loader)
    replayed = datafetch.replay(loader, loader.data_fetcher.capture, 5)
    assert torch.equal(outputs(replayed, "collate")[0].value, batches[2])


class Draws:
    def __init__(self, source):
        self.source = source

    def __call__(self, x):
        return x + next(self.source)


@pytest.mark.parametrize("source", [itertools.count, lambda: itertools.cycle([1, 2]), lambda: (1 for _ in range(99))])
def test_an_iterator_that_cannot_be_rewound_is_named(source):
    (note,) = datafetch.peek(Data(Draws(source()))).notes
    assert note.startswith("Draws.source (")
    assert "could not be rewound" in note


def test_an_iterator_that_did_not_move_gets_no_note():
    data = Data(Slotted())
    data.unused = [itertools.count(), iter([1]), (x for x in "a")]
    assert datafetch.peek(data).notes == []


def test_what_was_built_from_a_spent_iterator_stays():
    class Rows(Data):
        rows = None

        def __getitem__(self, index):
            if self.rows is None:
                self.rows = list(self.transform)
            return self.rows[index]

    batches, expected, _ = after_a_peek(lambda: DataLoader(Rows(iter(range(8))), 2))
    assert batches == expected


def test_an_open_file_goes_back_to_its_position(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(99)))
    with (tmp_path / "bytes").open("rb") as file:
        datafetch.peek(Data(lambda x: x + file.read(1)[0]))
        assert file.tell() == 0


def test_a_changed_array_of_which_no_copy_could_be_kept_is_named(monkeypatch):
    monkeypatch.setattr(saved_arrays, "_MEMORY_BYTES", 0)
    monkeypatch.setattr(saved_arrays.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))
    total = torch.zeros(2)
    (note,) = datafetch.peek(Data(lambda x: total.add_(x).clone())).notes
    assert "total could not be put back" in note


def test_a_search_that_was_cut_short_is_said(monkeypatch):
    monkeypatch.setattr(rewind, "_MOST_OBJECTS", 10)
    data = Data(Slotted())
    data.rows = [[[at] for at in range(200)] for _ in range(9)]
    assert any("objects were searched" in note for note in datafetch.peek(data).notes)


def test_a_list_that_is_only_appended_to_keeps_its_entries():
    log = []
    datafetch.peek(Data(lambda x: log.append(x) or x))
    assert len(log) == 8


def test_a_lazy_module_keeps_its_parameters():
    module = torch.nn.LazyLinear(2)
    with rewind.Rewind() as state:
        state.remember(module)
        module(torch.ones(2))
    assert module(torch.ones(2)).shape == (2,)


def test_what_setup_built_stays_and_its_ops_are_put_back():
    class Module(lightning.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.sets, self.hook_calls = {}, 0

        def setup(self, stage):
            self.sets[stage] = Data(Slotted())

        def train_dataloader(self):
            return DataLoader(self.sets["fit"], 2)

        def test_dataloader(self):
            return DataLoader(self.sets["test"], 2)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.hook_calls += 1
            return batch + self.hook_calls

    module = Module()
    datafetch.peek(module)
    assert {stage: data.transform.calls for stage, data in module.sets.items()} == {"fit": 0, "test": 0}
    assert (module.hook_calls, module.trainer) == (0, None)


class Stored(Dataset):
    """Changes the row that it is asked for, and another one."""

    def __init__(self, rows, change, others=(-1,)):
        self.rows, self.change, self.others = rows, change, others

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        others = [self.change(self.rows, len(self) + other - index) for other in self.others]
        return float(self.change(self.rows, index) + sum(others))


@dataclasses.dataclass
class Row:
    x: float = 1.0


@dataclasses.dataclass(slots=True)
class SlottedRow:
    x: float = 1.0


def halve_item(rows, at):
    rows[at]["x"] = rows[at]["x"] / 2
    return rows[at]["x"]


def halve_attribute(rows, at):
    rows[at].x /= 2
    return rows[at].x


def halve_numbers(rows, at):
    row = rows[at]
    row /= 2
    return row.sum()


def halve_cell(rows, at):
    rows.loc[at, "x"] /= 2
    return rows.loc[at, "x"]


def add_token(rows, at):
    rows[at]["ids"].append(0)
    return len(rows[at]["ids"])


def add_axis(rows, at):
    return rows[at].unsqueeze_(0).ndim


def shrink_and_paint(rows, at):
    rows[at].putpixel((0, 0), rows[at].getpixel((0, 0)) + 1)
    rows[at].thumbnail((rows[at].width // 2, 99))
    return rows[at].width + rows[at].getpixel((0, 0))


def frame(size):
    return pytest.importorskip("pandas").DataFrame({"x": np.ones(size)})


def objects(size):
    rows = np.empty(size, object)
    rows[:] = [{"x": 1.0} for _ in range(size)]
    return rows


ROWS = {
    "dicts": (lambda size: [{"x": 1.0} for _ in range(size)], halve_item),
    "by key": (lambda size: {at: {"x": 1.0} for at in range(size)}, halve_item),
    "objects": (lambda size: tuple(Row() for _ in range(size)), halve_attribute),
    "slots": (lambda size: [SlottedRow() for _ in range(size)], halve_attribute),
    "tokens": (lambda size: [{"ids": [1] * 300} for _ in range(size)], add_token),
    "arrays": (lambda size: [np.ones(1 + at % 3) for at in range(size)], halve_numbers),
    "tensors": (lambda size: [torch.ones(2, dtype=torch.bfloat16) for _ in range(size)], halve_numbers),
    "shapes": (lambda size: [torch.ones(at % 3) for at in range(size)], add_axis),
    "one array": (lambda size: np.ones((1024, size)).T, halve_numbers),
    "one tensor": (lambda size: torch.ones(size, 1024), halve_numbers),
    "array of dicts": (objects, halve_item),
    "images": (lambda size: [Image.new("L", (16, 16)) for _ in range(size)], shrink_and_paint),
    "frame": (frame, halve_cell),
}


@pytest.mark.parametrize("kind", ROWS)
def test_rows_that_were_changed_in_place_are_put_back(kind, monkeypatch):
    monkeypatch.setattr(saved_arrays, "_MEMORY_BYTES", 1 << 20)
    make, change = ROWS[kind]
    batches, expected, notes = after_a_peek(
        lambda: DataLoader(Subset(ConcatDataset([range(5), Stored(make(1500), change)]), range(700, 712)), 4)
    )
    assert (batches, notes) == (expected, [])


def test_the_rows_of_a_stream_and_of_a_bare_list_are_put_back():
    class Rows(IterableDataset):
        rows = [{"x": 1.0} for _ in range(999)]  # noqa: RUF012

        def __iter__(self):
            return (halve_item(self.rows, at) for at in range(998, 0, -7))

    datafetch.scan(DataLoader(Rows(), 8), batches=3)
    bare = [{"x": 1.0} for _ in range(999)]
    datafetch.peek(DataLoader(bare, 4, shuffle=True, collate_fn=lambda rows: [row.pop("x") for row in rows]))
    assert Rows.rows == bare == [{"x": 1.0}] * 999


@pytest.mark.parametrize("kind", ["dicts", "arrays", "one tensor"])
def test_of_data_that_is_too_large_to_copy_the_rows_that_were_read_are_put_back(kind, monkeypatch):
    monkeypatch.setattr(saved_contents, "_DATA_BYTES", 50_000)
    make, change = ROWS[kind]
    batches, expected, notes = after_a_peek(
        lambda: DataLoader(Subset(Stored(make(3000), change, others=()), range(2988, 3000)), 4)
    )
    assert batches == expected
    assert [note.partition(" whole")[0] for note in notes] == ["Stored.rows is too large to copy"]


@pytest.mark.parametrize("size", [16, 1 << 20])
@pytest.mark.parametrize(("mode", "first", "is_named"), [("c", 1, False), ("r+", 0.5, True)])
def test_a_mapped_array_is_put_back_unless_it_writes_to_its_file(tmp_path, size, mode, first, is_named):
    np.save(tmp_path / "rows.npy", np.ones((size, 1)))
    data = Stored(np.load(tmp_path / "rows.npy", mode), halve_numbers, others=())
    notes = datafetch.peek(data).notes
    assert (data.rows[0, 0], [note.startswith("Stored.rows could") for note in notes]) == (first, [True] * is_named)


def test_with_workers_only_data_in_shared_memory_is_copied(monkeypatch):
    monkeypatch.setattr(saved_contents, "_BYTES_WITH_WORKERS", 0)
    monkeypatch.setattr(saved_contents, "_DATA_BYTES", 1 << 20)
    data = Stored(torch.ones(100, 1024).share_memory_(), halve_numbers)
    data.too_large = np.ones(1 << 18)
    notes = datafetch.peek(DataLoader(data, 4, num_workers=1, multiprocessing_context="fork")).notes
    assert (data.rows.min(), notes) == (1, [])


@pytest.mark.parametrize("make", [lambda: [{"x": float(at)} for at in range(50_000)], lambda: np.ones((8192, 1024))])
def test_saving_rows_takes_a_small_share_of_their_memory(make, monkeypatch):
    monkeypatch.setattr(saved_arrays, "_MEMORY_BYTES", 0)
    tracemalloc.start()
    try:
        data = Stored(make(), None)
        size, _ = tracemalloc.get_traced_memory()
        with rewind.Rewind() as state:
            state.remember(data)
            state.remember_data([])
        assert tracemalloc.get_traced_memory()[1] < 1.4 * size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("held", [(), (6, 1, 0)])
@pytest.mark.parametrize("options", [{"maxsize": None}, {"maxsize": 4}, {"maxsize": 4, "typed": True}])
@pytest.mark.parametrize("is_method", [True, False])
def test_a_cached_function_keeps_exactly_the_entries_that_it_had(held, options, is_method):
    def make():
        size = 2

        @functools.lru_cache(**options)
        def load(index):
            return torch.rand(size)

        class Cached(Data):
            @functools.lru_cache(**options)  # noqa: B019
            def load(self, index, *, scale):
                return torch.rand(2) * scale

            def __getitem__(self, index):
                return (self.load(index, scale=2) if is_method else load(index)).add_(1).clone()

        data = Cached(None)
        for index in held:
            data[index]
        return DataLoader(data, 3, sampler=[0, 2, 3, 4, 5, 1, 6, 0])

    batches, expected, notes = after_a_peek(make)
    assert (batches, notes) == (expected, [])


class SetsUp(lightning.LightningDataModule):
    part = None

    def __init__(self):
        super().__init__()
        self.rows, self.generator = torch.arange(40.0), torch.Generator().manual_seed(0)

    def setup(self, stage):
        self.part, _ = random_split(self.rows, [30, 10])

    def train_dataloader(self):
        return DataLoader(self.part, 8, shuffle=True)


class Once(SetsUp):
    def setup(self, stage):
        if self.part is None:
            super().setup(stage)


class OnceWithItsOwnGenerator(SetsUp):
    def setup(self, stage):
        self.part = self.part or random_split(self.rows, [30, 10], self.generator)[0]

    def train_dataloader(self):
        return DataLoader(self.part, 8, shuffle=True, generator=self.generator)


class ScalesInPlace(SetsUp):
    def setup(self, stage):
        self.part = self.rows.div_(2)


@pytest.mark.parametrize("kind", [SetsUp, Once, OnceWithItsOwnGenerator, ScalesInPlace])
def test_the_runs_own_setup_does_what_it_would_have_done(kind):
    def epoch(*, peeks):
        torch.manual_seed(0)
        module = kind()
        if peeks:
            assert datafetch.peek(module).notes == []
            assert (module.part is not None) == (kind is SetsUp)
        module.setup("fit")
        return torch.cat(list(module.train_dataloader())).tolist()

    assert epoch(peeks=True) == epoch(peeks=False)
