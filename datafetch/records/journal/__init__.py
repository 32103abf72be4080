"""The journal of level `auto`: an entry for every batch of a run."""
