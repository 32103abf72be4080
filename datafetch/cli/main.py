"""Run a command line, and turn its outcome into an exit code."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from datafetch.cli import errors
from datafetch.cli.arguments import check_outputs, parser, target_arguments
from datafetch.cli.commands import COMMANDS, deliver
from datafetch.cli.json_output import stdout_to_stderr
from datafetch.cli.tokenizer import load_tokenizer
from datafetch.render.flags import naming_flags


def main(arguments: Sequence[str] | None = None) -> int:
    grammar, words = parser(), list(sys.argv[1:] if arguments is None else arguments)
    options, others = grammar.parse_known_args(words)
    if others and "target" not in options:
        grammar.error(f"unrecognized arguments: {' '.join(others)}")
    options.roles, options.owns_process = dict(getattr(options, "role", ())), arguments is None
    with naming_flags(is_script=options.command == "run"):
        return errors.exit_code_of(lambda: _run(options, others))


def _run(options: argparse.Namespace, others: list[str]) -> int:
    if options.command == "run":
        from datafetch.cli.script import run

        return run(options)
    check_outputs(options)
    options.arguments = target_arguments(others)
    with stdout_to_stderr() if options.json else nullcontext():
        options.tokenizer = load_tokenizer(getattr(options, "tokenizer", None))
        results, capture, code = COMMANDS[options.command](options)
    if os.environ.get("RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0" or options.command != "scan":
        deliver(options, results, capture)
    return code
