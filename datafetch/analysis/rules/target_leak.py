"""The target is among the features.

Why it matters: The model learns to copy one column. Every score is near perfect, and it is useless on new data.

How it is detected: Rows from all over the epoch are kept, and each column of the model's input is compared with the
target. A column leaks if it is the target at any scale, its logarithm, or a renumbering or one-hot form of its classes.
A column that only puts the targets in order gives `info`. A lagged target is not equal to the target, however close. A
target that mostly repeats the input, as an autoencoder's or a shifted sequence does, is not judged. A whole field
beside the main input is compared in the same way, with the last field where none is named as a target. That is a
warning, or `info` for a single number beside arrays, which may only be kept for a metric.

When it can be wrong: The model does not get that column, or the task is a toy whose answer is one of its inputs.

Fix: Drop the target, and all that is computed from it, from the feature columns. End a window before its target.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.rule import Topic, ValuesRule
from datafetch.analysis.checks.wording import column_names, field_name
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.records.verdicts import Verdict
from datafetch.values.fields.roles import Kind, has_word, is_bookkeeping
from datafetch.values.walk import Path, name_of

_FEWEST_ROWS, _MOST_ROWS = 24, 512
_FEWEST_COLUMNS, _MOST_COLUMNS, _MOST_TARGETS, _MOST_PAIRS = 3, 8192, 64, 32
# What is left of the target after the best line through a column, as a share of its spread. It allows for float16.
_EXACT = 1e-3
# A target with up to 32 values has classes. A typical class needs 5 rows, as fewer can match a column by chance.
_MOST_CLASSES, _FEWEST_OF_A_CLASS = 32, 5
# Rows that span no more dimensions than this follow a formula, as a ramp or a sine does, and so does their target.
_MOST_FORMULA_RANK = 3
_NO_INPUTS = ("raw", "orig", "original", "clean", "true", "unscaled", "unnormalized", "noise", "eps", "weight", "mask")


@dataclass
class _Rows:
    """Features and targets of one loader. Once there are too many, every second row is dropped."""

    shape: tuple[int, ...]
    is_table: bool  # whether each field of a sample is a single number, so that the model must get them
    features: list[np.ndarray] = field(default_factory=list)
    targets: list[np.ndarray] = field(default_factory=list)
    stride: int = 1
    calls: int = 0

    def wants_more(self) -> bool:
        self.calls += 1
        return self.calls % self.stride == 0

    def add(self, features: np.ndarray, targets: np.ndarray) -> None:
        self.features += [row.astype(np.float64) for row in features[:_MOST_ROWS]]
        self.targets += [row.astype(np.float64) for row in targets[:_MOST_ROWS]]
        if len(self.features) > _MOST_ROWS:
            self.features, self.targets, self.stride = self.features[::2], self.targets[::2], 2 * self.stride


class TargetLeak(ValuesRule):
    code, topic = "target-leak", Topic.TARGETS

    def begin(self) -> None:
        self._rows: dict[LoaderKey, dict[tuple[Path, Path], _Rows]] = {}

    def see(self, batch: BatchTrace) -> None:
        pairs = self._rows.setdefault(batch.loader, {})
        for end in batch.ends if batch.has_values else ():
            for paths in _features_and_targets(end):
                features, target = (end.final[path] for path in paths)
                is_table = not any(one.sample_shape for one in end.final.values())
                if paths not in pairs and len(pairs) < _MOST_PAIRS:
                    pairs[paths] = _Rows(features.sample_shape, is_table)
                rows = pairs.get(paths)
                if rows and rows.shape == features.sample_shape and rows.wants_more():
                    left, right = _as_rows(features), _as_rows(target)
                    is_alike = right is not None and (not rows.targets or len(rows.targets[0]) == right.shape[1])
                    if left is not None and right is not None and is_alike and len(left) == len(right):
                        rows.add(left, right)

    def conclude(self) -> Iterator[Verdict]:
        for loader, pairs in self._rows.items():
            found = (self._judge(loader, paths, rows) for paths, rows in pairs.items())
            yield from sorted(filter(None, found), key=lambda verdict: verdict.severity == "info")[:1]

    def _judge(self, loader: LoaderKey, paths: tuple[Path, Path], rows: _Rows) -> Verdict | None:
        if len(rows.features) < _FEWEST_ROWS:
            return None
        features, targets = np.nan_to_num(rows.features), np.nan_to_num(rows.targets)
        if features.shape == targets.shape:
            return self._judge_field(loader, paths, rows, features, targets)
        if targets.shape[1] > 1 and np.isin(targets, (0, 1)).all() and (targets.sum(axis=1) == 1).all():
            targets = targets.argmax(axis=1)[:, None].astype(np.float64)
        leaks = [_leak(features, target) for target in targets.T if target.std()]
        # Forecasters give the decoder the end of the input as the start of its target.
        if not leaks or leaks[-1] is None or (len(rows.shape) > 1 and None in leaks):
            return None
        column, how, is_sure = leaks[-1]
        names = column_names(self.context.fact(loader, "columns", {}), rows.shape[-1])
        place = ", ".join(map(str, np.unravel_index(column, rows.shape)))
        place += f" ({names[column % rows.shape[-1]]!r})" if names else ""
        message = (
            f"{'Column' if len(rows.shape) == 1 else 'Position'} {place} of {field_name(paths[0])} {how}, in all "
            f"{len(features):,} rows that were compared. "
        )
        if is_sure and None not in leaks:
            message += "The model will learn to copy it. Take the target out of the features."
            return self.verdict(Evidence(loader), "error", message, 0)
        message += "That is a leak if the column is computed from the target, or is not known at prediction time."
        return self.verdict(Evidence(loader), "info", message, 0)

    def _judge_field(
        self, loader: LoaderKey, paths: tuple[Path, Path], rows: _Rows, features: np.ndarray, targets: np.ndarray
    ) -> Verdict | None:
        """Judge a field that has a number for each of the target's."""
        varied = [at for at in range(min(targets.shape[1], _MOST_TARGETS)) if targets[:, at].std()]
        leaks = [_leak(features[:, at : at + 1], targets[:, at]) for at in varied]
        if not leaks or leaks[-1] is None or not all(one and one[2] for one in leaks):
            return None
        is_sure = rows.is_table or len(varied) > 1
        how = leaks[-1][1].replace("the target", f"the target {name_of(paths[1])}", 1)
        message = (
            f"The field {name_of(paths[0])} {how}, in all {len(features):,} rows that were compared. "
            "If the model gets it, it will learn to copy it."
        )
        return self.verdict(Evidence(loader), "warning" if is_sure else "info", message, 0)


