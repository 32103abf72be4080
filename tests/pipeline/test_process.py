import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from datafetch import ProcessInput
from tests.support import ROOT, outputs, python

HEAD = "import os, sys, time, struct, numpy as np\nfrom datafetch.producer import Producer\n"
ALL = (
    "with Producer(count=23) as out:\n for at in range(23): out.send(f'row{at}', input=np.full(2, at, 'float32'), "
    "target=at)"
)
OWN_SHARE = (
    "with Producer(sharded=True) as out:\n for at in range(out.shard, 23, out.shards): out.send(f'row{at}', target=at)"
)


def program(code, **options):
    return ProcessInput("train", [sys.executable, "-c", HEAD + code], env={"PYTHONPATH": str(ROOT)}, **options)


def test_every_kind_of_field_arrives(capfd):
    (sample,) = program(
        "print('chatter')\nwith Producer() as out: out.send('a', x=np.eye(3)[:, ::2], name='é', n=np.int8(3), "
        "nan=float('nan'), empty=np.zeros((0, 2)), s=out.sparse([[0, 1], [2, 0]], [5.0, 6.0], (2, 3)))"
    )
    assert np.array_equal(sample["x"], np.eye(3)[:, ::2])
    assert sample["x"].flags.writeable
    assert (sample["name"], sample["n"], np.isnan(sample["nan"]), sample["empty"].shape) == ("é", 3, True, (0, 2))
    assert sample["s"].to_dense().tolist() == [[0, 0, 5], [6, 0, 0]]
    assert "chatter" in capfd.readouterr().out


def test_a_producer_that_is_not_python():
    samples = list(ProcessInput("val", ["sh", Path(__file__).parent / "producer.sh"]))
    assert [(sample["target"], sample["input"].tobytes()) for sample in samples] == [(at, b"abc") for at in range(3)]


def test_the_producer_imports_only_numpy_and_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import datafetch.producer; "
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert {name for name in python("-c", code).stdout.split() if name[0] != "_"} - {"cython_runtime"} == {
        "numpy",
        "datafetch",
    }


@pytest.mark.parametrize("code", [ALL, OWN_SHARE])
def test_no_sample_arrives_twice_across_workers_and_ranks(code):
    datamodule = datafetch.DataModule(program(code), batch_size=2, num_workers=2)
    capture = datafetch.scan(datamodule, fabric=datafetch.FabricConfig(devices=2))
    assert sorted(one.source for one in outputs(capture, "load_sample", epoch=0)) == sorted(
        f"row{at}" for at in range(23)
    )
    assert "waiting for the producer (load_sample)" in [row.op for row in capture.profile().ops]
    assert not [why for why in capture.check().skipped.values() if "fault" in why]


@pytest.mark.parametrize("code", [ALL, OWN_SHARE])
def test_a_data_parallel_rank_takes_the_place_of_the_global_one(code, monkeypatch):
    monkeypatch.setattr("datafetch.integrations.torch.distributed.global_rank", lambda: 2)
    monkeypatch.setattr("datafetch.integrations.torch.distributed.world_size", lambda: 4)
    assert [sample["target"] for sample in program(code)] == list(range(2, 23, 4))
    assert [sample["target"] for sample in program(code, rank=1, world_size=2)] == list(range(1, 23, 2))


@pytest.mark.parametrize("options", [{"rank": 0}, {"world_size": 2}, {"rank": 2, "world_size": 2}])
def test_a_rank_needs_a_world_that_has_it(options):
    with pytest.raises(ValueError, match="Give both"):
        program(ALL, **options)


def test_a_slow_consumer_holds_the_child_back(tmp_path):
    code = (
        "with Producer() as out:\n for at in range(500):\n  out.send('x', x=np.zeros(1 << 20, 'uint8')); "
        f"open(r'{tmp_path}/' + str(at), 'w')"
    )
    samples = iter(program(code))
    next(samples)
    time.sleep(0.5)
    assert len(list(tmp_path.iterdir())) <= 3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_child_that_dies_raises_after_its_full_batches(workers):
    code = (
        "with Producer() as out:\n for at in range(5): out.send(f'row{at}', x=at)\n print('out of film', "
        "file=sys.stderr); os._exit(7)"
    )
    batches = []
    with pytest.raises(RuntimeError, match=r"(?s)no closing frame, with exit code 7.*'row4'.*ends:\nout of film"):
        batches.extend(DataLoader(program(code), 2, num_workers=workers))
    assert [batch["x"].tolist() for batch in batches] == [[0, 1], [2, 3]]


RAW = "with Producer() as out: os.write(out._fd, {}); time.sleep(60)"


@pytest.mark.parametrize(
    ("code", "options", "match"),
    [
        ("time.sleep(60)", {"timeout": 0.3}, "was silent for 0.3 s"),
        ("pass", {}, "no closing frame, with exit code 0. It sent no sample"),
        ("with Producer() as out: 1 / 0", {}, "(?s)exit code 1.*ZeroDivisionError"),
        ("with Producer() as out: pass\nsys.exit(4)", {}, "failed after its closing frame, with exit code 4"),
        (
            "with Producer() as out: out.send('a', x=np.zeros(999))",
            {"max_frame_bytes": 1000},
            "past the limit of 1,000",
        ),
        (RAW.format("b'this is not a frame at all'"), {}, "garbage"),
        (RAW.format("struct.pack('<QI', 8, 4) + b'[[[['"), {}, "garbage"),
        (
            "with Producer(shapes={'x': (None, 3)}) as out: out.send('a', x=np.eye(2))",
            {},
            r"\[None, 3\] for 'x', but it is \[2, 2\]",
        ),
        ("with Producer(count=2) as out: out.send('a')", {}, "declared 2 samples, but sent 1"),
        ("with Producer() as out: out.send('a', s=out.sparse([[9]], [1], [2]))", {}, "garbage in the sample 'a'"),
        ("with Producer() as out: out.send('a', x=object())", {}, "(?s).*The field 'x' of 'a' cannot be sent"),
    ],
)
def test_quick_clear_errors(code, options, match):
    with pytest.raises(RuntimeError, match=match):
        list(program(code, **options))


def test_a_missing_program_is_named():
    with pytest.raises(RuntimeError, match="no-such-program could not be started"):
        list(ProcessInput("train", "no-such-program"))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="looks for processes in /proc")
@pytest.mark.parametrize("how", ["break", "break in workers", "peek", "kill -9"])
def test_no_child_or_grandchild_is_left_behind(how):
    code = (
        "import subprocess\nchild = subprocess.Popen(['sleep', '600'])\nwith Producer(sharded=True) as out:\n for _ "
        "in range(9): out.send('a', pids=np.array([os.getpid(), child.pid]))\n time.sleep(600)"
    )
    loader = DataLoader(program(code), num_workers=int(how == "break in workers"))
    if how == "peek":
        pids = outputs(datafetch.peek(loader), "collate")[0].value["pids"][0].tolist()
    elif how == "kill -9":
        reader = torch.multiprocessing.Queue()
        if (child := os.fork()) == 0:
            samples = iter(loader.dataset)
            reader.put(next(samples)["pids"].tolist())
            time.sleep(600)
        pids = reader.get(timeout=60)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    else:
        pids = next(iter(loader))["pids"][0].tolist()
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))
