"""Held-out samples have a near twin, an overlapping window or their subject in train.

Why it matters: The model is scored on other frames of the same videos, other scans of the same patients or other cuts
of the same series. It can recognise them, so its scores are too good.

How it is detected: A scan keeps a small sketch of each sample as it was loaded. Subjects come from a field, a column or
a part of the path with a name such as `patient_id`. Windows overlap if they hold the same stretch of numbers in
different places. A near twin is a picture, a flipped photo or a row of continuous numbers that is far closer to one
training sample than to the next ones. It is a warning for most of the held-out samples, and `info` for fewer. Windows
that only look back into the training period are `info`, and so are users, sessions and groups.

When it can be wrong: The task is to predict more of known subjects, or each split numbers its subjects anew. Twins are
missed if they were cropped or turned by much, and texts are not compared.

Fix: Split by subject, video or time, and only then cut windows, augment or oversample.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from datafetch.analysis.checks.context import HELD_OUT, train_and_held_out
from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import NEEDS_SPLITS, Rule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.class_ids import label_of
from datafetch.analysis.signals.similarity.twins import Twins, overlapping_windows, picture_twins, row_twins
from datafetch.records.identity import numbered
from datafetch.records.log import STATS
from datafetch.records.screen import Screen
from datafetch.records.sketches import MOST_SKETCHED, NO_LABEL, Sketches
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import Kind
from datafetch.values.fields.subjects import GROUPS, NOUNS, PERSONS, subject_in_path, subject_noun, subject_number
from datafetch.values.sketches import sketches_of
from datafetch.values.statistics import text_fingerprint
from datafetch.values.walk import Path

# A warning needs over half of the held-out samples. Twins in under 10% of them, or in fewer than 4, are not reported.
_MOST, _SOME, _FEWEST = 0.5, 0.1, 4
# Windows that were split at random have training windows on both sides. Each side must show in this share of them.
_BOTH_SIDES = 0.25
# Twins are sought for so many held-out samples.
_MOST_QUERIES = 4096
# The kinds of sketch that are made of each kind of input.
_SKETCHES = {
    **dict.fromkeys((Kind.WAVEFORM, Kind.TOKENS), ("window",)),
    Kind.IMAGE: ("picture",),
    Kind.SPECTROGRAM: ("picture", "window"),
    Kind.OTHER: ("picture", "row", "window"),
}


class _Leak(NamedTuple):
    held: np.ndarray  # the sketches that were judged
    found: np.ndarray
    message: str
    may_alarm: bool = True

    @property
    def is_alarm(self) -> bool:
        return bool(self.may_alarm and self.found.mean() > _MOST and self.found.sum() >= _FEWEST)


class GroupLeak(Rule):
    code, topic, applies_to = "group-leak", Topic.SPLITS, (Has.TRAIN, Has.HELD_OUT)
    depth, needs = STATS, f"{NEEDS_SPLITS}, with values"
    compares_ranks, gathers, spans_splits = True, True, False

    def begin(self) -> None:
        self._is_gathered = any(key[3] != "served" for key in self.context.sketches) and not self.context.is_streaming
        self._sketches = self.context.sketches if self._is_gathered or self.context.is_streaming else Sketches()
        self._seen: Counter[LoaderKey] = Counter()
        self._labelled: dict[LoaderKey, bool] = {}  # whether the latest sample in detail had a sure label

    def see(self, batch: BatchTrace) -> None:
        if self._is_gathered or batch.split not in ("train", *HELD_OUT) or batch.origin.sanity:
            return
        for sample in batch.samples:
            self._seen[batch.loader] += 1
            if sample.output and self._seen[batch.loader] <= MOST_SKETCHED:
                self._sketch(sample)

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        log, loader, rank = batch.logs[0], batch.loader, batch.origin.rank
        self._seen[loader] += len(log.indices)
        if loader not in self._labelled or self._seen[loader] > MOST_SKETCHED:
            return
        indices, labels = np.array(numbered(log.indices)), np.full(len(log.indices), NO_LABEL)
        if self._labelled[loader] and (known := self.context.labels_in(batch, screen)):
            labels[list(known)] = list(map(_number_of, known.values()))
        for kind, rows, fingerprints, sketch in screen.sketches:
            if (*loader, rank, kind) in self._sketches:
                contents = np.array(fingerprints, np.uint64) >> np.uint64(32)
                self._sketches.add(
                    loader, rank, kind, index=indices[rows], content=contents, label=labels[rows], **sketch
                )
        if (*loader, rank, "subject") in self._sketches:
            named = [one for one in screen.columns if one.path and subject_noun(str(one.path[-1])) and not one.shape]
            values = [(one.path, dict(zip(one.rows, one.texts or one.lows, strict=False))) for one in named]
            for row, content in zip(screen.finished, screen.contents, strict=True):
                fields = [(path, by_row.get(row)) for path, by_row in values]
                self._add_subject(batch, log.indices[row], log.sources[row], fields, content, int(labels[row]))

    def limit(self, loader: LoaderKey) -> str | None:
        is_cut = self._seen[loader] > MOST_SKETCHED
        return f"group-leak compared only the first {MOST_SKETCHED:,} samples of each rank." if is_cut else None

    def _sketch(self, sample: SampleTrace) -> None:
        batch, label, final = sample.batch, label_of(sample.final, sample.reading), sample.model_input
        number = _number_of(label.value) if label and not label.is_doubtful else NO_LABEL
        self._labelled[batch.loader] = number != NO_LABEL
        loaded = final and _as_loaded(sample, final)
        if loaded and loaded.numbers is not None and loaded.field.std and not (loaded.field.nan or loaded.field.inf):
            kinds = _SKETCHES.get(sample.reading.kinds[sample.reading.model_input or ()], ())
            about = {
                "index": numbered([sample.index]),
                "content": (loaded.field.fingerprint or 0) >> 32,
                "label": number,
            }
            for kind, sketch in sketches_of(loaded.numbers[None], kinds).items():
                self._sketches.add(batch.loader, batch.origin.rank, kind, **about, **sketch)
        fields = (*sample.fields, *(version.field for version in sample.at("load_sample").values()))
        values = [(one.path, one.min if one.text is None else one.text) for one in fields if one.size == 1]
        content = text_fingerprint(repr([one.fingerprint for one in sample.fields]))
        self._add_subject(batch, sample.index, sample.source, values, content, number)

    def _add_subject(
        self,
        batch: BatchTrace,
        index: Any,
        source: str | None,
        fields: list[tuple[Path, Any]],
        content: int,
        label: int,
    ) -> None:
        if subject := min(self._subjects_of(batch.loader, index, source, fields), default=None):
            content = content >> 32 if self.context.fact(batch.loader, "stream") else 0
            about = dict(zip(("noun", "subject", "rest"), subject, strict=True), content=content, label=label)
            self._sketches.add(batch.loader, batch.origin.rank, "subject", index=numbered([index]), **about)

    def _subjects_of(
        self, loader: LoaderKey, index: Any, source: str | None, fields: Iterable[tuple[Path, Any]]
    ) -> Iterator[tuple[int, int, int]]:
        """The noun, number and rest of each subject that is named. Lower nouns are surer."""
        for path, value in fields:
            noun = subject_noun(path[-1]) if path and isinstance(path[-1], str) else None
            if noun and (number := subject_number(str(path[-1]), value)):
                yield NOUNS.index(noun), number, 0
        listed = self.context.fact(loader, "subjects")
        if listed and type(index) is int and (noun := subject_noun(listed["name"])):
            if number := int.from_bytes(bytes.fromhex(listed["numbers"][8 * index : 8 * index + 8]), "little"):
                yield NOUNS.index(noun), number, 0
        elif source and (in_path := subject_in_path(os.sep.join(source.split(os.sep)[-4:]))):
            noun, subject, rest = in_path
            yield NOUNS.index(noun), text_fingerprint(subject) >> 32, text_fingerprint(rest) >> 32 | 1

    def conclude(self) -> Iterator[Verdict]:
        self.ran = self.context.is_streaming
        loaders = list(dict.fromkeys(key[:2] for key in self._sketches if key[3] != "served"))
        for train, other in () if self.ran else train_and_held_out(loaders, every_train=True):
            self.ran = True
            leaks = [leak for leak in self._leaks(train, other) if leak.found.any()]
            if leak := min(leaks, key=lambda leak: not leak.is_alarm, default=None):
                indices = leak.held["index"][leak.found].tolist()
                evidence = Evidence.naming(other, self.context.with_sources(other, indices))
                yield self.verdict(evidence, "warning" if leak.is_alarm else "info", leak.message, len(leak.held))

    def _leaks(self, train: LoaderKey, other: LoaderKey) -> Iterator[_Leak]:
        split = other[0]
        for kind in ("subject", "window", "picture", "row"):
            ours, theirs = self._sketches.of(train, kind), self._sketches.of(other, kind)
            if not (len(ours) and len(theirs)):
                continue
            if kind == "subject":
                yield from _shared_subjects(ours, theirs, split)
            elif kind == "window":
                yield from _shared_stretches(ours, theirs, split)
            else:
                theirs = theirs[:: -(-len(theirs) // _MOST_QUERIES)]
                twins = (picture_twins if kind == "picture" else row_twins)(ours, theirs)
                if twins and twins.found.sum() >= max(_FEWEST, _SOME * len(theirs)):
                    message = (
                        f"The {split} split has near twins in train, in {SAMPLES}. {_example(ours, theirs, twins)} If "
                        "they are frames, copies or views of one thing, its scores will be too good. Split by that "
                        "thing, and augment only afterwards."
                    )
                    yield _Leak(theirs, twins.found, message)


@lru_cache(maxsize=4096, typed=True)
def _number_of(label: object) -> int:
    return text_fingerprint(repr(label)) >> 33


def _as_loaded(sample: SampleTrace, final: FieldVersion) -> FieldVersion:
    """The input before the ops, and before any scaling of its own that the dataset gives it."""
    outputs, history = set(sample.at("load_sample").values()), final.history()
    loaded = next((one for one in reversed(history) if one in outputs and one.field.size > 1), final)
    return next(one for one in history if one is loaded or (one.shape == loaded.shape and one.value))


def _example(ours: np.ndarray, theirs: np.ndarray, twins: Twins) -> str:
    at = int(twins.found.argmax())
    return f"Compare #{theirs['index'][at]} with #{ours['index'][twins.partners[at]]} of train."


def _shared_subjects(ours: np.ndarray, theirs: np.ndarray, split: str) -> Iterator[_Leak]:
    noun = NOUNS[int(theirs["noun"].min())]
    ours, theirs = (side[side["noun"] == NOUNS.index(noun)] for side in (ours, theirs))
    subjects, both = np.unique(ours["subject"]), np.concatenate([ours, theirs])
    # One subject is the name of the whole dataset, and one for each sample is the sample's own name or number.
    if not 1 < len(subjects) < len(ours):
        return
    is_labelled = (both["label"] != NO_LABEL).all()
    counts = {len(np.unique(both[names])) for names in ("subject", "label", ["subject", "label"])}
    names = [side[["subject", "rest"]][side["rest"] != 0] for side in (ours, theirs)]
    is_renumbered = len(names[1]) and np.isin(names[1], names[0]).mean() > _MOST
    if (is_labelled and len(counts) == 1) or is_renumbered:
        return
    found = np.isin(theirs["subject"], subjects)
    shared, total = (len(np.unique(some)) for some in (theirs["subject"][found], theirs["subject"]))
    may_alarm = noun not in GROUPS and (noun not in PERSONS or bool(is_labelled))
    message = (
        f"The {split} split has the same {noun} as train in {SAMPLES}. Train has {shared:,} of its {total:,} {noun} "
        f"ids. If the model is to work on a new {noun}, its scores will be too good: split by {noun}."
    )
    yield _Leak(theirs, found, message, may_alarm)


def _shared_stretches(ours: np.ndarray, theirs: np.ndarray, split: str) -> Iterator[_Leak]:
    before, after = overlapping_windows(ours, theirs)
    found = before.found | after.found
    if found.sum() < _FEWEST or (found.mean() < _SOME and not theirs["is_rich"][found].all()):
        return
    is_among = min(before.found.sum(), after.found.sum()) >= _BOTH_SIDES * found.sum()
    example = _example(ours, theirs, before if before.found.any() else after)
    message = f"Windows of the {split} split overlap those of train, in {SAMPLES}. {example} " + (
        "Its scores will be too good. Split the series by time first, and then cut each part into windows."
        if is_among and found.mean() > _MOST
        else "That is sound if they only look back across the border, and their targets lie beyond it."
    )
    yield _Leak(theirs, found, message, is_among)
