"""What is known of a run besides its records."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from datafetch.pickling import stored
from datafetch.records.incidents import Incident
from datafetch.records.log import BatchLog, Origin
from datafetch.records.model import ModelFacts
from datafetch.records.sketches import Sketches
from datafetch.records.verdicts import Judgement
from datafetch.records.vocabulary import Held, Vocabulary

# Bounds on what a long run adds up outside the budget.
_MOST_SPIKES, _MOST_EPOCHS, _MOST_STATES = 1000, 10_000, 256


@stored
class Spike(NamedTuple):
    """A batch whose loss stood out from the `usual` one before it."""

    origin: Origin
    loss: float
    usual: float | None
    step: int | None = None  # these two are the journal's
    attempt: int = 0


@stored
class LoaderState(NamedTuple):
    """Where a plain loop stood when it called a loader's `state_dict`. A resume is known by the state that it loads."""

    fingerprint: str
    step: int  # the next one
    loader: int | None
    epoch: int  # the one that goes on


@stored
@dataclass
class Run:
    """The notes, loader facts and verdicts of a run. A capture file holds all of it.

    The loop's thread makes most changes, and the threads that watch a loader add incidents, notes and facts. A live
    file's thread copies it without a lock, and tries again if one of its dicts grew meanwhile.
    """

    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    facts: dict[tuple[str, int | None], dict[str, Any]] = field(default_factory=dict)  # by split and loader
    # By split, loader, epoch and rank: how many batches came, and whether the loader then ran out.
    lengths: dict[tuple[str, int | None, int, int], tuple[int, bool]] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=dict)  # the seconds of each step of starting up
    losses: int = 0
    spikes: list[Spike] = field(default_factory=list)
    setup: dict[str, Any] = field(default_factory=dict)  # a FabricConfig's summary
    versions: dict[str, str] = field(default_factory=dict)  # of a file; a live run has this process's
    interrupted: bool = False
    # These have plain defaults, which a run that was pickled before they existed falls back on.
    every: int = 1  # one batch in so many was recorded
    roles: tuple[tuple[str, str], ...] = ()  # the names of fields, each with the role that the user gave it
    is_scan: bool = False
    judgements: tuple[Judgement, ...] = ()  # what the rules found as a scan's data went by, one for each rank
    model: ModelFacts | None = None
    incidents: tuple[Incident, ...] = ()
    vocabularies: tuple[Held, ...] = ()
    sketches: Sketches = field(default_factory=Sketches)  # of a scan's samples
    # By split and loader, and then by index: the files of held-out samples that a scan only screened.
    sources: dict[tuple[str, int | None], dict[int, str]] = field(default_factory=dict)
    first_values: tuple[Judgement, ...] = ()  # what the rules found in the values of each loader's first batches
    # `datafetch run` records a loader under a guessed split and number. These are the ones that its use has shown.
    renamed: dict[tuple[str, int | None], tuple[str, int | None]] = field(default_factory=dict)
    resumes: tuple[int, ...] = ()  # the journal's attempts that began from a checkpoint
    loader_states: tuple[LoaderState, ...] = ()  # the latest that a plain loop has taken
    command: tuple[str, ...] = ()  # of `datafetch run`: the words before its options, and the script with its own

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"sketches": Sketches(), "sources": {}, "renamed": {}} | state)

    def trains_on(self, origin: Origin) -> bool:
        """Whether a batch is of a training loader, as far as is known now."""
        return self.renamed.get(origin[:2], origin)[0] == "train"

    def take_hints(self, roles: Mapping[str, str], vocabularies: tuple[Held, ...]) -> None:
        """Keep what the user has said of the fields and of the tokenizer."""
        self.roles, self.vocabularies = tuple(roles.items()), vocabularies

    def vocabularies_of(self, loader: tuple[str, int | None]) -> list[Vocabulary]:
        """The one that the user gave, or else those that were found in a loader, or in all of a split's."""
        given = [vocabulary for key, vocabulary in self.vocabularies if key is None]
        found = [one for key, one in self.vocabularies if key and key[0] == loader[0] and loader[1] in (None, key[1])]
        return given[:1] or [one for at, one in enumerate(found) if one not in found[:at]]

    def add_vocabularies(self, held: Iterable[Held]) -> None:
        """Keep vocabularies. Of one that is known already, as another rank's is, only the texts are added."""
        for loader, new in held:
            known = next((one for key, one in self.vocabularies if (key, one) == (loader, new)), None)
            if known is None:
                self.vocabularies += ((loader, new),)
            elif known.texts is not new.texts:
                known.texts.update(new.texts)
                known.speller = known.speller or new.speller

    def is_repeat(self, origin: Origin) -> bool:
        """Whether a batch is of a scan's second epoch, whose samples have been counted already."""
        return self.is_scan and origin.epoch > 0

    def count(self, log: BatchLog) -> None:
        """Note that a batch came."""
        if not log.follows:
            self.count_batch(log.origin)

    def count_batch(self, origin: Origin) -> None:
        self._note_length(origin, origin.batch + 1, ended=False)

    def end(self, origin: Origin) -> None:
        """Note that a loader ran out after `origin.batch` batches."""
        self._note_length(origin, origin.batch, ended=True)

    def _note_length(self, origin: Origin, batches: int, *, ended: bool) -> None:
        if not origin.sanity and len(self.lengths) < _MOST_EPOCHS:
            self.lengths[origin.split, origin.loader, origin.epoch, origin.rank] = batches, ended

    def time(self, phase: str, seconds: float) -> None:
        """Add to the time of a step of starting up, unless the first batch has come already."""
        if "first_batch" not in self.phases:
            self.phases[phase] = self.phases.get(phase, 0.0) + seconds

    def add_loader_states(self, states: Iterable[LoaderState]) -> None:
        self.loader_states = (*self.loader_states, *states)[-_MOST_STATES:]

    def add_spike(self, spike: Spike) -> None:
        if len(self.spikes) < _MOST_SPIKES:
            self.spikes.append(spike)

    def absorb(self, other: Run) -> None:
        """Merge another rank's run into this one."""
        self.notes |= other.notes
        self.facts, self.phases = other.facts | self.facts, other.phases | self.phases
        self.lengths |= other.lengths
        self.sketches = Sketches(self.sketches | other.sketches)
        self.sources |= {key: self.sources.get(key, {}) | names for key, names in other.sources.items()}
        self.first_values, self.renamed = self.first_values + other.first_values, self.renamed | other.renamed
        self.command, self.resumes = self.command or other.command, tuple(dict.fromkeys(self.resumes + other.resumes))
        self.add_loader_states(other.loader_states)
        self.losses, self.spikes = self.losses + other.losses, self.spikes + other.spikes
        self.setup, self.versions = self.setup or other.setup, self.versions or other.versions
        self.interrupted |= other.interrupted
        self.model = self.model or other.model
        self.incidents += tuple(one for one in other.incidents if one not in self.incidents)
        self.add_vocabularies(other.vocabularies)
        self.every, self.roles = max(self.every, other.every), self.roles or other.roles
        self.is_scan, self.judgements = self.is_scan or other.is_scan, self.judgements + other.judgements
