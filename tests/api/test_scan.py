import itertools
import multiprocessing
import os
import pty
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import datafetch
from tests.support import ROOT, Items, Numbers, generator_states, noisy, outputs
from tests.training import module_of


def test_all_of_one_epoch_and_the_start_of_another():
    sampler, before = DistributedSampler(range(400), 1, 0), generator_states()
    capture = datafetch.scan(DataLoader(Numbers(400, noisy()), 8, sampler=sampler, num_workers=2))
    first, second = (outputs(capture, "per_sample_transform", epoch=epoch) for epoch in (0, 1))
    assert sorted(record.index for record in first) == list(range(400))
    assert all(record.summary.fields[0].mean is not None for record in first)
    assert sum(record.kept for record in first) == 256
    assert [record.index for record in second] == list(DistributedSampler(range(400), 1, 0, seed=1))[:64]
    assert (sampler.epoch, generator_states()) == (0, before)
    assert not capture.notes


class Endless(IterableDataset):
    def __iter__(self):
        return (torch.tensor([at, 1.0]) for at in itertools.count())


def test_batches_bounds_an_endless_stream():
    assert len(outputs(datafetch.scan(DataLoader(Endless(), 2), batches=20), "collate", epoch=0)) == 20


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_dies_keeps_what_came_before(workers):
    class Dies(IterableDataset):
        def __iter__(self):
            yield from torch.rand(5, 2)
            raise OSError("shard is cut short")

    (finding,) = datafetch.scan(DataLoader(Dies(), 2, num_workers=workers)).check()
    assert (finding.code, set(finding.indices)) == ("load-failure", {5})
    assert "shard is cut short" in finding.message


def test_a_dataset_that_loads_together_is_asked_again_one_by_one():
    class Together(Items):
        def __getitems__(self, indices):
            return [1 / self.items[index] for index in indices]

    (finding,) = datafetch.scan(DataLoader(Together([1, 0, 2, 3, 0]), 4, shuffle=True)).check()
    assert finding.indices == [1, 4]


def test_a_loaders_own_iter_never_gets_a_failed_batch():
    class Doubles(DataLoader):
        def __iter__(self):
            return (batch * 2 for batch in super().__iter__())

    (finding,) = datafetch.scan(Doubles(Items([1, 0, 2, 0], lambda value: 1 / value))).check()
    assert finding.indices == [1, 3]


def test_it_goes_on_past_a_hook_that_raises():
    module = module_of(train=DataLoader(torch.arange(6), 2))
    module.on_after_batch_transfer = lambda batch, _: 1 // batch[0].item()
    capture = datafetch.scan(module)
    assert [bool(record.error) for record in outputs(capture, "per_batch_transform_on_device", epoch=0)] == [
        True,
        False,
        False,
    ]
    assert capture.check()[0].indices == [0, 1]


def test_ctrl_c_returns_what_it_has():
    def interrupt(batch, _):
        if batch[1][0] == 8:
            raise KeyboardInterrupt

    module, children = (
        module_of(train=DataLoader(Numbers(100), 4, num_workers=2)),
        set(multiprocessing.active_children()),
    )
    module.on_after_batch_transfer = interrupt
    capture = datafetch.scan(module)
    assert len(outputs(capture, "load_sample")) == 12
    assert "interrupted" in capture.notes[0]
    assert set(multiprocessing.active_children()) <= children


def test_faults_and_leaks_are_found_past_the_budget():
    rows = torch.rand(1500, 4)
    rows[1100, 0] = torch.nan
    module = module_of(train=DataLoader(rows[:1200], 16), val=DataLoader(rows[1198:], 16))
    capture = datafetch.scan(module, budget="200kB")
    assert capture._selection.store.used <= 200_000
    assert not capture.select(split="train", index=1199).records
    found = {finding.code: finding.indices for finding in capture.check(ignore="fixed-order")}
    assert found == {"non-finite": [1100], "split-leak": [0, 1]}


def test_a_terminal_gets_a_progress_bar():
    reader, writer = pty.openpty()
    code = "import datafetch, os; os.environ['COLUMNS'] = '80'; datafetch.scan(range(20))"
    size = "import fcntl, struct, termios; fcntl.ioctl(2, termios.TIOCSWINSZ, struct.pack('4H', 24, 80, 0, 0)); "
    subprocess.run([sys.executable, "-c", size + code], stderr=writer, cwd=ROOT, check=True, timeout=200)
    shown = os.read(reader, 10_000)
    os.close(reader)
    os.close(writer)
    assert b"train:" in shown
    assert b"0/3" in shown
