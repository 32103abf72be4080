"""WebDataset's pipelines, whose stages are generators that call the user's ops."""

from __future__ import annotations

from typing import Any

from datafetch.ops.libraries.base import Library


class WebDataset(Library):
    def is_part_of_loading(self, op: Any) -> bool:
        return type(op).__name__ == "Decoder"
