"""Parse the command line. This module imports nothing heavy, so that `--help` answers at once."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import json
from typing import Any

import datafetch
from datafetch.api.fabric_config import FabricConfig
from datafetch.records.stages import SPLITS

_EXIT_CODES = "Exit codes: 0 clean, 1 findings or differences, 2 could not run."
_TARGET = "path.py:Name, package.module:Name or config.yaml; then its arguments as KEY=VALUE or --KEY VALUE"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="datafetch", description="See what an input pipeline does to its data.", epilog=_EXIT_CODES
    )
    top.add_argument("--version", action="version", version=f"datafetch {datafetch.__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def command(name: str, about: str, *outputs: str) -> argparse.ArgumentParser:
        # No abbreviations: --batch could be an argument of the target's.
        one = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.", allow_abbrev=False)
        if "json" in outputs:
            one.add_argument("--json", action="store_true", help="print JSON, and nothing else, on stdout")
        if "html" in outputs:
            one.add_argument("--html", metavar="FILE", help="also write a report")
        if "save" in outputs:
            one.add_argument("--save", metavar="FILE", help="also save the capture")
        return one

    command("demo", "look at a pipeline over bundled photos, tune it, and find a planted fault", "json", "html", "save")
    peek = command("peek", "print the stage table of a few batches", "json", "html", "save")
    scan = command("scan", "read all of the data and look for faults", "json", "html", "save")
    profile = command("profile", "time the loaders, op by op and line by line", "json", "html", "save")
    for one, batches in ((peek, 1), (scan, None), (profile, 50)):
        one.add_argument("target", metavar="TARGET", help=_TARGET)
        one.add_argument("--split", choices=SPLITS, help="only this split")
        one.add_argument(
            "--batches", type=int, default=batches, metavar="N", help=f"of each loader (default: {batches or 'all'})"
        )
        one.add_argument("--no-lines", dest="lines", action="store_false", help="do not record your own statements")
    audit = command("audit", "try out resumes, ranks and workers, to see that each sample comes once", "json", "html")
    audit.add_argument("target", metavar="TARGET", help=_TARGET)
    tune = command("tune", "try out a loader's settings, and say why it is slow", "json", "html")
    tune.add_argument("target", metavar="TARGET", help=_TARGET)
    tune.add_argument("--split", choices=SPLITS, help="the split whose loader to tune (default: train)")
    ranks = scan.add_argument_group("ranks", "Any of these spreads the scan over ranks, with Lightning Fabric.")
    for field in dataclasses.fields(FabricConfig):
        flags = dict.fromkeys((f"--{field.name.replace('_', '-')}", f"--{field.name}"))
        ranks.add_argument(*flags, type=literal, help=field.metadata["help"], metavar="X")
    run = command("run", "run a script unchanged, and report on its loaders", "json", "html", "save")
    verbs = run.add_argument_group("without training", "Run the script until it begins to train, and then end it.")
    verb = verbs.add_mutually_exclusive_group()
    verb.add_argument("--peek", action="store_true", help="print the stage table of its loaders")
    verb.add_argument("--scan", action="store_true", help="read all of its data and look for faults")
    verb.add_argument("--audit", action="store_true", help="try out its resumes, ranks and workers")
    for group in (audit, verbs):
        group.add_argument("--devices", type=int, metavar="N", help="audit on so many ranks")
    verb.add_argument("--tune", action="store_true", help="try out its loader's settings, and say why it is slow")
    for group in (tune, verbs):
        group.add_argument("--seconds", type=float, metavar="S", help="tune for so long at most (default: 60)")
    verb.add_argument("--replay", dest="file", metavar="FILE", help="make a step or a sample of this capture again")
    about = "end the script after N training batches; with --peek or --scan, read N of each loader"
    run.add_argument("--batches", type=int, metavar="N", help=about)
    about = "keep your own statements out of the capture, at any level"
    run.add_argument("--no-lines", dest="lines", action="store_const", const=False, help=about)
    run.add_argument("--level", choices=("auto", "light", "stats", "values"), help="(default: auto)")
    about = "say which split the loader in a variable of the script is, as in memory_loader=val"
    run.add_argument(
        "--loader", dest="splits", type=_split, action="append", default=[], metavar="NAME=SPLIT", help=about
    )
    about = "all: record every sample in detail, and not only screen most (default: auto)"
    for group in (scan, verbs):
        group.add_argument("--detail", choices=("auto", "all"), default="auto", help=about)
    for one in (scan, run):
        about = "report a wait this long for a batch (default: 60)"
        one.add_argument("--stall", type=float, default=60.0, metavar="SECONDS", help=about)
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name")
    # As one argument, since argparse would drop a "--" that stands between two.
    run.add_argument("program", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, and then its own arguments")
    show = command("show", "print the stage table of a saved capture", "json", "html")
    check = command("check", "look for faults in a saved capture", "json", "html")
    export = command("export", "write a saved capture as a report (.html) or a trace (.json)", "json")
    for one in (show, check, export):
        one.add_argument("files", nargs="+", metavar="FILE", help="a capture, or those of several ranks")
    export.add_argument("output", metavar="OUTPUT")
    replay = command("replay", "make a sample or a training step of a saved capture again", "json", "html", "save")
    replay.add_argument("target", metavar="TARGET", help=_TARGET)
    replay.add_argument("file", metavar="FILE", help="the capture")
    for group in (replay, show, verbs):
        group.add_argument("--step", type=int, metavar="N", help="a step of a run that was recorded at level auto")
    replay.add_argument("--split", choices=SPLITS, help="by default the first split that has the index or the step")
    verbs.add_argument("--split", choices=SPLITS, help="only this split")
    for group, names in ((replay, ("batch", "loader", "rank")), (verbs, ("batch", "rank"))):
        group.add_argument("--index", type=literal, metavar="I", help="the sample's index")
        group.add_argument("--epoch", type=int, default=0, metavar="N", help="the sample's epoch (default: 0)")
        for name in names:
            group.add_argument(f"--{name}", type=int, metavar="N", help="says which, if the sample came several times")
    show.add_argument("--index", type=literal, action="append", metavar="I", help="only this sample; may be repeated")
    for one in (peek, scan, run, replay, show, check, export):
        about = "say what a field is, as in b=mask or 1=label"
        one.add_argument("--role", type=_role, action="append", default=[], metavar="FIELD=ROLE", help=about)
        about = "read token ids with this one: a model's name or folder for transformers, or path.py:name"
        one.add_argument("--tokenizer", metavar="NAME", help=about)
    for group in (peek, replay, show, export, verbs):
        group.add_argument(
            "--full", action="store_true", help="show every statement, op and field, with nothing folded"
        )
    for one in (scan, audit, run, check):
        one.add_argument("--ignore", action="append", default=[], metavar="CODE", help="drop findings of this code")
        one.add_argument("--verbose", action="store_true", help="also print all notes, and why each check did not run")
    diff = command("diff", "compare two saved captures", "json", "html")
    diff.add_argument("files", nargs=2, metavar="FILE")
    return top


def literal(text: str) -> Any:
    """Return the value that the text spells in JSON or Python, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, RecursionError):
            continue
    return text


