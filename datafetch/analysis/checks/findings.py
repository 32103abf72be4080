"""What `check` returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from types import MappingProxyType
from typing import Any

from datafetch.analysis.result import Result
from datafetch.pickling import public, stored
from datafetch.records.stages import unknown
from datafetch.records.verdicts import SEVERITIES
from datafetch.values.plain import jsonable


@public
@dataclass(frozen=True)
class Finding(Result):
    """One cause of trouble, at the first op or statement that is responsible for it.

    Attributes:
        code: The kind of fault, such as `non-finite`.
        severity: `error`, `warning`, or `info` for a mere hint.
        split: The split in which it was found.
        op: The op, as `Record.op` names it, or `None` where no op is to blame.
        indices: The dataset indices of the samples concerned, up to 10,000 for each rank.
        sources: Their files, where those are known.
        message: What was seen, and what to do.
        line_text: The code of the statement at `line`.
        line: The statement of your own that introduced the fault, or that called the op that did, as
            `<file>:<number>`. It is `None` where there is none, or where lines were not recorded.
        step: At level `auto`, the first step whose batch showed the fault, as in `Capture.steps`. Otherwise `None`.
    """

    code: str
    severity: str = "warning"
    split: str | None = None
    op: str | None = None
    indices: list[Any] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    message: str = ""
    line_text: str | None = field(default=None, kw_only=True)
    line: str | None = None
    step: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise ValueError(unknown("severity", self.severity, SEVERITIES))

    def to_dict(self) -> dict[str, Any]:
        """The attributes, as strict JSON types."""
        found: dict[str, Any] = jsonable(asdict(self))
        return found


@stored
class Findings(Result, list[Finding]):
    """A list of `Finding`s, the gravest first, with what was and was not judged.

    Attributes:
        skipped: By code, why its rule did not run.
        notes: What could not be seen or was not judged.
        judged: By loader, the `batches` and `samples` that were judged, and how many of those samples
            `in_detail`, `with_statistics` and `with_values`. A scan has only screened those that are not `in_detail`.
        roles: By loader, what each field was taken for.
    """

    # For findings that were pickled before these existed.
    judged: Mapping[str, Mapping[str, int]] = MappingProxyType({})
    roles: Mapping[str, Mapping[str, str]] = MappingProxyType({})
    _remedies: Mapping[str, str] | None = None  # what to do about each skipped code that could apply to the data

    def __init__(
        self,
        findings: Iterable[Finding] = (),
        skipped: Mapping[str, str] | None = None,
        notes: Iterable[str] = (),
        *,
        judged: Mapping[str, Mapping[str, int]] | None = None,
        roles: Mapping[str, Mapping[str, str]] | None = None,
        remedies: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)))
        self.skipped, self.notes = dict(skipped or {}), list(notes)
        self.judged, self.roles = dict(judged or {}), dict(roles or {})
        self._remedies = remedies

    @property
    def alarms(self) -> list[Finding]:
        """The errors and warnings."""
        return [finding for finding in self if finding.severity != "info"]

    def to_dict(self) -> dict[str, Any]:
        """The findings and the attributes, as strict JSON types."""
        about = {"skipped": self.skipped, "notes": self.notes, "judged": dict(self.judged), "roles": dict(self.roles)}
        return {"findings": [finding.to_dict() for finding in self], **about}
