"""File systems that hang, lack locks, fill up or run out of descriptors, and files that are private."""

import errno
import fcntl
import os
import resource
import socket
import sqlite3
import stat
import threading
import time
from contextlib import closing, contextmanager

import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from datafetch.files import claim, live, live_writer, writing
from datafetch.files.claim import Claim
from datafetch.records.incidents import STALL, Incident
from datafetch.records.log import Origin
from tests.files.test_live import batches_in, counting, in_a_fork, record


class Server:
    """While it is down, the calls that were given to `serves` wait. A loop that waited with them would never end."""

    def __init__(self, monkeypatch):
        self.is_up, self._patch = threading.Event(), monkeypatch.setattr
        self.is_up.set()

    def serves(self, owner, name, folder=""):
        plain = getattr(owner, name)

        def call(*args, **kwargs):
            assert str(folder) not in str(args[0]) or self.is_up.wait(60), "The loop waited for the file."
            return plain(*args, **kwargs)

        self._patch(owner, name, call)

    def comes_back(self):
        self.is_up.set()
        for thread in threading.enumerate():
            if thread.name in ("datafetch-writer", "datafetch-file"):
                thread.join(60)


@pytest.fixture
def server(monkeypatch):
    for name in ("live._WAIT_BRIEFLY", "live._WAIT_FOR_INCIDENT", "live._WAIT_AT_THE_END", "writing._WAIT_FOR_CHECK"):
        monkeypatch.setattr(f"datafetch.files.{name}", 0.1)
    yield (server := Server(monkeypatch))
    server.comes_back()


@pytest.mark.parametrize(("owner", "name"), [(os, "stat"), (os, "rename"), (os, "open"), (sqlite3, "connect")])
def test_a_server_that_is_down_from_the_start_holds_up_nothing_and_loses_nothing(tmp_path, server, owner, name):
    record(path := tmp_path / "run.db", 3)
    server.comes_back()
    server.serves(owner, name, tmp_path)
    server.is_up.clear()
    loader = counting(100)
    with pytest.warns(RuntimeWarning, match="run.db is incomplete"):  # noqa: PT031
        for _ in range(2):
            with loader.data_fetcher.enable("light", to=path):
                list(loader)
                loader.data_fetcher._session.archive.add_incident(Incident(STALL, Origin(), "It stalled."))
    server.comes_back()
    assert {one.name: batches_in(one) for one in tmp_path.iterdir()} == {"run.db": 200, "run.1.db": 3}
    assert [one.code for one in datafetch.load(path).check(ignore="fixed-order").alarms] == [STALL]


class Noise:
    def __len__(self):
        return 1500

    def __getitem__(self, index):
        return torch.rand(())


@pytest.mark.filterwarnings("ignore:.*(is incomplete|is not taking data)")
@pytest.mark.parametrize("room", [100_000, 20_000])
def test_what_waits_is_bounded_and_detail_goes_before_the_journal(tmp_path, server, monkeypatch, room):
    monkeypatch.setattr("datafetch.records.journal.journal._LEAST_ROOM", room)
    monkeypatch.setattr(live, "_LEAST_ROOM", 1)
    server.serves(sqlite3, "connect", tmp_path)
    server.is_up.clear()
    loader, path = datafetch.wrap(DataLoader(Noise())), tmp_path / "run.db"
    with loader.data_fetcher.enable("auto", budget=0, to=path):
        for _ in loader:
            torch.rand(())
    assert sum(page.bytes_in_memory for page in loader.data_fetcher._session.store.journal.pages) <= room
    server.comes_back()
    capture = datafetch.load(path)
    (note,) = [note for note in capture.notes if "lacks" in note]
    lost = 0 if room == 100_000 else 1024
    assert [one.step for one in capture.steps] == list(range(lost, 1500))
    assert "the records of" in note
    assert "what replays 1,280 batches" in note
    assert ("1,024 batches of the journal" in note) == bool(lost)


def test_values_larger_than_the_bound_push_no_records_out(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "_LEAST_ROOM", 500_000)
    monkeypatch.setattr(live, "_SHARE_OF_BUDGET", 0)
    loader = datafetch.wrap(DataLoader(torch.rand(20, 250_000)))
    with loader.data_fetcher.enable(to=tmp_path / "run.db"):
        batches = list(loader)
    kept = datafetch.load(tmp_path / "run.db").select(stage="collate").records
    assert torch.equal(torch.cat([one.value for one in kept]), torch.cat(batches))


