"""Stalls, dead workers and growing workers, with real processes."""

import contextlib
import ctypes
import faulthandler
import itertools
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate

import datafetch
from datafetch.incidents import watchdog
from tests.support import python

STALL = 0.3
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or sets a timer of Linux")


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(watchdog, "TICK", 0.03)


class Clips(Dataset):
    """Calls `fault` for some samples."""

    def __init__(self, fault=None, bad=(13,), size=24):
        self.paths, self.fault, self.bad = [f"clips/{at}.mp4" for at in range(size)], fault, bad

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if index in self.bad and self.fault:
            self.fault()
        return torch.tensor([float(index)])


class Hang:
    """Waits until the live file has a stall, which shows that it is written while the loader is still stuck."""

    def __init__(self, folder):
        self.flag = folder / "go"

    def __call__(self):
        while not self.flag.exists(): time.sleep(0.02)  # hangs  # fmt: skip # noqa: E701

    @contextlib.contextmanager
    def until_reported(self):
        datafetch.wrap(DataLoader([0]))  # its imports take seconds, which are not to count
        found, path, deadline = [], self.flag.with_name("run.db"), time.monotonic() + 40

        def look():
            while not found and time.monotonic() < deadline:
                time.sleep(0.1)
                with contextlib.suppress(Exception):
                    found.extend(findings(datafetch.load(path), "stall"))
            self.flag.touch()

        thread = threading.Thread(target=look)
        thread.start()
        yield found
        thread.join()


def findings(capture, code):
    return [one for one in capture.check() if one.code == code]


def line_text(finding):
    file, number = finding.line.rsplit(":", 1)
    return Path(file).read_text().splitlines()[int(number) - 1]


def drain(loader, step=lambda: None, **options):
    loader = datafetch.wrap(loader)
    with loader.data_fetcher.enable("light", **options):
        for _ in loader:
            step()
    return loader.data_fetcher.capture


@pytest.mark.parametrize(("workers", "every"), [(0, 1), (0, 100), (2, 1), (2, 100)])
def test_a_stall_names_the_sample_and_the_line_while_it_lasts(tmp_path, capsys, workers, every):
    hang = Hang(tmp_path)
    with hang.until_reported() as found:
        loader = DataLoader(Subset(Clips(hang), range(2, 24)), 4, num_workers=workers)
        capture = drain(loader, stall=STALL + workers, every=every, to=tmp_path / "run.db")
    (stall,) = found
    assert (stall.indices, stall.sources) == ([11], ["clips/13.mp4"])
    assert "# hangs" in line_text(stall)
    assert stall.message in capsys.readouterr().err
    assert "stalled" in capture.profile().verdict
    assert not findings(capture.select(split="val"), "stall")


@pytest.mark.parametrize(
    ("where", "workers", "words"),
    [("sampler", 1, "sampler"), ("collate", 0, "collating samples #0"), ("collate", 1, "collating samples #0"),
     ("init", 1, "starting up")],
)  # fmt: skip
def test_a_stall_outside_the_dataset(tmp_path, where, workers, words):
    hang = Hang(tmp_path)
    options = {
        "sampler": {"sampler": (hang() or at for at in range(8))},
        "collate": {"collate_fn": lambda rows: hang() or default_collate(rows)},
        "init": {"worker_init_fn": lambda _: hang()},
    }[where]
    with hang.until_reported() as found:
        drain(DataLoader(Clips(), 4, num_workers=workers, **options), stall=STALL + workers, to=tmp_path / "run.db")
    assert words in found[0].message
    assert "# hangs" in line_text(found[0])


def hold_the_gil(seconds=3):
    assert ctypes.PyDLL(None).sleep(seconds) == 0, "a signal cut the call short"  # holds


@needs_linux
@pytest.mark.parametrize("workers", [0, 1])
def test_native_code_that_holds_the_gil_is_named_and_not_interrupted(capfd, workers):
    drain(DataLoader(Clips(), 4))
    signal.signal(signal.SIGURG, signal.SIG_DFL)  # as Lightning does at the end of a fit
    dataset = Clips(lambda: hold_the_gil(2 + 2 * workers))
    capture = drain(DataLoader(dataset, 4, num_workers=workers), stall=STALL)
    assert "in hold_the_gil" in capfd.readouterr().err
    assert any(13 in one.indices for one in findings(capture, "stall"))


CRASH_WITHOUT_WORKERS = """
from torch.utils.data import DataLoader
from tests.integrations.test_incidents import Clips, crash, drain
drain(DataLoader(Clips(crash), 4))
"""


def test_a_crash_without_workers_prints_its_stack():
    result = python("-c", CRASH_WITHOUT_WORKERS)
    assert result.returncode == -signal.SIGSEGV
    assert "in crash" in result.stderr


