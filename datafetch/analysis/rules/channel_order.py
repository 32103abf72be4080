"""BGR pixels meet statistics or weights for RGB, or the reverse.

Why it matters: OpenCV reads BGR, and most pretrained models expect RGB. Nothing raises, but the model sees red as blue,
and loses a few points of accuracy.

How it is detected: A scan compares the loaded pixels with their file, and any other capture goes by the reader that the
statement calls. The order is then followed through the pixels of each step, for the first 12 samples of each way of
reading. The finding is a step that subtracts the published means of ImageNet, CLIP or CIFAR in the other order, or a
batch in another order than the weights of `model=` were trained on.

When it can be wrong: The model is trained from scratch, and served in the same order. Images that were decoded before
the run, as in a constructor, have no known order, and the fault is missed.

Fix: Convert the pixels after reading them, as with `cv2.cvtColor(image, cv2.COLOR_BGR2RGB)`.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise, product

import numpy as np

from datafetch.analysis.checks.evidence import Evidence, first_of_each_loader
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.analysis.signals.images.channel_orders import AGREEING, FEWEST_AGREEING, ChannelOrders, Order
from datafetch.analysis.signals.images.relations import fit, norm_of, side_by_side
from datafetch.records.log import STATS
from datafetch.records.verdicts import Verdict

# The published means of red, green and blue, in 0..1.
_MEANS = (
    ("ImageNet", (0.485, 0.456, 0.406)),
    ("ImageNet", (123.68 / 255, 116.779 / 255, 103.939 / 255)),
    ("ImageNet", (122.7717 / 255, 115.9465 / 255, 102.9801 / 255)),
    ("ImageNet", (123 / 255, 117 / 255, 104 / 255)),
    ("CLIP", (0.48145466, 0.4578275, 0.40821073)),
    ("CIFAR-10", (0.4914, 0.4822, 0.4465)),
    ("CIFAR-100", (0.5071, 0.4867, 0.4408)),
)
# People round them to three digits. A dataset's own means are further off.
_ROUNDING = 0.0012
_ORDERS = ("RGB", "BGR")


class ChannelOrder(Rule):
    code, topic, applies_to = "channel-order", Topic.VALUES, (Has.IMAGE, Has.REAL_RUN)
    depth, needs = STATS, "colour images that are read from files"

    def begin(self) -> None:
        self._orders = self.context.signal(ChannelOrders)
        self._loaders: dict[LoaderKey, None] = {}

    def see(self, batch: BatchTrace) -> None:
        self._orders.see(batch, may_read_files=self.context.is_streaming)
        for sample, orders in self._orders.latest:
            self.ran |= bool(orders)
            self._loaders[batch.loader] = None
            for before, after in pairwise(orders):
                pixels, means = _subtracted(before, after)
                if published := _published(means):
                    self.evidence.judged(sample, pixels.since)
                    if published[1] != pixels.is_bgr:
                        self.evidence.hit(sample, pixels.since, (pixels.is_bgr, published[0], after.version.step))
                    break

    def conclude(self) -> Iterator[Verdict]:
        enough = (one for one in self.evidence if one.hits >= FEWEST_AGREEING and self.evidence.share(one) >= AGREEING)
        for evidence in first_of_each_loader(enough):
            is_bgr, name, step = evidence.detail
            del self._loaders[evidence.loader]
            what = f"{step.place} subtracts the means of {name} in the order {_ORDERS[not is_bgr]}"
            yield self._mismatch(evidence, is_bgr, what, "warning")
        model = self.context.run.model
        for loader in self._loaders if model and model.channel_order in _ORDERS else ():
            final = self._orders.final(loader)
            if model and final and _ORDERS[final[0]] != model.channel_order:
                what = f"the weights of {model.weights or 'the model'} were trained on {model.channel_order}"
                is_sure = model.has_those_weights and not model.is_wrapped
                doubt = "" if is_sure else " That is no fault if the model converts it, or is trained from scratch."
                yield self._mismatch(Evidence(loader, final[1]), final[0], what, "info" if doubt else "warning", doubt)

    def _mismatch(self, evidence: Evidence, is_bgr: bool, what: str, severity: str, doubt: str = "") -> Verdict:
        message = (
            f"{evidence.step.name} gives {_ORDERS[is_bgr]} pixels, but {what}. "
            f"Convert them to {_ORDERS[not is_bgr]} first.{doubt}"
        )
        return self.verdict(evidence, severity, message, judged=0)


def _subtracted(before: Order, after: Order) -> tuple[Order, np.ndarray | None]:
    """The number of each channel that a step takes to 0, and the order of the pixels that it does that to."""
    version, reverses = after.version, before.is_bgr != after.is_bgr
    pair = side_by_side(version) if version.is_float and version.parent is before.version else None
    line = pair and fit(pair[0][::-1] if reverses else pair[0], pair[1])
    if line:
        return after, -line.shift / line.slope
    # An image processor resizes too, so that only its settings tell.
    norm = None if version.step.is_statement or reverses else norm_of(version.step.op)
    return before, norm.mean if norm else None


def _published(means: np.ndarray | None) -> tuple[str, bool] | None:
    """Whose means these are, and whether they are in the order BGR."""
    for (name, rgb), is_bgr, top in product(_MEANS if means is not None and len(means) == 3 else (), (0, 1), (1, 255)):
        if np.abs(np.divide(means, top) - (rgb[::-1] if is_bgr else rgb)).max() < _ROUNDING:  # type: ignore[arg-type]
            return name, bool(is_bgr)
    return None
