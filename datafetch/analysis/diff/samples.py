"""Compare the same samples of two runs under the same random draws, and find the step at which they part."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from datafetch.analysis.checks.wording import field_name, form_of, span
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace, batches_of
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.records.entry import Entry
from datafetch.records.log import PROBE
from datafetch.records.selection import Selection
from datafetch.values.fields.roles import has_word, is_bookkeeping
from datafetch.values.fields.tokens import key_of
from datafetch.values.summary import Field

_MOST_BATCHES = 64
# Numbers may differ by this share of a field's scale. That allows for another processor, decoder or library version.
_TOLERANCE = 0.01
_GLOBAL = ("torch", "numpy", "python")
_NEW_GENERATOR = re.compile(r"\b(default_rng|RandomState|Random|Generator|urandom|uuid\d|seed)\(")
_TIMES = ("time", "timestamp", "elapsed", "duration", "pid", "worker")


class Parting(NamedTuple):
    """Where some samples begin to differ."""

    step: Maker
    message: str


class Samples:
    """The first batches of each loader of one run."""

    def __init__(self, selection: Selection) -> None:
        self._facts = selection.store.run.facts
        self.batches: dict[LoaderKey, dict[tuple[int, int, int], BatchTrace]] = {}
        self.first_states: dict[str, bytes] = {}
        for parts in batches_of(selection.records):
            log = parts[0][0]
            known = self.batches.setdefault(log.origin[:2], {})
            self.first_states = self.first_states or log.generators
            if len(known) < _MOST_BATCHES and not log.origin.sanity:
                known[log.origin.epoch, log.origin.rank, log.origin.batch] = BatchTrace(parts)

    def is_seeded_like(self, other: Samples) -> bool:
        return bool(self.first_states) and all(
            self.first_states.get(name) == other.first_states.get(name) for name in _GLOBAL
        )

    def is_stream(self, loader: LoaderKey) -> bool:
        return bool(self._facts.get(loader, {}).get("stream"))

    def by_index(self, loader: LoaderKey) -> dict[object, list[SampleTrace]]:
        """Each sample in each epoch. A stream's indices are positions, which each of its readers counts."""
        found: dict[object, list[SampleTrace]] = {}
        for batch in self.batches.get(loader, {}).values():
            reader = (batch.origin.rank, batch.worker) if self.is_stream(loader) else None
            for sample in batch.finished:
                found.setdefault((reader, repr(sample.index)), []).append(sample)
        return found


def parting_of(old: Samples, new: Samples, loader: LoaderKey) -> Parting | None:
    """Where the samples or else the batches of a loader differ, of those that must be the same."""
    ours, theirs = old.by_index(loader), new.by_index(loader)
    is_stream = old.is_stream(loader)
    if not is_stream and any(_varies_unseen(epochs) for side in (ours, theirs) for epochs in side.values()):
        return None
    pairs = [(epochs[0], theirs[key][0]) for key, epochs in ours.items() if key in theirs]
    # What a stream gives next follows from all that it drew before.
    pairs = [pair for pair in pairs if not is_stream or _began_alike(*pair, pair[0].batch.logs[0].generators)]
    ends = [
        (one.delivered, other.delivered)
        for key, one in old.batches[loader].items()
        if (other := new.batches.get(loader, {}).get(key)) and one.delivered and other.delivered
        if _began_alike(one.delivered, other.delivered, one.logs[0].generators if is_stream else ())
        if all(map(_drew_alike, one.finished, other.finished))
    ]
    for compared, noun in ((pairs, "samples"), (ends, "batches")):
        compared = [pair for pair in compared if _drew_alike(*pair)]
        partings = [parting for pair in compared if (parting := _parting(*pair))]
        if partings:
            commonest = Counter(one.step.key for one in partings).most_common(1)[0][0]
            step, message = next(one for one in partings if one.step.key == commonest)
            return Parting(step, f"{message} {len(partings):,} of {len(compared):,} {noun} with the same draws differ.")
    return None


def _draws(trace: SampleTrace) -> set[str]:
    return {name for entry in (*trace.entries, *trace.statements) for name in entry.draws or ()}


def _may_draw_unseen(trace: SampleTrace) -> bool:
    """Whether the user's code makes a generator of its own for the sample, whose seed is not known."""
    return any(entry.line and _NEW_GENERATOR.search(entry.line.text) for entry in trace.statements)


def _drew_alike(one: SampleTrace, other: SampleTrace) -> bool:
    """Whether both began from the same states of all the generators that they may have used."""
    if _may_draw_unseen(one) or _may_draw_unseen(other):
        return False
    logs = one.batch.logs[0], other.batch.logs[0]
    is_watched = min(log.depth for log in logs) >= PROBE
    used = _draws(one) | _draws(other) if is_watched else logs[0].generators.keys() & logs[1].generators.keys()
    if is_watched and not used:
        return True
    return _began_alike(one, other, used)


def _began_alike(one: SampleTrace, other: SampleTrace, generators: Iterable[str]) -> bool:
    ours, theirs = one.batch.logs[0], other.batch.logs[0]
    is_same_place = ours.indices == theirs.indices and ours.origin == theirs.origin
    return is_same_place and all(ours.generators.get(name) == theirs.generators.get(name) for name in generators)


def _varies_unseen(epochs: list[SampleTrace]) -> bool:
    """Whether a scan's two epochs show that a sample changes by itself, with no generator that is known."""
    first, last = epochs[0], epochs[-1]
    is_watched = first.batch.depth >= PROBE and not _draws(first) and not _draws(last)
    return is_watched and first is not last and any(_changed(first, last))


