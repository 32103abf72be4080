"""Say to every process that a capture file is being written, so that none replaces, renames or repairs it."""

from __future__ import annotations

import os
import sqlite3
from contextlib import suppress
from pathlib import Path

# A reader holds the claim for a moment when it repairs a file.
_WAIT_SECONDS = 0.2


class Claim:
    """An exclusive lock on the empty database `.<name>.lock` beside a capture file.

    SQLite's lock has what `flock` lacks: forked workers do not inherit it, so it ends with the process that took it.
    """

    def __init__(self, lock: Path, connection: sqlite3.Connection) -> None:
        self._lock, self._connection = lock, connection

    @classmethod
    def take(cls, path: Path) -> Claim | None:
        """The claim on `path`, or `None` if another writer, in this process or any other, has it."""
        path = path.resolve()
        lock = path.with_name(f".{path.name}.lock")
        while True:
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

    def close(self) -> None:
        with suppress(OSError):  # Windows cannot delete an open file.
            self._lock.unlink()
        self._connection.close()


def is_busy(error: sqlite3.Error) -> bool:
    """Whether an error only means that another connection holds a lock."""
    return error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY


def _identity(path: Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None
