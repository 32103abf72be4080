"""The model's input is widened to float64.

Why it matters: It takes twice the memory and bandwidth, and a float32 model rejects it.

How it is detected: A float64 array of at least a quarter of the input's size is followed back to the step at which it
got that dtype. Sizes, spacings and metadata are passed over.

When it can be wrong: The model is double, and neither a Trainer nor torch's default dtype says so.
A table that is loaded as float64 is only `info`.

Fix: Cast to float32, or give the constants that the step uses that dtype.
"""

from __future__ import annotations

from collections.abc import Iterator

from datafetch.analysis.checks.rule import StatisticsRule, Topic
from datafetch.analysis.checks.wording import field_name
from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import Kind

# A field below this share of the input's size costs little, and is mostly a weight or a target.
_LEAST_SIZE = 0.25


class Float64(StatisticsRule):
    code, topic = "float64", Topic.VALUES

    def see(self, batch: BatchTrace) -> None:
        if "64" in self.context.fact(batch.loader, "precision", ""):
            return
        for end in batch.ends:
            wide = [field.path for field in end.fields if field.dtype == "float64"]
            main = end.model_input if wide else None
            for path in wide:
                version = end.final[path]
                is_large = main and version.sample_shape and version.field.size >= _LEAST_SIZE * main.field.size
                if is_large and end.reading.kinds[path] not in (Kind.METADATA, Kind.DETAIL):
                    self._trace(end, version, field_name(path, "the input"))

    def _trace(self, end: SampleTrace, version: FieldVersion, what: str) -> None:
        first = _first_wide(version)
        members = set(first.members)
        for trace in end.samples if members else [end]:
            mine = _first_wide(next((one for one in trace.final.values() if one in members), first))
            if mine.field.dtype == "float64" and not mine.members:
                was = mine.parent and (mine.parent.field.dtype or mine.parent.field.type)
                # A statement that reads a row of a table into an array widens nothing.
                if mine.step.is_statement and mine.parent and mine.parent.field.type in ("list", "tuple", "Series"):
                    was = None
                self.evidence.hit(trace, mine.step, (what, was, mine.is_picture))

    def conclude(self) -> Iterator[Verdict]:
        for evidence in self.evidence:
            what, was, is_picture = evidence.detail
            did = f"widens {what} from {was} to float64" if was else f"gives {what} as float64"
            advice = "It takes twice the memory, and float32 models reject it. Cast to float32."
            # A table may be stored as float64 on purpose; no photo is.
            is_fault = was or evidence.step.op or is_picture
            message = f"{evidence.step.name} {did} in {SAMPLES}. {advice}"
            yield self.verdict(evidence, "warning" if is_fault else "info", message)


def _first_wide(version: FieldVersion) -> FieldVersion:
    """An array that is written into keeps its dtype, whatever is written."""
    while (earlier := version.written_into or version.parent) is not None and earlier.field.dtype == "float64":
        version = earlier
    return version