def _role(text: str) -> tuple[str | int, str]:
    field, equals, role = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not FIELD=ROLE, such as b=mask")
    return int(field) if field.isdecimal() else field, role


def _split(text: str) -> tuple[str, str]:
    name, _, split = text.partition("=")
    if not name or split not in SPLITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SPLIT, with one of {', '.join(SPLITS)}")
    return name, split


def check_outputs(options: argparse.Namespace) -> None:
    """Refuse output paths that cannot be written before the work starts, since that may take long."""
    if getattr(options, "save", None):
        from datafetch.files.writing import checked_live_target

        checked_live_target(options.save)
    if html := getattr(options, "html", None):
        from datafetch.files.atomic import checked_destination

        if checked_destination(html).suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"--html writes a page, so {html} should end in .html.")


def ignored_codes(options: argparse.Namespace) -> list[str]:
    return [code for codes in options.ignore for code in codes.split(",")]


def target_arguments(words: list[str]) -> dict[str, str]:
    """Collect a target's arguments from `KEY=VALUE`, `--KEY=VALUE` and `--KEY VALUE`. A lone `--KEY` means true."""
    found, waiting = {}, list(words)
    while waiting:
        word = waiting.pop(0)
        key, equals, value = word.removeprefix("--").partition("=")
        if not equals and not word.startswith("--"):
            raise UsageError(f"{word!r} is no option. Give a target's arguments as KEY=VALUE or --KEY VALUE.")
        if not equals:
            value = waiting.pop(0) if waiting and not waiting[0].startswith("--") else "true"
        found[key.replace("-", "_")] = value
    return found


class UsageError(Exception):
    """A mistake in the command that the user typed. It is printed as one message, without a traceback."""
