"""Work out, from summaries alone, which earlier field each new field was made from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from datafetch.analysis.lineage.versions import FieldVersion, KeptValue, Maker
from datafetch.records.entry import Entry
from datafetch.records.log import PROBE, BatchLog
from datafetch.records.totals import RowTotal
from datafetch.values.summary import Field, Summary
from datafetch.values.walk import Path

Fields = dict[Path, FieldVersion]
Logged = Sequence[tuple[BatchLog, Entry]]


class Invocation(NamedTuple):
    """An entry, with the calls that ran inside it."""

    position: int
    log: BatchLog
    entry: Entry
    inside: list[Invocation]


def invocations(entries: Logged) -> list[Invocation]:
    return [Invocation(position, log, entry, []) for position, (log, entry) in enumerate(entries)]


class FieldTracer:
    """Builds the field versions of one sample, or of the batch stages, from their entries.

    A field is recognised by its content, wherever it turns up, so a step need not report the whole sample.
    """

    def __init__(self, entries: Logged, start: Sequence[FieldVersion] = ()) -> None:
        self.made: list[FieldVersion] = []
        self.inputs: list[Fields] = [{} for _ in entries]  # of each entry
        self.outputs: list[Fields] = [{} for _ in entries]  # of each entry
        self.stages: dict[str, Fields] = {}  # the output of each stage
        self.final: Fields = {}  # that of the last stage
        self._known: dict[object, FieldVersion] = {}
        self._unused = list(start)
        self._is_batch, self._turn = bool(start), 0
        self._called: set[str] = set()
        self._previous: tuple[Summary | None, Fields] = None, {}
        for call in nested_by_depth(invocations(entries), lambda call: call.entry):
            self._follow(call, None)

    @property
    def versions(self) -> list[FieldVersion]:
        return self.made

    @property
    def changes(self) -> list[FieldVersion]:
        return self.made

    def _follow(self, call: Invocation, outer: Maker | None) -> None:
        log, entry = call.log, call.entry
        self._is_batch |= entry.sample is None
        if entry.op and outer is None and entry.op.label in self._called:
            # The same op is now called for another field, which stems from none of the ops' results.
            self._called, self._unused = set(), [one for one in self._unused if one.step.op is None]
        self._called |= {entry.op.label} if entry.op else set()
        given = self._see(log, entry.given, entry.given_slot, outer or Maker(entry.stage, None), None)
        self.inputs[call.position] = given
        for inner in call.inside:
            self._follow(inner, Maker.of(entry))
        inputs = given if entry.op and not call.inside else None
        output = self.outputs[call.position] = self._see(log, entry.summary, entry.slot, Maker.of(entry), inputs)
        if entry.op is None and entry.summary:
            self.final = self.stages[entry.stage] = output
            self._unused = list(output.values())

    def _see(
        self, log: BatchLog, summary: Summary | None, slot: int | None, step: Maker, inputs: Fields | None
    ) -> Fields:
        """The version of each field of a value, made where it is new.

        With no `inputs`, new fields come from code between ops, and so from whatever is still unused.
        """
        if summary is None:
            return {}
        self._turn += 1
        if summary is self._previous[0]:
            return self._previous[1]
        known = {field.path: self._known.get(content_of(field)) for field in summary.fields}
        fresh = [field for field in summary.fields if known[field.path] is None]
        parents: Fields = {}
        if fresh and (inputs or self._unused):
            unchanged = set(known.values())
            sources = self._unused[::-1] if inputs is None else inputs.values()
            parents = _parents(fresh, [one for one in sources if one not in unchanged], inputs)
        value = KeptValue(log.values[slot]) if fresh and slot in log.values else None
        seen = {}
        for field in summary.fields:
            version = known[field.path]
            if version is None:
                parent = parents.get(field.path)
                version = FieldVersion(field, step, parent, value, self._turn, self._is_batch, log.depth >= PROBE)
                self._known.setdefault(content_of(field), version)
                self.made.append(version)
            seen[field.path] = version
        used = {*parents.values(), *seen.values()}
        self._unused = [*(version for version in self._unused if version not in used), *seen.values()]
        self._previous = summary, seen
        return seen


def content_of(field: Field) -> object:
    """What is equal for two fields with the same numbers in the same form."""
    return object() if field.fingerprint is None else (field.fingerprint, field.shape, field.dtype)


def _last_key(path: Path) -> object:
    return next((key for key in reversed(path) if isinstance(key, str)), path)


# Signs that a new field was made from an old one, the surest first.
_SIGNS: tuple[Callable[[Field, Field], bool], ...] = (
    lambda new, old: new.fingerprint is not None and new.fingerprint == old.fingerprint,
    lambda new, old: bool(new.path) and _last_key(new.path) == _last_key(old.path),
    lambda new, old: new.size > 1 and new.shape == old.shape,
    lambda new, old: new.size > 1 and new.size == old.size,
)


def _parents(fresh: list[Field], sources: list[FieldVersion], inputs: Fields | None) -> Fields:
    """Pair new fields with the `sources` that they were made from. `inputs` is what their op got, if one made them."""
    found: Fields = {}
    for field in fresh:
        # A version keeps the path that it was made under, but this op may have got it under another.
        version = inputs.get(field.path) if inputs else None
        if version is not None and (version.field.size > 1) == (field.size > 1):
            found[field.path] = version

    def are_both_arrays(new: Field, old: Field) -> bool:
        return new.size > 1 and old.size > 1 and (inputs is not None or bool(new.path))

    free = [version for version in sources if version not in found.values()]
    for sign in (*_SIGNS, are_both_arrays):
        for field in fresh if free else ():
            if field.path not in found and (match := next((one for one in free if sign(field, one.field)), None)):
                found[field.path] = match
                free = [one for one in free if one is not match]
    if inputs is not None and len(sources) == 1 and (sources[0].field.size > 1 or len(fresh) == 1):
        # Views and patches all come from the one input.
        return {field.path: sources[0] for field in fresh if field.size > 1 or len(fresh) == 1} | found
    return found


class _Branch(Protocol):
    @property
    def inside(self) -> list[Any]: ...


Branch = TypeVar("Branch", bound=_Branch)


def nested_by_depth(branches: Iterable[Branch], record_of: Callable[[Branch], Entry | RowTotal]) -> list[Branch]:
    """The outermost branches, with the others moved `inside` them. An op is recorded after the ops that it calls."""
    top: list[Branch] = []
    for branch in branches:
        record = record_of(branch)
        while record.op and top and record_of(top[-1]).depth > record.depth:
            branch.inside.insert(0, top.pop())
        top.append(branch)
    return top
