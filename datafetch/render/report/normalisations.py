"""Follow which normalisations each field has been through, so that pictures can undo them."""

from __future__ import annotations

from collections.abc import Iterable

from datafetch.analysis.signals.images.relations import Norm, norm_of
from datafetch.records.entry import Entry
from datafetch.values.summary import Field
from datafetch.values.walk import Path

Norms = tuple[Norm, ...]


class Normalisations:
    """Tracks them through one batch, whose entries must be visited in their order."""

    def __init__(self) -> None:
        self._by_content: dict[int | None, Norms] = {}
        self._last: dict[Path, Norms] = {}
        self._depth = 0

    def visit(self, entry: Entry) -> dict[Path, Norms]:
        """The normalisations that each picture in an entry's output has been through."""
        fields = [field for field in entry.fields if _is_picture(field)]
        if entry.op is None and entry.stage == "load_sample":
            self._last = {}
        before = self._last
        # What a container returns comes from its last op, not from what it was given.
        if entry.given is not None and entry.depth >= self._depth:
            before = {field.path: self._known(field, self._last) for field in entry.given.fields if _is_picture(field)}
        norm, found = norm_of(entry.op), {}
        for field in fields:
            is_new = field.fingerprint not in self._by_content
            found[field.path] = self._known(field, before)
            if norm and is_new and "float" in (field.dtype or ""):
                found[field.path] += (norm,)
            self._by_content[field.fingerprint] = found[field.path]
        self._last, self._depth = found or self._last, entry.depth
        return found

    def visit_statement(self, entry: Entry, fields: Iterable[Field]) -> dict[Path, Norms]:
        """The same for a statement's variables, once the batch's ops have been visited."""
        given = [field for field in entry.given_fields if _is_picture(field)]
        before = {field.path: self._known(field, {}) for field in given}
        found = {}
        for field in filter(_is_picture, fields):
            found[field.path] = self._by_content[field.fingerprint] = self._known(field, before)
        return found

    def _known(self, field: Field, before: dict[Path, Norms]) -> Norms:
        if "float" not in (field.dtype or ""):
            return ()
        if field.fingerprint in self._by_content:
            return self._by_content[field.fingerprint]
        return before.get(field.path, next(iter(before.values()), ()))


def _is_picture(field: Field) -> bool:
    return len(field.shape or ()) >= 2
