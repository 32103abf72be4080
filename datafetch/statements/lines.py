"""Find the user's own line in a traceback."""

from __future__ import annotations

import linecache
import traceback
from collections.abc import Iterator

from datafetch.records.entry import Line
from datafetch.values.packages import is_users_file
from datafetch.values.secrets import code_without_secrets

_LONGEST_CHAIN_OF_CAUSES = 16


def causes_of(error: BaseException, *, with_contexts: bool = False) -> Iterator[BaseException]:
    """An exception and those behind it. Containers such as MONAI's raise an error of their own from an op's."""
    cause: BaseException | None = error
    for _ in range(_LONGEST_CHAIN_OF_CAUSES):
        if cause is not None:
            yield cause
            cause = cause.__cause__ or (cause.__context__ if with_contexts else None)


def innermost_line(error: BaseException) -> Line | None:
    """The last line of the user's own code that an exception, or one of its causes, passed through."""
    for frame, number in (one for cause in causes_of(error) for one in [*traceback.walk_tb(cause.__traceback__)][::-1]):
        file = frame.f_code.co_filename
        if is_users_file(file) and number and (text := linecache.getline(file, number).strip()):
            return Line(file, number, code_without_secrets(text))
    return None
