"""Follow a `training_step(dataloader_iter)`, which pulls its own batches and so bypasses the transfer hooks."""

from __future__ import annotations

from collections import deque
from typing import Any

from datafetch.integrations.lightning.loops import pulled_batches
from datafetch.integrations.lightning.transfer import Transfers
from datafetch.records.log import Origin


class PulledBatches:
    """Tells which batches such a step has used.

    Those are the ones that it pulled, unless it looks ahead. That shows when an epoch's first step pulls more than
    its second.
    """

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._before = 0
        self._epoch: int | None = None
        self._counts: list[int] = []  # how many batches the epoch's first two steps pulled
        self._unused: deque[list[Origin]] = deque()

    def begin_step(self, trainer: Any) -> bool:
        """Take note that a training step begins, and say whether it is one that pulls its batches."""
        pulled = pulled_batches(trainer)
        self._before = pulled or 0
        if self._epoch != trainer.current_epoch:
            self._epoch, self._counts, self._unused = trainer.current_epoch, [], deque()
        return pulled is not None

    def end_step(self, trainer: Any) -> list[Origin] | None:
        """The batches of the step that has just ended. `None` if it is not one that pulls its batches."""
        pulled = pulled_batches(trainer)
        if pulled is None:
            return None
        batches = [self._transfers.claim_next("train") for _ in range(pulled - self._before)]
        self._unused += batches
        if len(self._counts) < 2:
            self._counts.append(len(batches))
            if len(self._counts) == 1:
                return [origin for batch in batches for origin in batch]
            # Only now is it known how many of its batches the first step has used.
            for _ in range(min(self._counts) or self._counts[0]):
                self._unused.popleft()
        looks_ahead = self._counts[0] > self._counts[1] > 0
        used = min(len(self._unused), max(len(batches), self._counts[1]) if looks_ahead else len(batches))
        return [origin for _ in range(used) for origin in self._unused.popleft()]
