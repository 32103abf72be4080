"""The quick look that every batch gets, in the process that made it.

Level `auto` asks only for the batch's fingerprint and finiteness, with the generators' states: its journal entry. A
scan also asks for a row for each sample, and uses the rows to choose what to record in detail.
"""
