"""How two captures differ."""

from datafetch.pickling import old_names

__getattr__ = old_names(__name__)
