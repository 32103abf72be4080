"""See through what DDP, FSDP, PEFT and the like make of a model."""

from __future__ import annotations

from torch import nn

from datafetch.values.packages import is_from

# These packages' wrappers hand a batch on to the model as it is.
_PLAIN_WRAPPERS = ("torch.nn.parallel", "torch._dynamo", "torch.distributed", "peft", "lightning.fabric", "deepspeed")


def class_of(module: nn.Module) -> type:
    """The class that a module was built with. FSDP2 wraps nothing, but turns a `Net` into an `FSDPNet`."""
    cls: type = type(module)
    while is_from(cls, "torch.distributed") and len(cls.__bases__) > 1 and issubclass(cls.__bases__[-1], nn.Module):
        cls = cls.__bases__[-1]
    return cls


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers."""
    while is_from(class_of(module), *_PLAIN_WRAPPERS) and (inner := next(module.children(), None)) is not None:
        module = inner
    return module
