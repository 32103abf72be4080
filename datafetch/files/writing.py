"""Write logs and their values into a capture file."""

from __future__ import annotations

import dataclasses
import os
import platform
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import datafetch
from datafetch.files import rows
from datafetch.files.atomic import checked_destination, replacing
from datafetch.files.claim import Claim
from datafetch.files.container import (
    SCHEMA,
    VERSION,
    cause_of,
    connect,
    digest_of,
    insert,
    is_capture,
    journal_of,
    packed,
    packed_plainly,
    unpacked,
)
from datafetch.files.journal import selected_pages, write_page
from datafetch.files.kept import encode_value
from datafetch.files.patience import called_within
from datafetch.files.vocabularies import tokens_in
from datafetch.records.log import BatchLog
from datafetch.records.run import Run
from datafetch.records.selection import Selection

_LIBRARIES = "torch lightning pytorch_lightning numpy PIL torchvision albumentations monai kornia"
_WAIT_FOR_CHECK, _WAIT_FOR_READER = 1.0, 0.1  # seconds


def checked_target(path: str | os.PathLike[str]) -> Path:
    path = checked_destination(path).absolute()
    if path.exists() and (not path.is_file() or (path.stat().st_size and not is_capture(path))):
        raise FileExistsError(
            f"{path} exists and is not a datafetch capture, so it is left alone. Choose another name."
        )
    return path


def checked_live_target(path: str | os.PathLike[str]) -> Path:
    """As `checked_target`, unless the file system does not answer. The run's writer checks again."""
    check = called_within(_WAIT_FOR_CHECK, lambda: checked_target(path))
    return check.result() if check.done() else Path(path).expanduser().absolute()


def with_versions(run: Run) -> Run:
    names = [name for name in _LIBRARIES.split() if name in sys.modules]
    loaded = {name: str(getattr(sys.modules[name], "__version__", "")) for name in names}
    here = {"datafetch": datafetch.__version__, "python": platform.python_version(), **loaded}
    return dataclasses.replace(run, versions=run.versions or here)


class PackedLog(NamedTuple):
    """A log as the rows that a file holds of it."""

    log: BatchLog
    records: int
    parts: dict[str, bytes]
    buffers: dict[str, memoryview]  # by digest
    tokens: set[int]  # the ids in its values


def pack_log(
    log: BatchLog,
    positions: Sequence[int] | None = None,
    statement_positions: Sequence[int] | None = None,
    *,
    with_tokens: bool,
) -> PackedLog:
    """Pack a log, or only the entries and the statements at these positions."""
    entries, failures, statements = log.entries, log.failures, log.statements
    if statement_positions is not None:
        statements = tuple(statements[at] for at in statement_positions)
    if positions is not None and len(positions) < len(entries):
        entries, failures = (
            tuple(entries[at] for at in positions),
            tuple(new for new, old in enumerate(positions) if old in failures),
        )
    result = PackedLog(log, len(entries), {}, {}, set())

    def buffer(data: Any) -> str:
        result.buffers[digest := digest_of(data)] = memoryview(data)
        return digest

    wanted = {slot for entry in (*entries, *statements) for slot in (entry.slot, entry.given_slot)}
    # The store may take the values of statements back meanwhile.
    values = {slot: frozen for slot, frozen in list(log.values.items()) if slot in wanted}
    header = rows.header_node(log) | {"failures": list(failures), "slots": list(values), "statements": len(statements)}
    header["generators"] = {name: buffer(state) for name, state in log.generators.items()}
    result.parts.update(header=packed(header), entries=packed(rows.entries_node(entries)))
    if statements:
        result.parts["statements"] = packed(rows.entries_node(statements))
    for slot, frozen in values.items():
        value = frozen.thaw()
        result.tokens.update(tokens_in(value) if with_tokens else ())
        node, buffers = encode_value(value)
        result.parts[f"value {slot}"] = packed({"value": node, "buffers": list(map(buffer, buffers))})
    return result


