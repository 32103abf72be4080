"""Rebuild our named tuples and dataclasses from what a file holds, with each part checked against its annotation."""

from __future__ import annotations

from functools import cache
from types import UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from datafetch.values.codec import CodecError

T = TypeVar("T")
# JSON does not keep these apart.
_ALSO: dict[Any, Any] = {float: (float, int), bool: int}


def rebuilt(kind: type[T], node: Any, name: str = "a value") -> T:
    """`node` as a `kind`, which may be any annotation. A class's fields may be given by name or by position."""
    for base, parts, fields in _options(cast(Any, kind)):
        found: Any
        if base is Any or (not parts and isinstance(node, _ALSO.get(base, base))):
            found = node
        elif fields and isinstance(node, dict | list | tuple):
            given = node if isinstance(node, dict) else dict(zip(list(fields)[: len(node)], node, strict=True))
            found = base(**{key: rebuilt(fields[key], item, key) for key, item in given.items()})
        elif base is dict and isinstance(node, dict):
            found = {rebuilt(parts[0], key, name): rebuilt(parts[1], item, name) for key, item in node.items()}
        elif base in (list, tuple) and isinstance(node, list | tuple):
            kinds = parts[:1] * len(node) if base is list or parts[-1] is ... else parts
            found = base([rebuilt(one, item, name) for one, item in zip(kinds, node, strict=True)])
        else:
            continue
        return cast(T, found)
    raise CodecError(f"{name} is a {type(node).__name__}")


@cache
def _options(kind: Any) -> list[tuple[Any, tuple[Any, ...], dict[str, Any]]]:
    """For each member of a union: its class, its type arguments, and the annotations of its fields."""
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    bases = [(get_origin(one) or one or type(None), get_args(one)) for one in members]
    return [(base, parts, get_type_hints(base)) for base, parts in bases]
