"""What the program's signal handlers raise reaches the program, wherever in our code the signal arrives."""

import contextlib
import functools
import os
import signal
import sys

import numpy as np
import pytest
from torch.utils.data import DataLoader

import datafetch
from tests.support import Items

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")
OURS = os.path.dirname(datafetch.__file__)


def plain(number, frame):
    raise TimeoutError


def forgetful(kind, number, frame):
    del number, frame
    raise kind


def once(*arguments):
    signal.signal(arguments[0], signal.SIG_IGN)
    raise TimeoutError


@contextlib.contextmanager
def signalled(handler, call):
    """Have the signal arrive in this call of one of our functions. Yields a list that is not empty once it has."""
    arrived, left = [], [call]

    def profile(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(OURS) and not frame.f_code.co_flags & 0x20:
            left[0] -= 1
            if not left[0] and frame.f_code.co_name != "__del__":
                arrived.append(frame.f_code.co_name)
                signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, handler)
    sys.setprofile(profile)
    try:
        yield arrived
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR1, before)


def load(index):
    image = np.ones((4, 4)) * index
    return {"image": image, "name": f"{index}.png"}


@pytest.mark.parametrize("handler", [plain, functools.partial(forgetful, TimeoutError), once])
@pytest.mark.parametrize("level", ["values", "auto"])
def test_the_exception_gets_through_and_recording_goes_on(level, handler):
    loader, count = datafetch.wrap(DataLoader(Items(range(2), load), 2)), 0
    for call in range(1, 10_000, 37):
        loader.data_fetcher.reset()
        with loader.data_fetcher.enable(level, lines=True):
            try:
                with signalled(handler, call) as arrived:
                    list(loader)
            except TimeoutError:
                count += 1
            else:
                assert not arrived
                break
        assert "load-failure" not in [finding.code for finding in loader.data_fetcher.capture.check()]
    assert count > 10
    assert loader.data_fetcher.capture.lines


@pytest.mark.parametrize(("number", "is_the_samples"), [(signal.SIGALRM, True), (signal.SIGTERM, False)])
def test_a_scan_goes_on_past_a_samples_own_timeout_but_not_past_a_preemption(number, is_the_samples):
    loader = DataLoader(Items(range(4), lambda index: (index == 2 and signal.raise_signal(number)) or index), 2)
    before = signal.signal(number, plain)
    try:
        if is_the_samples:
            assert [one.indices for one in datafetch.scan(loader).check() if one.code == "load-failure"] == [[2]]
        else:
            with pytest.raises(TimeoutError):
                datafetch.scan(loader)
    finally:
        signal.signal(number, before)
