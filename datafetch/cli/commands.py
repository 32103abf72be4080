"""The work of each command. Each imports what it needs: `show` on a file needs neither torch nor Lightning."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import datafetch
from datafetch.api.fabric_config import FabricConfig
from datafetch.cli.arguments import UsageError, ignored_codes
from datafetch.cli.json_output import print_json
from datafetch.cli.target import load_target, without_our_arguments

# What to print, the capture to save or export, and the exit code.
Outcome = tuple[list[Any], Any, int]


def deliver(options: argparse.Namespace, results: list[Any], capture: Any) -> None:
    """Write the files that were asked for, and print the results."""
    from datafetch.analysis.checks.findings import Findings
    from datafetch.render.results import in_full
    from datafetch.render.terminal import show

    full = getattr(options, "full", False)
    if getattr(options, "save", None):
        capture.save(options.save)
    if getattr(options, "html", None) and capture is None:
        from datafetch.files.atomic import replacing
        from datafetch.render.report.page import result_html

        with replacing(Path(options.html).expanduser()) as draft:
            draft.write_text(result_html(results[0], whole_page=True), encoding="utf-8")
    elif getattr(options, "html", None):
        capture.export(options.html, roles=options.roles, full=full)
    if options.json:
        print_json(results[-1].to_dict() if results else {"written": options.output})
    else:
        for result in results:
            is_verbose = getattr(options, "verbose", False) and isinstance(result, Findings)
            show(result._table(full) if result is capture else in_full(result) if is_verbose else result)


def reading(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments that `peek` and `scan` share."""
    return {name: getattr(options, name) for name in ("split", "batches", "roles", "tokenizer", "lines")}


def _peek(options: argparse.Namespace) -> Outcome:
    with without_our_arguments(options.target):
        capture = datafetch.peek(load_target(options.target, options.arguments), **reading(options))
    return [capture], capture, 0


def _scan(options: argparse.Namespace) -> Outcome:
    from datafetch.analysis.checks.checking import checked_codes

    checked_codes(ignored_codes(options))
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(FabricConfig)}
    given = {
        name: list(value) if isinstance(value, tuple) else value for name, value in given.items() if value is not None
    }
    fabric = FabricConfig(**given) if given else None
    source = load_target(options.target, options.arguments)
    # With these options Fabric may start the other ranks by repeating the command that it finds in sys.argv.
    may_relaunch = "strategy" in given or "num_nodes" in given
    with nullcontext() if may_relaunch else without_our_arguments(options.target):
        capture = datafetch.scan(source, fabric=fabric, stall=options.stall, detail=options.detail, **reading(options))
    return scanned(capture, options)


def scanned(capture: Any, options: argparse.Namespace) -> Outcome:
    results, capture, code = _findings(capture, options)
    # A scan that was cut short has not shown the data to be clean.
    return results, capture, code or 2 * capture._selection.store.run.interrupted


def _audit(options: argparse.Namespace) -> Outcome:
    # This refuses a wrong target at once, and the trials then need not import it again.
    load_target(options.target, options.arguments)
    with without_our_arguments(options.target):
        return audited(lambda: load_target(options.target, options.arguments), None, options)


def audited(source: Any, model: Any, options: argparse.Namespace) -> Outcome:
    from datafetch.analysis.checks.checking import checked_codes

    ignored = checked_codes(ignored_codes(options))
    findings = datafetch.audit(source, model=model, fabric=options.devices and FabricConfig(devices=options.devices))
    findings[:] = [one for one in findings if one.code not in ignored]
    return [findings], None, int(bool(findings.alarms))


def _tune(options: argparse.Namespace) -> Outcome:
    source = load_target(options.target, options.arguments)
    with without_our_arguments(options.target):
        return tuned(source, options)


def tuned(source: Any, options: argparse.Namespace) -> Outcome:
    seconds = {} if options.seconds is None else {"seconds": options.seconds}
    return [datafetch.tune(source, split=options.split or "train", **seconds)], None, 0


def _findings(capture: Any, options: argparse.Namespace) -> Outcome:
    findings = capture.check(ignore=ignored_codes(options), roles=options.roles)
    return [findings], capture, int(bool(findings.alarms))


def _profile(options: argparse.Namespace) -> Outcome:
    from datafetch.api.peek import timed

    with without_our_arguments(options.target):
        capture = timed(
            load_target(options.target, options.arguments), options.split, options.batches, lines=options.lines
        )
    return [capture.profile()], capture, 0


