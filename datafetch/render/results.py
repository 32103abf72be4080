"""Findings, profiles and differences as blocks, which the terminal and the page each lay out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from datafetch.analysis.checks.base import short
from datafetch.analysis.diff import Diff
from datafetch.analysis.findings import Finding, Findings
from datafetch.analysis.profile import Profile
from datafetch.render import words
from datafetch.render.terminal import encodable

_MOST_ROWS = 12
_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "blue", "dim": "dim", "bold": "bold", "": ""}


class Grid(NamedTuple):
    """A table whose last column is prose. Each row's first cell may have a tone."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    numeric: tuple[int, ...] = ()


class Sentence(NamedTuple):
    text: str
    tone: str = ""


class Section(NamedTuple):
    title: str
    blocks: list[Grid | Sentence]


def section_of(result: Any) -> Section:
    if isinstance(result, Finding):
        return Section("Finding", [_findings([result])])
    if isinstance(result, Profile):
        return Section("Profile", list(_profiled(result)))
    if isinstance(result, Diff):
        return Section("Differences", list(_compared(result)))
    return Section("Findings", list(_checked(result)))


def _findings(findings: list[Finding]) -> Grid:
    return Grid((), [(one.severity, one.code, one.split or "", one.message) for one in findings])


def _checked(findings: Findings) -> Iterator[Grid | Sentence]:
    yield _findings(findings) if findings else Sentence("No findings.", "bold")
    yield from (Sentence(note, "warning") for note in findings.notes)
    by_reason = defaultdict(list)
    for code, reason in findings.skipped.items():
        by_reason[reason].append(code)
    if by_reason:
        lacking = "; ".join(f"{', '.join(codes)} ({reason})" for reason, codes in by_reason.items())
        yield Sentence(f"Not checked: {lacking}.", "dim")


def _profiled(profile: Profile) -> Iterator[Grid | Sentence]:
    yield Sentence(profile.verdict, "bold")
    splits, rows = {row.split for row in profile.ops}, list[tuple[str, ...]]()
    for row in profile.ops[:_MOST_ROWS]:
        slowest = ", ".join(f"#{index} {short(source)}".strip() for index, source, _ in row.slowest[:1])
        name = f"{row.split}: {row.op}" if len(splits) > 1 else row.op
        rows.append((name, f"{row.share:.0%}", words.duration(row.median), words.duration(row.p95), slowest))
    if rows:
        yield Grid(("self time", "share", "median", "95%", "slowest"), rows, (1, 2, 3))
    if rest := profile.ops[_MOST_ROWS:]:
        yield Sentence(f"{words.count(len(rest), 'more row')}: {sum(row.share for row in rest):.0%}.", "dim")
    if profile.startup:
        steps = ", ".join(f"{name} {words.duration(seconds)}" for name, seconds in profile.startup.items())
        yield Sentence(f"Start-up, not in the rows: {steps}.", "dim")
    if rows:
        yield Sentence(f"datafetch's own work, not in the rows: {words.duration(profile.overhead)} in all.", "dim")
    yield from (Sentence(note, "dim") for note in profile.notes)


def _compared(diff: Diff) -> Iterator[Grid | Sentence]:
    if diff.first:
        yield Sentence(f"First difference: {diff.first.op or diff.first.stage}.", "bold")
        yield Grid((), [(one.kind, one.split, one.message) for one in diff.differences])
    else:
        yield Sentence("No differences.", "bold")
    yield from (Sentence(note, "dim") for note in diff.notes)


def renderable(result: Any) -> _Blocks:
    return _Blocks(section_of(result))


class _Blocks:
    def __init__(self, section: Section) -> None:
        self._section = section

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        def text(content: str, tone: str = "") -> Text:
            return encodable(Text(words.safe(content), _STYLES.get(tone, "")), options.encoding)

        for block in self._section.blocks:
            if isinstance(block, Sentence):
                yield text(block.text, block.tone)
                continue
            lead = sum(max(len(row[at]) for row in block.rows) + 2 for at in range(len(block.rows[0]) - 1))
            if not block.header and options.max_width - lead < 50:
                for *cells, prose in block.rows:
                    yield Text("  ").join([text(cells[0], cells[0]), *map(text, cells[1:])])
                    yield Padding(text(prose), (0, 0, 0, 4), expand=False)
                continue
            table = Table(box=None, show_header=bool(block.header), pad_edge=False, header_style="dim")
            for at in range(len(block.rows[0])):
                title = block.header[at] if block.header else ""
                is_fixed = at in block.numeric or (not block.header and at < len(block.rows[0]) - 1)
                table.add_column(
                    title, justify="right" if at in block.numeric else "left", overflow="fold", no_wrap=is_fixed
                )
            for first, *cells in block.rows:
                table.add_row(text(first, "" if block.header else first), *map(text, cells))
            yield table
