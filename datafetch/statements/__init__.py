"""Trace the user's own functions statement by statement, by giving them rewritten code for the length of a batch."""
