"""Where a session's records go: the store in memory, and the live file if there is one."""

from __future__ import annotations

import dataclasses
import secrets
from collections import deque
from collections.abc import Callable
from pathlib import Path

from datafetch.files.live import LiveFile
from datafetch.records.incidents import MOST_INCIDENTS, Incident
from datafetch.records.log import BatchLog
from datafetch.records.store import Store
from datafetch.records.verdicts import Judgement
from datafetch.session.settings import Settings

# A batch under a Trainer has two or three logs, so these cover the last dozen batches or so.
_RECENT_LOGS = 32
# They are held beside the budget, so of very large batches there are fewer.
_RECENT_BYTES, _FEWEST_RECENT_LOGS = 1 << 20, 4


class Archive:
    """Keeps what a policy hands it, under the settings that are in force.

    The thread that iterates a loader calls all methods. The watchdog's thread calls `add_incident` and `note` too.
    """

    def __init__(self, settings: Settings, store: Store | None = None, run_id: str = "") -> None:
        self.settings, self.store = settings, store or Store(settings.budget)
        self.run_id = run_id or secrets.token_hex(8)  # shared by a run's processes, which add to each other's files
        self.recent: deque[BatchLog] = deque(maxlen=_RECENT_LOGS)  # without values, and whether or not they were kept
        self.judge: Callable[[Store], Judgement] | None = None  # runs the rules on values that will not be kept
        self._files: dict[Path, LiveFile] = {}

    def use(self, settings: Settings) -> None:
        self.settings = settings

    def judge_with(self, judge: Callable[[Store], Judgement]) -> None:
        self.judge = judge

    def reset(self, split: str | None) -> None:
        """Go on with a new store, which lacks one split or all of them. Captures of the old one stay as they are."""
        self.store = Store(self.settings.budget) if split is None else self.store.without(split)

    @property
    def file(self) -> LiveFile | None:
        return None if self.settings.to is None else self.file_at(self.settings.to)

    def file_at(self, path: Path) -> LiveFile:
        if path not in self._files:
            self._files[path] = LiveFile(path, self.run_id, self.store)
        return self._files[path].use(self.store)

    def add(self, log: BatchLog, *, with_values: bool) -> BatchLog:
        """Keep a log as far as the budget allows, and return it as it was kept."""
        self.store.set_budget(self.settings.budget)
        # Another fetcher of the same loader may have asked for lines.
        log = self.store.add(log.without_lines() if self.settings.lines is False else log, with_values=with_values)
        self.recent.append(dataclasses.replace(log, values={}) if log.values else log)
        while len(self.recent) > _FEWEST_RECENT_LOGS and sum(len(one.packed) for one in self.recent) > _RECENT_BYTES:
            self.recent.popleft()
        if file := self.file:
            file.write(log)
        return log

    def add_incident(self, incident: Incident) -> None:
        """Keep an incident, and have it written at once."""
        run = self.store.run
        if sum(one.code == incident.code for one in run.incidents) >= MOST_INCIDENTS:
            self.note(f"Only the first {MOST_INCIDENTS} incidents of {incident.code} were kept.")
            return
        run.incidents += (incident.without_code() if self.settings.lines is False else incident,)
        if file := self.file:
            file.commit_now(incident.origin)

    def note(self, note: str) -> None:
        """Say in the capture what could not be seen or kept."""
        self.store.run.notes[note] = None

    def recent_store(self, is_wanted: Callable[[BatchLog], bool]) -> Store:
        """A store of some of the `recent` logs, for a check or a profile of just those."""
        return self.store_of(list(filter(is_wanted, list(self.recent))))

    def store_of(self, logs: list[BatchLog]) -> Store:
        store = Store(self.settings.budget)
        store.run, store.logs = self.store.run, logs
        store.journal.file = self.store.journal.file
        return store