def _features_and_targets(end: SampleTrace) -> Iterator[tuple[Path, Path]]:
    """The rows or windows that the model may get, each with the target."""
    sizes = {path: int(np.prod(version.sample_shape)) for path, version in end.final.items() if version.field.finite}
    kinds = end.reading.kinds
    named = [path for path in sizes if kinds[path] is Kind.LABEL or has_word(str(path[-1:]), ("label", "target", "y"))]
    # A target's scale or length says something about it, and may well follow from the inputs.
    named = [path for path in named if kinds[path] is not Kind.DETAIL]
    is_tuple = len(end.final) > 1 and all(len(path) == 1 and isinstance(path[0], int) for path in end.final)
    for target in dict.fromkeys([*named, *(list(sizes)[-1:] if is_tuple else ())]):
        for path, size in sizes.items() if sizes[target] <= _MOST_TARGETS else ():
            is_table = (
                kinds[path] in (Kind.OTHER, Kind.TOKENS, Kind.WAVEFORM) and len(end.final[path].sample_shape) <= 2
            )
            is_input = path == end.reading.model_input or (path not in named and not is_tuple) or path < target
            is_larger = max(_FEWEST_COLUMNS, 2 * sizes[target]) <= size <= _MOST_COLUMNS
            is_a_target = path in named or has_word(str(path), ("label", "target"))
            if is_table and is_larger and is_input and not is_a_target:
                yield path, target
    # Whatever it is called, the last field is most likely the target.
    for target in named or list(sizes)[-1:]:
        yield from ((path, target) for path in sizes if path not in named and _is_a_side_input(end, path, target))


