import itertools
import types

import pytest

from datafetch import patches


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
