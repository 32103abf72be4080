"""Plan the trials of a loader's settings within their time, and choose among them."""

from __future__ import annotations

import functools
import inspect
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset

from datafetch.analysis.checks.findings import Finding
from datafetch.analysis.profile.tuning import TrialResult, Tuning
from datafetch.api.dry_run import DryRun
from datafetch.api.forks import TrialFailed, in_forks, require_fork
from datafetch.api.sources import built
from datafetch.api.tune.resources import MemoryGauge, Share
from datafetch.api.tune.timing import Run, Settings, timed_run
from datafetch.api.tune.vetting import Delivery, causes_in, change_in, delivery_of, has_other_samples
from datafetch.integrations.lightning.datamodule import each_loader
from datafetch.integrations.wrappers import torch_loader
from datafetch.ops.datasets import datasets_in
from datafetch.render import words
from datafetch.render.progress import Progress
from datafetch.session.session import Session

T = TypeVar("T")
# A smaller gain is no advice, and a cheaper choice is taken if it comes this close to the best.
_WORTH, _AS_GOOD = 1.1, 1.07
# More runs would not bring back a choice that is behind by this factor.
_FAR_BEHIND = 1.5
# The advice is run so many times, or at least twice, and must win each time.
_RUNS, _FEWEST_RUNS, _FINALISTS = 4, 2, 2
# Shares of the time: for one run, for finding the causes, and until the search gives way to the finalists' runs.
_ONE_RUN, _CAUSES, _SEARCH = 1 / 80, 0.08, 0.55
_SHORTEST_RUN, _LONGEST_RUN = 0.1, 3.0
_MOST_WORKERS_FOR_A_CORE = 16
# A trial hangs if it takes this many times as long as the loader as it is, and this many seconds more.
_PATIENCE = 4
# A stream whose epoch takes no more than this share of the time is compared whole.
_SHORT_EPOCH = 0.02


def tune(source: Any, *, split: str = "train", seconds: float = 60) -> Tuning:
    """Try out a loader's workers, prefetching and pinning, and say why it is slow.

    Each trial runs in a forked process, between two runs of the loader as it is. One that crashes, hangs, changes the
    samples or takes too much memory is ruled out. No model runs, and your objects stay as they are.

    Args:
        source: Anything that `scan` takes, or a function that builds it. A split's first loader is tuned.
        split: The split whose loader to tune.
        seconds: The most time to take, once the source is set up. It ends sooner if it has its answer.
    """
    require_fork("tune")
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(f"seconds= is the most time that tune() may take, a number above 0, but got {seconds!r}.")
    source = built(source)
    if inspect.isgenerator(source):
        raise TypeError("tune() reads its source many times, and a generator runs only once. Pass its DataLoader.")
    with DryRun("tune", source, split, None, Session()) as dry_run:
        loaders = [loader for _, loader in each_loader(dry_run.loaders(dry_run.splits()[0]))]
        if not loaders:
            raise ValueError(f"{type(source).__name__} has no {split} loader.")
        notes = [f"The {split} split has {len(loaders)} loaders, and the first was tuned."] * (len(loaders) > 1)
        with Progress("tune", math.ceil(seconds), shown=True, unit="s") as bar:
            return _Search(loaders[0], dry_run.splits()[0], seconds, bar, notes).tuning()


class _OutOfTime(Exception):
    """The time is up, which says nothing against the trial that was running."""


