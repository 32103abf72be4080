"""Hooks that a `train_`, `val_`, `test_` or `predict_` prefix overrides for one split."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from datafetch.records.stages import SPLITS
from datafetch.values.reach import names_in

# Close enough for a slip or `valid_` for `val_`, and too close for a helper such as `load_image`.
_SIMILARITY = 0.8


def add_split_methods(cls: type, hooks: Sequence[str]) -> None:
    """Give `cls` the prefixed methods, each calling the plain one, so that overrides can call `super()`."""
    for hook in hooks:
        for split in SPLITS:
            method = _calling(hook)
            method.__name__, method.__qualname__ = f"{split}_{hook}", f"{cls.__name__}.{split}_{hook}"
            method.__doc__ = f"Override `{hook}` for one split only. By default this calls `{hook}`."
            setattr(cls, method.__name__, method)


def _calling(hook: str) -> Callable[..., Any]:
    def method(self: object, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, hook)(*args, **kwargs)

    return method


def warn_of_misspellings(cls: type, hooks: Sequence[str]) -> None:
    """Warn of each method of `cls` whose name is close to a hook's, since it would never be called."""
    known = [*hooks, *(f"{split}_{hook}" for split in SPLITS for hook in hooks)]
    methods = {name: getattr(item, "__func__", item) for name, item in vars(cls).items()}
    methods = {name: item for name, item in methods.items() if inspect.isfunction(item)}
    # A method that another one calls is a helper, whatever its name.
    called = {name for method in methods.values() for name in names_in(method.__code__)}
    for name in methods:
        if (
            name in known
            or name in called
            or name.startswith("_")
            or any(hasattr(base, name) for base in cls.__bases__)
        ):
            continue
        spelt = name.lower()
        for long, short in (
            ("training_", "train_"),
            ("validation_", "val_"),
            ("valid_", "val_"),
            ("testing_", "test_"),
        ):
            spelt = spelt.replace(long, short)
        if close := difflib.get_close_matches(spelt, known, n=1, cutoff=_SIMILARITY):
            message = f"{cls.__name__}.{name} is not a hook and will never be called. Did you mean {close[0]!r}?"
            warnings.warn(message, UserWarning, stacklevel=3)
