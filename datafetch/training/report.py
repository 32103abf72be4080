"""What is printed at the end of a run."""

from __future__ import annotations

from collections.abc import Sequence

from datafetch.capture import Capture
from datafetch.render import results
from datafetch.render.terminal import show
from datafetch.render.timeline import TimelineText

# With more loaders than this, the line on what was judged leaves no room for the plot.
_MOST_LOADERS = 2


def report(capture: Capture, *, only_alarms: bool = False) -> None:
    """Print a run's findings, timeline and profile or, with `only_alarms`, the findings if any is an alarm."""
    findings = capture.check()
    if not only_alarms or findings.alarms:
        show(findings)
    if not only_alarms:
        show(TimelineText(capture._selection, findings))
        show(capture.profile())


def report_on_script(capture: Capture, ignore: Sequence[str], *, verbose: bool, only_alarms: bool) -> None:
    """The same on stderr, for `datafetch run`. Unless it is `verbose`, a clean run takes a dozen lines at most."""
    findings, profile = capture.check(ignore=ignore), capture.profile()
    timeline = TimelineText(capture._selection, findings)
    profile.notes[:] = [note for note in profile.notes if note not in findings.notes]
    if verbose:
        parts = [results.in_full(findings), timeline, profile]
    elif only_alarms:
        parts = [results.in_brief(findings)] if findings.alarms else []
    else:
        plots = [timeline] if findings.alarms or len(findings.judged) <= _MOST_LOADERS else []
        parts = [results.in_brief(findings), *plots, results.ending(findings, profile)]
    for part in parts:
        show(part, stderr=True)