class _Search:
    def __init__(self, loader: Any, split: str, seconds: float, bar: Progress, notes: list[str]) -> None:
        inner = torch_loader(loader)
        self._loader = loader if inner is None else inner
        self._given = None if inner is None else Settings.of(inner)
        self._split, self._seconds, self._bar, self._notes = split, seconds, bar, notes
        self._began, self._share = time.monotonic(), Share()
        self._slice = min(max(seconds * _ONE_RUN, _SHORTEST_RUN), _LONGEST_RUN)
        self._as_it_is = TrialResult(self._given._asdict() if self._given else {})
        self._trials: dict[Settings, TrialResult] = {}
        self._runs: dict[Settings | None, Run] = {}  # the latest of each
        self._deliveries: dict[int, Delivery] = {}  # by the number of workers
        self._vetted: set[Settings] = set()
        self._took = 0.0  # the seconds of a run of the loader as it is
        self._seed = self._shown = 0

    def tuning(self) -> Tuning:
        self._first_run()
        findings, best = self._causes(), None
        if self._given is None:
            self._notes.append(f"{type(self._loader).__name__} is no DataLoader, so it has no settings to try.")
        else:
            try:
                self._explore(self._given)
                self._confirm()
            except _OutOfTime:
                self._notes.append("The time ran out before the trials did. More seconds may find a better choice.")
            best = self._choice()
        self._add_notes(best)
        trials = [self._as_it_is, *(self._trials[one] for one in sorted(self._trials, key=_cost))]
        trials = [one for one in trials if one.rates or one.ruled_out]
        settings, gain = (best.arguments_for(self._loader), self._trials[best].gain) if best else ({}, 1.0)
        return Tuning(settings, gain, trials, findings, self._notes)

    # Running

    @property
    def _spent(self) -> float:
        """The share of the time that has passed."""
        return (time.monotonic() - self._began) / self._seconds

    def _forked(self, work: Callable[[], T], patience: float = math.inf, gauge: MemoryGauge | None = None) -> T:
        gauge = gauge or MemoryGauge(self._share.memory)

        def confined() -> T:
            self._share.confine()
            return work()

        def watch(process: int) -> None:
            if self._spent >= 1:
                raise _OutOfTime
            gauge.read(process)
            while self._shown + 1 <= self._spent * self._seconds:
                self._shown += 1
                self._bar.advance([])

        return in_forks(confined, patience, watch=watch)[0]

    def _run(self, settings: Settings | None, trial: TrialResult) -> float:
        self._seed += 1
        is_own, began = trial is self._as_it_is, time.monotonic()
        workers = settings.num_workers if settings else 0
        # Each worker makes several batches, and they may all have to share one core.
        crowd = max(1, workers / max(1, self._as_it_is.settings.get("num_workers", 0)) / self._share.cores)
        serial = 1 if workers else max(1, self._as_it_is.settings.get("num_workers", 0)) ** 0.5
        patience = math.inf if is_own else _PATIENCE * (1 + self._took * max(crowd, serial))
        gauge = MemoryGauge(2**62 if is_own else max(self._share.memory, self._as_it_is.memory))
        work = (self._loader, settings, self._slice, self._seed, self._share.threads())
        run = self._runs[settings] = self._forked(lambda: timed_run(*work), patience, gauge)
        # Batches wait in shared memory, which belongs to no process.
        gauge.note(gauge.peak + run.batch_bytes * workers * ((settings and settings.prefetch_factor) or 0))
        trial.rates.append(run.rate)
        trial.memory = max(trial.memory, gauge.peak)
        self._took = time.monotonic() - began if is_own else self._took
        return run.rate

    def _first_run(self) -> None:
        try:
            self._run(self._given, self._as_it_is)
        except TrialFailed as failure:
            raise ValueError(f"The loader could not be read as it is: it {failure}") from None
        except _OutOfTime:
            raise ValueError(
                f"The loader gave too few batches in {self._seconds:g} s to be timed. Allow more seconds."
            ) from None

    def _causes(self) -> list[Finding]:
        # Without workers, no other process disturbs the times.
        alone = self._given and self._given.with_workers(0, persistent=False)
        seconds, failure = _CAUSES * self._seconds, ""
        for settings in dict.fromkeys((alone, self._given)):
            try:
                work = (self._loader, settings, self._split, seconds)
                return self._forked(functools.partial(causes_in, *work), 3 * seconds + self._took)
            except (TrialFailed, _OutOfTime) as error:
                failure = str(error) or "ran out of time"
        self._notes.append(f"The causes were not looked for: the recording {failure}.")
        return []

    def _try(self, settings: Settings) -> float:
        """Run a choice between two runs of the loader as it is, and give its gain so far. It is 0 if ruled out."""
        if settings == self._given:
            return 1.0
        trial = self._trials.setdefault(settings, TrialResult(settings._asdict()))
        # The very first run may have filled a cache.
        if len(self._trials) == 1 and not trial.rates:
            self._run_as_it_is()
            del self._as_it_is.rates[0]
        before = self._as_it_is.rates[-1]
        try:
            rate = self._run(settings, trial)
            trial.gains.append(rate / math.sqrt(before * self._run_as_it_is()))
            if trial.gain >= _WORTH:
                self._vet(settings)
                self._vetted.add(settings)
        except TrialFailed as failure:
            trial.ruled_out = f"It {failure}".removesuffix(".") + "."
        return 0.0 if trial.ruled_out else trial.gain

    def _run_as_it_is(self) -> float:
        try:
            return self._run(self._given, self._as_it_is)
        except TrialFailed as failure:
            raise ValueError(f"The loader could not be read again as it is: it {failure}") from None

    def _vet(self, settings: Settings) -> None:
        """Raise `TrialFailed` if the settings change which samples arrive."""
        assert self._given is not None
        if settings.num_workers == self._given.num_workers:
            return
        before, after = (self._delivery(one) for one in (self._given, settings))
        if change := change_in(before, after):
            raise TrialFailed(change)
        # Samples may differ by themselves, through a generator that is made for each.
        if has_other_samples(before, after) and not has_other_samples(before, self._delivery(self._given, anew=True)):
            raise TrialFailed("gave other samples than the loader as it is")

    def _delivery(self, settings: Settings, *, anew: bool = False) -> Delivery:
        if anew or settings.num_workers not in self._deliveries:
            own = self._runs[self._given]
            is_short = own.batches is not None and own.batches / own.rate <= _SHORT_EPOCH * self._seconds
            work = functools.partial(delivery_of, self._loader, settings, self._split, is_short=is_short)
            self._deliveries[settings.num_workers] = self._forked(work, self._seconds / 3)
        return self._deliveries[settings.num_workers]

    # Choosing

    def _explore(self, given: Settings) -> None:
        may_persist = given.persistent_workers or not _is_told_the_epoch(self._loader.dataset)
        if not may_persist:
            self._notes.append("persistent_workers was not tried, as such workers would miss the dataset's set_epoch.")
        cores, gains = self._share.cores, dict[int, float]()
        counts = sorted({*(2**power for power in range(cores.bit_length())), cores})
        # The number of cores is the likeliest answer, so it comes first, in case the time is short.
        for count in (cores, 0, *counts[-2::-1]):
            is_falling = 0 < count < cores and gains[min(one for one in gains if one)] * _FAR_BEHIND < max(
                gains.values()
            )
            if self._spent < _SEARCH and not is_falling:
                gains[count] = self._try(given.with_workers(count, persistent=may_persist))
        # More workers than cores help for as long as they wait for I/O.
        count, is_rising = cores, gains[cores] > 0 and gains[cores] * _WORTH > max(gains.values())
        while is_rising and self._spent < _SEARCH and (count := 2 * count) <= _MOST_WORKERS_FOR_A_CORE * cores:
            gains[count] = self._try(given.with_workers(count, persistent=may_persist))
            is_rising = gains[count] > _WORTH * gains[count // 2]
        best = next(iter(self._leaders()), given)
        others = [best._replace(pin_memory=not best.pin_memory)] if self._runs[given].has_gpu else []
        if best.num_workers:
            others += [best._replace(persistent_workers=one) for one in {given.persistent_workers, may_persist}]
            others.append(best._replace(prefetch_factor=2 * (best.prefetch_factor or 2)))
        for settings in (one for one in others if one not in self._trials and self._spent < _SEARCH):
            self._try(settings)

    def _leaders(self) -> list[Settings]:
        """The cheapest choice that is about as good as the best, and then the others that are worth having."""
        gains = {one: trial.gain for one, trial in self._trials.items() if not trial.ruled_out and trial.gain >= _WORTH}
        # A choice that reached the best gain in any run is within the noise of it.
        reached = {one: max(gain * _AS_GOOD, *self._trials[one].gains) for one, gain in gains.items()}
        close = [one for one in gains if reached[one] >= max(gains.values())]
        cheapest = min(close, key=_cost, default=None)
        return sorted(gains, key=lambda one: (one != cheapest, -gains[one]))

    def _finalists(self) -> list[Settings]:
        leaders = self._leaders()[:_FINALISTS]
        return [one for one in leaders if self._trials[one].gain * _FAR_BEHIND >= self._trials[leaders[0]].gain]

    def _confirm(self) -> None:
        while waiting := [one for one in self._finalists() if len(self._trials[one].gains) < _RUNS]:
            self._try(min(waiting, key=lambda one: len(self._trials[one].gains)))

    def _choice(self) -> Settings | None:
        """The first leader that has been vetted, and has beaten the loader as it is in each of enough runs."""
        for settings in self._leaders():
            gains = self._trials[settings].gains
            # Two runs can both be lucky, unless they win by more than they differ.
            margin = max(gains) / min(gains) if len(gains) < _RUNS else 1
            if settings in self._vetted and len(gains) >= _FEWEST_RUNS and min(gains) > margin:
                return settings
        return None

    def _add_notes(self, best: Settings | None) -> None:
        notes, given = self._notes, self._given
        if best and given and self._changes_the_draws(given, best):
            notes.append("These settings change the random draws, so a seeded run will not repeat an earlier one.")
        if (
            best
            and given
            and best.num_workers != given.num_workers
            and isinstance(self._loader.dataset, IterableDataset)
        ):
            notes.append("Another number of workers gives a stream's samples in another order.")
        if best and not best.num_workers:
            notes.append("Without workers, loading no longer overlaps with the training step.")
        if self._share.threads() < min(torch.get_num_threads(), self._share.cores):
            notes.append("Without workers, torch had one thread, so those trials may seem slower than they are.")
        if self._share.ranks > 1:
            cores = words.count(self._share.cores, "core")
            notes.append(f"The trials had {cores}, which is the share of one of this node's {self._share.ranks} ranks.")
        if given and torch.cuda.is_initialized():
            notes.append("pin_memory was not tried, as CUDA had been started, and does not survive a fork.")

    def _changes_the_draws(self, given: Settings, best: Settings) -> bool:
        is_random = any(one.draws for one in self._deliveries.values())
        # A loader draws a seed each time that it starts workers, which moves all later draws, such as a shuffle's.
        return best.persistent_workers != given.persistent_workers or (
            is_random and best.num_workers != given.num_workers
        )


def _cost(settings: Settings) -> tuple[int, ...]:
    return settings.num_workers, settings.prefetch_factor or 0, settings.persistent_workers, settings.pin_memory


def _is_told_the_epoch(dataset: Any) -> bool:
    return any(hasattr(type(one), "set_epoch") for one in datasets_in(dataset, 256))
