"""Make one recorded sample again, with the random draws that it had."""

from __future__ import annotations

import dataclasses
from contextlib import closing
from typing import Any

from datafetch.analysis.lineage.traces import batches_of
from datafetch.api.dry_run import DryRun
from datafetch.capture import Capture
from datafetch.integrations.lightning.datamodule import each_loader
from datafetch.integrations.torch import driving
from datafetch.integrations.torch.iteration import START, seeding_generators
from datafetch.integrations.wrappers import torch_loader
from datafetch.recording.request import RecordRequest
from datafetch.recording.session import Session, Settings
from datafetch.recording.sink import FOLLOW_UP
from datafetch.records.entry import Entry
from datafetch.records.log import LIGHT, STATS, BatchLog
from datafetch.records.selection import is_index
from datafetch.records.stages import SPLITS, split_of
from datafetch.records.store import parse_budget
from datafetch.values.generators import restore_states

_BUDGET = parse_budget("2GiB")


class _ReplaySession(Session):
    """Restores the generators before each batch that it has states for, and records the one that is wanted."""

    def __init__(self, wanted: list[BatchLog]) -> None:
        super().__init__(Settings(budget=_BUDGET))
        self.wanted = wanted  # the recorded logs of the batch
        self.at = 0  # the number that the batch has in the replay
        self.earlier: dict[int, dict[str, bytes]] = {}  # the generator states of a stream's earlier batches

    def request(self, batch: int) -> RecordRequest:
        if batch in (self.at, FOLLOW_UP):
            states = {name: state for log in self.wanted for name, state in log.generators.items()}
            return RecordRequest(STATS, _BUDGET, tolerant=True, restore=states, lines=True)
        return RecordRequest(LIGHT, tolerant=True, restore=self.earlier.get(batch))

    def receive(self, log: BatchLog) -> None:
        if log.origin.batch == self.at:
            self.store.add(dataclasses.replace(log, origin=self.wanted[0].origin), with_values=True)


def replay(
    source: Any,
    capture: Capture,
    index: Any,
    *,
    split: str | None = None,
    epoch: int = 0,
    batch: int | None = None,
    loader: int | None = None,
    rank: int | None = None,
    model: Any = None,
) -> Capture:
    """Make one sample of a capture again, op by op and with values, together with the stages of its batch.

    Args:
        source: The datamodule, loader or dataset that was recorded.
        capture: Its records, at any level.
        index: The sample's index.
        split: By default the first split that has the index.
        epoch: The epoch in which the sample was recorded.
        batch: With `loader` and `rank`, says which is meant if the sample came several times in that epoch.
        model: Any `nn.Module`, to check the batches against. A `LightningModule`'s transfer hooks run too.

    Raises:
        ValueError: The sample is not in the capture, or does not match its recorded fingerprint.
    """
    if not isinstance(capture, Capture):
        raise TypeError(f"replay() takes the source and then a Capture, but got a {type(capture).__name__} second.")
    filters = {"split": split and split_of(split), "epoch": epoch, "batch": batch, "loader": loader, "rank": rank}
    logs = _recorded(capture, index, {key: wanted for key, wanted in filters.items() if wanted is not None})
    log, origin = logs[0], logs[0].origin
    sample = next(at for at, one in enumerate(log.indices) if is_index(one, index))
    session = _ReplaySession(logs)
    with DryRun("replay", source, origin.split, model, session, tolerant=True) as dry_run:
        flat = [one for _, one in each_loader(dry_run.loaders(origin.split, set_up_anew=False))]
        number = 0 if dry_run.is_lone else origin.loader or 0
        inner = torch_loader(flat[number]) if number < len(flat) else None
        if inner is None:
            raise ValueError(f"The source has no DataLoader number {number} in its {origin.split} split.")
        _prepare_loader(inner, session, capture)
        restore_states(seeding_generators(inner), log.generators, START)
        with closing(dry_run.alone(origin.split, inner, number, origin.epoch, session.at + 1)) as steps:
            for _ in steps:
                pass
    store = session.store
    _verify(logs, store.logs, sample, index)
    session.note(f"Sample {index} of epoch {origin.epoch} was reproduced: it matches its recorded fingerprint.")
    if note := _batch_note(logs, store.logs):
        session.note(note)
    return Capture(store, (("sample", sample),))


