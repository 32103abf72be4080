"""Make subclasses that pass for their base, without the base noticing."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar, cast

from datafetch.pickling import stored

T = TypeVar("T")

_ORIGINALS: dict[int, object] = {}


def per_class(function: Callable[[Any], T]) -> Callable[[type], T]:
    """Cache a function of a class, within a bound, since classes may be made without end."""
    return cast(Callable[[type], T], lru_cache(maxsize=1024)(function))


class _Unannounced:
    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Do nothing, which keeps the new class out of any registry that its base fills through this hook."""


def lookalike(
    base: type,
    namespace: dict[str, Any],
    *,
    before: tuple[type, ...] = (),
    after: tuple[type, ...] = (),
    alias: bool = False,
) -> type:
    """Make a subclass with its base's name, module and memory layout.

    `before` and `after` are further bases. An `alias` also compares equal to its base, and passes assignments to
    class attributes on to it.
    """
    names: dict[str, Any] = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    names["_datafetch_base"] = base
    meta = _alias_type(base) if alias else type(base)
    # A metaclass's own __new__ may register the class by name, as albumentations' does.
    create: Any = ABCMeta.__new__ if issubclass(meta, ABCMeta) else type.__new__
    bases = (*after,) if after and issubclass(after[0], base) else (base, *after)
    # The hook is looked up past the new class, so only a base can silence it; one is added only where needed.
    announced = any("__init_subclass__" in vars(one) for one in base.__mro__ if one not in (object, Generic))
    bases = (*before, _Unannounced, *bases) if announced and not after else (*before, *bases)
    return cast(type, create(meta, base.__name__, bases, {**names, "__slots__": (), **namespace}))


def base_of(cls: type) -> type:
    """The class that a `lookalike` passes for, or `cls` itself if it is none."""
    return cast(type, vars(cls).get("_datafetch_base", cls))


def _alias_type(base: type) -> type:
    """The metaclass of an alias, for code that looks an op up by `type(op)` or keeps state on `type(self)`."""

    def __setattr__(cls: type, name: str, value: Any) -> None:
        if name in ("_abc_impl", "__abstractmethods__"):
            type.__setattr__(cls, name, value)
        else:
            setattr(base, name, value)

    namespace = {
        "__setattr__": __setattr__,
        "__eq__": lambda cls, other: other is cls or other is base,
        "__hash__": lambda cls: hash(base),
        "__instancecheck__": lambda cls, instance: isinstance(instance, base),
    }
    return type(type(base).__name__, (type(base),), namespace)


def twin_of(original: Any, cls: type) -> Any:
    """Make an object of class `cls` that shares the original's `__dict__`."""
    twin: Any = object.__new__(cls)
    shared = vars(original)
    # Python 3.13 keeps a dict's values inside its first owner, and its early releases clear them when they collect that
    # owner (see python/cpython#130327). Taking the dict from the original for a moment makes it hold its own values.
    object.__setattr__(original, "__dict__", dict(shared))
    object.__setattr__(original, "__dict__", shared)
    object.__setattr__(twin, "__dict__", shared)
    if hasattr(cls, "__del__"):
        _ORIGINALS[id(twin)] = original
    return twin


def twin_namespace(base: Any) -> dict[str, Any]:
    """The methods that a twin's class needs, so that `__del__` runs once, on the original, after the twin is gone."""
    if not hasattr(base, "__del__"):
        return {}

    def __del__(self: object, originals: dict[int, object] = _ORIGINALS) -> None:
        if originals.pop(id(self), None) is None:
            base.__del__(self)

    return {"__del__": __del__}


def reduced_as(reduction: Any, cls: type, rebuild: Callable[..., Any], *args: Any) -> Any:
    """Rewrite a `__reduce_ex__` result so that `rebuild(*args)` stands for `cls`, which pickle cannot name."""
    if isinstance(reduction, str):
        return reduction
    make, arguments, *rest = reduction
    if make is cls:
        return (_build, (None, rebuild, args, arguments), *rest)
    if arguments and arguments[0] is cls:
        return (_build, (make, rebuild, args, arguments[1:]), *rest)
    return reduction


def with_base(cls: Any, other: type, rebuild: Callable[[type], type]) -> type:
    """A `lookalike` of `cls` that derives from `other` too. A pickle makes it again by calling `rebuild(cls)`."""

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return reduced_as(super(both, self).__reduce_ex__(protocol), both, rebuild, cls)

    both: Any = lookalike(cls, {"__reduce_ex__": __reduce_ex__}, after=(other,))
    return cast(type, both)


@stored
def _build(make: Any, rebuild: Callable[..., Any], args: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    cls = rebuild(*args)
    return cls(*arguments) if make is None else make(cls, *arguments)


@stored
def same(value: T) -> T:
    """The identity function, under a name that pickle can write."""
    return value
