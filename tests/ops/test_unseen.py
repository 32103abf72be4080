from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import datafetch


@pytest.mark.parametrize("in_threads", [True, False])
def test_a_note_says_that_ops_ran_in_other_threads(in_threads):
    class Views(Dataset):
        def __init__(self):
            self.transform = torch.nn.ReLU()

        def __len__(self):
            return 2

        def __getitem__(self, index):
            with ThreadPoolExecutor(1) as pool:
                return list((pool.map if in_threads else map)(self.transform, torch.ones(2, 3)))

    assert any("another thread" in note for note in datafetch.peek(DataLoader(Views(), 2)).notes) == in_threads


@pytest.mark.parametrize("held", [1, 4])
def test_a_note_says_that_a_buffer_parts_samples_from_their_ops(held):
    class Buffered(IterableDataset):
        def __init__(self):
            self.transform = torch.nn.Tanh()

        def __iter__(self):
            for start in range(0, 8, held):
                yield from [self.transform(torch.arange(5.0) / (1 + start + at)) for at in range(held)][::-1]

    assert any("another order" in note for note in datafetch.peek(DataLoader(Buffered(), 4)).notes) == (held > 1)


def test_a_note_says_that_an_op_returns_a_generator():
    def patches(row):
        yield from row

    class Patches(IterableDataset):
        def __init__(self):
            self.transform = patches

        def __iter__(self):
            yield from self.transform(torch.ones(2, 3))

    assert "patches (transform) returns a generator" in " ".join(datafetch.peek(DataLoader(Patches(), 2)).notes)
