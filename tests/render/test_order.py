import re

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import datafetch
from tests.support import Items, printed


def second(row):
    return row * 3


def first(row):
    return row + 1


def test_functions_that_a_loop_calls_are_shown_in_their_turn():
    def apply(row, steps=(first, second)):
        for step in steps:
            row = step(row)
        return row

    shown = printed(datafetch.peek(DataLoader(Items([torch.ones(8)] * 2, apply), 2)), 160)
    assert shown.index("row + 1") < shown.index("row * 3")


class Branches(Dataset):
    """Only the last sample shows which of the two ops runs first."""

    def __init__(self):
        self.relu, self.tanh = torch.nn.ReLU(), torch.nn.Tanh()

    def __len__(self):
        return 3

    def __getitem__(self, index):
        row = self.relu(torch.ones(8)) if index != 1 else torch.ones(8)
        return self.tanh(row) if index else row


@pytest.mark.parametrize("lines", [False, True])
def test_ops_that_seldom_run_together_are_shown_in_their_turn(lines):
    shown = printed(datafetch.peek(DataLoader(Branches(), 3), lines=lines), 160)
    assert re.findall("ReLU|Tanh", shown) == ["ReLU", "Tanh"]
