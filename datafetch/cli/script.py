"""`datafetch run`: a script in this process, with its own arguments, output and exit code."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datafetch.cli.arguments import UsageError, check_outputs, ignored_codes
from datafetch.cli.as_main import Program
from datafetch.cli.errors import EnoughBatches, print_uncaught, report
from datafetch.cli.first_import import once_torch_is_imported
from datafetch.cli.json_output import print_json, stdout_to_stderr
from datafetch.cli.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from datafetch.capture import Capture
    from datafetch.training.run import TrainingRun


def run(options: argparse.Namespace) -> int:
    target, *arguments = options.program[1:] if options.program[0] == "--" else options.program
    program = Program(target, arguments, is_module=options.is_module)
    if options.batches is not None and options.batches < 1:
        raise UsageError(f"--batches {options.batches} must be 1 or more.")
    # The script may change the working folder.
    options.save, options.html = (path and Path(path).absolute() for path in (options.save, options.html))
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
    except _Refused as refused:
        raise refused.args[0] from None
    except (SystemExit, UsageError):
        raise
    except BaseException as error:
        print_uncaught(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        if started and os.getpid() == process:
            sys.stdout.flush()
            _finish(started[0], options)
    return 0


class _Refused(BaseException):
    """Carries the error about one of our options through the script, which must not take it for its own."""


def _start(stack: ExitStack, options: argparse.Namespace) -> TrainingRun:
    """Begin to record all that the process loads, until `stack` closes."""
    from datafetch.values.generators import get_states, global_generators, restore_states

    # The script may have set its seeds already, and some libraries draw random numbers as they are imported.
    states = get_states(global_generators())
    from datafetch.analysis.checks.checking import checked_codes
    from datafetch.analysis.checks.given_roles import checked_roles
    from datafetch.api.everywhere import everywhere
    from datafetch.cli.batch_limit import LimitedFetcher
    from datafetch.hooks.fetcher import BaseDataFetcher
    from datafetch.integrations.tokenizers.reading import given_vocabularies
    from datafetch.session.settings import checked_settings
    from datafetch.training.plain_loop import following
    from datafetch.training.run import TrainingRun

    try:
        check_outputs(options)
        checked_codes(ignored_codes(options))
        hints = checked_roles(options.roles), given_vocabularies(load_tokenizer(options.tokenizer))
        settings = checked_settings(options.level, to=options.save, lines=options.lines, stall=options.stall)
    except Exception as error:
        raise _Refused(error) from None
    fetcher = LimitedFetcher(options.batches) if options.batches else BaseDataFetcher()
    fetcher._session.store.run.take_hints(*hints)
    training = stack.enter_context(TrainingRun(fetcher, settings))
    stack.enter_context(everywhere(fetcher))
    stack.enter_context(following(training))
    restore_states(global_generators(), states)
    return training


def _finish(training: TrainingRun, options: argparse.Namespace) -> None:
    from datafetch.capture import Capture
    from datafetch.hooks.group import CallbackGroup

    with stdout_to_stderr() if options.json else nullcontext():
        CallbackGroup.get_instance().on_app_end()
    capture = Capture(training.session.store)
    if options.json:
        training.guarded(_print_json, capture, options)
    if capture.records or training.session.store.run.incidents:
        training.guarded(_report, capture, options)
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


def _report(capture: Capture, options: argparse.Namespace) -> None:
    from datafetch.training import run

    if not options.json:
        run.report(capture, ignore=ignored_codes(options), stderr=True)
    try:
        capture._roles(options.roles)
    except ValueError as error:
        report(error)
