"""Summarise and copy the values of a function's variables, which may be anything from a pixel to the whole dataset."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

from torch.utils.data import Dataset

from datafetch.recording.snapshots import Snapshotter
from datafetch.records.entry import Snapshot
from datafetch.values.arrays import Unreadable, decoded, is_array, is_image, is_lazy
from datafetch.values.secrets import HIDDEN, holds_secret
from datafetch.values.spec import spec_of
from datafetch.values.summary import Field, Summary
from datafetch.values.walk import all_leaves

# The numbers of a larger value are not read. It is no single sample, and hardly a batch.
_MOST_BYTES = 1 << 28
# The limit for what the dataset itself holds, and for a memory map, which else would be read whole for each sample.
_MOST_STORED_BYTES = 1 << 22
_MOST_ITEMS = 100_000
# A longer list of texts holds the words of a sample.
_LONGEST_COMMAND = 16
# The types of the fields that may be, or stand for, a text.
_TEXTS = ("str", "bytes", "...")
_TOO_LARGE = "too large to read for each statement"


class VariableValues:
    """Takes the snapshots of variables. `stored` has the ids of the objects that the datasets hold."""

    def __init__(self, snapshotter: Snapshotter, stored: Collection[int], *, measures: bool) -> None:
        self._snapshotter, self._stored, self._measures = snapshotter, stored, measures

    def summary(self, name: str, value: Any) -> Summary:
        return self._variable(name, value, [])[0]

    def snapshot(self, values: dict[str, Any], known_as: str) -> tuple[Snapshot, dict[str, Summary]]:
        """One snapshot of several variables, as a dict unless there is only one, and the summary of each.

        `known_as` says what a value without a name is: for one that is returned, it is the function's name.
        """
        secrets: list[str | bytes] = []
        found = {name: self._variable(name or known_as, value, secrets) for name, value in values.items()}
        summaries = {name: summary for name, (summary, _) in found.items()}
        if len(found) == 1:
            ((summary, value),) = found.values()
        else:
            summary, value = joined(summaries), {name: value for name, (_, value) in found.items()}
        # Copying an object of another kind, such as an open file or a model, would run its code.
        is_data = all(field.fingerprint is not None or (field.type == "..." and field.note) for field in summary.fields)
        return self._snapshotter.with_copy(value, summary, secrets) if is_data else Snapshot(summary), summaries

    def release(self, snapshot: Snapshot) -> None:
        self._snapshotter.release(snapshot)

    def _variable(self, name: str, value: Any, secrets: list[str | bytes]) -> tuple[Summary, Any]:
        """As `_summarised`, with the credentials left out of the summary and added to `secrets`."""
        summary, value = self._summarised(value)
        if any(field.type in _TEXTS or field.dtype == "str" for field in summary.fields):
            found = {path: texts for path, leaf in all_leaves(value) if (texts := _secrets_in((name, *path), leaf))}
            secrets += (text for texts in found.values() for text in texts)
            fields = (_hidden(field) if field.path in found else field for field in summary.fields)
            summary = summary._replace(fields=tuple(fields)) if found else summary
        return summary, value

    def _summarised(self, value: Any) -> tuple[Summary, Any]:
        """The value's summary, and the object to copy: a lazy image is decoded once for both."""
        name = type(value).__name__
        if not is_array(value) and _is_machinery(value):
            return Summary(name, (Field((), name),)), value
        if type(value) in (list, tuple, set) and len(value) > _MOST_ITEMS:
            return Summary(name, (Field((), name, (len(value),), note=_TOO_LARGE),)), value
        spec = spec_of(value)
        is_stored = id(value) in self._stored or any(field.type == "memmap" for field in spec.fields)
        if sum(field.nbytes or 0 for field in spec.fields) > (_MOST_STORED_BYTES if is_stored else _MOST_BYTES):
            return spec._replace(fields=tuple(field._replace(note=_TOO_LARGE) for field in spec.fields)), value
        if self._measures and is_image(value) and is_lazy(value):
            try:
                value = decoded(value)
            except Unreadable as reason:
                return spec._replace(fields=(spec.fields[0]._replace(note=str(reason)),)), value
        return Summary(name, self._snapshotter.summary(value).fields), value


def _secrets_in(names: tuple[object, ...], leaf: Any) -> list[str | bytes]:
    items = leaf if type(leaf) in (list, tuple) and len(leaf) <= _LONGEST_COMMAND else [leaf]
    # In the arguments of a command, a flag names what follows it.
    flags = [(item,) if isinstance(item, str) and item.startswith("--") else () for item in ("", *items)]
    texts = ((flag, item) for flag, item in zip(flags, items, strict=False) if isinstance(item, str | bytes))
    return [text for flag, text in texts if holds_secret((*names, *flag), text)]


def _hidden(field: Field) -> Field:
    """Not even the length or the hash of a credential is kept, as they would help to guess it."""
    return Field(field.path, field.type, fingerprint=0, text=HIDDEN)


def _is_machinery(value: Any) -> bool:
    """Whether this is something that makes or holds data, such as a function, a file or a dataset."""
    return callable(value) or hasattr(type(value), "__enter__") or isinstance(value, Iterator | Dataset | ModuleType)


def joined(summaries: dict[str, Summary]) -> Summary:
    """The summary of a dict of variables, from those of its items."""
    fields = (Field((name, *field.path), *field[1:]) for name, summary in summaries.items() for field in summary.fields)
    return Summary("dict", tuple(fields))
