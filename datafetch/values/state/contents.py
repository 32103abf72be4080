"""Save what containers hold, down to the numbers of their arrays, and put it back in place.

A dataset may have millions of rows, so rows are never copied one by one. Like objects are taken together, and what they
hold goes into one flat list of references, which takes a small share of the rows' own memory.
"""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, compress, islice, repeat
from typing import Any, NamedTuple

import numpy as np

from datafetch.interrupts import faults, ignoring
from datafetch.values.arrays import is_image, is_lazy, is_tensor
from datafetch.values.packages import is_from
from datafetch.values.reach import attributes_of, slots_of
from datafetch.values.state.arrays import (
    BLOCK_BYTES,
    Copies,
    SavedArrays,
    blocks_of,
    is_private,
    is_writable_memory,
    writes_to_file,
)
from datafetch.values.statistics import fingerprint

# A container with more items than this holds data, as do arrays of more bytes. Data is saved only once it is at risk.
_MOST_ITEMS, _MOST_BYTES = 256, 1 << 16
# At most this much data is saved, in some seconds. A reference or an array counts as the bytes that take as long.
_DATA_BYTES, _REFERENCE_BYTES, _ARRAY_BYTES = 1 << 31, 128, 512
# Where workers load, only a sampler or `set_epoch` can change a dataset's data, so little of it is worth saving.
_BYTES_WITH_WORKERS = 1 << 26
_ROWS_AT_ONCE = 512
_MOST_IN_SHORT_TUPLES = 16 * _ROWS_AT_ONCE
_MOST_DEPTH = 8
_ATOMS = frozenset((type(None), int, float, str, bool, bytes))
_CONTAINERS = (OrderedDict, dict, list, tuple, set, deque, bytearray)
CODE = (type, types.FunctionType, types.ModuleType)
ABSENT: Any = object()


class Place(NamedTuple):
    """Where a value was found."""

    owner: int  # the id of the object, class or function that holds it
    name: str
    is_dataset: bool = False  # whether the owner is one, and so does its work in the workers if there are any


class Saved(NamedTuple):
    place: Place
    restore: Callable[[], object]


class _Data(NamedTuple):
    """What has yet to be saved: the rows of a long container, or some arrays."""

    place: Place
    values: list[Any]
    size: int
    are_arrays: bool


