"""Time the decoding of lazily opened images, which would otherwise count as the first op's."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from datafetch.values.arrays import is_lazy


class DecodeTimer:
    def __init__(self, report: Callable[[float], None]) -> None:
        self._report = report
        self._watched: list[weakref.ref[Any]] = []

    def watch(self, images: list[Any]) -> None:
        for image in images:
            if is_lazy(image) and "load" not in vars(image):
                self._watched.append(weakref.ref(image))
                vars(image)["load"] = self._timed(self._watched[-1])

    def _timed(self, reference: weakref.ref[Any]) -> Callable[..., Any]:
        def load(*args: Any, **kwargs: Any) -> Any:
            image: Any = reference()
            vars(image).pop("load", None)
            began = perf_counter()
            try:
                return image.load(*args, **kwargs)
            finally:
                self._report(perf_counter() - began)

        return load

    def release(self) -> None:
        for reference in self._watched:
            if (image := reference()) is not None:
                vars(image).pop("load", None)
