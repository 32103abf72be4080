"""Plot a run's loss and wait against its steps, with the findings marked: in a terminal, and as SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from datafetch.analysis.checks.findings import Finding
from datafetch.analysis.profile.timeline import Timeline, timeline_of
from datafetch.records.selection import Selection
from datafetch.render import words
from datafetch.render.journal import StepBatches

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_LABEL, _RANGE, _MOST_COLUMNS = 6, 22, 100  # characters
_WIDTH, _HEIGHT = 800, 80  # of an SVG plot's box
_MOST_MARKS, _MOST_TICKS, _MOST_LINES = 12, 10, 260
_AXES = {"loss": "loss of a batch", "wait": "wait for a batch"}
# Values that span more than this factor are drawn on a logarithmic scale, so that one spike does not flatten the rest.
_WIDEST_LINEAR = 20


class PlotMark(NamedTuple):
    step: int
    code: str


def _marks(selection: Selection, findings: Iterable[Finding], timeline: Timeline) -> list[PlotMark]:
    """The first step of each alarm, and then the later spikes, which have no finding of their own."""
    marks = [PlotMark(one.step, one.code) for one in findings if one.step is not None and one.severity != "info"]
    if any(mark.code == "loss-spike" for mark in marks):
        marks += [PlotMark(spike.step, "loss-spike") for spike in selection.spikes() if spike.step is not None]
    return sorted([one for one in dict.fromkeys(marks) if timeline.first <= one.step <= timeline.last][:_MOST_MARKS])


def _scale(low: float, high: float) -> tuple[Callable[[np.ndarray], np.ndarray], bool]:
    """A function from values to heights between 0 and 1, and whether it is logarithmic."""
    if low > 0 and high > _WIDEST_LINEAR * low:
        return lambda values: (np.log(values) - np.log(low)) / (np.log(high) - np.log(low)), True
    return lambda values: (values / 2 - low / 2) / ((high / 2 - low / 2) or 1.0), False


class _Series(NamedTuple):
    name: str
    lower: np.ndarray  # heights, between 0 and 1
    upper: np.ndarray
    span: str
    is_bad: np.ndarray
    ticks: tuple[str, ...] = ()  # the values at the bottom, in the middle and at the top


def _series(timeline: Timeline) -> list[_Series]:
    found = []
    for name, lower, upper, text, is_bad in (
        ("loss", timeline.lowest_loss, timeline.highest_loss, words.number, timeline.has_bad_loss),
        ("wait", timeline.mean_wait, timeline.longest_wait, words.duration, np.zeros(len(timeline.mean_wait), bool)),
    ):
        # The wait of a loop with no loader is not known.
        if not np.isnan(upper).all() and (name == "loss" or np.nanmax(upper) > 0):
            low, high = float(np.nanmin(lower)), float(np.nanmax(upper))
            height, is_log = _scale(low, high)
            span = f"{text(low)}..{text(high)}{', log' if is_log else ''}"
            middle = math.sqrt(low) * math.sqrt(high) if is_log else low / 2 + high / 2
            ticks = tuple(map(text, (low, middle, high) if high > low else (low,)))
            found.append(_Series(name, height(lower), height(upper), span, is_bad, ticks))
        elif is_bad.any():
            found.append(_Series(name, lower, upper, "not finite", is_bad))
    return found


class TimelineText:
    """The plot for a terminal: a bar for each column's highest value. It prints nothing without a journal."""

    def __init__(self, selection: Selection, findings: Iterable[Finding]) -> None:
        self._selection, self._findings = selection, findings

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = max(10, min(_MOST_COLUMNS, options.max_width - _LABEL - _RANGE - 2))
        if (timeline := timeline_of(self._selection.steps, width)) is None:
            return
        is_unicode = options.encoding.startswith("utf")
        bars = _BARS if is_unicode else _ASCII_BARS
        yield Text(f"Steps {timeline.first} to {timeline.last}, with the highest value of each column:", "bold")
        for series in _series(timeline):
            line = Text(series.name.ljust(_LABEL))
            for height, is_bad in zip(series.upper, series.is_bad, strict=True):
                bar = " " if np.isnan(height) else bars[round(float(np.clip(height, 0, 1)) * (len(bars) - 1))]
                line.append(*(("!", "bold red") if is_bad else (bar, "")))
            yield line.append(f"  {series.span if is_unicode else series.span.replace('µ', 'u')}", "dim")
        if marks := _marks(self._selection, self._findings, timeline):
            columns = {timeline.column_of(mark.step) for mark in marks}
            yield Text(
                " " * _LABEL + "".join("^" if at in columns else " " for at in range(int(max(columns)) + 1)), "red"
            )
            yield Text(f"^ {words.safe(', '.join(f'{mark.code} at step {mark.step}' for mark in marks))}")


class Chart(NamedTuple):
    """One series as SVG path data, in a box of 800 × 80."""

    name: str
    span: str
    line: str
    bad: str
    ticks: list[tuple[float, str]]  # of the vertical axis, each with its place


class TimelineCharts(NamedTuple):
    first: int
    last: int
    charts: list[Chart]
    ticks: list[tuple[float, int]]  # these two have each step with its place on the axis
    marks: list[tuple[float, PlotMark]]
    samples: dict[int, list[str]]  # by marked step, a line for each batch and for each of its first samples


def timeline_charts(selection: Selection, findings: Iterable[Finding]) -> TimelineCharts | None:
    if (timeline := timeline_of(selection.steps, _WIDTH // 2)) is None:
        return None
    columns = len(timeline.mean_wait)
    places, charts = np.round((np.arange(columns) + 0.5) * _WIDTH / columns, 1), []
    for series in _series(timeline):
        points = [
            f"{place:g} {_HEIGHT - 2 - height * (_HEIGHT - 4):.1f}"
            for place, *heights in zip(places, series.lower, series.upper, strict=True)
            for height in dict.fromkeys(heights)
            if not np.isnan(height)
        ]
        bad = "".join(f"M{place:g} 0V{_HEIGHT}" for place in places[series.is_bad])
        ticks = [(_HEIGHT - 2 - at * (_HEIGHT - 4) / 2, text) for at, text in enumerate(series.ticks)]
        charts.append(Chart(_AXES[series.name], series.span, "M" + "L".join(points) if points else "", bad, ticks))
    marks = [(float(places[timeline.column_of(one.step)]), one) for one in _marks(selection, findings, timeline)]
    apart = min(
        size
        for power in range(20)
        for digit in (1, 2, 5)
        if (size := digit * 10**power) * _MOST_TICKS > timeline.last - timeline.first
    )
    steps = range(-(-timeline.first // apart) * apart, timeline.last + 1, apart)
    samples = {one.step: _samples_of(selection, one.step) for _, one in marks}
    on_axis = [(float(places[timeline.column_of(step)]), step) for step in steps]
    return TimelineCharts(timeline.first, timeline.last, charts, on_axis, marks, samples)


def _samples_of(selection: Selection, step: int) -> list[str]:
    steps = Selection(selection.store, (*selection.filters, ("step", step))).steps
    lines = [line for title, some in StepBatches(steps).texts() for line in (title, *some)]
    more = f"… and {len(lines) - _MOST_LINES:,} more lines, which datafetch show --step {step} prints"
    return lines if len(lines) <= _MOST_LINES else [*lines[:_MOST_LINES], more]
