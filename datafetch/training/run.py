"""The state of one training run. The monitors, `watch` and `datafetch run` translate their loop's events for it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from datafetch.analysis.checks.checking import CODES, finding_of, run_checks
from datafetch.incidents import stacks
from datafetch.integrations.frames import is_from_loader
from datafetch.integrations.models.reading import note_model
from datafetch.integrations.models.weights import weights_fingerprint
from datafetch.interrupts import faults, signal_behind
from datafetch.records.alerts import announce, reason_for, warn
from datafetch.records.incidents import Samples
from datafetch.records.log import Origin
from datafetch.records.selection import Selection
from datafetch.render.words import safe
from datafetch.session.arrivals import Loop
from datafetch.session.callbacks import Event
from datafetch.session.session import Session
from datafetch.session.settings import Settings
from datafetch.training.failed_steps import RecentBatches
from datafetch.training.loss_scaling import LossScaling
from datafetch.training.losses import LossTracker

_MOST_WARNINGS = 10


class Fetcher(Protocol):
    """The part of `BaseDataFetcher` that a run uses."""

    @property
    def _session(self) -> Session: ...

    def _enabled(self, settings: Settings | None, run: Any) -> AbstractContextManager[Any]: ...

    def _emit(self, event: Event, listeners: Sequence[Any]) -> None: ...


class TrainingRun(ExitStack):
    """Owns a run's step, its losses and the batches on their way to a step, from its start to its end.

    Making one starts it, and enables the fetcher. Closing it reads the last losses, and undoes all that was put on
    its stack. Runs may nest, as a Trainer's does inside `datafetch run`, and batches then go to the latest.

    The loop's thread calls all methods. A thread that prefetches batches also calls `expect` and `warn_early`.
    Only `emit`, which calls the user's hooks, lets an exception through: a fault of ours stops the recording instead.
    """

    def __init__(self, fetcher: Fetcher, settings: Settings | None, listeners: Sequence[Any] = ()) -> None:
        super().__init__()
        self.session, self._fetcher, self._listeners = fetcher._session, fetcher, list(listeners)
        self.loop: Loop | None = None
        self.scaling = LossScaling(self.add_loss, lambda: self.guarded(self._optimizer_stepped))
        self._losses, self._warnings = LossTracker(self.session), 0
        outer = self.session.run
        self._batches: RecentBatches = outer._batches if isinstance(outer, TrainingRun) else RecentBatches()
        self.ignored: Collection[str] = outer.ignored if isinstance(outer, TrainingRun) else ()  # codes not to print
        self._told: set[object] = outer._told if isinstance(outer, TrainingRun) else set()  # the errors printed
        self._judged = len(self.session.store.run.first_values)
        self.enter_context(fetcher._enabled(settings, self))
        self.callback(self.session.steps.use_trainer, False)
        self.callback(self.guarded, lambda: self._losses.read(wait=True))

    @property
    def is_latest(self) -> bool:
        return self.session.run is self

    def follow(self, loop: Loop) -> None:
        """Have loaders tell this loop of their batches."""
        self.loop = loop

    def emit(self, event: Event) -> None:
        self._fetcher._emit(event, self._listeners)

    def guarded(self, work: Callable[..., Any], *args: Any) -> None:
        """Do work of our own. If it raises, the recording stops, and the run goes on."""
        try:
            work(*args)
        except faults() as error:
            for sink in list(self.session.sinks):
                sink.fail(reason_for(error))

    def note_model(self, model: Any) -> None:
        """Keep what the checks need to know of the model."""
        note_model(self.session.store.run, model, may_read_weights=self.session.policy.may_read_weights)

    def begin_training(self, *, is_resumed: bool) -> None:
        """A trainer begins, and will say the numbers of its steps. Call `begin_at` once it has its weights."""
        self.guarded(lambda: self.session.policy.begin_training(is_resumed=is_resumed))
        self.session.steps.use_trainer(True)
        self.session.steps.set(None)

    def begin_at(self, step: int, model: Any) -> None:
        self.guarded(self.session.policy.begin_at, step, lambda: weights_fingerprint(model))

    def add_checkpoint(self, step: int, model: Any) -> None:
        """A later run may resume at this step, with the model's present weights."""
        self.guarded(self.session.policy.add_checkpoint, step, lambda: weights_fingerprint(model))

    def expect(self, origin: Origin, batch: Any, size: int, samples: Callable[[], Samples]) -> None:
        if self.session.store.run.trains_on(origin):
            self._batches.add(origin, batch, size, samples)
            self.session.policy.await_loss(origin, batch)

    def set_step(self, origins: Sequence[Origin], step: int | None) -> None:
        """Say which step got these batches."""
        if step is not None:
            self.session.steps.set(step)
            self.guarded(self.session.policy.set_step, origins, step)

    def take_step(self, origins: Sequence[Origin], step: int | None) -> None:
        """A plain loop has computed a loss from these batches. It has a `step` only if a trainer runs inside it."""
        self.session.steps.use_trainer(step is not None)
        self.set_step(origins, self.session.steps.taken() if step is None else step)

    def _optimizer_stepped(self) -> None:
        if self.session.steps.optimizer_stepped():
            self.session.policy.restart_steps()

    def add_loss(self, origins: Sequence[Origin], loss: Any) -> None:
        """Take the loss of a step that got these batches."""
        self.guarded(self._losses.add, origins, loss)

    def disown_losses(self, split: str, loader: int | None) -> None:
        """Take back the blame for a loader's spikes, and say that their batches could not be told."""
        self.guarded(self._losses.disown, split, loader)

    def step_failed(self, origins: Sequence[Origin], error: BaseException, step: int | None = None) -> None:
        """Report an exception that is leaving the step of these batches. The caller lets it go on."""
        if origins and isinstance(error, Exception) and not (is_from_loader(error) or signal_behind(error)):
            self.guarded(self._report_failure, origins, error, step)

    def _report_failure(self, origins: Sequence[Origin], error: Exception, step: int | None) -> None:
        self.set_step(origins, step)
        known = (step, self.session.policy.step_of(origins[0]), self.session.steps.unfinished)
        step = next((one for one in known if one is not None), None)
        incident = self._batches.failure(origins, error, step, stacks.users_line(stacks.raised_in(error)))
        # `watch` inside `datafetch run` sees the same exception twice.
        if not any(one in (incident, incident.without_code()) for one in self.session.store.run.incidents):
            self.session.archive.add_incident(incident)
            announce(incident.code, incident.message)

    def warn_early(self, origins: Sequence[Origin]) -> None:
        """Warn if the batch that the model is about to get holds NaN or inf, and print any new error."""
        if len(self.session.store.run.first_values) > self._judged:
            self.guarded(self._announce_errors)
        if self._warnings < _MOST_WARNINGS and any(log.finite is False for log in list(self.session.archive.recent)):
            self.guarded(self._warn, origins)

    def _announce_errors(self) -> None:
        store = self.session.store
        judgements, self._judged = store.run.first_values[self._judged :], len(store.run.first_values)
        # The ranks mostly find the same, and each reports its own at the end.
        for verdict in (one for judgement in judgements if judgement.rank == 0 for one in judgement.verdicts):
            cause = verdict.code, verdict.op, verdict.line
            if verdict.severity == "error" and verdict.code not in self.ignored and cause not in self._told:
                self._told.add(cause)
                finding = finding_of(verdict._replace(loader=0), Selection(store))
                announce(finding.code, finding.message, [f"{finding.line}  {finding.line_text}"] * bool(finding.line))

    def _warn(self, origins: Sequence[Origin]) -> None:
        store = self.session.archive.recent_store(lambda log: log.origin in origins)
        for finding in run_checks(Selection(store), set(CODES) - {"non-finite"}).alarms:
            self._warnings += 1
            more = " Later ones are only in the report." if self._warnings == _MOST_WARNINGS else ""
            where = f"{origins[0].split} epoch {origins[0].epoch}, batch {origins[0].batch}"
            warn(safe(f"datafetch: {where} is not finite. {finding.message}{more}"))