class SavedContents:
    """Appends to `saved` what it takes to put containers, arrays and rows back.

    Args:
        is_row: Whether an object of this class is one whose attributes are to be saved.
        save_other: Gets the objects of each other class that are found.
        seen: The objects that are saved already, by id.
    """

    def __init__(
        self,
        saved: list[Saved],
        seen: dict[int, Any],
        is_row: Callable[[type], bool],
        save_other: Callable[[Place, list[Any]], None],
    ) -> None:
        self._saved, self._seen, self._save_other = saved, seen, save_other
        self._is_row: Callable[[type], bool] = functools.cache(is_row)
        self._copies = Copies()
        self._waiting: list[_Data] = []
        self._walked: dict[int, Any] = {}  # what need not be walked again; rows are too many to list
        self._room = _DATA_BYTES
        self.left_out: dict[Place, None] = {}  # the places of data for which there was no room
        self.mapped_files: dict[Place, None] = {}  # those of large arrays that write to a file

    def save(self, place: Place, values: list[Any], *, are_rows: bool = False) -> None:
        """Save all that these values hold, but for the data in them, which waits for `save_data`."""
        for _ in range(_MOST_DEPTH):
            inner: list[Any] = []
            for kind, group in _grouped(values, type, _ATOMS):
                if kind is tuple and are_rows and sum(map(len, group)) <= _MOST_IN_SHORT_TUPLES:
                    # The commonest rows, such as (path, label), cannot change themselves.
                    inner += chain.from_iterable(group)
                    self._room -= _REFERENCE_BYTES * len(group)
                    continue
                unseen = dict(zip(map(id, group), group, strict=True))
                for known in (self._seen,) if are_rows else (self._seen, self._walked):
                    for key in unseen.keys() & known.keys():
                        del unseen[key]
                self._walked.update({} if are_rows else unseen)
                try:
                    inner += self._save_alike(place, kind, list(unseen.values())) if unseen else ()
                except faults() as error:
                    self._saved.append(Saved(place, functools.partial(_report, kind, error)))
            if _ATOMS.issuperset(map(type, values := inner)):
                return

    def save_data(self, *, has_workers: bool = False) -> None:
        """Save the data that is waiting, smallest first. `has_workers` spares what only forked workers can change."""
        spared, self._room = [], _DATA_BYTES
        while waiting := sorted(self._waiting, key=operator.attrgetter("size")):
            self._waiting = []
            for data in waiting:
                may_spare = has_workers and _DATA_BYTES - self._room + data.size > _BYTES_WITH_WORKERS
                if may_spare and data.place.is_dataset and (not data.are_arrays or all(map(is_private, data.values))):
                    spared.append(data)
                elif data.are_arrays:
                    self._save_numbers(data)
                else:
                    self._save_rows(data)
        self._waiting = spared

    def _save_rows(self, data: _Data) -> None:
        for start in range(0, len(data.values), _ROWS_AT_ONCE):
            if self._room < 0:
                self.left_out[data.place] = None
                return
            self.save(data.place, data.values[start : start + _ROWS_AT_ONCE], are_rows=True)

    def _save_numbers(self, data: _Data) -> None:
        if len(data.values) == 1 and id(data.values[0]) in self._seen:
            return
        if data.size > self._room:
            self.left_out[data.place] = None
        elif data.size <= BLOCK_BYTES or is_image(data.values[0]):
            self._copy(data.place, data.values, data.size)
        elif len(data.values) > 1:
            for half in (data.values[: len(data.values) // 2], data.values[len(data.values) // 2 :]):
                self._save_numbers(data._replace(values=half, size=_bytes_in(half)))
        else:
            (array,) = data.values
            self._seen[id(array)] = array
            for block in blocks_of(array):
                self._copy(data.place, [block], block.nbytes)
            if is_tensor(array):
                self._saved.append(Saved(data.place, functools.partial(_restore_view, array, array.data)))

    def _copy(self, place: Place, arrays: list[Any], size: int) -> None:
        self._room -= size + _ARRAY_BYTES * len(arrays)
        self._saved.append(Saved(place, SavedArrays(arrays, self._copies).restore))
        if is_image(arrays[0]):
            # An image that is resized in place gets other memory, so its attributes go back before its pixels.
            self._save_containers(place, dict, list(map(vars, arrays)))

    def _save_alike(self, place: Place, kind: type, group: list[Any]) -> list[Any]:
        """Save objects of one class, and return what they hold."""
        first = group[0]
        if issubclass(kind, np.ndarray):
            plain = list(compress(group, map(operator.not_, map(operator.attrgetter("dtype.hasobject"), group))))
            self._save_arrays(place, plain)
            others = [array for array in group if array.dtype.kind == "O"] if len(plain) < len(group) else []
            return [item for array in others for item in self._save_objects(place, array)]
        if issubclass(kind, sys.modules["torch"].Tensor):
            for _, alike in _grouped(group, operator.attrgetter("dtype", "device", "layout", "is_nested")):
                self._save_arrays(place, alike)
            return []
        if kind.__module__.startswith("PIL.") and is_image(first):
            self._save_arrays(place, [image for image in group if _has_pixels(image)])
            return []
        if kind.__name__ in ("DataFrame", "Series") and is_from(kind, "pandas"):
            return [cells for table in group for cells in self._save_table(place, table)]
        if kind is functools.partial:
            return [part for one in group for part in (one.args, one.keywords)]
        inner = self.save_items(place, kind, group)
        if self._is_row(kind):
            return inner + self._save_attributes(place, kind, group)
        if not issubclass(kind, _CONTAINERS):
            self._save_other(place, group)
        return inner

    def save_items(self, place: Place, kind: type, group: list[Any]) -> list[Any]:
        """Save the items of these objects if they are containers, and return the items unless they are data."""
        base = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
        if base is None:
            return []
        if max(map(len if kind is base else base.__len__, group)) <= _MOST_ITEMS:
            return self._save_containers(place, base, group)
        inner = []
        for container in group:
            items = self._save_containers(place, base, [container])
            if len(items) > _MOST_ITEMS:
                self._seen[id(container)] = container
            inner += self._unless_data(place, items)
        return inner

    def _unless_data(self, place: Place, items: list[Any]) -> list[Any]:
        if len(items) <= _MOST_ITEMS:
            return items
        if not _ATOMS.issuperset(map(type, items)):
            self._waiting.append(_Data(place, items, len(items) * _ARRAY_BYTES, are_arrays=False))
        return []

    def _save_containers(self, place: Place, base: Any, group: list[Any]) -> list[Any]:
        containers = _SavedContainers(base, group)
        self._room -= _REFERENCE_BYTES * (len(group) + len(containers.items))
        if base is not tuple:
            self._saved.append(Saved(place, containers.restore))
        return containers.items

    def _save_attributes(self, place: Place, kind: type, rows: list[Any]) -> list[Any]:
        inner = self._save_containers(place, dict, list(map(attributes_of, rows)))
        for slot in slots_of(kind).values():
            values = list(map(read_slot, repeat(slot), rows))
            self._saved.append(Saved(place, functools.partial(_restore_slots, slot, rows, values)))
            inner = inner + values
        return inner

    def _save_objects(self, place: Place, array: Any) -> list[Any]:
        """Save an array of Python objects, which is a container."""
        self._saved.append(Saved(place, functools.partial(_restore_objects, array, items := list(array.flat))))
        self._seen[id(array)] = array
        return self._unless_data(place, items)

    def _save_table(self, place: Place, table: Any) -> list[Any]:
        """Save a table of pandas, and return its columns of Python objects."""
        self._seen[id(table)] = table
        # From version 3 on, pandas itself copies a column when it is first written to.
        copy = table.copy(deep=int(sys.modules["pandas"].__version__.partition(".")[0]) < 3)
        self._saved.append(Saved(place, functools.partial(_restore_table, table, copy)))
        columns = [copy] if copy.ndim == 1 else [column for _, column in copy.items()]
        return [column.to_numpy() for column in columns if column.dtype == object]

    def _save_arrays(self, place: Place, arrays: list[Any]) -> None:
        if not arrays:
            return
        size = _bytes_in(arrays) if is_image(arrays[0]) or is_writable_memory(arrays[0]) else None
        for array in filter(writes_to_file, arrays) if size is None else ():
            self._watch_file(place, array)
        if size is None or (size > BLOCK_BYTES and not is_image(arrays[0])):
            # The first stands for all only where they are small, since to ask each costs more than to copy it.
            arrays = list(filter(is_writable_memory, arrays))
            size = _bytes_in(arrays) if arrays else 0
        if arrays and type(arrays[0]).__name__ == "Parameter" and size > min(BLOCK_BYTES, self._copies.memory_left):
            versions = [weight._version for weight in arrays]
            self._saved.append(Saved(place, functools.partial(_require_unchanged, arrays, versions)))
        elif size > _MOST_BYTES:
            self._waiting.append(_Data(place, arrays, size, are_arrays=True))
        elif arrays:
            self._copy(place, arrays, size)

    def _watch_file(self, place: Place, array: Any) -> None:
        """A file is not put back: it may be a cache that other files and processes know of."""
        if array.nbytes > BLOCK_BYTES:
            self.mapped_files[place] = None
        else:
            self._saved.append(Saved(place, functools.partial(_require_same_file, array, fingerprint(array))))


class _SavedContainers:
    """The items of some containers with one built-in base class, whose methods are used so that no other code runs."""

    def __init__(self, base: Any, containers: list[Any]) -> None:
        self._base, self._containers = base, containers
        # The built-in functions are much quicker, and do the same unless the class is a subclass.
        is_exact = type(containers[0]) is base
        self._len: Any = len if is_exact else base.__len__
        self._iter: Any = iter if is_exact else base.__iter__
        self._sizes = list(map(self._len, containers))
        self._keys = list(_joined(self._iter, containers)) if issubclass(base, dict) else []
        self._values = base.values if issubclass(base, dict) else self._iter
        self.items = list(_joined(self._values, containers))

    def _hold(self, containers: list[Any], sizes: list[int], keys: list[Any], items: list[Any]) -> bool:
        return (
            list(map(self._len, containers)) == sizes
            and all(map(operator.is_, _joined(self._values, containers), items))
            and (not keys or all(map(operator.is_, _joined(self._iter, containers), keys)))
        )

    def restore(self) -> None:
        if self._hold(self._containers, self._sizes, self._keys, self.items):
            return
        base, all_keys, all_items = self._base, iter(self._keys), iter(self.items)
        for container, size in zip(self._containers, self._sizes, strict=True):
            keys, items = list(islice(all_keys, size)), list(islice(all_items, size))
            if self._hold([container], [size], keys, items):
                continue
            if not issubclass(base, dict):
                base.clear(container)
                (base.update if base is set else base.extend)(container, items)
                continue
            # A module that registered a class or function here as it was imported will not do so again.
            registered = [(key, value) for key, value in base.items(container) if issubclass(type(value), CODE)]
            base.clear(container)
            for key, value in zip(keys, items, strict=True):
                base.__setitem__(container, key, value)
            for key, value in registered:
                base.setdefault(container, key, value)


def _joined(items_of: Callable[[Any], Any], containers: list[Any]) -> Iterator[Any]:
    return chain.from_iterable(containers if items_of is iter else map(items_of, containers))


def _grouped(items: list[Any], key: Callable[[Any], Any], skip: Iterable[Any] = ()) -> Iterator[tuple[Any, list[Any]]]:
    keys = list(map(key, items))
    distinct = dict.fromkeys(keys)
    for one in (one for one in distinct if one not in skip):
        yield one, items if len(distinct) == 1 else list(compress(items, map(operator.eq, keys, repeat(one))))


def _bytes_in(arrays: list[Any]) -> int:
    if is_image(arrays[0]):
        return sum(image.width * image.height * len(image.getbands()) for image in arrays)
    return sum(map(operator.attrgetter("nbytes"), arrays))


def _has_pixels(image: Any) -> bool:
    with suppress(ValueError):  # It is closed.
        return not is_lazy(image) and bool(image.im.size)
    return False


def read_slot(slot: Any, holder: object) -> Any:
    """The value of a slot or of a closure's cell, or `ABSENT` if it is empty."""
    try:
        return slot.__get__(holder)
    except (AttributeError, ValueError):
        return ABSENT


def write_slot(slot: Any, holder: object, value: Any) -> None:
    slot.__delete__(holder) if value is ABSENT else slot.__set__(holder, value)


def _restore_slots(slot: Any, rows: list[Any], values: list[Any]) -> None:
    for row, value in zip(rows, values, strict=True):
        if read_slot(slot, row) is not value:
            write_slot(slot, row, value)


def _restore_objects(array: Any, items: list[Any]) -> None:
    for at in list(compress(range(len(items)), map(operator.is_not, array.flat, items))):
        array[np.unravel_index(at, array.shape)] = items[at]


def _restore_table(table: Any, copy: Any) -> None:
    with ignoring():  # Cells may refuse to be compared.
        if table.equals(copy):
            return
    table.__init__(copy.copy())


def _restore_view(tensor: Any, view: Any) -> None:
    """Undo a change of a tensor's shape or memory, as by `unsqueeze_`."""
    if not tensor.is_set_to(view):
        tensor.data = view


def _report(kind: type, error: Exception) -> None:
    raise ValueError(f"its {kind.__name__} could not be copied ({type(error).__name__}), in case it was changed.")


def _require_same_file(array: Any, before: int) -> None:
    if fingerprint(array) != before:
        raise ValueError("it was changed in place, and so was the file that it maps.")


def _require_unchanged(weights: list[Any], versions: list[int]) -> None:
    if [weight._version for weight in weights] != versions:
        raise ValueError("it was changed in place, and a large model's weights are not copied.")
