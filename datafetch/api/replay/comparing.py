"""Tell which numbers of a replay were compared with the run's, since a quick fingerprint covers only some of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

from datafetch.analysis.checks.wording import first_few
from datafetch.integrations.lightning.transfer import AFTER, BEFORE
from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.values.arrays import is_tensor
from datafetch.values.summary import Field
from datafetch.values.walk import Path, leaves

_MOST_NAMES = 6
# The notes of the fields whose full fingerprint is still of only a part of them.
_PARTLY_HASHED = ("too large to read", "sparse")


class Comparison:
    """Collects the fields of a replay's outputs that are not known to be the run's, number for number.

    A field is known by the full fingerprint in a record of the run, by a quick fingerprint that covers all of it, or by
    coming unchanged through a stage that runs none of the user's code. A hook that changes nothing in the replay may
    have done so in the run.
    """

    def __init__(self) -> None:
        self._unknown: dict[str, dict[str, None]] = {}  # by stage, the names of such fields
        self._previous: set[tuple[Path, int | None]] = set()  # the fields of the output that was judged last
        self.differing: list[str] = []  # the stages whose output differs from the run's record

    def judge(self, made: Entry, recorded: Entry | None, covered: Collection[Path], *, is_passive: bool) -> None:
        """Take in an output, with the run's record of it if there is one. Outputs come in the order of their stages."""
        if recorded and not agree(recorded, made):
            self.differing.append(made.stage)
        else:
            for field in unknown_fields(made, recorded, covered):
                if not (is_passive and (field.path, field.fingerprint) in self._previous):
                    self._unknown.setdefault(made.stage, {})[field.name or "the output"] = None
        self._previous = {(field.path, field.fingerprint) for field in made.fields}

    def note(self, subject: str, *, is_whole: bool = True) -> str:
        """The verdict on a sample or step whose quick fingerprints match. `is_whole` is false if a stage is missing."""
        if is_whole and not (self._unknown or self.differing):
            return f"{subject} was reproduced: all of its numbers match their recorded fingerprints."
        sentences = [f"{subject} was made again."]
        if self.differing:
            sentences.append(
                f"The batch cannot be reproduced from {self.differing[0]} on. "
                "If the model has transfer hooks, pass model=."
            )
        else:
            sentences.append("What could be compared with the run matches.")
        if self._unknown:
            places = "; ".join(
                f"{first_few(list(names), _MOST_NAMES)} in {stage}" for stage, names in self._unknown.items()
            )
            sentences.append(f"The run kept no fingerprint of all the numbers of these, so they may differ: {places}.")
        return " ".join(sentences)


def unknown_fields(made: Entry, recorded: Entry | None, covered: Collection[Path]) -> list[Field]:
    """The fields of an output that have contents, and match neither a record nor a quick fingerprint in full."""
    theirs = {(one.path, one.fingerprint) for one in recorded.fields if one.fingerprint is not None} if recorded else ()
    return [
        field
        for field in made.fields
        if (field.note or "").startswith(_PARTLY_HASHED)
        or not (_is_empty(field) or field.path in covered or (field.path, field.fingerprint) in theirs)
    ]


def _is_empty(field: Field) -> bool:
    return field.type == "None" or 0 in (field.shape or ())


def covered_paths(
    log: BatchLog, made: Entry, quick: Callable[[Any], int], recorded: int | None, is_whole: Callable[[Any], bool]
) -> set[Path]:
    """The fields of an output that its `quick` fingerprint covers in full, if that is the `recorded` one.

    The kept value is in host memory. So its fingerprint is not that of a value on a device, which is of no number.
    """
    if made.slot not in log.values or quick(value := log.values[made.slot].thaw()) != recorded:
        return set()
    return {path for path, leaf in leaves(value) if (not is_tensor(leaf) or leaf.is_cpu) and is_whole(leaf)}


def hooks_in(states: Iterable[dict[str, bytes]]) -> set[str]:
    """The transfer hooks that these generator states are from. A hook that is only Lightning's default has none."""
    return {name.partition(":")[0] for some in states for name in some} & {BEFORE, AFTER}


def missing_hook_note(hook: str) -> str:
    return f"The run's {hook} was not replayed from this source. If it is the model's, pass model=."


def outputs_of(logs: Iterable[BatchLog], sample: int | None) -> list[Entry]:
    """The stages' outputs and the errors, of one sample or with `None` of the whole batch."""
    entries = (entry for log in logs for entry in log.entries)
    return [entry for entry in entries if entry.sample == sample and (entry.op is None or entry.error)]


def agree(recorded: Entry, made: Entry) -> bool:
    """Whether two outputs have the same fingerprints as far as the first has any, or the same kind of error."""
    if recorded.summary is None or made.summary is None:
        return recorded.exception == made.exception
    fingerprints = {field.path: field.fingerprint for field in made.summary.fields}
    return all(field.fingerprint in (None, fingerprints.get(field.path)) for field in recorded.summary.fields)
