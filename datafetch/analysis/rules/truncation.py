"""A length limit cuts off the end of most samples.

Why it matters: The model never sees how those samples end. A language model loses a part of each answer and its end
token, so it learns to break off or never to stop.

How it is detected: A row has the greatest length of all, and its sample held more tokens or a longer text at an
earlier step. If the samples were tokenised beforehand, rows must pile up on that length while others are shorter, and
must end in another way than those. It is a warning above half of the rows, and else `info`. Packed rows, blocks of a
stream of text, overlapping windows, rows whose rest comes in the next one, and rows that lose only their start are
exempt. With no tokenizer, rows that all have one length may be crops of any sequence, and are `info`. A recording that
is cut while its transcript is not, by a slice or by Whisper's feature extractor, is a warning from 10% of the samples.

When it can be wrong: The start of each text is all that the task needs. If every row was cut beforehand, the fault is
seen only in answers that have no end token, and in texts that begin as sentences and break off.

Fix: Raise the limit, cut the prompt and not the answer, split long samples, or leave them out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from datafetch.analysis.checks.evidence import EvidenceTable
from datafetch.analysis.checks.token_rule import Tally, TokenRule
from datafetch.analysis.signals.audio.transcripts import cut_of_sound, speech_of
from datafetch.analysis.signals.text.lengths import LengthProfile, Shortening
from datafetch.analysis.signals.text.sequences import Sequences
from datafetch.analysis.signals.text.token_history import step_of_ids
from datafetch.records.verdicts import SAMPLES, Verdict

_MOST, _SOME = 0.5, 0.1


class Truncation(TokenRule):
    code = "truncation"

    def begin(self) -> None:
        super().begin()
        self._profiles: dict[Tally, LengthProfile] = defaultdict(LengthProfile)
        self._sounds = EvidenceTable(self.context)  # by the length to which they are cut

    def judge(self, sequences: Sequences) -> None:
        if not (sequences.fields.is_named or sequences.vocabulary.name):
            return
        for speech in speech_of(sequences):
            self._sounds.judged(speech.sample)
            if found := cut_of_sound(speech, self.context.fact(speech.sample.batch.loader, "longest_sound")):
                self._sounds.hit(speech.sample, found[0], found[1], found[1])
        profile = self._profiles[self.tally(sequences, "rows")]
        limit, longest = profile.limit, profile.add(sequences)
        if profile.limit > limit:
            self.tally(sequences, Shortening.SEEN).clear()
            self.tally(sequences, Shortening.POSSIBLE).clear()
        for row, cut in longest:
            # A row that was seen to be cut also counts among those that were possibly cut.
            for kind in (Shortening.SEEN, Shortening.POSSIBLE):
                if cut in (kind, Shortening.SEEN):
                    self.hit(sequences, kind, row.number, partial(step_of_ids, sequences, row), sequences.name)

    def conclude(self) -> Iterator[Verdict]:
        # Silence is trimmed to any length, so only a length that several are cut to is a limit.
        for evidence in (one for one in self._sounds.worst_of_each_loader() if one.hits > 2):
            message = (
                f"{evidence.step.name} keeps the first {evidence.detail:,} samples of the sound in {SAMPLES}, while "
                "the transcript stays whole. The model learns to write what it has not heard. Split or drop them."
            )
            yield self.verdict(evidence, "warning" if self._sounds.share(evidence) >= _SOME else "info", message)
        cut = [(key, self._profiles[tally]) for key, tally in self.tallies.items() if tally in self._profiles]
        cut = sorted((one for one in cut if one[1].cut_rows()), key=lambda one: one[1].cut_rows() / one[1].rows)
        # Each loader is left with its worst field.
        for loader, (path, profile) in {key[0]: (key[1], profile) for key, profile in cut}.items():
            evidence = self.tallies[loader, path, profile.cuts()[-1]].evidence
            is_crop = profile.has_one_length and not self.context.run.vocabularies_of(loader)
            is_most = profile.cut_rows() > _MOST * profile.rows and not is_crop
            advice = "Raise the limit, or split long samples." if is_most else "Check that they can spare it."
            message = (
                f"{evidence.step.name} cuts {evidence.detail} at {profile.limit:,} tokens, which takes the end off "
                f"{SAMPLES}. {advice}"
            )
            yield self.verdict(evidence, "warning" if is_most else "info", message)
