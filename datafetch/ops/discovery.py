"""Find the ops that datasets, collate functions and hooks hold."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from datafetch.ops import libraries
from datafetch.ops.datasets import inner_datasets
from datafetch.ops.graph import OpGraph, OpNode
from datafetch.ops.interception import Proxy, SlotSwap, class_swap
from datafetch.ops.marking import mark_of
from datafetch.records.entry import OpInfo
from datafetch.values.reach import attributes_of, class_state, names_in, referenced

# A dataset's `loader` or `reader` produces the sample: it is part of load_sample, not its first op.
_LOADS = re.compile(r"(^|_)(load(er)?|read(er)?|open(er)?|imread|is_valid|logger|log|print)(_|$)", re.IGNORECASE)
_MOST_DEPTH = 12
_MOST_OPS_IN_A_LIST = 256
# A module with more parts than this is a network.
_MOST_MODULES = 64


class Finder:
    """Adds to a plan what one stage holds."""

    def __init__(self, graph: OpGraph, section: str) -> None:
        self.graph, self.section = graph, section
        self._owner: int | None = None
        self._above: list[int] = []

    def in_dataset(self, dataset: Any, place: str = "") -> None:
        if id(dataset) in self._above or len(self._above) > _MOST_DEPTH:
            return
        self._above.append(id(dataset))
        self._owner = id(dataset)
        self._in_object(dataset, place, None, of_dataset=True)
        inner = inner_datasets(dataset)
        # Parts that are transformed alike share their rows in the table.
        kinds = [_signature(part) for _, part in inner] if len(inner) > 1 else [""]
        for (name, part), kind in zip(inner, kinds, strict=False):
            alone = len(set(kinds)) == 1 and (isinstance(dataset, Subset | ConcatDataset) or not _holds_ops(dataset))
            self.in_dataset(part, place if alone else _join(place, inner[kinds.index(kind)][0] or name))
        self._above.pop()

    def in_stage(self, holder: dict[str, Any], key: str) -> None:
        """A callable that a pipeline declares as a stage's op."""
        if holder[key] is not None:
            self._slot(holder, key, self.section, None)

    def inside(self, function: Any, place: str = "") -> None:
        """What a callable holds, where the callable is the stage itself."""
        if libraries.is_chain(function):
            self._op(function, place, None, replaceable=False)
        else:
            self._in_callable(function, place, None)

    def in_owner(self, owner: object) -> None:
        """What a datamodule or a model holds, for its hooks to call."""
        self._in_object(owner, "", None)

    def _in_callable(self, op: Any, place: str, node: OpNode | None) -> None:
        if isinstance(op, functools.partial):
            held = [*op.args, *op.keywords.values()]
            self._by_reference(((str(at), item) for at, item in enumerate(held)), place, node)
            self._in_callable(op.func, place, node)
        elif inspect.ismethod(op):
            named = names_in(op.__func__.__code__) if inspect.isfunction(op.__func__) else ()
            held_by_name = {**attributes_of(op.__self__), **attributes_of(op.__self__).get("_modules", {})}
            self._by_reference(((name, held_by_name[name]) for name in named if name in held_by_name), place, node)
            self._in_callable(op.__func__, place, node)
        elif inspect.isfunction(op):
            self._by_reference(
                referenced(inspect.unwrap(op)) if inspect.isfunction(inspect.unwrap(op)) else iter(()), place, node
            )
        elif not isinstance(op, type):
            self._in_object(op, place, node)

    def _in_object(self, obj: Any, place: str, node: OpNode | None, *, of_dataset: bool = False) -> None:
        attributes, known = attributes_of(obj), libraries.child_attributes(obj)
        if isinstance(obj, nn.Module) and (known is None or isinstance(obj, nn.Sequential)):
            self._in_module(obj, place, node)
        names = [
            name for name in attributes if name != "_modules" and not name.startswith("__") and "hooks" not in name
        ]
        if known is not None and not (of_dataset and libraries.family_of(type(obj))):
            names = [name for name in names if name in known]
        if of_dataset:
            self.graph.watch(
                lambda: [item for item in attributes.values() if callable(item) and type(item) is not Proxy]
            )
        for name in names:
            item = attributes[name]
            is_a_class = isinstance(item, type) and "transform" not in name
            if is_a_class or (of_dataset and _LOADS.search(name) and not libraries.is_chain(item)):
                continue
            # torchvision's pair of transforms holds the dataset's own two under their own names.
            is_pair = type(item).__name__ == "StandardTransform"
            is_the_list = node is not None and name == "transforms" and isinstance(item, list | tuple)
            self._slot(attributes, name, place if is_pair or is_the_list else _join(place, name.lstrip("_")), node)
        if known is None:
            for cls in type(obj).__mro__[:-1]:
                if libraries.is_users(cls):
                    self._by_reference(class_state(cls), place, node)

    def _in_module(self, module: Any, place: str, node: OpNode | None) -> None:
        numbered = isinstance(module, nn.Sequential | nn.ModuleList)
        self.graph.watch(lambda: list(module._modules.values()))
        for at, (name, child) in enumerate(module._modules.items()):
            where = _join(place, at if numbered else name)
            if child is None or _is_network(child):
                continue
            # kornia enters its nested containers by other methods, and tests their exact types.
            kornia = libraries.family_of(type(module)) == libraries.family_of(type(child)) == "kornia"
            if isinstance(child, nn.ModuleList | nn.ModuleDict) or (kornia and isinstance(child, nn.Sequential)):
                self._in_module(child, where, node)
            else:
                self._op(child, where, node, replaceable=False)

    def _by_reference(self, named: Iterator[tuple[str, Any]], place: str, node: OpNode | None) -> None:
        """Op objects that code reaches as globals, class attributes or closure variables."""
        for name, item in named:
            if _is_op(item) and not inspect.isroutine(item) and not isinstance(item, type) and not _LOADS.search(name):
                if _is_network(item):
                    self.graph.networks.append(item)
                elif libraries.looks_like_op(item):
                    self._op(item, _join(place, name), node, replaceable=False)

    def _slot(self, holder: Any, key: Any, place: str, parent: OpNode | None) -> None:
        replacement = self._held(holder[key], place, parent)
        if replacement is not None:
            self.graph.swaps.setdefault((id(holder), key), SlotSwap(holder, key, replacement))

    def _held(self, item: Any, place: str, parent: OpNode | None) -> Any:
        """Take note of the ops in `item`, and give what must replace it for them to be seen, if anything."""
        if _is_op(item):
            return self._op(item, place, parent, replaceable=True)
        if type(item) not in (list, tuple, dict) or not _may_hold_ops(item) or id(item) in self._above:
            return None
        self._above.append(id(item))
        try:
            if isinstance(item, tuple):
                parts = [self._held(part, _join(place, at), parent) for at, part in enumerate(item)]
                if any(part is not None for part in parts):
                    return tuple(old if new is None else new for old, new in zip(item, parts, strict=True))
                return None
            self.graph.watch(lambda: list(item.values() if isinstance(item, dict) else item))
            for key in list(item) if isinstance(item, dict) else range(len(item)):
                self._slot(item, key, _join(place, key), parent)
            return None
        finally:
            self._above.pop()

    def _op(self, op: Any, place: str, parent: OpNode | None, *, replaceable: bool) -> Proxy | None:
        op = op.__wrapped__ if type(op) is Proxy else op
        if id(op) in self._above or len(self._above) > _MOST_DEPTH or libraries.is_decoder(op):
            return None
        marked = mark_of(op) is not None
        swap = None if marked else class_swap(op)
        if not (swap or marked or replaceable):
            return None
        target = op.__func__ if marked and inspect.ismethod(op) else op
        if parent is not None:
            parent.is_container = True
        # torchvision's datasets hold their transform twice, under one name.
        known = {(node.info.place, node.section, node.owner) for node in self.graph.nodes.get(id(target), ())}
        if (place or self.section, self.section, self._owner) not in known:
            raw = libraries.raw_settings(op)
            info = OpInfo(libraries.name_of(op), place or self.section, libraries.settings_of(raw))
            node = OpNode(target, info, parent, self.section, self._owner)
            node.raw = raw or None
            node.recorded, node.trusted = not libraries.is_chain(op), libraries.is_trusted_chain(op)
            self.graph.add(node)
            self._above.append(id(op))
            self._in_callable(op, place, node)
            self._above.pop()
        if swap:
            self.graph.swaps.setdefault(id(op), swap)
        return None if swap or marked else Proxy(op)


