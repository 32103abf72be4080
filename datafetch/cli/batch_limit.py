"""End a script after some training batches, for `datafetch run --batches`."""

from __future__ import annotations

from datafetch.cli.errors import EnoughBatches
from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.session.callbacks import Event


class LimitedFetcher(BaseDataFetcher):
    """A fetcher that ends the program once `limit` training batches have had their step."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._left = limit

    def on_train_step_end(self, event: Event) -> None:
        self._left -= 1
        if self._left <= 0:
            raise EnoughBatches
