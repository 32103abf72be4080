import math

import pytest
import torch

from datafetch import describe
from datafetch.values.finite import is_finite


@pytest.mark.parametrize("size", [1, 63, 64, 65, 200])
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
def test_one_bad_number_is_found_wherever_it_stands(size, bad):
    tensor = torch.full((size,), torch.finfo(torch.float32).min)
    assert is_finite(tensor)
    for place in range(size):
        assert is_finite([torch.cat([tensor, torch.ones(1)]).index_fill(0, torch.tensor(place), bad)]) is False


def test_only_the_numbers_of_a_view_count():
    tensor = torch.ones(100, 100)
    tensor[0, :] = tensor[:, 1] = math.nan
    assert is_finite(tensor[1:, ::2])
    assert is_finite(tensor[99:, 2:])
    assert is_finite(tensor[1:]) is False


def deep(leaf):
    for _ in range(20):
        leaf = {"inner": leaf}
    return leaf


@pytest.mark.parametrize("bad", [math.nan, torch.tensor([1, math.inf]), [1.0, math.nan]], ids=type)
@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda leaf: {f"c{at}": leaf if at == 80 else 1.0 for at in range(100)}, ("c80",)),
        (lambda leaf: [torch.ones(2)] * 500 + [leaf], (500,)),
        (lambda leaf: [{"a": 1.0, **dict.fromkeys(range(9))}] * 60 + [{"a": leaf}], (60, "a")),
        (deep, ("inner",) * 20),
    ],
    ids=["wide", "long", "many leaves", "deep"],
)
def test_a_bad_number_past_the_cut_is_found_and_shown(make, path, bad):
    assert is_finite(make(1.0))
    assert is_finite(make(bad)) is False
    assert [field.path for field in describe(make(bad)).fields if field.nan or field.inf] == [path]


def test_a_value_that_holds_itself():
    value = [torch.ones(1)]
    value += [value, value]
    assert is_finite(value)
