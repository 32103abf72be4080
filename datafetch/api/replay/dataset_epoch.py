"""Find the epoch that a run told its dataset with `set_epoch`, which a replay must tell it too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from datafetch.records.log import Origin

T = TypeVar("T")


class NotReproduced(ValueError):
    """A replay differs from the run."""


class DatasetEpoch:
    """Accelerate tells a dataset the epoch, Lightning does not, and a plain loop may.

    A capture says what Accelerate told. Of any other loop that is not known, so a replay that differs is tried again
    the other way.
    """

    def __init__(self, facts: dict[Any, dict[str, Any]]) -> None:
        self._facts = facts
        self._is_second_try = self._was_guessed = False

    def for_batch(self, origin: Origin, dataset: Any, *, is_told: bool) -> int | None:
        """The epoch to tell, if any. `is_told` is whether the source itself would tell one."""
        lags = [lag for since, lag in self._facts.get(origin[:2], {}).get("epoch_lags", ()) if since <= origin.epoch]
        if lags:
            return int(origin.epoch - lags[-1])
        self._was_guessed |= hasattr(dataset, "set_epoch")
        return origin.epoch if is_told != self._is_second_try else None

    def tried(self, replay: Callable[[], T]) -> T:
        """Call `replay`, and once more if it differs from the run and the epoch may be why."""
        try:
            return replay()
        except NotReproduced as error:
            if not self._was_guessed:
                raise ValueError(*error.args) from None
        self._is_second_try, self._was_guessed = True, False
        try:
            return replay()
        except NotReproduced as error:
            raise ValueError(*error.args) from None
