"""Test a batch or a sample against the filters of a selection."""

from __future__ import annotations

from typing import Any

Filters = tuple[tuple[str, Any], ...]


def passes(filters: Filters, **found: object) -> bool:
    """Whether these values pass the filters on their keys. Filters on other keys do not count."""
    return all(is_any(found[key], wanted) for key, wanted in filters if key in found)


def is_any(found: object, wanted: object) -> bool:
    return found in wanted if isinstance(wanted, tuple | range) else found == wanted


def is_any_index(index: Any, wanted: Any) -> bool:
    if is_index(index, wanted):
        return True
    if not isinstance(wanted, range | tuple | list | frozenset):
        return False
    if type(index) is int or isinstance(index, str):
        return index in wanted
    # A range holds numbers only, and may be too long to go through.
    if isinstance(wanted, range):
        return isinstance(index, list) and any(type(one) is int and one in wanted for one in index)
    return any(is_index(index, one) for one in wanted)


def is_index(index: Any, wanted: Any) -> bool:
    """Whether an index is the wanted one, or holds it: with `batch_size=None`, one fetch may take a list."""
    return bool(index == wanted or (isinstance(index, list) and wanted in index))
