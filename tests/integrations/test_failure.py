import os
import signal
import threading
import traceback

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import datafetch
from tests.support import Chain, Items, Numbers, ops_of, outputs, python


class Odd(Exception):
    pass


class Picky:
    def __call__(self, image):
        if image.size == self.size:
            raise Odd("not this one")
        return image


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_keeps_its_type_and_traceback_and_gains_a_note(photos, workers):
    picky = Picky()
    dataset = ImageFolder(photos, T.Compose([T.RandomHorizontalFlip(), picky, T.CenterCrop(8), T.ToTensor()]))
    sizes = [Image.open(path).size for path, _ in dataset.samples]
    index = next(at for at in range(5, 24) if sizes[at] not in sizes[:at])
    picky.size = sizes[index]
    loader = datafetch.wrap(DataLoader(dataset, 4, num_workers=workers), split="val")
    with loader.data_fetcher.enable(), pytest.raises(Odd, match="not this one") as caught:
        list(loader)
    file = dataset.samples[index][0]
    note = f"datafetch: raised by Picky (transform.1) in per_sample_transform: split val, index {index}, file {file}"
    assert caught.value.__notes__ == [note]
    assert 'raise Odd("not this one")' in "".join(traceback.format_exception(caught.value))
    capture = loader.data_fetcher.capture
    assert len(outputs(capture, "per_sample_transform")) == index
    assert ops_of(capture, index=index) == ["RandomHorizontalFlip (transform.0)", "Picky (transform.1)"]
    assert [(one.index, one.error) for one in capture.records if one.error] == [(index, "Odd: not this one")]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_can_go_on_after_a_failed_collation(workers):
    loader = datafetch.wrap(DataLoader([torch.ones(1), torch.ones(2), torch.ones(1)], 2, num_workers=workers))
    with loader.data_fetcher.enable():
        iterator = iter(loader)
        with pytest.raises(RuntimeError, match="raised by collate: split train, batch 0, indices 0, 1"):
            next(iterator)
        assert next(iterator).shape == (1, 1)
    assert [(one.batch, bool(one.error)) for one in outputs(loader.data_fetcher.capture, "collate")] == [
        (0, True),
        (1, False),
    ]


def test_an_exception_that_the_dataset_handles_is_recorded_and_no_more():
    class Retries(Items):
        def __getitem__(self, index):
            try:
                return super().__getitem__(index)
            except ZeroDivisionError:
                return -1.0

    capture = datafetch.peek(DataLoader(Retries([0, 2], Chain(lambda value: 1 / value)), 2))
    assert outputs(capture, "collate")[0].value.tolist() == [-1, 0.5]
    assert [one.op for one in capture.records if one.error] == ["<lambda> (transform.steps.0)"]


def test_a_killed_worker_gives_torchs_error():
    def die(value):
        if value[0] == 5:
            # With a batch of a dead worker's still unread, torch itself may raise a connection error instead.
            all_read.wait(60)
            os.kill(os.getpid(), signal.SIGKILL)
        return value.repeat(500_000)

    def read():
        for number, _ in enumerate(loader):
            if number == 1:
                all_read.set()

    all_read = torch.multiprocessing.Event()
    loader = datafetch.wrap(DataLoader(Numbers(6, die), 2, num_workers=2))
    with loader.data_fetcher.enable(), pytest.raises(RuntimeError, match=r"DataLoader worker \(pid"):
        read()


@pytest.mark.parametrize("workers", [0, 2])
def test_what_cannot_be_copied_is_marked_and_the_run_goes_on(workers):
    dataset = Items([0, 1], lambda at: threading.Lock() if at else {"x": 1, "lock": threading.Lock()})
    capture = datafetch.peek(DataLoader(dataset, 2, num_workers=workers, collate_fn=len))
    partly, not_at_all = outputs(capture, "per_sample_transform")
    assert (partly.value["x"], partly.note) == (1, "Copied without: lock.")
    assert not not_at_all.kept
    assert "Not copied" in not_at_all.note
    assert outputs(capture, "collate")[0].value == 2


LONG_RUN = """
import multiprocessing, os, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import datafetch
from torch.utils.data import DataLoader
from tests.support import Numbers, noisy

def held():
    with open("/proc/self/maps") as maps:
        return len(os.listdir("/proc/self/fd")), maps.read().count("/dev/shm/torch"), multiprocessing.active_children()

list(DataLoader(Numbers(4), num_workers=2))
loader = datafetch.wrap(DataLoader(Numbers(4000, noisy()), 2, num_workers=2))
import time; time.sleep(0.5)
before = held()
with loader.data_fetcher.enable():
    assert sum(1 for _ in loader) == 2000
for _ in range(100):  # the queues' threads close their pipes a moment later
    if held() <= before:
        break
    time.sleep(0.1)
assert held()[0] <= before[0] and held()[1:] == (0, []), (before, held())
assert sum(record.kept for record in loader.data_fetcher.capture.records) == 2000 * 12
"""


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors through /proc")
def test_two_thousand_batches_leak_nothing():
    result = python("-c", LONG_RUN)
    assert result.returncode == 0, result.stderr
