"""Loading or a conversion saturates the data.

Why it matters: Pillow's `convert("RGB")` cuts a 16-bit image off at 255, so it loads nearly white. A clamp or a cast on
the wrong scale does the same to pictures and sound. The detail is gone, and nothing raises.

How it is detected: A scan compares a loaded image that reaches white with its file, if that holds more than 8 bits. In
any step, the finding is a field of which half is cut off at 255, 1 or 32767 from four times as much, or a tenth where
wide integers become bytes; or floats within -1..1 that a cast cuts down to whole numbers. A picture that was stored
white is not reported.

When it can be wrong: A window of the values is meant, and happens to end at one of those limits.

Fix: Scale the data to the range first, as with `image >> 8` for 16 bits, or keep the wider type.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.evidence import EvidenceTable, first_of_each_loader
from datafetch.analysis.checks.rule import Topic, ValuesRule
from datafetch.analysis.checks.wording import span
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.images.relations import fit_summaries, is_comparison, side_by_side
from datafetch.analysis.signals.images.stored_pixels import file_of, stored_pixels
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import Kind
from datafetch.values.statistics import FEW

_LIMITS = (1, 255, 32767)
_WIDE_FILES, _WIDE_MODES = (".png", ".tif", ".tiff", ".pgm"), ("I", "F")
# A clamp must cut off half of a field. A tenth is enough where wide integers become bytes, as that is never meant.
_CLAMPED, _CONVERTED = 0.5, 0.1
# An augmentation overshoots the range by less than this factor.
_OVERSHOOT = 4
# Shares that two ways of counting give may differ by this much, which allows for resampling.
_SAME_SHARE = 0.05
# A loader's first 32 files are opened. Later ones are opened only if the picture's mean is at least 70% of white.
_FIRST_FILES, _BRIGHT = 32, 0.7
# A random gain clips now and then, so a step must clip half of all samples, or half of a stretch with 16 hits.
_STRETCH, _LEAST_SHARE = 16, 0.5


class ClippedValues(ValuesRule):
    code, topic = "clipped-values", Topic.VALUES
    stretch = _STRETCH

    def begin(self) -> None:
        self._certain = EvidenceTable(self.context)
        self._opened: Counter[LoaderKey] = Counter()

    def see(self, batch: BatchTrace) -> None:
        for trace in batch.traces if batch.has_values else ():
            for final in trace.of_kind(Kind.IMAGE, Kind.WAVEFORM).values():
                history = final.history()
                if trace.sample is not None and self.context.is_streaming:
                    self._compare_with_file(trace, history[0])
                for version in history:
                    self._judge_step(trace, version)

    def _judge_step(self, trace: SampleTrace, after: FieldVersion) -> None:
        before = after.parent
        if before is None or before.members:
            return
        self.evidence.judged(trace, after.step)
        if what := _cut_off(before, after) or _truncated(before, after):
            table = self._certain if _narrows(before, after) else self.evidence
            table.hit(trace, after.step, what, about=after)

    def _compare_with_file(self, sample: SampleTrace, loaded: FieldVersion) -> None:
        white, mean = loaded.field.max, loaded.field.mean or 0
        file = file_of(sample, loaded) if white in (0, 1, 255) else None
        if white is None or file is None or not file.lower().endswith(_WIDE_FILES):
            return
        self._opened[sample.batch.loader] += 1
        if self._opened[sample.batch.loader] > _FIRST_FILES and mean < _BRIGHT * white and not any(self._certain):
            return
        stored = stored_pixels(file, _WIDE_MODES)
        if stored is None or not _has_tones(stored):
            return
        found, beyond = f"the file's {span(stored.min(), stored.max())}", float((stored > 255).mean())
        if beyond >= _CONVERTED and white and _is_clipped(stored, loaded):
            self._certain.hit(sample, loaded.step, f"cuts {found} off at 255, which turns {beyond:.0%} of it white")
        elif stored.dtype.kind == "f" and 0 < stored.max() <= 1 and white <= 1 and loaded.field.dtype == "uint8":
            self._certain.hit(sample, loaded.step, f"casts {found} to whole numbers, which leaves it black")

    def conclude(self) -> Iterator[Verdict]:
        common = (one for one in self.evidence if self.evidence.peak_share(one) >= _LEAST_SHARE)
        for evidence in first_of_each_loader([*self._certain, *common]):
            message = f"{evidence.step.name} {evidence.detail}, in {SAMPLES}. Scale it to the range first."
            yield self.verdict(evidence, "error", message)


def _has_tones(numbers: np.ndarray) -> bool:
    """Whether it is no mask, which people do cut off to make it binary."""
    return len(np.unique(numbers.ravel()[:: numbers.size // 4096 | 1])) > FEW


def _is_clipped(stored: np.ndarray, loaded: FieldVersion) -> bool:
    """Whether the loaded picture has the brightness and the share of white that cutting the file off gives."""
    white, numbers = loaded.field.max or 1, loaded.numbers
    is_as_bright = abs((loaded.field.mean or 0) / white - stored.clip(0, 255).mean() / 255) < _SAME_SHARE
    at_top = float((numbers == white).mean()) if numbers is not None else 0.0
    # A page that is white in the file is white after a proper scaling too.
    return bool(is_as_bright and at_top > (stored >= 255).mean() / 2 and _loses_tones(stored, 255))


def _loses_tones(numbers: np.ndarray, limit: float) -> bool:
    """Whether most of what lies beyond the limit is well below the highest number, and so was not at the top before."""
    beyond = numbers[numbers >= limit]
    return bool(beyond.size and (beyond < (1 - _SAME_SHARE) * beyond.max()).mean() > _CLAMPED)


def _narrows(before: FieldVersion, after: FieldVersion) -> bool:
    return before.field.dtype in ("uint16", "int32", "uint32") and after.field.type.startswith("PIL")


def _cut_off(before: FieldVersion, after: FieldVersion) -> str | None:
    given, limit = before.field, after.field.max or 0
    if limit not in _LIMITS or (given.max or 0) < _OVERSHOOT * limit or fit_summaries(given, after.field):
        return None
    # Pictures that are clamped to 0..1 are the matter of `value-range`.
    if (
        limit == 1 and after.is_picture and (before.is_float or (given.max or 0) <= 255)
    ) or after.field.dtype == "bool":
        return None
    if before.numbers is None or after.numbers is None:
        return None
    is_signed = (after.field.min or 0) <= -limit
    old, new = (np.abs(one.astype(np.float32)) if is_signed else one for one in (before.numbers, after.numbers))
    beyond, at_top = float((old >= limit).mean()), float((new >= limit).mean())
    is_enough = at_top >= (_CONVERTED if _narrows(before, after) else _CLAMPED) and abs(beyond - at_top) < _SAME_SHARE
    is_thresholded = is_comparison(after) and 0 < len(after.levels or ()) <= 2
    if not (is_enough and _has_tones(old) and _loses_tones(old, limit)) or is_thresholded:
        return None
    return f"cuts {span(given.min, given.max)} off at {limit:g}, which saturates {at_top:.0%} of it"


def _truncated(before: FieldVersion, after: FieldVersion) -> str | None:
    given = before.field
    is_cast = before.is_float and "int" in (after.field.dtype or "") and (after.field.max or 0) <= 1
    if not is_cast or max(-(given.min or 0), given.max or 0) > 1 or not (pair := side_by_side(after)):
        return None
    if not (_has_tones(pair[0]) and np.array_equal(np.trunc(pair[0]), pair[1])) or syntax_of(after.step.line).compares:
        return None
    return f"casts {span(given.min, given.max)} to {after.field.dtype}, which leaves next to nothing but 0"
