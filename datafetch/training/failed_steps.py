"""Remember the latest training batches, and word what is known of the one whose step raised."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from datafetch.incidents.wording import batch_name, samples_name
from datafetch.records.alerts import reason_for
from datafetch.records.entry import Line
from datafetch.records.incidents import STEP_FAILURE, Incident, Samples
from datafetch.records.log import Origin
from datafetch.session.arrivals import MOST_WAITING
from datafetch.training.outliers import BatchBounds, Outlier

_MOST_OUTLIERS, _LONGEST_REASON = 3, 300


class _Batch(NamedTuple):
    origin: Origin
    samples: Callable[[], Samples]
    outliers: list[Outlier]


class RecentBatches:
    """The batches whose steps may be still to come, each with what was new about it."""

    def __init__(self) -> None:
        self._bounds: dict[tuple[str, int | None], BatchBounds] = {}
        self._batches: deque[_Batch] = deque(maxlen=MOST_WAITING)

    def add(self, origin: Origin, batch: Any, size: int, samples: Callable[[], Samples]) -> None:
        bounds = self._bounds.get(origin[:2]) or self._bounds.setdefault(origin[:2], BatchBounds())
        self._batches.append(_Batch(origin, samples, bounds.add(batch, size)))

    def failure(self, origins: Sequence[Origin], error: BaseException, step: int | None, line: Line | None) -> Incident:
        """The incident for a step that got these batches and raised."""
        reason = reason_for(error).partition("\n")[0][:_LONGEST_REASON].rstrip(".")
        latest = {one.origin: one for one in list(self._batches)}
        batches = [latest[origin] for origin in origins if origin in latest]
        news = [(batch, outlier) for batch in batches for outlier in batch.outliers]
        # The error's own words are the best witness.
        telling = [pair for pair in news if pair[1].is_named_in(reason)] or [pair for pair in news if pair[1].is_rare]
        batch = telling[0][0] if telling else next(iter(batches), None)
        origin, samples = (batch.origin, batch.samples()) if batch else (origins[0], ())
        outliers = [outlier for one, outlier in telling if one is batch]
        blaming = [one for one in outliers if 0 < len(one.samples) < max(2, len(samples))]
        message = f"{'The step' if step is None else f'Step {step}'} ({batch_name(origin)}) raised {reason}."
        if blaming and samples:
            samples = tuple(samples[at] for at in blaming[0].samples if at < len(samples))
            verb = "stands" if len(samples) == 1 else "stand"
            message += f" Of its batch, {samples_name(samples)} {verb} out: {blaming[0].text}."
        elif outliers:
            texts = "; ".join(one.text for one in outliers[:_MOST_OUTLIERS])
            message += f" New about its batch: {texts}."
        elif batch:
            message += " Nothing about its batch stands out from the run so far, so the cause may not be in the data."
        if samples and not blaming:
            message += f" The batch holds {samples_name(samples)}."
        return Incident(STEP_FAILURE, origin, message, samples, line, step, cause=reason)
