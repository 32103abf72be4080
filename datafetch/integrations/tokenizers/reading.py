"""Read the vocabulary of a tokenizer of transformers, tokenizers, tiktoken or SentencePiece, or a hand-written one."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from datafetch.integrations.tokenizers.spelling import Decoding, TokenTable
from datafetch.records.vocabulary import ENDS, STARTS, Held, Vocabulary, special_name
from datafetch.values.packages import package_of
from datafetch.values.reach import attributes_of


def library_of(obj: object) -> str | None:
    """The package whose tokenizer an object is, if it is one. It runs no code of the object."""
    wanted = {
        "transformers": "PreTrainedTokenizerBase",
        "tokenizers": "Tokenizer",
        "tiktoken": "Encoding",
        "sentencepiece": "SentencePieceProcessor",
    }
    classes = ((package_of(one), one.__name__) for one in type(obj).__mro__ if one.__name__ in wanted.values())
    return next((package for package, name in classes if wanted.get(package) == name), None)


def given_vocabularies(tokenizer: Any) -> tuple[Held, ...]:
    """A user's `tokenizer=`, in the form in which a run keeps it."""
    return () if tokenizer is None else ((None, _given(tokenizer)),)


def _given(tokenizer: Any) -> Vocabulary:
    inner = attributes_of(tokenizer).get("tokenizer")
    tokenizer = inner if library_of(inner) and not library_of(tokenizer) else tokenizer
    if library_of(tokenizer) or is_token_table(tokenizer):
        return vocabulary_of(tokenizer)
    if isinstance(tokenizer, bytes | type) or not callable(getattr(tokenizer, "decode", None)):
        raise TypeError(
            f"tokenizer= needs a decode(ids) method, which a {type(tokenizer).__name__} does not have. Pass a "
            "tokenizer or processor, a dict from tokens to ids, or a list of the tokens."
        )
    start, end, pad = (getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "pad"))
    facts = _whole(start), _whole(end), _whole(start, end, pad), next(iter(_whole(pad)), None)
    return Vocabulary(type(tokenizer).__name__, None, *facts, speller=Decoding(tokenizer))


def is_token_table(obj: Any) -> bool:
    """Whether it lists tokens, or maps each to an id of its own with few gaps."""
    if isinstance(obj, list | tuple):
        return bool(obj) and all(isinstance(token, str) for token in obj)
    if not isinstance(obj, dict) or not obj:
        return False
    if not all(isinstance(token, str) and type(number) is int and number >= 0 for token, number in dict.items(obj)):
        return False
    ids = set(dict.values(obj))
    return len(ids) >= 0.9 * len(obj) and max(ids) < 2 * len(obj) + 8


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """The vocabulary of something for which `library_of` or `is_token_table` holds."""
    library, name = library_of(tokenizer), type(tokenizer).__name__
    if library == "transformers":
        return _of_transformers(tokenizer)
    if library == "tokenizers":
        added = [token for token, one in tokenizer.get_added_tokens_decoder().items() if one.special]
        return _of_table(name, _inverse(tokenizer.get_vocab()), added or None)
    if library == "sentencepiece":
        return _of_table(name, dict(enumerate(tokenizer.id_to_piece(list(range(tokenizer.get_piece_size()))))))
    if library == "tiktoken":
        special = {tokenizer.encode_single_token(text): text for text in tokenizer.special_tokens_set}
        vocabulary = _of_table(tokenizer.name, special, special)
        vocabulary.size, vocabulary.speller = tokenizer.n_vocab, Decoding(tokenizer)
        return vocabulary
    return _of_table(name, _inverse(tokenizer) if isinstance(tokenizer, dict) else dict(enumerate(tokenizer)))


def _of_transformers(tokenizer: Any) -> Vocabulary:
    added = tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *(token for token, one in added.items() if one.special)}
    tokens = _inverse(tokenizer.get_vocab())
    found = _of_table(str(tokenizer.name_or_path) or type(tokenizer).__name__, tokens, special, added)
    found.starts = _whole(tokenizer.bos_token_id, tokenizer.cls_token_id, *found.starts)
    found.ends = _whole(tokenizer.eos_token_id, tokenizer.sep_token_id, *found.ends)
    found.pad, found.mask, found.is_transformers = tokenizer.pad_token_id, tokenizer.mask_token_id, True
    return found


def _of_table(
    name: str, tokens: Mapping[int, str], special: Collection[int] | None = None, added: Collection[int] = ()
) -> Vocabulary:
    """The special tokens are told apart by their texts. Without `special`, they are also found by those."""
    candidates = tokens if special is None else sorted(one for one in {*special, *added} if one in tokens)
    names = {token: found for token in candidates if (found := special_name(tokens[token]))}
    starts, ends = (tuple(one for one in names if pattern.fullmatch(names[one])) for pattern in (STARTS, ENDS))
    pad, mask, decoder_start = map(_inverse(names).get, ("pad", "mask", "startoftranscript"))
    all_special = tuple(sorted({*(names if special is None else _whole(*special)), *starts, *ends}))
    speller, size = TokenTable(tokens, {*all_special, *added}), max(tokens, default=-1) + 1
    facts = size, starts, ends, all_special, pad, mask, decoder_start
    return Vocabulary(name, *facts, fingerprint=speller.fingerprint, speller=speller)


def _inverse(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    return {value: key for key, value in mapping.items()}


def _whole(*ids: object) -> tuple[int, ...]:
    return tuple(dict.fromkeys(one for one in ids if type(one) is int))
