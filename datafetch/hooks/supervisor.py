"""What `DataMonitor` and `watch` share: the loop's events, its losses, and the warnings and report."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from datafetch.analysis.checking import CODES, run_checks
from datafetch.capture import Capture
from datafetch.hooks.control_flow import emit
from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.hooks.names import Event
from datafetch.recording.request import reason_for
from datafetch.records.alerts import warn
from datafetch.records.log import Origin
from datafetch.records.run import Spike
from datafetch.records.selection import Selection
from datafetch.records.store import Store
from datafetch.render.terminal import show
from datafetch.render.words import safe

_MOST_WARNINGS, _WINDOW = 10, 50


class Supervisor:
    def __init__(self, fetcher: BaseDataFetcher, listeners: Sequence[Any] = ()) -> None:
        self.fetcher, self._listeners = fetcher, list(listeners)
        self._warnings = self._run_of_spikes = 0
        self._window: deque[float] = deque(maxlen=_WINDOW)
        self._initial: float | None = None
        self._unread: deque[tuple[Sequence[Origin], torch.Tensor, Any]] = deque()

    def emit(self, event: Event) -> None:
        flows = [callback for flow in self.fetcher._flows for callback in flow._callbacks]
        emit([self.fetcher, *flows, *self._listeners], event)

    def guarded(self, step: Any, *args: Any) -> None:
        try:
            step(*args)
        except Exception as error:
            for flow in list(self.fetcher._flows):
                flow._fail(reason_for(error))

    def inspect(self, origins: Sequence[Origin]) -> None:
        """Warn if the batch that the model is about to get is not finite."""
        if self._warnings < _MOST_WARNINGS and any(log.finite is False for log in self.fetcher._recent):
            self.guarded(self._inspect, origins)

    def _inspect(self, origins: Sequence[Origin]) -> None:
        store = Store(2**62)
        store.logs = [log for log in self.fetcher._recent if log.origin in origins]
        for finding in run_checks(Selection(store), set(CODES) - {"non-finite"}).alarms:
            self._warnings += 1
            more = " Later ones are only in the report." if self._warnings == _MOST_WARNINGS else ""
            where = f"{origins[0].split} epoch {origins[0].epoch}, batch {origins[0].batch}"
            message = safe(f"datafetch: {where} is not finite. {finding.message}{more}")
            warn(message)

    def lost(self, origins: Sequence[Origin], loss: Any) -> None:
        if origins and isinstance(loss, torch.Tensor) and loss.numel() and loss.is_floating_point():
            self.guarded(self._lost, origins, loss.detach())

    def _lost(self, origins: Sequence[Origin], loss: torch.Tensor) -> None:
        loss = loss.mean() if loss.ndim else loss
        # Reading a device's number at once would make the host wait for it.
        copy = loss.to("cpu", non_blocking=loss.is_cuda, copy=True)
        self._unread.append(
            (origins, copy, torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None)
        )
        self._read(wait=False)

    def _read(self, *, wait: bool) -> None:
        while self._unread and (wait or self._unread[0][2] is None or self._unread[0][2].query()):
            origins, copy, event = self._unread.popleft()
            if event is not None:
                event.synchronize()
            self._judge(origins, float(copy))

    def _judge(self, origins: Sequence[Origin], loss: float) -> None:
        store, usual = self.fetcher._store, statistics.median(self._window) if self._window else None
        store.run.losses += 1
        is_spike = not math.isfinite(loss) or (usual is not None and self._stands_out(loss, usual))
        # What follows a spike is its damage, not the fault of those batches.
        if is_spike and not self._run_of_spikes:
            for origin in origins:
                store.run.add_spike(Spike(origin, loss, usual))
                store.protect(origin)
        self._run_of_spikes = self._run_of_spikes + 1 if is_spike else 0
        if math.isfinite(loss) and self._run_of_spikes != 1:
            self._window.append(loss)
            if len(self._window) <= 8:
                self._initial = statistics.median(self._window)

    def _stands_out(self, loss: float, usual: float) -> bool:
        highest = max(self._window)
        if loss <= highest or len(self._window) < 2:
            return False
        scale, count = max(abs(usual), highest - usual), len(self._window)
        # Few losses say little of their spread; and near zero, a tenfold loss may still be a good one.
        is_far = loss - usual > (20 if count < 8 else 8 if count < 20 else 4) * scale
        return is_far and (loss > 0.25 * (self._initial or 0) or loss - usual > 100 * scale)

    def report(self, capture: Capture, *, only_alarms: bool = False, stderr: bool = False) -> None:
        self.guarded(self._report, capture, only_alarms, stderr)

    def _report(self, capture: Capture, only_alarms: bool, stderr: bool) -> None:
        self._read(wait=True)
        findings = capture.check()
        if not only_alarms or findings.alarms:
            show(findings, stderr=stderr)
        if not only_alarms:
            show(capture.profile(), stderr=stderr)

    def finish(self) -> None:
        self.guarded(lambda: self._read(wait=True))
