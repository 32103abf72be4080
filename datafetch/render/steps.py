"""The content of a stage table, for the terminal and the page to lay out."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from datafetch.records.totals import FieldTotal, LoaderTotal, RowTotal, Totals
from datafetch.render import words
from datafetch.values.walk import name_of

COLUMNS = ("type", "shape", "dtype", "device", "min..max", "mean", "std", "NaN, inf", "bytes")
NUMERIC = ("mean", "std", "NaN, inf", "bytes", "time")


class Line(NamedTuple):
    """One field of a step's output."""

    name: str
    cells: dict[str, str]
    changed: frozenset[str]
    text: str
    notes: list[str]


class Step(NamedTuple):
    """One stage or op, as the texts of its rows."""

    name: str
    is_stage: bool
    depth: int
    time: str
    effect: str
    settings: str
    lines: list[Line]
    error: str
    notes: list[str]


class Sheet(NamedTuple):
    """The stage table of one loader."""

    title: str
    about: str
    steps: list[Step]

    @property
    def columns(self) -> list[str]:
        """The columns to show. The device is left out where everything is on the CPU."""
        devices = {line.cells["device"] for step in self.steps for line in step.lines}
        return [column for column in COLUMNS if column != "device" or devices - {"", "cpu"}]


def sheets(totals: Totals) -> list[Sheet]:
    loaders = Counter(split for split, _ in totals)
    found = []
    for (split, loader), total in totals.items():
        which = (
            "" if loaders[split] == 1 and not loader else ", all loaders" if loader is None else f", loader {loader}"
        )
        counts = (
            words.count(amount, noun)
            for amount, noun in ((total.batches, "batch"), (total.samples, "sample"))
            if amount
        )
        found.append(Sheet(split + which, ", ".join(counts), _steps(total)))
    return found


def _steps(total: LoaderTotal) -> list[Step]:
    names = Counter(row.op.name for row in total.rows if row.op)
    roots = {(row.stage, row.op.place.partition(".")[0]) for row in total.rows if row.op and not row.depth}
    steps, before = [], RowTotal("", None, 0)
    for row in _outermost_first(total.rows):
        baseline = row.given if row.op else before.fields
        lines = [
            _line(name_of(path), field, baseline.get(path) or _only(baseline, row))
            for path, field in row.fields.items()
        ]
        effect, name = _effect(row), row.stage
        if row.op:
            is_ambiguous = names[row.op.name] > 1 or sum(stage == row.stage for stage, _ in roots) > 1
            name = row.op.label if is_ambiguous else row.op.name
        else:
            has_ops = any(other.op and other.stage == row.stage for other in total.rows)
            if lines and not has_ops and len(lines) == len(baseline) and not any(line.changed for line in lines):
                effect, lines = f"as {before.stage}", []
            before = row
        error = f"raised in {row.errors:,} of {row.calls:,}: {words.safe(row.first_error)}" if row.errors else ""
        time = words.duration(row.duration / row.calls) if row.duration else ""
        settings = words.assignments(row.op.settings) if row.op else ""
        notes = list(map(words.safe, row.notes))
        steps.append(Step(words.safe(name), row.op is None, row.depth, time, effect, settings, lines, error, notes))
    return steps


def _outermost_first(rows: list[RowTotal]) -> list[RowTotal]:
    """Move each container above its ops. It is recorded after them, since it ends last."""
    groups: list[list[RowTotal]] = []
    for row in rows:
        inside: list[RowTotal] = []
        while row.op and groups and groups[-1][0].depth > row.depth:
            inside = groups.pop() + inside
        groups.append([row, *inside])
    return [row for group in groups for row in group]


def _only(baseline: dict[tuple[str | int, ...], FieldTotal], row: RowTotal) -> FieldTotal | None:
    """The one field that an op got, if it gave one too, which it may have renamed."""
    return next(iter(baseline.values())) if row.op and len(baseline) == len(row.fields) == 1 else None


def _effect(row: RowTotal) -> str:
    if row.fired is not None:
        return f"fired {row.fired:,} of {row.calls:,}"
    if row.changed is not None and row.changed < row.calls - row.errors:
        return f"changed {row.changed:,} of {row.calls:,}"
    return ""


def _line(name: str, field: FieldTotal, before: FieldTotal | None) -> Line:
    cells, earlier = _cells(field), _cells(before) if before else {}
    changed = {column for column, cell in cells.items() if cell != earlier.get(column)}
    text = words.safe(field.text) if field.text is not None and "None" not in field.types else ""
    if field.text != (before.text if before else None):
        changed.add("text")
    return Line(words.safe(name), cells, frozenset(changed), text, list(map(words.safe, field.notes)))


def _cells(field: FieldTotal) -> dict[str, str]:
    has_spread = field.finite and field.min != field.max
    cells = (
        "|".join(field.types),
        "|".join(words.shape(axes) for _, axes in sorted(field.shapes.items())),
        "|".join(field.dtypes),
        "|".join(field.devices),
        words.span(field.min, field.max),
        words.number(field.mean) if has_spread else "",
        words.number(field.std) if has_spread else "",
        words.anomalies(field.nan, field.inf) or ("0" if field.finite else ""),
        "" if field.nbytes is None else words.size(field.nbytes / field.seen),
    )
    return dict(zip(COLUMNS, map(words.safe, cells), strict=True))
