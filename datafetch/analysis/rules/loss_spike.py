"""A batch makes the loss jump, or makes it NaN or inf.

Why it matters: One such step can undo hours of training, and a corrupt sample will do so again in each epoch.

How it is detected: `DataMonitor` and `watch` tie each loss to its batch. A spike is a loss that is not finite, or
several times above the last 50. Samples that were in every such batch are named apart.

When it can be wrong: The optimizer, not the batch, is to blame.

Fix: Look at the samples with `replay()`. If they are sound, lower the learning rate or clip the gradients.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from datafetch.analysis.checks.evidence import NO_STEP
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.checks.wording import sample_name
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.records.verdicts import SAMPLES, Verdict

_SUSPECTS_IN_A_MESSAGE = 3


class LossSpike(Rule):
    code, topic, applies_to = "loss-spike", Topic.LOOP, (Has.TRAIN, Has.REAL_RUN)
    remedy = "train with DataMonitor or watch(), which see the loss"
    needs, every_epoch, spans_splits = "DataMonitor or watch()", True, False

    def begin(self) -> None:
        self.ran = self.context.run.losses > 0
        self._spikes = {spike.origin: spike for spike in self.context.spikes}
        self._loaders: set[LoaderKey] = set()
        self._suspects: Counter[tuple[LoaderKey, str, str | None]] = Counter()

    def see(self, batch: BatchTrace) -> None:
        self._loaders.add(batch.loader)
        if spike := self._spikes.pop(batch.origin, None):
            self.evidence.of(batch.loader, NO_STEP, math.isfinite(spike.loss), spike).add(batch.samples)
            self._suspects.update({(batch.loader, repr(one.index), one.source) for one in batch.samples})

    def conclude(self) -> Iterator[Verdict]:
        for origin, spike in self._spikes.items():
            # Its batch went unrecorded, as under every=n.
            if origin[:2] in self._loaders:
                self.evidence.of(origin[:2], NO_STEP, math.isfinite(spike.loss), spike).add([])
        for evidence in self.evidence:
            spike, hits = evidence.detail, evidence.hits
            before = "" if spike.usual is None else f", from about {spike.usual:.3g},"
            place = f"epoch {spike.origin.epoch}, batch {spike.origin.batch}"
            evidence.first_step = spike.step
            place = place if spike.step is None else f"step {spike.step} ({place})"
            message = f"The loss went to {spike.loss:.3g}{before} at {place}"
            message += f", and jumped {hits - 1:,} more times" if hits > 1 else ""
            always = [key[1:] for key, count in self._suspects.items() if (key[0], count) == (evidence.loader, hits)]
            folders = self.context.folders_to_name(evidence.loader, (file for _, file in always))
            names = (sample_name(*sample, folders) for sample in always[:_SUSPECTS_IN_A_MESSAGE])
            hint = f" Every one of those batches held {', '.join(names)}."
            message += f", in {SAMPLES}.{hint if hits > 1 and always else ''} Look at them with"
            message += (
                " replay()." if spike.step is None else f": {self.context.replay_command(evidence.loader, spike.step)}"
            )
            yield self.verdict(evidence, "warning" if math.isfinite(spike.loss) else "error", message, judged=0)
