import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from tests.support import Items, Numbers, noisy, python
from tests.training import Data


@pytest.fixture
def capture():
    return datafetch.peek(Data(), batches=2)


def test_select_filters_and_chains(capture):
    assert len(capture.select().records) == len(capture.records)
    chosen = capture.select(split="val", index=5).select(op="Noise").records
    assert [(one.split, one.index, one.batch, one.op) for one in chosen] == [("val", 5, 1, "Noise (transform.steps.0)")]
    assert capture.select(op=chosen[0].op, split=datafetch.RunningStage.VALIDATING, index=5).records == chosen
    assert {record.op for record in capture.select(op=None).records} == {None}
    assert {record.stage for record in capture.select(index=None).records} == {
        "collate",
        "per_batch_transform",
        "per_batch_transform_on_device",
    }
    assert not capture.select(epoch=1).records
    assert not capture.select(split="val").select(split="train").records


@pytest.mark.parametrize("collect", [lambda some: some, list, tuple, set, iter, np.array, torch.tensor])
def test_a_filter_may_be_any_collection(collect):
    capture = datafetch.peek(DataLoader(Numbers(20), 2), batches=10)
    assert {record.batch for record in capture.select(batch=collect(range(2, 5))).records} == {2, 3, 4}
    assert {record.index for record in capture.select(index=collect(range(3, 20, 8))).records} == {3, 11, 19}


def test_names_may_be_collections_too_and_a_tuple_may_be_one_index(capture):
    chosen = capture.select(split={"validate", "test"}, stage=["collate", "load_sample"], op=[None, "Noise"]).records
    assert {(one.split == "train", one.stage) for one in chosen} == {(False, "collate"), (False, "load_sample")}
    grid = datafetch.peek(DataLoader(Items(np.eye(3)), 3, sampler=[(0, 1), (1, 2), (2, 2)]))
    assert {record.index for record in grid.select(index=(1, 2)).records} == {(1, 2)}
    assert {record.index for record in grid.select(index=[(0, 1), (2, 2)]).records} == {(0, 1), (2, 2)}
    for wrong in ("3", slice(2), 1.5):
        with pytest.raises(TypeError, match=r"select\(batch=\) takes a whole number"):
            capture.select(batch=wrong)


def test_select_names_a_wrong_split_or_stage(capture):
    with pytest.raises(ValueError, match="Did you mean 'train'"):
        capture.select(split="training")
    with pytest.raises(ValueError, match="Did you mean 'collate'"):
        capture.select(stage="colate")


def test_records_are_a_sequence(capture):
    records = capture.records
    assert [records[at] for at in range(len(records))] == list(records)
    assert records[-1] == list(records)[-1]
    assert records[3:30:7] == list(records)[3:30:7]
    with pytest.raises(IndexError):
        records[len(records)]


def test_to_dict_is_strict_json_even_with_nan():
    data = datafetch.peek(DataLoader(Items([torch.tensor([torch.nan, torch.inf])], noisy()))).to_dict()
    assert json.loads(json.dumps(data, allow_nan=False))["records"][0]["summary"]["fields"][0]["nan"] == 1


def test_none_is_a_real_value():
    record = datafetch.peek(Items([None])).records[0]
    assert (record.kept, record.value) == (True, None)


def test_a_record_prints_its_place():
    assert repr(datafetch.peek(Numbers(2, noisy())).select(op="Noise").records[1]).startswith("train #1 Noise")


def test_importing_loads_nothing_heavy_and_workers_need_no_lightning():
    code = """
import sys, datafetch
assert not {"torch", "numpy", "rich"} & set(sys.modules)
datafetch.describe([1]), datafetch.Capture
assert "torch" not in sys.modules
datafetch.Input, datafetch.InputTransform, datafetch.op
import datafetch.integrations.torch.workers.startup
assert "lightning" not in sys.modules
assert all(getattr(datafetch, name) for name in datafetch.__all__)
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


def test_to_dict_has_the_journal():
    loader = datafetch.wrap(DataLoader(range(4), 2))
    with loader.data_fetcher.enable("auto"):
        list(loader)
    steps = loader.data_fetcher.capture.to_dict()["steps"]
    assert [(step["batch"], step["indices"]) for step in steps] == [(0, [0, 1]), (1, [2, 3])]
