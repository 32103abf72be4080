"""A worker's private memory grows through most of an epoch.

Why it matters: Every worker of every rank grows alike, until the kernel kills one of them hours into the run.

How it is detected: On Linux, each worker's memory is read now and then, without mapped files and shared memory. After
the first tenth of the batches it must gain 48 MiB, and some in each third of the rest. If the worker allocated little
of that, it is copying pages that it shared with its parent. Copies count only if they exceed the parent's freed heap,
whose reuse looks the same, or if the dataset holds enough Python objects to explain them.

When it can be wrong: The dataset is meant to be cached whole, and fits in memory once for each worker.

Fix: Keep large lists of Python objects in an array, a tensor or an Arrow table. Bound caches, and close decoders.
"""

from datafetch.analysis.checks.incident_rule import IncidentRule
from datafetch.records.incidents import WORKER_MEMORY


class WorkerMemory(IncidentRule):
    code, severity = WORKER_MEMORY, "warning"
