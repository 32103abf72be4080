"""How two captures differ, op by op."""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from datafetch.analysis.checks.checking import run_checks
from datafetch.analysis.diff.channels import Means, channel_means, is_reordered, is_reordered_at_random, step_name
from datafetch.analysis.diff.comparison import Calls, difference_in
from datafetch.analysis.diff.samples import Parting, Samples, parting_of
from datafetch.analysis.lineage.traces import LoaderKey
from datafetch.analysis.result import Result
from datafetch.pickling import stored
from datafetch.records.selection import Selection
from datafetch.records.totals import LoaderTotal, RowTotal
from datafetch.values.plain import jsonable, plain_options

_MOST_CALLS = 1000
# A branch that one run never took is a difference only if chance is this unlikely to explain it.
_UNLIKELY = 1e-6


@stored
@dataclass(frozen=True)
class Difference:
    """One way in which two captures differ.

    Attributes:
        kind: `added`, `removed`, `settings`, `fields`, `type`, `shape`, `dtype`, `values`, `count`,
            `finding` or `set-up`.
        split: The split in which it was seen.
        stage: The stage in which it was seen.
        op: The op that differs, or `None` where it is not an op.
        message: What differs, in a sentence.
        line: The statement of your own at which they part, as `<file>:<number>`, where that is known.
    """

    kind: str
    split: str
    stage: str
    op: str | None
    message: str
    line: str | None = None


@stored
@dataclass(frozen=True)
class Diff(Result):
    """How two captures differ. It is false when nothing does, and iterating over it gives its differences.

    Attributes:
        differences: Each `Difference`, without those that merely follow from an earlier one.
        notes: What changed but does not count as a difference, such as times and library versions.
    """

    differences: list[Difference]
    notes: list[str] = field(default_factory=list)

    @property
    def first(self) -> Difference | None:
        """The first difference, or `None`."""
        return self.differences[0] if self.differences else None

    def __len__(self) -> int:
        return len(self.differences)

    def __iter__(self) -> Iterator[Difference]:
        return iter(self.differences)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as strict JSON types, with `differs` for whether there is any difference."""
        return {"differs": bool(self), **jsonable(asdict(self))}


class _Side:
    def __init__(self, selection: Selection) -> None:
        self.totals, self.run = selection.totals(), selection.store.run
        self.selection, self.channels, self.samples = selection, channel_means(selection), Samples(selection)
        self.calls: dict[tuple[LoaderKey, str], Calls] = defaultdict(list)
        for log, positions in selection.records.parts:
            entries = log.entries
            for entry in (entries[position] for position in positions):
                calls = self.calls[log.origin[:2], step_name(entry.stage, entry.op)]
                if entry.summary and len(calls) < _MOST_CALLS:
                    calls.append(entry)

    def of(self, key: LoaderKey, row: RowTotal) -> Calls:
        return self.calls[key, step_name(row.stage, row.op)]

    def size_of(self, key: LoaderKey) -> int | None:
        """The length of a loader's dataset or, failing that, how many samples a scan got before it ran out."""
        length: int | None = self.run.facts.get(key, {}).get("extent", {}).get("length")
        ends = [ended for one, (_, ended) in self.run.lengths.items() if one[:3] == (*key, 0)]
        if length is not None or not (self.run.is_scan and ends and all(ends)):
            return length
        return sum(one.samples for part in self.run.judgements for one in part.coverage if one[:2] == key) or None

    def channels_of(self, key: LoaderKey, row: RowTotal) -> dict[str, list[Means]]:
        return self.channels.get(key, {}).get(step_name(row.stage, row.op), {})


