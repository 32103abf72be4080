"""Level `light` may judge a batch by its samples as they were loaded, so these spoil them afterwards."""

import math

import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import datafetch
from datafetch.tap import fetch
from datafetch.values.native import surely_finite

SHAPES = {"tuple": lambda image, index: (image, index), "dict": lambda image, index: {"x": image, "y": index}}


class Images:
    """Sample 1 leaves something behind, and `spoil` gets that while sample 2 loads."""

    def __init__(self, leave=lambda sample: None, spoil=lambda left: None, shape="tuple", keeps=False):
        self.leave, self.spoil, self.shape, self.keeps = leave, spoil, shape, keeps

    def __len__(self):
        return 8

    def __getitem__(self, index):
        sample = SHAPES[self.shape](torch.ones(3, 128, 128), index)
        if index == 1:
            self.left = self.leave(sample)
        if index == 2:
            self.spoil(self.left)
            self.left = self.left if self.keeps else None
        return sample


def verdicts(dataset, **options):
    loader = datafetch.wrap(DataLoader(dataset, 4, **options))
    with loader.data_fetcher.enable("light"):
        truth = [bool(batch["x" if isinstance(batch, dict) else 0].isfinite().all()) for batch in loader]
    assert [log.finite for log in loader.data_fetcher._store.logs] == truth
    return truth


def fill(tensor):
    tensor.view(-1)[777] = math.nan


@pytest.mark.skipif(not surely_finite(torch.ones(1), 1), reason="needs the compiled shortcuts")
@pytest.mark.parametrize(("shape", "path"), [("tuple", (0,)), ("dict", ("x",))])
def test_the_usual_batch_is_not_read_again(monkeypatch, shape, path):
    spared, is_finite = [], fetch.is_finite
    monkeypatch.setattr(fetch, "is_finite", lambda batch, vouched: spared.append(vouched) or is_finite(batch, vouched))
    assert verdicts(Images(shape=shape)) == [True, True]
    assert spared == [{path}, {path}]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_sample_that_is_spoilt_from_the_start(bad, workers):
    dataset = Images(lambda sample: sample[0][2, 127, 127:].fill_(bad).numel())
    assert verdicts(dataset, num_workers=workers) == [False, True]


@pytest.mark.parametrize(
    "dataset",
    [
        pytest.param(Images(lambda sample: sample[0], fill), id="the tensor"),
        pytest.param(Images(lambda sample: sample[0], lambda left: fill(left.data)), id="its data"),
        pytest.param(Images(lambda sample: sample[0][0], fill), id="a view"),
        pytest.param(Images(lambda sample: sample[0].detach(), fill), id="detached"),
        pytest.param(Images(lambda sample: sample[0].numpy(), lambda left: left.fill(math.nan)), id="an array"),
        pytest.param(Images(lambda sample: sample[0].data, fill, keeps=True), id="an alias"),
        pytest.param(Images(lambda sample: sample, lambda left: fill(left[0])), id="the sample"),
        pytest.param(Images(lambda sample: sample, lambda left: fill(left[0].data), keeps=True), id="a kept sample"),
        pytest.param(Images(lambda sample: sample, lambda left: left.update(x=left["x"] / 0), "dict"), id="replaced"),
    ],
)
def test_a_sample_that_is_spoilt_while_the_next_one_loads(dataset):
    assert verdicts(dataset) == [False, True]


def test_a_batch_that_collation_spoils(monkeypatch):
    assert verdicts(Images(), collate_fn=lambda samples: [default_collate(samples)[0] / 0]) == [False, False]
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda tensors, **_: torch.stack(tensors) / 0)
    assert verdicts(Images()) == [False, False]


def test_inference_tensors_have_no_version():
    with torch.inference_mode():
        assert verdicts(Images(lambda sample: sample[0].detach(), fill)) == [False, True]
