"""A transform's result is thrown away.

Why it matters: Most functions on images, arrays and text return a new value and leave their input alone. If nothing
takes that value, the step does not happen, while the labels or the code around it assume that it did.

How it is detected: A statement is a bare call that reads a variable, changes nothing in place, and gives a value that
differs from the variable's, which goes on to the output as it was. Or an op's result is bound to a name that is never
read, or that is bound again first. Or a loaded array's name is bound anew from another array, unread, in nearly all
samples. It needs `lines`.

When it can be wrong: The call is made for a side effect that cannot be seen, or only to check that it does not raise.
An unread result is only `info` where its input goes on through another op, as when one of two views is returned.

Fix: Assign the result, as in `image = image.resize(size)`, and use that name afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.tracer import content_of
from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import Maker
from datafetch.records.entry import Entry
from datafetch.records.log import STATS
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import has_word
from datafetch.values.summary import Field, Summary

# Calls that are made for what they do, and that return their argument as a courtesy.
_SIDE_EFFECTS = {
    *("save", "write", "cache", "store", "show", "plot", "check", "verify", "validate", "assert", "setdefault"),
    *("append", "put", "push", "update", "record", "seed", "warm", "warmup"),
}
_NEARLY_ALL = 0.9


class DiscardedResult(Rule):
    code, topic, applies_to = "discarded-result", Topic.VALUES, (Has.REAL_RUN,)
    depth, needs = STATS, "lines"

    def begin(self) -> None:
        self._rebound: set[Evidence] = set()

    def see(self, batch: BatchTrace) -> None:
        self.ran |= bool(batch.statements)
        for trace in (trace for trace in batch.traces if trace.output):
            if trace.sample is not None:
                self.evidence.judged(trace)
            for at, entry in enumerate(trace.statements):
                if entry.statement is None or entry.summary is None:
                    continue
                if entry.statement.result != "discarded":
                    self._see_loading(trace, at)
                if entry.given is None:
                    continue
                if entry.statement.result == "discarded" and not _has_side_effects(trace, entry):
                    if _is_lost(trace, entry):
                        self.evidence.hit(
                            trace, Maker.of(entry), ("computes a new value and throws it away", "warning")
                        )
                    continue
                how = _how_unread(trace, at) if _calls_an_op(trace, entry) else None
                if how and _is_lost(trace, entry):
                    what = f"binds an op's result to {entry.statement.names[0]}, which {how}"
                    is_sure = how != "is never read" or not _meets_another_op(trace, entry)
                    self.evidence.hit(trace, Maker.of(entry), (what, "warning" if is_sure else "info"))

    def _see_loading(self, trace: SampleTrace, position: int) -> None:
        entry = trace.statements[position]
        for name, field in _loaded(entry):
            if (
                (later := _next_use(trace, position, name)) is None
                or name not in syntax_of(later.line).binds - syntax_of(later.line).reads
                or later.line == entry.line
            ):
                continue
            served = _served(trace)
            sources = [one for one in _data(later.given) if one.size > 1]
            # A plain copy, as in `target = image.clone()`, is how an autoencoder's target is made.
            is_computed = any(not call.endswith(("copy", "clone")) for call in syntax_of(later.line).calls)
            is_computed |= bool(syntax_of(later.line).operators)
            if sources and is_computed and content_of(field) not in served:
                place = Maker.of(entry).place
                what = f"binds {name} anew from {sources[0].path[0]}, and never reads what {place} loaded into it"
                # A part of another dataset's sample may be of no use to this one.
                is_alone = entry.statement is not None and len(entry.statement.names) == 1
                self._rebound.add(self.evidence.hit(trace, Maker.of(later), (what, "warning" if is_alone else "info")))

    def conclude(self) -> Iterator[Verdict]:
        for evidence in self.evidence:
            # A replacement for some samples is a fallback or an augmentation.
            if evidence in self._rebound and self.evidence.share(evidence) < _NEARLY_ALL:
                continue
            what, severity = evidence.detail
            message = f"{evidence.step.name} {what}, in {SAMPLES}. The data goes on without it. Use the result."
            yield self.verdict(evidence, severity, message)


def _data(summary: Summary | None) -> list[Field]:
    fields = summary.fields if summary else ()
    return [field for field in fields if field.fingerprint is not None and (field.size > 1 or field.type == "str")]


def _within(entries: list[Entry], outer: Entry) -> list[Entry]:
    return [entry for entry in entries if outer.start < entry.start and entry.stop < outer.stop]


def _has_side_effects(trace: SampleTrace, entry: Entry) -> bool:
    """Whether the call writes somewhere, by its name or by what its own statements do."""
    syntax = syntax_of(entry.line)
    inner = _within(trace.statements, entry)
    names = [call.rpartition(".")[2] for one in (entry, *inner) for call in syntax_of(one.line).calls]
    is_in_place = any(call.endswith("_") for call in syntax.calls) or syntax.keywords & {"out", "dst", "inplace"}
    stores = any(not name.isidentifier() for one in inner if one.statement for name in one.statement.names)
    wrote = any(one.wrote for one in _within(trace.entries, entry))
    return bool(is_in_place or stores or wrote or any(has_word(name, _SIDE_EFFECTS) for name in names))


def _served(trace: SampleTrace) -> set[object]:
    """The content of every value that went on to the output."""
    return {content_of(one.field) for final in trace.final.values() for one in final.lineage()}


def _is_lost(trace: SampleTrace, entry: Entry) -> bool:
    """Whether a statement made something new of a value, and that value went on to the output in its place."""
    given, made = _data(entry.given), _data(entry.summary)
    known = set(map(content_of, given))
    new = [field for field in made if content_of(field) not in known]
    served = _served(trace)
    if not new or not served.isdisjoint(map(content_of, new)):
        return False
    if all(field.type == "str" for field in new):
        # A path or a key is text too, so only a method of the text itself counts.
        receivers = {call.partition(".")[0] for call in syntax_of(entry.line).calls[:1]}
        return any(field.type == "str" and field.path[0] in receivers and len(field.path) == 1 for field in given)
    return any(field.size > 1 and content_of(field) in served for field in given) or trace.sample is None


def _calls_an_op(trace: SampleTrace, entry: Entry) -> bool:
    return any(op.op and op.line == entry.line for op in trace.entries)


def _meets_another_op(trace: SampleTrace, entry: Entry) -> bool:
    given = set(map(content_of, _data(entry.given)))
    others = (op for op in trace.entries if op.op and op.line != entry.line)
    return any(content_of(field) in given for op in others for field in _data(op.given))


def _loaded(entry: Entry) -> Iterator[tuple[str, Field]]:
    """The arrays that a statement took from a file or a row, and did not compute, each with its variable."""
    names = entry.statement.names if entry.statement and not (entry.draws or entry.wrote) else ()
    given = {content_of(field) for field in _data(entry.given) if field.size > 1}
    for field in _data(entry.summary) if names else ():
        is_bare = len(field.path) == (len(names) > 1)
        if is_bare and field.size > 1 and field.std and (not given or content_of(field) in given):
            yield str(field.path[0]) if field.path else names[0], field


def _next_use(trace: SampleTrace, position: int, name: str) -> Entry | None:
    """The next statement that reads a variable, binds it or ends its function, if that can be told."""
    entry, statements = trace.statements[position], trace.statements
    if not name.isidentifier() or name.startswith("_"):
        return None
    for later in statements[position + 1 :]:
        syntax = syntax_of(later.line)
        # The order of a long loop's statements is not kept.
        if "locals" in syntax.calls or not syntax.is_parsed or any(_is_folded(one) for one in (entry, later)):
            return None
        is_last = later.line is not None and later.line.text.startswith("return")
        if name in syntax.reads or (later.depth == entry.depth and (name in syntax.binds or is_last)):
            return later
    return None


def _is_folded(entry: Entry) -> bool:
    return entry.statement is not None and entry.statement.runs > 1


def _how_unread(trace: SampleTrace, position: int) -> str | None:
    """What becomes of the one variable that a statement bound, unless it is read."""
    entry = trace.statements[position]
    names = entry.statement.names if entry.statement else ()
    later = _next_use(trace, position, names[0]) if len(names) == 1 and not entry.wrote else None
    if later is None or later.statement is None or names[0] in syntax_of(later.line).reads:
        return None
    if any(map(_is_folded, trace.statements)):
        return None
    if names[0] in later.statement.names:
        return "is bound again before it is read" if later.line == entry.line else None
    return "is never read"
