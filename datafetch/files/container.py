"""The SQLite side of a capture file: its marks, its tables, and checked, bounded reads.

Only SQLite may open a capture file. Closing any other handle of it would drop all of this process's POSIX locks on it.
"""

from __future__ import annotations

import json
import os
import sqlite3
import zlib
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import xxhash

from datafetch.files.claim import Claim

APPLICATION_ID = int.from_bytes(b"dfch", "big")
VERSION = 2
# No batch's records come near this; a file that declares more is damaged or hostile.
_MOST_BYTES = 1 << 28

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


def packed(node: Any) -> bytes:
    """A node as compressed JSON. zlib's checksum also guards it against damage."""
    return zlib.compress(json.dumps(node, separators=(",", ":")).encode(), 1)


def unpacked(data: bytes) -> Any:
    inflater = zlib.decompressobj()
    text = inflater.decompress(data, _MOST_BYTES)
    if not inflater.eof:
        raise ValueError("a part is cut short or too large")
    return json.loads(text)


def digest_of(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def is_capture(path: Path) -> bool:
    """Whether a file has a capture's mark. This takes no lock, and is also true of a capture that is cut short."""
    if not os.access(path, os.R_OK):
        raise PermissionError(f"You have no permission to read {path}.")
    try:
        with closing(_connect(path, "mode=ro&immutable=1")) as connection:
            connection.execute("PRAGMA writable_schema = ON")  # With this, SQLite accepts a file that lacks pages.
            return bool(connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID)
    except sqlite3.DatabaseError:
        return False


def journal_of(path: Path) -> Path:
    return path.resolve().with_name(f"{path.resolve().name}-journal")


def repair(path: Path) -> None:
    """Roll back what a killed writer left half done. The caller must hold the file's `Claim`."""
    if journal_of(path).exists():
        with closing(_connect(path, "mode=rw")) as connection:
            connection.execute("PRAGMA user_version")


def _connect(path: Path, options: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.resolve().as_uri()}?{options}", uri=True, timeout=30, check_same_thread=False)


def connect_to_read(path: Path) -> sqlite3.Connection:
    """A read-only connection to a file that has been checked to be a capture of a known format."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no capture file {path}.")
    if not is_capture(path):
        raise CaptureFileError(f"{path} is not a datafetch capture.")
    # A live writer has a journal too, and may have lost its locks to an open() in its process. Its claim tells.
    with suppress(sqlite3.OperationalError):  # The folder may be read-only.
        if journal_of(path).exists() and (claim := Claim.take(path)):
            with closing(claim):
                repair(path)
    connection = _connect(path, "mode=ro")
    try:
        connection.execute("PRAGMA trusted_schema = OFF")
        connection.execute("PRAGMA cell_size_check = ON")
        connection.execute("BEGIN")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise CaptureFileError(
                f"{path} is in format {version}, and this datafetch reads up to {VERSION}. Upgrade it."
            )
        page, pages = (connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_size", "page_count"))
        if path.stat().st_size < page * pages:
            raise CaptureFileError(f"{path} is cut short: it has only {path.stat().st_size:,} bytes.")
        # A view or a trigger could make a query run without end.
        tables = {sql + ";" for (sql,) in connection.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")}
        if tables | {_JOURNAL} != {line for line in SCHEMA.splitlines() if line.startswith("CREATE")}:
            raise CaptureFileError(f"{path} is damaged: it does not have a capture's tables.")
        connection.execute("COMMIT")
    except BaseException:
        connection.close()
        raise
    return connection
