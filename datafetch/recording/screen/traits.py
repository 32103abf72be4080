"""What can make a batch stand out from those before it, read from the screen's columns."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator

from datafetch.recording.screen.chooser import Extent, Kind
from datafetch.recording.screen.columns import Columns
from datafetch.records.identity import CONSTANT
from datafetch.records.log import BatchLog
from datafetch.values.fields.roles import is_bookkeeping
from datafetch.values.sound_files import is_sound, read_sound

# A sample is narrow if its range is 8 times smaller than any before, as after a second division by 255. That means
# little for an array of fewer numbers than this.
_NARROWER, _FEWEST_NUMBERS = 3, 16
# Each sample with a flawed box is to be named, so such a pattern is made again for longer.
_RARE_PATTERN = 64
# Jumps stand out if there are a quarter more than in any sample before, and at least 4 more.
_MORE_JUMPS, _FEWEST_JUMPS = 0.25, 4
_MOST_RELATED = 8


def traits_of_values(stage: str, values: Columns) -> Iterator[Kind | Extent]:
    """The forms and ranges of one stage's fields. Positions in long lists count as one field."""
    extents: dict[tuple[str, object, bool], list[float]] = {}
    forms = Counter[object]()
    for column in values.columns:
        field, size = (stage, _pooled(column.path)), math.prod(column.shape)
        # Short axes are mostly channels, so each size is a form of its own. Longer ones have a range.
        forms[field, column.type, column.dtype, tuple(min(one, 5) for one in column.shape)] += len(column.rows)
        for axis, length in enumerate(column.shape):
            extents.setdefault(("length", (field, len(column.shape), axis), True), []).append(length)
        if not column.lows or (size == 1 and _counts_samples(column.path)):
            continue
        extents.setdefault(("range", field, not column.is_float), []).extend((min(column.lows), max(column.highs)))
        if size >= _FEWEST_NUMBERS:
            if blanks := column.ranks.count(CONSTANT):
                forms[field, "constant"] += blanks
            if widths := [high - low for low, high in zip(column.lows, column.highs, strict=True) if high != low]:
                extents.setdefault(("width", field, False), []).append(math.log2(min(widths)))
    yield from (Kind("form", form, samples) for form, samples in forms.items())
    for (sort, key, is_exact), numbers in extents.items():
        # Only the lowest width matters, as the range shows a wide sample.
        high, margin = (min(numbers), _NARROWER) if sort == "width" else (max(numbers), 0)
        yield Extent(sort, key, min(numbers), high, is_exact, margin)
    yield from _proportions(stage, values)
    for path, jumps in values.jumps.items():
        yield Extent("jumps", (stage, _pooled(path)), 0, jumps, False, max(_FEWEST_JUMPS, jumps * _MORE_JUMPS))
    for (path, pattern), samples in Counter(values.sign_patterns).items():
        yield Kind("boxes", (stage, _pooled(path), pattern), samples, _RARE_PATTERN)


def _proportions(stage: str, values: Columns) -> Iterator[Extent]:
    """How the size of each array relates to that of the first, where the samples differ in shape."""
    arrays = [column for column in values.columns if column.shape]
    sizes: dict[object, dict[int, int]] = {column.path: {} for column in arrays}
    if not 1 < len(sizes) < len(arrays) or len(sizes) > _MOST_RELATED:
        return
    for column in arrays:
        sizes[column.path].update(dict.fromkeys(column.rows, math.prod(column.shape) or 1))
    first, *others = sorted(sizes, key=str)
    for path in others:
        if ratios := [size / sizes[first][row] for row, size in sizes[path].items() if row in sizes[first]]:
            yield Extent("proportion", (stage, first, path), math.log(min(ratios)), math.log(max(ratios)))


def traits_of_files(log: BatchLog) -> Iterator[Kind]:
    """The types of the files that were read, with the rates of those that hold sound."""
    files = [file for some in log.files for file in some[:1]]
    rates = (sound and sound.rate for sound in map(read_sound, filter(is_sound, files)))
    found = Counter((*(os.path.splitext(file)[1] for file in files), *rates))
    return (Kind("file", key, samples) for key, samples in found.items())


def _pooled(path: tuple[object, ...]) -> tuple[object, ...]:
    return path[:1] + tuple("*" if isinstance(key, int) else key for key in path[1:]) if path[1:] else path


def _counts_samples(path: tuple[str | int, ...]) -> bool:
    """Whether a single number is an id or metadata, which grows through the data, and no label."""
    return is_bookkeeping(path, False) and not is_bookkeeping(path[-1:], True)
