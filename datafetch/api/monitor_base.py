"""What the monitors of Lightning and of transformers have in common."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from datafetch.analysis.profile.profile import profile_of
from datafetch.capture import Capture
from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.records.selection import Selection
from datafetch.session.callbacks import checked_callbacks
from datafetch.session.settings import checked_settings
from datafetch.training.report import report
from datafetch.training.run import TrainingRun

_TOP_OPS = 3


class Monitor:
    """Owns a fetcher, and a `TrainingRun` for the length of each run of a trainer."""

    _reports = True
    _is_running = False

    def _configure(self, callbacks: Iterable[Any], **options: Any) -> None:
        """Take the constructor's arguments. `options` are those of `BaseDataFetcher.enable`."""
        self.data_fetcher, self._observers = BaseDataFetcher(), checked_callbacks(callbacks)
        self._options = options
        checked_settings(**options)  # to refuse bad options now

    @property
    def capture(self) -> Capture:
        """Everything recorded so far."""
        return self.data_fetcher.capture

    def _start(self) -> TrainingRun:
        self._stop()
        self._run = TrainingRun(self.data_fetcher, checked_settings(**self._options) if self._options else None)
        self._is_running = True
        return self._run

    def _stop(self) -> None:
        if self._is_running:
            self._is_running = False
            self._run.close()

    def _stop_and_report(self, splits: tuple[str, ...], *, is_first_rank: bool) -> None:
        if self._is_running:
            self._stop()
            if self._reports:
                capture = Capture(self._run.session.store, (("split", splits),))
                self._run.guarded(lambda: report(capture, only_alarms=not is_first_rank))

    def _recent_metrics(self, split: str, prefix: str) -> dict[str, float]:
        """The wait share and the slowest ops' shares in a split's latest batches. Empty if none was recorded."""
        session = self._run.session
        store = session.archive.recent_store(lambda log: log.origin.split == split)
        profile = profile_of(Selection(store))
        if not profile.ops:
            return {}
        shares = {f"{prefix}/share/{_metric_name(row.op)}": row.share for row in profile.ops[:_TOP_OPS]}
        wait_share = session.policy.wait_share(split)
        return {f"{prefix}/wait_share": profile.wait_share if wait_share is None else wait_share, **shares}


def _metric_name(op: str) -> str:
    """An op's label in letters, digits and dots, since some loggers allow little more."""
    return re.sub(r"[^\w.]+", "_", op).strip("_")
