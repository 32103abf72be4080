import dataclasses
import json
import math
import warnings
import weakref
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from datafetch import describe
from datafetch.values.describe import summarise
from datafetch.values.fingerprints import strided_fingerprint
from datafetch.values.finite import is_finite
from datafetch.values.spec import spec_of
from datafetch.values.walk import MAX_LEAVES, leaves
from tests.support import printed

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    corners: object
    label: str


def only(value):
    (field,) = describe(value).fields
    return field


nested = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
)


@given(nested)
def test_any_nested_value_is_summarised_as_strict_json_and_safe_text(value):
    summary = describe(value)
    json.dumps(summary.to_dict(), allow_nan=False)
    assert summary.fields
    assert not any("not summarised" in (field.note or "") for field in summary.fields)
    assert all(char.isprintable() or char == "\n" for char in repr(summary))


@given(nested)
def test_each_path_leads_to_its_leaf(value):
    for path, leaf in leaves(value):
        found = value
        for key in path:
            found = found[key]
        assert found is leaf


@given(
    arrays.arrays(
        st.sampled_from(["float16", "float32", "float64", "uint8", "int16", "int64", "bool"]),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=20),
    ),
    st.booleans(),
)
def test_statistics_match_exact_arithmetic(array, as_tensor):
    field = only(torch.from_numpy(array) if as_tensor else array)
    finite = array[np.isfinite(array)].astype(np.longdouble)
    assert (field.shape, field.nan, field.inf) == (array.shape, np.isnan(array).sum(), np.isinf(array).sum())
    if finite.size:
        slack = float(np.abs(finite).max()) * 1e-5
        assert (field.min, field.max) == (finite.min(), finite.max())
        assert field.mean == pytest.approx(float(finite.mean()), abs=slack)
        assert field.std == pytest.approx(float(finite.std()), abs=slack)
    else:
        assert field.min is None
    is_additive_mask = not field.nan and field.min == field.max == 0
    assert is_finite(array) == bool(np.isfinite(array).all() or is_additive_mask)


@pytest.mark.parametrize("offset", [0, 3, 1e4])
def test_a_large_offset_does_not_swallow_the_spread(offset):
    tensor = torch.randn(3, 224, 224) + offset
    assert only(tensor).std == pytest.approx(tensor.double().std().item(), rel=1e-3)


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.uint16, torch.uint64, torch.int8, torch.complex64],
)
def test_every_dtype(dtype):
    field = only(torch.tensor([1, 2, 3]).to(dtype))
    assert (field.dtype, field.min, field.max, field.mean) == (str(dtype)[6:], 1, 3, 2)


def test_unusual_tensors():
    with warnings.catch_warnings(action="ignore"):
        assert only(torch.eye(3).to_sparse()).max == only(torch.eye(3).to_sparse_csr()).max == 1
        assert only(torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)])).mean == pytest.approx(0.4)
    assert "stored values" in only(torch.eye(3).to_sparse()).note
    meta = only(torch.empty(2, 3, device="meta"))
    assert (meta.shape, meta.device, meta.min, meta.note) == ((2, 3), "meta", None, "holds no data")
    assert only(torch.ones(2, requires_grad=True) * 2).max == 2
    assert only(torch.empty(0, 4)).shape == (0, 4)
    assert only(torch.tensor([1j]).conj()).max == 1
    with torch.inference_mode():
        assert only(torch.ones(3).expand(2, 3)).mean == 1


def test_looking_leaves_a_tensor_resizable():
    tensor = torch.ones(3)
    describe(tensor)
    assert tensor.resize_(100).shape == (100,)


@pytest.mark.parametrize(
    ("mode", "shape", "dtype"), [("RGB", (2, 3, 3), "uint8"), ("L", (2, 3), "uint8"), ("I;16", (2, 3), "uint16")]
)
def test_images(mode, shape, dtype):
    field = only(Image.new(mode, (3, 2), 1))
    assert (field.type, field.shape, field.dtype, field.max) == (f"PIL {mode}", shape, dtype, 1)


def test_a_lazy_image_is_measured_and_stays_lazy(photos):
    with Image.open(next(photos.glob("*/*.jpg"))) as image:
        field = only(image)
        assert image.tile
        assert field.mean == pytest.approx(np.asarray(image).mean(), rel=1e-4)


