"""The training step raises.

Why it matters: The traceback shows the model, and not the sample that it could not take.

How it is detected: The monitors, `watch` and `datafetch run` see the exception. They have kept the range of each field
of whole numbers, its lengths, and the batch sizes so far. A sample outside those is named, or else the whole batch.

When it can be wrong: A sample that stands out may be there by chance. On a GPU, an error can surface a step late.

Fix: Repair the label, or truncate the sample. For a last batch of one sample, pass `drop_last=True`.
"""

from datafetch.analysis.checks.incident_rule import IncidentRule
from datafetch.records.incidents import STEP_FAILURE


class StepFailure(IncidentRule):
    code, severity = STEP_FAILURE, "error"
