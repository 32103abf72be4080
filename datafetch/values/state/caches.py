"""Put the entries of a function under `functools.lru_cache` or `functools.cache` back as they were.

Such a cache can only be emptied whole. So it is emptied, and then called with the old arguments while the function
under it does nothing but return the old results.
"""

from __future__ import annotations

import functools
import gc
import operator
import types
from collections.abc import Callable
from typing import Any

CACHED_FUNCTION = type(functools.cache(len))
# All caches put this one object between the positional and the keyword arguments of a key.
_KEYWORD_MARKER = next((item for item in gc.get_referents(functools.cache(len)) if type(item) is object), object())


class SavedCache:
    """The entries of one cached function, from the least to the most recently used."""

    def __init__(self, cached: Any) -> None:
        self._cached, self._info = cached, cached.cache_info()
        self._keys, self.results = _entries(cached)

    def restore(self) -> None:
        cached = self._cached
        keys, results = _entries(cached)
        is_same = len(keys) == len(self._keys) and all(map(operator.is_, keys + results, self._keys + self.results))
        if is_same and len(keys) == cached.cache_info().currsize:
            return
        if not self._info.currsize:
            cached.cache_clear()
            return
        function = getattr(cached.__wrapped__, "__func__", cached.__wrapped__)
        if len(self._keys) != self._info.currsize or type(function) is not types.FunctionType:
            raise ValueError("its cache has changed, and cannot be filled again as it was.")
        own = function.__code__, function.__kwdefaults__
        cached.cache_clear()
        try:
            function.__code__ = _code_that_returns_results(len(function.__code__.co_freevars))
            function.__kwdefaults__ = {"_next_result": iter(self.results).__next__}
            for key in self._keys:
                _call_with(cached, key)
        finally:
            function.__code__, function.__kwdefaults__ = own


def _entries(cached: Any) -> tuple[list[Any], list[Any]]:
    """A cache's keys and results. Only the garbage collector can list them."""
    held = [item for item in gc.get_referents(cached) if item is not vars(cached)]
    # The cache's dict comes after any results, which may be dicts too.
    at = max((at for at, item in enumerate(held) if type(item) is dict), default=None)
    if at is None or not held[at]:
        return [], []
    if cached.cache_info().maxsize is None:
        return list(held[at]), list(held[at].values())
    # A bounded cache lists its class, and then for each entry the key, the result, and in some versions another class.
    links = held[1:at]
    stride = len(links) // len(held[at])
    is_understood = stride >= 2 and set(map(id, links[::stride])) == set(map(id, held[at]))
    return (links[::stride], links[1::stride]) if is_understood else ([], [])


def _call_with(cached: Any, key: Any) -> None:
    """Make the call that has this key: the arguments, a marker, the keywords and their values, and perhaps types."""
    if type(key) is not tuple:
        cached(key)
        return
    at = next((at for at, item in enumerate(key) if item is _KEYWORD_MARKER), None)
    is_typed = cached.cache_parameters()["typed"]
    if at is None:
        cached(*key[: len(key) // 2 if is_typed else None])
    else:
        count = (len(key) - 2 * at - 1) // 3 if is_typed else (len(key) - at - 1) // 2
        pairs = key[at + 1 : at + 1 + 2 * count]
        cached(*key[:at], **dict(zip(pairs[::2], pairs[1::2], strict=True)))


def _code_that_returns_results(closure_size: int) -> types.CodeType:
    """A function only takes code that has as many closure variables as its own."""
    names = ", ".join(f"cell{number}" for number in range(closure_size))
    source = f"lambda {names}: lambda *args, _next_result, **kwargs: _next_result() if _next_result else [{names}]"
    outer: Callable[..., Any] = eval(source)
    code: types.CodeType = outer(*[None] * closure_size).__code__
    return code
