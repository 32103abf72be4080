import threading
from collections import defaultdict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays
from PIL import Image
from torchvision import tv_tensors

from datafetch.values.frozen import NotCopyable, TooLarge, Uncopied, freeze
from tests.support import same


@given(
    arrays.arrays(
        arrays.scalar_dtypes().map(lambda dtype: dtype.newbyteorder("=")), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_arrays_come_back_whole(array):
    value = {"array": array, "strided": array[..., ::2] if array.ndim else array, "more": (1, ["a"])}
    assert same(freeze(value).thaw(), value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64, torch.uint8])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4), (1, 1)])
def test_tensors_come_back_whole(dtype, shape):
    tensor = (torch.rand(shape) * 9).to(dtype).t()
    copy = freeze(tensor).thaw()
    assert copy.dtype == dtype
    assert torch.equal(copy, tensor)


def test_no_edit_reaches_the_copy():
    value = [torch.zeros(3), np.zeros(3)]
    frozen = freeze(value)
    for part in (*value, *frozen.thaw()):
        part += 1
    assert same(frozen.thaw(), [torch.zeros(3), np.zeros(3)])


def test_types_survive():
    Local = namedtuple("Local", "boxes palette sparse counts")
    palette = Image.new("RGB", (4, 4), "red").quantize()
    boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYWH", canvas_size=(4, 4))
    copy = freeze(Local(boxes, palette, torch.eye(2).to_sparse(), defaultdict(lambda: 0, a=1))).thaw()
    assert type(copy) is Local
    assert (type(copy.boxes), copy.boxes.format, copy.boxes.canvas_size) == (type(boxes), boxes.format, (4, 4))
    assert copy.palette.convert("RGB").getpixel((0, 0)) == (255, 0, 0)
    assert torch.equal(copy.sparse.to_dense(), torch.eye(2))
    assert copy.counts == {"a": 1}


def test_what_cannot_be_copied_is_marked():
    frozen = freeze({"x": 1, "lock": threading.Lock()})
    assert frozen.gaps == ("lock",)
    assert frozen.thaw()["x"] == 1
    assert isinstance(frozen.thaw()["lock"], Uncopied)
    with pytest.raises(NotCopyable):
        freeze(x for x in "ab")


def test_room_and_sharing():
    with pytest.raises(TooLarge):
        freeze(torch.zeros(1000), room=1000)
    pool, tensor = {}, torch.rand(100)
    assert freeze(tensor, pool=pool).buffers[0] is freeze((tensor.clone(), 1), pool=pool).buffers[0]
