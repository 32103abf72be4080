"""The journal of level `auto`: an entry for every batch of a run."""

from datafetch.pickling import old_names

__getattr__ = old_names(__name__)
