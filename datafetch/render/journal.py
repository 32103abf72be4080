"""What the journal holds of a step: its batches, with their losses, samples and files."""

from __future__ import annotations

from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.text import Text

from datafetch.analysis.checks.wording import loader_name
from datafetch.records.journal.steps import Steps
from datafetch.render import words
from datafetch.render.terminal import encodable
from datafetch.values.plain import jsonable


class StepBatches:
    """The batches of some steps, for `datafetch show --step`."""

    def __init__(self, steps: Steps) -> None:
        self._batches = [(row.as_step(), steps.sources_of(row)) for row in steps.rows()]

    def to_dict(self) -> dict[str, Any]:
        return {"steps": [jsonable(step._asdict() | {"sources": sources}) for step, sources in self._batches]}

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        def text(content: str, style: str = "") -> Text:
            return encodable(Text(words.safe(content), style), options.encoding)

        for step, sources in self._batches:
            loader = loader_name(step.split, step.loader)
            yield text(f"step {step.step}  {loader}, epoch {step.epoch}, batch {step.batch}, rank {step.rank}", "bold")
            loss = "no loss seen" if step.loss is None else f"loss {step.loss:.6g}"
            finite = {True: "finite", False: "holds NaN or inf", None: "not tested for NaN"}[step.finite]
            lines = [f"{loss}, waited {words.duration(step.wait)}, {finite}"]
            if any(sources):
                lines += [f"#{index} {source or ''}" for index, source in zip(step.indices, sources, strict=True)]
            else:
                lines.append(" ".join(f"#{index}" for index in step.indices) or "Its samples were not seen.")
            yield from (Padding(text(line), (0, 0, 0, 2), expand=False) for line in lines)
