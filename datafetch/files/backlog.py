"""The logs that wait for a live file."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass
from itertools import islice

from datafetch.files.writing import PackedLog, pack_log
from datafetch.records.log import BatchLog

# The writer's thread may get too little of the GIL to keep up with a fast loop, which then packs logs itself.
_MOST_UNPACKED = 16
# What a log and a sample's index cost as Python objects.
_LOG_BYTES, _SAMPLE_BYTES = 2500, 90
# Ordinary logs leave some of the room to faulty ones.
_ORDINARY_SHARE = 0.75
_MOST_BYTES_AT_ONCE, _MOST_LOGS_AT_ONCE = 1 << 22, 4096


@dataclass(slots=True, eq=False)
class _Waiting:
    log: BatchLog
    with_tokens: bool
    size: int
    packed: PackedLog | None = None
    copied: int = 0  # bytes


class Backlog:
    """Logs in the order in which they came. The loop's thread calls `add`, and the writer's thread all the rest.

    Values do not count towards `size`. The store's budget has paid for them, and only those of the next commit are
    packed, which copies them.
    """

    def __init__(self) -> None:
        self.size = self._copied = 0  # bytes
        self._waiting: deque[_Waiting] = deque()
        self._unpacked: deque[_Waiting] = deque()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def fills_a_commit(self) -> bool:
        return self.size + self._copied >= _MOST_BYTES_AT_ONCE

    def add(self, log: BatchLog, room: int, *, with_tokens: bool) -> bool:
        """Hold a log if there is room for it, and say whether there was."""
        if self.size >= room * (1 if log.faulty else _ORDINARY_SHARE):
            return False
        size = _LOG_BYTES + _SAMPLE_BYTES * len(log.indices) + len(log.packed) + len(log.packed_statements)
        one = _Waiting(log, with_tokens, size + sum(map(len, log.generators.values())))
        is_behind = len(self._unpacked) >= _MOST_UNPACKED or self.size >= _MOST_BYTES_AT_ONCE
        is_ours = is_behind and not (log.values and self._copied >= _MOST_BYTES_AT_ONCE)
        with self._lock:
            self.size += one.size
        if is_ours:
            self._pack(one)
        with self._lock:
            self._waiting.append(one)
            if not is_ours:
                self._unpacked.append(one)
        return True

    def pack_next(self) -> bool:
        """Pack a log ahead of its commit, and say whether there was one."""
        if self.fills_a_commit or not self._unpacked:
            return False
        self._pack(self._unpacked.popleft())
        return True

    def _pack(self, one: _Waiting) -> PackedLog:
        if one.packed is None:
            one.packed = pack_log(one.log, with_tokens=one.with_tokens)
            parts = sum(map(len, one.packed.parts.values()))
            one.size += parts
            one.copied = sum(data.nbytes for data in one.packed.buffers.values()) if one.log.values else 0
            with self._lock:
                self.size, self._copied = self.size + parts, self._copied + one.copied
        return one.packed

    def oldest(self) -> list[PackedLog]:
        """The logs for one commit. They stay here until `remove` is called."""
        with self._lock:
            waiting = list(islice(self._waiting, _MOST_LOGS_AT_ONCE))
        logs, size = [], 0
        for one in waiting:
            logs.append(self._pack(one))
            size += one.size + one.copied
            if size >= _MOST_BYTES_AT_ONCE:
                break
        return logs

    def remove(self, count: int) -> None:
        with self._lock:
            for _ in range(count):
                one = self._waiting.popleft()
                self.size, self._copied = self.size - one.size, self._copied - one.copied
                if self._unpacked and self._unpacked[0] is one:
                    self._unpacked.popleft()
