"""Make one recorded sample again, with the random draws that it had."""

from __future__ import annotations

import dataclasses
import functools
from contextlib import closing
from typing import Any

from datafetch.analysis.lineage.traces import batches_of
from datafetch.api.dry_run import DryRun
from datafetch.api.replay.comparing import (
    Comparison,
    agree,
    covered_paths,
    hooks_in,
    missing_hook_note,
    outputs_of,
    unknown_fields,
)
from datafetch.api.replay.dataset_epoch import DatasetEpoch, NotReproduced
from datafetch.api.replay.step import replay_step
from datafetch.api.sources import as_split
from datafetch.capture import Capture
from datafetch.integrations.torch import driving
from datafetch.integrations.torch.iteration import START, seeding_generators
from datafetch.recording.request import FOLLOW_UP, RecordRequest
from datafetch.records.filters import is_index
from datafetch.records.log import LIGHT, STATS, BatchLog
from datafetch.records.stages import COLLATE, SPLITS
from datafetch.records.store import parse_budget
from datafetch.session.archive import Archive
from datafetch.session.policy import Policy
from datafetch.session.session import Session
from datafetch.session.settings import Settings
from datafetch.values.fingerprints import is_strided_whole, strided_fingerprint
from datafetch.values.generators import restore_states

_BUDGET = parse_budget("2GiB")
_MOST_EARLIER_BATCHES = 128
_NO_INDEX: Any = object()


class _SamplePolicy(Policy):
    """Restores the generators before each batch that it has states for, and records the one that is wanted."""

    def __init__(self, wanted: list[BatchLog]) -> None:
        super().__init__(Archive(Settings(budget=_BUDGET)))
        self.wanted = wanted  # the recorded logs of the batch
        self.at = 0  # the number that the batch has in the replay
        self.earlier: dict[int, dict[str, bytes]] = {}  # the generator states of a stream's earlier batches

    def request(self, batch: int) -> RecordRequest:
        if batch in (self.at, FOLLOW_UP):
            states = {name: state for log in self.wanted for name, state in log.generators.items()}
            return RecordRequest(STATS, _BUDGET, tolerant=True, restore=states, lines=True)
        return RecordRequest(LIGHT, tolerant=True, restore=self.earlier.get(batch))

    def receive(self, log: BatchLog) -> None:
        if log.origin.batch == self.at and log.origin.loader is not None:
            self.archive.store.add(dataclasses.replace(log, origin=self.wanted[0].origin), with_values=True)

    def has_made(self) -> bool:
        return bool(self.archive.store.logs)


def replay(
    source: Any,
    capture: Capture,
    index: Any = _NO_INDEX,
    *,
    step: int | None = None,
    split: str | None = None,
    epoch: int = 0,
    batch: int | None = None,
    loader: int | None = None,
    rank: int | None = None,
    model: Any = None,
) -> Capture:
    """Make a sample or a step of a capture again, op by op and line by line, with values.

    A sample comes with the stages of its batch, and a step with all of its batches. The result's `notes` say whether
    all numbers were compared with the run's, and name the fields that could not be.

    Args:
        source: What was recorded, of any kind that `peek` takes.
        capture: Its records, at any level.
        index: The sample's index.
        step: A step in the journal of level `auto`. With `index`, only that sample of the step is shown.
        split: By default the first split that has the index or the step.
        epoch: The epoch in which the sample was recorded.
        batch: With `loader` and `rank`, says which is meant if the sample came several times in that epoch.
        model: Any `nn.Module`, to check the batches against. A `LightningModule`'s transfer hooks run too.

    Raises:
        ValueError: The sample or the step is not in the capture, or does not match its recorded fingerprint.
    """
    if not isinstance(capture, Capture):
        raise TypeError(f"replay() takes the source and then a Capture, but got a {type(capture).__name__} second.")
    filters: dict[str, Any] = {"split": as_split(source, split), "batch": batch, "loader": loader, "rank": rank}
    given = {key: wanted for key, wanted in filters.items() if wanted is not None}
    if step is not None and index is _NO_INDEX:
        return replay_step(source, capture.select(**given), step, model)
    if step is not None:
        return replay_step(source, capture.select(index=index, **given), step, model).select(index=index)
    if index is _NO_INDEX:
        raise TypeError("replay() needs the index of a sample, or step=.")
    logs = _recorded(capture, index, given | {"epoch": epoch})
    epoch_told = DatasetEpoch(capture._selection.store.run.facts)
    return epoch_told.tried(functools.partial(_replay_sample, source, model, capture, logs, index, epoch_told))


