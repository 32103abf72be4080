"""grain's transforms, which are objects with a `map` method in the place of `__call__`."""

from __future__ import annotations

from datafetch.ops.libraries.base import Library


class Grain(Library):
    covers_subclasses = True
    call_methods = ("map", "random_map", "np_random_map")