def _is_a_side_input(end: SampleTrace, path: Path, target: Path) -> bool:
    """Whether a field has the target's size, and is neither an autoencoder's input nor a copy that is kept for show."""
    own, wanted = end.final[path], end.final[target]
    size, name = math.prod(own.sample_shape), name_of(path)
    is_aside = has_word(name, _NO_INPUTS) or is_bookkeeping(path, size > 1)
    if path == target or size != math.prod(wanted.sample_shape) or size > _MOST_COLUMNS or is_aside:
        return False
    # In a tuple, what follows the target's place is a target too.
    is_later = isinstance(path[0], int) and isinstance(target[0], int) and path[0] > target[0]
    if is_later or end.reading.kinds[path] not in (Kind.OTHER, Kind.WAVEFORM):
        return False
    sizes = [math.prod(one.sample_shape) for one in end.final.values()]
    if size == 1:
        return len(sizes) > 2
    # Noise is its own target in diffusion, and tokens are in a causal model.
    return own.is_float and max(sizes) > size and not any(one.is_made_up for one in own.lineage())


def _as_rows(version: FieldVersion) -> np.ndarray | None:
    if version.numbers is None:
        return None
    return version.numbers.reshape(len(version.numbers) if version.is_batch and version.shape else 1, -1)


def _leak(features: np.ndarray, target: np.ndarray) -> tuple[int, str, bool] | None:
    """The column that gives the target away, how it does, and whether that can only be a leak."""
    levels, classes, counts = np.unique(target, return_inverse=True, return_counts=True)
    if len(target) - counts.max() < _FEWEST_OF_A_CLASS:
        return None
    exact = _on_a_line(features, target)
    equal = [column for column in exact if np.allclose(features[:, column], target)]
    # The target of a sine equals the step one period before it, but not the latest.
    if len(levels) > 2 and _follows_a_formula(features) and features.shape[1] - 1 not in equal:
        return None
    if equal:
        return equal[-1], "equals the target", True
    if exact:
        return exact[-1], "is the target on another scale", True
    if len(levels) <= _MOST_CLASSES:
        return _leak_of_classes(features, classes, counts)
    # Over a narrow range a logarithm is a line, which has been tried.
    for curve in (np.log(target), np.log1p(target), np.exp(target), np.expm1(target)):
        if np.isfinite(curve).all() and (found := _on_a_line(features, curve)):
            return found[-1], "is the target, but for a logarithm", True
    steps = np.diff(features[np.argsort(target)], axis=0)[np.diff(np.sort(target)) > 0]
    ordered = np.flatnonzero((steps > 0).all(axis=0) | (steps < 0).all(axis=0))
    return (int(ordered[0]), "puts the targets in their exact order", False) if len(ordered) == 1 else None


def _follows_a_formula(features: np.ndarray) -> bool:
    some = features[:, :64] - features[:, :64].mean(axis=0)
    spreads = np.linalg.svd(some / np.maximum(some.std(axis=0), 1e-12), compute_uv=False)
    rank = np.count_nonzero(spreads > _EXACT * spreads[0])
    return bool(rank <= _MOST_FORMULA_RANK and rank < np.count_nonzero(some.std(axis=0)) - 1)


def _on_a_line(features: np.ndarray, target: np.ndarray) -> list[int]:
    centred, wanted = features - features.mean(axis=0), (target - target.mean()) / target.std()
    correlations = np.nan_to_num(wanted @ centred / (len(target) * centred.std(axis=0)), posinf=0, neginf=0)
    return [int(column) for column in np.flatnonzero(1 - correlations**2 < _EXACT**2)]


def _leak_of_classes(features: np.ndarray, classes: np.ndarray, counts: np.ndarray) -> tuple[int, str, bool] | None:
    if np.median(counts) < _FEWEST_OF_A_CLASS:
        return None
    groups = [features[classes == one] for one in range(len(counts))]
    lows, highs = (np.array([reduce(group, axis=0) for group in groups]) for reduce in (np.min, np.max))
    settled = np.flatnonzero((lows == highs).all(axis=0) & (lows.min(axis=0) < lows.max(axis=0)))
    if len(settled) and len(np.unique(lows[:, settled], axis=0)) == len(counts):
        return int(settled[0]), "has the target's classes under other numbers", True
    order = np.argsort(lows, axis=0)
    lows, highs = np.take_along_axis(lows, order, 0), np.take_along_axis(highs, order, 0)
    apart = np.flatnonzero((lows[1:] > highs[:-1]).all(axis=0))
    return (int(apart[0]), "tells the target's classes apart by itself", False) if len(apart) == 1 else None
