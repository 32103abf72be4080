"""Keep our hooks out of `torch.compile`, which would compile them along with the step that they run in."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from datafetch import patches

Function = Callable[..., Any]


def uncompiled(hook: Function) -> Function:
    """A hook that does nothing inside a compiled graph, and is not compiled where it runs between two graphs."""
    disabled = torch.compiler.disable(hook)

    @functools.wraps(hook)
    def call(*args: Any) -> Any:
        return None if torch.compiler.is_compiling() else disabled(*args)

    return as_it_is(call)


def as_it_is(function: Function) -> Function:
    """Have the compiler pass over a function's own frame. It may still inline the function, and compile its callees."""
    importlib.import_module("torch._dynamo.eval_frame").skip_code(function.__code__)
    return function


def wrap_uncompiled(owner: Any, name: str, around: Function) -> patches.Undo:
    """As `patches.wrap`, for a function that a compiled step may call. `around` does its work in `uncompiled` hooks."""
    undo = patches.wrap(owner, name, as_it_is(around))
    as_it_is(getattr(owner, name))
    return undo