class Writer:
    """Adds logs to a capture file. Nothing is synced until `sync` is called.

    A file that `is_new` is an empty draft. Nobody else knows of it, so it needs neither locks nor a rollback journal.
    """

    def __init__(self, path: Path, *, is_new: bool = False, has_locks: bool = True) -> None:
        self._path, self.tokens = path, set[int]()  # the ids in the values that were added
        self.connection = connect(path, "rw", has_locks=has_locks and not is_new, timeout=_WAIT_FOR_READER)
        try:
            self.connection.execute("PRAGMA synchronous = OFF")
            if is_new:
                self.connection.executescript(f"PRAGMA journal_mode = MEMORY; BEGIN; {SCHEMA} COMMIT;")
        except BaseException:
            self.close()
            raise
        self.count = 0  # of the file's logs, during a transaction

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit what a block writes. If a reader holds the file, this raises before the block, and can be retried."""
        self.connection.execute("BEGIN EXCLUSIVE")
        with self.connection:
            # A resumed run may go on in the file of an earlier release.
            self.connection.execute(f"PRAGMA user_version = {VERSION}")
            self.count = self.connection.execute("SELECT max(id) FROM logs").fetchone()[0] or 0
            yield

    def add(self, logs: Sequence[PackedLog]) -> None:
        numbered = list(enumerate(logs, self.count + 1))
        insert(self.connection, "logs", [(number, _head(number, one.log, one.records)) for number, one in numbered])
        insert(self.connection, "parts", [(number, *part) for number, one in numbered for part in one.parts.items()])
        insert(self.connection, "buffers", [buffer for one in logs for buffer in one.buffers.items()])
        self.tokens.update(*(one.tokens for one in logs))
        self.count += len(logs)

    def write_head(self, number: int, log: BatchLog) -> None:
        """Write what is needed to find a whole log again, once its step is known."""
        self.connection.execute("REPLACE INTO logs VALUES (?, ?)", (number, _head(number, log, log.size)))

    def restart_steps(self, attempt: int) -> None:
        """Give step 0 to all logs of an attempt."""
        for number, data in self.connection.execute("SELECT id, head FROM logs").fetchall():
            if (head := unpacked(data))[14:] == [attempt] and head[13]:
                self.connection.execute("REPLACE INTO logs VALUES (?, ?)", (number, packed([*head[:13], 0, attempt])))

    def write_run(self, about: Any) -> None:
        self.connection.execute("REPLACE INTO run VALUES (1, ?)", (packed({"logs": self.count, "about": about}),))

    def copy_to(self, draft: Path) -> Writer:
        """Copy the file into an empty one, and return the writer of that."""
        other = Writer(draft, is_new=True)
        self.connection.backup(other.connection)
        other.tokens = self.tokens
        return other

    def sync(self) -> None:
        """Have what was committed put on the disk. This holds no lock, so readers do not wait for it."""
        descriptor = os.open(self._path, os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        self.connection.close()


def _head(number: int, log: BatchLog, records: int) -> bytes:
    head = [number, *log.origin, records, log.depth, log.follows, log.worker, log.finite, log.suspect]
    return packed_plainly(head + ([log.step, log.attempt] if log.attempt or log.step is not None else []))


def save(selection: Selection, path: str | os.PathLike[str]) -> None:
    target = checked_target(path)
    try:
        if (claim := Claim.take(target)) is None:
            raise FileExistsError(f"A run is still writing {target}, so it is left alone. Choose another name.")
        with closing(claim), replacing(target) as draft, closing(Writer(draft, is_new=True)) as writer:
            with writer.transaction():
                _write(selection, writer)
            writer.sync()
            # An earlier writer's journal would be played back into the new file.
            journal_of(target).unlink(missing_ok=True)
    except (sqlite3.Error, OSError) as error:
        if isinstance(error, OSError) and error.errno is None:
            raise
        cause = getattr(error, "strerror", None) or cause_of(error, target, str(error))
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"Could not write {target}: {cause}. What was there before is unchanged.") from None


def _write(selection: Selection, writer: Writer) -> None:
    store = selection.store
    statements = dict(selection.statements.parts) if selection.filters else None
    for log, positions in selection.records.parts:
        lines = None if statements is None else statements.get(log, ())
        writer.add([pack_log(log, positions, lines, with_tokens=bool(store.run.vocabularies))])
    for page in selected_pages(selection.steps):
        write_page(writer.connection, page)
    about = {"finished": True, "budget": store.budget, "values_spent": store.values_spent, "ranks": None}
    about["dropped_from_journal"] = store.journal.dropped
    run = with_versions(selection.run())
    writer.write_run(rows.run_node(run, selection.dropped(), selection.dropped_samples(), writer.tokens, **about))
