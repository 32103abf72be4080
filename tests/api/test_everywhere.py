import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

import datafetch
from datafetch.api.everywhere import everywhere
from datafetch.session.settings import Settings
from datafetch.training.run import TrainingRun


def skipping(loader):
    return pytest.importorskip("accelerate").skip_first_batches(loader, 2)


def rest_in_order(loader):
    return DataLoader(Subset(loader.dataset, torch.randperm(32)[8:].tolist()), 4)


def rest_of_the_batches(loader):
    return DataLoader(loader.dataset, batch_sampler=list(loader.batch_sampler)[2:])


@pytest.mark.parametrize("resumed", [skipping, rest_in_order, rest_of_the_batches])
def test_a_resumed_loader_is_for_training(resumed):
    fetcher = datafetch.BaseDataFetcher()
    train, val = (TensorDataset(torch.randn(32, 8)) for _ in range(2))
    with TrainingRun(fetcher, Settings("stats")) as training, everywhere(fetcher, training):
        loader = DataLoader(train, 4, shuffle=True)
        list(loader), list(resumed(loader)), list(DataLoader(val, 4))
    assert len(fetcher.capture.select(split="val", stage="collate").records) == 8
    assert "split-leak" not in [one.code for one in fetcher.capture.check()]
