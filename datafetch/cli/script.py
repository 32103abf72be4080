"""`datafetch run`: a script in this process, with its own arguments, output and exit code."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datafetch.cli.arguments import UsageError, check_outputs, ignored_codes
from datafetch.cli.as_main import Program
from datafetch.cli.errors import EnoughBatches, Refused, print_uncaught, report
from datafetch.cli.first_import import once_torch_is_imported
from datafetch.cli.json_output import print_json, stdout_to_stderr
from datafetch.cli.tokenizer import load_tokenizer
from datafetch.values.secrets import arguments_without_secrets

if TYPE_CHECKING:
    from datafetch.api.script_loaders import GivenSplits
    from datafetch.capture import Capture
    from datafetch.training.run import TrainingRun


def run(options: argparse.Namespace) -> int:
    target, *arguments = options.program[1:] if options.program[0] == "--" else options.program
    program = Program(target, arguments, is_module=options.is_module)
    if options.batches is not None and options.batches < 1:
        raise UsageError(f"--batches {options.batches} must be 1 or more.")
    # The script may change the working folder.
    options.save, options.html = (path and Path(path).absolute() for path in (options.save, options.html))
    if options.peek or options.scan or options.audit or options.tune or options.file:
        from datafetch.cli.script_verbs import run_until_training

        return run_until_training(program, options)
    for name in ("step", "index", "split", "batch", "rank"):
        if getattr(options, name) is not None:
            raise UsageError(f"--{name} goes with --replay FILE{', --peek or --scan' * (name == 'split')}.")
    if options.seconds is not None:
        raise UsageError("--seconds goes with --tune. To end a run early, use --batches N.")
    options.command_line = _command_line(options, [target, *arguments])
    program.enter()
    process, started = os.getpid(), list[Any]()
    try:
        with (
            stdout_to_stderr() if options.json else nullcontext(),
            ExitStack() as stack,
            once_torch_is_imported(lambda: started.append(_start(stack, options))),
        ):
            program.run()
    except EnoughBatches:
        plural = "es" * (options.batches != 1)
        print(f"datafetch: ended the script after {options.batches:,} training batch{plural}.", file=sys.stderr)
    except Refused as refused:
        raise refused.args[0] from None
    except (SystemExit, UsageError):
        raise
    except BaseException as error:
        print_uncaught(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        if started and os.getpid() == process:
            sys.stdout.flush()
            _finish(options, *started[0])
    return 0


def _command_line(options: argparse.Namespace, program: list[str]) -> tuple[str, str]:
    """What stands before and after `--replay FILE --step N` in the command that replays this run."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE") if "TORCHELASTIC_RUN_ID" in os.environ else None
    launcher = f"torchrun --nproc-per-node {ranks} -m " if ranks else ""
    own = [word for name, split in options.splits for word in ("--loader", f"{name}={split}")]
    return f"{launcher}datafetch run", shlex.join(
        [*own, *["-m"] * options.is_module, *arguments_without_secrets(program)]
    )


def _start(stack: ExitStack, options: argparse.Namespace) -> tuple[TrainingRun, GivenSplits]:
    """Begin to record all that the process loads, until `stack` closes."""
    from datafetch.analysis.checks.checking import checked_codes
    from datafetch.analysis.checks.given_roles import checked_roles
    from datafetch.api.everywhere import everywhere
    from datafetch.api.script_loaders import GivenSplits
    from datafetch.cli.batch_limit import LimitedFetcher
    from datafetch.hooks.fetcher import BaseDataFetcher
    from datafetch.integrations.tokenizers.reading import given_vocabularies
    from datafetch.session.settings import checked_settings
    from datafetch.training.run import TrainingRun

    try:
        check_outputs(options)
        checked_codes(ignored_codes(options))
        hints = checked_roles(options.roles), given_vocabularies(load_tokenizer(options.tokenizer))
        settings = checked_settings(options.level, to=options.save, lines=options.lines, stall=options.stall)
    except Exception as error:
        raise Refused(error) from None
    fetcher = LimitedFetcher(options.batches) if options.batches else BaseDataFetcher()
    fetcher._session.store.run.take_hints(*hints)
    fetcher._session.store.run.command = options.command_line
    training, given = stack.enter_context(TrainingRun(fetcher, settings)), GivenSplits(dict(options.splits))
    training.ignored = ignored_codes(options)
    stack.enter_context(everywhere(fetcher, training, given))
    return training, given


def _finish(options: argparse.Namespace, training: TrainingRun, given: GivenSplits) -> None:
    from datafetch.capture import Capture
    from datafetch.hooks.group import CallbackGroup
    from datafetch.records.renaming import renamed_store

    with stdout_to_stderr() if options.json else nullcontext():
        CallbackGroup.get_instance().on_app_end()
    capture = Capture(renamed_store(training.session.store))
    if options.json:
        training.guarded(_print_json, capture, options)
    if capture.records or training.session.store.run.incidents:
        training.guarded(_report, capture, given, options)
        if options.html:
            training.guarded(capture.export, options.html)
    elif training.session.has_iterated:
        print("datafetch: the script began to iterate a DataLoader, but got no batch.", file=sys.stderr)
    else:
        print("datafetch: the script iterated no DataLoader in this process.", file=sys.stderr)


def _print_json(capture: Capture, options: argparse.Namespace) -> None:
    print_json(capture.check(ignore=ignored_codes(options)).to_dict() | {"profile": capture.profile().to_dict()})
    # The script's threads and exit handlers may print later still.
    os.dup2(2, 1)


def _report(capture: Capture, given: GivenSplits, options: argparse.Namespace) -> None:
    from datafetch.records.launch import launched_as
    from datafetch.training.report import report_on_script

    if not options.json:
        report_on_script(capture, ignored_codes(options), verbose=options.verbose, only_alarms=launched_as()[0] > 0)
    try:
        given.check()
        capture._roles(options.roles)
    except ValueError as error:
        report(error)
