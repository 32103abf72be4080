"""Lazy values are never read, and containers that hold their items in memory are."""

import dataclasses
import math
from collections import UserDict, UserList
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pytest
import tensordict
import torch
from transformers import BatchEncoding

from datafetch import describe
from datafetch.files.kept import encode_value
from datafetch.values.fingerprints import strided_fingerprint
from datafetch.values.finite import is_finite
from datafetch.values.frozen import freeze
from datafetch.values.plain import plain
from datafetch.values.spec import spec_of

READS = []


def read(*args):
    READS.append(args)
    return np.ones(3)


class Handle:
    """As an h5py, zarr or dask array."""

    size, shape = property(read), property(read)

    def __array__(self, *args, **kwargs):
        return read()


class Clip(Sequence):
    def __init__(self):
        self.offsets = [0, 10, 20]

    def __len__(self):
        return 3

    def __getitem__(self, at):
        return read(self.offsets[at])


class Archive:
    def __init__(self):
        self.loaders = {"image": read}

    def keys(self):
        return self.loaders.keys()

    def __getitem__(self, key):
        return self.loaders[key]()


class LazyMapping(Archive, Mapping):
    def __iter__(self):
        return iter(self.loaders)

    def __len__(self):
        return 1


class LazyDict(dict):
    def __getitem__(self, key):
        return read(key)

    def items(self):
        return [(key, self[key]) for key in self]


class LazyUserDict(UserDict):
    def __getitem__(self, key):
        return read(key)


class LazyList(list):
    def __getitem__(self, at):
        return read(at)

    def __iter__(self):
        return map(read, range(len(self)))


@dataclasses.dataclass(init=False)
class WithProperty:
    image: object = property(read)


def look(value):
    spec_of(value), describe(value), strided_fingerprint(value), is_finite(value), plain(value)
    encode_value(freeze(value).thaw())


@pytest.mark.parametrize(
    "make",
    [
        *(Handle, Clip, Archive, LazyMapping, WithProperty),
        *(lambda: LazyDict(image="a.png"), lambda: LazyUserDict(image="a.png"), lambda: LazyList([1.0, 2.0])),
    ],
)
def test_a_lazy_value_is_not_read(make):
    READS.clear()
    lazy = make()
    for value in (lazy, (lazy, 1), {"x": [lazy] * 70}, Holder(lazy, torch.ones(1))):
        look(value)
    assert not READS


@pytest.mark.parametrize("make", [Handle, Clip, Archive, LazyMapping, WithProperty, lambda: iter([1])])
def test_the_field_says_that_it_was_not_read(make):
    for summary in (describe(make()), spec_of(make())):
        assert "not read" in summary.fields[0].note
    assert is_finite(make()) is None


def test_an_npz_file_is_not_read(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones(3))
    with np.load(tmp_path / "a.npz") as archive:
        assert [(field.type, field.max) for field in describe(archive).fields] == [("NpzFile", None)]


class Holder:
    def __init__(self, a, b):
        self.a, self.b = a, b


class ByAttribute(Holder):
    def keys(self):
        return ["a", "b"]

    def __getitem__(self, key):
        return getattr(self, key)


class Wrapping(Mapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Checking(Wrapping):
    def __getitem__(self, key):
        return self._items[key.lower()]


@tensordict.tensorclass
class Fields:
    a: torch.Tensor
    b: torch.Tensor


@pytest.mark.parametrize(
    "make",
    [
        *(UserDict, Wrapping, Checking, ByAttribute, Holder, Fields, tensordict.TensorDict),
        *(lambda **items: BatchEncoding(items), lambda **items: pd.DataFrame(items)),
        dataclasses.make_dataclass("Slotted", ["a", "b"], slots=True),
    ],
)
def test_a_container_in_memory_is_read(make):
    value = make(a=torch.ones(2), b=torch.tensor([2, math.nan]))
    assert [(field.name, field.max) for field in describe(value).fields] == [("a", 1), ("b", 2)]
    assert is_finite(value) is False


def test_a_sequence_in_memory_is_read():
    class Texts(Sequence):
        def __init__(self, items):
            self.items = items

        def __len__(self):
            return len(self.items)

        def __getitem__(self, at):
            return self.items[at]

    for make in (Texts, UserList):
        assert [field.text for field in describe(make(["a", "b"])).fields] == ["a", "b"]
    assert describe(torch.Size([1, 2, 3, 4, 5])).fields[0].shape == (5,)
