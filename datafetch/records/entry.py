"""What was seen of one call of a stage or an op."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from datafetch.values.summary import Summary

# A value's summary, the slot of its copy, and a note on that. A plain tuple, since every op's call makes one.
Snapshot: TypeAlias = tuple[Summary | None, int | None, str | None]
NO_SNAPSHOT: Snapshot = (None, None, None)


class OpInfo(NamedTuple):
    name: str
    place: str
    settings: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.name} ({self.place})"


class Entry(NamedTuple):
    """One record, without what it shares with the rest of its batch. Times are in seconds."""

    stage: str
    op: OpInfo | None = None
    sample: int | None = None  # the position in the batch
    depth: int = 0  # how many recorded ops enclose this one
    start: float = 0.0
    duration: float = 0.0
    own: float = 0.0  # the duration, less that of the ops recorded inside
    given: Summary | None = None
    summary: Summary | None = None
    given_slot: int | None = None  # keys into BatchLog.values
    slot: int | None = None
    params: dict[str, Any] | None = None
    error: str | None = None
    note: str | None = None
    draws: dict[str, int] | None = None  # each generator that this step itself advanced, with its state's fingerprint
    decode: float = 0.0  # the part of the duration that PIL spent decoding a lazily opened image
    wrote: bool = False  # whether the op changed its input in place
