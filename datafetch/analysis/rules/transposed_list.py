"""Default collation turns a list inside out.

Why it matters: A list of n items in each sample becomes n batches of one item each. Code that indexes it by sample
gets the wrong data, and often no error.

How it is detected: Each sample has a list of n numbers or strings, and the batch has n items in its place. Sizes,
metadata and short records are passed over, since people expect those to come out so.

When it can be wrong: The model expects the transposed form.

Fix: Return a tensor or an array instead of a list of numbers. For strings, give a `collate_fn` that keeps the list.
"""

from __future__ import annotations

from collections.abc import Iterator

from datafetch.analysis.checks.evidence import first_of_each_loader
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.checks.wording import field_name
from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import Maker
from datafetch.records.verdicts import Verdict
from datafetch.values.fields.roles import Kind
from datafetch.values.summary import Field
from datafetch.values.walk import MAX_ITEMS

# A sample that is itself a list no longer than this is a record, such as [input, label].
_LONGEST_RECORD = 4
# A list of two numbers is mostly a height and a width, unless it is a label.
_LONGEST_PAIR = 2


class TransposedList(Rule):
    code, topic = "transposed-list", Topic.TARGETS

    def see(self, batch: BatchTrace) -> None:
        self.ran = True
        done, collated = batch.finished, batch.delivered
        if not done or collated is None:
            return
        for field in done[0].fields:
            if field.type in ("list", "tuple") and field.dtype and field.shape:
                lists = [one for sample in done for one in sample.fields if one.path == field.path]
                if _is_transposed(lists, collated.fields) and not _is_expected(field, done[0]):
                    step = Maker("collate", None, done[0].final[field.path].step.line)
                    self.evidence.hit(collated, step, (field, len(done)), kind=field.path)

    def conclude(self) -> Iterator[Verdict]:
        for evidence in first_of_each_loader(self.evidence):
            field, size = evidence.detail
            length, others = field.shape[0], sum(one.loader == evidence.loader for one in self.evidence) - 1
            also = f"So it does with {others} more. " if others else ""
            advice = (
                "Give a collate_fn that keeps it." if field.dtype == "str" else "Return a tensor or an array instead."
            )
            message = (
                f"Default collation turns {field_name(field.path)}, a list of {length}, inside out: the batch holds "
                f"{length} items of length {size}, not {size} of length {length}. {also}{advice}"
            )
            yield self.verdict(evidence, "warning", message)


def _is_expected(field: Field, sample: SampleTrace) -> bool:
    """Whether people expect the list transposed, as `[height, width]` into a list of heights and one of widths."""
    shape, kind = field.shape or (0,), sample.reading.kinds[field.path]
    if kind in (Kind.DETAIL, Kind.METADATA):
        return True
    if field.dtype == "str" or len(shape) > 1:
        return shape[0] < 2 or not field.path
    if not field.path and shape[0] <= _LONGEST_RECORD:
        return True
    is_image_shape = shape[0] == 3 and any({field.min, field.max} <= set(one.shape) for one in sample.made)
    return is_image_shape or shape[0] <= (1 if kind is Kind.LABEL else _LONGEST_PAIR)


def _is_transposed(lists: list[Field], batch: tuple[Field, ...]) -> bool:
    path, length = lists[0].path, (lists[0].shape or (0,))[0]
    below = [field for field in batch if field.path[: len(path)] == path and len(field.path) > len(path)]
    items = {field.path[len(path)] for field in below if isinstance(field.path[len(path)], int)}
    if not items or any(field.shape != lists[0].shape for field in lists):
        return False
    if len(items) != length and not (len(items) < length and any(field.type == "..." for field in batch)):
        return False
    if min(length, MAX_ITEMS) != min(len(lists), MAX_ITEMS):
        return True
    # As many items as samples: they may be the samples themselves, kept as a list.
    return below[0].type != lists[0].type and any(
        (mine.min, mine.max, mine.mean) != (theirs.min, theirs.max, theirs.mean)
        for mine, theirs in zip(lists, below, strict=False)
    )
