"""Parse the command line. Commands import what they need, so that `--help` answers at once."""

from __future__ import annotations

import argparse
import importlib.util
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

import datafetch
from datafetch.cli.target import UsageError, load_target
from datafetch.records.stages import SPLITS


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except UsageError as error:
        print(f"datafetch: {error}", file=sys.stderr)
    except Exception as error:
        traceback.print_exception(error)
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="datafetch", description="See what an input pipeline does to its data.")
    parser.add_argument("--version", action="version", version=f"datafetch {datafetch.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="look at a pipeline over bundled photos")
    demo.set_defaults(run=_demo)
    peek = commands.add_parser("peek", help="print the stage table of a few batches")
    peek.add_argument("target", metavar="TARGET", help="path.py:Name or package.module:Name")
    peek.add_argument("--split", choices=SPLITS)
    peek.add_argument("--batches", type=int, default=1)
    peek.set_defaults(run=_peek)
    for command in (demo, peek):
        command.add_argument("--html", metavar="FILE", help="also write a report with pictures")
    return parser


def _report(capture: datafetch.Capture, options: argparse.Namespace) -> None:
    capture.show()
    if options.html:
        capture.export(options.html)


def _peek(options: argparse.Namespace) -> int:
    _report(datafetch.peek(load_target(options.target), options.split, options.batches), options)
    return 0


def _demo(options: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("skimage", "torchvision"))):
        raise UsageError('The demo needs scikit-image and torchvision. In a checkout, run: pip install ".[demo]"')
    from datafetch.cli.demo import Photos, write_photos

    with tempfile.TemporaryDirectory(prefix="datafetch-") as folder:
        write_photos(Path(folder))
        _report(datafetch.peek(Photos(Path(folder))), options)
    return 0
