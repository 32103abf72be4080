"""What the stage table says of labels and of rows of features: their class counts and their column names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from datafetch.analysis.checks.wording import column_names, first_few
from datafetch.records.totals import FieldTotal
from datafetch.render.table.field_lines import Fields
from datafetch.values.fields.roles import Kind, Traits, is_called, read_sample
from datafetch.values.walk import Path

_MOST_LISTED, _LONGEST_NAME = 12, 24


def class_counts(fields: Fields, kinds: Mapping[Path, Kind], names: Mapping[int, str]) -> dict[Path, str]:
    """A sentence for each field of labels. It is empty where the classes were not counted."""
    labels, is_the_only = {}, sum(kind is Kind.LABEL for kind in kinds.values()) == 1
    for path, field in fields.items():
        if kinds[path] is Kind.LABEL and field.classes is not None and field.finite:
            its_names = names if is_the_only and field.classes.keys() <= names.keys() else {}
            named = {
                f"{label} {its_names.get(label, '')[:_LONGEST_NAME]}".strip(): count
                for label, count in sorted(field.classes.items())
            }
            labels[path] = _counted(named) if sum(field.classes.values()) == field.finite else ""
    return labels


def _counted(classes: dict[str, int]) -> str:
    if len(classes) <= _MOST_LISTED:
        return "classes " + ", ".join(f"{label}: {count:,}" for label, count in classes.items())
    (rarest, least), *_, (commonest, most) = sorted(classes.items(), key=lambda pair: pair[1])
    return f"{len(classes):,} classes, from {least:,} of class {rarest} to {most:,} of class {commonest}"


def named_columns(
    fields: Fields, kinds: Mapping[Path, Kind], declared: Mapping[str, Sequence[str]], *, is_batch: bool
) -> dict[Path, str]:
    """A sentence for each row or window that is as wide as a list of column names that the dataset holds."""
    found = {}
    for path, field in fields.items():
        shape = _shape(field)[is_batch:]
        names = column_names(declared, shape[-1]) if shape and kinds[path] in (Kind.OTHER, Kind.TOKENS) else None
        if names:
            found[path] = f"columns {first_few(list(map(str, names)), _MOST_LISTED)}"
    return found


def _shape(field: FieldTotal) -> tuple[int, ...]:
    return tuple(high for _, high in next(iter(field.shapes.values()), ())) if field.dtypes else ()


def kinds_of(fields: Fields, roles: Mapping[str, str], *, is_batch: bool) -> dict[Path, Kind]:
    traits = []
    for path, field in fields.items():
        given = next((role for name, role in roles.items() if is_called(path, name)), None)
        kind, dtype = next(iter(field.types), ""), next(iter(field.dtypes), "")
        traits.append(Traits(path, kind, _shape(field)[is_batch:], dtype, given=given))
    return read_sample(tuple(traits)).kinds
