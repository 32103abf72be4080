"""Find random generators, and read and restore their states as bytes."""

from __future__ import annotations

import json
import random
from struct import Struct
from typing import Any

import numpy as np

from datafetch.values.native import innards, memory_of
from datafetch.values.reach import reachable

_WORDS = Struct("625I")  # of Python's generator
_as_json = json.JSONEncoder(default=np.ndarray.tolist, check_circular=False).encode


def global_generators() -> dict[str, Any]:
    import torch

    return {"torch": torch.default_generator, "numpy": np.random, "python": random}


def owned_generators(root: object) -> dict[str, Any]:
    """The generators that `root` can reach, by path, without the global ones."""
    import torch

    shared = (torch.default_generator, np.random.get_state.__self__, random.getstate.__self__)  # type: ignore[attr-defined]
    kinds = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
    return {
        f".{path}": obj
        for path, obj in reachable(root)
        if issubclass(type(obj), kinds)
        and not isinstance(obj, random.SystemRandom)
        and not any(obj is other for other in shared)
    }


def get_state(generator: Any) -> bytes:
    if generator is random or isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return _join([version, gauss], _WORDS.pack(*words))
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _numpy_bytes(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        return _numpy_bytes(dict(generator.bit_generator.state))
    state = generator.get_state()
    return bytes(memory_of(state) or state.numpy().tobytes())


def set_state(generator: Any, state: bytes) -> None:
    if generator is random or isinstance(generator, random.Random):
        (version, gauss), words = _split(state)
        generator.setstate((version, _WORDS.unpack(words), gauss))
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_numpy_state(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _numpy_state(state)
    else:
        import torch

        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def get_states(generators: dict[str, Any], prefix: str = "") -> dict[str, bytes]:
    return {prefix + name: get_state(generator) for name, generator in generators.items()}


class StateReader:
    """Reads the same generators again and again. Most stand still, which is quicker to see than to read."""

    def __init__(self, generators: dict[str, Any]) -> None:
        self._generators = generators
        self._seen: dict[str, tuple[object, bytes]] = {}

    def read(self) -> dict[str, bytes]:
        states = {}
        for name, generator in self._generators.items():
            mark, (was, state) = _mark(generator), self._seen.get(name, (None, b""))
            if mark is None or mark != was:
                state = get_state(generator)
                self._seen[name] = mark, state
            states[name] = state
        return states


def _mark(generator: Any) -> object:
    """Differs whenever the state does, or is `None`. The Mersenne Twisters hold their words in the object itself."""
    if generator is random:
        twister = random.getstate.__self__  # type: ignore[attr-defined]
        rest = twister.gauss_next
    elif generator is np.random:
        legacy = np.random.get_state.__self__  # type: ignore[attr-defined]
        twister, rest = legacy._bit_generator, innards(legacy)
    else:
        return None
    words = innards(twister) if type(twister) in (random.Random, np.random.MT19937) else None
    return (words, rest) if words and len(words) > 624 * 4 else None


def restore_states(generators: dict[str, Any], states: dict[str, bytes] | None, prefix: str = "") -> None:
    for name, generator in generators.items() if states else ():
        if states and prefix + name in states:
            set_state(generator, states[prefix + name])


def _join(head: object, body: bytes) -> bytes:
    return _as_json(head).encode() + b"\n" + body


def _split(state: bytes) -> tuple[Any, bytes]:
    head, _, body = state.partition(b"\n")
    return json.loads(head), body


def _numpy_bytes(state: dict[str, Any]) -> bytes:
    # The Mersenne Twister's 624 words would be slow and large as JSON.
    words = state["state"].pop("key").tobytes() if state["bit_generator"] == "MT19937" else b""
    return _join(state, words)


def _numpy_state(state: bytes) -> Any:
    head, words = _split(state)
    if words:
        head["state"]["key"] = np.frombuffer(words, np.uint32)
    return head
