"""Run every check over a capture, in one pass."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable

import numpy as np

from datafetch.analysis.checks import (
    alignment,
    classes,
    failures,
    finite,
    layout,
    loop,
    masks,
    mutation,
    order,
    overflow,
    precision,
    randomness,
    scale,
    splits,
    targets,
)
from datafetch.analysis.checks.base import Check, Study
from datafetch.analysis.findings import Finding, Findings
from datafetch.analysis.trips import Trip, batches_of
from datafetch.records.identity import Ledger
from datafetch.records.selection import Selection
from datafetch.records.stages import unknown

CHECKS: tuple[type[Check], ...] = (
    *(failures.Failures, finite.NonFinite, scale.Scale, overflow.Wraparound, precision.Float64),
    *(layout.ScrambledLayout, masks.MaskValues, alignment.UnpairedTransform, targets.NoLabels),
    *(targets.Padding, targets.TransposedList, randomness.RepeatedRandomness, order.DuplicatedSamples),
    *(order.FixedOrder, classes.SortedLabels),
    *(mutation.MutatedDataset, randomness.RandomEval, splits.SplitMismatch, splits.SplitLeak, splits.ClassMap),
    *(loop.LossSpike, loop.UnevenRanks),
)
CODES = tuple(code for check in CHECKS for code in check.codes)
# These are about particular samples, so each split's are causes of their own.
_OF_SAMPLES = ("non-finite", "load-failure", "collate-failure", "split-leak", "loss-spike")


def checked_codes(codes: str | Iterable[str], also: Iterable[str] = ()) -> set[str]:
    codes, known = {codes} if isinstance(codes, str) else set(codes), [*CODES, *also]
    for code in codes - set(known):
        raise ValueError(unknown("code", code, known))
    return codes


def run_checks(selection: Selection, ignore: set[str]) -> Findings:
    study = _study(selection)
    checks = [check(study) for check in CHECKS if not ignore.issuperset(check.codes)]
    broken: dict[Check, str] = {}
    seen, first_epoch = Counter[object](), dict[object, int]()
    with np.errstate(all="ignore"):
        for parts in batches_of(selection.records):
            trip = Trip(parts)
            is_first = first_epoch.setdefault(trip.key, trip.origin.epoch) == trip.origin.epoch
            for check in checks:
                wanted = check.most_samples is None or (is_first and seen[trip.key] < check.most_samples)
                if wanted and trip.depth >= check.depth and check not in broken:
                    try:
                        check.see(trip)
                    except Exception as error:
                        broken[check] = repr(error)
            seen[trip.key] += len(trip.samples) or 1
        found: list[Finding] = []
        for check in checks:
            try:
                found += [] if check in broken else check.conclude()
            except Exception as error:
                broken[check] = repr(error)
    skipped = {
        code: f"failed, by a fault in datafetch: {broken[check]}" if check in broken else f"needs {check.needs}"
        for check in checks
        for code in check.codes
        if (check in broken or not check.ran) and code not in ignore
    }
    return Findings(_one_for_each_cause([finding for finding in found if finding.code not in ignore]), skipped)


def _study(selection: Selection) -> Study:
    ledger = Ledger()
    for log, _ in selection.records.parts:
        ledger.add(log)
    kept = {key[:2] for key in ledger}
    if all(key in ("split", "loader") for key, _ in selection.filters):
        for key, columns in (selection.store.ledger or {}).items():
            if key[:2] in kept:
                ledger.extend(key, *columns)
    study, epochs = Study(selection.store.run, ledger), Counter[tuple[str, int | None, int]]()
    for key, (indices, _) in ledger.items():
        epochs[key[:3]] += len(indices)
    for (split, loader, _), size in epochs.items():
        study.sizes[split, loader] = max(size, study.sizes[split, loader])
    return study


def _one_for_each_cause(findings: list[Finding]) -> list[Finding]:
    sorted_splits = {
        finding.split for finding in findings if finding.code == "sorted-labels" and finding.severity != "info"
    }
    causes: dict[object, Finding] = {}
    for at, finding in enumerate(findings):
        if finding.code == "fixed-order" and finding.split in sorted_splits:
            continue
        name = (finding.op or "").rpartition(" (")[0]
        key = at if finding.code in _OF_SAMPLES else (finding.code, finding.severity, name)
        first = causes.setdefault(key, finding)
        if first.split != finding.split:
            causes[key] = dataclasses.replace(first, message=f"{first.message} The same goes for {finding.split}.")
    return list(causes.values())
