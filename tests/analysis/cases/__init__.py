"""Faults, each with a healthy twin, and healthy pipelines that resemble faults."""

from tests.analysis.cases import detection, inline, invariants, order, reading, tables, targets, tokens, values
from tests.analysis.cases.registry import FAULTS, HEALTHY

__all__ = [
    "FAULTS",
    "HEALTHY",
    "detection",
    "inline",
    "invariants",
    "order",
    "reading",
    "tables",
    "targets",
    "tokens",
    "values",
]
