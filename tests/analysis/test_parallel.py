"""Ranks that hold parts of one model, and models whose weights are sharded."""

import contextlib
import gc

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

import datafetch
from datafetch.integrations.models.reading import model_facts

ROWS = [torch.arange(4.0) + at for at in range(32)]


@contextlib.contextmanager
def rank_of(rank, ranks):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def is_duplicated(folder, ranks, sampler_of, axis=None):
    for rank in range(ranks):
        with rank_of(rank, ranks):
            mesh = axis and init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("dp", axis))
            loader = datafetch.wrap(DataLoader(ROWS, 4, sampler=sampler_of(rank)))
            with loader.data_fetcher.enable("light", to=folder / "run.db"):
                list(loader)
    del mesh
    if axis:
        gc.collect()
    return "duplicated-samples" in [one.code for one in datafetch.load(folder / "run.db").check()]


@pytest.mark.parametrize(
    ("replicas", "shares", "expected"),
    [(1, [0, 0], False), (2, [0, 0], True), (2, [0, 0, 1, 1], False), (2, [0, 0, 0, 0], True), (4, [0, 1, 0, 1], True)],
)
def test_as_many_ranks_may_share_samples_as_the_sampler_says(tmp_path, replicas, shares, expected):
    assert (
        is_duplicated(tmp_path, len(shares), lambda rank: DistributedSampler(ROWS, replicas, shares[rank])) == expected
    )


@pytest.mark.parametrize(("axis", "expected"), [("tp", False), ("dp_shard", True)])
def test_a_mesh_says_it_where_no_sampler_does(tmp_path, axis, expected):
    assert is_duplicated(tmp_path, 4, lambda rank: range(rank // 2, 32, 2), axis) == expected


def sequential():
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 10))


def resnet():
    return pytest.importorskip("torchvision").models.resnet18(num_classes=7)


def bert():
    hf = pytest.importorskip("transformers")
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=50, num_labels=3, **small))


@pytest.mark.parametrize("build", [sequential, resnet, bert])
def test_fsdp2_changes_no_fact_of_a_model(build):
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = build()
    before = model_facts(model)
    with rank_of(0, 2):
        mesh = init_device_mesh("cpu", (2,))
        for part in [*(one for one in model.modules() if isinstance(one, nn.Embedding | nn.Linear)), model]:
            fully_shard(part, mesh=mesh)
    assert model_facts(model) == before
    assert before.outputs_are_sure


def test_a_layer_is_not_surely_the_last_if_a_head_of_another_class_follows():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(0))  # as ZeRO-3 leaves it

    assert not model_facts(nn.Sequential(nn.Linear(4, 3), Head())).outputs_are_sure
