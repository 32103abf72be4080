"""Hold batch logs within a budget of bytes."""

from __future__ import annotations

import copy
import dataclasses
import operator
import re
import sys
from collections import deque
from functools import cached_property

from datafetch.pickling import stored
from datafetch.records.buffer import unpack
from datafetch.records.identity import Ledger
from datafetch.records.journal.journal import Journal
from datafetch.records.log import BatchLog, Origin
from datafetch.records.run import Run
from datafetch.records.statement_room import StatementRoom
from datafetch.records.totals import LoaderTotal, Totals
from datafetch.values.frozen import Frozen

# Values would fill any budget within a few batches, so a part is held back for the records after them.
_VALUE_SHARE = 0.75
# What a log, a sample's index and fingerprint, and a frozen value cost as Python objects.
_LOG_BYTES, _SAMPLE_BYTES, _VALUE_BYTES = 1600, 90, 300
# A batch may turn out faulty some logs later: on the device, or by its loss.
_RECENT = 8
# What the dropped logs that wait in limbo may take on top of a small budget, unless they are of one batch.
_LIMBO_BYTES = 1 << 19
# The share of the budget that the values of one faulty sample may take from ordinary batches.
_EXAMPLE_SHARE = 0.1
# Several times as quick as dataclasses.replace, which every batch would pay for.
_parts_of = operator.attrgetter(*(field.name for field in dataclasses.fields(BatchLog)))
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_budget(budget: int | float | str) -> int:
    """Bytes, from a number or from text such as "256MiB" or "1.5 GB"."""
    if isinstance(budget, int | float) and not isinstance(budget, bool) and 0 <= budget < float("inf"):
        return int(budget)
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([kmgt]i?)?b?\s*", str(budget).lower())
    if not match:
        raise ValueError(f"budget={budget!r} is not a size. Give a number of bytes, or text such as '256MiB'.")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def _cost_of(log: BatchLog) -> int:
    """The bytes of a log's records, without its values, sources and generator states."""
    return _LOG_BYTES + len(log.packed) + _SAMPLE_BYTES * len(log.indices)


def _bytes_of(values: dict[int, Frozen]) -> int:
    return sum(_VALUE_BYTES + len(one.skeleton) + sum(map(len, one.buffers)) for one in values.values())