def _changed(one: SampleTrace, other: SampleTrace) -> Iterator[tuple[Field, Field]]:
    """The final fields that differ."""
    theirs = {field.path: field for field in other.fields}
    for field in one.fields:
        if (twin := theirs.get(field.path)) is None or _is_incidental(field):
            continue
        if not _is_like(field, twin) or (field.fingerprint != twin.fingerprint and _values_differ(one, other, field)):
            yield field, twin


def _is_incidental(field: Field) -> bool:
    """Whether it tells where or when a sample was loaded."""
    is_place = field.text is not None and (is_bookkeeping(field.path, False) or bool(re.search(r"[/\\]\S", field.text)))
    return is_place or (field.size == 1 and "float" in field.type and has_word(key_of(field.path), _TIMES))


def _is_like(one: Field, other: Field) -> bool:
    if one.fingerprint is None or other.fingerprint is None or _is_identical(one, other):
        return True
    if one.shape != other.shape or one.text is not None or other.text is not None or one.is_spoilt != other.is_spoilt:
        return False
    figures = [(getattr(one, name) or 0, getattr(other, name) or 0) for name in ("mean", "std", "min", "max")]
    is_exact = not ("float" in (one.dtype or one.type) or one.dtype == "uint8")
    if one.size == 1 or is_exact:
        return all(math.isclose(*pair, rel_tol=1e-9 if is_exact else 1e-4, abs_tol=1e-7) for pair in figures)
    # One pixel decides an extreme, so those are allowed more.
    margin = _TOLERANCE * max(one.std or 0, other.std or 0, 1e-4 * abs(one.mean or 0))
    return all(abs(was - now) <= margin * (20 if at > 1 else 1) for at, (was, now) in enumerate(figures))


def _values_differ(one: SampleTrace, other: SampleTrace, field: Field) -> bool:
    """Whether numbers with like summaries differ, as after a flip. Without values, only integers show it."""
    was, now = (trace.final[field.path].numbers for trace in (one, other))
    if was is None or now is None:
        return (field.dtype or "").startswith(("int", "bool"))
    return bool(np.nanmean(np.abs(was.astype(float) - now)) > _TOLERANCE * (field.std or 0))


def _parting(one: SampleTrace, other: SampleTrace) -> Parting | None:
    if (changed := next(_changed(one, other), None)) is None:
        return None
    # Unless only the values show the difference, an earlier one in the last digits is not where it began.
    is_same = _is_like if not _is_like(*changed) else _is_identical
    was, now = _first_new(one, other, is_same), _first_new(other, one, is_same)
    is_dropped = was is not None and not _runs(other, was[0]) and (now is None or _runs(one, now[0]))
    found = was if is_dropped else now or was
    entry = found[0] if found else other.entries[-1]
    shown = (was[1], now[1]) if was and now and not is_dropped else changed
    texts = list(map(_text_of, shown))
    if texts[0] == texts[1]:
        shown, texts = changed, _numbers_apart(one.final[changed[0].path], other.final[changed[0].path])
    step, which = Maker.of(entry), "a batch" if one.sample is None else f"sample #{one.index}"
    place = f"{step.place}, `{step.line.text}`," if step.is_statement and step.line else step.place
    how = "runs only in the first" if is_dropped else "is where they part"
    subject = field_name(changed[0].path, "the value") if shown is changed else "its result"
    return Parting(step, f"{place} {how}. In {which}, {subject} was {texts[0]}, and is {texts[1]}.")


def _is_identical(one: Field, other: Field) -> bool:
    return (one.fingerprint, one.shape) == (other.fingerprint, other.shape)


def _first_new(
    own: SampleTrace, other: SampleTrace, is_same: Callable[[Field, Field], bool]
) -> tuple[Entry, Field] | None:
    """The first step that gives what no step of the other run gave. The line around it counts, if that is new."""
    known = [field for entry in _steps(other) for field in entry.fields if field.fingerprint is not None]
    for entry in _steps(own):
        for field in entry.fields:
            if field.fingerprint is None or _is_incidental(field) or any(is_same(field, one) for one in known):
                continue
            callers = [one for one in own.statements if one.start < entry.start and entry.stop < one.stop]
            is_shared = entry.statement and _runs(other, entry)
            return next((one for one in callers if is_shared and not _runs(other, one)), entry), field
    return None


def _steps(trace: SampleTrace) -> list[Entry]:
    """In the order in which they ended. Where statements were recorded, those stand for the dataset's own stage."""
    entries = [entry for entry in trace.entries if entry.op or not trace.statements or trace.sample is None]
    return sorted((*entries, *trace.statements), key=lambda entry: entry.stop)


def _runs(trace: SampleTrace, step: Entry) -> bool:
    """Whether a trace has a step, which may have moved in its file or its list."""

    def form(one: Entry) -> object:
        return one.line.text if one.statement and one.line else one.op.name if one.op else one.stage

    return any(form(entry) == form(step) for entry in (*trace.entries, *trace.statements))


def _numbers_apart(one: FieldVersion, other: FieldVersion) -> list[str]:
    """Each value in brief or, where their summaries read alike, the numbers that differ most."""
    texts, was, now = [_text_of(version.field) for version in (one, other)], one.numbers, other.numbers
    if texts[0] != texts[1]:
        return texts
    if was is None or now is None or was.shape != now.shape:
        return [texts[0], "another that begins alike or has its numbers in another order"]
    place = np.unravel_index(np.abs(np.nan_to_num(was.astype(float) - now)).argmax(), was.shape)
    return [f"{numbers[place]:.4g} at {list(map(int, place))}" for numbers in (was, now)]


def _text_of(field: Field) -> str:
    if field.text is not None:
        return repr(field.text)
    if field.size == 1:
        return f"{field.min:.6g}" if field.min is not None else "not finite"
    return f"{form_of(field)} in {span(field.min, field.max)} (mean {field.mean or 0:.4g})"
