"""The places in which an object keeps its attributes, each as a mapping that can be written to."""

from __future__ import annotations

from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from datafetch.values.reach import attributes_of, slots_of


class Slots:
    """The `__slots__` of one object. Like its `__dict__`, this goes past any `__setattr__`."""

    def __init__(self, obj: object, members: dict[str, MemberDescriptorType]) -> None:
        self._obj, self._members = obj, members

    def __getitem__(self, name: str) -> Any:
        try:
            return self._members[name].__get__(self._obj)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._members[name].__set__(self._obj, value)

    def items(self) -> list[tuple[str, Any]]:
        found = []
        for name in self._members:
            with suppress(KeyError):
                found.append((name, self[name]))
        return found


def holders_of(obj: object) -> list[Any]:
    """An object's `__dict__`, its slots, and the private attributes of a pydantic model."""
    kind: type = type(obj)
    if not (members := slots_of(kind)):
        return [attributes_of(obj)]
    slots = Slots(obj, members)
    return [attributes_of(obj), slots, dict(slots.items()).get("__pydantic_private__") or {}]
