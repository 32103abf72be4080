"""Summarise and copy the values of a function's variables, which may be anything from a pixel to the whole dataset."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

from torch.utils.data import Dataset

from datafetch.recording.snapshots import Snapshotter
from datafetch.records.entry import Snapshot
from datafetch.values.arrays import Unreadable, decoded, is_array, is_image, is_lazy
from datafetch.values.spec import spec_of
from datafetch.values.summary import Field, Summary

# The numbers of a larger value are not read. It is no single sample, and hardly a batch.
_MOST_BYTES = 1 << 28
# The limit for what the dataset itself holds, and for a memory map, which else would be read whole for each sample.
_MOST_STORED_BYTES = 1 << 22
_MOST_ITEMS = 100_000
_TOO_LARGE = "too large to read for each statement"


class VariableValues:
    """Takes the snapshots of variables. `stored` has the ids of the objects that the datasets hold."""

    def __init__(self, snapshotter: Snapshotter, stored: Collection[int], *, measures: bool) -> None:
        self._snapshotter, self._stored, self._measures = snapshotter, stored, measures

    def summary(self, value: Any) -> Summary:
        return self._summarised(value)[0]

    def snapshot(self, values: dict[str, Any]) -> tuple[Snapshot, dict[str, Summary]]:
        """One snapshot of several variables, as a dict unless there is only one, and the summary of each."""
        found = {name: self._summarised(value) for name, value in values.items()}
        summaries = {name: summary for name, (summary, _) in found.items()}
        if len(found) == 1:
            ((summary, value),) = found.values()
        else:
            summary, value = joined(summaries), {name: value for name, (_, value) in found.items()}
        # Copying an object of another kind, such as an open file or a model, would run its code.
        is_data = all(field.fingerprint is not None or (field.type == "..." and field.note) for field in summary.fields)
        return self._snapshotter.with_copy(value, summary) if is_data else Snapshot(summary), summaries

    def release(self, snapshot: Snapshot) -> None:
        self._snapshotter.release(snapshot)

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


def _is_machinery(value: Any) -> bool:
    """Whether this is something that makes or holds data, such as a function, a file or a dataset."""
    return callable(value) or hasattr(type(value), "__enter__") or isinstance(value, Iterator | Dataset | ModuleType)


def joined(summaries: dict[str, Summary]) -> Summary:
    """The summary of a dict of variables, from those of its items."""
    fields = (Field((name, *field.path), *field[1:]) for name, summary in summaries.items() for field in summary.fields)
    return Summary("dict", tuple(fields))


def local_values(frame: FrameType, names: Iterable[str]) -> dict[str, Any]:
    """Those of these local variables of a running function that are bound."""
    variables = frame.f_locals
    found = {name: variables[name] for name in names if name in variables}
    # Before Python 3.13 the frame keeps this dict, and with it values that the function has long let go of.
    is_ours = variables is not frame.f_globals and not {"locals", "vars", "exec", "eval"} & set(frame.f_code.co_names)
    if sys.version_info < (3, 13) and is_ours and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        variables.clear()
    return found