@stored
class Store:
    """Keeps the earliest batches, and a faulty one in place of an ordinary one. Of the rest it keeps totals.

    The thread that iterates a loader adds the logs. A live file's thread reads `budget`, `values_spent`, `run` and
    `journal` without a lock.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.logs: list[BatchLog] = []
        self.used = self.version = 0
        self.value_ceiling: int | None = None  # in place of the usual share of the budget
        self.run = Run()
        self.ledger: Ledger | None = None  # who the dropped samples were, where a scan needs that
        self.dropped_totals = Totals()
        self._limbo: deque[BatchLog] = deque()
        self.values_spent = False
        self._costs: list[int] = []
        self._ordinary = 0  # the bytes that eviction could free
        self._last_states: dict[tuple[int | None, str], bytes] = {}

    def set_budget(self, budget: int) -> None:
        self.values_spent &= budget <= self.budget
        self.budget = budget

    def without(self, split: str) -> Store:
        """A new store with the batches of all other splits."""
        store = Store(self.budget)
        for log in self.logs:
            if log.origin.split != split:
                store.add(log, with_values=True)
        store.run, store.journal = self.run, self.journal.without(split)
        store.dropped_totals.update({key: total for key, total in self.dropped.items() if key[0] != split})
        return store

    @cached_property
    def journal(self) -> Journal:
        return Journal()

    @cached_property
    def statement_room(self) -> StatementRoom:
        return StatementRoom()

    @property
    def room_for_values(self) -> int:
        ceiling = int(self.budget * _VALUE_SHARE) if self.value_ceiling is None else self.value_ceiling
        return 0 if self.values_spent else max(0, ceiling - self.used)

    @property
    def dropped(self) -> Totals:
        """The totals of all batches that were not kept."""
        totals = copy.deepcopy(self.dropped_totals)
        for log in self._limbo:
            totals.add(log)
        return totals

    def protect(self, origin: Origin) -> None:
        """Mark a recent batch as faulty, so that its records and generator states are the last to be dropped."""
        for at in range(max(0, len(self.logs) - _RECENT), len(self.logs)):
            if self.logs[at].origin == origin and not self.logs[at].faulty:
                self.logs[at].suspect = True
                self._ordinary -= self._costs[at]
        for log in [log for log in self._limbo if log.origin == origin and not log.faulty]:
            self._limbo.remove(log)
            log.suspect = True
            self._add(log, with_values=False)

    def _drop(self, log: BatchLog) -> None:
        """Total a log that does not fit. The latest wait in limbo, in case their batch turns out to be faulty."""
        if self.run.is_repeat(log.origin):
            return
        self._limbo.append(log)
        # Several in one go cost half as much, as our code then stays in the processor's caches.
        for _ in range(_RECENT if len(self._limbo) >= 2 * _RECENT else 0):
            self._total(self._limbo.popleft())
        while self._limbo[0].origin != log.origin and sum(map(_cost_of, self._limbo)) > max(
            _LIMBO_BYTES, self.budget // 16
        ):
            self._total(self._limbo.popleft())

    def _total(self, log: BatchLog) -> None:
        if not self.run.is_repeat(log.origin):
            # `log.entries` would leave them in a cache, which for large batches is many times a small budget.
            entries = log.entries if log.on_device else unpack(log.packed)
            self.dropped_totals.setdefault((log.origin.split, log.origin.loader), LoaderTotal()).add(log, entries)

    def add(self, log: BatchLog, *, with_values: bool) -> BatchLog:
        """Keep or total a log. Return a copy of it that has only the values that fitted."""
        if log.faulty and log.follows:
            self.protect(log.origin)
        self.run.count(log)
        return self._add(log, with_values=with_values)

    def _add(self, log: BatchLog, *, with_values: bool) -> BatchLog:
        self.version += 1
        log = BatchLog(*_parts_of(log))
        values = {slot: frozen for slot, frozen in log.values.items() if slot >= 0}
        statement_values, log.values = {slot: frozen for slot, frozen in log.values.items() if slot < 0}, {}
        cost = _cost_of(log) + sum(map(sys.getsizeof, filter(None, log.sources))) + self._share_states(log)
        cost += sum(_SAMPLE_BYTES + len(file) for files in log.files for file in files)
        # A scan marks the first example of a fault, whose values it could not ask for in advance.
        example = _bytes_of(values) if log.suspect and with_values and self.run.is_scan else 0
        example = example if example <= _EXAMPLE_SHARE * self.budget else 0
        if log.faulty and self.used - self._ordinary + cost + example <= self.budget:
            self._evict(cost + example)
        if self.used + cost > self.budget:
            self._drop(log)
            self.enter_in_ledger(log)
            self._last_states.clear()
            self.values_spent |= with_values
            return log
        if with_values:
            cost += self._admit(
                log, values, max(self.room_for_values - cost, min(example, self.budget - self.used - cost))
            )
        self.logs.append(log)
        self._costs.append(cost)
        self.used += cost
        self._ordinary += 0 if log.faulty else cost
        self.statement_room.add(log, statement_values if with_values and log.values else {}, _VALUE_BYTES)
        self.statement_room.shrink_to(self.budget - self.used)
        return log

    def enter_in_ledger(self, log: BatchLog) -> None:
        if self.ledger is not None:
            self.ledger.add(log)

    def _share_states(self, log: BatchLog) -> int:
        """Hold a generator state that has not changed since the last batch once. Return the bytes of the new ones."""
        cost, log.generators = 0, dict(log.generators)
        for name, state in log.generators.items():
            last = self._last_states.get((log.worker, name))
            if last == state:
                log.generators[name] = last
            else:
                self._last_states[log.worker, name] = state
                cost += len(state)
        return cost

    def _admit(self, log: BatchLog, values: dict[int, Frozen], room: int) -> int:
        cost, counted = 0, set[int]()
        for slot, frozen in values.items():
            fresh = {id(buffer): len(buffer) for buffer in frozen.buffers if id(buffer) not in counted}
            more = _VALUE_BYTES + len(frozen.skeleton) + sum(fresh.values())
            if cost + more > room:
                self.values_spent = True
                break
            log.values[slot] = frozen
            counted.update(fresh)
            cost += more
        self.values_spent |= log.out_of_room
        return cost

    def _evict(self, needed: int) -> None:
        at = len(self.logs)
        while self.used + needed > self.budget:
            at -= 1
            if not self.logs[at].faulty:
                self.enter_in_ledger(self.logs[at])
                self.statement_room.remove(self.logs[at])
                self._total(self.logs.pop(at))
                cost = self._costs.pop(at)
                self.used -= cost
                self._ordinary -= cost
