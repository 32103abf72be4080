"""The rules: one module for each code, named after it, with one subclass of `Rule`.

A module that is put here is found and run. Its docstring becomes the code's section of `docs/findings.md`, so it has a
summary line and then the paragraphs "Why it matters:", "How it is detected:", "When it can be wrong:" and "Fix:".
"""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from datafetch.analysis.checks.rule import Rule


@cache
def all_rules() -> tuple[type[Rule], ...]:
    """Every rule, by topic and then by code."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    rules = [
        item
        for module in modules
        for item in vars(module).values()
        if isinstance(item, type) and issubclass(item, Rule) and item.__module__ == module.__name__
    ]
    return tuple(sorted(rules, key=lambda rule: (rule.topic, rule.code)))
