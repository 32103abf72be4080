"""Find the ops that datasets, collate functions and hooks hold."""

from __future__ import annotations

import functools
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from datafetch.ops.choices import reporting_choice
from datafetch.ops.class_swap import concat_swap, naming_swap, op_swap
from datafetch.ops.datasets import inner_datasets, is_dataset, is_large_concat
from datafetch.ops.description import is_chain, name_of
from datafetch.ops.graph import OpGraph, OpNode
from datafetch.ops.holders import holders_of
from datafetch.ops.identity_tests import compared_by, compared_in
from datafetch.ops.libraries import UNKNOWN, conventions_of, library_of
from datafetch.ops.libraries.torch import is_bookkeeping, is_compiled, submodules_of
from datafetch.ops.marking import mark_of
from datafetch.ops.proxy import ItemSwap, Proxy, can_proxy, unproxied
from datafetch.ops.subclass import base_of
from datafetch.values.fields.roles import words_of
from datafetch.values.packages import is_from, package_of
from datafetch.values.reach import attributes_of, class_state, names_in, referenced

# A callable under such a name produces the sample or reports on it: it is part of load_sample, not its first op.
_LOADING_WORDS = {"load", "loader", "read", "reader", "open", "opener", "imread", "logger", "log", "print"}
# So is one that finds the sample, or waits for it.
_LOADING_WORDS |= {"filename", "shuffler", "barrier"}
# An installed library's callable is an op if its class, a base class or their modules have one of these in the name.
_OP_WORDS = {
    "transform",
    "transforms",
    "augment",
    "augmentation",
    "augmentations",
    "augmenters",
    "processor",
    "extractor",
}
_FRAMEWORKS = ("lightning", "pytorch_lightning", "lightning_fabric", "typing", "abc")
# Type hints and the tables that dispatch on them are callable, and are compared by identity.
_TYPE_MACHINERY = ("typing", "plum")
_CONTAINERS = (list, tuple, dict, OrderedDict, defaultdict)
_MOST_DEPTH = 12
# A list that is longer than this is taken for data, unless it begins with an op.
_LONGEST_MIXED_LIST = 256
# More callables than this in one list are lazy samples rather than ops.
_FAILS_ON_OBSERVED_OPS = torch.__version__ < "2.7"
_MOST_OPS_IN_A_LIST = 4096
# A module with more parts than this is a network.
_MOST_MODULES = 64


