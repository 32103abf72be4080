"""Save the mutable state of Python objects, and put it back in place.

Nothing is deep-copied. Each object's attributes, each container's items and each small array's numbers are saved on
their own, so every reference to them stays valid.
"""

from __future__ import annotations

import dis
import functools
import inspect
import io
import itertools
import multiprocessing.queues
import multiprocessing.sharedctypes
import operator
import queue
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from datafetch.values.arrays import is_tensor
from datafetch.values.fingerprints import strided_fingerprint
from datafetch.values.generators import get_state, is_own_generator, set_state
from datafetch.values.reach import PYDANTIC_DICTS, attributes_of, is_user_code, names_in, namespaces_of, slots_of

# Arrays are copied, smallest first, up to this many bytes in all. A change in a larger one can only be reported.
_ARRAY_BYTES = 1 << 26
# The items of a longer container are rows of data. Their order is saved, but not what each holds.
_MOST_ITEMS = 256
_MOST_DEPTH = 8
_ABSENT: Any = object()
_CODE = (type, types.FunctionType, types.ModuleType)
_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)


class _Saved(NamedTuple):
    owner: int  # the id of the object, class or function through which this was found
    name: str
    restore: Callable[[], object]


class SavedState:
    """The state of some objects, each as it was when it was first saved."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._saved: list[_Saved] = []
        # Each says whether its owner has changed in a way that cannot be undone.
        self._spent: list[tuple[int, str | None, Callable[[], bool]]] = []
        self._arrays: list[tuple[int, str, Any]] = []
        self._array_room = _ARRAY_BYTES

    def save(self, owners: Iterable[Any]) -> None:
        """Save the variables of objects, classes and functions, and the containers and arrays that they hold."""
        owners = [owner for owner in owners if self._is_new(owner)]
        logs = _only_appended_to(owner for owner in owners if isinstance(owner, types.FunctionType))
        for owner in owners:
            label = getattr(owner, "__name__", "") if isinstance(owner, _CODE) else type(owner).__name__
            for name, variable in _variables(owner):
                value = variable.get()
                self._saved.append(_Saved(id(owner), f"{label}.{name}", functools.partial(variable.restore, value)))
                if not (name in logs and type(value) is list):
                    self._save_value(id(owner), f"{label}.{name}", value, _MOST_DEPTH)
            self._save_owner(owner, label)
        for owner, name, array in sorted(self._arrays, key=lambda found: found[2].nbytes):
            self._save_array(owner, name, array)
        self._arrays.clear()

    def restore(self) -> list[str]:
        """Put back all that has changed, and give a note for each thing that could not be."""
        notes, spent = [], set()
        for owner, name, has_changed in self._spent:
            if has_changed():
                # What the owner has built from a spent iterator could not be built again.
                spent.add(owner)
                notes += [f"{name} could not be rewound, so a run that follows may go on from here."] if name else []
        for owner, name, restore in reversed(self._saved):
            try:
                if owner not in spent:
                    restore()
            except Exception as error:
                notes.append(f"{name} could not be put back as it was: {error}")
        return notes

    def _is_new(self, obj: object) -> bool:
        is_new = id(obj) not in self._seen
        self._seen[id(obj)] = obj
        return is_new

    def _save_owner(self, owner: Any, label: str) -> None:
        """Save what an owner has besides its present variables."""
        kind = type(owner)
        # A lazy module that has made its parameters becomes another class, and cannot go back.
        self._spent.append((id(owner), None, lambda: type(owner) is not kind))
        if not issubclass(kind, types.FunctionType):
            names = set(_namespace(owner))
            self._saved.append(_Saved(id(owner), label, functools.partial(_remove_new_attributes, owner, names)))
        self._save_items(id(owner), label, owner, _MOST_DEPTH)

    def _save_value(self, owner: int, name: str, value: Any, depth: int) -> None:
        if type(value) in (types.MethodWrapperType, types.BuiltinMethodType):  # such as count().__next__
            value = value.__self__
        kind = type(value)
        if value is None or kind in (int, float, str, bool) or not depth or _is_ours(value):
            return
        if issubclass(kind, np.ndarray) or (is_tensor(value) and _is_dense(value)):
            self._arrays += [(owner, name, value)] if self._is_new(value) else []
        elif issubclass(kind, multiprocessing.sharedctypes.Synchronized):
            self._saved.append(_Saved(owner, name, functools.partial(setattr, value, "value", value.value)))
        elif is_user_code(kind.__module__) and kind.__module__ != "builtins":
            return  # It is an owner itself.
        elif issubclass(kind, io.IOBase):
            self._save_file(owner, name, value)
        elif hasattr(kind, "__next__") or issubclass(kind, _QUEUES):
            self._watch_iterator(owner, name, value)
        elif issubclass(kind, (dict, list, tuple, set, deque, bytearray)) and self._is_new(value):
            self._save_items(owner, name, value, depth)

    def _save_items(self, owner: int, name: str, container: Any, depth: int) -> None:
        bases = (OrderedDict, dict, list, tuple, set, deque, bytearray)
        base: Any = next((base for base in bases if issubclass(type(container), base)), None)
        if base is None:
            return
        items = list(base.values(container) if issubclass(base, dict) else base.__iter__(container))
        if issubclass(base, dict):
            restore = functools.partial(_restore_dict, base, container, list(base.keys(container)), items)
            self._saved.append(_Saved(owner, name, restore))
        elif base is not tuple:
            self._saved.append(_Saved(owner, name, functools.partial(_restore_items, base, container, items)))
        if len(items) <= _MOST_ITEMS:
            for item in items:
                self._save_value(owner, f"{name}[...]", item, depth - 1)
        elif is_own_generator(items[0]):  # one for each sample
            for item in filter(is_own_generator, items):
                self._saved.append(_Saved(owner, name, functools.partial(set_state, item, get_state(item))))

    def _save_array(self, owner: int, name: str, array: Any) -> None:
        is_numpy = isinstance(array, np.ndarray)
        if isinstance(array, np.memmap) or (is_numpy and not array.flags.writeable):
            return
        is_weight = not is_numpy and type(array).__name__ == "Parameter"
        if array.nbytes <= self._array_room and not is_weight:
            self._array_room -= array.nbytes
            copy = array.copy() if is_numpy else array.detach().clone()
            restore = functools.partial(_restore_array if is_numpy else _restore_tensor, array, copy)
        else:
            restore = functools.partial(_require_unchanged, array, _array_mark(array))
        self._saved.append(_Saved(owner, name, restore))

    def _save_file(self, owner: int, name: str, file: Any) -> None:
        if file.closed or not file.readable() or file.writable():
            return
        try:
            position = file.tell()
        except OSError:  # a pipe, or a text file that is being iterated
            self._watch_iterator(owner, name, file)
        else:
            self._saved.append(_Saved(owner, name, functools.partial(file.seek, position)))

    def _watch_iterator(self, owner: int, name: str, iterator: Any) -> None:
        before = _position(iterator)
        label = f"{name} (a {type(iterator).__name__})"
        self._spent.append((owner, label, lambda: before is None or _position(iterator) != before))


class _Variable(NamedTuple):
    """An attribute, slot, global or closure variable. `get` and `set` use `_ABSENT` for one that is not bound."""

    get: Callable[[], Any]
    set: Callable[[Any], object]

    def restore(self, value: Any) -> None:
        now = self.get()
        # An import is not repeated, and whoever attached an object of ours takes it off again.
        if now is not value and not (isinstance(now, types.ModuleType) or _is_ours(now) or _is_ours(value)):
            self.set(value)


def _variables(owner: Any) -> Iterable[tuple[str, _Variable]]:
    if type(owner) is types.FunctionType:
        yield from _variables_of_function(owner)
    elif issubclass(type(owner), type):
        for name in _namespace(owner):
            yield name, _Variable(functools.partial(vars(owner).get, name, _ABSENT), _class_setter(owner, name))
    else:
        yield from ((name, _in_dict(attributes_of(owner), name)) for name in _namespace(owner))
        kind: type = type(owner)
        for name, slot in slots_of(kind).items():
            variable = _in_slot(slot, owner)
            if name in PYDANTIC_DICTS or not name.startswith("__pydantic"):
                yield name, variable


def _variables_of_function(function: types.FunctionType) -> Iterable[tuple[str, _Variable]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, _in_slot(vars(types.CellType)["cell_contents"], cell)
    if is_user_code(function.__module__):
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            yield name, _in_slot(vars(types.FunctionType)[name], function)
        for namespace in namespaces_of(function):
            yield from ((name, _in_dict(namespace, name)) for name in names_in(function.__code__) if name[:2] != "__")


def _namespace(owner: Any) -> list[str]:
    if issubclass(type(owner), type):
        return [name for name in vars(owner) if not name.startswith(("__", "_abc_"))]
    return [name for name in attributes_of(owner) if not str(name).startswith("_datafetch")]


def _remove_new_attributes(owner: Any, names: set[str]) -> None:
    for name, variable in list(_variables(owner)) if set(_namespace(owner)) - names else ():
        if name not in names and name in _namespace(owner):
            variable.restore(_ABSENT)


def _in_dict(namespace: dict[str, Any], name: str) -> _Variable:
    return _Variable(
        lambda: namespace.get(name, _ABSENT),
        lambda value: namespace.pop(name) if value is _ABSENT else operator.setitem(namespace, name, value),
    )


def _in_slot(slot: Any, holder: object) -> _Variable:
    def get() -> Any:
        with suppress(AttributeError, ValueError):  # an empty slot or cell
            return slot.__get__(holder)
        return _ABSENT

    return _Variable(get, lambda value: slot.__delete__(holder) if value is _ABSENT else slot.__set__(holder, value))


def _class_setter(cls: type, name: str) -> Callable[[Any], object]:
    return lambda value: delattr(cls, name) if value is _ABSENT else setattr(cls, name, value)


def _is_ours(value: object) -> bool:
    return str(type(value).__module__).partition(".")[0] == "datafetch"


def _only_appended_to(functions: Iterable[types.FunctionType]) -> set[str]:
    """The names that these functions append to and never read. Such a list is the user's log, and not state."""
    appended: set[str] = set()
    read: set[str] = set()
    codes = list({function.__code__ for function in functions if is_user_code(function.__module__)})
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        for this, following in itertools.pairwise(dis.get_instructions(code)):
            if this.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF"):
                is_append = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval == "append"
                (appended if is_append else read).add(this.argval)
    return appended - read