def diff_of(first: Selection, second: Selection) -> Diff:
    old, new = _Side(first), _Side(second)
    if not (old.totals and new.totals):
        raise ValueError(
            f"The {'second' if old.totals else 'first'} capture has no records, so there is nothing to compare."
        )
    splits = [{split for split, _ in side.totals} for side in (old, new)]
    # One split against another is a question of its own: how does val differ from train?
    rename = dict(zip(*splits, strict=True)) if len(splits[0]) == len(splits[1]) == 1 else {}
    pairs = {key: (rename.get(key[0], key[0]), key[1]) for key in old.totals}
    if len(old.totals) == len(new.totals) == 1:
        pairs = dict(zip(old.totals, new.totals, strict=True))
    found, notes = [], []
    if changes := _changes(old.run.setup, new.run.setup):
        found.append(Difference("set-up", "", "set-up", None, f"The Fabric set-up changed: {changes}."))
    is_seeded_alike = old.samples.is_seeded_like(new.samples)
    for ours, theirs in pairs.items():
        if theirs in new.totals:
            counts = _counts(old, new, ours, is_seeded_alike) if ours == theirs else []
            steps = _steps(old, new, ours, theirs)
            # Where the counts differ, an index need not stand for the same sample.
            # An op that was added, removed or set otherwise is the cause already.
            if ours == theirs and is_seeded_alike and not counts and not any(one.op for one in steps):
                steps = _with_parting(steps, parting_of(old.samples, new.samples, ours), ours[0])
            found += counts + steps
            notes += _timing(theirs[0], old.totals[ours], new.totals[theirs])
        else:
            found.append(
                Difference("removed", ours[0], "load_sample", None, f"Only the first has {ours[0]} loader {ours[1]}.")
            )
    if old.run.is_scan and new.run.is_scan and all(ours == theirs for ours, theirs in pairs.items()):
        found += _findings(old.selection, new.selection)
    if not (found or is_seeded_alike) and any(ours == theirs for ours, theirs in pairs.items()):
        notes.append("Samples were not compared one by one, as the two runs did not begin from the same seeds.")
    if bool(old.channels) != bool(new.channels) and not found:
        which = "second" if old.channels else "first"
        notes.append(f"The order of channels was not compared, as the {which} capture has no values.")
    for key in new.totals.keys() - pairs.values():
        found.append(Difference("added", key[0], "load_sample", None, f"Only the second has {key[0]} loader {key[1]}."))
    versions = [
        f"{name} {was} to {now}"
        for name, was in old.run.versions.items()
        if (now := new.run.versions.get(name, was)) != was
    ]
    return Diff(found, notes + ([f"Versions, which are no difference: {', '.join(versions)}."] if versions else []))


def _counts(old: _Side, new: _Side, loader: LoaderKey, is_seeded_alike: bool) -> list[Difference]:
    was, now = old.size_of(loader), new.size_of(loader)
    if was is None or now is None or was == now:
        return []
    # Another seed may split the same data in another way, or filter and pack a stream into another number of samples.
    totals = {sum(side.size_of(key) or 0 for key in side.totals) for side in (old, new)}
    if not is_seeded_alike and (len(totals) == 1 or old.samples.is_stream(loader)):
        return []
    return [Difference("count", loader[0], "load_sample", None, f"The dataset had {was:,} samples, and has {now:,}.")]


def _with_parting(steps: list[Difference], parting: Parting | None, split: str) -> list[Difference]:
    """The differences, of which the first also says where the same samples part."""
    if parting is None:
        return steps
    step, message = parting
    line = step.line.place if step.line else None
    if steps:
        return [dataclasses.replace(steps[0], message=f"{steps[0].message} {message}", line=line), *steps[1:]]
    return [Difference("values", split, step.stage, step.label, message, line)]


def _findings(first: Selection, second: Selection) -> Iterator[Difference]:
    """The alarms of one scan whose codes the other has checked, and does not raise."""
    sides = run_checks(first, set()), run_checks(second, set())
    for ours, theirs, which in ((*sides[::-1], "second"), (*sides, "first")):
        for one in ours.alarms:
            known = [other for other in theirs.alarms if (other.code, other.split) == (one.code, one.split)]
            if not known and one.code not in theirs.skipped:
                message = f"Only the {which} has the {one.severity} {one.code}. {one.message}"
                yield Difference("finding", one.split or "", "findings", one.op, message, one.line)


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    keys = [key for key in old | new if repr(jsonable(old.get(key))) != repr(jsonable(new.get(key)))]
    return "; ".join(f"{key} was {old.get(key)}, is {new.get(key)}" for key in keys)


