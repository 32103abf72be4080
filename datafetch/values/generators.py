"""Find random generators, and read and restore their states as bytes."""

from __future__ import annotations

import json
import random
from struct import Struct
from typing import Any

import numpy as np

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
    return bytes(generator.get_state().numpy())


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
    """Reads the same generators repeatedly. An unchanged state is given as the same object, so it is stored once."""

    def __init__(self, generators: dict[str, Any]) -> None:
        self._generators = generators
        self._latest: dict[str, bytes] = {}

    def read(self) -> dict[str, bytes]:
        for name, state in get_states(self._generators).items():
            if state != self._latest.get(name):
                self._latest[name] = state
        return dict(self._latest)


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
