import collections
import dataclasses
import random

import numpy as np
import pydantic
import pytest
import torch

from datafetch.values.generators import (
    device_generators,
    get_state,
    get_states,
    owned_generators,
    restore_states,
    set_state,
)
from tests.support import Numbers, noisy


@pytest.mark.parametrize(
    "generator",
    [
        *(random, random.Random(1), np.random, np.random.RandomState(1), torch.Generator()),
        *(
            np.random.Generator(kind(1))
            for kind in (np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64)
        ),
    ],
    ids=lambda generator: type(generator).__name__,
)
def test_a_restored_generator_repeats_its_draws(generator):
    def draw():
        if isinstance(generator, torch.Generator):
            return torch.randn(1, generator=generator).item()
        return generator.gauss(0, 1) if hasattr(generator, "gauss") else generator.normal()

    draw()  # leaves the second of a pair of normal draws waiting
    state = get_state(generator)
    first = [draw(), draw()]
    set_state(generator, state)
    assert [draw(), draw()] == first


def test_owned_generators_are_found_by_path_and_through_closures():
    assert list(owned_generators(Numbers(3, noisy()))) == [".transform.steps.0.rng"]
    hidden = random.Random(0)
    assert list(owned_generators(Numbers(3, lambda x: x + hidden.random() + random.random())).values()) == [hidden]


@dataclasses.dataclass(slots=True)
class Slotted:
    rng: object


class Private(pydantic.BaseModel):
    _rng = pydantic.PrivateAttr(default_factory=random.Random)


HELPERS_RNG = random.Random(0)


def helper():
    return HELPERS_RNG.random()


class ThroughHelper:
    def __call__(self, x):
        return x + helper()


class OnClass:
    _rng = random.Random(0)


def test_generators_are_found_wherever_an_op_keeps_them():
    rng, private = random.Random(0), Private()
    assert owned_generators(Slotted(rng)) == {".rng": rng}
    assert owned_generators(private) == {"._rng": private._rng}
    assert owned_generators(OnClass()) == {".OnClass._rng": OnClass._rng}
    assert owned_generators(collections.deque([Slotted(rng)])) == {".0.rng": rng}
    assert list(owned_generators(ThroughHelper()).values()) == [HELPERS_RNG]
    assert list(owned_generators(lambda *, source=rng: source.random()).values()) == [rng]


def test_a_generator_keeps_the_name_that_saved_captures_have_for_it():
    """The path through the slot is shorter, but format 1 knew only the other."""
    rng = random.Random(0)
    assert list(owned_generators({"a": Slotted(rng), "b": [[[rng]]]})) == [".b.0.0.0"]


def test_the_parts_of_a_concat_can_be_searched_one_by_one():
    whole = torch.utils.data.ConcatDataset([Numbers(1, noisy()) for _ in range(300)])
    paths = []
    assert not owned_generators([whole], stop=lambda path, obj: obj is whole.datasets and not paths.append(path))
    by_part = {}
    for at, part in enumerate(whole.datasets):
        by_part |= owned_generators(part, path=f"{paths[0]}.{at}")
    assert len(by_part) == 300
    assert by_part == owned_generators([whole])


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.PCG64, np.random.SeedSequence])
def test_a_restored_generator_spawns_the_same_children(make):
    parent = make(1)

    def draw():
        return np.random.default_rng(parent.spawn(1)[0]).random()

    for _ in range(2):
        state, first = get_state(parent), draw()
        set_state(parent, state)
        assert draw() == first


class OnDevice:
    """A CPU generator in the place of a CUDA device's."""

    def __init__(self, index):
        inner = torch.Generator().manual_seed(index)
        self.device, self.get_state, self.set_state = torch.device("cuda", index), inner.get_state, inner.set_state


def test_a_cuda_state_is_restored_on_whichever_device_holds_the_batch(monkeypatch):
    first, second = OnDevice(0), OnDevice(1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", (first, second))
    states = get_states(device_generators(second.device), "hook:")
    restore_states(device_generators(first.device), states, "hook:")
    assert get_state(first) == get_state(OnDevice(1))
    restore_states(device_generators(first.device), {"hook:cuda:0": get_state(OnDevice(7))}, "hook:")
    assert get_state(first) == get_state(OnDevice(7))
