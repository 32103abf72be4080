"""Recover the loss that a user logs from the one that is backpropagated, which may be scaled and divided."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from datafetch.records.log import Origin

# No loop accumulates more batches than this, so a larger divisor is a count of something else.
_MOST_ACCUMULATED = 1024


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
        self._held: list[_Held] = []
        self._accumulations = {1}
        self._batches = 0  # since the latest optimizer step

    @contextmanager
    def watching(self) -> Iterator[None]:
        """See gradient scalers and optimizer steps inside this block."""
        scaler: Any = torch.amp.GradScaler
        original = scaler.scale

        @functools.wraps(original)
        def scale(owner: Any, outputs: Any) -> Any:
            scaled = original(owner, outputs)
            if isinstance(outputs, torch.Tensor) and not torch.compiler.is_compiling():
                self._scaled = weakref.ref(scaled), outputs.detach(), _divisor_of(outputs)
            return scaled

        try:
            scaler.scale = scale
            with register_optimizer_step_post_hook(self._stepped):
                yield
        finally:
            scaler.scale = original
            self._release()

    def unscaled(self, loss: torch.Tensor) -> tuple[torch.Tensor, int]:
        """A backpropagated loss as it was before any scaler, and the whole number that it was last divided by."""
        if self._scaled is not None and self._scaled[0]() is loss:
            return self._scaled[1:]
        return loss.detach(), _divisor_of(loss)

    def undivided(self, loss: torch.Tensor, divisor: int) -> torch.Tensor:
        """The loss times its divisor, if that is known to be an accumulation."""
        return loss * divisor if divisor > 1 and divisor in self._accumulations else loss

    def count_batch(self) -> None:
        """Count a batch whose gradients are being accumulated."""
        self._batches += 1

    def add(self, origins: Sequence[Origin], loss: torch.Tensor, divisor: int) -> None:
        """Take the loss of a counted batch, as `unscaled` gives it. The optimizer may have stepped since."""
        self._held.append(_Held(origins, loss.clone(), divisor))
        if divisor in self._accumulations or not 0 < self._batches <= divisor:
            self._release()

    def _stepped(self, *_: Any) -> None:
        # A compiled optimizer step would be compiled anew for each change of our counts.
        if torch.compiler.is_compiling():
            return
        if self._held and all(one.divisor == self._batches for one in self._held):
            self._accumulations.add(self._batches)
        self._batches = 0
        self._on_step()
        self._release()

    def _release(self) -> None:
        held, self._held = self._held, []
        for origins, loss, divisor in held:
            self._report(origins, self.undivided(loss, divisor))


def _divisor_of(loss: torch.Tensor) -> int:
    """The `n` of a loss that was computed as `x / n` or `x * (1 / n)`, read from its graph. Otherwise 1."""
    node: Any = loss.grad_fn
    while node is not None and node.name() in ("DivBackward0", "MulBackward0"):
        (inner, _), (other, _) = node.next_functions
        # Reading a tensor that checkpointing has packed would run the forward pass again.
        if other is not None or getattr(node._raw_saved_other, "unpack_hook", None):
            break
        try:
            constant = node._saved_other
        except RuntimeError:  # an earlier backward pass has freed it
            break
        if not constant.is_cpu or constant.numel() != 1 or not (number := float(constant.real)):
            break
        divisor = number if node.name() == "DivBackward0" else 1 / number
        if divisor != 1:
            is_whole = 1 < divisor <= _MOST_ACCUMULATED and math.isclose(divisor, round(divisor))
            return round(divisor) if is_whole else 1
        # Accelerate divides by its own accumulation, even where that is 1.
        node = inner
    return 1
