"""The records of a store that pass some filters, as a sequence that unpacks one batch at a time."""

from __future__ import annotations

import dataclasses
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from numbers import Real
from typing import Any, TypeVar

from datafetch.pickling import stored
from datafetch.records import reordering
from datafetch.records.entry import Entry
from datafetch.records.filters import Filters, is_any, is_any_index, passes
from datafetch.records.identity import Ledger
from datafetch.records.incidents import Incident
from datafetch.records.journal.steps import Steps
from datafetch.records.log import BatchLog, Origin
from datafetch.records.record import Record
from datafetch.records.run import Run, Spike
from datafetch.records.sequence import LazySequence
from datafetch.records.sketches import Sketches
from datafetch.records.stages import SPLITS, checked_stage, split_of
from datafetch.records.store import Store
from datafetch.records.totals import Totals
from datafetch.records.verdicts import Coverage, Judgement, Verdict

T = TypeVar("T")
_OF_BATCH = (*Origin._fields, "step")


@stored
class Records(LazySequence[Record]):
    """The selected records. `parts` has each log that holds some, with their positions in it."""

    def __init__(self, logs: Iterable[BatchLog], filters: Filters = ()) -> None:
        of_batch = [(key, wanted) for key, wanted in filters if key in _OF_BATCH]
        of_entry = [(key, wanted) for key, wanted in filters if key not in _OF_BATCH]
        self.parts: list[tuple[BatchLog, Sequence[int]]] = []
        for log in logs:
            if all(is_any(log.step if key == "step" else getattr(log.origin, key), wanted) for key, wanted in of_batch):
                positions = self._positions(log, of_entry)
                if positions:
                    self.parts.append((log, positions))
        self._ends = list(accumulate(len(positions) for _, positions in self.parts))

    def entries_of(self, log: BatchLog) -> tuple[Entry, ...]:
        return log.entries

    def _positions(self, log: BatchLog, filters: list[tuple[str, Any]]) -> Sequence[int]:
        return _positions(log, self.entries_of, filters) if filters else range(log.size)

    def __len__(self) -> int:
        return self._ends[-1] if self._ends else 0

    def _item(self, at: int) -> Record:
        if not -len(self) <= at < len(self):
            raise IndexError(f"There is no record {at}: there are {len(self)}.")
        at %= len(self)
        part = bisect_right(self._ends, at)
        log, positions = self.parts[part]
        position = positions[at - self._ends[part]]
        return Record(log, position, self.entries_of(log)[position])

    def __iter__(self) -> Iterator[Record]:
        for log, positions in self.parts:
            entries = self.entries_of(log)
            for position in positions:
                yield Record(log, position, entries[position])

    def __repr__(self) -> str:
        return f"<{len(self):,} records>"


class Statements(Records):
    """The selected records of the user's statements, also of those that were only timed."""

    def entries_of(self, log: BatchLog) -> tuple[Entry, ...]:
        return log.statements

    def _positions(self, log: BatchLog, filters: list[tuple[str, Any]]) -> Sequence[int]:
        return _positions(log, self.entries_of, filters)


@stored
class Lines(Statements):
    """Those of them that made or changed a value."""

    def _positions(self, log: BatchLog, filters: list[tuple[str, Any]]) -> Sequence[int]:
        return [position for position in super()._positions(log, filters) if log.statements[position].summary]


