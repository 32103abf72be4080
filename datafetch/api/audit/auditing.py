"""Plan an audit's trials within its time, run them, and gather their findings."""

from __future__ import annotations

import functools
import pickle
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datafetch.analysis.checks.checking import finding_of
from datafetch.analysis.checks.findings import Findings
from datafetch.analysis.checks.resumes import CODE, verdict_on
from datafetch.analysis.checks.wording import loader_name
from datafetch.analysis.signals.delivery import EMPTY, Known, Part, joined, outcomes_of
from datafetch.api.audit import ways
from datafetch.api.audit.sharing import verdicts_on_sharing
from datafetch.api.audit.trial import Plan, Served, Stop, Trial
from datafetch.api.fabric_config import FabricConfig
from datafetch.api.forks import TrialFailed, in_forks, require_fork
from datafetch.api.sources import built
from datafetch.integrations.torch.distributed import of_all_ranks, world_size
from datafetch.records.selection import Selection
from datafetch.records.store import Store
from datafetch.records.verdicts import Verdict
from datafetch.render.progress import Progress

# Seconds. All trials of a resume together read about 10 epochs, so an epoch is cut short where it takes over 3.
_READING, _EPOCH, _ALL, _PATIENCE = 8.0, 3.0, 60.0, 120.0
# A trainer takes about this long for a step, whatever the data.
_STEP = 0.004
_FEWEST_BATCHES = 3
_SHARING = ("duplicated-samples", "uneven-ranks")


def audit(source: Any, *, model: Any = None, fabric: FabricConfig | None = None) -> Findings:
    """Find out before a job whether each sample will come exactly once: across resumes, ranks and workers.

    It runs short trials in forked processes, with no real training, and takes about a minute at most. Your objects and
    checkpoints stay as they are. The result's `notes` say which trials ran, and how far they looked.

    Args:
        source: Anything that `scan` takes, or a function that builds it, as a restarted job would. A datamodule, or
            any source of a `LightningModule`, is resumed by Lightning's Trainer, transformers' Trainer by itself, and
            anything else by its `state_dict`.
        model: The `LightningModule`, if it takes part: by hooks that save or advance the loader, or by asking for
            `estimated_stepping_batches`.
        fabric: How many ranks to try. They are forked on this machine's CPU, whatever else it says.
    """
    require_fork("audit")
    if fabric is not None and not isinstance(fabric, FabricConfig):
        raise TypeError(f"fabric= takes a datafetch.FabricConfig, but got a {type(fabric).__name__}.")
    devices = fabric.devices if fabric else 1
    ranks = len(devices) if isinstance(devices, list | tuple) else devices if devices not in ("auto", -1) else 2
    ranks = int(ranks) * (fabric.num_nodes if fabric else 1)
    if ranks > 1 and world_size() > 1:
        raise ValueError("audit() cannot start ranks inside a process group. Leave fabric= out, or use one process.")
    with tempfile.TemporaryDirectory(prefix="datafetch-") as folder:
        return _Audit(source, model, ranks, Path(folder)).findings()


