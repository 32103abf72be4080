"""What a scan asks of each batch, and what becomes of the answers."""

from __future__ import annotations

from typing import Any

from datafetch.analysis.checks.streaming import StreamingJudge
from datafetch.recording.request import FOLLOW_UP, RecordRequest, Screening
from datafetch.records.identity import Ledger
from datafetch.records.journal.pages import JournalEntry
from datafetch.records.log import LIGHT, PROBE, BatchLog, Origin
from datafetch.records.sketches import MOST_SKETCHED
from datafetch.session.archive import Archive
from datafetch.session.policy import Policy
from datafetch.values.sketches import KINDS

# `dropped-samples` compares some samples with the rows that their dataset holds. So many batches with one are enough.
_MOST_MARKED = 8


class ScanPolicy(Policy):
    """Has every batch screened or recorded with its values, and hands it to the rules before the store gets it."""

    def __init__(self, archive: Archive) -> None:
        super().__init__(archive)
        archive.store.ledger, archive.store.run.is_scan = Ledger(), True
        self.judge = StreamingJudge(archive.store)
        self.firsts: dict[tuple[str, int | None], BatchLog] = {}  # of each loader, without values
        self.again: Rereading | None = None  # while this is set, it takes the place of the rest
        self.begin_epoch(0, screens=False)

    def begin_epoch(self, room: int, *, screens: bool) -> None:
        """`room` is for the values of one batch. Unless it `screens`, every batch is recorded in detail."""
        self._room, self._screening = room, Screening() if screens else None
        self.samples = self.batches = self._marked = 0
        self._latest, self._in_detail = -1, set[int]()  # the numbers of batches

    def detailed(self, room: int) -> RecordRequest:
        return RecordRequest(PROBE, room, tolerant=True, lines=bool(self.archive.settings.lines))

    def request(self, batch: int) -> RecordRequest:
        if self.again:
            return self.again.request(batch)
        if batch == FOLLOW_UP or self._screening is None:
            return self.detailed(self._room)
        # A batch is asked about again when it arrives, and each of a split's loaders counts from 0.
        self._latest = max(self._latest, batch) if batch else 0
        if self.judge.wants_detail:
            self.judge.wants_detail = False
            self._in_detail.add(self._latest + 1)
        screening = self._screening._replace(in_detail=True) if batch in self._in_detail else self._screening
        return self.detailed(self._room)._replace(screening=screening)

    def add_entry(self, entry: JournalEntry, batch: Any, dataset: Any) -> None:
        if self.again:
            self.again.fingerprint = entry.fingerprint

    def receive(self, log: BatchLog) -> None:
        if self.again:
            self.again.receive(log)
            return
        if not log.follows:
            self.firsts.setdefault(log.origin[:2], log)
            self._update_screening(log)
            self.samples, self.batches = self.samples + max(1, len(log.indices)), self.batches + 1
        self.judge.receive(log)

    def _update_screening(self, log: BatchLog) -> None:
        """Ask only for the kinds of sketch that the batches in detail have given, and for samples that are marked."""
        run, loader = self.archive.store.run, log.origin[:2]
        if self._screening is None or not self.batches:
            return
        kinds = KINDS.intersection(key[3] for key in run.sketches if key[0] == loader[0])
        if log.origin.batch * len(log.indices) > MOST_SKETCHED:
            kinds = frozenset()
        self._marked += any(type(index) is int and index in self._screening.indices for index in log.indices)
        held = run.facts.get(loader, {}).get("extent", {}).get("held") or {}
        marked = frozenset(held.get("marks", ()) if self._marked < _MOST_MARKED else ())
        self._screening = Screening(None, kinds, marked)


class Rereading:
    """Reads a stream again from its start, and records the batches that stood out in the screen.

    It gives up at the first batch that is not as it was, since a stream need not repeat itself.
    """

    def __init__(self, first: BatchLog, suspects: dict[Origin, list[BatchLog]], detailed: RecordRequest) -> None:
        self._first, self._detailed = first, detailed
        self._wanted = {origin.batch: logs[0] for origin, logs in suspects.items()}
        self.last = max(self._wanted)
        self.fingerprint: int | None = None  # of the latest batch that was asked for one
        self.made: list[BatchLog] = []  # the logs of the latest batch, if it is one that was wanted
        self.has_strayed = False

    def request(self, batch: int) -> RecordRequest:
        if batch in self._wanted:
            return self._detailed._replace(restore=self._wanted[batch].generators, journal=True)
        if batch in (FOLLOW_UP, self._first.origin.batch):
            return self._detailed
        # The others are screened only so that the same samples are left out if they raise.
        return self._detailed._replace(depth=LIGHT, screening=Screening(False, frozenset(), measures=False))

    def receive(self, log: BatchLog) -> None:
        wanted = self._wanted.get(log.origin.batch)
        if log.follows:
            self.made += [log] if self.made and log.origin == self.made[0].origin else []
        elif log.origin.batch == self._first.origin.batch:
            self.has_strayed |= log.fingerprints != self._first.fingerprints
        elif wanted and wanted.screen:
            is_same = self.fingerprint == wanted.screen.fingerprint or bool(log.failures and wanted.failures)
            self.made, self.has_strayed = [log] if is_same else [], self.has_strayed or not is_same
