"""An op or a statement writes into the data that the dataset stores.

Why it matters: The next epoch starts from the changed data, so scalings and augmentations pile up as training goes on.

How it is detected: The stored rows of a batch are compared before and after it is loaded. Where the store cannot be
looked into, the sign is that the next epoch loads what an in-place op left.

When it can be wrong: The write is idempotent and meant.

Fix: Copy the sample before changing it, or turn the op's `inplace` off.
"""

from __future__ import annotations

from collections.abc import Iterator

from datafetch.analysis.checks.evidence import NO_STEP, first_of_each_loader
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace, narrowed
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.records.log import PROBE
from datafetch.records.verdicts import SAMPLES, Verdict

# What in-place ops left is remembered for so many samples.
_MOST_REMEMBERED = 20_000


class MutatedDataset(Rule):
    code, topic = "mutated-dataset", Topic.ORDER
    depth, needs, every_epoch = PROBE, "scan()", True
    is_sure_at_once = True

    def begin(self) -> None:
        self._written: dict[object, tuple[Maker, set[int | None]]] = {}  # by sample, the writer and its fingerprints

    def see(self, batch: BatchTrace) -> None:
        self.ran = True
        for sample in batch.samples:
            op = next((entry for entry in sample.entries if entry.wrote), None)
            writer = narrowed(sample, op, lambda one: one.wrote) if op else None
            if sample.sample in batch.logs[0].rewritten:
                self.evidence.hit(sample, writer or _inline_writer(sample))
            elif writer:
                self._compare_with_earlier(sample, writer)
            elif any(entry.wrote for entry in sample.statements):
                self._compare_statements(sample)

    def _compare_statements(self, sample: SampleTrace) -> None:
        """Look for a statement that writes into what it loaded, and that loads its own result in the next epoch."""
        if self.context.fact(sample.batch.loader, "stream"):
            return
        for loaded, made in _writes_into_loaded(sample):
            key = (sample.batch.loader, repr(sample.index), made.step.key, made.field.path)
            step, left = self._written.get(key, (made.step, set()))
            if loaded.field.fingerprint in left and sample.batch.origin.epoch:
                self.evidence.hit(sample, step)
            elif len(self._written) < _MOST_REMEMBERED:
                self._written[key] = step, {made.field.fingerprint} - {loaded.field.fingerprint}

    def _compare_with_earlier(self, sample: SampleTrace, writer: Maker) -> None:
        loader = sample.batch.loader
        key = (loader, None if self.context.fact(loader, "stream") else repr(sample.index))
        loaded = {version.field.fingerprint for version in sample.at("load_sample").values() if version.field.std}
        step, left = self._written.get(key, (writer, set()))
        if loaded & left and sample.batch.origin.epoch:
            self.evidence.hit(sample, step)
        elif len(self._written) < _MOST_REMEMBERED and len(left) < _MOST_REMEMBERED:
            written = (entry.summary for entry in sample.entries if entry.wrote and entry.summary)
            left |= {field.fingerprint for summary in written for field in summary.fields} - loaded
            self._written[key] = writer, left

    def conclude(self) -> Iterator[Verdict]:
        for evidence in first_of_each_loader(self.evidence):
            advice = "Copy the sample first, or turn inplace off." if evidence.step.op else "Copy the sample first."
            message = (
                f"{evidence.step.name} writes into the data that the dataset stores, in {SAMPLES}. "
                f"The next epoch starts from the changed data. {advice}"
            )
            yield self.verdict(evidence, "error", message)


def _writes_into_loaded(sample: SampleTrace) -> Iterator[tuple[FieldVersion, FieldVersion]]:
    """Each array that came from no file and that a statement changed in place, before and after."""
    lines = {entry.line for entry in sample.statements if entry.wrote}
    for before, after in sample.changes:
        is_write = after.step.is_statement and after.step.line in lines
        target = after.written_into or before
        if is_write and target.parent is None and target.field.size > 1 and not (target.files or target.is_made_up):
            yield target, after


def _inline_writer(sample: SampleTrace) -> Maker:
    steps = [after.step for _, after in _writes_into_loaded(sample)]
    return next(iter(steps or [Maker.of(entry) for entry in sample.statements if entry.wrote]), NO_STEP)
