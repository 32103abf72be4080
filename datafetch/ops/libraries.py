"""What we know of other libraries' ops, without importing any of them."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from datafetch.ops.marking import mark_of
from datafetch.ops.subclass import per_class
from datafetch.values.plain import plain
from datafetch.values.reach import attributes_of

# Where each library's containers keep their ops. Any other callable that its ops hold is a detail.
_CHILDREN = {
    "torch": (),
    "torchvision": ("transforms", "transform", "target_transform"),
    "torchaudio": (),
    "albumentations": ("transforms",),
    "monai": ("transforms",),
    "kornia": (),
    "transformers": (),
    "tokenizers": (),
    "datasets": ("_format_kwargs",),
    "webdataset": ("pipeline", "args", "kw"),
    "datafetch": ("transforms",),
}
# These only hand a value from op to op, so a record of their own would repeat the last op's.
_CHAINS = ("Compose", "Sequential", "ImageSequential", "AugmentationSequential", "StandardTransform")
_BOX = ("top", "left", "height", "width")
_V1_PARAMS = {
    "RandomCrop": _BOX,
    "RandomResizedCrop": _BOX,
    "RandomErasing": (*_BOX, "value"),
    "RandomRotation": ("angle",),
    "GaussianBlur": ("sigma",),
    "RandomAffine": ("angle", "translate", "scale", "shear"),
    "RandomPerspective": ("startpoints", "endpoints"),
    "ColorJitter": ("order", "brightness", "contrast", "saturation", "hue"),
    "AutoAugment": ("policy", "probabilities", "signs"),
}
_NOT_SETTINGS = {"training", "transforms", "params", "replay_mode", "applied_in_replay", "deterministic", "save_key"}
_NOT_PARAMS = {"shape", "forward_input_shape", "data_keys"}
_MOST_SETTINGS = 24


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


@per_class
def family_of(cls: type) -> str | None:
    """The library whose conventions a class follows, be it the library's own or a user's subclass."""
    known = ("albumentations", "monai", "kornia", "torchvision")
    return next((package for package in map(_package, cls.__mro__) if package in known), None)


def child_attributes(obj: object) -> tuple[str, ...] | None:
    """`None` for a user's class, which may keep ops anywhere."""
    return _CHILDREN.get(_package(type(obj)))


def is_chain(op: object) -> bool:
    return type(op).__name__ in _CHAINS and attributes_of(op).get("p", 1) == 1


def is_decoder(op: object) -> bool:
    """WebDataset's decoding is how its samples are loaded."""
    return type(op).__name__ == "Decoder" and _package(type(op)) == "webdataset"


def is_trusted_chain(op: object) -> bool:
    """A chain that runs no code between its ops, so that one's output is the next one's input."""
    return type(op).__name__ in ("Compose", "Sequential") and _package(type(op)) in ("torch", "torchvision")


def name_of(op: Any) -> str:
    if mark := mark_of(op):
        return mark.name
    if isinstance(op, functools.partial):
        return name_of(op.func)
    if inspect.isroutine(op) or isinstance(op, type) or type(op).__name__ == "ufunc":
        return str(getattr(op, "__name__", "function"))
    name, attributes = type(op).__name__, attributes_of(op)
    inner = attributes.get("lambd") or attributes.get("func") if name.startswith("Lambda") else None
    return f"{name}:{name_of(inner)}" if inner and name_of(inner) != "<lambda>" else name


def drawing_methods(cls: type) -> list[str]:
    """The methods through which torchvision's ops draw their parameters."""
    if family_of(cls) != "torchvision":
        return []
    return [name for name in ("make_params", "_get_params", "get_params") if hasattr(cls, name)]


