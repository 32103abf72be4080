"""What a scan on several ranks needs to know of Lightning Fabric's insides."""

from __future__ import annotations

from typing import Any, get_args


def known_precisions() -> list[str]:
    from lightning.fabric.plugins.precision import precision

    return list(dict.fromkeys(str(one) for kind in get_args(precision._PRECISION_INPUT) for one in get_args(kind)))


def starts_children(fabric: Any) -> bool:
    """Whether the ranks are children of this process, and not copies of the whole program."""
    return type(fabric.strategy.launcher).__name__ == "_MultiProcessingLauncher"


def callbacks_of(fabric: Any) -> list[Any]:
    return [] if fabric is None else list(fabric._callbacks)
