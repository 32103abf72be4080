import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datafetch.values.generators import (
    StateReader,
    get_state,
    get_states,
    global_generators,
    owned_generators,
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


STEPS = [
    *(random.random, lambda: random.gauss(0, 1), lambda: random.seed(1), lambda: random.getrandbits(32 * 624)),
    *(np.random.rand, np.random.randn, lambda: np.random.seed(1), lambda: np.random.bytes(4 * 624)),
    *(lambda: np.random.set_bit_generator(np.random.PCG64(1)), lambda: torch.rand(1), lambda: None),
]


@given(st.lists(st.sampled_from(STEPS), min_size=10, max_size=30))
def test_a_reader_misses_no_change_of_state(steps):
    reader, twister = StateReader(global_generators()), np.random.get_bit_generator()
    try:
        for step in steps:
            step()
            assert reader.read() == get_states(global_generators())
    finally:
        np.random.set_bit_generator(twister)
