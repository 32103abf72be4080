"""Instrument a datamodule's loaders and transfer hooks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

from datafetch.integrations.instrumented import reporting_class
from datafetch.integrations.iterables.contents import is_iterable_of_batches
from datafetch.integrations.iterables.instrument import instrument_iterable
from datafetch.integrations.lightning.transfer import AFTER, BEFORE, MOVE, Transfers, is_default
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.iterator import instrumentation_of
from datafetch.integrations.torch.loader import instrument_loader
from datafetch.integrations.wrappers import torch_loader
from datafetch.ops.subclass import base_of, twin_of
from datafetch.pickling import stored
from datafetch.records.stages import SPLITS
from datafetch.session.observers import Observers

_LOADER_HOOKS = {f"{split}_dataloader": split for split in SPLITS}
_HOOKS = frozenset((*_LOADER_HOOKS, BEFORE, MOVE, AFTER, "prepare_data", "setup", "teardown"))


@stored
class DataModuleInstrumentation:
    """Stands for the hooks of a datamodule, and instruments the loaders that they return."""

    def __init__(self, sink: Observers, stand_in_trainer: Any = None) -> None:
        self.sink, self.stand_in_trainer = sink, stand_in_trainer
        self.transfers = Transfers(sink)
        self._loaders: dict[tuple[str, int], LoaderInstrumentation] = {}
        self._transferring = False

    def __reduce__(self) -> Any:
        return DataModuleInstrumentation, (self.sink,)

    def hook(self, datamodule: Any, name: str, own: Any) -> Any:
        """The function to call in the place of the datamodule's `own` hook of this name."""
        if (name in _LOADER_HOOKS or name == "prepare_data") and is_default(own):
            return own

        def instrumented(*args: Any, **kwargs: Any) -> Any:
            if name in (BEFORE, MOVE, AFTER):
                return self._transfer(datamodule, name, own, args, kwargs)
            self._prepare(datamodule)
            if name == "teardown":
                self.transfers.end()
                return own(*args, **kwargs)
            with self.sink.phase("loader_init" if name in _LOADER_HOOKS else name, datamodule):
                result = own(*args, **kwargs)
            return self.instrument_loaders(result, _LOADER_HOOKS[name]) if name in _LOADER_HOOKS else result

        return instrumented

    def _transfer(self, datamodule: Any, name: str, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A hook that calls another one, or a model's that calls the datamodule's, gets the plain hook.
        trainer = getattr(datamodule, "trainer", None)
        if self._transferring or not args or trainer is None:
            return own(*args, **kwargs)
        model, declare = trainer.lightning_module, getattr(datamodule, "_device_stages", None)
        owner, hook = (model, getattr(model, name)) if is_default(own) and model is not None else (datamodule, own)
        self._transferring = True
        try:
            return self.transfers.run(trainer, name, owner, hook, declare, *args, **kwargs)
        finally:
            self._transferring = False

    def _prepare(self, datamodule: Any) -> None:
        self.transfers.own_before = not is_default(own_hook(datamodule, BEFORE))
        # All three hooks come through us and we call the model's, so Lightning must not warn that they are ignored.
        trainer = getattr(datamodule, "trainer", None)
        selector = getattr(getattr(trainer, "_data_connector", None), "_datahook_selector", None)
        if getattr(selector, "datamodule", None) is datamodule:
            vars(selector)["model"] = None

    def instrument_loaders(self, loaders: Any, split: str) -> Any:
        """Instrument what a split's hook returned: a loader, a collection of them or a `CombinedLoader`."""
        nested = uncombined(loaders)
        combined = nested is not loaders
        paths = [path for path, _ in each_loader(nested)]
        together = loaders._mode != "sequential" if combined else split == "train"
        self.transfers.paths.pop(split, None)
        if together and paths and paths != [()]:
            self.transfers.paths[split] = paths
        numbers = iter(range(len(paths)))
        instrumented = map_loaders(nested, lambda loader: self._instrument_one(loader, split, next(numbers)))
        if not combined:
            return instrumented
        loaders = copy.copy(loaders)
        loaders.flattened = [loader for _, loader in each_loader(instrumented)]
        return loaders

    def _instrument_one(self, loader: Any, split: str, number: int) -> Any:
        known, inner = self._loaders.get((split, number)), torch_loader(loader)
        # Whoever already listens to this loader keeps doing so.
        earlier = instrumentation_of(loader if inner is None else inner)
        sink = self.sink if earlier is None or earlier.sink is self.sink else self.sink.merged(earlier.sink)
        if known is None or known.sink is not sink:
            epochs = known.epochs if known else 0
            known = self._loaders[split, number] = LoaderInstrumentation(sink, split, number, self.transfers)
            known.stand_in_trainer, known.epochs = self.stand_in_trainer, epochs
        if inner is None:
            return instrument_iterable(loader, known)
        return instrument_loader(loader, known, detached=self.stand_in_trainer is not None)


def uncombined(loaders: Any) -> Any:
    """The loaders inside a `CombinedLoader`, or else `loaders` itself."""
    return loaders.iterables if type(loaders).__name__ == "CombinedLoader" else loaders


def each_loader(nested: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The loaders in a list or dict of them, in the order in which Lightning numbers them."""
    if not _is_collection(nested):
        yield path, nested
        return
    for key, item in nested.items() if isinstance(nested, dict) else enumerate(nested):
        yield from each_loader(item, (*path, key))


def map_loaders(nested: Any, change: Callable[[Any], Any]) -> Any:
    if not _is_collection(nested):
        return change(nested)
    if isinstance(nested, dict):
        changed = copy.copy(nested)
        changed.update({key: map_loaders(item, change) for key, item in nested.items()})
        return changed
    items = [map_loaders(item, change) for item in nested]
    return type(nested)(*items) if hasattr(nested, "_fields") else type(nested)(items)


def _is_collection(nested: Any) -> bool:
    """Whether this is a list or dict of loaders. Any other list is a loader itself: a list of batches."""
    if not isinstance(nested, dict | list | tuple) or not nested:
        return False
    items = nested.values() if isinstance(nested, dict) else nested
    return any(torch_loader(item) is not None or is_iterable_of_batches(item) or _is_collection(item) for item in items)


class InstrumentedHooks:
    """Intercepts hooks by name, since they may be instance attributes or overridden by any subclass."""

    __slots__ = ()
    _datafetch_instrumentation: DataModuleInstrumentation | None

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        instrumentation = getattr(self, "_datafetch_instrumentation", None) if name in _HOOKS else None
        return found if instrumentation is None else instrumentation.hook(self, name, found)


def own_hook(datamodule: Any, name: str) -> Any:
    """A datamodule's hook as the user wrote it, past any instrumentation."""
    return object.__getattribute__(datamodule, name)


def instrument_datamodule(datamodule: Any, instrumentation: DataModuleInstrumentation) -> Any:
    base = base_of(type(datamodule))
    return twin_of(datamodule, _instrumented_class(base, instrumentation))


@stored
def _instrumented_class(base: Any, instrumentation: DataModuleInstrumentation) -> Any:
    # A property wins over an attribute of this name in the `__dict__`, which the twin shares with the original.
    # Its setter does nothing, and is there for the new instance that `load_from_checkpoint` makes.
    members = {"_datafetch_instrumentation": property(lambda self: instrumentation, lambda self, value: None)}
    before = () if issubclass(base, InstrumentedHooks) else (InstrumentedHooks,)
    return reporting_class(base, instrumentation, _instrumented_class, members, before=before)
