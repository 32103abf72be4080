"""Rewritten code does what the user's code does, as far as a program, a debugger or coverage can tell."""

import cProfile
import importlib.util
import io
import pdb
import pstats

import coverage
import pytest
from torch.utils.data import DataLoader

import datafetch
from datafetch.statements.rewrite import rewritten
from datafetch.statements.source import NoSource
from tests.statements import programs
from tests.statements.compare import differences


class Calls:
    """Sample n is what every program does for n."""

    def __len__(self):
        return 5

    def __getitem__(self, n):
        results = []
        for function in programs.FUNCTIONS:
            try:
                result = function(n)
                results.append(repr(list(result) if function is programs.generator else result))
            except Exception as error:
                results.append(repr(error))
        return [*results, repr(programs.Derived().method(n))]


def load(lines):
    loader = datafetch.wrap(DataLoader(Calls(), 5, collate_fn=list))
    with loader.data_fetcher.enable("stats", lines=lines):
        (batch,) = loader
    assert not loader.data_fetcher.capture.notes
    assert bool(loader.data_fetcher.capture.lines) == lines
    return batch


@pytest.mark.parametrize("function", programs.FUNCTIONS + programs.METHODS, ids=lambda function: function.__name__)
def test_results_exceptions_and_steps_are_the_same(function):
    assert not differences(function)


def test_they_are_the_same_while_recorded_and_the_code_is_put_back():
    before = [function.__code__ for function in programs.FUNCTIONS]
    assert load(lines=True) == load(lines=False)
    assert all(function.__code__ is code for function, code in zip(programs.FUNCTIONS, before, strict=True))


def test_coverage_sees_the_same_lines_and_branches(tmp_path):
    def report(lines):
        measure = coverage.Coverage(data_file=None, branch=True, include=programs.__file__, config_file=False)
        with measure.collect():
            load(lines)
        return measure.analysis2(programs.__file__)[3], measure.branch_stats(programs.__file__)

    assert report(lines=True) == report(lines=False)


def test_a_debugger_stops_at_a_breakpoint_and_sees_the_variables():
    number = programs.branches.__code__.co_firstlineno + 9
    commands = f"break {programs.__file__}:{number}\ncontinue\np sorted(locals().items())\nclear 1\ncontinue\n"
    debugger = pdb.Pdb(stdin=io.StringIO(commands), stdout=(output := io.StringIO()), nosigint=True, readrc=False)
    debugger.runcall(load, lines=True)
    assert "[('kind', 'other'), ('n', 4)]" in output.getvalue()


def test_a_profiler_counts_the_calls():
    with cProfile.Profile() as profile:
        load(lines=True)
    assert pstats.Stats(profile).get_stats_profile().func_profiles["branches"].ncalls == "5"


def test_a_file_that_was_edited_since_its_import_is_not_traced(tmp_path):
    (path := tmp_path / "edited.py").write_text("def scale(x):\n    return x + 2\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert rewritten(module.scale.__code__).co_name == "scale"
    for text in (
        "def scale(x):\n    return x - 2  # edited\n",
        "def scale(x:\n",
        "\n\ndef scale(x):\n    return x + 2\n",
    ):
        path.write_text(text)
        with pytest.raises(NoSource, match="has changed since it was imported"):
            rewritten(module.scale.__code__)
