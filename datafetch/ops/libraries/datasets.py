"""Hugging Face's datasets, which keep the path of an image, a sound or a video in an Arrow table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from datafetch.ops.libraries.base import Library
from datafetch.values.reach import attributes_of

_MEDIA = ("Image", "Audio", "Video", "Pdf", "Nifti")


class Datasets(Library):
    def file_finder(self, dataset: Any) -> Callable[[int], str | None] | None:
        name = next((name for name, kind in dataset.features.items() if type(kind).__name__ in _MEDIA), None)
        if name is None:
            return None
        column, order = dataset.data.column(name), attributes_of(dataset).get("_indices")

        def file_of(index: int) -> str | None:
            row = column[index if order is None else order.column(0)[index].as_py()]
            path: str | None = row["path"].as_py()
            return path

        return file_of
