"""`tune`: real trials of a loader's settings."""
