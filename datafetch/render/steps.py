"""The content of a stage table, for the terminal and the page to lay out."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from datafetch.records.totals import FieldTotal, RowTotal
from datafetch.render import words
from datafetch.render.outline import LoaderKey, Node, Outline, outermost_first, shown_path
from datafetch.values.walk import Path, name_of

COLUMNS = ("type", "shape", "dtype", "device", "min..max", "mean", "std", "NaN, inf", "bytes")
# Past this many rows, the statements inside helpers and ops are folded, the innermost first.
_SCREEN = 48
NUMERIC = ("mean", "std", "NaN, inf", "bytes", "time")


class Line(NamedTuple):
    """One field of a step's output."""

    name: str
    cells: dict[str, str]
    changed: frozenset[str]
    text: str
    notes: list[str]


class Step(NamedTuple):
    """One stage, op or statement, as the texts of its rows."""

    name: str
    is_stage: bool
    indent: int
    time: str
    effect: str
    settings: str
    lines: list[Line]
    error: str
    notes: list[str]
    place: str = ""  # the file and line of a statement


class Sheet(NamedTuple):
    """The stage table of one loader."""

    title: str
    about: str
    steps: list[Step]
    folded: str  # says what is not shown

    @property
    def columns(self) -> list[str]:
        """The columns to show. The device is left out where everything is on the CPU."""
        devices = {line.cells["device"] for step in self.steps for line in step.lines}
        return [column for column in COLUMNS if column != "device" or devices - {"", "cpu"}]


def sheets(outlines: Mapping[LoaderKey, Outline], *, full: bool = False) -> list[Sheet]:
    """A sheet for each loader. With `full`, nothing is folded."""
    loaders = Counter(split for split, _ in outlines)
    found = []
    for (split, loader), outline in outlines.items():
        which = (
            "" if loaders[split] == 1 and not loader else ", all loaders" if loader is None else f", loader {loader}"
        )
        amounts = (outline.total.batches, "batch"), (outline.total.samples, "sample")
        about = ", ".join(words.count(amount, noun) for amount, noun in amounts if amount)
        if 0 < outline.samples < outline.total.samples:
            about += f" (lines of {outline.samples:,})"
        maker = _StepMaker(outline, full)
        found.append(Sheet(split + which, about, *maker.fitted()))
    return found


class _StepMaker:
    """Turns the nodes of one outline into steps, and counts what it folds."""

    def __init__(self, outline: Outline, full: bool) -> None:
        self._full, self._top, self._nodes = full, outline.nodes, list(outermost_first(outline.nodes))
        ops = {node.key: node.row for node in self._nodes if node.row.op}.values()
        self._names = Counter(row.op.name for row in ops if row.op)
        self._roots = {(row.stage, row.op.place.partition(".")[0]) for row in ops if row.op and not row.depth}
        self._files = words.short_files(node.line.file for node in self._nodes if node.line)
        self._stage_before = RowTotal("", None, 0)
        self._closed: set[Node] = set()
        self._folded = Counter[tuple[str, str]]()  # by a noun and what is said of it

    def fitted(self) -> tuple[list[Step], str]:
        """The steps, and a sentence on what was folded."""
        waiting = [] if self._full else sorted(_closable(self._top, 0), key=lambda found: found[:2])
        while True:
            self._stage_before, self._folded = RowTotal("", None, 0), Counter()
            steps = list(self._steps(self._top, 0))
            if not waiting or sum(1 + len(step.lines) for step in steps) <= _SCREEN:
                break
            self._closed.add(waiting.pop()[2])
        folded = [f"{words.count(amount, noun)} {about}" for (noun, about), amount in self._folded.items() if amount]
        return steps, f"Folded: {'; '.join(folded)}." if folded else ""

    def _steps(self, nodes: list[Node], indent: int) -> Iterator[Step]:
        for node in nodes:
            if node.is_quiet and not self._full:
                self._folded["statement", "that changed no array, image or text"] += _size([node])
                continue
            own_indent = max(indent, 1) if node.row.op else indent
            yield (self._statement(node) if node.line else self._stage_or_op(node))._replace(indent=own_indent)
            if node in self._closed:
                self._folded["statement", "inside helpers and ops"] += _size(node.inside)
            else:
                yield from self._steps(node.inside, own_indent + 1)

    def _stage_or_op(self, node: Node) -> Step:
        row = node.row
        baseline = row.given if row.op else self._stage_before.fields
        lines = [
            _line(name_of(path), field, baseline.get(path) or _only(baseline, row))
            for path, field in row.fields.items()
        ]
        effect, name = _effect(row), row.stage
        if row.op:
            is_ambiguous = self._names[row.op.name] > 1 or sum(stage == row.stage for stage, _ in self._roots) > 1
            name = row.op.label if is_ambiguous else row.op.name
        else:
            has_steps = any(other.row.stage == row.stage for other in self._nodes if other.row.op or other.made)
            if lines and not has_steps and len(lines) == len(baseline) and not any(line.changed for line in lines):
                effect, lines = f"as {self._stage_before.stage}", []
            self._stage_before = row
        error = f"raised in {row.errors:,} of {row.calls:,}: {words.safe(row.first_error)}" if row.errors else ""
        time = words.duration(row.duration / row.calls) if row.duration else ""
        settings = words.assignments(row.op.settings) if row.op else ""
        notes = list(map(words.safe, row.notes))
        return Step(words.safe(name), row.op is None, 0, time, effect, settings, lines, error, notes)

    def _statement(self, node: Node) -> Step:
        assert node.line is not None
        row = node.row
        shown = node.changed if node in self._closed else node.made if node.shows_fields else set()
        lines = [
            _line(name_of(path), field, _input_of(path, row.given))
            for path, field in row.fields.items()
            if self._full or shown_path(path) in shown
        ]
        place = words.safe(f"{self._files[node.line.file]}:{node.line.number}")
        time, notes = words.duration(row.duration / row.calls), list(map(words.safe, row.notes))
        return Step(words.code(node.line.text), False, 0, time, _runs(node), "", lines, "", notes[:1], place)


