"""Tell which of the checks that did not run could apply to this data, and what would make them run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from datafetch.records.run import Run
from datafetch.records.verdicts import Coverage

_BY_SCAN = "run datafetch.scan(), which reads enough of the data for them"
_BATCHES_FOR_ORDER = 4
_FOR_TOKENS = ("doubled-token", "masked-end", "shifted-labels", "truncation", "wrong-loss-mask")


class _Data(NamedTuple):
    """What is known of the loaders that were judged."""

    splits: set[str]
    roles: set[str]
    facts: list[dict[str, Any]]
    fewest_batches: int

    def any_has(self, fact: str, least: int = 1) -> bool:
        return any(facts.get(fact) and facts[fact] >= least for facts in self.facts)

    @property
    def has_two_splits(self) -> bool:
        return "train" in self.splits and bool(self.splits & {"val", "test"})

    @property
    def has_class_names(self) -> bool:
        return sum(bool(facts.get("class_maps")) for facts in self.facts) > 1


# What a code needs of the data itself. One that is not here could apply to any data.
_APPLIES: dict[str, Callable[[_Data], bool]] = {
    **dict.fromkeys(_FOR_TOKENS, lambda data: "tokens" in data.roles),
    "channel-order": lambda data: "image" in data.roles and not data.any_has("rehearsal"),
    "class-map": lambda data: data.has_two_splits and data.has_class_names,
    "discarded-result": lambda data: not data.any_has("rehearsal"),
    "duplicated-samples": lambda data: data.any_has("workers", 2) or data.any_has("world_size", 2),
    "fixed-order": lambda data: "train" in data.splits,
    "loss-spike": lambda data: "train" in data.splits and not data.any_has("rehearsal"),
    "mask-values": lambda data: "mask" in data.roles,
    "mispaired-files": lambda data: "mask" in data.roles and not data.any_has("rehearsal"),
    "no-labels": lambda data: bool(data.roles & {"label", "mask"}),
    "padding": lambda data: "tokens" in data.roles,
    "random-eval": lambda data: bool(data.splits & {"val", "test"}),
    "scrambled-layout": lambda data: "image" in data.roles,
    "shared-handle": lambda data: data.any_has("workers", 2),
    "sorted-labels": lambda data: (
        "train" in data.splits and "label" in data.roles and data.fewest_batches < _BATCHES_FOR_ORDER
    ),
    "split-leak": lambda data: data.has_two_splits,
    "split-mismatch": lambda data: data.has_two_splits,
    "swallowed-error": lambda data: not data.any_has("rehearsal"),
    "uneven-ranks": lambda data: data.any_has("world_size", 2),
    "unpaired-transform": lambda data: bool(data.roles & {"mask", "boxes"}),
    "wraparound": lambda data: "image" in data.roles,
}
_REMEDIES = {
    "loss-spike": "train with DataMonitor or watch(), which see the loss",
    "uneven-ranks": "load the files of all ranks together",
}
# A rule that needs one of these gets it from a scan.
_GIVEN_BY_SCAN = ("statistics", "values", "scan", "epochs", "batches", "workers", "lines", "files")


def remedies_for(skipped: Mapping[str, str], run: Run, coverage: Sequence[Coverage]) -> dict[str, str]:
    """What to do about each skipped code that could apply."""
    data = _Data(
        {one.split for one in coverage},
        {role for one in coverage for role in one.roles.values()},
        [run.facts.get((one.split, one.loader), {}) for one in coverage],
        min((one.batches for one in coverage if one.split == "train"), default=0),
    )
    found = {}
    for code, reason in skipped.items():
        if not reason.startswith("needs"):
            found[code] = reason
        elif _applies(code, reason, data):
            is_for_scan = not run.is_scan and any(word in reason for word in _GIVEN_BY_SCAN)
            found[code] = _REMEDIES.get(code) or (_BY_SCAN if is_for_scan else reason)
    return found


def _applies(code: str, reason: str, data: _Data) -> bool:
    if code in _APPLIES:
        return _APPLIES[code](data)
    return data.has_two_splits or "val or test" not in reason
