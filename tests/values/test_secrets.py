"""What counts as a credential, and that none is left in a capture."""

import base64
import contextlib
import functools
import os
import pickle
import sqlite3
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import datafetch
from datafetch.values import secrets
from datafetch.values.pickles import pickle_without_secrets
from tests.support import Items, printed

KEY = "q7Zr41madeUp90Lx2"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", ())
    monkeypatch.setattr(secrets, "_distinctive", ())
    secrets._remember_variables.cache_clear()


@pytest.mark.parametrize(
    "text",
    [
        "https://me:{}@store.example/a.jpg",
        "postgresql+psycopg://me:p@ss/{}@db:5432/rows",
        "https://{}@git.example/repo.git",
        "https://store.example/a.jpg?X-Amz-Date=1&X-Amz-Signature={}&v=2",
        "https://store.example/a.jpg?sv=2020&sig={}%3D",
        "403 for url: https://store.example/a.jpg?access_token={}.",
        "https://maps.example/tile?x=1&key={}",
        "Server=db;Uid=me;Pwd={};",
        "host=db user=me password={}",
        "AccountName=a;AccountKey={}==;",
        "{{'Authorization': 'Bearer {}'}}",
        "curl -H 'X-Api-Key: {}' -u me:{} https://store.example",
        "fetch --token {} --out a.jpg",
        "No access with hf_{}abcdef",
    ],
)
def test_a_message_loses_its_credential(text):
    hidden = secrets.without_secrets(text.format(KEY, KEY))
    assert KEY not in hidden
    assert "***" in hidden


@pytest.mark.parametrize(
    "text",
    [
        "https://store.example:8443/a@2x.jpg?id=1A2b3C4d5E6f7G8h9I0j&size=large",
        "https://store.example/get?key=train/0001.jpg",
        "abfs://images@account.example/a.jpg",
        "KeyError: 'token'",
        "pad_token='<pad>', key=image, max_tokens=512",
        "No such file: '/data/5f3a9c0e1b2d4f6a8c7e/0001.jpg'",
        "Basic augmentation failed",
    ],
)
def test_an_ordinary_message_stays_whole(text):
    assert secrets.without_secrets(text) == text


@pytest.mark.parametrize(
    ("code", "hidden"),
    [
        ('password = "swordfish"', 'password = "***"'),
        ('token: str = "abc123xyz"', 'token: str = "***"'),
        ("get(url, headers={'X-Api-Key': 'opensesame'})", "get(url, headers={'X-Api-Key': '***'})"),
        ('get(url, auth=("me", "opensesame"))', 'get(url, auth=("me", "***"))'),
        ('x = os.getenv("HF_TOKEN", "fallback")', 'x = os.getenv("HF_TOKEN", "***")'),
        ('os.environ["DB_PASSWORD"] = "opensesame"', 'os.environ["DB_PASSWORD"] = "***"'),
        (f'login("{KEY}")', 'login("***")'),
        ('db = connect("mysql://me:opensesame@db/rows")', 'db = connect("mysql://me:***@db/rows")'),
        ("x = 1  # password: opensesame", "x = 1  # password: ***"),
        ('x = load(sample, key="image", pad_token="[PAD]", password=self.password)', None),
        ('url = f"https://{user}:{password}@db/rows?token={token}"', None),
        ('x = load(revision="5f3a9c0e1b2d4f6a8c7e5f3a9c0e1b2d4f6a8c7e")', None),
        ('letters = "abcdefghijklmnopqrstuvwxyz0123456789"', None),
        ('for name in ("password", "label"):', None),
    ],
)
def test_a_line_of_code_loses_only_its_credentials(code, hidden):
    assert secrets.code_without_secrets(code) == (hidden or code)


@given(
    st.text(st.sampled_from("ab1=:/@?&\"' -_#%{}(),;\n"), max_size=60), st.sampled_from(["", "password", "https://"])
)
def test_any_text_can_be_searched_and_one_without_a_sign_stays(text, start):
    for hide in (secrets.without_secrets, secrets.data_without_secrets):
        assert "***" in (hidden := hide(start + text)) or hidden == start + text


@given(st.recursive(st.text() | st.binary() | st.integers(), lambda inner: st.lists(inner) | st.tuples(inner, inner)))
def test_a_pickle_changes_only_in_its_credentials(value):
    url = f"https://me:{KEY}@store.example/{'a' * 300}"
    hidden = pickle.loads(pickle_without_secrets(pickle.dumps([value, url, {url: url.encode()}, value], protocol=5)))
    shown = url.replace(KEY, "***")
    assert hidden == [value, shown, {shown: shown.encode()}, value]


def everything_in(capture, folder):
    """All that a capture shows or saves, and its pickle, as a checkpoint would hold it."""
    capture.save(folder / "capture.db")
    found = [pickle.dumps(capture._selection.store.logs), printed(capture._table(True), 300), printed(capture.check())]
    found += [repr([record.value, record.to_dict()]) for record in (*capture.records, *capture.lines)]
    with contextlib.closing(sqlite3.connect(folder / "capture.db")) as database:
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            for cell in (cell for row in database.execute(f"SELECT * FROM {table}") for cell in row):
                found.append(cell)
                with contextlib.suppress(zlib.error, TypeError):
                    found.append(zlib.decompress(cell))
    return repr(found)


def fetch(*args, **kwargs):
    return np.ones((3, 4, 4), "float32")


