import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from datafetch.analysis.signals.similarity.neighbours import NeighbourIndex
from tests.analysis.cases import tables
from tests.training import module_of


def leaks(capture):
    return [(one.severity, one.indices) for one in capture.check() if one.code == "group-leak"]


def test_the_index_finds_planted_twins_among_many():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(20_000, 64)).astype("float32")
    queries = vectors[:200] + rng.normal(0, 0.2, (200, 64)).astype("float32")
    partners, distances = NeighbourIndex(vectors).nearest(queries[:, None], 8)
    assert (partners[:, 0] == np.arange(200)).mean() > 0.95
    assert (np.diff(distances) > 0).all()


@pytest.mark.parametrize("build", [tables.windows_are_split_at_random, tables.frames_of_clips_are_split_at_random])
def test_a_leak_is_found_without_the_records_and_from_a_file(build, tmp_path):
    whole, capture = datafetch.scan(build(True)), datafetch.scan(build(True), budget="40kB")
    assert len(capture.records) < len(whole.records) / 2
    capture.save(tmp_path / "scan.db")
    assert leaks(whole)[0][0] == "warning"
    assert leaks(capture) == leaks(datafetch.load(tmp_path / "scan.db")) == leaks(whole)
    assert leaks(capture.select(split="train")) == []


def test_ranks_compare_their_samples_with_each_others():
    build = tables.frames_of_clips_are_split_at_random
    capture = datafetch.scan(build(True), fabric=datafetch.FabricConfig(accelerator="cpu", devices=2))
    assert leaks(capture) == leaks(datafetch.scan(build(True))) != []
    assert not [one for one in capture.check() if one.code == "dropped-samples"]


def test_labels_are_set_against_the_models_outputs():
    def codes(outputs):
        loader = DataLoader([(torch.randn(5), at % 4 + 1) for at in range(32)], 8, shuffle=True)
        capture = datafetch.scan(module_of(train=loader), model=torch.nn.Sequential(torch.nn.Linear(5, outputs)))
        return [(one.code, one.severity, len(one.indices)) for one in capture.check()]

    assert codes(4) == [("label-range", "error", 8)]
    assert codes(5) == []
