"""NaN or inf reaches the batch.

Why it matters: One such number makes the loss NaN, and the next optimizer step spreads that to every weight.

How it is detected: Every field of the batch is tested, and a bad one is followed back to the step that first made it
so. Infinities are passed over in a field of only 0 and inf, and in an array whose name ends in the word `mask`, `bias`
or `attn`, since those are added to attention scores.

When it can be wrong: The model handles NaN itself, as with missing values that it imputes. NaN under a key with the
word `meta` or `metadata` is only `info`.

Fix: Guard the division, log, root or cast that the finding names. If the data was loaded so, impute the missing values
or drop the sample.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from datafetch.analysis.checks.evidence import NO_STEP
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.checks.wording import span
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.records.log import STATS
from datafetch.records.screen import Screen
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import Kind
from datafetch.values.summary import Field
from datafetch.values.walk import Path

_RISKY_FUNCTIONS = {"div", "divide", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "exp", "pow", "reciprocal"}


class _Cause(NamedTuple):
    origin: Field | None  # the first version that was not finite
    given: Field | None  # what its step made it from
    from_batch: bool
    is_metadata: bool
    is_traced: bool  # whether the ops' outputs have statistics


class NonFinite(Rule):
    code, topic = "non-finite", Topic.FAILURES
    every_epoch, spans_splits, is_sure_at_once = True, False, True

    def see(self, batch: BatchTrace) -> None:
        self.ran = True
        # At level light, a hook that changed nothing is not measured, so the log's own test counts too.
        tests = [log.finite for log in batch.logs if log.finite is not None]
        for end in batch.ends:
            bad = _bad_fields(end)
            if bad or (end.sample is None and tests[-1:] == [False] and not any(map(_is_bad, end.fields))):
                in_metadata = [path for path in bad if end.reading.kinds[path] is Kind.METADATA]
                is_metadata = bool(bad) and len(in_metadata) == len(bad)
                first = next((path for path in bad if is_metadata or path not in in_metadata), None)
                self._trace(end, None if first is None else end.final[first], is_metadata)

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        tests, reading = (
            [log.finite for log in batch.logs if log.finite is not None],
            self.context.readings.get(batch.loader),
        )
        if batch.logs[0].finite is not False:
            self.see(batch)  # a transfer hook may have made NaN
        elif not tests[-1]:
            spoilt = [(column.path, *one) for column in screen.columns for one in column.spoilt]
            kinds = reading.kinds if reading else {}
            data = [one for one in spoilt if kinds.get(one[0]) is not Kind.METADATA]
            is_nan, is_metadata = any(one[2] for one in data or spoilt) or not spoilt, bool(spoilt and not data)
            cause = _Cause(Field((), "", nan=is_nan), None, False, is_metadata, False)
            evidence = self.evidence.of(batch.loader, NO_STEP, is_metadata, cause)
            evidence.add_rows(batch, sorted({one[1] for one in data or spoilt}) or screen.finished)

    def _trace(self, end: SampleTrace, bad: FieldVersion | None, is_metadata: bool) -> None:
        batch = end.batch
        bad = bad or next((version for version in reversed(end.made) if version.field.is_spoilt), None)
        origin = _origin(bad) if bad else None
        if end.sample is not None:
            self._blame(batch, [end], origin, is_metadata)
        elif not self._blame_samples(batch, origin, is_metadata):
            # What torch has only stacked has no record of its own, and the rows of the batch are still its rows.
            ends = (origin, bad) if origin and origin.members else (origin,)
            stacked = (one.field.bad_rows for one in ends if one and one.shape[:1] == (len(batch.samples),))
            rows = next(filter(None, stacked), None)
            self._blame(batch, [batch.samples[row] for row in rows] if rows else batch.samples, origin, is_metadata)

    def _blame_samples(self, batch: BatchTrace, origin: FieldVersion | None, is_metadata: bool) -> bool:
        """Blame the samples that brought the bad numbers into the batch, and say whether there were any."""
        bad = [
            (sample, path)
            for sample in batch.samples
            for path in _bad_fields(sample)
            if (sample.reading.kinds[path] is Kind.METADATA) == is_metadata
        ]
        if origin and batch.depth >= STATS:
            if origin.parent and not origin.parent.members:
                return False  # a step after collation made them of sound numbers
            # A field past the cut of a summary shows only where it is bad, so it is known by its path alone.
            same = [(one, path) for one, path in bad if path == origin.field.path or one.final[path] in origin.members]
            is_listed = origin.shape[:1] != (len(batch.samples),)
            bad = same or (bad if is_listed or origin.parent is None else [])
        first_paths: dict[SampleTrace, Path] = {}
        for sample, path in bad:
            first_paths.setdefault(sample, path)
        for sample, path in first_paths.items():
            self._blame(batch, [sample], _origin(sample.final[path]), is_metadata)
        return bool(bad)

    def _blame(
        self, batch: BatchTrace, samples: list[SampleTrace], origin: FieldVersion | None, is_metadata: bool
    ) -> None:
        given = (origin.parent or next((one for one in origin.inputs if one.shape), None)) if origin else None
        cause = _Cause(
            origin.field if origin else None,
            given.field if given else None,
            bool(given and given.is_batch),
            is_metadata,
            batch.depth >= STATS,
        )
        step = origin.step if origin else Maker("collate", None)
        self.evidence.of(batch.loader, step, is_metadata, cause).add(samples, origin)

    def conclude(self) -> Iterator[Verdict]:
        for evidence in self.evidence:
            cause, name = evidence.detail, evidence.step.name
            what = "NaN" if cause.origin is None or cause.origin.nan else "inf"
            if not cause.is_traced and (step := evidence.first_step) is not None:
                command = self.context.replay_command(evidence.loader, step)
                message = f"{what} reached the batch of step {step} in {SAMPLES}."
                message += f" To see which op or line made it: {command}"
            elif not cause.is_traced and self.context.is_streaming:
                message = (
                    f"{what} reached the batch in {SAMPLES}. To see which op or line made it, scan with detail='all'."
                )
            elif self.context.fact(evidence.loader, "no_loader"):
                message = f"{what} reached the model in {SAMPLES}."
            elif not cause.is_traced:
                message = f"{what} reached the batch in {SAMPLES}. To see which op made it, replay() the sample."
            elif cause.given is None and _computes(evidence.step):
                advice = "Guard its division, log or root, or impute the values if they were stored so."
                message = f"{name} gave {what} in {SAMPLES}. {advice}"
            elif cause.given is None:
                message = f"{name} gave {what} in {SAMPLES}. Impute the missing values, or drop the sample."
            else:
                message = f"{name} made {what} in {SAMPLES}. {_advice(cause, what)}"
            yield self.verdict(evidence, "info" if cause.is_metadata else "error", message)


def _is_bad(field: Field) -> bool:
    return bool(field.nan or field.inf)


def _bad_fields(trace: SampleTrace) -> list[Path]:
    """The final fields with NaN, or with inf that is not an attention mask's. A given role settles which that is."""
    found = []
    for field in filter(_is_bad, trace.fields):
        role = trace.final[field.path].given_role if trace.batch.given_roles else None
        if field.nan or (field.is_spoilt if role in (None, "other") else role != "mask"):
            found.append(field.path)
    return found