def test_a_long_step_is_no_stall_and_the_thread_ends_with_the_recording(monkeypatch):
    # A loader that an earlier test has left behind may keep another watchdog busy.
    monkeypatch.setattr(watchdog, "_watchdogs", {})
    before, threads = set(threading.enumerate()), set()
    pauses = iter([0, 3 * STALL, 0, 0, 0, 0])

    def step():
        threads.update(one for one in threading.enumerate() if one.name == "datafetch-watchdog")
        time.sleep(next(pauses))

    assert not findings(drain(DataLoader(Clips(), 4), step, stall=STALL), "stall")
    assert threads - before
    for thread in threads - before:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.parametrize("stall", [0, -1, "60", None, True, float("nan")])
def test_stall_must_be_seconds(stall):
    with pytest.raises(ValueError, match="stall="):
        datafetch.BaseDataFetcher().enable(stall=stall)


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.CDLL(None).strlen(None)  # crashes


def crash_beside_a_busy_thread():
    def deeper(levels):
        return levels and next(map(deeper, [levels - 1]))

    threading.Thread(target=lambda: [deeper(50) for _ in itertools.count()], daemon=True).start()
    crash()


def crash_in_a_native_thread():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.strlen, None)
    time.sleep(30)


def killed(number=signal.SIGKILL):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), number)


def death_in(loader, path, **options):
    with pytest.raises((RuntimeError, OSError, EOFError)):
        drain(loader, to=path, **options)
    (death,) = findings(datafetch.load(path), "worker-death")
    return death


def as_list(rows):
    return [float(row) for row in rows]


@pytest.mark.parametrize(
    ("fault", "words", "context"),
    [(crash, "SIGSEGV", "fork"), (killed, "SIGKILL", "fork"), (lambda: os._exit(3), "code 3", "fork"),
     (crash, "SIGSEGV", "spawn"), (crash_beside_a_busy_thread, "SIGSEGV", "fork"),
     (crash_in_a_native_thread, "SIGSEGV", "fork")],
)  # fmt: skip
def test_a_death_names_the_sample(tmp_path, capfd, fault, words, context):
    loader = DataLoader(Clips(fault), 4, num_workers=1, multiprocessing_context=context)
    death = death_in(loader, tmp_path / "run.db", every=100)
    assert (death.indices, death.sources) == ([13], ["clips/13.mp4"])
    assert words in death.message
    assert "# crashes" in line_text(death) if fault in (crash, crash_beside_a_busy_thread) else death.line is None
    printed = capfd.readouterr().err
    assert printed.count("datafetch: worker-death") == 1
    assert ("Unexpected segmentation fault" in printed) == (words == "SIGSEGV")


def test_a_death_during_a_step_leaves_torchs_exception_and_is_no_step_failure(tmp_path, monkeypatch):
    # torch installs its handler once, and an earlier test's Trainer may have put the default one back.
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._SIGCHLD_handler_set", False)
    hang = Hang(tmp_path)
    loader = datafetch.wrap(
        DataLoader(Clips(lambda: hang() or killed(), bad=(9,)), 4, num_workers=1, collate_fn=as_list)
    )
    with pytest.raises(RuntimeError, match="killed by signal"), loader.data_fetcher.watch():  # noqa: PT012
        for _ in loader:
            hang.flag.touch()
            time.sleep(20)
    assert [(one.code, one.indices) for one in loader.data_fetcher.capture.check().alarms] == [("worker-death", [9])]


def test_a_death_names_the_shard_that_a_stream_had_open(tmp_path):
    class Shards(IterableDataset):
        def __iter__(self):
            for number in itertools.count():
                (tmp_path / f"{number}.bin").write_bytes(b"abc")
                for byte in (tmp_path / f"{number}.bin").read_bytes():
                    yield killed() if (number, byte) == (2, ord("c")) else byte

    death = death_in(DataLoader(Shards(), 2, num_workers=1), tmp_path / "run.db")
    assert (death.indices, death.sources) == ([8], [str(tmp_path / "2.bin")])


def test_persistent_workers_are_watched_in_later_epochs(tmp_path):
    flag = tmp_path / "second"
    dataset = Clips(lambda: flag.exists() and killed())
    loader = datafetch.wrap(DataLoader(dataset, 4, num_workers=1, persistent_workers=True, collate_fn=as_list))
    list(loader)
    flag.touch()
    with pytest.raises(RuntimeError), loader.data_fetcher.enable("light"):
        list(loader)
    assert [one.indices for one in findings(loader.data_fetcher.capture, "worker-death")] == [[13]]


def no_room(_):
    raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1_2_0>: No space left on device (28)")


@pytest.mark.parametrize("collate", [lambda _: killed(signal.SIGBUS), no_room])
def test_full_shared_memory_blames_no_sample(tmp_path, collate):
    death = death_in(DataLoader(Clips(), 4, num_workers=1, collate_fn=collate), tmp_path / "run.db")
    assert "Shared memory is full" in death.message
    assert not any(one.indices for one in datafetch.load(tmp_path / "run.db").check().alarms)


