"""Number the steps of a run."""

from __future__ import annotations

from datafetch.pickling import stored


@stored
class StepCounter:
    """The number of the step that is running.

    A trainer says its own numbers. In a plain loop, they count optimizer steps from 0, or training batches for as
    long as no optimizer has been seen.
    """

    _first = 0  # the step at which a plain loop has resumed

    def __init__(self) -> None:
        self.current: int | None = None
        self.has_trainer = False
        self.has_optimizer = False
        self._next = 0
        self._is_followed = False  # whether a step has ever been seen to take a batch
        self._has_batch = False  # whether there has been one since the latest optimizer step

    @property
    def unfinished(self) -> int | None:
        """The step that has begun and not ended, where that can be told without counting batches."""
        return self.current if self.has_trainer else self._next if self.has_optimizer else None

    @property
    def upcoming(self) -> int:
        """The first step of a plain loop that has had no batch yet."""
        return max(self._next, 0 if self.current is None else self.current + 1)

    def resume_at(self, step: int) -> None:
        self.current, self._next, self._first, self._has_batch = max(step - 1, 0) if step else None, step, step, False

    def use_trainer(self, has_trainer: bool) -> None:
        """Say whether a trainer numbers the steps from now on."""
        self.has_trainer = has_trainer

    def set(self, step: int | None) -> None:
        self.current = step

    def arrived(self) -> int | None:
        """The step of a training batch that a loader hands over, unless a trainer will say it."""
        if self.has_trainer:
            return None
        self._has_batch |= not self._is_followed
        self.current = self._next
        self._next += not self.has_optimizer
        return self.current

    def taken(self) -> int | None:
        """The step of a batch that a plain loop has computed a loss from, unless it keeps that of its arrival."""
        self._is_followed = self._has_batch = True
        if self.has_optimizer:
            self.current = self._next
        return self.current if self.has_optimizer else None

    def optimizer_stepped(self) -> bool:
        """Count a step, once for all of a batch's optimizers. Say if it is the first, which had all batches so far."""
        if self.has_trainer or not self._has_batch:
            return False
        is_first, self.has_optimizer, self._has_batch = not self.has_optimizer, True, False
        if is_first:
            self.current = self._next = self._first
        self._next += 1
        return is_first
