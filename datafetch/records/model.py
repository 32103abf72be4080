"""What is known of the model that the data is for, as plain values."""

from __future__ import annotations

from typing import NamedTuple

from datafetch.pickling import stored


@stored
class ModelFacts(NamedTuple):
    """What a model expects of its batches. Whatever could not be told is None or empty."""

    name: str
    outputs: int | None = None  # the width of the last layer: the number of classes, or 1 for a score
    outputs_are_sure: bool = False  # if false, that layer is only the last one to be defined, and may not run last
    vocabulary: int | None = None  # the rows of the largest embedding
    placeholder_ids: tuple[int, ...] = ()  # ids that the model replaces before it embeds, such as an image's
    positions: int | None = None  # the longest sequence that learned position embeddings allow
    objective: str | None = None  # of a transformers language model: "causal", "masked" or "seq2seq"
    shifts_labels: bool | None = None  # whether its own loss scores each position against the next label
    decoder_start: int | None = None  # the id that a seq2seq model puts before its labels
    is_transformers: bool = False
    is_wrapped: bool = False  # whether the user's own module is around the library's model
    may_convert: bool = False  # whether that module's code looks as if it resizes or normalises its input
    has_own_loss: bool = False  # whether the user's code in the model computes a cross entropy itself
    weights: str | None = None  # the name of the checkpoint that the facts below come from
    has_those_weights: bool = False  # whether the model was seen to hold them, and is not trained from scratch
    image_size: tuple[int, ...] = ()  # height and width
    is_size_fixed: bool = False  # whether other sizes raise
    mean: tuple[float, ...] = ()  # with `std`, the normalisation of pixels that run from 0 to 1
    std: tuple[float, ...] = ()
    channel_order: str | None = None  # "RGB" or "BGR"
    sample_rate: int | None = None
    target_positions: int | None = None  # the longest transcript that a speech model's decoder can emit
    frame_stride: int | None = None  # how many samples of sound make one output of a CTC model