def _loaded(options: argparse.Namespace) -> Any:
    return datafetch.load(*options.files)._with_tokenizer(options.tokenizer)


def _show(options: argparse.Namespace) -> Outcome:
    capture = _loaded(options)
    capture._roles(options.roles)
    if options.step is not None:
        return _show_step(capture, options)
    if options.index:
        return _show_samples(capture, options)
    return [capture], capture, 0


def _show_samples(recorded: Any, options: argparse.Namespace) -> Outcome:
    from datafetch.render.journal import SampleSteps

    for index in options.index:
        if not ((one := recorded.select(index=[index])).records or one.steps):
            raise UsageError(f"{', '.join(options.files)} has no sample with the index {index!r}.")
    capture = recorded.select(index=options.index)
    held = [SampleSteps(capture._selection.steps, options.index)] if capture.steps else []
    # The last result is the one that --json prints.
    return [*held, *([capture] if capture.records or options.json else [])], capture, 0


def _show_step(recorded: Any, options: argparse.Namespace) -> Outcome:
    from datafetch.records.journal.steps import missing_step
    from datafetch.render.journal import StepBatches

    capture = recorded.select(step=options.step, **({"index": options.index} if options.index else {}))
    if not capture.steps:
        raise UsageError(missing_step(recorded._selection.steps, options.step))
    # The last result is the one that --json prints.
    return [*([capture] if capture.records else []), StepBatches(capture._selection.steps)], capture, 0


def _replay(options: argparse.Namespace) -> Outcome:
    recorded, which = to_replay(options)
    with without_our_arguments(options.target):
        return replayed(datafetch.replay(load_target(options.target, options.arguments), recorded, **which), options)


def to_replay(options: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """The recorded capture, and the arguments that say what to make again."""
    if options.index is None and options.step is None:
        raise UsageError("replay needs --index I for a sample, or --step N for a step.")
    if options.save and Path(options.save).expanduser().resolve() == Path(options.file).expanduser().resolve():
        raise UsageError(f"--save would replace {options.file}, the run that is replayed. Choose another name.")
    recorded = datafetch.load(options.file)
    options.roles = recorded._roles(options.roles)
    which = {name: getattr(options, name, None) for name in ("split", "epoch", "batch", "loader", "rank", "step")}
    return recorded, which | ({} if options.index is None else {"index": options.index})


def replayed(capture: Any, options: argparse.Namespace) -> Outcome:
    capture = capture._with_tokenizer(options.tokenizer)
    if options.step is None or options.json:
        return [capture], capture, 0
    # One step says nothing of the order of the data, or of other splits.
    findings = capture.check(roles=options.roles)
    findings.skipped.clear()
    return [capture, *([findings] if findings.alarms else [])], capture, 0


def _diff(options: argparse.Namespace) -> Outcome:
    diff = datafetch.load(options.files[0]).diff(datafetch.load(options.files[1]))
    return [diff], None, int(bool(diff))


def _export(options: argparse.Namespace) -> Outcome:
    _loaded(options).export(options.output, roles=options.roles, full=options.full)
    return [], None, 0


def _demo(options: argparse.Namespace) -> Outcome:
    if not all(map(importlib.util.find_spec, ("skimage", "torchvision"))):
        raise UsageError('The demo needs scikit-image and torchvision. In a checkout, run: pip install ".[demo]"')
    from datafetch.cli.demo import spoil, write_code, write_photos

    with tempfile.TemporaryDirectory(prefix="datafetch-") as folder:
        write_photos(Path(folder))
        target = write_code(Path(folder))
        capture = datafetch.peek(load_target(target, {"root": folder}))
        tuning = datafetch.tune(load_target(target, {"root": folder}), seconds=10) if hasattr(os, "fork") else None
        spoil(Path(folder))
        findings = datafetch.scan(load_target(target, {"root": folder, "standardize": "true"})).check()
    story = "\nNow one photo is blank, and each is divided by its own spread. datafetch.scan(datamodule).check():\n"
    tuned = (
        ["\nOther settings for the same loader. datafetch.tune(datamodule, seconds=10):\n", tuning] if tuning else []
    )
    return [capture, *tuned, story, findings], capture, 0


COMMANDS = {
    "demo": _demo,
    "peek": _peek,
    "scan": _scan,
    "audit": _audit,
    "tune": _tune,
    "profile": _profile,
    "replay": _replay,
    "show": _show,
    "check": lambda options: _findings(_loaded(options), options),
    "diff": _diff,
    "export": _export,
}
