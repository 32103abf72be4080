"""Collation raises, mostly because one sample is unlike the others.

Why it matters: The run dies, and the error names a position in the batch instead of a sample.

How it is detected: By the exception. The sample to blame is the one with a field whose shape, type or dtype differs
from that of 60% of the others, and the op is the one at which it first did.

When it can be wrong: Shapes vary throughout the data. Then no sample stands out, and the whole batch is named.

Fix: Convert or drop the odd sample. If shapes vary, resize or pad them, or give a `collate_fn`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.checks.wording import error_of, field_name, form_of, type_of
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.records.entry import Entry
from datafetch.records.incidents import tells_of_shared_memory
from datafetch.records.screen import Screen
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.summary import Field
from datafetch.values.walk import Path

# A form that a smaller share of the samples has is no rule that the others break.
_USUAL = 0.6
# So many samples of a loader show what is usual.
_MOST_SURVEYED = 2000
_SHAPES_IN_A_MESSAGE = 3

# The ways in which a field can differ, the most specific first.
_ASPECTS: tuple[Callable[[Field], str], ...] = (form_of, type_of, lambda field: field.dtype or "")


class CollateFailure(Rule):
    code, topic = "collate-failure", Topic.FAILURES
    every_epoch, spans_splits, is_sure_at_once = True, False, True

    def begin(self) -> None:
        self._surveyed: Counter[LoaderKey] = Counter()
        self._waiting: list[tuple[BatchTrace, Entry]] = []  # failures that came before the survey was complete
        self._calls: Counter[object] = Counter()  # by loader and step
        self._forms: dict[object, dict[tuple[Path, int], Counter[str]]] = defaultdict(lambda: defaultdict(Counter))

    def see(self, batch: BatchTrace) -> None:
        self.ran = True
        is_surveying = self._surveyed[batch.loader] < _MOST_SURVEYED
        if is_surveying:
            self._survey(batch)
        for entry in batch.failures:
            if self.context.run.incidents and tells_of_shared_memory(entry.error or ""):
                continue  # `worker-death` says so, and blames no sample
            if entry.stage == "collate" and is_surveying:
                self._waiting.append((batch, entry))
            elif entry.stage == "collate":
                self._explain(batch, entry)

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        for entry in batch.failures:
            if entry.stage == "collate" and not (
                self.context.run.incidents and tells_of_shared_memory(entry.error or "")
            ):
                self._explain(batch, entry)

    def _survey(self, batch: BatchTrace) -> None:
        self._surveyed[batch.loader] += len(batch.samples) or 1
        outputs = Counter(
            (Maker.of(entry).key, tuple(field[:4] for field in entry.summary.fields))
            for sample in batch.samples
            for entry in sample.entries
            if entry.summary
        )
        for (step, fields), count in outputs.items():
            self._calls[batch.loader, step] += count
            for field in (Field(*outline) for outline in fields):
                for aspect, describe in enumerate(_ASPECTS):
                    self._forms[batch.loader, step][field.path, aspect][describe(field)] += count

    def conclude(self) -> Iterator[Verdict]:
        while self._waiting:
            self._explain(*self._waiting.pop(0))
        for evidence in self.evidence:
            entry, why = evidence.detail
            yield self.verdict(evidence, "error", f"Collation failed on {SAMPLES}. {why} {error_of(entry)}")

    def _explain(self, batch: BatchTrace, entry: Entry) -> None:
        done = batch.finished
        for aspect in range(len(_ASPECTS)):
            oddities = [(one, found) for one in done if (found := self._oddity(one, one.entries[-1], aspect))]
            odd = {sample for sample, _ in oddities}
            for sample, (path, mine, usual) in oddities:
                step, version = self._first_odd_step(sample), sample.final.get(path)
                if version and sample.statements:
                    peers = [one.final[path] for one in done if one not in odd and path in one.final]
                    version = _first_odd_version(version, peers, aspect)
                    step = version.step if version.step.is_statement else step
                is_loaded = version.parent is None if version and step.is_statement else step.stage == "load_sample"
                since = "It was loaded so." if is_loaded else f"It first differed at {step.place}."
                why = f"There {field_name(path)} is {mine}, where others have {usual}. {since} Convert it, or drop it."
                self.evidence.hit(sample, step, (entry, why), kind=(path, aspect), about=version)
            if oddities:
                return
        forms = self._forms[batch.loader, ("per_sample_transform", None)]
        ragged = next((path for (path, aspect), seen in forms.items() if not aspect and len(seen) > 1), None)
        why = "No sample stands out: give a collate_fn that handles them, or convert them to tensors."
        if ragged is not None:
            shapes = ", ".join(list(forms[ragged, 0])[:_SHAPES_IN_A_MESSAGE])
            why = f"The shape of {field_name(ragged)} varies: {shapes}. Resize or pad it, or give a collate_fn."
        step = Maker.of(entry)
        if ragged is not None and step.line is None and done and ragged in done[0].final:
            step = step._replace(line=done[0].final[ragged].step.line)
        self.evidence.of(batch.loader, step, detail=(entry, why)).add(done)

    def _oddity(self, sample: SampleTrace, entry: Entry, aspect: int) -> tuple[Path, str, str] | None:
        """A field in which an entry differs from the usual: its path, its own form and the usual one."""
        step = (sample.batch.loader, Maker.of(entry).key)
        mine = {field.path: _ASPECTS[aspect](field) for field in entry.fields}
        for (path, of), seen in self._forms[step].items():
            (usual, count), lacking = seen.most_common(1)[0], self._calls[step] - seen.total()
            if lacking > count:
                usual, count = "missing", lacking
            if of == aspect and count >= _USUAL * self._calls[step] and mine.get(path, "missing") != usual:
                return path, mine.get(path, "missing"), "none" if usual == "missing" else usual
        return None

    def _first_odd_step(self, sample: SampleTrace) -> Maker:
        """The start of the last run of steps at which the sample stood out, or at which all samples differed."""
        first = sample.entries[-1]
        for entry in reversed(sample.entries):
            if any(self._oddity(sample, entry, aspect) for aspect in range(len(_ASPECTS))):
                first = entry
            elif first.op or first.stage != sample.entries[-1].stage or entry.op is None:
                break
        return Maker.of(first)


def _first_odd_version(version: FieldVersion, peers: list[FieldVersion], aspect: int) -> FieldVersion:
    """The start of the last run of steps at which a field stood out from the same field of usual samples."""
    theirs = defaultdict(list)
    for one in (one for peer in peers for one in peer.history()):
        theirs[one.step.key].append(one.field)
    while version.parent and _stands_out(version.parent.field, theirs[version.parent.step.key], aspect):
        version = version.parent
    return version


def _stands_out(field: Field, others: list[Field], aspect: int) -> bool:
    """Whether it differs in something that the others agree on. Their sizes may vary along some axes."""
    describe = _ASPECTS[aspect or 1]
    if describe(field) not in map(describe, others):
        return True
    axes = zip(field.shape or (), *(one.shape or () for one in others), strict=False)
    return not aspect and any(len(set(sizes)) == 1 and mine != sizes[0] for mine, *sizes in axes)
