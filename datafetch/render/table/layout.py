"""Lay the stage table out for a terminal of any width."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from datafetch.records.selection import Selection
from datafetch.render import words
from datafetch.render.flags import spelt
from datafetch.render.outline import outlines
from datafetch.render.table.content import Sheet, StepCells, sheets
from datafetch.render.table.field_lines import COLUMNS, NUMERIC, FieldLine
from datafetch.render.terminal import encodable
from datafetch.render.tokens import passage_lines, token_view, with_shares

SAME = "·"
UNFOLD = "full=True or --full shows what is folded."
EMPTY = "No records. Iterate the loader inside `with fetcher.enable():`, or loosen the selection."
# A cell that is wider than its column gets a line of its own, so these columns may shrink to this.
_NARROWEST = {"field": 6, "shape": 9, "type": 6, "dtype": 7, "min..max": 11, "device": 6}


class StageTables:
    """The stage table of each loader, and the capture's notes, for rich to print."""

    def __init__(self, selection: Selection, roles: Mapping[str, str], *, full: bool = False) -> None:
        by_loader, self._notes = outlines(selection), selection.notes()
        self._tokens = [token_view(selection, loader, roles, full=full) for loader in by_loader]
        self._sheets = list(map(with_shares, sheets(by_loader, full=full, share_a_screen=True), self._tokens))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines: list[Text] = []
        for sheet, tokens in zip(self._sheets, self._tokens, strict=True):
            lines += _Layout(sheet, options.max_width).lines()
            lines += [Text(sheet.folded, "dim"), Text()] if sheet.folded else [Text()]
            lines += passage_lines(tokens, options.max_width)
        if any(not step.is_stage for sheet in self._sheets for step in sheet.steps):
            lines.append(Text(f"{SAME} = as the step got it. Bytes and time are means of one call.", "dim"))
            if any(step.place and step.effect.startswith("×") for sheet in self._sheets for step in sheet.steps):
                lines.append(Text("×N = ran N times in a call, shown with its last value and its total time.", "dim"))
        elif lines:
            lines.pop()
        else:
            lines.append(Text(EMPTY))
        if any(sheet.folded for sheet in self._sheets):
            lines.append(Text(spelt(UNFOLD), "dim"))
        lines += [Text(f"Note: {words.safe(spelt(note))}", "yellow") for note in self._notes]
        for line in lines:
            line.rstrip()
            yield encodable(line, options.encoding)


