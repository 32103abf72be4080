"""Record what an iterable yields, where a datamodule gives one that is no `DataLoader`."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from typing import Any

from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.iterator import YieldRecorder


class _Batches:
    def __init__(self, batches: Any, instrumentation: LoaderInstrumentation) -> None:
        self._batches, self._instrumentation = batches, instrumentation

    def __iter__(self) -> YieldRecorder:
        return YieldRecorder(
            iter(self._batches),
            self._batches,
            self._instrumentation,
            self._instrumentation.delivered,
            "it is not a DataLoader",
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)


class _SizedBatches(_Batches):
    def __len__(self) -> int:
        return len(self._batches)


def instrument_iterable(batches: Any, instrumentation: LoaderInstrumentation) -> Any:
    if isinstance(batches, _Batches):
        batches = batches._batches
    # Lightning takes a list or a dict apart, and resumes what has a state, so those stay as they are.
    untouchable = isinstance(batches, dict | list | tuple) or hasattr(batches, "state_dict")
    if untouchable or not isinstance(batches, Iterable):
        if batches is not None and not (isinstance(batches, Sized) and len(batches) == 0):
            reason = f"a {type(batches).__name__} cannot be wrapped"
            instrumentation.sink.note(f"Nothing was seen of the {instrumentation.split} loader: {reason}.")
        return batches
    return (_SizedBatches if isinstance(batches, Sized) else _Batches)(batches, instrumentation)
