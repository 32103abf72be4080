"""The lines of a stage table: one for each field of a step, or for each group of like fields."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

from datafetch.records.totals import FieldTotal
from datafetch.render import words
from datafetch.values.walk import Path, name_of

COLUMNS = ("type", "shape", "dtype", "device", "min..max", "mean", "std", "NaN, inf", "bytes")
NUMERIC = ("mean", "std", "NaN, inf", "bytes", "time")
# A step with up to this many fields shows each of them.
FEW_FIELDS = 6
_SHORTEST_RUN = 5

Fields = Mapping[Path, FieldTotal]


class FieldLine(NamedTuple):
    """One field of a step's output."""

    name: str
    cells: dict[str, str]
    changed: frozenset[str]
    text: str
    notes: list[str]


class Group(NamedTuple):
    """The fields that share a line."""

    name: str
    paths: list[Path]

    def total(self, fields: Fields) -> FieldTotal | None:
        found = [fields[path] for path in self.paths if path in fields]
        if len(found) <= 1:
            return found[0] if found else None
        merged = FieldTotal()
        for field in found:
            merged.merge(field)
        return merged


def is_spoilt(field: FieldTotal) -> bool:
    return bool(field.nan or field.inf)


def is_array(field: FieldTotal) -> bool:
    return bool(field.shapes and field.dtypes.keys() - {"str"})


def groups_of(fields: Fields, *, full: bool) -> list[Group]:
    """Of many fields, the like items of a list share a line, and so does a run of like neighbours."""
    if full or len(fields) <= FEW_FIELDS:
        return [Group(name_of(path), [path]) for path in fields]
    items: dict[object, list[Path]] = defaultdict(list)
    for path, field in fields.items():
        items[tuple("*" if isinstance(key, int) else key for key in path), _form(path, field)].append(path)
    groups = [Group(name_of(_pattern(paths)), paths) for paths in items.values()]
    if len(groups) <= FEW_FIELDS:
        return groups
    found = []
    for _, some in groupby(groups, lambda group: _form(group.paths[0], fields[group.paths[0]], with_sizes=True)):
        if len(run := list(some)) < _SHORTEST_RUN:
            found += run
        else:
            found.append(Group(f"{run[0].name} … {run[-1].name}", [path for group in run for path in group.paths]))
    return found


def _form(path: Path, field: FieldTotal, *, with_sizes: bool = False) -> object:
    """What like fields have in common. One with NaN or inf is like no other, so that it keeps its name."""
    shapes = sorted(field.shapes.items()) if with_sizes and is_array(field) else sorted(field.shapes)
    return path if is_spoilt(field) else repr((list(field.types), list(field.dtypes), shapes))


def _pattern(paths: Iterable[Path]) -> Path:
    return tuple(keys[0] if len(set(keys)) == 1 else "*" for keys in zip(*paths, strict=True))


def line_of(name: str, field: FieldTotal, before: FieldTotal | None) -> FieldLine:
    cells, earlier = _cells(field), _cells(before) if before else {}
    changed = {column for column, cell in cells.items() if cell != earlier.get(column)}
    text = words.safe(field.text) if field.text is not None and "None" not in field.types else ""
    if field.text != (before.text if before else None):
        changed.add("text")
    return FieldLine(words.safe(name), cells, frozenset(changed), text, list(map(words.safe, field.notes)))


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
