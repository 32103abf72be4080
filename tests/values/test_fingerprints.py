import torch
from hypothesis import given
from PIL import Image

from datafetch.values.fingerprints import strided_fingerprint
from tests.values.strategies import only, tensors


def test_fingerprints_are_those_that_saved_captures_hold():
    ramp = torch.arange(3 * 50 * 70).reshape(3, 50, 70)
    photo = Image.fromarray((ramp % 251).permute(1, 2, 0).byte().numpy())
    strided = [strided_fingerprint(value) for value in ((ramp.float(), 3), ramp.mT, photo)]
    assert strided == [0x20B2F9592A4BE67D, 0x66858B2360F490BE, 0xCB602FDF1576B305]
    whole = [only(value).fingerprint for value in (ramp.float(), ramp.byte(), photo)]
    assert whole == [0xD978CBA5CD24FE79, 0x227E77B3EB7B24AA, 0x47019FF6F064D5FB]


@given(tensors())
def test_a_tensor_has_the_fingerprints_of_its_array(tensor):
    array = (tensor.float() if tensor.dtype is torch.float16 else tensor).numpy()
    assert strided_fingerprint(tensor) == strided_fingerprint(array)
    assert only(tensor).fingerprint == only(array).fingerprint
