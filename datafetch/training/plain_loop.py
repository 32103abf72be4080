"""Follow a plain training loop, by its batches, its backward passes and its optimizer."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from datafetch.capture import Capture
from datafetch.integrations import frames, transformers
from datafetch.integrations.logged_losses import logged_loss
from datafetch.integrations.models.wrappers import unwrapped
from datafetch.integrations.torch.compiling import uncompiled, wrap_uncompiled
from datafetch.integrations.torch.model_inputs import ModelInputs
from datafetch.interrupts import faults
from datafetch.recording.devices import is_capturing
from datafetch.records.log import Origin
from datafetch.session.arrivals import MOST_WAITING, Arrival, Signature
from datafetch.session.callbacks import Event
from datafetch.training.batch_queue import BatchQueue
from datafetch.training.loader_uses import LoaderUses
from datafetch.training.no_loader import NoLoader
from datafetch.training.report import report
from datafetch.training.run import Fetcher, TrainingRun

F = TypeVar("F", bound=Fetcher)
_STEP_MODULES = ("torch.nn.", "torch.functional")
_AFTER_LOSS_MODULES = ("torch.autograd", "torch.optim", "torch.nn.utils.clip_grad", "torch.amp.grad_scaler")


class PlainLoop:
    """Works out the steps and epochs of a loop with no callbacks, and gives its events and losses to the run.

    In a script that knows nothing of us, it also tells `uses` of all loaders, and `no_loader` stands in if none trains.
    """

    def __init__(self, run: TrainingRun, uses: LoaderUses | None, no_loader: NoLoader | None) -> None:
        self._run, self._uses, self._no_loader = run, uses, no_loader
        self._thread = threading.current_thread()
        self._lock = threading.RLock()  # a prefetching thread adds to the queues
        self._queues: dict[tuple[str, int | None], BatchQueue] = {}  # by split and loader
        self._inputs = ModelInputs(self._recognise)
        self._epoch: Origin | None = None
        self._step: Origin | None = None  # the training batch in hand, until its step ends
        self._batch: Origin | None = None  # and until the next one comes
        self._begun: set[Origin] = set()  # batches whose step has been announced, and whose loss is still to come
        self._loss: Any = None
        self._has_criterion_loss = False  # whether the next backward pass is of a loss that was already taken
        self._in_backward = False

    def arrived(self, arrival: Arrival) -> None:
        self._run.warn_early([arrival.origin])
        # A loop that runs without gradients is not training, whatever its loader is called.
        if torch.is_grad_enabled():
            if self._uses:
                self._uses.arrived(arrival)
            if self._run.session.store.run.trains_on(arrival.origin):
                self._queue(arrival)

    def _queue(self, arrival: Arrival) -> None:
        origin = arrival.origin
        if self._no_loader and "no_loader" not in self._run.session.store.run.facts.get(origin[:2], ()):
            self._no_loader.stop()
        with self._lock:
            queue = self._queues.setdefault(origin[:2], BatchQueue())
            if arrival.is_for_this_rank:
                queue.add(arrival)
            is_open = len(queue.waiting) > 1 or len(self._queues) > 1
            # Once the steps have begun, each of them starts looking for the next one's batch from a thread.
            if is_open if arrival.thread is self._thread else queue.taken is None:
                self._inputs.start()
        if arrival.thread is self._thread:
            self._has_criterion_loss = False
            # A batch that was fetched ahead has its step only once its loss is seen.
            if len(queue.waiting) <= 1 or (not queue.looks_ahead and frames.is_running(arrival.caller)):
                self._begin(origin)

    def _begin(self, origin: Origin) -> None:
        self.end_step()
        if self._epoch is None or self._epoch[:3] != origin[:3]:
            self.end_epoch()
            self._epoch = origin
            self._emit("on_epoch_start", origin._replace(batch=-1))
        self._step = self._batch = origin
        self._loss = None
        if len(self._begun) < MOST_WAITING:
            self._begun.add(origin)
        self._emit("on_train_step_start", origin)

    def ended(self, origin: Origin, *, is_ahead: bool) -> None:
        if self._uses:
            self._uses.ended(origin[:2])
        queue = self._queues.get(origin[:2])
        if queue is None:
            return
        queue.has_ended = True
        has_steps_left = is_ahead or threading.current_thread() is not self._thread or queue.looks_ahead
        if not has_steps_left and self._epoch is not None and self._epoch[:3] == origin[:3]:
            self.end_epoch()

    def _recognise(self, module: Any, *inputs: Any) -> bool:
        """Find the batch that a model is being called with, and say whether there is one."""
        try:
            signature = Signature(inputs)
        except faults():
            return False  # a model may take anything, and the order of the batches still tells
        with self._lock:
            known = [queue for queue in self._queues.values() if queue.recognise(signature)]
            self._has_criterion_loss &= all(queue.received is queue.taken for queue in known)
            return bool(known)

    def _take_batches(self) -> list[Origin]:
        """The batches of the step that has just computed a loss. There are none for a further loss of the same."""
        with self._lock:
            queues = list(self._queues.values())
            # Of several loaders, those take part that the model was seen to read, or that the loop has just read.
            seen = [queue for queue in queues if queue.received]
            queues = [queue for queue in queues if queue in seen or queue.was_read(is_other_seen=bool(seen))] or queues
            origins = [arrival.origin for queue in queues if (arrival := queue.take(frames.is_running))]
            if len(self._queues) > 1 or any(queue.waiting or queue.is_threaded for queue in self._queues.values()):
                self._inputs.start()
            else:
                self._inputs.stop()
        if origins:
            self._run.take_step(origins, transformers.running_step())
        if origins and self._begun.isdisjoint(origins):
            self._begin(origins[-1])
        self._begun.clear()
        return origins

    def saw_loss(self, module: Any, inputs: Any, loss: Any) -> None:
        if isinstance(loss, torch.Tensor) and loss.requires_grad and not self._has_criterion_loss:
            self._has_criterion_loss = True
            if origins := self._take_batches():
                self._loss = loss.detach() if is_capturing() else loss.detach().clone()
                self._run.add_loss(origins, self._loss)

    def before_backward(self, tensors: Any) -> bool:
        """Take the loss of a backward pass, and say whether it is that of a step. If so, call `after_backward`."""
        # Checkpointed blocks call backward again from inside, and a Lightning Trainer's steps have their own follower.
        is_step = not self._in_backward and self._run.is_latest
        if not is_step or not isinstance(tensors, torch.Tensor) or tensors.numel() != 1:
            return False
        if self._no_loader and not is_capturing():
            self._run.guarded(self._no_loader.backward, tensors)
        if self._uses:
            self._follow_uses(self._uses)
        if not self._queues:
            return False
        if not self._has_criterion_loss and (origins := self._take_batches()):
            self._run.guarded(self._add_backpropagated, origins, tensors)
        self._has_criterion_loss = False
        if self._batch is not None:
            self._emit("before_backward_pass", self._batch, tensors)
        self._in_backward = True
        return True

    def _follow_uses(self, uses: LoaderUses) -> None:
        """Wait for the batches of just those loaders that train."""
        missed, trains_on = uses.backward(), self._run.session.store.run.trains_on
        with self._lock:
            self._queues = {key: queue for key, queue in self._queues.items() if trains_on(Origin(*key))}
        for arrival in missed:
            self._queue(arrival)

    def after_backward(self) -> None:
        self._in_backward = False

    def _add_backpropagated(self, origins: list[Origin], backpropagated: torch.Tensor) -> None:
        scaling = self._run.scaling
        if is_capturing():
            self._run.add_loss(origins, backpropagated)  # which only makes a note
            return
        logged = logged_loss()
        loss, divisor = scaling.unscaled(backpropagated) if logged is None else (logged, 1)
        self._loss = scaling.undivided(loss, divisor)
        scaling.count_batch()
        scaling.add(origins, loss, divisor)

    def end_step(self, *_: Any) -> None:
        step, self._step = self._step, None
        if step is not None:
            self._emit("on_train_step_end", step, self._loss)

    def close(self) -> None:
        """Stop looking at models, and take back the blame wherever the batches and the losses do not add up."""
        with self._lock:
            self._inputs.stop()
            for (split, loader), queue in self._queues.items():
                if queue.has_guessed and not queue.adds_up:
                    self._run.disown_losses(split, loader)

    def end_epoch(self) -> None:
        self.end_step()
        epoch, self._epoch = self._epoch, None
        if epoch is not None:
            self._emit("on_epoch_end", epoch._replace(batch=-1))

    def failed(self, error: Exception) -> None:
        """Report an exception that has ended the loop, if it came from a training step."""
        modules = frames.modules_passed(error)
        is_after_loss = any(module.startswith(_AFTER_LOSS_MODULES) for module in modules)
        is_of_torch = is_after_loss or any(module.startswith(_STEP_MODULES) for module in modules)
        origins = []
        for queue in list(self._queues.values()) if self._run.is_latest else ():
            arrival = queue.taken if is_after_loss else queue.received or queue.next_for_step
            if arrival is not None:
                # A program may leave its loop, or only look at one batch, and then fail elsewhere.
                in_loop = frames.is_in_loop(error, arrival.caller)
                if in_loop is not False and (is_of_torch or (in_loop and queue.taken)):
                    origins.append(arrival.origin)
        self._run.step_failed(origins, error, transformers.running_step(error))

    def interrupted(self) -> None:
        self._emit("on_keyboard_interrupt", self._batch or Origin(batch=-1))

    def _emit(self, name: str, origin: Origin, loss: Any = None) -> None:
        self._run.emit(Event(name, "train", origin.epoch, None if origin.batch < 0 else origin.batch, loss))


@contextmanager
def following(
    run: TrainingRun, uses: LoaderUses | None = None, no_loader: NoLoader | None = None
) -> Iterator[PlainLoop]:
    """Follow the loop inside this block. Every loop calls `torch.autograd.backward`, so that is wrapped."""
    run.follow(loop := PlainLoop(run, uses, no_loader))
    before, after = uncompiled(loop.before_backward), uncompiled(loop.after_backward)

    def backward(plain: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        is_step = before(tensors)
        try:
            return plain(tensors, *args, **kwargs)
        finally:
            if is_step:
                after()

    undo = wrap_uncompiled(torch.autograd, "backward", backward)
    try:
        with run.scaling.watching():
            yield loop
        loop.end_epoch()
    except KeyboardInterrupt:
        loop.interrupted()
        raise
    except Exception as error:
        run.guarded(loop.failed, error)
        raise
    finally:
        undo()
        loop.close()


@contextmanager
def watching(fetcher: F, model: Any, criterion: Any, optimizer: Any) -> Iterator[F]:
    """The block of `BaseDataFetcher.watch`."""
    if optimizer is not None and not hasattr(optimizer, "step"):
        raise TypeError(f"watch(model, criterion, optimizer) got a {type(optimizer).__name__} as its optimizer.")
    # Not the model's wrapper, which would hand a call on to the module a second time.
    model = unwrapped(model) if isinstance(model, torch.nn.Module) else model
    listeners = [one for one in (model, criterion, optimizer) if one is not None]
    run = TrainingRun(fetcher, None, listeners)
    try:
        with run:
            run.note_model(model)
            loop = run.enter_context(following(run))
            if isinstance(criterion, torch.nn.Module) and not isinstance(criterion, torch.jit.ScriptModule):
                run.callback(criterion.register_forward_hook(uncompiled(loop.saw_loss)).remove)
            if isinstance(inner := getattr(optimizer, "optimizer", optimizer), torch.optim.Optimizer):
                run.callback(inner.register_step_post_hook(uncompiled(loop.end_step)).remove)
            yield fetcher
    finally:
        run.guarded(report, Capture(run.session.store))
