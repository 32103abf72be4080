"""The batch does not fit the model that was given as `model=`, or that a monitor has.

Why it matters: An id past the embedding raises, on a GPU as a device-side assert that names no sample. Pretrained
weights that get another tokenizer, scale or normalisation than they were trained with give worse results, silently.

How it is detected: Token ids are compared with the size of the embedding, their number with the learned positions, and
the tokenizer's size with that of a pretrained embedding. Images are compared with the size and the range of values that
the checkpoint's own preprocessing gives. Another size is `info`, unless the model takes only one, or the images are a
third of it or less. It is also `info` if the model is not seen to hold the checkpoint's weights, or if your own module
around it may convert its input. A transcript is compared with the positions of a speech model's decoder, or with the
frames that CTC has for its sound. Without a model, Whisper's tokenizer stands for 448 positions, and `input_values`
with a vocabulary of letters for wav2vec 2.0's frame of 320 samples.

When it can be wrong: The training step changes the batch before the model gets it.

Fix: Call `resize_token_embeddings` after adding tokens. Take the tokenizer, the size and the normalisation from the
checkpoint.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.checks.wording import field_name, shape_text, span
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.audio.transcripts import most_emitted, speech_of
from datafetch.analysis.signals.text.sequences import vocabulary_for
from datafetch.analysis.signals.text.token_history import step_of_ids
from datafetch.records.model import ModelFacts
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import Kind
from datafetch.values.fields.tokens import TokenFields, key_of

# Embeddings are padded to a round size, and tokenizers get a few more tokens, by less than this share.
_SPARE_ROWS = 0.04
# Noise and interpolation pass the expected range by less than this share of its width.
_OVERSHOOT = 0.25
# Pixels that stay within 0..1 or -1..1, and come this near to its ends, were scaled to it.
_NEAR, _ROUNDING = 0.2, 1e-3
# Random erasing fills some images with noise, so most must be out of range.
_MOST = 0.6
_FAR_SMALLER = 3


class ModelMismatch(Rule):
    code, topic = "model-mismatch", Topic.VALUES

    def begin(self) -> None:
        self._ranges: dict[LoaderKey, tuple[float, float]] = {}  # of all the pixels
        # How many images lie outside the range that the model expects, and how many inside it.
        self._beyond: dict[LoaderKey, Counter[bool]] = defaultdict(Counter)

    def see(self, batch: BatchTrace) -> None:
        self.ran, model = True, self.context.run.model
        for sequences in self.context.sequences_of(batch) if batch.split != "predict" else ():
            for speech in speech_of(sequences):
                needs, has, what = most_emitted(sequences, speech, model) or (0, 0, "")
                if needs > has:
                    text = (
                        f"gives {sequences.name} more tokens than the {what}, such as {needs:,} for {has:,}, in "
                        f"{SAMPLES}. The loss raises or is infinite. Check their pairing, or leave them out."
                    )
                    self.evidence.hit(speech.sample, step_of_ids(sequences, speech.row), ("warning", text), "speech")
        for end in batch.ends if model else ():
            assert model is not None
            self.evidence.judged(end)
            for fields in end.token_fields if model.vocabulary else ():
                self._judge_tokens(end, fields, model)
            is_for_images = model.mean or model.image_size
            if is_for_images and (image := end.picture) and end.reading.kinds.get(image.field.path) is Kind.IMAGE:
                self._judge_size(end, image, model)
                self._judge_range(end, image, model)

    def _judge_tokens(self, end: SampleTrace, fields: TokenFields, model: ModelFacts) -> None:
        ids, rows = end.final[fields.ids], model.vocabulary or 0
        is_sure = model.is_transformers and key_of(fields.ids) in ("input_ids", "decoder_input_ids", "labels")
        if fields.ids == fields.labels and not (is_sure and model.objective):
            return
        if not is_sure and ids is not end.model_input:
            return
        severity, name = "error" if is_sure else "warning", field_name(fields.ids, "the tokens")
        for sample, highest in _past_the_end(end, ids, model):
            first = [one for one in ids.lineage() if (one.field.max or 0) >= rows][-1]
            text = (
                f"gives {name} ids up to {highest:,} in {SAMPLES}, but the embedding of {model.name} has {rows:,} "
                "rows. Resize it after adding tokens, or use the model's own tokenizer."
            )
            self.evidence.hit(sample, first.step, (severity, text), "ids")
        if is_sure and model.positions and ids.shape[-1] > model.positions and fields.positions is None:
            text = (
                f"makes {name} {ids.shape[-1]:,} tokens long in {SAMPLES}, but {model.name} has {model.positions:,} "
                "positions. Cut or split the samples."
            )
            self.evidence.hit(end, ids.step, (severity, text), "length")
        vocabulary = vocabulary_for(fields.ids, self.context.run.vocabularies_of(end.batch.loader))
        is_another = model.weights and vocabulary.is_transformers and vocabulary.name != model.weights
        if is_sure and is_another and vocabulary.size and vocabulary.size < (1 - _SPARE_ROWS) * rows:
            text = (
                f"makes {name} with the tokenizer {vocabulary.name}, of {vocabulary.size:,} tokens, but "
                f"{model.weights} has {rows:,}. The ids mean other tokens to it. Load the model's own tokenizer."
            )
            self.evidence.hit(end, ids.step, ("warning", text), "tokenizer")

    def _judge_size(self, end: SampleTrace, image: FieldVersion, model: ModelFacts) -> None:
        shape, wanted = image.sample_shape, model.image_size
        if len(shape) != 3 or shape[0] > 4 or not wanted or shape[1:] == wanted:
            return
        is_far = model.has_those_weights and max(shape[1:]) * _FAR_SMALLER <= min(wanted)
        if model.is_size_fixed or model.has_those_weights:
            severity = "info" if model.may_convert or not (model.is_size_fixed or is_far) else "warning"
            how = "takes only" if model.is_size_fixed else "was trained on"
            text = (
                f"gives images of {shape_text(shape[1:])} in {SAMPLES}, but {model.weights or model.name} {how} "
                f"{shape_text(wanted)}. Resize them, unless the other size is meant."
            )
            first = [one for one in image.lineage() if sorted(one.sample_shape) == sorted(shape)][-1]
            self.evidence.hit(end, first.step, (severity, text), "size")

    def _judge_range(self, end: SampleTrace, image: FieldVersion, model: ModelFacts) -> None:
        low, high = image.field.min, image.field.max
        # Bytes cannot go into a convolution, so they are converted later.
        if low is None or high is None or not model.mean or not image.is_float:
            return
        known = self._ranges.get(end.batch.loader, (low, high))
        self._ranges[end.batch.loader] = min(low, known[0]), max(high, known[1])
        lowest, highest = _expected_range(model)
        margin = _OVERSHOOT * (highest - lowest)
        members = image.parent.members if image.parent else ()
        self.evidence.hit(end, (members[0] if members else image).step, None, "range")
        for field in [one.field for one in members] or [image.field] * len(end.samples):
            is_beyond = (field.min or 0) < lowest - margin or (field.max or 0) > highest + margin
            self._beyond[end.batch.loader][is_beyond] += 1

    def conclude(self) -> Iterator[Verdict]:
        said = set()
        for evidence in sorted(self.evidence, key=lambda one: -one.hits):
            found = evidence.detail or self._other_range(evidence)
            if found and (key := (evidence.loader, found[1].split()[-1])) not in said:
                said.add(key)
                yield self.verdict(evidence, found[0], f"{evidence.step.name} {found[1]}")

    def _other_range(self, evidence: Evidence) -> tuple[str, str] | None:
        model = self.context.run.model
        assert model is not None
        (low, high), (lowest, highest) = self._ranges[evidence.loader], _expected_range(model)
        beyond = self._beyond[evidence.loader]
        is_scaled_to = [
            (start, stop)
            for start, stop in ((0, 1), (-1, 1))
            if start - _ROUNDING <= low <= start + _NEAR and stop - _NEAR <= high <= stop + _ROUNDING
        ]
        is_narrower = any(start - lowest > 0.5 or highest - stop > 0.5 for start, stop in is_scaled_to)
        if not is_narrower and beyond[True] < _MOST * beyond.total():
            return None
        mean, std = (", ".join(f"{one:.3g}" for one in numbers) for numbers in (model.mean, model.std))
        text = (
            f"gives pixels of {span(low, high)}, but {model.weights} was trained on {span(lowest, highest)}: pixels of "
            f"0..1, normalised with the mean ({mean}) and the std ({std})."
        )
        if model.may_convert:
            return "info", f"{text} That is right only if {model.name} converts them itself."
        if not model.has_those_weights:
            return "info", f"{text} That matters only if the model starts from those weights."
        return "warning", f"{text} Use the same."


def _expected_range(model: ModelFacts) -> tuple[float, float]:
    pairs = list(zip(model.mean, model.std, strict=False))
    return min(-mean / std for mean, std in pairs), max((1 - mean) / std for mean, std in pairs)


def _past_the_end(end: SampleTrace, ids: FieldVersion, model: ModelFacts) -> Iterator[tuple[SampleTrace, int]]:
    """The samples with an id that the embedding lacks, or the whole batch if its rows are not known."""
    highest, rows = int(ids.field.max or 0), model.vocabulary or 0
    if highest < rows:
        return
    numbers, samples = ids.numbers, [sample for sample in end.samples if sample.output]
    if numbers is None or end.sample is not None or len(numbers) != len(samples):
        yield from [] if highest in model.placeholder_ids else [(end, highest)]
        return
    for sample, row in zip(samples, numbers, strict=True):
        if past := set(row[row >= rows].tolist()) - set(model.placeholder_ids):
            yield sample, max(past)
