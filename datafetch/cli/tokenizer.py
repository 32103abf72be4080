"""Load the tokenizer that `--tokenizer` names."""

from __future__ import annotations

import importlib.util
import re
from typing import Any

from datafetch.cli.arguments import UsageError
from datafetch.cli.target import find_target


def load_tokenizer(name: str | None) -> Any:
    """`name` is `path.py:name` or `package.module:name`, or else a model's name or folder for transformers."""
    if name is None:
        return None
    if re.fullmatch(r".+:[\w.]+", name):
        return find_target(name)
    if importlib.util.find_spec("transformers") is None:
        raise UsageError(f"--tokenizer {name} needs transformers. For any other tokenizer, write path.py:name.")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"transformers cannot load the tokenizer {name}: {' '.join(str(error).split())}") from None
