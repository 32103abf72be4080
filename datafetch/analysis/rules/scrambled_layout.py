"""A reshape stands where a transpose belongs.

Why it matters: The shape is right, so nothing raises, but rows, columns and channels are mixed and the picture is gone.

How it is detected: A step permutes the axes and leaves the numbers in the same order, and no later step undoes that.
Or a colour image is far smoother when its memory is read with the channels at the other end. A tenth of the
samples or a long stretch must show it.

When it can be wrong: Axes of equal size hide the fault. A reshape that regroups an array on purpose looks the same.

Fix: Use `permute` or `transpose`, not `reshape` or `view`.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.evidence import Evidence, first_of_each_loader
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import StatisticsRule, Topic
from datafetch.analysis.checks.wording import shape_text
from datafetch.analysis.lineage.traces import BatchTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.images.relations import fit
from datafetch.records.verdicts import SAMPLES, Verdict

# A step must scramble 60% of a stretch of samples, or else 10% of all samples and at least 16.
_LEAST_PEAK_SHARE, _LEAST_SHARE, _FEWEST_HITS = 0.6, 0.1, 16
# So many numbers show whether a step kept their order.
_MOST_NUMBERS = 4096
# Smoothness means little in an image with a side under 16 pixels. In a larger one, about 32 rows are measured.
_SMALLEST_SIDE, _ROWS_READ = 16, 32
# Read the right way, a scrambled image has less than this share of its roughness.
_SMOOTHER = 0.6


class ScrambledLayout(StatisticsRule):
    code, topic, applies_to = "scrambled-layout", Topic.VALUES, (Has.IMAGE,)

    def see(self, batch: BatchTrace) -> None:
        for trace in batch.traces:
            finals = (final for final in trace.final.values() if final.field.size > 1)
            for version in dict.fromkeys(one for final in finals for one in _without_round_trips(final.history())):
                if len(version.shape) > 1 and version.field.std and not _only_passes_on(version):
                    self.evidence.judged(trace, version.step)
                    if _scrambles(version):
                        self.evidence.hit(trace, version.step, (version.parent and version.parent.shape, version.shape))

    def conclude(self) -> Iterator[Verdict]:
        for evidence in first_of_each_loader(filter(self._is_enough, self.evidence)):
            before, after = evidence.detail
            what = f"turns {shape_text(before)} into {shape_text(after)}" if before else f"gives {shape_text(after)}"
            message = (
                f"{evidence.step.name} {what} without moving the numbers, in {SAMPLES}. "
                "That mixes the axes up. Use permute or transpose, not reshape or view."
            )
            yield self.verdict(evidence, "error", message)

    def _is_enough(self, evidence: Evidence) -> bool:
        is_common = evidence.hits >= _FEWEST_HITS and self.evidence.share(evidence) >= _LEAST_SHARE
        return is_common or self.evidence.peak_share(evidence) >= _LEAST_PEAK_SHARE


def _without_round_trips(history: list[FieldVersion]) -> list[FieldVersion]:
    """A history without a reshape and the later one that undoes it."""
    reshapes = [version for version in history if _is_reshape(version)]
    for at, version in enumerate(reshapes):
        undone = next(
            (later for later in reshapes[at + 1 :] if version.parent and later.shape == version.parent.shape), None
        )
        if undone:
            return [one for one in history if one not in (version, undone)]
    return history


def _only_passes_on(version: FieldVersion) -> bool:
    """Whether its step kept the layout. Collation and ops on PIL images keep a scrambled image so, but make none."""
    given = version.parent
    if given is None:
        return False
    is_collation = bool(given.members) and sorted(given.shape) != sorted(version.shape)
    are_pil = given.field.type.startswith("PIL") and version.field.type.startswith("PIL")
    return given.shape == version.shape or is_collation or are_pil


def _scrambles(version: FieldVersion) -> bool:
    if _is_reshape(version):
        # A reshape may also repair data that was stored in the other order.
        return not (version.parent and _looks_scrambled(version.parent))
    return _looks_scrambled(version)


def _is_reshape(version: FieldVersion) -> bool:
    """Whether the axes are in another order than the parent's, and the numbers are not."""
    given = version.parent
    if given is None or given.shape == version.shape:
        return False
    before, after = ([size for size in one.shape if size > 1] for one in (given, version))
    if before == after or sorted(before) != sorted(after):
        return False
    if given.field.fingerprint == version.field.fingerprint:
        return True
    if version.value is None or given.numbers is None or version.numbers is None:
        return False
    key, step = (_is_reshape, version.field.path), given.field.size // _MOST_NUMBERS | 1
    if key not in version.value.measurements:
        rows = (numbers.reshape(1, -1)[:, ::step].astype(np.float64) for numbers in (given.numbers, version.numbers))
        version.value.measurements[key] = fit(*rows) is not None
    return bool(version.value.measurements[key])


def _looks_scrambled(version: FieldVersion) -> bool:
    """Whether a colour image is far smoother when its memory is read with the channels at the other end."""
    shape = version.shape[-3:]
    is_colour = len(shape) == 3 and (shape[0] == 3) != (shape[2] == 3) and sorted(shape)[1] >= _SMALLEST_SIDE
    if not is_colour or version.numbers is None:
        return False
    image = version.numbers.reshape(-1, *shape)[0]
    if shape[0] == 3:
        own, other = image, image.reshape(*shape[1:], 3).transpose(2, 0, 1)
    else:
        own, other = image.transpose(2, 0, 1), image.reshape(3, *shape[:2])
    return _roughness(other) < _SMOOTHER * _roughness(own)


def _roughness(planes: np.ndarray) -> float:
    """The mean step between neighbours, on pairs of rows that are spread over the image."""
    step = max(1, 2 * planes.shape[1] // _ROWS_READ)
    upper, lower = (planes[:, start : planes.shape[1] - 1 + start : step].astype(np.float32) for start in (0, 1))
    return float(np.abs(upper - lower).mean() + np.abs(upper[..., 1:] - upper[..., :-1]).mean())
