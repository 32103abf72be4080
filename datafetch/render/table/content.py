"""The content of a stage table, for the terminal and the page to lay out."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from datafetch.analysis.lineage.traces import LoaderKey
from datafetch.records.stages import COLLATE, LOAD, PER_SAMPLE
from datafetch.records.totals import FieldTotal, RowTotal
from datafetch.render import words
from datafetch.render.outline import Node, Outline, outermost_first, shown_path
from datafetch.render.table import folds
from datafetch.render.table.field_lines import (
    COLUMNS,
    FEW_FIELDS,
    FieldLine,
    Fields,
    groups_of,
    is_array,
    is_spoilt,
    line_of,
)
from datafetch.render.table.field_notes import class_counts, kinds_of, named_columns
from datafetch.values.walk import Path, name_of

# The rows of steps that a screen has room for. Containers are closed only past a quarter more.
_SCREEN, _FEWEST_ROWS, _TALLER = 40, 16, 1.25
_MAJOR = ("type", "shape", "dtype", "min..max")
_UNCHANGED = "field", "that did not change"


class StepCells(NamedTuple):
    """One stage, op or statement, as the texts of its rows."""

    name: str
    is_stage: bool
    indent: int
    time: str
    effect: str
    settings: str
    lines: list[FieldLine]
    error: str
    notes: list[str]
    place: str = ""  # the file and line of a statement


class Sheet(NamedTuple):
    """The stage table of one loader."""

    title: str
    about: str
    steps: list[StepCells]
    folded: str  # says what is not shown
    with_values: list[Node]  # the steps that show an output, in the order in which they made it

    @property
    def columns(self) -> list[str]:
        """The columns to show. The device is left out where everything is on the CPU."""
        devices = {line.cells["device"] for step in self.steps for line in step.lines}
        return [column for column in COLUMNS if column != "device" or devices - {"", "cpu"}]


def sheets(outlines: Mapping[LoaderKey, Outline], *, full: bool = False, share_a_screen: bool = False) -> list[Sheet]:
    """A sheet for each loader. Each is folded to fit a screen, or its share of one. With `full`, nothing is folded."""
    rows = _SCREEN
    if share_a_screen and sum(_height(_StepMaker(one, full).fitted(rows)[0]) for one in outlines.values()) > rows:
        rows = max(rows // len(outlines), _FEWEST_ROWS)
    loaders = Counter(split for split, _ in outlines)
    found: list[Sheet] = []
    for (split, loader), outline in outlines.items():
        which = (
            "" if loaders[split] == 1 and not loader else ", all loaders" if loader is None else f", loader {loader}"
        )
        amounts = (outline.total.batches, "batch"), (outline.total.samples, "sample")
        about = ", ".join(words.count(amount, noun) for amount, noun in amounts if amount)
        if 0 < outline.samples < outline.total.samples:
            about += f" (lines of {outline.samples:,})"
        earlier = {_look(step): sheet.title for sheet in found[::-1] for step in sheet.steps} if rows < _SCREEN else {}
        found.append(Sheet(split + which, about, *_StepMaker(outline, full, earlier).fitted(rows)))
    return found


class _StepMaker:
    """Turns the nodes of one outline into steps, and counts what it folds."""

    def __init__(self, outline: Outline, full: bool, earlier: Mapping[object, str] | None = None) -> None:
        self._earlier = {} if full else earlier or {}  # the steps that other sheets show, with the title of the first
        self._outline, self._full, self._nodes = outline, full, list(outermost_first(outline.nodes))
        ops = {
            node.key: node.row for node in self._nodes if node.row.op and (full or not folds.is_private_helper(node))
        }
        self._names = Counter(row.op.name for row in ops.values() if row.op)
        self._roots = {(row.stage, row.op.place.partition(".")[0]) for row in ops.values() if row.op and not row.depth}
        self._files = words.short_files(node.line.file for node in self._nodes if node.line)
        self._noted: dict[str, str] = {}  # the stage at which each note on a field stands
        self._closed: set[Node] = set()
        self._is_tight = False  # whether even an op's one unchanged field is folded
        self._minor: Callable[[StepCells], bool] = lambda step: False  # which steps are folded unless they are major
        self._restart()

    def _restart(self) -> None:
        self._stages: list[RowTotal] = []
        self._with_values: list[Node] = []
        self._folded = Counter[tuple[str, str]]()  # by a noun and what is said of it

    def fitted(self, rows: int) -> tuple[list[StepCells], str, list[Node]]:
        """The steps, a sentence on what was folded, and the nodes whose output is shown."""

        def is_over(limit: float) -> bool:
            return not self._full and _height(self._all_steps()) > limit

        self._is_tight |= is_over(rows)
        # Minor statements go first, and then the minor ops inside others. Only then are major steps closed up.
        for minor in (lambda step: bool(step.place), lambda step: bool(step.place) or step.indent > 1):
            if is_over(rows):
                self._minor = minor
        for node in folds.closing_order(self._outline.nodes):
            if not is_over(rows * _TALLER if folds.has_ops(node) else rows):
                break
            self._closed.add(node)
        if is_over(rows * _TALLER * _TALLER):
            self._minor = lambda step: True
        steps = self._all_steps()
        folded = [
            f"{words.count(amount, noun)} {about}".strip() for (noun, about), amount in self._folded.items() if amount
        ]
        return steps, f"Folded: {'; '.join(folded)}." if folded else "", self._with_values

    def _all_steps(self) -> list[StepCells]:
        self._restart()
        steps = list(self._steps(self._outline.nodes, 0))
        kept = [step for step in steps if _is_major(step) or not self._minor(step)]
        self._folded["step", "that changed no shape, dtype or range"] += len(steps) - len(kept)
        last = next((step for step in reversed(kept) if step.is_stage and step.lines), None)
        repeats = [step for step in kept if step is not last and _look(step) in self._earlier and not _is_faulty(step)]
        self._folded.update(("step", f"as in {self._earlier[_look(step)]}") for step in repeats)
        return [step for step in kept if not any(step is one for one in repeats)]

    def _steps(self, nodes: list[Node], indent: int) -> Iterator[StepCells]:
        for node in nodes:
            if not self._full and node.is_quiet:
                self._folded["statement", "that changed no array, image or text"] += folds.size([node])
                continue
            if not self._full and folds.is_private_helper(node):
                self._folded["private helper", ""] += 1
                continue
            step = self._statement(node) if node.line else self._stage_or_op(node, nodes)
            step = step._replace(indent=max(indent, 1) if node.row.op else indent)
            if node in self._closed:
                self._folded["step", "inside others"] += (inside := folds.size(node.inside))
                yield step._replace(effect=", ".join(filter(None, (step.effect, f"{inside:,} inside"))))
            else:
                yield step
                yield from self._steps(node.inside, step.indent + 1)
            if not node.line or step.lines:
                self._with_values.append(node)

    def _stage_or_op(self, node: Node, siblings: list[Node]) -> StepCells:
        row, effect = node.row, _effect(node.row)
        if row.op:
            is_one = len(row.given) == len(row.fields) == 1  # an op may rename its one field
            lines = self._lines(
                row.fields, dict(zip(row.fields, row.given.values(), strict=True)) if is_one else row.given
            )
            lines = self._kept(lines, lambda line, _: bool(line.changed), 0 if self._is_tight else 2)
            name, own_name = row.op.name, row.op.settings.get("name")
            if self._is_ambiguous(row, siblings):
                is_named = isinstance(own_name, str) and not self._full
                name = f"{name} ({own_name})" if is_named else row.op.label
        else:
            name, (effect, lines) = row.stage, self._stage(row)
        error = f"raised in {row.errors:,} of {row.calls:,}: {words.safe(row.first_error)}" if row.errors else ""
        time = words.duration(row.duration / row.calls) if row.duration else ""
        settings = words.assignments(row.op.settings) if row.op else ""
        notes = list(map(words.safe, row.notes))
        shown = [line for line, _ in lines]
        return StepCells(words.safe(name), row.op is None, 0, time, effect, settings, shown, error, notes)

    def _is_ambiguous(self, row: RowTotal, siblings: list[Node]) -> bool:
        """Whether an op needs its place. Inside a container, only those beside it can be mistaken for it."""
        assert row.op is not None
        if row.depth and not self._full:
            return sum(other.row.op is not None and other.row.op.name == row.op.name for other in siblings) > 1
        return self._names[row.op.name] > 1 or sum(stage == row.stage for stage, _ in self._roots) > 1

    def _stage(self, row: RowTotal) -> tuple[str, list[tuple[FieldLine, FieldTotal]]]:
        before = self._stages[-1] if self._stages else RowTotal("", None, 0)
        earlier = {_keys(path) for stage in self._stages for path in stage.fields}
        self._stages.append(row)
        collator = words.safe(self._outline.collator) if row.stage == COLLATE else ""
        has_steps = any(other.row.stage == row.stage for other in self._nodes if other.row.op or other.made)
        if row.fields and not has_steps and _are_alike(row.fields, before.fields):
            return ", ".join(filter(None, (collator, f"as {before.stage}"))), []
        new = {id(field) for path, field in row.fields.items() if _keys(path) not in earlier}

        def says_something(line: FieldLine, field: FieldTotal) -> bool:
            if is_array(field):
                return True
            is_constant = "None" in field.types or (field.min is not None and field.min == field.max)
            return not is_constant and (not earlier or id(field) in new or bool(line.changed & {"min..max", "mean"}))

        lines = self._with_notes(row, self._lines(row.fields, before.fields))
        return collator, self._kept(lines, says_something, FEW_FIELDS)

    def _with_notes(
        self, row: RowTotal, lines: list[tuple[FieldLine, FieldTotal]]
    ) -> list[tuple[FieldLine, FieldTotal]]:
        """Give a stage's labels their class counts in the place of a mean and spread, and its rows their columns."""
        outline, is_batch = self._outline, row.stage not in (LOAD, PER_SAMPLE)
        kinds = kinds_of(row.fields, outline.roles, is_batch=is_batch)
        labels = class_counts(row.fields, kinds, outline.class_names)
        notes = labels | named_columns(row.fields, kinds, outline.columns, is_batch=is_batch)
        paths, found = {id(field): path for path, field in row.fields.items()}, []
        for line, field in lines:
            # A line that merges several fields has no path.
            path = paths.get(id(field), ("...",))
            note = words.safe(notes.get(path, ""))
            is_new = note and self._noted.setdefault(note, row.stage) == row.stage
            cells = line.cells | ({"mean": "", "std": ""} if path in labels else {})
            found.append((line._replace(cells=cells, notes=[*line.notes, note] if is_new else line.notes), field))
        return found

    def _statement(self, node: Node) -> StepCells:
        assert node.line is not None
        row = node.row
        shown = node.changed if node in self._closed else node.made if node.shows_fields else set()
        fields = {path: field for path, field in row.fields.items() if self._full or shown_path(path) in shown}
        inputs = {path: field for path in fields if (field := _input_of(path, row.given))}
        lines = [line for line, _ in self._lines(fields, inputs)]
        place = words.safe(f"{self._files[node.line.file]}:{node.line.number}")
        time, notes = words.duration(row.duration / row.calls), list(map(words.safe, row.notes))
        return StepCells(words.code(node.line.text), False, 0, time, _runs(node), "", lines, "", notes[:1], place)

    def _lines(self, fields: Fields, before: Fields) -> list[tuple[FieldLine, FieldTotal]]:
        groups = groups_of(fields, full=self._full)
        self._folded["field", "merged with like ones"] += len(fields) - len(groups)
        totals = ((group, group.total(fields)) for group in groups)
        return [(line_of(group.name, total, group.total(before)), total) for group, total in totals if total]

    def _kept(
        self, lines: list[tuple[FieldLine, FieldTotal]], matters: Callable[[FieldLine, FieldTotal], bool], few: int
    ) -> list[tuple[FieldLine, FieldTotal]]:
        """Of more than a `few` lines, those that matter."""
        if self._full or len(lines) <= few:
            return lines
        kept = [(line, field) for line, field in lines if is_spoilt(field) or matters(line, field)]
        self._folded[_UNCHANGED] += len(lines) - len(kept)
        return kept


def _are_alike(fields: Fields, before: Fields) -> bool:
    lines = (line_of("", field, before.get(path)) for path, field in fields.items())
    return len(fields) == len(before) and not any(line.changed for line in lines)


def _is_faulty(step: StepCells) -> bool:
    is_spoilt = any(line.cells["NaN, inf"] not in ("", "0") for line in step.lines)
    return bool(is_spoilt or step.error or step.notes or "raised" in step.effect)


def _is_major(step: StepCells) -> bool:
    """Whether it is a stage, went wrong, or changed a shape, a dtype or a range."""
    return step.is_stage or _is_faulty(step) or any(line.changed.intersection(_MAJOR) for line in step.lines)


def _look(step: StepCells) -> object:
    """Equal for the steps of two loaders that have the same settings, and gave the same shapes, dtypes and ranges."""
    return step.name, step.settings, *((line.name, *map(line.cells.get, _MAJOR)) for line in step.lines)


def _height(steps: list[StepCells]) -> int:
    return sum(1 + len(step.lines) for step in steps)


def _keys(path: Path) -> tuple[str | int, ...]:
    """What a field is called, wherever collation has put it."""
    return tuple(key for key in path if isinstance(key, str) and key != "*") or path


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
