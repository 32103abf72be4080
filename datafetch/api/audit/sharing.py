"""Judge how ranks and workers share one epoch of a loader."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from datafetch.analysis.lineage.traces import LoaderKey
from datafetch.analysis.rules.uneven_ranks import uneven
from datafetch.analysis.signals.delivery import by_name, is_beyond_chance, joined
from datafetch.api.audit.trial import Trial
from datafetch.records.verdicts import SAMPLES, Verdict

_CODE = "duplicated-samples"
# Padding changes a held-out score noticeably from this share of the set on.
_MUCH_PADDING = 0.01
_MOST_NAMED = 10_000


def verdicts_on_sharing(trials: list[Trial], alone: Trial | None) -> Iterator[Verdict]:
    """`trials` has one for each rank. `alone` is that of a single process, which says what there is to share."""
    for loader in dict.fromkeys(one.origin[:2] for trial in trials for one in trial.served):
        epochs = sorted({key[2] for trial in trials for key in trial.lengths if key[:2] == loader})
        for judge in (_unevenness, _sharing):
            yield from list(filter(None, (judge(trials, alone, loader, epoch) for epoch in epochs)))[:1]


def _lengths(trials: list[Trial], loader: LoaderKey, epoch: int) -> dict[int, tuple[int, bool]]:
    return {key[3]: one for trial in trials for key, one in trial.lengths.items() if key[:3] == (*loader, epoch)}


def _unevenness(trials: list[Trial], alone: Trial | None, loader: LoaderKey, epoch: int) -> Verdict | None:
    found = uneven(loader, _lengths(trials, loader, epoch))
    return found and Verdict("uneven-ranks", found[0], *loader, None, found[1], hits=1)


def _sharing(trials: list[Trial], alone: Trial | None, loader: LoaderKey, epoch: int) -> Verdict | None:
    facts, ranks = trials[0].facts.get(loader, {}), len(trials)
    is_stream, order = bool(facts.get("stream")), facts.get("order", {})
    readers: dict[tuple[int, int | None], list[np.ndarray]] = defaultdict(list)
    for rank, trial in enumerate(trials):
        for one in (one for one in trial.served if one.origin[:3] == (*loader, epoch)):
            readers[rank, one.worker if is_stream else None].append(one.identities)
    if len(readers) < 2 or order.get("draws") or facts.get("ignores_index"):
        return None
    shift = np.uint64(32 if is_stream and by_name(next(iter(readers.values()))) else 0)
    shares = {reader: joined(batches) >> shift for reader, batches in readers.items()}
    ids = joined(np.unique(share) for share in shares.values())
    distinct, counts = np.unique(ids, return_counts=True)
    repeats, batch = len(ids) - len(distinct), max(len(one) for some in readers.values() for one in some)
    has_ended = all(ended for _, ended in _lengths(trials, loader, epoch).values())
    # A sampler fills up the ranks' last batches, with samples that have come already.
    earlier = joined(np.unique(joined(some[:-1]) >> shift) for some in readers.values())
    is_padding = has_ended and ranks > 1 and repeats < ranks * batch and len(earlier) == len(np.unique(earlier))
    is_padding &= repeats < len(distinct) or not is_stream
    first = next(iter(shares.values()))
    repeated = np.flatnonzero(np.isin(first, distinct[counts > 1])) if is_stream else distinct[counts > 1]
    if is_padding and repeats and loader[0] != "train" and repeats >= _MUCH_PADDING * len(distinct):
        message = (
            f"To give the {ranks} ranks equally many, the {loader[0]} set is padded with {SAMPLES}. They are scored "
            "twice. Evaluate on one rank, or drop the repeats as the results are gathered."
        )
        return _verdict("warning", loader, message, repeated, len(distinct))
    pairs = len(ids) ** 2 / 2 - sum(len(share) ** 2 / 2 for share in shares.values())
    overlaps = not is_padding and is_beyond_chance(repeats, pairs, shares.values())
    whole = None if alone is None else joined(one.identities for one in alone.served if one.origin[:3] == (*loader, 0))
    has_whole = alone is not None and _lengths([alone], loader, 0).get(0, (0, False))[1]
    size = order.get("population") or (len(np.unique(whole)) if whole is not None and has_whole else None)
    is_full = all(len(one) == batch for some in readers.values() for one in some)
    missing = size - len(distinct) if size and has_ended else 0
    missing = missing if missing >= (len(readers) * batch if is_full else ranks) or (overlaps and missing > 0) else 0
    if not (overlaps or missing):
        return None
    who = "ranks" if ranks > 1 else "workers"
    did = [f"deliver {repeats:,} samples more than once"] if overlaps else []
    did += [f"leave {missing:,} of {size:,} out"] if missing else []
    how = (
        "Share the data out by the rank and get_worker_info(), after any shuffle with a seed that all have in common."
        if is_stream
        else "Use a DistributedSampler, with the same seed on all ranks."
    )
    message = f"In epoch {epoch}, the {who} {' and '.join(did)}. {how}"
    return _verdict("error", loader, message, repeated if overlaps else repeated[:0], 0)


def _verdict(severity: str, loader: LoaderKey, message: str, indices: np.ndarray, judged: int) -> Verdict:
    samples = tuple((int(index), None) for index in indices[:_MOST_NAMED])
    return Verdict(_CODE, severity, *loader, None, message, samples, hits=1, judged=judged)
