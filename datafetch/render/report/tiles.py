"""The report's grid of tiles: a row for each sample, and a column for each stage, op and statement."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from datafetch.analysis.lineage.traces import LoaderKey
from datafetch.records.entry import Entry, Line
from datafetch.records.selection import Selection
from datafetch.records.vocabulary import Vocabulary
from datafetch.render import words
from datafetch.render.calls import content_of
from datafetch.render.outline import Node, Outline, outermost_first
from datafetch.render.report import plots, views
from datafetch.render.report.outputs import Output, outputs_by_batch
from datafetch.render.report.views import SampleView
from datafetch.render.summaries import field_text
from datafetch.values.fields.roles import Kind
from datafetch.values.summary import Field
from datafetch.values.walk import Path

_MOST_FIELDS, _MOST_CALLS, _MOST_BATCHES = 8, 4, 2
_MOST_ALIGNED = 10
_LONGEST_PLACE = 20


class Detail(NamedTuple):
    """One field, as a tile shows it when it is opened."""

    name: str
    line: str
    view: SampleView | None
    histogram: plots.Plot | None


class Tile(NamedTuple):
    """What one stage, op or statement gave for one sample or batch."""

    name: str
    is_stage: bool = False
    view: SampleView | None = None
    facts: tuple[str, ...] = ()
    params: str = ""
    warning: str = ""
    absent: str = ""  # why there is no view
    details: tuple[Detail, ...] = ()
    more_fields: int = 0
    place: str = ""  # the file and line of a statement


class TileRow(NamedTuple):
    """The tiles of one sample or batch."""

    title: str
    source: str
    tiles: list[Tile]

    @property
    def is_wordy(self) -> bool:
        """Whether it shows text and no picture, and so needs wide tiles."""
        return any(
            tile.view and (tile.view.tokens or tile.view.text or tile.view.table) for tile in self.tiles
        ) and not any(tile.view and tile.view.image for tile in self.tiles)


class TileGrid(NamedTuple):
    """The rows of one loader, and what there was no room for."""

    samples: list[TileRow]
    batches: list[TileRow]
    left_out: str


_Outputs = dict[Node, list[Output]]  # those of one sample or batch


class GridBuilder:
    """Makes the tiles of one loader, within an allowance of bytes."""

    def __init__(
        self, allowance: int, most_samples: int, vocabularies: Sequence[Vocabulary], *, full: bool = False
    ) -> None:
        self._room, self._most_samples, self._vocabularies, self._full = allowance, most_samples, vocabularies, full
        self._undrawn = 0
        self._files: dict[str, str] = {}
        self._class_names: Mapping[Any, str] = {}

    def grid(
        self, selection: Selection, key: LoaderKey, outline: Outline, columns: list[Node], roles: Mapping[str, str]
    ) -> TileGrid:
        self._files = words.short_files(node.line.file for node in outermost_first(outline.nodes) if node.line)
        self._class_names = outline.class_names
        is_asked_for = self._full or any(name in ("index", "sample") for name, _ in selection.filters)

        def shows_something(outputs: list[Output]) -> bool:
            return is_asked_for or any(one.entry.slot in one.log.values or _warning(one.entry) for one in outputs)

        batches: list[TileRow] = []
        waiting: list[_Outputs] = []
        for outputs in outputs_by_batch(selection, key, outline, roles):
            by_sample: dict[int | None, _Outputs] = defaultdict(lambda: defaultdict(list))
            for node, output in outputs:
                by_sample[output.entry.sample][node].append(output)
            whole = by_sample.pop(None, {})
            steps = [one for node in columns for one in _first_and_last(whole.get(node, []), _most_tiles(node))]
            if (
                steps
                and shows_something(steps)
                and len(batches) < _MOST_BATCHES
                and (not batches or self._room > 500_000)
            ):
                batches.append(TileRow(f"batch {steps[0].log.origin.batch}", "", list(self._batch_tiles(steps))))
            samples = [by_sample[sample] for sample in sorted(by_sample, key=lambda sample: sample or 0)]
            samples = [one for one in samples if shows_something(_all(one))]
            waiting += sorted(samples, key=lambda one: not any(_warning(output.entry) for output in _all(one)))
            # The batches with values come first, and then the faulty ones.
            if len(waiting) >= self._most_samples or not (
                samples or any(one.log.values or one.log.faulty for _, one in outputs)
            ):
                break
        shown = waiting[: self._most_samples]
        repeats = set() if self._full else _repeats(columns, shown)
        columns = [node for node in columns if node not in repeats]
        widths = {node: min(_most_tiles(node), max((len(one[node]) for one in shown), default=0)) for node in columns}
        rows: list[TileRow] = []
        cost = 0
        for one in shown:
            if rows and self._room < cost:
                break
            before = self._room
            rows.append(self._row(one, widths))
            cost = before - self._room
        total = outline.total
        gaps = ((total.samples - len(rows), "sample"), (total.batches - len(batches) if batches else 0, "batch"))
        left_out = [
            words.count(amount, noun)
            for amount, noun in (*gaps, (self._undrawn, "picture"), (len(repeats), "repeated tile"))
            if amount > 0
        ]
        return TileGrid(rows, batches, ", ".join(left_out) if rows or batches else "")

    def _row(self, outputs: _Outputs, widths: dict[Node, int]) -> TileRow:
        first = _all(outputs)[0]
        log, sample = first.log, first.entry.sample or 0
        tiles = []
        # The same cells in every row line the columns up where a branch was not taken, unless rows wrap anyway.
        is_aligned = self._full or sum(widths.values()) <= _MOST_ALIGNED
        for node, width in widths.items():
            calls = _first_and_last(outputs[node], width)
            tiles += [self._tile(one, self._sample_views) for one in calls]
            name = node.line.text if node.line else node.row.op.name if node.row.op else node.row.stage
            absent = Tile(words.code(name), node.is_stage, absent="did not run", place=self._place(node.line))
            tiles += [absent] * (width - len(calls) if is_aligned else 0)
        title = f"#{log.indices[sample]}" if sample < len(log.indices) else f"sample {sample}"
        about = filter(None, (self._class_of(_all(outputs)), log.source_of(sample)))
        return TileRow(words.safe(title)[:80], words.safe(" · ".join(about)), tiles)

    def _class_of(self, outputs: list[Output]) -> str | None:
        """The name of a sample's class, if it has one label."""
        last = next((one for one in reversed(outputs) if not (one.entry.op or one.entry.statement)), None)
        labels = (
            [one for one in last.fields if last.kinds().get(one.path) is Kind.LABEL]
            if last and self._class_names
            else []
        )
        return self._class_names.get(labels[0].min) if len(labels) == 1 and labels[0].size == 1 else None

    def _place(self, line: Line | None) -> str:
        if line is None:
            return ""
        place = f"{self._files[line.file]}:{line.number}"
        return words.safe(place if len(place) <= _LONGEST_PLACE else "…" + place[1 - _LONGEST_PLACE :])

    def _batch_tiles(self, steps: list[Output]) -> Iterator[Tile]:
        before = None
        for one in steps:
            if before and one.entry.summary and _fingerprints(one.entry) == _fingerprints(before.entry):
                same = self._place(before.entry.line) if before.entry.statement else _name(before.entry)
                yield self._tile(one, None)._replace(absent=f"as {same}", details=())
            else:
                before = one
                yield self._tile(one, self._batch_views)

    def _sample_views(self, seen: Output, value: Any) -> dict[Path, SampleView]:
        parts = seen.parts(value)
        main = views.main_part(parts)
        chosen = sorted(parts, key=lambda part: part is not main)[:_MOST_FIELDS]
        return {
            part.path: view for part in chosen if (view := views.view_of(part, parts, seen.norms, self._vocabularies))
        }

    def _batch_views(self, seen: Output, value: Any) -> dict[Path, SampleView]:
        return views.batch_views(value, len(seen.log.indices), seen.kinds(), seen.norms, self._vocabularies)

    def _tile(self, seen: Output, draw: Callable[[Output, Any], dict[Path, SampleView]] | None) -> Tile:
        entry = seen.entry
        frozen = seen.log.values.get(entry.slot) if entry.slot is not None else None
        drawn: dict[Path, SampleView] = {}
        histograms: dict[Path, plots.Plot | None] = {}
        absent = "" if frozen or entry.error else words.safe(entry.note or "value not kept")
        if frozen and draw and self._room <= 0:
            absent, self._undrawn = "left out, for size", self._undrawn + 1
        elif frozen and draw:
            value = seen.named(frozen.thaw())
            try:
                drawn = draw(seen, value)
                histograms = {part.path: plots.histogram(part.numbers) for part in seen.parts(value)[:_MOST_FIELDS]}
            except Exception as error:
                absent = f"could not be drawn: {type(error).__name__}"
        fields, main = seen.fields, next(iter(drawn), None)
        shown = next((field for field in fields if field.path == main), fields[0] if fields else None)
        details = [
            Detail(
                words.safe(one.name),
                field_text(one).plain,
                None if one.path == main else drawn.get(one.path),
                histograms.get(one.path),
            )
            for one in (fields[:_MOST_FIELDS] if self._room > 0 else ())
        ]
        facts = (
            *(_facts(shown, len(fields) > 1 or bool(entry.statement and shown.path)) if shown else ()),
            words.duration(entry.duration) if entry.duration else "",
        )
        params = dict(entry.params or {})
        runs = f"ran {entry.statement.runs:,} times" if entry.statement and entry.statement.runs > 1 else ""
        fired = {True: "fired", False: "did not fire"}.get(params.pop("fired", None), "")
        tile = Tile(
            words.code(_name(entry)),
            entry.op is None and not entry.statement,
            None if main is None else drawn[main],
            tuple(filter(None, facts)),
            ", ".join(filter(None, (runs, fired, words.assignments(params))))[:200],
            _warning(entry),
            absent,
            tuple(details),
            len(fields) - len(details),
            self._place(entry.line if entry.statement else None),
        )
        # The markup around a token or a cell is about as long as its repr.
        self._room -= len(repr(tile)) + 600
        return tile


