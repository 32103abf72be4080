"""Find the two sides of a pair among the fields of a sample: chosen and rejected, or noisy and clean."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from datafetch.analysis.lineage.traces import SampleTrace
from datafetch.analysis.lineage.versions import Maker
from datafetch.records.entry import Entry
from datafetch.values.fields.roles import has_word, words_of
from datafetch.values.fields.tokens import is_whole, key_of
from datafetch.values.summary import Field
from datafetch.values.walk import Path, name_of

PREFERENCE, NOISE, UNNAMED = "preference", "noise", "unnamed"
_SIDES = {
    PREFERENCE: (
        {"chosen", "preferred", "better", "winner", "win", "accepted", "positive", "pos"},
        {"rejected", "reject", "dispreferred", "worse", "loser", "lose", "negative", "neg"},
    ),
    NOISE: (
        {"noisy", "noised", "corrupted", "corrupt", "degraded", "blurry", "blurred", "distorted", "lq", "lr"},
        {"clean", "sharp", "original", "gt", "hq", "hr", "target", "label"},
    ),
}
# Smaller arrays, such as sizes and boxes, may be equal by nature.
_FEWEST_NUMBERS = 32


class Pair(NamedTuple):
    """Two fields that are meant to differ."""

    kind: str
    paths: tuple[Path, Path]
    names: tuple[str, ...] = ()  # of the variables that held them, where the fields have none
    step: Maker | None = None  # the one that made them equal, where that is known


def named_pairs(fields: Sequence[Field]) -> list[Pair]:
    """The fields whose names differ only by a pair of opposite words. If any are arrays, only those."""
    pairs = _pairs_of(tuple(field.path for field in fields))
    if not pairs:
        return []
    by_path = {field.path: field for field in fields}
    texts = [pair for pair in pairs if all(by_path[path].type == "str" for path in pair.paths)]
    arrays = [pair for pair in pairs if any(_has_content(by_path[path]) for path in pair.paths)]
    return arrays or [pair for pair in texts if pair.kind == PREFERENCE]


@lru_cache(maxsize=256)
def _pairs_of(paths: tuple[Path, ...]) -> list[Pair]:
    words = {path: words_of(name_of(path)) for path in paths}
    found = []
    for kind, sides in _SIDES.items():
        first, second = (
            {tuple(one for one in words[path] if one not in side): path for path in paths if side & {*words[path]}}
            for side in sides
        )
        same = [rest for rest in first if rest in second and first[rest] != second[rest]]
        found += [Pair(kind, (first[rest], second[rest])) for rest in same]
        if kind == NOISE and not same and len(first) == len(second) == 1:
            found += [Pair(kind, (one, other)) for one in first.values() for other in second.values() if one != other]
    return found


def _has_content(field: Field) -> bool:
    """Whether it is an array that is neither blank nor a mask."""
    is_flags = is_whole(field) and field.min == 0 and field.max == 1
    return field.size > 1 and field.min != field.max and not is_flags and field.dtype != "bool"


def equal_twins(sample: SampleTrace) -> Pair | None:
    """An input and a target that are equal, with what the statements that made them say of their purpose."""
    arrays = [field for field in sample.fields if _has_content(field)]
    twins = [(one, other) for one, other in combinations(arrays[:8], 2) if _content(one) == _content(other)]
    if not twins or twins[0][0].fingerprint is None:
        return None
    statements = [entry for log in sample.batch.logs for entry in log.statements if entry.sample == sample.sample]
    one, other = twins[0]
    paths = one.path, other.path
    # The statement that puts the two together has read the variables that held them.
    joining = next((at for at, entry in enumerate(statements) if _copies_in(entry, one) > 1), None)
    before = statements[:joining] if joining is not None else []
    given = statements[joining].given if joining is not None else None
    variables = given.fields if given else ()
    write = _shared_write(before, variables)
    contents = {field.path: _content(field) for field in variables}
    for pair in _pairs_of(tuple(contents)):
        if len(arrays) == 2 or all(contents[path] == _content(one) for path in pair.paths):
            return Pair(pair.kind, paths, tuple(map(name_of, pair.paths)), write and Maker.of(write))
    is_target = other.path == (1,) or has_word(key_of(other.path), {"target", "label", "y", "gt", "output"})
    if not is_target or one.size < _FEWEST_NUMBERS or (is_whole(one) and len(one.shape or ()) < 2):
        return None
    if write is not None and any(entry.draws for entry in before):
        return Pair(NOISE, paths, step=Maker.of(write))
    return Pair(UNNAMED, paths)


def _shared_write(statements: list[Entry], variables: Sequence[Field]) -> Entry | None:
    """The last write in place, if it came after both variables were bound, and so reached them both."""
    names = {field.path[0] for field in variables if _has_content(field)}
    for entry in reversed(statements if len(names) > 1 else []):
        if entry.statement and names & {name.partition("[")[0] for name in entry.statement.names}:
            return entry if entry.wrote else None
    return None


def _content(field: Field) -> object:
    return field.fingerprint, field.shape


def _copies_in(entry: Entry, field: Field) -> int:
    """How many of the fields that a statement gave have this one's content."""
    return sum(_content(one) == _content(field) for one in entry.fields)
