"""Findings, profiles and differences as blocks, which the terminal and the page each lay out."""

from __future__ import annotations

import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from datafetch.analysis.checks.findings import Finding, Findings
from datafetch.analysis.checks.wording import first_few, sample_name
from datafetch.analysis.diff.diff import Diff
from datafetch.analysis.profile.profile import Profile
from datafetch.analysis.profile.tuning import Tuning
from datafetch.render import words
from datafetch.render.flags import spelt
from datafetch.render.terminal import encodable

_MOST_ROWS, _MOST_LINES = 12, 8
_LEAST_SHARE = 0.01
_LEAST_CODE, _LEAST_PROSE = 20, 50
_MOST_LINES_OF_CODE = 6
_MOST_FIELDS_OF_A_ROLE, _MOST_HINTS = 6, 3
_COMMAND = re.compile(r": ((?:torchrun .*)?datafetch (?:run --)?replay .*)")
_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "blue", "dim": "dim", "bold": "bold", "": ""}


class Grid(NamedTuple):
    """A table whose last column is prose. Each row's first cell may have a tone."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    numeric: tuple[int, ...] = ()
    ends_in_code: bool = False  # which is cut short, and not wrapped
    # For each row, the place and the text of a statement to show below it.
    code: tuple[tuple[str, str] | None, ...] = ()
    # For each row, what a page plots beside it: a bar, with a range about its end. All three run from 0 to 1.
    bars: tuple[tuple[float, float, float] | None, ...] = ()


class Sentence(NamedTuple):
    """A paragraph. Its tone is a severity, "bold" or "dim"."""

    text: str
    tone: str = ""


class Section(NamedTuple):
    title: str
    blocks: list[Grid | Sentence]


def section_of(result: Any) -> Section:
    """The blocks of a finding, a list of findings, a profile, a tuning or a diff."""
    if isinstance(result, Section):
        return result
    if isinstance(result, Finding):
        return Section("Finding", [_findings([result])])
    if isinstance(result, Profile):
        return Section("Profile", list(_profiled(result)))
    if isinstance(result, Tuning):
        return Section("Tuning", list(_tuned(result)))
    if isinstance(result, Diff):
        return Section("Differences", list(_compared(result)))
    return Section("Findings", list(_checked(result)))


def _findings(findings: list[Finding]) -> Grid:
    code = tuple((one.line, one.line_text or "") if one.line else None for one in findings)
    return Grid((), [(one.severity, one.code, one.split or "", one.message) for one in findings], code=code)


def in_full(findings: Findings) -> Blocks:
    """The findings, with the reason of each check that did not run."""
    reasons = [Sentence(f"{code}: {reason}.", "dim") for code, reason in findings.skipped.items()]
    whole = Findings(findings, None, findings.notes, judged=findings.judged, roles=findings.roles)
    return Blocks(Section("Findings", [*_checked(whole), *[Sentence("Not checked:", "dim")][: len(reasons)], *reasons]))


def in_brief(findings: Findings) -> Blocks:
    """The alarms, the codes of any hints, and how much was judged."""
    hints = first_few(list(dict.fromkeys(one.code for one in findings if one.severity == "info")), _MOST_HINTS)
    verdict = _verdict(findings.alarms, findings.judged, "No faults." if hints else "No findings.")
    return Blocks(Section("Findings", [*verdict, *([Sentence(f"Hints: {hints}.", "info")] if hints else [])]))


def ending(findings: Findings, profile: Profile) -> Blocks:
    """The end of a run's brief report: whether the loop waits, and what has been left out."""
    left_out = (len(findings) - len(findings.alarms), "hint"), (len(findings.notes), "note")
    more = "".join(f"{words.count(amount, noun)}, " for amount, noun in left_out if amount)
    last = Sentence(f"--verbose shows {more}the profile and what was not checked.", "dim")
    return Blocks(Section("Profile", [Sentence(re.split(r"(?<=\.) ", profile.verdict)[0], "bold"), last]))


def _verdict(findings: list[Finding], judged: Mapping[str, Mapping[str, int]], none: str) -> Iterator[Grid | Sentence]:
    amounts = [f"{_amount(counts)} of {loader}{_how_closely(counts)}" for loader, counts in judged.items()]
    said = f"Judged: {'; '.join(amounts)}." if amounts else ""
    if findings:
        yield _findings(findings)
        yield from [Sentence(said, "dim")] if said else ()
    else:
        yield Sentence(f"{none} {said or 'Nothing was judged.'}", "bold")


def _checked(findings: Findings) -> Iterator[Grid | Sentence]:
    yield from _verdict(findings, findings.judged, "No findings.")
    yield from (Sentence(note, "warning") for note in findings.notes)
    loaders_by_roles = defaultdict(list)
    for loader, roles in findings.roles.items():
        loaders_by_roles[roles_text(roles)].append(loader)
    for text, loaders in loaders_by_roles.items():
        yield from [Sentence(f"Fields of {', '.join(loaders)} were taken for: {text}.", "dim")] if text else ()
    yield from _not_checked(findings)


