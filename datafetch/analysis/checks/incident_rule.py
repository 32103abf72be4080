"""The base class of the rules whose faults were seen and worded while the run went on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import ClassVar

from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.checks.wording import first_few, sample_name
from datafetch.records.incidents import Incident
from datafetch.records.verdicts import Verdict

_OTHERS_NAMED = 3


class IncidentRule(Rule):
    """Gives one verdict for each cause among the run's incidents of its code."""

    severity: ClassVar[str]
    topic, spans_splits = Topic.LOOP, False
    compares_ranks = True  # so that it runs after a scan, when the ranks' incidents are together

    def conclude(self) -> Iterator[Verdict]:
        self.ran = True
        causes: dict[object, list[Incident]] = defaultdict(list)
        for incident in self.context.incidents:
            if incident.code == self.code:
                causes[incident.origin[:2], incident.cause].append(incident)
        for first, *later in causes.values():
            samples = {repr(sample): sample for one in (first, *later) for sample in one.samples}
            message = first.message
            if others := list(samples.values())[len(first.samples) :]:
                folders = self.context.folders_to_name(first.origin[:2], (file for _, file in samples.values()))
                names = [sample_name(*sample, folders) for sample in others]
                message += f" It also happened with {first_few(names, _OTHERS_NAMED)}."
            elif later:
                message += f" It happened {len(later) + 1:,} times."
            split, loader = first.origin[:2]
            about = tuple(samples.values())
            yield Verdict(
                self.code, self.severity, split, loader, None, message, about, line=first.line, step=first.step
            )