class OpFinder:
    """Adds the ops of one stage to a graph, with the swaps that intercept them.

    An op's place is the path of attributes and positions that leads to it, such as `transform.2`.
    """

    def __init__(self, graph: OpGraph, stage: str) -> None:
        self._graph, self._stage = graph, stage
        self._dataset: int | None = None
        self._ancestors: list[int] = []
        self._compared: set[int] = set()  # the ids of what the code around the ops tests with `is`
        self._names_in_order = False  # whether the dataset's loading callables may name its samples
        self._machinery: str | None = None  # the package of the installed iterable that is being searched

    def in_dataset(self, dataset: Any, place: str = "") -> None:
        """Find the ops of a dataset, and of the datasets that it wraps."""
        if self._is_too_deep(dataset):
            return
        with self._inside(dataset):
            self._dataset = id(dataset)
            self._names_in_order = not self._graph.datasets and library_of(type(dataset)).names_in_order(dataset)
            self._graph.datasets.append(dataset)
            self._in_object(dataset, place, None, is_dataset=True)
            if is_large_concat(dataset):
                self._graph.swaps[id(dataset)] = concat_swap(dataset)
                self._graph.part_finders[id(dataset)] = functools.partial(_graph_of, place=place, stage=self._stage)
                return
            for part, part_place in _placed_parts(dataset, place):
                self.in_dataset(part, part_place)

    def in_stage(self, holder: dict[str, Any], key: str) -> None:
        """Find the callable that a pipeline declares as a stage's op, and the ops inside it."""
        if holder[key] is not None:
            self._in_item(holder, key, self._stage, None, classes_are_ops=True)

    def inside(self, function: Any, place: str = "") -> None:
        """Find the ops that a callable holds, where the callable is the stage itself and so no op."""
        self._graph.other_callables.append(function)
        if is_chain(function):
            self._add(function, place, None, is_replaceable=False)
        else:
            self._in_callable(function, place, None)

    def in_owner(self, owner: object) -> None:
        """Find the ops that a datamodule or a model holds for its hooks to call."""
        self._in_object(owner, "", None)

    def in_parts(self, parts: dict[str, Any]) -> None:
        """Find the ops that an iterable of batches holds, and the iterables inside it. `parts` has them by place."""
        for place, part in parts.items():
            cls = base_of(type(part))
            self._machinery = package_of(cls)
            for holder in holders_of(part):
                for name, item in list(holder.items()):
                    if isinstance(name, str) and not name.startswith("__") and not _is_machinery(item, self._machinery):
                        self._in_item(holder, name, _join(place, name.lstrip("_")), None, classes_are_ops=False)
            self._in_references(class_state(cls) if not self._machinery else (), place, None)

    def _is_too_deep(self, obj: object) -> bool:
        return id(obj) in self._ancestors or len(self._ancestors) > _MOST_DEPTH

    @contextmanager
    def _inside(self, obj: object) -> Iterator[None]:
        self._ancestors.append(id(obj))
        yield
        self._ancestors.pop()

    def _in_callable(self, op: Any, place: str, parent: OpNode | None) -> None:
        if isinstance(op, functools.partial):
            arguments = [*op.args, *op.keywords.values()]
            self._in_references(((str(at), item) for at, item in enumerate(arguments)), place, parent)
            self._in_callable(op.func, place, parent)
        elif inspect.ismethod(op):
            names = names_in(op.__func__.__code__) if inspect.isfunction(op.__func__) else ()
            held = {**attributes_of(op.__self__), **submodules_of(op.__self__)}
            self._in_references(((name, held[name]) for name in names if name in held), place, parent)
            self._in_callable(op.__func__, place, parent)
        elif inspect.isfunction(op):
            if inspect.isfunction(undecorated := inspect.unwrap(op)):
                self._compared |= compared_in(undecorated)
                self._in_references(referenced(undecorated), place, parent)
        elif not isinstance(op, type):
            self._in_object(op, place, parent)

    def _in_object(self, obj: Any, place: str, parent: OpNode | None, *, is_dataset: bool = False) -> None:
        library = library_of(type(obj))
        self._compared |= compared_by(base_of(type(obj)))
        if isinstance(obj, nn.Module) and (library is UNKNOWN or isinstance(obj, nn.Sequential)):
            self._in_module(obj, place, parent)
        # A vision library's datasets hold ops under many names, and its ops under few.
        has_any_name = library is UNKNOWN or (is_dataset and library.covers_subclasses)
        for holder in holders_of(obj):
            if is_dataset:
                self._graph.watch(functools.partial(_callables_in, holder))
            for name, item in list(holder.items()):
                is_skipped = (
                    not isinstance(name, str) or name.startswith("__") or is_bookkeeping(name) or "_cache" in name
                )
                if is_skipped:
                    continue
                if not (has_any_name or name in library.op_attributes):
                    self._graph.other_callables += _functions_in(item)
                    continue
                if is_dataset and _is_loading(name) and not is_chain(item):
                    self._graph.other_callables += [item] * callable(item)
                    continue
                # torchvision's pair of transforms holds the dataset's own two under their own names.
                is_pair = type(item).__name__ == "StandardTransform"
                is_the_list = parent is not None and name == "transforms" and isinstance(item, list | tuple)
                where = place if is_pair or is_the_list else _join(place, name.lstrip("_"))
                self._in_item(holder, name, where, parent, classes_are_ops="transform" in name)
        for cls in type(obj).__mro__[:-1] if library is UNKNOWN else ():
            if library_of(cls) is UNKNOWN and package_of(cls) not in _FRAMEWORKS:
                self._in_references(class_state(cls), place, parent)

    def _in_module(self, module: Any, place: str, parent: OpNode | None) -> None:
        children, library = submodules_of(module), conventions_of(type(module))
        self._graph.watch(lambda: list(children.values()))
        for at, (name, child) in enumerate(children.items()):
            if child is None or is_network(child):
                continue
            where = _join(place, at if isinstance(module, nn.Sequential | nn.ModuleList) else name)
            keeps_its_class = conventions_of(type(child)) is library and library.must_keep_its_class(child)
            if keeps_its_class or isinstance(child, nn.ModuleList | nn.ModuleDict):
                self._in_module(child, where, parent)
            else:
                self._add(child, where, parent, is_replaceable=False)

    def _in_references(self, named: Iterable[tuple[str, Any]], place: str, parent: OpNode | None) -> None:
        """Find the op objects among the globals, class attributes or closure variables that code names."""
        for name, item in named:
            self._notice_compiled(item)
            if _is_op(item) and not inspect.isroutine(item) and not isinstance(item, type) and not _is_loading(name):
                if is_network(item):
                    self._graph.networks.append(item)
                elif _is_likely_op(item):
                    self._add(item, _join(place, name), parent, is_replaceable=False)

    def _in_item(self, holder: Any, key: Any, place: str, parent: OpNode | None, *, classes_are_ops: bool) -> None:
        replacement = self._in_value(holder[key], place, parent, classes_are_ops)
        if replacement is not None:
            self._graph.swaps.setdefault((id(holder), key), ItemSwap(holder, key, replacement))

    def _in_value(self, value: Any, place: str, parent: OpNode | None, classes_are_ops: bool) -> Any:
        """Find the ops in `value`, and return what must replace it to intercept them, if anything."""
        if _is_op(value):
            # Most classes that an object holds are dtypes, exceptions or types to test for.
            is_op = classes_are_ops or not isinstance(value, type)
            return self._add(value, place, parent, is_replaceable=True) if is_op else None
        if (items := _list_behind(value)) is not None:
            value = items
        if type(value) not in _CONTAINERS or not _may_hold_ops(value) or id(value) in self._ancestors:
            return None
        if len(value) > _MOST_OPS_IN_A_LIST:
            self._graph.notes[f"The {len(value):,} callables in {place} are too many to be recorded as ops."] = None
            return None
        classes_are_ops |= not isinstance(value, dict) and any(
            _is_op(one) and not isinstance(one, type) for one in value
        )
        with self._inside(value):
            if isinstance(value, tuple):
                parts = [self._in_value(one, _join(place, at), parent, classes_are_ops) for at, one in enumerate(value)]
                if all(part is None for part in parts):
                    return None
                return tuple(old if new is None else new for old, new in zip(value, parts, strict=True))
            self._graph.watch(lambda: list(map(unproxied, _items_of(value))))
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self._in_item(value, key, _join(place, key), parent, classes_are_ops=classes_are_ops)
            return None

    def _add(self, op: Any, place: str, parent: OpNode | None, *, is_replaceable: bool) -> Proxy | None:
        """Add an op and those inside it. Returns a proxy if only that can intercept it."""
        op = unproxied(op)
        if library_of(type(op)).is_part_of_loading(op):
            if self._names_in_order and (naming := naming_swap(op)):
                self._graph.swaps.setdefault(id(op), naming)
            return None
        if self._is_too_deep(op):
            return None
        if not self._compared.isdisjoint((id(op), id(op.__class__))):
            self._graph.notes[f"{name_of(op)} is not recorded as an op, since your code tests for it with `is`."] = None
            return None
        self._notice_compiled(op)
        self._add_choices(op)
        is_marked = mark_of(op) is not None
        swap = None if is_marked else op_swap(op)
        if not (swap or is_marked or (is_replaceable and can_proxy(op))):
            return None
        target = op.__func__ if is_marked and inspect.ismethod(op) else op
        if parent is not None:
            parent.is_container = True
        # torchvision's datasets hold their transform twice, under one name. An iterable's parts do so under several.
        is_known = self._graph.has(target, place or self._stage, self._stage, self._dataset)
        if not (is_known or (self._machinery is not None and parent is None and self._graph.nodes_of(target))):
            node = OpNode(target, place or self._stage, parent, self._stage, self._dataset, self._graph.may_read)
            self._graph.add(node)
            with self._inside(op):
                self._in_callable(op, place, node)
        if swap and self._graph.swaps.setdefault(id(op), swap) is swap:
            self._graph.watch(lambda: [op.__class__])
        return None if swap or is_marked else Proxy(op)

    def _notice_compiled(self, function: Any) -> None:
        """torch 2.6 fails to compile a function that calls an observed op, and any op may be among those."""
        if _FAILS_ON_OBSERVED_OPS and type(function) is FunctionType and is_compiled(function):
            self._graph.is_intercepted = False
            self._graph.notes["No ops are recorded beside a function that torch 2.6 compiles."] = None

    def _add_choices(self, op: Any) -> None:
        """Intercept the function through which an op applies its choices, if that is one of its module's."""
        for name in conventions_of(type(op)).choice_functions:
            namespace = getattr(getattr(type(op), "forward", None), "__globals__", {})
            if name in namespace and package_of(namespace[name]) == conventions_of(type(op)).package:
                swap = ItemSwap(namespace, name, reporting_choice(namespace[name]))
                self._graph.swaps.setdefault((id(namespace), name), swap)


