"""Tell whether another number of workers changes which samples arrive. Each reading runs in a forked process."""

from __future__ import annotations

from collections import Counter
from itertools import islice
from typing import Any, NamedTuple

from datafetch.analysis.checks.context import CheckContext
from datafetch.analysis.checks.findings import Finding
from datafetch.api.peek import timed
from datafetch.api.scan import scan
from datafetch.api.tune.timing import Settings, follows_its_sampler, set_index_sampler, with_settings
from datafetch.values.generators import seed_all

# The faults that workers can bring about.
_CODES = (
    "load-failure",
    "swallowed-error",
    "duplicated-samples",
    "dropped-samples",
    "shared-handle",
    "repeated-randomness",
)
# So many samples of each batch are enough, in so many batches.
_FOR_VETTING, _FOR_CAUSES = (8, 8), (64, 64)


class Delivery(NamedTuple):
    """What a short scan of a loader saw."""

    alarms: dict[str, str]  # by code
    contents: Counter[tuple[int, int]]  # each sample's index, or 0 in a stream, with its hash as it was loaded
    is_whole: bool
    draws: bool  # whether making the samples draws random numbers
    loading_draws: bool  # whether their hashes depend on that


def delivery_of(loader: Any, settings: Settings, split: str, *, is_short: bool) -> Delivery:
    """Scan the first batches, or all of a stream that `is_short`."""
    size, batches = _FOR_VETTING[0], max(_FOR_VETTING[1], 2 * settings.num_workers)
    loader = _shortened(with_settings(loader, settings), size, batches)
    is_whole = is_short and not follows_its_sampler(loader)
    capture = scan(loader, split, None if is_whole else batches, lines=False)
    selection, alarms = capture._selection, capture.check().alarms
    is_stream = any(facts["stream"] for facts in selection.store.run.facts.values())
    ledger = CheckContext(selection.store.run, selection).ledger
    pairs = (pair for key, columns in ledger.items() if not key[2] for pair in zip(*columns[:2], strict=True))
    drawing = [entry for log in selection.store.logs for entry in log.entries if entry.draws]
    return Delivery(
        {one.code: one.message for one in alarms if one.code in _CODES},
        Counter((0 if is_stream else index, content) for index, content in pairs),
        is_whole or not is_stream,
        bool(drawing),
        any(entry.stage == "load_sample" for entry in drawing),
    )


def _shortened(loader: Any, size: int, batches: int) -> Any:
    """The loader over the same few indices, whatever its settings."""
    seed_all(0)
    if follows_its_sampler(loader):
        indices = islice(loader._index_sampler, batches)
        is_batched = loader.batch_sampler is not None
        set_index_sampler(loader, [list(some)[:size] if is_batched else some for some in indices])
    return loader


def change_in(before: Delivery, after: Delivery) -> str | None:
    """The fault or the loss that the other settings bring, as the end of a sentence that begins with "It"."""
    for code in (code for code in _CODES if code in after.alarms and code not in before.alarms):
        return f"has the fault {code}. {after.alarms[code].removesuffix('.')}"
    counts = before.contents.total(), after.contents.total()
    if before.is_whole and after.is_whole and counts[0] != counts[1] and not any(index for index, _ in after.contents):
        return f"gave {counts[1]:,} samples in an epoch, and not {counts[0]:,}"
    return None


def has_other_samples(before: Delivery, after: Delivery) -> bool:
    """Whether samples that no random draw decides have other contents."""
    if before.loading_draws or not (before.is_whole and after.is_whole):
        return False
    shared = {index for index, _ in before.contents} & {index for index, _ in after.contents}
    return any(pair[0] in shared for pair in before.contents.keys() ^ after.contents.keys())


def causes_in(loader: Any, settings: Settings | None, split: str, seconds: float) -> list[Finding]:
    """The profile's findings."""
    size, batches = _FOR_CAUSES
    if settings:
        loader = _shortened(with_settings(loader, settings), size, batches)
    return timed(loader, split, batches, seconds=seconds).profile().findings
