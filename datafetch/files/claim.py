"""Say to every process that a capture file is being written, so that none replaces, renames or repairs it."""

from __future__ import annotations

import errno
import os
import socket
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from datafetch.files.atomic import create

# A reader holds the claim for a moment when it repairs a file.
_WAIT_SECONDS = 0.2
_RENEW_EVERY, _LEASE_SECONDS = 5.0, 30.0


class Claim:
    """An exclusive lock on the empty database `.<name>.lock` beside a capture file.

    SQLite's lock has what `flock` lacks: forked workers do not inherit it, so it ends with the process that took it.
    Where the file system has no locks, the claim is the file `.<name>.lease`. That names its host and process, and
    lapses when the process is gone or has not called `renew` for `_LEASE_SECONDS`.
    """

    def __init__(self, file: Path, connection: sqlite3.Connection | None) -> None:
        self._file, self._connection, self._renewed = file, connection, time.monotonic()

    @classmethod
    def take(cls, path: Path, *, like: Path | None = None, may_wait: bool = False) -> Claim | None:
        """The claim on `path`, or `None` if another writer, in this process or any other, has it.

        Its file has the mode of `path`, or of `like`. If it `may_wait`, it finds out whether a lease from another host
        is still being renewed.
        """
        path = path.resolve()
        lock, lease = (path.with_name(f".{path.name}.{kind}") for kind in ("lock", "lease"))
        if _is_leased(lease, may_wait):
            return None
        return cls._lock(lock, like or path) if has_locks(path) else cls._lease(lease, like or path)

    @classmethod
    def _lock(cls, lock: Path, like: Path) -> Claim | None:
        while True:
            with suppress(FileExistsError, FileNotFoundError):
                create(lock, like)
            connection = sqlite3.connect(lock, timeout=_WAIT_SECONDS, check_same_thread=False)
            opened = _identity(lock)
            try:
                connection.execute("PRAGMA journal_mode = OFF")
                connection.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError as error:
                connection.close()
                if is_busy(error):
                    return None
                raise
            if opened is not None and opened == _identity(lock):
                return cls(lock, connection)
            connection.close()  # The last holder deleted the lock as it let go.

    @classmethod
    def _lease(cls, lease: Path, like: Path) -> Claim | None:
        try:
            create(lease, like)
        except FileExistsError:
            return None
        with suppress(OSError):  # On a full disk it stays empty, and only lapses.
            lease.write_text(f"{socket.gethostname()} {os.getpid()}")
        return cls(lease, None)

    @property
    def is_lock(self) -> bool:
        return self._connection is not None

    def renew(self) -> None:
        if not self.is_lock and time.monotonic() > self._renewed + _RENEW_EVERY:
            self._renewed = time.monotonic()
            self._file.touch(0o600)

    def close(self) -> None:
        with suppress(OSError):  # Windows cannot delete an open file.
            self._file.unlink()
        if self._connection is not None:
            self._connection.close()


def has_locks(path: Path) -> bool:
    """Whether a file's file system has locks. SQLite cannot tell: it reports NFS without a lock manager as busy."""
    if sys.platform == "win32":
        return True
    import fcntl

    with ExitStack() as stack:
        try:
            try:
                probe = stack.enter_context(tempfile.TemporaryFile(dir=path.parent, prefix=".")).fileno()
            except OSError:
                # Closing this drops our locks on the file, but we write none in a folder that takes no new files.
                probe = stack.enter_context(path.open("rb")).fileno()
            fcntl.lockf(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
    return True


def is_busy(error: BaseException) -> bool:
    """Whether an error only means that another connection holds a lock."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _is_leased(lease: Path, may_wait: bool) -> bool:
    """Whether a living process has the lease. One that has lapsed is deleted."""
    seen = None
    while True:
        try:
            (host, _, process), renewed = lease.read_text().partition(" "), lease.stat().st_mtime
        except FileNotFoundError:
            return False
        is_ours = host == socket.gethostname() and process.isdigit() and sys.platform != "win32"
        if time.time() > renewed + _LEASE_SECONDS or (is_ours and not _is_alive(int(process))):
            lease.unlink(missing_ok=True)
            return False
        if is_ours or not may_wait or seen not in (None, renewed):
            return True
        seen = renewed
        time.sleep(_WAIT_SECONDS)


def _is_alive(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return error.errno == errno.EPERM
    return True


def _identity(path: Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None
