"""The class that declares the ops of each stage."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from datafetch.ops.declared import Stages
from datafetch.pickling import public
from datafetch.pipeline.keys import collate_with_metadata
from datafetch.pipeline.prefixes import add_split_methods, warn_of_misspellings
from datafetch.recording.request import starting_workers
from datafetch.records.stages import PER_BATCH, PER_SAMPLE_ON_DEVICE, SPLITS, STAGES
from datafetch.session.callbacks import checked_callbacks, without_repeats

Op = Callable[..., Any] | None
_DECLARED = STAGES[1:]


@public
class InputTransform:
    """The ops of a pipeline, stage by stage. Subclass it, also as a dataclass, and override the stages that you need.

    Each stage method takes no data. It returns the callable for that stage, or `None`, and is called once for each
    split. A `train_`, `val_`, `test_` or `predict_` prefix overrides a method for that split.

    Raises:
        TypeError: If a stage method takes arguments or returns something that is not callable, or if a split has
            both `per_batch_transform` and `per_sample_transform_on_device`.
    """

    def __init__(self) -> None:
        self.__post_init__()

    def __post_init__(self) -> None:
        # A subclass may set what its methods need after this, and then they are asked on first use.
        with suppress(AttributeError):
            vars(self)["_resolved"] = {split: self._resolve(split) for split in SPLITS}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        warn_of_misspellings(cls, _DECLARED)

    def __getstate__(self) -> dict[str, Any]:
        # An op may be a method of ours. A spawned worker then needs neither observers nor the other stages.
        left_out = ("_callbacks", "_resolved") if starting_workers.get() else ()
        return {name: item for name, item in vars(self).items() if name not in left_out}

    def per_sample_transform(self) -> Op:
        """Return the op that transforms each sample, in the worker."""
        return None

    def collate(self) -> Op:
        """Return the function that makes a batch of a list of samples. The default keeps `metadata` as a list."""
        return collate_with_metadata

    def per_batch_transform(self) -> Op:
        """Return the op that transforms each batch, in the worker."""
        return None

    def per_sample_transform_on_device(self) -> Op:
        """Return the op that transforms each sample on the device. Collation then runs after it, on the device too."""
        return None

    def per_batch_transform_on_device(self) -> Op:
        """Return the op that transforms each batch on the device."""
        return None

    @property
    def callbacks(self) -> list[Any]:
        """The callbacks that see the output of each stage. It can be assigned."""
        found: list[Any] = vars(self).setdefault("_callbacks", [])
        return found

    @callbacks.setter
    def callbacks(self, callbacks: Iterable[Any] | None) -> None:
        self.callbacks[:] = without_repeats(checked_callbacks(callbacks))

    def add_callbacks(self, callbacks: Iterable[Any]) -> None:
        """Attach callbacks, each an object with `on_<stage>` hooks or a dict of such functions."""
        self.callbacks[:] = without_repeats([*self.callbacks, *checked_callbacks(callbacks)])

    def _stages(self, split: str) -> tuple[Stages, Stages]:
        """Return the split's stages that run in the worker, and those that run on the device."""
        resolved: dict[str, tuple[Stages, Stages]] = vars(self).setdefault("_resolved", {})
        if split not in resolved:
            resolved[split] = self._resolve(split)
        return resolved[split]

    def _resolve(self, split: str) -> tuple[Stages, Stages]:
        per_sample, collate, per_batch, per_sample_on_device, on_device = (self._op(split, one) for one in _DECLARED)
        collate = collate_with_metadata if collate is None else collate
        if per_sample_on_device is None:
            return Stages(per_sample, collate, per_batch), Stages(None, None, on_device)
        if per_batch is not None:
            raise TypeError(
                f"{type(self).__name__} has both {PER_BATCH} and {PER_SAMPLE_ON_DEVICE} for the {split} split. "
                f"With {PER_SAMPLE_ON_DEVICE}, samples are collated on the device, so the worker has no batch. "
                "Move that op to per_batch_transform_on_device."
            )
        return Stages(per_sample, None, None), Stages(per_sample_on_device, collate, on_device)

    def _op(self, split: str, stage: str) -> Op:
        name = f"{split}_{stage}"
        name = stage if getattr(type(self), name) is getattr(InputTransform, name) and name not in vars(self) else name
        method = getattr(self, name)
        try:
            inspect.signature(method).bind()
        except (TypeError, ValueError):
            raise TypeError(
                f"{type(self).__name__}.{name} must be a method that takes no data and returns a callable, "
                f"as in: def {name}(self): return my_op"
            ) from None
        op: Op = method()
        if op is not None and not callable(op):
            raise TypeError(f"{type(self).__name__}.{name}() must return a callable or None, but returned {op!r}.")
        return op


add_split_methods(InputTransform, _DECLARED)
