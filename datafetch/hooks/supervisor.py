"""Supervise a training run. `DataMonitor`, `watch` and `datafetch run` each use one `Supervisor`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from datafetch.analysis.checking import CODES, run_checks
from datafetch.capture import Capture
from datafetch.hooks.control_flow import emit
from datafetch.hooks.names import Event
from datafetch.integrations.frames import is_from_loader
from datafetch.interrupts import faults, signal_behind
from datafetch.recording import stacks
from datafetch.recording.failed_steps import RecentBatches
from datafetch.recording.loss_scaling import LossScaling
from datafetch.recording.losses import LossTracker
from datafetch.recording.session import Session, Settings
from datafetch.records.alerts import announce, reason_for, warn
from datafetch.records.log import Origin
from datafetch.records.selection import Selection
from datafetch.render.terminal import show
from datafetch.render.timeline import TimelineText
from datafetch.render.words import safe

_MOST_WARNINGS = 10


class Fetcher(Protocol):
    """The part of `BaseDataFetcher` that a supervisor uses."""

    @property
    def _session(self) -> Session: ...

    def _enabled(self, settings: Settings) -> AbstractContextManager[Any]: ...


class Supervisor(ExitStack):
    """Enables a fetcher for a run, passes on the run's events and losses, warns at once, and reports.

    It is also the stack that undoes, at the end, whatever else was put in place for the run. With no `settings`, the
    fetcher is left as it is. `listeners` get the events besides the callbacks of the recorded sources.
    """

    def __init__(self, fetcher: Fetcher, settings: Settings | None, listeners: Sequence[Any] = ()) -> None:
        super().__init__()
        self.session = fetcher._session
        self._fetcher, self._listeners = fetcher, list(listeners)
        self._losses, self._warnings = LossTracker(self.session), 0
        if settings is not None:
            self.enter_context(fetcher._enabled(settings))
        self.scaling = LossScaling(self.add_loss, lambda: self.guarded(self.session.optimizer_stepped))
        self.callback(setattr, self.session, "takes_losses", self.session.takes_losses)
        self.callback(setattr, self.session.steps, "has_trainer", False)
        self.session.takes_losses = True
        self.callback(setattr, self.session, "recent_batches", self.session.recent_batches)
        self._batches = self.session.recent_batches = self.session.recent_batches or RecentBatches()
        self.callback(self.guarded, lambda: self._losses.read(wait=True))

    def emit(self, event: Event) -> None:
        emit([self._fetcher, *self.session.sinks, *self._listeners], event)

    def guarded(self, work: Callable[..., Any], *args: Any) -> None:
        """Do work of our own. If it raises, the recording stops, and the run goes on."""
        try:
            work(*args)
        except faults() as error:
            for sink in list(self.session.sinks):
                sink.fail(reason_for(error))

    def set_step(self, origins: Sequence[Origin], step: int | None) -> None:
        """Say which step got these batches."""
        self.guarded(self.session.set_step, origins, step)

    def add_loss(self, origins: Sequence[Origin], loss: Any) -> None:
        """Take the loss of a step that got these batches."""
        self.guarded(self._losses.add, origins, loss)

    def step_failed(self, origins: Sequence[Origin], error: BaseException, step: int | None = None) -> None:
        """Report an exception that is leaving the step of these batches. The caller lets it go on."""
        if origins and isinstance(error, Exception) and not (is_from_loader(error) or signal_behind(error)):
            self.guarded(self._report_failure, origins, error, step)

    def _report_failure(self, origins: Sequence[Origin], error: Exception, step: int | None) -> None:
        session = self.session
        session.set_step(origins, step)
        if step is None:
            step = session.step_of(origins[0]) if session.is_journalling else session.steps.unfinished
        incident = self._batches.failure(origins, error, step, stacks.users_line(stacks.raised_in(error)))
        # `watch` inside `datafetch run` sees the same exception twice.
        if incident not in self.session.store.run.incidents:
            self.session.add_incident(incident)
            announce(incident.code, incident.message)

    def disown_losses(self, split: str, loader: int | None) -> None:
        """Take back the blame for a loader's spikes, and say that their batches could not be told."""
        self.guarded(self._losses.disown, split, loader)

    def warn_if_not_finite(self, origins: Sequence[Origin]) -> None:
        """Warn if the batch that the model is about to get holds NaN or inf."""
        if self._warnings < _MOST_WARNINGS and any(log.finite is False for log in list(self.session.recent)):
            self.guarded(self._warn, origins)

    def report(self, capture: Capture, *, only_alarms: bool = False, stderr: bool = False) -> None:
        """Print the findings and the profile or, with `only_alarms`, the findings if any is an alarm."""
        self.guarded(_report, capture, only_alarms, stderr)

    def _warn(self, origins: Sequence[Origin]) -> None:
        store = self.session.recent_store([log for log in list(self.session.recent) if log.origin in origins])
        for finding in run_checks(Selection(store), set(CODES) - {"non-finite"}).alarms:
            self._warnings += 1
            more = " Later ones are only in the report." if self._warnings == _MOST_WARNINGS else ""
            where = f"{origins[0].split} epoch {origins[0].epoch}, batch {origins[0].batch}"
            warn(safe(f"datafetch: {where} is not finite. {finding.message}{more}"))


def _report(capture: Capture, only_alarms: bool, stderr: bool) -> None:
    findings = capture.check()
    if not only_alarms or findings.alarms:
        show(findings, stderr=stderr)
    if not only_alarms:
        show(TimelineText(capture._selection, findings), stderr=stderr)
        show(capture.profile(), stderr=stderr)