class _Layout:
    """Wide terminals get a step and its first field on one line; narrow ones get the fields below the step."""

    def __init__(self, sheet: Sheet, width: int) -> None:
        self.sheet, self.width, self.gap = sheet, width, 2
        lines = [line for step in sheet.steps for line in step.lines]
        self.devices = {line.cells["device"] for line in lines} - {""}
        self.measured = any(line.cells["NaN, inf"] for line in lines)
        self.not_finite = any(line.cells["NaN, inf"] not in ("", "0") for line in lines)
        cells = {name: [line.cells[name] for line in lines] for name in COLUMNS}
        cells = {name: column for name, column in cells.items() if any(column)}
        if any(line.text for line in lines):
            cells = {name: cells.get(name, []) for name in COLUMNS if name in cells or name in ("min..max", "mean")}
        steps = {"step": [_heading(step).plain for step in sheet.steps]}
        fields, times = {"field": [line.name for line in lines]}, {"time": [step.time for step in sheet.steps]}
        self.widths = _widths(steps | fields | cells | times)
        self.is_wide = self._total() <= width
        if self.is_wide:
            return
        cells.pop("NaN, inf", None)
        if len(self.devices) < 2:
            cells.pop("device", None)
        self.widths = _widths({"field": [f"  {name}" for name in (*fields["field"], "field")]} | cells)
        self.gap = 2 if self._total() <= width else 1
        while self._total() > width:
            spare = {name: self.widths[name] - least for name, least in _NARROWEST.items() if name in self.widths}
            # Long field names give way first: a name on its own line reads naturally.
            name = "field" if spare["field"] > 6 else max(spare, key=lambda name: spare[name])
            if spare[name] > 0:
                self.widths[name] -= 1
            elif len(self.widths) > 4:
                self.widths.popitem()
            else:
                break

    def _total(self) -> int:
        return sum(self.widths.values()) + self.gap * (len(self.widths) - 1)

    def lines(self) -> Iterator[Text]:
        about = [self.sheet.about]
        if not self.is_wide:
            about += [f"on {device}" for device in self.devices if len(self.devices) == 1]
            about += ["no NaN or inf"] if self.measured and not self.not_finite else []
        yield Text.assemble((self.sheet.title, "bold"), "  ", ", ".join(filter(None, about)))
        header = {name: Text(name, "dim") for name in self.widths}
        if not self.is_wide:
            yield self._spread(Text("step", "dim"), Text("time", "dim"))
            header["field"] = Text("  field", "dim")
        yield from self._row(header)
        yield Text("─" * (self._total() if self.is_wide else self._edge), "dim")
        for step in self.sheet.steps:
            yield from self._step(step)

    @property
    def _edge(self) -> int:
        return self.width if self.width <= 100 else max(100, self._total())

    def _step(self, step: StepCells) -> Iterator[Text]:
        name = _heading(step)
        about = Text("  ".join(filter(None, (step.effect, step.settings))), "dim")
        if not self.is_wide and step.place:
            right = Text.assemble(about, "  " if about else "", step.time)
            name.truncate(max(self._edge - right.cell_len - 2, 1), overflow="ellipsis")
            yield self._spread(name, right)
        elif not self.is_wide:
            yield self._spread(name, Text(step.time), about)
        for at, line in enumerate(step.lines or ([None] if self.is_wide else [])):
            cells = self._cells(step, line) if line else {}
            if self.is_wide and not at:
                *rows, last = self._row(cells | {"step": name, "time": Text(step.time)})
                yield from rows
                room = self.width - last.cell_len - self.gap
                if about and room < min(about.cell_len, 16):
                    yield last
                    last, room = Text("  "), self.width - 2 - self.gap
                about.truncate(max(room, 1), overflow="ellipsis")
                yield Text.assemble(last, " " * self.gap, about)
            else:
                yield from self._row(cells)
            if line and not self.is_wide and line.cells["NaN, inf"] not in ("", "0"):
                yield Text(f"    ! {line.cells['NaN, inf']}", "bold red")
            if line and (step.is_stage or line.changed):
                yield from (Text(f"    ({note})", "dim") for note in line.notes)
        if step.error:
            yield Text(f"    ! {step.error}", "bold red")
        yield from (Text(f"    {note}", "yellow") for note in step.notes)

    def _cells(self, step: StepCells, line: FieldLine) -> dict[str, Text]:
        cells = {"field": Text(line.name if self.is_wide else f"  {line.name}", "" if line.changed else "dim")}
        for name, cell in line.cells.items():
            if name == "NaN, inf":
                cells[name] = Text(cell, "dim" if cell == "0" else "bold red")
            elif name in line.changed:
                cells[name] = Text(cell, "" if step.is_stage else "bold")
            else:
                cells[name] = Text(cell if step.is_stage or not cell else SAME, "dim")
        if line.text and not line.cells["min..max"]:
            spanned = [name for name in ("min..max", "mean", "std") if name in self.widths]
            text = Text(f'"{line.text}"' if step.is_stage or "text" in line.changed else SAME, "green")
            text.truncate(sum(self.widths[name] + self.gap for name in spanned) - self.gap, overflow="ellipsis")
            cells["min..max"] = text
        return cells

    def _row(self, cells: dict[str, Text]) -> Iterator[Text]:
        row, start = Text(), 0
        for name, width in self.widths.items():
            cell = cells.get(name)
            if cell:
                at = start + (width - cell.cell_len if name in NUMERIC else 0)
                if row and row.cell_len >= at:
                    yield row
                    row = Text()
                row = Text.assemble(row, " " * (at - row.cell_len), cell)
            start += width + self.gap
        if self.is_wide:
            row.pad_right(max(0, start - self.gap - row.cell_len))
        yield row

    def _spread(self, left: Text, right: Text, middle: Text | None = None) -> Text:
        room = self._edge - left.cell_len - right.cell_len - 4
        if middle and room > 8:
            middle.truncate(room, overflow="ellipsis")
            left = Text.assemble(left, "  ", middle)
        return Text.assemble(left, " " * max(1, self._edge - left.cell_len - right.cell_len), right)


def _heading(step: StepCells) -> Text:
    if step.place:
        return Text.assemble(" " * step.indent, (step.place, "dim"), "  ", (step.name, "magenta"))
    return Text(" " * step.indent + step.name, "bold cyan" if step.is_stage else "cyan")


def _widths(columns: dict[str, list[str]]) -> dict[str, int]:
    return {name: max(map(cell_len, [name, *cells])) for name, cells in columns.items()}
