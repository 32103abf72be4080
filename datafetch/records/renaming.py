"""Give the loaders of a run the splits and numbers that their use has shown, in the place of the guessed ones.

Records and pages are written once, as they come. So a live file keeps the guesses, and is renamed as it opens.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, TypeVar

from datafetch.pickling import stored
from datafetch.records.journal.pages import Page, PageHead
from datafetch.records.log import BatchLog, Origin
from datafetch.records.run import Run
from datafetch.records.store import Store
from datafetch.records.totals import Totals
from datafetch.records.verdicts import Coverage, Verdict

OfLoader = TypeVar("OfLoader", Origin, PageHead, Verdict, Coverage)


class Recorded(NamedTuple):
    """All that is kept by loader."""

    run: Run
    logs: list[BatchLog]
    pages: list[Page]
    dropped: Totals


@stored
class _UnderOldName(NamedTuple):
    """The contents of a page, which a file finds by the name that it was written under."""

    page: Page

    def part(self, head: PageHead, name: str) -> bytes:
        return self.page.part(name)

    def state(self, digest: str) -> bytes:
        return self.page.source.state(digest)


def renamed(recorded: Recorded) -> Recorded:
    run, names = recorded.run, recorded.run.renamed
    if not names:
        return recorded

    def moved(item: OfLoader) -> OfLoader:
        split, loader = names.get(key := (item.split, item.loader), key)
        return item._replace(split=split, loader=loader)

    def by_key(items: dict[Any, Any]) -> dict[Any, Any]:
        return {(*names.get(key[:2], key[:2]), *key[2:]): item for key, item in items.items()}

    run = dataclasses.replace(
        run,
        renamed={},
        facts=by_key(run.facts),
        lengths=by_key(run.lengths),
        spikes=[one._replace(origin=moved(one.origin)) for one in run.spikes],
        incidents=tuple(one._replace(origin=moved(one.origin)) for one in run.incidents),
        vocabularies=tuple((key and names.get(key, key), one) for key, one in run.vocabularies),
        first_values=tuple(
            one._replace(verdicts=tuple(map(moved, one.verdicts)), coverage=tuple(map(moved, one.coverage)))
            for one in run.first_values
        ),
    )
    logs = [log.moved_to(moved(log.origin)) for log in recorded.logs]
    pages = [Page(moved(page.head), _UnderOldName(page)) for page in recorded.pages]
    return Recorded(run, logs, pages, Totals(by_key(recorded.dropped)))


def renamed_store(store: Store) -> Store:
    """A store to read a finished run from."""
    if not store.run.renamed:
        return store
    new, journal = Store(store.budget), store.journal
    new.run, new.logs, new.journal.pages, new.dropped_totals = renamed(
        Recorded(store.run, store.logs, journal.all_pages(), store.dropped)
    )
    new.values_spent, new.statement_room = store.values_spent, store.statement_room
    new.journal.file, new.journal.dropped = journal.file, journal.dropped
    return new
