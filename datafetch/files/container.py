"""The SQLite side of a capture file: its marks, its tables, and checked, bounded reads.

Only SQLite may open a capture file during a commit. Closing another handle drops this process's POSIX locks on it.
"""

from __future__ import annotations

import json
import os
import sqlite3
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import xxhash

from datafetch.files.claim import has_locks

APPLICATION_ID = int.from_bytes(b"dfch", "big")
VERSION = 3
# No batch's records come near this; a file that declares more is damaged or hostile.
_MOST_BYTES = 1 << 28
_MOST_ROWS = 300  # Before version 3.32, SQLite takes 999 values in a statement.
_OF_CONTENTS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError, struct.error)
_OF_THE_SYSTEM = {
    getattr(sqlite3, f"SQLITE_{name}") for name in ("PERM", "BUSY", "LOCKED", "READONLY", "IOERR", "FULL", "CANTOPEN")
}

_JOURNAL = "CREATE TABLE journal (key TEXT UNIQUE, head BLOB, rows BLOB, indices BLOB, states BLOB, names BLOB);"
SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE run (id INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE logs (id INTEGER PRIMARY KEY, head BLOB NOT NULL);
CREATE TABLE parts (log INTEGER NOT NULL, name TEXT NOT NULL, data BLOB NOT NULL, UNIQUE (log, name));
CREATE TABLE buffers (digest TEXT NOT NULL UNIQUE, data BLOB NOT NULL);
{_JOURNAL}
"""


class CaptureFileError(ValueError):
    """A file cannot be read as a capture. The message is one line, with its name."""


class UnreadableError(CaptureFileError, OSError):
    """A file could not be read, for a reason that says nothing about its contents."""


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn what reading a file raises into one line, which calls it damaged only if its contents are at fault."""
    try:
        yield
    except CaptureFileError:
        raise
    except MemoryError:
        raise UnreadableError(f"Could not read {path}: there is too little memory for what it holds.") from None
    except (sqlite3.Error, zlib.error, *_OF_CONTENTS) as error:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _OF_THE_SYSTEM:
            raise UnreadableError(f"Could not read {path}: {cause_of(error, path, reason)}.") from None
        raise CaptureFileError(f"{path} is damaged or cut short: {reason}.") from None


def cause_of(error: BaseException, path: Path, otherwise: str) -> str:
    """The system's own words for an error of SQLite's, which says the same of every file that it cannot open."""
    try:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CANTOPEN:
            os.close(os.open(path if path.exists() else os.devnull, os.O_RDONLY))
    except OSError as cause:
        return cause.strerror or otherwise
    return otherwise


def packed(node: Any) -> bytes:
    """A node as compressed JSON. zlib's checksum also guards it against damage."""
    return zlib.compress(json.dumps(node, separators=(",", ":")).encode(), 1)


def packed_plainly(node: Any) -> bytes:
    """A node of under 64 KiB in zlib's format, but not compressed.

    zlib would let go of the GIL, and a thread beside a busy loop waits 5 ms to get it back.
    """
    text = json.dumps(node, separators=(",", ":")).encode()
    sizes = struct.pack("<HH", len(text), len(text) ^ 0xFFFF)
    return b"\x78\x01\x01" + sizes + text + struct.pack(">I", zlib.adler32(text))


def unpacked(data: bytes) -> Any:
    inflater = zlib.decompressobj()
    text = inflater.decompress(data, _MOST_BYTES)
    if not inflater.eof:
        raise ValueError("a part is cut short or too large")
    return json.loads(text)


def digest_of(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def insert(connection: sqlite3.Connection, table: str, rows: Sequence[Sequence[Any]]) -> None:
    """Add the rows that are new, many in each statement, since a thread waits for the GIL again after every one."""
    for at in range(0, len(rows), _MOST_ROWS):
        some = rows[at : at + _MOST_ROWS]
        places = ", ".join([f"({', '.join('?' * len(some[0]))})"] * len(some))
        connection.execute(f"INSERT OR IGNORE INTO {table} VALUES {places}", [cell for row in some for cell in row])


def is_capture(path: Path) -> bool:
    """Whether a file has a capture's mark. This takes no lock, and is also true of a capture that is cut short."""
    if not os.access(path, os.R_OK):
        raise PermissionError(f"You have no permission to read {path}.")
    with explained(path), closing(connect(path, "ro&immutable=1")) as connection:
        try:
            connection.execute("PRAGMA writable_schema = ON")  # With this, SQLite accepts a file that lacks pages.
            return bool(connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID)
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _OF_THE_SYSTEM:
                raise
            return False


def journal_of(path: Path) -> Path:
    return path.resolve().with_name(f"{path.resolve().name}-journal")


def repair(path: Path) -> None:
    """Roll back what a killed writer left half done. The caller must hold the file's `Claim`."""
    if journal_of(path).exists() and path.exists():
        with closing(connect(path, "rw", has_locks=has_locks(path), timeout=5)) as connection:
            connection.execute("PRAGMA user_version")


def connect(path: Path, mode: str, *, has_locks: bool = True, timeout: float = 0) -> sqlite3.Connection:
    """A connection to a file that exists. It begins no transaction of its own accord."""
    # SQLite refuses a host in a URI, so that of a Windows share goes into the path.
    address = path.resolve().as_uri().removeprefix("file://")
    address = f"file://{address if address.startswith('/') else '//' + address}?mode={mode}&nolock={int(not has_locks)}"
    return sqlite3.connect(address, uri=True, timeout=timeout, check_same_thread=False, isolation_level=None)


def check_format(connection: sqlite3.Connection, path: Path) -> None:
    """Make a new connection safe against a hostile file, and refuse one that is no whole capture of a known format."""
    connection.execute("PRAGMA trusted_schema = OFF")
    connection.execute("PRAGMA cell_size_check = ON")
    connection.execute("BEGIN")
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise CaptureFileError(f"{path} is in format {version}, and this datafetch reads up to {VERSION}. Upgrade it.")
    page, pages = (connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_size", "page_count"))
    if path.stat().st_size < page * pages:
        raise CaptureFileError(f"{path} is cut short: it has only {path.stat().st_size:,} bytes.")
    # A view or a trigger could make a query run without end.
    tables = {sql + ";" for (sql,) in connection.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")}
    if tables | {_JOURNAL} != {line for line in SCHEMA.splitlines() if line.startswith("CREATE")}:
        raise CaptureFileError(f"{path} is damaged: it does not have a capture's tables.")
    connection.execute("COMMIT")
