"""An op is called as Python would call it, whichever way the call reaches the recorder."""

import contextvars
import inspect
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T

import datafetch
from tests.support import Chain, Numbers, ops_of, outputs, same


def recorded(dataset, level="light", notes=0):
    bare, loader = list(DataLoader(dataset, 4)), datafetch.wrap(DataLoader(dataset, 4))
    with loader.data_fetcher.enable(level):
        assert same(list(loader), bare)
    assert len(loader.data_fetcher.capture.notes) == notes
    return loader.data_fetcher.capture


class Static:
    @staticmethod
    def __call__(value, by=1):
        return value + by


class OnClass:
    @classmethod
    def __call__(cls, value, by=1):
        return value + by


class Builtin:
    __call__ = torch.add


class Popping:
    def __call__(self, value, **options):
        options.setdefault("seen", []).append(1)
        return value + len(options["seen"]) + options.pop("by", 0)


class Inherited(Popping):
    def __init_subclass__(cls):
        raise AssertionError("an observing class was announced")

    def __call__(self, value, **options):
        return super().__call__(value, **options) * 2


@pytest.mark.parametrize("kind", [Static, OnClass, Builtin, Popping, Inherited])
def test_every_sort_of_call_method(kind):
    class Holder:
        def __call__(self, value):
            if kind is Builtin:
                return self.op(self.op.__call__(value, 1), other=2)
            return self.op(self.op.__call__(self.op(value)), by=2)

    holder = Holder()
    holder.op = kind()
    calls = [op for op in ops_of(recorded(Numbers(4, holder))) if op.startswith(kind.__name__)]
    assert len(calls) == 4 * (2 if kind is Builtin else 3)


def test_a_call_method_that_is_replaced_between_batches():
    class Add:
        def __call__(self, value):
            return value + 1

    loader = datafetch.wrap(DataLoader(Numbers(2, Add()), 1))
    with loader.data_fetcher.enable("light"):
        batches = iter(loader)
        first = next(batches)
        Add.__call__ = lambda self, value: value + 10
        assert [first[0][0, 0], next(batches)[0][0, 0]] == [1, 11]
    assert len(ops_of(loader.data_fetcher.capture)) == 2


@pytest.mark.filterwarnings("ignore:datafetch stopped recording")
def test_an_op_that_calls_itself_without_end_raises_as_it_would():
    class Endless:
        def __call__(self, value):
            return self(value)

    loader, limit = datafetch.wrap(DataLoader(Numbers(2, Endless()), 1)), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 300)
    try:
        with loader.data_fetcher.enable("light"), pytest.raises(RecursionError):
            next(iter(loader))
    finally:
        sys.setrecursionlimit(limit)


def test_ops_inside_a_compiled_function_stay_in_one_graph():
    class Compiled:
        def __init__(self):
            self.steps = nn.Sequential(nn.Tanh(), nn.ReLU())
            self._run = torch.compile(lambda value: self.steps(value) + 1, backend="eager", fullgraph=True)

        def __call__(self, value):
            return self._run(value)

    capture = recorded(Numbers(4, Compiled()), notes=torch.__version__ < "2.7")
    assert ("Compiled (transform)" in ops_of(capture)) == (torch.__version__ >= "2.7")
    assert len(capture.select(stage="per_sample_transform", op=None).records) == 4


class Picky(Chain):
    def __call__(self, value):
        for step in self.steps:
            if type(step) is nn.Tanh or step is torch.neg:
                value = step(value)
        return self.steps[-1](value)


def test_an_op_that_is_tested_with_is_stays_itself():
    dataset = Numbers(4, Picky(nn.Tanh(), torch.neg, nn.Identity()))
    capture = recorded(dataset, "values", notes=2)
    assert torch.equal(capture.select(stage="per_sample_transform", op=None).records[3].value[0], dataset[3][0])
    assert {op.split()[0] for op in ops_of(capture)} == {"Picky", "Identity"}


@pytest.mark.parametrize("with_context", [False, True])
def test_an_op_that_runs_in_another_thread(with_context):
    class Elsewhere(Chain):
        def __call__(self, value):
            found, context = [], contextvars.copy_context() if with_context else contextvars.Context()
            thread = threading.Thread(target=lambda: found.append(context.run(self.steps[0], value)))
            thread.start()
            thread.join()
            return found[0]

    capture = recorded(Numbers(4, Elsewhere(Static())), notes=0 if with_context else 1)
    assert len(ops_of(capture)) == (8 if with_context else 4)


def test_values_between_ops_are_not_kept_alive():
    made = []

    def fresh(value):
        assert not any(reference() is not None for reference in made)
        made.append(weakref.ref(value := value + 1))
        return value

    assert len(ops_of(recorded(Numbers(8, T.Compose([Static(), fresh, Static()]))))) == 24


@pytest.mark.parametrize("through", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(8))])
def test_a_failed_batch_holds_only_the_samples_that_began(through):
    loader = datafetch.wrap(DataLoader(through(Numbers(8, lambda value: value / (1 / float(value[0] != 1)))), 4))
    with loader.data_fetcher.enable("light"), pytest.raises(ZeroDivisionError):
        next(iter(loader))
    assert [record.index for record in outputs(loader.data_fetcher.capture, "load_sample")] == [0, 1]
    assert loader.data_fetcher._session.store.logs[0].indices == [0, 1]


@pytest.mark.parametrize("level", ["light", "stats"])
def test_a_batch_is_judged_by_what_collate_made_of_finite_samples(level):
    def collate(samples):
        return {"x": torch.stack([value for value, _ in samples]) / float(samples[0][1] != 2)}

    loader = datafetch.wrap(DataLoader(Numbers(6), 2, collate_fn=collate))
    with loader.data_fetcher.enable(level):
        list(loader)
    assert [log.finite for log in loader.data_fetcher._session.store.logs] == [True, False, True]


def test_a_buffer_that_is_replaced_between_batches_is_followed():
    op = nn.Identity()
    op.register_buffer("gain", torch.tensor(0))
    loader = datafetch.wrap(DataLoader(Numbers(6, op), 1))
    with loader.data_fetcher.enable("light"):
        for at, _ in enumerate(loader):
            op.gain = op.gain + 1 if at in (3, 4) else op.gain
    gains = [record.settings["gain"] for record in loader.data_fetcher.capture.records if record.op]
    assert gains == [0, 0, 0, 0, 1, 2]
