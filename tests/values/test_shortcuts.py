"""Where compiled code reads memory itself, the answer must be that of NumPy's way."""

import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from datafetch import compiled, describe
from datafetch.recording.request import RecordRequest
from datafetch.recording.snapshots import Snapshotter
from datafetch.records.log import LIGHT
from datafetch.values import native
from datafetch.values.arrays import pixel_array
from datafetch.values.describe import summarise
from datafetch.values.fingerprints import strided_fingerprint
from datafetch.values.finite import is_finite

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


def assert_exact(field, array):
    finite = array[np.isfinite(array)].astype(np.float64)
    assert (field.nan, field.inf, field.finite) == (np.isnan(array).sum(), np.isinf(array).sum(), finite.size)
    assert (field.min, field.max) == (finite.min(), finite.max())
    assert field.mean == pytest.approx(finite.mean(), abs=1e-6 * np.abs(finite).max())
    assert field.std == pytest.approx(finite.std(), rel=1e-4)


@pytest.mark.skipif(not compiled.folder_in_use(), reason="the compiled modules are not in use")
def test_the_shortcuts_are_taken_for_the_usual_values():
    tensor = torch.rand(3, 50, 50)
    if not hasattr(tensor, "__dlpack_c_exchange_api__") or native.sums(tensor.numpy()) is None:
        pytest.skip("needs a newer torch, and AVX2")
    assert native.surely_finite(tensor)
    assert native.tensor_grid(tensor, 64)
    assert native.memory_of(tensor).tobytes() == tensor.numpy().tobytes()
    assert native.pixel_sums(pixel_array(Image.new("RGB", (3, 3), (1, 2, 3))), 9, len) == (1, 3, 54, 126)
    look = native.remember((tensor, 1), (summarise((tensor, 1), None), None, None))
    assert native.recall((tensor + 1, 2)) is look


def test_fingerprints_are_those_that_saved_captures_hold():
    ramp = torch.arange(3 * 50 * 70).reshape(3, 50, 70)
    photo = Image.fromarray((ramp % 251).permute(1, 2, 0).byte().numpy())
    strided = [strided_fingerprint(value) for value in ((ramp.float(), 3), ramp.mT, photo)]
    assert strided == [0x20B2F9592A4BE67D, 0x66858B2360F490BE, 0xCB602FDF1576B305]
    whole = [only(value).fingerprint for value in (ramp.float(), ramp.byte(), photo)]
    assert whole == [0xD978CBA5CD24FE79, 0x227E77B3EB7B24AA, 0x47019FF6F064D5FB]


@given(tensors())
def test_a_tensor_is_printed_as_its_array_is(tensor):
    array = (tensor.float() if tensor.dtype is torch.float16 else tensor).numpy()
    assert strided_fingerprint(tensor) == strided_fingerprint(array)
    assert only(tensor).fingerprint == only(array).fingerprint


@given(st.integers(4097, 140_000), st.sampled_from(["uint8", "float32"]), st.sampled_from([1, 1e-20, 1e25]), st.data())
def test_every_number_of_a_large_tensor_counts(size, dtype, scale, data):
    array = np.random.default_rng(size).uniform(20, 200, size).astype(dtype)
    extremes = [0, 255] if dtype == "uint8" else [-300, 300, math.nan, math.inf, -math.inf]
    place = data.draw(st.integers(0, size - 1) | st.integers(size - 70, size - 1))
    array[place] = data.draw(st.sampled_from(extremes))
    array = array if dtype == "uint8" else array * np.float32(scale)
    assert_exact(only(torch.from_numpy(array)), array)
    assert only(array)[6:] == only(torch.from_numpy(array))[6:]


@pytest.mark.parametrize("size", [1, 63, 64, 65, 200])
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
def test_one_bad_number_is_found_wherever_it_stands(size, bad):
    tensor = torch.full((size,), torch.finfo(torch.float32).min)
    assert is_finite(tensor)
    for place in range(size):
        assert is_finite([torch.cat([tensor, torch.ones(1)]).index_fill(0, torch.tensor(place), bad)]) is False


