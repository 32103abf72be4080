"""Other libraries' wrappers around a loader or a model."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.utils.data import DataLoader


class LoaderWrapper(NamedTuple):
    """Where a wrapper keeps the loader that does the work."""

    attribute: str

    def inner(self, wrapper: Any) -> Any:
        return vars(wrapper)[self.attribute]

    def replace_inner(self, wrapper: Any, loader: Any) -> None:
        vars(wrapper)[self.attribute] = loader


_LOADER_WRAPPERS = {
    "_FabricDataLoader": LoaderWrapper("_dataloader"),
    "DataLoaderAdapter": LoaderWrapper("base_dataloader"),
}
_MODEL_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "_FabricModule": "module",
    "OptimizedModule": "_orig_mod",
}


def wrapper_of(loader: object) -> LoaderWrapper | None:
    return next(
        (_LOADER_WRAPPERS[cls.__name__] for cls in type(loader).__mro__ if cls.__name__ in _LOADER_WRAPPERS), None
    )


def torch_loader(loader: Any) -> Any:
    """The `DataLoader` itself, through any wrappers. `None` if there is none."""
    while wrapper := wrapper_of(loader):
        loader = wrapper.inner(loader)
    return loader if issubclass(type(loader), DataLoader) else None


def plain_model(model: Any) -> Any:
    """The user's own module, behind DDP, Fabric and `torch.compile`."""
    while attribute := _MODEL_WRAPPERS.get(type(model).__name__):
        model = getattr(model, attribute)
    return model
