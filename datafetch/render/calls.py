"""The stages, ops and statements of one sample or batch, as a tree of what called what."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from datafetch.analysis.lineage.tracer import nested_by_depth
from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.values.summary import Field

# A tuple of up to this many numbers is a size, a box or a padding, and no array.
_LONGEST_SIZE = 4


@dataclass(eq=False)
class Call:
    """One record, with those that ran inside it. A stage's record has none inside: it follows its steps."""

    entry: Entry
    log: BatchLog
    level: int = 0  # how many statements and ops enclose it
    inside: list[Call] = field(default_factory=list)
    raised: bool = False

    @property
    def is_stage(self) -> bool:
        return not (self.entry.op or self.entry.statement)

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """The fields of its output. Those of a statement are named after its variables."""
        entry = self.entry
        if entry.statement and len(entry.statement.names) == 1:
            return tuple(one._replace(path=(*entry.statement.names, *one.path)) for one in entry.fields)
        return entry.fields

    @cached_property
    def changed(self) -> list[Field]:
        """The arrays, images and texts in a statement's output that it did not get as they are."""
        entry = self.entry
        given = set(map(content_of, entry.given_fields))
        # Without statistics, only a value that is returned can be taken for the one that it looks like.
        is_returned = bool(entry.statement and entry.statement.result)
        files = self.log.files_of(entry.sample)
        return [
            one
            for one in self.fields
            if _is_data(one, files) and (content_of(one) not in given or (one.fingerprint is None and not is_returned))
        ]

    @cached_property
    def made(self) -> list[Field]:
        """Those of them that do not come from a call inside it."""
        seen = {content_of(one) for call in self.inside for one in call._seen}
        return [one for one in self.changed if content_of(one) not in seen]

    @cached_property
    def _seen(self) -> list[Field]:
        """The fields that this call and those inside it show."""
        own = self.made if self.entry.statement else self.fields
        return [*own, *(one for call in self.inside for one in call._seen)]


def content_of(one: Field) -> object:
    """What two fields share if they hold the same value."""
    return one.fingerprint, one.type, one.shape, one.dtype, one.device


def _is_data(one: Field, files: Iterable[str]) -> bool:
    if one.is_spoilt:
        return True
    if one.type in ("str", "str_"):
        # The name of a file that the sample reads, or a piece of that name, is no text to learn from.
        return one.text is None or not any(one.text.removesuffix("...") in file for file in files)
    if one.type in ("tuple", "Size") and one.size <= _LONGEST_SIZE:
        return False
    return (one.shape is not None and one.dtype is not None) or (one.type in ("list", "tuple") and bool(one.text))


def calls_by_sample(log: BatchLog, entries: Iterable[Entry]) -> dict[int | None, list[Call]]:
    """The outermost calls of each sample, and under `None` of the batch, in the order in which they ran."""
    grouped = defaultdict(list)
    for entry in entries:
        grouped[entry.sample].append(Call(entry, log))
    return {sample: _nested(calls) for sample, calls in grouped.items()}


def _nested(calls: list[Call]) -> list[Call]:
    has_statements = any(call.entry.statement for call in calls)
    return _nested_by_time(calls) if has_statements else nested_by_depth(calls, lambda call: call.entry)


def _nested_by_time(calls: list[Call]) -> list[Call]:
    """Statements are recorded apart from ops, so only their times tell which ran inside which."""
    _mark_raising_statements(calls)
    top = [call for call in calls if call.is_stage]
    running: list[Call] = []
    for call in sorted((call for call in calls if not call.is_stage), key=_beginning):
        running = [outer for outer in running if _end(outer) > call.entry.start]
        outer = next((outer for outer in reversed(running) if _may_call(outer, call.entry)), None)
        call.level = call.entry.depth if call.entry.statement else outer.level + 1 if outer else 0
        (outer.inside if outer else top).append(call)
        running.append(call)
    return sorted(top, key=lambda call: _end(call) if call.is_stage else call.entry.start)


def _beginning(call: Call) -> tuple[float, float]:
    return call.entry.start, -_end(call)


def _end(call: Call) -> float:
    return call.entry.stop or call.entry.start + call.entry.duration


def _may_call(outer: Call, entry: Entry) -> bool:
    """The folded statements of a loop all span that loop, so time alone does not tell which of them made a call."""
    if not outer.entry.statement:
        return True
    if entry.statement:
        return outer.level < entry.depth
    return outer.entry.line == entry.line or bool(entry.error)


def _mark_raising_statements(calls: list[Call]) -> None:
    for line in [call.entry.line for call in calls if call.entry.error and call.entry.line]:
        unfinished = [
            (call.entry.line.number, at)
            for at, call in enumerate(calls)
            if call.entry.statement and call.entry.line and not call.entry.summary
            if call.entry.line.file == line.file and call.entry.line.number <= line.number
        ]
        if unfinished:
            calls[max(unfinished)[1]].raised = True
