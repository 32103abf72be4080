"""Follow a plain training loop, by its batches, its backward passes and its optimizer."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from datafetch.capture import Capture
from datafetch.hooks.names import Event
from datafetch.hooks.supervisor import Fetcher, Supervisor
from datafetch.integrations.wrappers import plain_model
from datafetch.recording.session import Settings
from datafetch.records.log import Origin

F = TypeVar("F", bound=Fetcher)


class PlainLoop:
    """Works out the steps and epochs of a loop with no callbacks, and gives its events and losses to a supervisor."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._epoch: Origin | None = None
        self._step: Origin | None = None  # the training batch in hand, until its step ends
        self._batch: Origin | None = None  # and until the next one comes
        self._early: Origin | None = None  # one that a wrapper fetched ahead
        self._loss: Any = None
        self._is_judged = self._in_backward = False

    def arrived(self, origin: Origin, ahead: int) -> None:
        in_hand = (self._early if origin.batch else None) if ahead else origin
        self._early = origin if ahead else None
        if in_hand is not None:
            self._begin(in_hand)

    def _begin(self, origin: Origin) -> None:
        self._supervisor.warn_if_not_finite([origin])
        # A loop that runs without gradients is not training, whatever its loader is called.
        if origin.split != "train" or not torch.is_grad_enabled():
            return
        self.end_step()
        if self._epoch is None or self._epoch[:3] != origin[:3]:
            self.end_epoch()
            self._epoch = origin
            self._emit("on_epoch_start", origin._replace(batch=-1))
        self._step = self._batch = origin
        self._loss, self._is_judged = None, False
        self._emit("on_train_step_start", origin)

    def ended(self, origin: Origin) -> None:
        early, self._early = self._early, None
        if early is not None:
            self._begin(early)
        elif self._epoch is not None and self._epoch[:3] == origin[:3]:
            self.end_epoch()

    def saw_loss(self, module: Any, inputs: Any, loss: Any) -> None:
        if isinstance(loss, torch.Tensor) and loss.requires_grad and self._loss is None:
            self._loss = loss.detach().clone()

    def backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        # Checkpointed blocks call backward again from inside.
        if self._in_backward or self._batch is None or not isinstance(tensors, torch.Tensor) or tensors.numel() != 1:
            return original(tensors, *args, **kwargs)
        self._emit("before_backward_pass", self._batch, tensors)
        # The criterion's own number is the better one: a gradient scaler multiplies what is backpropagated.
        self._loss = tensors.detach() if self._loss is None else self._loss
        self._judge()
        self._in_backward = True
        try:
            return original(tensors, *args, **kwargs)
        finally:
            self._in_backward = False

    def _judge(self) -> None:
        if self._batch is not None and self._loss is not None and not self._is_judged:
            self._is_judged = True
            self._supervisor.add_loss([self._batch], self._loss)

    def end_step(self, *_: Any) -> None:
        self._judge()
        step, self._step = self._step, None
        if step is not None:
            self._emit("on_train_step_end", step, self._loss)

    def end_epoch(self) -> None:
        self.end_step()
        epoch, self._epoch = self._epoch, None
        if epoch is not None:
            self._emit("on_epoch_end", epoch._replace(batch=-1))

    def interrupted(self) -> None:
        self._emit("on_keyboard_interrupt", self._batch or Origin(batch=-1))

    def _emit(self, name: str, origin: Origin, loss: Any = None) -> None:
        self._supervisor.emit(Event(name, origin.split, origin.epoch, None if origin.batch < 0 else origin.batch, loss))


@contextmanager
def following(supervisor: Supervisor) -> Iterator[PlainLoop]:
    """Follow the loop inside this block. Every loop calls `torch.autograd.backward`, so that is wrapped."""
    session = supervisor.session
    loop, outer, original = PlainLoop(supervisor), session.loop, torch.autograd.backward

    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return loop.backward(original, tensors, *args, **kwargs)

    try:
        session.loop, torch.autograd.backward = loop, backward
        yield loop
        loop.end_epoch()
    except KeyboardInterrupt:
        loop.interrupted()
        raise
    finally:
        session.loop, torch.autograd.backward = outer, original


@contextmanager
def watching(fetcher: F, settings: Settings | None, model: Any, criterion: Any, optimizer: Any) -> Iterator[F]:
    """The block of `BaseDataFetcher.watch`."""
    if optimizer is not None and not hasattr(optimizer, "step"):
        raise TypeError(f"watch(model, criterion, optimizer) got a {type(optimizer).__name__} as its optimizer.")
    # Not the model's wrapper, which would hand a call on to the module a second time.
    listeners = [one for one in (plain_model(model), criterion, optimizer) if one is not None]
    supervisor = Supervisor(fetcher, settings, listeners)
    try:
        with supervisor:
            loop = supervisor.enter_context(following(supervisor))
            if isinstance(criterion, torch.nn.Module) and not isinstance(criterion, torch.jit.ScriptModule):
                supervisor.callback(criterion.register_forward_hook(loop.saw_loss).remove)
            if isinstance(inner := getattr(optimizer, "optimizer", optimizer), torch.optim.Optimizer):
                supervisor.callback(inner.register_step_post_hook(loop.end_step).remove)
            yield fetcher
    finally:
        supervisor.report(Capture(supervisor.session.store))
