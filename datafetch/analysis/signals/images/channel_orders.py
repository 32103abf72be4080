"""Whether the model's input is RGB or BGR at each of its steps."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.analysis.signals.images.registration import correlation
from datafetch.analysis.signals.images.relations import channel_count
from datafetch.analysis.signals.images.stored_pixels import file_of, stored_pixels
from datafetch.values.thumbnails import POINTS, cell_means, pixel_grids

# A way of reading treats all files alike, so this many samples of each are enough.
_MOST_FOLLOWED = 12
# Pictures are compared at this size.
_SIDE = 16
# Correlations: two pictures show the same scene; their red less blue is the same, or its opposite.
_SAME_SCENE, _SAME_TINT = 0.9, 0.7
# Red and blue, each in its own standard deviations, differ by less than this in a grey picture.
_LEAST_TINT = 0.03
# So many samples, and this share of those whose order is known, must agree.
FEWEST_AGREEING, AGREEING = 3, 0.9
# Where the pixels cannot be compared, a step is trusted to keep the order unless its code or name has one of these.
_MAY_REVERSE = re.compile(r"bgr|2rgb|to_?rgb|cvt|channel|swap|flip\(|::\s*-1|2,\s*1,\s*0", re.IGNORECASE)
_OPENCV_READER = re.compile(r"\b(cv2?|mmcv)\.im(read|decode|frombytes)$")


class Order(NamedTuple):
    """The order of one version's channels, and the step that put them so."""

    version: FieldVersion
    is_bgr: bool
    since: Maker


class ChannelOrders:
    """Follows the first samples of each way of reading, from the file to the model."""

    def __init__(self) -> None:
        self.latest: list[tuple[SampleTrace, list[Order]]] = []  # of the last batch, each as far as it is known
        self._batch: BatchTrace | None = None
        self._followed: Counter[object] = Counter()
        self._final: dict[LoaderKey, Counter[bool]] = defaultdict(Counter)
        self._steps: dict[object, Maker] = {}

    def see(self, batch: BatchTrace, *, may_read_files: bool) -> None:
        if batch is self._batch:
            return
        self._batch, self.latest = batch, []
        for row, sample in enumerate(batch.finished):
            history = list(filter(_is_colour, sample.picture.history())) if sample.picture else []
            if not history or history[0].value is None:
                continue
            self._followed[key := (batch.loader, history[0].step.key)] += 1
            if self._followed[key] > _MOST_FOLLOWED:
                continue
            collated = batch.delivered.picture if batch.delivered else None
            history += filter(_is_colour, collated.history() if collated else ())
            orders = _orders(sample, row, history, may_read_files)
            self.latest.append((sample, orders))
            if orders and orders[-1].version is history[-1]:
                self._final[batch.loader][orders[-1].is_bgr] += 1
                self._steps[batch.loader, orders[-1].is_bgr] = orders[-1].since

    def final(self, loader: LoaderKey) -> tuple[bool, Maker] | None:
        """Whether a loader's batches are BGR, and since which step, if its samples agree."""
        votes = self._final[loader]
        for is_bgr, count in votes.items():
            if count >= max(FEWEST_AGREEING, AGREEING * votes.total()):
                return is_bgr, self._steps[loader, is_bgr]
        return None


def _is_colour(version: FieldVersion) -> bool:
    return version.is_picture and len(version.sample_shape) == 3 and channel_count(version.sample_shape) == 3


def _orders(sample: SampleTrace, row: int, history: list[FieldVersion], may_read_files: bool) -> list[Order]:
    """The order at each version, up to the first at which it cannot be told."""
    before = _thumbnail_of(history[0], row)
    is_bgr = None if before is None else _loads_bgr(sample, history[0], before, may_read_files)
    if before is None or is_bgr is None:
        return []
    orders = [Order(history[0], is_bgr, history[0].step)]
    for version in history[1:]:
        after, last = _thumbnail_of(version, row), orders[-1]
        reverses = None if before is None or after is None else _is_reversed(before, after)
        if reverses is None and _may_reverse(version.step):
            break
        orders.append(Order(version, last.is_bgr != bool(reverses), version.step if reverses else last.since))
        before = after
    return orders


def _loads_bgr(sample: SampleTrace, loaded: FieldVersion, thumbnail: np.ndarray, may_read_files: bool) -> bool | None:
    """By comparison with the file or, failing that, by the reader."""
    file = file_of(sample, loaded) if may_read_files else None
    stored = stored_pixels(file, ("RGB",)) if file else None
    if stored is not None and (is_reversed := _is_reversed(_thumbnail(stored[..., :3]), thumbnail)) is not None:
        return is_reversed
    if _tint(thumbnail).std() < _LEAST_TINT:
        return None
    calls = syntax_of(loaded.step.line).calls if loaded.step.is_statement else ()
    # Any other call around the reader might convert the colours.
    if calls and _OPENCV_READER.search(calls[0]):
        return None if _may_reverse(loaded.step) or "RGB" in str(loaded.step.line) else True
    return False if loaded.field.type == "PIL RGB" and any(call.endswith("Image.open") for call in calls) else None


def _may_reverse(step: Maker) -> bool:
    text = step.line.text if step.is_statement and step.line else step.op.name if step.op else ""
    return bool(_MAY_REVERSE.search(text))


def _thumbnail_of(version: FieldVersion, row: int) -> np.ndarray | None:
    numbers = version.numbers
    if numbers is None or (version.is_batch and row >= len(numbers)):
        return None
    return _thumbnail(numbers[row] if version.is_batch else numbers)


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    """A small copy with the channels first, each standardised, so that no scaling of a channel changes it."""
    small = cell_means(np.moveaxis(pixel_grids(pixels[None], _SIDE * POINTS, _SIDE * POINTS)[0], -1, 0))
    small = small - small.mean(axis=(1, 2), keepdims=True)
    return np.asarray(small / (small.std(axis=(1, 2), keepdims=True) + 1e-30))


def _tint(thumbnail: np.ndarray) -> np.ndarray:
    return np.asarray(thumbnail[0] - thumbnail[2])


def _is_reversed(before: np.ndarray, after: np.ndarray) -> bool | None:
    """Whether red and blue have changed places. It is `None` for a grey picture, and for one that has moved."""
    turns = [np.rot90(one, count, (1, 2)) for one in (before, before[..., ::-1]) for count in range(4)]
    turned = max(turns, key=lambda one: float((one[1] * after[1]).sum()))
    if correlation(turned[1], after[1]) < _SAME_SCENE or min(_tint(one).std() for one in (turned, after)) < _LEAST_TINT:
        return None
    likeness = correlation(_tint(turned), _tint(after))
    return likeness < 0 if abs(likeness) > _SAME_TINT else None
