import gc

from datafetch.ops.subclass import twin_of


def test_a_twin_keeps_its_attributes_once_the_original_is_collected():
    """Early releases of Python 3.13, such as 3.13.3, are where this can fail."""

    class Original:
        def __init__(self):
            self.paths, self.itself = ["a.jpg"], self

    class Twin(Original):
        pass

    first = twin_of(Original(), Twin)
    second = twin_of(first, Twin)
    gc.collect()
    second.size = 4
    assert (first.paths, first.size, first.itself.size) == (["a.jpg"], 4, 4)
