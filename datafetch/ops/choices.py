"""Record what an op such as `RandAugment` chooses to do as ops inside it, although the choices are only names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from datafetch.ops.active import active_recorder
from datafetch.ops.marking import Mark, marked


def reporting_choice(apply: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in for `apply(data, name, ...)`, which reports each call as one of an op with that name."""

    def apply_and_report(data: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        recorder = None if is_dynamo_compiling() else active_recorder.get()
        if recorder is None:
            return apply(data, name, *args, **kwargs)
        return recorder.call_op(_op_called(name), lambda value: apply(value, name, *args, **kwargs), (data,), {})

    return apply_and_report


@functools.lru_cache(maxsize=256)
def _op_called(name: str) -> Callable[..., Any]:
    """The same object for each call, so that a choice has one node."""
    return marked(lambda: None, Mark(name, "choice"))
