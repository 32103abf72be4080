"""How a finding's line is kept and shown."""

import pickle

import torch
from torch.utils.data import DataLoader, Dataset

import datafetch
from tests.analysis import cases
from tests.support import printed


class Marked(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        values = {"[bold]<i>": torch.ones(3) * index}
        return values["[bold]<i>"] / index


TEXT = 'return values["[bold]<i>"] / index'


def test_the_line_survives_a_file_and_is_shown_as_text(tmp_path):
    datafetch.scan(DataLoader(Marked(), 2), "val").save(tmp_path / "run.db")
    findings = datafetch.load(tmp_path / "run.db").check()
    (finding,) = findings
    assert finding.line == f"{__file__}:{Marked.__getitem__.__code__.co_firstlineno + 2}"
    assert (finding.to_dict()["line"], finding.to_dict()["line_text"], finding.op) == (finding.line, TEXT, None)
    assert TEXT in printed(findings, 80)
    assert "[bold]&lt;i&gt;" in findings._repr_html_()
    assert "mpute" not in finding.message


def test_a_long_place_is_neither_wrapped_nor_cut(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    place = "/a folder" * 15 + "/data.py:31"
    finding = datafetch.Finding("mine", message="Look.", line=place, line_text="x = 1")
    finding.show()
    assert f"    {place}" in capsys.readouterr().out.splitlines()
    assert f"    {place}" in str(finding).splitlines()


def test_a_finding_from_before_lines_still_works():
    finding = datafetch.Finding("mine", "info", "train", "op", [1], ["a.png"], "Look.")
    del vars(finding)["line"], vars(finding)["line_text"]
    old = pickle.loads(pickle.dumps(finding))
    assert (old.line, old.to_dict()["line"], old.message) == (None, None, "Look.")


def test_a_peek_names_the_line_and_a_scan_without_lines_still_finds_the_fault():
    build = cases.inline.a_line_divides_after_to_tensor
    (finding,) = datafetch.peek(build(True)).check().alarms
    assert finding.line_text == "image = image / (255 if bad else 1)"
    (finding,) = datafetch.scan(build(True), lines=False).check().alarms
    assert (finding.code, finding.line) == ("double-scaling", None)
