"""Which loaders are compared with each other."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import product

from datafetch.analysis.lineage.traces import LoaderKey

HELD_OUT = ("val", "test")


def train_and_held_out(
    loaders: Collection[LoaderKey], *, every_train: bool = False
) -> Iterator[tuple[LoaderKey, LoaderKey]]:
    """Pair each validation or test loader with the first training loader, or with every one."""
    train = [loader for loader in loaders if loader[0] == "train"]
    return product(train if every_train else train[:1], [loader for loader in loaders if loader[0] in HELD_OUT])
