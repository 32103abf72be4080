"""Find the user's own line in a traceback."""

from __future__ import annotations

import linecache
import traceback

from datafetch.records.entry import Line
from datafetch.values.packages import is_users_file
from datafetch.values.secrets import code_without_secrets

_LONGEST_CHAIN_OF_CAUSES = 16


def innermost_line(error: BaseException) -> Line | None:
    """The last line of the user's own code that an exception passed through.

    Containers such as MONAI's raise an error of their own from an op's, so the causes are searched too.
    """
    cause: BaseException | None = error
    for _ in range(_LONGEST_CHAIN_OF_CAUSES):
        if cause is None:
            break
        for frame, number in reversed(list(traceback.walk_tb(cause.__traceback__))):
            file = frame.f_code.co_filename
            if is_users_file(file) and number and (text := linecache.getline(file, number).strip()):
                return Line(file, number, code_without_secrets(text))
        cause = cause.__cause__
    return None
