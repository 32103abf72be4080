"""An op writes into the data that the dataset stores.

Why it matters: The next epoch starts from the changed data, so scalings and augmentations pile up as training goes on.

How it is detected: The stored rows of a batch are compared before and after it is loaded. Where the store cannot be
looked into, the sign is that the next epoch loads what an in-place op left.

When it can be wrong: The write is idempotent and meant.

Fix: Copy the sample before changing it, or turn the op's `inplace` off.
"""

from __future__ import annotations

from collections.abc import Iterator

from datafetch.analysis.context import CheckContext
from datafetch.analysis.evidence import NO_STEP, first_of_each_loader
from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import Step
from datafetch.analysis.rule import Rule, Topic
from datafetch.records.log import PROBE
from datafetch.records.verdicts import SAMPLES, Verdict

# What in-place ops left is remembered for so many samples.
_MOST_REMEMBERED = 20_000


class MutatedDataset(Rule):
    code, topic = "mutated-dataset", Topic.ORDER
    depth, needs, every_epoch = PROBE, "scan()", True

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._written: dict[object, tuple[Step, set[int | None]]] = {}  # by sample, the writer and its fingerprints

    def see(self, batch: BatchTrace) -> None:
        self.ran = True
        for sample in batch.samples:
            writer = next((Step.of(entry) for entry in sample.entries if entry.wrote), None)
            if sample.sample in batch.logs[0].rewritten:
                self.evidence.hit(sample, writer or NO_STEP)
            elif writer:
                self._compare_with_earlier(sample, writer)

    def _compare_with_earlier(self, sample: SampleTrace, writer: Step) -> None:
        loader = sample.batch.loader
        key = (loader, None if self.context.fact(loader, "stream") else repr(sample.index))
        loaded = {version.field.fingerprint for version in sample.at("load_sample").values() if version.field.size > 1}
        step, left = self._written.get(key, (writer, set()))
        if loaded & left and sample.batch.origin.epoch:
            self.evidence.hit(sample, step)
        elif len(self._written) < _MOST_REMEMBERED and len(left) < _MOST_REMEMBERED:
            written = (entry.summary for entry in sample.entries if entry.wrote and entry.summary)
            left |= {field.fingerprint for summary in written for field in summary.fields} - loaded
            self._written[key] = writer, left

    def conclude(self) -> Iterator[Verdict]:
        for evidence in first_of_each_loader(self.evidence):
            message = (
                f"{evidence.step.name} writes into the data that the dataset stores, in {SAMPLES}. "
                "The next epoch starts from the changed data. Copy the sample first, or turn inplace off."
            )
            yield self.verdict(evidence, "error", message)
