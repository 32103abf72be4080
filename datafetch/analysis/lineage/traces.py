"""The records of a capture, regrouped by batch and by sample. This is the form in which rules see them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from datafetch.analysis.lineage.kinds import mark_given_roles, read_fields
from datafetch.analysis.lineage.statements import StatementTracer
from datafetch.analysis.lineage.tracer import Fields, FieldTracer, Logged
from datafetch.analysis.lineage.versions import FieldVersion, Maker, pooled
from datafetch.records.entry import Entry
from datafetch.records.log import STATS, BatchLog
from datafetch.records.selection import Records
from datafetch.records.stages import STAGES
from datafetch.values.fields.roles import Kind, Reading, is_planar
from datafetch.values.fields.tokens import TokenFields, token_fields
from datafetch.values.summary import Field
from datafetch.values.walk import Path

LoaderKey = tuple[str, int | None]  # a split, and the number of a loader in it
Parts = list[tuple[BatchLog, Sequence[int]]]  # logs, each with the positions of its selected entries

# An op may get one of these alone, and then only what becomes of the field tells what it is.
_KNOWN_BY_NEIGHBOURS = (Kind.MASK, Kind.BOXES, Kind.KEYPOINTS)
_SAMPLE_STAGES = STAGES[: STAGES.index("collate")]


class SampleTrace:
    """What happened to one sample or, where `sample` is `None`, to the collated batch."""

    def __init__(self, batch: BatchTrace, sample: int | None, logged: list[tuple[BatchLog, Entry]]) -> None:
        self.batch, self.sample, self.logged = batch, sample, logged
        self.entries = [entry for _, entry in logged]
        log = batch.logs[0]
        is_known = sample is not None and sample < len(log.indices)
        self.index: Any = log.indices[sample or 0] if is_known else None
        self.source = log.sources[sample or 0] if is_known else None  # tells samples apart
        self.files = log.files_of(sample)  # all that were read for it
        self.shown_source = log.source_of(sample)  # for naming only, since many samples may share it
        last = self.entries[-1]
        self.output = last if last.op is None and last.summary else None  # the last stage's entry, unless it raised

    @property
    def fields(self) -> tuple[Field, ...]:
        """The summary of the output. Unlike `final`, it needs no tracing, so it is a cheap first test."""
        return self.output.summary.fields if self.output and self.output.summary else ()

    @property
    def samples(self) -> list[SampleTrace]:
        """The samples that this trace is about."""
        return self.batch.samples if self.sample is None else [self]

    @property
    def token_fields(self) -> list[TokenFields]:
        """The sequences of tokens in the output."""
        return token_fields(self.fields, self.sample is None, self.batch.given_roles)

    @cached_property
    def logged_statements(self) -> Logged:
        """The entries of the user's statements, in the order in which they ended, each with its log."""
        return self.batch.statements.get(self.sample, ())

    @cached_property
    def statements(self) -> list[Entry]:
        return [entry for _, entry in self.logged_statements]

    @cached_property
    def _traced(self) -> FieldTracer | StatementTracer:
        done = [sample.final for sample in self.batch.finished] if self.sample is None else []
        pools = pooled([{path: version.by_op for path, version in final.items()} for final in done])
        ops = FieldTracer(self.logged, pools)
        tracer: FieldTracer | StatementTracer = ops
        # Without fingerprints, no value can be recognised from one statement to the next.
        if self.batch.depth >= STATS and (self.batch.statements or self.batch.loaded_together):
            if self.sample is None:
                refined = {pool: _refined_pool(pool, done) for pool in pools}
                tracer = StatementTracer(ops, self.logged, self.logged_statements, refined)
            else:
                tracer = StatementTracer(ops, self.logged, self.logged_statements, None, self.batch.loaded_together)
        self.batch.versions += tracer.versions
        for one in {ops, tracer} if self.batch.given_roles else ():
            mark_given_roles(one.final, self.batch.given_roles)
        return tracer

    @property
    def made(self) -> list[FieldVersion]:
        """Every version of every field, in the order in which they were made. Statements' temporaries are left out."""
        return self._traced.made

    @property
    def versions(self) -> list[FieldVersion]:
        """Those of `made`, and the temporaries too."""
        return self._traced.versions

    @property
    def changes(self) -> Iterator[tuple[FieldVersion, FieldVersion]]:
        """Each field that a step changed, before and after.

        Where an op's statements did the work, the op's change as a whole follows theirs.
        """
        return ((version.parent, version) for version in self._traced.changes if version.parent)

    @property
    def final(self) -> Fields:
        """The fields of the last stage's output."""
        return self._traced.final

    def at(self, stage: str) -> Fields:
        """The fields of one stage's output."""
        return self._traced.stages.get(stage, {})

    @cached_property
    def reading(self) -> Reading:
        """What the final fields were taken for."""
        reading = read_fields(self.final)
        if self.sample is None and self.batch.samples:
            return reading._replace(kinds=reading.kinds | self._kinds_from_samples(self.final))
        return reading

    @property
    def model_input(self) -> FieldVersion | None:
        """The final field that the model most likely gets."""
        path = self.reading.model_input
        return None if path is None else self.final[path]

    @property
    def picture(self) -> FieldVersion | None:
        """The model's input or, where that is no picture, the first image beside it, as for a vision-language model."""
        main = self.model_input
        return main if main and main.is_picture else next(iter(self.of_kind(Kind.IMAGE).values()), main)

    def of_kind(self, *kinds: Kind) -> Fields:
        """The final fields of some kinds."""
        return {path: self.final[path] for path, kind in self.reading.kinds.items() if kind in kinds}

    def kinds_at(self, position: int) -> dict[Path, Kind]:
        """The kinds of the fields that `entries[position]` gave, in agreement with those of the final fields."""
        fields = self._traced.outputs[position]
        kinds = dict(read_fields(fields).kinds)
        if self.sample is None:
            kinds |= self._kinds_from_samples(fields)
        of_input = set(self.model_input.lineage()) if self.model_input else set()
        for final_path, final in self.final.items():
            kind, earlier = self.reading.kinds[final_path], set(final.lineage())
            if kind in _KNOWN_BY_NEIGHBOURS:
                earlier -= of_input
            elif not final.given_role:
                earlier = {final}
            for path, version in fields.items():
                if version in earlier and is_planar(version.sample_shape) == is_planar(final.sample_shape):
                    kinds[path] = kind
        return kinds

    def _kinds_from_samples(self, fields: Fields) -> dict[Path, Kind]:
        """A field of a batch is what it was in the samples, whether collation stacked it or put it in a list."""
        done = self.batch.finished
        found, unstacked = {}, []
        for path, version in fields.items():
            in_sample = done[0].final.get(path) if done else None
            if in_sample and len(in_sample.shape) + 1 == len(version.shape) and not version.given_role:
                found[path] = done[0].reading.kinds[path]
            elif version.field.fingerprint is not None:
                unstacked.append((path, (version.field.fingerprint, version.shape)))
        listed = {
            (version.field.fingerprint, version.shape): sample.reading.kinds[path]
            for sample in (done if unstacked else ())
            for path, version in sample.final.items()
        }
        return found | {path: listed[content] for path, content in unstacked if content in listed}


