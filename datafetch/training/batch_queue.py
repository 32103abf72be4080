"""Work out which of a loader's batches a step got, in a loop that never says so."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable

from datafetch.session.arrivals import MOST_WAITING, Arrival, Signature, best_matches


class BatchQueue:
    """The batches of one loader, between their delivery and the step that computes a loss from them.

    A batch that the model was seen to receive is certain. Otherwise batches are taken to be used in order, and the
    question is only which of them the loop has skipped. `has_guessed` says that this was ever open, and `adds_up`
    whether the numbers of batches and losses bore the guesses out.
    """

    def __init__(self) -> None:
        self.waiting: deque[Arrival] = deque(maxlen=MOST_WAITING)
        self.taken: Arrival | None = None  # by the latest step
        self.received: Arrival | None = None  # by the model, since the latest step
        self.has_ended = False
        self.has_guessed = False
        self._is_fresh = False  # whether a batch has come since the latest step
        self._is_contradicted = False
        self._is_unproven = False  # whether a deep look-ahead was assumed, and the queue has not emptied since
        self._is_recognisable = False  # whether the model has ever been seen to get one of these batches
        self._has_dropped = False  # whether the latest step took batches for skipped
        self._is_used = False  # whether a step has taken a batch of this iteration
        self._depth: int | None = None  # how many batches were waiting at the first step
        self._may_lag = False  # whether a step ever took a batch on its order alone, while later ones waited
        self._keeps_batches = False  # whether the loop holds the loader's own tensors during a step, and not copies

    @property
    def adds_up(self) -> bool:
        # Batches that are left over show that some were skipped unnoticed, unless the loop takes each as it comes.
        is_left_over = self.has_ended and self.waiting and self._may_lag
        return not (self._is_contradicted or is_left_over or self._is_unproven)

    @property
    def looks_ahead(self) -> bool:
        return (self._depth or 1) > 1

    @property
    def is_threaded(self) -> bool:
        """Whether the latest batch was fetched by another thread than the calling one."""
        latest = self.waiting[-1] if self.waiting else self.taken
        return latest is not None and latest.thread is not threading.current_thread()

    @property
    def next_for_step(self) -> Arrival | None:
        """The batch that a step which has no loss yet probably holds."""
        if not self.waiting:
            return None
        return self.waiting[0] if self.looks_ahead or self.is_threaded else self.waiting[-1]

    def was_read(self, *, is_other_seen: bool) -> bool:
        """Whether the running step has probably read this loader, given whether the model got another's batch."""
        if is_other_seen and self._is_recognisable:
            return False
        if self.is_threaded:
            # A thread fetches in its own time, which says nothing of the step.
            return not is_other_seen
        return self._is_fresh

    def add(self, arrival: Arrival) -> None:
        if arrival.is_first:
            # Only a prefetcher that runs on from one epoch into the next still holds the last one's batches.
            runs_on = self.has_ended and self._is_used and all(one.thread is arrival.thread for one in self.waiting)
            if not runs_on:
                self._is_contradicted |= self._is_used and not self.adds_up
                self.waiting.clear()
                self._depth = None
            self.has_ended = self._is_used = False
        self.waiting.append(arrival)
        self._is_fresh = True

    def recognise(self, signature: Signature) -> bool:
        """Take note if the model's input is one of these batches and no other."""
        matches = best_matches([*filter(None, [self.taken]), *self.waiting], signature)
        # A step may read the last batch again besides its own.
        if len(matches) == 1 and not (matches[0] is self.taken and self.received):
            self.received, self._is_recognisable = matches[0], True
        return len(matches) == 1

    def take(self, is_running: Callable[[Hashable], bool]) -> Arrival | None:
        """The batch of the step that has just computed a loss, or `None` if that step has no new batch.

        `is_running(caller)` says whether the frame that fetched a batch is the one that runs the step.
        """
        received, self.received, self._is_fresh = self.received, None, False
        if received is not None and received is self.taken:
            return None
        if not self.waiting:
            # A second loss for the same batch, unless the batches that were taken for skipped were only put aside.
            self._is_contradicted |= self._has_dropped or (self.has_ended and self._may_lag)
            return None
        if received is not None and received in self.waiting:
            skipped = self.waiting.index(received)
        else:
            skipped = self._count_skipped(is_running)
        for _ in range(skipped):
            self.waiting.popleft()
        self._depth = self._depth or len(self.waiting)
        self._has_dropped = skipped > 0 and received is None
        self.taken, self._is_used = self.waiting.popleft(), True
        # Whoever copies batches still holds the latest, and a thread may also hold the one before.
        if len(self.waiting) > (1 if self.is_threaded else 0):
            self._keeps_batches = self.taken.signature.is_alive
        self._is_unproven &= received is None and bool(self.waiting)
        return self.taken

    def _count_skipped(self, is_running: Callable[[Hashable], bool]) -> int:
        count, newest = len(self.waiting), self.waiting[-1]
        is_threaded = self.is_threaded
        if count == 1 and not is_threaded:
            return 0
        alive = next((at for at, one in enumerate(self.waiting) if one.signature.is_alive), None)
        if self._keeps_batches and alive is not None and (alive or self._depth != 1):
            # The loop cannot be using a batch that it has let go of.
            self.has_guessed |= self._depth != 1
            self._may_lag |= alive < count - 1
            return alive
        self.has_guessed = True
        self._may_lag |= is_threaded or self.looks_ahead
        if is_threaded:
            return 0
        if self._depth is not None:
            # A loop looks equally far ahead at each step.
            return max(0, count - self._depth)
        if newest.caller is not None and is_running(newest.caller) and alive in (None, count - 1):
            # The step is the body of a `for` over the loader, and the loop began by skipping batches.
            return count - 1
        self._may_lag = True
        # Looking one batch ahead is common. More may as well be a loop that began by skipping some.
        self._is_unproven |= count > 2 and alive != 0
        return 0
