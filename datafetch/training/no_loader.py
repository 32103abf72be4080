"""Stand in for the loader of a loop that has none, with what its model and its loss are given."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from datafetch.integrations.torch.iteration import LoaderInstrumentation, LoaderIteration
from datafetch.integrations.torch.model_inputs import ModelInputs
from datafetch.values.walk import leaves

NOTE = (
    "The loop has no DataLoader, so its batches are what the model and the loss were given. Their indices, files and "
    "ops are not known, nor how long they took to make, and no step can be replayed."
)
# The loss function is among the last few operations before a backward pass.
_MOST_NODES = 8


class NoLoader:
    """Holds the model's latest input until a backward pass shows that it was a training batch."""

    def __init__(self, instrument: Callable[[], LoaderInstrumentation], note_model: Callable[[Any], None]) -> None:
        self._instrument, self._note_model = instrument, note_model
        self._inputs = ModelInputs(self._see)
        self._iteration: LoaderIteration | None = None
        self._given: tuple[Any, ...] | dict[str, Any] | None = None
        self._models: list[Any] = []  # those that were called in the first step
        self._is_on = True
        self._inputs.start()

    def stop(self) -> None:
        """The loop has a loader after all, or has ended."""
        self._is_on, self._given, self._models = False, None, []
        self._inputs.stop()

    def _see(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        tensors = [leaf for _, leaf in leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        # A head or a criterion gets what another module has computed.
        if tensors and all(tensor.grad_fn is None for tensor in tensors):
            self._given = {**dict(zip(map(str, range(len(args))), args, strict=True)), **kwargs} if kwargs else args
        if self._iteration is None:
            self._models = [*(one for one in self._models[-1:] if one() is not module), weakref.ref(module)]
        return self._is_on

    def backward(self, loss: torch.Tensor) -> None:
        """Deliver the batch that this loss is of, as a loader would have."""
        batch, self._given = self._given, None
        if batch is None:
            return
        if self._iteration is None:
            self._note_model(self._models[0]() if len(self._models) == 1 else None)
            self._iteration = LoaderIteration(self._instrument(), None)
        if isinstance(batch, tuple) and len(batch) == 1 and (target := _target_of(loss)) is not None:
            batch += (target,)
        self._iteration.next(lambda _: batch, None, NOTE)


def _target_of(loss: torch.Tensor) -> torch.Tensor | None:
    """The target that one of torch's loss functions has saved for its backward pass."""
    nodes: list[Any] = [loss.grad_fn]
    for node in nodes:
        # Under checkpointing or offloading, reading it would run the program's own hook.
        if getattr(getattr(node, "_raw_saved_target", None), "unpack_hook", True) is None:
            target: torch.Tensor = node._saved_target
            return None if target.requires_grad else target
        if node is not None and len(nodes) < _MOST_NODES:
            nodes += [earlier for earlier, _ in node.next_functions]
    return None
