"""A view that repeats its memory is measured, copied and saved without being expanded."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

from datafetch.files.kept import decode_value, encode_value
from datafetch.values.codec import CodecError
from datafetch.values.describe import summarise
from datafetch.values.fingerprints import strided_fingerprint
from datafetch.values.finite import is_finite
from datafetch.values.frozen import NotCopyable, freeze
from tests.values.strategies import only

VIEWS = {
    "rows": lambda base: base.expand(300, -1),
    "columns": lambda base: base[:, None].expand(-1, 300),
    "stepped": lambda base: base.view(-1, 100)[:, :3, None].expand(-1, -1, 9000),
    "windows": lambda base: base.unfold(0, 200, 1),
    "repeated windows": lambda base: base.unfold(0, 100, 1).expand(2, -1, -1),
}


def saved(value):
    node, buffers = encode_value(freeze(value).thaw())
    return decode_value(node, list(map(bytearray, buffers))), sum(map(len, buffers))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
@pytest.mark.parametrize("as_array", [False, True])
def test_a_view_gives_what_its_dense_copy_gives(view, dtype, as_array):
    base = (torch.arange(4001) % 7).to(dtype)[1:]
    if dtype.is_floating_point:
        base[100] = math.nan
    value, dense = view(base), view(base).contiguous()
    if as_array:
        value, dense = value.numpy(), dense.numpy()
    field, expected = only(value), only(dense)
    assert field._replace(mean=0, std=0) == expected._replace(mean=0, std=0)
    assert (field.mean, field.std) == pytest.approx((expected.mean, expected.std), rel=1e-4)
    assert strided_fingerprint(value) == strided_fingerprint(dense)
    assert is_finite(value) is not dtype.is_floating_point
    copy, size = saved(value)
    assert type(copy) is type(value)
    np.testing.assert_array_equal(np.asarray(copy), np.asarray(dense))
    assert size <= base.nbytes


def test_the_values_of_a_broadcast_mask_are_counted():
    (field,) = summarise(torch.tensor([0, 0, 1]).expand(10_000, 3), {}, count=True).fields
    assert field.counts == ((0, 20_000), (1, 10_000))


@pytest.mark.parametrize("repeats", [64, 10**9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_looking_at_a_huge_view_takes_little_memory(repeats, dtype):
    mask = torch.full((512, 512), math.nan, dtype=dtype).expand(repeats, -1, -1)
    tracemalloc.start()
    try:
        assert is_finite(mask) is False
        assert summarise(mask, {}, count=True).fields[0].nan == mask.numel()
        strided_fingerprint(mask)
        assert sum(map(len, freeze([mask]).buffers)) <= mask[0].nbytes
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


def test_a_view_too_large_to_expand_is_not_kept():
    with pytest.raises(NotCopyable, match="expands to 1,024 MiB"):
        freeze(torch.zeros(1).expand(2**28))


def test_a_saved_view_keeps_its_class():
    assert type(saved(tv_tensors.Mask(torch.zeros(200).expand(200, 200)))[0]) is tv_tensors.Mask


@pytest.mark.parametrize("damage", [{"strides": [1, 1]}, {"strides": [0, -1]}, {"shape": [2**30, 200]}, {"memory": 1}])
def test_a_damaged_view_in_a_file_is_refused(damage):
    node, buffers = encode_value(np.broadcast_to(np.zeros(200), (200, 200)))
    with pytest.raises(CodecError):
        decode_value(node | damage, list(map(bytearray, buffers)))
