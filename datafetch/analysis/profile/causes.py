"""Say why a step is slow, from its sizes in and out, its equal results, its files and its time for each number."""

from __future__ import annotations

import ast
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from datafetch.analysis.checks.findings import Finding
from datafetch.analysis.checks.wording import form_of, short_path
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace, batches_of
from datafetch.analysis.profile.costs import Call, Cost, Costs, by_place, largest
from datafetch.interrupts import ignoring
from datafetch.records.entry import Entry
from datafetch.records.selection import Selection
from datafetch.records.stages import COLLATE, LOAD
from datafetch.values.summary import Field

# A cause is named from 15% of the time of loading, and is a warning from 30%.
_SOME, _MUCH = 0.15, 0.3
_MOST_BATCHES, _MOST_SAMPLES, _FEWEST_CALLS = 64, 1024, 4
# Work is repeated if each result comes 4 times, and wasted if 8 times more is made or read than is kept.
_REPEATS, _WASTE = 4, 8
# Less than this is read anyway, as a block of a file.
_LEAST_READ = 1 << 14
# Seconds for each number. Memory moves one in about 0.3 ns, and Python takes 50 ns. A quick copy
# still takes some microseconds for each array.
_TOUCHED, _SLOW_COPY, _FOR_AN_ARRAY, _FEWEST_COPIED = 5e-11, 1.5e-8, 2e-5, 2000
# A row has at most so many numbers. Fetching one is slow from this many seconds, as in pandas and unlike in NumPy.
_LARGEST_ROW, _SLOW_ROW = 1024, 5e-5


class _Cause(NamedTuple):
    code: str
    costs: list[Cost]  # the steps whose time it explains, the one to blame first
    seconds: float
    seen: str  # what follows the step's name
    remedy: str
    is_minor: bool = False


def causes_of(selection: Selection) -> list[Finding]:
    """The causes that take a real share of a loader's time, the largest first."""
    loaders: dict[LoaderKey, list[BatchTrace]] = defaultdict(list)
    samples, found = Counter[LoaderKey](), []
    for parts in batches_of(selection.records):
        key = parts[0][0].origin[:2]
        if len(loaders[key]) < _MOST_BATCHES and (samples[key] < _MOST_SAMPLES or len(loaders[key]) < _FEWEST_CALLS):
            loaders[key].append(BatchTrace(parts[:1]))
            samples[key] += len(parts[0][0].indices)
    for key, batches in loaders.items():
        costs, explained = Costs(batches, selection.store.run.facts.get(key, {})), set[Cost]()
        finders = (_repeated_work, _wasted_work, _wasted_reading, _slow_copies, _row_by_row)
        for cause in (cause for find in finders for cause in find(costs) if len(costs.samples) >= _FEWEST_CALLS):
            if (share := min(cause.seconds / costs.total, 1)) >= _SOME and cause.costs[0] not in explained:
                explained.update(cause.costs)
                found.append((share, _finding(cause, share, key[0])))
    return [finding for _, finding in sorted(found, key=lambda pair: -pair[0])]


def _finding(cause: _Cause, share: float, split: str) -> Finding:
    step = cause.costs[0].step
    line = step.line if step.is_statement or step.op else None
    name = "This line" if step.is_statement else step.name
    message = f"{name} {cause.seen} That takes {share:.0%} of the loading. {cause.remedy}"
    severity = "warning" if share >= _MUCH and not cause.is_minor else "info"
    place, text = (line.place, line.text) if line else (None, None)
    return Finding(cause.code, severity, split, step.label, message=message, line=place, line_text=text)


def _is_inside(inner: Entry, outer: Entry) -> bool:
    return outer.start <= inner.start and _end_of(inner) <= _end_of(outer) and inner is not outer


def _end_of(entry: Entry) -> float:
    return entry.stop or entry.start + entry.duration


def _inside(cost: Cost, costs: Costs) -> list[Cost]:
    trace, entry, _ = cost.calls[0]
    steps = (one for one in (*trace.statements, *trace.entries) if one.statement or one.op)
    return list(dict.fromkeys(costs.of(one) for one in steps if _is_inside(one, entry)))


