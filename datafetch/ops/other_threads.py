"""Say so when ops run in a thread that no recorder follows, as in a dataset's own thread pool."""

from __future__ import annotations

from contextvars import copy_context

from datafetch.ops.active import active_recorder
from datafetch.ops.interception import installed

_NOTE = "Ops were called in another thread while a batch was being made. Those calls are not recorded."


def note_unrecorded_call() -> None:
    """An op was called with no recorder at work in its thread. Tell the recorders of the other threads."""
    # A thread in which the variable was ever set is one that we follow, and is between batches.
    if installed.recorders and active_recorder not in copy_context():
        for recorder in tuple(installed.recorders):
            recorder.notes[_NOTE] = None
