"""Wrap a `DataLoader` in a subclass of its own class, which survives Lightning's rebuilding of it."""

from __future__ import annotations

import copy
import functools
import sys
from typing import Any

from torch.utils.data import DataLoader

from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.iterator import Yielded, instrumentation_of, instrumented_iterator, is_instrumented
from datafetch.ops.subclass import lookalike, reduced_as, same, twin_namespace, twin_of
from datafetch.recording.request import starting_workers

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


def instrument_loader(loader: Any, instrumentation: LoaderInstrumentation, *, apart: bool = False) -> Any:
    """A tapped loader over the same attributes or, if `apart`, over a copy of them with no workers running."""
    if (name := _inner_name(loader)) or _is_web_loader(loader):
        outer, instrumentation.ahead = object.__new__(type(loader)), int(name == "base_dataloader")
        inner = instrument_loader(vars(loader)[name] if name else loader.pipeline[0], instrumentation, apart=apart)
        vars(outer).update(vars(loader), data_fetcher=inner.data_fetcher)
        vars(outer).update({name: inner} if name else {"pipeline": [inner, *loader.pipeline[1:]]})
        return outer
    base = vars(type(loader)).get("_datafetch_base", type(loader))
    instrumented = twin_of(loader, instrumented_class(base, instrumentation))
    if apart:
        object.__setattr__(instrumented, "__dict__", {**vars(loader), "_iterator": None})
        if "_initial_iter_for_state_dict" in vars(instrumented):
            vars(instrumented).update(
                _initial_iter_for_state_dict=False, next_iter_state=copy.deepcopy(loader.next_iter_state)
            )
    return instrumented


def instrumented_class(base: Any, instrumentation: LoaderInstrumentation) -> type:
    if base not in instrumentation.classes:
        instrumentation.classes[base] = _make_class(base, instrumentation)
    return instrumentation.classes[base]


def _make_class(base: Any, instrumentation: LoaderInstrumentation) -> type:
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
        return instrumented_iterator(self, instrumentation, super(below, self)._get_iterator)

    def __iter__(self: Any) -> Any:
        opened = instrumentation.opened
        iterator = super(cls, self).__iter__()
        return iterator if is_instrumented(iterator) else Yielded(iterator, self, instrumentation, opened)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        rebuild = (same, base) if starting_workers.get() else (instrumented_class, base, instrumentation)
        return reduced_as(super(cls, self).__reduce_ex__(protocol), cls, *rebuild)

    namespace = {
        "__iter__": __iter__,
        "__reduce_ex__": __reduce_ex__,
        "_datafetch_instrumentation": instrumentation,
        "_datafetch_base": base,
        "_is_accelerate_prepared": _AccelerateProbe(),
        "data_fetcher": property(lambda self: instrumentation.sink._fetcher),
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
        prepared, instrumentation = prepare(dataloader, *args, **kwargs), instrumentation_of(dataloader)
        if instrumentation and (name := _inner_name(prepared)):
            vars(prepared)[name], instrumentation.ahead = instrument_loader(vars(prepared)[name], instrumentation), 1
        return prepared

    vars(follow)["_datafetch_follows"] = True
    return follow
