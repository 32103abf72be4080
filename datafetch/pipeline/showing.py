"""The `show_train_batch` method of `DataModule`, and those for the other splits."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partialmethod
from typing import Any

from datafetch.api.peek import peek
from datafetch.capture import Capture
from datafetch.hooks.visualization import FIGSIZE, BaseVisualization, Size
from datafetch.records.stages import checked_stage, running_stage_of


class ShowsBatches:
    def _show_batch(
        self: Any,
        split: str,
        hooks_names: str | Iterable[str] = "load_sample",
        reset: bool = True,
        limit_nb_samples: int | None = None,
        figsize: Size = FIGSIZE,
    ) -> None:
        """Show some stages of the first batch of the split that the method is named after.

        Args:
            hooks_names: The name of a stage, or several.
            reset: Whether to clear the fetcher's records of this split before and afterwards.
            limit_nb_samples: The largest number of samples to show.
            figsize: Passed on to the `show_<stage>` methods of a `BaseVisualization`.

        Raises:
            ValueError: If a stage is unknown, or the datamodule has no data for the split.
        """
        stages = [checked_stage(name) for name in ([hooks_names] if isinstance(hooks_names, str) else hooks_names)]
        if not stages:
            raise ValueError("hooks_names is empty. Name a stage, such as 'load_sample'.")
        fetcher, limit = self.data_fetcher, limit_nb_samples or self.batch_size
        if reset:
            fetcher._session.reset(split)
        with fetcher.enable():
            capture = peek(self, split)
        try:
            drawn = [stage for stage in stages if isinstance(fetcher, BaseVisualization) and fetcher._draws(stage)]
            if drawn:
                fetcher.show(fetcher.batches[split], running_stage_of(split), drawn, limit, figsize)
            if others := tuple(stage for stage in stages if stage not in drawn):
                Capture(capture._selection.store, (("stage", others),))._show(samples=limit_nb_samples)
        finally:
            if reset:
                fetcher._session.reset(split)

    show_train_batch = partialmethod(_show_batch, "train")
    show_val_batch = partialmethod(_show_batch, "val")
    show_test_batch = partialmethod(_show_batch, "test")
    show_predict_batch = partialmethod(_show_batch, "predict")
