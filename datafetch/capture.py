"""The records of a run, and everything that can be asked of them."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from datafetch.analysis.checks.findings import Finding, Findings
from datafetch.analysis.checks.given_roles import checked_roles, require_fields
from datafetch.files.atomic import checked_destination, replacing
from datafetch.integrations.tokenizers.reading import given_vocabularies
from datafetch.pickling import public
from datafetch.records.filters import Filters
from datafetch.records.journal.steps import Step
from datafetch.records.record import Record
from datafetch.records.selection import Selection, wanted_by
from datafetch.records.store import Store
from datafetch.values.plain import jsonable

if TYPE_CHECKING:
    from datafetch.analysis.diff.diff import Diff
    from datafetch.analysis.profile.profile import Profile

_ANY: Any = object()


@public
class Capture:
    """The records of a run. `peek` returns one, and so does `fetcher.capture`."""

    def __init__(self, store: Store, filters: Filters = ()) -> None:
        self._selection = Selection(store, filters)

    @property
    def records(self) -> Sequence[Record]:
        """A `Record` for each stage and op of each sample and batch, in the order in which they ran."""
        return self._selection.records

    @property
    def lines(self) -> Sequence[Record]:
        """A `Record` for each statement of your own code that made or changed a value, with its text as `op`."""
        return self._selection.lines

    @property
    def steps(self) -> Sequence[Step]:
        """The journal of level `auto`: an entry for every batch, in the order of the steps and then of the ranks.

        An entry has `step`, `split`, `loader`, `epoch`, `batch`, `rank`, `indices`, `loss`, `wait` and `finite`.
        """
        return self._selection.steps

    @property
    def notes(self) -> list[str]:
        """What could not be seen or kept."""
        return self._selection.notes()

    def select(
        self,
        *,
        split: str | Iterable[str] = _ANY,
        loader: int | Iterable[int] | None = _ANY,
        stage: str | Iterable[str] = _ANY,
        op: str | Iterable[str | None] | None = _ANY,
        index: Any = _ANY,
        epoch: int | Iterable[int] = _ANY,
        batch: int | Iterable[int] = _ANY,
        rank: int | Iterable[int] = _ANY,
        step: int | Iterable[int] = _ANY,
    ) -> Capture:
        """The records that match every filter given. A filter is one value, or a list, set or range of them.

        `op` is an op's name or its whole `Record.op`; `op=None` matches the stages' own outputs.
        """
        given = {"split": split, "loader": loader, "stage": stage, "op": op, "index": index}
        given |= {"epoch": epoch, "batch": batch, "rank": rank, "step": step}
        filters = tuple((key, wanted_by(key, one)) for key, one in given.items() if one is not _ANY)
        return Capture(self._selection.store, self._selection.filters + filters)

    def check(
        self,
        *,
        ignore: str | Iterable[str] = (),
        extra: Iterable[Callable[[Capture], Iterable[Finding]]] = (),
        roles: Mapping[Any, str] | None = None,
        tokenizer: Any = None,
    ) -> Findings:
        """Look for faults.

        Args:
            ignore: Codes to leave out.
            extra: Checks of your own: functions from a capture to findings.
            roles: What fields are, by name or position, such as `{"b": "mask"}`. The roles are `image`, `mask`,
                `boxes`, `label`, `tokens`, `waveform` and `other`. After a scan, they rejudge only the kept samples.
            tokenizer: A tokenizer or processor, a dict from tokens to ids, a list of tokens, or anything with a
                `decode(ids)` method. It takes the place of the one that was found in the collator or the dataset.
                After a scan, it rejudges only the kept samples.
        """
        from datafetch.analysis.checks.checking import checked_codes, run_checks

        own = [finding for check in ([extra] if callable(extra) else extra) for finding in _findings_of(check, self)]
        # A user's own check may have a code to ignore that it did not use this time.
        ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        ignored = checked_codes(ignore, ignore if extra else ())
        found = run_checks(self._with_tokenizer(tokenizer)._selection, ignored, self._roles(roles))
        findings = [*found, *(finding for finding in own if finding.code not in ignored)]
        if extra and (screened := self._selection.only_screened()):
            kept = sum(
                len(log.indices) for log, _ in self._selection.records.parts if not (log.follows or log.origin.epoch)
            )
            found.notes.append(
                f"Your own checks saw the records of {kept:,} samples. The scan only screened {screened:,} others: "
                "detail='all' records every one."
            )
        return Findings(
            findings, found.skipped, found.notes, judged=found.judged, roles=found.roles, remedies=found._remedies
        )

    def _roles(self, roles: Mapping[Any, str] | None) -> dict[str, str]:
        """The roles that the run was given, with these on top."""
        given = checked_roles(roles)
        require_fields(given, self._selection.store)
        return dict(self._selection.store.run.roles) | given

    def _with_tokenizer(self, tokenizer: Any) -> Capture:
        """The same records, read with another tokenizer. A scan's verdicts stand if it had used an equal one."""
        if tokenizer is None:
            return self
        store, held = copy.copy(self._selection.store), given_vocabularies(tokenizer)
        run = store.run = dataclasses.replace(store.run, vocabularies=held)
        used = map(self._selection.store.run.vocabularies_of, run.facts)
        if run.judgements and any(found != [held[0][1]] for found in used):
            note = "A tokenizer was given after the scan, so only the kept samples were judged again."
            run.judgements, run.notes = (), run.notes | {note: None}
        return Capture(store, self._selection.filters)

    def profile(self) -> Profile:
        """Whether the loop waits for data, and because of what."""
        from datafetch.analysis.profile.profile import profile_of

        return profile_of(self._selection)

    def diff(self, other: Capture) -> Diff:
        """How `other` differs from this capture. It is false when nothing does."""
        from datafetch.analysis.diff.diff import diff_of

        if not isinstance(other, Capture):
            raise TypeError(f"diff() takes a Capture, but got a {type(other).__name__}. Open a file with load().")
        return diff_of(self._selection, other._selection)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the records and kept values to one file, which `load` opens. Only a capture is ever replaced."""
        from datafetch.files.writing import save

        save(self._selection, path)

    def show(self, *, tokenizer: Any = None, roles: Mapping[Any, str] | None = None, full: bool = False) -> None:
        """Print the stage table, and a few rows of any tokens as text. In a notebook, add findings and pictures.

        Args:
            tokenizer: The one with which token ids are shown as text, as for `check`.
            roles: What fields are, as for `check`. That decides how they are drawn.
            full: Whether to show every statement, op, field and kept row of tokens, with nothing folded.
        """
        self._with_tokenizer(tokenizer)._show(roles=self._roles(roles), full=full)

    def _show(self, full: bool = False, **options: Any) -> None:
        from datafetch.render import terminal
        from datafetch.render.report import page

        if page.in_notebook():
            page.display(self._html(full=full, **options), repr(self))
        else:
            terminal.show(self._table(full, options.get("roles")))

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        tokenizer: Any = None,
        roles: Mapping[Any, str] | None = None,
        full: bool = False,
    ) -> None:
        """Write the notebook view as one `.html` file, or a Chrome trace as `.json`. See `show` for the options."""
        from datafetch.render.trace import trace_of

        path, roles = checked_destination(path), self._roles(roles)
        if path.suffix.lower() not in (".html", ".htm", ".json"):
            raise ValueError(f"Cannot tell what to write to {path}. Name a .html file, or a .json file for a trace.")
        is_trace = path.suffix.lower() == ".json"
        text = (
            trace_of(self._selection)
            if is_trace
            else self._with_tokenizer(tokenizer)._html(roles, whole_page=True, full=full)
        )
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")

    def _html(self, roles: Mapping[str, str] | None = None, **options: Any) -> str:
        from datafetch.analysis.checks.checking import run_checks
        from datafetch.render.report.page import capture_html

        roles = roles or self._roles(None)
        findings = run_checks(self._selection, set(), roles)
        return capture_html(self._selection, findings, self.profile(), roles=roles, **options)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the values, as strict JSON types."""
        lines = [record.to_dict() for record in self.lines]
        records, steps = [record.to_dict() for record in self.records], [jsonable(one._asdict()) for one in self.steps]
        return {"notes": self.notes, "records": records, "lines": lines, "steps": steps}

    def _table(self, full: bool, roles: Mapping[str, str] | None = None) -> Any:
        from datafetch.render.table.layout import StageTables

        return StageTables(self._selection, roles or self._roles(None), full=full)

    def __rich__(self) -> Any:
        return self._table(full=False)

    def _repr_html_(self) -> str:
        return self._html()

    def __str__(self) -> str:
        from datafetch.render.terminal import as_text

        return as_text(self)

    def __repr__(self) -> str:
        return f"<Capture of {len(self.records):,} records>"


def load(*paths: str | os.PathLike[str]) -> Capture:
    """Open a capture file, or merge those of several ranks. Nothing is unpickled, and records are read on demand."""
    from datafetch.files.reading import read

    return Capture(read(paths))


def _findings_of(check: Any, capture: Capture) -> list[Finding]:
    result = check(capture)
    found = [] if result is None else list(result) if isinstance(result, Iterable) else [result]
    for finding in found:
        if not isinstance(finding, Finding):
            name = getattr(check, "__name__", type(check).__name__)
            raise TypeError(f"The check {name} must give datafetch.Finding objects, but gave {finding!r}.")
    return found
