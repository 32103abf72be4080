"""Decide whose a flag is, where both datafetch and the target know its name.

`--KEY VALUE` is an argument of the target unless datafetch has that flag. So that no new flag takes an argument away
from a command that worked before, the flags listed here go to a target that has a parameter of their name.
"""

from __future__ import annotations

import inspect
import re

from datafetch.cli.target import find_target, is_config

_YIELDING_FLAGS = ("tokenizer", "role", "full", "stall", "no_lines")
_COMMANDS = ("peek", "scan", "profile")
_TARGET = re.compile(r"(?!-).*(:[\w.]+|\.ya?ml)", re.IGNORECASE)


def with_targets_flags(words: list[str]) -> list[str]:
    """The command line, with each such flag that the target takes written as `KEY=VALUE`."""
    places = (at for at, word in enumerate(words) if _TARGET.fullmatch(word) and _key(words[at - 1]) != "tokenizer")
    place = next(places, None) if words and words[0] in _COMMANDS else None
    if place is None or not any(_key(word) in _YIELDING_FLAGS for word in words[place:]):
        return words
    taken, result, waiting = _taken_by(words[place]), words[:place], words[place:]
    while waiting:
        word = waiting.pop(0)
        if _key(word) in taken and "=" in word:
            word = word.removeprefix("--")
        elif _key(word) in taken:
            word = f"{_key(word)}={waiting.pop(0) if waiting and not waiting[0].startswith('--') else 'true'}"
        result.append(word)
    return result


def _key(word: str) -> str | None:
    return word[2:].partition("=")[0].replace("-", "_") if word.startswith("--") else None


def _taken_by(target: str) -> set[str]:
    """A config, or a target with `**kwargs`, may take any name. Of ours it is likely to mean only `tokenizer`."""
    if is_config(target):
        return {"tokenizer"}
    found = find_target(target)
    parameters = inspect.signature(found).parameters if callable(found) else {}
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {name for name in _YIELDING_FLAGS if name in parameters or (takes_any and name == "tokenizer")}
