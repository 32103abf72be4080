"""The runs of one statement for one sample. Those of a long loop are folded into one record."""

from __future__ import annotations

from typing import Any

import numpy as np

from datafetch.records.entry import NO_SNAPSHOT, Entry, Snapshot
from datafetch.values.arrays import is_tensor

# A statement gets a record for each run up to these limits, which suit a loop over views, channels or ops.
_MOST_RUNS, _MOST_BYTES = 8, 1 << 23
# Past them, the value is measured so many more times at most, each time in the place of the one before.
_MOST_LATE_SNAPSHOTS = 64
# An array up to this size is copied in about a microsecond, so that can be done in every round.
_SMALL = 4096
_IMMUTABLE = (int, float, bool, complex, str, bytes, type(None), np.number, np.bool_)


class Runs:
    """Holds an entry for each of the first runs, and then only their count, their time and the last value."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.count = 0
        self.duration = self.own = self.stop = 0.0
        self.held: dict[str, Any] | None = None  # the last values, where they could be held without a snapshot
        self.last: Snapshot | None = None  # or else the latest snapshot after the entries'
        self.last_run = 0  # the run that `held`, `last` or the last entry is of
        self._late_snapshots = self._bytes = 0

    @property
    def is_folded(self) -> bool:
        return self.count > len(self.entries) or self.count >= _MOST_RUNS or self._bytes > _MOST_BYTES

    def count_run(self, duration: float, own: float, stop: float) -> None:
        self.count, self.duration, self.own, self.stop = self.count + 1, self.duration + duration, self.own + own, stop

    def add(self, entry: Entry) -> None:
        self.count_run(entry.duration, entry.own, entry.stop)
        self.entries.append(entry)
        self.last_run = self.count
        self._bytes += sum(field.nbytes or 0 for field in entry.fields)

    @property
    def recorded(self) -> Entry | None:
        """The latest entry that has a value. The later runs are taken to change the same variables."""
        return next((entry for entry in reversed(self.entries) if entry.summary), None)

    def hold(self, values: dict[str, Any]) -> bool:
        """Keep the latest run's values, if that neither takes long nor keeps an object of the user's alive."""
        if not all(isinstance(value, _IMMUTABLE) or _is_small(value) for value in values.values()):
            return False
        self.held, self.last_run = {name: _copied(value) for name, value in values.items()}, self.count
        return True

    def may_take_snapshot(self) -> bool:
        self._late_snapshots += 1
        return self._late_snapshots <= _MOST_LATE_SNAPSHOTS

    def folded(self, *, is_whole: bool) -> Entry:
        """The one entry of all runs: from the first one's input to the last known value.

        Unless the count `is_whole`, there may have been further runs that were not traced.
        """
        first, recorded = self.entries[0], self.recorded or self.entries[0]
        assert recorded.statement is not None
        summary, slot, note = self.last or (recorded.snapshot if recorded.summary else NO_SNAPSHOT)
        if summary and (self.last_run < self.count or not is_whole):
            times = f"{self.count:,} times{'' if is_whole else ' or more'}"
            note = f"It ran {times}, and this is the value of run {self.last_run:,}. {note or ''}".strip()
        return recorded._replace(
            start=first.start,
            stop=self.stop,
            duration=self.duration,
            own=self.own,
            given=first.given,
            summary=summary,
            slot=slot,
            note=note,
            statement=recorded.statement._replace(runs=self.count),
        )


def _is_small(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.size <= _SMALL and not value.dtype.hasobject
    return is_tensor(value) and type(value).__name__ == "Tensor" and value.is_cpu and value.numel() <= _SMALL


def _copied(value: Any) -> Any:
    return value if isinstance(value, _IMMUTABLE) else value.detach().clone() if is_tensor(value) else value.copy()
