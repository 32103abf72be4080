"""Hand records and values to observers, in the consuming process."""
