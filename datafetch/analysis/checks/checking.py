"""Turn a capture into findings: run the rules or take a scan's verdicts, and merge those with one cause."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from datafetch.analysis.checks.checker import FAILED, Checker
from datafetch.analysis.checks.context import CheckContext
from datafetch.analysis.checks.findings import Finding, Findings
from datafetch.analysis.checks.needs import traits_of
from datafetch.analysis.checks.rule import BY_SCAN, Rule, Topic
from datafetch.analysis.checks.wording import first_few, folders_to_name, loader_name, sample_name
from datafetch.analysis.lineage.traces import BatchTrace, batches_of
from datafetch.analysis.rules import all_rules
from datafetch.interrupts import faults
from datafetch.records.alerts import reason_for
from datafetch.records.run import Run
from datafetch.records.selection import Selection
from datafetch.records.stages import SPLITS, unknown
from datafetch.records.store import Store
from datafetch.records.verdicts import SAMPLES, SEVERITIES, Coverage, Judgement, Verdict

RULES = {rule.code: rule for rule in all_rules()}
CODES = tuple(RULES)
# A training run's report waits for `check()`. Tracing this many samples of each loader takes a few seconds.
_MOST_SAMPLES = 10_000
_SAMPLES_IN_A_MESSAGE = 3


def checked_codes(codes: str | Iterable[str], also: Iterable[str] = ()) -> set[str]:
    """The codes as a set. One that is neither a rule's nor in `also` raises."""
    codes, known = {codes} if isinstance(codes, str) else set(codes), [*CODES, *also]
    for code in codes - set(known):
        raise ValueError(unknown("code", code, known))
    return codes


def run_checks(selection: Selection, ignore: set[str], roles: Mapping[str, str] | None = None) -> Findings:
    """The findings for a selection, without the codes in `ignore`. `roles` add to those that the run has."""
    run = selection.store.run
    rules = [rule for rule in RULES.values() if rule.code not in ignore]
    all_roles = dict(run.roles) | dict(roles or {})
    stored = selection.judgements() if all_roles == dict(run.roles) else ()
    notes = selection.gaps(judged_by_scan=bool(stored))
    if stored:
        rest = _judge(selection, [rule for rule in rules if rule.compares_ranks], all_roles)
        judgements, coverage = [*stored, rest], [one for judgement in stored for one in judgement.coverage]
        # A rule has run if it ran on any rank, but its failure on one rank is always said.
        skipped = rest.skipped | {
            code: reason
            for judgement in stored
            for code, reason in judgement.skipped.items()
            if reason.startswith(FAILED) or all(code in other.skipped for other in stored)
        }
    else:
        judgement = _judge(selection, rules, all_roles)
        judgements = _with_first_values(judgement, selection.first_values() if all_roles == dict(run.roles) else ())
        coverage, skipped = list(judgements[0].coverage), judgements[0].skipped
        if run.judgements:
            why = "Roles were given after the scan" if selection.judgements() else "This selection is part of a scan"
            kept, with_values = (sum(getattr(one, name) for one in coverage) for name in ("samples", "with_values"))
            notes.append(
                f"{why}, so only the kept samples were judged again: {kept:,}, of which {with_values:,} have values."
            )
    verdicts = [verdict for verdict in _merge_ranks(judgements, run) if verdict.code not in ignore]
    notes += [f"In {loader_name(*one[:2])}, {limit}" for one in coverage for limit in one.limits]
    skipped = {code: skipped[code] for code in CODES if code in skipped and code not in ignore}
    return Findings(
        _one_for_each_cause(verdicts, selection),
        skipped,
        dict.fromkeys(notes),
        judged=_amounts(coverage),
        roles={loader_name(*one[:2]): one.roles for one in coverage},
        remedies=_remedies(skipped, run, coverage),
    )


def judge_values(store: Store) -> Judgement:
    """Run the rules for faults in values on a few batches of one loader. It never raises."""
    rules = [rule for rule in RULES.values() if rule.topic in (Topic.VALUES, Topic.TARGETS) and not rule.every_epoch]
    try:
        judgement = _judge(Selection(store), rules, dict(store.run.roles))
    except faults() as error:
        store.run.notes[f"The first batches' values were not judged: {FAILED}{reason_for(error)}"] = None
        return Judgement(0, (), (), {})
    return judgement._replace(
        skipped=dict.fromkeys(RULES.keys() - {rule.code for rule in rules}, "") | judgement.skipped
    )


def _with_first_values(judgement: Judgement, firsts: Sequence[Judgement]) -> list[Judgement]:
    """The judgement of the kept records, and what the values of the first batches add to it."""

    def gravest(verdicts: Iterable[Verdict]) -> dict[object, int]:
        ranks = sorted((SEVERITIES.index(one.severity), at, one) for at, one in enumerate(verdicts))
        return {(one.code, one.split, one.loader): rank for rank, _, one in reversed(ranks)}

    kept, early = gravest(judgement.verdicts), gravest(one for first in firsts for one in first.verdicts)
    # The records cover more samples, so their verdict stands unless the values gave a graver one.
    graver = {key for key, rank in early.items() if rank < kept.get(key, len(SEVERITIES))}

    def chosen(of: Judgement, *, is_early: bool) -> Judgement:
        verdicts = (one for one in of.verdicts if ((one.code, one.split, one.loader) in graver) == is_early)
        return of._replace(verdicts=tuple(verdicts))

    with_values = Counter[object]()
    for one in (one for first in firsts for one in first.coverage):
        with_values[one[:2]] += one.with_values
    judgement = judgement._replace(
        coverage=tuple(
            one._replace(with_values=min(one.samples, max(one.with_values, with_values[one[:2]])))
            for one in judgement.coverage
        ),
        skipped={code: why for code, why in judgement.skipped.items() if all(code in one.skipped for one in firsts)},
    )
    return [chosen(judgement, is_early=False), *(chosen(one, is_early=True) for one in firsts)]


