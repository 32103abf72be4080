"""A length limit cuts off the end of most samples.

Why it matters: The model never sees how those samples end. A language model loses a part of each answer and its end
token, so it learns to break off or never to stop.

How it is detected: A row has the greatest length of all, and its sample held more tokens or a longer text at an
earlier step. If the samples were tokenised beforehand, rows must pile up on that length while others are shorter, and
must end in another way than those. It is a warning above half of the rows, and else `info`. Packed rows, blocks of a
stream of text, overlapping windows, and rows that lose only their start are exempt.

When it can be wrong: The start of each text is all that the task needs. If every row was cut beforehand, and none is
shorter, the fault is missed.

Fix: Raise the limit, cut the prompt and not the answer, split long samples, or leave them out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from datafetch.analysis.context import CheckContext
from datafetch.analysis.evidence import Evidence
from datafetch.analysis.signals.lengths import Cut, LengthProfile
from datafetch.analysis.signals.sequences import Sequences
from datafetch.analysis.signals.token_history import step_of_ids
from datafetch.analysis.token_rule import Tally, TokenRule
from datafetch.records.verdicts import SAMPLES, Verdict

_MOST = 0.5


class Truncation(TokenRule):
    code = "truncation"

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._profiles: dict[Tally, LengthProfile] = defaultdict(LengthProfile)

    def judge(self, sequences: Sequences) -> None:
        if not (sequences.fields.is_named or sequences.vocabulary.name):
            return
        profile = self._profiles[self.tally(sequences, "rows")]
        limit, longest = profile.limit, profile.add(sequences)
        if profile.limit > limit:
            self.tally(sequences, Cut.SEEN).clear()
            self.tally(sequences, Cut.POSSIBLE).clear()
        for row, cut in longest:
            # The second tally holds the rows of the first too.
            for kind in {Cut.SEEN: (Cut.SEEN, Cut.POSSIBLE), Cut.POSSIBLE: (Cut.POSSIBLE,), Cut.WHOLE: ()}[cut]:
                self.hit(sequences, kind, row.number, partial(step_of_ids, sequences, row), sequences.name)

    def conclude(self) -> Iterator[Verdict]:
        worst: dict[object, tuple[float, Evidence, int]] = {}
        for (loader, path, _), tally in self.tallies.items():
            profile = self._profiles.get(tally)
            if profile and profile.cut_rows():
                found = profile.cut_rows() / profile.rows, self.tallies[loader, path, profile.cuts()[-1]].evidence
                worst[loader] = max(
                    worst.get(loader, (0.0, *found[1:], 0)), (*found, profile.limit), key=lambda one: one[0]
                )
        for share, evidence, limit in worst.values():
            message = (
                f"{evidence.step.name} cuts {evidence.detail} at {limit:,} tokens, which takes the end off {SAMPLES}. "
            )
            message += "Raise the limit, or split long samples." if share > _MOST else "Check that they can spare it."
            yield self.verdict(evidence, "warning" if share > _MOST else "info", message)
