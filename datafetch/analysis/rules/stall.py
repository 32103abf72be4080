"""The loop has waited `stall` seconds for one batch.

Why it matters: A hung job holds its devices until someone notices, and on several ranks it ends in a timeout that
names none of the data.

How it is detected: A thread sees that the loop is inside the loader and that no batch has come. It then reads the
stack of the worker that has been busy longest, or of the loop itself. Time in a step or a checkpoint does not count.

When it can be wrong: The batch is only slow, as is the first from a stream that fills a large shuffle buffer.

Fix: Open the named file by hand, and give the named call a timeout. For a loader that is slow by nature, raise `stall`.
"""

from datafetch.analysis.checks.incident_rule import IncidentRule
from datafetch.records.incidents import STALL


class Stall(IncidentRule):
    code, severity = STALL, "warning"
