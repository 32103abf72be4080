"""The validation or test split is augmented at random.

Why it matters: Scores vary from run to run and are worse than the model's true ones, so checkpoints and early stopping
follow noise.

How it is detected: In any sample, an op reports a random draw and changes the data. Or one input gives two outputs in
two epochs; that is compared for the first 512 samples of each epoch, and a scan reads about 64 of them twice.

When it can be wrong: Test-time augmentation is meant. Masking tokens afresh is usual, and only `info`.

Fix: Give the split its own fixed transforms. A `Subset` shares those of its dataset.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from datafetch.analysis.checks.context import HELD_OUT
from datafetch.analysis.checks.evidence import first_of_each_loader
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import NEEDS_STATS, Rule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace, narrowed
from datafetch.analysis.lineage.versions import Maker
from datafetch.records.entry import Entry
from datafetch.records.log import STATS
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.summary import Summary

# The outputs of so many samples of an epoch are remembered, to compare them with another epoch's.
_MOST_REMEMBERED = 512


class RandomEval(Rule):
    code, topic, applies_to = "random-eval", Topic.SPLITS, (Has.HELD_OUT,)
    depth, needs, every_epoch = STATS, f"val or test, with {NEEDS_STATS}", True

    def begin(self) -> None:
        self._outputs: dict[object, object] = {}  # by call and input
        self._statements: dict[object, set[int]] = {}  # by sample
        self._seen: Counter[object] = Counter()
        self._rewritten: set[LoaderKey] = set()  # there, loading differs because the stored data was changed

    def see(self, batch: BatchTrace) -> None:
        if batch.split not in HELD_OUT:
            return
        self.ran = True
        epoch = (batch.loader, batch.origin.epoch, batch.origin.sanity, batch.origin.rank)
        remembers = self._seen[epoch] < _MOST_REMEMBERED
        self._seen[epoch] += len(batch.samples) or 1
        first_ops = [entry for sample in batch.samples[:1] for entry in sample.entries[1:2]]
        if any(log.rewritten for log in batch.logs) or any(entry.wrote and entry.given for entry in first_ops):
            self._rewritten.add(batch.loader)
        for trace in batch.traces:
            differing = self._differing(trace) if remembers else []
            changed = self._changed_statement(trace) if remembers else None
            for entry in trace.entries:
                if any(entry is one for one in differing) or _admits_chance(entry):
                    self.evidence.hit(trace, _culprit(trace, entry, changed), entry)
                    break

    def _differing(self, trace: SampleTrace) -> list[Entry]:
        """The entries that gave another output than they once did for the same input."""
        loader, calls, found = trace.batch.loader, Counter[object](), []
        # A stage has no recorded input, so it is known by the sample's index and all that came before.
        before: object = None if self.context.fact(loader, "stream") else repr(trace.index)
        if trace.sample is None:
            before = tuple(_fingerprints(sample.entries[-1].summary) for sample in trace.samples) or None
        for entry in trace.entries:
            step, made = Maker.of(entry).key, _made_by(entry)
            given = _fingerprints(entry.given) if entry.op else before
            calls[step] += 1
            key = (loader, step, repr(trace.index), calls[step], given)
            if given and made and self._outputs.setdefault(key, made) != made:
                found.append(entry)
            before = hash((before, _fingerprints(entry.summary)))
        return found

    def _changed_statement(self, trace: SampleTrace) -> Entry | None:
        """The first statement that made other arrays than it once did for this sample."""
        statements = [entry for entry in trace.statements if _made_by(entry)]
        made = [hash((entry.line, _made_by(entry))) for entry in statements]
        known = self._statements.setdefault((trace.batch.loader, repr(trace.index)), set(made))
        return next((entry for entry, one in zip(statements, made, strict=True) if one not in known), None)

    def conclude(self) -> Iterator[Verdict]:
        random = (one for one in self.evidence if not one.step.is_plain_loading or one.loader not in self._rewritten)
        for evidence in first_of_each_loader(random):
            is_masking = any(field.min == -100 for field in evidence.detail.summary.fields)
            advice = "Give this split its own fixed transforms; a Subset shares its dataset's."
            message = (
                f"{evidence.step.name} is random in the {evidence.loader[0]} split, in {SAMPLES}. Scores will vary "
                f"from run to run. {advice if evidence.step.op else 'Draw at random in training only.'}"
            )
            yield self.verdict(evidence, "info" if is_masking else "warning", message, judged=0)


def _culprit(trace: SampleTrace, entry: Entry, changed: Entry | None) -> Maker:
    """The statement that drew or, if its generator is not seen, the first whose result differs."""
    step = narrowed(trace, entry, lambda one: one.draws and entry.draws and one.draws.keys() & entry.draws.keys())
    return step if step.is_statement else narrowed(trace, entry, lambda one: one is changed)


def _fingerprints(summary: Summary | None) -> tuple[int | None, ...]:
    return tuple(field.fingerprint for field in (summary.fields if summary else ()))


def _made_by(entry: Entry) -> tuple[int | None, ...]:
    """The fingerprints of its arrays, and of texts that an op got and gave back. The rest may be times or counters."""
    texts = {field.path for field in entry.given.fields if field.type == "str"} if entry.op and entry.given else ()
    return tuple(field.fingerprint for field in entry.fields if field.size > 1 or field.path in texts)


def _admits_chance(entry: Entry) -> bool:
    """Whether an op says that it drew. Workers that copy a generator repeat it, so equal outputs prove nothing."""
    if entry.op is None or not (entry.params or entry.draws) or entry.given == entry.summary or not _made_by(entry):
        return False
    chance = entry.op.settings.get("p", entry.op.settings.get("prob"))
    by_chance = isinstance(chance, float) and 0 < chance < 1 and (entry.params or {}).get("fired")
    drew = entry.op.name.startswith("Rand") and set(entry.params or ()) - {"fired"}
    from_its_own = any(name.startswith(".") and "py_random" not in name for name in entry.draws or ())
    return bool(by_chance or drew or from_its_own)