# Repeated work


def _repeated_work(costs: Costs) -> Iterator[_Cause]:
    # The outermost line comes first, as that is the one to move.
    for cost in sorted((one for one in costs if one.step.is_statement), key=lambda one: -one.whole):
        if cost.whole < _SOME * costs.total or len(cost.calls) < _FEWEST_CALLS:
            continue
        inside, calls = _inside(cost, costs), f"{len(cost.calls):,} calls"
        if _gives_the_same(cost) or _builds_the_same(cost, inside):
            seen = f"builds the same value for sample after sample, in {calls}."
            remedy = "Build it once, in the constructor, or cache it."
            yield _Cause("repeated-work", [cost, *inside], cost.whole, seen, remedy)
        elif file := _file_read_again(cost, costs):
            seen = f"reads {short_path(file, 0)} again for sample after sample, in {calls}."
            remedy = "Read it once and keep the result, or map it into memory."
            yield _Cause("repeated-work", [cost], cost.own, seen, remedy)


def _repeats(values: list[object]) -> bool:
    return len(values) >= _FEWEST_CALLS and len(set(values)) * _REPEATS <= len(values)


def _content(fields: tuple[Field, ...]) -> tuple[object, ...]:
    return tuple((one.fingerprint, one.shape) for one in fields if one.fingerprint is not None)


def _gives_the_same(cost: Cost) -> bool:
    """Whether it makes one of a few large values, which is not blank and not what it was given."""
    results = [one.entry.fields for one in cost.calls if _content(one.entry.fields)]
    first = next((one.entry for one in cost.calls if _content(one.entry.fields)), None)
    if (
        first is None
        or first.statement is None
        or first.statement.runs > 1
        or _content(first.fields) == _content(first.given_fields)
    ):
        return False
    is_large = len(first.fields) > 16 or any(one.size > 16 and one.min != one.max for one in first.fields)
    return is_large and _repeats(list(map(_content, results)))


def _builds_the_same(cost: Cost, inside: list[Cost]) -> bool:
    """Whether it constructs an object, whose content cannot be read, from the same inputs and files each time."""
    entry = cost.calls[0].entry
    if len(entry.fields) != 1 or entry.fields[0].fingerprint is not None or entry.fields[0].dtype:
        return False
    is_constructed = any(call.split(".")[-1] == entry.fields[0].type for call in syntax_of(entry.line).calls)
    measured = [one for one in cost.calls if _content(one.trace.fields)]
    inputs = [(_content(one.entry.given_fields), one.files) for one in measured]
    has_evidence = is_constructed or cost.calls[0].files or any(map(_gives_the_same, inside))
    return bool(has_evidence) and not any(one.entry.draws for one in measured) and _repeats([*inputs])


def _file_read_again(cost: Cost, costs: Costs) -> str | None:
    """The commonest file of a line that reads most of the same few each time. One that seeks a row in it does not."""
    files = [one.entry.statement.files[-1] for one in cost.calls if one.entry.statement and one.entry.statement.files]
    is_reader = cost.calls[0].files or not largest(cost.calls[0].entry.given_fields)
    if is_reader and cost.own >= _SOME * costs.total and _repeats([*files]) and costs.read:
        file = Counter(files).most_common(1)[0][0]
        with ignoring(OSError):
            return file if 2 * costs.read >= os.path.getsize(file) else None
    return None


# Wasted work


