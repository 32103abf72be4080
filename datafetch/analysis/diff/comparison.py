"""Whether one step gives different outputs in two runs, beyond what another seed would."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from datafetch.analysis.checks.wording import shape_text
from datafetch.records.entry import Entry
from datafetch.values.summary import Field
from datafetch.values.walk import Path, name_of

Calls = list[Entry]
_Seen = list[tuple[Field, Field | None]]  # each output, with the input that it came from
# A diff makes some hundred comparisons, and must not cry wolf in a test suite that runs all day.
UNLIKELY = 1e-7


def difference_in(old: Calls, new: Calls, *, same_data: bool, samples_vary: bool) -> tuple[str, str] | None:
    """The kind of the first difference, and what to say of it."""
    if not (old and new):
        return None
    was, now = _by_field(old), _by_field(new)
    for ours, theirs, calls, what in ((was, now, old, "no longer gives"), (now, was, new, "now also gives")):
        for path, seen in ours.items():
            # How many items a list has may vary from sample to sample.
            is_an_item = any(isinstance(key, int) for key in path[1:]) or "..." in path
            if path not in theirs and len(seen) == len(calls) and not is_an_item:
                return "fields", f"{what} the field {name_of(path) or '(the whole value)'}"
    is_batch = old[0].sample is None
    for path in (path for path in was if path in now):
        found = _form(was[path], now[path], is_batch, samples_vary) or _values(
            was[path], now[path], same_data, is_batch
        )
        if found:
            return found[0], f"{found[1]}{f' in the field {name_of(path)}' if path else ''}"
    return None


def _by_field(calls: Calls) -> dict[Path, _Seen]:
    found: dict[Path, _Seen] = defaultdict(list)
    for entry in calls:
        given = {field.path: field for field in entry.given_fields}
        for field in entry.fields:
            found[field.path].append((field, given.get(field.path)))
    return found


def _form(old: _Seen, new: _Seen, is_batch: bool, samples_vary: bool) -> tuple[str, str] | None:
    for kind in ("type", "dtype"):
        was, now = ({getattr(field, kind) for field, _ in seen} for seen in (old, new))
        if not was & now:
            return kind, f"gave {'|'.join(map(str, was))}, and now gives {'|'.join(map(str, now))}"
    shapes = [[field.shape for field, _ in seen if field.shape is not None and field.dtype] for seen in (old, new)]
    if not all(shapes):
        return None
    differs = not set(map(len, shapes[0])) & set(map(len, shapes[1]))
    if len({len(shape) for side in shapes for shape in side}) == 1:
        # A size that varies may be the same by chance in a few calls, unless they are batches of uniform samples.
        enough = min(map(len, shapes)) >= 4 or (is_batch and not samples_vary)
        for axis, (ours, theirs) in enumerate(zip(*(zip(*side, strict=True) for side in shapes), strict=True)):
            if is_batch and not axis:
                differs |= max(ours) != max(theirs) and not samples_vary
            else:
                differs |= (enough and len(set(ours)) == len(set(theirs)) == 1 and ours[0] != theirs[0]) or are_apart(
                    ours, theirs
                )
    was_shape, now_shape = (shape_text(side[0]) for side in shapes)
    return ("shape", f"gave {was_shape}, and now gives {now_shape}") if differs else None


def _gain(field: Field, given: Field | None) -> float | None:
    return field.std / given.std if given and given.std and field.std else None


def _shift(field: Field, given: Field | None) -> float | None:
    gain = _gain(field, given)
    return None if gain is None or given is None else (field.mean or 0) - gain * (given.mean or 0)


def _values(old: _Seen, new: _Seen, same_data: bool, is_batch: bool) -> tuple[str, str] | None:
    def figures(of: Callable[[Field, Field | None], float | None]) -> list[np.ndarray]:
        return [np.array([one for pair in seen if (one := of(*pair)) is not None], float) for seen in (old, new)]

    spreads, means = figures(lambda field, _: field.std), figures(lambda field, _: field.mean)
    if not (spreads[0].size and spreads[1].size):
        return None
    scale = float(max(spreads[0].mean(), spreads[1].mean()))
    # What an op does to each sample varies far less than the samples do, and for a fixed scaling not at all.
    differs = _fixed_apart(figures(_gain), 0.0) or _fixed_apart(figures(_shift), scale)
    if min(field.size for field, _ in old + new) >= 32:
        low, high = sorted(spreads, key=np.mean)
        differs |= bool(low.max() > 0 and high.min() > (4 if is_batch else 30) * low.max())
    if same_data:
        tests = (spreads, means, figures(_gain), figures(lambda field, _: float(field.is_spoilt)))
        differs |= any(are_apart(*pair) for pair in tests)
    if not differs:
        return None
    was, now = (f"mean {mean.mean():.3g}, std {spread.mean():.3g}" for mean, spread in zip(means, spreads, strict=True))
    spoilt = sum(field.is_spoilt for field, _ in new)
    return "values", f"gave {was}, and now gives {now}{f', with NaN or inf in {spoilt} calls' if spoilt else ''}"


def _fixed_apart(sides: list[np.ndarray], scale: float) -> bool:
    ours, theirs = sides
    if min(ours.size, theirs.size) < 4:
        return False
    gap = abs(ours.mean() - theirs.mean())
    return bool(gap > 1e-3 * max(scale, abs(ours.mean())) and gap > 30 * max(np.ptp(ours), np.ptp(theirs)))


def are_apart(ours: np.ndarray | tuple[int, ...], theirs: np.ndarray | tuple[int, ...]) -> bool:
    """The two-sample Kolmogorov-Smirnov test, on figures rounded past what float32 arithmetic can tell apart."""
    one, other = (np.sort([float(f"{figure:.3g}") for figure in side]) for side in (ours, theirs))
    if not (one.size and other.size) or math.isclose(one.mean(), other.mean(), rel_tol=0.02, abs_tol=1e-5):
        return False
    both = np.concatenate([one, other])
    distance = np.abs(
        np.searchsorted(one, both, "right") / one.size - np.searchsorted(other, both, "right") / other.size
    ).max()
    if distance == 1:
        return 2 / math.comb(both.size, min(one.size, other.size, 100)) < UNLIKELY
    return 2 * math.exp(-2 * distance**2 * one.size * other.size / both.size) < UNLIKELY
