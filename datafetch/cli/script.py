"""`datafetch run`: a script in this process, with its own arguments, output and exit code."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from datafetch.cli.arguments import UsageError
from datafetch.cli.as_main import Program
from datafetch.cli.errors import print_uncaught


def run(options: argparse.Namespace) -> int:
    target, *arguments = options.program[1:] if options.program[0] == "--" else options.program
    program = Program(target, arguments, is_module=options.is_module)
    program.enter()
    from datafetch.api.everywhere import everywhere
    from datafetch.hooks.fetcher import BaseDataFetcher
    from datafetch.hooks.group import CallbackGroup
    from datafetch.hooks.plain_loop import following
    from datafetch.hooks.supervisor import Supervisor
    from datafetch.recording.session import checked_settings

    fetcher, process = BaseDataFetcher(), os.getpid()
    supervisor = Supervisor(fetcher, checked_settings(options.level, to=options.save, stall=options.stall))
    html = options.html and Path(options.html).absolute()
    try:
        with supervisor, everywhere(fetcher, options.level), following(supervisor):
            program.run()
    except (SystemExit, UsageError):
        raise
    except BaseException as error:
        print_uncaught(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        if os.getpid() == process:
            sys.stdout.flush()
            CallbackGroup.get_instance().on_app_end()
            store = supervisor.session.store
            if fetcher.capture.records or store.run.incidents:
                supervisor.report(fetcher.capture, stderr=True)
                if html:
                    supervisor.guarded(fetcher.capture.export, html)
            elif store.run.facts:
                print("datafetch: the script began to iterate a DataLoader, but got no batch.", file=sys.stderr)
            else:
                print("datafetch: the script iterated no DataLoader in this process.", file=sys.stderr)
    return 0
