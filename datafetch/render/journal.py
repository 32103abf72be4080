"""What the journal holds of a step or of a sample: batches, with their losses, samples and files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.text import Text

from datafetch.analysis.checks.wording import loader_name
from datafetch.records.filters import is_index
from datafetch.records.journal.steps import PageRow, Step, Steps
from datafetch.render import words
from datafetch.render.terminal import encodable
from datafetch.values.plain import jsonable

# Of a sample that came more often, the first steps and the last are listed.
_MOST_STEPS = 40


class SampleSteps:
    """The steps that held some samples, for `datafetch show --index`."""

    def __init__(self, steps: Steps, indices: list[Any]) -> None:
        self._steps, self._indices = steps, indices

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = list(self._steps.rows())
        for index in self._indices:
            by_loader: dict[str, list[PageRow]] = {}
            for row in (row for row in rows if any(is_index(one, index) for one in row.indices)):
                by_loader.setdefault(loader_name(*row.origin[:2]), []).append(row)
            for loader, some in by_loader.items():
                at = next(at for at, one in enumerate(some[0].indices) if is_index(one, index))
                name = f"#{index} {self._steps.sources_of(some[0])[at] or ''}".strip()
                listed = [_with_loss(row.as_step()) for row in some]
                if len(listed) > _MOST_STEPS:
                    listed[_MOST_STEPS // 2 : -_MOST_STEPS // 2] = ["..."]
                title = f"{name} of {loader} was in {words.count(len(some), 'batch')}, at these steps:"
                yield encodable(Text(words.safe(title), "bold"), options.encoding)
                yield Padding(Text(", ".join(listed)), (0, 0, 0, 2), expand=False)


def _with_loss(step: Step) -> str:
    return str(step.step) if step.loss is None else f"{step.step} (loss {step.loss:.3g})"


class StepBatches:
    """The batches of some steps, for `datafetch show --step`."""

    def __init__(self, steps: Steps) -> None:
        self._batches = [(row.as_step(), steps.sources_of(row)) for row in steps.rows()]

    def to_dict(self) -> dict[str, Any]:
        return {"steps": [jsonable(step._asdict() | {"sources": sources}) for step, sources in self._batches]}

    def texts(self) -> Iterator[tuple[str, list[str]]]:
        """A title and some lines for each batch."""
        for step, sources in self._batches:
            loader = loader_name(step.split, step.loader)
            loss = "no loss seen" if step.loss is None else f"loss {step.loss:.6g}"
            finite = {True: "finite", False: "holds NaN or inf", None: "not tested for NaN"}[step.finite]
            lines = [", ".join((loss, *([f"waited {words.duration(step.wait)}"] if step.wait else []), finite))]
            if any(sources):
                lines += [f"#{index} {source or ''}" for index, source in zip(step.indices, sources, strict=True)]
            else:
                lines.append(" ".join(f"#{index}" for index in step.indices) or "Its samples were not seen.")
            yield f"step {step.step}  {loader}, epoch {step.epoch}, batch {step.batch}, rank {step.rank}", lines

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        def text(content: str, style: str = "") -> Text:
            return encodable(Text(words.safe(content), style), options.encoding)

        for title, lines in self.texts():
            yield text(title, "bold")
            yield from (Padding(text(line), (0, 0, 0, 2), expand=False) for line in lines)
