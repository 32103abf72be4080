"""Audio of several rates, or of another rate than is assumed, reaches the model without being resampled.

Why it matters: The model hears those clips too slow and low, or too fast and high, and nothing raises.

How it is detected: A scan reads each sound file's rate from its header. A rate that the sample itself carries counts
too. The first clips of each rate are followed through the steps, to see whether each step cut them or resampled them.
The rates that come out are compared with each other, across splits too, and with those that the dataset, its
transforms, its feature extractor or the model were set up for.

When it can be wrong: The model resamples, or takes any rate. If the batch carries the rates, the finding is `info`.
Files other than WAV are read only if the pipeline has imported soundfile. A statement that resamples and also cuts
off the start is not followed.

Fix: Resample every clip from its own rate to one rate, as soon as it is read.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.rule import Topic, ValuesRule
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.audio.resampling import channels_of, is_excerpt, is_wave, rate_ratio
from datafetch.records.screen import Screen
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import is_sample_rate
from datafetch.values.sound_files import is_sound, read_sound
from datafetch.values.summary import Field

# Limits on cost: the clips of each rate that are followed, the frames read of a clip, and the rates told apart.
_MOST_FOLLOWED, _MOST_FRAMES, _MOST_RATES = 6, 1 << 20, 64
# Rates within this share of each other are the same, as lengths are rounded.
_SAME_RATE = 0.01
# Features whose size for each frame of the wave differs by less than this share were made with one hop length.
_SAME_HOP = 0.05


@dataclass
class _Clips:
    """The clips of one loader that were stored at one rate."""

    evidence: Evidence
    rates: list[float | None] = field(default_factory=list)  # at which the followed ones came out
    densities: list[float] = field(default_factory=list)  # the size of their features, for each frame of the wave
    claimed: int | None = None  # the rate that the finished sample says it has
    is_carried: bool = False  # whether the batch tells the model the rate

    @property
    def rate(self) -> int | None:
        """That at which they reach the model. There is none under an augmentation that changes the speed."""
        known = [rate for rate in self.rates if rate]
        is_steady = known and 2 * len(known) >= len(self.rates) and _is_same(min(known), max(known))
        return int(float(f"{median(known):.4g}")) if is_steady else None


class SampleRate(ValuesRule):
    code, topic = "sample-rate", Topic.VALUES

    def begin(self) -> None:
        self._clips: dict[tuple[LoaderKey, int], _Clips] = {}

    def see(self, batch: BatchTrace) -> None:
        for sample in batch.samples if batch.has_values else ():
            # Only a scan is sure to run where the files are.
            names = [*sample.files, sample.source or ""] if self.context.is_streaming else []
            file = next(filter(is_sound, names), None)
            sound = read_sound(file) if file else None
            rate = sound.rate if sound else _rate_among(_loaded_fields(sample))
            if rate and sample.output and (len(self._clips) < _MOST_RATES or (batch.loader, rate) in self._clips):
                self._see_clip(sample, rate, file if sound else None)

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        """Name the clips of the rates that have been followed. A file of a new rate stands out, and so is followed."""
        log = batch.logs[0]
        for row in screen.finished if self._clips else ():
            file = next(filter(is_sound, (*log.files_of(row), log.sources[row] or "")), None)
            if (sound := file and read_sound(file)) and (clips := self._clips.get((batch.loader, sound.rate))):
                clips.evidence.add_rows(batch, [row])

    def _see_clip(self, sample: SampleTrace, rate: int, file: str | None) -> None:
        key = (sample.batch.loader, rate)
        clips = self._clips.get(key)
        if clips is None or len(clips.rates) < _MOST_FOLLOWED:
            waves, final = _waves_of(sample)
            if not (waves and final):
                return
            clips = self._clips.setdefault(key, _Clips(Evidence(key[0], waves[0].step)))
            is_followed = final is not waves[-1] or _reaches_batch(sample, final)
            clips.rates.append(_rate_after(waves, rate, file) if is_followed else None)
            if final is not waves[-1]:
                clips.densities.append(final.field.size / max(waves[-1].shape))
            clips.claimed = _rate_among(sample.fields)
            ends = sample.batch.collated.fields if sample.batch.collated else sample.fields
            clips.is_carried |= any(_may_be_rates(one, rate) for one in ends)
        clips.evidence.add([sample])

    def conclude(self) -> Iterator[Verdict]:
        known = [(stored, clips, clips.rate) for (_, stored), clips in self._clips.items() if clips.rate]
        usual = max(known, key=lambda one: sum(two[1].evidence.hits for two in known if two[2] == one[2]), default=None)
        for loader in dict.fromkeys(clips.evidence.loader for _, clips, _ in known):
            assumed = dict(self.context.fact(loader, "sample_rates", {}))
            if (model := self.context.run.model) and model.sample_rate and not model.is_wrapped:
                assumed = {model.name: model.sample_rate}
            own = [one for one in known if one[1].evidence.loader == loader]
            claims = [clips.claimed for stored, clips, _ in own if clips.claimed not in (None, stored)]
            assumed = assumed or ({"the sample": claims[0]} if claims else {})
            unexpected = [
                one for one in own if assumed and not any(_is_same(one[2], rate) for rate in assumed.values())
            ]
            if unexpected:
                name, rate = list(assumed.items())[-1]
                yield self._verdict(unexpected, f"{name} says {rate:,} Hz", is_sure=True)
            elif usual and (odd := [one for one in own if not _is_same(one[2], usual[2])]):
                densities = [median(one[1].densities) for one in (usual, odd[0]) if one[1].densities]
                is_sure = not densities or math.isclose(min(densities), max(densities), rel_tol=_SAME_HOP)
                is_sure &= not any(clips.is_carried for _, clips, _ in odd)
                where = "" if usual[1].evidence.loader == loader else f" of {usual[1].evidence.loader[0]}"
                yield self._verdict(odd, f"most clips{where} have {usual[2]:,} Hz", is_sure=is_sure)

    def _verdict(self, groups: list[tuple[int, _Clips, int]], but: str, *, is_sure: bool) -> Verdict:
        evidence = Evidence.joined([clips.evidence for _, clips, _ in groups])
        rates = " or ".join(
            f"{stored:,} Hz" if _is_same(stored, rate) else f"{rate:,} Hz (resampled from {stored:,})"
            for stored, _, rate in groups
        )
        message = (
            f"Audio reaches the model at {rates} in {SAMPLES}, but {but}. It sounds too slow or too fast. Resample "
            f"each clip from its own rate{'' if is_sure else ', unless a later step does'}."
        )
        return self.verdict(evidence, "warning" if is_sure else "info", message)


def _is_same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_SAME_RATE)


def _rate_among(fields: Iterable[Field]) -> int | None:
    rates = (one.min for one in fields if one.size == 1 and one.path and is_sample_rate(str(one.path[-1]), one.min))
    return next((int(rate) for rate in rates if rate), None)


def _loaded_fields(sample: SampleTrace) -> Iterator[Field]:
    """The fields of a sample that holds a wave, earliest first."""
    if any(version.field.size > 1 and is_wave(version.shape) for version in sample.made):
        yield from (version.field for version in sample.made)
        for entry in sample.statements:
            names = entry.statement.names if entry.statement else ()
            yield from entry.summary.fields if entry.summary and len(names) > 1 else ()


def _may_be_rates(field: Field, rate: int) -> bool:
    is_small = field.size <= 4096 and len(field.shape or ()) <= 1 and "float" not in (field.dtype or field.type)
    return is_small and field.min is not None and 4000 <= field.min <= rate <= (field.max or 0)


def _waves_of(sample: SampleTrace) -> tuple[list[FieldVersion], FieldVersion | None]:
    """The waves that led to the model's input, and that input, which may be features of the last wave."""
    for final in filter(None, (sample.model_input, *sample.final.values())):
        if waves := [one for one in final.history() if is_wave(one.shape)]:
            return waves, final
    return [], None