def _not_checked(findings: Findings) -> Iterator[Sentence]:
    remedies = findings.skipped if findings._remedies is None else findings._remedies
    by_remedy = defaultdict(list)
    for code in findings.skipped:
        if code in remedies:
            by_remedy[remedies[code]].append(code)
    if by_remedy:
        lacking = "; ".join(f"{', '.join(codes)} ({remedy})" for remedy, codes in by_remedy.items())
        yield Sentence(f"Not checked: {lacking}.", "dim")
    if others := findings.skipped.keys() - remedies.keys():
        yield Sentence(f"{words.count(len(others), 'check')} did not apply here; findings.skipped says why.", "dim")


def _amount(counts: Mapping[str, int]) -> str:
    return words.count(counts["samples"], "sample") if counts["samples"] else words.count(counts["batches"], "batch")


def _how_closely(counts: Mapping[str, int]) -> str:
    """What is to be said where not every sample was seen in detail, with statistics and values."""
    detailed = counts.get("in_detail", counts["samples"])
    lacking = [f"all screened, {detailed:,} in detail"] if detailed < counts["samples"] else []
    lacking += [
        f"{counts[key]:,} with {name}" if counts[key] else f"none with {name}"
        for key, name in (("with_statistics", "statistics"), ("with_values", "values"))
        if counts.get(key, detailed) < detailed
    ]
    return f" ({', '.join(lacking)})" if lacking else ""


def roles_text(roles: Mapping[str, str]) -> str:
    """`image (left, right), label ([1])`: each role with its fields."""
    by_role = defaultdict(list)
    for name, role in roles.items():
        by_role[role].append(name or "the sample")
    return ", ".join(f"{role} ({first_few(names, _MOST_FIELDS_OF_A_ROLE)})" for role, names in by_role.items())


def _profiled(profile: Profile) -> Iterator[Grid | Sentence]:
    yield Sentence(profile.verdict, "bold")
    yield from [_findings(profile.findings)] if profile.findings else ()
    splits, rows = {row.split for row in profile.ops}, list[tuple[str, ...]]()
    for row in profile.ops[:_MOST_ROWS]:
        slowest = ", ".join(sample_name(index, source, profile._folders) for index, source, _ in row.slowest[:1])
        name = f"{row.split}: {row.op}" if len(splits) > 1 else row.op
        rows.append((name, f"{row.share:.0%}", words.duration(row.median), words.duration(row.p95), slowest))
    if rows:
        yield Grid(("self time", "share", "median", "95%", "slowest"), rows, (1, 2, 3))
    if rest := profile.ops[_MOST_ROWS:]:
        yield Sentence(f"{words.count(len(rest), 'more row')}: {sum(row.share for row in rest):.0%}.", "dim")
    yield from _slowest_lines(profile)
    if profile.startup:
        steps = ", ".join(f"{name} {words.duration(seconds)}" for name, seconds in profile.startup.items())
        yield Sentence(f"Start-up, not in the rows: {steps}.", "dim")
    if rows:
        yield Sentence(f"datafetch's own work, not in the rows: {words.duration(profile.overhead)} in all.", "dim")
    yield from (Sentence(note, "dim") for note in profile.notes)


def _slowest_lines(profile: Profile) -> Iterator[Grid | Sentence]:
    shown = [row for row in profile.lines[:_MOST_LINES] if row.share >= _LEAST_SHARE]
    splits = {row.split for row in profile.lines}
    files = words.short_files(str(row.line).rpartition(":")[0] for row in shown)
    rows = list[tuple[str, ...]]()
    for row in shown:
        file, _, number = str(row.line).rpartition(":")
        name = f"{f'{row.split}: ' if len(splits) > 1 else ''}{files[file]}:{number}"
        slowest = ", ".join(f"#{index}" for index, _, _ in row.slowest[:1])
        rows.append((name, f"{row.share:.0%}", words.duration(row.median), slowest, words.code(row.op)))
    if rows:
        yield Grid(("self time by line", "share", "median", "slowest", "code"), rows, (1, 2), ends_in_code=True)
    if rows and (rest := profile.lines[len(shown) :]):
        yield Sentence(f"{words.count(len(rest), 'more line')}: {sum(row.share for row in rest):.0%}.", "dim")


