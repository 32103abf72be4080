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


class _Pending(NamedTuple):
    origins: Sequence[Origin]
    loss: torch.Tensor  # on the host, once the event has passed
    event: Any


class LossTracker:
    """Ties losses to their batches, and reports the spikes to a session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._window: deque[float] = deque(maxlen=_WINDOW)
        self._initial: float | None = None
        self._spikes_in_a_row = 0
        self._pending: deque[_Pending] = deque()

    def add(self, origins: Sequence[Origin], loss: Any) -> None:
        """Take the loss of a step that got these batches."""
        if not (origins and isinstance(loss, torch.Tensor) and loss.numel() and loss.is_floating_point()):
            return
        loss = loss.detach().mean() if loss.ndim else loss.detach()
        # Reading a device's number at once would make the host wait for it.
        copy = loss.to("cpu", non_blocking=loss.is_cuda, copy=True)
        event = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None
        self._pending.append(_Pending(origins, copy, event))
        self.read(wait=False)

    def read(self, *, wait: bool) -> None:
        """Judge the losses that have reached the host or, with `wait`, all of them."""
        while self._pending and (wait or self._pending[0].event is None or self._pending[0].event.query()):
            origins, copy, event = self._pending.popleft()
            if event is not None:
                event.synchronize()
            self._judge(origins, float(copy))

    def _judge(self, origins: Sequence[Origin], loss: float) -> None:
        usual = statistics.median(self._window) if self._window else None
        is_spike = not math.isfinite(loss) or (usual is not None and self._stands_out(loss, usual))
        self._spikes_in_a_row = self._spikes_in_a_row + 1 if is_spike else 0
        # What follows a spike is its damage, not the fault of those batches.
        is_first = self._spikes_in_a_row == 1
        self._session.add_loss([Spike(origin, loss, usual) for origin in origins] if is_first else [])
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
