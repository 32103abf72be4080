"""Decide what is a credential, and hide it. Every text passes through here before it is recorded or printed.

A credential is known in one of three ways:

- By its name: it is held under `password`, `api_key` or `HF_TOKEN`.
- By its form: it is the password or signature of a URL, follows `Bearer`, or has the prefix of a well-known service.
- By its value: it was met before in one of those ways, and is then hidden wherever it turns up in this process.

A sample may be about anything, passwords included. In data, only known values and parts of URLs are hidden.
"""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any
from urllib.parse import quote

from datafetch.interrupts import ignoring
from datafetch.values.containers import mapping_items
from datafetch.values.reach import attributes_of

HIDDEN = "***"
# No credential is longer, not even a private key, so a longer text is searched only for what data may hold.
_LONGEST = 8192
# A name is judged by its last word, so `secret_size` and `token_file` are ordinary. These may follow that word.
_SUFFIXES = {"value", "str", "string", "text", "bytes", "b64", "base64", "hex", "header", "env", "json", "pem"}
_SECRET_WORD = re.compile(
    r".*(password|passwd|passphrase|apikey|secretkey|accesskey|authtoken|accesstoken|clientsecret)s?"
    r"|secrets?|credentials?|creds|authorization|auth|bearer|cookies?|pass|pwd|pw|sas|jwt"
)
# `key` and `token` are everyday words in a data pipeline. The word before them often settles what is meant.
_SECRET_KINDS = {
    *("api", "access", "secret", "private", "account", "auth", "oauth", "bearer", "refresh", "security", "sas", "hf"),
    *("hub", "github", "gitlab", "wandb", "openai", "aws", "ssh", "license", "licence", "subscription", "signing"),
    *("encryption", "decryption", "aes", "fernet"),
}
_ORDINARY_KINDS = {
    *("pad", "eos", "bos", "unk", "sep", "cls", "mask", "start", "end", "stop", "special", "image", "audio", "video"),
    *("low", "high", "band", "first", "second", "last", "next", "forward", "backward"),
}
# What is held under these looks random, and is public.
_PUBLIC_WORDS = {
    "id",
    "uid",
    "uuid",
    "hash",
    "md",
    "sha",
    "checksum",
    "digest",
    "commit",
    "revision",
    "version",
    "name",
}
_COMMAND_WORDS = {"cmd", "command", "header", "headers", "dsn", "conn", "connection"}

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ONE_WORD = re.compile(r"[\w+/=.:~-]+", re.ASCII)
_RANDOM = re.compile(r"(?<![a-z\d])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}|[a-f\d]{8}(-[a-f\d]{4}){3}-", re.IGNORECASE)
_ALPHABET = re.compile("abcdefghijklmnopqrstuvwxyz|0123456789abcdef", re.IGNORECASE)
_FILE = re.compile(r".*\.[A-Za-z][a-z\d]{1,10}|[~.]?(/[a-z\d_.-]+)+/?")
_PLACEHOLDER = re.compile(r"\$?\{.*|%[s(].*|\$[A-Z_]+|\*+|<.*>|None|null|True|False|true|false")
_CONNECTION_STRING = re.compile(r"\s*([A-Za-z][\w ]{0,30}=[^;\s]*+[;\s]*+){2,}+")
_URL = re.compile(r"://[^\s\"'<>`]+")
# A lone name before the host is a token, as in the URL of a git remote. In Azure's `abfs` it is the container.
_URL_PASSWORD = re.compile(r"://(?:[^/:]*:(?!\d+/)([^?#]+)|([\w-]{16,}))@")
_URL_PARAMETER = re.compile(r"[?&;#]([\w.-]{1,64})=([^&;#]*[^&;#.,:)\]])")
_FORMS = re.compile(
    r"\b(?:Bearer|Basic(?= \S*[\d=])|Token(?= \S*\d)) ([\w+/=.~-]{8,})"
    r"|(?:^|\s)(?:-u|--user) ['\"]?[^\s:]+:([^\s'\"]+)"
    r"|(?<![\w-])((?:hf_|gh[pousr]_)[A-Za-z\d]{20,}|(?:github_pat_|glpat-|xox[abprs]-|AIza|ya29\.)[\w.-]{20,}"
    r"|sk-(?=[\w-]*[A-Z\d])[\w-]{20,}|A[KS]IA[A-Z\d]{16}|eyJ[\w-]{8,}\.eyJ[\w.-]+)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----([^-]+)"
)
# `name = "x"`, `name: str = "x"`, `"name": "x"`, `getenv("NAME", "x")`, `name=("user", "x")`, `name=x` and `--name x`.
_ASSIGNED = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{1,64})(?=
        (?:["']?\]?[ ]*(?::[ ]*str[ ]*=|[=!]?=|:)|(?<=[A-Z])["'],|(?P<space>[ ]))[ ]*
        (?:(?:[\w.]*\([ ]*["'][^"']*["'],[ ]*)?[bfr]?(?P<quote>["'])(?P<quoted>.*?)(?:(?P=quote)|$)
        | (?P<bare>(?:(?:Bearer|Basic|Token)[ ])?[^\s"',;&()\[\]]+)))""",
    re.VERBOSE,
)
_LITERAL = re.compile(r"""(["'])(.*?)(?:(?<!\\)\1|$)|#(.*)""")
_MOST_KNOWN, _MOST_OPTIONS, _DEEPEST = 256, 128, 4

Span = tuple[int, int]

# The credentials that were met, oldest first. Threads share them, so they are replaced and never changed.
_known: tuple[str, ...] = ()
# The same as they may be spelt, without those that are common enough to stand in data by chance.
_distinctive: tuple[str, ...] = ()


class _Name(enum.Enum):
    """What a name says of the text that it holds."""

    SECRET = enum.auto()
    TOKEN = enum.auto()  # a credential or a piece of text
    KEY = enum.auto()  # a credential, a field's name or a sample's id
    COMMAND = enum.auto()  # no prose, and it may have a credential in it
    PUBLIC = enum.auto()
    NOTHING = enum.auto()


@lru_cache(maxsize=4096)
def _meaning(name: str) -> _Name:
    words = [word.lower() for word in _WORDS.findall(name)]
    while len(words) > 1 and (words[-1] in _SUFFIXES or words[-2:] == ["key", "id"]):
        words.pop()
    kind, last = ["", "", *words][-2:]
    if kind in _ORDINARY_KINDS or last in _PUBLIC_WORDS or name == "__key__":
        return _Name.PUBLIC
    if _SECRET_WORD.fullmatch(last) or (last in ("key", "token") and kind in _SECRET_KINDS):
        return _Name.SECRET
    if last in ("token", "pat", "signature", "sig", "hmac"):
        return _Name.TOKEN
    return _Name.KEY if last.endswith("key") else _Name.COMMAND if last in _COMMAND_WORDS else _Name.NOTHING


def _looks_random(text: str) -> bool:
    is_word = _ONE_WORD.fullmatch(text) and not _FILE.fullmatch(text)
    return bool(is_word and _RANDOM.search(text) and not _ALPHABET.search(text))


def _is_secret(meaning: _Name, text: str, *, is_setting: bool) -> bool:
    """Whether all of a text is a credential. A setting is no part of a sample, so less evidence will do for one."""
    if not text or len(text) > _LONGEST or meaning is _Name.PUBLIC or _PLACEHOLDER.fullmatch(text):
        return False
    if meaning is _Name.SECRET:
        return not (text[0] in "/~." and _FILE.fullmatch(text))
    if meaning is _Name.TOKEN and is_setting:
        return bool(_ONE_WORD.fullmatch(text)) and len(text) >= 8 and _is_distinctive(text)
    if meaning in (_Name.TOKEN, _Name.KEY):
        return _looks_random(text)
    return is_setting and "/" not in text and _looks_random(text)


def _is_distinctive(secret: str) -> bool:
    """Whether a credential is unlike a word or a number. `postgres` and `123456` are passwords, but data too."""
    return len(secret) >= (12 if secret.isalpha() or secret.isdigit() else 6)


def _remember(secrets: Iterable[str]) -> None:
    global _known, _distinctive
    if new := [one for one in dict.fromkeys(secrets) if len(one) >= 4 and one not in _known]:
        # The first are kept for good, as they are the run's settings. Later ones may be new for each sample.
        every = (*_known, *new)
        _known = every if len(every) <= _MOST_KNOWN else every[: _MOST_KNOWN // 2] + every[-_MOST_KNOWN // 2 :]
        spellings = {
            form for one in filter(_is_distinctive, _known) for form in (one, quote(one, "", errors="replace"))
        }
        _distinctive = tuple(sorted(spellings, key=len, reverse=True))


def _url_spans(text: str) -> Iterator[Span]:
    for url in _URL.finditer(text) if "://" in text else ():
        found = _URL_PASSWORD.match(text, *url.span())
        if found and found[1] and not _PLACEHOLDER.fullmatch(found[1]):
            yield found.span(1)
        elif found and found[2] and (_RANDOM.search(found[2]) or _FORMS.match(found[2])):
            yield found.span(2)
        for found in _URL_PARAMETER.finditer(text, *url.span()):
            meaning = _meaning(found[1])
            if meaning is not _Name.NOTHING and _is_secret(meaning, found[2].replace("%", ""), is_setting=True):
                yield found.span(2)


def _named_spans(text: str, *, is_code: bool) -> Iterator[Span]:
    """The values that are assigned to a secret name. In code, what has no quotes is an expression."""
    for found in _ASSIGNED.finditer(text):
        group = "bare" if found["quoted"] is None else "quoted"
        is_assigned = found["name"].startswith("--") if found["space"] else not (is_code and group == "bare")
        meaning = _meaning(found["name"])
        if (
            is_assigned
            and (meaning is not _Name.NOTHING or is_code)
            and _is_secret(meaning, found[group], is_setting=True)
        ):
            yield found.span(group)


def _spans(text: str) -> Iterator[Span]:
    """Where the credentials stand in a text that is no sample."""
    yield from _url_spans(text)
    yield from _named_spans(text, is_code=False)
    yield from (found.span(found.lastindex or 0) for found in _FORMS.finditer(text))


def _without(text: str, spans: Iterable[Span]) -> str:
    parts, done = list[str](), 0
    for start, end in sorted(spans):
        if start >= done:
            parts += text[done:start], HIDDEN
        done = max(done, end)
    return "".join(parts) + text[done:]


def _without_known(text: str) -> str:
    for secret in _distinctive:
        text = text.replace(secret, HIDDEN)
        # A preview may have been cut short within a credential before that was known.
        if text.endswith("...") and (at := text.rfind(secret[:6])) >= 0 and secret.startswith(text[at:-3]):
            text = text[:at] + HIDDEN
    return text


def data_without_secrets(text: str) -> str:
    """A sample's text or name, with only the known credentials and the secret parts of URLs hidden."""
    if "://" in text:
        # WebDataset names a shard by the command that fetches it.
        text = _without(text, _spans(text) if text.startswith("pipe:") else _url_spans(text))
    return _without_known(text)


def may_hold_secrets(data: bytes) -> bool:
    """Whether `data_without_secrets` might change any text that these bytes hold as UTF-8. It is far quicker."""
    return b"://" in data or any(secret[:6].encode(errors="replace") in data for secret in _distinctive)


def without_secrets(text: str) -> str:
    """A message or a setting, with all that may be a credential hidden."""
    remember_environment()
    text = _without_known(_without(text, _spans(text)))
    for secret in _known:
        if secret in text:
            text = re.sub(rf"(?<![\w.]){re.escape(secret)}(?!\w)", HIDDEN, text)
    return text


def arguments_without_secrets(words: Sequence[str]) -> list[str]:
    """A command line with its credentials hidden, as after `--api-key` or `db.password=`."""
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if (
            before.startswith("-")
            and "=" not in before
            and not word.startswith("--")
            and is_secret_setting(before, word)
        ):
            hidden.append(HIDDEN)
        else:
            hidden.append(name + equals + HIDDEN if is_secret_setting(name, value) else without_secrets(word))
    return hidden


def code_without_secrets(code: str) -> str:
    """A line of Python with the credentials in its literals and its comment hidden. They are known from then on."""
    spans = list(_named_spans(code, is_code=True))
    for literal in _LITERAL.finditer(code):
        start, end = literal.span(literal.lastindex or 0)
        spans += [(start + first, start + last) for first, last in _spans(code[start:end])]
        # What is assigned to a name has been judged by that name.
        is_nameless = not code[: literal.start()].rstrip("bfr ").endswith(("=", ":"))
        if is_nameless and _is_secret(_Name.NOTHING, code[start:end], is_setting=True):
            spans.append((start, end))
    _remember(code[start:end] for start, end in spans)
    return _without_known(_without(code, spans))


def is_secret_name(name: str) -> bool:
    """Whether a variable of this name may hold a credential."""
    return _meaning(name) in (_Name.SECRET, _Name.TOKEN, _Name.KEY)


def is_secret_setting(name: str, value: object) -> bool:
    """Whether an option, such as an attribute of an op, is a credential or a collection of them."""
    if isinstance(value, str):
        return _is_secret(_meaning(name), value, is_setting=True)
    return _meaning(name) is _Name.SECRET and type(value) in (dict, list, tuple, int) and bool(value)


def holds_secret(names: Iterable[object], value: str | bytes, *, is_setting: bool = False) -> bool:
    """Whether a text, reached by these names and keys, is a credential or has one in it. That is known from then on."""
    if len(value) > _LONGEST:
        return False
    meanings = [_Name.NOTHING, *(_meaning(name) for name in names if type(name) is str)]
    meaning = _Name.SECRET if _Name.SECRET in meanings else meanings[-1]
    text = (value if isinstance(value, str) else value.decode("latin-1")).strip()
    is_raw_key = meaning is _Name.KEY and len(value) in (16, 24, 32, 64) and not (text.isascii() and text.isprintable())
    if _is_secret(meaning, text, is_setting=is_setting) or (is_raw_key and isinstance(value, bytes)):
        # A variable named `key` is as likely to hold a sample's id, which must still name that sample.
        _remember([text] if is_setting or meaning is not _Name.KEY else [])
        return True
    is_prose = " " in text and meaning is not _Name.COMMAND and not text.startswith(("Bearer ", "Basic ", "-----"))
    # The signature of a URL is new for each sample, and is hidden in all data anyway.
    if (is_prose and not _CONNECTION_STRING.fullmatch(text)) or (
        _URL.search(text) and " " not in text and not is_setting
    ):
        return False
    found = [text[start:end] for start, end in (_spans(text) if len(text) > 8 else ())]
    # A lone `password=abc` may be a word of a sample, whose text must stay whole.
    is_sure = is_setting or meaning is _Name.COMMAND or " " in text or ";" in text
    _remember(one for one in found if is_sure or _looks_random(one))
    return bool(found) or (text in _known and meaning is not _Name.PUBLIC)


def remember_secrets(value: Any, names: tuple[object, ...] = ()) -> None:
    """Get to know the credentials in nested options, or in the attributes of a dataset or an op."""
    kind = type(value)
    if issubclass(kind, str | bytes):
        holds_secret(names, value, is_setting=any(map(is_secret_name, map(str, names))))
    elif len(names) < _DEEPEST and not issubclass(kind, type):
        if kind in (list, tuple):
            # Any other list may be the samples.
            items: Any = enumerate(value) if any(_meaning(str(one)) is _Name.SECRET for one in names) else ()
        elif issubclass(kind, Mapping):
            items = ()
            with ignoring():  # options may be computed as they are read
                if (found := mapping_items(value)) and found[0] <= _MOST_OPTIONS:
                    items = list(found[1])
        else:
            items = attributes_of(value).items()
        for name, item in islice(items, _MOST_OPTIONS):
            remember_secrets(item, (*names, name))


def remember_environment() -> None:
    """Get to know the credentials among the environment's variables."""
    _remember_variables(tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _remember_variables(variables: tuple[tuple[str, str], ...]) -> None:
    for name, value in variables:
        if name not in ("PWD", "OLDPWD"):
            holds_secret([name], value, is_setting=True)
