"""Write the section of each code in docs/findings.md, from the docstring of its rule: python -m tools.findings_page"""

from __future__ import annotations

import re
import sys
import textwrap
from itertools import groupby
from pathlib import Path

from datafetch.analysis.checks.rule import Rule
from datafetch.analysis.rules import all_rules

PATH = Path(__file__).parent.parent / "docs" / "findings.md"
# The page is written by hand down to this line.
MARK = (
    "<!-- The rest is generated from datafetch/analysis/rules/. Run `make docs` after changing a docstring there. -->\n"
)
SECTIONS = ("Why it matters", "How it is detected", "When it can be wrong", "Fix")
_TITLES = {
    "FAILURES": "Failures",
    "VALUES": "Values",
    "TARGETS": "Targets and batches",
    "ORDER": "Order and randomness",
    "SPLITS": "Splits",
    "LOOP": "The training loop",
}


def section(rule: type[Rule]) -> str:
    """The rule's docstring as Markdown. It raises if a paragraph is missing."""
    summary, *paragraphs = (" ".join(one.split()) for one in (sys.modules[rule.__module__].__doc__ or "").split("\n\n"))
    if tuple(one.partition(":")[0] for one in paragraphs) != SECTIONS:
        raise ValueError(f"The docstring of {rule.__module__} needs a summary, and then: {', '.join(SECTIONS)}.")
    bullets = [re.sub(r"^(.+?):", r"- **\1.**", one, count=1) for one in paragraphs]
    wrapped = [textwrap.fill(one, 120, subsequent_indent="  ", break_on_hyphens=False) for one in bullets]
    return f"### `{rule.code}`\n\n{summary}\n\n" + "\n".join(wrapped) + "\n"


def page() -> str:
    """The whole page, with its generated part up to date."""
    topics = [(_TITLES[topic.name], list(rules)) for topic, rules in groupby(all_rules(), lambda rule: rule.topic)]
    rows = [f"| {title} | {', '.join(f'[`{one.code}`](#{one.code})' for one in rules)} |\n" for title, rules in topics]
    parts = ["## Codes\n\n| About | Codes |\n|---|---|\n" + "".join(rows)]
    for title, rules in topics:
        parts += [f"## {title}\n", *map(section, rules)]
    return "\n".join([PATH.read_text(encoding="utf-8").partition(MARK)[0] + MARK, *parts])


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
