import math

import torch
from hypothesis import strategies as st

from datafetch import describe

DTYPES = [torch.float32, torch.float64, torch.float16, torch.uint8, torch.int8, torch.int16, torch.int64, torch.bool]


@st.composite
def tensors(draw, sides=(0, 1, 2, 11, 103), dtypes=DTYPES):
    """Views of every sort: shifted, permuted, stepped and expanded."""
    shape = draw(st.lists(st.sampled_from(sides), max_size=3))
    shift, generator = draw(st.integers(0, 3)), torch.Generator().manual_seed(draw(st.integers(0, 99)))
    numbers = (torch.rand(math.prod(shape) + shift, generator=generator) * 120).to(draw(st.sampled_from(dtypes)))
    tensor = numbers[shift:].reshape(shape).permute(draw(st.permutations(range(len(shape)))))
    views = [tensor, tensor, tensor.expand(2, *tensor.shape), tensor[::2] if shape else tensor]
    return draw(st.sampled_from(views))


def only(value):
    (field,) = describe(value).fields
    return field
