"""Word what a resume did to the data, for the rule and for `audit`."""

from __future__ import annotations

from datafetch.analysis.checks.wording import first_few
from datafetch.analysis.lineage.traces import LoaderKey
from datafetch.analysis.signals import delivery
from datafetch.analysis.signals.delivery import Breach
from datafetch.records.verdicts import Verdict

CODE = "broken-resume"
_MOST_NAMED, _SHOWN = 10_000, 3
_STATEFUL = "torchdata's StatefulDataLoader"
_CAUSES = {
    delivery.STARTS_OVER: (
        f"The epoch started over. Use a loader that saves its place, such as {_STATEFUL}. If it has a state, check "
        "that this is loaded and comes from the workers. Under transformers, leave ignore_data_skip off."
    ),
    delivery.NEW_ORDER: (
        "The epoch went on in a new order, as when a new permutation is fast-forwarded. Save the sampler's seed with "
        f"its place, as {_STATEFUL} does with shuffle=True."
    ),
    delivery.BEHIND: "The saved state was behind the steps. Take it when the checkpoint is written, from the workers.",
    delivery.ONE_STATE: (
        "The ranks now get the same samples, as when all load the state that rank 0 saved. Save a state for each rank, "
        "or one that fits every rank, such as a count."
    ),
    delivery.BUFFER: (
        "The state says how far the source was read, and not what waited in a shuffle buffer or in the workers. Save "
        "that too, or shuffle the data beforehand."
    ),
    delivery.AHEAD: "The saved state was ahead of the steps, as when it counts prefetched batches. Leave those out.",
    delivery.REST: "What a packer held over was not saved, so its rows are cut elsewhere. Add that rest to its state.",
    delivery.OFFSET: "The offset of the resume stays for later epochs. Clear it once the resumed epoch has begun.",
    delivery.EMPTY: (
        "A state from the very end of one epoch was loaded into the next, which then had nothing left. Save "
        "checkpoints on other batches, or clear the state's place as the epoch ends."
    ),
}


def verdict_on(breach: Breach, loader: LoaderKey, opening: str, is_stream: bool, closing: str = "") -> Verdict:
    """`opening` says when it resumed. The finding's indices are the repeated samples, or else the lost ones."""

    def amount(count: int | None, named: list[int]) -> str:
        listed = first_few([f"#{index}" for index in sorted(named)[:_SHOWN]], _SHOWN, len(named))
        number = "an unknown number of samples" if count is None else f"{count:,} sample{'s' * (count != 1)}"
        return number + (f" ({'at positions ' * is_stream}{listed})" if named else "")

    did = f"repeated {amount(breach.repeats, breach.repeated)} and lost {amount(breach.losses, breach.lost)}"
    message = f"{opening} epoch {breach.epoch} {did}. {_CAUSES[breach.cause]}{closing}"
    samples = tuple((index, None) for index in dict.fromkeys(breach.repeated or breach.lost))[:_MOST_NAMED]
    return Verdict(CODE, "warning", *loader, None, message, samples, hits=1, step=breach.step)
