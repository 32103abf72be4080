"""The entries of a batch as they are taken down, and as bytes.

An entry is held as its kind, which is all of it but its sample and its times, and as a row of those. At level
`light` the samples of a batch repeat a few kinds, so an entry costs one row.
"""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Iterator
from typing import Any

from datafetch.records.entry import Entry, OpInfo, Snapshot
from datafetch.values.native import ROW, write_row
from datafetch.values.summary import Summary

# A row is the sample or -1, start, duration, own and decode.
_WIDTH = ROW.size


class EntryBuffer:
    def __init__(self) -> None:
        self._kinds: list[tuple[Any, ...]] = []
        self._rows = bytearray(4 * _WIDTH)
        self._period = 0  # how far back the next entry's kind is likely to stand
        self._latest: dict[object, int] = {}  # or else, where each step was last looked up

    def __len__(self) -> int:
        return len(self._kinds)

    def __getitem__(self, position: int) -> Entry:
        return _entry(self._kinds[position], ROW.unpack_from(self._rows, position % len(self._kinds) * _WIDTH))

    def __iter__(self) -> Iterator[Entry]:
        return map(_entry, self._kinds, ROW.iter_unpack(bytes(self._rows)))

    def add(
        self,
        step: object,
        stage: str,
        op: OpInfo | None,
        depth: int,
        given: Snapshot,
        snapshot: Snapshot,
        more: tuple[Any, ...] | None,
    ) -> None:
        """Begin an entry of `step`, which `timed` ends. `more` is its params, error, draws and wrote."""
        size = len(self._kinds)
        kind = self._kinds[size - self._period] if 0 < self._period <= size else None
        if kind is None or more is not None or not _is_kind(kind, stage, op, depth, given, snapshot):
            self._period = size - self._latest.get(step, size)
            self._latest[step] = size
            kind = self._kinds[size - self._period] if self._period > 0 else None
            if kind is None or more is not None or not _is_kind(kind, stage, op, depth, given, snapshot):
                kind = (stage, op, depth, given, snapshot, more)
        self._kinds.append(kind)

    def timed(self, sample: int | None, start: float, duration: float, own: float, decode: float) -> None:
        at = (len(self._kinds) - 1) * _WIDTH
        while at >= len(self._rows):
            self._rows *= 4
        write_row(self._rows, at, -1 if sample is None else sample, start, duration, own, decode)

    def append(self, entry: Entry) -> None:
        given, snapshot = (entry.given, entry.given_slot, None), (entry.summary, entry.slot, entry.note)
        more = entry.params, entry.error, entry.draws, entry.wrote
        self.add(None, entry.stage, entry.op, entry.depth, given, snapshot, more)
        self.timed(entry.sample, entry.start, entry.duration, entry.own, entry.decode)

    def last_snapshot(self) -> Snapshot | None:
        return self._kinds[-1][4] if self._kinds else None

    def set_summary(self, position: int, summary: Summary) -> None:
        stage, op, depth, given, snapshot, more = self._kinds[position]
        self._kinds[position] = stage, op, depth, given, (summary, *snapshot[1:]), more

    def cut(self, size: int) -> None:
        """Keep the entries that `[:size]` would."""
        del self._kinds[size:]

    def pack(self) -> bytes:
        """A fraction of the entries' size as objects, and a size that is known exactly."""
        rows = self._rows[: len(self._kinds) * _WIDTH]
        packed = pickle.dumps((self._kinds, rows), protocol=5)
        # Times hardly compress, so it pays only where most entries are of a kind of their own.
        return zlib.compress(packed, 1) if len(packed) > 3 * len(rows) else packed


def unpack(packed: bytes) -> tuple[Entry, ...]:
    kinds, rows = pickle.loads(packed if packed.startswith(pickle.PROTO) else zlib.decompress(packed))
    return tuple(map(_entry, kinds, ROW.iter_unpack(rows)))


def _is_kind(
    kind: tuple[Any, ...], stage: str, op: OpInfo | None, depth: int, given: Snapshot, snapshot: Snapshot
) -> bool:
    same_step = kind[0] is stage and kind[1] is op and kind[2] is depth and kind[5] is None
    return same_step and _alike(kind[3], given) and _alike(kind[4], snapshot)


def _alike(one: Snapshot, other: Snapshot) -> bool:
    return one is other or (one[0] is other[0] and one[1] is other[1] and one[2] is other[2])


def _entry(kind: tuple[Any, ...], row: tuple[Any, ...]) -> Entry:
    stage, op, depth, (given, given_slot, _), (summary, slot, note), more = kind
    params, error, draws, wrote = more or (None, None, None, False)
    sample, start, duration, own, decode = row
    # Not Entry(...), whose constructor is written in Python.
    # fmt: off
    return tuple.__new__(Entry, (
        stage, op, None if sample < 0 else sample, depth, start, duration, own,
        given, summary, given_slot, slot, params, error, note, draws, decode, wrote,
    ))
    # fmt: on