def _recorded(capture: Capture, index: Any, filters: dict[str, Any]) -> list[BatchLog]:
    """The logs of the one recorded batch that holds the sample."""
    groups = [[log for log, _ in parts] for parts in batches_of(capture._selection.records)]
    holding = [logs for logs in groups if any(is_index(one, index) for one in logs[0].indices) and logs[0].generators]
    found = [logs for logs in holding if all(getattr(logs[0].origin, key) == wanted for key, wanted in filters.items())]
    if not found:
        places = sorted({f"{logs[0].origin.split} epoch {logs[0].origin.epoch}" for logs in holding})
        hint = (
            f"It is in: {', '.join(places[:8])}." if places else "Its batch was not recorded, or the budget dropped it."
        )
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


def _prepare_loader(loader: Any, session: _ReplaySession, capture: Capture) -> None:
    """Set our private copy of the loader up so that the same worker makes the same batch."""
    log = session.wanted[0]
    driving.use_worker(loader, log.worker)
    if driving.is_stream(loader):
        # A stream can only be read from its start.
        # After a resume, the trainer's numbers go on where the stream starts again.
        offsets = capture._selection.store.run.facts.get(log.origin[:2], {}).get("offsets", ())
        first = max((at for epoch, at in offsets if epoch == log.origin.epoch and at <= log.origin.batch), default=0)
        session.at = log.origin.batch - first
        for earlier, _ in capture._selection.records.parts:
            if not earlier.follows and earlier.origin._replace(batch=0) == log.origin._replace(batch=0):
                session.earlier[earlier.origin.batch - first] = earlier.generators
    else:
        # Batches go to the workers in turn, so the workers before ours each get one too.
        session.at = log.worker or 0
        driving.repeat_batch(loader, log.indices, session.at + 1)


def _outputs(logs: list[BatchLog], sample: int | None) -> list[Entry]:
    return [
        entry for log in logs for entry in log.entries if entry.sample == sample and (entry.op is None or entry.error)
    ]


def _agree(recorded: Entry, made: Entry) -> bool:
    if recorded.summary is None or made.summary is None:
        return (recorded.error or "").partition(":")[0] == (made.error or "").partition(":")[0]
    fingerprints = {field.path: field.fingerprint for field in made.summary.fields}
    return all(field.fingerprint in (None, fingerprints.get(field.path)) for field in recorded.summary.fields)


def _verify(recorded: list[BatchLog], made: list[BatchLog], sample: int, index: Any) -> None:
    if made and made[0].fingerprints[sample : sample + 1] == recorded[0].fingerprints[sample : sample + 1]:
        pairs = zip(_outputs(recorded[:1], sample)[-1:], _outputs(made[:1], sample)[-1:], strict=False)
        if all(_agree(*pair) for pair in pairs):
            return
    steps = zip(
        *([entry for entry in logs[0].entries if entry.sample == sample] for logs in (recorded, made) if logs),
        strict=False,
    )
    first = next((pair[0] for pair in steps if len(pair) == 2 and not _agree(*pair)), None)
    where = f", first at {first.op.label if first.op else first.stage}" if first else ""
    raise ValueError(
        f"Sample {index!r} cannot be reproduced: it differs from its recorded fingerprint{where}. The data or the ops "
        "have changed since, or an op depends on something that was not recorded, such as a counter, the clock or a "
        "generator that it makes afresh."
    )


def _batch_note(recorded: list[BatchLog], made: list[BatchLog]) -> str | None:
    ours = {entry.stage: entry for entry in _outputs(made, None)}
    for entry in _outputs(recorded, None):
        if entry.stage not in ours:
            return f"The stage {entry.stage} was recorded, but could not be replayed from this source."
        if not _agree(entry, ours[entry.stage]):
            return (
                f"The batch cannot be reproduced from {entry.stage} on. If the model has transfer hooks, pass model=."
            )
    return None
