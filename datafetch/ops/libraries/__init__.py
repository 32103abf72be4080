"""The transform libraries that datafetch knows. To add one, subclass `Library` in a file here and list it below."""

from __future__ import annotations

from datafetch.ops.libraries.albumentations import Albumentations
from datafetch.ops.libraries.base import Library
from datafetch.ops.libraries.datasets import Datasets
from datafetch.ops.libraries.grain import Grain
from datafetch.ops.libraries.kornia import Kornia
from datafetch.ops.libraries.monai import Monai
from datafetch.ops.libraries.timm import Timm
from datafetch.ops.libraries.torch import Torch
from datafetch.ops.libraries.torchvision import Torchvision
from datafetch.ops.libraries.webdataset import WebDataset
from datafetch.ops.subclass import per_class
from datafetch.values.packages import package_of

_KNOWN = (
    Torch("torch"),
    Torchvision("torchvision", ("transforms", "transform", "target_transform")),
    Albumentations("albumentations", ("transforms",)),
    Monai("monai", ("transforms",)),
    Kornia("kornia"),
    Timm("timm", ("transforms", "transform", "ops", "policy")),
    Grain("grain"),
    WebDataset("webdataset", ("pipeline", "args", "kw")),
    Library("torchaudio"),
    Library("transformers"),
    Library("tokenizers"),
    Datasets("datasets", ("_format_kwargs",)),
    Library("datafetch", ("transforms",)),
)
_BY_PACKAGE = {library.package: library for library in _KNOWN}
# Stands for the user's own classes, and for libraries that are not listed.
UNKNOWN = Library()


@per_class
def library_of(cls: type) -> Library:
    """The library that defines a class."""
    return _BY_PACKAGE.get(package_of(cls), UNKNOWN)


@per_class
def conventions_of(cls: type) -> Library:
    """The library whose conventions a class follows, be it the library's own class or a user's subclass."""
    return next((library for library in map(library_of, cls.__mro__) if library.covers_subclasses), UNKNOWN)