def _replay_sample(
    source: Any, model: Any, capture: Capture, logs: list[BatchLog], index: Any, epoch_told: DatasetEpoch
) -> Capture:
    sample = next(at for at, one in enumerate(logs[0].indices) if is_index(one, index))
    policy = _run(source, model, capture, logs, [], epoch_told)
    history = [] if _difference(logs, policy.archive.store.logs, sample) is None else _history(capture, logs[0])
    if history:
        # A dataset may keep what it has loaded, as a mosaic draws on the images before.
        policy = _run(source, model, capture, logs, history, epoch_told)
    store = policy.archive.store
    store.run.vocabularies = capture._selection.store.run.vocabularies
    if (where := _difference(logs, store.logs, sample)) is not None:
        raise NotReproduced(
            f"Sample {index!r} cannot be reproduced: it differs from its recorded fingerprint{where}. The data or the "
            "ops have changed since, or an op depends on something that was not recorded, such as a counter, the "
            "clock, a generator that it makes afresh, or samples that were loaded in batches that the capture lacks."
        )
    stages = {entry.stage for entry in outputs_of(store.logs, None)}
    missing = next((entry.stage for entry in outputs_of(logs, None) if entry.stage not in stages), None)
    hooks = hooks_in(log.generators for log in logs) - hooks_in(log.generators for log in store.logs)
    facts = [capture._selection.store.run.facts.get(logs[0].origin[:2], {}), *store.run.facts.values()]
    comparison = _compared(logs, list(store.logs), sample, only_stacks=all(one.get("collate") == "" for one in facts))
    policy.archive.note(
        comparison.note(f"Sample {index} of epoch {logs[0].origin.epoch}", is_whole=not (missing or hooks))
    )
    if history:
        policy.archive.note(
            f"It depends on what was loaded before it, so its worker's {len(history)} earlier batches ran too."
        )
    if missing:
        policy.archive.note(f"The stage {missing} was recorded, but could not be replayed from this source.")
    for hook in () if missing or comparison.differing else sorted(hooks):
        policy.archive.note(missing_hook_note(hook))
    return Capture(store, (("sample", sample),))


def _run(
    source: Any, model: Any, capture: Capture, logs: list[BatchLog], history: list[BatchLog], epoch_told: DatasetEpoch
) -> _SamplePolicy:
    """Make the batch of these logs again, after the batches in `history`."""
    policy, origin = _SamplePolicy(logs), logs[0].origin
    with DryRun("replay", source, origin.split, model, Session(policy), tolerant=True) as dry_run:
        number, outer, inner = dry_run.loader_of(origin)
        _prepare_loader(inner, policy, capture, history)
        restore_states(seeding_generators(inner), logs[0].generators, START)
        told = epoch_told.for_batch(origin, getattr(inner, "dataset", None), is_told=dry_run.tells_epoch(outer))
        with closing(dry_run.make_again(origin, number, outer, policy.at, policy.has_made, told)) as batches:
            any(batches)
    return policy


def _history(capture: Capture, log: BatchLog) -> list[BatchLog]:
    """The batches that the same worker made earlier in the epoch. Empty for a stream, which is read from its start."""
    if capture._selection.store.run.facts.get(log.origin[:2], {}).get("stream"):
        return []
    earlier = [
        one for one in _of_epoch(capture, log) if one.worker == log.worker and one.origin.batch < log.origin.batch
    ]
    return earlier[-_MOST_EARLIER_BATCHES:]


def _of_epoch(capture: Capture, log: BatchLog) -> list[BatchLog]:
    """The loader's logs of the epoch that a log is of."""
    logs = (one for one, _ in capture._selection.records.parts if not one.follows)
    return [one for one in logs if one.origin._replace(batch=0) == log.origin._replace(batch=0)]


