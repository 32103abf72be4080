"""`datafetch run`: a script in this process, with its own arguments, output and exit code."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from datafetch.cli.arguments import UsageError, ignored_codes
from datafetch.cli.as_main import Program
from datafetch.cli.errors import print_uncaught, report
from datafetch.cli.json_output import print_json, stdout_to_stderr
from datafetch.cli.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from datafetch.capture import Capture


def run(options: argparse.Namespace) -> int:
    target, *arguments = options.program[1:] if options.program[0] == "--" else options.program
    program = Program(target, arguments, is_module=options.is_module)
    program.enter()
    from datafetch.analysis.checks.checking import checked_codes
    from datafetch.analysis.checks.given_roles import checked_roles
    from datafetch.api.everywhere import everywhere
    from datafetch.cli.batch_limit import EnoughBatches, LimitedFetcher
    from datafetch.hooks.fetcher import BaseDataFetcher
    from datafetch.hooks.group import CallbackGroup
    from datafetch.integrations.tokenizers.reading import given_vocabularies
    from datafetch.render.words import count
    from datafetch.session.settings import checked_settings
    from datafetch.training.plain_loop import following
    from datafetch.training.run import TrainingRun

    if options.batches is not None and options.batches < 1:
        raise UsageError(f"--batches {options.batches} must be 1 or more.")
    checked_codes(ignored_codes(options))
    roles = checked_roles(options.roles)
    fetcher, process = LimitedFetcher(options.batches) if options.batches else BaseDataFetcher(), os.getpid()
    fetcher._session.store.run.take_hints(roles, given_vocabularies(load_tokenizer(options.tokenizer)))
    output = stdout_to_stderr() if options.json else nullcontext()
    training = TrainingRun(
        fetcher, checked_settings(options.level, to=options.save, lines=options.lines, stall=options.stall)
    )
    html = options.html and Path(options.html).absolute()
    try:
        with output, training, everywhere(fetcher), following(training):
            program.run()
    except EnoughBatches:
        print(f"datafetch: ended the script after {count(options.batches, 'training batch')}.", file=sys.stderr)
    except (SystemExit, UsageError):
        raise
    except BaseException as error:
        print_uncaught(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        if os.getpid() == process:
            sys.stdout.flush()
            with stdout_to_stderr() if options.json else nullcontext():
                CallbackGroup.get_instance().on_app_end()
            if options.json:
                training.guarded(_print_json, fetcher.capture, options)
            if fetcher.capture.records or training.session.store.run.incidents:
                training.guarded(_report, fetcher.capture, options)
                if html:
                    training.guarded(fetcher.capture.export, html)
            elif training.session.has_iterated:
                print("datafetch: the script began to iterate a DataLoader, but got no batch.", file=sys.stderr)
            else:
                print("datafetch: the script iterated no DataLoader in this process.", file=sys.stderr)
    return 0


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
