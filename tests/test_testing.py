import pytest
import torch
from torch.utils.data import DataLoader

from datafetch.testing import assert_healthy, assert_matches
from tests.analysis import cases
from tests.support import Chain, Noise, Numbers, generator_states


def test_assert_healthy():
    assert_healthy(cases.values.silence_meets_a_log(False))
    assert_healthy(cases.values.silence_meets_a_log(True), ignore=["non-finite"])
    with pytest.raises(AssertionError, match=r"error +non-finite +train +log made inf"):
        assert_healthy(cases.values.silence_meets_a_log(True))


def test_assert_matches(tmp_path, monkeypatch):
    def loader(*more):
        return DataLoader(Numbers(40, Chain(Noise(), *more)), 4, shuffle=True)

    path, before = tmp_path / "baselines" / "numbers.db", generator_states()
    with pytest.raises(AssertionError, match="There was no baseline"):
        assert_matches(loader(), path)
    assert_matches(loader(), path)
    saved = path.read_bytes()
    with pytest.raises(AssertionError, match=r"neg \(transform.steps.1\) is only in the second"):
        assert_matches(loader(torch.neg), path)
    assert (path.read_bytes(), generator_states()) == (saved, before)
    assert_matches(loader(torch.neg), path, update=True)
    assert_matches(loader(torch.neg), path)
    monkeypatch.setenv("DATAFETCH_UPDATE", "1")
    assert_matches(loader(), path)
    monkeypatch.delenv("DATAFETCH_UPDATE")
    assert_matches(loader(), path)
