"""The base of the sequences that make each item only when it is asked for."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TypeVar, overload

T = TypeVar("T")


class LazySequence(Sequence[T]):
    """Can be sliced and compared like a list."""

    @abstractmethod
    def _item(self, at: int) -> T:
        """The item at a position, which may be negative. It raises `IndexError` if there is none."""

    @overload
    def __getitem__(self, at: int) -> T: ...

    @overload
    def __getitem__(self, at: slice) -> list[T]: ...

    def __getitem__(self, at: int | slice) -> T | list[T]:
        return list(map(self._item, range(len(self))[at])) if isinstance(at, slice) else self._item(at)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and list(self) == list(other)

    __hash__ = None  # type: ignore[assignment]
