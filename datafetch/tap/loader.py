"""Wrap a `DataLoader` in a subclass of its own class, which survives Lightning's rebuilding of it."""

from __future__ import annotations

import copy
import functools
import sys
from typing import Any

from torch.utils.data import DataLoader

from datafetch.tap.iterator import Yielded, is_tapped, tap_of, tapped_iterator
from datafetch.tap.order import starting_workers
from datafetch.tap.passes import LoaderTap
from datafetch.tap.subclass import lookalike, reduced_as, same, twin_namespace, twin_of

# Where Fabric's and Accelerate's wrappers keep the loader that does the work.
_INNER = {"_FabricDataLoader": "_dataloader", "DataLoaderAdapter": "base_dataloader"}


def _inner_name(loader: object) -> str | None:
    return next((_INNER[cls.__name__] for cls in type(loader).__mro__ if cls.__name__ in _INNER), None)


def _is_web_loader(loader: Any) -> bool:
    return type(loader).__name__ == "WebLoader" and isinstance(loader.pipeline[0], DataLoader)


def torch_loader(loader: Any) -> Any:
    """The `DataLoader` itself, through other libraries' wrappers. `None` if there is none."""
    if name := _inner_name(loader):
        return torch_loader(vars(loader)[name])
    if _is_web_loader(loader):
        return loader.pipeline[0]
    return loader if issubclass(type(loader), DataLoader) else None


def tap_loader(loader: Any, tap: LoaderTap, *, apart: bool = False) -> Any:
    """A tapped loader over the same attributes or, if `apart`, over a copy of them with no workers running."""
    if (name := _inner_name(loader)) or _is_web_loader(loader):
        outer, tap.ahead = object.__new__(type(loader)), int(name == "base_dataloader")
        inner = tap_loader(vars(loader)[name] if name else loader.pipeline[0], tap, apart=apart)
        vars(outer).update(vars(loader), data_fetcher=inner.data_fetcher)
        vars(outer).update({name: inner} if name else {"pipeline": [inner, *loader.pipeline[1:]]})
        return outer
    base = vars(type(loader)).get("_datafetch_base", type(loader))
    tapped = twin_of(loader, tapped_class(base, tap))
    if apart:
        object.__setattr__(tapped, "__dict__", {**vars(loader), "_iterator": None})
        if "_initial_iter_for_state_dict" in vars(tapped):
            vars(tapped).update(
                _initial_iter_for_state_dict=False, next_iter_state=copy.deepcopy(loader.next_iter_state)
            )
    return tapped


def tapped_class(base: Any, tap: LoaderTap) -> type:
    if base not in tap.classes:
        tap.classes[base] = _make_class(base, tap)
    return tap.classes[base]


def _make_class(base: Any, tap: LoaderTap) -> type:
    # Ours goes right above the library's `_get_iterator`, so that a subclass's own never sees an envelope.
    maker = next(
        (
            one
            for one in base.__mro__
            if "_get_iterator" in vars(one) and one.__module__.startswith(("torch.", "torchdata."))
        ),
        DataLoader,
    )

    def _get_iterator(self: Any) -> Any:
        return tapped_iterator(self, tap, super(below, self)._get_iterator)

    def __iter__(self: Any) -> Any:
        opened = tap.opened
        iterator = super(cls, self).__iter__()
        return iterator if is_tapped(iterator) else Yielded(iterator, self, tap, opened)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        rebuild = (same, base) if starting_workers.get() else (tapped_class, base, tap)
        return reduced_as(super(cls, self).__reduce_ex__(protocol), cls, *rebuild)

    namespace = {
        "__iter__": __iter__,
        "__reduce_ex__": __reduce_ex__,
        "_datafetch_tap": tap,
        "_datafetch_base": base,
        "_is_accelerate_prepared": _AccelerateProbe(),
        "data_fetcher": property(lambda self: tap.sink._fetcher),
    }
    below: Any = lookalike(maker, {"_get_iterator": _get_iterator})
    cls: Any = lookalike(base, namespace | twin_namespace(base), after=(below,))
    made: type = cls
    return made


class _AccelerateProbe:
    """Accelerate asks for this attribute just before it builds a plain loader from ours."""

    def __get__(self, loader: object, cls: type) -> bool:
        module: Any = sys.modules.get("accelerate.accelerator")
        if loader is not None and module and not hasattr(module.prepare_data_loader, "_datafetch_follows"):
            module.prepare_data_loader = _following(module.prepare_data_loader)
        raise AttributeError("_is_accelerate_prepared")


def _following(prepare: Any) -> Any:
    @functools.wraps(prepare)
    def follow(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared, tap = prepare(dataloader, *args, **kwargs), tap_of(dataloader)
        if tap and (name := _inner_name(prepared)):
            vars(prepared)[name], tap.ahead = tap_loader(vars(prepared)[name], tap), 1
        return prepared

    vars(follow)["_datafetch_follows"] = True
    return follow
