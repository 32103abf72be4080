"""Count the samples in which a step went wrong, in memory that does not grow with the data."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from datafetch.analysis.checks.context import CheckContext
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, Maker

# The step of a finding that no op is to blame for.
NO_STEP = Maker("load_sample", None)
# A finding lists this many samples at most, and counts the rest.
_MOST_NAMED = 10_000
# A sample with several faulty fields counts once. When the list is full, the last 256 are remembered to ensure that.
_LARGEST_BATCH = 256
# 64 hits close together are no coincidence, but a stretch of faulty data, such as one source of several.
STRETCH = 64


class Evidence:
    """The samples of one loader in which one step went wrong."""

    def __init__(
        self, loader: LoaderKey, step: Maker = NO_STEP, detail: Any = None, *, is_stream: bool = False
    ) -> None:
        self.loader, self.step = loader, step
        self.detail = detail  # what the rule noted of the first case, for its message
        self.hits = self.unnamed = 0
        self.assumed = 0  # how many of its samples were only screened, and are taken to have the others' cause
        self.first_step: int | None = None  # the training step of the earliest case, at level auto
        self.samples: dict[object, tuple[Any, str | None]] = {}
        self.examples: list[SampleTrace] | None = None  # where the first case is to be handed in
        self._is_stream = is_stream
        self._lately: deque[object] = deque(maxlen=_LARGEST_BATCH)  # of the unnamed samples

    @classmethod
    def naming(cls, loader: LoaderKey, samples: Iterable[tuple[Any, str | None]], step: Maker = NO_STEP) -> Evidence:
        """Evidence that lists samples of which only the index and the file are known."""
        evidence = cls(loader, step)
        for index, source in samples:
            evidence.name(index, source)
        return evidence

    @classmethod
    def joined(cls, parts: Sequence[Evidence]) -> Evidence:
        """The cases of all parts, at the step of the first."""
        whole = cls(parts[0].loader, parts[0].step)
        whole.samples = {key: sample for part in parts for key, sample in part.samples.items()}
        whole.hits, whole.unnamed = sum(part.hits for part in parts), sum(part.unnamed for part in parts)
        return whole

    def add(self, samples: Sequence[SampleTrace], about: FieldVersion | str | None = None) -> None:
        """Count one case, which concerns these samples. One `about` a file, or a field of one, names that file."""
        files = (about,) if isinstance(about, str) else about.files if about else ()
        self.hits += 1
        if samples and (step := samples[0].batch.logs[0].step) is not None:
            self.first_step = step if self.first_step is None else min(step, self.first_step)
        if self.hits == 1 and self.examples is not None:
            self.examples += samples[:1]
        for sample in samples:
            # In a stream, each worker counts its own indices, so an index names no sample by itself.
            reader = (sample.batch.origin.rank, sample.batch.worker) if self._is_stream else None
            file = files[0] if len(files) == len(samples) == 1 else None
            self.name(sample.index, sample.source, reader, file or sample.shown_source)

    def add_rows(self, batch: BatchTrace, rows: Iterable[int]) -> None:
        """Count a case for each of these positions in a screened batch."""
        log, reader = batch.logs[0], (batch.origin.rank, batch.worker) if self._is_stream else None
        for row in rows:
            self.hits += 1
            self.name(log.indices[row], log.sources[row], reader, log.source_of(row))

    def absorb(self, screened: Evidence) -> None:
        """Take in cases of the same kind that were only screened."""
        self.assumed = screened.unnamed + len(screened.samples.keys() - self.samples.keys())
        named = list((self.samples | screened.samples).items())
        self.samples, self.hits = dict(named[:_MOST_NAMED]), self.hits + screened.hits
        self.unnamed += screened.unnamed + len(named[_MOST_NAMED:])

    def name(self, index: Any, source: str | None, reader: object = None, shown: str | None = None) -> None:
        key = (index if type(index) is int else repr(index), source or reader)
        if index is None or key in self.samples:
            return
        if len(self.samples) < _MOST_NAMED:
            self.samples[key] = index, shown or source
        elif key not in self._lately:
            self._lately.append(key)
            self.unnamed += 1


class EvidenceTable:
    """Evidence by loader, step and kind of fault, with a count of how often each step was judged."""

    def __init__(self, context: CheckContext, stretch: int = STRETCH) -> None:
        self._context, self._stretch = context, stretch
        self._evidence: dict[tuple[LoaderKey, object, object, bool], Evidence] = {}
        self._judged: Counter[object] = Counter()  # calls
        self._judged_samples: Counter[object] = Counter()
        self._recent: dict[Evidence, deque[int]] = {}  # how many calls had been judged at each of the latest hits
        self._peaks: dict[Evidence, float] = {}
        context.tables.append(self)

    def of(self, loader: LoaderKey, step: Maker, kind: object = None, detail: Any = None) -> Evidence:
        """The evidence for a step, begun with `detail` if there is none yet."""
        key = (loader, step.key, kind, self._context.is_screened)
        if key not in self._evidence:
            is_stream = bool(self._context.fact(loader, "stream"))
            self._evidence[key] = Evidence(loader, step, detail, is_stream=is_stream)
            self._evidence[key].examples = self._context.examples
        return self._evidence[key]

    def judged(self, trace: SampleTrace, step: Maker | None = None) -> None:
        """Count a sample or batch that could have shown the fault, at one step or at any."""
        key = (trace.batch.loader, step and step.key)
        self._judged[key] += 1
        self._judged_samples[key] += len(trace.samples)

    def hit(
        self,
        trace: SampleTrace,
        step: Maker,
        detail: Any = None,
        kind: object = None,
        about: FieldVersion | str | None = None,
    ) -> Evidence:
        """Count a sample or batch that shows the fault. With `about`, the finding names that field's own file."""
        evidence = self.of(trace.batch.loader, step, kind, detail)
        evidence.add(trace.samples, about)
        recent = self._recent.setdefault(evidence, deque(maxlen=self._stretch))
        # Samples that were picked from the screen for standing out were not next to each other.
        recent.append(self.times_judged(evidence) + self._context.passed_over[evidence.loader])
        if len(recent) == self._stretch and recent[-1] > recent[0]:
            share = min(1.0, self._stretch / (recent[-1] - recent[0] + 1))
            self._peaks[evidence] = max(share, self._peaks.get(evidence, 0.0))
        return evidence

    def traced(self, loader: LoaderKey, kind: object) -> list[Evidence]:
        """The evidence of a kind that comes from batches in detail."""
        return [one for key, one in self._evidence.items() if key[0] == loader and key[2] == kind and not key[3]]

    def settle(self) -> None:
        """Give what the screen saw of a kind to the step that caused it in detail, if that is a single step."""
        for key in [key for key in self._evidence if key[3]]:
            if len(traced := self.traced(key[0], key[2])) == 1:
                traced[0].absorb(self._evidence.pop(key))

    def times_judged(self, evidence: Evidence) -> int:
        return _count_for(evidence, self._judged)

    def share(self, evidence: Evidence) -> float:
        """The share of all that was judged that showed the fault."""
        return evidence.hits / (self.times_judged(evidence) or 1)

    def peak_share(self, evidence: Evidence) -> float:
        """The share in the stretch where the fault is densest, so that healthy data around it does not dilute it."""
        return max(self.share(evidence), self._peaks.get(evidence, 0.0))

    def samples_judged(self, evidence: Evidence) -> int:
        """What the evidence is to be set against in a message."""
        judged, size = _count_for(evidence, self._judged_samples), self._context.size_of(evidence.loader)
        return min(judged, size) if judged and not evidence.assumed else size

    def worst_of_each_loader(self) -> list[Evidence]:
        """The step with the most hits in each loader."""
        return first_of_each_loader(sorted(self, key=lambda one: -one.hits))

    def __iter__(self) -> Iterator[Evidence]:
        return iter(self._evidence.values())


def _count_for(evidence: Evidence, counts: Counter[object]) -> int:
    return counts[evidence.loader, evidence.step.key] or counts[evidence.loader, None]


def first_of_each_loader(evidence: Iterable[Evidence]) -> list[Evidence]:
    """The earliest step of each loader. Later steps mostly pass on the damage that it did."""
    first: dict[LoaderKey, Evidence] = {}
    for one in evidence:
        first.setdefault(one.loader, one)
    return list(first.values())
