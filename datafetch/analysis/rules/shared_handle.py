"""Forked workers read through one open file.

Why it matters: They share its position, so one worker's seek moves another's read. Samples come out with the wrong
bytes, or raise as if the file were broken, and differently in each run.

How it is detected: The main process shares that position too. So a file that was open for reading before two or more
workers started, and whose position moves while they load, is being read through the shared handle. That holds for
archives and for handles inside C libraries as well. Memory maps and `os.pread` move no position.

When it can be wrong: The main process reads that file itself during the scan, as a sampler or a transfer hook might. A
dataset that holds a `multiprocessing` lock, or whose handles move one for each worker, may be safe, and is only `info`.

Fix: Open the file in each worker: on the first read, or in `worker_init_fn`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from datafetch.analysis.checks.evidence import NO_STEP, Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.analysis.lineage.versions import Maker
from datafetch.records.screen import Screen
from datafetch.records.verdicts import Verdict
from datafetch.values.state.open_files import file_name, read_positions

_READING_CALLS = (".seek", ".read", ".readline", ".readinto", ".extractfile")


class SharedHandle(Rule):
    code, topic, applies_to = "shared-handle", Topic.FAILURES, (Has.WORKERS,)
    needs = "scan(), with two workers"

    def begin(self) -> None:
        self._moved: dict[LoaderKey, dict[int, tuple[int, str | None]]] = defaultdict(dict)  # by descriptor
        self._steps: dict[LoaderKey, Maker] = {}

    def see(self, batch: BatchTrace) -> None:
        before = self.context.fact(batch.loader, "open_files")
        if not self.context.is_streaming or before is None:
            return
        self.ran = True
        positions = {(descriptor, inode): position for descriptor, inode, position in before}
        for descriptor, inode, position in read_positions() if before else ():
            if positions.get((descriptor, inode), position) != position:
                self._moved[batch.loader][descriptor] = inode, file_name(descriptor)
                self._steps.setdefault(batch.loader, _reader(batch))

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        self.see(batch)

    def conclude(self) -> Iterator[Verdict]:
        for loader, moved in self._moved.items():
            workers, (_, name) = self.context.fact(loader, "workers"), next(iter(moved.values()))
            message = (
                f"{workers} workers read {name or 'a file'} through one handle, which was opened before they were "
                "forked. They share its position, so each may get another's bytes. Open it in each worker."
            )
            has_twins = len({inode for inode, _ in moved.values()}) < len(moved)
            is_shared_out = len(moved) >= workers and (has_twins or self.context.fact(loader, "stream"))
            doubt = " That is safe if each worker keeps to handles of its own." if is_shared_out else ""
            if self.context.fact(loader, "has_lock"):
                doubt = " That is safe if the file is unbuffered, and the dataset's lock covers each seek and read."
            yield self.verdict(Evidence(loader, self._steps[loader]), "info" if doubt else "error", message + doubt)


def _reader(batch: BatchTrace) -> Maker:
    """The first statement that seeks or reads."""
    for entry in (entry for sample in batch.samples[:1] for entry in sample.statements):
        if any(call.endswith(_READING_CALLS) for call in syntax_of(entry.line).calls):
            return Maker.of(entry)
    return NO_STEP
