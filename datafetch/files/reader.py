"""Read from capture files, of which only a few are open at a time."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from datafetch.files.claim import Claim, has_locks, is_busy
from datafetch.files.container import (
    CaptureFileError,
    UnreadableError,
    check_format,
    connect,
    explained,
    is_capture,
    journal_of,
    repair,
)
from datafetch.files.names import numbered_files
from datafetch.pickling import stored

T = TypeVar("T")
_MOST_OPEN = 16
_WAIT_FOR_WRITER, _RETRY_EVERY = 30.0, 0.02  # seconds
_OPEN: dict[weakref.ref[Reader], None] = {}  # the readers that have a connection, with the latest to read last


def signature_of(connection: sqlite3.Connection) -> bytes | None:
    """What tells a capture from every other while a run adds to it: its first part, which holds a batch's times."""
    found = connection.execute("SELECT data FROM parts ORDER BY rowid LIMIT 1").fetchone()
    return found[0] if found else None


@stored
class Reader:
    """A read-only connection to a capture file, which any thread may use.

    A job may have more ranks than a process has descriptors, so the connection is closed once others have been used
    since. The next read finds the same capture again by its `signature`, also if a later run has renamed it.
    """

    _connection: sqlite3.Connection | None = None

    def __init__(self, path: Path, signature: bytes | None = None) -> None:
        self.path, self.signature = path, signature
        self._place, self._lock, self._has_locks = path.absolute(), threading.RLock(), True
        self._inode: int | None = None

    def __reduce__(self) -> Any:
        return Reader, (self._place, self.signature)

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def read(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(connection, *args)`, from one transaction, as a run may still be writing."""
        with self._lock, explained(self.path):
            deadline = time.monotonic() + _WAIT_FOR_WRITER
            while True:
                before = None if self._has_locks else self._state()
                try:
                    return self._read(function, *args)
                except Exception as error:
                    if not self._may_retry(error, before):
                        raise
                if time.monotonic() > deadline:
                    raise UnreadableError(f"Could not read {self.path}: a writer kept it busy. Try again later.")

    def move_into_memory(self) -> None:
        """Go on with a copy, so that the file may be deleted."""
        copy = sqlite3.connect(":memory:", check_same_thread=False)
        self.read(sqlite3.Connection.backup, copy)
        self.close()
        self._connection, self._inode = copy, None

    def _read(self, function: Callable[..., T], *args: Any) -> T:
        connection = self._connection = self._connection or self._open()
        self._make_room()
        connection.execute("BEGIN")
        try:
            return function(connection, *args)
        finally:
            connection.rollback()

    def _open(self) -> sqlite3.Connection:
        if self.signature is None:
            return self._connect(self._place)
        for place in self._places():
            with suppress(FileNotFoundError, _OtherCaptureError):
                return self._connect(place)
        raise UnreadableError(f"{self.path} was deleted or replaced after it had been opened. Load it again.")

    def _places(self) -> Iterator[Path]:
        yield self._place
        yield from numbered_files(self._place)

    def _connect(self, place: Path) -> sqlite3.Connection:
        if not place.is_file():
            raise FileNotFoundError(f"There is no capture file {self.path}.")
        if not is_capture(place):
            raise CaptureFileError(f"{self.path} is not a datafetch capture.")
        connection = connect(place, "ro", has_locks=self._has_locks)
        try:
            check_format(connection, place)
            signature = signature_of(connection)
            if self.signature not in (None, signature):
                raise _OtherCaptureError
            self._place, self._inode, self.signature = place, place.stat().st_ino, signature
        except BaseException:
            connection.close()
            raise
        return connection

    def _make_room(self) -> None:
        _OPEN.pop(own := weakref.ref(self), None)
        _OPEN[own] = None
        for oldest in list(_OPEN)[:-_MOST_OPEN]:
            _OPEN.pop(oldest, None)
            if (reader := oldest()) is not None and reader._lock.acquire(blocking=False):
                try:
                    # A file that has been deleted or replaced lives on only through its connection.
                    with suppress(OSError):
                        if reader._place.stat().st_ino == reader._inode:
                            reader.close()
                finally:
                    reader._lock.release()

    def _state(self) -> tuple[int, int] | None:
        with suppress(OSError):
            found = self._place.stat()
            return found.st_mtime_ns, found.st_size
        return None

    def _may_retry(self, error: Exception, before: tuple[int, int] | None) -> bool:
        """Deal with an error that says nothing about the file's contents, if this is one."""
        code = getattr(error, "sqlite_errorcode", 0)
        if code == sqlite3.SQLITE_READONLY_ROLLBACK:
            self._repair()
        elif self._has_locks:
            if code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR) and not has_locks(self._place):
                self._has_locks = False
                self.close()
                return True
            if not is_busy(error):
                return False
        elif self._state() != before or journal_of(self._place).exists():
            self.close()  # With no lock to keep a writer out, it may have read half of a commit.
        else:
            return False
        time.sleep(_RETRY_EVERY)
        return True

    def _repair(self) -> None:
        """Roll back a commit whose writer was killed. One that is alive may lack its locks, but has its claim."""
        try:
            if not os.access(self._place, os.W_OK):
                raise PermissionError("it is read-only")
            if claim := Claim.take(self._place):
                with closing(claim):
                    repair(self._place)
        except (OSError, sqlite3.OperationalError) as error:
            time.sleep(10 * _RETRY_EVERY)
            if (journal := journal_of(self._place)).exists():
                raise UnreadableError(
                    f"{self.path} has half a commit, as its run was killed, and that cannot be undone here: {error}. "
                    f"Copy it and {journal.name} to a folder of your own."
                ) from None


class _OtherCaptureError(Exception):
    """A file is not the one that the reader had open."""
