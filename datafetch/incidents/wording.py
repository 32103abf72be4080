"""Phrases that the messages of incidents share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from datafetch.records.entry import Line
from datafetch.records.log import Origin

_SAMPLES_NAMED = 3


def batch_name(origin: Origin) -> str:
    """`rank 0, train epoch 2, batch 17`."""
    loader = f" loader {origin.loader}," if origin.loader else ""
    return f"rank {origin.rank}, {origin.split}{loader} epoch {origin.epoch}, batch {origin.batch}"


def samples_name(samples: Sequence[tuple[Any, str | None]]) -> str:
    """`sample #5 (cats/5.jpg)`, or the first few of several."""
    names = [f"#{index} ({file})" if file else f"#{index}" for index, file in samples[:_SAMPLES_NAMED]]
    more = f" and {len(samples) - len(names):,} more" if len(samples) > len(names) else ""
    return f"sample{'s' * (len(samples) > 1)} {', '.join(names)}{more}"


def at_line(line: Line | None) -> str:
    """`, at data.py:12: `x = f(y)``, or nothing."""
    return "" if line is None else f", at {line.place}" + (f": `{line.text}`" if line.text else "")