@per_class
def _arguments(cls: type) -> frozenset[str]:
    codes = (
        getattr(inspect.unwrap(vars(base)["__init__"]), "__code__", None)
        for base in cls.__mro__
        if "__init__" in vars(base)
    )
    names = {name for code in codes if code for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    signature = getattr(vars(cls).get("__init__"), "__signature__", None)
    return frozenset(names | set(signature.parameters if signature else ()))


def raw_settings(op: Any) -> dict[str, Any]:
    if isinstance(op, functools.partial):
        return {**{f"argument{at}": value for at, value in enumerate(op.args)}, **op.keywords}
    if inspect.isroutine(op) or isinstance(op, type):
        return {}
    attributes, family = attributes_of(op), family_of(type(op))
    found = {**attributes.get("_buffers", {}), **attributes}
    if family == "kornia":
        found = {
            **attributes_of(attributes.get("_modules", {}).get("_param_generator")),
            **found,
            **found.get("flags", {}),
        }
        found.pop("flags", None)
    elif family in ("monai", "albumentations"):
        # Their ops also keep what they last drew as attributes; settings are what a constructor took.
        helpers = _helpers(op) if family == "monai" else []
        found = {
            key: value
            for holder in (*helpers, op)
            for key, value in attributes_of(holder).items()
            if key in _arguments(type(holder))
        }
    return {
        key: value
        for key, value in found.items()
        if not key.startswith("_") and key not in _NOT_SETTINGS and not callable(value)
    }


def settings_holders(op: Any) -> list[dict[str, Any]] | None:
    """The dicts from which alone `raw_settings` takes an op's settings, where it is that simple."""
    if isinstance(op, functools.partial) or family_of(type(op)) not in (None, "torchvision"):
        return None
    return [attributes_of(op), attributes_of(op).get("_buffers", {})]


def settings_of(raw: dict[str, Any]) -> dict[str, Any]:
    return {key: plain(value) for key, value in list(raw.items())[:_MOST_SETTINGS]}


def _helpers(op: object) -> list[Any]:
    """MONAI's dictionary ops do their work, and their drawing, through an array op."""
    return [item for item in attributes_of(op).values() if callable(item) and family_of(type(item)) == "monai"]


def params_of(
    op: Any, family: str | None, drawn: Any, handed_on: bool, ran_inside: bool | None
) -> dict[str, Any] | None:
    """What the op drew in the call that just ended, with `fired` where it may do nothing.

    `ran_inside` says whether any of a container's ops ran, and is `None` for an op that is no container.
    """
    attributes = attributes_of(op)
    chance = attributes.get("p", attributes.get("prob"))
    by_chance = chance is not None and isinstance(chance, (int, float)) and 0 <= chance <= 1
    params: dict[str, Any] = {}
    if ran_inside is not None:
        params = {"fired": ran_inside} if by_chance else {}
    elif family == "torchvision":
        params = {"fired": drawn is not None or not handed_on} if by_chance else {}
        if drawn is not None:
            params |= drawn if isinstance(drawn, dict) else _named(op, drawn)
    elif family == "albumentations":
        params = {"fired": bool(attributes.get("params")), **attributes.get("params", {})}
    elif family == "kornia":
        params = dict(attributes.get("_params") or {})
        if "batch_prob" in params:
            params = {"fired": bool((params["batch_prob"] > 0.5).any()), **params}
    elif family == "monai" and hasattr(op, "randomize"):
        params = _monai(op)
    return (params and {key: plain(value) for key, value in params.items() if key not in _NOT_PARAMS}) or None


def _named(op: object, drawn: Any) -> dict[str, Any]:
    for cls in type(op).__mro__:
        if names := _V1_PARAMS.get(cls.__name__):
            return {names[0]: drawn} if len(names) == 1 else dict(zip(names, drawn, strict=False))
    return {"drawn": drawn}


def _monai(op: object) -> dict[str, Any]:
    params: dict[str, Any] = {"fired": bool(attributes_of(op).get("_do_transform", True))}
    if not params["fired"]:
        return params
    for holder in (op, *_helpers(op)):
        randomize = getattr(getattr(type(holder), "randomize", None), "__code__", None)
        written = set(randomize.co_names if randomize else ()) - _arguments(type(holder)) - {"R", "_do_transform"}
        state = attributes_of(holder)
        params |= {name.lstrip("_"): state[name] for name in sorted(written & set(state)) if not callable(state[name])}
    return params


def is_users(cls: type) -> bool:
    return _package(cls) not in (*_CHILDREN, "lightning", "pytorch_lightning", "lightning_fabric", "typing", "abc")


def looks_like_op(obj: object) -> bool:
    """Stricter than for what a pipeline holds itself: code names many callable globals that are no ops."""
    cls = type(obj)
    if family_of(cls) or cls.__module__.startswith("torch.nn.") or _package(cls) in ("torchaudio", "datafetch"):
        return True
    origin = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    installed = "site-packages" in origin or _package(cls) in sys.stdlib_module_names
    return not installed
