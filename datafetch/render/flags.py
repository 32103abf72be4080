"""Our messages name Python's options. On the command line, they are respelt to name its flags."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Each is long enough never to be a user's own text. `SCAN` stands for the command that scans.
_FLAGS = {
    "scan with detail='all'": "scan with --detail all",
    "detail='all' records": "--detail all records",
    "detail='all' needs": "--detail all needs",
    "findings.skipped says": "--verbose says",
    "full=True or --full": "--full",
    "Pass tokenizer= to": "Pass --tokenizer to",
    "tokenizer= needs": "--tokenizer needs",
    "roles= names": "--role names",
    "roles= for the": "--role for the",
    "With to=, it": "With --save, it",
    "pass step=": "pass --step ",
    "pass split='val'": "HELD_OUT",
    "a lower `stall` names": "a lower --stall names",
    "run datafetch.scan(), which": "use SCAN, which",
    "scan() judges": "SCAN judges",
    "needs scan()": "needs SCAN",
    "train with DataMonitor or watch(), which see": "train under datafetch run, which sees",
    "needs DataMonitor or watch()": "needs datafetch run",
    "replay() the sample": "replay the sample",
    "Look at them with replay().": "Look at them with datafetch replay.",
    "pass model= to settle it": "SCAN_SCRIPT finds the model and settles it",
    "pass model=.": "use datafetch run --replay, which finds the model.",
}
_OF_A_SCRIPT = {"SCAN_SCRIPT": "--scan", "SCAN": "--scan", "HELD_OUT": "pass --loader NAME=val"}
_OF_A_TARGET = {"SCAN_SCRIPT": "datafetch run --scan", "SCAN": "datafetch scan", "HELD_OUT": "pass --split val"}
_spellings: ContextVar[dict[str, str] | None] = ContextVar("spellings", default=None)


def _replaced(text: str, table: dict[str, str]) -> str:
    for old, new in table.items():
        text = text.replace(old, new)
    return text


def spelt(text: str) -> str:
    return _replaced(text, _spellings.get() or {})


@contextmanager
def naming_flags(*, is_script: bool) -> Iterator[None]:
    commands = _OF_A_SCRIPT if is_script else _OF_A_TARGET
    token = _spellings.set({old: _replaced(new, commands) for old, new in _FLAGS.items()})
    try:
        yield
    finally:
        _spellings.reset(token)
