"""Training sees the samples in the same order in each epoch.

Why it matters: The model meets the same batches again and again, which slows convergence and lets it learn the order.

How it is detected: Up to 512 samples of each epoch are compared with the first epoch, by index and file or, in a stream
and in a dataset that ignores its index, by content. One that gives an unrelated sample for an index in each epoch has
no fixed order. A Trainer with `overfit_batches` turns shuffling off on purpose, and is passed over.

When it can be wrong: A lone loader is not training data. Pass `split="val"` then. A scan does not call a
dataset's own `set_epoch` unless the source's trainer would, so with such a dataset the finding is `info`.

Fix: Pass `shuffle=True`, call the sampler's `set_epoch`, or seed a stream's shuffle with the epoch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.records.identity import UNKNOWN, content_of
from datafetch.records.log import STATS
from datafetch.records.verdicts import Verdict

# Ten samples fall into the same order by chance once in millions of times.
_FEWEST_COMPARED = 10
# A shuffled order differs long before this many samples.
_MOST_COMPARED = 512
# What a sample's statements load is among the first so many arrays that they make.
_FIRST_ARRAYS = 4


class FixedOrder(Rule):
    code, topic, applies_to = "fixed-order", Topic.ORDER, (Has.TRAIN,)
    needs, every_epoch = "two training epochs", True

    def begin(self) -> None:
        # By loader and rank, then by epoch and batch.
        self._orders: dict[tuple[LoaderKey, int], dict[int, dict[int, list[object]]]] = defaultdict(dict)
        self._first_traits: dict[object, dict[str, dict[object, object]]] = defaultdict(dict)  # by index
        self._traits: dict[object, dict[object, list[tuple[object, object]]]] = defaultdict(lambda: defaultdict(list))

    def see(self, batch: BatchTrace) -> None:
        if batch.samples and self.context.should_shuffle(batch.loader):
            batches = self._orders[batch.loader, batch.origin.rank].setdefault(batch.origin.epoch, {})
            if len(batches) * len(batch.samples) < _MOST_COMPARED or len(batches) < 2:
                is_stream = any(self.context.fact(batch.loader, name) for name in ("stream", "ignores_index"))
                batches[batch.origin.batch] = [_content(one) if is_stream else _place(one) for one in batch.samples]
                for sample in () if is_stream else batch.samples:
                    self._note_traits(sample)

    def _note_traits(self, sample: SampleTrace) -> None:
        key, traits = (sample.batch.loader, sample.batch.origin.rank), _traits(sample)
        first = self._first_traits[key].setdefault(repr(sample.index), traits)
        for name, value in first.items() if first is not traits else ():
            if len(pairs := self._traits[key][name]) < _MOST_COMPARED:
                pairs.append((value, traits.get(name)))

    def _draws_its_samples(self, key: tuple[LoaderKey, int]) -> bool:
        """Whether an index gives an unrelated sample in each epoch: nothing that tells samples apart stays with it."""
        telling = [pairs for pairs in self._traits[key].values() if len({first for first, _ in pairs}) > 1]
        return bool(telling) and not any(all(first == later for first, later in pairs) for pairs in telling)

    def conclude(self) -> Iterator[Verdict]:
        found = {}
        for (loader, rank), epochs in self._orders.items():
            first, *later = epochs.values()
            pairs = [(first[at], batch) for epoch in later for at, batch in epoch.items() if at in first]
            distinct = {sample for batch, _ in pairs for sample in batch}
            self.ran |= bool(pairs)
            if self._draws_its_samples((loader, rank)):
                continue
            # With one batch an epoch, the order changes nothing.
            if len(distinct) >= _FEWEST_COMPARED and len(first) > 1 and all(one == other for one, other in pairs):
                count = sum(len(batch) for batch, _ in pairs)
                message = (
                    f"Training sees the same order in each epoch: all {count:,} samples compared came in the same "
                    "place. Shuffle, and call the sampler's set_epoch. If this is no training data, pass split='val'."
                )
                doubt = self.context.may_be_told_the_epoch(loader)
                found[loader] = self.verdict(Evidence(loader), "info" if doubt else "warning", message + doubt)
        yield from found.values()


def _place(sample: SampleTrace) -> object:
    """A dataset that shuffles its own list gives another file for the same index."""
    sources = sample.batch.logs[0].sources
    return repr(sample.index), sources[sample.sample or 0] if sources else None


def _traits(sample: SampleTrace) -> dict[object, object]:
    """The sample's file, and the fingerprints of what was loaded and served, where those were measured."""
    stages = [entry for entry in sample.entries if entry.op is None and entry.summary]
    found: dict[object, object] = {"source": sample.shown_source}
    if sample.batch.depth >= STATS and sample.output:
        found |= {(one.stage, field.path): field.fingerprint for one in stages for field in one.fields}
        # An inline crop makes the loaded sample differ too, but not the array that it was cut from.
        arrays = (field for one in sample.statements for field in one.fields if field.size > 1)
        found |= {at: field.fingerprint for at, field in enumerate(islice(arrays, _FIRST_ARRAYS))}
    return found


def _content(sample: SampleTrace) -> object:
    outputs = (entry for entry in sample.entries if entry.op is None)
    content = content_of(outputs) if sample.batch.depth >= STATS else UNKNOWN
    return content or sample.batch.logs[0].fingerprints[sample.sample or 0]
