"""Write logs and their values into a capture file."""

from __future__ import annotations

import dataclasses
import os
import platform
import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import datafetch
from datafetch.files import rows
from datafetch.files.atomic import checked_destination, replacing
from datafetch.files.claim import Claim
from datafetch.files.container import SCHEMA, digest_of, is_capture, journal_of, packed, unpacked
from datafetch.files.journal import selected_pages, write_page
from datafetch.files.kept import encode_value
from datafetch.files.vocabularies import tokens_in
from datafetch.records.log import BatchLog
from datafetch.records.run import Run
from datafetch.records.selection import Selection

_LIBRARIES = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "numpy",
    "PIL",
    "torchvision",
    "albumentations",
    "monai",
    "kornia",
)


def checked_target(path: str | os.PathLike[str]) -> Path:
    path = checked_destination(path).absolute()
    if path.exists() and (not path.is_file() or (path.stat().st_size and not is_capture(path))):
        raise FileExistsError(
            f"{path} exists and is not a datafetch capture, so it is left alone. Choose another name."
        )
    return path


def with_versions(run: Run) -> Run:
    loaded = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    here = {"datafetch": datafetch.__version__, "python": platform.python_version(), **loaded}
    return dataclasses.replace(run, versions=run.versions or here)


class Writer:
    """Adds logs to a new or existing capture file. It never waits for a reader: `commit` raises, and can be retried."""

    def __init__(self, path: Path) -> None:
        is_new = not path.exists() or not path.stat().st_size
        self.connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
        if is_new:
            self.connection.executescript(f"BEGIN; {SCHEMA} COMMIT;")
        (self.count,) = self.connection.execute("SELECT count(*) FROM logs").fetchone()
        self.uncommitted_bytes = 0
        self.tokens: set[int] | None = None  # the ids in the values that were added, once a caller has asked for them

    def add(
        self, log: BatchLog, positions: Sequence[int] | None = None, statement_positions: Sequence[int] | None = None
    ) -> None:
        """Add a log, or only the entries and the statements at these positions."""
        entries, failures, statements = log.entries, log.failures, log.statements
        if statement_positions is not None:
            statements = tuple(statements[at] for at in statement_positions)
        if positions is not None and len(positions) < len(entries):
            entries, failures = (
                tuple(entries[at] for at in positions),
                tuple(new for new, old in enumerate(positions) if old in failures),
            )
        wanted = {slot for entry in (*entries, *statements) for slot in (entry.slot, entry.given_slot)}
        slots = [slot for slot in log.values if slot in wanted]
        header = rows.header_node(log) | {"failures": list(failures), "slots": slots, "statements": len(statements)}
        header["generators"] = {name: self._buffer(state) for name, state in log.generators.items()}
        self.count += 1
        self.write_head(self.count, log, len(entries))
        self._part("header", header)
        self._part("entries", rows.entries_node(entries))
        if statements:
            self._part("statements", rows.entries_node(statements))
        for slot in slots:
            value = log.values[slot].thaw()
            if self.tokens is not None:
                self.tokens.update(tokens_in(value))
            node, buffers = encode_value(value)
            self._part(f"value {slot}", {"value": node, "buffers": list(map(self._buffer, buffers))})

    def write_head(self, number: int, log: BatchLog, size: int) -> None:
        """Write what is needed to find a log, or write it again once its step is known."""
        head = [number, *log.origin, size, log.depth, log.follows, log.worker, log.finite, log.suspect]
        head += [log.step, log.attempt] if log.attempt or log.step is not None else []
        self.connection.execute("REPLACE INTO logs VALUES (?, ?)", (number, packed(head)))

    def _part(self, name: str, node: Any) -> None:
        data = packed(node)
        self.connection.execute("INSERT INTO parts VALUES (?, ?, ?)", (self.count, name, data))
        self.uncommitted_bytes += len(data)

    def _buffer(self, data: Any) -> str:
        digest = digest_of(data)
        added = self.connection.execute("INSERT OR IGNORE INTO buffers VALUES (?, ?)", (digest, memoryview(data)))
        self.uncommitted_bytes += added.rowcount * memoryview(data).nbytes
        return digest

    def commit(self, run: Any) -> None:
        self.connection.execute("REPLACE INTO run VALUES (1, ?)", (packed({"logs": self.count, "about": run}),))
        self.connection.commit()
        self.uncommitted_bytes = 0

    def stored_run(self) -> Run | None:
        """The facts of the run as the file has them, unless it is new."""
        row = self.connection.execute("SELECT data FROM run").fetchone()
        return rows.run_from(unpacked(row[0])["about"])[0] if row else None

    def replace_file(self, path: Path) -> None:
        """Put a copy, with all that is uncommitted, in the file's place. A reader that blocks it keeps the old one."""
        with replacing(path) as draft, closing(Writer(draft)) as copy:
            for table, columns in (("run", 2), ("logs", 2), ("parts", 3), ("buffers", 2), ("journal", 6)):
                found = self.connection.execute(f"SELECT * FROM {table}")
                copy.connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * columns)})", found)
            copy.connection.commit()
            self.connection.rollback()

    def close(self) -> None:
        self.connection.close()


def save(selection: Selection, path: str | os.PathLike[str]) -> None:
    target, store = checked_target(path), selection.store
    about = {"finished": True, "budget": store.budget, "values_spent": store.values_spent, "ranks": None}
    try:
        if (claim := Claim.take(target)) is None:
            raise FileExistsError(f"A run is still writing {target}, so it is left alone. Choose another name.")
        with closing(claim), replacing(target) as draft, closing(Writer(draft)) as writer:
            writer.tokens = set() if store.run.vocabularies else None
            statements = dict(selection.statements.parts) if selection.filters else None
            for log, positions in selection.records.parts:
                writer.add(log, positions, None if statements is None else statements.get(log, ()))
            for page in selected_pages(selection.steps):
                write_page(writer.connection, page)
            run, tokens = with_versions(selection.run()), writer.tokens or ()
            writer.commit(rows.run_node(run, selection.dropped(), selection.dropped_samples(), tokens, **about))
            # An earlier writer's journal would be played back into the new file.
            journal_of(target).unlink(missing_ok=True)
    except sqlite3.Error as error:
        raise OSError(f"Could not write {target}: {error}. What was there before is unchanged.") from None