def _remedies(skipped: Mapping[str, str], run: Run, coverage: Sequence[Coverage]) -> dict[str, str]:
    """What to do about each skipped code that could apply to the data."""
    traits, found = traits_of(run, coverage), {}
    for code, reason in skipped.items():
        remedy = None if reason.startswith(FAILED) else RULES[code].remedy
        if reason.startswith(FAILED) or all(traits & one for one in RULES[code].applies_to):
            found[code] = reason if remedy is None or (remedy == BY_SCAN and run.is_scan) else remedy
    return found


def _judge(selection: Selection, rules: list[type[Rule]], roles: Mapping[str, str]) -> Judgement:
    checker = Checker(CheckContext(selection.store.run, selection), rules, _MOST_SAMPLES)
    for parts in batches_of(selection.records):
        checker.see(BatchTrace(parts, roles))
    return checker.conclude()


def _amounts(coverage: Sequence[Coverage]) -> dict[str, dict[str, int]]:
    amounts: dict[str, Counter[str]] = {}
    for one in sorted(coverage, key=lambda one: (SPLITS.index(one.split), one.loader or 0)):
        counts = {name: getattr(one, name) for name in ("batches", "samples", "with_statistics", "with_values")}
        counts["in_detail"] = one.samples - one.screened
        amounts.setdefault(loader_name(*one[:2]), Counter()).update(counts)
    return {name: dict(counts) for name, counts in amounts.items()}


def _merge_ranks(judgements: Sequence[Judgement], run: Run) -> list[Verdict]:
    """One verdict for each that several ranks reached, in the order of the rules."""
    merged: dict[object, Verdict] = {}
    for judgement in judgements:
        repeats = Counter[object]()
        for verdict in judgement.verdicts:
            cause = (*verdict[:5], verdict.line)
            repeats[cause] += 1
            key = (cause, repeats[cause])
            if (first := merged.get(key)) is not None:
                samples = first.samples + verdict.samples
                if not run.facts.get((verdict.split, verdict.loader), {}).get("stream"):
                    samples = tuple({repr(sample): sample for sample in samples}.values())
                counts = {name: getattr(first, name) + getattr(verdict, name) for name in ("unnamed", "hits", "judged")}
                verdict = first._replace(samples=samples, **counts)
            merged[key] = verdict
    # A file from a later version may hold a code that is unknown here.
    return sorted(merged.values(), key=lambda one: CODES.index(one.code) if one.code in RULES else len(CODES))


def _one_for_each_cause(verdicts: list[Verdict], selection: Selection) -> list[Finding]:
    """Leave out what another finding explains, and join the splits that one op spoils alike."""
    explained = {
        (code, verdict.split, verdict.loader)
        for verdict in verdicts
        if verdict.severity != "info"
        for code in RULES.get(verdict.code, Rule).explains
    }
    causes: dict[object, Finding] = {}
    for at, verdict in enumerate(verdicts):
        if (verdict.code, verdict.split, verdict.loader) in explained or _is_said_better(verdict, verdicts):
            continue
        culprit = (verdict.op or "").rpartition(" (")[0] or verdict.line
        spans_splits = RULES.get(verdict.code, Rule).spans_splits
        key = (verdict.code, verdict.severity, culprit, verdict.loader or 0) if spans_splits else at
        first = causes.setdefault(key, finding_of(verdict, selection))
        if first.split != verdict.split and (addition := f" The same goes for {verdict.split}.") not in first.message:
            causes[key] = dataclasses.replace(first, message=first.message + addition)
    return list(causes.values())


def _is_said_better(verdict: Verdict, verdicts: list[Verdict]) -> bool:
    """Whether a general rule's samples are those of another alarm, which knows the cause. Of two such, one stays."""
    if not (RULES.get(verdict.code, Rule).is_general and verdict.samples):
        return False
    others = [
        one
        for one in verdicts
        if one.severity != "info" and one[2:4] == verdict[2:4]
        if not RULES.get(one.code, Rule).is_general or one.code < verdict.code
    ]
    named = {repr(index) for one in others for index, _ in one.samples}
    return all(repr(index) in named for index, _ in verdict.samples)


def finding_of(verdict: Verdict, selection: Selection) -> Finding:
    samples = list(verdict.samples)
    if all(type(index) is int for index, _ in samples):
        samples.sort(key=lambda sample: sample[0])
    if count := len(samples) + verdict.unnamed:
        total = max(verdict.judged, count)
        folders = folders_to_name(selection.store.logs, (verdict.split, verdict.loader), (file for _, file in samples))
        which = f"{count:,}{f' of {total:,}' if verdict.judged else ''} sample{'s' if total > 1 else ''}: "
        names = [sample_name(*sample, folders) for sample in samples[:_SAMPLES_IN_A_MESSAGE]]
        which += first_few(names, _SAMPLES_IN_A_MESSAGE, count)
    else:
        which = f"{verdict.hits:,} batch{'es' if verdict.hits > 1 else ''}"
    message = (f"Loader {verdict.loader}: " if verdict.loader else "") + verdict.message.replace(SAMPLES, which, 1)
    indices = [index for index, _ in samples if index is not None]
    sources = list(dict.fromkeys(source for _, source in samples if source))
    line, text = (verdict.line.place, verdict.line.text) if verdict.line else (None, None)
    return Finding(*verdict[:3], verdict.op, indices, sources, message, line, line_text=text, step=verdict.step)
