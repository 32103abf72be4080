"""At level `light` the compiled code records calls after the fact. That must not show in any record."""

import contextlib
import gc
import sys
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import transforms as T

import datafetch
from datafetch import compiled
from datafetch.tap.current import current
from tests.support import Chain, Items, Numbers, ops_of, outputs, same, seed

pytestmark = pytest.mark.skipif(not compiled.folder_in_use(), reason="only compiled code keeps a trail")


class Add:
    def __call__(self, value):
        return value + 1


class Grow:
    """To a size that depends on the sample, so that new outlines turn up in the middle of a batch."""

    def __call__(self, value):
        return torch.cat([value, torch.zeros(int(torch.randint(3, ())))])


class GrowInPlace:
    def __call__(self, value):
        return value.set_(torch.cat([value, value[:1]]))


class Fails:
    def __init__(self, error):
        self.error = error

    def __call__(self, value):
        if torch.rand(()) < 0.15:
            raise self.error("no")
        return value


class Pair:
    def __call__(self, value, label=None):
        return value * 2, "a/b.png"


class Forgives(Chain):
    def __call__(self, value):
        for step in self.steps:
            with contextlib.suppress(ValueError, KeyboardInterrupt):
                value = step(value)
        return value


class Translates(Chain):
    def __call__(self, value):
        try:
            return super().__call__(value)
        except ValueError as error:
            raise KeyError("wrapped") from error


class Calls:
    """Calls its op in another way than with one tensor."""

    def __init__(self, how):
        self.how, self.op = how, Pair()

    def __call__(self, value):
        if self.how == "array":
            return torch.from_numpy(self.op(value.numpy())[0])
        return (self.op(value, 3) if self.how == "two" else self.op(value=value))[0]


@datafetch.op("marked")
def marked(value):
    return value - 1


SHARED = Add()
LEAVES = [Add, Grow, GrowInPlace, torch.nn.Tanh, lambda: SHARED, lambda: marked, lambda: torch.neg]
LEAVES += [lambda error=error: Fails(error) for error in (ValueError, KeyboardInterrupt, StopIteration)]
LEAVES += [lambda how=how: Calls(how) for how in ("array", "two", "keyword")]
CONTAINERS = [T.Compose, T.RandomApply, T.RandomChoice, T.RandomOrder]
CONTAINERS += [lambda steps, kind=kind: kind(*steps) for kind in (Chain, Forgives, Translates)]
pipelines = st.recursive(
    st.sampled_from(LEAVES).map(lambda make: make()),
    lambda inner: st.builds(lambda make, steps: make(steps), st.sampled_from(CONTAINERS), st.lists(inner, min_size=1)),
    max_leaves=8,
)


def run(dataset, size, *, at_once):
    """A hook makes the recorder look at each call as it happens."""
    callbacks = [{"on_per_batch_transform": lambda *_: None}] if at_once else []
    loader = datafetch.wrap(DataLoader(dataset, size, collate_fn=list), callbacks=callbacks)
    seed()
    with loader.data_fetcher.enable("light"):
        try:
            batches = list(loader)
        except BaseException as error:
            batches = [repr(error), getattr(error, "__notes__", None)]
    return batches, loader.data_fetcher


def facts(fetcher):
    untimed = dict.fromkeys(("start", "duration", "own", "decode", "slot", "note"))
    return [
        (log.indices, log.sources, log.prints, log.failures, [entry._replace(**untimed) for entry in log.entries])
        for log in fetcher._store.logs
    ]


def assert_same_either_way(dataset, size):
    (batches, fetcher), (expected, eager) = (run(dataset, size, at_once=way) for way in (False, True))
    assert same(batches, expected)
    assert facts(fetcher) == facts(eager)
    assert not fetcher.capture.notes
    return fetcher


