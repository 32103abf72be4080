"""Find the tokenizers that a loader's collator and dataset hold, in attributes, closures or globals."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any
from weakref import WeakKeyDictionary

from datafetch.integrations.tokenizers.reading import (
    given_vocabularies,
    is_token_table,
    library_of,
    vocabulary_of,
)
from datafetch.interrupts import ignoring
from datafetch.records.run import Run
from datafetch.records.vocabulary import Vocabulary, special_name
from datafetch.values.fields.roles import has_word, words_of
from datafetch.values.fields.tokens import side_of
from datafetch.values.reach import Reach, attributes_of

# A tokenizer is held near the dataset or the collator, so the search ends early.
_MOST_OBJECTS, _MOST_VOCABULARIES = 1000, 4
_TABLE_WORDS = {"vocab", "vocabulary", "stoi", "itos"}
_UNIT_WORDS, _ID_WORDS = {"word", "token", "tok", "char", "w", "c"}, {"id", "idx", "index", "ix", "i", "int"}
# Special tokens stand among so many at the start or the end of a hand-written vocabulary.
_EDGE = 8
# Copying a large vocabulary takes some tenths of a second, which is spent once for each tokenizer.
_copied: WeakKeyDictionary[Any, tuple[object, Vocabulary]] = WeakKeyDictionary()


def find_vocabularies(collator: Any, dataset: Any) -> tuple[Vocabulary, ...]:
    """The different vocabularies that the two can reach. A library's tokenizer goes before any table of tokens."""
    tokenizers: dict[int, tuple[str, Any]] = {}
    tables: dict[str, tuple[str, Any]] = {}

    def take(path: str, obj: Any) -> bool:
        if library_of(obj):
            tokenizers.setdefault(id(obj), (path, obj))
        elif _is_vocabulary(path, obj):
            # A class often holds the same tokens both as a dict and as a list.
            tables.setdefault(f"{side_of(path)} {len(obj)}", (path, obj))
        return id(obj) in tokenizers

    for root in (collator, dataset):
        with ignoring(RuntimeError):  # Another thread may be changing a container.
            for _ in () if take("", root) else islice(Reach(root, stop=take, limit=_MOST_OBJECTS), 2 * _MOST_OBJECTS):
                pass
    found: list[Vocabulary] = []
    for path, obj in islice(tokenizers.values() or tables.values(), _MOST_VOCABULARIES):
        with ignoring():  # The tokens are then shown as numbers, and `tokenizer=` says why.
            vocabulary = dataclasses.replace(_read(obj), side=side_of(path))
            found += [] if vocabulary in found else [vocabulary]
    return tuple(found)


def only_tokenizer(candidates: Iterable[Any]) -> Any:
    """The tokenizer among some objects or in the processors among them. `None` if there is none, or several."""
    held = (one for candidate in candidates for one in (candidate, attributes_of(candidate).get("tokenizer")))
    found = {id(one): one for one in held if library_of(one)}
    return next(iter(found.values())) if len(found) == 1 else None


def note_tokenizer(run: Run, *holders: Any) -> None:
    """Keep the vocabulary that a trainer, a datamodule or a model has as an attribute, unless the user gave another."""
    if not any(loader is None for loader, _ in run.vocabularies):
        attributes = (item for holder in holders for item in list(attributes_of(holder).values()))
        run.add_vocabularies(given_vocabularies(only_tokenizer(attributes)))


def _read(tokenizer: Any) -> Vocabulary:
    if library_of(tokenizer) != "transformers":
        return vocabulary_of(tokenizer)
    state = len(tokenizer.added_tokens_decoder), tokenizer.pad_token_id, tokenizer.eos_token_id
    if tokenizer not in _copied or _copied[tokenizer][0] != state:
        _copied[tokenizer] = state, vocabulary_of(tokenizer)
    return _copied[tokenizer][1]


def _is_vocabulary(path: str, obj: Any) -> bool:
    """Whether a dict or list is a table of tokens: it holds special tokens, or is named as one, like `word2idx`."""
    base: Any = next((one for one in (dict, list) if issubclass(type(obj), one)), None)
    if base is None or base.__len__(obj) < _EDGE or type(next(base.__iter__(obj))) is not str:
        return False
    edges = chain(islice(base.__iter__(obj), _EDGE), islice(base.__reversed__(obj), _EDGE))
    has_special = any(type(token) is str and special_name(token) in ("pad", "unk", "eos", "/s") for token in edges)
    name = path.rpartition(".")[2]
    is_named = has_word(name, _TABLE_WORDS) or bool(_UNIT_WORDS & {*words_of(name)} and has_word(name, _ID_WORDS))
    # A list with a special token in it may as well be one tokenised sample.
    return (is_named or (has_special and base is dict)) and is_token_table(obj)
