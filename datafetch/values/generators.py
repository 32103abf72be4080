"""Find random generators, and read and restore their states as bytes."""

from __future__ import annotations

import json
import random
import sys
from struct import Struct
from typing import Any

import numpy as np

from datafetch.values.reach import Reach, Stop

_WORDS = Struct("625I")  # of Python's generator
_GENERATORS = (
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    np.random.BitGenerator,
    np.random.SeedSequence,
)
_as_json = json.JSONEncoder(default=np.ndarray.tolist, check_circular=False).encode


def global_generators() -> dict[str, Any]:
    import torch

    return {"torch": torch.default_generator, "numpy": np.random, "python": random}


def seed_all(seed: int) -> None:
    """Seed the global generators of torch, NumPy and Python. Those of devices stay as they are."""
    global_generators()["torch"].manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def device_generators(device: Any = None) -> dict[str, Any]:
    """The default generators of the accelerators in use, by the names under which a capture keeps their states.

    `device` is the one that holds the batch. Its generator is named by its type alone, such as "cuda", so that a
    replay on another device of that type finds it. The other devices' generators have their index, as in "cuda:1".
    """
    import torch

    found: dict[str, Any] = {}
    if torch.cuda.is_initialized():
        own = device.index if device is not None and device.type == "cuda" else None
        own = torch.cuda.current_device() if own is None else own
        found = {"cuda" if at == own else f"cuda:{at}": one for at, one in enumerate(torch.cuda.default_generators)}
    # Asking for its state would start MPS in a run that does not use it.
    if device is not None and device.type == "mps":
        found["mps"] = _MpsGenerator()
    return found


class _MpsGenerator:
    """The default generator of MPS, which torch offers only through two functions."""

    def get_state(self) -> Any:
        return sys.modules["torch"].mps.get_rng_state()

    def set_state(self, state: Any) -> None:
        sys.modules["torch"].mps.set_rng_state(state)


def owned_generators(root: object, *, path: str = "", stop: Stop | None = None) -> dict[str, Any]:
    """The generators that `root` can reach, by path, without the global ones.

    To search a large ConcatDataset part by part, `stop` at its list of parts and note the path that `stop` is given.
    `owned_generators(parts[3], path=f"{that_path}.3")` then names a part's generators as a search of the whole does,
    except that a generator which several parts share is named under each.
    """
    return {f".{found.path}": found.obj for found in Reach(root, path=path, stop=stop) if is_own_generator(found.obj)}


def is_own_generator(obj: object) -> bool:
    """Whether `obj` is a generator whose state can be read, other than a library's global one."""
    import torch

    kind = type(obj)
    if not issubclass(kind, (torch.Generator, *_GENERATORS)) or issubclass(kind, random.SystemRandom):
        return False
    shared = (torch.default_generator, np.random.get_state.__self__, random.getstate.__self__)  # type: ignore[attr-defined]
    return not any(obj is other for other in shared)


def get_state(generator: Any) -> bytes:
    if generator is random or isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return _join([version, gauss], _WORDS.pack(*words))
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _numpy_bytes(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        # `spawn()` draws nothing, but each call gives other children.
        spawned = getattr(generator.seed_seq, "n_children_spawned", 0)
        return _numpy_bytes({**generator.state, **({"spawned": spawned} if spawned else {})})
    if isinstance(generator, np.random.SeedSequence):
        return _join({"spawned": generator.n_children_spawned}, b"")
    return bytes(generator.get_state().numpy())


def set_state(generator: Any, state: bytes) -> None:
    if generator is random or isinstance(generator, random.Random):
        (version, gauss), words = _split(state)
        generator.setstate((version, _WORDS.unpack(words), gauss))
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_numpy_state(state))
    elif isinstance(generator, np.random.Generator):
        set_state(generator.bit_generator, state)
    elif isinstance(generator, np.random.BitGenerator):
        found = _numpy_state(state)
        _set_spawned(generator.seed_seq, found.pop("spawned", 0))
        generator.state = found
    elif isinstance(generator, np.random.SeedSequence):
        _set_spawned(generator, _split(state)[0]["spawned"])
    else:
        import torch

        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _set_spawned(sequence: Any, count: int) -> None:
    if isinstance(sequence, np.random.SeedSequence) and sequence.n_children_spawned != count:
        # The count is read-only, and others may hold this very sequence.
        state: dict[str, Any] = {**sequence.state, "n_children_spawned": count}
        np.random.SeedSequence.__init__(sequence, **state)


def get_states(generators: dict[str, Any], prefix: str = "") -> dict[str, bytes]:
    return {prefix + name: get_state(generator) for name, generator in generators.items()}


def restore_states(generators: dict[str, Any], states: dict[str, bytes] | None, prefix: str = "") -> None:
    """Give each generator the state that is kept under `prefix` and its name, if there is one."""
    if not states:
        return
    for name, generator in generators.items():
        state = states.get(prefix + name)
        if state is None and name == "cuda":
            # Format 1 names every device by its index, and does not say which one held the batch.
            state = states.get(f"{prefix}cuda:{generator.device.index}") or states.get(f"{prefix}cuda:0")
        if state is not None:
            set_state(generator, state)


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
