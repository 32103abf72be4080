"""Make the batches of one step again, from the journal's indices and generator states."""

from __future__ import annotations

import dataclasses
import functools
from contextlib import closing
from typing import Any

from datafetch.analysis.lineage.traces import batches_of
from datafetch.api.dry_run import DryRun
from datafetch.api.replay.comparing import Comparison, covered_paths, hooks_in, missing_hook_note, outputs_of
from datafetch.api.replay.dataset_epoch import DatasetEpoch, NotReproduced
from datafetch.capture import Capture
from datafetch.integrations.torch import driving
from datafetch.integrations.torch.iteration import START, seeding_generators
from datafetch.integrations.wrappers import torch_loader
from datafetch.recording.request import FOLLOW_UP, RecordRequest
from datafetch.records.journal.pages import FAILED, KEYFRAME, SANITY, JournalEntry
from datafetch.records.journal.steps import PageRow, Steps, missing_step
from datafetch.records.log import LIGHT, STATS, BatchLog
from datafetch.records.store import parse_budget
from datafetch.session.archive import Archive
from datafetch.session.policy import Policy
from datafetch.session.session import Session
from datafetch.session.settings import Settings
from datafetch.values.fingerprints import batch_fingerprint, is_hashed_whole
from datafetch.values.generators import restore_states

_BUDGET = parse_budget("2GiB")


class _StepPolicy(Policy):
    """Runs a loader up to one batch of the journal, with the stored states restored on the way, and records it."""

    def __init__(self) -> None:
        super().__init__(Archive(Settings(budget=_BUDGET)))
        self.plan: dict[int, list[PageRow]] = {}  # by a batch's number, the rows whose states it begins with
        self.at = 0  # the number of the batch that is wanted
        self.made: list[BatchLog] = []
        self.fingerprint: int | None = None
        self.is_in_an_iterable = False  # whether the loader's batches go through one
        self._states: dict[str, bytes] = {}

    def begin(self, plan: dict[int, list[PageRow]]) -> None:
        self.plan, self.at, self.made, self.fingerprint, self._states = plan, max(plan), [], None, {}

    @property
    def wanted(self) -> PageRow:
        return self.plan[self.at][-1]

    def request(self, batch: int) -> RecordRequest:
        if batch == FOLLOW_UP:
            return RecordRequest(STATS, _BUDGET, tolerant=True, restore=self.wanted.states(), lines=True)
        states: dict[str, bytes] = {}
        for row in self.plan.get(batch, ()):
            states |= row.states()
        if self.wanted.worker is None:
            # Without workers, a state is stored only where it differs from the last one that was.
            states = self._states = self._states | states
        if batch == self.at:
            return RecordRequest(STATS, _BUDGET, tolerant=True, restore=states, lines=True, journal=True)
        return RecordRequest(LIGHT, tolerant=True, restore=states)

    def receive(self, log: BatchLog) -> None:
        if log.origin.batch == self.at and log.origin.loader is not None:
            wanted = self.wanted
            self.made.append(log)
            self.archive.store.add(dataclasses.replace(log, origin=wanted.origin, step=wanted.step), with_values=True)

    def add_entry(self, entry: JournalEntry, batch: Any, dataset: Any) -> None:
        if entry.origin.batch == self.at:
            self.fingerprint = entry.fingerprint


def replay_step(source: Any, capture: Capture, step: int, model: Any) -> Capture:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"replay(step=) takes one whole number, but got {step!r}.")
    steps = capture.select(step=step)._selection.steps
    rows = list(steps.rows())
    rows = [row for row in rows if not row.has(SANITY)] or rows
    if not rows:
        raise ValueError(missing_step(capture._selection.steps, step))
    rows = [row for row in rows if row.origin.split == rows[0].origin.split]
    epoch_told = DatasetEpoch(capture._selection.store.run.facts)
    return epoch_told.tried(functools.partial(_replay_rows, source, model, capture, steps, rows, epoch_told))


def _replay_rows(
    source: Any, model: Any, capture: Capture, steps: Steps, rows: list[PageRow], epoch_told: DatasetEpoch
) -> Capture:
    policy, comparison, missing = _StepPolicy(), Comparison(), set()
    batches = [[log for log, _ in parts] for parts in batches_of(capture._selection.records)]
    with DryRun("replay", source, rows[0].origin.split, model, Session(policy), tolerant=True) as dry_run:
        for row in rows:
            _make(dry_run, policy, steps, row, epoch_told)
            _verify(policy, row)
            _compare(comparison, policy, _recorded(batches, row), int(row.cells["fingerprint"]))
            # The journal knows of a hook only if it drew. The batches that were recorded in detail know of any.
            ran = [log.generators for logs in batches for log in logs if log.origin[:2] == row.origin[:2]]
            missing |= hooks_in([row.states(), *ran]) - hooks_in(log.generators for log in policy.made)
    if any(row.has(FAILED) for row in rows):
        policy.archive.note(f"Step {rows[0].step} was made again, and raised as in the run.")
    else:
        policy.archive.note(comparison.note(f"Step {rows[0].step}", is_whole=not missing))
    for hook in sorted(missing):
        policy.archive.note(missing_hook_note(hook))
    return Capture(policy.archive.store)


