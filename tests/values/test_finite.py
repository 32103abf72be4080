import math

import pytest
import torch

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
