"""The report's grid of tiles: a row for each sample, and a column for each stage and op."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace, batches_of
from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.records.selection import Records
from datafetch.records.totals import LoaderTotal
from datafetch.render import plots, views, words
from datafetch.render.normalisations import Normalisations, Norms
from datafetch.render.parts import Part, parts_of
from datafetch.render.summaries import field_text
from datafetch.render.views import View
from datafetch.values.roles import Kind
from datafetch.values.summary import Field
from datafetch.values.walk import Path, leaves

_MOST_FIELDS, _MOST_CALLS, _MOST_BATCHES = 8, 4, 2


class Detail(NamedTuple):
    """One field, as a tile shows it when it is opened."""

    name: str
    line: str
    view: View | None
    histogram: plots.Plot | None


class Tile(NamedTuple):
    """What one stage or op gave for one sample or batch."""

    name: str
    is_stage: bool = False
    view: View | None = None
    facts: tuple[str, ...] = ()
    params: str = ""
    warning: str = ""
    absent: str = ""  # why there is no view
    details: tuple[Detail, ...] = ()
    more_fields: int = 0


class Row(NamedTuple):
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

    samples: list[Row]
    batches: list[Row]
    left_out: str


class _Seen(NamedTuple):
    """An entry, with what is needed to draw its value."""

    log: BatchLog
    entry: Entry
    norms: dict[Path, Norms]
    trace: SampleTrace
    position: int  # of the entry in its trace

    def parts(self, value: Any) -> list[Part]:
        kinds = self.trace.kinds_at(self.position)
        return parts_of((path, leaf, kinds.get(path, Kind.OTHER)) for path, leaf in leaves(value))


class GridBuilder:
    """Makes the tiles of one loader, within an allowance of bytes."""

    def __init__(self, allowance: int, most_samples: int, tokenizer: Any) -> None:
        self._room, self._most_samples, self._tokenizer = allowance, most_samples, tokenizer
        self._undrawn = 0

    def grid(self, records: Records, key: LoaderKey, total: LoaderTotal, roles: Mapping[str, str]) -> TileGrid:
        batches: list[Row] = []
        waiting: list[list[_Seen]] = []
        for seen in _batches(records, key, roles):
            whole = [one for one in seen if one.entry.sample is None]
            if whole and len(batches) < _MOST_BATCHES and (not batches or self._room > 500_000):
                batches.append(Row(f"batch {seen[0].log.origin.batch}", "", list(self._batch_tiles(whole))))
            by_sample = sorted(
                (one for one in seen if one.entry.sample is not None), key=lambda one: one.entry.sample or 0
            )
            samples = [list(steps) for _, steps in groupby(by_sample, lambda one: one.entry.sample)]
            waiting += sorted(samples, key=lambda steps: not any(_warning(one.entry) for one in steps))
            if len(waiting) >= self._most_samples:
                break
        rows: list[Row] = []
        cost = 0
        for steps in waiting[: self._most_samples]:
            if rows and self._room < cost:
                break
            before = self._room
            rows.append(self._row(steps, total, waiting[: self._most_samples]))
            cost = before - self._room
        gaps = ((total.samples - len(rows), "sample"), (total.batches - len(batches) if batches else 0, "batch"))
        left_out = [words.count(amount, noun) for amount, noun in (*gaps, (self._undrawn, "picture")) if amount > 0]
        return TileGrid(rows, batches, ", ".join(left_out))

    def _row(self, steps: list[_Seen], total: LoaderTotal, shown: list[list[_Seen]]) -> Row:
        log, sample = steps[0].log, steps[0].entry.sample or 0
        tiles = []
        for column in total.rows:
            key = (column.stage, column.op.label if column.op else None)
            # The same cells in every row, so that columns line up even where a branch was not taken.
            width = min(_MOST_CALLS, max(sum(_key(one.entry) == key for one in other) for other in shown))
            calls = [one for one in steps if _key(one.entry) == key][:width]
            tiles += [self._tile(one, self._sample_views) for one in calls]
            name = words.safe(column.op.name if column.op else column.stage)
            tiles += [Tile(name, column.op is None, absent="did not run")] * (width - len(calls))
        title = f"#{log.indices[sample]}" if sample < len(log.indices) else f"sample {sample}"
        source = log.source_of(sample)
        return Row(words.safe(title)[:80], words.safe(source or ""), tiles)

    def _batch_tiles(self, steps: list[_Seen]) -> Iterator[Tile]:
        before = None
        for one in steps:
            if before and one.entry.summary and _fingerprints(one.entry) == _fingerprints(before.entry):
                yield self._tile(one, None)._replace(absent=f"as {_name(before.entry)}", details=())
            else:
                before = one
                yield self._tile(one, self._batch_views)

    def _sample_views(self, seen: _Seen, value: Any) -> dict[Path, View]:
        parts = seen.parts(value)
        main = views.main_part(parts)
        chosen = sorted(parts, key=lambda part: part is not main)[:_MOST_FIELDS]
        return {part.path: view for part in chosen if (view := views.view_of(part, parts, seen.norms, self._tokenizer))}

    def _batch_views(self, seen: _Seen, value: Any) -> dict[Path, View]:
        return views.batch_views(
            value, len(seen.log.indices), seen.trace.kinds_at(seen.position), seen.norms, self._tokenizer
        )

    def _tile(self, seen: _Seen, draw: Callable[[_Seen, Any], dict[Path, View]] | None) -> Tile:
        entry = seen.entry
        frozen = seen.log.values.get(entry.slot) if entry.slot is not None else None
        drawn: dict[Path, View] = {}
        histograms: dict[Path, plots.Plot | None] = {}
        absent = "" if frozen or entry.error else words.safe(entry.note or "value not kept")
        if frozen and draw and self._room <= 0:
            absent, self._undrawn = "left out, for size", self._undrawn + 1
        elif frozen and draw:
            value = frozen.thaw()
            try:
                drawn = draw(seen, value)
                histograms = {part.path: plots.histogram(part.numbers) for part in seen.parts(value)[:_MOST_FIELDS]}
            except Exception as error:
                absent = f"could not be drawn: {type(error).__name__}"
        fields, main = entry.summary.fields if entry.summary else (), next(iter(drawn), None)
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
            *(_facts(shown, len(fields) > 1) if shown else ()),
            words.duration(entry.duration) if entry.duration else "",
        )
        params = dict(entry.params or {})
        fired = {True: "fired", False: "did not fire"}.get(params.pop("fired", None), "")
        tile = Tile(
            words.safe(_name(entry)),
            entry.op is None,
            None if main is None else drawn[main],
            tuple(filter(None, facts)),
            ", ".join(filter(None, (fired, words.assignments(params))))[:200],
            _warning(entry),
            absent,
            tuple(details),
            len(fields) - len(details),
        )
        # The markup around a token or a cell is about as long as its repr.
        self._room -= len(repr(tile)) + 600
        return tile


def _batches(records: Records, key: LoaderKey, roles: Mapping[str, str]) -> Iterator[list[_Seen]]:
    """The selected entries of each batch. Batches with values come first, and among those the faulty ones."""
    groups = [group for group in batches_of(records) if group[0][0].origin[:2] == key]
    for group in sorted(groups, key=lambda group: (not group[0][0].values, not any(log.faulty for log, _ in group))):
        # The entries that were not selected still tell what a field is and what it has been through.
        batch = BatchTrace([(log, range(log.size)) for log, _ in group], roles)
        traces, reached = {trace.sample: trace for trace in batch.traces}, Counter[int | None]()
        normalisations, seen = Normalisations(), []
        for log, positions in group:
            visited = []
            for entry in log.entries:
                visited.append(
                    _Seen(log, entry, normalisations.visit(entry), traces[entry.sample], reached[entry.sample])
                )
                reached[entry.sample] += 1
            seen += [visited[position] for position in positions]
        yield seen


def _key(entry: Entry) -> tuple[str, str | None]:
    return entry.stage, entry.op.label if entry.op else None


def _name(entry: Entry) -> str:
    return entry.op.name if entry.op else entry.stage


def _fingerprints(entry: Entry) -> object:
    fields = entry.summary.fields if entry.summary else ()
    known = any(field.fingerprint is not None for field in fields)
    return [(field.path, field.shape, field.fingerprint) for field in fields] if known else object()


def _facts(field: Field, named: bool) -> tuple[str, ...]:
    shape = words.shape(field.shape) if field.shape is not None else ""
    name = f"{field.name}:" if named else ""
    return words.safe(" ".join(filter(None, (name, shape, field.dtype or field.type)))), words.span(
        field.min, field.max
    )


def _warning(entry: Entry) -> str:
    fields = entry.summary.fields if entry.summary else ()
    nan, inf = sum(field.nan or 0 for field in fields), sum(field.inf or 0 for field in fields)
    return words.safe(entry.error)[:300] if entry.error else words.anomalies(nan, inf)
