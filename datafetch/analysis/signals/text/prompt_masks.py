"""What a sample itself says about where its prompt ends: its own labels and masks, and its texts."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate

from datafetch.analysis.signals.text.sequences import Sequences, TokenRow
from datafetch.analysis.signals.text.token_history import sample_of, spelt, texts_of
from datafetch.values.walk import name_of

_QUOTED = 24


def meant_to_be_trained(sequences: Sequences, row: TokenRow) -> tuple[str, int, bool] | None:
    """If the row's sample masks a prompt: the field that does, how many tokens it leaves, and whether it is labels."""
    sample = sample_of(sequences, row.number)
    found = sample.token_fields if sample.sample is not None else []
    for fields in (one for one in found if one.ids[-1:] == sequences.fields.ids[-1:] and one.ids != one.labels):
        for path, lowest in ((fields.labels, 0), (fields.loss_mask, 1)):
            numbers = None if path is None else sample.final[path].numbers
            if path is not None and numbers is not None and numbers.ndim == 1 and (numbers[:2] < lowest).all():
                return name_of(path), int((numbers >= lowest).sum()), not lowest
    return None


def mask_splits_a_text(sequences: Sequences, row: TokenRow) -> str | None:
    """The start of the sample's text of which only a part is trained, or "" if each is trained whole or not at all.

    It is `None` unless the row is seen to be made of several of the sample's texts, such as a prompt and an answer.
    """
    texts = texts_of(sample_of(sequences, row.number))
    pieces = spelt(sequences, row) if len(texts) > 1 else None
    if pieces is None:
        return None
    whole, ends, spans = "".join(pieces), list(accumulate(map(len, pieces))), {}
    for text in texts:
        start = text.start.strip()
        # An answer may quote its prompt, and then it is not known which of the two is meant.
        if start and whole.count(start) == 1:
            begin = whole.index(start)
            length = len(start) if len(text.start) == text.length else text.length - text.start.index(start)
            spans[begin, min(begin + length, len(whole))] = start
    # The text that was joined from the others holds them.
    parts = [
        one for one in spans if not any(one[0] <= other[0] and other[1] <= one[1] for other in spans.keys() - {one})
    ]
    if len(parts) < 2:
        return None
    for begin, end in parts:
        tokens = range(bisect_right(ends, begin), bisect_right(ends, end - 1) + 1)
        # The first token of a row is never predicted, and one that straddles the end of a text is of neither.
        inside = [at for at in tokens if at and ends[at] <= end and ends[at] - len(pieces[at].lstrip()) >= begin]
        trained = row.trained[inside]
        # A mask that is made for a shift begins at the prompt's last token.
        if len(trained) > 2 and not trained[0] and trained[:-1].any():
            return spans[begin, end][:_QUOTED] + "..."
    return ""
