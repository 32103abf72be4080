"""One recorder serves every level and every kind of op."""

import contextlib
import gc
import sys
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import transforms as T

import datafetch
from tests.support import Chain, Items, Numbers, ops_of, outputs, same, seed


class Add:
    def __call__(self, value):
        return value + 1


class Grow:
    """To a size that depends on the sample, so that new shapes turn up in the middle of a batch."""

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


def run(dataset, size, level="light"):
    """The batches, or the exception that ended them, and the fetcher."""
    loader = datafetch.wrap(DataLoader(dataset, size, collate_fn=list))
    seed()
    with loader.data_fetcher.enable(level) if level else contextlib.nullcontext():
        try:
            batches = list(loader)
        except BaseException as error:
            batches = repr(error)
    return batches, loader.data_fetcher


def steps_of(capture):
    return [
        (one.stage, one.op, one.index, one.error, one.summary and [field.shape for field in one.summary.fields])
        for one in capture.records
    ]


@given(pipelines, pipelines)
def test_any_pipeline_gives_the_bare_batches_and_the_same_steps_at_each_level(one, other):
    dataset = ConcatDataset([Numbers(3, one), Numbers(3, other)])
    (bare, _), (light, light_fetcher), (values, values_fetcher) = (
        run(dataset, 4, level) for level in (None, "light", "values")
    )
    assert same(bare, light)
    assert same(bare, values)
    assert steps_of(light_fetcher.capture) == steps_of(values_fetcher.capture)


def test_an_op_of_two_datasets_is_named_by_the_one_that_ran_it():
    class Other(Numbers):
        def __getitem__(self, index):
            return self.augment(torch.ones(2)), index

    other = Other(3)
    other.augment = SHARED
    capture = run(ConcatDataset([Numbers(3, SHARED), other]), 6)[1].capture
    assert ops_of(capture) == 3 * ["Add (datasets.0.transform)"] + 3 * ["Add (datasets.1.augment)"]


def test_files_are_found_in_what_the_first_op_gets(tmp_path):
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
    capture = run(Opens(items, T.Compose([Size()])), 6)[1].capture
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

    _, fetcher = run(Numbers(4, T.Compose([Waits(Waits()), Waits()])), 4)
    entries = fetcher._session.store.logs[0].entries
    ops = [entry for entry in entries if entry.op]
    assert len(ops) == len(marks) == 12
    for inner, outer, last in zip(ops[::3], ops[1::3], ops[2::3], strict=True):
        assert min(inner.own, outer.own, last.own) >= 0.002
        assert outer.own == pytest.approx(outer.duration - inner.duration, abs=1e-6)
        assert outer.start + outer.duration <= last.start + 1e-6
    for entry, (began, _), (_, before) in zip(ops[2::3], marks[2::3], marks[1::3], strict=True):
        assert before <= entry.start <= began


def test_the_recorder_holds_on_to_no_op():
    dataset = Numbers(40, T.Compose([op := Add(), Fails(ValueError)]))
    counts = []
    for _ in range(3):
        run(dataset, 8)
        gc.collect()
        counts.append(sys.getrefcount(op))
    assert len(set(counts)) == 1
