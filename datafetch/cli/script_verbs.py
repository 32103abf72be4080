"""`datafetch run --peek`, `--scan`, `--audit`, `--tune` and `--replay`: a command's work on what a script has built."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datafetch
from datafetch.cli import commands, errors
from datafetch.cli.arguments import UsageError, check_outputs, ignored_codes
from datafetch.cli.as_main import Program
from datafetch.cli.first_import import once_torch_is_imported
from datafetch.cli.json_output import stdout_to_stderr
from datafetch.cli.tokenizer import load_tokenizer
from datafetch.records.stages import SPLITS

if TYPE_CHECKING:
    from datafetch.api.takeover import Taken, Takeover


class _Done(SystemExit):
    """Ends the script, where the process is not ours to end."""


def run_until_training(program: Program, options: argparse.Namespace) -> int:
    if options.level:
        raise UsageError("--level is for a run that trains, and so does not go with --peek, --scan or the like.")
    if (options.audit or options.tune) and options.save:
        raise UsageError("--audit and --tune make no capture to --save. Use --json or --html.")
    if options.file and options.step is None and options.index is None:
        raise UsageError("--replay needs --step N for a step, or --index I for a sample.")
    options.file = options.file and str(Path(options.file).absolute())
    options.lines, options.batches = options.lines is not False, options.batches or (1 if options.peek else None)
    streams, started, redirected = (sys.stdout, sys.stderr), list["Takeover"](), ExitStack()

    def finish(take: Callable[[], Taken]) -> None:
        # The script may have sent its output to a log.
        with redirect_stderr(streams[1]):
            code = errors.exit_code_of(lambda: _work(take(), options, redirected, streams[0]))
        _end(code, owns_process=options.owns_process)

    program.enter()
    try:
        with redirected, ExitStack() as stack:
            redirected.enter_context(stdout_to_stderr() if options.json else nullcontext())
            with once_torch_is_imported(lambda: started.append(stack.enter_context(_start(options, finish)))):
                if not _ends_well(program):
                    return 2
            started[0].ended()
    except errors.Refused as refused:
        raise refused.args[0] from None
    except _Done as done:
        return int(done.code or 0)
    return 2


def _ends_well(program: Program) -> bool:
    try:
        program.run()
    except (_Done, UsageError):
        raise
    except SystemExit as ended:
        if ended.code:
            print(f"datafetch: the script exited before it began to train: {ended.code}", file=sys.stderr)
        return not ended.code
    except Exception as error:
        errors.print_uncaught(error)
        print("datafetch: the script raised before it began to train.", file=sys.stderr)
        return False
    return True


def _start(options: argparse.Namespace, finish: Callable[[Callable[[], Taken]], None]) -> Takeover:
    from datafetch.analysis.checks.checking import checked_codes
    from datafetch.api.script_loaders import GivenSplits
    from datafetch.api.takeover import Takeover

    try:
        check_outputs(options)
        checked_codes(ignored_codes(options))
        options.tokenizer = load_tokenizer(options.tokenizer)
        options.recorded = commands.to_replay(options) if options.file else None
    except Exception as error:
        raise errors.Refused(error) from None
    return Takeover(GivenSplits(dict(options.splits)), finish)


def _work(taken: Taken, options: argparse.Namespace, redirected: ExitStack, stdout: Any) -> int:
    import torch

    from datafetch.integrations.torch.distributed import global_rank

    if global_rank() and not (options.scan or options.audit):
        return 0
    options.tokenizer = taken.tokenizer if options.tokenizer is None else options.tokenizer
    if taken.loaders and not global_rank():
        names = (f"{' and '.join(one.name for one in some)} as {split}" for split, some in taken.loaders.items())
        print(f"datafetch: took {', '.join(names)}. --loader NAME=SPLIT says otherwise.", file=sys.stderr)
    with torch.enable_grad():
        results, capture, code = next(work for flag, work in _VERBS.items() if getattr(options, flag))(taken, options)
    redirected.close()
    if global_rank():
        return 0  # A launcher ends all ranks as soon as one fails, so only the one that prints may.
    with redirect_stdout(stdout):
        commands.deliver(options, results, capture)
    return code


def _peek(taken: Taken, options: argparse.Namespace) -> commands.Outcome:
    capture = datafetch.peek(taken.source, model=taken.model, **commands.reading(options))
    return [capture], capture, 0


def _scan(taken: Taken, options: argparse.Namespace) -> commands.Outcome:
    from datafetch.files.reading import read
    from datafetch.integrations.torch.distributed import of_all_ranks, world_size

    more = {"model": taken.model, "stall": options.stall, "detail": options.detail}
    capture = datafetch.scan(taken.source, **more, **commands.reading(options))
    if world_size() > 1:
        with tempfile.TemporaryDirectory(prefix="datafetch-") as folder:
            capture.save(mine := Path(folder) / "mine")
            for rank, data in enumerate(of_all_ranks(mine.read_bytes())):
                (Path(folder) / f"{rank:06}.db").write_bytes(data)
            capture = datafetch.Capture(read(sorted(Path(folder).glob("*.db")), into_memory=True))
    return commands.scanned(capture, options)


def _replay(taken: Taken, options: argparse.Namespace) -> commands.Outcome:
    recorded, which = options.recorded
    # The run knew a plain loop's loaders by their use, and we know them by their names. So each may be the one, and
    # the fingerprints tell.
    others = [dict.fromkeys(SPLITS, one.source) for some in (taken.loaders or {}).values() for one in some]
    refusals: list[ValueError] = []
    for source in (taken.source, *(others if len(others) > 1 else ())):
        try:
            return commands.replayed(datafetch.replay(source, recorded, model=taken.model, **which), options)
        except ValueError as error:
            refusals.append(error)
    raise refusals[0]


def _audit(taken: Taken, options: argparse.Namespace) -> commands.Outcome:
    return commands.audited(taken.source, taken.model, options)


def _tune(taken: Taken, options: argparse.Namespace) -> commands.Outcome:
    return commands.tuned(taken.source, options)


_VERBS = {"peek": _peek, "scan": _scan, "audit": _audit, "tune": _tune, "file": _replay}


def _end(code: int, *, owns_process: bool) -> None:
    """End the script without running its `finally` blocks and exit handlers, which may save the untrained model."""
    if not owns_process:
        raise _Done(code)
    for child in multiprocessing.active_children():
        child.terminate()
    # This is what removes temporary folders, the script's too, at a normal exit.
    weakref.finalize._exitfunc()  # type: ignore[attr-defined]
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    os._exit(code)