def test_containers_are_named_field_by_field():
    value = {"pair": Pair(1, "a"), "box": Box(np.zeros(4), "cat"), "batch": SimpleNamespace(x=torch.ones(1)), 3: [b"x"]}
    names = [field.name for field in describe(value).fields]
    assert names == ["pair.left", "pair.right", "box.corners", "box.label", "batch.x", "[3][0]"]


def test_a_list_of_numbers_is_one_field():
    field = only([5, 1, 3])
    assert (field.type, field.shape, field.dtype, field.min, field.max) == ("list", (3,), "int", 1, 5)
    assert only([[1.0, math.nan], [2.0, 3.0]]).nan == 1


def test_cycles_and_huge_containers_are_cut_with_a_mark():
    cycle = [None]
    cycle[0] = cycle
    assert "cycle" in only(cycle).note
    huge = describe([{"a": None, "b": None}] * 100_000)
    assert len(huge.fields) <= MAX_LEAVES
    assert "99,936 more items" in printed(huge)
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert "nested deeper" in only(deep).note


def test_proxies_are_walked_by_what_each_holds():
    tensor, fields = torch.ones(2), OrderedDict(a=torch.ones(2))
    assert [only(weakref.proxy(held)).name for held in (tensor, fields)] == ["", "a"]


def test_unknown_and_hostile_objects():
    class Broken(dict):
        def keys(self):
            raise OSError

    assert only(object()).type == "object"
    assert "could not be read" in only(Broken(a=1)).note


def test_fingerprints_tell_contents_apart_and_ignore_memory_layout():
    tensor = torch.rand(3, 8, 8)
    assert only(tensor).fingerprint != only(tensor.flip(-1)).fingerprint
    assert only(tensor.mT.contiguous().mT).fingerprint == only(tensor).fingerprint
    samples = [(tensor, 1), (tensor.mT.contiguous().mT, 1), (tensor, 2), (tensor + 1, 1)]
    fingerprints = list(map(strided_fingerprint, samples))
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3


@given(nested)
def test_a_cached_spec_is_the_values_own(value):
    assert spec_of(value) == summarise(value, None)


def test_similar_values_keep_their_own_specs():
    ones = torch.ones(2)
    with warnings.catch_warnings(action="ignore"):
        nests = [torch.nested.nested_tensor([ones], layout=layout) for layout in (torch.strided, torch.jagged)]
    tensors = [ones, ones.double(), ones.to("meta"), ones.to_sparse(), torch.nn.Parameter(ones), ones.numpy(), *nests]
    images = [Image.new("L", (2, 1)), Image.new("L", (1, 2)), Image.new("P", (2, 1))]
    lists = [[1, 2], [1, 2.0], [1, "a"], ["a", 1], ["a", "b"], [[1], [2]], [[1], [2.0]], (1, 2), [], (), {}, "a", b"a"]
    values = [*tensors, *images, *lists, {1: 0}, {True: 0}, {1.0: 0}, {"1": 0}]
    for value in 2 * [*values, *((one, 0) for one in values)]:
        assert spec_of(value) == summarise(value, None)


def test_mapping_like_batches_of_other_libraries():
    tensordict, transformers = pytest.importorskip("tensordict"), pytest.importorskip("transformers")
    batch = tensordict.TensorDict({"x": torch.ones(4, 2), "more": {"y": torch.zeros(4)}}, [4])
    assert [(field.name, field.shape) for field in describe(batch).fields] == [("x", (4, 2)), ("more.y", (4,))]
    assert only(transformers.BatchEncoding({"input_ids": torch.ones(2, 5)})).name == "input_ids"


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64])
@pytest.mark.parametrize("change", [None, 7, math.nan])
def test_a_batch_gets_its_own_figures_whatever_became_of_its_samples(dtype, change):
    samples = [(torch.rand(3, 224, 224) * 20 * at).to(dtype) for at in range(8)]
    memo = {}
    for sample in samples:
        summarise(sample, memo)
    batch = torch.stack(samples)
    if change is not None and dtype.is_floating_point:
        batch[5, 0, 0, 0] = change
    (field,), alone = summarise(batch, memo).fields, only(batch)
    assert field._replace(mean=0, std=0) == alone._replace(mean=0, std=0)
    assert (field.mean, field.std) == pytest.approx((alone.mean, alone.std), rel=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (7, 5), (500, 375)])
def test_an_image_measures_as_its_array_does(size):
    pixels = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    assert only(Image.fromarray(pixels))[2:] == only(pixels)[2:]