def _wasted_work(costs: Costs) -> Iterator[_Cause]:
    """Steps that work on a whole array, of which a later one keeps a small part."""
    wasted: dict[Cost, float] = defaultdict(float)
    examples: dict[Cost, tuple[Cost, Field, Field, bool]] = {}
    for sample in costs.samples:
        for cut, whole, part in _cuts(sample):
            for cost, entry in _made_before(sample, cut, whole, costs):
                wasted[cost] += cost.own / len(cost.calls)
                examples.setdefault(cost, (costs.of(cut), whole, part, bool(sample.files and entry.op is None)))
    if wasted:
        culprits = sorted(wasted, key=lambda one: -wasted[one])
        cutter, whole, part, is_read = examples[culprits[0]]
        others = f", as {len(culprits) - 1} more step{'s do' if len(culprits) > 2 else ' does'}" * (len(culprits) > 1)
        seen = (
            f"works on all of {form_of(whole)}{others}, and {cutter.step.place} then keeps {form_of(part)}, which is "
            f"{part.size / whole.size:.1%} of it."
        )
        remedy = (
            "Crop or resize first."
            if not is_read
            else "Decode at a reduced size, as with PIL's draft(), or store small copies."
            if len(whole.shape or ()) > 1 and sorted(whole.shape or ())[-2] > _WASTE * _WASTE
            else "Read only the window, as with a memory map or a reader's offset."
        )
        yield _Cause("wasted-work", culprits, sum(wasted.values()), seen, remedy)


def _cuts(sample: SampleTrace) -> Iterator[tuple[Entry, Field, Field]]:
    """The innermost crops and resizes of a sample that, with any others of the same array, keep little of it."""
    steps = [one for one in (*sample.entries, *sample.statements) if one.op or one.statement]
    found = [(one, *pair) for one in steps if (pair := _shrinking(one))]
    found = [one for one in found if not any(_is_inside(other[0], one[0]) for other in found)]
    for shape in dict.fromkeys(whole.shape for _, whole, _ in found):
        alike = [one for one in found if one[1].shape == shape]
        kept = sum(part.size * (entry.statement.runs if entry.statement else 1) for entry, _, part in alike)
        # The whole may reach the model too.
        if kept * _WASTE <= alike[0][1].size and not any(one.size * 2 > alike[0][1].size for one in sample.fields):
            yield min(alike, key=lambda one: _end_of(one[0]))


def _shrinking(entry: Entry) -> tuple[Field, Field] | None:
    whole, part = largest(entry.given_fields), largest(entry.fields)
    if (
        not (whole and part and whole.shape and part.shape)
        or len(whole.shape) != len(part.shape)
        or part.size >= whole.size
    ):
        return None
    shrunk = (Counter(part.shape) - Counter(whole.shape)).total()
    # What is shorter along one axis only may be computed from all of it, as mel bands are.
    syntax = syntax_of(entry.line if entry.statement else None)
    is_slice = bool(entry.statement and entry.line and ":" in entry.line.text and ast.MatMult not in syntax.operators)
    return (whole, part) if shrunk > 1 or is_slice or entry.params or entry.draws else None


def _made_before(sample: SampleTrace, cut: Entry, whole: Field, costs: Costs) -> Iterator[tuple[Cost, Entry]]:
    for entry in (*sample.entries, *sample.statements):
        made, cost = largest(entry.fields), costs.of(entry)
        is_earlier = _end_of(entry) <= _end_of(cut)
        if is_earlier and cost in costs.parts and made and made.size * 4 >= whole.size and entry is not cut:
            yield from [(cost, entry)] if cost.own / len(cost.calls) >= _TOUCHED * made.size else []


def _wasted_reading(costs: Costs) -> Iterator[_Cause]:
    """A step that reads far more of a file than any value holds, as from an archive that unpacks whole arrays."""
    sizes = [
        sum(field.nbytes or 8 * field.size for field in call.entry.fields)
        for cost in costs
        for call in cost.calls
        if call.trace.sample is not None
    ]
    loading = [one for one in costs.parts if one.step.is_statement or one.step.stage == LOAD]
    if costs.read and loading and costs.read >= max(_LEAST_READ, _WASTE * max(sizes, default=0)):
        cost = max(loading, key=lambda one: one.own)
        seen = f"reads {costs.read / 1000:,.0f} kB for each sample, where no value has over {max(sizes):,} bytes."
        remedy = "Read the data once, or store it so that a sample can be read alone."
        yield _Cause("wasted-work", [cost], cost.own, seen, remedy)


# Slow copies


