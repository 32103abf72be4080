"""Whatever stands in for an op behaves like it, and is gone after the batch."""

import copy
import dataclasses
import functools
import operator
import pickle
import sys
import threading

import attrs
import numpy as np
import pydantic
import pytest
import torch
from filelock import FileLock
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.transforms import v2

import datafetch
from datafetch.ops import interception
from datafetch.ops.active import active_recorder
from tests.support import Chain, Items, Noise, Numbers, ops_of, same


def double(value):
    return value * 2


def recorded(dataset, **options):
    """The capture of a dataset, once its batches are shown to equal the bare ones."""
    bare, loader = list(DataLoader(dataset, 4, **options)), datafetch.wrap(DataLoader(dataset, 4, **options))
    with loader.data_fetcher.enable("light"):
        assert same(list(loader), bare)
    return loader.data_fetcher.capture


@dataclasses.dataclass(slots=True, frozen=True)
class SlottedChain:
    first: object
    others: list

    def __call__(self, value):
        return self.others[0](self.first(value))


@attrs.define
class AttrsChain:
    first: object
    others: list
    __call__ = SlottedChain.__call__


class PydanticChain(pydantic.BaseModel):
    first: object
    _others: list = pydantic.PrivateAttr(default_factory=lambda: [torch.nn.Tanh()])

    def __call__(self, value):
        return self._others[0](self.first(value))


CONTAINERS = [
    SlottedChain(double, [torch.nn.Tanh()]),
    AttrsChain(double, [torch.nn.Tanh()]),
    PydanticChain(first=double),
]


@pytest.mark.parametrize("chain", CONTAINERS, ids=lambda chain: type(chain).__name__)
def test_ops_in_slots_and_private_attributes_are_seen(chain):
    names = [op.split()[0] for op in ops_of(recorded(Numbers(4, chain)), index=0)]
    assert names == ["double", "Tanh", type(chain).__name__]
    assert chain.first is double


def test_a_long_list_of_ops_is_seen_and_a_huge_one_is_said_not_to_be():
    assert len(ops_of(recorded(Numbers(1, T.Compose([torch.nn.Identity(), torch.neg] * 150))))) == 300
    capture = recorded(Numbers(1, T.Compose([torch.neg] * 5000)))
    assert capture.notes == ["The 5,000 callables in transform are too many to be recorded as ops."]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "op",
    [
        Noise(),
        Chain(Noise(), double, (torch.neg, 0.5)),
        T.Compose([T.Lambda(double), double, functools.partial(torch.clamp, max=1), np.sqrt]),
        v2.Compose([v2.RandomApply([v2.Identity()]), double]),
        functools.partial(torch.clamp, max=1),
        operator.itemgetter(0),
        Noise().__call__,
        *CONTAINERS,
    ],
    ids=lambda op: type(op).__name__,
)
def test_an_op_pickles_to_the_same_bytes_in_mid_batch(op, protocol):
    class Cached(Numbers):
        def __getitem__(self, index):
            copied = copy.deepcopy(self.transform)
            return pickle.dumps(self.transform, protocol), pickle.dumps(copied, protocol)

    assert recorded(Cached(1, op), collate_fn=list).records


def test_callable_helpers_that_are_no_ops_are_left_alone(tmp_path):
    class Lookup(dict):
        __slots__ = ()
        __call__ = dict.get

    class Guarded:
        def __init__(self):
            self.lock, self.errors, self.numbers = FileLock(tmp_path / "lock"), (KeyError,), (int, float)
            self.dtypes, self.lookup = {"small": np.float16}, Lookup(a=1)

        def __call__(self, value):
            try:
                with self.lock:
                    raise KeyError
            except self.errors:
                return np.ones(1, self.dtypes["small"]) * isinstance(value, self.numbers) * self.lookup["a"]

    assert ops_of(recorded(Items([1, 2], Guarded()))) == ["Guarded (transform)"] * 2


def test_ctrl_c_at_any_step_of_our_code_leaves_no_stand_in_behind():
    noise, stopped = Noise(), 0
    dataset = Numbers(2, Chain(noise, double))
    loader = datafetch.wrap(DataLoader(dataset, 1))

    def interrupt(frame, event, argument):
        # Python runs a signal's handler as a function is entered, and after a call returns.
        nonlocal countdown
        if event == "c_return" and argument.__name__ == "__enter__":
            return  # Python 3.14 reports this call. No program could release the lock of a `with` that is cut here.
        if "/datafetch/ops/" in frame.f_code.co_filename and event in ("call", "return", "c_return"):
            countdown -= 1
            if not countdown:
                raise KeyboardInterrupt

    with loader.data_fetcher.enable("light"):
        while True:
            batches, countdown = iter(loader), stopped + 1
            next(batches)
            try:
                sys.setprofile(interrupt)
                next(batches)
                break
            except KeyboardInterrupt:
                stopped += 1
            finally:
                sys.setprofile(None)
            assert (type(noise), type(dataset.transform), active_recorder.get()) == (Noise, Chain, None)
            assert dataset.transform.steps[1] is double
    assert stopped > 50
    assert not interception.installed.swaps


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_two_threads_each_see_their_ops_and_leave_no_stand_in_behind(first_to_end):
    inside, release = ([threading.Event(), threading.Event()] for _ in range(2))

    def wait(value):
        inside[int(value[0])].set()
        assert release[int(value[0])].wait(30)
        return value

    dataset = Numbers(2, T.Compose([wait, torch.nn.Tanh(), double]))
    loaders = [datafetch.wrap(DataLoader(dataset, sampler=[at]), datafetch.BaseDataFetcher(True)) for at in (0, 1)]
    threads = [threading.Thread(target=list, args=(loader,)) for loader in loaders]
    for thread, event in zip(threads, inside, strict=True):
        thread.start()
        assert event.wait(30)
    for at in (first_to_end, 1 - first_to_end):
        release[at].set()
        threads[at].join()
    assert [len(ops_of(loader.data_fetcher.capture)) for loader in loaders] == [3, 3]
    first, second, third = dataset.transform.transforms
    assert (first is wait, type(second), third is double) == (True, torch.nn.Tanh, True)


def test_the_note_on_an_exception_cannot_command_a_terminal():
    dataset = Numbers(1, lambda value: 1 / 0)
    dataset.paths = ["/photos/\x1b[2J\u202e.jpg"]
    with pytest.raises(ZeroDivisionError) as caught:
        datafetch.peek(dataset)
    assert caught.value.__notes__[0].endswith(r"file /photos/\x1b[2J\u202e.jpg")


def test_a_lazy_module_may_change_its_class_while_it_is_recorded():
    layer = torch.nn.LazyLinear(2)
    loader = datafetch.wrap(DataLoader(Items([torch.ones(3)] * 4, layer), 2))
    with loader.data_fetcher.enable("light"), torch.no_grad():
        shapes = [tuple(batch.shape) for batch in loader]
    assert shapes == [(2, 2), (2, 2)]
    assert type(layer) is torch.nn.Linear
    assert sum(record.op is not None for record in loader.data_fetcher.capture.records) >= 2