def _recorded(batches: list[list[BatchLog]], row: PageRow) -> list[BatchLog]:
    """The logs of a row's batch, if it is one of those that the run recorded in detail."""
    same = [logs for logs in batches if logs[0].origin == row.origin and logs[0].step in (None, row.step)]
    # After a resume the step may have run twice, and the journal shows the later one.
    return same[-1] if same and list(same[-1][0].indices) == list(row.indices) else []


def _compare(comparison: Comparison, policy: _StepPolicy, recorded: list[BatchLog], fingerprint: int) -> None:
    """Compare the loader's batch, and what an iterable around the loader and the transfer hooks made of it."""
    theirs = {entry.stage: entry for entry in outputs_of(recorded, None)}
    log, *hooks = policy.made
    # The journal's fingerprint is of the loader's last output. An iterable around the loader adds one more.
    outputs = outputs_of([log], None)[-2 if policy.is_in_an_iterable else -1 :]
    for entry in outputs:
        covered = covered_paths(log, entry, lambda batch: batch_fingerprint(batch)[0], fingerprint, is_hashed_whole)
        comparison.judge(entry, theirs.get(entry.stage), covered if entry is outputs[0] else (), is_passive=False)
    for log in hooks:
        for entry in outputs_of([log], None):
            comparison.judge(entry, theirs.get(entry.stage), (), is_passive=not log.generators)


def _make(dry_run: DryRun, policy: _StepPolicy, steps: Steps, row: PageRow, epoch_told: DatasetEpoch) -> None:
    origin, since_keyframe = row.origin, _since_keyframe(steps, row)
    number, outer, loader = dry_run.loader_of(origin)
    if loader is None:
        raise ValueError(f"The source has no DataLoader number {number} in its {origin.split} split.")
    driving.use_worker(loader, row.worker)
    if driving.is_stream(loader):
        policy.begin(_from_the_start(steps, row))
    elif row.worker is None:
        policy.begin({0: since_keyframe})
        driving.give_batches(loader, [row.indices])
    else:
        # Batches go to the workers in turn, so each of the others gets a batch of one sample in between.
        workers = loader.num_workers
        policy.begin({turn * workers + row.worker: [one] for turn, one in enumerate(since_keyframe)})
        plan, filler = policy.plan, row.indices[:1]
        driving.give_batches(loader, [plan[at][0].indices if at in plan else filler for at in range(policy.at + 1)])
    restore_states(seeding_generators(loader), since_keyframe[0].states(), START)
    policy.is_in_an_iterable = torch_loader(outer) is None
    told = epoch_told.for_batch(origin, loader.dataset, is_told=dry_run.tells_epoch(outer))
    with closing(dry_run.make_again(origin, number, outer, policy.at, lambda: bool(policy.made), told)) as batches:
        any(batches)


def _since_keyframe(steps: Steps, row: PageRow) -> list[PageRow]:
    """The batches that a row's worker made, from the latest with all of its generators' states up to that row."""
    found, worker = [], row.worker
    for earlier in steps.rows_before(row):
        if earlier.worker == worker:
            found.append(earlier)
            if earlier.has(KEYFRAME):
                return found[::-1]
    raise ValueError(
        f"Step {row.step} cannot be replayed, as the journal has no generator states for it. Its batch was not seen in "
        "the making by a DataLoader, or the states were dropped with the earlier steps."
    )


def _from_the_start(steps: Steps, row: PageRow) -> dict[int, list[PageRow]]:
    """The plan for a stream, which can only be read from its start."""
    rows = [row]
    for earlier in steps.rows_before(row):
        if earlier.origin == rows[-1].origin._replace(batch=rows[-1].origin.batch - 1):
            rows.append(earlier)
        elif earlier != row:
            break
    # After a resume, the trainer's numbers go on where the stream starts again.
    first = rows[-1].origin.batch if rows[-1].indices[:1] == [0] else 0
    return {one.origin.batch - first: [one] for one in rows}


def _verify(policy: _StepPolicy, row: PageRow) -> None:
    origin, has_failed = row.origin, any(log.failures for log in policy.made[:1])
    if has_failed != row.has(FAILED) or not (has_failed or policy.fingerprint == int(row.cells["fingerprint"])):
        errors = [log.entries[log.failures[0]].error for log in policy.made[:1] if log.failures]
        how = f"raised {errors[0]}" if errors else "differs from its fingerprint in the journal"
        raise NotReproduced(
            f"Step {row.step} cannot be reproduced: batch {origin.batch} of epoch {origin.epoch} on rank {origin.rank} "
            f"{how}. The data or the ops have changed since, or an op depends on something that was not recorded, such "
            "as a counter, the clock or a generator that it makes afresh."
        )
