"""Flash's way to draw a batch: a fetcher with a `show_` hook for each stage."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.pickling import public
from datafetch.records.stages import RunningStage, checked_stage

Size = tuple[float, float]
FIGSIZE = (6.4, 4.8)


@public
class BaseVisualization(BaseDataFetcher):
    """Override `show_<stage>` to draw that stage yourself. `values` lists its outputs: samples or batches."""

    def show(
        self,
        batch: Mapping[str, list[Any]],
        running_stage: RunningStage,
        func_names_list: Iterable[str],
        limit_nb_samples: int | None = None,
        figsize: Size = FIGSIZE,
    ) -> None:
        """Call `show_<stage>` for each stage in `func_names_list`, with that stage's outputs from `batch`."""
        for stage in map(checked_stage, func_names_list):
            getattr(self, f"show_{stage}")(batch.get(stage, []), running_stage, limit_nb_samples, figsize)

    def _draws(self, stage: str) -> bool:
        return any(
            getattr(getattr(self, name), "__func__", None) is not getattr(BaseVisualization, name)
            for name in ("show", f"show_{stage}")
        )

    def _nothing(
        self,
        values: list[Any],
        running_stage: RunningStage,
        limit_nb_samples: int | None = None,
        figsize: Size = FIGSIZE,
    ) -> None:
        """A stage that is not overridden gets datafetch's own view."""

    show_load_sample = show_per_sample_transform = show_collate = show_per_batch_transform = _nothing
    show_per_sample_transform_on_device = show_per_batch_transform_on_device = _nothing
