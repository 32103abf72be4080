"""Wait until a script has imported torch before loading anything on our own account.

Scripts often set `OMP_NUM_THREADS` or the like in their first lines. torch and NumPy read those once, at the import.
"""

from __future__ import annotations

import builtins
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from datafetch import patches
from datafetch.values.packages import is_user_code


@contextmanager
def once_torch_is_imported(then: Callable[[], None]) -> Iterator[None]:
    """Call `then` as the first import ends after which torch is there, and no library is half imported.

    If there is none, call it as the block ends.
    """
    once, thread = threading.Lock(), threading.get_ident()

    def importing(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        module = plain(*args, **kwargs)
        # The script would run on unseen while another thread began to record.
        if threading.get_ident() == thread and "torch" in sys.modules and not _is_a_library_loading():
            stop_waiting()
        return module

    def stop_waiting() -> None:
        # The lock is never released, so this is done once.
        if once.acquire(blocking=False):
            for undo in undos:
                undo()
            from datafetch.values.generators import get_states, global_generators, restore_states

            # The script may have set its seeds already, and some libraries draw random numbers as they are imported.
            states = get_states(global_generators())
            then()
            restore_states(global_generators(), states)

    undos = patches.wrap(builtins, "__import__", importing), patches.wrap(importlib, "import_module", importing)
    try:
        yield
    finally:
        stop_waiting()


def _is_a_library_loading() -> bool:
    """Whether the import that has ended is part of a library's own, whose names are then not all there yet."""
    frame: Any = sys._getframe(2)
    if frame.f_back and frame.f_back.f_code.co_filename.startswith("<frozen"):
        return True
    while frame := frame.f_back:
        name = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and name != "__main__" and not is_user_code(name):
            return True
    return False
