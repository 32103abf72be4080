"""Describe an op: its name, its settings, and the parameters that it drew in one call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from itertools import islice
from typing import Any

from datafetch.interrupts import faults
from datafetch.ops.libraries import conventions_of
from datafetch.ops.libraries.base import FinishedCall, Library
from datafetch.ops.marking import mark_of
from datafetch.values.plain import plain_options
from datafetch.values.reach import attributes_of
from datafetch.values.secrets import HIDDEN, is_secret_setting, remember_secrets

# These only hand a value from op to op, so a record of their own would repeat the last op's.
_CHAINS = ("Compose", "Sequential", "ImageSequential", "AugmentationSequential", "StandardTransform")
_NOT_SETTINGS = {"training", "transforms", "params", "replay_mode", "applied_in_replay", "deterministic", "save_key"}
_NOT_PARAMS = {"shape", "forward_input_shape", "data_keys"}
_MOST_SETTINGS = 24


def is_chain(op: object) -> bool:
    """Whether an op is a container that always runs all of its ops, in order."""
    return type(op).__name__ in _CHAINS and attributes_of(op).get("p", 1) == 1


def name_of(op: Any) -> str:
    if mark := mark_of(op):
        return mark.name
    if isinstance(op, functools.partial):
        return name_of(op.func)
    if inspect.isroutine(op) or isinstance(op, type) or type(op).__name__ == "ufunc":
        return str(getattr(op, "__name__", "function"))
    name, attributes = conventions_of(type(op)).name_of(op), attributes_of(op)
    inner = attributes.get("lambd") or attributes.get("func") if name.startswith("Lambda") else None
    return f"{name}:{name_of(inner)}" if inner and name_of(inner) != "<lambda>" else name


def live_settings(op: Any) -> dict[str, Any]:
    """An op's settings as the objects that it holds, so that a change shows as another object."""
    if isinstance(op, functools.partial):
        return {**{f"argument{at}": value for at, value in enumerate(op.args)}, **op.keywords}
    if inspect.isroutine(op) or isinstance(op, type):
        return {}
    return {
        name: value
        for name, value in conventions_of(type(op)).attributes(op).items()
        if name[:1] != "_" and name not in _NOT_SETTINGS and not callable(value)
    }


def plain_settings(op: Any, live: dict[str, Any], may_read: Callable[[Any], bool]) -> dict[str, Any]:
    """A copy of `live_settings` in built-in types, for a record to keep. `may_read` says which tensors to read."""
    # Only the function knows the names of what a partial passes by position.
    names = _parameters_of(op.func) if isinstance(op, functools.partial) else []
    positional = list(zip(names, getattr(op, "args", ()) if names else (), strict=False))
    remember_secrets(op)
    remember_secrets(live | dict(positional))
    hidden = {f"argument{at}": HIDDEN for at, option in enumerate(positional) if is_secret_setting(*option)}
    return plain_options(islice((live | hidden).items(), _MOST_SETTINGS), may_read=may_read)


def _parameters_of(function: Any) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except faults(TypeError, ValueError):  # it is compiled, and does not say
        return []


def params_of(
    op: Any, library: Library, drawn: Any, returned_its_input: bool, ran_inner_op: bool | None
) -> dict[str, Any] | None:
    """What the op drew in the call that just ended, with `fired` if it may do nothing.

    `ran_inner_op` says whether any of a container's ops ran. It is `None` for an op that is no container.
    """
    attributes = attributes_of(op)
    chance = attributes["p"] if "p" in attributes else attributes.get("prob")
    has_chance = chance is not None and isinstance(chance, (int, float)) and 0 <= chance <= 1
    if ran_inner_op is not None:
        return {"fired": ran_inner_op} if has_chance else None
    if not (params := library.params(op, FinishedCall(has_chance, drawn, returned_its_input))):
        return None
    return plain_options(pair for pair in params.items() if pair[0] not in _NOT_PARAMS) or None
