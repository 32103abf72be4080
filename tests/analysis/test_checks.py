import json
import linecache
import pickle
import re

import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from datafetch.analysis.checks.checking import CODES, RULES
from tests.analysis import cases, material
from tests.analysis.cases.registry import LINED, SOURCES
from tests.support import Items, Numbers, printed
from tests.training import Model, module_of, trainer
from tools import findings_page


def alarms(source):
    findings = datafetch.scan(source).check()
    assert not [why for why in findings.skipped.values() if "fault in datafetch" in why]
    return findings.alarms


def source_line(finding):
    file, _, number = (finding.line or ":0").rpartition(":")
    return linecache.getline(file, int(number))


def brief(findings):
    return [f"{finding.code} {finding.op} {finding.line_text} {finding.message}" for finding in findings]


@pytest.mark.parametrize(("build", "code", "op", "indices"), cases.FAULTS)
def test_a_fault_gives_one_finding_at_its_op(build, code, op, indices):
    found = alarms(build(True))
    assert [finding.code for finding in found] == [code], brief(found)
    assert (found[0].op and found[0].op.split()[0]) == op, brief(found)
    assert indices is None or found[0].indices == indices
    assert build not in LINED or "# culprit" in source_line(found[0]), (found[0].line, found[0].line_text)
    assert SOURCES[build] is None or any(source.endswith(SOURCES[build]) for source in found[0].sources)


@pytest.mark.parametrize(("build", "code", "op", "indices"), cases.FAULTS)
def test_its_healthy_twin_gives_none(build, code, op, indices):
    assert brief(alarms(build(False))) == []


@pytest.mark.parametrize("build", cases.HEALTHY)
def test_a_healthy_look_alike_gives_none(build):
    assert brief(alarms(build())) == []


def test_every_code_has_a_case():
    assert {case.values[1] for case in cases.FAULTS} == set(CODES) - {
        "stall",
        "worker-death",
        "worker-memory",
        "step-failure",
    } - {"loss-spike", "broken-resume", "uneven-ranks"}


def test_one_cause_in_two_splits_is_one_finding():
    train = cases.values.two_different_normalisations(True).train_dataloader().dataset
    val = material.Labelled(material.photos(seed=1), train.transform)
    (finding,) = datafetch.scan(material.data(train, val)).check(ignore="random-eval")
    assert finding.message.endswith("The same goes for val.")


def test_the_same_fault_in_two_loaders_is_reported_for_both():
    def loader(seed):
        return DataLoader(Items(material.photos(8, seed), lambda image: image / 255), 4)

    findings = datafetch.scan(module_of(val=[loader(0), loader(1)])).check()
    assert [(one.code, one.message.startswith("Loader 1: ")) for one in findings] == [
        ("float64", False),
        ("float64", True),
    ]


def test_each_rule_is_in_the_file_of_its_code_and_in_the_manual():
    assert [rule.__module__.rpartition(".")[2] for rule in RULES.values()] == [code.replace("-", "_") for code in CODES]
    is_current = findings_page.PATH.read_text(encoding="utf-8") == findings_page.page()
    assert is_current, "docs/findings.md is out of date. Run `make docs`, or `python -m tools.findings_page`."


def test_a_rule_that_breaks_is_reported_and_stops_no_other(monkeypatch):
    monkeypatch.setattr(RULES["float64"], "see", lambda *_: 1 / 0)
    findings = datafetch.scan(DataLoader([torch.tensor([torch.nan])])).check()
    assert [finding.code for finding in findings] == ["non-finite"]
    assert "ZeroDivisionError" in findings.skipped["float64"]


def test_what_was_pickled_before_roles_and_verdicts_existed_still_works():
    capture = datafetch.peek(DataLoader([torch.tensor([torch.nan])]))
    findings, run = capture.check(), capture._selection.store.run
    del findings.roles, findings.judged, run.roles, run.judgements, run.every, run.is_scan
    findings, capture = pickle.loads(pickle.dumps((findings, capture)))
    assert "non-finite" in printed(findings)
    assert findings.to_dict()["findings"] == capture.check().to_dict()["findings"]


@pytest.mark.parametrize("level", ["light", "stats", "values"])
def test_any_capture_can_be_checked_and_says_what_it_lacks(level):
    loader = datafetch.wrap(cases.values.silence_meets_a_log(True).train_dataloader())
    with loader.data_fetcher.enable(level):
        list(loader)
    findings = loader.data_fetcher.capture.check()
    assert [(one.code, one.indices, bool(one.op)) for one in findings] == [("non-finite", [5], level != "light")]
    assert ("wraparound" in findings.skipped) == (level != "values")
    assert findings.skipped["mutated-dataset"] == "needs scan()"
    assert re.search(r"mutated-dataset[^;]*\(run datafetch.scan", printed(findings, 1000))


def test_ignore_and_extra():
    def mine(capture):
        yield datafetch.Finding("too-few", "info", "train", message=f"[b]{len(capture.records)} records")

    capture = datafetch.scan(DataLoader(Items([torch.tensor([torch.nan])])))
    findings = capture.check(extra=[mine])
    assert [finding.code for finding in findings] == ["non-finite", "too-few"]
    assert "[b]8 records" in printed(findings)
    assert "too-few" in findings._repr_html_()
    assert json.loads(json.dumps(findings.to_dict(), allow_nan=False))["findings"][0]["indices"] == [0]
    assert not capture.check(ignore=["non-finite", "too-few"], extra=[mine])
    with pytest.raises(ValueError, match="Did you mean 'non-finite'"):
        capture.check(ignore=["nonfinite"])
    with pytest.raises(TypeError, match="must give datafetch"):
        capture.check(extra=[lambda capture: ["bad"]])


@pytest.mark.parametrize(("options", "codes"), [({}, ["fixed-order"]), ({"overfit_batches": 4}, [])])
def test_overfitting_on_purpose_is_no_fixed_order(options, codes):
    monitor = datafetch.DataMonitor()
    trainer(callbacks=[monitor], limit_val_batches=0, **options).fit(Model(), DataLoader(Numbers(32), 4))
    assert [finding.code for finding in monitor.capture.check(ignore="loss-spike")] == codes
