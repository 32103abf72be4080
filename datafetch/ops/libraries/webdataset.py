"""WebDataset's pipelines, whose stages are generators that call the user's ops."""

from __future__ import annotations

from typing import Any

from datafetch.ops.libraries.base import Library
from datafetch.values.reach import attributes_of


class WebDataset(Library):
    def is_part_of_loading(self, op: Any) -> bool:
        return type(op).__name__ == "Decoder"

    def names_in_order(self, dataset: Any) -> bool:
        stages = [attributes_of(stage) for stage in attributes_of(dataset).get("pipeline", ())]
        decodes = [any(map(self.is_part_of_loading, stage.get("args", ()))) for stage in stages]
        later = attributes_of(dataset)["pipeline"][decodes.index(True) :] if any(decodes) else ()
        return not any("shuffle" in getattr(getattr(one, "f", type(one)), "__name__", "") for one in later)

    def names_of(self, sample: Any) -> tuple[str | None, str | None]:
        return (sample.get("__key__"), sample.get("__url__")) if type(sample) is dict else (None, None)