def get_token():
    return KEY[::-1][::-1]


def from_the_environment(index):
    found = os.environ["STORE_ACCESS"]
    command = f"fetch {found} {index}"
    return fetch(command)


def from_a_file(index):
    with open(os.environ["TOKEN_FILE"]) as file:
        line = "x" * 70 + file.read()
    token = line[70:].strip()
    return fetch(token.encode())


def from_a_helper(index):
    return fetch(f"{get_token()}/{index}")


def from_nested_options(index):
    options = {"db": {"user": "me", "password": KEY[:7].lower().replace("7", "a").replace("41", "bc")}}
    return fetch(options)


def in_a_header(index):
    headers = {"Authorization": "Basic " + base64.b64encode(KEY.encode()).decode()}
    return fetch(headers)


def in_an_error(index):
    password = KEY[::-1][::-1]
    raise PermissionError(f"{password} was refused")


def in_a_literal(index):
    return fetch(index, "q7Zr41madeUp90Lx2")


def in_the_sample(index):
    urls = np.array([f"https://store.example/{index}.jpg?sig={KEY[::-1][::-1]}"])
    return {"image": fetch(), "url": urls[0], "mirrors": urls}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("load", "secret"),
    [
        *((one, KEY[:8]) for one in (from_the_environment, from_a_file, from_a_helper, in_an_error, in_a_literal)),
        (in_the_sample, KEY),
        (from_nested_options, "qazrbcm"),
        (in_a_header, base64.b64encode(KEY.encode()).decode()[:12]),
    ],
    ids=lambda one: getattr(one, "__name__", ""),
)
def test_a_credential_in_a_traced_function_is_not_recorded(load, secret, workers, tmp_path, monkeypatch):
    if load is from_the_environment:
        monkeypatch.setenv("STORE_ACCESS", KEY)
    (tmp_path / "token").write_text(KEY + "\n")
    monkeypatch.setenv("TOKEN_FILE", str(tmp_path / "token"))
    capture = datafetch.scan(DataLoader(Items(range(4), load), 2, num_workers=workers, collate_fn=list))
    assert capture.lines
    assert secret not in everything_in(capture, tmp_path)


class Op:
    def __init__(self, **settings):
        vars(self).update(settings)

    def __call__(self, value):
        return value


def sign(password, size, value, *, options=None):
    return value


@pytest.mark.parametrize(
    ("op", "settings"),
    [
        (
            Op(api_key="swordfish", key="image", pad_token="<pad>"),
            {"api_key": "***", "key": "image", "pad_token": "<pad>"},
        ),
        (
            Op(storage={"s3": {"secret": "swordfish", "anon": False}}),
            {"storage": {"s3": {"secret": "***", "anon": False}}},
        ),
        (Op(auth=("me", "swordfish"), token="[CLS]"), {"auth": "***", "token": "[CLS]"}),
        (Op(url="redis://:swordfish@cache/0"), {"url": "redis://:***@cache/0"}),
        (
            functools.partial(sign, "swordfish", 8, options={"token": KEY}),
            {"argument0": "***", "argument1": 8, "options": {"token": "***"}},
        ),
    ],
)
def test_an_op_keeps_only_its_ordinary_settings(op, settings, tmp_path):
    capture = datafetch.peek(Items([np.ones(3)] * 2, op))
    assert next(record.settings for record in capture.records if record.op) == settings
    assert "swordfish" not in everything_in(capture, tmp_path)


def test_a_url_still_names_its_sample_and_hooks_get_it_whole():
    urls, seen = [f"https://store.example/{at}.jpg?v=1&token={KEY}{at}" for at in range(2)], []
    hook = {"on_collate": lambda batch, stage: seen.extend(batch["url"])}
    loader = datafetch.wrap(DataLoader(Items([{"url": url} for url in urls]), 2), callbacks=[hook])
    with loader.data_fetcher.enable():
        (batch,) = loader
    assert batch["url"] == seen == urls
    sources = [record.source for record in loader.data_fetcher.capture.select(stage="load_sample").records]
    assert sources == [f"https://store.example/{at}.jpg?v=1&token=***" for at in range(2)]


def split_words(row):
    text, key, words = row["text"], row["key"], []
    for token in text.split():
        words.append(token)
    return {"text": text, "key": key, "words": words}


def test_the_text_of_a_sample_stays_whole():
    text = "My password: hunter22, api_key=abc123 and Bearer covid19vaccine at https://example.com/?q=cats"
    row = {"text": text, "key": "5f3a9c0e1b2d4f6a8c7e"}
    capture = datafetch.peek(Items([row] * 2, split_words))
    assert capture.select(stage="per_sample_transform", op=None).records[-1].value == split_words(row)
    assert next(line.value for line in capture.lines if line.op.startswith("text, key"))["text"] == text


@pytest.mark.parametrize("level", ["auto", "values"])
def test_lines_false_holds_beside_a_fetcher_that_records_them(level, tmp_path):
    other = datafetch.BaseDataFetcher()
    loader = datafetch.wrap(DataLoader(Items(range(4), in_a_literal), 2), callbacks=[other])
    with other.enable(lines=True), loader.data_fetcher.enable("light", lines=False), loader.data_fetcher.enable(level):
        list(loader)
    assert other.capture.lines
    assert "return fetch(" not in everything_in(loader.data_fetcher.capture, tmp_path)