def _are_same(items: Iterable[Any], others: list[Any]) -> bool:
    return all(item is other for item, other in itertools.zip_longest(items, others, fillvalue=_ABSENT))


def _restore_items(base: Any, container: Any, items: list[Any]) -> None:
    if not _are_same(base.__iter__(container), items):
        base.clear(container)
        (base.update if base is set else base.extend)(container, items)


def _restore_dict(base: Any, container: Any, keys: list[Any], values: list[Any]) -> None:
    if _are_same(base.keys(container), keys) and _are_same(base.values(container), values):
        return
    # A module that registered a class or function here as it was imported will not do so again.
    registered = [(key, value) for key, value in base.items(container) if issubclass(type(value), _CODE)]
    base.clear(container)
    for key, value in zip(keys, values, strict=True):
        base.__setitem__(container, key, value)
    for key, value in registered:
        base.setdefault(container, key, value)


def _is_dense(tensor: Any) -> bool:
    is_strided = str(tensor.layout) == "torch.strided" and not (tensor.is_nested or tensor.is_meta)
    return is_strided and not type(tensor).__name__.startswith("Uninitialized")


def _restore_array(array: np.ndarray, copy: np.ndarray) -> None:
    if array.tobytes() != copy.tobytes():
        array[...] = copy


def _restore_tensor(tensor: Any, copy: Any) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (copy.shape, copy.dtype, copy.device):
        tensor.data = copy
    elif not (tensor.equal(copy) or ((tensor == copy) | (tensor.isnan() & copy.isnan())).all()):
        tensor.data.copy_(copy)


def _array_mark(array: Any) -> int:
    """A number that changes when a tensor is written to, or when most of an array is."""
    has_version = is_tensor(array) and not array.is_inference()
    return int(array._version) if has_version else strided_fingerprint(array)


def _require_unchanged(array: Any, mark: int) -> None:
    if _array_mark(array) != mark:
        raise ValueError("it was changed in place, and weights and large arrays are not copied.")


def _position(iterator: Any) -> object:
    """What changes as an iterator advances, or `None` where nothing shows it."""
    if type(iterator) is itertools.count:
        return repr(iterator)
    if type(iterator) is types.GeneratorType:
        state = inspect.getgeneratorstate(iterator)
        return state if state in (inspect.GEN_CREATED, inspect.GEN_CLOSED) else None
    return operator.length_hint(iterator) if hasattr(type(iterator), "__length_hint__") else None
