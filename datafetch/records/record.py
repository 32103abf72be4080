"""One record: what one stage or op did to one sample or batch."""

from __future__ import annotations

import copy
from typing import Any

from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.values.plain import jsonable
from datafetch.values.summary import Summary

_PLAIN = (
    *("split", "loader", "sanity", "stage", "op", "index", "source", "epoch", "batch", "worker", "rank"),
    *("duration", "settings", "params", "kept", "error", "note"),
)


class Record:
    """What one stage or op did to one sample or batch. `docs/captures.md` explains each attribute."""

    __slots__ = ("_entry", "_log", "_position")

    def __init__(self, log: BatchLog, position: int, entry: Entry) -> None:
        self._log, self._position, self._entry = log, position, entry

    @property
    def split(self) -> str:
        return self._log.origin.split

    @property
    def loader(self) -> int | None:
        return self._log.origin.loader

    @property
    def sanity(self) -> bool:
        return self._log.origin.sanity

    @property
    def epoch(self) -> int:
        return self._log.origin.epoch

    @property
    def batch(self) -> int:
        return self._log.origin.batch

    @property
    def rank(self) -> int:
        return self._log.origin.rank

    @property
    def worker(self) -> int | None:
        return self._log.worker

    @property
    def stage(self) -> str:
        return self._entry.stage

    @property
    def op(self) -> str | None:
        return self._entry.op.label if self._entry.op else None

    @property
    def index(self) -> Any:
        return self._of_sample(self._log.indices)

    @property
    def source(self) -> str | None:
        source: str | None = self._of_sample(self._log.sources)
        return source

    def _of_sample(self, items: list[Any]) -> Any:
        sample = self._entry.sample
        return items[sample] if sample is not None and sample < len(items) else None

    @property
    def duration(self) -> float:
        return self._entry.duration

    @property
    def settings(self) -> dict[str, Any]:
        return copy.deepcopy(self._entry.op.settings) if self._entry.op else {}

    @property
    def params(self) -> dict[str, Any]:
        return copy.deepcopy(self._entry.params or {})

    @property
    def summary(self) -> Summary | None:
        return self._entry.summary

    @property
    def kept(self) -> bool:
        return self._entry.slot in self._log.values

    @property
    def value(self) -> Any:
        slot = self._entry.slot
        return self._log.values[slot].thaw() if slot in self._log.values else None

    @property
    def error(self) -> str | None:
        return self._entry.error

    @property
    def note(self) -> str | None:
        """What could not be seen or kept, and why."""
        return " ".join(filter(None, (self._entry.note, *self._log.notes))) or None

    def to_dict(self) -> dict[str, Any]:
        summary = self.summary.to_dict() if self.summary else None
        return {**jsonable({name: getattr(self, name) for name in _PLAIN}), "summary": summary}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and self._log is other._log and self._position == other._position

    def __hash__(self) -> int:
        return hash((id(self._log), self._position))

    def __repr__(self) -> str:
        from datafetch.render.summaries import record_text

        return record_text(self).plain

    def __rich__(self) -> Any:
        from datafetch.render.summaries import record_text

        return record_text(self)

    def _repr_html_(self) -> str:
        from datafetch.render.terminal import as_html

        return as_html(self)
