"""How two captures differ."""
