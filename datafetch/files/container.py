"""The SQLite side of a capture file: its marks, its tables, and checked, bounded reads."""

from __future__ import annotations

import json
import sqlite3
import struct
import zlib
from pathlib import Path
from typing import Any

import xxhash

APPLICATION_ID = int.from_bytes(b"dfch", "big")
VERSION = 1
# No batch's records come near this; a file that declares more is damaged or hostile.
_MOST_BYTES = 1 << 28

SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE run (id INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE logs (id INTEGER PRIMARY KEY, head BLOB NOT NULL);
CREATE TABLE parts (log INTEGER NOT NULL, name TEXT NOT NULL, data BLOB NOT NULL, UNIQUE (log, name));
CREATE TABLE buffers (digest TEXT NOT NULL UNIQUE, data BLOB NOT NULL);
"""


class CaptureFileError(ValueError):
    """A file cannot be read as a capture. The message is one line, with its name."""


def packed(node: Any) -> bytes:
    """zlib's checksum also guards the JSON against damage."""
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
    with path.open("rb") as file:
        head = file.read(100)
    return head.startswith(b"SQLite format 3\0") and head[68:72] == APPLICATION_ID.to_bytes(4, "big")


def connect_to_read(path: Path) -> sqlite3.Connection:
    if not path.is_file():
        raise FileNotFoundError(f"There is no capture file {path}.")
    if not is_capture(path):
        raise CaptureFileError(f"{path} is not a datafetch capture.")
    # A writer that was killed leaves a journal, and only a connection that may write can roll it back.
    journal = path.with_name(f"{path.name}-journal").exists()
    connection = sqlite3.connect(
        f"{path.resolve().as_uri()}?mode={'rw' if journal else 'ro'}", uri=True, timeout=30, check_same_thread=False
    )
    try:
        connection.execute("PRAGMA trusted_schema = OFF")
        connection.execute("PRAGMA cell_size_check = ON")
        connection.execute("BEGIN")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise CaptureFileError(
                f"{path} is in format {version}, and this datafetch reads up to {VERSION}. Upgrade it."
            )
        with path.open("rb") as file:
            page, pages = struct.unpack(">16xH10xI", file.read(32))
        if path.stat().st_size < (65536 if page == 1 else page) * pages:
            raise CaptureFileError(f"{path} is cut short: it has only {path.stat().st_size:,} bytes.")
        # A view or a trigger could make a query run without end.
        tables = {sql + ";" for (sql,) in connection.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")}
        if tables != {line for line in SCHEMA.splitlines() if line.startswith("CREATE")}:
            raise CaptureFileError(f"{path} is damaged: it does not have a capture's tables.")
        connection.execute("COMMIT")
    except BaseException:
        connection.close()
        raise
    return connection
