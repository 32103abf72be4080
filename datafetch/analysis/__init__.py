"""Checks, profiles and differences: pure functions of records."""
