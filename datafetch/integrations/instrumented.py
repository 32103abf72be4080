"""What instrumented loaders, iterables and datamodules share: how their class is made, and how they outlive a fault."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from datafetch.interrupts import faults
from datafetch.ops.subclass import lookalike, reduced_as, same, twin_namespace
from datafetch.recording.request import starting_workers
from datafetch.records.alerts import reason_for
from datafetch.session.observers import Observers

T = TypeVar("T")


def reporting_class(
    base: type, instrumentation: Any, rebuild: Callable[..., type], members: dict[str, Any], **bases: Any
) -> Any:
    """A `lookalike` of `base` with these members and further `bases`, whose objects report to `instrumentation`.

    A pickle makes it again by calling `rebuild(base, instrumentation)`. A spawned worker gets `base` itself.
    """

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        how: tuple[Any, ...] = (same, base) if starting_workers.get() else (rebuild, base, instrumentation)
        return reduced_as(super(cls, self).__reduce_ex__(protocol), cls, *how)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        instrumentation.state_taken(state := super(cls, self).state_dict(*args, **kwargs))
        return state

    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        instrumentation.loaded_state = state_dict
        return super(cls, self).load_state_dict(state_dict, *args, **kwargs)

    is_stateful = (
        hasattr(instrumentation, "state_taken") and hasattr(base, "state_dict") and hasattr(base, "load_state_dict")
    )
    common = {
        **({"state_dict": state_dict, "load_state_dict": load_state_dict} if is_stateful else {}),
        "__reduce_ex__": __reduce_ex__,
        "_datafetch_instrumentation": instrumentation,
        "data_fetcher": property(lambda self: instrumentation.sink.fetcher),
    }
    cls: Any = lookalike(base, common | members | twin_namespace(base), **bases)
    return cls


def guarded(sink: Observers, work: Callable[..., T], *args: Any) -> T | None:
    """Do work of our own. If it raises, the recording stops, the result is `None`, and the run goes on."""
    try:
        return work(*args)
    except faults() as error:
        sink.fail(reason_for(error))
        return None
