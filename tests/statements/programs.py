"""Functions in every form that Python has, each of which must behave the same once it is rewritten.

This file and `compare.py` need neither torch nor pytest, so that any Python can run them.
"""
# ruff: noqa

import contextlib
import functools
import math

SCALE = 3


def branches(n):
    """A docstring."""
    if n > 2 and n % 2:
        kind = "odd"
    elif not n:
        return None
    else:
        kind = "other"
    if n == 4:
        kind += "!"
    return kind, (lambda: n)()


def loops(n):
    total = []
    for a, *b in [(1, 2, 3), (4,)][:n]:
        if a == 4:
            break
        total.append(b)
    else:
        total.append("done")
    while n > 0:
        n -= 1
        if n == 2:
            continue
        total += [n]
    while True:
        if len(total) > 1:
            break
        total.append(0)
    return total


def ends_in_a_loop(n):
    for a in range(n):
        for b in range(a):
            if b == 2:
                break


def ends_in_a_branch(n):
    if n:
        n = 2


def exceptions(n):
    log = []
    try:
        with contextlib.suppress(KeyError), contextlib.nullcontext(n) as held:
            log.append({0: 1, 1: 0, 3: None}[held])
        log.append(1 / log[0])
    except (ZeroDivisionError, IndexError) as error:
        log.append(type(error).__name__)
    else:
        return log
    finally:
        log.append("finally")
    assert n != 2, "two"
    del n
    return log, sorted(locals())


def returns_inside_with(n):
    with contextlib.nullcontext():
        if n:
            return 1
    raise ValueError(n)


def closures(n):
    count = 0

    @functools.lru_cache
    def add(by: int = n) -> int:
        nonlocal count
        count += by
        return count

    class Local:
        size = n

    global SCALE
    SCALE = 3
    return add(), add(2), add.__qualname__, Local.size, [add(one) for one in range(n) if (last := one)], count


def recursion(n):
    return 1 if n < 2 else n * recursion(n - 1)


def generator(n):
    sent = yield n
    for one in range(n):
        yield one, sent
    yield from map(math.sqrt, range(n))
    yield


def matches(n):
    match [n, n > 1]:
        case [0, _]:
            return "zero"
        case [value, True] if value > 2:
            text = f"{value!r:>{n}} {abs(n)}"
        case _:
            text = "small"
    return text


def several_lines(n, /, *more, key=None, **options):
    result: dict = dict(
        first=max(
            n,
            1,
        ),
        **options,
    )
    result["first"], other = (
        result["first"] + 1,
        [*more],
    )
    return (
        result,
        other,
    )


def unbound(n):
    if n:
        late = [n]
    early = late.pop() if n else 0
    n and late.append(1)
    return early


class Truth:
    asked = 0

    def __bool__(self):
        self.asked += 1
        return False


def truth_is_asked_once(n):
    one = Truth()
    if one and n:
        pass
    while one:
        pass
    return one.asked


class Base:
    def method(self, n):
        return n


class Derived(Base):
    __private = 5

    def method(self, n):
        self.__seen = super().method(n) + self.__private
        __local = {}
        __local["a"] = self.__seen
        self.cache = {n: [0]}
        self.cache[n][0] += 1
        return __local, vars(self), Derived.__name__, __class__.__name__


def plain_super(self, n):
    return super(Derived, self).method(n)


def only_a_docstring(n):
    """Nothing."""


first, second = lambda n: n + 1, lambda n: (lambda m: m * n)(SCALE)

FUNCTIONS = [
    *(branches, loops, ends_in_a_loop, ends_in_a_branch, exceptions, returns_inside_with, closures, recursion),
    *(generator, matches, several_lines, unbound, truth_is_asked_once, only_a_docstring, first, second),
]
METHODS = [Derived.method, plain_super]
