"""What data a rule applies to, so that "not checked" names only the rules that could have found something."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from datafetch.records.run import Run
from datafetch.records.verdicts import Coverage


class Has(enum.Flag):
    """What the loaders that were judged have between them. The first five are the roles of fields."""

    IMAGE, MASK, BOXES, LABEL, TOKENS, TRAIN, HELD_OUT, WORKERS, RANKS = (1 << bit for bit in range(9))
    CLASS_NAMES = enum.auto()  # in two loaders
    FEW_BATCHES = enum.auto()  # under four, in a training loader
    RESUMED = enum.auto()
    REAL_RUN = enum.auto()  # it is no peek, scan or replay


def traits_of(run: Run, coverage: Sequence[Coverage]) -> Has:
    facts = [run.facts.get((one.split, one.loader), {}) for one in coverage]
    traits = {
        **{role.upper(): True for one in coverage for role in one.roles.values()},
        "TRAIN": any(one.split == "train" for one in coverage),
        "HELD_OUT": any(one.split in ("val", "test") for one in coverage),
        "WORKERS": any((one.get("workers") or 0) > 1 for one in facts),
        "RANKS": any((one.get("world_size") or 0) > 1 for one in facts),
        "CLASS_NAMES": sum(bool(one.get("class_maps")) for one in facts) > 1,
        "FEW_BATCHES": any(one.split == "train" and one.batches < 4 for one in coverage),
        "RESUMED": bool(run.resumes),
        "REAL_RUN": not any(one.get("rehearsal") for one in facts),
    }
    return Has(sum(flag.value for name, flag in Has.__members__.items() if traits.get(name)))