def _slow_copies(costs: Costs) -> Iterator[_Cause]:
    for cost in (one for one in costs if one.step.is_statement or one in costs.parts):
        found = next(filter(None, map(_converted, cost.calls)), None) if cost.own >= _SOME * costs.total else None
        if found is None or not (cost.step.is_statement or cost.step.op or costs.facts.get("collate")):
            continue
        (made, arrays), seconds = found, cost.own / len(cost.calls)
        if seconds >= _SLOW_COPY * made.size + _FOR_AN_ARRAY * arrays:
            pace = seconds / made.size
            seen = f"only copies numbers into {form_of(made)}, at {pace * 1e9:,.0f} ns each. Memory takes under 1 ns."
            remedy = "Keep the numbers in arrays, join those with np.stack, and convert with torch.from_numpy."
            yield _Cause("slow-copy", [cost, *_enclosing(cost, costs)], cost.own, seen, remedy)


def _enclosing(cost: Cost, costs: Costs) -> list[Cost]:
    return [one for one in costs if one.step.op and one.step.op == cost.step.op]


def _converted(call: Call) -> tuple[Field, int] | None:
    """The result of a call, if it holds the numbers of its input in another type, and how many arrays held them."""
    entry, made = call.entry, largest(call.entry.fields)
    if made is None or made.size < _FEWEST_COPIED or not made.std:
        return None
    given = entry.given_fields
    if any(one.type.startswith("PIL") for one in given):
        return None  # An image that was only opened is decoded here.
    if entry.stage == COLLATE and call.trace.sample is None and (not given or any(one.type == "..." for one in given)):
        samples = enumerate(call.trace.batch.finished)
        given = tuple(field._replace(path=(at, *field.path)) for at, sample in samples for field in sample.fields)
    for group in by_place(given):
        total, top = sum((one.mean or 0) * one.size for one in group), max(one.max or 0 for one in group)
        is_same = math.isclose(total, (made.mean or 0) * made.size, rel_tol=1e-4, abs_tol=1e-4 * made.std)
        if (
            is_same
            and math.isclose(top, made.max or 0, rel_tol=1e-3)
            and (len(group) > 1 or group[0].type != made.type)
        ):
            return made, len(group)
    return None


# Row by row


def _row_by_row(costs: Costs) -> Iterator[_Cause]:
    table = costs.facts.get("extent", {}).get("table")
    if not table or any(one.files or sum(field.size for field in one.fields) > _LARGEST_ROW for one in costs.samples):
        return
    fetching = sorted((one for one in costs.parts if _fetches(one, table)), key=lambda one: -one.own)
    stacking = [one for one in costs.parts if one.step.stage == COLLATE and not costs.facts.get("collate")]
    seconds = sum(one.own for one in (*fetching, *stacking))
    if (
        any(_reads(one, table) for one in fetching)
        and 2 * seconds >= costs.total
        and (costs.facts["extent"]["batch_size"] or 1) > 1
    ):
        each = sum(one.own for one in fetching) / len(costs.samples)
        seen = f"takes one row at a time from {table['name']}, in {each * 1e6:,.0f} µs, and the rows are stacked again."
        remedy = "Convert it to arrays once. " * table["is_frame"] + "Index a whole batch at once, in __getitems__."
        yield _Cause("row-by-row", [*fetching, *stacking], seconds, seen, remedy, is_minor=each < _SLOW_ROW)


def _reads(cost: Cost, table: dict[str, object]) -> bool:
    """Whether a step indexes the table, or may, as the code of a dataset whose lines are not seen."""
    line = cost.step.line if cost.step.is_statement else None
    return line is None or (f".{str(table['name']).partition('[')[0]}" in line.text and bool(syntax_of(line).as_index))


def _fetches(cost: Cost, table: dict[str, object]) -> bool:
    """Whether a step only takes a row out of a table or a field out of a row. Any call but a frame's may compute."""
    if not cost.step.is_statement or cost.step.line is None:
        return cost.step.op is None and cost.step.stage == LOAD
    entry, syntax = cost.calls[0].entry, syntax_of(cost.step.line)
    is_of_a_row = any(one.type == "Series" for one in entry.given_fields)
    is_plain = "[" in cost.step.line.text and not syntax.calls and not syntax.operators
    return cost.step.stage != COLLATE and (
        is_plain or (bool(table["is_frame"]) and (_reads(cost, table) or is_of_a_row))
    )
