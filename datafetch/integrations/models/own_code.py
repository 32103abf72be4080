"""What the user's own modules seem to do around a library's model, by the names and numbers in their code."""

from __future__ import annotations

import types
from collections.abc import Iterator

from torch import nn

from datafetch.values.fields.roles import has_word
from datafetch.values.packages import package_of
from datafetch.values.reach import names_in

_CONVERSIONS = {"std", "normalize", "normalise", "transform", "interpolate", "resize", "preprocess", "processor"}
_CONVERSIONS |= {"augment", "augmentation", "aug", "upsample", "pad", "flip"}
_SCALES = (255, 127.5)
_LOSSES = {"cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss", "log_softmax", "ctc_loss", "CTCLoss", "CRF"}


def may_convert(model: nn.Module) -> bool:
    """Whether the model may resize or normalise a batch before its layers get it."""
    for module in model.modules():
        if type(module).__name__ in ("Normalize", "Resize", "Upsample") and module in model.children():
            return True
        for code in _own_methods(module):
            if any(has_word(name, _CONVERSIONS) for name in names_in(code)) or any(
                type(number) in (int, float) and number in _SCALES for number in code.co_consts
            ):
                return True
    return False


def has_own_loss(model: nn.Module) -> bool:
    """Whether the model's own code scores the labels, and does not leave that to the library's model."""
    for module in model.modules():
        names = {name for code in _own_methods(module) for name in names_in(code)}
        if names and _LOSSES & {*names, *(type(child).__name__ for child in module.children())}:
            return True
    return False


def mentions(model: nn.Module, name: str) -> bool:
    return any(name in names_in(code) for code in _own_methods(model))


def _own_methods(module: nn.Module) -> Iterator[types.CodeType]:
    for cls in (cls for cls in type(module).__mro__ if not package_of(cls)):
        yield from (item.__code__ for item in vars(cls).values() if isinstance(item, types.FunctionType))