def test_pages_in_a_silent_file_are_left_out_and_said(tmp_path, server, monkeypatch):
    monkeypatch.setattr("datafetch.records.journal.journal._CACHED_BYTES", 0)
    monkeypatch.setattr("datafetch.files.journal._WAIT_FOR_PAGE", 0.1)
    loader, path = counting(700), tmp_path / "run.db"
    with loader.data_fetcher.enable("auto", to=path):
        for at, _ in enumerate(loader):
            assert at != 500 or loader.data_fetcher._session.archive.file_at(path)._writer.hurry().wait(60)
        server.serves(sqlite3, "connect", tmp_path)
        server.is_up.clear()
        capture = loader.data_fetcher.capture
        assert [one.step for one in capture.steps] == list(range(256, 700))
        assert "256 batches of the journal are left out" in " ".join(capture.notes)
        server.is_up.set()
        monkeypatch.undo()
    server.comes_back()
    assert len(loader.data_fetcher.capture.steps) == 700


def test_commits_are_not_synced_but_the_end_is(tmp_path, monkeypatch):
    synced, loader, path = [], counting(20), tmp_path / "run.db"
    monkeypatch.setattr(os, "fsync", synced.append)
    monkeypatch.setattr(live_writer, "_SYNC_EVERY", 3600)
    with loader.data_fetcher.enable("light", to=path):
        for at, _ in enumerate(loader, 1):
            assert loader.data_fetcher._session.archive.file_at(path)._writer.hurry().wait(60)
            assert (batches_in(path), synced) == (at, [])
    assert len(synced) == 1
    with closing(writing.Writer(path)) as writer:
        assert writer.connection.execute("PRAGMA synchronous").fetchone() == (0,)


@pytest.fixture
def no_locks(monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", refuse)


@pytest.mark.filterwarnings("ignore:Another run is writing")
def test_without_locks_two_runs_still_keep_apart(tmp_path, no_locks):
    loader = counting(10)
    with loader.data_fetcher.enable("light", to=tmp_path / "run.db"):
        for at, _ in enumerate(loader):
            if at == 2:
                assert loader.data_fetcher._session.archive.file_at(tmp_path / "run.db")._writer.opened.wait(60)
                assert (tmp_path / ".run.db.lease").exists()
                record(tmp_path / "run.db", 3)
    assert {path.name: batches_in(path) for path in tmp_path.iterdir()} == {"run.db": 10, "run.1.db": 3}


def test_without_locks_a_file_that_seems_busy_is_read(tmp_path, no_locks):
    """NFS without a lock manager makes SQLite say of every file what it says of this one."""
    record(path := tmp_path / "run.db", 3)
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert batches_in(path) == 3


@pytest.mark.parametrize(
    ("holder", "age", "is_free"),
    [("elsewhere 1", 0, False), ("elsewhere 1", 100, True), (f"{socket.gethostname()} {2**30}", 0, True)],
)
def test_a_lease_lapses_with_its_process_or_with_time(tmp_path, no_locks, holder, age, is_free):
    (lease := tmp_path / ".run.db.lease").write_text(holder)
    os.utime(lease, (time.time() - age,) * 2)
    assert (Claim.take(tmp_path / "run.db") is not None) == is_free


def test_a_restart_on_another_host_waits_out_the_lease_and_keeps_the_name(tmp_path, no_locks, monkeypatch):
    monkeypatch.setattr(claim, "_LEASE_SECONDS", 0.5)
    (tmp_path / ".run.db.lease").write_text("elsewhere 1")
    record(tmp_path / "run.db", 3)
    assert {path.name: batches_in(path) for path in tmp_path.iterdir()} == {"run.db": 3}


@contextmanager
def limited(kind, most):
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, limits)


def test_more_files_than_descriptors_are_read_also_after_a_later_run_has_renamed_one(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "40")
    for rank in range(40):
        monkeypatch.setenv("RANK", str(rank))
        record(tmp_path / "run.db", 1)
    with limited(resource.RLIMIT_NOFILE, len(os.listdir("/dev/fd")) + 30):
        capture = datafetch.load(tmp_path / "run.db")
        monkeypatch.setenv("RANK", "0")
        record(tmp_path / "run.db", 5)
        assert [one.rank for one in capture.records if one.stage == "collate"] == list(range(40))


