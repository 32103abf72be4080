"""What `check` returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from datafetch.analysis.result import Result
from datafetch.records.stages import unknown
from datafetch.values.plain import jsonable

SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding(Result):
    """One cause of trouble, at the first op responsible. `op` is `None` where no op is."""

    code: str
    severity: str = "warning"
    split: str | None = None
    op: str | None = None
    indices: list[Any] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    message: str = ""

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise ValueError(unknown("severity", self.severity, SEVERITIES))

    def to_dict(self) -> dict[str, Any]:
        found: dict[str, Any] = jsonable(asdict(self))
        return found


class Findings(Result, list[Finding]):
    """The gravest first. `skipped` says, by code, which checks lacked the data to run."""

    def __init__(
        self, findings: Iterable[Finding] = (), skipped: Mapping[str, str] | None = None, notes: Iterable[str] = ()
    ) -> None:
        super().__init__(sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)))
        self.skipped, self.notes = dict(skipped or {}), list(notes)

    @property
    def alarms(self) -> list[Finding]:
        """The errors and warnings."""
        return [finding for finding in self if finding.severity != "info"]

    def to_dict(self) -> dict[str, Any]:
        return {"findings": [finding.to_dict() for finding in self], "skipped": self.skipped, "notes": self.notes}
