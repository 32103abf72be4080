"""An exception is caught, and another sample or a blank is served.

Why it matters: A wrong path or a broken file goes unnoticed. The model trains on repeats, or on blanks with real
labels, and the epoch looks complete.

How it is detected: Each exception that your code catches is recorded. The finding is a sample whose input is then made
up as a constant or as noise, whose code runs again with another index, or that comes out as another index's does. A
cache miss, a retry of the same file and a missing annotation are none of these. It needs `lines`.

When it can be wrong: A few files are known to be broken, and replacing them is meant. A sample that is left out is only
`info`, unless that is so for a fifth of them.

Fix: Let the exception through, or catch only the kind that you expect and count it. Remove broken files from the list.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.checks.wording import error_of
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import Maker
from datafetch.records.entry import Entry
from datafetch.records.identity import CONSTANT, content_of
from datafetch.records.log import STATS
from datafetch.records.screen import Screen
from datafetch.records.verdicts import SAMPLES, Verdict

# So many samples of a loader are remembered, to find those that come out as another does.
_MOST_REMEMBERED = 100_000
# Where more than this share of the sound samples have a twin anyway, a twin proves nothing.
_MOST_TWINS = 0.05
# Leaving out this share of the samples is no skipping of a few broken ones.
_MANY = 0.2
_BLANK, _ANOTHER, _NOTHING = "serves a blank", "serves another sample", "leaves the sample out"
_UNKNOWN = "goes on"


class _Caught(NamedTuple):
    """A sample in which an exception was caught."""

    index: Any
    failed: Entry
    handler: Maker
    identity: int | None


class SwallowedError(Rule):
    code, topic, applies_to = "swallowed-error", Topic.FAILURES, (Has.REAL_RUN,)
    depth, needs, spans_splits = STATS, "lines", False

    def begin(self) -> None:
        self._sound: dict[LoaderKey, dict[int | None, Any]] = defaultdict(dict)  # the first index of each identity
        self._twins: Counter[LoaderKey] = Counter()
        self._open: dict[LoaderKey, list[_Caught]] = defaultdict(list)  # not yet known to be replaced
        # By loader and cause: the samples that were seen in detail, and those that were only screened, by outcome.
        self._traced: Counter[object] = Counter()
        self._screened: dict[tuple[LoaderKey, object, str], Evidence] = {}

    def see(self, batch: BatchTrace) -> None:
        self.ran |= bool(batch.statements)
        sound, still_open = self._sound[batch.loader], self._open[batch.loader]
        for sample in (sample for sample in batch.finished if sample.statements):
            failed = next((one for one in sample.statements if one.is_caught), None)
            if failed is None:
                if len(sound) < _MOST_REMEMBERED:
                    self._twins[batch.loader] += sound.setdefault(_identity(sample), sample.index) != sample.index
                continue
            self._traced[batch.loader, _cause(failed)] += 1
            caught = _Caught(sample.index, failed, _handler(sample, failed), _identity(sample))
            if outcome := self._outcome(sample, failed):
                self._count(batch.loader, caught, outcome)
            elif len(still_open) < _MOST_REMEMBERED:
                still_open.append(caught)

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        log, sound, reading = batch.logs[0], self._sound[batch.loader], self.context.readings.get(batch.loader)
        caught = {entry.sample: entry for entry in reversed(log.statements) if entry.is_caught}
        for row, content in zip(screen.finished, screen.contents, strict=True) if len(sound) < _MOST_REMEMBERED else ():
            if row not in caught:
                sound.setdefault(content, log.indices[row])
        columns = screen.of(reading.model_input) if caught and reading else ()
        blanks = {row for one in columns for row, rank in zip(one.rows, one.ranks, strict=True) if rank == CONSTANT}
        for row, failed in caught.items():
            outcome = _BLANK if row in blanks else _UNKNOWN
            evidence = self._screened.setdefault(
                (batch.loader, _cause(failed), outcome), Evidence(batch.loader, Maker.of(failed), (failed, outcome))
            )
            evidence.add_rows(batch, {row}.intersection(screen.finished))

    def _outcome(self, sample: SampleTrace, failed: Entry) -> str | None:
        if all(field.type == "None" for field in sample.fields):
            return _NOTHING
        loaded = sample.model_input.history()[0] if sample.model_input else None
        if loaded and loaded.is_made_up and _is_after(sample, loaded.step, failed):
            return _BLANK
        if self.context.fact(sample.batch.loader, "stream"):
            return _NOTHING if _moves_on(sample, failed) else None
        return _ANOTHER if _runs_for_another_index(sample, failed) else None

    def _count(self, loader: LoaderKey, caught: _Caught, outcome: str) -> None:
        evidence = self.evidence.of(loader, caught.handler, outcome, (caught.failed, outcome))
        evidence.hits += 1
        # The sample's own source is by now that of its substitute.
        files = caught.failed.statement.files if caught.failed.statement else ()
        evidence.name(caught.index, files[-1] if files else None)

    def conclude(self) -> Iterator[Verdict]:
        for loader, still_open in self._open.items():
            sound = self._sound[loader]
            indices = defaultdict(set)
            for caught in still_open:
                indices[caught.identity].add(repr(caught.index))
            for caught in still_open if sound and self._twins[loader] <= _MOST_TWINS * len(sound) else ():
                if sound.get(caught.identity, caught.index) != caught.index or len(indices[caught.identity]) > 1:
                    self._count(loader, caught, _ANOTHER)
        untraced = []
        for (loader, cause, _), screened in self._screened.items():
            found = [one for one in self.evidence if one.loader == loader and _cause(one.detail[0]) == cause]
            if len(found) == 1 and found[0].hits == self._traced[loader, cause]:
                found[0].absorb(screened)
            elif screened.hits and (found or not self._traced[loader, cause]):
                untraced.append(screened)
        yield from map(self._verdict, (*self.evidence, *untraced))

    def _verdict(self, evidence: Evidence) -> Verdict:
        failed, outcome = evidence.detail
        is_few = outcome == _NOTHING and evidence.hits < _MANY * self.context.size_of(evidence.loader)
        doubt = " What it served instead was not seen: scan with detail='all'." if outcome == _UNKNOWN else ""
        message = (
            f"{evidence.step.name} {outcome} after an exception, in {SAMPLES}. {Maker.of(failed).place} raised "
            f"{error_of(failed)} Repair or remove that data, and let other errors through."
        )
        return self.verdict(evidence, "info" if is_few or doubt else "warning", message + doubt)


def _cause(failed: Entry) -> object:
    return failed.exception, failed.line and failed.line.place


def _identity(sample: SampleTrace) -> int:
    """What was served, before any augmentation."""
    loaded = sample.model_input.history()[0] if sample.model_input else None
    if loaded and loaded.files:
        return hash((loaded.files, loaded.field.fingerprint))
    return content_of(entry for entry in sample.entries if entry.op is None)


def _handler(sample: SampleTrace, failed: Entry) -> Maker:
    """The first statement after the exception that gives a value, or else the one that raised."""
    later = (one for one in sample.statements if one.start >= failed.stop and one.depth == failed.depth and one.line)
    used = (one for one in later if one.statement and one.statement.result != "discarded")
    giving = [one for one in used if one.summary or (one.line and one.line.text.startswith("return"))]
    return Maker.of(min(giving, key=lambda one: one.start, default=failed))


def _is_after(sample: SampleTrace, step: Maker, failed: Entry) -> bool:
    """Whether a statement ran in the place of the one that raised, and so never before it."""
    runs = [one for one in sample.statements if one.line == step.line]
    names = {name for one in runs if one.statement for name in one.statement.names}
    is_in_its_place = step.line == _handler(sample, failed).line or bool(names & syntax_of(failed.line).binds)
    is_returned = any(one.statement and one.statement.result for one in runs)
    return all(one.start >= failed.stop for one in runs) and (is_in_its_place or is_returned)


def _runs_for_another_index(sample: SampleTrace, failed: Entry) -> bool:
    """Whether the first whole-number argument that the code read has another value when that line runs again."""
    bound: set[str] = set()
    for entry in sorted(sample.statements, key=lambda one: one.start):
        if entry.start > failed.stop:
            break
        for field in entry.given_fields:
            if "int" in field.type and len(field.path) == 1 and field.path[0] not in bound:
                again = (one for one in sample.statements if one.line == entry.line and one.start > failed.stop)
                values = (other for one in again for other in one.given_fields if other.path == field.path)
                return any(other.min != field.min for other in values)
        bound.update(entry.statement.names if entry.statement else ())
    return False


def _moves_on(sample: SampleTrace, failed: Entry) -> bool:
    """Whether a stream went on to its next item with nothing made of the one that raised."""
    later = [one for one in sample.statements if one.start >= failed.stop and one.depth == failed.depth and one.summary]
    return bool(later and later[0].line and later[0].line.text.startswith("for ") and _reads(failed, later[0]))


def _reads(failed: Entry, loop: Entry) -> bool:
    """Whether the loop is one over data, and not over attempts."""
    return loop.statement is not None and not syntax_of(failed.line).reads.isdisjoint(loop.statement.names)