def _steps(old: _Side, new: _Side, ours: LoaderKey, theirs: LoaderKey) -> list[Difference]:
    totals, found = (old.totals[ours], new.totals[theirs]), list[Difference]()
    split = theirs[0] if ours[0] == theirs[0] else f"{ours[0]} to {theirs[0]}"

    def add(kind: str, row: RowTotal, message: str) -> None:
        name = row.op.label if row.op else row.stage
        found.append(Difference(kind, split, row.stage, row.op.label if row.op else None, f"{name} {message}."))

    samples_vary = channels_vary = False
    for was, now in _aligned(*totals):
        if was is None or now is None:
            row, total, other = (now, totals[1], totals[0]) if was is None else (was, *totals)
            if row and row.op and not _is_a_branch_not_taken(row, total, other):
                add(
                    "added" if was is None else "removed", row, f"is only in the {'second' if was is None else 'first'}"
                )
        elif was.op and now.op and (changes := _changes(_settings(was), _settings(now))):
            add("settings", now, f"has other settings: {changes}")
        elif not found:
            calls = old.of(ours, was), new.of(theirs, now)
            channels = old.channels_of(ours, was), new.channels_of(theirs, now)
            channels_vary |= any(is_reordered_at_random(images) for side in channels for images in side.values())
            if what := difference_in(*calls, same_data=ours[0] == theirs[0], samples_vary=samples_vary):
                add(what[0], now, what[1])
            elif not channels_vary and (name := _reordered_field(*channels, ours[0] == theirs[0])) is not None:
                where = f", in the field {name}" if name else ""
                add("values", now, f"gives its channels in another order, as when RGB becomes BGR{where}")
            if now.stage == "per_sample_transform" and now.op is None:
                samples_vary = any(
                    low != high
                    for row in (was, now)
                    for one in row.fields.values()
                    for axes in one.shapes.values()
                    for low, high in axes
                )
    return found


def _reordered_field(old: dict[str, list[Means]], new: dict[str, list[Means]], same_data: bool) -> str | None:
    return next((name for name in old if name in new and is_reordered(old[name], new[name], same_data=same_data)), None)


def _settings(row: RowTotal) -> dict[str, Any]:
    """A seed is no setting, and a container's list of ops shows as the ops themselves."""
    # A baseline of version 0.2 may hold a credential, which is neither a difference nor to be printed.
    settings = plain_options(row.op.settings.items(), depth=8) if row.op else {}
    return {key: value for key, value in settings.items() if "seed" not in key and not _names_objects(value)}


def _names_objects(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_names_objects, value))
    return isinstance(value, str) and value.startswith("<")


def _aligned(old: LoaderTotal, new: LoaderTotal) -> Iterator[tuple[RowTotal | None, RowTotal | None]]:
    """By name, as places shift when an op is inserted. Equal settings decide between ops of one name."""

    def match(
        ours: list[RowTotal], theirs: list[RowTotal], exact: bool
    ) -> Iterator[tuple[RowTotal | None, RowTotal | None]]:
        forms = [
            [(row.stage, row.op and row.op.name, exact and repr(_settings(row))) for row in rows]
            for rows in (ours, theirs)
        ]
        for tag, start, end, their_start, their_end in difflib.SequenceMatcher(
            None, forms[0], forms[1], autojunk=False
        ).get_opcodes():
            some, others = ours[start:end], theirs[their_start:their_end]
            if tag == "equal":
                yield from zip(some, others, strict=True)
            elif exact and some and others:
                branches = [row for row in some + others if row.depth and row.calls < max(old.samples, new.samples)]
                places = [{row.op.label for row in rows if row.op} for rows in (some, others)]
                # Two branches of a random choice may be of one class, with different settings.
                alone = [row for row in branches if row.op and row.op.label not in places[0] & places[1]]
                yield from ((row, None) if any(row is one for one in some) else (None, row) for row in alone)
                rest = [[row for row in rows if not any(row is one for one in alone)] for rows in (some, others)]
                yield from match(rest[0], rest[1], False)
            else:
                yield from ((row, None) for row in some)
                yield from ((None, row) for row in others)

    return match(old.rows, new.rows, True)


def _is_a_branch_not_taken(row: RowTotal, total: LoaderTotal, other: LoaderTotal) -> bool:
    is_of_samples = "sample" in row.stage
    here, there = (one.samples if is_of_samples else one.batches for one in (total, other))
    if row.calls >= here and not row.depth:
        return False
    at = next(at for at, one in enumerate(total.rows) if one is row)
    outer = next((one for one in total.rows[at:] if one.depth < row.depth), None)
    by_chance = (
        outer is not None and outer.op is not None and ("p" in outer.op.settings or "weights" in outer.op.settings)
    )
    if row.calls >= here and not by_chance:
        return False
    # The chance that all calls fall into one run, if both runs take the branch equally often.
    calls = min(row.calls, here)
    return math.comb(here, calls) / math.comb(here + there, calls) > _UNLIKELY if calls < 1000 else False


def _timing(split: str, old: LoaderTotal, new: LoaderTotal) -> list[str]:
    was, now = (1000 * sum(row.own + row.decode for row in total.rows) / max(1, total.samples) for total in (old, new))
    return (
        [f"Time, which is no difference: a {split} sample took {was:.3g} ms, and now {now:.3g} ms."]
        if was and now
        else []
    )
