import itertools
import re
import types

import pytest
import torch

import datafetch
from datafetch import patches
from tests.support import ROOT


def adding(word):
    return lambda plain: [*plain(), word]


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_patches_are_undone_in_any_order(order):
    module = types.SimpleNamespace(function=(plain := lambda: []))
    undos, left = {word: patches.wrap(module, "function", adding(word)) for word in "abc"}, list("abc")
    for word in order:
        assert module.function() == left
        undos[word]()
        left.remove(word)
    assert module.function is plain


def test_a_patch_of_the_programs_own_stays_on_top():
    module = types.SimpleNamespace(function=lambda: [])
    undo = patches.wrap(module, "function", adding("ours"))
    below = module.function
    module.function = lambda: [*below(), "theirs"]
    undo()
    assert module.function() == ["theirs"]


def test_subclasses_are_seen_until_that_is_undone():
    base, seen = type("Base", (), {}), []
    early = type("Early", (base,), {})
    undo = patches.for_each_subclass(base, seen.append)
    late = type("Late", (early,), {})
    undo()
    type("TooLate", (base,), {})
    assert seen == [base, early, late]
    assert "__init_subclass__" not in vars(base)


@pytest.mark.parametrize("is_shared", [False, True])
def test_two_watches_may_end_in_any_order(is_shared):
    loaders = [datafetch.wrap(torch.utils.data.DataLoader(range(4), 2)) for _ in range(2)]
    loader, weight = loaders[not is_shared], torch.ones((), requires_grad=True)
    before = torch.autograd.backward, dict(vars(torch.amp.GradScaler))
    first, second = loaders[0].data_fetcher.watch(), loader.data_fetcher.watch()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    for _ in loader:
        (weight * 2).backward()
    second.__exit__(None, None, None)
    assert loader.data_fetcher._session.store.run.losses == 2
    assert not loader.data_fetcher.enabled
    assert (torch.autograd.backward, dict(vars(torch.amp.GradScaler))) == before


def test_no_other_module_hooks_the_process():
    hooks = r"addaudithook|register_at_fork|atexit\.register|faulthandler\.(enable|register)|register_optimizer_step"
    found = [path.name for path in (ROOT / "datafetch").rglob("*.py") if re.search(hooks, path.read_text("utf-8"))]
    assert found == ["patches.py"]
