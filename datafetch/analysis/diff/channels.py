"""Tell whether a step gives an image's channels in another order than before. No summary shows that."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from datafetch.analysis.diff.comparison import UNLIKELY, are_apart
from datafetch.analysis.lineage.traces import LoaderKey
from datafetch.analysis.signals.images.relations import channel_axis, channel_count
from datafetch.files.typed import rebuilt
from datafetch.records.entry import Entry, OpInfo
from datafetch.records.log import BatchLog
from datafetch.records.selection import Selection
from datafetch.values.arrays import numbers_of
from datafetch.values.fields.roles import is_planar
from datafetch.values.summary import Field, Summary
from datafetch.values.walk import Path, leaves, name_of

# One image: its sample's index as text, its standardised channel means, and those of the op's input if there was one.
Colour = tuple[float, float, float]
Means = tuple[str, Colour, Colour | None]
Steps = dict[str, dict[str, list[Means]]]  # by step and field

# A baseline has no values, so it keeps the means under this name among its loader's facts.
CHANNELS_FACT = "channel_means"
_MOST_CALLS = 64
_ORDERS = [list(order) for order in itertools.permutations(range(3))][1:]
# Reordering must move an image's means by this many of its standard deviations, or the image is too grey to tell.
_VISIBLE = 0.05
# Means match exactly where they are this much closer than in the other order. Chance does that to few images.
_EXACT, _FEWEST_EXACT = 0.1, 4


def step_name(stage: str, op: OpInfo | None) -> str:
    return f"{stage}: {op.label}" if op else stage


def channel_means(selection: Selection) -> dict[LoaderKey, Steps]:
    """The means of each loader's colour images, from the kept values or else from a baseline's facts."""
    found: dict[LoaderKey, Steps] = defaultdict(dict)
    calls, facts = Counter[object](), selection.store.run.facts
    for log, positions in selection.records.parts:
        loader, entries = log.origin[:2], log.entries
        if CHANNELS_FACT in facts.get(loader, {}):
            found[loader] = found[loader] or _checked(facts[loader][CHANNELS_FACT])
            continue
        for entry in (entries[position] for position in positions):
            step = step_name(entry.stage, entry.op)
            if entry.slot in log.values and calls[loader, step] < _MOST_CALLS:
                calls[loader, step] += 1
                for name, means in _of_entry(log, entry):
                    found[loader].setdefault(step, {}).setdefault(name, []).append(means)
    return dict(found)


def _checked(steps: Any) -> Steps:
    try:
        return rebuilt(Steps, steps)
    except ValueError:
        raise ValueError("The channel means of a baseline are damaged. Write it again with update=True.") from None


def _of_entry(log: BatchLog, entry: Entry) -> Iterator[tuple[str, Means]]:
    made, given = _of_value(log, entry.summary, entry.slot), _of_value(log, entry.given, entry.given_slot)
    indices = log.indices if entry.sample is None else log.indices[entry.sample : entry.sample + 1]
    for path, images in made.items():
        inputs = given.get(path) or (next(iter(given.values())) if len(given) == len(made) == 1 else [])
        for at, means in enumerate(images[:_MOST_CALLS]):
            index = repr(indices[at]) if len(indices) == len(images) else ""
            if means:
                yield name_of(path), (index, means, inputs[at] if len(inputs) == len(images) else None)


def _of_value(log: BatchLog, summary: Summary | None, slot: int | None) -> dict[Path, list[Colour | None]]:
    """The means of each colour field: of its one image, or of each image of a batch."""
    paths = {field.path for field in summary.fields if _is_colour(field)} if summary else set()
    if not paths or slot not in log.values:
        return {}
    found = {}
    for path, leaf in leaves(log.values[slot].thaw()):
        if path in paths and (axis := channel_axis((numbers := numbers_of(leaf)).shape)) is not None:
            images = np.moveaxis(numbers, axis, -1)[..., :3]
            found[path] = list(map(_standardised, images if images.ndim > 3 else [images]))
    return found


def _is_colour(field: Field) -> bool:
    shape = field.shape or ()
    return bool(field.std) and is_planar(shape) and not field.note and channel_count(shape) >= 3


def _standardised(image: np.ndarray) -> Colour | None:
    """Each channel's mean, in standard deviations from the image's. A scaling of the whole leaves these as they are."""
    step = max(1, min(image.shape[-3:-1]) // 64)
    pixels = image[..., ::step, ::step, :].reshape(-1, 3).astype(np.float64)
    if not np.isfinite(pixels).all() or not (spread := pixels.std()):
        return None
    red, green, blue = np.round((pixels.mean(axis=0) - pixels.mean()) / spread, 4).tolist()
    return red, green, blue


def is_reordered(old: list[Means], new: list[Means], *, same_data: bool) -> bool:
    """Whether one field of one step has its channels in another fixed order."""
    earlier = {index: made for index, made, _ in old if index and same_data}
    of_samples = [(earlier[index], made) for index, made, _ in new if index in earlier]
    of_ops = [[(given, made) for _, made, given in side if given] for side in (old, new)]
    for order in _ORDERS:
        same, moved = _distances(of_samples, order)
        if _is_exact(moved, same) or _is_mostly_closer(moved, same):
            return True
        # Whatever the samples, an op kept the order of its input on one side, and changes it on the other.
        for keeps, changes in itertools.permutations(_distances(pairs, order) for pairs in of_ops):
            if _is_exact(*keeps) and _is_exact(*changes[::-1]):
                return True
    return same_data and _are_reordered_as_a_whole(*(np.array([made for _, made, _ in side]) for side in (old, new)))


def is_reordered_at_random(images: list[Means]) -> bool:
    """Whether an op reordered the channels of some images, and kept those of others."""
    pairs = [(given, made) for _, made, given in images if given]
    distances = (_distances(pairs, order) for order in _ORDERS)
    return any((same < _EXACT * moved).any() and (moved < _EXACT * same).any() for same, moved in distances)


def _distances(pairs: list[tuple[Colour, Colour]], order: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """How far the second of each colourful pair is from the first, and from the first in that order."""
    before, after = np.array(pairs).reshape(-1, 2, 3).swapaxes(0, 1)
    is_colourful = np.abs(before - before[:, order]).max(axis=1) > _VISIBLE
    same, moved = (np.abs(after - one).max(axis=1)[is_colourful] for one in (before, before[:, order]))
    return same, moved


def _is_exact(near: np.ndarray, far: np.ndarray) -> bool:
    return len(near) >= _FEWEST_EXACT and bool((near < _EXACT * far).all())


def _is_mostly_closer(near: np.ndarray, far: np.ndarray) -> bool:
    """The sign test, for samples that were cropped or jittered differently."""
    count, wins = len(near), int((near < far).sum())
    return bool(sum(math.comb(count, more) for more in range(wins, count + 1)) / 2**count < UNLIKELY)


def _are_reordered_as_a_whole(old: np.ndarray, new: np.ndarray) -> bool:
    """For other samples of the same data: the channels differ beyond chance, but not in some other order."""

    def differ(one: np.ndarray) -> bool:
        return any(are_apart(one[:, at] - one[:, at - 1], new[:, at] - new[:, at - 1]) for at in range(3))

    return differ(old) and not all(differ(old[:, order]) for order in _ORDERS)
