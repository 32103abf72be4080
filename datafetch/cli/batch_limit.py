"""End a script after some training batches, for `datafetch run --batches`."""

from __future__ import annotations

from datafetch.cli.errors import EnoughBatches
from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.session.callbacks import Event


class LimitedFetcher(BaseDataFetcher):
    """A fetcher that ends the program once `limit` training batches have had their step.

    From the first backward pass on, only the batches that reach one count.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit, self._count = limit, 0
        self._has_trained = self._is_trained_on = False

    def before_backward_pass(self, event: Event) -> None:
        self._count *= self._has_trained
        self._has_trained = self._is_trained_on = True

    def on_train_step_end(self, event: Event) -> None:
        self._count += self._is_trained_on or not self._has_trained
        self._is_trained_on = False
        if self._count >= self._limit:
            raise EnoughBatches