@pytest.mark.parametrize("size", [65_535, 65_536, 65_537, 200_003])
def test_no_number_falls_between_the_blocks_of_a_large_batch(size):
    edges = {place for edge in range(size, 0, -65_536) for place in (edge - 2, edge - 1, edge) if 0 <= place < size}
    assert is_finite(torch.ones(size))
    for place in {0, *edges}:
        assert is_finite(torch.ones(size).index_fill(0, torch.tensor(place), math.inf)) is False


def test_only_the_numbers_of_a_view_count():
    tensor = torch.ones(100, 100)
    tensor[0, :] = tensor[:, 1] = math.nan
    assert is_finite(tensor[1:, ::2])
    assert is_finite(tensor[99:, 2:])
    assert is_finite(tensor[1:]) is False


def test_a_negated_view_is_read_as_torch_reads_it():
    numbers = torch.rand(5000)
    assert only(numbers._neg_view()) == only(-numbers)
    assert strided_fingerprint(numbers._neg_view()) == strided_fingerprint(-numbers)


def test_bytes_are_summed_without_overflow():
    array = np.full(3_000_000, 255, np.uint8)
    array[::20] = 0
    field = only(array)
    # NumPy sums in float32, where so many equal numbers all round the same way. The compiled loop sums integers.
    assert (field.mean, field.std) == pytest.approx((array.mean(), array.std()), rel=1e-3)
    if native.sums(array) is not None:
        assert_exact(field, array)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 255))
def test_a_photo_measures_as_its_array_does(width, height, brightest):
    pixels = np.random.default_rng(width).integers(1, brightest + 1, (height, width, 3), np.uint8)
    field = only(Image.fromarray(pixels))
    assert_exact(field, pixels)
    assert field.fingerprint == only(pixels).fingerprint


@pytest.mark.parametrize(("setting", "value"), [("alignment", 64), ("block_size", 4096)])
def test_a_photo_with_padded_rows_or_in_several_blocks(setting, value):
    pixels = np.random.default_rng(0).integers(0, 256, (70, 51, 3), np.uint8)
    before = getattr(Image.core, f"get_{setting}")()
    getattr(Image.core, f"set_{setting}")(value)
    try:
        assert only(Image.fromarray(pixels))[2:] == only(pixels)[2:]
    finally:
        getattr(Image.core, f"set_{setting}")(before)


@pytest.mark.skipif(not hasattr(Image, "fromarrow"), reason="needs a newer Pillow")
def test_a_photo_in_borrowed_memory_and_a_closed_one():
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 51, 3), np.uint8))
    assert only(Image.fromarrow(photo, "RGB", photo.size)) == only(photo)
    photo.close()
    assert only(photo).note == "not summarised: ValueError"


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2) | tensors(sides=(1, 2))
leaves |= st.builds(Image.new, st.sampled_from(["L", "RGB", "I;16"]), st.tuples(st.integers(0, 2), st.integers(1, 2)))
nested = st.recursive(leaves, lambda inner: st.lists(inner) | st.lists(inner).map(tuple), max_leaves=12)


@given(st.lists(nested, min_size=5))
def test_a_recalled_outline_is_the_values_own(values):
    snapshotter = Snapshotter(RecordRequest(LIGHT))
    for value in 2 * values:
        assert snapshotter.snapshot(value)[0] == summarise(value, None)


def test_unusual_tensors_recall_no_outline_of_a_usual_one():
    ones, snapshotter = torch.ones(2, 2), Snapshotter(RecordRequest(LIGHT))
    with warnings.catch_warnings(action="ignore"):
        odd = [ones.to_sparse(), ones.to_sparse_csr(), torch.nested.nested_tensor(list(ones)), ones.to_mkldnn()]
    kinds = [kind for kind in vars(torch).values() if isinstance(kind, torch.dtype) and str(kind)[6] != "q"]
    with warnings.catch_warnings(action="ignore"):
        typed = [torch.empty(2, 2, dtype=kind) for kind in kinds]
    for value in 2 * [ones, *odd, *typed, ones.to("meta"), torch.nn.Parameter(ones), torch.ones([1] * 9), [ones]]:
        assert snapshotter.snapshot(value)[0] == summarise(value, None)