def _graph_of(dataset: Any, place: str = "", stage: str = "") -> OpGraph:
    graph = OpGraph()
    OpFinder(graph, stage).in_dataset(dataset, place)
    return graph


def _placed_parts(dataset: Any, place: str) -> Iterator[tuple[Any, str]]:
    """The datasets inside one, each with its place. Parts that are transformed alike share their rows in the table."""
    inner = inner_datasets(dataset)
    kinds = [repr([node.info for node in _graph_of(part).nodes]) if len(inner) > 1 else "" for _, part in inner]
    holds_ops = any(_is_op(item) for name, item in attributes_of(dataset).items() if not _is_loading(name))
    needs_no_name = len(set(kinds)) == 1 and (isinstance(dataset, Subset | ConcatDataset) or not holds_ops)
    names: dict[str, str] = {}
    for (name, part), kind in zip(inner, kinds, strict=True):
        yield part, place if needs_no_name else _join(place, names.setdefault(kind, name))


def _is_op(item: object) -> bool:
    if not callable(item):
        methods = conventions_of(type(item)).call_methods
        return any(hasattr(item, name) for name in methods) and not hasattr(type(item), "__iter__")
    if isinstance(item, Dataset | DataLoader) or type(item).__name__ == "Trainer":
        return False
    if package_of(item if isinstance(item, type) else type(item)) in _TYPE_MACHINERY:
        return False
    # A lock or a timer is callable because it can also decorate a function.
    return not hasattr(type(item), "__enter__")


