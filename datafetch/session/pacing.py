"""Choose the batches of a loader that level `auto` records in detail."""

from __future__ import annotations

# Detail may take this share of the time that is spent making batches.
_SHARE = 0.01
# The checks need a few batches, and two of each worker in each of two epochs.
_FIRST_BATCHES, _FIRST_OF_EACH_WORKER, _FIRST_EPOCHS = 8, 2, 2
# Large batches reach enough samples sooner, and of small ones it takes more to compare two epochs.
_FEWEST_BATCHES, _ENOUGH_SAMPLES, _FEWEST_SAMPLES = 4, 512, 16
# The share halves each time that the records have grown by this much, so that they reach far into a long run.
_HALVING_BYTES = 1 << 19
MOST_DETAIL_BYTES = 10 * _HALVING_BYTES
# Storing records and writing them to a file takes about this share of the time that making them does.
_AFTERWARDS = 1.0


class Pacer:
    """Earns time with each batch of one loader, and spends it on a batch in detail once it has enough."""

    def __init__(self) -> None:
        self.bytes = 0  # of the records since the first batches
        self._iterations = self._first_left = self._samples = 0
        self._of_iteration = self._batch_size = 0  # the first batches of this iteration so far, and the largest batch
        self._credit = 0.0
        self._cost: float | None = None  # the seconds that the latest batch in detail took beyond the usual
        self._paced = 0

    def is_due(self, batch: int, workers: int, *, is_first: bool) -> bool:
        """Whether to record the batch with this number, which is about to be asked of a worker."""
        if is_first:
            self._iterations += 1
            fewest = _FIRST_OF_EACH_WORKER * max(workers, 1)
            self._first_left = max(fewest, _FIRST_BATCHES) if self._iterations == 1 else fewest
            self._of_iteration = 0
        elif self._iterations == 1 and self._samples >= _ENOUGH_SAMPLES and workers <= 1:
            has_enough = _FIRST_BATCHES - self._first_left >= _FEWEST_BATCHES
            self._first_left = 0 if has_enough else self._first_left
        is_too_little = (
            0 < self._of_iteration * self._batch_size < _FEWEST_SAMPLES and self._of_iteration < _FIRST_BATCHES
        )
        if (self._first_left or is_too_little) and self._iterations <= _FIRST_EPOCHS:
            self._first_left, self._of_iteration = max(self._first_left - 1, 0), self._of_iteration + 1
            return True
        # Batches go to the workers in turn.
        is_turn = batch % max(workers, 1) == self._paced % max(workers, 1)
        if self._cost is None or self._credit < self._cost or not is_turn or self.bytes >= MOST_DETAIL_BYTES:
            return False
        # The true cost is known only later, and no other batch must be chosen meanwhile.
        self._credit -= self._cost
        self._paced += 1
        return True

    def made(self, seconds: float, samples: int) -> None:
        """Count the making of a batch."""
        self._samples, self._batch_size = self._samples + samples, max(self._batch_size, samples)
        self._credit += seconds * _SHARE / (1 << self.bytes // _HALVING_BYTES)

    def recorded(self, seconds: float, size: int, *, follows: bool) -> None:
        """Count the time and the bytes that the records of a batch took, or those of a hook that `follows`."""
        self._cost = seconds * (1 + _AFTERWARDS) + ((self._cost or 0.0) if follows else 0.0)
        if self._paced:
            self.bytes += size
