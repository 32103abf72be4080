"""`make test` runs these with and without the C extension."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from datafetch import compiled, describe
from datafetch.values import arrays
from datafetch.values.fingerprints import strided_fingerprint
from datafetch.values.spec import spec_of
from datafetch.values.statistics import rgb_statistics
from tests.values.strategies import only

PILLOW = tuple(map(int, Image.__version__.split(".")[:2]))


def assert_exact(field, array):
    finite = array[np.isfinite(array)].astype(np.float64)
    assert (field.nan, field.inf, field.finite) == (np.isnan(array).sum(), np.isinf(array).sum(), finite.size)
    assert (field.min, field.max) == (finite.min(), finite.max())
    assert field.mean == pytest.approx(finite.mean(), abs=1e-6 * np.abs(finite).max())
    assert field.std == pytest.approx(finite.std(), rel=1e-4)


@given(st.integers(4097, 140_000), st.sampled_from(["uint8", "float32"]), st.sampled_from([1, 1e-20, 1e25]), st.data())
def test_every_number_of_a_large_tensor_counts(size, dtype, scale, data):
    array = np.random.default_rng(size).uniform(20, 200, size).astype(dtype)
    extremes = [0, 255] if dtype == "uint8" else [-300, 300, math.nan, math.inf, -math.inf]
    place = data.draw(st.integers(0, size - 1) | st.integers(size - 70, size - 1))
    array[place] = data.draw(st.sampled_from(extremes))
    array = array if dtype == "uint8" else array * np.float32(scale)
    assert_exact(only(torch.from_numpy(array)), array)
    assert only(array)[6:] == only(torch.from_numpy(array))[6:]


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
    if compiled.kernels():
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


@pytest.mark.skipif(not compiled.kernels() or PILLOW < (11, 3), reason="needs the C extension and Pillow 11.3")
def test_a_photo_is_read_in_place():
    photo = Image.new("RGB", (50, 50), (1, 2, 3))
    assert rgb_statistics(photo, 7500)[1] == pytest.approx((1, 3, 2, math.sqrt(2 / 3), 0, 0, 7500))


def test_arrays_that_differ_only_in_byte_order_keep_their_own_figures():
    little = np.arange(1, 5001, dtype="<u2")
    big = little.view(">u2")
    assert [field.max for field in describe([little, big]).fields] == [5000, big.max()]
    assert [spec_of(array).fields[0].dtype for array in (little, big)] == ["uint16", ">u2"]


def test_an_unaligned_array():
    array = np.frombuffer(b"\0" + np.linspace(-1, 1, 5000, dtype="float32").tobytes(), "float32", offset=1)
    assert_exact(only(array), array)


def test_the_arrow_export_of_a_pillow_that_leaks_is_not_used(monkeypatch):
    monkeypatch.setattr("PIL.__version__", "11.2.1")
    monkeypatch.setattr(arrays, "_has_arrow_export", arrays._has_arrow_export.__wrapped__)
    assert arrays.arrow_pixels(Image.new("RGB", (50, 50))) is None
