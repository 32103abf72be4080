"""Things that must agree do not.

Why it matters: Inputs meet the targets of other samples, tokens or points, or an input never reaches the model. Nothing
raises, and the loss falls a little and then stays.

How it is detected: Sample i is seen to hold row i of a list that is longer than the dataset's other one. Or two fields
have unlike lengths, although they agree in the other samples or agreed as they were loaded. Or tags run on without a
gap and end before their tokens do, as tags for words do beside word pieces. Or a row ends inside an image's
placeholders, or the positions of a packed row do not restart. Or every sample has an image or a sound, and the batch
has nothing that could hold it.

When it can be wrong: The longer list only has spare rows at its end, or the model is not meant to get the field. Where
the batch has other pictures, a missing one is `info`.

Fix: Filter, cut and pad all the fields of a sample together, and let the collator pass each of them on.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from datafetch.analysis.checks.evidence import Evidence, EvidenceTable
from datafetch.analysis.checks.invariant_rule import InvariantRule
from datafetch.analysis.checks.rule import Topic
from datafetch.analysis.checks.wording import field_name
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.analysis.lineage.versions import Maker, names_in
from datafetch.analysis.signals.invariants import Invariant, Survey
from datafetch.analysis.signals.own_rows import OwnRows
from datafetch.analysis.signals.text.alignment import misalignments
from datafetch.analysis.signals.text.token_history import sample_of
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import Kind
from datafetch.values.summary import Field

_SIGNALS = (Kind.IMAGE, Kind.WAVEFORM, Kind.SPECTROGRAM)
_SHORTEST_SIGNAL = 256


class MisalignedFields(InvariantRule):
    code, topic = "misaligned-fields", Topic.TARGETS

    def begin(self) -> None:
        super().begin()
        self._rows, self._loaders = OwnRows(), dict[LoaderKey, None]()
        # Each case's detail is the share of the samples that must show it, the severity, and what the step does.
        self._in_batches = EvidenceTable(self.context)

    def learn(self, survey: Survey) -> Iterable[Invariant]:
        return survey.agreements()

    def see(self, batch: BatchTrace) -> None:
        super().see(batch)
        self._loaders[batch.loader] = None
        self._rows.see(batch, self.context.fact(batch.loader, "extent", {}).get("held", {}))
        for sample in batch.finished:
            self._in_batches.judged(sample)
        self._see_lost_fields(batch)
        for sequences in self.context.sequences_of(batch):
            for row, step, least, text in misalignments(sequences, self.context.run.model):
                for sample in sample_of(sequences, row).samples:
                    self._in_batches.hit(sample, step, (least, "warning", text), text)

    def _see_lost_fields(self, batch: BatchTrace) -> None:
        if not (batch.delivered and batch.finished):
            return
        first, stages = batch.finished[0], [entry for entry in batch.delivered.entries if entry.op is None]
        # A later hook may turn the field into anything, so only the collator is judged.
        collated = stages[0].fields
        own, kept = ({tuple(names_in(one.path)[-1:]) for one in fields} for fields in (first.fields, collated))
        if any(_may_hold_a_signal(one) and tuple(names_in(one.path)[-1:]) not in own - {()} for one in collated):
            return
        has_others = any(map(_may_hold_a_signal, collated))
        for path, version in first.of_kind(*_SIGNALS).items():
            if (name := tuple(names_in(path)[-1:])) not in kept or not (name or has_others):
                text = f"leaves out {field_name(path)}, which each sample has, in {SAMPLES}. The model never gets it."
                step = _step_of_collation(batch, stages[0].stage)
                for sample in (one for one in batch.finished if path in one.final and version.field.size > 1):
                    self._in_batches.hit(sample, step, (1, "info" if has_others else "warning", text), path)

    def conclude(self) -> Iterator[Verdict]:
        found = [self.verdict(one, "warning" if is_sure else "info", text) for one, is_sure, text in self.breaches()]
        for evidence in self._in_batches:
            least, severity, text = evidence.detail
            if self._in_batches.share(evidence) >= least:
                judged = self._in_batches.samples_judged(evidence)
                found.append(self.verdict(evidence, severity, f"{evidence.step.name} {text}", judged))
        found += filter(None, map(self._of_columns, self._loaders))
        gravest: dict[object, Verdict] = {}
        for verdict in sorted(found, key=lambda one: one.severity == "info"):
            gravest.setdefault((verdict.split, verdict.loader), verdict)
        yield from gravest.values()

    def _of_columns(self, loader: LoaderKey) -> Verdict | None:
        held = self.context.fact(loader, "extent", {}).get("held", {})
        if "beside" not in held or not self._rows.are_read(loader, held):
            return None
        message = (
            f"{held['dataset']} reads row i of its {held['name']}, which has {held['rows']:,} rows, while its "
            f"{held['beside']} has {held['length']:,}. If their rows belong together, samples get the rows of others. "
            "Filter and split them together."
        )
        return self.verdict(Evidence(loader), "info" if held["takes_the_least"] else "warning", message, 0)


def _may_hold_a_signal(field: Field) -> bool:
    """Whether it is anything but a number for each sample, text, or rows of tokens and flags."""
    if field.dtype is None:
        return field.type not in ("str", "int", "float", "bool", "None")
    is_fine = "float" in field.dtype or field.dtype in ("uint8", "int16") or "complex" in field.dtype
    axes = len(field.shape or ())
    return axes > 2 or (is_fine and (axes == 2 or field.size >= _SHORTEST_SIGNAL))


def _step_of_collation(batch: BatchTrace, stage: str) -> Maker:
    """The statement that returns the batch, or else the stage."""
    statements = [entry for _, entry in batch.statements.get(None, ()) if entry.stage == stage]
    return Maker.of(statements[-1]) if statements else Maker(stage, None)