def _size(nodes: list[Node]) -> int:
    return len(list(outermost_first(nodes)))


def _closable(nodes: list[Node], level: int) -> Iterator[tuple[int, int, Node]]:
    """The nodes whose statements may be folded, each with its level and its size. No op or fault is folded so."""
    statements = [node for node in nodes if node.line and not node.is_quiet]
    for node in nodes:
        inside = list(outermost_first(node.inside))
        is_plain = all(one.line and not one.raised and not _is_spoilt(one.row) for one in inside)
        # A function that only calls another has all of its work in that one.
        if is_plain and not all(one.is_quiet for one in inside) and statements != [node]:
            yield level, len(inside), node
        yield from _closable(node.inside, level + 1)


def _is_spoilt(row: RowTotal) -> bool:
    return any(field.nan or field.inf for field in row.fields.values())


def _only(baseline: dict[Path, FieldTotal], row: RowTotal) -> FieldTotal | None:
    """The one field that an op got, if it gave one too, which it may have renamed."""
    return next(iter(baseline.values())) if row.op and len(baseline) == len(row.fields) == 1 else None


def _input_of(path: Path, given: dict[Path, FieldTotal]) -> FieldTotal | None:
    """What a statement's variable is compared with: its earlier value, or else the only array that was read."""

    def keys(of: Path) -> list[str]:
        # The variable `sample["image"]` is the field `sample.image` of what was read.
        return re.findall(r"\w+", name_of(of))

    arrays = [field for field in given.values() if field.shapes and field.dtypes]
    earlier = (field for other, field in given.items() if keys(other) == keys(path))
    return next(earlier, arrays[0] if len(arrays) == 1 else None)


def _effect(row: RowTotal) -> str:
    if row.fired is not None:
        return f"fired {row.fired:,} of {row.calls:,}"
    if row.changed is not None and row.changed < row.calls - row.errors:
        return f"changed {row.changed:,} of {row.calls:,}"
    return ""


def _runs(node: Node) -> str:
    """How often a statement ran, where that is not once for each call of its function."""
    row, said = node.row, []
    if node.runs > row.calls:
        said.append(f"×{node.runs / row.calls:,.1f}".removesuffix(".0"))
    if node.raised:
        said.append(f"raised in {node.raised:,}")
    elif row.calls < node.chances:
        said.append(f"ran in {row.calls:,} of {node.chances:,}")
    elif row.changed and row.changed < row.calls and not node.inside:
        said.append(f"changed {row.changed:,} of {row.calls:,}")
    return ", ".join(said)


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