class _Audit:
    def __init__(self, source: Any, model: Any, ranks: int, folder: Path) -> None:
        self._source, self._model, self._folder = source, model, folder
        self._ranks = ranks if ranks > 1 else 0  # that we start
        self._deadline = time.monotonic() + _ALL
        self._verdicts: list[Verdict] = []
        self._notes: list[str] = []
        self._skipped: dict[str, str] = {}

    def findings(self) -> Findings:
        with Progress("audit", 7, shown=True, unit="trials") as self._bar:
            try:
                way, read = self._read()
            except TrialFailed as failure:
                raise ValueError(f"The source could not be read: it {failure}") from None
            self._judge_sharing(read)
            try:
                self._try_resumes(way, read)
            except TrialFailed as failure:
                self._skipped[CODE] = f"no resume could be tried by {way}: it {failure}".replace(
                    "it raised NoState: ", ""
                )
        nowhere = Selection(Store(0))
        served = [one for trial in read for one in trial.served if one.origin.epoch == 0]
        judged: dict[str, dict[str, int]] = {}
        for one in served:
            counts = judged.setdefault(loader_name(*one.origin[:2]), {"batches": 0, "samples": 0})
            counts.update(batches=counts["batches"] + 1, samples=counts["samples"] + len(one.identities))
        return Findings([finding_of(one, nowhere) for one in self._verdicts], self._skipped, self._notes, judged=judged)

    def _run(self, work: Callable[[Any], Any], ranks: int | None = None) -> list[Any]:
        """Call `work` with a fresh source on each rank. Under a launcher, the ranks are those that it has started."""
        try:
            found: Any = in_forks(lambda: work(built(self._source)), _PATIENCE, self._ranks if ranks is None else ranks)
        except TrialFailed as failure:
            found = failure
        self._bar.advance([])
        # Each rank has sent its own.
        for_each = list(map(pickle.loads, of_all_ranks(pickle.dumps(found)))) if world_size() > 1 else [found]
        if failures := [one for one in for_each if isinstance(one, TrialFailed)]:
            raise failures[0]
        return [one for some in for_each for one in some]

    def _read(self) -> tuple[str, list[Trial]]:
        def read(source: Any) -> tuple[str, Trial]:
            # With other seeds than the later runs, which shows whether the samples depend on them.
            torch.rand(()), np.random.random(), random.random()
            return ways.way_of(source, self._model)[0], ways.read_through(
                source, 2, _READING, is_in_our_group=bool(self._ranks)
            )

        found = self._run(read)
        if not any(trial.served for _, trial in found):
            raise TrialFailed("gave no batch.")
        return found[0][0], [trial for _, trial in found]

    def _judge_sharing(self, read: list[Trial]) -> None:
        alone, workers = None, max(facts.get("workers", 0) for facts in read[0].facts.values())
        if len(read) == 1 and workers < 2:
            self._skipped |= dict.fromkeys(_SHARING, "needs several ranks or workers")
            return
        if self._ranks and any(not facts.get("order", {}).get("population") for facts in read[0].facts.values()):
            try:
                (alone,) = self._run(
                    functools.partial(ways.read_through, epochs=1, seconds=_EPOCH, is_in_our_group=True), 1
                )
            except TrialFailed as failure:
                self._notes.append(f"Whether the ranks leave samples out is not known: on one rank, it {failure}.")
        if read[0].is_dispatched:
            self._skipped |= dict.fromkeys(_SHARING, "does not apply, as Accelerate loads all batches on one rank")
            return
        self._verdicts += verdicts_on_sharing(read, alone)
        is_cut = not all(ended for trial in read for key, (_, ended) in trial.lengths.items() if not key[2])
        extent = "the start of each loader, as far as the time allowed" if is_cut else "whole epochs"
        who = [f"{len(read)} ranks"] * (len(read) > 1) + [f"{workers} workers"] * (workers > 1)
        self._notes.append(f"Compared the samples of {' with '.join(who)}, over {extent}.")

    def _try_resumes(self, way: str, read: list[Trial]) -> None:
        lengths = [trial.lengths.get(("train", 0, 0, rank), (0, True)) for rank, trial in enumerate(read)]
        length, is_cut = min(count for count, _ in lengths), not all(ended for _, ended in lengths)
        if length < _FEWEST_BATCHES:
            raise TrialFailed(f"needs {_FEWEST_BATCHES} training batches in time, and got {length}")
        if read[0].is_dispatched:
            raise TrialFailed("sends all batches from one rank, so audit it without ranks")
        if any(one.code == "uneven-ranks" and one.split == "train" for one in self._verdicts):
            raise TrialFailed("would hang, as the ranks are uneven")
        batches = max(sum(one.origin[:2] == ("train", 0) for one in trial.served) for trial in read)
        each = max(trial.seconds["train"] for trial in read) / batches + _STEP * (way != "state_dict")
        affordable = max(int(_EPOCH / each), _FEWEST_BATCHES)
        plan = Plan(self._folder, 3, min(length, affordable), is_cut or affordable < length)
        stops = _stops(plan, has_epochs=not (plan.is_cut and way.startswith("transformers")))
        unbroken = self._train(plan._replace(saves=stops, epochs=stops[-1].epoch + 2))
        tried, found = list[str](), set[object]()
        for stop in (one for one in stops if one in unbroken[0].cuts):
            # Under a launcher, the ranks must agree on what to try.
            if tried and time.monotonic() > self._deadline and world_size() == 1:
                self._notes.append(f"There was no time left to try a resume {stop.words}.")
                continue
            try:
                resumed = self._train(plan._replace(resumes=stop, epochs=stop.epoch + 2))
            except TrialFailed as failure:
                message = f"A resume {stop.words} {failure}"
                self._verdicts += [Verdict(CODE, "error", "train", 0, None, message, hits=1)] * ("raised" not in found)
                found.add("raised")
                continue
            tried.append(stop.words)
            self._judge_resume(way, stop, plan, (read, unbroken, resumed), found)
        extent = f"the first {plan.length:,} batches of each epoch" if plan.is_cut else "whole epochs"
        self._notes.append(f"Tried resumes by {way}, over {extent}: {'; '.join(tried) or 'none ended'}.")

    def _train(self, plan: Plan) -> list[Trial]:
        def train(source: Any) -> Trial:
            return ways.way_of(source, self._model)[1](source, self._model, plan, is_in_our_group=bool(self._ranks))

        return self._run(train)

    def _judge_resume(
        self, way: str, stop: Stop, plan: Plan, runs: tuple[list[Trial], ...], found: set[object]
    ) -> None:
        read, unbroken, resumed = runs
        for loader in dict.fromkeys(one.origin[:2] for one in unbroken[0].served if one.origin.split == "train"):
            before, after = (
                _parts(loader, [trial.served[: trial.cuts[stop]] for trial in unbroken]),
                _parts(loader, [trial.served for trial in resumed]),
            )
            after = after or [Part(before[-1].epoch, 0)]
            after[0].is_resumed = True
            whole, other = (
                {
                    part.epoch: joined(ids for some in part.ranks.values() for ids in some)
                    for part in _parts(loader, [one.served for one in run])
                }
                for run in (unbroken, read)
            )
            facts = unbroken[0].facts.get(loader, {})
            order = facts.get("order", {})
            known = Known(
                is_stream=bool(facts.get("stream")),
                draws=bool(order.get("draws") or facts.get("ignores_index")),
                population=order.get("population"),
                readers=len(unbroken) * max(1, facts.get("workers", 0)),
                is_distributed=len(unbroken) > 1,
                ran_out=frozenset(epoch for epoch in whole if epoch <= stop.epoch + 1),
                unbroken=whole,
                is_stable=bool(np.isin(whole[0], joined(other.values())).mean() >= 0.9),
            )
            for _, outcome in outcomes_of([*before, *after], known):
                if outcome.doubt and outcome.doubt not in found:
                    found.add(outcome.doubt)
                    self._notes.append(f"At a resume {stop.words}, {outcome.doubt}.")
                # The first stop that shows a fault stands for the later ones.
                if outcome.breach and loader not in found:
                    verdict = verdict_on(outcome.breach, loader, f"After a resume {stop.words},", known.is_stream)
                    # A loop of the user's own may well go on in the epoch that has ended, and then loses nothing.
                    is_up_to_the_loop = way == "state_dict" and stop.batches is None and outcome.breach.cause == EMPTY
                    is_rare = stop.batches == plan.length or is_up_to_the_loop
                    found.add(loader)
                    self._verdicts.append(verdict._replace(step=None, severity="info" if is_rare else "warning"))


def _stops(plan: Plan, *, has_epochs: bool) -> tuple[Stop, ...]:
    """The one on an epoch's last batch comes last, as a fault that only it shows is a hint."""
    early, late = max(1, plan.length * 3 // 8), max(1, min(plan.length * 5 // 8, plan.length - 1))
    stops = [Stop(0, early, f"at batch {early:,} of epoch 0")]
    stops += [Stop(1, late, f"at batch {late:,} of epoch 1")] * has_epochs
    if not plan.is_cut:
        stops += [Stop(1, None, "at the end of epoch 1"), Stop(1, plan.length, "on the last batch of epoch 1")]
    return tuple(stops)


def _parts(loader: Any, by_rank: list[list[Served]]) -> list[Part]:
    parts: dict[int, Part] = {}
    for rank, served in enumerate(by_rank):
        for one in (one for one in served if one.origin[:2] == loader):
            parts.setdefault(one.origin.epoch, Part(one.origin.epoch, 0)).ranks.setdefault(rank, []).append(
                one.identities
            )
    return [parts[epoch] for epoch in sorted(parts)]