def _tuned(tuning: Tuning) -> Iterator[Grid | Sentence]:
    arguments = ", ".join(f"{name}={value}" for name, value in tuning.settings.items())
    advice = (
        f"{arguments} made the loader {tuning.gain:.1f}× as fast."
        if arguments
        else "No other settings were faster beyond the noise."
    )
    yield Sentence(advice if len(tuning.trials) > 1 else "No other settings were tried.", "bold")
    top = max(rate for trial in tuning.trials for rate in trial.rates)
    rows, bars, reasons = list[tuple[str, ...]](), list[tuple[float, float, float] | None](), []
    for trial in tuning.trials:
        name, is_own = _settings_text(trial.settings), trial is tuning.trials[0]
        is_best = bool(tuning.settings) and trial.gain == tuning.gain and not is_own
        remark = "as it is" if is_own else "ruled out" if trial.ruled_out else "best" * is_best
        rate, gains = statistics.median(trial.rates or [0]), [] if trial.ruled_out else trial.gains
        spread = f"{min(gains):.2f}–{max(gains):.2f}" if len(gains) > 1 else ""
        speed = f"{rate:,.{1 if rate < 100 else 0}f}" if rate and not trial.ruled_out else ""
        rows.append((name, speed, f"{trial.gain:.2f}×" if gains else "", spread, remark))
        bars.append((rate / top, min(trial.rates) / top, max(trial.rates) / top) if speed else None)
        reasons += [Sentence(f"{name.capitalize()}: {trial.ruled_out}", "warning")] if trial.ruled_out else []
    yield Grid(("settings", "batches/s", "gain", "range", ""), rows, (1, 2, 3), bars=tuple(bars))
    yield from reasons
    yield from [_findings(tuning.findings)] if tuning.findings else ()
    yield from (Sentence(note, "dim") for note in tuning.notes)


def _settings_text(settings: Mapping[str, Any]) -> str:
    """`4 persistent workers, prefetch 8, pinned`."""
    if not settings:
        return "the source"
    workers = words.count(settings["num_workers"], "persistent worker" if settings["persistent_workers"] else "worker")
    prefetch = f", prefetch {settings['prefetch_factor']}" if settings["prefetch_factor"] not in (None, 2) else ""
    return workers + prefetch + (", pinned" if settings["pin_memory"] else "")


def _compared(diff: Diff) -> Iterator[Grid | Sentence]:
    if diff.first:
        yield Sentence(f"First difference: {diff.first.op or diff.first.stage}.", "bold")
        yield Grid((), [(one.kind, one.split, one.message) for one in diff.differences])
    else:
        yield Sentence("No differences.", "bold")
    yield from (Sentence(note, "dim") for note in diff.notes)


def _with_code_cut(grid: Grid, width: int) -> Grid:
    columns = list(zip(grid.header, *grid.rows, strict=True))
    room = max(width - sum(max(map(cell_len, column)) + 2 for column in columns[:-1]), _LEAST_CODE)
    cut = [code if cell_len(code) <= room else set_cell_size(code, room - 1) + "…" for *_, code in grid.rows]
    return grid._replace(rows=[(*row[:-1], code) for row, code in zip(grid.rows, cut, strict=True)])


def _shown_place(place: str) -> str:
    """A `file:line`, from the working directory if the file is below it."""
    return place.removeprefix(os.path.join(os.getcwd(), ""))


def _shown_lines(code: str) -> list[str]:
    lines = code.splitlines()
    return lines if len(lines) <= _MOST_LINES_OF_CODE else [*lines[: _MOST_LINES_OF_CODE - 1], "..."]


class Blocks:
    """A result, for rich to print. In a narrow terminal, a row's prose goes below its other cells."""

    def __init__(self, result: Any) -> None:
        self._section = section_of(result)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        def text(content: str, tone: str = "") -> Text:
            return encodable(Text(words.safe(spelt(content)), _STYLES.get(tone, "")), options.encoding)

        for block in self._section.blocks:
            if isinstance(block, Sentence):
                yield text(block.text, block.tone)
                continue
            if not block.header:
                widths = [max(len(row[at]) for row in block.rows) + 2 for at in range(len(block.rows[0]) - 1)]
                for (*cells, prose), code in zip_longest(block.rows, block.code):
                    lead = [text(cells[0], cells[0]), *map(text, cells[1:])]
                    prose, command, *_ = *_COMMAND.split(prose), ""
                    prose += ":" * bool(command)
                    if options.max_width - sum(widths) < _LEAST_PROSE:
                        yield Text("  ").join(lead)
                        yield Padding(text(prose), (0, 0, 0, 4), expand=False)
                    else:
                        row = Table.grid(*(Column(width=width) for width in widths), Column(overflow="fold"))
                        row.add_row(*lead, text(prose))
                        yield row
                    # A shell cannot run a command, nor an editor follow a place, that is broken over two lines.
                    for whole in filter(None, (command, code and _shown_place(code[0]))):
                        unbroken = text(f"    {whole}", "bold")
                        yield from console.render(unbroken, options.update(width=unbroken.cell_len + 1))
                    if code:
                        for line in _shown_lines(code[1]):
                            yield Padding(text(line), (0, 0, 0, 8), expand=False)
                continue
            if block.ends_in_code:
                block = _with_code_cut(block, options.max_width)
            table = Table(box=None, pad_edge=False, header_style="dim")
            for at, title in enumerate(block.header):
                is_numeric = at in block.numeric
                table.add_column(title, justify="right" if is_numeric else "left", overflow="fold", no_wrap=is_numeric)
            for values in block.rows:
                table.add_row(*map(text, values))
            yield table