def _is_machinery(item: Any, package: str) -> bool:
    """Whether this is one of the functions or private objects with which an installed package's iterable works."""
    item = item.func if isinstance(item, functools.partial) else unproxied(item)
    code: Any = item if inspect.isroutine(item) else type(item)
    is_private = code is item or code.__name__.startswith("_")
    return callable(item) and is_private and is_from(code, package or "builtins", "builtins")


def _is_likely_op(obj: object) -> bool:
    """A stricter test than for what a pipeline holds itself, since code names many callable globals that are no ops."""
    cls = type(obj)
    if conventions_of(cls) is not UNKNOWN or is_from(cls, "torch.nn"):
        return True
    if not _OP_WORDS.isdisjoint(
        word for base in cls.__mro__ for word in words_of(f"{base.__module__}.{base.__name__}")
    ):
        return True
    return package_of(cls) in ("", "torchaudio", "datafetch")


def _is_loading(name: object) -> bool:
    words = words_of(str(name))
    return not _LOADING_WORDS.isdisjoint(words) or words[:2] == ("is", "valid")


def is_network(item: object) -> bool:
    """Whether this is a module with too many parts to be an op."""
    is_large = isinstance(item, nn.Module) and len(list(islice(item.modules(), _MOST_MODULES + 1))) > _MOST_MODULES
    return is_large and not conventions_of(type(item)).has_large_containers


def _functions_in(detail: object) -> list[Any]:
    """The functions in one attribute of a library's op: itself, or in a dict, or in an op that does the work."""
    held = detail if type(detail) is dict else attributes_of(detail) if callable(detail) else {}
    items = [detail, *islice(held.values(), _LONGEST_MIXED_LIST)]
    return [item for item in items if type(item) in (FunctionType, MethodType, functools.partial)]


def _list_behind(value: Any) -> list[Any] | None:
    """The list in which a class such as `UserList` or fastai's `L` keeps its items."""
    if not hasattr(type(value), "__setitem__") or is_dataset(value):
        return None
    lists = [item for item in attributes_of(value).values() if type(item) is list]
    return lists[0] if len(lists) == 1 else None


def _items_of(container: Any) -> Iterable[Any]:
    items: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return items


def _callables_in(holder: Any) -> list[Any]:
    return [unproxied(item) for _, item in holder.items() if callable(item)]


def _may_hold_ops(container: Any, depth: int = 2) -> bool:
    """Whether it holds an op, or pairs such as (op, probability). It looks no further into data than it must."""
    return any(
        _is_op(item) or (depth > 1 and type(item) in _CONTAINERS and _may_hold_ops(item, depth - 1))
        for item in islice(_items_of(container), _LONGEST_MIXED_LIST if len(container) <= _LONGEST_MIXED_LIST else 1)
    )


def _join(place: str, key: object) -> str:
    key = getattr(key, "value", key)
    name = str(key) if isinstance(key, str | int) else type(key).__name__
    return f"{place}.{name}" if place else name