class BatchTrace:
    """What happened to one batch, in its loader and in the transfer hooks."""

    def __init__(
        self, parts: Sequence[tuple[BatchLog, Sequence[int]]], given_roles: Mapping[str, str] | None = None
    ) -> None:
        self.logs = [log for log, _ in parts]
        self.origin, self.worker, self.depth = self.logs[0].origin, self.logs[0].worker, self.logs[0].depth
        self.split, self.screen = self.origin.split, self.logs[0].screen
        if self.screen:
            self.depth = max(log.depth for log in self.logs)
        self.loader: LoaderKey = (self.origin.split, self.origin.loader)
        self.given_roles = given_roles or {}
        self.versions: list[FieldVersion] = []  # all that have been traced so far
        by_sample: dict[int | None, list[tuple[BatchLog, Entry]]] = {}
        if self.screen and any(log.failures or (log.follows and log.finite is False) for log in self.logs):
            # A screened sample has no entry, but must be there to be blamed.
            by_sample = {at: [(self.logs[0], Entry(STAGES[0], None, at))] for at in range(len(self.logs[0].indices))}
        for log, positions in parts:
            entries = log.entries
            for position in positions:
                by_sample.setdefault(entries[position].sample, []).append((log, entries[position]))
        whole = by_sample.pop(None, None)
        self.samples = [SampleTrace(self, sample, logged) for sample, logged in by_sample.items()]
        self.collated = SampleTrace(self, None, whole) if whole else None
        self.finished = [sample for sample in self.samples if sample.output]  # those that did not raise
        self.delivered = self.collated if self.collated and self.collated.output else None  # unless it raised
        self.traces = [*self.samples, self.collated] if self.collated else self.samples
        # What the model gets: the batch, or the samples of a dataset that has no loader.
        self.ends = [trace for trace in ([self.collated] if self.collated else self.samples) if trace.output]

    @cached_property
    def statements(self) -> dict[int | None, list[tuple[BatchLog, Entry]]]:
        """Those of each sample and, under `None`, those of the batch stages."""
        found: dict[int | None, list[tuple[BatchLog, Entry]]] = {}
        for log in self.logs:
            for entry in log.statements:
                if entry.sample is not None or entry.stage not in _SAMPLE_STAGES:
                    found.setdefault(entry.sample, []).append((log, entry))
        return found

    @cached_property
    def loaded_together(self) -> StatementTracer | None:
        """The statements of a `__getitems__`, which belong to no single sample."""
        log = self.logs[0]
        logged = [(log, entry) for entry in log.statements if entry.sample is None and entry.stage in _SAMPLE_STAGES]
        if not logged:
            return None
        tracer = StatementTracer(FieldTracer([]), [], logged)
        self.versions += tracer.versions
        return tracer

    @property
    def has_values(self) -> bool:
        return any(log.values for log in self.logs)

    @property
    def failures(self) -> list[Entry]:
        """The entries of the calls that raised."""
        return [log.entries[position] for log in self.logs for position in log.failures]

    def release(self) -> None:
        """Free the values that were thawed. Traces point at each other, so they would wait for the collector."""
        for version in self.versions:
            if version.value:
                version.value.release()


