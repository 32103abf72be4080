"""Take the summary and the copy of a value that an order asks for."""

from __future__ import annotations

import math
from typing import Any

from datafetch.recording.request import RecordRequest
from datafetch.records.entry import Snapshot
from datafetch.records.log import LIGHT, PROBE, STATS
from datafetch.values.describe import Memo, summarise
from datafetch.values.frozen import Frozen, NotCopyable, TooLarge, freeze
from datafetch.values.native import recall, remember
from datafetch.values.spec import spec_of
from datafetch.values.summary import Summary

# One value past this size, such as a whole memory-mapped file, is passed over and ends no other's copying.
_HUGE = 1 << 28


class Snapshotter:
    def __init__(self, request: RecordRequest) -> None:
        self.values: dict[int, Frozen] = {}
        self.out_of_room = False
        self._request, self._room = request, request.room
        self._memo: Memo | None = {} if request.depth >= STATS else None
        self._pool: dict[bytes, bytes] = {}
        self.only_outlines = request.depth == LIGHT and not (request.hooks or request.room)

    def snapshot(self, value: Any, stage: str = "", or_stage: str = "") -> Snapshot:
        """Name the stages that `value` is the output of, if any."""
        if self.only_outlines:
            known: Snapshot | None = recall(value)
            return known or remember(value, (spec_of(value), None, None))
        return self._look_closely(value, stage, or_stage)

    def _look_closely(self, value: Any, stage: str, or_stage: str) -> Snapshot:
        request = self._request
        if self._memo is not None:
            summary: Summary | None = summarise(value, self._memo, count=request.depth >= PROBE)
        else:
            summary = spec_of(value) if request.depth else None
        hooked = stage in request.hooks or or_stage in request.hooks
        if not (hooked or self._room):
            return summary, None, None
        known = len(self._pool)
        try:
            frozen = freeze(value, math.inf if hooked else self._room, self._pool)
        except NotCopyable as error:
            return summary, None, f"Not copied: {error}."
        except TooLarge:
            if summary is None or sum(field.nbytes or 0 for field in summary.fields) < _HUGE:
                self._room, self.out_of_room = 0, True
            return summary, None, "Not copied: too large for the budget."
        fresh = reversed(self._pool)
        spent = len(frozen.skeleton) + sum(len(next(fresh)) for _ in range(len(self._pool) - known))
        self._room = max(0, self._room - spent)
        self.values[len(self.values)] = frozen
        return summary, len(self.values) - 1, f"Copied without: {', '.join(frozen.gaps)}." if frozen.gaps else None
