"""Read a loop's losses without waiting for its device, and tell which of them are spikes."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from datafetch.recording.devices import has_passed, is_capturing, last_deadline
from datafetch.records.log import Origin
from datafetch.records.run import Spike
from datafetch.session.session import Session

# A loss is compared with so many before it.
_WINDOW = 50
# After a quick fall, it is compared with the losses since then, but with no fewer than these.
_FEWEST_SETTLED = 8
_MOST_SPREADS = 20
# The median of so many first losses is the level at which training began.
_FIRST_LOSSES = 8
_MOST_SPIKES, _MOST_NOTES = 1000, 5


class _Pending(NamedTuple):
    origins: Sequence[Origin]
    loss: torch.Tensor  # on the host, once the event has passed
    event: Any


def _own_number(loss: torch.Tensor) -> torch.Tensor | None:
    """The loss as a plain tensor. `None` for a `DTensor` of which this rank holds only a part."""
    held: Any = loss.detach()
    if hasattr(held, "to_local"):
        return held.to_local() if all(one.is_replicate() for one in held.placements) else None
    return loss.detach()


def _recorded(event: Any, device: torch.device) -> Any:
    """The event, behind the work that is queued on a device. MPS has only one queue."""
    event.record(*([] if device.type == "mps" else [getattr(torch, device.type).current_stream(device)]))
    return event


class LossTracker:
    """Ties losses to their batches, and reports the spikes to a session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._window: deque[float] = deque(maxlen=_WINDOW)
        self._initial: float | None = None
        self._spikes_in_a_row = 0
        self._spikes: list[Spike] = []
        self._pending: deque[_Pending] = deque()

    def add(self, origins: Sequence[Origin], loss: Any) -> None:
        """Take the loss of a step that got these batches."""
        if not (origins and isinstance(loss, torch.Tensor) and loss.numel() and loss.is_floating_point()):
            return
        # A device without events, such as XLA's, computes a value when it is read, which would hold up each step.
        make_event = getattr(getattr(torch, loss.device.type, None), "Event", None)
        if is_capturing():
            self._session.note("The losses of steps that run as a CUDA graph are not seen.")
        elif make_event is None or (own := _own_number(loss)) is None:
            where = loss.device.type if make_event is None else "several ranks"
            self._session.note(f"Losses on {where} are not read, as that would hold up each step.")
        else:
            # Reading a device's number at once would make the host wait for it.
            copy = (own.mean() if own.ndim else own).to("cpu", non_blocking=not own.is_cpu, copy=True)
            self._pending.append(_Pending(origins, copy, None if own.is_cpu else _recorded(make_event(), own.device)))
            self.read(wait=False)

    def read(self, *, wait: bool) -> None:
        """Judge the losses that have reached the host. With `wait`, the others get some time to do so."""
        pending, deadline = self._pending, last_deadline() if wait else 0.0
        while pending and (pending[0].event is None or has_passed(pending[0].event, deadline)):
            origins, copy, _ = pending.popleft()
            self._judge(origins, float(copy))
        if wait and pending:
            self._session.note(f"The last {len(pending)} losses were not read, as their device had not computed them.")
            pending.clear()

    def disown(self, split: str, loader: int | None) -> None:
        """Turn a loader's spikes into notes, since its losses may have been tied to the wrong batches."""
        self.read(wait=True)
        spikes = self._session.store.run.spikes
        doubtful = [spike for spike in self._spikes if spike.origin[:2] == (split, loader)]
        spikes[:] = [spike for spike in spikes if not any(spike is one for one in doubtful)]
        self._session.note(
            f"Losses could not be tied to the batches of {split} loader {loader}: the loop did not take one batch for "
            "each loss, and the model's input was not recognised as one of them."
        )
        for origin, loss, *_ in doubtful[:_MOST_NOTES]:
            self._session.note(
                f"The loss went to {loss:.3g} near epoch {origin.epoch}, batch {origin.batch}, "
                "but which batch that step got could not be told."
            )

    def _judge(self, origins: Sequence[Origin], loss: float) -> None:
        before = list(self._window)
        # Few losses say little of their spread.
        spreads = _MOST_SPREADS if len(before) < 8 else 8 if len(before) < 20 else 4
        is_spike = not math.isfinite(loss) or self._stands_out(loss, before, spreads)
        if not is_spike and before and loss > 2 * before[-1]:
            is_spike = self._stands_out(loss, before := self._settled(), _MOST_SPREADS)
        usual = statistics.median(before) if is_spike and before else None
        self._spikes_in_a_row = self._spikes_in_a_row + 1 if is_spike else 0
        # What follows a spike is its damage, not the fault of those batches.
        is_first = self._spikes_in_a_row == 1
        store = self._session.store
        store.run.losses += 1
        for origin in origins if is_first else ():
            store.protect(origin)
        for spike in self._session.policy.add_loss(origins, loss, usual, is_spike=is_first):
            store.run.add_spike(spike)
            self._spikes += [spike][: _MOST_SPIKES - len(self._spikes)]
        if math.isfinite(loss) and not is_first:
            self._window.append(loss)
            if len(self._window) <= _FIRST_LOSSES:
                self._initial = statistics.median(self._window)

    def _settled(self) -> list[float]:
        """The latest losses, without any at their start that the loss has since fallen far below."""
        losses = list(self._window)
        level = statistics.median(losses[-_FEWEST_SETTLED:])
        early = takewhile(lambda loss: loss > level + abs(level), losses[:-_FEWEST_SETTLED])
        return losses[len(list(early)) :]

    def _stands_out(self, loss: float, before: list[float], spreads: int) -> bool:
        """Whether a loss lies so many times further above the median of those before it than any of them."""
        if len(before) < 2 or loss <= (highest := max(before)):
            return False
        usual = statistics.median(before)
        scale = max(abs(usual), highest - usual)
        is_far = loss - usual > spreads * scale
        # Near zero, a tenfold loss may still be a good one.
        return is_far and (loss > 0.25 * (self._initial or 0) or loss - usual > 100 * scale)