def _origin(version: FieldVersion) -> FieldVersion:
    """The earliest version in the unbroken run of bad ones. NaN that an op made of inf has that inf's cause."""
    while earlier := next((one for one in _sources(version) if _is_bad(one.field)), None):
        version = earlier
    return version


def _sources(version: FieldVersion) -> Iterator[FieldVersion]:
    """What a version was made from. Of the samples that were stacked, only those that a collate function changed."""
    yield from [version.parent] if version.parent else ()
    samples = version.parent.members if version.parent else ()
    yield from (one for one in version.inputs if one not in samples and one.is_batch == version.is_batch)


def _computes(step: Maker) -> bool:
    """Whether a statement does arithmetic that can make NaN or inf of sound numbers."""
    syntax = syntax_of(step.line if step.is_statement else None)
    called = {call.rpartition(".")[2].rstrip("_") for call in syntax.calls}
    return bool(syntax.operators & {ast.Div, ast.Pow} or called & _RISKY_FUNCTIONS)


def _advice(cause: _Cause, what: str) -> str:
    low, high = (cause.given.min, cause.given.max) if cause.given else (None, None)
    if low is None or cause.from_batch:
        return "Guard its division, log or root, or drop the sample."
    if low == high:
        culprit = "division" if what == "NaN" else "division or log"
        return f"Its input was all {'zeros' if low == 0 else f'{low:.3g}'}. Guard the {culprit}, or drop the sample."
    return f"Its input spanned {span(low, high)}. Guard its division, log, root or cast, or drop the sample."
