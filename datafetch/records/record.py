"""One record: what one stage or op did to one sample or batch."""

from __future__ import annotations

import copy
from typing import Any

from datafetch.pickling import public
from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.values.plain import jsonable
from datafetch.values.summary import Summary

_PLAIN = (
    *("split", "loader", "sanity", "stage", "op", "index", "source", "epoch", "batch", "worker", "rank"),
    *("duration", "settings", "params", "kept", "error", "note", "line", "files", "step"),
)


@public
class Record:
    """What one stage, op or statement did to one sample or batch. `Capture.records` and `Capture.lines` hold these."""

    __slots__ = ("_entry", "_log", "_position")

    def __init__(self, log: BatchLog, position: int, entry: Entry) -> None:
        self._log, self._position, self._entry = log, position, entry

    @property
    def split(self) -> str:
        """`train`, `val`, `test` or `predict`."""
        return self._log.origin.split

    @property
    def loader(self) -> int | None:
        """The loader's number within its split. It is `None` for a hook that got several loaders' batches at once."""
        return self._log.origin.loader

    @property
    def sanity(self) -> bool:
        """Whether this was Lightning's sanity check."""
        return self._log.origin.sanity

    @property
    def epoch(self) -> int:
        """The Trainer's epoch, or without a Trainer the number of earlier iterations of the loader."""
        return self._log.origin.epoch

    @property
    def batch(self) -> int:
        """The batch's number within its epoch."""
        return self._log.origin.batch

    @property
    def step(self) -> int | None:
        """The step that got the batch, as in `Capture.steps`. It is `None` at other levels than `auto`."""
        return self._log.step

    @property
    def rank(self) -> int:
        """The global rank of the process."""
        return self._log.origin.rank

    @property
    def worker(self) -> int | None:
        """The number of the loader's worker, or `None` without workers."""
        return self._log.worker

    @property
    def stage(self) -> str:
        """The stage's name, such as `collate`."""
        return self._entry.stage

    @property
    def op(self) -> str | None:
        """The op's name and place, as in `Normalize (transform.3)`, or a statement's text. `None` for a stage."""
        if self._entry.statement and self._entry.line:
            return self._entry.line.text
        return self._entry.op.label if self._entry.op else None

    @property
    def line(self) -> str | None:
        """`<file>:<number>` of a statement, or of the last line of your own code that an exception passed through."""
        entry = self._entry
        return entry.line.place if entry.line and (entry.statement or entry.error) else None

    @property
    def index(self) -> Any:
        """The index into the loader's dataset, or in a stream the position within that worker's. `None` for a batch."""
        sample, indices = self._entry.sample, self._log.indices
        return indices[sample] if sample is not None and sample < len(indices) else None

    @property
    def source(self) -> str | None:
        """The sample's file or name, where one can be found. It falls back on the first of `files`."""
        return self._log.source_of(self._entry.sample)

    @property
    def files(self) -> list[str]:
        """Every file that was read for the sample, in order."""
        return list(self._log.files_of(self._entry.sample))

    @property
    def duration(self) -> float:
        """The seconds that it took, with the ops inside it and without datafetch's own work."""
        return self._entry.duration

    @property
    def settings(self) -> dict[str, Any]:
        """The op's settings, such as the `mean` of a `Normalize`."""
        return copy.deepcopy(self._entry.op.settings) if self._entry.op and not self._entry.statement else {}

    @property
    def params(self) -> dict[str, Any]:
        """What the op drew at random, with `fired` for an op that may do nothing.

        A statement that ran too often for a record of each run has one record, with their `count`.
        """
        if self._entry.statement:
            return {"count": self._entry.statement.runs} if self._entry.statement.runs > 1 else {}
        return copy.deepcopy(self._entry.params or {})

    @property
    def summary(self) -> Summary | None:
        """The type of the output, and the shape, dtype and statistics of each of its fields."""
        return self._entry.summary

    @property
    def kept(self) -> bool:
        """Whether the output was kept, so that there is a `value`."""
        return self._entry.slot in self._log.values

    @property
    def value(self) -> Any:
        """A fresh copy of the output as it was then, detached and in host memory, or `None` if it was not kept."""
        slot = self._entry.slot
        return self._log.values[slot].thaw() if slot in self._log.values else None

    @property
    def error(self) -> str | None:
        """The exception that it raised, as text."""
        return self._entry.error

    @property
    def note(self) -> str | None:
        """What could not be seen or kept, and why."""
        return " ".join(filter(None, (self._entry.note, *self._log.notes))) or None

    def to_dict(self) -> dict[str, Any]:
        """Return every attribute but the value, as strict JSON types."""
        summary = self.summary.to_dict() if self.summary else None
        return {**jsonable({name: getattr(self, name) for name in _PLAIN}), "summary": summary}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> object:
        return id(self._log), self._position, self._entry.statement is None

    def __repr__(self) -> str:
        from datafetch.render.summaries import record_text

        return record_text(self).plain

    def __rich__(self) -> Any:
        from datafetch.render.summaries import record_text

        return record_text(self)

    def _repr_html_(self) -> str:
        from datafetch.render.terminal import as_html

        return as_html(self)
