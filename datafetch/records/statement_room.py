"""Keep the records of statements in whatever part of the budget the records of stages and ops leave free."""

from __future__ import annotations

from collections import deque

from datafetch.pickling import stored
from datafetch.records.log import BatchLog
from datafetch.values.frozen import Frozen


@stored
class StatementRoom:
    """Counts the bytes of statements, and gives them up when they are needed: values first, and the latest first.

    So a capture has the same `records`, with the same values, whether or not its lines were recorded.
    """

    def __init__(self) -> None:
        self.used = 0
        self.dropped_values = False
        self.dropped_batches = 0
        # Each log with the bytes that it would free. Those of faulty batches go last.
        self._values: deque[tuple[BatchLog, int]] = deque()
        self._entries: deque[tuple[BatchLog, int]] = deque()

    def add(self, log: BatchLog, values: dict[int, Frozen], value_bytes: int) -> None:
        """Count a kept log's statements, and give it their `values`. Each takes `value_bytes` besides its data."""
        counted = {id(buffer) for frozen in log.values.values() for buffer in frozen.buffers}
        buffers = {id(one): len(one) for frozen in values.values() for one in frozen.buffers if id(one) not in counted}
        cost = sum(buffers.values()) + sum(value_bytes + len(frozen.skeleton) for frozen in values.values())
        log.values |= values
        for stack, size in ((self._values, cost), (self._entries, len(log.packed_statements))):
            if size:
                (stack.appendleft if log.faulty else stack.append)((log, size))
                self.used += size

    def shrink_to(self, room: int) -> None:
        while self.used > max(room, 0):
            log, size = (self._values or self._entries).pop()
            self.used -= size
            if any(slot < 0 for slot in log.values):
                log.values = {slot: frozen for slot, frozen in log.values.items() if slot >= 0}
                self.dropped_values = True
            else:
                log.packed_statements = b""
                self.dropped_batches += 1

    def remove(self, log: BatchLog) -> None:
        """Forget a log that the store has evicted."""
        for stack in (self._values, self._entries):
            for item in [item for item in stack if item[0] is log]:
                stack.remove(item)
                self.used -= item[1]
