"""Validate the `roles=` that a user gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from datafetch.records.stages import unknown
from datafetch.records.store import Store
from datafetch.values.fields.roles import ROLES, is_called
from datafetch.values.walk import name_of

_MOST_LISTED = 40


def checked_roles(roles: Any) -> dict[str, str]:
    """The roles by the names of their fields. A position in a tuple may be given as a number."""
    if roles is None:
        return {}
    if not isinstance(roles, Mapping):
        raise TypeError(f"roles= takes a dict such as {{'b': 'mask'}}, but got a {type(roles).__name__}.")
    for name, role in roles.items():
        if isinstance(name, bool) or not isinstance(name, str | int):
            raise TypeError(f"The keys of roles= are the names or positions of fields, but one is {name!r}.")
        if not isinstance(role, str) or role not in ROLES:
            raise ValueError(f"roles= for the field {name!r}: {unknown('role', role, ROLES)}")
    return {f"[{name}]" if isinstance(name, int) else name: role for name, role in roles.items()}


def require_fields(roles: Mapping[str, str], store: Store) -> None:
    """Raise if a role is for a field that no stage gave."""
    if not roles:
        return
    paths = {path: None for total in store.dropped.values() for row in total.rows if not row.op for path in row.fields}
    missing, logs = list(roles), iter(store.logs)
    while missing := [name for name in missing if not any(is_called(path, name) for path in paths)]:
        if (log := next(logs, None)) is None:
            break
        outputs = (entry.summary for entry in log.entries if entry.op is None and entry.summary)
        paths.update((field.path, None) for summary in outputs for field in summary.fields)
    if missing and paths:
        names = [name_of(path) or "'' (the whole sample)" for path in paths][:_MOST_LISTED]
        raise ValueError(f"roles= names a field that no sample has. {unknown('field', missing[0], names)}")
