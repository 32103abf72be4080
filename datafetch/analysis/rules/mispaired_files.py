"""An input and its target come from files that do not belong together.

Why it matters: Two listings that are unsorted, sorted differently or one file short pair each input with another's
target. The shapes fit, so nothing raises, and the model learns noise.

How it is detected: The names of each sample's files are stripped of what all of their kind have in common. The finding
is that inputs and targets then go by the same names, but are not paired by them. Where both are images, a scan also
checks that inputs fit the targets of their own name better than those that they were given. A second image that is no
target, as in unpaired translation, needs that proof.

When it can be wrong: Files are matched by a table that renumbers them. Names that have nothing in common, a scan of a
small part of the data, and files that are read before the run hide the fault.

Fix: Derive the target's name from the input's, in the place of zipping two listings.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from datafetch.analysis.checks.evidence import NO_STEP, Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.checks.wording import short_path
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import Maker
from datafetch.analysis.signals.file_keys import Key, keys_of
from datafetch.analysis.signals.images.registration import Plane, association
from datafetch.analysis.signals.images.stored_pixels import stored_pixels
from datafetch.records.screen import Screen
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import has_word

# A sample of more than 6 files is a clip or a mosaic, and is skipped. 100,000 samples of a loader are remembered.
_MOST_FILES, _MOST_SAMPLES = 6, 100_000
# Inputs and targets are compared if each has at least 8 files, and 80% of their names occur on both sides.
_FEWEST_FILES, _SAME_NAMES = 8, 0.8
# The pixels of up to 24 pairs are compared. A pairing is the better one if it wins 75% of at least 8 comparisons.
_MOST_COMPARED, _MOSTLY, _FEWEST_COMPARED = 24, 0.75, 8
# A picture and its own second view explain this share of each other's variance, and two photos do not.
_SAME_SCENE = 0.3
_TARGET_WORDS = {
    *("mask", "seg", "segmentation", "label", "target", "gt", "truth", "groundtruth", "annotation", "ann", "depth"),
    *("transcript", "caption", "clean", "txt", "xml", "json", "lab"),
}


class _Sample(NamedTuple):
    index: Any
    files: tuple[str, ...]


class MispairedFiles(Rule):
    code, topic, applies_to = "mispaired-files", Topic.TARGETS, (Has.MASK, Has.REAL_RUN)
    needs = "samples of several files"

    def begin(self) -> None:
        self._samples: dict[LoaderKey, list[_Sample]] = defaultdict(list)
        self._readers: dict[tuple[LoaderKey, int], Maker] = {}  # by the position of a file among its sample's

    def see(self, batch: BatchTrace) -> None:
        samples = self._samples[batch.loader]
        for sample in batch.samples:
            if 2 <= len(sample.files) <= _MOST_FILES and len(samples) < _MOST_SAMPLES:
                samples.append(_Sample(sample.index, sample.files))
                for at, file in enumerate(sample.files):
                    if (batch.loader, at) not in self._readers:
                        self._readers[batch.loader, at] = _reader(sample, file)

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        samples, log = self._samples[batch.loader], batch.logs[0]
        for index, files in zip(log.indices, log.files, strict=False) if len(samples) < _MOST_SAMPLES else ():
            if 2 <= len(files) <= _MOST_FILES:
                samples.append(_Sample(index, files))

    def limit(self, loader: LoaderKey) -> str | None:
        is_full = len(self._samples[loader]) >= _MOST_SAMPLES
        return f"{self.code} compared the names of the first {_MOST_SAMPLES:,} samples." if is_full else None

    def conclude(self) -> Iterator[Verdict]:
        for loader, everything in self._samples.items():
            for count, _ in Counter(len(sample.files) for sample in everything).most_common(1):
                samples = [sample for sample in everything if len(sample.files) == count]
                columns = [{sample.files[at] for sample in samples} for at in range(count)]
                keys = {at: keys_of(files) for at, files in enumerate(columns) if len(files) >= _FEWEST_FILES}
                self.ran |= len(keys) > 1
                found = (self._compare(loader, samples, keys, at) for at in list(keys)[1:])
                yield from [verdict for verdict in found if verdict][:1]

    def _compare(
        self, loader: LoaderKey, samples: list[_Sample], keys: dict[int, dict[str, Key]], at: int
    ) -> Verdict | None:
        """Judge the pairing of the first list of files with the one at a position."""
        first = min(keys)
        ours, theirs = keys[first], keys[at]
        partners = {key: file for file, key in theirs.items()}
        # Neighbouring frames, and the partners of a mixup or a triplet, come from the input's own list.
        is_own_list = not ours.keys().isdisjoint(theirs)
        if is_own_list or len(partners.keys() & ours.values()) < _SAME_NAMES * max(len(ours), len(theirs)):
            return None
        wrong = [
            (sample, partners.get(ours[sample.files[first]]))
            for sample in samples
            if all(keys[other][sample.files[other]] != theirs[sample.files[at]] for other in keys if other != at)
            and theirs[sample.files[at]] != ours[sample.files[first]]
        ]
        triples = [(sample.files[first], sample.files[at], partner) for sample, partner in wrong if partner]
        if not triples:
            return None
        is_target = any(_is_named_a_target(*pair) for pair in (triples[0][:2], triples[0][1::-1]))
        severity = self._severity(triples, is_target, is_partly_right=len(wrong) < _SAME_NAMES * len(samples))
        if severity is None:
            return None
        named = ((sample.index, sample.files[at]) for sample, _ in wrong)
        evidence = Evidence.naming(loader, named, self._readers.get((loader, at), NO_STEP))
        folders = self.context.folders_to_name(loader, (file for sample in samples for file in sample.files))
        one, given, own = (short_path(file, folders) for file in triples[0])
        message = (
            f"Files are paired against their names in {SAMPLES}. {one} goes with {given}, though there is {own}. "
            "Derive one name from the other, in the place of zipping two listings."
        )
        doubt = " Look at a few pairs: the pixels do not settle it." if severity == "info" else ""
        return self.verdict(evidence, severity, message + doubt, judged=len(samples))

    def _severity(self, triples: list[tuple[str, str, str]], is_target: bool, *, is_partly_right: bool) -> str | None:
        """Each triple has an input, the file that it was given, and the one of its own name."""
        compared = triples[:_MOST_COMPARED] if self.context.is_streaming else []
        fits = [found for triple in compared if (found := _fits(*triple))]
        if fits:
            wins = sum(own > given and (is_target or own > _SAME_SCENE) for given, own in fits) / len(fits)
            if wins >= _MOSTLY and (is_partly_right or len(fits) >= _FEWEST_COMPARED):
                return "error"
            if not is_target or sum(given > own for given, own in fits) >= _MOSTLY * len(fits):
                return None
            return "warning" if is_partly_right else "info"
        if not is_target:
            return None
        # One list may simply count from 1.
        return "info" if not is_partly_right and _is_renumbered(triples) else "warning"


def _reader(sample: SampleTrace, file: str) -> Maker:
    reading = (entry for entry in sample.statements if entry.statement and file in entry.statement.files)
    return next(map(Maker.of, reading), NO_STEP)


def _is_named_a_target(other: str, file: str) -> bool:
    return any(has_word(file, {word}) and not has_word(other, {word}) for word in _TARGET_WORDS)


def _is_renumbered(triples: list[tuple[str, str, str]]) -> bool:
    """Whether every target's number is off by the same amount."""
    keys = keys_of({file for _, *files in triples for file in files})
    pairs = [(keys[given][-1:], keys[own][-1:]) for _, given, own in triples]
    if not all(one and other and one[0].isdecimal() and other[0].isdecimal() for one, other in pairs):
        return False
    return len({int(one[0]) - int(other[0]) for one, other in pairs}) == 1


def _fits(*files: str) -> tuple[float, float] | None:
    """How much of the first image each of the two others explains."""
    planes = []
    for file in files:
        if (pixels := stored_pixels(file, ("",))) is None:
            return None
        planes.append(Plane(pixels).small)
    given, own = (max(association(planes[0], one), association(one, planes[0])) for one in planes[1:])
    return given, own
