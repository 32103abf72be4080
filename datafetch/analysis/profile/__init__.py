"""Where the time of loading goes."""

from datafetch.pickling import old_names

__getattr__ = old_names(__name__)