def _repeats(columns: list[Node], samples: list[_Outputs]) -> set[Node]:
    """The ops whose tile would repeat the one before it in every row."""
    ran, differs = set[Node](), set[Node]()
    for outputs in samples:
        before: set[object] = set()
        for node in columns:
            for one in outputs.get(node, ()):
                ran.add(node)
                contents = set(map(content_of, one.fields))
                is_known = any(field.fingerprint is not None for field in one.fields)
                if _warning(one.entry) or not (is_known and contents <= before):
                    differs.add(node)
                    before = contents
    return {node for node in ran - differs if node.row.op}


def _all(outputs: _Outputs) -> list[Output]:
    return [one for some in outputs.values() for one in some]


def _most_tiles(node: Node) -> int:
    """A statement in a loop shows its last value, as in the table."""
    return 1 if node.line else _MOST_CALLS


def _first_and_last(outputs: list[Output], most: int) -> list[Output]:
    return outputs if len(outputs) <= most else [*outputs[: most - 1], outputs[-1]]


def _name(entry: Entry) -> str:
    if entry.statement and entry.line:
        return entry.line.text
    if entry.op and isinstance(own_name := entry.op.settings.get("name"), str):
        return f"{own_name} ({entry.op.name})"
    return entry.op.name if entry.op else entry.stage


def _fingerprints(entry: Entry) -> object:
    known = any(field.fingerprint is not None for field in entry.fields)
    return [(field.path, field.type, field.shape, field.fingerprint) for field in entry.fields] if known else object()


def _facts(field: Field, named: bool) -> tuple[str, ...]:
    shape = words.shape(field.shape) if field.shape is not None else ""
    name = f"{field.name}:" if named else ""
    return words.safe(" ".join(filter(None, (name, shape, field.dtype or field.type)))), words.span(
        field.min, field.max
    )


def _warning(entry: Entry) -> str:
    nan, inf = sum(field.nan or 0 for field in entry.fields), sum(field.inf or 0 for field in entry.fields)
    return words.safe(entry.error)[:300] if entry.error else words.anomalies(nan, inf)
