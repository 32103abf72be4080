"""The records of one batch, in the form in which they leave the worker and stay in the store."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from datafetch.pickling import stored
from datafetch.records.buffer import EntryBuffer, unpack, upgrade
from datafetch.records.entry import Entry
from datafetch.records.screen import Screen
from datafetch.values.frozen import Frozen

# How closely a batch is looked at: not at all, for types and shapes, with statistics, or with all that a scan needs.
OFF, LIGHT, STATS, PROBE = range(4)


@stored
class Origin(NamedTuple):
    """Where in the run a batch stands."""

    split: str = "train"
    loader: int | None = 0
    epoch: int = 0
    batch: int = 0
    sanity: bool = False
    rank: int = 0


@stored
class Timing(NamedTuple):
    """Seconds. Instants are on the machine's monotonic clock, which its processes share."""

    start: float = 0.0  # when the making of the batch began
    making: float = 0.0  # how long that took, our own work included
    cpu: float = 0.0  # and how much of it was on a processor
    ours: float = 0.0  # our own work while it was made
    asked: float = 0.0  # when the loop asked for it
    wait: float = 0.0  # how long the loop waited
    step: float | None = None  # how long the loop had worked on the batch before
    step_cpu: float = 0.0
    ours_after: float = 0.0  # our own work in delivering the batch before
    transfer: float = 0.0  # moving it to the device
    queued: float | None = None  # how much of the making was spent waiting for a free core, where that is known
    read: int | None = None  # the bytes that the making read from files, where lines are recorded and that is known


@stored
@dataclass(slots=True, eq=False)
class BatchLog:
    """The loader's stages of a batch, or one transfer hook's: those arrive later, in a log of their own."""

    packed: bytes  # the entries
    size: int  # how many there are
    origin: Origin = field(default_factory=Origin)
    depth: int = 0  # how closely it was looked at; 0 if only hooks wanted it
    follows: bool = False  # whether an earlier log began this batch
    worker: int | None = None
    indices: list[Any] = field(default_factory=list)
    sources: list[str | None] = field(default_factory=list)
    fingerprints: list[int | None] = field(default_factory=list)  # the strided fingerprint of each final sample
    generators: dict[str, bytes] = field(default_factory=dict)  # their states before the batch
    values: dict[int, Frozen] = field(default_factory=dict)
    out_of_room: bool = False  # whether a value was left uncopied for the budget's sake
    finite: bool | None = None
    failures: tuple[int, ...] = ()  # the entries whose exceptions nobody caught
    notes: tuple[str, ...] = ()
    rewritten: tuple[int, ...] = ()  # the samples whose stored data changed while they were loaded
    timing: Timing = field(default_factory=Timing)
    on_device: dict[int, float] = field(default_factory=dict)  # by entry; filled in once the device has got there
    suspect: bool = False  # something went wrong later with this batch
    files: list[tuple[str, ...]] = field(default_factory=list)  # those that each sample read; empty if none did
    packed_statements: bytes = b""  # the entries of the user's statements, whose values have slots below zero
    untraced: tuple[str, ...] = ()  # notes on the code whose statements were not seen
    step: int | None = None  # at level auto, once it is known
    attempt: int = 0  # at level auto, the journal's attempt in which it was made
    # The `values` in which a credential was hidden, as they really are. The user's hooks get them, and no store does.
    for_hooks: dict[int, Frozen] | None = None
    screen: Screen | None = None  # of a batch that a scan did not record in detail; it then has few entries or none
    passed_over: int = 0  # if a scan recorded it because it stood out, how many samples had not since the last one

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        attributes = state[1]
        if "prints" in attributes:  # pickled by version 0.1, which had fewer attributes
            attributes |= {"fingerprints": attributes.pop("prints"), "packed": upgrade(attributes["packed"])}
        BatchLog.__init__(self, **attributes)

    @property
    def entries(self) -> tuple[Entry, ...]:
        entries = _unpack(self.packed)
        if self.on_device:
            times = ((entry, self.on_device.get(at)) for at, entry in enumerate(entries))
            return tuple(entry if time is None else entry._replace(duration=time, own=time) for entry, time in times)
        return entries

    @property
    def statements(self) -> tuple[Entry, ...]:
        """The entries of the user's statements, each sample's in the order in which they ended."""
        return _unpack(self.packed_statements) if self.packed_statements else ()

    def moved_to(self, origin: Origin) -> BatchLog:
        return replace(self, origin=origin)

    def take_values_for_hooks(self) -> dict[int, Frozen]:
        """The values as they really are. Afterwards, the log holds no credential."""
        values, self.for_hooks = self.values | self.for_hooks if self.for_hooks else self.values, None
        return values

    def without_lines(self) -> BatchLog:
        """This log with nothing of the user's source code."""
        if not (self.packed_statements or self.failures):
            return self
        entries = EntryBuffer(entry._replace(line=None) for entry in _unpack(self.packed))
        values = {slot: value for slot, value in self.values.items() if slot >= 0}
        return replace(self, packed=entries.pack(), packed_statements=b"", untraced=(), values=values)

    def about_samples(self) -> dict[str, Any]:
        """The fields that say which samples the batch has, for a later log of the same batch to repeat."""
        return {"worker": self.worker, "indices": self.indices, "sources": self.sources, "files": self.files}

    def files_of(self, sample: int | None) -> tuple[str, ...]:
        return self.files[sample] if sample is not None and sample < len(self.files) else ()

    def source_of(self, sample: int | None) -> str | None:
        """The name to show for a sample: its own in `sources`, or else the first file that was read for it.

        Only `sources` tell samples apart. That file may as well be an archive or an index that many share.
        """
        own = self.sources[sample] if sample is not None and sample < len(self.sources) else None
        return own or next(iter(self.files_of(sample)), None)

    @property
    def faulty(self) -> bool:
        return bool(self.failures or self.rewritten) or self.finite is False or self.suspect


_unpack = lru_cache(maxsize=8)(unpack)
