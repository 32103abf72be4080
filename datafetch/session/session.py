"""All that one fetcher has recorded, and the policy under which it records now."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from datafetch.pickling import stored
from datafetch.recording.request import RecordRequest
from datafetch.records.log import LIGHT, Origin
from datafetch.records.store import Store
from datafetch.session.archive import Archive
from datafetch.session.arrivals import Training
from datafetch.session.auto import AutoPolicy
from datafetch.session.policy import Policy
from datafetch.session.settings import Settings
from datafetch.session.step_counter import StepCounter

_POLICIES: dict[str, Callable[[Archive, StepCounter], Policy]] = {
    "light": lambda archive, steps: Policy(archive, LIGHT, keeps_values=False),
    "stats": lambda archive, steps: Policy(archive, keeps_values=False),
    "values": lambda archive, steps: Policy(archive),
    "auto": AutoPolicy,
}


@dataclass(eq=False)
class _Block:
    """One `with` block of recording."""

    settings: Settings
    run: Training | None


@stored
class Session:
    """Lives as long as its fetcher, and so through any number of blocks, which may end in any order.

    The latest block that is open gives the settings, and their level gives the policy. A dry run brings a `policy`
    of its own instead. Others read these attributes, and only this class assigns them.
    """

    def __init__(self, policy: Policy | None = None) -> None:
        self._begin(policy.archive if policy else Archive(Settings()), StepCounter(), Counter(), policy)

    def _begin(self, archive: Archive, steps: StepCounter, loaders: Counter[str], policy: Policy | None = None) -> None:
        self.archive, self.steps, self._loaders, self._given = archive, steps, loaders, policy
        self.sinks: WeakSet[Any] = WeakSet()  # those of the sources that report here
        self.has_iterated = False  # whether any loader was asked for a batch
        self._blocks = [_Block(archive.settings, None)]
        self._policies: dict[str, Policy] = {}  # by level, since each carries on from one block to the next
        self._follow_blocks()

    def _follow_blocks(self) -> None:
        self.archive.use(settings := self._blocks[-1].settings)
        if self._given is None and settings.level not in self._policies:
            self._policies[settings.level] = _POLICIES[settings.level](self.archive, self.steps)
        self.policy = self._given or self._policies[settings.level]
        self.run = next((block.run for block in reversed(self._blocks) if block.run), None)

    def __getstate__(self) -> dict[str, Any]:
        kept = {"settings": self.settings, "store": self.store, "steps": self.steps, "_loaders": self._loaders}
        return kept | {"_run_id": self.archive.run_id, "_copied_in": os.getpid()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A spawned rank goes on with the run. A copy in the same process is another run, and leaves this one's file.
        goes_on = state.get("_copied_in") not in (None, os.getpid())
        settings = state["settings"] if goes_on else state["settings"]._replace(to=None)
        archive = Archive(settings, state["store"], state["_run_id"] if goes_on else "")
        self._begin(archive, state.get("steps") or StepCounter(), state.get("_loaders") or Counter())

    @property
    def settings(self) -> Settings:
        return self.archive.settings

    @property
    def store(self) -> Store:
        return self.archive.store

    @property
    def journal_policy(self) -> Policy:
        """The policy that has kept the journal, also if its block has ended."""
        return self._policies.get("auto", self.policy)

    @contextmanager
    def configured(self, settings: Settings, run: Training | None = None) -> Iterator[None]:
        """Use other settings inside a block, and tell `run` of its batches.

        Unless it says otherwise, it goes on writing to an enclosing block's file, and obeys that one's `lines=False`.
        """
        outer, began = self.settings, time.time()
        keeps_lines_out = settings.lines is None and outer.lines is False and len(self._blocks) > 1
        settings = settings._replace(to=settings.to or outer.to, lines=False if keeps_lines_out else settings.lines)
        block = _Block(settings, run)
        try:
            self._blocks.append(block)
            self._follow_blocks()
            yield
        finally:
            self.policy.pause()
            self._blocks = [one for one in self._blocks if one is not block]
            self._follow_blocks()
            if settings.to and all(one.settings.to != settings.to for one in self._blocks):
                self.archive.file_at(settings.to).close(began)

    def request(self, batch: int, workers: int = 0) -> RecordRequest:
        """What to record of the batch with this number. That is nothing, unless it is the one in `every`.

        Batches go to the workers in turn, so multiples of `every` reach only some workers if the two numbers share a
        factor. The choice then moves on by one batch each time that it has been round those workers.
        """
        every, workers = self.archive.settings.every, max(workers, 1)
        if batch <= 0 or batch % every == batch // math.lcm(every, workers) % math.gcd(every, workers):
            return self.policy.request(batch)
        self.store.run.every = every
        return RecordRequest()

    def reset(self, split: str | None = None) -> None:
        """Forget one split, or all of them."""
        self.archive.reset(split)
        self._policies.clear()
        self._follow_blocks()

    def attach(self, sink: Any) -> None:
        """Take note of a source that reports here, for as long as that lives."""
        self.sinks.add(sink)

    def begin_iteration(self) -> None:
        self.has_iterated = True

    def number_loader(self, split: str) -> int:
        """The number of one more lone loader of a split, so that the records of several stay apart."""
        self._loaders[split] += 1
        return self._loaders[split] - 1

    def note(self, note: str) -> None:
        """Say in the capture what could not be seen or kept."""
        self.archive.note(note)

    def learn(self, origin: Origin, facts: dict[str, Any]) -> None:
        """Keep the facts of a loader and its dataset."""
        self.store.run.facts[origin.split, origin.loader] = facts
