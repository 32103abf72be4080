"""A run after `peek` equals a run without it, wherever the pipeline keeps its state."""

import collections
import dataclasses
import functools
import itertools
import multiprocessing
import random
import types

import attrs
import lightning
import numpy as np
import pydantic
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset

import datafetch
from datafetch.api import rewind
from datafetch.values import saved_state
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


def test_a_changed_array_that_is_too_large_to_copy_is_named(monkeypatch):
    monkeypatch.setattr(saved_state, "_ARRAY_BYTES", 0)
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
