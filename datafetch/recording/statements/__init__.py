"""Turn the reports of rewritten code into a record for each statement."""
