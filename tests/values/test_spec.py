import warnings

import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from datafetch.values.describe import summarise
from datafetch.values.spec import spec_of
from tests.values.strategies import tensors

leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2) | tensors(sides=(1, 2))
leaves |= st.builds(Image.new, st.sampled_from(["L", "RGB", "I;16"]), st.tuples(st.integers(0, 2), st.integers(1, 2)))
nested = st.recursive(leaves, lambda inner: st.lists(inner) | st.lists(inner).map(tuple), max_leaves=12)


@given(st.lists(nested, min_size=5))
def test_a_cached_spec_of_views_and_images_is_the_values_own(values):
    for value in 2 * values:
        assert spec_of(value) == summarise(value, None)


def test_unusual_tensors_do_not_get_the_spec_of_a_usual_one():
    ones = torch.ones(2, 2)
    with warnings.catch_warnings(action="ignore"):
        odd = [ones.to_sparse(), ones.to_sparse_csr(), torch.nested.nested_tensor(list(ones)), ones.to_mkldnn()]
    kinds = [kind for kind in vars(torch).values() if isinstance(kind, torch.dtype) and str(kind)[6] != "q"]
    with warnings.catch_warnings(action="ignore"):
        typed = [torch.empty(2, 2, dtype=kind) for kind in kinds]
    for value in 2 * [ones, *odd, *typed, ones.to("meta"), torch.nn.Parameter(ones), torch.ones([1] * 9), [ones]]:
        assert spec_of(value) == summarise(value, None)
