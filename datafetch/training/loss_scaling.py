"""Recover the loss that a user logs from the one that is backpropagated, which may be scaled and divided."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch

from datafetch import patches
from datafetch.integrations.logged_losses import saved_operand
from datafetch.integrations.torch.compiling import uncompiled, wrap_uncompiled
from datafetch.recording.devices import is_capturing
from datafetch.records.log import Origin
from datafetch.values.arrays import host_numbers

# No loop accumulates more batches than this, so a larger divisor is a count of something else.
_MOST_ACCUMULATED = 1024
_MOST_NODES = 256


class _Held(NamedTuple):
    origins: Sequence[Origin]
    loss: torch.Tensor
    divisor: int


class LossScaling:
    """Undoes a gradient scaler and the division for gradient accumulation, and passes each loss on to `report`.

    `loss / n` and `total / count` look alike. A divisor is taken for the accumulation once an optimizer has stepped
    after exactly that many batches, so the first losses with a new divisor are held until the optimizer steps.
    """

    def __init__(self, report: Callable[[Sequence[Origin], torch.Tensor], None], on_step: Callable[[], None]) -> None:
        self._report, self._on_step = report, on_step
        self._scaled: tuple[weakref.ref[torch.Tensor], torch.Tensor, int] | None = None
        self._scaler: Any = None
        self._weight: weakref.ref[torch.Tensor] | None = None
        self._version = 0  # of that weight, at the latest backward pass
        self._held: list[_Held] = []
        self._accumulations = {1}
        self._batches = 0  # since the latest optimizer step

    @contextmanager
    def watching(self) -> Iterator[None]:
        """See gradient scalers and optimizer steps inside this block."""
        saw_scaling, saw_step = uncompiled(self._saw_scaling), uncompiled(self._stepped)

        def scale(plain: Any, scaler: Any, outputs: Any) -> Any:
            scaled = plain(scaler, outputs)
            self._scaler = scaler  # all that can be learnt inside a compiled graph
            saw_scaling(outputs, scaled)
            return scaled

        def update(plain: Any, *args: Any, **kwargs: Any) -> Any:
            # A scaler skips the optimizer's step while the gradients overflow, but is updated all the same.
            saw_step()
            return plain(*args, **kwargs)

        def patch_class(cls: type) -> None:
            for around in (scale, update):
                if around.__name__ in vars(cls):
                    stack.callback(wrap_uncompiled(cls, around.__name__, around))

        with ExitStack() as stack:
            stack.callback(self._release)
            stack.callback(patches.for_each_subclass(torch.amp.GradScaler, patch_class))
            stack.callback(patches.after_optimizer_steps(saw_step))
            yield

    def _saw_scaling(self, loss: Any, scaled: Any) -> None:
        self._scaler = None
        # A subclass may pass the loss on to its base class, which then comes here first.
        if isinstance(loss, torch.Tensor) and isinstance(scaled, torch.Tensor):
            self._scaled = weakref.ref(scaled), loss.detach(), _divisor_of(loss)

    def unscaled(self, loss: torch.Tensor) -> tuple[torch.Tensor, int]:
        """A backpropagated loss as it was before any scaler, and the whole number that it was last divided by."""
        scaler, self._scaler = self._scaler, None
        if self._scaled is not None and self._scaled[0]() is loss:
            found = self._scaled[1:]
        elif getattr(scaler, "_scale", None) is not None:
            found = loss.detach() / scaler._scale.to(loss.device, non_blocking=True), 1
        else:
            found = loss.detach(), _divisor_of(loss)
        if found[1] > 1:
            self._notice_silent_step(loss)
        return found

    def _notice_silent_step(self, loss: torch.Tensor) -> None:
        """A compiled optimizer calls no hook, and nor does a step written by hand. Both change the weights."""
        weight = self._weight() if self._weight else None
        if weight is not None and weight._version != self._version and self._batches:
            self._end_accumulation()
        if (weight := _a_weight_of(loss) if weight is None else weight) is not None:
            self._weight, self._version = weakref.ref(weight), weight._version

    def undivided(self, loss: torch.Tensor, divisor: int) -> torch.Tensor:
        """The loss times its divisor, if that is known to be an accumulation."""
        return loss * divisor if divisor > 1 and divisor in self._accumulations else loss

    def count_batch(self) -> None:
        """Count a batch whose gradients are being accumulated."""
        self._batches += 1

    def add(self, origins: Sequence[Origin], loss: torch.Tensor, divisor: int) -> None:
        """Take the loss of a counted batch, as `unscaled` gives it. The optimizer may have stepped since."""
        self._held.append(_Held(origins, loss if is_capturing() else loss.clone(), divisor))
        if divisor in self._accumulations or not 0 < self._batches <= divisor:
            self._release()

    def _stepped(self, *_: Any) -> None:
        self._on_step()
        self._end_accumulation()

    def _end_accumulation(self) -> None:
        if self._held and all(one.divisor == self._batches for one in self._held):
            self._accumulations.add(self._batches)
        self._batches = 0
        self._release()

    def _release(self) -> None:
        held, self._held = self._held, []
        for origins, loss, divisor in held:
            self._report(origins, self.undivided(loss, divisor))


def _a_weight_of(loss: torch.Tensor) -> torch.Tensor | None:
    """The parameter that is nearest to a loss in its graph."""
    nodes: list[Any] = [loss.grad_fn]
    for node in islice(filter(None, nodes), _MOST_NODES):
        if isinstance(weight := getattr(node, "variable", None), torch.nn.Parameter):
            return weight
        nodes += (inner for inner, _ in node.next_functions)
    return None


def _divisor_of(loss: torch.Tensor) -> int:
    """The `n` of a loss that was computed as `x / n` or `x * (1 / n)`, read from its graph. Otherwise 1."""
    node: Any = loss.grad_fn
    while node is not None and node.name() in ("DivBackward0", "MulBackward0"):
        constant = host_numbers(saved_operand(node))
        if constant is None or constant.size != 1 or not (number := float(constant.real.item())):
            break
        divisor = number if node.name() == "DivBackward0" else 1 / number
        if divisor != 1:
            is_whole = 1 < divisor <= _MOST_ACCUMULATED and math.isclose(divisor, round(divisor))
            return round(divisor) if is_whole else 1
        # Accelerate divides by its own accumulation, even where that is 1.
        node = node.next_functions[0][0]
    return 1
