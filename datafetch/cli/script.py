"""`datafetch run`: a script in this process, with its own arguments, output and exit code."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys
from pathlib import Path

from datafetch.cli.arguments import UsageError
from datafetch.cli.errors import print_traceback


def run(options: argparse.Namespace) -> int:
    if options.is_module:
        sys.path.insert(0, os.getcwd())
        if importlib.util.find_spec(options.script.partition(".")[0]) is None:
            raise UsageError(f"There is no module {options.script!r} here or installed.")
    elif not Path(options.script).exists():
        raise UsageError(f"There is no script {options.script}.")
    else:
        sys.path.insert(0, str(Path(options.script).resolve().parent))
    from datafetch.api.everywhere import everywhere
    from datafetch.hooks.fetcher import BaseDataFetcher
    from datafetch.hooks.group import CallbackGroup
    from datafetch.hooks.plain_loop import following
    from datafetch.hooks.supervisor import Supervisor
    from datafetch.recording.session import checked_settings

    fetcher, process, arguments = BaseDataFetcher(), os.getpid(), sys.argv
    supervisor, html = (
        Supervisor(fetcher, checked_settings(options.level, to=options.save)),
        options.html and Path(options.html).absolute(),
    )
    try:
        with (
            supervisor,
            everywhere(fetcher, options.level),
            following(supervisor),
        ):
            sys.argv = [options.script, *options.arguments]
            if options.is_module:
                runpy.run_module(options.script, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(options.script, run_name="__main__")
    except SystemExit:
        raise
    except BaseException as error:
        print_traceback(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        sys.argv = arguments
        if os.getpid() == process:
            sys.stdout.flush()
            CallbackGroup.get_instance().on_app_end()
            if fetcher.capture.records:
                supervisor.report(fetcher.capture, stderr=True)
                if html:
                    supervisor.guarded(fetcher.capture.export, html)
            else:
                print("datafetch: the script iterated no DataLoader in this process.", file=sys.stderr)
    return 0
