"""One line for a field, and a few for a record."""

from __future__ import annotations

from rich.text import Text

from datafetch.records.record import Record
from datafetch.render import words
from datafetch.values.summary import Field, Summary


def field_text(field: Field) -> Text:
    shape = words.shape(field.shape) if field.shape is not None else ""
    device = field.device if field.device not in (None, "cpu") else ""
    parts = [field.type, shape, field.dtype, device, words.span(field.min, field.max)]
    if field.min != field.max:
        parts += [f"mean={words.number(field.mean)}", f"std={words.number(field.std)}"]
    if field.text is not None and field.type != "None":
        parts.append(field.text if field.type == "bytes" else f'"{field.text}"')
    line = Text(words.safe(" ".join(filter(None, parts))))
    if anomalies := words.anomalies(field.nan, field.inf):
        line.append(f" {anomalies}!", "bold red")
    if field.note:
        line.append(f" ({words.safe(field.note)})", "dim")
    return line


def summary_text(summary: Summary) -> Text:
    if len(summary.fields) == 1 and not summary.fields[0].path:
        return field_text(summary.fields[0])
    lines = (Text.assemble("  ", (words.safe(field.name), "cyan"), ": ", field_text(field)) for field in summary.fields)
    return Text("\n").join([Text(words.safe(summary.type)), *lines])


def record_text(record: Record) -> Text:
    what = f"batch {record.batch}" if record.index is None else f"#{record.index}"
    line = Text(words.safe(" ".join(filter(None, (record.split, what, record.source)))) + " ")
    statement, place = record._entry.statement, record._entry.line
    if statement and place:
        line.append(words.safe(f"{words.short_files([place.file])[place.file]}:{place.number} "), "dim")
        line.append(f"`{words.code(place.text)}`", "bold")
        line.append(f" ×{statement.runs:,}" if statement.runs > 1 else "")
    else:
        line.append(words.safe(record.op or record.stage), "bold")
    line.append(": ")
    if record.error:
        line.append(words.safe(record.error), "bold red")
    elif record.summary:
        line.append_text(summary_text(record.summary))
    return line
