"""A worker crashes, is killed or exits, or has no shared memory left for its batch.

Why it matters: The run ends with an error that names a process, and neither the sample nor the line.

How it is detected: By the worker's exit status. Each worker keeps its place in the batch in a small mapped file, and
faulthandler gives the line of a crash. A scan starts new workers and goes on past the sample.

When it can be wrong: The signal came from outside, or the kernel killed this worker for memory that another process
took. The sample was then only in hand at that moment.

Fix: Repair or remove the file. For full shared memory, make `/dev/shm` larger or prefetch less.
"""

from datafetch.analysis.checks.incident_rule import IncidentRule
from datafetch.records.incidents import WORKER_DEATH


class WorkerDeath(IncidentRule):
    code, severity = WORKER_DEATH, "error"