def _rate_after(waves: list[FieldVersion], rate: float, file: str | None) -> float | None:
    """The rate of the last wave, given that of the file or else of the first wave."""
    sound = read_sound(file, _MOST_FRAMES) if file else None
    before, frames = (sound.start.astype(float), sound.frames) if sound and sound.start is not None else (None, 0)
    for wave in waves:
        if wave.numbers is not None:
            after = channels_of(wave.numbers)
            if (ratio := 1.0 if before is None else rate_ratio(before, after, rate, frames)) is None:
                return None
            rate, before, frames = rate * ratio, after[:, :_MOST_FRAMES], after.shape[1]
    return None if waves[-1].numbers is None else rate


def _reaches_batch(sample: SampleTrace, final: FieldVersion) -> bool:
    """Whether collation and the hooks hand a wave on without resampling it. Features that they make of it count."""
    batch = sample.batch.collated
    if (
        batch is None
        or final.numbers is None
        or any(one.fingerprint == final.field.fingerprint for one in batch.fields)
    ):
        return True
    stacked = [one for one in batch.final.values() if is_wave(one.sample_shape) and one.numbers is not None]
    if not stacked:
        return any(len(one.sample_shape) >= 2 for one in batch.final.values()) and not _resamples_later(sample)
    rows = (channels_of(row)[0] for one in stacked[:2] if one.numbers is not None for row in one.numbers[:64])
    return any(is_excerpt(row, channels_of(final.numbers)[0]) for row in rows)


def _resamples_later(sample: SampleTrace) -> bool:
    """A collator that is told each clip's rate may use it."""
    return any(one.size == 1 and (one.min or 0) >= 4000 for one in sample.fields)
