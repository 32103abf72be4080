"""Read a loop's losses without waiting for its device, and tell which of them are spikes."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from datafetch.recording.session import Session
from datafetch.records.log import Origin
from datafetch.records.run import Spike

# A loss is compared with so many before it.
_WINDOW = 50
# The median of so many first losses is the level at which training began.
_FIRST_LOSSES = 8
_MOST_SPIKES, _MOST_NOTES = 1000, 5


class _Pending(NamedTuple):
    origins: Sequence[Origin]
    loss: torch.Tensor  # on the host, once the event has passed
    event: Any


def _event_on(device: torch.device) -> Any:
    """An event behind the work that is queued on a device. `None` where copies to the host are not queued."""
    if device.type == "cuda":
        return torch.cuda.current_stream(device).record_event()
    if device.type == "mps":
        event: Any = torch.mps.Event()
        event.record()
        return event
    return None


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
        loss = loss.detach().mean() if loss.ndim else loss.detach()
        # Reading a device's number at once would make the host wait for it.
        copy = loss.to("cpu", non_blocking=loss.is_cuda or loss.is_mps, copy=True)
        self._pending.append(_Pending(origins, copy, _event_on(loss.device)))
        self.read(wait=False)

    def read(self, *, wait: bool) -> None:
        """Judge the losses that have reached the host or, with `wait`, all of them."""
        while self._pending and (wait or self._pending[0].event is None or self._pending[0].event.query()):
            origins, copy, event = self._pending.popleft()
            if event is not None:
                event.synchronize()
            self._judge(origins, float(copy))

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
        usual = statistics.median(self._window) if self._window else None
        is_spike = not math.isfinite(loss) or (usual is not None and self._stands_out(loss, usual))
        self._spikes_in_a_row = self._spikes_in_a_row + 1 if is_spike else 0
        # What follows a spike is its damage, not the fault of those batches.
        is_first = self._spikes_in_a_row == 1
        spikes = [self._session.spike(origin, loss, usual) for origin in origins] if is_first else []
        self._spikes += spikes[: _MOST_SPIKES - len(self._spikes)]
        self._session.add_loss(origins, loss, spikes)
        if math.isfinite(loss) and not is_first:
            self._window.append(loss)
            if len(self._window) <= _FIRST_LOSSES:
                self._initial = statistics.median(self._window)

    def _stands_out(self, loss: float, usual: float) -> bool:
        highest, count = max(self._window), len(self._window)
        if loss <= highest or count < 2:
            return False
        scale = max(abs(usual), highest - usual)
        # Few losses say little of their spread; and near zero, a tenfold loss may still be a good one.
        is_far = loss - usual > (20 if count < 8 else 8 if count < 20 else 4) * scale
        return is_far and (loss > 0.25 * (self._initial or 0) or loss - usual > 100 * scale)
