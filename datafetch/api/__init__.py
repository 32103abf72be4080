"""The functions that users start from."""
