"""Every change that datafetch makes to the whole process: patched attributes, and hooks of Python and torch.

Any thread may patch and undo. Several patches of one attribute stack, and are undone in any order.
"""

from __future__ import annotations

import atexit
import faulthandler
import functools
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Any]
Undo = Callable[[], None]

_ABSENT: Any = object()


@dataclass(eq=False)
class _Patch:
    before: Any
    after: Any = None
    is_active: bool = True


# By the id of a class or module and the attribute's name, innermost first.
_patches: dict[tuple[int, str], list[_Patch]] = {}
_listeners: dict[str, tuple[Function, ...]] = {}
_lock = threading.RLock()


def replace(owner: Any, name: str, value: Any) -> Undo:
    """Set an attribute of a class or a module, and return the function that undoes this."""
    return _install(owner, name, lambda patch: value)


def wrap(owner: Any, name: str, around: Function) -> Undo:
    """Make a function of a class or a module call `around(function, *args, **kwargs)`, until this is undone."""

    def make(patch: _Patch) -> Any:
        plain = patch.before.__func__ if type(patch.before) is staticmethod else patch.before

        def patched(*args: Any, **kwargs: Any) -> Any:
            return around(plain, *args, **kwargs) if patch.is_active else plain(*args, **kwargs)

        return disguised(patched, plain) if plain is patch.before else staticmethod(disguised(patched, plain))

    return _install(owner, name, make)


def disguised(wrapper: Function, function: Function) -> Function:
    """The wrapper, with the function's name and signature."""
    wrapped: Any = functools.wraps(function)(wrapper)
    # getfullargspec does not follow __wrapped__, and Lightning picks the arguments to pass by it.
    wrapped.__signature__ = _signature_of(function)
    return wrapper


# A module's `__call__` is wrapped anew in each step.
_signature_of = functools.lru_cache(maxsize=16)(inspect.signature)


def _install(owner: Any, name: str, make: Callable[[_Patch], Any]) -> Undo:
    with _lock:
        patch = _Patch(vars(owner).get(name, _ABSENT))
        patch.after = make(patch)
        _patches.setdefault((id(owner), name), []).append(patch)
        setattr(owner, name, patch.after)
    return functools.partial(_undo, owner, name, patch)


def _undo(owner: Any, name: str, patch: _Patch) -> None:
    """A patch that another lies on top of, ours or the program's, only passes calls on until it is uncovered."""
    with _lock:
        patch.is_active = False
        stack = _patches.get((id(owner), name), [])
        while top := next((one for one in stack if one.after is vars(owner).get(name) and not one.is_active), None):
            stack.remove(top)
            if top.before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, top.before)
        if not stack:
            _patches.pop((id(owner), name), None)


def for_each_subclass(base: Any, patch_class: Callable[[type], None]) -> Undo:
    """Call `patch_class` with a class and each of its subclasses, and until this is undone with each new one."""
    waiting, seen = [base], set()
    while waiting:
        if (cls := waiting.pop()) not in seen:
            seen.add(cls)
            patch_class(cls)
            waiting += type.__subclasses__(cls)

    def make(patch: _Patch) -> Any:
        def on_subclass(cls: Any, /, **kwargs: Any) -> None:
            inherited = patch.before is _ABSENT
            (super(base, cls).__init_subclass__ if inherited else patch.before.__get__(None, cls))(**kwargs)
            if patch.is_active:
                patch_class(cls)

        return classmethod(on_subclass)

    return _install(base, "__init_subclass__", make)


def listen(event: str, listener: Function) -> None:
    """From now on, call `listener` with the arguments of each such audit event. Python cannot remove the hook."""
    with _lock:
        if not _listeners:
            sys.addaudithook(_on_audit_event)
        if listener not in _listeners.get(event, ()):
            _listeners[event] = (*_listeners.get(event, ()), listener)


def _on_audit_event(event: str, arguments: tuple[Any, ...], listeners: Any = _listeners) -> None:
    # A default, since events still come once the interpreter has cleared this module.
    if event in listeners:
        for listener in listeners[event]:
            listener(*arguments)


def before_optimizer_steps(hook: Function) -> Undo:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    return register_optimizer_step_pre_hook(hook).remove


def after_optimizer_steps(hook: Function) -> Undo:
    """Call `hook` after each step of any of torch's optimizers."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    return register_optimizer_step_post_hook(hook).remove


def dump_stack_on_crash(file: int, *, all_threads: bool) -> None:
    """Have a crash write its stack to a descriptor from now on, unless the program has arranged for that itself."""
    if not faulthandler.is_enabled():
        faulthandler.enable(file, all_threads=all_threads)


def dump_stacks_on_signal(number: int, file: int) -> bool:
    """Have a signal write all stacks to a descriptor from now on. `False` if the program handles that signal."""
    if not number or signal.getsignal(number) != signal.SIG_DFL:
        return False
    # Lightning resets all handlers after a fit. faulthandler would not notice, and so not install its own again.
    faulthandler.unregister(number)
    faulthandler.register(number, file, all_threads=True)
    return True


def at_exit(hook: Function) -> None:
    atexit.register(hook)


def after_fork(hook: Function) -> None:
    """From now on, call `hook` in each child that this process forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hook)


def _renew_lock() -> None:
    """The thread that held the lock does not exist in the child."""
    global _lock
    _lock = threading.RLock()


after_fork(_renew_lock)
