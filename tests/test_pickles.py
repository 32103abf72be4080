"""What released versions pickled still loads, and new pickles name nothing that may move."""

import pickle
import pickletools
import typing
import zlib

import pytest
import torch

import datafetch
from datafetch import pickling
from tests.support import ROOT, ops_of, outputs, python
from tests.training import Data, Model, trainer


def stored(version):
    path = ROOT / "tests" / f"objects-{version}.pickle"
    return path.read_bytes() if version == "0.1" else zlib.decompress(path.with_suffix(".pickle.zlib").read_bytes())


@pytest.fixture
def old():
    """One object of each public class, most of them after some use, as version 0.1.2 pickled them."""
    return pickle.loads(stored("0.1"))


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


@pytest.mark.parametrize("is_pickled_again", [False, True])
def test_what_version_0_2_pickled_is_whole(is_pickled_again):
    pytest.importorskip("transformers")
    old = pickle.loads(stored("0.2"))
    old = pickle.loads(pickle.dumps(old, protocol=2)) if is_pickled_again else old
    assert [one.code for one in old["scan"].check().alarms] == [one.code for one in old["findings"].alarms] != []
    assert old["scan"].records[0].value["view"].shape == (20000,)
    assert (old["line"].op, old["records"][0].index) == (old["peek"].lines[0].op, old["record"].index)
    assert (old["diff"].first.kind, old["event"].name) == ("settings", "on_epoch_start")
    journal = old["auto"].data_fetcher.capture
    assert (len(journal.steps), journal.steps[50], old["steps"][50]) == (400, old["step"], old["step"])
    assert {"loss-spike", "step-failure"} <= {one.code for one in journal.check()}
    assert "40 samples" in str(old["dropped"].data_fetcher.capture)
    for name in ("auto", "iterable", "declared"):
        old[name].data_fetcher.reset()
        with old[name].data_fetcher.enable("stats") as fetcher:
            next(iter(old[name]))
        assert fetcher.capture.records


@pytest.mark.parametrize("version", ["0.1", "0.2"])
def test_a_new_pickle_names_only_public_names_and_one_function(version):
    pytest.importorskip("transformers")
    objects = pickle.loads(stored(version))
    objects["fresh"] = datafetch.peek([{"x": torch.ones(1).expand(20000), "gap": lambda: 0}])
    pickles = [pickle.dumps(objects)]
    for log in objects["fresh"]._selection.store.logs:
        pickles += [
            one if one[0] == 0x80 else zlib.decompress(one) for one in (log.packed, log.packed_statements) if one
        ]
        pickles += [value.skeleton for value in log.values.values()]
    texts = {text for data in pickles for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("datafetch.")} == {"datafetch.pickling"}
    assert b"_ByName" not in b"".join(pickles)


def test_each_old_name_is_in_a_stored_file():
    data = stored("0.1") + stored("0.2")
    for module, words in pickling._OLD_NAMES.items():
        for name in (word.partition("=")[0] for word in words.split()):
            assert f"datafetch.{module}".encode() in data, module
            assert name.encode() in data, name


def test_a_fresh_process_finds_old_and_new_names():
    old = b"\x80\x02cdatafetch.recording.session\nSettings\n)\x81cdatafetch.verbs.fabric_config\nFabricConfig\n\x86."
    done = python("-c", f"import pickle; one, other = pickle.loads({old!r}); print(one.level, other)")
    assert done.stdout == "values <class 'datafetch.FabricConfig'>\n", done.stderr
    assert all(map(pickling.rebuild, pickling._PLACES))


def test_the_annotations_of_public_classes_can_be_read():
    classes = [one for name in datafetch.__all__ if isinstance(one := getattr(datafetch, name), type)]
    assert {one.__module__ for one in classes} == {"datafetch"}
    assert "devices" in typing.get_type_hints(datafetch.FabricConfig)
    assert all(isinstance(typing.get_type_hints(one), dict) for one in classes)
