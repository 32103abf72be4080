import pytest

from datafetch.values.roles import has_word, words_of


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gtBoxes_2d", "gt boxes 2 d"),
        ("RGBImage", "rgb image"),
        ("inputIDs", "input ids"),
        ("label2id", "label 2 id"),
        ("target.masks[0]", "target masks 0"),
        ("größe", "größe"),
        ("", ""),
    ],
)
def test_a_name_is_split_into_whole_words(name, words):
    assert words_of(name) == tuple(words.split())


def test_only_whole_words_and_their_plurals_match():
    wanted = ("meta", "box", "class", "category", "index")
    assert all(has_word(name, wanted) for name in ("img_metas", "gtBoxes", "classes", "categories", "indices"))
    assert not any(has_word(name, wanted) for name in ("metabolites", "inbox", "classifier", "reindexed"))