def test_a_bus_error_in_a_sample_is_that_samples(tmp_path):
    death = death_in(DataLoader(Clips(lambda: killed(signal.SIGBUS)), 4, num_workers=1), tmp_path / "run.db")
    assert death.indices == [13]


def test_the_users_own_faulthandler_has_the_last_word(tmp_path):
    def init(_):
        faulthandler.enable(os.open(tmp_path / "own.txt", os.O_WRONLY | os.O_CREAT), all_threads=False)

    assert death_in(DataLoader(Clips(crash), 4, num_workers=1, worker_init_fn=init), tmp_path / "run.db").indices == [
        13
    ]
    assert "in crash" in (tmp_path / "own.txt").read_text()


@pytest.mark.parametrize(("size", "persistent"), [(4, True), (None, False)])
def test_a_scan_goes_on_past_samples_that_kill_their_workers(size, persistent):
    loader = DataLoader(Clips(crash, bad=(0, 13, 14)), size, shuffle=True, num_workers=2, persistent_workers=persistent)
    capture = datafetch.scan(loader)
    (death,) = findings(capture, "worker-death")
    assert death.indices == [0, 13, 14]
    loaded = [one.index for one in capture.select(stage="load_sample", epoch=0, op=None).records]
    assert sorted(loaded) == sorted(set(range(24)) - {0, 13, 14})


class Growing(Dataset):
    def __init__(self, kind, folder):
        self.kind, self.cache = kind, {}
        self.rows = [bytes(2000) + bytes([at % 256]) for at in range(120 * 500)] if kind == "copied" else []
        self.path = folder / "mapped.bin"
        self.path.write_bytes(bytes(120 << 20 if kind == "mapped" else 0))

    def __len__(self):
        return 120

    def __getitem__(self, index):
        time.sleep(0.01)
        if self.kind == "copied":
            return sum(map(len, self.rows[500 * index : 500 * (index + 1)]))
        if self.kind == "mapped":
            if not self.cache:
                self.cache["map"] = np.memmap(self.path, np.uint8, "r")
            return int(self.cache["map"][index << 20 : (index + 1) << 20 : 4096].sum())
        if self.kind == "kept" or index < 30:
            self.cache[index] = np.ones((1 if self.kind == "kept" else 4) << 20, np.uint8)
        return index


@needs_linux
@pytest.mark.parametrize(
    ("kind", "words"),
    [("kept", "Growing.cache has gained"), ("copied", "copying Python objects"), ("early", None), ("mapped", None)],
)
def test_growing_memory_is_told_from_a_full_cache_and_a_mapped_file(tmp_path, kind, words):
    # A cache that grows into the heap which earlier tests freed would pass for its reuse.
    ctypes.CDLL(None).malloc_trim(0)
    capture = drain(DataLoader(Growing(kind, tmp_path), 2, num_workers=1))
    found = findings(capture, "worker-memory")
    assert [words in one.message and "MiB a minute" in one.message for one in found] == [True] * bool(words)
    assert not (words and "--tune" in capture.profile().verdict)


@needs_linux
def test_a_parent_that_reuses_its_freed_heap_is_no_growing_worker(tmp_path):
    # Every tenth block stays, so that malloc cannot give the others back to the system.
    held = [b"x" * (50_000 + at % 2) for at in range(4000)][::10]

    def keep_outputs():
        held.extend(b"y" * (50_000 + len(held) % 2) for _ in range(50))

    capture = drain(DataLoader(Growing("early", tmp_path), 2, num_workers=1), keep_outputs)
    assert not findings(capture, "worker-memory")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_worker_that_is_ended_from_outside_blames_no_sample(name):
    loader = datafetch.wrap(DataLoader(Clips(lambda: os.kill(os.getpid(), getattr(signal, name))), 4, num_workers=1))
    with pytest.raises((RuntimeError, OSError, EOFError)), loader.data_fetcher.enable("auto"):
        list(loader)
    (found,) = findings(loader.data_fetcher.capture, "worker-death")
    assert (found.indices, "No sample is to blame" in found.message) == ([], True)


SUSPENDED = """
import os, subprocess, time, datafetch
from torch.utils.data import DataLoader
from tests.support import Items

def load(index):
    if index == 20:
        subprocess.run(f"kill -STOP {os.getpid()}; sleep 4; kill -CONT {os.getpid()}", shell=True)
    time.sleep(0.3 if index == 20 else 0.02)
    return index

loader = datafetch.wrap(DataLoader(Items(range(40), load), 2))
with loader.data_fetcher.enable("light", stall=2):
    list(loader)
print([finding.code for finding in loader.data_fetcher.capture.check() if finding.code == "stall"])
"""


@needs_linux
def test_a_suspended_job_is_no_stall():
    done = python("-c", SUSPENDED)
    assert done.stdout == "[]\n", done.stderr
