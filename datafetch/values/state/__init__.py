"""Save the state of the user's objects before a dry run, and put it back afterwards."""
