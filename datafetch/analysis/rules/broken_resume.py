"""A resumed run repeats samples, or loses some.

Why it matters: The model sees some data twice and other data never, at every preemption, and nothing fails.

How it is detected: The journal's samples before and after each resume are compared: by index, or in a stream by name or
content. Steps that were undone and run again do not count. Repeats must be far more than those within the unbroken
stretches. Losses are counted against an unbroken epoch or the dataset's length, once the loader has run out, and only
with the files of all ranks. The epoch after the resumed one is judged too. See [Is my resume right?](resume.md)

When it can be wrong: The data or its length was changed on purpose at the resume.

Fix: Use a loader that saves its state, such as torchdata's `StatefulDataLoader`, and test it with `audit`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.resumes import verdict_on
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.lineage.traces import LoaderKey
from datafetch.analysis.signals.delivery import Known, Part, outcomes_of
from datafetch.records.journal.pages import Page, identities_in
from datafetch.records.verdicts import Verdict

# The report at the end of a run waits for this. Older pages are left out, and then no losses are counted.
_MOST_BATCHES, _MOST_SAMPLES = 1_000_000, 20_000_000


class BrokenResume(Rule):
    code, topic, applies_to = "broken-resume", Topic.ORDER, (Has.RESUMED,)
    needs, remedy, compares_ranks, spans_splits = "the journal of a resumed run", None, True, False

    def begin(self) -> None:
        self._doubts: dict[LoaderKey, str] = {}

    def conclude(self) -> Iterator[Verdict]:
        steps = self.context.steps if self.context.run.resumes else None
        pages: dict[LoaderKey, list[tuple[Page, np.ndarray, np.ndarray]]] = defaultdict(list)
        for page, rows, mask in steps.by_page() if steps is not None else ():
            if (
                page.head.split == "train"
                and mask.any()
                and (key := (page.head.split, page.head.loader)) in self.context.loaders
            ):
                pages[key].append((page, rows[["step", "epoch", "batch"]].copy(), mask))
        for loader, its_pages in pages.items():
            parts, is_whole = self._parts(loader, its_pages)
            outcomes = outcomes_of(parts, self._known(loader, parts, is_whole=is_whole))
            self.ran |= bool(outcomes)
            if breaches := [one.breach for _, one in outcomes if one.breach]:
                more = f" So did {len(breaches) - 1:,} of its later resumes." if breaches[1:] else ""
                opening = f"The run resumed at step {breaches[0].step}, and"
                yield verdict_on(breaches[0], loader, opening, bool(self.context.fact(loader, "stream")), more)
            elif doubts := [(step, one.doubt) for step, one in outcomes if one.doubt]:
                self._doubts[loader] = "at the resume at step {}, {}.".format(*doubts[-1])

    def limit(self, loader: LoaderKey) -> str | None:
        return self._doubts.get(loader)

    def _parts(self, loader: LoaderKey, pages: list[tuple[Page, np.ndarray, np.ndarray]]) -> tuple[list[Part], bool]:
        """The loader's parts in order, and whether no batch of theirs is missing."""
        found: dict[tuple[int, int], Part] = {}  # by the first step of the attempt, which all ranks share, and epoch
        starts: dict[tuple[int, int], int] = {}
        for page, rows, mask in pages:
            starts.setdefault((page.head.rank, page.head.attempt), int(rows["step"][mask].min()))
        batches = samples = 0
        is_whole, numbers = True, defaultdict[object, list[int]](list)
        for page, rows, mask in sorted(pages, key=lambda one: -one[0].head.last):
            if batches > _MOST_BATCHES or samples > _MOST_SAMPLES:
                is_whole = False
                break
            head, packed = page.head, page.indices()
            start = starts[head.rank, head.attempt]
            for at in np.flatnonzero(mask)[::-1]:
                step, epoch, number = rows[at].item()
                part = found.setdefault((start, epoch), Part(epoch, step))
                part.step = min(part.step, step)
                part.is_resumed |= step == start and head.attempt in self.context.run.resumes
                # A stream that was recorded without identities has only positions.
                is_known = packed[at][:1] == b"S" or not self.context.fact(loader, "stream")
                part.ranks.setdefault(head.rank, []).append(identities_in(packed[at] * is_known))
                numbers[start, epoch, head.rank].append(number)
                batches, samples = batches + 1, samples + len(part.ranks[head.rank][-1])
        parts = [found[key] for key in sorted(found)]
        for some in (some for part in parts for some in part.ranks.values()):
            some.reverse()
        is_whole &= all(max(some) - min(some) < len(some) for some in numbers.values())
        # An epoch whose start was not recorded would look short.
        is_whole &= all(min(some) == 0 for key, some in numbers.items() if key[:2] == min(found))  # type: ignore[index]
        # The last steps before a kill may not have reached the file.
        taken = set(np.concatenate([rows["step"][mask] for _, rows, mask in pages]).tolist())
        is_whole &= all(part.step - 1 in taken for part in parts[1:] if part.is_resumed)
        return parts, is_whole and bool(samples)

    def _known(self, loader: LoaderKey, parts: list[Part], *, is_whole: bool) -> Known:
        order, ranks = self.context.fact(loader, "order", {}), self.context.fact(loader, "world_size", 1)
        lengths = [(key[2], ended) for key, (_, ended) in self.context.run.lengths.items() if key[:2] == loader]
        return Known(
            is_stream=bool(self.context.fact(loader, "stream")),
            draws=bool(order.get("draws") or self.context.fact(loader, "ignores_index")),
            population=order.get("population"),
            readers=ranks * max(1, self.context.fact(loader, "workers", 0)),
            is_distributed=ranks > 1,
            is_whole=is_whole and all(len(part.ranks) >= ranks for part in parts),
            ran_out=frozenset({epoch for epoch, _ in lengths} - {epoch for epoch, ended in lengths if not ended}),
        )