def _is_op(item: object) -> bool:
    return callable(item) and not isinstance(item, Dataset | DataLoader) and type(item).__name__ != "Trainer"


def _is_network(item: object) -> bool:
    is_large = isinstance(item, nn.Module) and len(list(islice(item.modules(), _MOST_MODULES + 1))) > _MOST_MODULES
    return is_large and libraries.family_of(type(item)) != "kornia"


def _holds_ops(dataset: object) -> bool:
    return any(_is_op(item) for name, item in attributes_of(dataset).items() if not _LOADS.search(name))


def _may_hold_ops(items: Any, depth: int = 2) -> bool:
    """An op, or pairs such as (op, probability). Looks no further into a list of data than it must."""
    if len(items) > _MOST_OPS_IN_A_LIST:
        return False
    for item in items.values() if isinstance(items, dict) else items:
        if _is_op(item) or (depth > 1 and type(item) in (list, tuple, dict) and _may_hold_ops(item, depth - 1)):
            return True
    return False


def _signature(dataset: object) -> str:
    graph = OpGraph()
    Finder(graph, "").in_dataset(dataset)
    return repr([node.info for nodes in graph.nodes.values() for node in nodes])


def _join(place: str, key: object) -> str:
    key = getattr(key, "value", key)
    name = str(key) if isinstance(key, str | int) else type(key).__name__
    return f"{place}.{name}" if place else name
