"""Hold the values of each loader's first batches at level `auto`, until the rules have judged them."""

from __future__ import annotations

import dataclasses
import threading
from dataclasses import dataclass, field

from datafetch.records.log import BatchLog, Origin
from datafetch.session.archive import Archive
from datafetch.values.frozen import Frozen

# So many batches have their values copied, in half of the budget between them.
_BATCHES, _SHARE_OF_BUDGET = 8, 1 / 2
# A batch's transfer hooks have run once so many later ones of its loader have come, or so many of any loader.
_LATER_OF_ITS_OWN, _LATER_OF_ANY = 2, 32


@dataclass
class _Held:
    logs: list[tuple[BatchLog, dict[int, Frozen]]] = field(default_factory=list)  # as stored, each with its values
    own_left: int = 0
    any_left: int = 0


class FirstBatches:
    """The values go into neither the store nor the file. Only the verdicts on them do.

    Each thread that iterates a loader may call any method, and the one that completes a loader's batches judges them.
    """

    def __init__(self, archive: Archive) -> None:
        self._archive, self._lock = archive, threading.Lock()
        self._asked: dict[tuple[str, int | None], int] = {}
        self._held: dict[tuple[str, int | None], _Held] = {}
        self._judged: set[tuple[str, int | None]] = set()

    def room_for(self, origin: Origin) -> int:
        """The bytes of values to copy of a batch that is about to be recorded in detail."""
        asked = self._asked[origin[:2]] = self._asked.get(origin[:2], 0) + 1
        is_wanted = asked <= _BATCHES and origin[:2] not in self._judged and self._archive.judge is not None
        return int(self._archive.settings.budget * _SHARE_OF_BUDGET / _BATCHES) * is_wanted

    def add(self, stored: BatchLog, values: dict[int, Frozen]) -> None:
        key = stored.origin[:2]
        if stored.follows:
            # A hook that got several loaders' batches at once is of none of them.
            for held in list(self._held.values()):
                if any(stored.origin in (one.origin, one.origin._replace(loader=None)) for one, _ in held.logs):
                    held.logs.append((stored, values))
        elif values and key not in self._judged:
            held = self._held.setdefault(key, _Held())
            held.logs.append((stored, values))
            held.own_left, held.any_left = _LATER_OF_ITS_OWN, _LATER_OF_ANY

    def count(self, origin: Origin) -> None:
        """Take note that a batch has come, and judge what is complete by now."""
        for key, held in list(self._held.items()):
            held.own_left, held.any_left = held.own_left - (key == origin[:2]), held.any_left - 1
            if min(held.own_left, held.any_left) < 0:
                self._judge(key)

    def finish(self) -> None:
        for key in list(self._held):
            self._judge(key)

    def _judge(self, key: tuple[str, int | None]) -> None:
        self._judged.add(key)
        if (held := self._held.pop(key, None)) and self._archive.judge:
            logs = [dataclasses.replace(log, values=values) for log, values in held.logs]
            judgement = self._archive.judge(self._archive.store_of(logs))
            with self._lock:
                self._archive.store.run.first_values += (judgement,)
