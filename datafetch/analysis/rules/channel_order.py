"""BGR pixels meet statistics or weights for RGB, or the reverse.

Why it matters: OpenCV reads BGR, and most pretrained models expect RGB. Nothing raises, but the model sees red as blue,
and loses a few points of accuracy.

How it is detected: A scan compares the loaded pixels with their file, and any other capture goes by the reader that the
statement calls. The order is then followed through the pixels of each step, for the first 12 samples of each way of
reading. The finding is a step that subtracts the published means of ImageNet, CLIP or CIFAR in the other order, one
that makes grey with the weights for the other order, or a batch in another order than the weights of `model=` were
trained on.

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
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.images.channel_orders import AGREEING, FEWEST_AGREEING, ChannelOrders, Order
from datafetch.analysis.signals.images.relations import channel_axis, fit, norm_of, side_by_side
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
# The weights of red, green and blue in grey, by BT.601 and BT.709. Fitted to bytes, they are off by less than this.
_LUMAS, _LUMA_ROUNDING = ((0.299, 0.587, 0.114), (0.2126, 0.7152, 0.0722)), 0.02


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
            else:
                self._see_greying(sample, orders)

    def _see_greying(self, sample: SampleTrace, orders: list[Order]) -> None:
        """Judge the step that mixes the last colour pixels into one channel."""
        history = sample.picture.history() if sample.picture and orders else []
        grey = next((one for one in history if one.parent is orders[-1].version), None)
        if grey is not None and (is_for_bgr := _luma_order(orders[-1].version, grey)) is not None:
            self.evidence.judged(sample, grey.step)
            if is_for_bgr != orders[-1].is_bgr:
                self.evidence.hit(sample, grey.step, (orders[-1].is_bgr, None, orders[-1].since))

    def conclude(self) -> Iterator[Verdict]:
        enough = (one for one in self.evidence if one.hits >= FEWEST_AGREEING and self.evidence.share(one) >= AGREEING)
        for evidence in first_of_each_loader(enough):
            is_bgr, name, step = evidence.detail
            del self._loaders[evidence.loader]
            if name is None:
                message = (
                    f"{evidence.step.name} makes grey with the weights for {_ORDERS[not is_bgr]}, but {step.place} "
                    f"gives {_ORDERS[is_bgr]} pixels. Swap the weights of red and blue."
                )
                yield self.verdict(evidence, "warning", message, judged=0)
                continue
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


def _luma_order(colour: FieldVersion, grey: FieldVersion) -> bool | None:
    """Whether a step weighs the channels as BGR or as RGB, if it makes grey by a standard's weights."""
    axis = channel_axis(colour.shape)
    if axis is None or colour.numbers is None or grey.numbers is None or 3 * grey.field.size != colour.field.size:
        return None
    pixels, made = np.moveaxis(colour.numbers, axis, -1).reshape(-1, 3), grey.numbers.reshape(-1)
    step = len(made) // 4096 | 1
    pixels, made = (one[::step] - one[::step].mean(axis=0, dtype=np.float64) for one in (pixels, made))
    weights = np.linalg.lstsq(np.nan_to_num(pixels), np.nan_to_num(made), rcond=None)[0]
    for luma, is_bgr in product(_LUMAS, (False, True)):
        if np.abs(weights / weights.sum() - (luma[::-1] if is_bgr else luma)).max() < _LUMA_ROUNDING:
            return is_bgr
    return None