def test_the_two_ways_of_these_tests_are_two():
    class Spy:
        def __call__(self, value):
            return torch.tensor(current.get().trail is not None)

    used = [bool(run(Numbers(1, Spy()), 1, at_once=way)[0][0][0][0]) for way in (False, True)]
    assert used == [True, False]


@settings(max_examples=200)
@given(pipelines, pipelines)
def test_any_pipeline_gives_the_same_records_either_way(one, other):
    assert_same_either_way(ConcatDataset([Numbers(5, one), Numbers(4, other)]), 4)


def test_a_batch_longer_than_the_trail():
    fetcher = assert_same_either_way(Numbers(300, T.Compose([Add(), Chain(Add(), Add())])), 300)
    assert len(ops_of(fetcher.capture)) == 300 * 4


def test_an_op_of_two_datasets_is_named_by_the_one_that_ran_it():
    class Other(Numbers):
        def __getitem__(self, index):
            return self.augment(torch.ones(2)), index

    other = Other(3)
    other.augment = SHARED
    capture = assert_same_either_way(ConcatDataset([Numbers(3, SHARED), other]), 6).capture
    assert ops_of(capture) == 3 * ["Add (datasets.0.transform)"] + 3 * ["Add (datasets.1.augment)"]


def test_files_are_found_either_way(tmp_path):
    Image.new("RGB", (4, 4)).save(path := str(tmp_path / "lazy.png"))
    named = Image.new("RGB", (4, 4))
    named.filename = "named.png"

    class Size:
        def __call__(self, value):
            return np.array(value).size if isinstance(value, Image.Image) else len(value)

    class Opens(Items):
        def __getitem__(self, index):
            return self.transform(Image.open(path) if index == 2 else self.items[index])

    items = [Image.new("RGB", (4, 4)), named, None, ("in/tuple.png", 1), ("in/other.png", 2), torch.ones(2)]
    capture = assert_same_either_way(Opens(items, T.Compose([Size()])), 6).capture
    sources = [record.source for record in outputs(capture, "load_sample")]
    assert sources == [None, "named.png", path, "in/tuple.png", "in/other.png", None]


def test_time_goes_to_the_step_that_took_it():
    marks = []

    class Waits(Chain):
        def __call__(self, value):
            began = time.perf_counter()
            time.sleep(0.002)
            value = super().__call__(value)
            marks.append((began, time.perf_counter()))
            return value

    _, fetcher = run(Numbers(4, T.Compose([Waits(Waits()), Waits()])), 4, at_once=False)
    entries = fetcher._store.logs[0].entries
    ops = [entry for entry in entries if entry.op]
    assert len(ops) == len(marks) == 12
    for inner, outer, last in zip(ops[::3], ops[1::3], ops[2::3], strict=True):
        assert min(inner.own, outer.own, last.own) >= 0.002
        assert outer.own == pytest.approx(outer.duration - inner.duration, abs=1e-6)
        assert outer.start + outer.duration <= last.start + 1e-6
    for entry, (began, _), (_, before) in zip(ops[2::3], marks[2::3], marks[1::3], strict=True):
        assert before <= entry.start <= began


def test_a_fault_while_catching_up_stops_the_recording_and_not_the_run(monkeypatch):
    def broken(value):
        raise RuntimeError("ours")

    dataset = Numbers(8, T.Compose([Add(), torch.neg, Add()]))
    expected, _ = run(dataset, 4, at_once=False)
    monkeypatch.setattr("datafetch.tap.fetch.named_file", broken)
    with pytest.warns(Warning, match="stopped recording.*ours") as caught:
        batches, _ = run(dataset, 4, at_once=False)
    assert same(batches, expected)
    assert len(caught) == 1


def test_a_trail_holds_on_to_nothing():
    dataset = Numbers(40, T.Compose([op := Add(), Fails(ValueError)]))
    counts = []
    for _ in range(3):
        run(dataset, 8, at_once=False)
        gc.collect()
        counts.append(sys.getrefcount(op))
    assert len(set(counts)) == 1
