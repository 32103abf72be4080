"""Integer arithmetic or a cast overflows.

Why it matters: The brightest pixels or the loudest samples come out at the other end of the range, so the model trains
on speckles and clicks.

How it is detected: A step's output equals its input, a shift, a gain or the square of it, modulo the range of the
dtype. One such sample is enough. Noise that wraps, and unsigned differences that heap up at both ends, are known by
their distribution only, so they must show in several samples, and in one of 32. Token ids that were stored
too narrowly are known by their negative values, or by a dtype that cannot hold the tokenizer's. An ignore index that is
written into booleans is known by its line.

When it can be wrong: The values are cyclic, and neither called a hue nor wrapped with `%` or `&`. Outside a scan,
only samples with kept values are seen.

Fix: Compute in a wider type, and clip before casting back.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from itertools import permutations

import numpy as np

from datafetch.analysis.checks.evidence import Evidence, EvidenceTable, first_of_each_loader
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Topic, ValuesRule
from datafetch.analysis.checks.wording import span
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.images.relations import Pair, fit_summaries, paired, side_by_side
from datafetch.analysis.signals.text.wrapped_ids import wrapped_ids
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import has_word
from datafetch.values.summary import Field

_NARROW_DTYPES = ("uint8", "int8", "uint16", "int16", "int32")
# With fewer levels than this, as in a mask, a jump from 255 to 0 is a relabelling.
_FEWEST_LEVELS = 12
# Summaries that follow a line this exactly come from a step that only moved or rescaled the numbers.
_EXACT = 1e-4
# The sizes below are shares of the dtype's range. A wrap moves some number by more than this.
_LEAST_JUMP = 0.25
# A cast must explain this share of the numbers, which leaves room for rounding.
_EXPLAINED = 0.98
# About one heavily augmented photo in a thousand looks like wrapped noise. So a finding needs 1 sample in 32, of all or
# of a stretch with 8 hits. It also needs 3 such samples, unless they are half of all.
_LEAST_SHARE, _STRETCH, _FEWEST_HITS = 1 / 32, 8, 3
# A gain is recognised if it wraps at most 64 times, and then lies within 1.5 levels of a straight line.
_MOST_DROPS, _MOST_OFF_LINE = 64, 1.5
# So many levels must lie on each side of a drop. Solarising the two brightest levels looks like a wrap.
_FEWEST_ON_A_SIDE = 4
# A shift or noise moves the numbers this much alike, on a scale where a pure shift is 1.
_COHERENT = 0.6
# A number whose move is within 0.3 of the mean move did not wrap, one beyond 0.7 did, and 0.35..0.65 is unclear.
_NEAR, _MIDDLE, _FAR = 0.3, (0.35, 0.65), 0.7
# Wrapped noise needs over 2% of the numbers unwrapped, 3 wrapped, and under one unclear for every 10 wrapped.
_LEAST_NEAR, _FEWEST_FAR, _MOST_MIDDLE = 0.02, 3, 0.1
# Noise correlates with the input by less than 0.1. Unlike a lookup table, it gives over 3 outputs for each level.
_UNCORRELATED, _OUTPUTS_OF_A_TABLE = 0.1, 3
# In a wrapped difference, 80% of the numbers lie near 0, 0.5% at each of -1, -2 and -3, and 5% jump from the last.
_HEAPED, _LEAST_BELOW_ZERO, _LEAST_JUMPING = 0.8, 0.005, 0.05
# If the top level holds 3 times as many numbers as the next one, they were clipped and did not wrap.
_PILED = 3
# A later statement repairs a wrap if it changes 90% of the wrapped numbers, and under 10% of the others.
_REPAIRED, _UNTOUCHED = 0.9, 0.1
# An assignment to items of a negative number or of an ignore index.
_NO_TRUTH_VALUE = re.compile(r"\]\s*=\s*(-\d+|[\w.]*(?:ignore|void)_?(?:index|idx|label|id))\s*(#.*)?$", re.IGNORECASE)


class Wraparound(ValuesRule):
    code, topic, applies_to = "wraparound", Topic.VALUES, (Has.IMAGE,)
    stretch = _STRETCH

    def begin(self) -> None:
        self._certain: set[Evidence] = set()
        self._stored_ids, self._flags = EvidenceTable(self.context), EvidenceTable(self.context)

    def see(self, batch: BatchTrace) -> None:
        for trace, version, stored_as in wrapped_ids(batch, self.context.run):
            self._stored_ids.hit(trace, version.step, stored_as)
        for trace in batch.traces:
            for version in (one for one in trace.made if one.is_written and one.field.dtype == "bool"):
                if (number := _NO_TRUTH_VALUE.search(version.step.line.text if version.step.line else "")) is not None:
                    self._flags.hit(trace, version.step, number[1], about=version)
            for before, after in trace.changes:
                dtype = next((one.field.dtype for one in (after, before) if one.field.dtype in _NARROW_DTYPES), None)
                if dtype is None or before.field.size != after.field.size or before.members:
                    continue
                self.evidence.judged(trace, after.step)
                if _keeps_distribution(before.field, after.field) or not (pair := _whole_numbers(before, after)):
                    continue
                is_certain = _wraps(*pair, np.iinfo(dtype), is_cast=before.field.dtype != dtype)
                if is_certain is None or (after.step.is_statement and _is_harmless(trace, after, pair)):
                    continue
                evidence = self.evidence.hit(trace, after.step, (before.field, dtype), about=after)
                if is_certain:
                    self._certain.add(evidence)

    def conclude(self) -> Iterator[Verdict]:
        found = first_of_each_loader(filter(self._is_enough, self.evidence))
        for evidence in first_of_each_loader(one for one in self._stored_ids if not found):
            message = (
                f"{evidence.step.name} gives token ids that were stored as {evidence.detail}, which is too narrow for "
                f"them, in {SAMPLES}. The highest have turned into others. Store them again as int32."
            )
            yield self.verdict(evidence, "error", message)
        for evidence in first_of_each_loader(self._flags):
            message = (
                f"{evidence.step.name} writes {evidence.detail} into an array of booleans, where it becomes True, in "
                f"{SAMPLES}. Convert the array to integers first."
            )
            yield self.verdict(evidence, "warning", message)
        for evidence in found:
            given, dtype = evidence.detail
            limits = np.iinfo(dtype)
            message = (
                f"{evidence.step.name} overflows {dtype} in {SAMPLES}. From {span(given.min, given.max)}, what should "
                f"pass {limits.min}..{limits.max} comes out at the other end. Compute in a wider type, and clip."
            )
            yield self.verdict(evidence, "error", message)

    def _is_enough(self, evidence: Evidence) -> bool:
        is_repeated = evidence.hits >= _FEWEST_HITS or 2 * self.evidence.share(evidence) >= 1
        return evidence in self._certain or (is_repeated and self.evidence.peak_share(evidence) >= _LEAST_SHARE)


def _is_harmless(trace: SampleTrace, version: FieldVersion, pair: Pair) -> bool:
    """Whether a statement wraps on purpose, or a later one puts the wrapped numbers right."""
    if syntax_of(version.step.line).operators & {ast.Mod, ast.BitAnd, ast.BitXor} or _is_hue(version, pair):
        return True
    moved = pair[1] - pair[0]
    wrapped = moved > (moved.min() + moved.max()) / 2
    for later in (one for one in trace.made if version in one.inputs and one.shape == version.shape):
        # `later` may carry on another array, as `np.where(a > b, difference, 0)` does.
        then = paired(version.numbers, later.numbers)
        if then is not None and then[0].shape == wrapped.shape and wrapped.any() and not wrapped.all():
            changed = then[0] != then[1]
            # The numbers that wrapped may as well be the majority.
            shares = sorted(changed[part].mean() for part in (wrapped, ~wrapped))
            if shares[0] < _UNTOUCHED and shares[1] > _REPAIRED:
                return True
            if _LEAST_BELOW_ZERO < changed.mean() < _REPAIRED and syntax_of(later.step.line).compares:
                return True
    return False


def _is_hue(version: FieldVersion, pair: Pair) -> bool:
    """Whether only a hue has changed: a plane that is called so, or the first channel of an HSV image."""
    history = version.history()
    if len(pair[0]) == 1:
        return any(has_word(name, ("h", "hue", "angle", "phase")) for one in history for name in one.names)
    texts = " ".join(f"{one.field.type} {one.step.line.text if one.step.line else ''}".lower() for one in history)
    return ("hsv" in texts or "hls" in texts) and np.abs(pair[1] - pair[0])[1:].max() < _LEAST_JUMP * 2 * 256


def _keeps_distribution(before: Field, after: Field) -> bool:
    """Whether the summaries rule a wrap out, as those of a flip or a scaling do, so that no value need be read."""
    line = fit_summaries(before, after, _EXACT)
    # If every number wraps, the output is a shifted input too.
    return line is not None and abs(line.shift[0]) <= _EXACT * (after.std or 0)


def _whole_numbers(before: FieldVersion, after: FieldVersion) -> Pair | None:
    if after.field.size == 1 and before.field.min is not None and after.field.min is not None:
        return np.array([[before.field.min]], float), np.array([[after.field.min]], float)
    if not after.is_float:
        return side_by_side(after)
    # The op may have gone on to convert the bytes that it had wrapped.
    low, high = after.field.min or 0, after.field.max or 0
    if before.field.dtype != "uint8" or not 0 <= low <= high <= 255 or not (pair := side_by_side(after)):
        return None
    made = pair[1] * 255 if high <= 1 else pair[1]
    return (pair[0], made.round()) if np.abs(made - made.round()).max() < 1e-3 else None


def _wraps(before: np.ndarray, after: np.ndarray, limits: np.iinfo, *, is_cast: bool) -> bool | None:
    """`True` if arithmetic proves a wrap, `False` if only the distribution suggests one, and `None` if nothing does."""
    period = float(limits.max - limits.min + 1)
    if np.abs(after - before).max() < _LEAST_JUMP * period:
        return None
    outside = (before <= limits.min - 1) | (before >= limits.max + 1)
    if is_cast and outside.any():
        miss = np.abs(_centred(before - after, period))
        # Clipping a number that is barely outside lands on the near end; wrapping never does.
        if (miss <= 1).mean() > _EXPLAINED and np.median(np.abs(before - after)[outside]) > period / 2:
            return True
    if len(np.unique(before[:, :2048])) < _FEWEST_LEVELS:
        return None
    channels = [_sorted_by_input(one, other) for one, other in zip(before, after, strict=True)]
    if all((np.diff(made) >= 0).all() for _, made in channels):
        return None  # a tone curve, however steep
    by_channel, (before, after) = (before, after), (before.ravel(), after.ravel())
    if _is_wrapped_shift(before, after, period) or any(_is_sawtooth(*channel, period) for channel in channels):
        return True
    if not outside.any() and _is_wrapped_product(before, after, limits):
        return True
    is_difference = (
        limits.min == 0 and _is_wrapped_difference(after, period) and not _is_wrapped_difference(before, period)
    )
    is_suspect = is_difference or _is_wrapped_noise(before, after, period)
    return False if is_suspect and not _swaps_channels(*by_channel, period) else None


def _swaps_channels(before: np.ndarray, after: np.ndarray, period: float) -> bool:
    """Whether the jumps go once the channels are put in another order. A pure colour leaps from 0 to 255 then."""
    orders = list(permutations(range(3)))[1:] if len(before) == 3 else []
    return any((np.abs(after[list(order)] - before) > _FAR * period).sum() < _FEWEST_FAR for order in orders)


def _centred(numbers: np.ndarray, period: float) -> np.ndarray:
    """The numbers modulo the period, around 0."""
    return np.asarray(numbers - period * np.floor(numbers / period + 0.5))


def _sorted_by_input(before: np.ndarray, after: np.ndarray) -> Pair:
    # Outputs are less than 2**33 apart, so this sorts by input and then by output, several times as fast as lexsort.
    order = np.argsort(before + after * 2.0**-34)
    return before[order], after[order]


def _is_wrapped_shift(before: np.ndarray, after: np.ndarray, period: float) -> bool:
    """Whether every number moved by the same amount, but for some that moved by a whole period more."""
    moved = after - before
    low, high = moved.min(), moved.max()
    is_low, is_high = moved == low, moved == high
    return bool(high - low == period and (is_low | is_high).all() and min(is_low.sum(), is_high.sum()) >= _FEWEST_FAR)


def _is_wrapped_product(before: np.ndarray, after: np.ndarray, limits: np.iinfo) -> bool:
    """Whether the output is a square or a whole multiple, which wraps too often for a sawtooth to show."""
    period, given, made = limits.max - limits.min + 1, before.astype(np.int64), after.astype(np.int64)
    odd = np.flatnonzero(given & 1)
    if not odd.size or (given != before).any():
        return False
    factor = (int(made[odd[0]]) * pow(int(given[odd[0]]), -1, period) - limits.min) % period + limits.min
    # Negating the lowest number of a signed type wraps, but one number is no pattern.
    return any(
        not ((exact - made) & (period - 1)).any() and len(np.unique(given[exact != made])) > 1
        for exact in (given * given, given * factor)
    )


def _is_wrapped_difference(numbers: np.ndarray, period: float) -> bool:
    """Whether they are one unsigned array less a like one: a heap around 0, whose negative half lies at the top."""
    signed = _centred(numbers, period)
    if (np.abs(signed) < period / 4).mean() < _HEAPED:
        return False
    above, below = (np.array([(signed == sign * step).mean() for step in (1, 2, 3)]) for sign in (1, -1))
    is_symmetric = above.sum() / 2 < below.sum() < 2 * above.sum()
    is_even = below.min() > _LEAST_BELOW_ZERO and below[0] < _PILED * below[1] and is_symmetric
    return bool(is_even and (np.abs(np.diff(numbers)) > (1 - _LEAST_JUMP) * period).mean() > _LEAST_JUMPING)


def _is_wrapped_noise(before: np.ndarray, after: np.ndarray, period: float) -> bool:
    """Whether most numbers moved about alike, some by a whole period more, and next to none in between."""
    moved = after - before
    if np.ptp(moved) < _FAR * period or 2 * np.count_nonzero(moved) < moved.size or not moved.sum():
        return False
    angles = (moved * (2 * np.pi / period)).astype(np.float32)
    turn = complex(np.cos(angles).mean(), np.sin(angles).mean())
    if abs(turn) < _COHERENT:
        return False
    rest = moved - np.angle(turn) * period / (2 * np.pi)
    distance = np.abs(rest) / period
    far, middle = (distance > _FAR).sum(), ((distance >= _MIDDLE[0]) & (distance <= _MIDDLE[1])).sum()
    if (distance < _NEAR).mean() <= _LEAST_NEAR or far < _FEWEST_FAR or middle >= _MOST_MIDDLE * far:
        return False
    # What was added must not depend on what it was added to, as it does in an inversion or a blur.
    rest = _centred(rest, period)
    is_a_table = len(np.unique(before + 1j * after)) <= _OUTPUTS_OF_A_TABLE * len(np.unique(before))
    return bool(rest.std() < 1 or (not is_a_table and abs(np.corrcoef(rest, before)[0, 1]) < _UNCORRELATED))


def _is_sawtooth(before: np.ndarray, after: np.ndarray, period: float) -> bool:
    """Whether the output climbs with the sorted input along one line, but for drops of a whole period, as a gain's."""
    drops = np.count_nonzero(np.abs(np.diff(after)) > period / 2)
    if not 0 < drops <= _MOST_DROPS:
        return False
    straight = np.unwrap(after, period=period)
    beyond = straight != after
    levels = [len(np.unique(part)) for part in (before[beyond], before[~beyond])]
    if min(levels) < _FEWEST_ON_A_SIDE or sum(levels) < _FEWEST_LEVELS:
        return False
    slope, shift = np.polyfit(before - before.mean(), straight, 1)
    return bool(np.abs(straight - slope * (before - before.mean()) - shift).max() <= _MOST_OFF_LINE)