def wanted_by(key: str, given: Any) -> Any:
    """A user's filter in the form that `Filters` holds: one value, or a collection of which any may match."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    if key == "index":
        # A dataset may be indexed by tuples, lists or dicts, so those stay as they are.
        return frozenset(given) if is_many and not isinstance(given, range | tuple | list | dict) else given
    if isinstance(given, range) and key not in _CHECKS:
        return given
    check = _CHECKS.get(key, partial(_whole_number, key))
    return tuple(map(check, given)) if is_many else check(given)


def _whole_number(key: str, given: Any) -> int | None:
    if not (isinstance(given, Real) and given == int(float(given))) and given is not None:
        raise TypeError(f"select({key}=) takes a whole number or a collection of them, but got {given!r}.")
    return None if given is None else int(float(given))


def _op_name(given: Any) -> str | None:
    if not isinstance(given, str | None):
        raise TypeError(f"select(op=) takes an op's name, None or a collection of them, but got {given!r}.")
    return given


_CHECKS: dict[str, Callable[[Any], Any]] = {"split": split_of, "stage": checked_stage, "op": _op_name}


def _positions(
    log: BatchLog, entries_of: Callable[[BatchLog], tuple[Entry, ...]], filters: list[tuple[str, Any]]
) -> list[int]:
    """The entries that pass. Indices are tested first, since that needs no unpacking."""
    samples: set[int | None] = {*range(len(log.indices)), None}
    for wanted in (wanted for key, wanted in filters if key == "index"):
        samples = {at for at in samples if is_any_index(None if at is None else log.indices[at], wanted)}
    return [
        position
        for position, entry in enumerate(entries_of(log) if samples else ())
        if (entry.sample if (entry.sample or 0) < len(log.indices) else None) in samples
        and all(_passes(entry, key, wanted) for key, wanted in filters if key != "index")
    ]


def _passes(entry: Entry, key: str, wanted: Any) -> bool:
    if key == "stage":
        return is_any(entry.stage, wanted)
    if key == "op":
        names: list[str | None] = (
            [None] if entry.op is None else [entry.op.label, entry.op.name, *entry.op.name.split(":")]
        )
        # A statement matches the op whose body it is in, and its own text.
        names += [entry.line.text] if entry.statement and entry.line else []
        return any(is_any(name, wanted) for name in names)
    return entry.sample in (wanted, None)


@stored
class Selection:
    """A store, seen through filters. It follows the store as that grows."""

    def __init__(self, store: Store, filters: Filters = ()) -> None:
        self.store, self.filters = store, filters

    @property
    def records(self) -> Records:
        return self._current("records", lambda: Records(self._logs(), self.filters))

    @property
    def statements(self) -> Statements:
        return Statements(self._logs(), self.filters)

    @property
    def lines(self) -> Lines:
        return self._current("lines", lambda: Lines(self._logs(), self.filters))

    @property
    def steps(self) -> Steps:
        return self._current("steps", lambda: Steps(self.store.journal, self.filters))

    def _current(self, name: str, make: Callable[[], T]) -> T:
        """A view that is made again only once the store has changed."""
        views: dict[str, tuple[int, T]] = vars(self).setdefault("_views", {})
        if views.get(name, (None,))[0] != (version := self.store.version + self.store.journal.version):
            views[name] = version, make()
        return views[name][1]

    def _logs(self) -> list[BatchLog]:
        """The store's logs, without those of steps that were run again after a resume."""
        counts = self.steps.attempts.counts
        return [log for log in self.store.logs if not log.attempt or counts(log.origin.rank, log.attempt, log.step)]

    def spikes(self) -> list[Spike]:
        """The spikes of the selected steps, without those of steps that were run again."""
        counts = self.steps.attempts.counts
        return [
            spike
            for spike in self.store.run.spikes
            if counts(spike.origin.rank, spike.attempt, spike.step) and passes(self.filters, step=spike.step)
        ]

    def holds_all(self, split: str, loader: int | None) -> bool:
        """Whether every record of a loader passes the filters, so that what is known of it as a whole applies."""
        found = {"split": split, "loader": loader}
        return all(key in found and is_any(found[key], wanted) for key, wanted in self.filters)

    def dropped(self) -> Totals:
        """The totals of the batches that the budget dropped, where the filters can be applied to totals."""
        return Totals((key, total) for key, total in self.store.dropped.items() if self.holds_all(*key))

    def dropped_samples(self) -> Ledger:
        """Who the samples of those batches were. Only a scan notes that."""
        return Ledger((key, columns) for key, columns in (self.store.ledger or {}).items() if self.holds_all(*key[:2]))

    def _narrowed(self, judgements: Iterable[Judgement]) -> tuple[Judgement, ...]:
        """The verdicts on the selected loaders and ranks. There are none for a finer selection."""
        if any(key not in ("split", "loader", "rank") for key, _ in self.filters):
            return ()

        def is_selected(part: Verdict | Coverage, rank: int) -> bool:
            return passes(self.filters, split=part.split, loader=part.loader, rank=rank)

        return tuple(
            judgement._replace(
                verdicts=tuple(one for one in judgement.verdicts if is_selected(one, judgement.rank)),
                coverage=tuple(one for one in judgement.coverage if is_selected(one, judgement.rank)),
            )
            for judgement in judgements
        )

    def first_values(self) -> tuple[Judgement, ...]:
        """Level auto's verdicts on values that it did not keep."""
        return tuple(one for one in self._narrowed(self.store.run.first_values) if one.coverage)

    def judgements(self) -> tuple[Judgement, ...]:
        """A scan's verdicts, if they cover the selection."""
        narrowed = self._narrowed(self.store.run.judgements)
        # Files that were loaded together may hold records that no scan judged.
        covered = {(one.split, one.loader, judgement.rank) for judgement in narrowed for one in judgement.coverage}
        logs = (log for log, _ in self.records.parts if not log.follows)
        return narrowed if covered and all((*log.origin[:2], log.origin.rank) in covered for log in logs) else ()

    def incidents(self) -> tuple[Incident, ...]:
        """The run's incidents, as far as the filters say anything of their batches."""

        incidents = self.store.run.incidents
        return tuple(one for one in incidents if passes(self.filters, step=one.step, **one.origin._asdict()))

    def run(self) -> Run:
        """The run, as a file of this selection is to hold it: without verdicts on what was not selected."""
        run = self.store.run
        sketches = Sketches((key, data) for key, data in run.sketches.items() if self.holds_all(*key[:2]))
        kept: dict[str, Any] = {"judgements": self.judgements(), "spikes": self.spikes(), "incidents": self.incidents()}
        sources = {key: names for key, names in run.sources.items() if self.holds_all(*key)}
        return dataclasses.replace(run, sketches=sketches, sources=sources, first_values=self.first_values(), **kept)

    def totals(self, *, each_sample_once: bool = False) -> Totals:
        """The totals of each loader. `each_sample_once` leaves out a scan's second epoch, unless it is selected."""
        totals, parts = self.dropped(), self.records.parts
        if each_sample_once and not any(key == "epoch" for key, _ in self.filters):
            parts = [part for part in parts if not self.store.run.is_repeat(part[0].origin)] or (
                [] if totals else parts
            )
        for log, positions in parts:
            totals.add(log, positions)
        return Totals(
            sorted(totals.items(), key=lambda item: (SPLITS.index(item[0][0]), item[0][1] is None, item[0][1]))
        )

    def notes(self) -> list[str]:
        """What could not be seen or kept."""
        store = self.store
        notes = self._unseen()
        if screened := self.only_screened():
            notes.append(
                f"The scan only screened {screened:,} samples, so they have no records. detail='all' records every one."
            )
        if store.values_spent:
            kept = sum(record.kept for record in self.records)
            notes.append(f"{self._budget} held the values of {kept:,} records; the values of the others were dropped.")
        if (room := store.statement_room).dropped_batches:
            notes.append(f"{self._budget} had no room for the lines of {room.dropped_batches:,} batches.")
        elif room.dropped_values and not (store.values_spent or store.run.is_scan):
            notes.append(f"{self._budget} had no room for the values of some lines.")
        if dropped := store.dropped:
            batches, records = (sum(getattr(one, what) for one in dropped.values()) for what in ("batches", "records"))
            counted = "The table counts them." if self.dropped() else "This selection does not count them."
            notes.append(
                f"{self._budget} was spent: {records:,} records of {batches:,} batches were dropped. {counted}"
            )
        return list(dict.fromkeys(notes))

    def only_screened(self) -> int:
        """How many samples of the selected loaders a scan screened, and did not record."""
        judged = ((one, part.rank) for part in self.store.run.judgements for one in part.coverage)
        return sum(one.screened for one, rank in judged if passes(self.filters, split=one[0], loader=one[1], rank=rank))

    def gaps(self, *, judged_by_scan: bool) -> list[str]:
        """What the rules could not judge. A scan has judged the batches that it dropped."""
        gaps, dropped = self._unseen(), self.store.dropped.values()
        samples, batches, faulty = (
            sum(getattr(one, name) for one in dropped) for name in ("samples", "batches", "faulty")
        )
        if batches and not judged_by_scan:
            kept = sum(
                len(log.indices) for log in self.store.logs if not (log.follows or self.store.run.is_repeat(log.origin))
            )
            gap = f"{self._budget} held {kept:,} of {kept + samples:,} samples. The rest were not judged."
            if faulty:
                gap += f" Of the {batches:,} dropped batches, {faulty:,} were faulty too, and no finding names them."
            gaps.append(gap)
        return gaps

    def _unseen(self) -> list[str]:
        run = self.store.run
        notes = [*run.notes, *(note for log, _ in self.records.parts for note in (*log.notes, *log.untraced))]
        notes += [note for total in self.dropped().values() for note in total.notes]
        notes += self.steps.notes()
        # A buffer is filled while the first batch is made, so that one shows it.
        firsts = {log.origin[:2]: log for log, _ in reversed(self.records.parts) if not log.follows}
        if any(run.facts.get(key, {}).get("stream") and reordering.is_reordered(log) for key, log in firsts.items()):
            notes.append(reordering.NOTE)
        if run.every > 1:
            notes.append(
                f"Only one batch in {run.every:,} was recorded (every={run.every}). The others were not judged."
            )
        return list(dict.fromkeys(notes))

    @property
    def _budget(self) -> str:
        return f"The budget of {self.store.budget / 2**20:.4g} MiB"
