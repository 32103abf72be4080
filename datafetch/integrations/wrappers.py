"""Other libraries' wrappers around a loader."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

# By the name of a wrapper's class, the attribute in which it keeps the loader that does the work.
_LOADER_WRAPPERS = {"_FabricDataLoader": "_dataloader", "DataLoaderAdapter": "base_dataloader"}


def inner_attribute(loader: object) -> str | None:
    """The attribute that holds the loader inside a wrapper. `None` if this is no wrapper."""
    return next(
        (_LOADER_WRAPPERS[cls.__name__] for cls in type(loader).__mro__ if cls.__name__ in _LOADER_WRAPPERS), None
    )


def torch_loader(loader: Any) -> Any:
    """The `DataLoader` itself, through any wrappers. `None` if there is none."""
    while attribute := inner_attribute(loader):
        loader = vars(loader)[attribute]
    return loader if issubclass(type(loader), DataLoader) else None
