"""Remember the latest training batches, and word what is known of the one whose step raised."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from datafetch.recording.arrivals import MOST_WAITING
from datafetch.recording.novelty import History, Novelty
from datafetch.recording.wording import batch_name, samples_name
from datafetch.records.alerts import reason_for
from datafetch.records.entry import Line
from datafetch.records.incidents import STEP_FAILURE, Incident
from datafetch.records.log import Origin

Samples = tuple[tuple[Any, str | None], ...]
_MOST_NOVELTIES, _LONGEST_REASON = 3, 300


class _Batch(NamedTuple):
    origin: Origin
    indices: Sequence[Any]
    sources: Sequence[str | None]  # empty unless the batch was recorded in detail
    listed: Callable[[Sequence[Any]], Samples]  # finds the files that the dataset lists
    novelties: list[Novelty]

    def samples(self) -> Samples:
        return tuple(zip(self.indices, self.sources, strict=True)) if any(self.sources) else self.listed(self.indices)


class RecentBatches:
    """The batches whose steps may be still to come, each with what was new about it."""

    def __init__(self) -> None:
        self._histories: dict[tuple[str, int | None], History] = {}
        self._batches: deque[_Batch] = deque(maxlen=MOST_WAITING)

    def add(
        self,
        origin: Origin,
        batch: Any,
        indices: Sequence[Any],
        sources: Sequence[str | None],
        listed: Callable[[Sequence[Any]], Samples],
    ) -> None:
        history = self._histories.get(origin[:2]) or self._histories.setdefault(origin[:2], History())
        self._batches.append(_Batch(origin, indices, sources, listed, history.add(batch, len(indices))))

    def failure(self, origins: Sequence[Origin], error: BaseException, step: int | None, line: Line | None) -> Incident:
        """The incident for a step that got these batches and raised."""
        reason = reason_for(error).partition("\n")[0][:_LONGEST_REASON].rstrip(".")
        latest = {one.origin: one for one in list(self._batches)}
        batches = [latest[origin] for origin in origins if origin in latest]
        news = [(batch, novelty) for batch in batches for novelty in batch.novelties]
        # The error's own words are the best witness.
        telling = [pair for pair in news if pair[1].is_named_in(reason)] or [pair for pair in news if pair[1].is_rare]
        batch = telling[0][0] if telling else next(iter(batches), None)
        origin, samples = (batch.origin, batch.samples()) if batch else (origins[0], ())
        novelties = [novelty for one, novelty in telling if one is batch]
        blaming = [one for one in novelties if 0 < len(one.samples) < max(2, len(samples))]
        message = f"{'The step' if step is None else f'Step {step}'} ({batch_name(origin)}) raised {reason}."
        if blaming and samples:
            samples = tuple(samples[at] for at in blaming[0].samples if at < len(samples))
            verb = "stands" if len(samples) == 1 else "stand"
            message += f" Of its batch, {samples_name(samples)} {verb} out: {blaming[0].text}."
        elif novelties:
            texts = "; ".join(one.text for one in novelties[:_MOST_NOVELTIES])
            message += f" New about its batch: {texts}."
        elif batch:
            message += " Nothing about its batch stands out from the run so far, so the cause may not be in the data."
        if samples and not blaming:
            message += f" The batch holds {samples_name(samples)}."
        return Incident(STEP_FAILURE, origin, message, samples, line, step, cause=reason)
