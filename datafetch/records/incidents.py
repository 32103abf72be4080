"""What went wrong in a run, as it was worded at that moment."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from datafetch.pickling import stored
from datafetch.records.entry import Line
from datafetch.records.log import Origin

STALL, WORKER_DEATH, WORKER_MEMORY, STEP_FAILURE = "stall", "worker-death", "worker-memory", "step-failure"
# Of each code. A run that goes wrong in every epoch must not grow without end.
MOST_INCIDENTS = 100

# The index and the file of each sample. That of a stream may lack the index.
Samples = tuple[tuple[Any, str | None], ...]


@stored
class Incident(NamedTuple):
    """A stall, a dead or growing worker, or a failed step. Its batch may have no records."""

    code: str
    origin: Origin
    message: str
    samples: Samples = ()
    line: Line | None = None
    step: int | None = None
    cause: str = ""  # incidents of one code and loader that agree in this make one finding

    def without_code(self) -> Incident:
        """This incident with the place of its line, but not the line's text."""
        if self.line is None or not self.line.text:
            return self
        message = self.message.replace(f": `{self.line.text}`", "")
        return self._replace(message=message, line=self.line._replace(text=""))


def tells_of_shared_memory(error: str) -> bool:
    """Whether this is the text of the exception with which torch refuses a tensor its shared memory."""
    return bool(re.search(r"unable to (allocate shared memory|(write to|resize) file </torch_)", error))
