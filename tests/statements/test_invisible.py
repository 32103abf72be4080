"""Whoever reads a traced function's code gets the user's own, and tracing has bounds."""

import io
import marshal
import pdb
import pickle
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from tests.support import Items


def square(x):
    y = x * x
    return y


def makes_code():
    def inner(row):
        return np.sum(row)

    class Local:
        pass

    return [one.__code__ for one in (inner, lambda row: np.abs(row), lambda row: np.exp(row))], Local.__qualname__


def hashes_a_function():
    datasets = pytest.importorskip("datasets")
    return datasets.fingerprint.Hasher.hash(lambda row: square(np.sum(row)))


def traces():
    traced = torch.jit.trace(square, torch.ones(2))
    return [node.kind() for node in traced.graph.nodes()]


@pytest.mark.parametrize(
    "work", [lambda: (square(2), marshal.loads(marshal.dumps(square.__code__))), makes_code, hashes_a_function, traces]
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_code_looks_the_same_while_it_is_traced(work):
    seen = []
    loader = datafetch.wrap(DataLoader(Items([0, 1], lambda index: seen.append(work()) or square(index)), 2))
    with loader.data_fetcher.enable(lines=True):
        list(loader)
    assert seen == [work(), work()]
    assert "y = x * x" in [line.op for line in loader.data_fetcher.capture.lines]
    assert pickle.loads(pickle.dumps(square)) is square


def reshapes(index):
    image = np.ones(3)
    for _ in range(2):
        image = image.reshape(2, 2)


def test_a_frame_that_raised_stays_on_its_line_for_a_debugger():
    loader = datafetch.wrap(DataLoader(Items([0], reshapes)))
    with pytest.raises(ValueError, match="reshape") as raised, loader.data_fetcher.enable("auto"):
        list(loader)
    output = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO("list\nquit\n"), stdout=output, nosigint=True, readrc=False)
    debugger.reset()
    debugger.interaction(None, raised.tb)
    assert "->\t        image = image.reshape(2, 2)" in output.getvalue()


def step(total, position):
    return total + position % 7


def in_a_for(rounds):
    total = 0
    for position in range(rounds):
        total = step(total, position)
    result = np.full(2, total)
    return result


def in_a_while(rounds):
    total = position = 0
    while position < rounds:
        for _ in range(1):
            total, position = total + position % 7, position + 1
    result = np.full(2, total)
    return result


def in_a_comprehension(rounds):
    total = sum([step(0, position) for position in range(rounds)])
    result = np.full(2, total)
    return result


def rare(rounds):
    for position in range(rounds):
        if position % 7 == 7:
            yield position


def in_a_generator(rounds):
    total = sum(rare(rounds)) + sum(map((7).__rmod__, range(rounds)))
    result = np.full(2, total)
    return result


@pytest.mark.parametrize("load", [in_a_for, in_a_while, in_a_comprehension, in_a_generator])
def test_the_work_for_a_hot_loop_does_not_grow_with_it_and_later_lines_are_seen(load, monkeypatch):
    from datafetch.recording.recorder import Recorder

    calls, guard, counts = [], Recorder.guard, []
    monkeypatch.setattr(Recorder, "guard", lambda *args: calls.append(0) or guard(*args))
    monkeypatch.setattr("datafetch.recording.statements.recorder._MOST_REPORTS", 200)
    for rounds in (1000, 4000):
        calls.clear()
        capture = datafetch.peek(Items([rounds], load))
        counts.append(len(calls))
        lines = {line.op: line for line in capture.lines}
        assert lines["result = np.full(2, total)"].value[0] == sum(position % 7 for position in range(rounds))
        assert any("too many statements" in note for note in capture.notes)
    assert counts[0] >= counts[1]


def test_the_rest_of_a_loop_is_one_record_with_its_true_values(monkeypatch):
    monkeypatch.setattr("datafetch.recording.statements.recorder._MOST_REPORTS", 200)
    *_, rest = datafetch.peek(Items([1000], in_a_for)).select(op="for position in range(rounds):").lines
    assert rest.value == {"position": 999, "total": in_a_for(1000)[0]}
    assert "rounds of the loop that were not traced" in rest.note


def test_tracing_ends_within_the_loaders_patience():
    loader = datafetch.wrap(DataLoader(Items([3] * 4, in_a_for), 4))
    with loader.data_fetcher.enable("auto", stall=1e-9):
        (batch,) = loader
    assert batch.tolist() == [[3, 3]] * 4
    assert not loader.data_fetcher.capture.lines
    assert any("took too long" in note for note in loader.data_fetcher.capture.notes)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs type parameters")
def test_a_generic_function_is_traced(tmp_path, monkeypatch):
    code = "def first[T](items: list[T]) -> T:\n    kind = T\n    found = [one for one in items][0]\n    return found\n"
    (tmp_path / "generic_ops.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    capture = datafetch.peek(Items([[5, 6]], __import__("generic_ops").first))
    assert capture.select(op="found = [one for one in items][0]").lines[0].value == 5
