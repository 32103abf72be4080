"""Set the length of a recording against what a speech model hears of it, and against its transcript."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from datafetch.analysis.lineage.traces import SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.analysis.signals.text.sequences import Sequences, Task, TokenRow
from datafetch.analysis.signals.text.token_history import sample_of
from datafetch.records.model import ModelFacts
from datafetch.values.fields.roles import Kind, has_word
from datafetch.values.fields.tokens import key_of

# Every Whisper has so many decoder positions, and wav2vec 2.0 and its kin make a frame of so many samples.
_WHISPER_POSITIONS, _USUAL_STRIDE = 448, 320
# A vocabulary of letters, as CTC has it, is smaller than this.
_MOST_LETTERS = 256
_SHORTEST_WAVE = 1000


class Speech(NamedTuple):
    """A transcript, with its sample and the sound that the model gets for it."""

    row: TokenRow
    sample: SampleTrace
    sound: FieldVersion  # of the batch, if there is one


def speech_of(sequences: Sequences) -> Iterator[Speech]:
    """Each row of labels that stands beside a waveform or its features."""
    trace = sequences.trace
    sound = trace.model_input
    if sequences.task is not Task.DECODER or sound is None or not sound.is_float:
        return
    kind, name = trace.reading.kinds[trace.reading.model_input or ()], key_of(trace.reading.model_input or ())
    if kind in (Kind.WAVEFORM, Kind.SPECTROGRAM) or (len(sound.sample_shape) == 2 and has_word(name, ("feature",))):
        yield from (Speech(row, sample_of(sequences, row.number), sound) for row in sequences.rows)


def most_emitted(sequences: Sequences, speech: Speech, model: ModelFacts | None) -> tuple[int, int, str] | None:
    """How many outputs a transcript needs, how many the model has for it, and what those are."""
    ids, vocabulary = speech.row.ids, sequences.vocabulary
    positions = model.target_positions if model else _WHISPER_POSITIONS if vocabulary.decoder_start else None
    if positions:
        return len(ids), positions, "positions of the decoder"
    is_like_wav2vec = key_of(speech.sound.field.path) == "input_values" and 0 < (vocabulary.size or 0) < _MOST_LETTERS
    stride = model.frame_stride if model else _USUAL_STRIDE if is_like_wav2vec else None
    if not stride or len(speech.sound.sample_shape) != 1:
        return None
    own = speech.sample.final.get(speech.sound.field.path, speech.sound)
    # CTC needs a blank between two equal tokens.
    return len(ids) + int((ids[1:] == ids[:-1]).sum()), own.shape[-1] // stride, "frames that CTC has for its sound"


def cut_of_sound(speech: Speech, longest: int | None) -> tuple[Maker, int] | None:
    """The step that keeps only the start of a recording, and how many samples it keeps.

    `longest` is what a feature extractor of the pipeline declares that it takes.
    """
    waves = [one for one in speech.sample.made if _is_a_wave(one)] if speech.sample.sample is not None else []
    for wave in waves:
        whole = wave.parent if wave.parent in waves else None
        if not whole or whole.field.size <= wave.field.size or whole.numbers is None or wave.numbers is None:
            continue
        if np.array_equal(whole.numbers.ravel()[: wave.field.size], wave.numbers.ravel()):
            return wave.step, wave.field.size
    features = speech.sound.numbers
    if not (longest and waves and waves[-1].field.size > longest) or features is None or _is_a_wave(speech.sound):
        return None
    own = features[speech.row.number] if speech.sound.is_batch else features
    # The padding after a recording that was resampled to fit gives equal frames.
    if own.ndim != 2 or np.array_equal(own[:, -3], own[:, -4]):
        return None
    made = [one for one in speech.sound.lineage() if one.sample_shape == speech.sound.sample_shape]
    return made[-1].step, longest


def _is_a_wave(version: FieldVersion) -> bool:
    shape = version.sample_shape
    is_sound = version.is_float or version.field.dtype == "int16"
    return is_sound and bool(shape) and max(shape) == math.prod(shape) >= _SHORTEST_WAVE