def _recorded(capture: Capture, index: Any, filters: dict[str, Any]) -> list[BatchLog]:
    """The logs of the one recorded batch that holds the sample."""
    groups = [[log for log, _ in parts] for parts in batches_of(capture._selection.records)]
    groups = [logs for logs in groups if logs[0].generators and logs[0].origin.loader is not None]
    holding = [logs for logs in groups if any(is_index(one, index) for one in logs[0].indices)]
    found = [logs for logs in holding if all(getattr(logs[0].origin, key) == wanted for key, wanted in filters.items())]
    if not found:
        places = sorted({f"{logs[0].origin.split} epoch {logs[0].origin.epoch}" for logs in holding})
        hint = (
            f"It is in: {', '.join(places[:8])}." if places else "Its batch was not recorded, or the budget dropped it."
        )
        if not places and capture._selection.only_screened():
            hint = "The scan only screened its batch. To record every sample, scan with detail='all'."
        if journalled := capture.select(index=index, **filters).steps[:1]:
            hint = f"It is only in the journal: pass step={journalled[0].step}."
        raise ValueError(f"The capture has no sample {index!r} with {filters}. {hint}")
    # With no split given, the first that has the index: training, as a rule.
    first = min(SPLITS.index(logs[0].origin.split) for logs in found)
    found = [logs for logs in found if SPLITS.index(logs[0].origin.split) == first]
    found = [logs for logs in found if not logs[0].origin.sanity] or found
    places = list(
        dict.fromkeys(
            f"batch={one.batch}, loader={one.loader}, rank={one.rank}" for one in (logs[0].origin for logs in found)
        )
    )
    if len(places) > 1:
        raise ValueError(
            f"Sample {index!r} came {len(places)} times in that epoch. Say which: {'; '.join(places[:6])}."
        )
    return found[0]


def _prepare_loader(loader: Any, policy: _SamplePolicy, capture: Capture, history: list[BatchLog]) -> None:
    """Set our private copy of the `DataLoader`, if there is one, up so that the same worker makes the same batch."""
    log = policy.wanted[0]
    if loader is not None:
        driving.use_worker(loader, log.worker)
    if loader is None or driving.is_stream(loader):
        # A stream can only be read from its start.
        # After a resume, the trainer's numbers go on where the stream starts again.
        offsets = capture._selection.store.run.facts.get(log.origin[:2], {}).get("offsets", ())
        first = max((at for epoch, at in offsets if epoch == log.origin.epoch and at <= log.origin.batch), default=0)
        policy.at = log.origin.batch - first
        policy.earlier = {one.origin.batch - first: one.generators for one in _of_epoch(capture, log)}
    else:
        # Batches go to the workers in turn, so the other workers each get one too.
        turn = max(loader.num_workers, 1)
        batches = [*(one for one in history for _ in range(turn)), *[log] * ((log.worker or 0) + 1)]
        policy.at, policy.earlier = len(batches) - 1, dict(enumerate(one.generators for one in batches))
        driving.give_batches(loader, [one.indices for one in batches])


def _difference(recorded: list[BatchLog], made: list[BatchLog], sample: int) -> str | None:
    """`None` if a sample was reproduced, or else the words that say where it first differs, if that is known."""
    if made and made[0].fingerprints[sample : sample + 1] == recorded[0].fingerprints[sample : sample + 1]:
        pairs = zip(outputs_of(recorded[:1], sample)[-1:], outputs_of(made[:1], sample)[-1:], strict=False)
        if all(agree(*pair) for pair in pairs):
            return None
    steps = zip(
        *([entry for entry in logs[0].entries if entry.sample == sample] for logs in (recorded, made) if logs),
        strict=False,
    )
    first = next((pair[0] for pair in steps if len(pair) == 2 and not agree(*pair)), None)
    return f", first at {first.op.label if first.op else first.stage}" if first else ""


def _compared(recorded: list[BatchLog], made: list[BatchLog], sample: int, *, only_stacks: bool) -> Comparison:
    """Compare the finished sample, and all that the stages of its batch made of it.

    `only_stacks` says that the collate function is torch's own, so that the batch is the run's if all samples are.
    """
    comparison, log = Comparison(), made[0]
    theirs = {(entry.stage, entry.sample): entry for one in recorded for entry in one.entries if entry.op is None}
    finished = {entry.sample: entry for entry in log.entries if entry.op is None and entry.sample is not None}
    for at, fingerprint in enumerate(recorded[0].fingerprints):
        if (entry := finished.get(at)) is None:
            only_stacks = False
            continue
        covered = covered_paths(log, entry, strided_fingerprint, fingerprint, is_strided_whole)
        only_stacks = only_stacks and not unknown_fields(entry, theirs.get((entry.stage, at)), covered)
        if at == sample:
            comparison.judge(entry, theirs.get((entry.stage, at)), covered, is_passive=False)
    for one in made:
        for entry in one.entries:
            if entry.op is None and (entry.sample is None or (one.follows and entry.sample == sample)):
                is_stacked = only_stacks and entry.stage == COLLATE and not one.follows
                covered = {field.path for field in entry.fields if is_stacked}
                is_passive = not (one.generators if one.follows else entry.duration)
                comparison.judge(entry, theirs.get((entry.stage, entry.sample)), covered, is_passive=is_passive)
    return comparison
