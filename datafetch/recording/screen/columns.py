"""Measure the samples of a batch field by field, with one call of NumPy for all that have the same form."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from datafetch.interrupts import ignoring
from datafetch.records.identity import SINGLE, TELLING, Parts, rank_of, rank_of_field
from datafetch.records.screen import Column, Sketched
from datafetch.values.arrays import host_numbers, is_image, is_lazy, is_tensor, numbers_of
from datafetch.values.describe import describe
from datafetch.values.fields.roles import is_planar
from datafetch.values.sketches import sketches_of
from datafetch.values.statistics import row_fingerprints, text_fingerprint
from datafetch.values.summary import Field
from datafetch.values.thumbnails import planes_of
from datafetch.values.walk import Path, is_vector, leaves

# An array of up to this many bytes is copied, and waits for the others of its form. A larger one is measured at once.
_SMALL_BYTES = 1 << 15
# A larger array than this may be a view or a mapped file, which `describe` reads with care.
_MOST_NUMBERS = 1 << 25
# A jump is a step between neighbours of this share of the sample's range. Photos and sound have next to none, unless
# they have wrapped around. They are counted along so many lines of a picture, and in a wave of at least this length.
_JUMP, _LINES, _SHORTEST_WAVE = 0.7, 16, 256
_PLAIN_NUMBERS = (int, float, bool)


class Columns:
    """Collects the values of one stage of a batch. `sketches` are the kinds to make of each one's largest array."""

    def __init__(self, sketches: Container[str]) -> None:
        self.columns: list[Column] = []
        self.sketched: list[Sketched] = []
        self.jumps: dict[Path, int] = {}  # the most that any sample has
        self.sign_patterns: list[tuple[Path, bytes]] = []  # of each array that may hold boxes
        self.nbytes = 0
        self._sketches = sketches
        self._arrays: dict[tuple[Any, ...], tuple[list[int], list[np.ndarray]]] = defaultdict(lambda: ([], []))
        self._others: dict[tuple[Path, type], tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
        self._orders: dict[int, Sequence[Path]] = {}  # by row, its fields
        self._lazy: list[tuple[int, Path, Any, bool]] = []

    def add(self, row: int, value: Any, *, is_sketched: bool = True) -> None:
        """Take one sample's value, which may be changed in place afterwards."""
        found = leaves(value)
        self._orders[row] = [path for path, _ in found]
        main = _main_path(found) if is_sketched and self._sketches else None
        for path, leaf in found:
            if type(leaf) not in _PLAIN_NUMBERS and is_image(leaf) and is_lazy(leaf):
                self._lazy.append((row, path, leaf, path == main))
            else:
                self._add_leaf(row, path, leaf, is_main=path == main)

    def add_decoded(self) -> None:
        """Measure the images that had not been decoded when they were added. By now, an op has done so."""
        while self._lazy:
            row, path, leaf, is_main = self._lazy.pop()
            self._add_leaf(row, path, leaf, is_main=is_main)

    def add_stacked(self, samples: dict[int, Any], batch: Any, *, is_sketched: bool) -> bool:
        """Take the samples from a batch that torch has only stacked them into, and say whether that could be done."""
        first, rows = leaves(next(iter(samples.values()))), list(samples)
        stacks = {path: host_numbers(leaf) for path, leaf in leaves(batch)}
        for path, leaf in first:
            shape = () if type(leaf) in _PLAIN_NUMBERS else getattr(leaf, "shape", None)
            if (stack := stacks.get(path)) is None or shape is None or stack.shape != (len(rows), *shape):
                return False
            if not _is_plain(stack):
                return False
        main = _main_path(first) if is_sketched else None
        for path, leaf in first:
            if type(leaf) in _PLAIN_NUMBERS:
                self._measure_numbers(path, type(leaf), rows, stacks[path].tolist())  # type: ignore[union-attr]
            else:
                self._measure(path, type(leaf).__name__, rows, stacks[path], is_main=path == main)  # type: ignore[arg-type]
        self._orders |= dict.fromkeys(rows, tuple(path for path, _ in first))
        return True

    def finish(self) -> None:
        """Measure all that waits."""
        self.add_decoded()
        while self._arrays:
            (path, kind, _, _, is_main), (rows, arrays) = self._arrays.popitem()
            self._measure(path, kind, rows, np.array(arrays), is_main=is_main)
        while self._others:
            (path, cls), (rows, items) = self._others.popitem()
            if cls in _PLAIN_NUMBERS:
                self._measure_numbers(path, cls, rows, items)
            else:
                self._add_fields(rows, items)

    def parts(self) -> dict[int, Parts]:
        """By row, the rank and the fingerprint of each of its fields in their order."""
        by_path: dict[Path, dict[int, tuple[int, int | None]]] = defaultdict(dict)
        for one in self.columns:
            by_path[one.path].update(zip(one.rows, zip(one.ranks, one.fingerprints, strict=True), strict=True))
        return {row: [by_path[path][row] for path in paths] for row, paths in self._orders.items()}

    def _add_leaf(self, row: int, path: Path, leaf: Any, *, is_main: bool) -> None:
        is_number = type(leaf) in _PLAIN_NUMBERS and abs(leaf) < 2**63
        numbers = None if is_number else _numbers_in(leaf)
        if numbers is None:
            rows, items = self._others[path, type(leaf) if is_number else Field]
            items.append(leaf if is_number else _described(path, leaf))
        elif numbers.nbytes > _SMALL_BYTES:
            self._measure(path, _type_of(leaf), [row], numbers[None], is_main=is_main)
            return
        else:
            rows, items = self._arrays[path, _type_of(leaf), numbers.shape, numbers.dtype, is_main]
            items.append(numbers.copy())
        rows.append(row)

    def _measure_numbers(self, path: Path, cls: type, rows: list[int], numbers: list[Any]) -> None:
        if cls is float and not all(map(math.isfinite, numbers)):
            self._add_fields(rows, [_described(path, number) for number in numbers])
            return
        hashes = {text: text_fingerprint(text) for text in set(map(repr, numbers))}
        fingerprints = [hashes[repr(number)] for number in numbers]
        column = Column(path, cls.__name__, None, (), rows, fingerprints, [SINGLE] * len(rows), numbers, numbers)
        self.columns.append(column)

    def _add_fields(self, rows: list[int], fields: list[Field]) -> None:
        """Make columns of what `describe` has measured."""
        groups: dict[object, list[tuple[int, Field]]] = defaultdict(list)
        for row, one in zip(rows, fields, strict=True):
            groups[one.type, one.dtype, one.shape if one.dtype else None, one.min is None].append((row, one))
            self.nbytes += one.nbytes or 0
        for group in groups.values():
            some, first = [one for _, one in group], group[0][1]
            form = first.path, first.type, first.dtype, (first.shape or ()) if first.dtype else ()
            identities = [row for row, _ in group], [one.fingerprint for one in some], list(map(rank_of_field, some))
            lows, highs = ([one[at] for one in some if one.min is not None] for at in (6, 7))
            texts = [one.text for one in some] if first.type == "str" else []
            spoilt = [(row, bool(one.nan)) for row, one in group if one.is_spoilt]
            self.columns.append(Column(*form, *identities, lows, highs, texts, spoilt))  # type: ignore[arg-type]

    def _measure(self, path: Path, kind: str, rows: list[int], stack: np.ndarray, *, is_main: bool) -> None:
        table = np.ascontiguousarray(stack).reshape(len(stack), -1)
        lows, highs, size = table.min(axis=1), table.max(axis=1), table.shape[1]
        if stack.dtype.kind == "f" and not (is_sound := np.isfinite(lows) & np.isfinite(highs)).all():
            bad = np.flatnonzero(~is_sound)
            fields = [_described(path, stack[at, ...])._replace(type=kind) for at in bad]
            self._add_fields([rows[at] for at in bad], fields)
            if is_sound.any():
                self._measure(path, kind, np.array(rows)[is_sound].tolist(), stack[is_sound], is_main=is_main)
            return
        varies, fingerprints = lows != highs, row_fingerprints(table)
        by_variety = [rank_of(path, size, is_text=False, varies=one) for one in (False, True)]
        ranks = [by_variety[one] for one in varies.tolist()]
        form = path, kind, stack.dtype.name, stack.shape[1:]
        self.columns.append(Column(*form, rows, fingerprints, ranks, lows.tolist(), highs.tolist()))
        self.nbytes += table.nbytes
        for name, sketch in sketches_of(stack, self._sketches).items() if is_main else ():
            self.sketched.append(Sketched(name, rows, fingerprints, sketch | {"is_made": sketch["is_made"] & varies}))
        if stack.ndim == 3 and 4 <= stack.shape[2] <= 6:
            self.sign_patterns += ((path, pattern.tobytes()) for pattern in _sign_patterns(stack))
        elif size >= _SHORTEST_WAVE and stack.dtype.kind != "b" and stack.dtype != np.int64:
            self.jumps[path] = max(self.jumps.get(path, 0), _most_jumps(stack, highs.astype(float) - lows))


def _numbers_in(leaf: Any) -> np.ndarray | None:
    """The numbers of an array, an image or a list of numbers, if they can be measured as a row of a table."""
    numbers = None
    with ignoring():  # `describe` says what is wrong with it
        if is_tensor(leaf):
            numbers = host_numbers(leaf)
        elif (
            isinstance(leaf, np.ndarray | np.number) or is_image(leaf) or (is_vector(leaf) and type(leaf[0]) is not str)
        ):
            numbers = numbers_of(leaf)
    return numbers if numbers is not None and _is_plain(numbers) else None


def _is_plain(numbers: np.ndarray) -> bool:
    return numbers.dtype.kind in "biuf" and 0 < numbers.size <= _MOST_NUMBERS


def _described(path: Path, leaf: Any) -> Field:
    return describe(leaf).fields[0]._replace(path=path)


def _type_of(leaf: Any) -> str:
    return f"PIL {leaf.mode}" if is_image(leaf) else type(leaf).__name__


def _main_path(found: Sequence[tuple[Path, Any]]) -> Path | None:
    """The field that the model most likely gets: the largest array that is no label."""
    if len(found) == 1:
        return found[0][0]
    sizes: Iterable[tuple[int, Path]] = ((_size_of(leaf), path) for path, leaf in found)
    telling = [one for one in sizes if one[0] > 1 and rank_of(one[1], one[0], is_text=False, varies=True) == TELLING]
    return max(telling, key=lambda one: one[0])[1] if telling else None


def _size_of(leaf: Any) -> int:
    if is_image(leaf):
        return int(leaf.width * leaf.height * len(leaf.getbands()))
    if is_tensor(leaf):
        return int(leaf.numel())
    return leaf.size if isinstance(leaf, np.ndarray) else len(leaf) if type(leaf) is list else 0


def _sign_patterns(boxes: np.ndarray) -> np.ndarray:
    """For each sample, the signs of its boxes' least sides, as corners and as sizes. A sound format keeps them."""
    numbers = boxes.astype(np.float32)
    sides = [
        part
        for four in (numbers[..., :4], numbers[..., -4:])
        for part in (four[..., 2:] - four[..., :2], four[..., 2:])
    ]
    return np.sign([one.min(axis=(1, 2)) for one in sides]).astype(np.int8).T


def _most_jumps(stack: np.ndarray, widths: np.ndarray) -> int:
    if is_planar(stack.shape[1:]):
        planes = planes_of(stack)
        lines = planes[:, :: max(1, planes.shape[1] // _LINES)].astype(np.float32)
        steps = lines[:, :, 1:] - lines[:, :, :-1]
    else:
        waves = stack.reshape(len(stack), -1).astype(np.float32)
        steps = waves[:, 1:] - waves[:, :-1]
    is_jump = np.abs(steps, out=steps).reshape(len(stack), -1) > (_JUMP * widths[:, None]).astype(np.float32)
    return int(np.count_nonzero(is_jump, axis=1).max()) if is_jump.any() else 0
