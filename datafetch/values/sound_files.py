"""Read the rate and the start of a sound file, during a scan, to see what the pipeline made of it."""

from __future__ import annotations

import struct
import sys
from typing import BinaryIO, NamedTuple

import numpy as np

_SOUNDS = (".wav", ".wave", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au", ".sph")
_FLOAT, _EXTENSIBLE = 3, 0xFFFE


class Sound(NamedTuple):
    rate: int
    frames: int
    start: np.ndarray | None  # the first frames, as channels × frames on any scale


def is_sound(path: str) -> bool:
    return path.lower().endswith(_SOUNDS)


def read_sound(path: str, most_frames: int = 0) -> Sound | None:
    """WAV is read here, since `wave` refuses floats. Other formats need the pipeline to have imported soundfile."""
    try:
        with open(path, "rb") as file:
            if file.read(12)[8:] == b"WAVE":
                return _wav(file, most_frames)
        if (soundfile := sys.modules.get("soundfile")) is None:
            return None
        with soundfile.SoundFile(path) as sound:
            start = sound.read(most_frames, "float32", always_2d=True).T if most_frames else None
            return Sound(sound.samplerate, sound.frames, start)
    except (OSError, RuntimeError, ValueError, struct.error):
        return None  # The pipeline has met the same broken file, and load-failure says so.


def _wav(file: BinaryIO, most_frames: int) -> Sound | None:
    coding = channels = rate = frame_size = 0
    while True:
        name, size = struct.unpack("<4sI", file.read(8))
        if name == b"data":
            break
        body = file.read(size + size % 2)
        if name == b"fmt ":
            coding, channels, rate, _, frame_size = struct.unpack_from("<HHIIH", body)
            coding = struct.unpack_from("<H", body, 24)[0] if coding == _EXTENSIBLE else coding
    if not (channels and rate and frame_size >= channels):
        return None
    data, width = file.read(min(size, most_frames * frame_size)), frame_size // channels
    raw = np.frombuffer(data, np.uint8, len(data) // frame_size * frame_size).reshape(-1, width)
    # The two highest bytes of a whole number are exact enough to recognise it by.
    numbers = raw.view(f"<f{width}") if coding == _FLOAT else raw[:, -2:].copy().view("<i2") if width > 1 else raw
    return Sound(rate, size // frame_size, numbers.reshape(-1, channels).T if len(raw) else None)
