"""What the rules concluded, as plain data. A scan stores it, because it drops the values that were judged."""

from __future__ import annotations

from typing import Any, NamedTuple

from datafetch.pickling import stored
from datafetch.records.entry import Line

SEVERITIES = ("error", "warning", "info")
# Stands in a verdict's message for the list of its samples, which is written only once the ranks have been merged.
SAMPLES = "<samples>"


@stored
class Verdict(NamedTuple):
    """One rule's conclusion about one loader. It becomes a `Finding`."""

    code: str
    severity: str
    split: str
    loader: int | None
    op: str | None
    message: str
    samples: tuple[tuple[Any, str | None], ...] = ()  # the index and the source of each sample that is named
    unnamed: int = 0  # how many more samples have the fault
    hits: int = 0  # how often the fault was seen; a batch counts once
    judged: int = 0  # how many samples were looked at for it, where that is known
    line: Line | None = None  # the statement that introduced the fault
    step: int | None = None  # of the first batch that showed it, at level auto


@stored
class Coverage(NamedTuple):
    """How much of one loader the rules saw, and what they took its fields for."""

    split: str
    loader: int | None
    batches: int
    samples: int
    with_statistics: int
    with_values: int
    roles: dict[str, str]  # by the name of a field
    limits: tuple[str, ...] = ()  # a sentence for each thing that went unjudged
    screened: int = 0  # how many of the samples a scan only screened, and did not record in detail


@stored
class Judgement(NamedTuple):
    """All that one pass of the rules found on one rank."""

    rank: int
    verdicts: tuple[Verdict, ...]
    coverage: tuple[Coverage, ...]
    skipped: dict[str, str]  # by code, why its rule did not run
