import dataclasses
import json
import os
import pickle
import random
import resource
import sqlite3
import subprocess
import sys
import time
from collections import namedtuple
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torch.utils.data import DataLoader

import datafetch
from datafetch.files import reading
from datafetch.files.container import CaptureFileError, packed
from datafetch.files.kept import decode_value, encode_value
from datafetch.values.codec import CodecError
from tests.analysis import cases
from tests.support import ROOT, Items, Numbers, noisy, outputs, printed, python, same

FIXTURE = Path(__file__).parent / "format-1.db"


def through_json(value):
    node, buffers = encode_value(value)
    return decode_value(json.loads(json.dumps(node, allow_nan=False)), [bytearray(memoryview(one)) for one in buffers])


plain_arrays = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | plain_arrays,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(st.text(max_size=2) | st.just("$") | st.integers(), inner, max_size=3)
    ),
)


@given(values)
def test_values_come_back_whole(value):
    assert same(through_json(value), value)


junk = st.recursive(
    st.none()
    | st.integers()
    | st.sampled_from([0, 1, 2, 4, -1, 2**39, 1.5, "<f4", "O", "float32", "RGB", "load", "Mask", "os.system"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.fixed_dictionaries(
            {
                "$": st.sampled_from(
                    [
                        "array",
                        "scalar",
                        "tensor",
                        "sparse",
                        "image",
                        "named",
                        "unknown",
                        "dict",
                        "set",
                        "int",
                        "float",
                        "bytes",
                        "x",
                    ]
                )
            },
            optional=dict.fromkeys(
                (
                    "dtype",
                    "shape",
                    "buffer",
                    "items",
                    "text",
                    "size",
                    "mode",
                    "palette",
                    "name",
                    "fields",
                    "indices",
                    "values",
                    "summary",
                ),
                inner,
            ),
        )
    ),
)


@given(st.lists(junk, min_size=5, max_size=5))
def test_junk_is_refused_or_decoded_and_nothing_else(nodes):
    for node in nodes:
        try:
            decode_value(node, [bytearray(16), bytearray()])
        except CodecError as error:
            assert str(error)  # noqa: PT017


def test_declared_sizes_and_nesting_are_bounded():
    deep = []
    for _ in range(200):
        deep = [deep]
    huge = {"shape": [2**30, 2**30], "size": [2**19, 2**19], "buffer": 0, "mode": "RGB", "dtype": "float32"}
    for node in (deep, *({**huge, "$": kind} for kind in ("array", "tensor", "image"))):
        with pytest.raises(CodecError, match=r"nested|needs|cannot be in"):
            decode_value(node, [bytearray(8)])


@dataclasses.dataclass
class Own:
    image: object


def test_tensors_images_and_unknown_classes():
    half, palette = torch.rand(2, 3).bfloat16(), Image.new("RGB", (3, 2), "red").quantize()
    value = through_json(
        namedtuple("Row", "half palette sparse own other")(half, palette, torch.eye(2).to_sparse(), Own(half), object())
    )
    assert (value.half.dtype, value.half.tolist()) == (torch.bfloat16, half.tolist())
    assert value.palette.convert("RGB").getpixel((0, 0)) == (255, 0, 0)
    assert torch.equal(value.sparse.to_dense(), torch.eye(2))
    assert value.own == datafetch.describe(Own(half))
    assert value.other == datafetch.describe(object())


@pytest.mark.parametrize(
    "build",
    [
        cases.targets.boxes_are_plain_tensors,
        cases.order.some_texts_are_missing,
        cases.order.each_split_builds_its_own_vocabulary,
    ],
)
def test_everything_is_the_same_after_loading(build, tmp_path, monkeypatch):
    source = build(build is not cases.targets.boxes_are_plain_tensors)
    capture = datafetch.scan(source)
    capture.save(tmp_path / "run.db")
    with monkeypatch.context() as patch:
        for name in ("loads", "load", "Unpickler"):
            patch.delattr(pickle, name)
        loaded = datafetch.load(tmp_path / "run.db")
        after = [loaded.to_dict(), printed(loaded), loaded._repr_html_(), loaded.check().to_dict(), loaded.profile()]
    assert after == [
        capture.to_dict(),
        printed(capture),
        capture._repr_html_(),
        capture.check().to_dict(),
        capture.profile(),
    ]
    assert not loaded.diff(capture)
    assert same(*(outputs(datafetch.replay(source, one, 5), "collate")[0].value for one in (loaded, capture)))
    assert [file.name for file in tmp_path.iterdir()] == ["run.db"]


def test_a_selection_and_dropped_totals_are_saved_as_they_are(tmp_path):
    loader = datafetch.wrap(DataLoader(Numbers(400, noisy()), 4))
    with loader.data_fetcher.enable(budget="100kB"):
        list(loader)
    for capture in (loader.data_fetcher.capture, loader.data_fetcher.capture.select(op="Noise", batch=0)):
        capture.save(tmp_path / "run.db")
        datafetch.load(tmp_path / "run.db").save(tmp_path / "run.db")
        assert printed(datafetch.load(tmp_path / "run.db")).split("Note")[0] == printed(capture).split("Note")[0]


def test_the_first_format_still_opens():
    capture = datafetch.load(FIXTURE)
    assert len(capture.records) == 52
    assert [(one.code, one.op, one.indices) for one in capture.check()] == [("non-finite", "log (transform.3)", [2])]
    assert [type(record.value).__name__ for record in capture.select(index=1, epoch=0).records[:3]] == [
        "Image",
        "Image",
        "Tensor",
    ]
    assert outputs(capture, "collate")[0].value.dtype == torch.bfloat16
    assert "data:image/" in capture._repr_html_()


def test_the_second_format_still_opens():
    capture = datafetch.load(FIXTURE.with_name("format-2.db"))
    findings = capture.check()
    assert [(one.code, one.indices, one.line_text) for one in findings] == [
        ("non-finite", [2], "return self.rows[index].log()"),
        ("split-leak", [0], None),
    ]
    assert findings.judged["train"]["in_detail"] == findings.judged["train"]["samples"] == 4
    assert outputs(capture, "collate", split="val")[0].value.shape == (2, 8)


def test_the_example_of_the_format_page_reads_a_new_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    loader = DataLoader([1.0, 2.0, 3.0, float("nan")], 2)
    page = (ROOT / "docs/file-format.md").read_text()
    exec(page.partition("```python")[2].partition("```")[0], {"datafetch": datafetch, "loader": loader})
    assert capsys.readouterr().out == "train 0 1 [2, 3]\n"
    with closing(sqlite3.connect("run.db")) as connection:
        assert f"now **{connection.execute('PRAGMA user_version').fetchone()[0]}**" in page


def test_what_is_no_capture_is_never_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("precious")
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE t (x)")
    for path in tmp_path.iterdir():
        before = path.read_bytes()
        for write in (datafetch.peek(Items([1])).save, lambda path: datafetch.BaseDataFetcher().enable(to=path)):
            with pytest.raises(FileExistsError, match="is not a datafetch capture"):
                write(path)
        with pytest.raises(CaptureFileError, match=f"{path.name} is not a datafetch capture"):
            datafetch.load(path)
        assert path.read_bytes() == before


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "run.db"
    path.write_bytes(FIXTURE.read_bytes())
    monkeypatch.setattr("datafetch.files.writing.encode_value", lambda value: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        datafetch.peek(Items([1])).save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (FIXTURE.read_bytes(), [path])


@pytest.mark.parametrize(
    ("statement", "match"),
    [
        ("PRAGMA user_version = 99", "is in format 99"),
        ("DELETE FROM logs WHERE id = 1", "batches are missing"),
        ("DELETE FROM buffers", "is missing"),
        ("CREATE VIEW forever AS SELECT 1", "does not have a capture's tables"),
        (f"UPDATE logs SET head = x'{packed([1, 'nowhere']).hex()}' WHERE id = 1", "damaged"),
    ],
)
def test_a_newer_or_altered_file_gets_one_line(tmp_path, statement, match):
    (path := tmp_path / "run.db").write_bytes(FIXTURE.read_bytes())
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)
    with pytest.raises(CaptureFileError, match=f"run.db.*{match}"):
        datafetch.load(path)


def test_damage_is_refused_or_harmless(tmp_path):
    whole, rng, refused = FIXTURE.read_bytes(), random.Random(0), 0
    expected = datafetch.load(FIXTURE).to_dict()
    for attempt in range(200):
        data = bytearray(whole[: rng.randrange(len(whole))] if attempt % 5 == 0 else whole)
        for _ in range(rng.choice([1, 3, 30]) if attempt % 5 else 0):
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        (path := tmp_path / "run.db").write_bytes(data)
        try:
            assert datafetch.load(path).to_dict() == expected
        except CaptureFileError as error:
            refused += "run.db" in str(error) and "\n" not in str(error)
        else:
            refused += attempt % 5 == 0 and -1000
    assert refused > 100


def test_a_large_file_is_read_on_demand(tmp_path, monkeypatch):
    datafetch.peek(DataLoader(Numbers(100), 2), batches=50).save(tmp_path / "run.db")
    reads, part = [], reading._File.part
    monkeypatch.setattr(reading, "_CHECKED_AT_ONCE", 0)
    monkeypatch.setattr(reading._File, "part", lambda *args: reads.append(args[1:]) or part(*args))
    capture = datafetch.load(tmp_path / "run.db")
    assert (len(capture.records), reads) == (300, [])
    assert capture.records[-3].index == 99
    assert {number for number, _ in reads} == {50}


def test_a_live_file_has_all_records_and_a_restart_keeps_the_last(tmp_path):
    path = tmp_path / "run.db"
    for size in (400, 8):
        loader = datafetch.wrap(DataLoader(Numbers(size), 4, num_workers=2))
        for _ in range(2):
            with loader.data_fetcher.enable(budget="50kB", to=path):
                list(loader)
    assert [len(outputs(datafetch.load(tmp_path / name), "load_sample")) for name in ("run.1.db", "run.db")] == [
        800,
        16,
    ]
    assert "unfinished" not in str(datafetch.load(path))
    assert outputs(datafetch.load(path), "load_sample")[1].value[1] == 1


STALLS = """
import sys, time, datafetch
from torch.utils.data import DataLoader
loader = datafetch.wrap(DataLoader(range(100), 4))
with loader.data_fetcher.enable("light", to=sys.argv[1]):
    for number, _ in enumerate(loader):
        if number == 9:
            print("stalled", flush=True)
            time.sleep(600)
"""


def test_after_kill_9_the_file_has_what_was_committed(tmp_path):
    path = tmp_path / "run.db"
    with subprocess.Popen([sys.executable, "-c", STALLS, path], stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            assert process.stdout.readline() == b"stalled\n"
            deadline = time.monotonic() + 60
            while len(outputs(datafetch.load(path), "collate")) < 10 and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            process.kill()
    capture = datafetch.load(path)
    assert len(outputs(capture, "load_sample")) == 40
    assert "unfinished" in printed(capture)


def test_a_full_disk_warns_and_the_run_goes_on(tmp_path):
    if (child := os.fork()) == 0:
        code = 1
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            loader = datafetch.wrap(DataLoader(torch.rand(400, 1000), 4))
            with (
                pytest.warns(RuntimeWarning, match="stopped writing") as caught,
                loader.data_fetcher.enable(to=tmp_path / "run.db"),
            ):
                count = sum(1 for _ in loader)
            code = 0 if (count, len(caught)) == (100, 1) else 2
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert "unfinished" in " ".join(datafetch.load(tmp_path / "run.db").notes)


def test_show_imports_neither_torch_nor_lightning():
    code = (
        f"import sys; from datafetch.cli.main import main; main(['show', r'{FIXTURE}']); assert not "
        f"{{'torch', 'lightning'}} & set(sys.modules)"
    )
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
    assert "RandomCrop" in result.stdout
