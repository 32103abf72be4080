"""Summarise and copy values, as far as a request asks for that."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

from datafetch.recording.request import RecordRequest
from datafetch.records.entry import Snapshot
from datafetch.records.log import PROBE, STATS
from datafetch.values.describe import summarise
from datafetch.values.frozen import Frozen, NotCopyable, TooLarge, freeze
from datafetch.values.spec import spec_of
from datafetch.values.summary import Summary

# One value past this size, such as a whole memory-mapped file, is passed over and ends no other's copying.
_HUGE = 1 << 28


class Snapshotter:
    """Takes the snapshots of one batch, and holds their copies."""

    def __init__(self, request: RecordRequest) -> None:
        self.values: dict[int, Frozen] = {}
        self.out_of_room = False
        self._depth, self._room, self._hooks = request.depth, request.room, request.hooks
        self._slots = itertools.count()
        self._buffers: dict[bytes, bytes] = {}  # so that equal arrays are held once
        self.summary: Callable[[Any], Summary] = spec_of
        if self._depth >= STATS:
            self.summary = functools.partial(summarise, memo={}, count=self._depth >= PROBE)

    def for_statements(self) -> Snapshotter:
        """One that shares our copies, but has room of its own and gives slots below zero."""
        sibling = copy.copy(self)
        sibling._slots = itertools.count(-1, -1)
        return sibling

    def with_copy(self, value: Any, summary: Summary, secrets: Collection[str | bytes]) -> Snapshot:
        """The snapshot of a value that is already summarised. The copy lacks the texts in `secrets`."""
        snapshot = self._with_copy(value, summary, self._room) if self._room else Snapshot(summary)
        if secrets and snapshot.slot is not None:
            self.values[snapshot.slot] = self.values[snapshot.slot].without_secrets(secrets)
        return snapshot

    def release(self, snapshot: Snapshot) -> None:
        """Drop the copy of a snapshot that no entry will have."""
        if snapshot.slot is not None:
            self.values.pop(snapshot.slot, None)

    def take(self, value: Any, *stages: str) -> Snapshot:
        """`stages` are those whose output the value is, if any. Their hooks get a copy, whatever the budget."""
        summary = self.summary(value) if self._depth else None
        if self._hooks and not self._hooks.isdisjoint(stages):
            return self._with_copy(value, summary, math.inf)
        return (
            self._with_copy(value, summary, self._room)
            if self._room
            else tuple.__new__(Snapshot, (summary, None, None))
        )

    def _with_copy(self, value: Any, summary: Summary | None, room: float) -> Snapshot:
        known = len(self._buffers)
        try:
            frozen = freeze(value, room, self._buffers)
        except NotCopyable as error:
            return Snapshot(summary, None, f"Not copied: {error}.")
        except TooLarge:
            if summary is None or sum(field.nbytes or 0 for field in summary.fields) < _HUGE:
                self._room, self.out_of_room = 0, True
            return Snapshot(summary, None, "Not copied: too large for the budget.")
        newest = reversed(self._buffers.values())
        spent = len(frozen.skeleton) + sum(len(next(newest)) for _ in range(len(self._buffers) - known))
        self._room = max(0, self._room - spent)
        slot = next(self._slots)
        self.values[slot] = frozen
        note = f"Copied without: {', '.join(frozen.gaps)}." if frozen.gaps else None
        return Snapshot(summary, slot, note)
