"""The stage table."""
