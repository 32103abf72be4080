"""A run's vocabularies as JSON, with the texts of only those tokens that the file's values hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from datafetch.files.typed import rebuilt
from datafetch.interrupts import faults
from datafetch.records.vocabulary import Held, Vocabulary
from datafetch.values.arrays import is_array, numbers_of
from datafetch.values.codec import CodecError
from datafetch.values.walk import is_vector, leaves

# Texts are bytes, written as the characters up to U+00FF, so this one can stand between them.
_BETWEEN = "\u0100"
_FACTS = [field.name for field in dataclasses.fields(Vocabulary) if field.name not in ("texts", "speller")]


def tokens_in(value: Any) -> Iterator[int]:
    """The different whole numbers in those fields of a value that may be tokens."""
    for _, leaf in leaves(value):
        dtype, axes = str(getattr(leaf, "dtype", "")), getattr(leaf, "ndim", 0)
        if is_vector(leaf) or (is_array(leaf) and "int" in dtype and axes <= (2 if "uint8" in dtype else 3)):
            try:
                numbers = numbers_of(leaf)
            except faults():  # What cannot be read is not shown either.
                continue
            yield from np.unique(numbers).tolist() if numbers.dtype.kind in "iu" else ()


def vocabularies_node(held: Collection[Held], tokens: Collection[int]) -> list[dict[str, Any]]:
    """Each vocabulary stands once, with the loaders that have it."""
    different: list[Vocabulary] = []
    for _, vocabulary in held:
        different += [] if vocabulary in different else [vocabulary]
    nodes = []
    for vocabulary in different:
        texts: dict[int, bytes] = {}
        for one in (one for _, one in held if one == vocabulary):
            texts |= one.texts_of(token for token in (*one.starts, *one.ends, *tokens) if token not in texts)
        node = {name: getattr(vocabulary, name) for name in _FACTS}
        node["loaders"] = [loader for loader, one in held if one == vocabulary]
        node["ids"] = " ".join(map(str, texts))
        nodes.append(node | {"texts": _BETWEEN.join(text.decode("latin-1") for text in texts.values())})
    return nodes


def vocabularies_from(nodes: Any) -> tuple[Held, ...]:
    held: list[Held] = []
    for node in nodes:
        ids = list(map(int, node["ids"].split()))
        texts = [text.encode("latin-1") for text in node["texts"].split(_BETWEEN)] if ids else []
        if node["side"] not in (None, "source", "target") or len(ids) != len(texts):
            raise CodecError("a vocabulary is malformed")
        vocabulary = rebuilt(Vocabulary, {name: node[name] for name in _FACTS})
        vocabulary.texts = dict(zip(ids, texts, strict=True))
        held += [(loader and (str(loader[0]), loader[1]), vocabulary) for loader in node["loaders"]]
    return tuple(held)