def test_a_whole_file_that_cannot_be_opened_gets_the_true_cause(tmp_path):
    record(path := tmp_path / "run.db", 1)
    with limited(resource.RLIMIT_NOFILE, 0), pytest.raises(OSError, match="Too many open files"):
        datafetch.load(path)


def die_in_a_commit(path):
    writer = writing.Writer(path)
    writer.connection.execute("PRAGMA cache_size = 1")
    with writer.transaction():
        writer.connection.execute("DELETE FROM logs")
        writer.connection.execute("INSERT INTO buffers VALUES ('', zeroblob(1000000))")
        os._exit(0)


def test_half_a_commit_is_undone_or_named(tmp_path, monkeypatch):
    record(path := tmp_path / "run.db", 3)
    in_a_fork(die_in_a_commit, path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, mode: mode == os.R_OK)
        with pytest.raises(OSError, match=r"half a commit.*read-only.*run\.db-journal"):
            datafetch.load(path)
    assert (batches_in(path), os.listdir(tmp_path)) == (3, ["run.db"])


def modes_in(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440])
@pytest.mark.parametrize("name", ["run.db", "run.html"])
def test_a_file_that_is_written_again_keeps_its_mode(tmp_path, name, mode):
    capture = datafetch.peek(DataLoader(range(2)))
    write = capture.save if name == "run.db" else capture.export
    write(tmp_path / name)
    (tmp_path / name).chmod(mode)
    write(tmp_path / name)
    assert modes_in(tmp_path) == {name: mode}


@pytest.mark.parametrize("name", ["run.db", "run.rank0.db"])
def test_a_live_file_and_its_companions_are_as_private_as_the_file_before(tmp_path, monkeypatch, name):
    record(path := tmp_path / "run.db", 1)
    path.chmod(0o600)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1" if name == "run.db" else "2")
    seen, write_run = {}, writing.Writer.write_run
    monkeypatch.setattr(writing.Writer, "write_run", lambda *args: (write_run(*args), seen.update(modes_in(tmp_path))))
    record(path, 2)
    assert {name, f"{name}-journal", f".{name}.lock", "run.1.db"} < set(seen)
    assert set(seen.values()) == {0o600}


def test_a_live_file_behind_a_link_spares_the_earlier_capture_and_may_be_read_only(tmp_path):
    record(earlier := tmp_path / "earlier.db", 1)
    earlier.chmod(0o400)
    (path := tmp_path / "run.db").symlink_to(earlier)
    record(path, 2)
    assert {one.name: batches_in(one) for one in tmp_path.iterdir()} == {"earlier.db": 1, "run.1.db": 1, "run.db": 2}
    assert set(modes_in(tmp_path).values()) == {0o400}


def fill_the_disk(folder, size):
    loader = datafetch.wrap(DataLoader(torch.rand(400, 1000), 4))
    with limited(resource.RLIMIT_FSIZE, size):
        with pytest.warns(RuntimeWarning, match="stopped writing"), loader.data_fetcher.enable(to=folder / "run.db"):
            list(loader)
        capture = loader.data_fetcher.capture
        for write, name in ((capture.save, "saved.db"), (capture.export, "trace.json")):
            with pytest.raises(OSError, match=r"Could not write|too large"):
                write(folder / name)


@pytest.mark.parametrize(("size", "left"), [(0, []), (10_000, []), (60_000, ["run.db"])])
def test_a_full_disk_leaves_no_temporary_file(tmp_path, size, left):
    in_a_fork(fill_the_disk, tmp_path, size)
    assert os.listdir(tmp_path) == left
    assert not left or "stopped writing" in " ".join(datafetch.load(tmp_path / "run.db").notes)


def test_a_file_on_another_windows_drive_is_written_and_named_in_full(tmp_path, monkeypatch):
    def on_another_drive(path):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    loader = counting(3)
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", on_another_drive)
        with loader.data_fetcher.enable("auto", to=tmp_path / "run.db"):
            list(loader)
    assert loader.data_fetcher._session.store.journal.file == str(tmp_path / "run.db")
    assert len(datafetch.load(tmp_path / "run.db").steps) == 3