def _refined_pool(pool: FieldVersion, samples: list[Fields]) -> FieldVersion:
    members = [sample[pool.field.path] for sample in samples if pool.field.path in sample]
    return dataclasses.replace(pool, step=members[0].step, members=members, whole=pool)


def batches_of(records: Records) -> list[Parts]:
    """Group the logs by batch: a loader's log, and then those of the transfer hooks."""
    groups: list[Parts] = []
    latest: dict[object, Parts] = {}
    for log, positions in records.parts:
        if not (log.follows and log.origin in latest):
            groups.append([])
            latest[log.origin] = groups[-1]
        latest[log.origin].append((log, positions))
    return groups


def narrowed(trace: SampleTrace, entry: Entry, is_culprit: Callable[[Entry], object]) -> Maker:
    """The step of the first statement that fits within an op or a stage, or else that entry's own step."""
    # A stage's last statement, or the one that calls its first op, ends after the stage does.
    within = (one for one in trace.statements if one.start < entry.stop and one.op == entry.op)
    since = entry.start if entry.op else max((one.stop for one in trace.entries if _is_before(one, entry)), default=0)
    culprit = next((one for one in within if one.stop > since and is_culprit(one)), None)
    return Maker.of(culprit or entry)


def _is_before(other: Entry, stage: Entry) -> bool:
    return other.op is None and other.stop < stage.stop
