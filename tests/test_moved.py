"""Checkpoints and configs name classes by their modules, and those that version 0.1 wrote must still load."""

import pickle

import pytest
import torch

import datafetch
from tests.support import ROOT, ops_of, outputs
from tests.training import Data, Model, trainer


@pytest.fixture
def old():
    """One object of each public class, most of them after some use, as version 0.1.2 pickled them."""
    return pickle.loads((ROOT / "tests" / "objects-0.1.pickle").read_bytes())


def test_plain_objects_load(old):
    assert old["enums"] == [datafetch.RunningStage.TRAINING, datafetch.DataKeys.INPUT]
    assert old["fabric"] == datafetch.FabricConfig(devices=2)
    assert old["summary"] == datafetch.describe([1, 2])
    assert old["keys"]({"input": torch.ones(1)})["input"] == -1
    assert list(old["stream"]) == [1]


def test_results_load_and_print(old):
    assert [(one.code, one.indices) for one in old["capture"].check().alarms] == [("non-finite", [1])]
    assert "non-finite" in str(old["findings"])
    assert old["findings"].to_dict()["findings"][0]["indices"] == [1]
    assert "collate" in str(old["profile"])
    assert old["record"].value.tolist() == [1, 1]
    assert not old["diff"]


def test_a_wrapped_loader_has_its_records_and_records_more(old):
    fetcher = old["loader"].data_fetcher
    assert [one.value[1].tolist() for one in outputs(fetcher.capture, "collate", split="val")] == [[0, 1], [2, 3]]
    with fetcher.enable():
        list(old["loader"])
    assert len(fetcher.capture.select(op="Noise").records) == 8


def test_a_monitor_and_datamodules_run_again(old):
    before = len(ops_of(old["monitor"].capture))
    trainer(callbacks=[old["monitor"]], max_epochs=1).fit(Model(), Data())
    assert len(ops_of(old["monitor"].capture)) > before > 0
    for name, samples in (("wrapped", 12), ("datamodule", 4)):
        with old[name].data_fetcher.enable() as fetcher:
            trainer(max_epochs=1).fit(Model(), old[name])
        assert len(outputs(fetcher.capture, "load_sample", split="train")) == samples


def test_the_old_paths_of_public_names_import():
    from datafetch.tap.current import op
    from datafetch.verbs.monitor import DataMonitor

    assert (op, DataMonitor) == (datafetch.op, datafetch.DataMonitor)
